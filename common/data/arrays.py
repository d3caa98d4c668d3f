"""Arrays from NumPy, CSV, NIfTI and pickle files. No file can make this code run anything."""

import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common import log
from common.data._limits import FILE_BYTES, read_bytes, too_large
from common.data.files import write_atomically
from common.data.tables import Row, read_table
from common.errors import UserError

_NAME_HEADING = re.compile(
    r"(?=..)(stimul(us|i)|stim|image|img|file|nsd|coco)?[ _]?(id|name|path)?s?", re.I
)
_VALUE_HEADING = re.compile(r"(region|roi|label|(noise[ _])?ceiling|nc)s?", re.I)
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")


def read_array(path: str | Path) -> np.ndarray:
    """A .npy file, mapped and not yet read, or the one array in a .npz file."""
    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if len(loaded.files) != 1:
                raise UserError(f"{path} holds the arrays {loaded.files}. Save just one of them.")
            if (size := loaded.zip.infolist()[0].file_size) > FILE_BYTES:
                raise UserError(f"{path}: {too_large(size, FILE_BYTES)}. Save it as .npy.")
            return loaded[loaded.files[0]]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{path} is damaged, or is not a NumPy array of numbers or text. Save it with np.save."
        ) from error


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


def read_matrix(path: str | Path) -> tuple[np.ndarray, list[str] | None]:
    """float32 [rows, columns] from a NumPy or CSV file, and the rows' names if a CSV has them."""
    if Path(path).suffix.lower() not in (".npy", ".npz"):
        return _read_csv_matrix(path)
    array = read_array(path)
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiub" or not array.size:
        raise UserError(f"{path}: expected a matrix of numbers, not {array.dtype} {array.shape}")
    return np.asarray(array, np.float32).reshape(len(array), -1), None


def _read_csv_matrix(path: str | Path) -> tuple[np.ndarray, list[str] | None]:
    """The header is optional, and so are a column of row numbers and then one of names."""
    rows = read_table(path, is_matrix=True)
    if len(rows) > 1 and re.fullmatch(r"(grand )?totals?:?|sum", rows[-1][1][0], re.I):
        line, cells = rows.pop()
        log.warn(f"{path}, line {line}: the {cells[0]!r} row is left out")
    header = rows.pop(0)[1] if _is_header(rows[0][1]) else None
    if not rows:
        raise UserError(f"{path} holds no numbers")
    columns = list(zip(*(cells for _, cells in rows), strict=True))
    # Without a header, a blank column must stay, or every later voxel would change its number.
    kept = [i for i, cells in enumerate(columns) if not header or header[i] or any(cells)]

    names = None
    while kept and names is None:
        heading, column = header[kept[0]] if header else None, columns[kept[0]]
        is_titled = _NAME_HEADING.fullmatch(heading or "")
        if not is_titled and _counts_up(column) and (heading == "" or len(column) > 2):
            log.info(f"{path}: column {kept[0] + 1} numbers the rows, and is left out")
        elif is_titled or heading == "" or all(_number(cell) is None for cell in column):
            names = list(column)
        else:
            break
        del kept[0]
    if not kept:
        raise UserError(f"{path} holds no numbers")

    matrix = np.empty((len(rows), len(kept)), np.float32)
    for row, (line, cells) in enumerate(rows):
        values = [_number(cells[i]) for i in kept]
        if None in values:
            cell = cells[kept[values.index(None)]]
            raise UserError(f"{path}, line {line}: {cell!r} is not a number, such as -1234.5")
        matrix[row] = values
    _check_commas(rows, kept, path)
    if not header and all(re.fullmatch(r"-?\d+,\d*", ",".join(cells)) for _, cells in rows):
        log.warn(f"{path} is read as two columns of whole numbers. If 0,5 means 0.5, write it so.")
    if names is None and _starts_with_ids(matrix):
        raise UserError(
            f"{path}: column {kept[0] + 1} alone has whole numbers. If they are ids, title it "
            "image_id. If it is a voxel, save the matrix as .npy."
        )
    return matrix, names


def _check_commas(rows: list[Row], columns: list[int], path: str | Path) -> None:
    """Spreadsheets in much of the world write 0,5 for 0.5. Elsewhere, 1,500 is 1500."""
    found = [(line, cells[i]) for line, cells in rows for i in columns if "," in cells[i]]
    if not found:
        return
    has_points = any("." in cells[i] for _, cells in rows for i in columns)
    if has_points or all(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", cell) for _, cell in found):
        line, cell = found[0]
        raise UserError(
            f"{path}, line {line}: the comma in {cell!r} may mark decimals or thousands. "
            "Write every number like -1234.5."
        )


def _starts_with_ids(matrix: np.ndarray) -> bool:
    """Whether the first column has distinct whole numbers, and the voxels beside it do not."""
    if len(matrix) < 3 or len(np.unique(matrix[:, 0])) < len(matrix):
        return False
    whole = ((matrix == matrix.round()) | np.isnan(matrix)).all(0)
    others = whole[1:][(matrix[:, 1:] != matrix[0, 1:]).any(0)]  # a constant voxel tells nothing
    return bool(whole[0] and len(others) and not others.any())


def _is_header(cells: list[str]) -> bool:
    """Whether a row titles a column of names, or has words or 0, 1, 2, ... above the voxels."""
    if any(map(_NAME_HEADING.fullmatch, cells[:2])):
        return True
    filled = [cell for cell in cells if cell]
    if len(cells) > 2 and len(filled) > 1 and _counts_up(filled):
        return True
    headings = [cell for cell in cells[1:] or cells if cell]  # the first cell may name an image
    return bool(headings) and all(_number(cell) is None for cell in headings)


def _counts_up(cells: Sequence[str]) -> bool:
    return any(all(cell == str(i) for i, cell in enumerate(cells, start)) for start in (0, 1))


def _number(cell: str) -> float | None:
    if cell.lower() in _MISSING:
        return np.nan
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        return None


def _read_column(path: str | Path) -> list[str]:
    """One value a line, or a one-dimensional NumPy array, as text. 3.0 becomes "3"."""
    if Path(path).suffix.lower() in (".npy", ".npz"):
        table = np.asarray(read_array(path)).astype(str)
    else:
        table = np.array([cells for _, cells in read_table(path)])
        if _NAME_HEADING.fullmatch(table[0, 0]) or _VALUE_HEADING.fullmatch(table[0, 0]):
            table = table[1:]
    if table.squeeze().ndim > 1:
        hint = ". If 0,5 means 0.5, write it so." if table.shape[1] == 2 else ""
        raise UserError(f"{path}: expected one column, not a table of shape {table.shape}{hint}")
    return [re.sub(r"^(-?\d+)\.0*$", r"\1", value) for value in table.ravel().tolist()]


def _read_nifti(path: str | Path) -> np.ndarray:
    """A NIfTI-1 volume, .nii or .nii.gz, with its axes in the file's order."""
    types = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4"}
    data = read_bytes(path)
    try:
        if data[344:347] != b"n+1":
            raise ValueError("not a NIfTI-1 file")
        order = "<" if struct.unpack_from("<i", data)[0] == 348 else ">"
        axes, *sizes = struct.unpack_from(order + "8h", data, 40)
        dtype = order + types[struct.unpack_from(order + "h", data, 70)[0]]
        offset, slope, intercept = struct.unpack_from(order + "3f", data, 108)
        volume = np.frombuffer(data, dtype, int(np.prod(sizes[:axes])), int(offset))
    except (ValueError, KeyError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    volume = volume.reshape(sizes[:axes], order="F")
    return volume * slope + intercept if slope and np.isfinite(slope) else volume


def _read_pickle(path: str | Path) -> Any:
    """Arrays and plain values from a pickle, or from a .npy file of objects."""
    try:
        with Path(path).open("rb") as file:
            if file.peek(6).startswith(b"\x93NUMPY"):
                version = np.lib.format.read_magic(file)
                file.read(int.from_bytes(file.read(2 if version[0] == 1 else 4), "little"))
            return _unwrapped(_PlainUnpickler(file).load())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # a broken pickle can raise anything
        raise UserError(f"{path} is not a pickle of arrays and plain values ({error})") from error


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing. Stand-ins take NumPy's place, and build arrays from the bytes alone."""

    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "dtype": _Type,
            "ndarray": None,
            "_reconstruct": _Array,
            "_frombuffer": _from_bytes,
            "scalar": lambda kind, data: _from_bytes(data, kind, (), "C").item(),
        }
        if module.partition(".")[0] == "numpy" and name in stand_ins:
            return stand_ins[name]
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


class _Type:
    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class _Array:
    def __init__(self, *placeholders: object) -> None:
        self.value: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, data = state
        if isinstance(data, list):  # an array of objects
            self.value = data if shape else data[0]
        else:
            self.value = _from_bytes(data, kind, shape, "F" if fortran else "C")


def _from_bytes(data: bytes, kind: _Type, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, np.dtype(kind.code)).reshape(shape, order=order)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _Array):
        return _unwrapped(value.value)
    if isinstance(value, dict):
        return {key: _unwrapped(item) for key, item in value.items()}
    return [_unwrapped(item) for item in value] if isinstance(value, list | tuple) else value
