"""Nothing is lost: the user's files, a run whose data has moved, and the work of a stopped job."""

import csv
import shutil
import signal

import pytest

from tests import helpers
from tests.helpers import assert_same_run, newest
from tests.methods.mmvid.test_data import add_frames, write
from tests.methods.mmvid.test_runs import SMALL, run, write_language_model

pytestmark = pytest.mark.slow
FLAGS = [*SMALL, "--iters", 4, "--n_sample", 0, "--val_share", 0.3, "--visual"]
WARNING = "this run learned nothing: val/"
# Runs the script, and sends itself a signal at the Nth call of `generate` or `VQGAN.encode`.
DYING = """
import os, runpy, sys
from common.methods.mmvid import sampling, vqgan

_, name, count, number, *sys.argv = sys.argv
owner = sampling if name == "generate" else vqgan.VQGAN
original, calls = getattr(owner, name), []

def dying(*arguments, **options):
    calls.append(name)
    if len(calls) == int(count):
        os.kill(os.getpid(), int(number))
    return original(*arguments, **options)

setattr(owner, name, dying)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_dying(folder, name, count, stop, *flags):
    write(folder / "dying.py", DYING)
    code = 75 if stop == signal.SIGTERM else -stop
    script = helpers.ROOT / "train_mmvid.py"
    return helpers.run(folder / "dying.py", name, count, int(stop), script, *flags, code=code)


def data_flags(root):
    return [*FLAGS, "--image_text_folder", root / "videos", "--captions", root / "captions.csv"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def copy_of(root, target):
    return shutil.copytree(root, target, copy_function=shutil.copy)  # with new times


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for number in range(20):
        add_frames(root / "videos" / str(number), 12 * number)
    write(root / "captions.csv", "".join(f"{number},clip {number % 5}\n" for number in range(20)))
    prompts = "".join(f"clip {number},videos/{number}/0.png\n" for number in range(5))
    write(root / "prompts.csv", f"prompt,control1\n{prompts}")
    return root


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run(*data_flags(root), "--out_dir", folder)
    return folder


def asking(trained, root, output):
    """Ten clips in four batches, whose ends part a prompt's clips."""
    flags = ["--mode", "predict", "--checkpoint", trained, "--input", root / "prompts.csv"]
    return [*flags, "--n_per_sample", 2, "--batch_size", 3, "--output", output]


@pytest.fixture(scope="module")
def predicted(trained, root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    run(*asking(trained, root, folder))
    assert len(contents(folder)) == 21
    return folder


@pytest.mark.parametrize("name", ["generated.csv", "0004_clip-4_1.gif", "0000_clip-0_0.mp4"])
def test_predict_keeps_the_users_files(trained, root, tmp_path, name):
    write(tmp_path / name, "path,caption\r\n0000_mine_0,my own\r\n")
    before = contents(tmp_path)
    assert name in run(*asking(trained, root, tmp_path), code=2).stderr
    assert contents(tmp_path) == before


def test_export_and_the_first_stage_keep_the_users_files(trained, root, tmp_path):
    write(tmp_path / "model.safetensors", "mine")
    export = ["--mode", "export", "--checkpoint", trained, "--output", tmp_path]
    assert "model.safetensors exists" in run(*export, code=2).stderr
    write(tmp_path / "vqgan" / "config.yaml", "mine")
    assert "vqgan/config.yaml" in run(*data_flags(root), "--out_dir", tmp_path, code=2).stderr
    assert contents(tmp_path) == {"model.safetensors": b"mine"}
    assert contents(tmp_path / "vqgan") == {"config.yaml": b"mine"}


@pytest.mark.parametrize(("stop", "ranks"), [(signal.SIGKILL, 2), (signal.SIGTERM, 1)])
def test_a_stopped_prediction_goes_on(trained, root, predicted, tmp_path, stop, ranks):
    folder = tmp_path / "clips"
    run_dying(tmp_path, "generate", 3, stop, *asking(trained, root, folder))
    assert len(list(folder.glob("*.gif"))) == 6 and not (folder / "generated.csv").exists()
    (folder / "0002_clip-2_0.mp4").unlink()  # of the second batch
    moved = copy_of(root, tmp_path / "moved")
    said = run(*asking(trained, moved, folder), "--nproc", ranks)
    with (predicted / "generated.csv").open() as file:
        expected = [f"{folder / row['path']}.gif" for row in csv.DictReader(file)]
    assert said.stdout.splitlines() == expected[3:]
    assert contents(folder) == contents(predicted)


def test_other_control_images_are_not_mixed_in(trained, root, tmp_path):
    moved, folder = copy_of(root, tmp_path / "moved"), tmp_path / "clips"
    run_dying(tmp_path, "generate", 2, signal.SIGKILL, *asking(trained, moved, folder))
    shutil.copy(moved / "videos/9/0.png", moved / "videos/0/0.png")
    said = run(*asking(trained, moved, folder))
    assert "is not used" in said.stderr and len(said.stdout.splitlines()) == 10


def test_moved_data_resumes_and_changed_data_does_not(trained, root, tmp_path):
    first, folder = copy_of(root, tmp_path / "first"), tmp_path / "run"
    run(*data_flags(first), "--out_dir", folder, "--stop_after", 2)
    moved = first.rename(tmp_path / "moved")
    shutil.copy(moved / "videos/9/0.png", moved / "videos/3/5.png")
    assert "video contents" in run(*data_flags(moved), "--out_dir", folder, code=2).stderr
    shutil.copy(root / "videos/3/5.png", moved / "videos/3/5.png")
    assert "encoding" not in run(*data_flags(moved), "--resume", folder).text
    assert_same_run(trained, folder)


def test_a_run_in_its_first_stage_is_never_ignored(trained, root, tmp_path):
    early, branch = tmp_path / "early", tmp_path / "branch"
    fault = {"signal_at_pass": 2, "signal": "SIGTERM", "to": "rank"}
    helpers.run_faulty(fault, "train_mmvid.py", *data_flags(root), "--out_dir", early, code=75)
    assert "already holds a run" in run("--resume", trained, "--out_dir", early, code=2).stderr

    changed = copy_of(root, tmp_path / "changed")
    write(changed / "captions.csv", "".join(f"{number},take {number}\n" for number in range(20)))
    assert "has changed" in run(*data_flags(changed), "--out_dir", early, code=2).stderr
    assert newest(early)["args"]["captions"] == str(root / "captions.csv")

    said = run("--resume", early, "--out_dir", branch, "--stop_after", 1)
    assert f"resuming from {early / 'vqgan'}" in said.stdout
    run("--resume", early, "--out_dir", branch)
    assert_same_run(trained / "vqgan", branch / "vqgan")
    assert_same_run(trained, branch)


def test_the_token_cache_is_written_in_pieces_and_is_optional(trained, root, tmp_path):
    flags = [*data_flags(root), "--vae_path", trained / "vqgan", "--cache_dir"]
    killed = [*flags, tmp_path / "cache", "--out_dir", tmp_path / "killed"]
    run_dying(tmp_path, "encode", 3, signal.SIGKILL, *killed)
    assert "2 of 3 rows are cached" in run(*killed).stdout
    assert_same_run(trained, tmp_path / "killed")
    (file,) = (tmp_path / "cache").glob("*.rows")

    said = run(*flags, file, "--out_dir", tmp_path / "uncached")  # a file in the folder's place
    assert said.stderr.count("--cache_dir") == 1
    assert_same_run(trained, tmp_path / "uncached")


def test_starting_files_may_go(trained, root, tmp_path):
    start, folder = shutil.copytree(trained, tmp_path / "start"), tmp_path / "run"
    write(start / "merges.txt", "\n".join(["#version", *newest(trained)["about"]["merges"]]))
    flags = [*data_flags(root), "--dalle_path", start, "--vae_path", start / "vqgan"]
    flags += ["--bpe_path", start / "merges.txt", "--out_dir", folder]
    run(*flags, "--stop_after", 2)
    shutil.rmtree(start)
    run(*flags)
    assert newest(folder)["step"] == 4


def test_a_language_model_from_a_folder_is_stored(trained, root, tmp_path):
    write_language_model(tmp_path / "words", seed=0)
    write_language_model(tmp_path / "other", seed=1)
    flags = [*data_flags(root), "--vae_path", trained, "--fixed_language_model", "words"]
    flags += ["--save_every", 2]
    folder = tmp_path / "run"
    run(*flags, "--out_dir", tmp_path / "whole", cwd=tmp_path)
    shutil.copytree(tmp_path / "whole", folder)
    max((folder / "checkpoints").iterdir()).unlink()
    (folder / "best.pt").unlink()
    shutil.rmtree(tmp_path / "words")
    run(*flags, "--out_dir", folder, cwd=tmp_path)
    assert_same_run(tmp_path / "whole", folder)

    run("--mode", "export", "--checkpoint", folder, "--output", tmp_path)
    export = ["--mode", "eval", "--checkpoint", tmp_path / "model.safetensors"]
    assert run(*export).metrics | {"step": 4} == helpers.read_rows(folder)[-1]
    said = run(*export, "--fixed_language_model", tmp_path / "other", code=2)
    assert "has other weights" in said.stderr


def test_stages_that_learned_nothing_say_so(root, tmp_path):
    flags = [*data_flags(root), "--vae_learning_rate", 1e-9, "--learning_rate", 1e-9]
    stopped = run(*flags, "--out_dir", tmp_path, "--stop_after", 2)
    assert stopped.stderr.count(WARNING) == 1  # the first stage is whole
    assert f"{WARNING}psnr" in (tmp_path / "vqgan" / "report.html").read_text()
    last_lines = "\n".join(run("--resume", tmp_path).stderr.splitlines()[-2:])
    for text in (last_lines, (tmp_path / "report.html").read_text()):
        assert f"{WARNING}psnr of the VQGAN" in text and f"{WARNING}msm" in text
