"""What rank 0 writes into the run folder, checkpoints aside, and what it shows on the terminal."""

import fcntl
import json
import math
import os
import resource
import shutil
import sys
import time
import zlib
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from tqdm import tqdm

from common import checkpoint, distributed, log, report, resume
from common.data.files import write_text
from common.errors import UserError, require


def as_json(values: Mapping[str, Any]) -> str:
    """One line of strict JSON, which has no NaN: a value that is not finite becomes null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
    return json.dumps(finite)


def as_text(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.5g}" for name, value in values.items())


class Records:
    """Takes the folder for one job, and winds its records back to the step that it resumes."""

    def __init__(self, args: Namespace, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder = Path(args.out_dir)
        self.title = f"{args.method}: {self.folder.name}"
        self._lock()
        log.add_file(self.folder / "log.txt")
        for leftover in [*self.folder.glob(".*.tmp"), *self.folder.glob("*/.*.tmp")]:
            leftover.unlink()
        settings = {"mode": args.mode, **resume._settings(args)}
        if args.mode == "train":
            del settings["mode"]  # so that the file also serves as --config in the other modes
        write_text(self.folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False))
        self._copy_code(step)

        self.rows = _rows_until(args.resume_from, step)
        path = self.folder / "metrics.jsonl"
        write_text(path, "".join(as_json(row) + "\n" for row in self.rows))
        self.metrics = path.open("a", buffering=1)
        report._drop_sections_after(self.folder, step)
        self.board = SummaryWriter(self.folder / "tensorboard", purge_step=step + 1 if step else 0)
        self.wandb = None
        if args.wandb:
            identity = f"{self.folder.name}-{zlib.crc32(bytes(self.folder)):08x}"
            self.wandb = require("wandb", "--wandb").init(
                project=args.wandb, dir=self.folder, config=settings, id=identity, resume="allow"
            )
            self.wandb.define_metric("*", step_metric="step")

    def _lock(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = (self.folder / ".lock").open("w")
        except OSError as error:
            raise UserError(
                f"--out_dir: cannot write to {self.folder}: {error.strerror}"
            ) from error
        try:
            # Unlike flock, this lock is not inherited by loader workers, so it dies with the job.
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UserError(
                f"another job is running in {self.folder}. Stop it, or choose another --out_dir."
            ) from error
        except OSError as error:
            log.warn(f"cannot lock {self.folder} ({error.strerror}): start only one job in it")

    def _copy_code(self, step: int) -> None:
        """Code that was edited before a resume goes beside the first copy, never over it."""
        package = Path(__file__).parent
        sources = {path.relative_to(package.parent): path for path in package.rglob("*.py")}
        if script := getattr(sys.modules["__main__"], "__file__", None):
            sources[Path(Path(script).name)] = Path(script)
        for name, source in sources.items():
            target = self.folder / "code" / name
            if target.exists() and target.read_bytes() == source.read_bytes():
                continue
            if target.exists() and step > 0:
                target = self.folder / "code" / f"from_step_{step}" / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)

    def write(self, row: dict[str, Any], extra: Mapping[str, float] | None = None) -> None:
        """`extra` holds timings, which stay out of metrics.jsonl so that runs can be compared."""
        line = as_json(row)
        self.metrics.write(line + "\n")
        self.rows.append(json.loads(line))
        values = {**row, **(extra or {})}
        for name, value in values.items():
            if name != "step":
                self.board.add_scalar(name, value, row["step"])
        if self.wandb:
            self.wandb.log(values)

    def refresh_report(self) -> None:
        report._write(self.folder, self.title, self.rows)

    def sync(self) -> None:
        """A checkpoint must never be ahead of the records."""
        os.fsync(self.metrics.fileno())
        self.board.flush()

    def close(self) -> None:
        self.board.close()
        if self.wandb:
            self.wandb.finish()
        self.metrics.close()
        log._close_files()
        self.lock.close()


def _rows_until(start: str | None, step: int) -> list[dict[str, Any]]:
    path = checkpoint._run_folder(Path(start)) / "metrics.jsonl" if start else None
    if path is None or not path.exists():
        return []
    *lines, _ = path.read_text().split("\n")  # a kill may have torn the last line
    try:
        return [row for line in lines if line and (row := json.loads(line))["step"] <= step]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Repair or remove it.") from error


class Progress:
    """A bar on a terminal, and a plain line for each log row everywhere."""

    def __init__(self, step: int, total: int) -> None:
        shown = distributed.is_main() and sys.stderr.isatty()
        self.bar = tqdm(initial=step, total=total, unit="step", disable=not shown, leave=False)
        self.total, self.first_step = total, step
        self.started = self.since = time.perf_counter()
        self.samples, self.waited = 0, 0.0

    def line(self, row: dict[str, Any]) -> dict[str, float]:
        """Print a training row, and return the timings since the one before."""
        now = time.perf_counter()
        step, values = row["step"], {name: row[name] for name in row if name != "step"}
        speed, wait = self.samples / (now - self.since), self.waited / (now - self.since)
        left = (now - self.started) / (step - self.first_step) * (self.total - step)
        memory = _peak_memory() / 2**30
        self.since, self.samples, self.waited = now, 0, 0.0
        log.info(
            f"step {step}/{self.total}  {as_text(values)}  {speed:.1f} samples/s  "
            f"data wait {wait:.0%}  peak memory {memory:.2f} GB  {tqdm.format_interval(left)} left"
        )
        self.bar.set_postfix_str(f"loss {row.get('loss', math.nan):.4g}, {speed:.0f} samples/s")
        return {"samples_per_s": speed, "data_wait": wait, "peak_memory_gb": memory}


def _peak_memory() -> int:
    if distributed.device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
