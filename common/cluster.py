"""Finding this process's place in a job that torchrun or SLURM started.

`python -m common.cluster SCRIPT [flags]` is how launch.sh hands over to torchrun.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common import log
from common.signals import EXIT_STOPPED, ignore_stops

_MARKS = "UNSAVED_RANKS"  # names a folder, with a file for each rank that a kill would cost work


@dataclass
class Place:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    init_method: str = "env://"
    attempt: int = 0


def find_place() -> Place | None:
    """The place that a launcher gave this process, if one did."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        place = Place(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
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


def mark_unsaved(is_unsaved: bool) -> None:
    """Called in a rank. After a signal, torchrun does not tell how its ranks ended."""
    if _MARKS in os.environ:
        mark = Path(os.environ[_MARKS], os.environ["LOCAL_RANK"])
        if is_unsaved:
            mark.touch()
        else:
            mark.unlink(missing_ok=True)


def _master() -> tuple[str, int]:
    env = os.environ
    if not (host := env.get("MASTER_ADDR")):
        nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True)
        host = hosts.split()[0]
    return host, int(env.get("MASTER_PORT") or 20000 + int(env["SLURM_JOB_ID"]) % 10000)


def _torchrun_flags(nproc: str | None, max_restarts: str) -> list[str]:
    import torch

    env = os.environ
    per_node = nproc or str(max(1, torch.cuda.device_count()))
    flags = ["--nproc-per-node", per_node, "--max-restarts", max_restarts]
    nodes = int(env.get("NNODES") or _srun_size()[1])
    if nodes == 1:
        return [*flags, "--standalone", "--local-addr", "127.0.0.1"]
    host, port = _master()
    node_rank = env.get("NODE_RANK") or env["SLURM_NODEID"]
    flags += ["--nnodes", str(nodes), "--node-rank", node_rank]
    return [*flags, "--master-addr", host, "--master-port", str(port)]


def _torchrun(command: list[str], marks: str) -> int:
    """Run torchrun, but keep the script's exit code, which torchrun turns into 1."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    parser = argparse.ArgumentParser("launch.sh", add_help=False, allow_abbrev=False)
    parser.add_argument("--nproc")
    parser.add_argument("--max-restarts", "--max_restarts", default="0")
    own, command = parser.parse_known_args(command)
    if "--device cpu" in " ".join(command).replace("=", " "):
        own.nproc = own.nproc or "1"
    try:
        flags = _torchrun_flags(own.nproc, own.max_restarts)
    except KeyError as missing:
        needed = "NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT, or SLURM's variables"
        print(f"error: several nodes need {needed} ({missing} is unset too)", file=sys.stderr)
        return 2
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
            print(f"error: {problem}. See docs/cluster.md on stop signals.", file=sys.stderr)
            return 1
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
