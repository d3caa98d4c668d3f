"""Users' files, moved data, caches and stopped jobs, through the command line of train_xkd.py."""

import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from common import checkpoint
from common.data.video import write_video
from tests.helpers import ROOT, assert_same_run, newest, run
from tests.stages import make_stage

pytestmark = pytest.mark.slow
SCRIPT = "train_xkd.py"
BRIEF = ["--epochs", 1]
WRAPPER = '''
"""Runs the script, and says "call" at each call of a function. The Nth call strikes first."""
import os, resource, runpy, signal
from common.data import video, video_index
from common.methods.xkd.predict import FeatureExtractor

LIMITS = resource.getrlimit(resource.RLIMIT_FSIZE)

def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**13, LIMITS[1]))

def counted(*arguments, original={function}, calls=[], **options):
    calls.append(None)
    if len(calls) == {call}:
        {strike}
    os.write(1, b"call\\n")
    try:
        return original(*arguments, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, LIMITS)

{function} = counted
runpy.run_path({script!r}, run_name="__main__")
'''


def wrapper(folder, function, call=0, strike="os.kill(os.getpid(), signal.SIGKILL)"):
    text = WRAPPER.format(function=function, call=call, strike=strike, script=str(ROOT / SCRIPT))
    (folder / "wrapper.py").write_text(text)
    return folder / "wrapper.py"


def calls(result):
    return result.stdout.splitlines().count("call")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copy_of(data, folder):
    """The same videos under another name, with new times."""
    return shutil.copytree(data, folder, copy_function=shutil.copyfile)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return make_stage("xkd", tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def trained(stage, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run(SCRIPT, *stage.command(), *BRIEF, "--save_every", 1, "--out_dir", folder)
    return folder


@pytest.fixture(scope="module")
def predict(stage, trained):
    """The flags of a prediction in 8 batches of 4 videos."""
    source = ["--checkpoint", trained, "--input", stage.data / "train"]
    return ["--mode", "predict", *source, "--batch_size", 8, "--clips", 2]


@pytest.fixture(scope="module")
def features(predict, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    run(SCRIPT, *predict, "--output", folder)
    return folder / "features.npz"


# ---------------------------------------------------------------------------------- users' files


def test_predict_replaces_only_its_own_file(predict, features, tmp_path):
    ours, output = dict(np.load(features)), tmp_path / "features.npz"
    np.savez(output, **ours)  # the same bytes, but the user's
    assert output.read_bytes() == features.read_bytes()
    assert str(output) in run(SCRIPT, *predict, "--output", tmp_path, code=2).stderr
    assert contents(tmp_path) == {output: features.read_bytes()}

    output.unlink()
    for _ in range(2):
        run(SCRIPT, *predict, "--output", tmp_path, "--clips", 1)
    assert output.read_bytes() != features.read_bytes()
    np.savez(output, **{**ours, "video": 2 * ours["video"]})
    assert "has been changed" in run(SCRIPT, *predict, "--output", tmp_path, code=2).stderr


def test_export_replaces_only_its_own_files(trained, tmp_path):
    export = ["--mode", "export", "--checkpoint", trained, "--output", tmp_path]
    stored = trained / "backbones/epoch_0001"
    last = tmp_path / "audio_teacher.safetensors"
    save_file(checkpoint.load(stored / last.name)["model"], last)  # the same keys, but the user's
    before = contents(tmp_path)
    assert str(last) in run(SCRIPT, *export, code=2).stderr
    assert contents(tmp_path) == before

    last.unlink()
    for _ in range(2):
        assert "wrote the four backbones" in run(SCRIPT, *export).stderr


def test_a_run_does_not_replace_a_users_backbones(stage, tmp_path):
    theirs = tmp_path / "backbones/epoch_0016/video_student.safetensors"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine")
    assert str(theirs) in run(SCRIPT, *stage.command(), "--out_dir", tmp_path, code=2).stderr
    assert theirs.read_text() == "mine"


# ------------------------------------------------------------------------------------ moved data


def test_a_run_follows_its_data_and_outlives_its_starting_files(stage, trained, tmp_path):
    def given(folder):
        files = sorted(folder.glob("start/*_student.safetensors"))
        return ["--data_dir", folder / "videos", "--init", *files]

    old, new, folder = tmp_path / "old", tmp_path / "new", tmp_path / "run"
    copy_of(stage.data / "train", old / "videos")  # with no val/, so a share is held out
    copy_of(trained / "backbones/epoch_0001", old / "start")
    flags = [*stage.command(), *BRIEF, "--batch_size", 4, "--val_share", 0.2, "--transcode"]
    run(SCRIPT, *flags, *given(old), "--out_dir", tmp_path / "unbroken")
    run(SCRIPT, *flags, *given(old), "--out_dir", folder, "--stop_after", 1)
    copy_of(old, new)
    shutil.rmtree(old)

    teachers = ["--init", *sorted(new.glob("start/*_teacher.safetensors"))]
    result = run(SCRIPT, *flags, *given(new), *teachers, "--out_dir", folder, code=2)
    assert "--init was" in result.stderr
    run(SCRIPT, *flags, *given(new), "--out_dir", folder, "--stop_after", 2)
    shutil.rmtree(new / "start")
    videos = (new / "videos").rename(tmp_path / "renamed")
    run(SCRIPT, "--resume", folder, "--data_dir", videos)
    assert_same_run(tmp_path / "unbroken", folder)
    evaluation = ["--mode", "eval", "--checkpoint", folder, "--data_dir", videos]
    assert run(SCRIPT, *evaluation).metrics["val/clips"] == 6


def test_other_videos_under_the_same_names_are_refused(stage, trained, tmp_path):
    data = copy_of(stage.data, tmp_path / "data")
    shutil.copyfile(data / "val/0.mp4", data / "val/1.mp4")
    flags = ["--resume", trained, "--out_dir", tmp_path / "run", "--data_dir", data]
    assert "the data has changed" in run(SCRIPT, *flags, code=2).stderr


# ---------------------------------------------------------------------------------------- caches


def test_a_killed_indexing_goes_on_and_a_moved_folder_needs_none(stage, tmp_path):
    old = tmp_path / "old"  # 37 videos in one set, so that they fill more than a batch of 32
    copy_of(stage.data / "train", old)
    copy_of(stage.data / "val", old / "more")
    flags = [*stage.command(), "--cache_dir", tmp_path / "cache", "--stop_after", 1]
    flags += ["--eval_clips", 2, "--data_dir"]
    function = "video_index._Scan.load"
    run(wrapper(tmp_path, function, call=35), *flags, old, code=-signal.SIGKILL)

    counting = wrapper(tmp_path, function)
    assert calls(run(counting, *flags, old)) == 37 - 32
    assert calls(run(counting, *flags, copy_of(old, tmp_path / "new"))) == 0


def test_copies_are_found_after_a_move_but_not_after_an_edit_of_their_code(stage, tmp_path):
    flags = [*stage.command(), "--cache_dir", tmp_path / "cache", "--transcode", "--stop_after", 1]
    counting = wrapper(tmp_path, "video.write_video")
    made = calls(run(counting, *flags))
    assert made == 16 + 5  # one update, and the validation videos
    assert calls(run(counting, *flags, "--data_dir", copy_of(stage.data, tmp_path / "new"))) == 0

    source = tmp_path / "edited"
    shutil.copytree(ROOT / "common", source / "common")
    file = source / "common/methods/xkd/copies.py"
    file.write_text(file.read_text().replace('"keyframe_every": 16', '"keyframe_every": 2'))
    assert calls(run(counting, *flags, env={"PYTHONPATH": str(source)})) == made


def test_an_unwritable_cache_costs_one_warning(stage, tmp_path):
    (tmp_path / "cache").write_text("a file")
    flags = [*stage.command(), *BRIEF, "--cache_dir", tmp_path / "cache", "--transcode"]
    result = run(SCRIPT, *flags, "--workers", 2, "--out_dir", tmp_path / "run")
    assert result.stderr.count("Set --cache_dir") == 1
    assert newest(tmp_path / "run")["step"] == 2


def test_copies_that_fail_midway_in_the_workers_cost_one_warning(stage, tmp_path):
    script = wrapper(tmp_path, "video.write_video", call=2, strike="fill_the_disk()")
    flags = [*stage.command(), *BRIEF, "--cache_dir", tmp_path / "cache", "--transcode"]
    result = run(script, *flags, "--workers", 2, "--out_dir", tmp_path / "run")
    assert result.stderr.count("Set --cache_dir") == 1
    assert "the videos themselves are read" in result.stderr
    assert newest(tmp_path / "run")["step"] == 2
    assert list(tmp_path.glob("cache/copies/**/*.mp4"))


# ------------------------------------------------------------------------------------ prediction


@pytest.mark.parametrize("name, code", [("SIGKILL", -signal.SIGKILL), ("SIGTERM", 75)])
def test_a_stopped_prediction_goes_on_after_a_move(name, code, stage, predict, features, tmp_path):
    flags = [*predict, "--output", tmp_path / "out"]
    strike = f"os.kill(os.getpid(), signal.{name})"
    run(wrapper(tmp_path, "FeatureExtractor.rows", 4, strike), *flags, code=code)
    assert not (tmp_path / "out/features.npz").exists()

    moved = copy_of(stage.data / "train", tmp_path / "moved")
    assert calls(run(wrapper(tmp_path, "FeatureExtractor.rows"), *flags, "--input", moved)) == 8 - 3
    found, expected = np.load(tmp_path / "out/features.npz"), np.load(features)
    assert found["paths"].tolist() == [str(moved / f"{number}.mp4") for number in range(32)]
    for modality in ("video", "audio"):
        torch.testing.assert_close(found[modality], expected[modality], rtol=0, atol=0)
    assert not list(tmp_path.glob("out/*.partial"))


def test_other_weights_flags_or_videos_take_no_finished_rows(stage, trained, predict, tmp_path):
    flags = [*predict, "--output", tmp_path / "out"]
    run(wrapper(tmp_path, "FeatureExtractor.rows", call=4), *flags, code=-signal.SIGKILL)
    other_videos = copy_of(stage.data / "train", tmp_path / "other")
    shutil.copyfile(other_videos / "0.mp4", other_videos / "1.mp4")
    other_weights = min(trained.glob("checkpoints/*.pt"))

    counting = wrapper(tmp_path, "FeatureExtractor.rows")
    changes = [["--checkpoint", other_weights], ["--input", other_videos], ["--n_fft", 128]]
    for change in changes:
        assert calls(run(counting, *flags, *change)) == 8, change


def test_two_ranks_predict_the_same_bytes(predict, features, tmp_path):
    result = run(SCRIPT, *predict, "--output", tmp_path, "--nproc", 2)
    assert "--nproc" not in result.stderr
    assert (tmp_path / "features.npz").read_bytes() == features.read_bytes()


# -------------------------------------------------------------------------------------- learning


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Videos in no class folders, whose sound is low if they are dark."""
    folder, rng = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    for number in range(40):
        kind = number % 2
        frames = rng.integers(64, size=(4, 16, 16, 3), dtype=np.uint8) + 160 * kind
        sound = np.sin(np.arange(8000) / (4 - 3 * kind)) / 3 + rng.normal(0, 0.01, 8000)
        write_video(folder / f"{number}.mp4", frames, 4, sound, 8000, sound_codec="flac")
    return folder


@pytest.mark.parametrize("rate, warns", [(1e-9, True), (5, True), (5e-3, False)])
def test_a_run_that_learned_nothing_says_so(rate, warns, stage, pairs, tmp_path):
    flags = [*stage.command(), "--data_dir", pairs, "--val_share", 0.2, "--base_lr", rate]
    flags += ["--eval_every", 16, "--save_every", 32]
    result = run(SCRIPT, *flags, "--out_dir", tmp_path)
    assert ("learned nothing" in result.stderr) == warns
    assert ("learned nothing" in (tmp_path / "report.html").read_text()) == warns
