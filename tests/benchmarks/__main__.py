"""Each script's whole step against its bare model, and loaders and jobs beside the release.

python -m tests.benchmarks [--device cuda] [--only tagger xkd] [--parts tiny start]

Each script's real command line runs with one loader worker, and every step is divided into parts:
`inputs` (work on a batch before the network), `loss`, `clip` (with the finite check and schedules),
`ema` (averages and teachers) and `run` (receiving a batch, seeding, logging). "Bare" is the rest:
the networks' passes and the optimiser. Both come from the same steps, so a slow moment changes both
alike. Evaluation, saving and the report are left out.

Times are the training process's CPU time on one thread. The loader counts as having a core of its
own: if it needs longer for a batch than the step takes, its time is the step's. On a GPU they are
wall times with a wait between parts, which overstates the overhead. `tiny` is that preset on its
demo set, over 60 steps after 10. `published` has random weights and generated files, over 2 steps.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch

from tests.benchmarks import loaders, release
from tests.benchmarks.cases import SCRIPTS, flags_for
from tests.benchmarks.steps import time_script
from tests.benchmarks.usual_tagger import time_usual_loop
from tests.helpers import ROOT, unpack_release

RELEASE = "ba75d74"
PARTS = ["published", "tiny", "loaders", "start", "jobs", "own"]
OVERHEAD = ["inputs", "loss", "clip", "ema", "run"]
LIMIT = {"published": 1.05, "tiny": 1.25}
LEAD = {"published": 1.0, "tiny": 1.25}  # of the tagger over the usual loop


def row(name, measure, value, target="", met=None, details=""):
    verdict = f"{target}: {'met' if met else 'MISSED'}" if met is not None else target
    print(f"| {name:14} | {measure:29} | {value:>7} | {verdict:13} | {details} |", flush=True)


def side_by_side(*jobs):
    """Each job in a new process, all at once, so that a busy machine slows them alike."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "timm"])
    with ProcessPoolExecutor(len(jobs), forks) as pool:
        return [future.result() for future in [pool.submit(*job) for job in jobs]]


def step_seconds(timing, device):
    """With a core for the loader, the slower of the two sets the pace. A GPU's time has waits."""
    return max(timing.whole, timing.loading) if device == "cpu" else timing.whole


def steps(name, size, device, folder):
    counts = (1, 2) if (size, device) == ("published", "cpu") else (10, 60)
    options = flags_for(name, size, device, folder), device, *counts
    jobs = [(time_script, SCRIPTS[name], *options)]
    jobs += [(time_usual_loop, *options)] if name == "tagger" else []
    turns = [jobs] if device == "cpu" else [[job] for job in jobs]
    ours, *usual = (timing for turn in turns for timing in side_by_side(*turn))

    seconds, parts = step_seconds(ours, device), dict.fromkeys(OVERHEAD, 0) | ours.parts
    parts["loss"] += parts["loss backward"]
    overhead = ", ".join(f"{part} {1e3 * parts[part]:.1f}" for part in OVERHEAD)
    details = (
        f"batch {ours.batch}: {1e3 * ours.bare:,.1f} + {1e3 * (ours.whole - ours.bare):,.1f} ms "
        f"({overhead}); loader {1e3 * ours.loading:.1f} ms"
    )
    ratio, limit = seconds / ours.bare, LIMIT[size]
    row(name, f"whole / bare, {size}", f"{ratio:.3f}x", f"{limit}x", ratio <= limit, details)
    for other in usual:
        theirs = step_seconds(other, device)
        lead, memory = theirs / seconds, ours.peak_bytes / other.peak_bytes
        details = (
            f"{ours.batch / seconds:.3g} against {ours.batch / theirs:.3g} samples/s; "
            f"its step is {1e3 * other.bare:,.1f} + {1e3 * (other.whole - other.bare):,.1f} ms"
        )
        target = f"{LEAD[size]}x", lead > LEAD[size]
        row(name, f"speed / usual loop, {size}", f"{lead:.2f}x", *target, details)
        details = f"{ours.peak_bytes / 1e9:.2f} against {other.peak_bytes / 1e9:.2f} GB"
        row(name, f"memory / usual, {size}", f"{memory:.2f}x", "1.0x", memory <= 1, details)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    names = [name for name in SCRIPTS if name != "finetune"]
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    help = "by default all but 'own', each script's own benchmark, which runs on the CPU"
    parser.add_argument("--parts", nargs="+", default=PARTS[:-1], choices=PARTS, help=help)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.device_count():
        parser.error("--device cuda: PyTorch finds no GPU here")
    scripts = [name for name in args.only if name != "vqgan"]

    load = os.getloadavg()[0]
    if LIMIT.keys() & args.parts:
        row("script", "measure", "value", "target", details="details")
        print("| --- | --- | ---: | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        for size in [part for part in args.parts if part in LIMIT]:
            for name in args.only:
                steps(name, size, args.device, folder)
        old = folder / "release"
        if {"loaders", "start", "jobs"} & set(args.parts) and not unpack_release(RELEASE, old):
            parser.error(f"--parts loaders, start and jobs need the git history back to {RELEASE}")
        if "loaders" in args.parts:
            loaders.print_table(args.only, old, Path(tempfile.mkdtemp(dir=folder)))
        if {"start", "jobs"} & set(args.parts):
            release.print_table(scripts, args.parts, old, Path(tempfile.mkdtemp(dir=folder)))
    print(f"\nload average: {load:.1f} before, {os.getloadavg()[1]:.1f} in the last five minutes")
    for name in scripts if "own" in args.parts else []:
        print(f"\n{name}", flush=True)
        subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
