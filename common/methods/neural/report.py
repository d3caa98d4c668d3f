"""Scores of single voxels, and the tables and pictures that show them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from common.data.arrays import write_arrays
from common.data.outputs import claim
from common.data.tables import write_csv
from common.methods.neural.ownership import is_scores
from common.report import Picture
from common.run import Run

Scores = dict[str, np.ndarray]  # a value for each voxel, NaN where there is none
SCORE_FILES = ("voxels.npz", "voxels.csv", "regions.csv")


def score_voxels(predicted: Tensor, measured: Tensor, ceiling: np.ndarray | None = None) -> Scores:
    """Pearson's "r" and "r2" over the rows of [images, voxels] and, given ceilings, the Algonauts
    "score". "r_shuffled" is the baseline: r with every prediction moved to another image."""
    order = torch.randperm(len(measured), generator=torch.Generator().manual_seed(0))
    others = torch.empty_like(order)
    others[order] = order.roll(1)  # one cycle through the images, so none keeps its prediction
    others = others.to(predicted.device)

    # Predictions x and measurements y, a block of voxels at a time, to keep float64 copies small.
    parts = []
    for x, y in zip(predicted.split(4096, dim=1), measured.split(4096, dim=1), strict=True):
        x = x.double()
        y = y.to(x.device).double()
        error = (x - y).square().sum(0)  # [voxels]
        usable = error.isfinite() & (y.amin(0) < y.amax(0))

        x = x - x.mean(0)
        y = y - y.mean(0)
        total = y.square().sum(0)
        norms = (x.square().sum(0) * total).sqrt().clamp(min=1e-300)  # so a constant x has r = 0
        r = (x * y).sum(0) / norms
        r2 = 1 - error / total
        r_shuffled = (x[others] * y).sum(0) / norms
        parts.append(torch.stack([r, r2, r_shuffled]).where(usable, torch.nan))  # [3, voxels]

    scores = dict(zip(("r", "r2", "r_shuffled"), torch.cat(parts, 1).cpu().numpy(), strict=True))
    if ceiling is not None:
        explained = scores["r"].clip(min=0) ** 2
        scores["score"] = 100 * np.minimum(explained / np.maximum(ceiling, 1e-14), 1)
    return scores


def compare_with_chance(run: Run, scores: Mapping[str, Scores], images: int) -> None:
    """Give `run` the baselines for the subjects' `scores`, which come from `images` in all."""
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
    run.compare("r", float(r.mean()), max(lucky_images, lucky_weights), source)

    # r ignores scale, so it can stay high while the predictions blow up.
    run.compare("r2 of the median voxel", float(np.median(r2)), -1, "another image's responses")


def claim_scores(output: str, subjects: Iterable[str]) -> None:
    """Before the work, refuse an `output` in which `write_scores` would replace a user's file."""
    paths = [Path(output, subject, file) for subject in subjects for file in SCORE_FILES]
    claim(paths, is_ours=is_scores)


def write_scores(folder: Path, scores: Scores, regions: Mapping[str, Sequence[int]]) -> None:
    """voxels.npz and voxels.csv, and regions.csv with means and medians."""
    write_arrays(folder / "voxels.npz", **scores)
    labels: list[list[str]] = [[] for _ in scores["r"]]
    for name, voxels in regions.items():
        for voxel in voxels:
            labels[voxel].append(name)
    table = np.stack(list(scores.values()), axis=1).round(6).tolist()
    rows = [[voxel, ";".join(labels[voxel]), *values] for voxel, values in enumerate(table)]
    write_csv(folder / "voxels.csv", ["voxel", "regions", *scores], rows)

    names = [name for name in ("r", "r2", "score") if name in scores]
    rows = []
    for region, voxels in [("all", range(len(labels))), *regions.items()]:
        rows.append([region, len(voxels), int(np.isfinite(scores["r"][voxels]).sum())])
        for name in names:
            values = _finite(scores[name][voxels])
            summary = [values.mean(), np.median(values)] if len(values) else [math.nan] * 2
            rows[-1] += np.round(summary, 6).tolist()
    header = [f"{name}_{kind}" for name in names for kind in ("mean", "median")]
    write_csv(folder / "regions.csv", ["region", "voxels", "scored", *header], rows)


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
