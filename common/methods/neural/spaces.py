"""Where voxels lie: volumes and surfaces in, columns out, and scores back into the same space.

Columns follow the C order of (X, Y, Z), in which Z changes fastest, whatever the file's layout.
"""

import gzip
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from common import log
from common.data.arrays import write_array
from common.data.files import write_atomically
from common.data.fingerprints import digest
from common.data.signatures import file_kind
from common.errors import UserError

_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img", ".mgh", ".mgz", ".gii")


@dataclass
class Space:
    shape: tuple[int, ...]  # (X, Y, Z), or (vertices,)
    image: Any = None  # nibabel's, for its header. A bare array has none
    mask: np.ndarray | None = None  # bool, of that shape: the places that have a column

    @property
    def kept(self) -> np.ndarray:
        return np.ones(self.shape, bool) if self.mask is None else self.mask

    @property
    def is_volume(self) -> bool:
        """Surfaces and flat data are often stored as (vertices, 1, 1)."""
        return sum(side > 1 for side in self.shape) > 1

    @property
    def affine(self) -> np.ndarray | None:
        return getattr(self.image, "affine", None) if self.is_volume else None

    @property
    def suffix(self) -> str:
        """Of the files that `write_map` writes."""
        if isinstance(self.image, nibabel.Cifti2Image):
            return ".dscalar.nii" if _has_brain_models(self) else ".pscalar.nii"
        if isinstance(self.image, nibabel.GiftiImage):
            return ".func.gii"
        if isinstance(self.image, nibabel.MGHImage):
            return ".mgz"
        return ".npy" if self.image is None else ".nii.gz"

    def places(self) -> np.ndarray:
        """Each column's (x, y, z) in a volume, or else its number among the vertices."""
        return np.argwhere(self.kept if self.is_volume else self.kept.ravel())

    def describe(self) -> dict[str, Any]:
        """Plain values for a checkpoint, which `matches` takes."""
        affine = None if self.affine is None else self.affine.tolist()
        return {"places": digest([self.places()]), "affine": affine}

    def matches(self, described: dict[str, Any]) -> bool:
        own, other = self.affine, described["affine"]
        is_aligned = own is None or other is None or np.allclose(own, other, atol=0.01)
        return is_aligned and self.describe()["places"] == described["places"]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """A value for each column -> float32 of this shape, with NaN outside the mask."""
        whole = np.full(self.shape, np.nan, np.float32)
        whole[self.kept] = values
        return whole


@dataclass
class Maps:
    """A file's values at each place of its space."""

    source: str
    values: np.ndarray  # [*space.shape, maps], such as a map for each trial
    space: Space
    labels: dict[int, str] = field(default_factory=dict)  # an atlas's name for each value


# -------------------------------------------------------------------------------------- reading


def is_brain_image(path: str | Path) -> bool:
    kind = file_kind(path) or ""
    return "IFTI" in kind.upper() or (not kind and str(path).lower().endswith(_SUFFIXES))


def read_maps(path: str | Path) -> Maps:
    """A NIfTI, MGH, GIFTI or CIFTI file, with its scaling applied."""
    with reading(path):
        if str(path).lower().endswith("gz"):
            _check_gzip(path)
        image: Any = nibabel.load(path)
        if isinstance(image, nibabel.GiftiImage):
            return _from_gifti(str(path), image)
        values = np.asarray(image.dataobj, np.float32)
        if isinstance(image, nibabel.Cifti2Image):
            return _from_cifti(str(path), image, values)
        shape = (*values.shape, 1, 1)[:3]
        if sum(side > 1 for side in values.shape[3:]) > 1:
            raise ValueError(f"expected (X, Y, Z, trials), not {values.shape}")
        return Maps(str(path), values.reshape(*shape, -1), Space(tuple(map(int, shape)), image))


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """nibabel, SciPy and h5py raise all kinds of errors on a damaged file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _check_gzip(path: str | Path) -> None:
    """nibabel stops before the checksum, and so would not notice damage."""
    with gzip.open(path) as stream:
        while stream.read(2**24):
            pass


def _from_gifti(source: str, image: Any) -> Maps:
    if image.get_arrays_from_intent("pointset") or image.get_arrays_from_intent("node index"):
        raise ValueError("it holds a mesh or sparse data, and not a value for every vertex")
    values = np.column_stack([array.data for array in image.darrays])  # [vertices, maps]
    return Maps(
        source, values, Space(values.shape[:1], image), image.labeltable.get_labels_as_dict()
    )


def _from_cifti(source: str, image: Any, values: np.ndarray) -> Maps:
    places = nibabel.cifti2.BrainModelAxis | nibabel.cifti2.ParcelsAxis
    if values.ndim != 2 or not isinstance(image.header.get_axis(1), places):
        raise ValueError("its second axis holds neither brain models nor parcels")
    rows = image.header.get_axis(0)
    table = rows.label[0] if isinstance(rows, nibabel.cifti2.LabelAxis) else {}
    labels = {key: name for key, (name, _) in table.items()}
    return Maps(source, values.T, Space(values.shape[1:], image), labels)


# ------------------------------------------------------------------------------------- matching


def in_space(maps: Maps, space: Space) -> np.ndarray:
    """The values [*space.shape, maps]. Maps of another space are refused."""
    own = maps.space
    if _has_brain_models(own) and _has_brain_models(space):
        return _by_brain_model(maps, space)
    are_flat = not own.is_volume and not space.is_volume
    if own.shape != space.shape and not (are_flat and math.prod(own.shape) == space.kept.size):
        raise UserError(
            f"{maps.source} has shape {own.shape}, and the responses {space.shape}. "
            "Resample it to their grid."
        )
    have_affines = own.affine is not None and space.affine is not None
    if have_affines and not np.allclose(own.affine, space.affine, atol=0.01):  # type: ignore[arg-type]
        raise UserError(
            f"{maps.source} has another affine than the responses, so its voxels lie elsewhere. "
            "Resample it to their grid."
        )
    if _hemisphere(own) and _hemisphere(space) not in (None, _hemisphere(own)):
        raise UserError(f"{maps.source} is of {_hemisphere(own)}, and the responses are not")
    return maps.values.reshape(*space.shape, -1)


def _hemisphere(space: Space) -> str | None:
    is_gifti = isinstance(space.image, nibabel.GiftiImage)
    return space.image.meta.get("AnatomicalStructurePrimary") if is_gifti else None


def _has_brain_models(space: Space) -> bool:
    is_cifti = isinstance(space.image, nibabel.Cifti2Image)
    return is_cifti and isinstance(space.image.header.get_axis(1), nibabel.cifti2.BrainModelAxis)


def _by_brain_model(maps: Maps, space: Space) -> np.ndarray:
    """An atlas often covers the cortex alone, or the medial wall too. What it lacks is NaN."""
    own, wanted = (each.image.header.get_axis(1) for each in (maps.space, space))
    shared = own.nvertices.keys() & wanted.nvertices.keys()
    differ = any(own.nvertices[name] != wanted.nvertices[name] for name in shared)
    if own.affine is not None and wanted.affine is not None:
        differ |= not np.allclose(own.affine, wanted.affine, atol=0.01)

    def places(axis: Any) -> Iterator[tuple]:
        return zip(axis.name, axis.vertex, *axis.voxel.T, strict=True)

    row_of = {place: row for row, place in enumerate(places(own))}
    rows = np.array([row_of.get(place, -1) for place in places(wanted)])
    if differ or (rows < 0).all():
        raise UserError(f"{maps.source} has other brain models than the responses")
    if lacking := (rows < 0).sum():
        log.warn(f"{maps.source} has no value for {lacking} of the responses' {len(rows)} places")
    return np.where(rows[:, None] >= 0, maps.values[rows], np.nan)


def masked(space: Space | None, mask: Maps) -> Space:
    """`space` with the places where `mask` is above 0. What it lacks, it takes from the mask."""
    space = space or mask.space
    is_flat = space.image is None and not space.is_volume
    values = in_space(mask, mask.space if is_flat else space)
    if values.shape[-1] != 1:
        raise UserError(f"--mask: {mask.source} holds {values.shape[-1]} maps, not one")
    kept = values[..., 0] > 0
    if not kept.any():
        raise UserError(f"--mask: {mask.source} has no value above 0")
    return Space(kept.shape, space.image or mask.space.image, kept)


def columns_of(maps: Maps, space: Space) -> np.ndarray:
    """[columns, maps], for the places that `space` keeps."""
    return in_space(maps, replace(space, mask=None))[space.kept]


# -------------------------------------------------------------------------------------- writing


def write_map(stem: Path, values: np.ndarray, space: Space) -> None:
    """Write a value for each column as a file of the input's kind, named `stem` and its suffix."""
    path = stem.with_name(stem.name + space.suffix)
    whole = space.spread(values)
    if space.image is None:
        return write_array(path, whole)
    content = _like(space.image, whole, stem.name).to_bytes()
    with write_atomically(path) as temporary:
        is_packed = path.suffix.endswith("gz")
        temporary.write_bytes(gzip.compress(content, 1, mtime=0) if is_packed else content)


def _like(image: Any, values: np.ndarray, name: str) -> Any:
    """A new image in the space of `image`, without its scaling, intent and time axis."""
    if isinstance(image, nibabel.Cifti2Image):
        axes = (nibabel.cifti2.ScalarAxis([name]), image.header.get_axis(1))
        result: Any = nibabel.Cifti2Image(values[None], axes)
        is_dense = isinstance(axes[1], nibabel.cifti2.BrainModelAxis)
        result.nifti_header.set_intent("ConnDenseScalar" if is_dense else "ConnParcelScalr")
        return result
    if isinstance(image, nibabel.GiftiImage):
        array = nibabel.gifti.GiftiDataArray(values, meta={"Name": name})
        return nibabel.GiftiImage(darrays=[array], meta=image.meta)
    if isinstance(image, nibabel.MGHImage):
        return nibabel.MGHImage(values, image.affine)

    is_second = isinstance(image.header, nibabel.Nifti2Header)
    result = (nibabel.Nifti2Image if is_second else nibabel.Nifti1Image)(values, image.affine)
    if isinstance(image.header, nibabel.Nifti1Header):  # the codes say which template it is in
        result.set_qform(*image.get_qform(coded=True))
        result.set_sform(*image.get_sform(coded=True))
        result.header.set_xyzt_units(image.header.get_xyzt_units()[0])
    return result
