"""Response matrices, and columns of names or values, from text files."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from common import log
from common.data.cells import BLANKS
from common.data.tables import Row, read_table, read_text
from common.errors import UserError

NAME_HEADING = re.compile(
    r"(?=..)(stimul(us|i)|stim|image|img|file|nsd|coco|73k)?[ _]?(id|name|path|file(name)?)?s?",
    re.I,
)
_VALUE_HEADING = re.compile(r"(region|roi|label|(noise[ _])?ceiling|nc)s?", re.I)
_MISSING = {word.lower() for word in BLANKS}
_COMMENT = re.compile(r"#+(\s|$)")  # #1 and #N/A are values


class SeveralColumns(UserError):
    """A table stands where one column was expected."""


def as_matrix(array: np.ndarray, path: str | Path) -> np.ndarray:
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiub" or not array.size:
        raise UserError(
            f"{path}: expected a matrix of numbers, (images, voxels), "
            f"not {array.dtype} {array.shape}"
        )
    return np.asarray(array, np.float32).reshape(len(array), -1)


def read_matrix(
    path: str | Path, needs_names: bool = True, skip: Collection[str] = ()
) -> tuple[np.ndarray, list[str] | None]:
    """float32 [rows, columns], and the rows' names if it has them. With `needs_names`, none may be
    blank. The header is optional, and so are a column of row numbers and then one of names.
    The columns whose headings are in `skip` are left out."""
    rows = _read_rows(path)
    header = rows.pop(0)[1] if rows and _is_header(rows[0][1]) else None
    if not rows:
        raise UserError(f"{path} holds no numbers")
    columns = list(zip(*(cells for _, cells in rows), strict=True))
    # Without a header, a blank column must stay, or every later voxel would change its number.
    kept = [i for i, cells in enumerate(columns) if not header or header[i] or any(cells)]
    kept = [i for i in kept if not (header and header[i] in skip)]

    # Take off the leading columns that number or name the rows.
    names = None
    while kept and names is None:
        heading = header[kept[0]] if header else None
        column = columns[kept[0]]
        is_titled = NAME_HEADING.fullmatch(heading or "")
        if not is_titled and _counts_up(column) and (heading == "" or len(column) > 2):
            log.info(f"{path}: column {kept[0] + 1} numbers the rows, and is left out")
        elif is_titled or heading == "" or all(_number(cell) is None for cell in column):
            names = list(column)
            if needs_names and "" in names:
                where = (
                    f"has no name in line {rows[names.index('')][0]}" if any(names) else "is empty"
                )
                raise UserError(
                    f"{path}: column {kept[0] + 1} ({heading or 'untitled'}) {where}. "
                    "Give each row's image there, or remove the column."
                )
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


def _read_rows(path: str | Path) -> list[Row]:
    """The header and the rows of values, without comments and what stands below the table."""
    table = read_table(path, is_matrix=True)
    rows = [(line, cells) for line, cells in table if not _COMMENT.match(cells[0])]
    if rows and not any(any(cells[1:]) for _, cells in rows):
        rows = _split_at_spaces(table, path) or rows
    while len(rows) > 1 and _is_footer(rows[-1][1]):
        line, cells = rows.pop()
        log.warn(f"{path}, line {line}: the {cells[0]!r} row is left out")
    return rows


def _is_footer(cells: list[str]) -> bool:
    is_lone_text = _number(cells[0]) is None and len(cells) > 1 and not any(cells[1:])
    return is_lone_text or bool(re.fullmatch(r"(grand )?totals?:?|sum", cells[0], re.I))


def _split_at_spaces(table: list[Row], path: str | Path) -> list[Row]:
    """The rows of a table with spaces between its cells, as NumPy, MATLAB and R write it.

    There are none if the file has a single column after all.
    """
    lines = [(line, cells[0].replace('"', "").split() or [""]) for line, cells in table]
    uncommented = [(line, words) for line, words in lines if not _COMMENT.match(words[0])]
    data = [(line, words) for line, words in uncommented if _number(words[-1]) is not None]
    widths = Counter(len(words) for _, words in data)
    width = max(widths, key=widths.__getitem__, default=1)
    if width == 1:
        return []

    rows = []
    for line, words in lines:
        is_above = line < data[0][0]
        if _COMMENT.match(words[0]):  # np.savetxt writes its header as a comment
            if is_above and len(words) == width + 1 and NAME_HEADING.fullmatch(words[1]):
                rows.append((line, words[1:]))
        elif line > data[-1][0] and all(_number(word) is None for word in words[:2]):
            rows.append((line, [" ".join(words), ""]))  # a footer
        elif len(words) == width:
            rows.append((line, words))
        elif not is_above or any(_number(word) is not None for word in words):  # else a title
            raise UserError(
                f"{path}, line {line}: {len(words)} values between spaces, but most lines have "
                f"{width}. Write nan for a missing value, and # before a comment."
            )
    return rows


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
    if any(map(NAME_HEADING.fullmatch, cells[:2])):
        return True
    filled = [cell for cell in cells if cell]
    if len(cells) > 2 and len(filled) > 1 and _counts_up(filled):
        return True
    headings = [cell for cell in cells[1:] or cells if cell]  # the first cell may name an image
    return bool(headings) and all(_number(cell) is None for cell in headings)


def _counts_up(cells: Sequence[str]) -> bool:
    return any(all(cell == str(i) for i, cell in enumerate(cells, start)) for start in (0, 1))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def _number(cell: str) -> float | None:
    if is_missing(cell):
        return np.nan
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        return None


def read_text_column(path: str | Path, count: int | None = None) -> list[str]:
    """One value a line, or one row. 3.0 becomes "3".

    `count` is the number of values that is expected. It shows whether the first line is a heading,
    and whether empty lines are values.
    """
    text = re.sub(r'^"?sep=."?\n', "", read_text(path))  # how Excel names its separator
    lines = [line.strip() for line in text.removesuffix("\n").split("\n")]
    for mark in ",;":  # blank columns at either side
        if all(line.startswith(mark) for line in lines if line):
            lines = [line.lstrip(mark + " ") for line in lines]
        lines = [line.rstrip(mark + " ") for line in lines]
    lines = [line for line in lines if not _COMMENT.match(line)]
    has_cells = re.search(r"[,;|\t]", re.sub(r'"[^"]*"', "", "\n".join(lines)))
    return as_column(_read_cells(path) if has_cells else _line_values(lines, count, path), path)


def as_column(values: np.ndarray | list[str], path: str | Path) -> list[str]:
    table = np.asarray(values).astype(str)
    if table.squeeze().ndim > 1:
        hint = ". If 0,5 means 0.5, write it so." if table.shape[1] == 2 else ""
        raise SeveralColumns(
            f"{path}: expected one column, not a table of shape {table.shape}{hint}"
        )
    return [_without_decimals(value) for value in table.ravel().tolist()]


def _line_values(lines: list[str], count: int | None, path: str | Path) -> list[str]:
    """A line of "" is a blank value, as pandas writes it. An empty line is one if `count` fits."""
    filled = [line for line in lines if line]
    if not filled:
        raise UserError(f"{path} is empty")
    first = _unquoted(filled[0])
    is_unique = filled.count(filled[0]) == 1
    # pandas titles a nameless column 0. Where a blank marks "none", a lone 0 is no value.
    has_heading = _is_heading(first) or (first == "0" and is_unique and '""' in filled)
    may_have_heading = not has_heading and (first == "0" or (is_unique and _number(first) is None))
    if has_heading:
        lines = lines[lines.index(filled.pop(0)) + 1 :]

    words = [re.findall(r'"[^"]*"|\S+', line) for line in filled]
    if len(words) == 1 and len(words[0]) > 1 and count != 1:  # one row, as np.savetxt writes it
        return [_unquoted(word) for word in words[0]]
    if words and all(len(row) > 1 and None not in map(_number, row) for row in words):
        raise SeveralColumns(
            f"{path}: expected one column or one row, not lines like {filled[0]!r}"
        )

    if may_have_heading and count == len(lines) - 1 and lines[0]:
        if count != len(filled):
            log.warn(f"{path} has one line too many, so {first!r} is taken for its heading")
            return [_unquoted(line) for line in lines[1:]]
        if lines[-1]:
            log.warn(
                f"{path}: {first!r} is read as a value, and the empty line is skipped. If they "
                "are a heading and a blank value, remove the heading."
            )
    return [_unquoted(line) for line in (lines if count == len(lines) else filled)]


def _read_cells(path: str | Path) -> np.ndarray:
    """A table's cells, without a heading, blank columns and a first column of row numbers."""
    rows = [cells for _, cells in read_table(path, is_matrix=True)]
    table = np.array([cells for cells in rows if not _COMMENT.match(cells[0])])
    table = table[:, (table != "").any(0)]
    # Under a heading such as image_id, numbers that count up are ids. A bare "id" says less.
    first, last = (NAME_HEADING.fullmatch(table[0, column]) for column in (0, -1))
    are_ids = first and first[1] and not last
    for body in () if are_ids else (table, table[1:]):
        if body.shape[1] == 2 and len(body) > 2 and _counts_up(body[:, 0].tolist()):
            return body[:, 1]
    return table[1:] if _is_heading(table[0, 0]) else table


def _is_heading(cell: str) -> bool:
    return bool(NAME_HEADING.fullmatch(cell) or _VALUE_HEADING.fullmatch(cell))


def _unquoted(line: str) -> str:
    is_quoted = len(line) > 1 and line[0] == line[-1] == '"'
    return line[1:-1].replace('""', '"').strip() if is_quoted else line


def _without_decimals(value: str) -> str:
    if re.fullmatch(r"-?\d\.\d+e\+\d+", value):  # as np.savetxt writes even whole numbers
        value = str(float(value))
    return re.sub(r"^(-?\d+)\.0*$", r"\1", value)
