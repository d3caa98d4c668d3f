"""Starting a process for each rank, alone or by torchrun, and finding a rank's place in its job.

`python -m common.cluster SCRIPT [flags]` is how launch.sh hands over to torchrun.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from common import log
from common.signals import EXIT_STOPPED, STOP_SIGNALS, ignore_stops, on_stop

_FOLDER = "SPAWN_FOLDER"  # names where the ranks of `spawn` meet, and report a failure
_MARKS = "UNSAVED_RANKS"  # names a folder, with a file for each rank that a kill would cost work


@dataclass
class Place:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    init_method: str = "env://"
    attempt: int = 0
    launcher: int = 0  # its process id, if the rank must not outlive it


def find_place() -> Place | None:
    """The place that a launcher gave this process, if one did."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        place = Place(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
        if _FOLDER in env:
            place.init_method = f"file://{env[_FOLDER]}/store"  # no port, so jobs cannot collide
        if _FOLDER in env or "TORCHELASTIC_RUN_ID" in env:
            place.launcher = int(env.get("SPAWN_PARENT", os.getppid()))
        # Only one node, or a fixed set of nodes (which has no run id), counts restarts alike.
        if env.get("GROUP_WORLD_SIZE") == "1" or env.get("TORCHELASTIC_RUN_ID") == "none":
            place.attempt = int(env.get("TORCHELASTIC_RESTART_COUNT", 0))
        return place
    tasks, _ = _srun_size()
    if tasks > 1:
        host, port = _master()
        local_rank = int(env.get("SLURM_LOCALID", 0))
        return Place(int(env["SLURM_PROCID"]), tasks, local_rank, f"tcp://{host}:{port}")
    return None


def _srun_size() -> tuple[int, int]:
    """Tasks and nodes. A batch script or an interactive shell sees the job's, but is alone."""
    env = os.environ
    in_batch_shell = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    if "SLURM_PROCID" not in env or in_batch_shell or "SLURM_PTY_PORT" in env:
        return 1, 1
    tasks = env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", "1"))
    nodes = env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", "1"))
    return int(tasks), int(nodes)


def slurm_cores() -> int:
    """The cores of this task, or 0 outside SLURM."""
    tasks, nodes = _srun_size()
    even_share = int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) * nodes // tasks
    return int(os.environ.get("SLURM_CPUS_PER_TASK", even_share))


def _master() -> tuple[str, int]:
    env = os.environ
    if not (host := env.get("MASTER_ADDR")):
        nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True)
        host = hosts.split()[0]
    return host, int(env.get("MASTER_PORT") or 20000 + int(env["SLURM_JOB_ID"]) % 10000)


def spawn(count: int) -> int:
    """Run this very command `count` times on this machine, and return the job's exit code."""
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int) -> None:
        for process in ranks:
            process.send_signal(number)

    with tempfile.TemporaryDirectory(prefix="ranks-") as folder, on_stop(forward):
        env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **os.environ}
        env |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        env |= {_FOLDER: folder, "SPAWN_PARENT": str(os.getpid())}
        try:
            for rank in range(count):
                own = env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                ranks.append(subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=own))
            deadline = float("inf")
            while None in (codes := [x.poll() for x in ranks]) and time.monotonic() < deadline:
                if any(codes):  # one has failed, and the others get a moment to end
                    deadline = min(deadline, time.monotonic() + 3)
                time.sleep(0.05)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        return _exit_code(codes, Path(folder))


def _exit_code(codes: list[int | None], folder: Path) -> int:
    if -signal.SIGKILL in codes:
        advice = "If nobody did that, memory ran out: lower --batch_size or --workers."
        return _failed(f"rank {codes.index(-signal.SIGKILL)} was killed. {advice}")
    if any(-number in codes for number in STOP_SIGNALS):  # a rank was still importing
        return EXIT_STOPPED
    if (folder / "code").is_symlink():
        with suppress(FileNotFoundError):
            sys.stderr.write((folder / "message").read_text())
        return int(os.readlink(folder / "code"))
    return _failed(f"the ranks ended with the codes {codes}") if any(codes) else 0


def _failed(message: str, code: int = 1) -> int:
    print(f"error: {message}", file=sys.stderr)
    return code


def report_failure(code: int, message: str, place: Place) -> None:
    """Called in a rank, so that a node says once why its job ended."""
    if folder := os.environ.get(_FOLDER):
        try:
            with suppress(FileExistsError):  # only the first is kept, since it causes the others
                Path(folder, "code").symlink_to(str(code))  # atomic, and needs no room on the disk
                Path(folder, "message").write_text(f"{message}\n", errors="backslashreplace")
        except OSError:  # the disk is full
            print(message, file=sys.stderr)
    elif not (place.local_rank and code == EXIT_STOPPED):
        if place.local_rank and code == 2:
            time.sleep(3)  # let the node's first rank give the message; we are then killed
        print(message, file=sys.stderr)


def mark_unsaved(is_unsaved: bool) -> None:
    """Called in a rank. After a signal, torchrun does not tell how its ranks ended."""
    if _MARKS in os.environ:
        mark = Path(os.environ[_MARKS], os.environ["LOCAL_RANK"])
        if is_unsaved:
            mark.touch()
        else:
            mark.unlink(missing_ok=True)


def _meeting_flags() -> list[str]:
    """How torchrun finds the other nodes."""
    nodes = int(os.environ.get("NNODES") or _srun_size()[1])
    if nodes == 1:
        return ["--standalone", "--local-addr", "127.0.0.1"]
    host, port = _master()
    rank = os.environ.get("NODE_RANK") or os.environ["SLURM_NODEID"]
    return f"--nnodes {nodes} --node-rank {rank} --master-addr {host} --master-port {port}".split()


def _torchrun(command: list[str], marks: str) -> int:
    """Run torchrun, but keep the script's exit code, which torchrun turns into 1."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    parser = argparse.ArgumentParser("launch.sh", add_help=False, allow_abbrev=False)
    gpus = 0 if "--device cpu" in " ".join(command).replace("=", " ") else torch.cuda.device_count()
    parser.add_argument("--nproc", default=str(gpus or 1))
    parser.add_argument("--max-restarts", "--max_restarts", default="0")
    own, command = parser.parse_known_args(command)
    flags = ["--nproc-per-node", own.nproc, "--max-restarts", own.max_restarts]
    try:
        flags += _meeting_flags()
    except KeyError as missing:
        needed = "NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT, or SLURM's variables"
        return _failed(f"several nodes need {needed} ({missing} is unset too)", code=2)
    # torchrun passes SIGTERM on to its workers, but would die of SIGUSR1.
    signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
    sys.stdout, sys.stderr = log.Outliving(sys.stdout), log.Outliving(sys.stderr)
    os.environ[_MARKS] = marks
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")  # seconds to save in
    try:
        run.run(run.parse_args([*flags, "--", *command]))
    except SignalException:
        if os.listdir(marks):
            problem = "the ranks ended before they had saved, so the run keeps its last checkpoint"
            return _failed(f"{problem}. See docs/cluster.md on stop signals.")
        return EXIT_STOPPED
    except ChildFailedError as error:
        codes = [failure.exitcode for failure in error.failures.values()]
        return next((code for code in (2, 1, EXIT_STOPPED) if code in codes), 1)
    finally:
        ignore_stops()
    return 0


if __name__ == "__main__":
    tasks, nodes = _srun_size()
    if "RANK" in os.environ or tasks > nodes:  # already one rank among several
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    with tempfile.TemporaryDirectory(prefix="ranks-") as folder:
        sys.exit(_torchrun(sys.argv[1:], folder))
