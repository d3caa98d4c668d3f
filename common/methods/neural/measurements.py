"""Responses, features and values of voxels from a file of any format, as matrices and columns."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from common import log
from common.errors import UserError, refuse_if, some
from common.methods.neural.arrays import read_stored, split_name
from common.methods.neural.matrices import as_column, as_matrix, read_matrix, read_text_column
from common.methods.neural.spaces import Maps, Space, columns_of, is_brain_image, masked, read_maps

_RESPONSE_NAMES = ("betasmd", "modelmd", "betas", "responses")  # GLMsingle's two, and NSD's
_UNLABELLED = ("unknown", "Unknown", "???")  # in FreeSurfer's and the HCP's atlases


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
