"""Where voxels lie: matrices, volumes and surfaces in, columns out, and scores back into space.

Columns follow the C order of (X, Y, Z), in which Z changes fastest, whatever the file's layout.
"""

import gzip
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import cifti2

from common import log
from common.data.arrays import write_array
from common.data.files import write_atomically
from common.data.fingerprints import digest
from common.errors import UserError, refuse_if
from common.methods.neural import arrays

_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img", ".mgh", ".mgz", ".gii", ".gii.gz")
_RESPONSE_NAMES = ("betasmd", "modelmd", "betas", "responses")  # GLMsingle's two, and NSD's
_UNLABELLED = ("unknown", "Unknown", "???")  # in FreeSurfer's and the HCP's atlases
_Located = tuple[arrays.Matrix, "Space | None"]


@dataclass
class Space:
    kept: np.ndarray  # bool [X, Y, Z] or [vertices]: the places that have a column
    image: Any = None  # nibabel's, for its header. A bare array has none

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
        return np.argwhere(self.kept if self.is_volume else self.kept.ravel())

    def describe(self) -> dict[str, Any]:
        """Plain values for a checkpoint, which `matches` takes."""
        affine = None if self.affine is None else self.affine.tolist()
        return {"places": digest([self.places()]), "affine": affine}

    def matches(self, described: dict[str, Any]) -> bool:
        is_aligned = _are_aligned(self.affine, described["affine"])
        return is_aligned and self.describe()["places"] == described["places"]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """A value for each column -> float32 of the whole space, with NaN outside the mask."""
        whole = np.full(self.kept.shape, np.nan, np.float32)
        whole[self.kept] = values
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
            log.warn(f"{self.source} has no value for {lacking} of the responses' places")
        return np.where(rows[:, None] >= 0, self.values[rows], np.nan)


def read_maps(path: str) -> Maps:
    """A NIfTI, MGH, GIFTI or CIFTI file, with its scaling applied."""
    with arrays.reading(path):
        if path.lower().endswith("gz"):  # nibabel stops before the checksum
            with gzip.open(path) as stream:
                stream.seek(0, 2)
        image: Any = nibabel.load(path)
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


def read_responses(source: str, mask_file: str | None = None, has_groups: bool = True) -> _Located:
    """(trials, voxels), from such a matrix or from a map for each trial."""
    mask = _read_values(mask_file, None, ["mask"]) if mask_file else None
    if isinstance(mask, list):
        cells = [{"true": "1", "false": "0"}.get(cell.lower(), cell) for cell in mask]
        with arrays.reading(f"--mask {mask_file}"):
            mask = Maps(str(mask_file), np.array(cells, np.float32)[:, None])

    if source.lower().endswith(_SUFFIXES):
        maps = read_maps(source)
    else:
        matrix = arrays.read_matrix(source, _RESPONSE_NAMES, has_groups)
        if matrix.values.ndim == 2:
            return _placed(matrix, mask)
        maps = Maps(source, matrix.values)
        if not maps.space.is_volume:  # as GLMsingle stores flat data
            values = maps.values.reshape(-1, maps.values.shape[-1]).T
            return _placed(arrays.Matrix(source, values.astype(np.float32)), mask)
    refuse_if(maps.values.shape[-1] == 1, f"{source} holds one map. Join the trials' in one file.")
    space = _masked(maps.space, mask) if mask else maps.space
    return arrays.Matrix(source, np.ascontiguousarray(maps.values[space.kept].T, np.float32)), space


def _masked(space: Space, mask: Maps) -> Space:
    kept = mask.on(space)[..., 0] > 0
    refuse_if(not kept.any(), f"--mask: {mask.source} has no value above 0")
    return Space(kept, space.image or mask.image)


def _placed(matrix: arrays.Matrix, mask: Maps | None) -> _Located:
    """A matrix has a column for each place in the mask, or for each in the mask's whole space."""
    if not mask:
        return matrix, None
    space = _masked(mask.space, mask)
    widths = (int(space.kept.sum()), space.kept.size)
    values = matrix.with_columns(*widths)
    problem = f"{mask.source} keeps {widths[0]} of {widths[1]} voxels, but {matrix.source} is"
    refuse_if(values.shape[1] not in widths, f"--mask: {problem} {matrix.values.shape}")
    _warn_of_order(matrix.source, space)
    values = values if values.shape[1] == widths[0] else values[:, space.kept.ravel()]
    return replace(matrix, values=values, may_be_transposed=False), space


def _warn_of_order(flat: str, space: Space) -> None:
    if space.is_volume:
        advice = "MATLAB's volume(mask) has another order: give the volumes instead."
        log.warn(f"{flat} must be in C order, as NumPy's volume[mask] gives it. {advice}")


def read_voxel_values(source: str, voxels: int, space: Space | None) -> list[str]:
    """A label or a number for each column of the responses, from a list or from a map."""
    found = _read_values(source, voxels)
    if isinstance(found, Maps):
        if not space:
            space = found.space
            _warn_of_order("the responses", space)
        cells = arrays.as_texts(found.on(space)[space.kept].astype(float), source)
        names = {str(key): name for key, name in found.labels.items() if key != 0}
        found = ["0" if names.get(cell) in _UNLABELLED else names.get(cell, cell) for cell in cells]
    elif space:
        _warn_of_order(source, space)
        if len(found) == space.kept.size:  # it covers what the mask leaves out too
            found = [found[index] for index in np.flatnonzero(space.kept)]
    problem = f"{source} has {len(found)} values, for {voxels} voxels"
    refuse_if(len(found) != voxels, f"{problem}. Give one for each, or the responses' --mask.")
    return found


def _read_values(source: str, count: int | None, known: list[str] | None = None) -> Any:
    """One map, or a list of texts."""
    if source.lower().endswith(_SUFFIXES):
        maps = read_maps(source)
        refuse_if(maps.values.shape[-1] != 1, f"{source} holds {maps.values.shape[-1]} maps")
        return maps
    values = arrays.read_array(source, known or [])
    if values is None:
        texts = arrays.read_list(source, count)
        refuse_if(texts is None, f"{source}: expected one column or one row. Write 0,5 as 0.5.")
        return texts
    is_volume = values.ndim == 3 and values.squeeze().ndim > 1
    return Maps(source, values[..., None]) if is_volume else arrays.as_texts(values, source)


def write_map(stem: Path, values: np.ndarray, space: Space) -> None:
    """Write a value for each column as a file of the input's kind, named `stem` and its suffix.
    It has none of the input's scaling, intent and time axis."""
    path, whole, given = stem.with_name(stem.name + space.suffix), space.spread(values), space.image
    image: Any
    if given is None:
        return write_array(path, whole)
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
    with write_atomically(path) as temporary:
        temporary.write_bytes(gzip.compress(content, 1, mtime=0) if is_packed else content)
