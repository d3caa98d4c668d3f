"""We replace only what we wrote. A hidden file in each folder of results holds a receipt for each:
the fingerprints of its name and of its bytes."""

import functools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from common import distributed, log
from common.data.fingerprints import digest, of_file
from common.errors import UserError, refuse_if

_RECEIPTS = ".five-trainers-receipts"
_claimed: dict[Path, bool] = {}  # and whether each has its receipt yet


def claim(paths: Iterable[Path], flag: str = "--output") -> None:
    """Call this before the work. It refuses unless each path is free, or holds what we wrote."""
    receipts_in = functools.cache(_read_receipts)
    for path in paths if distributed.is_main() else []:
        check_writable(path, flag)
        is_taken = path.is_file() and path.stat().st_size
        refuse_if(
            is_taken and _receipt(path.name, path) not in receipts_in(path.parent),
            f"{flag}: {path} exists, and is not from this command or has been changed since. "
            "Remove it, or choose another name.",
        )
        _claimed[path.absolute()] = False


def adopt(paths: Iterable[Path]) -> None:
    """For a run's own files, which need no check: they get receipts when they are written."""
    if distributed.is_main():
        _claimed.update({path.absolute(): False for path in paths})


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
    """The receipts, and the fingerprints of the names that have any."""
    file = folder / _RECEIPTS
    lines = file.read_text(errors="replace").splitlines() if os.access(file, os.R_OK) else []
    return {*lines, *(line.partition(" ")[0] for line in lines)}
