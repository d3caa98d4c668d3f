"""Listing folders as Windows and macOS leave them, and writing safely."""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common import log
from common.data import outputs
from common.errors import RunError, UserError, refuse_if

_SYSTEM = r"__macosx|@eadir|\$recycle\.bin|#recycle|lost\+found|system volume information"
_LITTER = re.compile(rf"\.|~\$|({_SYSTEM}|__pycache__)\Z", re.IGNORECASE)  # ~$: Office's locks
_CAMERA = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw")  # Pillow lacks these
TEMPORARY_NAME = re.compile(r"\..+\.[0-9]+\.tmp")  # as `write_atomically` makes them
_waiting: ContextVar[dict[Path, Path] | None] = ContextVar("waiting", default=None)


def natural_key(name: str | Path) -> list[Any]:
    """Sorts img2 before img10, whatever the letter case."""
    text = unicodedata.normalize("NFC", str(name))
    parts = re.split(r"([0-9]+)", text.casefold())
    return [[int(part) if i % 2 else part for i, part in enumerate(parts)], text]


def list_files(root: str | Path, suffixes: Collection[str], flag: str) -> list[Path]:
    """The files with these suffixes below a folder (or that one file), in natural order.

    Hidden files and system litter are left out. Finding none is an error that names `flag`.
    """
    found = sorted(walk(Path(root), suffixes, flag), key=natural_key)
    refuse_if(not found, f"{flag}: {root} holds no {', '.join(sorted(suffixes))} files")
    return found


def count_files(root: str | Path, suffixes: Collection[str], flag: str, at_most: int) -> int:
    """How many `list_files` would find. It stops at `at_most`, so a vast folder costs little."""
    return sum(1 for _ in itertools.islice(walk(Path(root), suffixes, flag), at_most))


def walk(root: Path, suffixes: Collection[str], flag: str) -> Iterator[Path]:
    """The same files, one at a time and in any order."""
    if root.is_file():
        yield root
        return
    refuse_if(not root.is_dir(), f"{flag}: {root} does not exist")

    def refuse(error: OSError) -> None:
        raise UserError(f"{flag}: cannot list {error.filename}: {error.strerror}")

    seen, photos = set(), []
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # a link back to where we have been
            subfolders.clear()
            continue
        seen.add(real)
        is_deep = len(Path(folder).parts) - len(root.parts) > 100
        refuse_if(is_deep, f"{flag}: {root} is nested too deeply: the limit is 100 folders")
        subfolders[:] = sorted(name for name in subfolders if not _LITTER.match(name))
        wanted = [name for name in names if os.path.splitext(name)[1].lower() in suffixes]
        yield from (Path(folder, name) for name in wanted if not _LITTER.match(name))
        photos += [name for name in names if name.lower().endswith(_CAMERA)]
    if photos and ".jpg" in suffixes:
        message = f"{root}: {len(photos)} photos such as {photos[0]} are skipped: convert them"
        log.warn_once(f"skipped in {root}", message)


class PathList(Sequence[Path]):
    """Many paths in one buffer. Forked workers share it, whereas they would copy a list."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        names = [os.fsencode(path) for path in paths]
        self._bytes = b"".join(names)
        self._starts = np.cumsum([0, *map(len, names)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Path:  # type: ignore[override]
        return Path(self.text(range(len(self))[index]))  # a negative one counts from the end

    def names(self) -> Iterator[str]:
        """The files' names without their folders, which may move."""
        return map(os.path.basename, self.texts())

    def texts(self) -> Iterator[str]:
        """Far faster than a `Path` for each."""
        return map(self.text, range(len(self)))

    def text(self, index: int) -> str:
        return os.fsdecode(self._bytes[self._starts[index] : self._starts[index + 1]])


def output_file(output: str | Path, name: str, also: Sequence[str] = ()) -> Path:
    """`--output` as a file, claimed: `name` inside it if it is a folder. Its suffix must be that
    of `name`, or in `also`."""
    path = Path(output)
    has_suffix = path.suffix[1:2].isalpha()  # a folder may be called lr0.001
    if path.is_dir() or not (has_suffix or path.exists()):
        path = path / name
    outputs.claim([path])
    suffixes = [Path(name).suffix, *also]
    if path.suffix.lower() not in suffixes:
        raise UserError(f"--output: {path} should be a folder, or end in {' or '.join(suffixes)}")
    return path


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write. It becomes `path` only once it is whole and on the disk."""
    path = Path(path)
    with together() as waiting, _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        waiting[path] = temporary = path.with_name(f".{path.name[:200]}.{os.getpid()}.tmp")
        yield temporary
        _sync(temporary)


@contextmanager
def together() -> Iterator[dict[Path, Path]]:
    """The files that are written in this block all take their places at its end, or none does."""
    outer = _waiting.get()
    waiting: dict[Path, Path] = {}  # each file's temporary one
    _waiting.set(waiting)
    try:
        yield waiting
        if outer is not None:  # they wait for the end of that block
            outer.update(waiting)
            waiting.clear()
        for path, temporary in waiting.items():
            with _writing(path):
                outputs.check_still_ours(path)
                outputs.add_receipt(path, temporary)
        for path in list(waiting)[1:]:  # not even a kill may leave an old file beside a new one
            path.unlink(missing_ok=True)
        for path, temporary in waiting.items():
            with _writing(path):
                temporary.replace(path)
                _sync(path.parent)
    finally:
        _waiting.set(outer)
        for temporary in filter(os.path.exists, waiting.values()):
            temporary.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: str | Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_array(path: Path, array: np.ndarray) -> None:
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        np.save(file, array)


def write_arrays(path: Path, **arrays: Any) -> None:
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)


def write_rows(path: Path, batches: Iterable[Tensor]) -> tuple[int, ...]:
    """Join batches in a float32 .npy file, with only one in memory at a time. Return its shape."""
    shape: tuple[int, ...] = (0,)
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        for batch in batches:
            shape = (shape[0] + len(batch), *batch.shape[1:])
            file.seek(0)  # NumPy leaves room in a header for the first axis to grow
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, 2)
            file.write(batch.float().cpu().numpy().astype("<f4").tobytes())
    return shape
