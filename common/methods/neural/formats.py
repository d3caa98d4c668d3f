"""Arrays from NumPy, HDF5, NIfTI and pickle files. No file can make this code run anything."""

import pickle
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from common.data.limits import read_bytes
from common.data.signatures import file_kind
from common.errors import UserError, require
from common.methods.neural.spaces import reading

_REMEDY = (
    "Save the values with np.save: responses as an (images, voxels) .npy, "
    "and ids, regions or ceilings as a .npy of one axis."
)


def read_array(path: str | Path) -> np.ndarray:
    """A .npy file, mapped and not yet read."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError) as error:
        kind = file_kind(path)
        problem = f"is {kind}," if kind and "NumPy" not in kind else "is damaged or gzipped, or is"
        raise UserError(
            f"{path} {problem} not a NumPy array of numbers or text. {_REMEDY}"
        ) from error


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
