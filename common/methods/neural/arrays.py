"""Responses, features and masks from a file of any format. No file can make this run any code."""

import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import scipy.io
import scipy.sparse

from common import log
from common.data.limits import FILE_BYTES, read_bytes, too_large
from common.data.signatures import file_kind
from common.errors import UserError, refuse_if, require, some
from common.methods.neural.matrices import as_column, as_matrix, read_matrix, read_text_column
from common.methods.neural.spaces import (
    Maps,
    Space,
    columns_of,
    is_brain_image,
    masked,
    read_maps,
    reading,
)

_RESPONSE_NAMES = ("betasmd", "modelmd", "betas", "responses")  # GLMsingle's two, and NSD's
_UNLABELLED = ("unknown", "Unknown", "???")  # in FreeSurfer's and the HCP's atlases


def read_array(path: str | Path) -> np.ndarray:
    """A .npy file, mapped and not yet read."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError) as error:
        kind = file_kind(path)
        problem = f"is {kind}," if kind and "NumPy" not in kind else "is damaged or gzipped, or is"
        raise UserError(f"{path} {problem} not a NumPy array of numbers or text") from error


def open_hdf5(path: str | Path, flag: str) -> Any:
    h5py = require("h5py", flag)
    if not Path(path).is_file():
        raise UserError(f"{flag}: {path}: no such file")
    try:
        return h5py.File(path, "r")
    except OSError as error:
        kind = file_kind(path)
        reason = f"it is {kind}" if kind and "HDF5" not in kind else error
        raise UserError(f"{flag}: {path} is not a readable HDF5 file ({reason})") from error


def read_nifti(path: str | Path) -> np.ndarray:
    """A NIfTI-1 volume, gzipped or not and under any name, with its axes in the file's order."""
    data = read_bytes(path)
    if data[344:347] != b"n+1":
        kind = file_kind(path) or "of another format"
        raise UserError(f"cannot read {path}: it is {kind}, not a NIfTI-1 file")
    with reading(path):
        return np.asarray(nibabel.Nifti1Image.from_bytes(data).dataobj)


def read_pickle(path: str | Path) -> Any:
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


# --------------------------------------------------------------------- one array among several


@dataclass
class Stored:
    values: np.ndarray
    may_be_transposed: bool = False  # MATLAB's users keep a matrix either way round


def split_name(source: str | Path) -> tuple[Path, str | None]:
    """FILE:NAME as its two parts. A file's own name may have a colon too."""
    file, _, name = str(source).rpartition(":")
    if Path(source).exists() or not Path(file).is_file():
        return Path(source), None
    return Path(file), name.strip("/")


def read_stored(source: str | Path, known: Sequence[str] = (), axes: int = 1) -> Stored | None:
    """The array that FILE:NAME names. Without a name it is the first of the `known` ones, or else
    the only one with at least so many `axes` longer than 1. A text file gives None."""
    path, name = split_name(source)
    kind = (file_kind(path) or "") if path.is_file() else ""  # a pipe can be read only once

    def choose(arrays: Mapping[str, Any]) -> str:
        return _choose(path, name, arrays, known, axes)

    if "MATLAB" in kind or _is_matlab_4(path):
        return Stored(_from_matlab(path, choose), may_be_transposed=True)
    if "HDF5" in kind:
        return Stored(_from_hdf5(path, choose, is_matlab=False), may_be_transposed=True)
    if "pickle" in kind or (".npy" in kind and _holds_objects(path)):
        return Stored(_from_pickle(path, choose))
    if ".npz" in kind:
        return Stored(_from_npz(path, choose))
    if not kind and path.suffix.lower() not in (".npy", ".npz"):
        return None
    refuse_if(name, f"{path} holds one array, which has no name. Leave out :{name}.")
    return Stored(read_array(path))


def _choose(
    path: Path, name: str | None, arrays: Mapping[str, Any], known: Sequence[str], axes: int
) -> str:
    listing = some((f"{key} {array.shape}" for key, array in arrays.items()), 30) or "no arrays"
    if name:
        refuse_if(name not in arrays, f"{path} has no array called {name}. It holds {listing}.")
        return name
    large = [key for key, array in arrays.items() if sum(n > 1 for n in array.shape) >= axes]
    candidates = [key for key in known if key in arrays][:1] or large or list(arrays)
    if len(candidates) != 1:
        raise UserError(f"{path} holds {listing}. Choose one, as in {path.name}:NAME.")
    log.info(f"{path}: reading {candidates[0]}, of {listing}")
    return candidates[0]


def _arrays_in(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays of numbers or text in nested dicts, structs and cells, named as in "a/b"."""
    if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
        value = dict(zip(value.dtype.names, value.item(), strict=True))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _arrays_in(item, f"{name}/{key}".lstrip("/"))
    elif scipy.sparse.issparse(value):
        yield name, value.toarray()
    elif getattr(value, "shape", None) and value.dtype.kind in "fiubUS":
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


def _holds_objects(path: Path) -> bool:
    with path.open("rb") as file:
        return b"'descr': '|O'" in file.read(64)


def _from_pickle(path: Path, choose: Callable) -> np.ndarray:
    arrays = dict(_arrays_in(read_pickle(path)))
    refuse_if(not arrays, f"{path} is not a NumPy array of numbers or text, nor a dict of those")
    return arrays[choose(arrays)]


def _from_npz(path: Path, choose: Callable) -> np.ndarray:
    with reading(path), np.load(path) as archive:
        if (size := sum(entry.file_size for entry in archive.zip.infolist())) > FILE_BYTES:
            raise UserError(f"{path}: {too_large(size, FILE_BYTES)}. Save it as .npy.")
        arrays = dict(_arrays_in(dict(archive)))
    return arrays[choose(arrays)]


def _is_matlab_4(path: Path) -> bool:
    """Version 4 has no signature, and MATLAB's -ascii gives text the same suffix."""
    if path.suffix.lower() != ".mat" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"\0\0" in file.read(20)


def _from_matlab(path: Path, choose: Callable) -> np.ndarray:
    with reading(path):
        if scipy.io.matlab.matfile_version(path)[0] == 2:  # version 7.3
            return _from_hdf5(path, choose, is_matlab=True)
        content = scipy.io.loadmat(path)
    arrays = dict(_arrays_in({key: content[key] for key in content if key[:2] != "__"}))
    values = arrays[choose(arrays)]
    return np.char.rstrip(values) if values.dtype.kind == "U" else values  # char rows are padded


def _hdf5_value(item: Any) -> Any:
    """Text and MATLAB's cells are read now. Numbers stay on the disk until they are chosen."""
    if item.attrs.get("MATLAB_class") == b"char":
        return np.array(["".join(map(chr, row)).rstrip() for row in np.atleast_2d(item[()].T)])
    if item.attrs.get("MATLAB_class") == b"cell" and item.dtype.kind == "O":
        return [_hdf5_value(item.file[reference]) for reference in item[()].flat]
    if hasattr(item, "asstr") and require("h5py", "HDF5").check_string_dtype(item.dtype):
        return np.array(item.asstr("utf-8")[()], str, ndmin=1)
    return item


def _from_hdf5(path: Path, choose: Callable, is_matlab: bool) -> np.ndarray:
    datasets: dict[str, Any] = {}

    def note(name: str, item: Any) -> None:
        if not name.startswith("#"):  # where MATLAB keeps the contents of cells
            datasets.update(_arrays_in(_hdf5_value(item), name))

    with open_hdf5(path, "a MATLAB 7.3 or HDF5 file") as file, reading(path):
        file.visititems(note)
        name = choose(datasets)
        values = np.asarray(datasets[name])
    is_nsd = name == "betas" and values.ndim == 4 and values.dtype == np.int16
    if is_nsd and not is_matlab:
        log.info(f"{path} is read as NSD's betas, of (trials, Z, Y, X)")
    return values.T if is_matlab or is_nsd else values  # MATLAB wrote both, in its own axis order


# -------------------------------------------------------------- matrices, and values of voxels


@dataclass
class Matrix:
    source: str
    values: np.ndarray  # float32 [rows, columns]
    names: list[str] | None = None  # of the rows, if a table has them
    may_be_transposed: bool = False
    space: Space | None = None  # where the columns lie

    @property
    def lengths(self) -> tuple[int, ...]:
        """The numbers of rows that it can be read with."""
        return self.values.shape[: 2 if self.may_be_transposed else 1]

    def with_rows(self, rows: int) -> np.ndarray:
        """The values, transposed if that is allowed and gives so many rows."""
        if self.lengths == (rows, rows):
            log.warn(f"{self.source} is square, and is taken to have a row for each stimulus")
        elif rows in self.lengths[1:]:
            log.info(f"{self.source} has a column for each stimulus, and is transposed")
            return self.values.T
        return self.values


def read_features(source: str) -> Matrix:
    matrix = _read(source, ("features",))
    if isinstance(matrix, Maps):
        raise UserError(f"{source}: expected (stimuli, features), not {matrix.values.shape}")
    rows = np.flatnonzero(~np.isfinite(matrix.values).all(1))
    refuse_if(len(rows), f"{source} has NaN or infinity in the rows {some(rows)}, counted from 0")
    return matrix


def read_responses(
    source: str, mask: str | None = None, needs_names: bool = True, skip: Collection[str] = ()
) -> Matrix:
    """(trials, voxels), from such a matrix or from a map for each trial."""
    found = _read(source, _RESPONSE_NAMES, needs_names, skip)
    if isinstance(found, Maps):
        if found.values.shape[-1] == 1:
            raise UserError(f"{source} holds one map. Join the trials' maps in one file.")
        is_located = found.space.image is not None or found.space.is_volume
        if is_located:
            space = masked(found.space, _read_mask(mask)) if mask else found.space
            values = columns_of(found, space).T
            return Matrix(source, np.ascontiguousarray(values, np.float32), space=space)
        found = Matrix(
            source, as_matrix(found.values.reshape(-1, found.values.shape[-1]).T, source)
        )
    return _placed(found, mask) if mask else found


def _read(
    source: str, known: tuple[str, ...], needs_names: bool = True, skip: Collection[str] = ()
) -> Matrix | Maps:
    if is_brain_image(source):
        return read_maps(source)
    stored = read_stored(source, known, axes=2)
    if not stored:
        path, name = split_name(source)
        refuse_if(name, f"{path} is text, and holds one matrix. Leave out :{name}.")
        return Matrix(source, *read_matrix(source, needs_names, skip))
    if stored.values.ndim == 4 and stored.values.dtype.kind in "fiu":  # (X, Y, Z, trials)
        return Maps(source, stored.values, Space(stored.values.shape[:3]))
    return Matrix(source, as_matrix(stored.values, source), None, stored.may_be_transposed)


def _placed(matrix: Matrix, mask: str) -> Matrix:
    """A matrix has a column for each place in the mask, or for each in the mask's whole space."""
    space = masked(None, _read_mask(mask))
    widths = (int(space.kept.sum()), space.kept.size)
    values = matrix.values
    if matrix.may_be_transposed and values.shape[1] not in widths:
        values = values.T
    if values.shape[1] not in widths:
        raise UserError(
            f"--mask: {mask} keeps {widths[0]} of {widths[1]} voxels, "
            f"but {matrix.source} has shape {matrix.values.shape}"
        )
    if space.is_volume:
        _warn_of_order(f"the columns of {matrix.source}", mask)
    values = values if values.shape[1] == widths[0] else values[:, space.kept.ravel()]
    return Matrix(matrix.source, values, matrix.names, space=space)


def _warn_of_order(flat: str, volume: str) -> None:
    log.warn(
        f"{flat} are taken to follow {volume} in C order, as NumPy's volume[mask] does. "
        "MATLAB's volume(mask) has another order: give the volumes instead."
    )


def _read_mask(source: str) -> Maps:
    found = _read_values(source, None, ("mask",))
    if isinstance(found, Maps):
        return found
    truths = {"true": "1", "false": "0"}
    try:
        values = np.array([truths.get(cell.lower(), cell) for cell in found], np.float32)
    except ValueError as error:
        raise UserError(f"--mask: {source}: {error}") from error
    return Maps(source, values[:, None], Space(values.shape))


def read_voxel_values(source: str, voxels: int, space: Space | None) -> list[str]:
    """A label or a number for each column of the responses, from a list or from a map."""
    found = _read_values(source, voxels)
    if not isinstance(found, Maps):
        if space and space.is_volume:
            _warn_of_order(f"the values of {source}", "the responses' volume")
        if space and len(found) == space.kept.size:  # it covers what the mask leaves out too
            return [found[index] for index in np.flatnonzero(space.kept)]
        return found

    if found.values.shape[-1] != 1:
        raise UserError(f"{source} holds {found.values.shape[-1]} maps, not one")
    if not space and found.space.kept.size != voxels:
        raise UserError(
            f"{source} has shape {found.space.shape}, and the responses have {voxels} columns. "
            "Give the --mask that they were taken with."
        )
    if not space and found.space.is_volume:
        _warn_of_order("the responses' columns", source)
    cells = as_column(columns_of(found, space or found.space).astype(float), source)
    named = {key: name for key, name in found.labels.items() if key != 0}
    names = {str(key): "0" if name in _UNLABELLED else name for key, name in named.items()}
    return [names.get(cell, cell) for cell in cells]


def _read_values(source: str, count: int | None, known: tuple[str, ...] = ()) -> list[str] | Maps:
    if is_brain_image(source):
        return read_maps(source)
    stored = read_stored(source, known)
    if not stored:
        return read_text_column(source, count)
    if stored.values.ndim == 3 and stored.values.squeeze().ndim > 1:
        return Maps(source, stored.values[..., None], Space(stored.values.shape))
    return as_column(stored.values, source)
