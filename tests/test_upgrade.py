"""What each release stored still resumes, on its own split, and evaluates, predicts and exports."""

import compileall
import shutil

import numpy as np
import pytest
import torch

from common import checkpoint, upgrade
from common.data import fingerprints, splits
from common.methods.neural.model import Tower, for_read_out
from tests.helpers import newest, read_rows, run, unpack_release
from tests.methods.neural.helpers import parse
from tests.stages import FLAGS, make_stage
from tests.test_backbones import FAMILIES

FIRST, SECOND = "11e5f5d", "ba75d74"
STORED = [(FIRST, name) for name in FLAGS if name != "finetune"]
STORED += [(SECOND, name) for name in FLAGS]
LEFT_OUT = ["--row_order"]  # newer than the releases
LEFT_OUT += ["--val_images", "--val_responses", "--val_root", "--imgs_val", "--val_folder"]
EXPORTS = {  # --output, and the file in it that serves as a --checkpoint
    "neural": ("", "subj01.chkpt"),
    "xkd": ("", "video_teacher.safetensors"),
    "patch_contrast": ("", "backbone.safetensors"),
    "finetune": ("", "classifier.safetensors"),
    "tagger": ("model.safetensors", "model.safetensors"),
}


@pytest.fixture(scope="module")
def code_of(tmp_path_factory):
    """A release's folder. Its tests share it, so that it is compiled once."""
    releases = tmp_path_factory.mktemp("releases")

    def unpacked(release):
        if not ((releases / release).exists() or unpack_release(release, releases / release)):
            pytest.skip(f"needs the git history back to {release}")
        compileall.compile_dir(releases / release / "common", quiet=1)
        return releases / release

    return unpacked


def with_a_hold_out(stage, name):
    """The stage's flags without its validation set, and its data with a copy and a test/ folder,
    which today's rule would treat otherwise."""
    flags = stage.command()
    for flag in set(LEFT_OUT) & set(flags):
        del flags[flags.index(flag) : flags.index(flag) + 2]
    if name in ("xkd", "finetune"):
        shutil.rmtree(stage.data / "val")
        table = (stage.data / "labels.csv").read_text().splitlines()
        rows = [row.rpartition(",")[0] for row in table if not row.startswith("val")]
        (stage.data / "labels.csv").write_text("\n".join(rows))
    elif name != "neural":
        shutil.copytree(stage.data / "val", stage.data / "train/test")
        for path in stage.data.glob("train/1.*"):
            shutil.copy(path, path.with_stem("copy"))
    return flags + ([] if name == "patch_contrast" else ["--val_share", 0.25])


@pytest.mark.slow
@pytest.mark.parametrize("release, name", STORED)
def test_a_stored_run(release, name, code_of, tmp_path):
    code = code_of(release)
    stage = make_stage(name, tmp_path / "data")
    folder, old, new = tmp_path / "run", tmp_path / "old", tmp_path / "new"
    output, export = EXPORTS.get(name, ("", "model.safetensors"))
    commands = [
        [*with_a_hold_out(stage, name), "--out_dir", folder, "--stop_after", 2],
        ["--mode", "export", "--checkpoint", folder, "--output", old / output],
    ]
    for flags in commands:
        run(code / stage.script, *flags, env={"PYTHONPATH": str(code), "UNPATCHED": "1"}, cwd=code)
    stored = newest(folder)
    assert "seen" not in stored

    def today(*flags):
        return run(stage.script, *flags)

    today("--mode", "export", "--checkpoint", folder, "--output", new / output)
    then, now = (checkpoint.load(each / export) for each in (old, new))
    weights = "network" if name == "neural" else "model"
    torch.testing.assert_close(now[weights], then[weights], rtol=0, atol=0)
    if name != "vqgan":  # which has nothing to predict
        given = "clip 1" if name == "mmvid" else stage.data / "train"
        flags = ["--mode", "predict", "--input", given, "--output", tmp_path / "rows"]
        for source in (folder, old / export):
            today(*flags, "--checkpoint", source)
            assert any(path.stat().st_size for path in tmp_path.glob("rows/[!.]*"))
    assert today("--mode", "eval", "--checkpoint", folder).metrics

    if name == "tagger":
        flags = ["--mode", "eval", "--checkpoint", folder]
        for leak in (["--imgs_val", stage.data / "train/test"], ["--val_share", 0.5]):
            run(stage.script, *flags, *leak, code=2)
        child = [*commands[0][:-4], "--model_path", folder, "--out_dir", tmp_path / "child"]
        today(*child, "--stop_after", 1)

    # A resume compares each side's files with the stored description, so it proves the split.
    for step in (3, 4):  # the second time, from a checkpoint that today's code wrote
        today("--resume", folder, "--stop_after", step)
    assert [row["step"] for row in read_rows(folder) if "loss" in row] == [1, 2, 3, 4]
    if name == "tagger":  # a run that started from it scores nothing that it was trained on
        held_out = splits.unpack(newest(tmp_path / "child")["seen"], "held_out")
        scored = np.setdiff1d(held_out, splits.unpack(newest(folder)["seen"], "trained"))
        assert read_rows(tmp_path / "child")[0]["val/images"] == len(scored) > 5
    assert any(
        "valid" in key or "scored" in key for key in stored["data"] if key in newest(folder)["data"]
    )


@pytest.mark.slow
def test_a_run_that_stopped_in_its_vqgan_stage_keeps_its_hold_out(code_of, tmp_path):
    code = code_of(SECOND)
    stage, folder = make_stage("mmvid", tmp_path / "data"), tmp_path / "run"
    flags = [*with_a_hold_out(stage, "mmvid"), "--out_dir", folder, "--keep", 0, "--stop_after", 1]
    run(code / stage.script, *flags, env={"PYTHONPATH": str(code), "UNPATCHED": "1"}, cwd=code)
    stored = newest(folder)["data"]
    for run_folder, kept in ((folder, 0), (folder / "vqgan", 2)):  # as if it had been killed there
        (run_folder / "best.pt").unlink(missing_ok=True)
        for path in set(checkpoint.steps(run_folder)) - {checkpoint.step_path(run_folder, kept)}:
            path.unlink()
    for step in (1, 2):
        run(stage.script, "--resume", folder, "--stop_after", step)
    counts = {name: value for name, value in stored.items() if isinstance(value, int)}
    assert counts and counts.items() <= newest(folder)["data"].items()


TOWERS = """
import sys, torch, train_neural
for folder in sys.argv[1:]:
    args = train_neural.parse_args(["--backbone", folder, "--image_size=32", "--layers=none"])
    tower, pixels = train_neural.Tower(args), torch.randint(256, (1, 3, 32, 32))
    features = tower(tower.normalise(pixels).contiguous(memory_format=torch.channels_last))
    stored = tower.spec, tower.state_dict(), tower.fingerprint(), pixels, features
    torch.save(stored, f"{folder}.pt")
"""


@pytest.mark.slow
def test_an_older_encoder_keeps_the_features_of_a_backbone_that_is_now_read_otherwise(
    code_of, tmp_path
):
    code = code_of(SECOND)
    names = ["beit", "convnext", "efficientnet", "clip with its projection", "timm's tuned clip"]
    for name in names:
        save, *settings = FAMILIES[name]
        save(tmp_path / name, *settings)
    (script := tmp_path / "towers.py").write_text(TOWERS)
    env = {"PYTHONPATH": str(code), "UNPATCHED": "1"}
    run(script, *(tmp_path / name for name in names), env=env, cwd=code)

    for name in names:
        spec, weights, fingerprint, pixels, features = torch.load(tmp_path / f"{name}.pt")
        args = parse("--backbone", tmp_path / name, "--image_size=32", "--layers=none")
        of_run = Tower(args, spec)
        of_run.load_state_dict(weights)
        export = upgrade.stored_file({"format": 1, "args": {}, "tower": fingerprint})
        for tower in (of_run, for_read_out(export, of_run.width, args, tmp_path)):
            assert torch.equal(tower(tower.normalise(pixels)), features)
        assert Tower(args).fingerprint() != fingerprint  # which is the key of cached features


def test_a_set_that_was_known_by_parts_of_its_files_is_still_known(tmp_path):
    paths = [tmp_path / "small", tmp_path / "large"]
    paths[0].write_bytes(b"small")
    paths[1].write_bytes(bytes(np.arange(2**19, dtype="<u4")))
    stored = {"photos": "0be84610780ab30b"}  # from the second release
    today = {"photos": fingerprints.of_files(paths)}
    assert upgrade.data_description(stored, today) == today != stored
    paths[0].write_bytes(b"other")
    assert upgrade.data_description(stored, {"photos": fingerprints.of_files(paths)}) == stored
