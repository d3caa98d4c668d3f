"""We replace only what we wrote. A hidden file in each folder of results holds a receipt for each:
the fingerprints of its name and of its bytes. One job at a time owns a result."""

import fcntl
import functools
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from common import distributed, log
from common.data.fingerprints import digest, of_file
from common.errors import UserError, refuse_if

_RECEIPTS = ".five-trainers-receipts"
_claimed: set[Path] = set()
_without_receipt: set[Path] = set()
_locks: dict[Path, IO[str]] = {}
_new_folders: list[Path] = []


def claim(paths: Iterable[Path]) -> None:
    """Call this before the work. It refuses unless each path is free, or holds what we wrote.
    Until this job ends, no other can claim the first of them."""
    receipts_in = functools.cache(_read_receipts)
    for place, path in enumerate(paths if distributed.is_main() else []):
        check_writable(path, "--output")
        if place == 0:
            is_free = lock(path.with_name(f".{path.name[:200]}.lock"), "--output")
            advice = "Wait for it, or choose another."
            refuse_if(not is_free, f"--output: another job is writing {path}. {advice}")
        _claimed.add(path.absolute())
        check_still_ours(path, receipts_in(path.parent))
        _without_receipt.add(path.absolute())


def adopt(paths: Iterable[Path]) -> None:
    """For a run's own files, which need no check: they get receipts when they are written."""
    if distributed.is_main():
        _without_receipt.update(path.absolute() for path in paths)


def check_still_ours(path: Path, receipts: set[str] | None = None) -> None:
    """Call this again just before a claimed file is replaced or removed."""
    if path.absolute() in _claimed and path.is_file() and path.stat().st_size:
        is_ours = _receipt(path.name, path) in (receipts or _read_receipts(path.parent))
        problem = f"--output: {path} exists, and is not from this command or has been changed since"
        refuse_if(not is_ours, f"{problem}. It is kept. Move it away, or choose another name.")


def check_writable(path: Path, flag: str) -> None:
    """Refuse a link, a read-only file, and a place where no file can be made."""
    try:
        is_special = path.is_symlink() or (path.exists() and not path.is_file())
        refuse_if(is_special, f"{flag}: {path} is a link or not a plain file, and is left alone")
        nearest = next(place for place in [path, *path.absolute().parents] if place.exists())
        refuse_if(not nearest.stat().st_mode & 0o222, f"{flag}: cannot write {path}: read-only")
        folder = nearest.parent if nearest == path else nearest
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{flag}: cannot write {path}: {error.strerror}") from error


def add_receipt(path: Path, content: Path) -> None:
    """Note that `path` is about to hold the bytes of `content`, if it is or once was claimed."""
    if path.absolute() in _without_receipt or digest([path.name]) in _read_receipts(path.parent):
        try:
            with (path.parent / _RECEIPTS).open("a") as file:
                file.write(f"\n{_receipt(path.name, content)}")  # a kill may tear the last line
        except PermissionError as error:  # in a shared folder, it may be another user's
            log.warn_once("receipt", f"{error}. A repeat may refuse to replace {path}.")
        _without_receipt.discard(path.absolute())


def add_missing_receipts() -> None:
    """For the files that a script has written in its own way."""
    for path in filter(Path.is_file, sorted(_without_receipt)):
        add_receipt(path, path)


def _receipt(name: str, content: Path) -> str:
    return f"{digest([name])} {of_file(content)}"


def _read_receipts(folder: Path) -> set[str]:
    """The receipts, and the fingerprints of the names that have any."""
    file = folder / _RECEIPTS
    lines = file.read_text(errors="replace").splitlines() if os.access(file, os.R_OK) else []
    return {*lines, *(line.partition(" ")[0] for line in lines)}


# ---------------------------------------------------------------------------------------- locks


def lock(path: Path, flag: str) -> bool:
    """Make this file and its folders, and hold it until `release`. False if another job does."""
    path = path.parent.resolve() / path.name
    while path not in _locks:  # never twice, since closing a second handle would release the lock
        check_writable(path, flag)
        _new_folders.extend(folder for folder in reversed(path.parents) if not folder.exists())
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("a")
        except OSError as error:
            raise UserError(f"{flag}: cannot write {path}: {error.strerror}") from error
        try:
            # Unlike flock, this lock is not inherited by loader workers, so it dies with the job.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            log.warn(f"cannot lock {path} ({error.strerror}): start only one job on it")
        with suppress(FileNotFoundError):  # if its last holder has just removed it, try again
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                _locks[path] = file
    return True


def release() -> None:
    """At the end of a job. One that wrote nothing leaves nothing behind."""
    for path in list(_locks):
        with _locks.pop(path), suppress(OSError):  # a file that stays does no harm
            if not path.stat().st_size:  # or else it is the user's
                path.unlink()
    for folder in reversed(_new_folders):
        with suppress(OSError):  # it holds results
            folder.rmdir()
