"""The guarantees of a run under faults, for every script, through its command line."""

import fcntl
import os
import random
import re
import shutil
import signal
import time

import pytest
import torch

from tests.helpers import (
    assert_group_ends,
    assert_same_run,
    column,
    flip_a_bit,
    newest,
    read_rows,
    run,
    run_faulty,
    start,
    wait_for_step,
)
from tests.stages import FLAGS, STEPS, make_stage

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=FLAGS)
def stage(request, tmp_path_factory):
    """A stage, with the folder of its unbroken run."""
    stage = make_stage(request.param, tmp_path_factory.mktemp(request.param))
    stage.number, stage.whole = list(FLAGS).index(request.param), tmp_path_factory.mktemp("whole")
    run(stage.script, *stage.command(), "--out_dir", stage.whole)
    assert len(column(stage.whole, "loss")) == STEPS
    if request.param == "mmvid":  # its first stage is a case of its own
        stage.flags += ["--vae_path", stage.whole / "vqgan"]
        stage.whole = tmp_path_factory.mktemp("whole")
        run(stage.script, *stage.command(), "--out_dir", stage.whole)
    return stage


def run_with(faults, stage, *flags, ranks=1, code):
    result = run_faulty(faults, stage.script, *stage.command(ranks), *flags, code=code)
    assert_group_ends(result.group)
    if struck := re.search(r"fault at (\S+)", result.stdout):
        assert time.time() - float(struck[1]) < 30, "the job outlived its rank"
    return result


def assert_follows(stage, folder, first_step):
    expected, actual = (column(path, "loss")[: first_step + 20] for path in (stage.whole, folder))
    assert len(actual) == first_step + 20 and actual == pytest.approx(expected, rel=1e-4)


def outputs(folder):
    """Scores, tables, pictures, exports and any leftover: all that holds no time or folder name."""
    varying = ("checkpoints/step_", "best.pt", "tensorboard/", "log.", "config.", "report.")
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    files.pop("scores/subj01/.five-trainers-receipts", None)  # a log, with a line for each write
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith(varying)}


def test_nine_kills_lose_nothing(stage, tmp_path):
    rng = random.Random(stage.number)
    faults = [{"kill_after_pass": rng.randint(2, 6), "delay": rng.uniform(0, 2)} for _ in range(4)]
    faults += [{"kill_in_save": rng.randint(1, 2), "written": rng.random()} for _ in range(3)]
    faults += [{"kill_in_evaluation": True}] * 2
    for fault in rng.sample(faults, len(faults)):
        flags = ["--out_dir", tmp_path, "--workers", rng.randint(1, 2)]
        run_with(fault, stage, *flags, code=-signal.SIGKILL)
    assert "resuming from" in run(stage.script, *stage.command(), "--out_dir", tmp_path).stdout
    assert_same_run(stage.whole, tmp_path)
    assert outputs(tmp_path) == outputs(stage.whole)
    assert not list(tmp_path.rglob("*.tmp"))


def test_kills_of_one_rank_in_two_lose_nothing(stage, tmp_path):
    rng, flags = random.Random(stage.number), ["--workers", 1, "--out_dir", tmp_path / "killed"]
    run(stage.script, *stage.command(2), "--out_dir", tmp_path / "whole", "--stop_after", 14)
    for _ in range(2):
        fault = {"kill_after_pass": rng.randint(6, 9), "delay": rng.uniform(0, 2)}
        assert run_with(fault, stage, *flags, ranks=2, code=1).stderr.count("was killed") == 1
    assert "resuming from" in run(stage.script, *stage.command(2), *flags, "--stop_after", 14).text
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


def test_a_signal_stops_two_ranks_and_one_resumes(stage, tmp_path):
    name, to = (
        ["SIGTERM", "SIGINT", "SIGUSR1"][stage.number % 3],
        ["launcher", "rank"][stage.number % 2],
    )
    fault = {"signal_at_pass": 5, "signal": name, "to": to}
    flags = ["--out_dir", tmp_path, "--workers", 1, "--shard_optimizer", "--save_every", 0]
    result = run_with(fault, stage, *flags, ranks=2, code=75)
    assert "Traceback" not in result.text and "--shard_optimizer" not in result.stderr
    step = newest(tmp_path)["step"]
    assert step == column(tmp_path, "step")[-1]
    run(stage.script, *stage.command(), "--out_dir", tmp_path, "--stop_after", step + 20)
    assert_follows(stage, tmp_path, step)


def test_one_rank_stops_and_two_resume(stage, tmp_path):
    run(stage.script, *stage.command(), "--out_dir", tmp_path, "--stop_after", 3)
    run(stage.script, "--resume", tmp_path, "--nproc", 2, "--workers", 1, "--stop_after", 23)
    assert_follows(stage, tmp_path, 3)


def test_one_rank_has_a_nan_and_later_raises(stage, tmp_path):
    faults = {"nan_at_pass": 3, "raise_at_pass": 15}
    result = run_with(faults, stage, "--out_dir", tmp_path, ranks=2, code=1)
    assert "step 2: no update" in result.stderr
    assert result.stderr.count("Traceback") == result.stderr.count("ValueError: the injected") == 1
    assert all(value.isfinite().all() for value in newest(tmp_path)["model"].values())


def test_a_full_disk_a_damaged_checkpoint_and_a_second_job(stage, tmp_path):
    command = [stage.script, *stage.command(), "--out_dir", tmp_path]
    run(*command, "--stop_after", 6)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.pt")}
    result = run_with({"disk_full_at_save": 1}, stage, "--out_dir", tmp_path, code=1)
    assert "error: " in result.stderr and "too large" in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.pt")} == before

    last = tmp_path / "checkpoints/step_00000006.pt"
    flip_a_bit(last) if stage.number % 2 else os.truncate(last, last.stat().st_size // 2)
    with (tmp_path / ".lock").open("w") as lock:  # as a running job holds it
        fcntl.lockf(lock, fcntl.LOCK_EX)
        assert "another job is running" in run(*command, code=2).stderr
    assert "step_00000006.pt is damaged" in run(*command).stderr
    assert_same_run(stage.whole, tmp_path)
    assert torch.load(last.with_name("step_00000032.pt"), weights_only=True)["format"] == 1


def test_a_broken_file_on_two_ranks_is_named_and_passed_over(stage, tmp_path):
    data = shutil.copytree(stage.data, tmp_path / "data")
    broken = [path for path in data.glob("*/3.*") if path.suffix != ".txt"]  # in both splits
    for path in broken:
        os.truncate(path, path.stat().st_size // 2)
    flags = [str(word).replace(str(stage.data), str(data)) for word in stage.command(2)]
    more = ["--stop_after", 4, "--eval_every", 1, "--max_bad_share", 0.25]
    result = run(stage.script, *flags, "--out_dir", tmp_path / "run", *more)
    assert all(str(path) in result.stderr for path in broken)
    assert len(losses := column(tmp_path / "run", "loss")) == 4 and None not in losses
    counts = {"val/images": 4, "val/clips": 2 if "--eval_num" in flags else 4, "val/frames": 24}
    last = read_rows(tmp_path / "run")[-1]
    assert [last[name] == count for name, count in counts.items() if name in last] == [True]


def test_a_checkpoint_in_another_memory_layout_resumes_exactly(stage, tmp_path):
    run(stage.script, *stage.command(), "--out_dir", tmp_path, "--stop_after", 6)
    saved = newest(tmp_path)
    for state in saved["optimizer"]["state"].values():
        for name, x in state.items():
            state[name] = x.transpose(0, 1).contiguous().transpose(0, 1) if x.ndim > 1 else x
    torch.save(saved, tmp_path / "checkpoints/step_00000006.pt")
    run(stage.script, "--resume", tmp_path, "--stop_after", 9)
    assert column(tmp_path, "loss") == column(stage.whole, "loss")[:9]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("xkd", ["--warmup_epochs", "--epochs"]),
        ("finetune", ["--warmup_epochs", "--epochs"]),
        ("patch_contrast", ["--warmup_epoch", "--epochs"]),
        ("mmvid", ["--lr_scheduler_warmup", "--iters"]),
    ],
)
def test_a_warm_up_longer_than_the_run_is_named(tmp_path, name, flags):
    stage = make_stage(name, tmp_path / "data")
    lines = run(stage.script, *stage.command(), flags[0], 99, "--stop_after", 1).stderr.split("\n")
    assert any(all(flag in line for flag in flags) for line in lines)


def test_the_folder_is_locked_while_the_vqgan_trains(tmp_path):
    stage = make_stage("mmvid", tmp_path / "data")
    command = [stage.script, *stage.command(), "--vae_iters", 10**6, "--out_dir", tmp_path / "run"]
    first = start(*command)
    try:
        wait_for_step(first, tmp_path / "run/vqgan", 1)
        message = run(*command, code=2).stderr
    finally:
        first.kill()
        first.communicate()
    assert f"another job is running in {tmp_path / 'run'}." in message


def test_changed_data_is_refused(stage, tmp_path):
    folder = shutil.copytree(stage.whole, tmp_path / "run")
    moves = [(path, path.with_stem("99")) for path in (stage.data / "train").glob("3.*")]
    try:
        for old, new in moves:
            old.rename(new)
        result = run(stage.script, *stage.command(), "--out_dir", folder, code=2)
    finally:
        for old, new in moves:
            new.rename(old)
    assert "the data has changed" in result.stderr and " was " in result.stderr


def test_training_ends_as_usual_when_its_reader_has_gone(stage, tmp_path):
    result = run_with({"reader_gone_at_pass": 3}, stage, "--out_dir", tmp_path, code=0)
    assert f"step {STEPS}/" not in result.text
    assert f"step {STEPS}/" in (tmp_path / "log.txt").read_text()
    assert_same_run(stage.whole, tmp_path)


def test_a_closed_terminal_saves_and_the_run_goes_on_from_there(stage, tmp_path):
    flags = ["--out_dir", tmp_path, "--workers", 1]
    run_with({"terminal_closed_at_pass": 5}, stage, *flags, "--save_every", 0, code=75)
    step = newest(tmp_path)["step"]
    assert 0 < step == column(tmp_path, "step")[-1]
    run(stage.script, *stage.command(), *flags, "--stop_after", step + 20)
    assert_follows(stage, tmp_path, step)


def test_a_folder_is_refused_only_for_files_that_a_run_would_replace(stage, tmp_path):
    flags = [*stage.command(), "--out_dir", tmp_path, "--stop_after", 1]
    names = ["config.yaml", "metrics.jsonl", "report.html"]
    for name in [*names, "slurm-1.out"]:
        (tmp_path / name).write_text("mine")
    message = run(stage.script, *flags, code=2).stderr
    assert len(list(tmp_path.iterdir())) == 4
    for name in names:
        assert name in message and (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()
    run(stage.script, *flags)
    assert (tmp_path / "slurm-1.out").read_text() == "mine"

    mode = ["--mode", "train_vae"] if "train_vae" in stage.flags else []
    other = [*mode, "--resume", stage.whole, "--out_dir", tmp_path]
    assert "already holds a run" in run(stage.script, *other, code=2).stderr
