"""Arrays from NumPy's, MATLAB's and HDF5 files and from pickles, none of which can run code."""

import math
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import scipy

from common import log
from common.data.tables import FILE_BYTES
from common.errors import UserError, refuse_if, require, some

_FORMATS = {  # by a file's first bytes
    rb"\x93NUMPY.{4}{'descr': '\|O'|\x80[\x02-\x05]": "pickle",
    rb"\x93NUMPY": "npy",
    rb"PK\x03\x04.*\.npy": "npz",
    rb"\x89HDF": "hdf5",
    rb"MATLAB 7\.3|MATLAB .{117}(\0\x02IM|\x02\0MI)": "matlab in hdf5",
    rb"MATLAB \d|(..\0\0.{8}.\0{3}[^\0]|\0\0.{10}\0{3}.)\0{3}": "matlab",  # 4 has no signature
}


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """nibabel, SciPy, h5py and pickle raise all kinds of errors on a damaged file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot read {path}: {str(error) or type(error).__name__}") from error


def check_size(path: str | Path, size: int, limit: int = FILE_BYTES) -> None:
    problem = f"{path} is too large: its header gives {size:,} bytes, and the limit is {limit:,}"
    advice = "Save it as .npy." if size > FILE_BYTES else "Unpack it."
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


# --------------------------------------------------------------------- one array among several


def split_name(source: str | Path) -> tuple[Path, str | None]:
    """FILE:NAME as its two parts. A file's own name may have a colon too."""
    file, _, name = str(source).rpartition(":")
    if Path(source).exists() or not Path(file).is_file():
        return Path(source), None
    return Path(file), name.strip("/")


def format_of(source: str | Path) -> str:
    path, _ = split_name(source)
    if not path.is_file():  # a pipe can be read only once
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
            members = [member for member in archive.namelist() if member.endswith(".npy")]
            content = {member[:-4]: _Member(archive, member) for member in members}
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
        limit = max(FILE_BYTES, path.stat().st_size)  # what is not packed may have any size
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
