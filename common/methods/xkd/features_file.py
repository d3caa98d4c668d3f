"""The .npz file of a prediction: `paths`, and for each modality a row of features a path."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.data.files import write_atomically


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
