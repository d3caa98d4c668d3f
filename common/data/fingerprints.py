"""Knowing data and code by what they hold, wherever they lie."""

import hashlib
import inspect
import os
import re
import sys
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from common import distributed, log
from common.cache import cache_folder, optional_cache

_ROOT = Path(__file__).resolve().parents[2]  # which holds common/
_FRESH_SECONDS = 2  # the coarsest clock of a file system
described: dict[str, Any] = {}  # the files behind each result of `of_files`, for upgrade.py


def digest(items: Iterable[object]) -> str:
    """A short fingerprint of arrays, names or numbers, for `Run(data=...)` and cache keys."""
    state = hashlib.sha256()
    for item in items:
        state.update(item.tobytes() if isinstance(item, np.ndarray) else os.fsencode(str(item)))
        state.update(b"\0")
    return state.hexdigest()[:16]


def of_file(path: str | Path) -> str:
    """Of all of a file's bytes, which are read now."""
    return digest(_read(path))


def _read(path: str | Path) -> tuple[int, str]:
    """A file's size and its SHA-256."""
    state = hashlib.sha256()
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        while piece := file.read(2**18):
            state.update(piece)
        return os.fstat(file.fileno()).st_size, state.hexdigest()
    return 0, "0"  # its reader will say why


def hashes(paths: Iterable[str | Path]) -> np.ndarray:
    """The start of each file's SHA-256, as uint64; 0 if it cannot be read. A file is read once, and
    remembered by its size, times and inode. All ranks call this, and share the reading."""
    names = [os.fspath(path) for path in paths]
    stamps = np.array(distributed.shared_map(_stamp, names), np.uint64)
    store = cache_folder("hashes") / "files.npy"
    memory = np.zeros((2, 0), np.uint64)  # the stamps in rising order, and the hash of each
    with suppress(OSError, ValueError, EOFError):  # there is none yet, or it is made anew
        memory = np.load(store)
    is_known = np.isin(stamps, memory[0])
    found = np.zeros(len(names), np.uint64)
    found[is_known] = memory[1, memory[0].searchsorted(stamps[is_known])]
    found = distributed.all_objects(found)[0]  # only rank 0 writes the memory

    new = np.flatnonzero(found == 0)
    if len(new) > 10_000:
        log.info(f"reading {len(new):,} files once, to know them by their bytes")
    read = distributed.shared_map(lambda at: int(_read(names[at])[1][:16], 16), new, threads=8)
    found[new] = np.array(read, np.uint64)
    lasting = new[(stamps[new] > 0) & (found[new] > 0)]
    if len(lasting) and distributed.is_main():
        memory = np.hstack([[stamps[lasting], found[lasting]], memory])
        with optional_cache():  # of two jobs that write at once, one will read its files again
            store.parent.mkdir(parents=True, exist_ok=True)
            temporary = store.with_stem(uuid.uuid4().hex)
            np.save(temporary, memory[:, np.unique(memory[0], return_index=True)[1]])
            temporary.replace(store)
    return found


def _stamp(path: str) -> int:
    """0 if the file is missing, or so fresh that a further write might not change its times."""
    with suppress(OSError):
        status = os.stat(path)
        marks = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        return 0 if abs(time.time() - status.st_ctime) < _FRESH_SECONDS else hash(marks) % 2**64
    return 0


def of_files(paths: Any, known: np.ndarray | None = None) -> str:
    """Of a list of files, for `Run(data=...)`. All ranks call this. `known` are their `hashes`."""
    fingerprint = digest([hashes(paths) if known is None else known])
    described[fingerprint] = paths
    return fingerprint


def of_inputs(paths: Any, root: str | Path) -> str:
    """Of these files' bytes, and of their names below `root`. All ranks call this."""
    return digest([hashes(paths), *(os.path.relpath(path, root) for path in paths)])


def of_weights(*models: Any) -> str:
    tensors = (tensor for model in models for tensor in model.state_dict().values())
    return digest(tensor.detach().float().cpu().numpy() for tensor in tensors)


def of_code(*makers: Any) -> str:
    """Of these files, or those that define these functions, classes or modules, and of all that
    they import from `common` or from beside the script."""
    files = [maker if isinstance(maker, str) else inspect.getfile(maker) for maker in makers]
    waiting = [Path(file).resolve() for file in files]
    script = Path(getattr(sys.modules["__main__"], "__file__", waiting[0])).resolve()
    digests: dict[Path, str] = {}
    while waiting:
        path = waiting.pop()
        if path not in digests and path.is_file():
            digests[path] = of_file(path)
            for name in _imported(path.read_text("utf-8", "replace")):
                root = _ROOT if name[0] == "common" else script.parent
                waiting += [Path(root, *name).with_suffix(".py"), Path(root, *name, "__init__.py")]
    return digest(sorted(digests.values()))


def _imported(source: str) -> list[list[str]]:
    """The dotted names, in parts, that a file may import. Parsing would cost each start a
    second, and a name too many does no harm."""
    statement = r"(?:from +([\w.]+) +)?\bimport +(\([^)]*\)|[^;\n]*)"
    names = set()
    for module, listed in re.findall(statement, re.sub(r"\\\n|#.*", " ", source)):
        names |= {module, *(f"{module}.{name}" for name in re.findall(r"\w[\w.]*", listed))}
    return [name.strip(".").split(".") for name in names if name.strip(".")]
