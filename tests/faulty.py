"""Run any script with faults: FAULTS='{"kill_after_pass": 3}' python tests/faulty.py SCRIPT [flags]

Passes are backward passes of this process, counted from 1. Faults strike the last rank.
`kill_after_pass` strikes after a delay, but within two passes however slow the machine is.
"""

import io
import json
import os
import resource
import runpy
import signal
import sys
import threading
import time

import torch

from common import distributed, loader, report
from common.loader import EvalLoader
from common.run import Run

FAULTS = json.loads(os.environ["FAULTS"])
passes, saves = [], []
backward, save, log_eval, iterate = Run.backward, torch.save, Run.log_eval, EvalLoader.__iter__
start_worker = loader.obey_only


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def faulty_backward(run, loss, *optimizer):
    passes.append(time.monotonic())
    now = {name for name, value in FAULTS.items() if value == len(passes)}
    if distributed.rank() == distributed.world_size() - 1:
        if "kill_after_pass" in now:  # `delay` is in units of the last pass's time
            threading.Timer(FAULTS["delay"] * (passes[-1] - passes[-2]), die).start()
            print(f"fault at {time.time()}", flush=True)
        if FAULTS.get("kill_after_pass") == len(passes) - 2:
            die()
        if "no_memory_at_pass" in now:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if "signal_at_pass" in now:
            target = os.getppid() if FAULTS["to"] == "launcher" else os.getpid()
            os.kill(target, signal.Signals[FAULTS["signal"]])
            while not run._signals:  # the launcher passes it on in its own time
                assert time.monotonic() < passes[-1] + 30, "the signal never reached the rank"
                time.sleep(0.01)
    return backward(run, loss, *optimizer)


def faulty_save(state, file, **options):
    if options:  # PyTorch pickles a tensor for another rank
        return save(state, file, **options)
    saves.append(file)
    if len(saves) == FAULTS.get("disk_full_at_save"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**12, 2**12))  # writes fail past this size
    if len(saves) == FAULTS.get("kill_in_save"):
        save(state, whole := io.BytesIO())
        file.write(whole.getvalue()[: int(FAULTS["written"] * whole.tell())])
        file.flush()
        die()
    return save(state, file)


def faulty_start_worker(*arguments):
    if passes and "signal_as_a_worker_starts" in FAULTS:  # to every process, as SLURM does
        os.killpg(0, signal.SIGTERM)
    start_worker(*arguments)


def faulty_iterate(batches):
    for batch in iterate(batches):
        yield batch
        if passes and "kill_in_evaluation" in FAULTS:
            die()


def faulty_log_eval(run, *arguments, **options):
    if passes and "kill_in_evaluation" in FAULTS:  # for an evaluation that needs no loader
        die()
    log_eval(run, *arguments, **options)


if __name__ == "__main__":
    if "RANK" in os.environ or "--nproc" not in sys.argv:  # not in the launcher
        Run.backward, Run.log_eval = faulty_backward, faulty_log_eval
        EvalLoader.__iter__, torch.save = faulty_iterate, faulty_save
        loader.obey_only = faulty_start_worker
    report._REDRAW_SECONDS = FAULTS.get("redraw_seconds", report._REDRAW_SECONDS)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
