"""The encoder loses nothing: not a user's files, not a moved run, and not a long job's work."""

import functools
import shutil
import signal

import numpy as np
import pytest
import torch

from common import checkpoint
from common.backbones import create_timm_model
from common.methods.neural.model import CLIP
from tests import helpers
from tests.helpers import ROOT, assert_same_run, column
from tests.methods.neural import files
from tests.stages import make_stage

pytestmark = pytest.mark.slow
run = functools.partial(helpers.run, "train_neural.py")
SMALL = ["--preset", "tiny", "--image_size", 32, "--grid", 1, "--batch_size", 8]
RIDGE = [*SMALL, "--solver", "ridge"]
ADAMW = [*SMALL, "--epochs", 2, "--zscore"]
RECEIPTS = ".five-trainers-receipts"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """Its responses are noise."""
    stage = make_stage("neural", tmp_path_factory.mktemp("data"))
    stage.run = tmp_path_factory.mktemp("run")
    stage.result = run(*stage.command(), "--epochs", 2, "--out_dir", stage.run)
    return stage


def command(stage, mode, images=None):
    images = images or stage.data / "train"
    inputs = {"predict": ["--input", images], "interpret": ["--bank", images, "--voxels", 0]}
    return ["--mode", mode, "--checkpoint", stage.run, "--batch_size", 8, *inputs.get(mode, [])]


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != RECEIPTS]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def forget_receipts(folder):
    for path in folder.rglob(RECEIPTS):
        path.unlink()


def loaded_images(*flags, die_at=-1, by=signal.SIGKILL):
    code = 0 if die_at < 0 else 75 if by == signal.SIGTERM else -by
    env = {"DIE_AT": str(die_at), "SIGNAL": str(int(by))}
    result = helpers.run("tests/methods/neural/dying.py", *flags, code=code, env=env)
    return sorted(set(map(int, result.stdout.split())))


def write_look_alike(path):
    """What a user might keep under the name of one of our results."""
    if path.suffix == ".npy":
        np.save(path, np.ones((32, 300), np.float32))
    elif path.suffix == ".npz":
        np.savez(path, r=np.ones(300))
    elif path.suffix == ".chkpt":
        torch.save({"network": torch.load(path)["network"]}, path)
    elif path.suffix == ".csv":
        path.write_bytes(path.read_bytes().replace(b"\r\n", b",note\r\n"))
    else:
        path.write_bytes(b"mine")


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("eval", ["subj01/regions.csv", "subj01/voxels.npz"]),
        ("predict", ["subj01.npy", "subj01.images.csv"]),
        ("export", ["subj01.chkpt"]),
        ("interpret", ["report.html", "subj01/top_images.csv", "subj01/sheets/voxel_0.png"]),
    ],
)
def test_only_our_own_results_are_replaced(stage, tmp_path, mode, names):
    flags = [*command(stage, mode), "--output", tmp_path]
    run(*flags)
    ours = contents(tmp_path)
    for name in names:
        write_look_alike(tmp_path / name)
        before = contents(tmp_path)
        said = run(*flags, code=2).text
        assert "has been changed since we wrote it" in said and "are cached" not in said
        assert contents(tmp_path) == before
        (tmp_path / name).write_bytes(ours[name])
    run(*flags)
    assert contents(tmp_path).keys() == ours.keys()
    assert mode == "export" or contents(tmp_path) == ours
    forget_receipts(tmp_path)
    assert "is not from this command" in run(*flags, code=2).stderr


def test_a_run_does_not_replace_a_users_scores(stage, tmp_path):
    path = tmp_path / "scores/subj01/regions.csv"
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert "regions.csv" in run(*stage.command(), "--out_dir", tmp_path, code=2).stderr


@pytest.mark.parametrize("by", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_prediction_goes_on_and_a_whole_one_needs_no_cache(stage, tmp_path, by):
    images = shutil.copytree(stage.data / "train", tmp_path / "images")
    (images / "3.png").write_bytes(b"")
    flags = ["--cache_dir", tmp_path / "cache", "--output", tmp_path / "stopped"]
    loaded_images(*command(stage, "predict", images), *flags, die_at=20, by=by)

    moved = command(stage, "predict", images.rename(tmp_path / "moved"))
    assert loaded_images(*moved, *flags, "--nproc", 2) == [3, *range(16, 32)]
    (tmp_path / "file").write_text("in the cache's place")
    said = run(*moved, "--cache_dir", tmp_path / "file", "--output", tmp_path / "whole").stderr
    assert said.count("Set --cache_dir") == 1
    assert contents(tmp_path / "stopped") == contents(tmp_path / "whole")
    is_blank = np.isnan(np.load(tmp_path / "whole/subj01.npy")).any(1)
    assert np.flatnonzero(is_blank).tolist() == [3]


def test_a_prediction_takes_no_rows_of_other_images(stage, tmp_path):
    images = shutil.copytree(stage.data / "train", tmp_path / "images")
    flags = [*command(stage, "predict", images), "--cache_dir", tmp_path, "--output", tmp_path]
    loaded_images(*flags, die_at=20)
    shutil.copy(stage.data / "val/0.png", images / "0.png")
    assert loaded_images(*flags) == list(range(32))


def test_a_stopped_interpretation_goes_on_from_the_cache(stage, tmp_path):
    flags = [*command(stage, "interpret"), "--cache_dir", tmp_path / "cache", "--output"]
    loaded_images(*flags, tmp_path / "a", die_at=20, by=signal.SIGTERM)
    assert loaded_images(*flags, tmp_path / "a") == list(range(16, 32))
    run(*command(stage, "interpret"), "--output", tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_the_cache_follows_an_edit_to_a_copied_file(stage, tmp_path):
    script = (ROOT / "train_neural.py").read_text()
    (tmp_path / "mine.py").write_text(script.replace("common.methods.neural.augment", "augment"))
    augment = (ROOT / "common/methods/neural/augment.py").read_text()
    scores = []
    for source in (augment, augment.replace("pixels.contiguous()", "pixels.flip(0)")):
        (tmp_path / "augment.py").write_text(source)
        flags = [*command(stage, "eval"), "--cache_dir", tmp_path / "cache"]
        scores.append(helpers.run(tmp_path / "mine.py", *flags).metrics["val/r"])
    assert scores[0] != scores[1]
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_the_cache_follows_a_flag_that_a_copy_adds(stage, tmp_path):
    script = (ROOT / "train_neural.py").read_text()
    script = script.replace(
        "Images(stimuli, args), args)", "Images(stimuli, args, args.crop), args)"
    )
    flag = '    add("--crop", False, "crop", type=flags.boolean)\n'
    (tmp_path / "mine.py").write_text(script.replace('    add("--grid"', flag + '    add("--grid"'))
    runs = [helpers.run(tmp_path / "mine.py", *command(stage, "eval"), "--crop", x) for x in "01"]
    assert runs[0].metrics["val/r"] != runs[1].metrics["val/r"]


def test_moved_data_and_backbone_go_on_and_changed_ones_do_not(tmp_path):
    """There is a held-out share, and an empty file, which has only its path to be known by."""
    old, new = tmp_path / "old", tmp_path / "new"
    files.write_plain(old)
    (old / "images/img3.png").write_bytes(b"")
    (old / "ids.txt").write_text("".join(f"img{number}\n" for number in range(50)))
    (old / "regions.txt").write_text("a\na\na\nb\nb\nb\n")
    np.save(old / "ceiling.npy", np.ones(6))
    sizes = {"img_size": 32, "patch_size": 16, "embed_dim": 64, "depth": 1, "num_heads": 1}
    for name in ("clip", "other"):
        net = create_timm_model(CLIP, False, "--backbone", **sizes)
        checkpoint.save_safetensors(old / f"{name}.safetensors", net.state_dict())

    def flags(root):
        return [
            *(*ADAMW, "--layers", 0, "--val_share", 0.3, "--backbone", root / "clip.safetensors"),
            *("--images", root / "images", "--responses", root / "responses.npy"),
            *("--stimulus_ids", root / "ids.txt", "--regions", root / "regions.txt"),
            *("--noise_ceiling", root / "ceiling.npy"),
        ]

    run(*flags(old), "--out_dir", tmp_path / "whole")
    run(*flags(old), "--out_dir", tmp_path / "run", "--stop_after", 3)
    shutil.copytree(old, new, copy_function=shutil.copy)
    shutil.rmtree(old)
    resume = [*flags(new), "--out_dir", tmp_path / "run"]
    assert "49 of 50 rows are cached" in run(*resume, "--stop_after", 6).stdout

    (tmp_path / "regions.txt").write_text("a\na\nb\nb\nb\nb\n")
    np.save(tmp_path / "ceiling.npy", np.full(6, 0.5))
    others = ["--regions", tmp_path / "regions.txt", "--noise_ceiling", tmp_path / "ceiling.npy"]
    said = run(*resume, *others, code=2).stderr
    assert "subj01's regions was" in said and "subj01's noise ceilings was" in said
    evaluate = ["--mode", "eval", "--checkpoint", tmp_path / "run"]
    assert "other weights" in run(*evaluate, "--backbone", new / "other.safetensors", code=2).stderr

    (new / "clip.safetensors").unlink()
    run("--resume", tmp_path / "run")
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    last = column(tmp_path / "run", "val/r")[-1]
    assert run(*evaluate).metrics["val/r"] == pytest.approx(last)


def test_an_algonauts_subject_keeps_its_name_and_a_users_submission_stays(tmp_path):
    data, folder, output = tmp_path / "data", tmp_path / "run", tmp_path / "submission"
    files.write_algonauts(data)
    run("--algonauts", data / "subj02", *RIDGE, "--out_dir", folder)

    predict = ["--mode", "predict", "--checkpoint", folder, "--input", data, "--output", output]
    run(*predict, "--nproc", 2)
    run(*predict)
    right = output / "subj02/rh_pred_test.npy"
    np.save(right, np.load(right) + 0.01)
    assert str(right) in run(*predict, code=2).stderr

    for other in (data, data / "subj01"):
        assert "has changed" in run("--resume", folder, "--algonauts", other, code=2).stderr
    renamed = (data / "subj02").rename(tmp_path / "scratch")
    assert "already complete" in run("--resume", folder, "--algonauts", renamed).stdout


def test_only_a_run_that_learned_nothing_says_so(stage, tmp_path):
    assert "learned nothing" in stage.result.stderr.splitlines()[-1]
    train, val = files.write_plain(tmp_path)
    assert "learned nothing" not in run(*train, *val, *RIDGE, "--out_dir", tmp_path / "a").text
    for rate in (1e-9, 1e3):
        flags = [*ADAMW, "--lr_init", rate, "--out_dir", tmp_path / str(rate)]
        assert "learned nothing" in run(*train, *val, *flags).stderr

    shuffled = np.random.default_rng(0).permutation(np.load(tmp_path / "responses.npy"))
    np.save(tmp_path / "responses.npy", shuffled)
    run(*train, *val, *RIDGE, "--out_dir", tmp_path / "b")
    assert "learned nothing: val/r ended" in (tmp_path / "b/report.html").read_text()
