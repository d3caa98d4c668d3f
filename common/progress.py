"""How a run is going: the progress bar, speed, memory and the profiler."""

import math
import resource
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import profiler
from tqdm import tqdm

from common import distributed, log
from common.records import as_text

_WARM_UP = 2  # steps before the profiler starts to record


class Progress:
    """A bar on a terminal, and a plain line for each log row everywhere."""

    def __init__(self, args: Namespace, step: int, total: int) -> None:
        shown = distributed.is_main() and sys.stderr.isatty()
        self.bar = tqdm(initial=step, total=total, unit="step", disable=not shown, leave=False)
        self.args = args
        self.first_step, self.total = step, total
        self.started = self.since = time.perf_counter()
        self.samples = 0  # since the last row
        self.waited = 0.0  # seconds spent waiting for them
        self.profiler: profiler.profile | None = None

    def __enter__(self) -> "Progress":
        if self.args.profile and distributed.is_main():
            steps = profiler.schedule(wait=0, warmup=_WARM_UP, active=self.args.profile, repeat=1)
            self.profiler = profiler.profile(schedule=steps, on_trace_ready=self._write_trace)
            self.profiler.start()
        return self

    def __exit__(self, *details: object) -> None:
        self.bar.close()
        if self.profiler:
            if self.profiler.step_num <= _WARM_UP:
                log.warn(f"--profile: the run ended within the {_WARM_UP} steps of warm-up")
            self.profiler.stop()

    def _write_trace(self, recorded: profiler.profile) -> None:
        path = Path(self.args.out_dir, "profile.json")
        recorded.export_chrome_trace(str(path))
        log.info(f"profile: {path}, for Perfetto or chrome://tracing")

    def step(self) -> None:
        self.bar.update()
        if self.profiler:
            self.profiler.step()

    def line(self, row: dict[str, Any]) -> dict[str, float]:
        """Print a training row, and return the timings since the one before."""
        now = time.perf_counter()
        step = row["step"]
        values = {name: row[name] for name in row if name != "step"}
        speed = self.samples / (now - self.since)
        wait = self.waited / (now - self.since)
        left = (now - self.started) / (step - self.first_step) * (self.total - step)
        memory = peak_memory() / 2**30
        self.since = now
        self.samples = self.waited = 0
        log.info(
            f"step {step}/{self.total}  {as_text(values)}  {speed:.1f} samples/s  "
            f"data wait {wait:.0%}  peak memory {memory:.2f} GB  {tqdm.format_interval(left)} left"
        )
        self.bar.set_postfix_str(f"loss {row.get('loss', math.nan):.4g}, {speed:.0f} samples/s")
        return {"samples_per_s": speed, "data_wait": wait, "peak_memory_gb": memory}


def peak_memory() -> int:
    if distributed.device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
