"""The first command for a machine with a GPU: the tests marked gpu, then each stage's speed.

bash launch.sh gpu [--device cpu]

It downloads nothing. Each part is cut off at a limit. On 16 cores, they total under ten minutes.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from common import distributed, machine
from common.errors import UserError
from common.loader import TrainLoader
from common.methods.mmvid import vqgan_stage
from common.methods.xkd import media
from common.records import peak_memory
from common.run import Run
from common.sync_bn import convert_sync_bn
from tests.benchmarks.cases import SCRIPTS, flags_for
from tests.benchmarks.sample_timer import enter_past_the_first_evaluation

ROOT = Path(__file__).parents[2]
LIMITS = {"tests": 150, "stage": 48, "norm": 30}  # seconds, on a GPU with 16 cores
STAGES = [*SCRIPTS, "vqgan, channels-last"]
NORM_SHAPES = {"cuda": [(16, 256, 56, 56), (1024, 2048)], "cpu": [(4, 16, 8, 8), (64, 32)]}


def synchronise():
    if distributed.device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def run_tests(limit):
    """Return whether they passed."""
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    processes = min(machine.cores() // 2, 8)
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", str(processes), *files]
    with subprocess.Popen([*command, "--tb=short"], cwd=ROOT) as tests:
        try:
            return tests.wait(limit) == 0
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # so that pytest reports what it has
            print(
                f"\nthe tests were cut off after {limit} s. To finish: bash launch.sh test -m gpu"
            )
            return False


def time_stage(stage, flags, seconds, results):
    """Run a script's own loop for some `seconds`, with no wait for the device between steps."""
    batches = Run.batches

    def timed_batches(run, loader):
        loader.total_steps = 10**9  # the files are few
        run.args.eval_every = run.args.export_every = 10**9
        stream, workers = batches(run, loader), loader.workers(loader.batch_size)
        deadline = time.perf_counter() + seconds
        for _ in range(2 * workers + 2):  # past cuDNN's search and the batches in stock
            yield next(stream)
            if time.perf_counter() > deadline:
                break
        if distributed.device().type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start, steps = synchronise(), 0
        waits.clear()
        while not steps or time.perf_counter() < start + seconds:
            yield next(stream)
            steps += 1
        spent, size = synchronise() - start, run.args.global_batch
        speed, memory, wait = steps * size / spent, peak_memory() / 2**30, sum(waits) / spent
        results.put(f"{size} | {workers} | {speed:.2f} | {memory:.1f} GB | {wait:.0%}")
        sys.exit(0)  # with no checkpoint

    def timed_loading(loader, first, last):
        asked = time.perf_counter()
        for batch in between(loader, first, last):
            waits.append(time.perf_counter() - asked)
            yield batch
            asked = time.perf_counter()

    waits, between, new_vqgan = [], TrainLoader.between, vqgan_stage.VQGAN
    Run.batches, Run.__enter__ = timed_batches, enter_past_the_first_evaluation
    TrainLoader.between = timed_loading
    media.MEMORY = 0  # as for a set that is too large to keep
    if "channels-last" in stage:
        layout = {"memory_format": torch.channels_last}
        vqgan_stage.VQGAN = lambda args: new_vqgan(args).to(**layout)
    script = SCRIPTS[stage.partition(",")[0]]
    sys.argv = [script, *flags, "--nproc", "1", "--save_every", "0"]
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        importlib.import_module(script).main()


def time_norms(rank, device_type, store, results):
    """On two ranks. PyTorch's SyncBatchNorm needs GPUs, so on the CPU its plain one stands in."""
    is_gpu = device_type == "cuda"
    device = torch.device("cuda", rank) if is_gpu else torch.device("cpu")
    distributed.join(device, rank, 2, f"file://{store}")
    rows = []
    for shape in NORM_SHAPES[device_type]:
        plain = nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d
        ours = nn.Sequential(plain(shape[1]))
        convert_sync_bn(ours)
        theirs = (nn.SyncBatchNorm if is_gpu else plain)(shape[1])
        dtype = torch.float16 if is_gpu else torch.float32
        x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        milliseconds = []
        for norm in (ours.to(device), theirs.to(device)):
            for passes in (5, 50):  # the first are a warm-up
                start = synchronise()
                for _ in range(passes):
                    norm(x).backward(x.detach())
            milliseconds.append(1e3 * (synchronise() - start) / passes)
        rows.append(f"| {list(shape)} | {milliseconds[0]:.2f} ms | {milliseconds[1]:.2f} ms |")
    distributed.barrier()
    if rank == 0:
        results.put("\n".join(rows))
    os._exit(0)  # as a script's ranks do


def name_gpu(results):
    """In a process of its own, since a CUDA context keeps memory, or a whole exclusive GPU."""
    try:
        machine.check_gpu(torch.device("cuda"))
        results.put(torch.cuda.get_device_name())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)


def in_new_processes(function, arguments_of_each, limit):
    """What the processes put in their queue, or None if they fail or overrun the limit."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["torch._dynamo", "timm"])
    results = forks.SimpleQueue()
    processes = [forks.Process(target=function, args=(*x, results)) for x in arguments_of_each]
    for process in processes:
        process.start()
    deadline = time.monotonic() + limit
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        if process.is_alive():
            print(f"cut off after {limit} s", file=sys.stderr)
            process.kill()
    return None if results.empty() else results.get()


def main():
    parser = argparse.ArgumentParser(prog="bash launch.sh gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    about = "by default published on a GPU, and on the CPU tiny models on the same files"
    parser.add_argument("--size", choices=["published", "tiny"], help=about)
    about = "a factor on the time limits; by default, as many times as the cores go into 16"
    parser.add_argument("--patience", default=max(1, 16 / machine.cores()), type=float, help=about)
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}  # for the processes below
    is_gpu = args.device == "cuda"
    size = args.size or ("published" if is_gpu else "tiny")
    limits = {part: round(limit * args.patience) for part, limit in LIMITS.items()}
    try:
        gpus = machine.count_gpus(required=True) if is_gpu else 0
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    if is_gpu and not (card := in_new_processes(name_gpu, [()], limits["stage"])):
        parser.exit(2)

    passed = run_tests(limits["tests"])
    hardware = f"{gpus} x {card}" if is_gpu else "CPU"
    lines = [
        f"{hardware}, torch {torch.__version__}, {size} size. The tests marked gpu "
        + (("passed." if is_gpu else "were skipped.") if passed else "DID NOT PASS."),
        "\n| Stage | Batch | Workers | Samples/s | Peak memory | Waiting for data |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        for number, stage in enumerate(STAGES):
            print(f"timing {stage}", file=sys.stderr, flush=True)
            name = stage.partition(",")[0]
            flags = flags_for(name, "published", args.device, folder, tiny_model=size == "tiny")
            flags += ["--device", args.device, "--out_dir", str(folder / f"run{number}")]
            job = stage, flags, 8 if is_gpu else 0.5
            cells = in_new_processes(time_stage, [job], limits["stage"])
            lines.append(f"| {stage} | {cells or '| | FAILED | |'} |")
        if gpus != 1:
            jobs = [(rank, args.device, folder / "store") for rank in range(2)]
            other = "SyncBatchNorm" if is_gpu else "BatchNorm, not synchronised"
            lines += [f"\n| Forward and backward on two ranks | Ours | PyTorch's {other} |"]
            lines += ["| --- | ---: | ---: |"]
            lines += [in_new_processes(time_norms, jobs, limits["norm"]) or "| FAILED | | |"]
    print("", *lines, sep="\n")
    sys.exit(0 if passed and not any("FAILED" in line for line in lines) else 1)


if __name__ == "__main__":
    main()
