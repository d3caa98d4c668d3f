"""The guarantees of a run, through the command line of a toy script."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import yaml

from tests.helpers import (
    ROOT,
    assert_group_ends,
    assert_same_run,
    column,
    flip_a_bit,
    kill_at_step,
    newest,
    read_rows,
    run,
    run_faulty,
    start,
    wait_for_step,
)

TOY = "tests/toy.py"
NOISY = ["--dropout", 0.2, "--gradient_accumulation_steps", 2, "--log_every", 2, "--save_every", 1]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    run(TOY, "--out_dir", folder, "--save_every", 5)
    return folder


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noisy")
    run(TOY, *NOISY, "--out_dir", folder)
    return folder


def steps(folder):
    return [int(path.stem[5:]) for path in sorted((folder / "checkpoints").glob("step_*.pt"))]


def test_run_folder(plain):
    assert [row["step"] for row in read_rows(plain) if "loss" in row] == list(range(1, 25))
    assert column(plain, "val/count") == [61] * 4
    assert steps(plain) == [15, 20, 24]
    state = newest(plain)
    assert (state["format"], state["step"], state["args"]["batch_size"]) == (1, 24, 12)
    errors = column(plain, "val/error")
    assert torch.load(plain / "best.pt")["step"] == 6 * (errors.index(min(errors)) + 1)
    assert (plain / "code/toy.py").read_text() == (ROOT / TOY).read_text()
    assert (plain / "code/common/run.py").exists()
    log = (plain / "log.txt").read_text()
    assert all(text in log for text in ("global batch 12", "peak memory"))
    assert re.search(r"step 24/24  loss \S+  lr \S+  \S+ samples/s", log)
    assert "val/error" in (plain / "report.html").read_text()


def test_a_long_run_logs_a_line_for_each_tenth_unless_all_are_asked_for(tmp_path):
    flags = ["--epochs", 40, "--size", 12, "--workers", 0, "--log_every", 1]
    said = run("tests/toy.py", *flags, "--out_dir", tmp_path).stdout
    assert said.count("val/error") == 11 + 1 and said.count("samples/s") == 40
    assert len(column(tmp_path, "val/error")) == 40
    assert said.splitlines()[-2].endswith("against 1e+09 for a guess")


def test_tensorboard_has_the_losses(plain):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(plain / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(column(plain, "loss"))


@pytest.mark.slow
def test_config_repeats_the_run_with_other_workers(noisy, tmp_path):
    run(TOY, "--config", noisy / "config.yaml", "--workers", 2, "--out_dir", tmp_path)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["dropout"] == 0.2
    assert_same_run(noisy, tmp_path)


def test_resume_is_exact_in_mid_epoch_twice_and_after_a_kill(noisy, tmp_path):
    run(TOY, *NOISY, "--out_dir", tmp_path, "--stop_after", 1)
    run(TOY, "--resume", tmp_path, "--stop_after", 2)
    assert steps(tmp_path) == [1, 2]
    run(TOY, "--resume", 1, "--out_dir", tmp_path, "--fault", "kill", "--at", 8, code=-9)
    run(TOY, *NOISY, "--out_dir", tmp_path)
    assert_same_run(noisy, tmp_path)
    assert "already complete" in run(TOY, "--resume", tmp_path).stdout
    assert_same_run(noisy, tmp_path)


def test_a_start_removes_half_written_files_at_any_depth_and_nothing_else(tmp_path):
    leftovers = [".best.pt.7.tmp", "checkpoints/.step_1.pt.70.tmp", "a/b/c/d/.scores.csv.700.tmp"]
    others = [".notes.tmp", "a/notes.7.tmp", "a/inner_run/.lock", "a/inner_run/b/.best.pt.7.tmp"]
    for name in leftovers + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    run(TOY, "--out_dir", tmp_path, "--stop_after", 1)
    assert [name for name in leftovers + others if (tmp_path / name).exists()] == others


def test_two_ranks_follow_one_and_either_resumes_the_other(plain, tmp_path):
    run(TOY, "--out_dir", tmp_path, "--nproc", 2, "--stop_after", 15)
    run(TOY, "--resume", tmp_path, "--nproc", 1, "--workers", 1, "--stop_after", 19)
    run(TOY, "--resume", tmp_path, "--nproc", 2)
    assert column(tmp_path, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)
    assert column(tmp_path, "val/count") == [61] * 4


def test_accumulation_equals_one_large_batch(tmp_path):
    run(TOY, "--norm", 0, "--out_dir", tmp_path / "a", "--batch_size", 24)
    run(TOY, "--norm", 0, "--out_dir", tmp_path / "b", "--gradient_accumulation_steps", 2)
    assert column(tmp_path / "a", "loss") == pytest.approx(column(tmp_path / "b", "loss"), rel=1e-5)


@pytest.mark.slow
def test_kill_on_three_ranks_without_sync_bn(tmp_path):
    flags = [*NOISY, "--nproc", 3, "--sync_bn", 0, "--workers", 1, "--save_every", 2]
    run(TOY, *flags, "--out_dir", tmp_path / "whole")
    kill_at_step(TOY, *flags, "--pause", 0.1, out_dir=tmp_path / "killed", step=6)
    run(TOY, *flags, "--out_dir", tmp_path / "killed")
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.slow
def test_a_sharded_optimiser_changes_nothing_and_resumes_on_any_world_size(plain, tmp_path):
    run(TOY, "--out_dir", tmp_path, "--nproc", 2, "--shard_optimizer", "--stop_after", 7)
    assert len(newest(tmp_path)["optimizer"]["state"]) == 5
    assert (
        "has no effect" in run(TOY, "--resume", tmp_path, "--nproc", 1, "--stop_after", 14).stderr
    )
    assert "has no effect" not in run(TOY, "--resume", tmp_path, "--nproc", 3).stderr
    assert column(tmp_path, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)


@pytest.mark.slow
def test_kills_of_one_rank_in_two_lose_nothing(tmp_path):
    flags = [*NOISY, "--nproc", 2, "--workers", 1, "--out_dir"]
    run(TOY, *flags, tmp_path / "whole")
    for passes in (7, 8):
        fault = {"kill_after_pass": passes, "delay": 0.5}
        result = run_faulty(fault, TOY, *flags, tmp_path / "killed", code=1)
        assert result.stderr.count("rank 1 was killed") == 1
        assert_group_ends(result.group)
    run(TOY, *flags, tmp_path / "killed")
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.slow
def test_a_save_that_fails_leaves_the_earlier_ones(tmp_path):
    run(TOY, "--out_dir", tmp_path, "--stop_after", 2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.pt")}
    result = run_faulty({"disk_full_at_save": 1}, TOY, "--out_dir", tmp_path, code=1)
    assert "error: " in result.stderr and "too large" in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.pt")} == before


@pytest.mark.slow
def test_a_checkpoint_in_another_memory_layout_resumes_exactly(plain, tmp_path):
    run(TOY, "--out_dir", tmp_path, "--stop_after", 2)
    saved = newest(tmp_path)
    for state in saved["optimizer"]["state"].values():
        for name, x in state.items():
            state[name] = x.T.contiguous().T if x.ndim > 1 else x
    torch.save(saved, tmp_path / "checkpoints/step_00000002.pt")
    run(TOY, "--resume", tmp_path)
    assert column(tmp_path, "loss") == column(plain, "loss")


def test_profile_writes_a_trace_of_that_many_steps(tmp_path):
    run(TOY, "--out_dir", tmp_path, "--profile", 3)
    assert (tmp_path / "profile.json").read_text().count('"Optimizer.step#AdamW.step"') == 3


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 1000)])
def test_damaged_checkpoint_is_named_and_passed_over(plain, tmp_path, damage):
    folder = shutil.copytree(plain, tmp_path / "run")
    damage(folder / "checkpoints/step_00000024.pt")
    result = run(TOY, "--resume", folder)
    assert "step_00000024.pt is damaged" in result.stderr and "after step 20" in result.stdout
    assert_same_run(plain, folder)


def test_all_checkpoints_damaged_never_restarts(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "run")
    for path in folder.rglob("*.pt"):
        path.write_bytes(b"")
    assert "damaged" in run(TOY, "--out_dir", folder, code=2).stderr
    assert read_rows(folder) == read_rows(plain)


def test_an_older_checkpoint_branches_off(plain, tmp_path):
    before = (plain / "log.txt").read_text()
    run(TOY, "--resume", plain / "checkpoints/step_00000015.pt", cwd=tmp_path)
    (branch,) = (tmp_path / "runs/toy").iterdir()
    assert_same_run(plain, branch)
    assert (plain / "log.txt").read_text() == before


def test_best_is_resumed_when_it_is_the_newest(plain, tmp_path):
    run(TOY, "--out_dir", tmp_path, "--save_every", 5, "--fault", "kill", "--at", 8, code=-9)
    assert "best.pt, after step 6" in run(TOY, "--out_dir", tmp_path).stdout
    assert_same_run(plain, tmp_path)


def test_changes_are_refused_by_name_but_epochs_may_grow(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "run")
    message = run(TOY, "--out_dir", folder, "--seed", 5, "--epochs", 2, code=2).stderr
    assert "--seed was 0, now 5" in message and "--epochs was 4, now 2" in message
    assert "samples was 61, now 60" in run(TOY, "--out_dir", folder, "--size", 60, code=2).stderr
    assert "--epochs grows" in run(TOY, "--out_dir", folder, "--epochs", 5, "--keep", 1).stderr
    assert steps(folder) == [30]


@pytest.mark.slow
def test_a_repeat_must_name_what_the_run_named(tmp_path):
    run(TOY, "--out_dir", tmp_path, "--seed", 5, "--stop_after", 1)
    run(TOY, "--resume", tmp_path, "--stop_after", 2)
    assert "--seed was 5, now 0" in run(TOY, "--out_dir", tmp_path, code=2).stderr


@pytest.mark.slow
def test_a_run_that_has_not_saved_yet_resumes_from_its_config(noisy, tmp_path):
    flags = [*NOISY, "--save_every", 0, "--fault", "kill", "--at", 2]
    run(TOY, *flags, "--out_dir", tmp_path, code=-9)
    run(TOY, "--resume", tmp_path)
    assert_same_run(noisy, tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--resume", "nowhere"], "nowhere: no such"),
        (["--device", "cuda"], "--device cuda"),
        (["--bad", *range(10)], "--max_bad_share"),
        (["--bad", *range(61), "--workers", 1], "no readable sample"),
        (["--out_dir", ROOT / TOY], "is a file"),
        pytest.param(["--nproc", 2, "--batch_size", 7], "2 processes", marks=pytest.mark.slow),
    ],
)
def test_refusals(flags, message):
    assert message in run(TOY, *flags, code=2).stderr


def test_a_batch_larger_than_the_set_shrinks(tmp_path):
    for size in (61, 500):
        run(TOY, "--batch_size", size, "--log_every", 1, "--out_dir", tmp_path / str(size))
    assert column(tmp_path / "500", "loss") == column(tmp_path / "61", "loss")


def test_a_refused_job_leaves_no_folder(tmp_path):
    run(TOY, "--nproc", 2, "--batch_size", 7, "--out_dir", tmp_path / "run", code=2)
    assert not list(tmp_path.iterdir())


def test_unreadable_samples_are_named_replaced_and_not_scored(tmp_path):
    result = run(TOY, "--bad", 3, 40, "--out_dir", tmp_path)
    assert "point3 " in result.stderr and "point40 " in result.stderr
    assert column(tmp_path, "val/count") == [59] * 4


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_non_finite_step_changes_nothing(tmp_path, ranks):
    flags = ["--fault", "nan", "--at", 3, "--save_every", 1, "--keep", 0, "--stop_after", 4]
    assert "step 3: no update" in run(TOY, *flags, "--nproc", ranks, "--out_dir", tmp_path).stderr
    before, after = (torch.load(tmp_path / f"checkpoints/step_0000000{n}.pt") for n in (2, 3))
    torch.testing.assert_close(before["model"], after["model"], rtol=0, atol=0)
    assert [loss is None for loss in column(tmp_path, "loss")] == [False, False, True, False]


def test_lasting_non_finite_loss_stops_with_advice():
    message = run(TOY, "--fault", "nan", "--at", *range(3, 25), code=1).stderr
    assert "error: step 12" in message and "bf16" in message and "Traceback" not in message


@pytest.mark.slow
def test_lasting_nan_under_fp16_stops_both_ranks_and_saves_no_bad_weights(tmp_path):
    flags = ["--precision", "fp16", "--nproc", 2, "--epochs", 9, "--save_every", 1]
    result = run(
        TOY, *flags, "--fault", "nan", "--at", *range(8, 60), "--out_dir", tmp_path, code=1
    )
    assert result.stderr.count("error: step") == 1 and "bf16 or fp32" in result.stderr
    assert all(value.isfinite().all() for value in newest(tmp_path)["model"].values())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 8])
def test_out_of_memory_names_flags_that_go_on_with_the_same_losses(tmp_path, step):
    flags = ["--norm", 0, "--size", 60, "--stop_after", 12, "--save_every", 2]
    fault = ["--fault", "oom", "--at", step]
    said = run(TOY, *flags, *fault, cwd=tmp_path, code=1).stderr
    (folder,) = tmp_path.glob("runs/toy/*")
    advice = shlex.split(said.partition("To keep the recipe, add ")[2])
    assert advice[:4] == ["--batch_size", "3", "--gradient_accumulation_steps", "4"]
    assert ("resuming" in run(TOY, *flags, *advice).stdout) == (step > 1)
    run(TOY, *flags, "--out_dir", tmp_path / "whole")
    assert column(folder, "loss") == pytest.approx(column(tmp_path / "whole", "loss"), rel=1e-4)


def test_mixed_precision_follows_fp32_and_may_change_on_resume(plain, tmp_path):
    run(TOY, "--out_dir", tmp_path, "--precision", "bf16", "--stop_after", 6)
    assert column(tmp_path, "loss") == pytest.approx(column(plain, "loss")[:6], rel=0.1)
    assert column(tmp_path, "loss") != column(plain, "loss")[:6]
    run(TOY, "--resume", tmp_path, "--precision", "fp16")
    assert newest(tmp_path)["scaler"]["scale"] > 1
    assert column(tmp_path, "val/error")[-1] < column(tmp_path, "val/error")[0] / 2


def test_a_signal_saves_and_exits_75(plain, tmp_path):
    run(TOY, "--out_dir", tmp_path, "--fault", "term", "--at", 8, code=75)
    assert steps(tmp_path) == [8]
    run(TOY, "--out_dir", tmp_path)
    assert_same_run(plain, tmp_path)


@pytest.mark.slow
def test_a_signal_spares_an_evaluation_worker_that_is_just_starting(plain, tmp_path):
    fault = {"signal_as_a_worker_starts": True}
    run_faulty(fault, TOY, "--workers", 1, "--out_dir", tmp_path, code=75)
    assert steps(tmp_path) == [6]
    run(TOY, "--out_dir", tmp_path)
    assert_same_run(plain, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGUSR1), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM)],
)
def test_signals_to_the_launcher_or_every_process(tmp_path, send, number):
    flags = ["--nproc", 2, "--workers", 1, "--epochs", 1000, "--pause", 0.02, "--out_dir", tmp_path]
    process = start(TOY, *flags)
    wait_for_step(process, tmp_path, 3)
    send(process.pid, number)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 75 and "Traceback" not in output, output
    assert steps(tmp_path) == [column(tmp_path, "step")[-1]]
    assert_group_ends(process.pid)


@pytest.mark.slow
def test_a_killed_launcher_leaves_no_orphans_and_a_folder_takes_one_job(tmp_path):
    flags = ["--workers", 1, "--epochs", 1000, "--pause", 0.02, "--out_dir", tmp_path]
    process = start(TOY, *flags, "--nproc", 2, "--save_every", 1, "--keep", 0)
    try:
        wait_for_step(process, tmp_path, 3)
        assert "another job is running" in run(TOY, *flags, code=2).stderr
        assert "another job is running" in run(TOY, "--resume", tmp_path, code=2).stderr
    finally:
        process.kill()
    process.communicate(timeout=60)
    assert_group_ends(process.pid)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code", "text"),
    [
        ("raise", 1, "ValueError: the injected"),
        ("kill", 1, "rank 1 was killed"),
        ("term", 75, "to continue"),
    ],
)
def test_one_rank_fails_and_is_heard_once(fault, code, text):
    result = run(TOY, "--nproc", 2, "--fault", fault, "--at", 3, code=code, env={"UNPATCHED": "1"})
    assert result.stderr.count(text) == 1 and "Connection" not in result.stderr, result.stderr


@pytest.mark.slow
def test_a_full_disk_with_no_room_for_the_message_either(tmp_path):
    process = start(TOY, "--nproc", 2, "--fault", "full", "--at", 3, "--out_dir", tmp_path)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 1 and output.count("error:") == 1, output
    assert "Free some space" in output and "Traceback" not in output


@pytest.mark.slow
def test_two_jobs_at_once_on_one_machine(tmp_path):
    jobs = [start(TOY, "--nproc", 2, "--pause", 0.1, "--out_dir", tmp_path / name) for name in "ab"]
    for job in jobs:
        output = job.communicate(timeout=300)[0]
        assert job.returncode == 0, output
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_wandb_offline(tmp_path):
    pytest.importorskip("wandb")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    run(TOY, "--wandb", "demo", "--out_dir", tmp_path, env=env)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"val/error" in record.read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_on_every_gpu(tmp_path, precision):
    gpus = torch.cuda.device_count()
    flags = [
        "--device",
        "cuda",
        "--nproc",
        gpus,
        "--batch_size",
        4 * gpus,
        "--precision",
        precision,
    ]
    command = [sys.executable, "-m", "tests.toy", *map(str, flags), "--out_dir", tmp_path]
    subprocess.run([*command, "--stop_after", "3"], cwd=ROOT, check=True)
    subprocess.run(command, cwd=ROOT, check=True)
    assert column(tmp_path, "val/error")[-1] < column(tmp_path, "val/error")[0]
