"""The faults in which the stages differ, on each. tests/test_run.py has the others, on one."""

import os
import random
import re
import shlex
import shutil
import signal
import time

import pytest

from tests.helpers import (
    assert_group_ends,
    assert_same_run,
    column,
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
    run(stage.script, *stage.command(), "--out_dir", stage.whole, env={"UNPATCHED": "1"})
    assert ">Curves<" in (stage.whole / "report.html").read_text()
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


def test_kills_in_a_step_a_save_and_an_evaluation_lose_nothing(stage, tmp_path):
    rng = random.Random(stage.number)
    faults = [{"kill_after_pass": rng.randint(6, 12), "delay": rng.uniform(0, 2)}]
    faults += [{"kill_in_save": 2, "written": rng.random()}, {"kill_in_evaluation": True}]
    for fault in rng.sample(faults, len(faults)):
        flags = ["--out_dir", tmp_path, "--workers", rng.randint(1, 2)]
        run_with(fault, stage, *flags, code=-signal.SIGKILL)
    said = run(stage.script, *stage.command(), "--out_dir", tmp_path).stdout
    assert "resuming from" in said and "checkpoints also hold" not in said
    assert_same_run(stage.whole, tmp_path)
    assert outputs(tmp_path) == outputs(stage.whole)
    assert not list(tmp_path.rglob("*.tmp"))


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


def test_a_run_with_negatives_takes_each_advice_on_memory_in_turn(tmp_path):
    stage = make_stage("patch_contrast", tmp_path / "data")
    command = [stage.script, *stage.command(), "--out_dir", tmp_path / "run"]
    for flags in ("--grad_checkpointing", "--batch_size 2 --gradient_accumulation_steps 8"):
        said = run_faulty({"no_memory_at_pass": 5}, *command, code=1).stderr
        advice = said.partition(", add ")[2].splitlines()[0]
        assert advice.startswith(flags)
        command += shlex.split(advice)
    said = run(*command, "--stop_after", 5).text
    assert "resuming from" in said and "a batch stays 8, but is taken in passes of 2" in said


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
