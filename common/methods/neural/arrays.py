"""Matrices, lists, volumes and surfaces from users' files, none of which can make this run code."""

import gzip
import math
import pickle
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import nibabel
import numpy as np
import scipy.io
import scipy.sparse
from nibabel import cifti2, freesurfer

from common import log
from common.data import files, fingerprints
from common.data.tables import (
    BLANKS,
    FILE_BYTES,
    Row,
    Table,
    as_seen,
    heading_key,
    read_table,
    read_text,
)
from common.errors import UserError, refuse_if, require, some

# Titles of columns, as `heading_key` spells them.
ID_TITLE = r"(?=..)(stimul(us|i)|stim|image|img|file|nsd|coco|73k)?(id|name|path|file(name)?)?s?"
GROUP_TITLE = r"group|(run|session|sess?)(id|no|nr|num|number|idx|index)?"
REGION_TITLES = (r"(region|roi|parcel)(name)?s?", r"label(name)?s?", r"area(name)?s?")
CEILING_TITLE = r"(noise)?ceilings?|nc"
_VOXEL_TITLE = r"(voxel|vertex)(id|no|nr|num|number|idx|index)?"
_COMMENT = re.compile(r"#+(\s|$)")  # #1 and #N/A are values
MISSING = {word.lower() for word in BLANKS}
_MAP_SUFFIX = re.compile(r"\.(nii|hdr|img|mg[hz]|gii|head|brik)(\.gz)?$", re.IGNORECASE)
_RESPONSE_NAMES = ("betasmd", "modelmd", "betas", "responses")  # GLMsingle's two, and NSD's
_UNLABELLED = ("unknown", "Unknown", "???")  # in FreeSurfer's and the HCP's atlases
_GZIP_BYTES = 1_000_000_000  # once unpacked
_FORMATS = {  # by a file's first bytes
    rb"\x93NUMPY.{4}{'descr': '\|O'|\x80[\x02-\x05]": "pickle",
    rb"\x93NUMPY": "npy",
    rb"PK\x03\x04.*\.npy": "npz",
    rb"\x89HDF": "hdf5",
    rb"MATLAB 7\.3|MATLAB .{117}(\0\x02IM|\x02\0MI)": "matlab in hdf5",
    rb"MATLAB \d|(..\0\0.{8}.\0{3}[^\0]|\0\0.{10}\0{3}.)\0{3}": "matlab",  # 4 has no signature
}


@dataclass(frozen=True)
class Hints:
    """What settles a file that has two readings."""

    voxel_order: str | None = None
    transposed: bool | None = None
    is_strict: bool = True  # if not, a stored run's files keep the reading that it was trained on

    def refuse_if(self, is_unclear: object, message: str) -> None:
        refuse_if(self.is_strict and is_unclear, message)

    def names(self, cells: list[str]) -> list[str]:
        return list(map(as_seen, cells)) if self.is_strict else cells


_NO_HINTS = Hints()


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """nibabel, SciPy, h5py and pickle raise all kinds of errors on a damaged file."""
    try:
        yield
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(f"cannot read {path}: it asks for more memory than there is") from error
    except Exception as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _check_size(path: str | Path, size: int, limit: int = FILE_BYTES) -> None:
    problem = f"{path} is too large: its header gives {size:,} bytes, and the limit is {limit:,}"
    refuse_if(
        size > limit, f"{problem}. {'Save it as .npy' if size > FILE_BYTES else 'Unpack it'}."
    )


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
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and may only hold arrays")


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


# --------------------------------------------------------------------- one array among several


def split_name(source: str | Path) -> tuple[Path, str | None]:
    """FILE:NAME as its two parts. A file's own name may have a colon too."""
    file, _, name = str(source).rpartition(":")
    if Path(source).exists() or not Path(file).is_file():
        return Path(source), None
    return Path(file), name.strip("/")


def _format(path: Path) -> str:
    if not path.is_file():  # a pipe can be read only once
        return "text"
    with reading(path), path.open("rb") as file:
        start = file.read(256)
    return next((_FORMATS[mark] for mark in _FORMATS if re.match(mark, start, re.DOTALL)), "text")


def read_array(source: str | Path, known: Sequence[str] = (), axes: int = 1) -> Any:
    """The array that FILE:NAME names. Without a name it is the first of the `known` ones, or else
    the only one with at least so many `axes` longer than 1. A text file gives None."""
    path, name = split_name(source)
    kind = _format(path)
    if kind == "text" and path.suffix.lower() != ".npy":
        return None
    with reading(path), ExitStack() as stack:
        if "hdf5" in kind:
            content = _from_hdf5(stack.enter_context(open_hdf5(path)))
        elif kind == "npz":
            archive = stack.enter_context(ZipFile(path))
            members = [member for member in archive.namelist() if member.endswith(".npy")]
            content = {member[:-4]: _Member(archive, member) for member in members}
        elif kind == "matlab":  # SciPy reads it whole
            listed = [each for each in scipy.io.whosmat(path) if each[2] != "sparse"]
            widths = {name: np.dtype(type_).itemsize for name, type_ in np.sctypeDict.items()}
            _check_size(path, sum(math.prod(x) * widths.get(of, 1) for _, x, of in listed))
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
        limit = max(FILE_BYTES, path.stat().st_size)  # what is not packed may have any size
        _check_size(path, math.prod(array.shape) * array.dtype.itemsize, limit)
        values = array.toarray() if scipy.sparse.issparse(array) else np.asarray(array)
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
            yield name, np.array([np.asarray(item).item() for item in items])
        else:
            yield from _arrays_in(dict(enumerate(items, 1)), name)


def _is_single(item: Any) -> bool:
    is_array = hasattr(item, "dtype") and item.dtype.kind in "fiubU"
    return isinstance(item, str | int | float) or (is_array and item.size == 1)


def _from_hdf5(item: Any) -> Any:
    """Text and MATLAB's cells are read now. Numbers stay on the disk until they are chosen."""
    if isinstance(item, Mapping):  # MATLAB keeps the contents of cells in #refs#
        return {key: _from_hdf5(x) for key, x in item.items() if key[0] != "#" and x is not None}
    if item.attrs.get("MATLAB_class") == b"char":
        return np.array(["".join(map(chr, row)).rstrip() for row in np.atleast_2d(item[()].T)])
    if item.attrs.get("MATLAB_class") == b"cell" and item.dtype.kind == "O":
        return [_from_hdf5(item.file[reference]) for reference in item[()].flat]
    if hasattr(item, "asstr") and require("h5py", "HDF5").check_string_dtype(item.dtype):
        _check_size(item.file.filename, item.nbytes)
        return np.array(item.asstr("utf-8")[()], str, ndmin=1)
    return item


# ------------------------------------------------------------------------------------- matrices


@dataclass
class Matrix:
    source: str
    values: np.ndarray  # float32 [rows, columns]
    may_be_transposed: bool = False  # MATLAB's users keep a matrix either way round
    ids: list[str] | None = None  # of the rows, if a table has them
    groups: dict[str, list[str]] = field(default_factory=dict)  # its columns of runs, by title
    space: "Space | None" = None  # where the columns lie, if the files say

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
    source: str, known: Sequence[str] = (), hints: Hints = _NO_HINTS, has_groups: bool = False
) -> Matrix:
    """An array of four axes, (X, Y, Z, trials), stays as it is."""
    values = read_array(source, known, axes=2)
    if values is None:
        return _text_matrix(source, hints, has_groups)
    if values.ndim not in (1, 2, 4) or values.dtype.kind not in "fiub" or not values.size:
        raise UserError(f"{source}: expected a matrix, not {values.dtype} {values.shape}")
    if values.ndim < 4:
        values = np.asarray(values, np.float32).reshape(len(values), -1)
    may_be_transposed = _format(split_name(source)[0]).startswith(("matlab", "hdf5"))
    if may_be_transposed and values.shape == (len(values),) * 2:
        is_unclear = hints.transposed is None and not np.array_equal(values, values.T)
        advice = "Give --transposed 0 if it has a row for each trial, or 1 if it has a column."
        hints.refuse_if(is_unclear, f"{source} is square, so it fits either way round. {advice}")
        return Matrix(source, values.T if hints.transposed else values)
    return Matrix(source, values, may_be_transposed)


def _text_matrix(path: str, hints: Hints, has_groups: bool) -> Matrix:
    """The header is optional, and so are a leading column of row numbers, and one of ids."""
    rows = read_rows(path)
    header = rows.pop(0)[1] if _is_header(rows[0][1]) else None
    while rows and (_are_words(rows[-1][1]) or _ends_in_total(rows)):
        log.info(f"{path}, line {rows.pop()[0]}: this footer is left out")
    columns, groups = [], {}
    for number, cells in enumerate(zip(*(cells for _, cells in rows), strict=True)):
        title = header[number] if header else None
        if has_groups and is_titled(title, GROUP_TITLE):
            groups[heading_key(title or "")] = list(map(as_seen, cells))
        elif title != "" or any(cells):  # without a header, a blank column is a voxel too
            columns.append((title, cells))

    while columns and _numbers_rows(*columns[0]):
        log.info(f"{path}: a leading column numbers the rows, and is left out")
        del columns[0]
    named = [column for column in columns if is_titled(column[0])]
    named = named or [(x, cells) for x, cells in columns[:1] if x == "" or _are_words(cells)]
    ids = list(columns.pop(columns.index(named[0]))[1]) if named else None
    if ids and "" in ids:
        raise UserError(f"{path}: the column of ids ({named[0][0]}) is empty in some rows")
    has_second = named[1:] or (ids and columns and columns[0][0] == "")
    hints.refuse_if(has_second, f"{path} has two columns of ids or of row names. Remove one.")
    refuse_if(not columns, f"{path} holds no numbers")

    table = list(zip(*(cells for _, cells in columns), strict=True))
    values = _as_numbers(table, [line for line, _ in rows], path)
    if not header and all(re.fullmatch(r"-?\d+,\d*", ",".join(cells)) for _, cells in rows):
        raise UserError(f"{path}: if 0,5 means 0.5, write it so. If it is two columns, title them.")
    is_whole = ((values == values.round()) | np.isnan(values)).all(0)
    if header and _counts_up(header) and len(header) < 10:  # no longer row counts up by chance
        advice = "Give the columns titles in words, or save the matrix as .npy."
        hints.refuse_if(is_whole.all(), f"{path}: its first row may be titles or values. {advice}")
    others = is_whole[1:][(values[:, 1:] != values[0, 1:]).any(0)]  # a constant voxel tells nothing
    are_distinct = len(np.unique(values[:, 0])) == len(values) > 2
    if ids is None and are_distinct and is_whole[0] and len(others) and not others.any():
        advice = "If they are ids, title it image_id. If it is a voxel, save the matrix as .npy."
        raise UserError(f"{path}: the first column alone has whole numbers. {advice}")
    return Matrix(path, values, False, ids, groups)


def _numbers_rows(title: str | None, cells: Sequence[str]) -> bool:
    return not is_titled(title) and _counts_up(cells) and (title == "" or len(cells) > 2)


def _ends_in_total(rows: list[Row]) -> bool:
    """A stimulus may be the word "total" too, so the row has to hold the sums."""
    if not is_titled(rows[-1][1][0], r"(grand)?totals?|sum"):
        return False
    values = np.array([[_number(cell) for cell in cells[1:]] for _, cells in rows], float)
    error = np.abs(np.nansum(values[:-1], 0) - values[-1])
    return not (error > 0.01 * np.nansum(np.abs(values), 0)).any()


def _as_numbers(table: list[tuple[str, ...]], lines: list[int], path: str) -> np.ndarray:
    """Spreadsheets in much of the world write 0,5 for 0.5. Elsewhere, 1,500 is 1500."""
    commas = [cell for cells in table for cell in cells if "," in cell]
    has_points = any("." in cell for cells in table for cell in cells)
    if commas and (has_points or all(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", x) for x in commas)):
        raise UserError(f"{path}: the comma in {commas[0]!r} may mark decimals or thousands")
    matrix = np.empty((len(table), len(table[0])), np.float32)
    for row, (line, cells) in enumerate(zip(lines, table, strict=True)):
        values = [_number(cell) for cell in cells]
        if None in values:
            raise UserError(f"{path}, line {line}: {cells[values.index(None)]!r} is not a number")
        matrix[row] = values
    return matrix


def read_rows(path: str | Path) -> list[Row]:
    """A table without its comments. If nothing else separates its cells, spaces do."""
    table = read_table(path, is_matrix=True)
    rows = [(line, cells) for line, cells in table if not _COMMENT.match(cells[0])]
    refuse_if(not rows, f"{path} holds no numbers")
    if any(any(cells[1:]) for _, cells in rows):
        return rows
    width = statistics.mode(len(cells[0].split()) for _, cells in reversed(rows))
    rows = []
    for line, cells in table:
        words = cells[0].replace('"', "").split()
        if _COMMENT.match(cells[0]):  # np.savetxt writes its header as a comment
            if not rows and len(words) == width + 1 and is_titled(words[1]):
                rows.append((line, words[1:]))
        elif len(words) == width:
            rows.append((line, words))
        elif any(_number(word) is not None for word in words[:2]):  # else a title or a footer
            raise UserError(f"{path}, line {line}: {len(words)} values, and not {width}")
    return rows


def is_titled(cell: str | None, pattern: str = ID_TITLE) -> bool:
    return bool(re.fullmatch(pattern, heading_key(cell or "")))


def _is_header(cells: list[str]) -> bool:
    """Whether a row titles a column of ids, or has words or 0, 1, 2, ... above the voxels."""
    filled = [cell for cell in cells if cell]
    are_numbered = len(cells) > 2 and len(filled) > 1 and _counts_up(filled)
    # The first cell may name an image.
    return any(map(is_titled, cells[:2])) or are_numbered or _are_words(cells[1:] or cells)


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
    source: str,
    counts: Sequence[int],
    titles: Sequence[str],
    hints: Hints = _NO_HINTS,
    names_file: Callable[[str], object] = bool,
) -> Table:
    """A table, a value a line, or one row of values. `counts` are the numbers of rows that fit.

    The first row is a header if it has one of the `titles` or the COLUMN of FILE:COLUMN. So is one
    row too many, if one of its cells is of another kind than all those below it.
    """
    path, chosen = split_name(source)
    rows = _list_rows(path, chosen)
    top = next(cells for _, cells in rows if cells)
    named = [re.escape(heading_key(chosen))] if chosen and not chosen.isdecimal() else []
    has_header = any(is_titled(cell, "|".join([*titles, *named])) for cell in top)
    filled = [row for row in rows if row[1]]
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
        advice = f"If {top[-1]!r} is a title, name the column, as in {path.name}:{top[-1]}."
        hints.refuse_if(not has_header, f"{path} has {len(rows)} lines, one too many. {advice}")
        has_header = has_header or len(filled) not in counts
    rows = rows if len(rows) - has_header in counts else filled
    table = Table(path, rows=[(line, cells or [""]) for line, cells in rows])
    if not has_header:
        table.lacks_header([str(number + 1) for number in range(len(table.header))])
    return table


def _list_rows(path: Path, chosen: str | None) -> list[Row]:
    """An empty line of a single column has no cells. Spaces separate only numbers, or on demand."""
    text = re.sub(r'^"?sep=."?\n', "", read_text(path))  # how Excel names its separator
    lines = [line.strip().rstrip(",; ") for line in text.removesuffix("\n").split("\n")]
    kept = [(number, line) for number, line in enumerate(lines, 1) if not _COMMENT.match(line)]
    filled = [re.sub(r'"[^"]*"', "_", line) for _, line in kept if line]
    refuse_if(not filled, f"{path} is empty")
    are_numbers = all(" " in line and None not in map(_number, line.split()) for line in filled)
    is_cut = chosen and chosen != filled[0] and " " in filled[0]
    if are_numbers or is_cut or re.search(r"[,;|\t]", "".join(filled)):
        return read_rows(path)
    return [(n, [re.sub(r'^"([^"]*)"$', r"\1", line)] if line else []) for n, line in kept]


def _has_title(cells: Sequence[str], names_file: Callable[[str], object]) -> bool:
    """A word above numbers or names of files, or what pandas writes: 0 above anything else, and
    nothing above the numbers of the rows."""
    first, below = cells[0], [cell for cell in cells[1:] if cell]
    if first in ("", "0"):
        return not any(map(str.isdecimal, below)) if first else _counts_up(below)
    are_files = not names_file(first) and all(map(names_file, below[:5]))
    return _are_words([first]) and (are_files or None not in map(_number, below))


def column_of(table: Table, source: str, titles: Sequence[str]) -> list[str]:
    """The one that FILE:COLUMN or its title chooses, or else the only one besides row numbers."""
    columns = [as_texts(table.cells(i), source) for i in range(len(table.header))]
    idle = [i for i, cells in enumerate(columns) if not any(cells) or _numbers_rows(None, cells)]
    idle = [i for i in idle if len(columns) > 1 and i not in table.titled(*titles)]
    numbered, (path, chosen) = table.titled(_VOXEL_TITLE), split_name(source)
    taken = idle + numbered + table.titled(GROUP_TITLE)
    column = table.choose(f"{path.name}:COLUMN", chosen, *titles, besides=taken)
    refuse_if(not any(columns[column]), f"{path}: the column {table.header[column]} is blank")
    numbers = columns[numbered[0]] if numbered else []
    if len(set(numbers)) < len(table.rows) or not all(map(str.isdecimal, numbers)):
        return columns[column]
    ordered = sorted(numbers, key=int)  # the table may be sorted by region
    problem = f"{path}: its voxels' numbers are out of order, and have gaps. Sort or remove them."
    refuse_if(ordered != numbers and not _counts_up(ordered), problem)
    return [columns[column][row] for row in np.argsort(np.array(numbers, int))]


def as_floats(cells: list[str], source: str) -> np.ndarray:
    words = [cell for cell in cells if _number(cell) is None]
    refuse_if(words, f"{source} needs numbers, not {some(words)}")
    return np.array([_number(cell) for cell in cells])


def as_texts(values: np.ndarray | list[str], source: str | Path) -> list[str]:
    """One row or column, as text. 3.0 becomes "3", also as np.savetxt writes it."""
    table = np.asarray(values).astype(str)
    refuse_if(table.squeeze().ndim > 1, f"{source}: expected one column, not {table.shape} values")
    is_whole = re.compile(r"-?\d+\.0*|-?\d\.\d+e\+\d+").fullmatch
    return [str(float(x)).removesuffix(".0") if is_whole(x) else x for x in table.ravel().tolist()]


# --------------------------------------------------------------------------- volumes and surfaces


@dataclass
class Space:
    kept: np.ndarray  # bool [X, Y, Z] or [vertices]: the places that have a column
    image: Any = None  # nibabel's, for its header. A bare array has none
    order: Any = None  # of the columns: "F" if X changes fastest, and else Z does

    @property
    def is_volume(self) -> bool:
        """Surfaces and flat data are often stored as (vertices, 1, 1)."""
        return self.kept.squeeze().ndim > 1

    @property
    def affine(self) -> np.ndarray | None:
        return getattr(self.image, "affine", None) if self.is_volume else None

    @property
    def brain_models(self) -> Any:
        axis = self.image.header.get_axis(1) if isinstance(self.image, cifti2.Cifti2Image) else None
        return axis if isinstance(axis, cifti2.BrainModelAxis) else None

    @property
    def suffix(self) -> str:
        """Of the files that `write_map` writes."""
        if isinstance(self.image, cifti2.Cifti2Image):
            return ".dscalar.nii" if self.brain_models else ".pscalar.nii"
        suffixes = {nibabel.GiftiImage: ".func.gii", nibabel.MGHImage: ".mgz", type(None): ".npy"}
        return suffixes.get(type(self.image), ".nii.gz")

    def places(self) -> np.ndarray:
        """Each column's (x, y, z) in a volume, or else its number among the vertices."""
        kept = self.kept if self.is_volume else self.kept.ravel()
        return np.argwhere(kept.T)[:, ::-1].copy() if self.order == "F" else np.argwhere(kept)

    def take(self, whole: np.ndarray) -> np.ndarray:
        """[X, Y, Z, maps] or [vertices, maps] -> [columns, maps]."""
        return whole[tuple(self.places().T)] if self.is_volume else whole[self.kept]

    def describe(self) -> dict[str, Any]:
        """Plain values for a checkpoint, which `matches` takes."""
        affine = None if self.affine is None else self.affine.tolist()
        return {"places": fingerprints.digest([self.places()]), "affine": affine}

    def matches(self, described: dict[str, Any]) -> bool:
        is_aligned = _are_aligned(self.affine, described["affine"])
        return is_aligned and self.describe()["places"] == described["places"]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """A value for each column -> float32 of the whole space, with NaN outside the mask."""
        whole = np.full(self.kept.shape, np.nan, np.float32)
        whole[tuple(self.places().T) if self.is_volume else self.kept] = values
        return whole


def _are_aligned(affine: Any, other: Any) -> bool:
    return affine is None or other is None or np.allclose(affine, other, atol=0.01)


@dataclass
class Maps:
    """A file's values at each place of its space."""

    source: str
    values: np.ndarray  # [X, Y, Z, maps] or [vertices, maps], such as a map for each trial
    image: Any = None
    labels: dict[int, str] = field(default_factory=dict)  # an atlas's name for each value

    @property
    def space(self) -> Space:
        return Space(np.ones(self.values.shape[:-1], bool), self.image)

    def on(self, space: Space) -> np.ndarray:
        """The values in the shape of the responses' `space`. Maps of another one are refused."""
        own = self.space
        if own.brain_models and space.brain_models:
            return self._by_brain_model(own.brain_models, space.brain_models)
        shape, wanted = own.kept.shape, space.kept.shape
        are_flat = not (own.is_volume or space.is_volume) and own.kept.size == space.kept.size
        problem = f"{self.source} has shape {shape}, and the responses {wanted}"
        refuse_if(shape != wanted and not are_flat, f"{problem}. Resample it to their grid.")
        problem = f"{self.source} has another affine than the responses"
        refuse_if(not _are_aligned(own.affine, space.affine), f"{problem}. Resample it.")
        headers = [getattr(each.image, "meta", {}) for each in (own, space)]  # of GIFTI files
        sides = {header.get("AnatomicalStructurePrimary") for header in headers} - {None}
        refuse_if(len(sides) > 1, f"{self.source} is of another hemisphere than the responses")
        return self.values.reshape(*wanted, -1)

    def _by_brain_model(self, own: Any, wanted: Any) -> np.ndarray:
        """An atlas often covers the cortex alone, or the medial wall too. What it lacks is NaN."""

        def places(axis: Any) -> Iterator[tuple]:
            return zip(axis.name, axis.vertex, *axis.voxel.T, strict=True)

        row_of = {place: row for row, place in enumerate(places(own))}
        rows = np.array([row_of.get(place, -1) for place in places(wanted)])
        shared = own.nvertices.keys() & wanted.nvertices.keys()
        differ = any(own.nvertices[name] != wanted.nvertices[name] for name in shared)
        if differ or not _are_aligned(own.affine, wanted.affine) or (rows < 0).all():
            raise UserError(f"{self.source} has other brain models than the responses")
        if lacking := (rows < 0).sum():
            log.info(f"{self.source} leaves out {lacking} of the responses' places")
        return np.where(rows[:, None] >= 0, self.values[rows], np.nan)


def _open_map(path: str, hints: Hints) -> Any:
    """nibabel's image, if its header asks for no more than the limit, and than the file holds."""

    def checked_size(header: Any, file: str) -> int:
        size = math.prod(map(int, header.get_data_shape())) * header.get_data_dtype().itemsize
        is_packed = file.lower().endswith("gz") and hints.is_strict
        _check_size(path, size, _GZIP_BYTES if is_packed else FILE_BYTES)
        return size

    if path.lower().endswith(".mgz"):  # nibabel would unpack all of it, to read what follows
        with gzip.open(path) as stream:
            checked_size(freesurfer.mghformat.MGHHeader(stream.read(284)), path)
    image: Any = nibabel.load(path)
    if not isinstance(image, nibabel.GiftiImage):
        file = image.file_map["image"].filename
        size = checked_size(getattr(image, "nifti_header", image.header), file)
        with nibabel.openers.ImageOpener(file) as opened:
            opened.seek(image.dataobj.offset + size - 1)
            if not opened.read(2**24):  # this reaches gzip's checksum, which nibabel does not
                raise ValueError(f"it ends before the {size:,} bytes that its header gives")
    return image


def read_maps(path: str, hints: Hints = _NO_HINTS) -> Maps:
    """A NIfTI, MGH, AFNI, GIFTI or CIFTI file, with its scaling applied."""
    with reading(path):
        image = _open_map(path, hints)
        if isinstance(image, nibabel.GiftiImage):
            if any(map(image.get_arrays_from_intent, ("pointset", "node index"))):
                raise ValueError("it holds a mesh or sparse data, and not a value for every vertex")
            values = np.column_stack([array.data for array in image.darrays])  # [vertices, maps]
            return Maps(path, values, image, image.labeltable.get_labels_as_dict())
        values = np.asarray(image.dataobj, np.float32)
        if isinstance(image, cifti2.Cifti2Image):
            rows, columns = map(image.header.get_axis, range(values.ndim))
            if not isinstance(columns, cifti2.BrainModelAxis | cifti2.ParcelsAxis):
                raise ValueError("its second axis holds neither brain models nor parcels")
            table = rows.label[0] if isinstance(rows, cifti2.LabelAxis) else {}
            return Maps(path, values.T, image, {key: name for key, (name, _) in table.items()})
        if sum(side > 1 for side in values.shape[3:]) > 1:
            raise ValueError(f"expected (X, Y, Z, trials), not {values.shape}")
        return Maps(path, values.reshape(*(*values.shape, 1, 1)[:3], -1), image)


def read_responses(source: str, mask_file: str | None = None, hints: Hints = _NO_HINTS) -> Matrix:
    """(trials, voxels), from such a matrix or from a map for each trial."""
    if _MAP_SUFFIX.search(source):
        maps = read_maps(source, hints)
    else:
        matrix = read_matrix(source, _RESPONSE_NAMES, hints, has_groups=hints.is_strict)
        if matrix.values.ndim == 2:
            return _placed(matrix, mask_file, hints)
        maps = Maps(source, matrix.values)
        if not maps.space.is_volume:  # as GLMsingle stores flat data
            values = maps.values.reshape(-1, maps.values.shape[-1]).T
            return _placed(Matrix(source, values.astype(np.float32)), mask_file, hints)
    refuse_if(maps.values.shape[-1] == 1, f"{source} holds one map. Join the trials' in one file.")
    space = replace(maps.space, order=hints.voxel_order)
    if mask_file:
        space = _masked(space, _read_mask(mask_file, [space.kept.size], hints))
    return Matrix(source, np.ascontiguousarray(space.take(maps.values).T, np.float32), space=space)


def _read_mask(source: str, counts: Sequence[int], hints: Hints) -> Maps:
    mask = _read_values(source, counts, ["mask"], hints)
    if isinstance(mask, Maps):
        return mask
    cells = [{"true": "1", "false": "0"}.get(cell.lower(), cell) for cell in mask]
    return Maps(source, as_floats(cells, source)[:, None])


def _masked(space: Space, mask: Maps) -> Space:
    kept = mask.on(space)[..., 0] > 0
    refuse_if(not kept.any(), f"--mask: {mask.source} has no value above 0")
    return Space(kept, space.image or mask.image, space.order)


def _placed(matrix: Matrix, mask_file: str | None, hints: Hints) -> Matrix:
    """A matrix has a column for each place in the mask, or for each in the mask's whole space."""
    if not mask_file:
        return matrix
    mask = _read_mask(mask_file, matrix.values.shape[not matrix.may_be_transposed :], hints)
    space = _masked(mask.space, mask)
    widths = (int(space.kept.sum()), space.kept.size)
    values = matrix.with_columns(*widths)
    problem = f"{mask.source} keeps {widths[0]} of {widths[1]} voxels, but {matrix.source} is"
    refuse_if(values.shape[1] not in widths, f"--mask: {problem} {matrix.values.shape}")
    space = _in_order_of(matrix.source, space, hints)
    values = values if values.shape[1] == widths[0] else values[:, space.kept.ravel(space.order)]
    return replace(matrix, values=values, may_be_transposed=False, space=space)


def _in_order_of(flat: str, space: Space, hints: Hints) -> Space:
    """Where a `flat` file meets a volume. NumPy's files have NumPy's order. No others tell."""
    order = space.order or hints.voxel_order
    if space.is_volume and not order:
        advice = "--voxel_order C, as NumPy's volume[mask], or F, as MATLAB's volume(mask)"
        is_numpys = _format(split_name(flat)[0]) in ("npy", "npz", "pickle")
        hints.refuse_if(not is_numpys, f"{flat} could list the voxels in two orders. Give {advice}")
        log.info(f"{flat} lists the voxels as NumPy's volume[mask] does (--voxel_order C)")
    return replace(space, order=order or "C")


def read_voxel_values(
    source: str, titles: Sequence[str], responses: Matrix, hints: Hints = _NO_HINTS
) -> list[str]:
    """A label or a number for each column of the `responses`, from a list or from a map."""
    space, voxels = responses.space, responses.values.shape[1]
    found = _read_values(source, [voxels, space.kept.size if space else voxels], titles, hints)
    if isinstance(found, Maps):
        space = space or _in_order_of(responses.source, found.space, hints)
        cells = as_texts(space.take(found.on(space)).astype(float), source)
        names = {str(key): name for key, name in found.labels.items() if key != 0}
        found = ["0" if names.get(cell) in _UNLABELLED else names.get(cell, cell) for cell in cells]
    elif space:
        order = _in_order_of(source, space, hints).order
        if len(found) == space.kept.size:  # it covers what the mask leaves out too
            found = [found[index] for index in np.flatnonzero(space.kept.ravel(order))]
    problem = f"{source} has {len(found)} values, for {voxels} voxels"
    refuse_if(len(found) != voxels, f"{problem}. Give one for each, or the responses' --mask.")
    return found


def _read_values(source: str, counts: Sequence[int], titles: Sequence[str], hints: Hints) -> Any:
    """One map, or a list of texts, of which one of these `counts` would fit."""
    if source.lower().endswith((".annot", ".label")):
        return _read_freesurfer(source, max(counts))
    if _MAP_SUFFIX.search(source):
        maps = read_maps(source, hints)
        refuse_if(maps.values.shape[-1] != 1, f"{source} holds {maps.values.shape[-1]} maps")
        return replace(maps, values=_unscaled(maps)) if hints.is_strict else maps
    values = read_array(source, titles)
    if values is None:
        return column_of(
            read_columns(source, counts, [*titles, _VOXEL_TITLE], hints), source, titles
        )
    is_volume = values.ndim == 3 and values.squeeze().ndim > 1
    return Maps(source, values[..., None]) if is_volume else as_texts(values, source)


def _unscaled(maps: Maps) -> np.ndarray:
    """Saving as integers with a scaling moves each value by up to half a step, and 0 too. A later
    copy in floats has lost the step, but all its values are still all but whole."""
    values, whole = maps.values, maps.values.round() + 0  # which turns -0 into 0
    error = np.nan_to_num(np.abs(values - whole))
    step = abs(getattr(getattr(maps.image, "dataobj", None), "slope", 1))
    if error.max() <= min(0.25, np.nan_to_num(np.abs(whole)).max() / 2**15):
        return whole
    return np.where(error <= 0.6 * step, whole, values) if step < 1 else values


def _read_freesurfer(path: str, vertices: int) -> Maps:
    """An .annot gives each vertex its region's colour. A .label lists the vertices of one."""
    with reading(path):
        if path.lower().endswith(".annot"):
            values, table, names = freesurfer.read_annot(path, orig_ids=True)
            colours = table[:, 4] if len(table) == len(names) else table[table[:, 4] > 0, 4]
            labels = dict(zip(colours[::-1], map(bytes.decode, names[::-1]), strict=False))
            is_labelled = np.isin(values, [x for x in labels if labels[x] not in _UNLABELLED])
            return Maps(path, (values * is_labelled)[:, None], labels=labels)
        members = freesurfer.read_label(path)
    values = np.isin(np.arange(vertices), members)
    refuse_if(
        values.sum() < len(set(members)), f"{path} is not of a surface of {vertices} vertices"
    )
    return Maps(path, values[:, None], labels={1: re.sub(r"^[lr]h\.", "", Path(path).stem)})


def write_map(stem: Path, values: np.ndarray, space: Space) -> None:
    """Write a value for each column as a file of the input's kind, named `stem` and its suffix.
    It has none of the input's scaling, intent and time axis."""
    path, whole, given = stem.with_name(stem.name + space.suffix), space.spread(values), space.image
    image: Any
    if given is None:
        return files.write_array(path, whole)
    if isinstance(given, cifti2.Cifti2Image):
        axes = (cifti2.ScalarAxis([stem.name]), given.header.get_axis(1))
        image = cifti2.Cifti2Image(whole[None], axes)
        intent = "ConnDenseScalar" if space.brain_models else "ConnParcelScalr"
        image.nifti_header.set_intent(intent)
    elif isinstance(given, nibabel.GiftiImage):
        array = nibabel.gifti.GiftiDataArray(whole, meta={"Name": stem.name})
        image = nibabel.GiftiImage(darrays=[array], meta=given.meta)
    elif isinstance(given, nibabel.MGHImage):
        image = nibabel.MGHImage(whole, given.affine)
    else:
        is_second = isinstance(given.header, nibabel.Nifti2Header)
        image = (nibabel.Nifti2Image if is_second else nibabel.Nifti1Image)(whole, given.affine)
        if isinstance(given.header, nibabel.Nifti1Header):  # the codes say which template it is in
            image.set_qform(*given.get_qform(coded=True))
            image.set_sform(*given.get_sform(coded=True))
            image.header.set_xyzt_units(given.header.get_xyzt_units()[0])
    content, is_packed = image.to_bytes(), path.suffix.endswith("gz")
    with files.write_atomically(path) as temporary:
        temporary.write_bytes(gzip.compress(content, 1, mtime=0) if is_packed else content)
