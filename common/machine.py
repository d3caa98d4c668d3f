"""What this process may use of its machine: cores, memory and a GPU."""

import ctypes
import os
import platform
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from common import log
from common.cluster import slurm_cores
from common.errors import UserError, refuse_if

_REMEDY = (
    "Install torch and torchvision built for this GPU and its driver, which nvidia-smi names "
    "(see docs/cluster.md), or choose the device cpu."
)


def cores() -> int:
    """This rank's share."""
    has_affinity = hasattr(os, "sched_getaffinity")
    count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    if quota := _container_limit("cpu.max"):  # microseconds of CPU time, and in how many
        count = min(count, quota[0] // quota[1])
    return max(1, min(count, slurm_cores() or count) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def loader_workers(batch_bytes: int) -> int:
    """One for each spare core, if there is room for the two batches that each holds."""
    memory = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20 or _memory()
    shared = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else memory
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("SLURM_NTASKS_PER_NODE", 1)))
    room = min(memory // 4, shared // 2) // ranks  # an evaluation's workers need as much again
    wanted, fitting = min(cores() - 1, 16), room // max(1, 2 * batch_bytes)
    if fitting < wanted:
        log.warn_once("workers", f"memory and /dev/shm allow --workers {fitting}, not {wanted}")
    return min(wanted, fitting)


def count_gpus(required: bool) -> int:
    """A GPU that PyTorch does not find draws a warning, or an error if one is `required`."""
    if count := torch.cuda.device_count():
        return count
    problem = "PyTorch finds no GPU here. Leave the flag out to use the CPU."
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        said = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        first_line = said.strip().partition("\n")[0]  # a GPU's name, or the driver's trouble
        if first_line and not first_line.startswith("No devices"):
            problem = f"torch {torch.__version__} finds no GPU, and nvidia-smi says '{first_line}'."
            problem += f" {_REMEDY}"
            if not required:
                log.warn_once("gpu", f"running on the CPU: {problem}")
    refuse_if(required, f"--device cuda: {problem}")
    return 0


def check_gpu(device: torch.device) -> None:
    """An old driver, or a build without kernels for this GPU, shows only once a kernel runs."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        advice = "Free it, or choose the device cpu." if "memory" in reason else _REMEDY
        message = f"torch {torch.__version__} cannot use {device} ({reason}). {advice}"
        raise UserError(message) from error


def tune_allocator() -> None:
    """By default, freed activations go back to the kernel, and every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD


def limit_memory() -> None:
    """Make an allocation fail, which we can explain, before Linux kills the process in silence."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (int(0.95 * _memory()), hard))


def _memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_container_limit("memory.max")])


def _container_limit(name: str) -> list[int]:
    """The numbers in one of the cgroup's files, or none if it sets no limit."""
    file = Path("/sys/fs/cgroup", name)
    words = file.read_text().split() if file.exists() else []
    return [] if "max" in words else [int(word) for word in words]
