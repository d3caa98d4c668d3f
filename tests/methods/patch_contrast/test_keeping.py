"""Patch contrast keeps a user's files, a moved run and a stopped prediction's rows, and says when
it has learned nothing."""

import shutil
import signal

import pytest
import torch

from tests import helpers
from tests.helpers import assert_same_run, column, newest
from tests.stages import write_photos

SCRIPT = "train_patch_contrast.py"
SHORT = ["--preset", "tiny", "--batch_size", 8, "--epochs", 2, "--eval_every", 2]
pytestmark = pytest.mark.slow

DYING = """
import os, runpy, sys
from common.methods.patch_contrast.model import ViT

forward, sizes = ViT.forward, []

def counted(backbone, images):
    sizes.append(len(images))
    if len(sizes) == int(os.environ["BATCH"]):
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    print(len(images), flush=True)
    return forward(backbone, images)

ViT.forward = counted
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(*flags, **options):
    return helpers.run(SCRIPT, *flags, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_photos(folder)
    return folder


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run(*SHORT, "--data_root", data, "--out_dir", folder)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def results(folder):
    return {name: data for name, data in contents(folder).items() if name[0] != "."}


def move(source, target):
    """As to another disk, which gives each file a new time."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    shutil.rmtree(source)
    return target


def command(mode, trained, data, output):
    source = ["--input", data / "val"] if mode == "predict" else []
    return ["--mode", mode, "--checkpoint", trained, *source, "--output", output]


# ---------------------------------------------------------------------------------- users' files


@pytest.mark.parametrize(
    "mode, output, name",
    [
        ("predict", "", "features.npy"),
        ("predict", "mine.npy", "mine.paths.csv"),
        ("export", "", "backbone.safetensors"),
        ("export", "mine.pt", "mine.pt"),
        ("export", "", "backbone.vit.json"),
    ],
)
def test_a_file_of_the_users_is_refused(trained, data, tmp_path, mode, output, name):
    (tmp_path / name).write_text("path\r\n1.png\r\n")
    before = contents(tmp_path)
    message = run(*command(mode, trained, data, tmp_path / output), code=2).stderr
    assert f"{tmp_path / name} exists" in message
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "mode, output", [("predict", ""), ("export", ""), ("export", "backbone.pth")]
)
def test_our_results_are_replaced(trained, data, tmp_path, mode, output):
    flags = command(mode, trained, data, tmp_path / output)
    run(*flags)
    names = results(tmp_path).keys()
    (tmp_path / "backbone.json").write_text("mine")
    run(*flags)
    assert results(tmp_path).keys() == {*names, "backbone.json"}
    assert (tmp_path / "backbone.json").read_text() == "mine"


# ------------------------------------------------------------------------------------ moved data


def test_moved_data_resumes_and_changed_data_does_not(trained, data, tmp_path):
    old = shutil.copytree(data, tmp_path / "old")
    flags = [*SHORT, "--out_dir", tmp_path / "run"]
    run(*flags, "--data_root", old, "--stop_after", 3)
    new = move(old, tmp_path / "new 2")

    for split, role in (("train", "training"), ("val", "validation")):
        shutil.copy(new / split / "1.png", new / split / "0.png")
        assert f"{role} file contents was" in run(*flags, "--data_root", new, code=2).stderr
        shutil.copy(data / split / "0.png", new / split / "0.png")
    run(*flags, "--data_root", new)
    assert_same_run(trained, tmp_path / "run")


def test_a_run_outlasts_its_init_and_is_still_compared_with_it(trained, data, tmp_path):
    old, folder = shutil.copytree(data, tmp_path / "old"), tmp_path / "run"
    shutil.copy(max(trained.glob("checkpoints/*")), old / "start.pt")

    def paths(root):
        folders = ["--data_root", root / "train", "--val_root", root / "val"]
        return [*folders, "--init", root / "start.pt"]

    flags = [*SHORT, "--lr_base", 1e-9, "--out_dir", folder]
    assert "learned nothing" not in run(*flags, *paths(old), "--stop_after", 4).text
    new = move(old, tmp_path / "new")
    assert "--init has moved" in run(*flags, *paths(new), "--stop_after", 5).stdout

    (new / "start.pt").unlink()
    alone = shutil.copy(max(folder.glob("checkpoints/*")), tmp_path / "alone.pt")
    result = run("--resume", alone, "--out_dir", tmp_path / "end")
    first = column(trained, "val/correspondence")[-1]
    assert f"no better than the {first + 0.01:.3g} of the --init model" in result.stderr
    metrics = run("--mode", "eval", "--checkpoint", tmp_path / "end").metrics
    assert metrics["val/images"] == 5


def test_without_validation_photos_nothing_is_scored(data, tmp_path):
    run(*SHORT, "--data_root", data / "train", "--val_images", 0, "--out_dir", tmp_path)
    assert column(tmp_path, "loss") and not column(tmp_path, "val/correspondence")
    assert "left to score" in run("--mode", "eval", "--checkpoint", tmp_path, code=2).stderr


def test_a_run_and_its_export_score_only_photos_that_are_new(data, tmp_path):
    root = shutil.copytree(data, tmp_path / "photos")
    (root / "val").rename(root / "test")
    run(*SHORT, "--data_root", root, "--out_dir", tmp_path / "run")
    assert column(tmp_path / "run", "val/images") == [3, 3]
    assert column(tmp_path / "run", "test/images") == [5]
    flags = ["--mode", "eval", "--checkpoint", tmp_path / "run", "--batch_size", 31]
    assert run(*flags).metrics["val/images"] == 3  # a new run would hold out one
    run("--mode", "export", "--checkpoint", tmp_path / "run", "--output", tmp_path / "export")
    shutil.rmtree(root)
    for source in ("run", "export"):
        flags = ["--mode", "eval", "--checkpoint", tmp_path / source, "--val_root", data]
        assert run(*flags).metrics["val/images"] == 3 + 5
    assert run(*flags, "--allow_overlap").metrics["val/images"] == 37


def test_a_collapsed_run_says_so(data, tmp_path):
    flags = ["--data_root", data / "train", "--out_dir", tmp_path]
    result = run(*SHORT, *flags, "--lr_base", 100, "--nproc", 2)
    assert "learned nothing: val/correspondence" in result.stderr.splitlines()[-1]
    assert "learned nothing" in (tmp_path / "report.html").read_text()


# ------------------------------------------------------------------------------------ prediction


@pytest.fixture
def predict(trained, data, tmp_path):
    """Predict on 32 photos in 4 batches, one with a bad file. Return how many were computed."""
    shutil.copytree(data / "train", tmp_path / "photos")
    (tmp_path / "photos/3.png").write_text("broken")
    (tmp_path / "dying.py").write_text(DYING)

    def call(output, *flags, batch=0, by=signal.SIGKILL):
        script = [tmp_path / "dying.py", helpers.ROOT / SCRIPT, "--mode", "predict"]
        source = ["--checkpoint", trained, "--input", tmp_path / "photos", "--features", "patch"]
        code = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 75}[by] if batch else 0
        env = {"BATCH": str(batch), "SIGNAL": str(int(by))}
        flags = [*source, "--output", tmp_path / output, *flags]
        result = helpers.run(*script, *flags, env=env, code=code)
        return sum(map(int, result.stdout.split()))

    return call


def test_a_stopped_prediction_goes_on_after_a_move_and_on_two_ranks(predict, trained, tmp_path):
    assert predict("out", batch=2) == 7
    assert predict("out", batch=2, by=signal.SIGTERM) == 8
    assert not (tmp_path / "out/features.npy").exists()

    moved = ["--input", move(tmp_path / "photos", tmp_path / "moved")]
    assert predict("whole", *moved) == 31
    assert predict("out", *moved) == 16
    assert results(tmp_path / "out") == results(tmp_path / "whole")

    flags = ["--mode", "predict", "--checkpoint", trained, *moved, "--features", "patch"]
    result = run(*flags, "--output", tmp_path / "two", "--nproc", 2)
    assert "no effect" not in result.stderr
    assert results(tmp_path / "two") == results(tmp_path / "whole")


def test_rows_of_other_weights_flags_or_photos_are_not_used(predict, trained, tmp_path):
    predict("out", batch=3)
    saved = newest(trained)
    saved["model"]["backbone.net.norm.bias"] += 1
    torch.save(saved, tmp_path / "other.pt")
    assert predict("out", "--checkpoint", tmp_path / "other.pt") == 31
    assert predict("out", "--features", "image") == 31
    assert predict("out", "--precision", "bf16") == 31
    shutil.copy(tmp_path / "photos/1.png", tmp_path / "photos/0.png")
    assert predict("out") == 31
