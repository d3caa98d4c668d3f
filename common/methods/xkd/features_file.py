"""The .npz file of a prediction: `paths`, and for each modality a row of features a path."""

import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from common.data.files import write_atomically

_LAYOUTS = (["paths", "video", "audio"], ["paths", "video"], ["paths", "audio"])


def write_npz(
    path: Path, names: Sequence[str], rows: Callable[[], Iterator[dict[str, Any]]]
) -> dict[str, list[int]]:
    """The bytes of `np.savez`, with one row in memory at a time. Return the arrays' shapes.

    Each row holds a value for each of `names`. Each call of `rows` starts from the first again.
    """
    count = 0
    dtypes: dict[str, np.dtype] = {}
    for row in rows():
        count += 1
        for name in names:  # text gets the length of its longest row
            dtype = np.asarray(row[name]).dtype
            dtypes[name] = np.promote_types(dtypes.get(name, dtype), dtype)
    first = next(rows())
    shapes = {name: [count, *np.shape(first[name])] for name in names}

    with write_atomically(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, dtype in dtypes.items():
            header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(shapes[name])}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, header)
                for row in rows():
                    file.write(np.asarray(row[name], dtype).tobytes())
    return shapes


def holds_features_of(path: Path, source: str, width: int) -> bool:
    """Whether a file is in every respect a prediction for the videos in `source`, by backbones
    of this width. The first release left no other proof."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            names = [member.filename.removesuffix(".npy") for member in members]
            is_compressed = any(member.compress_type for member in members)
            if names not in _LAYOUTS or is_compressed:
                return False
            paths = np.lib.format.read_array(archive.open(members[0]), allow_pickle=False)
            headers = [_header(archive.open(member)) for member in members[1:]]
    except (zipfile.BadZipFile, OSError, ValueError):
        return False
    if paths.dtype.kind != "U" or paths.ndim != 1 or not len(paths):
        return False
    root = os.path.abspath(source)
    are_inputs = all(Path(name).is_relative_to(root) for name in paths)
    return are_inputs and set(headers) == {((len(paths), width), False, np.dtype("float32"))}


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An array's shape, whether it is in Fortran order, and its type."""
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)
