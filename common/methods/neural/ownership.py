"""Telling our results from a user's files of the same names, where they have no receipt."""

import base64
import os
import re
import zipfile
from pathlib import Path

import numpy as np

from common import checkpoint
from common.data.tables import read_own_csv
from common.errors import UserError
from common.methods.neural.spaces import read_maps
from common.methods.neural.words import TAG_COLUMNS

_VOXELS = "voxel,regions,r,r2,r_shuffled(,score)?(,alpha)?"
_VOXELS += "((,ceiling)?,r_low,r_high,p,q(,x,y,z|,vertex)?)?"
_REGIONS = "region,voxels,scored,r_mean,r_median,r2_mean,r2_median(,score_mean,score_median)?"
_REGIONS += "(,r_low,r_high,significant)?"
_INTERPRETATION = b'<!doctype html><meta charset="utf-8"><title>What the voxels prefer in '


def is_scores(path: Path) -> bool:
    """For the tables in a folder of scores."""
    if path.suffix == ".csv":
        return bool(read_own_csv(path, _VOXELS if path.stem == "voxels" else _REGIONS))
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
    except (zipfile.BadZipFile, OSError):
        return False
    if path.stem == "paired":
        return {"stimuli", "members", "resampled_r"} <= set(names)
    return bool(re.fullmatch(_VOXELS, ",".join(["voxel", "regions", *names])))


def is_map(path: Path) -> bool:
    """Whether it holds the values that the voxels.npz beside it has under its name."""
    table = path.with_name("voxels.npz")
    if not is_scores(table):
        return False
    try:
        values = _floats(path) if path.suffix == ".npy" else read_maps(path).values
    except UserError:
        return False
    with np.load(table) as columns:
        own = columns.get(path.name.partition(".")[0], np.empty(0)).astype(np.float32)
    return own.size > 0 and np.array_equal(values[np.isfinite(values)], own[np.isfinite(own)])


def is_read_out(path: Path) -> bool:
    """A published .chkpt has "network" too, but not the other entries of our exports."""
    try:
        saved = checkpoint.load(path, verify=False)
    except UserError:
        return False
    return set(saved) == {"network", "subjects", "format", "args", "tower"}


def is_prediction(path: Path, rows: list[int], expected: np.ndarray) -> bool:
    """Measured responses have a prediction's shape, so only the values in `rows` can prove it."""
    array = _floats(path)
    if not rows or array.shape[1:] != expected.shape[1:] or len(array) <= max(rows):
        return False
    rounding = 1e-5 * np.abs(np.nan_to_num(expected)).max()
    return np.allclose(array[rows], expected, rtol=0, atol=rounding, equal_nan=True)


def is_row_table(path: Path, prediction: Path) -> bool:
    """Whether it numbers the rows of `prediction`, and gives each an absolute path."""
    table = read_own_csv(path, "row,image")
    numbers = [str(row) for row in range(len(_floats(prediction)))]
    is_numbered = bool(table) and [row[0] for row in table] == numbers
    return is_numbered and all(os.path.isabs(image) for _, image in table)


def is_interpretation(path: Path) -> bool:
    """For the files of `--mode interpret`. Arrays must fit the table, and sheets the report."""
    if path.name == "report.html":
        return _start_of(path, len(_INTERPRETATION)) == _INTERPRETATION
    if path.suffix == ".png":
        report = path.parents[2] / "report.html"
        picture = b"base64," + base64.b64encode(_start_of(path)) + b'"'
        return is_interpretation(report) and picture in _start_of(report)

    if path.name == "top_tags.csv":
        return bool(read_own_csv(path, ",".join(TAG_COLUMNS)))
    table = read_own_csv(path.with_name("top_images.csv"), "target,rank,image,prediction")
    voxels = {row[0] for row in table if row[0].startswith("voxel ")}
    if not voxels or path.suffix == ".csv":
        return bool(voxels)
    array = _floats(path)
    return len(array) == len(voxels) and array.ndim == (2 if path.stem == "projection" else 1)


def _start_of(path: Path, length: int = -1) -> bytes:
    """It is empty if the file cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(length)
    except OSError:
        return b""


def _floats(path: Path) -> np.ndarray:
    """A float32 .npy file, left on the disk. Anything else gives an empty array."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError):
        return np.empty(0)
    return array if array.dtype == np.float32 and array.ndim else np.empty(0)
