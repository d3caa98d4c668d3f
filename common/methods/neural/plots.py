"""Pictures of voxels' scores: slices of a volume, and one run against another."""

import nibabel
import numpy as np
from PIL import Image, ImageDraw

from common.methods.neural.spaces import Space
from common.report import Picture

_SLICES = 12
_SIDE = 160  # pixels, of a slice's longer side
_GREY = "#555555"


def slices(subject: str, r: np.ndarray, space: Space | None) -> list[Picture]:
    """Evenly spaced slices through the scored voxels, and a colour scale. Only a volume has any."""
    if not (space and space.is_volume and np.isfinite(r).any()):
        return []
    volume = space.spread(r)
    sizes = np.ones(3)  # of a voxel, in any unit
    names = ["x", "y", "z"]
    if space.affine is not None and np.linalg.det(space.affine):
        turn = nibabel.io_orientation(space.affine)  # each axis's nearest direction in the head
        volume = nibabel.orientations.apply_orientation(volume, turn)
        sizes[turn[:, 0].astype(int)] = nibabel.affines.voxel_sizes(space.affine)
        names = ["right", "anterior", "superior"]

    through = volume.shape.index(1) if 1 in volume.shape else 2  # a single slice is shown whole
    across, up = (axis for axis in range(3) if axis != through)
    planes = volume.transpose(through, up, across)[:, ::-1]  # [slices, rows, columns]
    extent = (sizes * volume.shape)[[across, up]]
    size = np.ceil(_SIDE * extent / extent.max()).astype(int).tolist()
    filled = np.flatnonzero(np.isfinite(planes).any((1, 2)))
    shown = filled[np.linspace(0, len(filled) - 1, min(_SLICES, len(filled))).round().astype(int)]

    limit = max(float(np.nanmax(np.abs(r))), 0.01)
    pictures = []
    for index in shown:
        image = _coloured(planes[index] / limit).resize(size, Image.Resampling.NEAREST)
        pictures.append(Picture(image, f"slice {index + 1} of {len(planes)}"))
    scale = _coloured(np.linspace(-1, 1, 2 * _SIDE)[None].repeat(16, axis=0))
    caption = (
        f"{subject}: r from {-limit:.2f} (blue) to {limit:.2f} (red); grey has no score.\n"
        f"Rightwards is {names[across]}, upwards is {names[up]}, later is {names[through]}."
    )
    return [*pictures, Picture(scale, caption)]


def _coloured(values: np.ndarray) -> Image.Image:
    """From blue at -1 through white to red at 1."""
    stops = np.array([(20, 70, 200), (255, 255, 255), (200, 20, 20)])
    colours = np.stack([np.interp(values, [-1, 0, 1], channel) for channel in stops.T], axis=-1)
    return Image.fromarray(np.nan_to_num(colours, nan=110).astype(np.uint8))


def scatter(subject: str, r: np.ndarray, against: np.ndarray) -> Picture:
    """A dot for each voxel, above the diagonal if its `r` is the higher."""
    points = np.stack([against, r], axis=1)
    points = points[np.isfinite(points).all(1)]
    low = np.floor(5 * points.min(initial=0)) / 5
    high = np.ceil(5 * points.max(initial=0.1)) / 5
    image = Image.new("RGB", (440, 430), "white")
    draw = ImageDraw.Draw(image, "RGBA")

    def place(x: float, y: float) -> tuple[float, float]:
        return 45 + 380 * (x - low) / (high - low), 395 - 380 * (y - low) / (high - low)

    for tick in np.arange(low, high + 0.1, 0.2).round(1) + 0.0:  # adding 0.0 makes -0.0 plain
        x, y = place(tick, tick)
        draw.line([(x, 15), (x, 395)], "#e5e5e5")
        draw.line([(45, y), (425, y)], "#e5e5e5")
        draw.text((x, 400), f"{tick:g}", _GREY, anchor="mt")
        draw.text((40, y), f"{tick:g}", _GREY, anchor="rm")
    draw.line([place(low, low), place(high, high)], _GREY)
    draw.text((235, 416), "r of --against", _GREY, anchor="mt")
    draw.text((48, 2), "r of --checkpoint", _GREY)
    opacity = 160 if len(points) < 2000 else 30
    for point in points:
        draw.circle(place(*point), 2, (31, 111, 235, opacity))
    higher = int((points[:, 1] > points[:, 0]).sum())
    return Picture(image, f"{subject}: --checkpoint is higher in {higher} of {len(points)} voxels")
