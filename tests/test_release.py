"""The release, taken from git, beside today's code. What its users wrote and stored must work."""

import platform
import shutil
import subprocess

import pytest
import torch

from common import checkpoint
from tests.helpers import ROOT, assert_same_state, column, newest, read_rows, run
from tests.public_names import FILE
from tests.stages import RELEASED, STEPS, make_stage

pytestmark = pytest.mark.slow
RELEASE = "11e5f5d"
STORED_STEPS = 20
EXPORTS = {  # --output, and the file in it that serves as a --checkpoint
    "neural": ("", "subj01.chkpt"),
    "xkd": ("", "video_teacher.safetensors"),
    "patch_contrast": ("", "backbone.safetensors"),
    "tagger": ("model.safetensors", "model.safetensors"),
    "vqgan": ("", "model.safetensors"),
    "mmvid": ("", "model.safetensors"),
}


def unpack_release(folder):
    """Return whether the git history reaches back to it."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return False
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return True


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("release")
    if not unpack_release(folder):
        pytest.skip(f"needs the git history back to {RELEASE}")
    return folder


def run_released(release, script, *flags):
    return run(release / script, *flags, env={"PYTHONPATH": str(release), "FRESH_RANKS": "1"})


@pytest.fixture(scope="module", params=RELEASED)
def stage(request, release, tmp_path_factory):
    """A stage, with a run that the release left unfinished, and three ways to run its script."""
    stage = make_stage(request.param, tmp_path_factory.mktemp(request.param))
    stage.name, stage.stored = request.param, tmp_path_factory.mktemp("stored")
    copy = shutil.copy(release / stage.script, tmp_path_factory.mktemp("user"))
    stage.released = lambda *flags: run_released(release, stage.script, *flags)
    stage.copied = lambda *flags: run(copy, *flags)
    stage.today = lambda *flags: run(stage.script, *flags)
    stage.released(*stage.command(), "--out_dir", stage.stored, "--stop_after", STORED_STEPS)
    assert len(column(stage.stored, "loss")) == STORED_STEPS
    assert not (stage.stored / "code/common/_moved.py").exists(), "that was today's code"
    return stage


def assert_same_training(stage, then, now):
    if stage.name != "xkd" or platform.machine() == "x86_64":
        rows = read_rows(now)
        if read_rows(then)[0]["step"] > 0:  # in the release, only patch contrast scored step 0
            rows = [row for row in rows if row["step"] > 0]
        assert rows == read_rows(then)
        return assert_same_state(then, now)
    # XKD adds its six terms in the order that the release's `sum` has on x86. Elsewhere the last
    # bit of the logged total may differ, though no gradient can.
    assert column(now, "loss") == pytest.approx(column(then, "loss"), rel=1e-6)
    torch.testing.assert_close(newest(now)["model"], newest(then)["model"], rtol=0, atol=0)


def test_the_list_of_names_holds_all_of_the_release(release):
    listed = run_released(release, ROOT / "tests/public_names.py").stdout.splitlines()
    assert "common.nets.vqgan:VQGAN.encode(self, pixels)" in listed
    assert {"common.run:Run.forward(self, *nets)", "common.run:Run.eval_due"} <= set(listed)
    assert set(listed) <= set(FILE.read_text().splitlines())


@pytest.mark.parametrize("script", ["today", "copied"])
def test_training_gives_the_bits_of_the_release(stage, script, tmp_path):
    getattr(stage, script)(*stage.command(), "--out_dir", tmp_path, "--stop_after", STORED_STEPS)
    assert_same_training(stage, stage.stored, tmp_path)
    assert newest(stage.stored)["args"].items() <= newest(tmp_path)["args"].items()


def test_a_stored_run_resumes(stage, tmp_path):
    for script in ("released", "today", "copied"):
        folder = shutil.copytree(stage.stored, tmp_path / script)
        getattr(stage, script)("--resume", folder)
        assert read_rows(folder)[-1]["step"] == STEPS
        assert_same_training(stage, tmp_path / "released", folder)


def test_a_stored_run_evaluates(stage):
    flags = ["--mode", "eval", "--checkpoint", stage.stored]
    expected = stage.released(*flags).metrics
    assert stage.copied(*flags).metrics == expected
    assert stage.today(*flags).metrics.items() >= expected.items()


def predictions(script, stage, source, folder):
    given = "clip 1" if stage.name == "mmvid" else stage.data / "val"
    script("--mode", "predict", "--checkpoint", source, "--input", given, "--output", folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_stored_run_exports_and_both_predict(stage, tmp_path):
    output, name = EXPORTS[stage.name]
    for script in ("released", "today", "copied"):
        flags = ["--checkpoint", stage.stored, "--output", tmp_path / script / output]
        getattr(stage, script)("--mode", "export", *flags)
        then, now = (checkpoint.load(tmp_path / each / name) for each in ("released", script))
        weights = "network" if stage.name == "neural" else "model"
        torch.testing.assert_close(now[weights], then[weights], rtol=0, atol=0)
    export = tmp_path / "released" / name
    if stage.name == "vqgan":  # which has nothing to predict
        flags = ["--mode", "eval", "--checkpoint", export]
        assert stage.today(*flags).metrics == stage.released(*flags).metrics
        return
    for kind, source in (("run", stage.stored), ("export", export)):
        expected = predictions(stage.released, stage, source, tmp_path / f"{kind} then")
        assert expected
        for script in ("today", "copied"):
            found = predictions(getattr(stage, script), stage, source, tmp_path / kind / script)
            assert found.items() >= expected.items()


@pytest.mark.parametrize("script", ["today", "copied"])
def test_a_command_repeats_over_what_the_release_wrote(stage, script, tmp_path):
    output = tmp_path / "export" / EXPORTS[stage.name][0]
    for runner in (stage.released, getattr(stage, script)):
        runner("--mode", "export", "--checkpoint", stage.stored, "--output", output)
    assert (tmp_path / "export" / EXPORTS[stage.name][1]).exists()
    if stage.name != "vqgan":
        expected = predictions(stage.released, stage, stage.stored, tmp_path / "rows")
        found = predictions(getattr(stage, script), stage, stage.stored, tmp_path / "rows")
        assert found.items() >= expected.items()


def test_a_run_on_the_releases_mmvid_demo_continues(release, tmp_path):
    flags = "--vae_iters 3 --iters 4 --eval_num 4 --log_every 1 --mp_T 2 --n_sample 0".split()
    then = tmp_path / "then"
    run_released(release, "train_mmvid.py", *flags, "--out_dir", then, "--stop_after", 2)
    resumed, repeated = (shutil.copytree(then, tmp_path / name) for name in ("resumed", "repeated"))
    run_released(release, "train_mmvid.py", "--resume", then)
    run("train_mmvid.py", "--resume", resumed)
    run("train_mmvid.py", *flags, "--out_dir", repeated)
    for now in (resumed, repeated):
        assert_same_state(then, now)
        assert read_rows(now)[-1].items() > read_rows(then)[-1].items()
