"""Times the steps of a script's real `train`, and the bare model's part in those same steps."""

import contextlib
import importlib
import io
import itertools
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves

from common import distributed, report
from common.methods.xkd import media
from common.run import Run


@dataclass
class Timing:
    """Mean seconds a step."""

    parts: dict[str, float]
    loading: float  # one worker's time for a batch
    batch: int
    peak_bytes: int

    @property
    def whole(self):
        return sum(self.parts.values())

    @property
    def bare(self):
        return self.parts["bare"]


class Stopwatch:
    """Gives every moment to one named part: in CPU time, or on a GPU in wall time once it idles."""

    def __init__(self, device):
        self.device, self.seconds, self.part, self.since = device, Counter(), "before", 0.0

    def switch(self, part):
        if self.device == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter() if self.device == "cuda" else time.process_time()
        self.seconds[self.part] += now - self.since
        self.part, self.since = part, now

    def restart(self, part):
        self.switch(part)
        self.seconds.clear()
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()  # cuDNN has tried its algorithms by now

    def timing(self, steps, loading, batch):
        if self.device == "cuda":
            peak = torch.cuda.max_memory_allocated()
        else:
            unit = 1 if sys.platform == "darwin" else 1024
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        parts = {part: total / steps for part, total in self.seconds.items()}
        return Timing(parts, loading, batch, peak)


def workers_for(device):
    """On the CPU, waiting for data takes no CPU time. A GPU's wall time would include it."""
    return max(1, os.cpu_count() - 1) if device == "cuda" else 1


def seconds_each(batches, count):
    """The CPU time that this process takes to make one of `batches`, after the first."""
    next(batches)
    start = time.process_time()
    made = sum(1 for _ in itertools.islice(batches, count))
    return (time.process_time() - start) / made


def mark_the_bare_model(watch):
    """From now on the networks' forward and backward passes and the optimisers count as "bare".

    Autograd runs the newest operations first, so the loss's backward pass is over when the first
    gradient reaches a network's output.
    """
    wrap, backward, zero_grad = distributed.wrap, Tensor.backward, Optimizer.zero_grad

    def gradient_arrives(gradient):
        if watch.part == "loss backward":
            watch.switch("bare")

    def forward_ends(net, inputs, outputs):
        watch.switch("loss")
        for output in tree_leaves(outputs):
            if output.requires_grad:
                output.register_hook(gradient_arrives)

    def marked_wrap(model, *options):
        net = getattr(model, "main", model)  # the PatchGAN's layers are called in two ways
        net.register_forward_pre_hook(lambda *_: watch.switch("bare"))
        net.register_forward_hook(forward_ends)
        return wrap(model, *options)

    def marked_backward(loss):
        watch.switch("loss backward")
        backward(loss)
        watch.switch("clip")

    def marked_zero_grad(optimizer):
        watch.switch("bare")
        zero_grad(optimizer)
        watch.switch("run")

    distributed.wrap, Tensor.backward = marked_wrap, marked_backward
    Optimizer.zero_grad = marked_zero_grad
    register_optimizer_step_pre_hook(lambda *_: watch.switch("bare"))
    register_optimizer_step_post_hook(lambda *_: watch.switch("ema"))


def time_script(script, flags, device, warm_up, steps):
    """Run the script's command line and time it. This takes over the process."""
    watch, found, batches, enter = Stopwatch(device), [], Run.batches, Run.__enter__

    def past_the_first_evaluation(run):
        enter(run).step = 1
        return run

    def timed_batches(run, loader):
        size = run.args.global_batch
        alone = loader.between(0, loader.total_steps)
        seconds_each(alone, min(loader.steps_per_epoch, 50))  # fills the loader's caches
        loading = seconds_each(alone, max(8, 64 // size))
        run.args.workers = workers_for(device)
        for done, batch in enumerate(batches(run, loader)):
            if done == warm_up:
                watch.restart("inputs")
            watch.switch("inputs")
            if done == warm_up + steps:
                break
            yield batch
            watch.switch("run")
        found.append(watch.timing(steps, loading, size))
        sys.exit(0)  # with no checkpoint

    mark_the_bare_model(watch)
    report.RunReport.refresh = lambda *_: None  # which follows the clock, and not the steps
    Run.batches, Run.__enter__ = timed_batches, past_the_first_evaluation
    if "--data_dir" in flags:
        media.MEMORY = 0  # as for a set that is too large to keep
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        sys.argv = [script, *flags, "--device", device, "--out_dir", folder]
        sys.argv += ["--nproc", "1", "--workers", "0", "--eval_every", "100000"]
        sys.argv += ["--save_every", "0", *["--export_every", "100000"] * ("xkd" in script)]
        with contextlib.suppress(SystemExit):
            importlib.import_module(script).main()
    assert found, f"{script} ended before its steps were timed"
    return found[0]
