"""The tagger on a large label file: time to the first step and memory. Then memory over a long run.

python -m tests.benchmarks.size [--images 100000 1000000] [--steps 5000] [--against COMMIT]

It reads /proc, so it needs Linux.
"""

import argparse
import io
import itertools
import os
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import ROOT, start, unpack_release
from tests.stages import FLAGS, make_stage

TAGS, TAGS_AN_IMAGE, FOLDER = 1000, 10, 1000
SMALL = "--preset tiny --image_size 32 --use_ml_decoder 0 --log_every 1 --save_every 0 --workers 2"


@dataclass
class Start:
    seconds: float
    peak_mb: float  # of the training process
    worker_mb: float  # that one worker does not share, once it has loaded for a while


def write_labelled_set(folder, count):
    """A CSV file, and an image for each row. No two files have the same bytes."""
    rng = np.random.default_rng(0)
    images = [io.BytesIO() for _ in range(FOLDER)]
    for image in images:
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(image, "png")
    folder.mkdir()
    with (folder / "labels.csv").open("w") as table:
        table.write("path,tags\n")
        for number, tags in enumerate(rng.integers(TAGS, size=(count, TAGS_AN_IMAGE)).tolist()):
            name = f"{number // FOLDER:04}/{number}.png"
            if number % FOLDER == 0:
                (folder / name).parent.mkdir()
            (folder / name).write_bytes(images[number % FOLDER].getvalue() + name.encode())
            table.write(f'{name},"{", ".join(f"tag {tag}" for tag in tags)}"\n')
    return folder / "labels.csv"


def megabytes(pid, file, field):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024e-6


def workers(pid):
    return subprocess.check_output(["pgrep", "-P", str(pid)], text=True).split()


@contextmanager
def running(script, *flags, code=ROOT):
    """Yield a run's process id, and a function that waits until it has logged a step."""
    process, said = start(code / script, *flags, env={"PYTHONPATH": str(code)}), []

    def wait_for(step):
        for line in process.stdout:
            said.append(line)
            if line.startswith(f"step {step}/"):
                return
        raise AssertionError("".join(said[-30:]))

    try:
        yield process.pid, wait_for
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def measure_start(labels, steps=200, code=ROOT):
    flags = ["--label_train", labels, "--out_dir", tempfile.mkdtemp(dir=labels.parent.parent)]
    flags += ["--epochs", 100, "--eval_every", 100]  # an evaluation has workers of its own
    began = time.perf_counter()
    with running("train_tagger.py", *SMALL.split(), *flags, code=code) as (pid, wait_for):
        wait_for(1)
        seconds = time.perf_counter() - began
        wait_for(steps)
        private = max(megabytes(child, "smaps_rollup", "Private_Dirty") for child in workers(pid))
        return Start(seconds, megabytes(pid, "status", "VmHWM"), private)


def measure_long_run(name, folder, steps, through=()):
    """The resident megabytes of the training process and of its worker, at each fifth of a run.
    `through` may hold a script that runs this one."""
    stage = make_stage(name, folder)
    length = "--iters" if "mmvid" in stage.script else "--epochs"
    flags = [*stage.command(), "--batch_size", 4, "--gradient_accumulation_steps", 1]
    flags += [
        length,
        2 * steps,
        "--eval_every",
        steps // 10 if length == "--iters" else steps // 80,
    ]
    flags += ["--workers", 1, "--log_every", 10, "--save_every", 250, "--out_dir", folder / "run"]
    sizes = []
    with running(*through, ROOT / stage.script, *flags) as (pid, wait_for):
        for fifth in range(1, 6):
            wait_for(steps * fifth // 5 + 10)  # just after an evaluation
            sizes.append([megabytes(each, "status", "VmRSS") for each in (pid, workers(pid)[0])])
    return np.array(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--steps", type=int, default=5000, help="a multiple of 500")
    parser.add_argument("--only", nargs="*", default=list(FLAGS), choices=FLAGS)
    parser.add_argument("--against", help="a commit, whose start is timed too")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_CACHE_HOME"] = temporary
        other = Path(temporary, "code")
        assert not args.against or unpack_release(args.against, other), "git has no such commit"
        starts = {}
        for count in args.images:
            labels = write_labelled_set(Path(temporary, str(count)), count)
            time.sleep(2)  # a file that is newer than this is not remembered
            first = measure_start(labels, steps=2)
            found = starts[count] = measure_start(labels)
            print(
                f"{count:,} images: first step after {first.seconds:.1f} s, and on a second start "
                f"{found.seconds:.1f} s; peak memory {found.peak_mb:.0f} MB, "
                f"{found.worker_mb:.1f} MB a worker",
                flush=True,
            )
            if args.against:
                turns = [
                    [measure_start(labels, 2, code).seconds for code in (ROOT, other)] for _ in "ab"
                ]
                now, then = np.min(turns, axis=0)
                print(f"best of two: {now:.1f} s, {args.against} {then:.1f} s: {now / then:.2f}x")
        for few, many in itertools.pairwise(starts):
            ratios = [f"{k} {vars(starts[many])[k] / v:.1f}x" for k, v in vars(starts[few]).items()]
            print(f"{many / few:.0f}x the images: {', '.join(ratios)}", flush=True)
        for name in args.only:
            rank, worker = measure_long_run(name, Path(temporary, name), args.steps).round().T
            print(f"{name}, MB at each fifth of the run: {rank}, its worker {worker}", flush=True)


if __name__ == "__main__":
    main()
