"""Response matrices, and columns of names or values, from NumPy and CSV files."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common import log
from common.data.arrays import read_array
from common.data.tables import Row, read_table
from common.errors import UserError

_NAME_HEADING = re.compile(
    r"(?=..)(stimul(us|i)|stim|image|img|file|nsd|coco)?[ _]?(id|name|path)?s?", re.I
)
_VALUE_HEADING = re.compile(r"(region|roi|label|(noise[ _])?ceiling|nc)s?", re.I)
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")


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

    # Take off the leading columns that number or name the rows.
    names = None
    while kept and names is None:
        heading = header[kept[0]] if header else None
        column = columns[kept[0]]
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

    # Refuse, or warn of, what could have been meant in another way.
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


def read_column(path: str | Path) -> list[str]:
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
