"""Arrays, matrices and lists: from NumPy's, MATLAB's and HDF5 files and from pickles, none of which
can run code, and from text as NumPy, pandas, R and spreadsheets write it.

With `is_older`, a file of two readings keeps the one that a run of an older release was trained on.
"""

import math
import pickle
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import scipy

from common import log
from common.data import files, tables
from common.data.tables import Row, Table, as_seen, heading_key
from common.errors import UserError, refuse_if, require, some

_FORMATS = {  # by a file's first bytes
    rb"\x93NUMPY.{4}{'descr': '\|O'|\x80[\x02-\x05]": "pickle",
    rb"\x93NUMPY": "npy",
    rb"PK\x03\x04.*\.npy": "npz",
    rb"\x89HDF": "hdf5",
    rb"MATLAB 7\.3|MATLAB .{117}(\0\x02IM|\x02\0MI)": "matlab in hdf5",
    rb"MATLAB \d|(..\0\0.{8}.\0{3}[^\0]|\0\0.{10}\0{3}.)\0{3}": "matlab",  # 4 has no signature
}
# Titles of columns, as `heading_key` spells them.
ID_TITLE = r"(?=..)(stimul(us|i)|stim|image|img|file|nsd|coco|73k)?(id|name|path|file(name)?)?s?"
GROUP_TITLE = rf"{tables.GROUP_TITLE}|(run|session|sess?)(id|no|nr|num|number|idx|index)?"
VOXEL_TITLE = r"(voxel|vertex)(id|no|nr|num|number|idx|index)?"
_COMMENT = re.compile(r"#+(\s|$)")  # #1 and #N/A are values
MISSING = {word.lower() for word in tables.BLANKS}


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """nibabel, SciPy, h5py and pickle raise all kinds of errors on a damaged file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot read {path}: {str(error) or type(error).__name__}") from error


def check_size(path: str | Path, size: int, limit: int = tables.FILE_BYTES) -> None:
    problem = f"{path} is too large: its header gives {size:,} bytes, and the limit is {limit:,}"
    advice = "Save it as .npy." if size > tables.FILE_BYTES else "Unpack it."
    refuse_if(size > limit, f"{problem}. {advice}")


def open_hdf5(path: str | Path) -> Any:
    with reading(path):
        return require("h5py", f"reading {path}").File(path, "r")


def read_pickle(path: str | Path) -> Any:
    """Arrays and plain values from a pickle, or from a .npy file of objects."""
    with reading(path), Path(path).open("rb") as file:
        return _unpickled(file)


def _unpickled(file: Any) -> Any:
    if file.peek(6).startswith(b"\x93NUMPY"):
        _npy_header(file)
    return _unwrapped(_PlainUnpickler(file).load())


def _npy_header(file: IO[bytes]) -> tuple[Any, ...]:
    """The shape, order and dtype."""
    npy = np.lib.format
    is_first = npy.read_magic(file) == (1, 0)
    return npy.read_array_header_1_0(file) if is_first else npy.read_array_header_2_0(file)


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing. Stand-ins take NumPy's place, and build arrays from the bytes alone."""

    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.dtype": _StandIn,
            "numpy.ndarray": None,
            "numpy._reconstruct": _StandIn,
            "numpy._frombuffer": _from_bytes,
            "numpy.scalar": lambda kind, data: _from_bytes(data, kind, (), "C").item(),
            "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # protocol 2's bytes
        }
        if (key := f"{module.partition('.')[0]}.{name}") in stand_ins:
            return stand_ins[key]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and may only hold arrays")


class _StandIn:
    """For a dtype or an array. It only keeps what the pickle gives it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


def _from_bytes(data: bytes, kind: _StandIn, shape: tuple[int, ...], order: Any) -> np.ndarray:
    code = kind.state[1] + kind.arguments[0]  # such as "<" and "f4"
    return np.frombuffer(data, np.dtype(code)).reshape(shape, order=order)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _StandIn) and len(value.state) == 5:  # a dtype's is longer
        _, shape, kind, fortran, data = value.state
        if isinstance(data, list):  # an array of objects
            return _unwrapped(data if shape else data[0])
        return _from_bytes(data, kind, shape, "F" if fortran else "C")
    if isinstance(value, dict):
        return {key: _unwrapped(item) for key, item in value.items()}
    return [_unwrapped(item) for item in value] if isinstance(value, list | tuple) else value


def split_name(source: str | Path) -> tuple[Path, str | None]:
    """FILE:NAME as its two parts. A file's own name may have a colon too."""
    file, _, name = str(source).rpartition(":")
    if Path(source).exists() or not Path(file).is_file():
        return Path(source), None
    return Path(file), name.strip("/")


def format_of(source: str | Path) -> str:
    if not (path := split_name(source)[0]).is_file():  # a pipe can be read only once
        return "text"
    with reading(path), path.open("rb") as file:
        start = file.read(256)
    return next((_FORMATS[mark] for mark in _FORMATS if re.match(mark, start, re.DOTALL)), "text")


def read_array(source: str | Path, known: Sequence[str] = (), axes: int = 1) -> Any:
    """The array that FILE:NAME names. Without a name it is the first of the `known` ones, or else
    the only one with at least so many `axes` longer than 1. A text file gives None."""
    path, name = split_name(source)
    kind = format_of(path)
    if kind == "text" and path.suffix.lower() != ".npy":
        return None
    with reading(path), ExitStack() as stack:
        if "hdf5" in kind:
            content = _from_hdf5(stack.enter_context(open_hdf5(path)))
        elif kind == "npz":
            archive = stack.enter_context(ZipFile(path))
            content = {x[:-4]: _Member(archive, x) for x in archive.namelist() if x[-4:] == ".npy"}
        elif kind == "matlab":  # SciPy reads it whole
            listed = [each for each in scipy.io.whosmat(path) if each[2] != "sparse"]
            widths = {name: np.dtype(type_).itemsize for name, type_ in np.sctypeDict.items()}
            check_size(path, sum(math.prod(x) * widths.get(of, 1) for _, x, of in listed))
            content = {key: x for key, x in scipy.io.loadmat(path).items() if key[:2] != "__"}
        elif kind == "pickle":
            content = read_pickle(path)
        else:
            content = np.load(path, mmap_mode="r")
        found = dict(_arrays_in(content))
        large = [key for key, array in found.items() if sum(n > 1 for n in array.shape) >= axes]
        usual = [key for title in known for key in found if re.fullmatch(title, key)][:1]
        names = [name] if name else usual or large or list(found)
        listing = some((f"{key} {array.shape}" for key, array in found.items()), 30) or "no array"
        if len(names) != 1 or names[0] not in found:
            raise UserError(f"{path} holds {listing}. Choose one, as in {path.name}:NAME.")
        if names[0]:
            log.info(f"{path}: reading {names[0]}, of {listing}")
        array = found[names[0]]
        limit = max(tables.FILE_BYTES, path.stat().st_size)  # what is not packed may have any size
        check_size(path, math.prod(array.shape) * array.dtype.itemsize, limit)
        values = array.toarray() if hasattr(array, "toarray") else np.asarray(array)
    if kind == "matlab" and values.dtype.kind == "U":
        return np.char.rstrip(values)  # rows of characters are padded
    # MATLAB wrote NSD's betas too, in its own order of axes.
    is_nsd = names == ["betas"] and values.ndim == 4 and values.dtype == np.int16
    return values.T if kind == "matlab in hdf5" or (kind == "hdf5" and is_nsd) else values


class _Member:
    """An array in a .npz file. Only its header is read until it is chosen."""

    def __init__(self, archive: ZipFile, name: str) -> None:
        self.open = lambda: archive.open(name)
        with self.open() as file:
            self.shape, _, self.dtype = _npy_header(file)

    def __array__(self, *options: object, **more: object) -> np.ndarray:
        with self.open() as file:
            if self.dtype.hasobject:  # as pandas keeps text
                return np.array(_unpickled(file)).reshape(self.shape)
            return np.lib.format.read_array(file)


def _arrays_in(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays of numbers or text in nested dicts, structs and cells, named as in "a/b"."""
    if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
        value = dict(zip(value.dtype.names, value.item(), strict=True))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _arrays_in(item, f"{name}/{key}".lstrip("/"))
    elif getattr(value, "shape", 0) and (value.dtype.kind in "fiubUS" or type(value) is _Member):
        yield name, value
    elif isinstance(value, list | np.ndarray):
        items = value if isinstance(value, list) else list(value.flat)
        if items and all(map(_is_single, items)):  # a list or a cell array of names or numbers
            yield name, np.array([np.asarray(x).item() if np.size(x) else "" for x in items])
        else:
            yield from _arrays_in(dict(enumerate(items, 1)), name)


def _is_single(item: Any) -> bool:
    is_array = hasattr(item, "dtype") and item.dtype.kind in "fiubU"
    return isinstance(item, str | int | float | None) or (is_array and item.size <= 1)


def _from_hdf5(item: Any) -> Any:
    """Text and MATLAB's cells are read now. Numbers stay on the disk until they are chosen."""
    if isinstance(item, Mapping):  # MATLAB keeps the contents of cells in #refs#
        return {key: _from_hdf5(x) for key, x in item.items() if key[0] != "#" and x is not None}
    if item.attrs.get("MATLAB_class") == b"char":
        return np.array(["".join(map(chr, row)).rstrip() for row in np.atleast_2d(item[()].T)])
    if item.attrs.get("MATLAB_class") == b"cell" and item.dtype.kind == "O":
        return [_from_hdf5(item.file[reference]) for reference in item[()].flat]
    if hasattr(item, "asstr") and require("h5py", "HDF5").check_string_dtype(item.dtype):
        check_size(item.file.filename, item.nbytes)
        return np.array(item.asstr("utf-8")[()], str, ndmin=1)
    return item


# ------------------------------------------------------------------------------------ matrices


@dataclass
class Matrix:
    source: str
    values: np.ndarray  # float32 [rows, columns]
    may_be_transposed: bool = False  # MATLAB's users keep a matrix either way round
    ids: list[str] | None = None  # of the rows, if a table has them
    groups: dict[str, list[str]] = field(default_factory=dict)  # its columns of runs, by title
    space: Any = None  # the `Space` that the columns lie in, if the files say

    @property
    def lengths(self) -> tuple[int, ...]:
        """The numbers of rows that it can be read with."""
        return self.values.shape[: 2 if self.may_be_transposed else 1]

    def with_rows(self, rows: int, what: str) -> np.ndarray:
        """The values, with a row for each of `what`. They are transposed if only that fits."""
        problem = f"{self.source} is {self.values.shape}, and needs a row for each of {rows} {what}"
        advice = "It looks transposed." if rows in self.values.shape else "Or give --stimulus_ids."
        refuse_if(rows not in self.lengths, f"{problem}. {advice}")
        return self.values if len(self.values) == rows else self.values.T

    def with_columns(self, *widths: int) -> np.ndarray:
        is_transposed = self.may_be_transposed and self.values.shape[1] not in widths
        return self.values.T if is_transposed else self.values


def read_matrix(
    source: str, known: Sequence[str] = (), transposed: bool | None = None, is_older: bool = False
) -> Matrix:
    """`known` are its usual names. A volume for each trial, (X, Y, Z, trials), stays as it is."""
    values = read_array(source, known, axes=2)
    if values is None:
        return _text_matrix(source, is_older, has_groups="responses" in known and not is_older)
    if values.ndim not in (1, 2, 4) or values.dtype.kind not in "fiub" or not values.size:
        raise UserError(f"{source}: expected a matrix, not {values.dtype} {values.shape}")
    if values.ndim == 4:  # GLMsingle stores flat data as (voxels, 1, 1, trials)
        is_flat = sum(side > 1 for side in values.shape[:3]) < 2
        values = values.reshape(-1, values.shape[3]).T.astype(np.float32) if is_flat else values
        return Matrix(source, values)
    values = np.asarray(values, np.float32).reshape(len(values), -1)
    may_be_transposed = format_of(source).startswith(("matlab", "hdf5"))
    if may_be_transposed and values.shape == (len(values),) * 2:
        is_unclear = transposed is None and not np.array_equal(values, values.T)
        advice = "Give --transposed 0 if it has a row for each trial, or 1 if it has a column."
        refuse_if(is_unclear, f"{source} is square, so it fits either way round. {advice}")
        return Matrix(source, values.T if transposed else values)
    return Matrix(source, values, may_be_transposed)


def _text_matrix(path: str, is_older: bool, has_groups: bool) -> Matrix:
    """The header is optional, and so are a leading column of row numbers, and one of ids."""
    rows = _read_rows(path, tables.read_text(path))
    header = rows.pop(0)[1] if _is_header(rows[0][1]) else None
    while rows and (_are_words(rows[-1][1]) or _ends_in_total(rows)):
        log.info(f"{path}, line {rows.pop()[0]}: this footer is left out")
    columns, groups = [], {}
    for number, cells in enumerate(zip(*(cells for _, cells in rows), strict=True)):
        title = header[number] if header else None
        if has_groups and _is_titled(title, GROUP_TITLE):
            groups[heading_key(title or "")] = list(map(as_seen, cells))
        elif title != "" or any(cells):  # without a header, a blank column is a voxel too
            columns.append((title, cells))

    while columns and _numbers_rows(*columns[0]):
        log.info(f"{path}: a leading column numbers the rows, and is left out")
        del columns[0]
    named = [column for column in columns if _is_titled(column[0])]
    named = named or [(x, cells) for x, cells in columns[:1] if x == "" or _are_words(cells)]
    ids = list(columns.pop(columns.index(named[0]))[1]) if named else None
    if ids and "" in ids:
        raise UserError(f"{path}: the column of ids ({named[0][0]}) is empty in some rows")
    has_second = named[1:] or (ids and columns and columns[0][0] == "")
    refuse_if(has_second and not is_older, f"{path} has two columns of ids. Remove one.")
    refuse_if(not columns, f"{path} holds no numbers")

    # Spreadsheets in much of the world write 0,5 for 0.5. Elsewhere, 1,500 is 1500.
    table = list(zip(*(cells for _, cells in columns), strict=True))
    commas = [cell for cells in table for cell in cells if "," in cell]
    has_points = any("." in cell for cells in table for cell in cells)
    if commas and (has_points or all(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", x) for x in commas)):
        raise UserError(f"{path}: the comma in {commas[0]!r} may mark decimals or thousands")
    places = [f"{path}, line {line}" for line, _ in rows]
    values = np.array(list(map(as_floats, table, places)), np.float32)

    if not header and all(re.fullmatch(r"-?\d+,\d*", ",".join(cells)) for _, cells in rows):
        raise UserError(f"{path}: if 0,5 means 0.5, write it so. If it is two columns, title them.")
    is_whole = ((values == values.round()) | np.isnan(values)).all(0)
    if header and _counts_up(header) and len(header) < 10 and not is_older:  # more are no chance
        advice = "Give the columns titles in words, or save the matrix as .npy."
        refuse_if(is_whole.all(), f"{path}: its first row may be titles or values. {advice}")
    others = is_whole[1:][(values[:, 1:] != values[0, 1:]).any(0)]  # a constant voxel tells nothing
    are_distinct = len(np.unique(values[:, 0])) == len(values) > 2
    if ids is None and are_distinct and is_whole[0] and len(others) and not others.any():
        advice = "If they are ids, title it image_id. If it is a voxel, save the matrix as .npy."
        raise UserError(f"{path}: the first column alone has whole numbers. {advice}")
    return Matrix(path, values, False, ids, groups)


def _numbers_rows(title: str | None, cells: Sequence[str]) -> bool:
    return not _is_titled(title) and _counts_up(cells) and (title == "" or len(cells) > 2)


def _ends_in_total(rows: list[Row]) -> bool:
    """A stimulus may be the word "total" too, so the row has to hold the sums."""
    if not _is_titled(rows[-1][1][0], r"(grand)?totals?|sum"):
        return False
    values = np.array([[_number(cell) for cell in cells[1:]] for _, cells in rows], float)
    error = np.abs(np.nansum(values[:-1], 0) - values[-1])
    return not (error > 0.01 * np.nansum(np.abs(values), 0)).any()


def _read_rows(path: str | Path, text: str) -> list[Row]:
    """A table without its comments. If nothing else separates its cells, spaces do."""
    table = tables.read_table(path, is_matrix=True, text=text)
    rows = [(line, cells) for line, cells in table if not _COMMENT.match(cells[0])]
    refuse_if(not rows, f"{path} holds no numbers")
    if any(any(cells[1:]) for _, cells in rows):
        return rows
    width = statistics.mode(len(cells[0].split()) for _, cells in reversed(rows))
    rows = []
    for line, cells in table:
        words = cells[0].replace('"', "").split()
        if _COMMENT.match(cells[0]):  # np.savetxt writes its header as a comment
            if not rows and len(words) == width + 1 and _is_titled(words[1]):
                rows.append((line, words[1:]))
        elif len(words) == width:
            rows.append((line, words))
        elif any(_number(word) is not None for word in words[:2]):  # else a title or a footer
            raise UserError(f"{path}, line {line}: {len(words)} values, and not {width}")
    return rows


def _is_titled(cell: str | None, pattern: str = ID_TITLE) -> bool:
    return bool(re.fullmatch(pattern, heading_key(cell or "")))


def _is_header(cells: list[str]) -> bool:
    """Whether a row titles a column of ids, or has words or 0, 1, 2, ... above the voxels."""
    filled = [cell for cell in cells if cell]
    are_numbered = len(cells) > 2 and len(filled) > 1 and _counts_up(filled)
    # The first cell may name an image.
    return any(map(_is_titled, cells[:2])) or are_numbered or _are_words(cells[1:] or cells)


def _are_words(cells: Sequence[str]) -> bool:
    return any(cells) and all(_number(cell) is None for cell in cells if cell)


def _counts_up(cells: Sequence[str]) -> bool:
    return any(all(cell == str(i) for i, cell in enumerate(cells, start)) for start in (0, 1))


def _number(cell: str) -> float | None:
    try:
        text = "nan" if cell.lower() in MISSING else cell
        return float(text.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        return None


# ---------------------------------------------------------------------------------------- lists


def read_columns(
    source: str, counts: Sequence, titles: list, is_older: bool = False, names_file: Callable = bool
) -> Table:
    """A table, a value a line, or one row of values. `counts` are the numbers of rows that fit.

    The first row is a header if it has one of the `titles` or the COLUMN of FILE:COLUMN. So is one
    row too many, if one of its cells is of another kind than all those below it.
    """
    path, chosen = split_name(source)
    text = tables.read_text(path)
    if tables.is_json(path, text) and not is_older:
        return Table(path)
    rows = _list_rows(path, text, chosen)
    filled = [row for row in rows if row[1]]
    top = filled[0][1]
    named = [re.escape(heading_key(chosen))] if chosen and not chosen.isdecimal() else []
    has_header = any(_is_titled(cell, "|".join([*titles, *named])) for cell in top)
    if len(filled) - has_header == 1 and 1 not in counts:  # one row, as np.savetxt writes it
        line, cells = filled.pop()
        cells = cells if len(cells) > 1 else re.findall(r'(?<=")\b[^"]*|[^"\s]+', cells[0])
        rows = filled = filled + [(line, [cell]) for cell in cells]

    # An empty line is a blank value if the count then fits.
    rows = rows[rows.index(filled[0]) :] if has_header else rows
    is_longer = len(rows) - 1 in counts and len(rows) not in counts
    may_be_title = rows[0][1] == ["0"] or top not in [cells for _, cells in rows[1:]]
    if is_longer and may_be_title and not has_header and (rows[-1][1] or len(filled) not in counts):
        columns = zip(*(cells for _, cells in filled), strict=True)
        has_header = chosen in top or any(_has_title(cells, names_file) for cells in columns)
        problem = f"{path} has {len(rows)} lines, one too many. If {top[-1]!r} is a title"
        refuse_if(not (has_header or is_older), f"{problem}, give it as {path.name}:{top[-1]}")
        has_header = has_header or len(filled) not in counts
    rows = rows if len(rows) - has_header in counts else filled
    table = Table(path, rows=[(line, cells or [""]) for line, cells in rows])
    if not has_header:
        table.lacks_header([str(number + 1) for number in range(len(table.header))])
    return table


def _list_rows(path: Path, text: str, chosen: str | None) -> list[Row]:
    """An empty line of a single column has no cells. Spaces separate only numbers, or on demand."""
    body = re.sub(r'^"?sep=."?\n', "", text)  # how Excel names its separator
    lines = [line.strip().rstrip(",; ") for line in body.removesuffix("\n").split("\n")]
    kept = [(number, line) for number, line in enumerate(lines, 1) if not _COMMENT.match(line)]
    filled = [re.sub(r'"[^"]*"', "_", line) for _, line in kept if line]
    refuse_if(not filled, f"{path} is empty")
    are_numbers = all(" " in line and None not in map(_number, line.split()) for line in filled)
    is_cut = chosen and chosen != filled[0] and " " in filled[0]
    if are_numbers or is_cut or re.search(r"[,;|\t]", "".join(filled)):
        return _read_rows(path, text)
    return [(n, [re.sub(r'^"([^"]*)"$', r"\1", line)] if line else []) for n, line in kept]


def _has_title(cells: Sequence[str], names_file: Callable[[str], object]) -> bool:
    """A word above numbers or names of files, or what pandas writes: 0 above anything else, and
    nothing above the numbers of the rows."""
    first, below = cells[0], [cell for cell in cells[1:] if cell]
    if first in ("", "0"):
        return not any(map(str.isdecimal, below)) if first else _counts_up(below)
    are_files = not names_file(first) and all(map(names_file, below[:5]))
    return _are_words([first]) and (are_files or None not in map(_number, below))


def column_of(table: Table, source: str, titles: Sequence, by_voxel: bool = False) -> list[str]:
    """The one that FILE:COLUMN or its title chooses, or else the only one besides row numbers."""
    columns = [as_texts(table.cells(i), source) for i in range(len(table.header))]
    idle = [i for i, cells in enumerate(columns) if not any(cells) or _numbers_rows(None, cells)]
    numbered, (path, chosen) = table.titled(VOXEL_TITLE), split_name(source)
    in_order = sorted(columns[0], key=files.natural_key)
    if by_voxel and len(columns) > 1 and in_order != columns[0] and _counts_up(in_order):
        numbered = numbered or [0]  # an index, which sorting by region has shuffled
    taken = {*idle, *numbered, *table.titled(GROUP_TITLE)} if len(columns) > 1 else {*numbered}
    taken -= set(table.titled(*titles))
    column = table.choose(f"{path.name}:COLUMN", chosen, *titles, besides=taken)
    refuse_if(not any(columns[column]), f"{path}: the column {table.header[column]} is blank")
    numbers = columns[numbered[0]] if numbered else []
    if len(set(numbers)) < len(table.rows) or not all(map(str.isdecimal, numbers)):
        return columns[column]
    ordered = sorted(numbers, key=int)  # the table may be sorted by region
    problem = f"{path}: its voxels' numbers are out of order, and have gaps. Sort or remove them."
    refuse_if(ordered != numbers and not _counts_up(ordered), problem)
    return [columns[column][row] for row in np.argsort(np.array(numbers, int))]


def read_phrases(path: str) -> list[str]:
    """One a line, or a table's column of them. A text is a table if most lines name an image."""
    found = tables.read_lines(path)
    naming = [line for line in found if re.search(r"(?i)(^|[,;|\t])\S+\.(jpe?g|png)\b", line)]
    is_table = re.search(r"(?i)\.[ct]sv(\.gz)?$", path) or tables.is_json(path, "\n".join(found))
    if is_table or len(naming) > len(found) / 2:
        table = Table(path)
        columns = table.titled(r"(phrase|caption|prompt|sentence|text)s?\d*")
        refuse_if(not columns, f"--phrases: {path} is a table, but has no column `phrase`")
        found = [phrase for column in columns for cell in table.lists(column) for phrase in cell]
    refuse_if(not found, f"--phrases: {path} holds no phrase")
    return list({as_seen(phrase).lower(): phrase for phrase in found}.values())


def as_floats(cells: Sequence[str], place: str) -> np.ndarray:
    values = [_number(cell) for cell in cells]
    if None in values:
        raise UserError(f"{place}: {cells[values.index(None)]!r} is not a number")
    return np.array(values)


def as_texts(values: np.ndarray | list[str], source: str | Path) -> list[str]:
    """One row or column, as text. 3.0 becomes "3", also as np.savetxt writes it."""
    table = np.asarray(values).astype(str)
    refuse_if(table.squeeze().ndim > 1, f"{source}: expected one column, not {table.shape} values")
    is_whole = re.compile(r"-?\d+\.0*|-?\d\.\d+e\+\d+").fullmatch
    return [str(float(x)).removesuffix(".0") if is_whole(x) else x for x in table.ravel().tolist()]
