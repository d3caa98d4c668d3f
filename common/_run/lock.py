"""One job to a run folder."""

import fcntl
import os
from pathlib import Path
from typing import IO, Any

from common import log
from common._run.folder import holds_a_run
from common.errors import UserError

LOCK_FILE = ".lock"
_held: dict[Path, IO[str]] = {}
_created: set[Path] = set()


def lock(folder: Path, is_new: bool) -> None:
    """Create the folder, and keep other jobs out of it until this process ends."""
    path = folder.resolve() / LOCK_FILE
    if path in _held:  # closing a second handle would release the lock
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise UserError(f"--out_dir: cannot write to {folder}: {error.strerror}") from error
    lock_file(file, f"another job is running in {folder}. Stop it, or choose another --out_dir.")
    _held[path] = file
    if is_new:
        _created.add(path.parent)


def lock_file(file: IO[Any], refusal: str) -> None:
    try:
        # Unlike flock, this lock is not inherited by loader workers, so it dies with the job.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as error:
        raise UserError(refusal) from error
    except OSError as error:
        log.warn(f"cannot lock {file.name} ({error.strerror}): start only one job on it")


def remove_unused_folders() -> None:
    """A job that was refused before it wrote anything leaves nothing behind."""
    for path in reversed(_held):
        if path.exists() and not path.stat().st_size and not holds_a_run(path.parent):
            path.unlink()
            if path.parent in _created and not os.listdir(path.parent):
                path.parent.rmdir()
