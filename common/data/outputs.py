"""We replace only what we wrote. A hidden file in each folder of results holds a receipt for each:
the fingerprints of its name and of its bytes."""

import os
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

from common import distributed, log
from common.data.fingerprints import digest, of_file
from common.errors import UserError, refuse_if

_RECEIPTS = ".five-trainers-receipts"
_ADVICE = "Remove it, or choose another name."
_claimed: dict[Path, bool] = {}  # and whether each has its receipt yet


def claim(paths: Iterable[Path], flag: str = "--output") -> None:
    """Call this before the work. It refuses unless each path is free, or holds what we wrote."""
    folders: dict[Path, set[str]] = {}  # the receipts in each, and the names that have any
    for path in paths if distributed.is_main() else []:
        check_writable(path, flag)
        if path.is_file() and path.stat().st_size:
            if path.parent not in folders:
                folders[path.parent] = _read_receipts(path.parent)
            receipts = folders[path.parent]
            if digest([path.name]) not in receipts:
                raise UserError(f"{flag}: {path} exists, and is not from this command. {_ADVICE}")
            changed = f"{flag}: {path} exists, and has been changed since we wrote it. {_ADVICE}"
            refuse_if(_receipt(path.name, path) not in receipts, changed)
        _claimed[path.absolute()] = False


def adopt(paths: Iterable[Path]) -> None:
    """For a run's own files, which need no check: they get receipts when they are written."""
    if distributed.is_main():
        _claimed.update({path.absolute(): False for path in paths})


def check_writable(path: Path, flag: str) -> None:
    """Refuse a link, a read-only file, and a place where no file can be made."""
    try:
        refuse_if(path.is_symlink(), f"{flag}: {path} is a link, which we do not replace")
        if path.exists():
            status = path.stat()
            refuse_if(not stat.S_ISREG(status.st_mode), f"{flag}: {path} is not a plain file")
            refuse_if(not status.st_mode & stat.S_IWUSR, f"{flag}: {path} is read-only")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        refuse_if(not folder.stat().st_mode & 0o222, f"{flag}: cannot write {path}: read-only")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{flag}: cannot write {path}: {error.strerror}") from error


def add_receipt(path: Path, content: Path) -> None:
    """Note that `path` is about to hold the bytes of `content`, if it is or once was claimed."""
    if path.absolute() in _claimed or digest([path.name]) in _read_receipts(path.parent):
        try:
            with (path.parent / _RECEIPTS).open("a") as file:
                file.write(f"\n{_receipt(path.name, content)}")  # a kill may tear the last line
        except PermissionError as error:  # in a shared folder, it may be another user's
            log.warn_once("receipt", f"{error}. A repeat may refuse to replace {path}.")
        _claimed[path.absolute()] = True


def add_missing_receipts() -> None:
    """For the files that a script has written in its own way."""
    for path, has_receipt in _claimed.items():
        if not has_receipt and path.is_file():
            add_receipt(path, path)


def _receipt(name: str, content: Path) -> str:
    return f"{digest([name])} {of_file(content)}"


def _read_receipts(folder: Path) -> set[str]:
    file = folder / _RECEIPTS
    lines = file.read_text(errors="replace").splitlines() if os.access(file, os.R_OK) else []
    return {*lines, *(line.partition(" ")[0] for line in lines)}
