"""A subject's folder of scores, the pictures of a report, and the comparison of two runs.

Each evaluation keeps what a comparison needs beside its tables, so that one reads no data.
"""

import math
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from common import log, report
from common.data.arrays import write_arrays
from common.data.fingerprints import digest
from common.data.outputs import adopt, claim
from common.data.tables import write_csv
from common.errors import UserError, refuse_if, some
from common.methods.neural.arrays import reading
from common.methods.neural.scores import Scores, assess, finite, finite_mean, sign_flip_p
from common.methods.neural.spaces import Space, write_map
from common.methods.neural.splitting import Subject
from common.run import Run

_FILES = ("voxels.npz", "voxels.csv", "regions.csv", "paired.npz")
_MAPPED = ("r", "r2", "score", "ceiling", "r_low", "r_high", "p", "q")
RUN_FILES = [f"scores/subj[0-9]*/{name}" for name in [*_FILES, *(f"{x}.*" for x in _MAPPED)]]
_SIGNIFICANT = 0.05  # the false discovery rate
_SLICES = 12


def compare_with_chance(run: Run, scores: dict[str, Scores], images: float, null: Any) -> None:
    """Give `run` the baselines for the subjects' `scores`, which come from `images` in all.
    `null` has the mean r of refits with shuffled stimuli, if there are any."""
    r = finite(np.concatenate([own["r"] for own in scores.values()]))
    r2 = finite(np.concatenate([own["r2"] for own in scores.values()]))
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


# ------------------------------------------------------------------------- the folder of scores


def claim_scores(parent: Path, subjects: Iterable[Any], is_run: bool = False) -> None:
    """Before the work, refuse a folder in which `write_scores` would replace a user's file.
    In a run folder, `Run` has seen to that."""
    for subject in subjects:
        maps = [name + subject.space.suffix for name in _MAPPED] if subject.space else []
        paths = [parent / subject.name / name for name in [*_FILES, *maps]]
        (adopt if is_run else claim)(paths)


def write_scores(parent: Path, subject: Subject, predicted: Any, scores: Scores) -> None:
    """Fill the subject's folder in `parent`, given the `scores` of what was `predicted` for it."""
    folder, val, space, r = parent / subject.name, subject.val, subject.space, scores["r"]
    regions: dict[str, Sequence[int]] = {"all": range(len(r))}
    regions |= {f"region {name}": voxels for name, voxels in subject.regions.items()}
    sureness, resampled_r, errors = assess(predicted, val, r, regions.values(), subject.null_r)
    ceiling = {} if subject.estimated_ceiling is None else {"ceiling": subject.estimated_ceiling}
    scores = scores | ceiling | sureness
    _write_regions(folder / "regions.csv", scores, regions, resampled_r)
    for name in _MAPPED:
        if space and name in scores:
            write_map(folder / name, scores[name], space)
        elif old := some(folder.glob(f"{name}.*")):
            log.warn_once("old maps", f"{old} is not from this evaluation")
    _write_voxels(folder, scores, subject)

    order = np.argsort(val.ids, kind="stable")
    scored = [np.asarray(voxels)[np.isfinite(r[voxels])] for voxels in regions.values()]
    # A mix of each row stands for its responses. Unlike a checksum, it allows for rounding.
    mix = np.cos(np.arange(len(r), dtype=np.float32))
    sketch = [np.where(np.isfinite(row), row, 0) @ mix for row in val.responses]
    blocks = val.blocks()
    write_arrays(
        folder / "paired.npz",
        stimuli=val.ids[order],
        folds=np.zeros(len(order), int) if val.folds is None else val.folds[order],
        responses=np.array(sketch)[order],
        r=r,
        regions=list(regions),
        members=[digest([voxels]) for voxels in scored],
        sizes=[len(voxels) for voxels in scored],
        mean_r=[finite_mean(r[voxels]) for voxels in scored],
        resampled_r=resampled_r,
        errors=errors[:, order],
        **({} if blocks is None else {"blocks": blocks[order]}),
    )


def _write_voxels(folder: Path, scores: Scores, subject: Subject) -> None:
    if subject.space:
        axes = ["x", "y", "z"] if subject.space.is_volume else ["vertex"]
        scores = scores | dict(zip(axes, subject.space.places().T, strict=True))
    write_arrays(folder / "voxels.npz", **scores)
    labels: list[list[str]] = [[] for _ in scores["r"]]
    for name, voxels in subject.regions.items():
        for voxel in voxels:
            labels[voxel].append(name)
    columns = [scores[name] if name in ("p", "q") else scores[name].round(6) for name in scores]
    table = zip(range(len(labels)), map(";".join, labels), *columns, strict=True)
    write_csv(folder / "voxels.csv", ["voxel", "regions", *scores], table)


def _write_regions(path: Path, scores: Scores, regions: dict, resampled_r: np.ndarray) -> None:
    rows = []
    for (region, voxels), resampled in zip(regions.items(), resampled_r, strict=True):
        scored = len(finite(scores["r"][voxels]))
        row: dict[str, float] = {"voxels": len(voxels), "scored": scored}
        for name in [name for name in ("r", "r2", "score") if name in scores]:
            values = finite(scores[name][voxels])
            row[f"{name}_mean"] = finite_mean(values)
            row[f"{name}_median"] = np.median(values) if len(values) else math.nan
        interval = np.percentile(resampled, [2.5, 97.5]) if scored else [math.nan] * 2
        row["r_low"], row["r_high"] = map(float, interval)
        row["significant"] = int((scores["q"][voxels] <= _SIGNIFICANT).sum())
        rows.append([region.removeprefix("region "), *(round(x, 6) for x in row.values())])
    write_csv(path, ["region", *row], rows)


# ------------------------------------------------------------------------------------- pictures


def plots_of_r(facts: dict[str, Any], space: Space | None = None) -> list[report.Picture]:
    """From a checkpoint's `facts` about a subject: r in front of chance, and in space."""
    r, shuffled = facts["r"].numpy(), facts["r_shuffled"].numpy()
    figure = report.figure(5.4, 2)
    axes = figure.subplots(subplot_kw={"xlabel": "held-out r", "ylabel": "voxels"})
    axes.hist(finite(shuffled), 80, (-1, 1), histtype="stepfilled", color="silver")
    axes.hist(finite(r), 80, (-1, 1), histtype="stepfilled", alpha=0.75)
    caption = f"Distribution of r, with a mean of {finite_mean(r):.3f}. Grey: images shuffled."
    volumes = [_slices(r, space)] if space and space.is_volume and len(finite(r)) else []
    return [report.plot(figure, caption), *volumes]


def _slices(r: np.ndarray, space: Space) -> report.Picture:
    """Evenly spaced slices through the scored voxels of a volume."""
    volume, sizes, names = space.spread(r), np.ones(3), ["x", "y", "z"]
    if space.affine is not None and np.linalg.det(space.affine):
        turn = nibabel.io_orientation(space.affine)  # each axis's nearest direction in the head
        volume = nibabel.orientations.apply_orientation(volume, turn)
        sizes[turn[:, 0].astype(int)] = nibabel.affines.voxel_sizes(space.affine)
        names = ["right", "anterior", "superior"]
    through = volume.shape.index(1) if 1 in volume.shape else 2  # a single slice is shown whole
    across, up = (axis for axis in range(3) if axis != through)
    planes = volume.transpose(through, up, across)  # [slices, rows, columns]
    filled = np.flatnonzero(np.isfinite(planes).any((1, 2)))
    shown = filled[np.linspace(0, len(filled) - 1, min(_SLICES, len(filled))).round().astype(int)]

    limit = max(float(np.nanmax(np.abs(r))), 0.01)
    style = {"origin": "lower", "aspect": sizes[up] / sizes[across], "interpolation": "nearest"}
    figure = report.figure(1.5 * len(shown) + 1, 2)
    panels = figure.subplots(1, len(shown), squeeze=False)[0]
    for axes, index in zip(panels, shown, strict=True):
        image = axes.imshow(planes[index], "RdBu_r", vmin=-limit, vmax=limit, **style)
        axes.set(title=f"{index + 1} of {len(planes)}", xticks=[], yticks=[], facecolor="grey")
    figure.colorbar(image, ax=panels, label="r")
    caption = f"Rightwards is {names[across]}, upwards is {names[up]}, later is {names[through]}."
    return report.plot(figure, f"{caption} Grey has no score.")


def _scatter(subject: str, r: np.ndarray, against: np.ndarray) -> report.Picture:
    figure = report.figure(4.4, 4.3)
    axes = figure.subplots(subplot_kw={"xlabel": "r of --against", "ylabel": "r of --checkpoint"})
    axes.scatter(against, r, 8, alpha=0.6 if len(r) < 2000 else 0.1, linewidths=0)
    axes.axline((0, 0), slope=1, color="grey", linewidth=1)
    count = f"{(r > against).sum()} of {len(finite(r + against))} voxels"
    return report.plot(figure, f"{subject}: --checkpoint is higher in {count}")


# ------------------------------------------------------------------------------- --mode compare


def compare(args: Namespace) -> None:
    """Write how much better the run in --checkpoint predicts than the one in --against."""
    first, second = (_read_paired(run, args.scores) for run in (args.checkpoint, args.against))
    problem = f"--checkpoint has the subjects {some(first)}, and --against {some(second)}"
    refuse_if(first.keys() != second.keys(), problem)
    output = Path(args.output)
    claim([output / "comparison.csv", output / "report.html"])

    rows = [row for name in first for row in _differences(name, first[name], second[name])]
    header = ["subject", "region", "voxels", "r", "r_against", "r_difference", "r_low", "r_high"]
    write_csv(output / "comparison.csv", [*header, "r2_difference", "p"], rows)
    lines = [
        f"{subject} {region}: r {r:.3f} against {other:.3f}, {change:+.3f} (95%: {low:+.3f} to "
        f"{high:+.3f}); r2 {r2:+.3f} (p = {p:.2g})"
        for subject, region, _, r, other, change, low, high, r2, p in rows
    ]
    if any(paired["folds"].any() for paired in first.values()):
        lines.append("With --folds, trust a difference in r only where both runs predict.")
    report.show_reading("Differences by region", lines)
    pictures = [_scatter(name, first[name]["r"], second[name]["r"]) for name in first]
    title = f"{args.checkpoint} against {args.against}"
    report.write_page(output, title, {"Each voxel's r": pictures})
    log.info(f"report: {output / 'report.html'}")


def _read_paired(run: str, scores: str) -> dict[str, dict[str, Any]]:
    subjects = {}
    for path in sorted(Path(run, scores).glob("*/paired.npz")):
        with reading(path), np.load(path) as file:
            subjects[path.parent.name] = dict(file)
    advice = f"Give a run folder, after --mode eval --output RUN/{scores}."
    refuse_if(not subjects, f"{Path(run, scores)} holds no paired.npz. {advice}")
    return subjects


def _differences(subject: str, first: dict[str, Any], second: dict[str, Any]) -> list[list[Any]]:
    """A row for each region in which both runs scored the same voxels."""
    for name in ("stimuli", "folds", "blocks"):
        if not np.array_equal(first.get(name, []), second.get(name, [])):
            advice = "Give both the same data, --images, --val_share, --folds and --groups."
            raise UserError(f"the runs scored different {name} of {subject}. {advice}")
    rounding = 1e-4 * np.abs(first["responses"]).max()
    are_alike = np.allclose(first["responses"], second["responses"], rtol=0, atol=rounding)
    problem = f"the runs scored different responses or voxels of {subject}"
    refuse_if(first["r"].shape != second["r"].shape or not are_alike, problem)

    others = list(zip(second["regions"], second["members"], strict=True))
    rows = []
    for own, (region, members) in enumerate(zip(first["regions"], first["members"], strict=True)):
        if (region, members) not in others or not first["sizes"][own]:
            log.warn(f"{region} of {subject} is left out: the runs scored other voxels, or none")
            continue
        other = others.index((region, members))
        r, other_r = first["mean_r"][own], second["mean_r"][other]
        resampled = first["resampled_r"][own] - second["resampled_r"][other]  # [resamples]
        low, high = np.percentile(resampled, [2.5, 97.5])
        gains = second["errors"][other].astype(float) - first["errors"][own]  # [stimuli]
        values = np.round([r, other_r, r - other_r, low, high, gains.mean()], 6).tolist()
        p = sign_flip_p(np.bincount(first["blocks"], gains) if "blocks" in first else gains)
        rows.append([subject, region.removeprefix("region "), first["sizes"][own], *values, p])
    refuse_if(not rows, problem)
    return rows
