"""Knowing data and code by what they hold, wherever they lie."""

import ast
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from common._moved import MOVED
from common.data.parallel import each_file, shared_by_ranks

_ROOT = Path(__file__).resolve().parents[2]  # which holds common/
_SAMPLED_FILES = 1000
_SAMPLED_BYTES = 2**20


def digest(items: Iterable[object]) -> str:
    """A short fingerprint of arrays, names or numbers, for `Run(data=...)` and cache keys."""
    state = hashlib.sha256()
    for item in items:
        state.update(item.tobytes() if isinstance(item, np.ndarray) else os.fsencode(str(item)))
        state.update(b"\0")
    return state.hexdigest()[:16]


def of_file(path: str | Path, max_bytes: int | None = None) -> str:
    """Of a file's bytes. Beyond `max_bytes`, of its size and four parts from start to end."""
    state = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            is_sampled = max_bytes is not None and size > max_bytes
            length = max_bytes // 4 if max_bytes and is_sampled else 2**20
            starts = np.linspace(0, size - length, 4) if is_sampled else range(0, size, length)
            for start in starts:
                file.seek(int(start))
                state.update(file.read(length))
    except OSError:
        return "unreadable"  # its reader will say why
    return digest([size, state.hexdigest()])


def of_files(paths: Any) -> str:
    """Of a data set's list of files, by the bytes of 1,000 of them, evenly spaced."""
    count = min(len(paths), _SAMPLED_FILES)
    chosen = (paths[number * len(paths) // count] for number in range(count))
    return digest(of_file(path, _SAMPLED_BYTES) for path in chosen)


def of_inputs(paths: Any, root: str | Path) -> str:
    """`of_files`, and also every file's size and its name below `root`. All ranks call this."""
    names = digest(os.path.relpath(path, root) for path in paths)
    with shared_by_ranks():
        sizes = each_file(lambda path: os.path.exists(path) and os.path.getsize(path), paths)
    return digest([names, digest(sizes), of_files(paths)])


def of_weights(*models: Any) -> str:
    tensors = (tensor for model in models for tensor in model.state_dict().values())
    return digest(tensor.detach().float().cpu().numpy() for tensor in tensors)


def of_code(*makers: Any) -> str:
    """Of these files, or those that define these functions, classes or modules, and of all that
    they import from `common` or from beside the script. Comments and layout do not count."""
    files = [maker if isinstance(maker, str) else inspect.getfile(maker) for maker in makers]
    waiting = [Path(file).resolve() for file in files]
    script = Path(getattr(sys.modules["__main__"], "__file__", waiting[0])).resolve()
    digests: dict[Path, str] = {}
    while waiting:
        path = waiting.pop()
        if path not in digests and path.is_file():
            digests[path], imported = _parse(path.read_bytes())
            for name in imported:
                root = _ROOT if name[0] == "common" else script.parent
                waiting += [Path(root, *name).with_suffix(".py"), Path(root, *name, "__init__.py")]
    return digest(sorted(digests.values()))


@functools.cache
def _parse(source: bytes) -> tuple[str, list[list[str]]]:
    """The digest of a file's code, and the dotted names, in parts, that it may import."""
    tree = ast.parse(source)
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            names += [MOVED.get(f"{node.module}:{alias.name}", node.module) for alias in node.names]
    return digest([ast.dump(tree)]), [MOVED.get(name, name).split(".") for name in set(names)]
