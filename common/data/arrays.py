"""Writing NumPy files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common.data.files import write_atomically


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
