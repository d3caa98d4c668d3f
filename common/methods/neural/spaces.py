"""Where the voxels lie: responses, masks and atlases in volumes and on surfaces, and maps back."""

import gzip
import math
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import cifti2, freesurfer

from common import log
from common.data import files, fingerprints, tables
from common.errors import UserError, refuse_if
from common.methods.neural import matrices
from common.methods.neural.matrices import Matrix

_MAP_SUFFIX = re.compile(r"\.(nii|hdr|img|mg[hz]|gii|head|brik)(\.gz)?$", re.IGNORECASE)
_WRITTEN_SUFFIXES = {nibabel.GiftiImage: ".func.gii", nibabel.MGHImage: ".mgz", type(None): ".npy"}
_RESPONSE_NAMES = ("betasmd", "modelmd", "betas", "responses")  # GLMsingle's two, and NSD's
_UNLABELLED = ("unknown", "Unknown", "???")  # in FreeSurfer's and the HCP's atlases
_GZIP_BYTES = 1_000_000_000  # once unpacked


@dataclass
class Space:
    kept: np.ndarray  # bool [X, Y, Z] or [vertices]: the places that have a column
    image: Any = None  # nibabel's, for its header. A bare array has none
    order: Any = None  # of the columns: "F" if X changes fastest, and else Z does

    def __post_init__(self) -> None:
        self.is_volume = self.kept.squeeze().ndim > 1  # flat data is often (vertices, 1, 1)
        self.affine: Any = getattr(self.image, "affine", None) if self.is_volume else None
        self.brain_models: Any = None
        self.suffix = _WRITTEN_SUFFIXES.get(type(self.image), ".nii.gz")  # for `write_map`
        if isinstance(self.image, cifti2.Cifti2Image):
            axis = self.image.header.get_axis(1)
            self.brain_models = axis if isinstance(axis, cifti2.BrainModelAxis) else None
            self.suffix = ".dscalar.nii" if self.brain_models else ".pscalar.nii"

    def places(self) -> np.ndarray:
        """Each column's (x, y, z) in a volume, or else its number among the vertices."""
        kept = self.kept if self.is_volume else self.kept.ravel()
        return np.argwhere(kept.T)[:, ::-1].copy() if self.order == "F" else np.argwhere(kept)

    def take(self, whole: np.ndarray) -> np.ndarray:
        """[X, Y, Z, maps] or [vertices, maps] -> [columns, maps]."""
        return whole[tuple(self.places().T)] if self.is_volume else whole[self.kept]

    def describe(self) -> dict[str, Any]:
        """Plain values for a checkpoint."""
        affine = None if self.affine is None else self.affine.tolist()
        return {"places": fingerprints.digest([self.places()]), "affine": affine}

    def spread(self, values: np.ndarray) -> np.ndarray:
        """A value for each column -> float32 of the whole space, with NaN outside the mask."""
        whole = np.full(self.kept.shape, np.nan, np.float32)
        whole[tuple(self.places().T) if self.is_volume else self.kept] = values
        return whole


def are_aligned(affine: Any, other: Any) -> bool:
    return affine is None or other is None or np.allclose(affine, other, atol=0.01)


@dataclass
class Maps:
    """A file's values at each place of its space."""

    source: str
    values: np.ndarray  # [X, Y, Z, maps] or [vertices, maps], such as a map for each trial
    image: Any = None
    labels: dict[int, str] = field(default_factory=dict)  # an atlas's name for each value

    def __post_init__(self) -> None:
        self.space = Space(np.ones(self.values.shape[:-1], bool), self.image)

    def on(self, space: Space) -> np.ndarray:
        """The values in the shape of the responses' `space`. Maps of another one are refused."""
        own = self.space
        if own.brain_models and space.brain_models:
            return self._by_brain_model(own.brain_models, space.brain_models)
        shape, wanted = own.kept.shape, space.kept.shape
        are_flat = not (own.is_volume or space.is_volume) and own.kept.size == space.kept.size
        problem = f"{self.source} has shape {shape}, and the responses {wanted}"
        refuse_if(shape != wanted and not are_flat, f"{problem}. Resample it to their grid.")
        if not are_aligned(own.affine, space.affine):
            raise UserError(f"{self.source} has another affine than the responses. Resample it.")
        headers = [getattr(each.image, "meta", {}) for each in (own, space)]  # of GIFTI files
        sides = {header.get("AnatomicalStructurePrimary") for header in headers} - {None}
        refuse_if(len(sides) > 1, f"{self.source} is of another hemisphere than the responses")
        return self.values.reshape(*wanted, -1)

    def _by_brain_model(self, own: Any, wanted: Any) -> np.ndarray:
        """An atlas often covers the cortex alone, or the medial wall too. What it lacks is NaN."""
        places, sought = (zip(x.name, x.vertex, *x.voxel.T, strict=True) for x in (own, wanted))
        row_of = {place: row for row, place in enumerate(places)}
        rows = np.array([row_of.get(place, -1) for place in sought])
        shared = own.nvertices.keys() & wanted.nvertices.keys()
        differ = any(own.nvertices[name] != wanted.nvertices[name] for name in shared)
        if differ or not are_aligned(own.affine, wanted.affine) or (rows < 0).all():
            raise UserError(f"{self.source} has other brain models than the responses")
        if lacking := (rows < 0).sum():
            log.info(f"{self.source} leaves out {lacking} of the responses' places")
        return np.where(rows[:, None] >= 0, self.values[rows], np.nan)


def _open_map(path: str, is_older: bool) -> Any:
    """nibabel's image, if its header asks for no more than the limit, and than the file holds."""

    def checked_size(header: Any, file: str) -> int:
        size = math.prod(map(int, header.get_data_shape())) * header.get_data_dtype().itemsize
        is_packed = file.lower().endswith("gz") and not is_older
        matrices.check_size(path, size, _GZIP_BYTES if is_packed else tables.FILE_BYTES)
        return size

    if path.lower().endswith(".gii.gz"):  # it has no header to ask
        return nibabel.GiftiImage.from_bytes(tables.read_bytes(path))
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


def read_maps(path: str, is_older: bool = False) -> Maps:
    """A NIfTI, MGH, AFNI, GIFTI or CIFTI file, with its scaling applied."""
    with matrices.reading(path):
        image = _open_map(path, is_older)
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


def read_responses(source: str, mask_file: str | None, args: Namespace) -> Matrix:
    """(trials, voxels), from such a matrix or from a map for each trial."""
    if _MAP_SUFFIX.search(source):
        maps = read_maps(source, args.is_older)
    else:
        matrix = matrices.read_matrix(source, _RESPONSE_NAMES, args.transposed, args.is_older)
        if matrix.values.ndim == 2:
            return _placed(matrix, mask_file, args) if mask_file else matrix
        maps = Maps(source, matrix.values)
    refuse_if(maps.values.shape[-1] == 1, f"{source} holds one map. Join the trials' in one file.")
    space = replace(maps.space, order=args.voxel_order)
    if mask_file:
        space = _masked(space, mask_file, [space.kept.size], args.is_older)
    return Matrix(source, np.ascontiguousarray(space.take(maps.values).T, np.float32), space=space)


def _masked(space: Space | None, source: str, counts: Sequence[int], is_older: bool) -> Space:
    """What the mask in `source` keeps of `space`, or else of its own."""
    mask = _read_values(source, counts, ["mask"], is_older)
    if not isinstance(mask, Maps):
        cells = [{"true": "1", "false": "0"}.get(cell.lower(), cell) for cell in mask]
        mask = Maps(source, matrices.as_floats(cells, source)[:, None])
    space = space or mask.space
    kept = mask.on(space)[..., 0] > 0
    refuse_if(not kept.any(), f"--mask: {source} has no value above 0")
    return Space(kept, space.image or mask.image, space.order)


def _placed(matrix: Matrix, mask_file: str, args: Namespace) -> Matrix:
    """A matrix has a column for each place in the mask, or for each in the mask's whole space."""
    counts = matrix.values.shape if matrix.may_be_transposed else matrix.values.shape[1:]
    space = _masked(None, mask_file, counts, args.is_older)
    widths = (int(space.kept.sum()), space.kept.size)
    values = matrix.with_columns(*widths)
    problem = f"{mask_file} keeps {widths[0]} of {widths[1]} voxels, but {matrix.source} is"
    refuse_if(values.shape[1] not in widths, f"--mask: {problem} {matrix.values.shape}")
    space = _in_order_of(matrix.source, space, args)
    values = values if values.shape[1] == widths[0] else values[:, space.kept.ravel(space.order)]
    return replace(matrix, values=values, may_be_transposed=False, space=space)


def _in_order_of(flat: str, space: Space, args: Namespace) -> Space:
    """Where a `flat` file meets a volume. NumPy's files have NumPy's order. No others tell."""
    order = space.order or args.voxel_order
    if space.is_volume and not order:
        advice = "--voxel_order C, as NumPy's volume[mask], or F, as MATLAB's volume(mask)"
        is_numpys = matrices.format_of(flat) in ("npy", "npz", "pickle")
        refuse_if(not is_numpys, f"{flat} could list the voxels in two orders. Give {advice}")
        log.info(f"{flat} lists the voxels as NumPy's volume[mask] does (--voxel_order C)")
    return replace(space, order=order or "C")


def read_voxel_values(source: str, titles: tuple, responses: Matrix, args: Namespace) -> list[str]:
    """A label or a number for each column of the `responses`, from a list or from a map."""
    space, voxels = responses.space, responses.values.shape[1]
    counts = [voxels, space.kept.size] if space else [voxels]
    found = _read_values(source, counts, titles, args.is_older)
    if isinstance(found, Maps):
        space = space or _in_order_of(responses.source, found.space, args)
        cells = matrices.as_texts(space.take(found.on(space)).astype(float), source)
        names = {str(key): name for key, name in found.labels.items() if key != 0}
        found = ["0" if names.get(cell) in _UNLABELLED else names.get(cell, cell) for cell in cells]
    elif space:
        order = _in_order_of(source, space, args).order
        if len(found) == space.kept.size:  # it covers what the mask leaves out too
            found = [found[index] for index in np.flatnonzero(space.kept.ravel(order))]
    problem = f"{source} has {len(found)} values, for {voxels} voxels"
    refuse_if(len(found) != voxels, f"{problem}. Give one for each, or the responses' --mask.")
    return found


def _read_values(source: str, counts: Sequence[int], titles: Sequence[str], is_older: bool) -> Any:
    """One map, or a list of texts, of which one of these `counts` would fit."""
    if source.lower().endswith((".annot", ".label")):
        return _read_freesurfer(source, max(counts))
    if _MAP_SUFFIX.search(source):
        maps = read_maps(source, is_older)
        refuse_if(maps.values.shape[-1] != 1, f"{source} holds {maps.values.shape[-1]} maps")
        return maps if is_older else replace(maps, values=_unscaled(maps))
    values = matrices.read_array(source, titles)
    if values is None:
        table = matrices.read_columns(source, counts, [*titles, matrices.VOXEL_TITLE], is_older)
        return matrices.column_of(table, source, titles, by_voxel=not is_older)
    is_volume = values.ndim == 3 and values.squeeze().ndim > 1
    return Maps(source, values[..., None]) if is_volume else matrices.as_texts(values, source)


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
    with matrices.reading(path):
        if path.lower().endswith(".annot"):
            values, table, names = freesurfer.read_annot(path, orig_ids=True)
            colours = table[:, 4] if len(table) == len(names) else table[table[:, 4] > 0, 4]
            labels = dict(zip(colours[::-1], map(bytes.decode, names[::-1]), strict=False))
            is_labelled = np.isin(values, [x for x in labels if labels[x] not in _UNLABELLED])
            return Maps(path, (values * is_labelled)[:, None], labels=labels)
        members = np.atleast_1d(freesurfer.read_label(path))
    is_inside = (members >= 0) & (members < vertices)
    refuse_if(not is_inside.all(), f"{path} is not of a surface of {vertices} vertices")
    values = np.isin(np.arange(vertices), members)
    return Maps(path, values[:, None], labels={1: re.sub(r"^[lr]h\.", "", Path(path).stem)})


def write_map(stem: Path, values: np.ndarray, space: Space) -> None:
    """Write a value for each column as a file of the input's kind, named `stem` and its suffix.
    It has none of the input's scaling, intent and time axis."""
    path, whole, given = stem.with_name(stem.name + space.suffix), space.spread(values), space.image
    if given is None:
        return files.write_array(path, whole)
    if isinstance(given, cifti2.Cifti2Image):
        axes = (cifti2.ScalarAxis([stem.name]), given.header.get_axis(1))
        image: Any = cifti2.Cifti2Image(whole[None], axes)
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
