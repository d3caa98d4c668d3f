"""What rank 0 writes into the run folder, checkpoints aside, and what it shows on the terminal."""

import json
import math
import os
import re
import zlib
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import checkpoint, log, meters, report, resume
from common.code_copy import CodeCopy
from common.data.files import TEMPORARY_NAME, write_text
from common.errors import UserError, require


def as_json(values: Mapping[str, Any]) -> str:
    """One line of strict JSON, which has no NaN: a value that is not finite becomes null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
    return json.dumps(finite)


def as_text(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {text}" for name, text in meters.as_texts(values).items())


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
