"""Scores of single voxels, and the tables and pictures that show them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import nibabel
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from common.data.arrays import write_arrays
from common.data.tables import write_csv
from common.methods.neural.spaces import Space
from common.report import Picture
from common.run import Run

Scores = dict[str, np.ndarray]  # a value for each voxel, NaN where there is none
SCORE_FILES = ("voxels.npz", "voxels.csv", "regions.csv")
_BLOCK = 2**21  # responses at a time, to keep copies small
_SIGNIFICANT = 0.05  # the false discovery rate
_SLICES = 12
_SIDE = 160  # pixels, of a slice's longer side
_GREY = "#555555"


class Responses(Protocol):
    """A tensor [images, voxels], or anything that gives its columns as one does."""

    def __getitem__(self, index: Any, /) -> Tensor: ...


def voxel_blocks(responses: Tensor) -> list[slice]:
    width = max(1, _BLOCK // len(responses))
    return [slice(start, start + width) for start in range(0, responses.shape[1], width)]


def centred(values: Tensor, strata: np.ndarray | None = None) -> Tensor:
    """[images, voxels] less each voxel's mean or, given each row's fold or run, its mean there.

    A fold's responses are high when the mean of the others is low. Without this, a model of that
    mean alone would have a negative r.
    """
    if strata is None:
        return values - values.mean(0, dtype=torch.float64).to(values)  # 0 for a constant
    _, first, fold = np.unique(strata, return_index=True, return_inverse=True)
    index = torch.from_numpy(fold).to(values.device)
    members = F.one_hot(index).to(values)  # [images, folds]
    # Taking off each fold's first row beforehand leaves exactly 0 of a constant.
    values = values[first].neg_().index_select(0, index).add_(values)
    means = (members / members.sum(0)).T @ values  # [folds, voxels]
    return values.addmm_(members, means, alpha=-1)


def score_voxels(
    predicted: Responses,
    measured: Tensor,
    ceiling: np.ndarray | None = None,
    strata: np.ndarray | None = None,
) -> Scores:
    """Pearson's "r" and "r2" over the rows of [images, voxels] and, given ceilings, the Algonauts
    "score". "r_shuffled" is the baseline: r with every prediction moved to another image."""
    order = torch.randperm(len(measured), generator=torch.Generator().manual_seed(0))
    others = torch.empty_like(order)
    others[order] = order.roll(1)  # one cycle through the images, so none keeps its prediction

    table = torch.empty(3, measured.shape[1], dtype=torch.float64)
    for voxels in voxel_blocks(measured):
        x = predicted[:, voxels].double()
        y = measured[:, voxels].to(x)
        error = (x - y).square_().sum(0)  # [voxels]
        usable = error.isfinite() & (y.amin(0) < y.amax(0))
        r2 = 1 - error / (y - y.mean(0)).square_().sum(0)

        x = centred(x, strata)
        y = centred(y, strata)
        norms = (x.square().sum(0) * y.square().sum(0)).sqrt()
        norms = norms.clamp(min=1e-300)  # so a constant x has r = 0
        r = (x * y).sum(0) / norms
        r_shuffled = x.index_select(0, others.to(x.device)).mul_(y).sum(0) / norms
        table[:, voxels] = torch.stack([r, r2, r_shuffled]).where(usable, torch.nan)

    scores = dict(zip(("r", "r2", "r_shuffled"), table.numpy(), strict=True))
    if ceiling is not None:
        explained = scores["r"].clip(min=0) ** 2
        scores["score"] = 100 * np.minimum(explained / np.maximum(ceiling, 1e-14), 1)
    return scores


def compare_with_chance(
    run: Run, scores: Mapping[str, Scores], images: int, null: np.ndarray | None = None
) -> None:
    """Give `run` the baselines for the subjects' `scores`, which come from `images` in all.
    `null` has the mean r of refits with shuffled stimuli, if there are any."""
    r = _finite(np.concatenate([own["r"] for own in scores.values()]))
    r2 = _finite(np.concatenate([own["r2"] for own in scores.values()]))
    run.draw_baseline("r2", 0, "each voxel's mean response")
    if all("score" in own for own in scores.values()):
        run.draw_baseline("score", 0, "a constant prediction")
    if not len(r):
        return run.compare("r", math.nan, 0, "a constant prediction")

    # Voxels may share all their noise, so their number does not narrow the luck of the images.
    # An untrained read-out of good features has a large r in each voxel, of either sign.
    per_subject = images / len(scores)
    beats_the_mean = np.median(r2) > 0  # in most voxels, which luck hardly does
    lucky_images = 0 if beats_the_mean else 2 / math.sqrt(per_subject - 1)
    lucky_weights = 3 * float(r.std()) / math.sqrt(len(r))
    source = f"chance, for {per_subject:.0f} scored images and {len(r)} voxels"
    chance = max(lucky_images, lucky_weights)
    if null is not None:
        source = "chance, the 95th percentile with shuffled stimuli"
        chance = float(np.percentile(null, 95))
    run.compare("r", float(r.mean()), chance, source)

    # r ignores scale, so it can stay high while the predictions blow up.
    run.compare("r2 of the median voxel", float(np.median(r2)), -1, "another image's responses")


def write_scores(
    folder: Path,
    scores: Scores,
    regions: Mapping[str, Sequence[int]],
    resampled_r: np.ndarray,
    places: np.ndarray | None,
) -> None:
    """voxels.npz and voxels.csv, and regions.csv with means and medians.

    `resampled_r` has the bootstrap's means of all voxels, and then of each region.
    `places` has each voxel's coordinates, or each vertex's number.
    """
    if places is not None:
        axes = ["x", "y", "z"] if places.shape[1] == 3 else ["vertex"]
        scores = scores | dict(zip(axes, places.T, strict=True))
    write_arrays(folder / "voxels.npz", **scores)
    labels: list[list[str]] = [[] for _ in scores["r"]]
    for name, voxels in regions.items():
        for voxel in voxels:
            labels[voxel].append(name)
    columns = [scores[name] if name in ("p", "q") else scores[name].round(6) for name in scores]
    table = zip(range(len(labels)), map(";".join, labels), *columns, strict=True)
    write_csv(folder / "voxels.csv", ["voxel", "regions", *scores], table)

    rows = []
    for number, (region, voxels) in enumerate([("all", range(len(labels))), *regions.items()]):
        scored = int(np.isfinite(scores["r"][voxels]).sum())
        summary = {}
        for name in [name for name in ("r", "r2", "score") if name in scores]:
            values = _finite(scores[name][voxels])
            summary[f"{name}_mean"] = finite_mean(values)
            summary[f"{name}_median"] = np.median(values) if len(values) else math.nan
        interval = np.percentile(resampled_r[number], [2.5, 97.5]) if scored else [math.nan] * 2
        summary["r_low"], summary["r_high"] = map(float, interval)
        summary["significant"] = int((scores["q"][voxels] <= _SIGNIFICANT).sum())
        rows.append([region, len(voxels), scored, *(round(x, 6) for x in summary.values())])
    write_csv(folder / "regions.csv", ["region", "voxels", "scored", *summary], rows)


def finite_mean(values: np.ndarray) -> float:
    return float(_finite(values).mean()) if np.isfinite(values).any() else math.nan


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def distributions(subjects: dict[str, Any]) -> list[Picture]:
    """A histogram for each of a checkpoint's subjects that has been scored."""
    return [
        histogram(name, facts["r"].numpy(), facts["r_shuffled"].numpy())
        for name, facts in subjects.items()
        if "r" in facts
    ]


def histogram(name: str, r: np.ndarray, shuffled: np.ndarray) -> Picture:
    """The distribution of r, in front of what chance gives."""
    edges = np.linspace(-1, 1, 81)
    counts = [np.histogram(_finite(values).clip(-1, 1), edges)[0] for values in (shuffled, r)]
    tallest = max(1, int(np.max(counts)))
    image = Image.new("RGB", (540, 200), "white")
    draw = ImageDraw.Draw(image, "RGBA")
    for heights, colour in zip(counts, ("#bbbbbb", "#1f6febc0"), strict=True):
        for bar in np.flatnonzero(heights).tolist():
            top = 178 - 160 * heights[bar] / tallest
            draw.rectangle((40 + 6 * bar, top, 44 + 6 * bar, 178), colour)
    draw.line([(40, 18), (40, 179), (520, 179)], "#555555")
    draw.text((36, 18), str(tallest), "#555555", anchor="rm")
    for tick in (-1, -0.5, 0, 0.5, 1):
        draw.text((280 + 240 * tick, 184), f"{tick:g}", "#555555", anchor="mt")
    caption = f"{name}: {len(_finite(r))} voxels by held-out r (blue), mean {finite_mean(r):.3f}"
    return Picture(image, f"{caption}\ngrey: with the images shuffled")


def contact_sheet(images: Sequence[Image.Image]) -> Image.Image:
    """A square of thumbnails, in reading order."""
    side = 96
    step = side + 2
    columns = math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    sheet = Image.new("RGB", (columns * step, rows * step), "white")
    for number, image in enumerate(images):
        row, column = divmod(number, columns)
        sheet.paste(ImageOps.pad(image, (side, side), color="white"), (column * step, row * step))
    return sheet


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
