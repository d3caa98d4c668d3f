"""launch.sh, torchrun and SLURM."""

import contextlib
import functools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed.launcher.api import LaunchConfig

from common.cluster import Place, find_place
from tests.helpers import ROOT, assert_same_run, column, environment, newest, run, wait_for_step

TOY = ROOT / "tests/toy.py"


def launch(*words, cwd=None, launcher=ROOT / "launch.sh", **env):
    env = environment(**{"PYTHON": sys.executable, "PYTHONPATH": "", **env})
    command = ["bash", launcher, *map(str, words)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=env, cwd=cwd, **options)


def finish(process, code=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == code, output
    return output


def free_port():
    """One below those that the kernel hands out, so that no other test's ranks take it first."""
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return str(port)
    raise AssertionError("no free port")


@pytest.mark.slow
def test_a_copied_script_runs_from_its_own_folder(tmp_path):
    (folder := tmp_path / "my experiments").mkdir()
    shutil.copy(TOY, folder / "mine.py")
    finish(launch("mine.py", "--stop_after", 2, cwd=folder))
    (out_dir,) = (folder / "runs/mine").iterdir()
    assert len(column(out_dir, "loss")) == 2
    assert "no script called typo.py" in finish(launch("typo.py", cwd=folder), code=2)


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def bare(tmp_path):
    """Starts a copy of launch.sh with a Python that lacks its one requirement."""
    shutil.copy(ROOT / "launch.sh", tmp_path)
    (tmp_path / "requirements.txt").write_text("pip>=1\n")  # which a new venv already has
    (tmp_path / "which.py").write_text("import sys; print(sys.prefix)")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    options = {"launcher": tmp_path / "launch.sh", "PYTHON": str(tmp_path / "bare/bin/python")}
    return functools.partial(launch, "which.py", **options, PIP_NO_INDEX="1")


@pytest.mark.slow
def test_a_python_without_the_requirements_gets_a_venv_once(bare, tmp_path):
    first, second = finish(bare()), finish(bare())
    assert "installing" in first and second == f"{tmp_path / '.venv'}\n"
    assert not list((tmp_path / "bare").rglob("pip*"))


@pytest.mark.slow
def test_a_half_made_venv_is_finished_by_one_task_where_flock_fails(bare, tmp_path):
    write_program(tmp_path / "tools/flock", "echo 'Function not implemented' >&2; exit 71")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    tasks = [bare(PATH=f"{tmp_path / 'tools'}:{os.environ['PATH']}") for _ in range(3)]
    outputs = [finish(task) for task in tasks]
    assert all(output.endswith(f"{tmp_path / '.venv'}\n") for output in outputs)
    assert "".join(outputs).count("installing them") == 1
    assert sorted(path.name for path in tmp_path.glob(".venv*")) == [".venv", ".venv.lock"]


@pytest.mark.slow
def test_a_venv_of_another_python_is_moved_aside(bare, tmp_path):
    write_program(tmp_path / ".venv/bin/python", "echo 3.99")
    (tmp_path / ".venv/ready").touch()
    assert finish(bare()).endswith(f"{tmp_path / '.venv'}\n")
    (aside,) = tmp_path.glob(".venv.old-*")
    assert "3.99" in (aside / "bin/python").read_text()


@pytest.mark.slow
def test_an_active_venv_keeps_its_files_through_a_failed_installation(bare, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    (tmp_path / ".venv/mine.py").touch()
    (tmp_path / "requirements.txt").write_text("absent>=1\n")
    own = str(tmp_path / ".venv/bin/python")
    assert "cannot install requirements.txt" in finish(bare(PYTHON=own), code=1)
    (tmp_path / "requirements.txt").write_text("pip>=1\n")
    assert finish(bare()).endswith(f"{tmp_path / '.venv'}\n")
    assert (tmp_path / ".venv/mine.py").exists()


def test_the_gpu_command_never_swaps_a_torch_for_the_default_one(bare, tmp_path):
    (tmp_path / "requirements.txt").write_text("\n")  # so that only the test tools are missing
    assert "pip install pytest" in finish(launch("gpu", **bare.keywords), code=2)
    assert not list(tmp_path.glob(".venv*"))


def test_an_old_python_is_refused_before_anything_is_installed(bare, tmp_path):
    write_program(tmp_path / "old", "echo 3.9")
    assert "is Python 3.9. Set PYTHON to 3.10" in finish(bare(PYTHON=str(tmp_path / "old")), code=2)
    assert not list(tmp_path.glob(".venv*"))


def test_slurm_variables(monkeypatch):
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
    monkeypatch.setattr(os, "environ", {**job, "MASTER_ADDR": "127.0.0.1", "ENVIRONMENT": "BATCH"})
    assert find_place() is None  # the batch script's own shell
    os.environ["SLURM_STEP_ID"] = "0"
    assert find_place() == Place(3, 4, 1, "tcp://127.0.0.1:20007")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    run(TOY, "--nproc", 2, "--out_dir", folder)
    return folder


@pytest.mark.slow
def test_slurm_tasks_all_stop_with_75_and_continue_when_requeued(two_ranks, tmp_path):
    job = {"SLURM_JOB_ID": "6", "SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_STEP_ID": "0"}
    for flags, code in ((["--fault", "term", "--at", 5], 75), ([], 0)):
        job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        places = [{"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
        for task in [launch(TOY, *flags, cwd=tmp_path, **job, **place) for place in places]:
            finish(task, code)
    assert_same_run(two_ranks, tmp_path / "runs/toy/6")


@pytest.mark.slow
def test_a_slurm_job_stops_with_75_under_torchrun_and_continues_when_requeued(two_ranks, tmp_path):
    job = {"SLURM_JOB_ID": "8", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    finish(launch(TOY, "--nproc", 2, "--fault", "term", "--at", 5, cwd=tmp_path, **job), code=75)
    assert "after step 5" in finish(launch(TOY, "--nproc", 2, cwd=tmp_path, **job))
    assert_same_run(two_ranks, tmp_path / "runs/toy/8")


@pytest.mark.slow
def test_max_restarts_replaces_a_killed_worker(two_ranks, tmp_path):
    flags = ["--nproc", 2, "--max-restarts", 1, "--save_every", 5, "--out_dir", tmp_path]
    assert "after step 10" in finish(launch(TOY, *flags, "--fault", "kill", "--at", 12))
    assert_same_run(two_ranks, tmp_path)


@pytest.mark.slow
def test_two_torchrun_nodes_equal_two_local_ranks_even_after_a_restart(two_ranks, tmp_path):
    job = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    flags = ["--max-restarts", 1, "--save_every", 5, "--fault", "kill", "--at", 12]
    nodes = [launch(TOY, *flags, "--out_dir", tmp_path, **job, NODE_RANK=rank) for rank in "01"]
    first, _ = map(finish, nodes)
    assert "after step 10" in first
    assert_same_run(two_ranks, tmp_path)


SIGNALLED_LATE = """
import os, runpy, signal, sys

class Late:
    def __del__(self, kill=os.kill, pid=os.getpid(), number=signal.SIGTERM):
        kill(pid, number)

sys.late = Late()  # Python frees it as it shuts down
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("module, words", [("tests.toy", []), ("common.cluster", ["stop.py"])])
def test_a_signal_in_the_last_second_keeps_the_exit_code(tmp_path, module, words):
    (tmp_path / "stop.py").write_text("raise SystemExit(75)")
    command = [sys.executable, "-c", SIGNALLED_LATE, module, *words, "--fault=term", "--at=1"]
    assert subprocess.run(command, cwd=tmp_path, env=environment()).returncode == 75


RANK_0_ALONE = """
import os, signal, time
from common import distributed
from common.launch import launch
from tests.toy import parse_args

def train(args):
    pids = distributed.all_objects(os.getpid())
    if distributed.is_main():
        time.sleep(1)  # the other is at the last barrier by now
        if args.fault == "term":
            os.kill(pids[1], signal.SIGTERM)
        os.kill(pids[0], signal.SIGTERM if args.fault == "term" else signal.SIGKILL)

launch(parse_args, train=train)
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault, codes", [("term", [75, 75]), ("kill", [-signal.SIGKILL, 1])])
def test_a_task_that_waits_for_rank_0_ends_with_it(tmp_path, fault, codes):
    (script := tmp_path / "alone.py").write_text(RANK_0_ALONE)
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def task(rank):
        run(script, "--fault", fault, code=codes[rank], env=job | {"RANK": str(rank)})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(task, [0, 1]))


@pytest.mark.slow
def test_sigusr1_to_torchrun_saves(tmp_path):
    flags = ["--epochs", 1000, "--pause", 0.02, "--out_dir", tmp_path]
    process = launch(TOY, *flags, SLURM_JOB_ID="9")
    wait_for_step(process, tmp_path, 3)
    process.send_signal(signal.SIGUSR1)
    finish(process, code=75)
    assert newest(tmp_path)["step"] == column(tmp_path, "step")[-1]


@pytest.mark.slow
def test_ranks_that_torchrun_kills_before_they_save_do_not_exit_with_75(tmp_path):
    if "shutdown_timeout" not in LaunchConfig.__annotations__:
        pytest.skip("this torchrun always waits for 30 seconds")
    flags = ["--pause", 200, "--out_dir", tmp_path]
    process = launch(TOY, *flags, SLURM_JOB_ID="9", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="1")
    assert any("global batch" in line for line in process.stdout)
    process.send_signal(signal.SIGTERM)
    assert "before they had saved" in finish(process, code=1)


@pytest.mark.slow
def test_torchrun_gives_its_ranks_half_an_hour_to_save(tmp_path):
    script = tmp_path / "timeout.py"
    script.write_text("import os; print('waits', os.environ['TORCH_ELASTIC_SHUTDOWN_TIMEOUT'])")
    assert "waits 1800" in finish(launch(script, SLURM_JOB_ID="9"))
