"""What rank 0 writes into the run folder, checkpoints aside, and what it shows on the terminal."""

import json
import math
import os
import re
import resource
import sys
import time
import zlib
from argparse import Namespace
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import profiler
from tqdm import tqdm

from common import checkpoint, distributed, log, meters, report, resume
from common.code_copy import CodeCopy
from common.data.files import TEMPORARY_NAME, write_text
from common.errors import UserError, require

_WARM_UP = 2  # steps before the profiler starts to record


def as_json(values: Mapping[str, float | None]) -> str:
    """One line of strict JSON, which has no NaN: a value that is not finite becomes null."""
    finite = {name: x if x is None or math.isfinite(x) else None for name, x in values.items()}
    return json.dumps(finite)


def as_text(values: Mapping[str, Any], only: Collection[str] = ()) -> str:
    """One line. With `only`, it has just the scores of those names, if there are any."""
    texts = meters.as_texts(values)
    names = [name for name in texts if name.partition("/")[2] in only] or texts
    return "  ".join(f"{name} {texts[name]}" for name in names)


class Records:
    """The log, config, code, metrics and report. Anything after the resumed `step` is dropped."""

    def __init__(self, args: Namespace, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder = Path(args.out_dir)
        _remove_leftovers(self.folder)
        resume.write_config(args)
        log.info(f"run folder: {self.folder}")
        log.add_file(self.folder / "log.txt")
        resumed = checkpoint.run_folder(Path(args.resume_from)) if args.resume_from else None
        self.code = CodeCopy(args._flags.script, self.folder, resumed or self.folder, step)

        rows = _rows_until(resumed / "metrics.jsonl", step) if resumed else []
        path = self.folder / "metrics.jsonl"
        write_text(path, "".join(as_json(row) + "\n" for row in rows))
        self.metrics = path.open("a", buffering=1)
        self.report = report.RunReport(self.folder, f"{args.method}: {self.folder.name}", step)
        self.board = SummaryWriter(self.folder / "tensorboard", purge_step=step + 1 if step else 0)
        self.wandb = None
        if args.wandb:
            name = re.sub(r"[:;,#?/\\'%]|^\s", "_", self.folder.name)[:119]  # as wandb's ids allow
            identity = f"{name}-{zlib.crc32(bytes(self.folder)):08x}"
            config = resume.settings(args)
            self.wandb = require("wandb", "--wandb").init(
                project=args.wandb, dir=self.folder, config=config, id=identity, resume="allow"
            )
            self.wandb.define_metric("*", step_metric="step")

    def write(self, row: dict[str, Any], extra: Mapping[str, float] | None = None) -> None:
        """`extra` holds timings, which stay out of metrics.jsonl so that runs can be compared."""
        self.metrics.write(as_json(row) + "\n")
        values = {**row, **(extra or {})}
        for name, value in values.items():
            if name != "step":
                self.board.add_scalar(name, value, row["step"])
        if self.wandb:
            self.wandb.log(values)

    def sync(self) -> None:
        """A checkpoint must never be ahead of the records."""
        self.code.add_late_imports()
        os.fsync(self.metrics.fileno())
        self.board.flush()

    def close(self) -> None:
        self.board.close()
        if self.wandb:
            self.wandb.finish()
        self.metrics.close()
        log.close_files()


def _remove_leftovers(run_folder: Path) -> None:
    """Remove the files that a killed job was writing. A run nested in this one may be alive."""
    was_a_run = (run_folder / resume.MARK).exists()  # or else what has content is the user's
    for folder, subfolders, names in os.walk(run_folder):
        if resume.LOCK_FILE in names and Path(folder) != run_folder:
            subfolders.clear()
            continue
        for name in filter(TEMPORARY_NAME.fullmatch, names):
            with suppress(FileNotFoundError):
                if was_a_run or not Path(folder, name).stat().st_size:
                    Path(folder, name).unlink()


def _rows_until(path: Path, step: int) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    *lines, _ = path.read_text().split("\n")  # a kill may have torn the last line
    try:
        rows = [json.loads(line) for line in lines if line]
        return [row for row in rows if row["step"] <= step]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Repair or remove it.") from error


class Pace:
    """Keeps the log short: a line is due in each tenth of the run, and after a minute without
    one. A user who gives `flag` gets every line. metrics.jsonl always has them all."""

    def __init__(self, args: Namespace, flag: str) -> None:
        self._wants_all = flag in args._flags.named
        self._tenth, self._time = -1, time.monotonic()

    def is_due(self, step: int, total: int) -> bool:
        tenth, now = 10 * step // max(total, 1), time.monotonic()
        is_due = self._wants_all or step >= total or tenth != self._tenth or now > self._time + 60
        if is_due:
            self._tenth, self._time = tenth, now
        return is_due


class Progress:
    """A bar on a terminal, the log's lines of training, and the profiler."""

    def __init__(self, args: Namespace, step: int, total: int) -> None:
        shown = distributed.is_main() and sys.stderr.isatty()
        self.bar = tqdm(initial=step, total=total, unit="step", disable=not shown, leave=False)
        self.args = args
        self.pace = Pace(args, "log_every")
        self.first_step, self.total = step, total
        self.started = self.since = time.perf_counter()
        self.samples = 0  # since the last row
        self.waited = 0.0  # seconds spent waiting for them
        self.profiler: profiler.profile | None = None
        if args.profile and distributed.is_main():
            steps = profiler.schedule(wait=0, warmup=_WARM_UP, active=args.profile, repeat=1)
            self.profiler = profiler.profile(schedule=steps, on_trace_ready=self._write_trace)
            self.profiler.start()

    def close(self) -> None:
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
        """Show a row's loss and rate, and return the timings since the row before."""
        now, step = time.perf_counter(), row["step"]
        speed = self.samples / (now - self.since)
        wait = self.waited / (now - self.since)
        left = (now - self.started) / (step - self.first_step) * (self.total - step)
        memory = peak_memory() / 2**30
        self.since = now
        self.samples = self.waited = 0
        if self.pace.is_due(step, self.total):
            values = f"step {step}/{self.total}  loss {row['loss']:.5g}  lr {row['lr']:.3g}"
            costs = f"{speed:.1f} samples/s  data wait {wait:.0%}  peak memory {memory:.2f} GB"
            log.info(f"{values}  {costs}  {tqdm.format_interval(left)} left")
        self.bar.set_postfix_str(f"loss {row['loss']:.4g}, {speed:.0f} samples/s")
        return {"samples_per_s": speed, "data_wait": wait, "peak_memory_gb": memory}


def peak_memory() -> int:
    if distributed.device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
