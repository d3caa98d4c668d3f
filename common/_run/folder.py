"""Whose a folder is, and what a run in it started from."""

import os
import re
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from common import checkpoint, log
from common.data.files import write_text
from common.data.fingerprints import digest, of_file
from common.errors import UserError, some

# What any run writes. It only adds to log.txt and tensorboard/.
RUN_FILES = ["config.yaml", "metrics.jsonl", "report.html", "profile.json"]
RUN_FILES += ["pictures/[0-9]*_*.html", "code/**/*.py"]
_MARK = "code/.run"


def _logged(folder: Path, start: str) -> list[str]:
    """The rest of each message in a folder's log that has this start."""
    file = folder / "log.txt"
    text = file.read_text("utf-8", errors="replace") if file.is_file() else ""
    return re.findall(rf"^\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d {start}(.*)", text, re.MULTILINE)


def mark_as_run(folder: Path, resume_from: str | None) -> None:
    """A run's first act. The mark holds the fingerprint of the checkpoint that it branches from."""
    if not (folder / _MARK).exists():
        write_text(folder / _MARK, of_file(resume_from) if resume_from else "")


def holds_a_run(folder: Path) -> bool:
    """Whether a run has begun here. Those of the first release show it only in their log."""
    return (folder / _MARK).exists() or bool(_logged(folder, "run folder: "))


def refuse_other_files(folder: Path, patterns: Sequence[str]) -> None:
    """For a folder without a checkpoint. Unless a run began in it, its files are the user's."""
    taken = sorted(path for pattern in patterns for path in folder.glob(pattern))
    if taken and not holds_a_run(folder):
        raise UserError(
            f"--out_dir: {folder} is not a run folder, and a run would replace {some(taken)}. "
            "Choose another folder."
        )


def check_branched(folder: Path, source: Path, start: Path) -> None:
    """With a run in B, `--resume A --out_dir B` must be a repeat of the command that made B.

    A is known by `start`, its checkpoint, or else by its path in B's log, as it may have gone on.
    """
    origins = [Path(line.rpartition(", after ")[0]) for line in _logged(folder, "resuming from ")]
    origins += [checkpoint.run_folder(path) for path in origins]
    is_logged = source.resolve() in [path.resolve() for path in origins]
    mark = folder / _MARK
    if not (is_logged or (mark.exists() and mark.read_text() == of_file(start))):
        raise UserError(
            f"--out_dir {folder} already holds a run, which did not start from --resume {source}. "
            f"Choose a new --out_dir, or continue that run with --resume {folder}."
        )
    log.info(f"{folder} has already branched off from {source}, and goes on from its own last step")


def contents_of(args: Namespace, names: Iterable[str]) -> dict[str, str | None]:
    """The fingerprint of the file or folder that each of these flags names, if it names one. The
    data flags are left to `Run(data=...)`, since a data folder may hold other things too."""
    paths = args._flags.paths.intersection(names) - args._flags.data
    kinds = args._flags.kinds
    return {
        name: _contents(getattr(args, name))
        for name in sorted(paths)
        if kinds.get(name) != "machine"
    }


def has_moved(name: str, old: Any, args: Namespace, fingerprints: dict[str, str | None]) -> bool:
    """Whether a flag's new value is another path to the same thing, as far as we can tell here."""
    new = getattr(args, name)
    if isinstance(new, str) and os.path.abspath(new) == old:
        return True  # a backbone's folder is gone, so its relative path now reads as a hub name
    if name not in args._flags.paths or not old or len(_as_paths(old)) != len(_as_paths(new)):
        return False
    for was, now in zip(_as_paths(old), _as_paths(new), strict=True):
        if not (was.is_absolute() or was.name == now.name):  # it was a model's name, not a path
            return False
    if name in args._flags.data:
        return True
    known = {fingerprints.get(name) or _contents(old), _contents(new)} - {None}
    return len(known) < 2


def _as_paths(value: Any) -> list[Path]:
    return [Path(item) for item in value] if isinstance(value, list | tuple) else [Path(value)]


def _contents(value: Any) -> str | None:
    """None if a path is gone. A run folder stands for the checkpoint that it gives."""
    files = []
    for path in _as_paths(value):
        if not path.exists():
            return None
        if holds_a_run(path) and checkpoint.steps(path):
            path = checkpoint.find(path)
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        is_hidden = re.compile(r"(^|/)\.[^/]").search
        files += [f for f in found if f.is_file() and not is_hidden(str(f.relative_to(path)))]
    return digest(map(of_file, files))
