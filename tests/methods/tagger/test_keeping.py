"""The tagger loses nothing: neither a run whose files moved, nor finished rows."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from tests.helpers import ROOT, assert_same_run, environment, run
from tests.stages import make_stage

pytestmark = pytest.mark.slow
SCRIPT = "train_tagger.py"
SMALL = ["--preset", "tiny", "--batch_size", 8, "--epochs", 2, "--log_every", 1]
# Runs the script, and sends itself a signal as the model gets its third batch.
DYING = """
import os
import train_tagger

forward, calls = train_tagger.Tagger.forward, []
def dying(self, images):
    calls.append(None)
    if len(calls) == 3:
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return forward(self, images)
if "SIGNAL" in os.environ:
    train_tagger.Tagger.forward = dying
train_tagger.main()
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Wide and tall images, with a class map, word vectors and buckets."""
    folder = make_stage("tagger", tmp_path_factory.mktemp("data")).data
    for number in range(0, 32, 2):
        path = folder / f"train/{number}.png"
        Image.open(path).resize((40, 64)).save(path)
    tags = ["u2", "u1", "u0", "t1", "t0"]
    (folder / "tags.txt").write_text("\n".join(tags))
    (folder / "vectors.txt").write_text("\n".join(f"{tag} {n} 1" for n, tag in enumerate(tags)))
    buckets = {"tall": list(range(0, 32, 2)), "wide": list(range(1, 32, 2))}
    (folder / "arb.json").write_text(json.dumps(buckets))
    return folder


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    flags = ["--imgs_train", data / "train", "--imgs_val", data / "val", "--arb", "auto"]
    run(SCRIPT, *SMALL, *flags, "--epochs", 1, "--out_dir", folder)
    return folder


def predict(trained, images):
    flags = ["--checkpoint", trained, "--input", images, "--threshold", 0]
    return ["--mode", "predict", *flags, "--batch_size", 4, "--workers", 0]


@pytest.fixture(scope="module")
def dying(tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "dying.py"
    script.write_text(DYING)
    return script


def test_predict_continues_on_moved_input(trained, data, dying, tmp_path):
    output = ["--output", tmp_path / "out"]
    first = run(dying, *predict(trained, data / "train"), *output, env={"SIGNAL": "9"}, code=-9)
    assert first.stdout.count("\n") == 8
    moved = shutil.copytree(data / "train", tmp_path / "moved")
    assert run(dying, *predict(trained, moved), *output).stdout.count("\n") == 24
    run(SCRIPT, *predict(trained, moved), "--output", tmp_path)
    assert (tmp_path / "out/tags.jsonl").read_text() == (tmp_path / "tags.jsonl").read_text()


def test_printing_ends_once_nobody_reads(trained, data, dying):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, dying, *map(str, predict(trained, data / "train"))]
    env = environment(SIGNAL="9")  # so it must not reach the third batch
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=env, cwd=ROOT)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def placed(data, trained, folder):
    """Copy the data and the starting files to `folder`, and return the flags that name them."""
    shutil.copytree(data, folder, copy_function=shutil.copy)
    shutil.copy(trained / "best.pt", folder / "start.pt")
    rows = [f"{folder}/train/{n}.png,t{n % 2};u{n % 3}" for n in range(32)]
    (folder / "labels.csv").write_text("\n".join(["path,tags", *rows]))
    flags = ["--label_train", folder / "labels.csv", "--class_map", folder / "tags.txt"]
    return [*flags, "--arb", folder / "arb.json", "--imgs_val", folder / "val"]


def test_everything_may_move_but_not_change(data, trained, tmp_path):
    def command(folder, flags):
        start = ["--model_path", folder / "start.pt", "--word_vectors", folder / "vectors.txt"]
        return [SCRIPT, *SMALL, *flags, *start, "--zsl", 1, "--out_dir", tmp_path / "run"]

    old, new = tmp_path / "old", tmp_path / "new place"
    first = command(old, placed(data, trained, old))
    run(*first, "--out_dir", tmp_path / "whole")
    run(*first, "--stop_after", 2)
    shutil.rmtree(old)
    second = command(new, placed(data, trained, new))
    run(*second, "--stop_after", 4)

    changes = {
        "vectors.txt": (new / "vectors.txt").read_bytes().replace(b"0 1", b"7 1"),
        "arb.json": json.dumps({"all": list(range(32))}).encode(),
    }
    for name, changed in changes.items():
        original = (new / name).read_bytes()
        (new / name).write_bytes(changed)
        assert "has changed since" in run(*second, code=2).stderr
        (new / name).write_bytes(original)

    for name in ("start.pt", "vectors.txt", "tags.txt"):
        (new / name).unlink()
    run(*second)
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_a_run_from_ckpt_needs_it_no_more(data, trained, tmp_path):
    start = shutil.copy(trained / "best.pt", tmp_path / "start.pt")
    command = [SCRIPT, "--imgs_train", data / "train", "--ckpt", start, "--out_dir", tmp_path / "a"]
    command += ["--imgs_val", data / "val", "--batch_size", 8, "--workers", 0]  # and no model flags
    run(*command, "--stop_after", 1)
    start.unlink()
    assert "after step 1" in run(*command, "--stop_after", 2).stdout


def test_a_run_that_learned_nothing_says_so(data, tmp_path):
    flags = ["--imgs_train", data / "train", "--imgs_val", data / "train", "--lr", 1e-12]
    flags += ["--allow_overlap"]
    result = run(SCRIPT, *SMALL, *flags, "--out_dir", tmp_path)
    for text in (result.stderr, (tmp_path / "report.html").read_text()):
        assert "learned nothing" in text
