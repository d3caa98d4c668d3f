"""The tagger loses nothing: neither users' files, nor a run whose data moved, nor finished rows."""

import json
import os
import shutil
import signal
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


@pytest.fixture
def photos(data, tmp_path):
    return shutil.copytree(data / "val", tmp_path / "photos")


def predict(trained, images):
    flags = ["--checkpoint", trained, "--input", images, "--threshold", 0]
    return ["--mode", "predict", *flags, "--batch_size", 4, "--workers", 0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def assert_refused(command, path, reason=""):
    before = contents(path.parent)
    result = run(SCRIPT, *command, code=2)
    assert str(path) in result.stderr and reason in result.stderr and not result.stdout
    assert contents(path.parent) == before


@pytest.mark.parametrize(
    ("mode", "name", "text"),
    [
        ("export", "model.safetensors", "mine"),
        ("export", "model.onnx", "mine"),
        ("export", "tags.txt", "t0\nt1\nu0\nu1\nu2\n"),
        ("eval", "per_tag.csv", "tag,positives,note\nsky,3,mine\n"),
        ("predict", "tags.jsonl", '{"path": "a.png", "tags": {}}\n{"path": "b", "tags": ["x"]}\n'),
        ("train", "per_tag.csv", "mine"),
    ],
)
def test_a_users_file_is_refused(trained, data, tmp_path, mode, name, text):
    (tmp_path / name).write_text(text)
    command = ["--mode", mode, "--checkpoint", trained, "--output", tmp_path]
    if mode == "predict":
        command += ["--input", data / "val"]
    if mode == "train":
        command = [*SMALL, "--imgs_train", data / "train", "--out_dir", tmp_path]
    assert_refused(command, tmp_path / name)


def test_our_results_are_replaced_until_they_are_edited(trained, photos):
    output = photos.parent / "output"
    source = ["--checkpoint", trained, "--output"]
    export = ["--mode", "export", *source, output / "m.safetensors"]
    commands = [export, ["--mode", "eval", *source, output]]
    commands += [[*predict(trained, photos), "--output", output]]
    for command in commands:
        run(SCRIPT, *command)
        run(SCRIPT, *command)
    (output / "m.tags.txt").write_text("translated\n")
    assert_refused(export, output / "m.tags.txt")


def test_sidecars_harm_no_other_file(trained, photos):
    command = [*predict(trained, photos), "--sidecars"]
    assert_refused([*command, "overwrite", "--sidecar_suffix", "png"], photos / "0.png", "image")
    (photos / "4.bin").write_bytes(b"\x01\x02 no text")
    assert_refused([*command, "append", "--sidecar_suffix", "bin"], photos / "4.bin", "text")
    output = photos / "4.json"
    assert_refused([*command, "--sidecar_suffix", "json", "--output", output], output, "in use")

    (photos / "4.txt").chmod(0o444)
    assert_refused([*command, "append"], photos / "4.txt", "read-only")
    os.link(photos / "3.txt", photos.parent / "hard.txt")
    assert_refused([*command, "overwrite"], photos / "3.txt", "hard link")
    (photos / "2.txt").unlink()
    (photos / "2.txt").symlink_to(photos / "0.txt")
    assert_refused([*command, "append"], photos / "2.txt", "link")
    shutil.copy(photos / "1.png", photos / "1.jpg")
    before = contents(photos)
    assert "kept 6 existing" in run(SCRIPT, *command).stderr and contents(photos) == before
    (photos / "1.txt").rename(photos / "1.png.txt")
    assert_refused(command, photos / "1.txt", "would share")


@pytest.fixture(scope="module")
def dying(tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "dying.py"
    script.write_text(DYING)
    return script


@pytest.fixture(scope="module")
def whole(trained, data, tmp_path_factory):
    """The text that an unbroken prediction writes."""
    output = tmp_path_factory.mktemp("whole") / "tags.jsonl"
    run(SCRIPT, *predict(trained, data / "train"), "--output", output)
    return output.read_text()


def test_two_ranks_write_the_same_rows_in_the_inputs_order(trained, data, whole, tmp_path):
    names = [json.loads(line)["path"] for line in whole.splitlines()]
    assert names == [str(data / f"train/{number}.png") for number in range(32)]
    command = [SCRIPT, *predict(trained, data / "train")]
    printed = run(*command, "--nproc", 2, "--output", tmp_path).stdout
    assert (tmp_path / "tags.jsonl").read_text() == whole
    assert run(*command, "--nproc", 2).stdout == printed and printed.count("\n") == 32


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 75)])
def test_predict_continues_on_moved_input(trained, data, whole, dying, tmp_path, number, code):
    output = ["--output", tmp_path / "out"]
    command = [*predict(trained, data / "train"), *output]
    first = run(dying, *command, env={"SIGNAL": str(int(number))}, code=code)
    (partial,) = (tmp_path / "out").glob("*.partial")
    rows = [json.loads(line) for line in partial.read_text().splitlines()]
    assert len(rows) == first.stdout.count("\n") == 8 and rows[0].keys() >= {"path", "tags"}

    moved = shutil.copytree(data / "train", tmp_path / "moved")
    assert run(dying, *predict(trained, moved), *output).stdout.count("\n") == 24
    expected = whole.replace(str(data / "train"), str(moved))
    assert (tmp_path / "out/tags.jsonl").read_text() == expected and not partial.exists()


def test_predict_uses_no_row_of_an_image_that_was_replaced(trained, dying, tmp_path):
    """Among so many files of one size that a look at some of them would miss it."""
    (photos := tmp_path / "photos").mkdir()
    for number in range(2001):
        Image.new("RGB", (2, 2)).save(photos / f"{number}.bmp")
    Image.new("RGB", (2, 2), "white").save(photos / "2001.bmp")
    command = [dying, *predict(trained, photos), "--batch_size", 77, "--output", tmp_path]
    run(*command, env={"SIGNAL": "9"}, code=-9)
    shutil.copy(photos / "2001.bmp", photos / "1.bmp")
    assert "is not used" in run(*command).stderr
    black, new, *_, white = map(json.loads, (tmp_path / "tags.jsonl").read_text().splitlines())
    assert new["tags"] == white["tags"] != black["tags"]


def test_sidecars_alone_continue_and_need_no_cache(trained, photos, dying, tmp_path):
    for sidecar in photos.glob("*.txt"):
        sidecar.unlink()
    copy = shutil.copytree(photos, tmp_path / "copy")
    flags = ["--batch_size", 1, "--sidecars"]
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    run(dying, *predict(trained, photos), *flags, env={**cache, "SIGNAL": "9"}, code=-9)
    assert len(list(photos.glob("*.txt"))) == 2
    assert run(dying, *predict(trained, copy), *flags, env=cache).stdout.count("\n") == 3

    no_cache = {"XDG_CACHE_HOME": str(photos / "0.png")}
    result = run(SCRIPT, *predict(trained, photos), *flags, "append", env=no_cache)
    assert result.stderr.count("warning:") == 1
    assert contents(photos) == contents(copy) and len(contents(photos)) == 10


def test_a_sidecar_corrected_since_the_stop_is_kept(trained, photos, dying, tmp_path):
    command = [*predict(trained, photos), "--batch_size", 1, "--sidecars", "overwrite"]
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    run(dying, *command, env={**cache, "SIGNAL": "9"}, code=-9)
    (photos / "0.txt").write_text("corrected")
    assert run(dying, *command, env=cache).stdout.count("\n") == 3
    assert (photos / "0.txt").read_text() == "corrected"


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
        "train/3.png": (new / "train/5.png").read_bytes(),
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
    gone = ["--word_vectors", new / "vectors.txt", "--class_map", new / "tags.txt"]
    assert run(SCRIPT, "--mode", "eval", "--checkpoint", tmp_path / "run").metrics["val/mAP"] > 0
    last = max((tmp_path / "run/checkpoints").iterdir())
    assert "u2" in run(SCRIPT, *predict(last, data / "val"), *gone).stdout


def test_a_run_from_ckpt_needs_it_no_more(data, trained, tmp_path):
    start = shutil.copy(trained / "best.pt", tmp_path / "start.pt")
    command = [SCRIPT, "--imgs_train", data / "train", "--ckpt", start, "--out_dir", tmp_path / "a"]
    command += ["--imgs_val", data / "val", "--batch_size", 8, "--workers", 0]  # and no model flags
    run(*command, "--stop_after", 1)
    start.unlink()
    assert "after step 1" in run(*command, "--stop_after", 2).stdout


@pytest.mark.parametrize(("lr", "learns"), [(1e-12, False), (3e-3, True)])
def test_a_run_that_learned_nothing_says_so(data, tmp_path, lr, learns):
    flags = ["--imgs_train", data / "train", "--imgs_val", data / "train", "--lr", lr]
    flags += ["--allow_overlap"]
    result = run(SCRIPT, *SMALL, *flags, "--epochs", 10, "--eval_every", 10, "--out_dir", tmp_path)
    for text in (result.stderr, (tmp_path / "report.html").read_text()):
        assert ("learned nothing" in text) != learns
