"""python sample_timer.py SCRIPT [flags]: time `Samples.load` in the checkout on $PYTHONPATH.

It starts the script's command line and prints "ready". For each line that it then reads, it loads
an epoch and prints the CPU seconds a sample. It also runs on the release, so it stands alone.
"""

import contextlib
import importlib
import sys
import time

import numpy as np

from common.run import Run

MOST_SAMPLES = 200


def serve(run, loader):
    samples = loader.dataset
    indices = range(0, len(samples), 1 + len(samples) // MOST_SAMPLES)
    print("ready", file=sys.__stdout__, flush=True)
    for epoch, _ in enumerate(sys.stdin):
        start = time.process_time()
        for index in indices:
            samples.load(index, np.random.default_rng([epoch, index]))
        print((time.process_time() - start) / len(indices), file=sys.__stdout__, flush=True)
    sys.exit(0)


def enter_past_the_first_evaluation(run):
    run.step = 1
    return run


if __name__ == "__main__":
    Run.batches, Run.__enter__ = serve, enter_past_the_first_evaluation
    sys.argv = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):
        importlib.import_module(sys.argv[0]).main()
