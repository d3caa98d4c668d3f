"""The core loses nothing: not a user's files, not a moved run, and not a long job's work."""

import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, environment, newest, read_rows, run, wait_for_step

TOY = "tests/toy.py"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run(TOY, "--out_dir", folder, "--bad", 7)
    return folder


@pytest.mark.parametrize("name", ["config.yaml", "code/toy.py", "scores/a.csv", "best.pt"])
def test_a_folder_with_a_file_of_the_users_is_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert name in run(TOY, "--out_dir", tmp_path, code=2).stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]
    assert (tmp_path / name).read_text() == "mine"


def test_a_folder_with_other_things_stays_usable_also_before_the_first_save(tmp_path):
    others = ["slurm-1.out", "log.txt", "pictures/1_cat.jpg", ".notes.7.tmp"]
    (tmp_path / "pictures").mkdir()
    for name in others:
        (tmp_path / name).write_text("mine\n")
    run(TOY, "--out_dir", tmp_path, "--fault", "kill", "--at", 2, code=-signal.SIGKILL)
    assert all((tmp_path / name).read_text().startswith("mine\n") for name in others)
    (tmp_path / "log.txt").write_text("")  # as `> log.txt` does
    run(TOY, "--out_dir", tmp_path)


def test_resuming_into_another_run_is_refused_but_a_branch_goes_on(trained, tmp_path):
    run(TOY, "--out_dir", tmp_path / "a", "--stop_after", 2)
    branch = ["--resume", tmp_path / "a", "--out_dir", tmp_path / "b"]
    run(TOY, *branch, "--stop_after", 4)
    moved = shutil.copytree(tmp_path / "a", tmp_path / "moved")
    run(TOY, "--resume", moved, "--out_dir", tmp_path / "b", "--stop_after", 4)
    run(TOY, "--resume", tmp_path / "a", "--stop_after", 3)
    assert "after step 4" in run(TOY, *branch).stdout
    message = run(TOY, "--resume", trained, "--out_dir", tmp_path / "b", code=2).stderr
    assert str(trained) in message and "already holds a run" in message


def test_a_starting_file_may_move_or_go_but_not_be_another(tmp_path):
    flags = ["--out_dir", tmp_path / "run", "--start"]
    (tmp_path / "a").write_text("weights")
    (tmp_path / "other").write_text("weightz")
    run(TOY, *flags, tmp_path / "a", "--stop_after", 1)
    (tmp_path / "a").rename(tmp_path / "b")
    assert "--start was" in run(TOY, *flags, tmp_path / "other", code=2).stderr
    assert "has moved" in run(TOY, *flags, tmp_path / "b", "--stop_after", 2).stdout
    (tmp_path / "b").unlink()
    run(TOY, "--resume", tmp_path / "run", "--stop_after", 3)
    assert "--start was" in run(TOY, *flags, tmp_path / "other", code=2).stderr


@pytest.mark.parametrize("fault, code", [("kill", -signal.SIGKILL), ("term", 75)])
def test_a_stopped_prediction_goes_on_with_each_row_once(trained, tmp_path, fault, code):
    flags = ["--mode", "predict", "--checkpoint", trained, "--input", "x", "--output"]
    whole = run(TOY, *flags, tmp_path / "whole")
    assert whole.stdout.split() == [str(index) for index in range(61) if index != 7]

    first = run(TOY, *flags, tmp_path / "a", "--fault", fault, "--at", 30, code=code)
    (partial,) = (tmp_path / "a").glob("rows.txt.*.partial")
    with partial.open("a") as file:
        file.write('{"index": 24, "x')
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    second = run(TOY, *flags, moved, "--nproc", 2, "--batch_size", 5)
    assert first.stdout and first.stdout + second.stdout == whole.stdout
    assert (moved / "rows.txt").read_text() == (tmp_path / "whole" / "rows.txt").read_text()
    assert not list(moved.glob("*.partial"))


def test_a_prediction_goes_on_only_with_the_same_given_files(trained, tmp_path):
    flags = ["--mode", "predict", "--checkpoint", trained, "--input", "x", "--output", tmp_path]
    for name, text in {"a": "one", "moved": "one", "other": "two"}.items():
        (tmp_path / name).write_text(text)
    run(TOY, *flags, "--start", tmp_path / "a", "--fault", "term", "--at", 30, code=75)
    assert len(run(TOY, *flags, "--start", tmp_path / "other").stdout.split()) == 60
    same = ["--start", tmp_path / "moved", "--precision", "fp32"]
    assert len(run(TOY, *flags, *same).stdout.split()) == 37


def test_another_prediction_neither_uses_nor_removes_finished_rows(trained, tmp_path):
    flags = ["--mode", "predict", "--checkpoint", trained, "--output", tmp_path, "--input"]
    run(TOY, *flags, "x", "--fault", "term", "--at", 30, code=75)
    other = run(TOY, *flags, "y")
    assert len(other.stdout.split()) == 60
    assert len(run(TOY, *flags, "x", "--baseline", 2).stdout.split()) == 60
    assert len(run(TOY, *flags, "x").stdout.split()) == 37


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_goes_on_when_its_reader_has_gone(tmp_path, ranks):
    command = [sys.executable, ROOT / TOY, "--out_dir", tmp_path, "--nproc", str(ranks)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, env=environment(), **pipes)
    process.stdout.readline()
    process.stdout.close()
    assert process.wait() == 0 and newest(tmp_path)["step"] == 24
    assert "step 24/24" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("on_hangup, code", [(signal.SIG_DFL, 75), (signal.SIG_IGN, 0)])
def test_a_closed_terminal_saves_and_stops_unless_under_nohup(tmp_path, on_hangup, code):
    terminal, device = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, ROOT / TOY, "--out_dir", tmp_path, "--pause", "0.1", "--workers", "1"],
        env=environment(),
        stdout=device,
        stderr=device,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, on_hangup),
    )
    os.close(device)
    wait_for_step(process, tmp_path, 2)
    os.close(terminal)
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait() == code
    assert newest(tmp_path)["step"] == read_rows(tmp_path)[-1]["step"]


def test_only_a_finished_run_says_that_it_learned_nothing(trained, tmp_path):
    assert "learned nothing" not in (trained / "report.html").read_text()
    flags = ["--out_dir", tmp_path, "--baseline", 0]
    assert "learned nothing" not in run(TOY, *flags, "--stop_after", 13).text
    assert "learned nothing" not in (tmp_path / "report.html").read_text()
    for _ in ("the end", "a repeat"):
        assert "learned nothing: val/error" in run(TOY, *flags).stderr.splitlines()[-1]
        page = (tmp_path / "report.html").read_text()
        assert page.index("learned nothing") < page.index("<table>")
