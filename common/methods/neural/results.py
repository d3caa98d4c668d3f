"""A subject's folder of scores, and the comparison of two runs on the same stimuli.

Each evaluation keeps what a comparison needs beside its tables, so that one reads no data.
"""

from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common import log
from common.data.arrays import write_arrays
from common.data.fingerprints import digest
from common.data.outputs import adopt, claim
from common.data.tables import write_csv
from common.errors import UserError, refuse_if, some
from common.methods.neural.data import Study, Subject
from common.methods.neural.layouts import Recording
from common.methods.neural.report import SCORE_FILES, Scores, finite_mean, scatter, write_scores
from common.methods.neural.ridge import held_out
from common.methods.neural.rows import Split
from common.methods.neural.significance import Uncertainty, assess
from common.methods.neural.spaces import reading, write_map
from common.report import show_reading, write_page

PAIRED_FILE = "paired.npz"
_MAPPED = ("r", "r2", "score", "ceiling", "r_low", "r_high", "p", "q")
_FILES = [*SCORE_FILES, PAIRED_FILE]
RUN_FILES = [f"scores/subj[0-9]*/{name}" for name in [*_FILES, *(f"{x}.*" for x in _MAPPED)]]
_FLIPS = 9999
_COLUMNS = "subject region voxels r r_against r_difference r_low r_high r2_difference p".split()


def claim_results(
    parent: str | Path, subjects: Iterable[Subject | Recording], is_run: bool = False
) -> None:
    """Before the work, refuse a folder in which `write_results` would replace a user's file.
    In a run folder, `Run` has seen to that."""
    for subject in subjects:
        maps = [name + subject.space.suffix for name in _MAPPED] if subject.space else []
        paths = [Path(parent, subject.name, name) for name in [*_FILES, *maps]]
        (adopt if is_run else claim)(paths)


def write_results(
    parent: Path,
    model: Any,
    study: Study,
    subject: Subject,
    features: Tensor,
    scores: Scores,
) -> None:
    """Fill the subject's folder in `parent`, from the `scores` that the model has there."""
    folder = parent / subject.name
    regions = subject.regions
    val = subject.val.readable(features)
    ids = np.array(study.ids)[val.images]
    order = np.argsort(ids, kind="stable")
    groups = {"all": range(len(scores["r"]))} | {f"region {x}": regions[x] for x in regions}
    predicted = held_out(model, subject, features)
    uncertainty = assess(predicted, val, scores["r"], groups, order, subject.null_r)

    if subject.estimated_ceiling is not None:
        scores = scores | {"ceiling": subject.estimated_ceiling}
    scores = scores | uncertainty.voxels
    space = subject.space
    places = space.places() if space else None
    write_scores(folder, scores, regions, uncertainty.resampled_r, places)
    write_paired(folder, val, ids, order, scores["r"], groups, uncertainty)
    old_maps = {path.name for name in _MAPPED for path in folder.glob(f"{name}.*")}
    for name in scores:
        if space and name in _MAPPED:
            write_map(folder / name, scores[name], space)
            old_maps.discard(name + space.suffix)
    if old_maps:
        log.warn_once("old maps", f"not from this evaluation: {some(sorted(old_maps))} in {folder}")


# ----------------------------------------------------------------- two runs, compared in pairs


def write_paired(
    folder: Path,
    val: Split,
    ids: np.ndarray,
    order: np.ndarray,
    r: np.ndarray,
    regions: Mapping[str, Sequence[int]],
    uncertainty: Uncertainty,
) -> None:
    """`ids` name the rows of `val`, and `uncertainty` was found with those rows in `order`."""
    scored = [np.asarray(voxels)[np.isfinite(r[voxels])] for voxels in regions.values()]
    # A mix of each row stands for its responses. Unlike a checksum, it allows for rounding.
    mix = np.cos(np.arange(len(r), dtype=np.float32))
    sketch = [np.where(np.isfinite(row), row, 0) @ mix for row in val.responses]
    blocks = {} if uncertainty.blocks is None else {"blocks": uncertainty.blocks[order]}
    write_arrays(
        folder / PAIRED_FILE,
        stimuli=ids[order],
        folds=np.zeros(len(ids), int) if val.folds is None else val.folds[order],
        responses=np.array(sketch)[order],
        r=r,
        regions=list(regions),
        members=[digest([voxels]) for voxels in scored],
        sizes=[len(voxels) for voxels in scored],
        mean_r=[finite_mean(r[voxels]) for voxels in scored],
        resampled_r=uncertainty.resampled_r,
        errors=uncertainty.errors[:, order],
        **blocks,
    )


def compare(args: Namespace) -> None:
    """Write how much better the run in --checkpoint predicts than the one in --against."""
    first = _read_run(args.checkpoint, args.scores, "--checkpoint")
    second = _read_run(args.against, args.scores, "--against")
    if first.keys() != second.keys():
        raise UserError(f"--checkpoint has the subjects {some(first)}, --against {some(second)}")
    for name in first:
        _check_paired(first[name], second[name], f"{args.checkpoint} and {args.against}", name)
    output = Path(args.output)
    claim([output / "comparison.csv", output / "report.html"])

    rows = [[name, *row] for name in first for row in differences(first[name], second[name])]
    write_csv(output / "comparison.csv", _COLUMNS, rows)
    lines = [
        f"{subject} {region}: r {r:.3f} against {other:.3f}, {change:+.3f} (95%: {low:+.3f} to "
        f"{high:+.3f}); r2 {r2:+.3f} (p = {p:.2g})"
        for subject, region, _, r, other, change, low, high, r2, p in rows
    ]
    if any(paired["folds"].any() for paired in first.values()):
        lines.append(
            "With --folds, choosing penalties lowers the r of voxels without signal, and these "
            "intervals do not allow for that. Trust a difference in r where both runs predict."
        )
    show_reading("Differences by region", lines)
    pictures = [scatter(name, first[name]["r"], second[name]["r"]) for name in first]
    write_page(output, f"{args.checkpoint} against {args.against}", {"Each voxel's r": pictures})
    log.info(f"report: {output / 'report.html'}")


def _read_run(run: str, scores: str, flag: str) -> dict[str, dict[str, Any]]:
    """What `write_paired` wrote, by subject."""
    refuse_if(not Path(run).is_dir(), f"{flag}: --mode compare needs a run folder, not {run}")
    subjects = {}
    for path in sorted(Path(run, scores).glob(f"*/{PAIRED_FILE}")):
        with reading(path), np.load(path) as file:
            subjects[path.parent.name] = dict(file)
    if not subjects:
        raise UserError(
            f"{flag}: {Path(run, scores)} has no {PAIRED_FILE}. Write it with "
            f"--mode eval --checkpoint {run} --output {Path(run, scores)}"
        )
    return subjects


def _check_paired(first: dict[str, Any], second: dict[str, Any], runs: str, subject: str) -> None:
    if ("blocks" in first) != ("blocks" in second):
        raise UserError(
            f"only one of {runs} took {subject}'s rows to be related. Give both the same "
            "--groups: for a time series, --groups time."
        )
    if not np.array_equal(first["stimuli"], second["stimuli"]):
        shared = len(np.intersect1d(first["stimuli"], second["stimuli"]))
        raise UserError(
            f"{runs} scored different stimuli for {subject}: {len(first['stimuli'])} and "
            f"{len(second['stimuli'])}, of which {shared} are shared. Give both the same data, "
            "--val_share and --folds, and --images to both or to neither."
        )
    if not all(np.array_equal(first.get(x, []), second.get(x, [])) for x in ("folds", "blocks")):
        advice = "Give both the same --folds and --groups."
        raise UserError(f"{runs} split {subject}'s stimuli differently. {advice}")
    rounding = 1e-4 * np.abs(first["responses"]).max()
    are_alike = np.allclose(first["responses"], second["responses"], rtol=0, atol=rounding)
    if first["r"].shape != second["r"].shape or not are_alike:
        raise UserError(f"{runs} scored different responses or voxels of {subject}")


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[list[Any]]:
    """A row for each region in which both runs scored the same voxels."""
    others = second["regions"].tolist()
    left_out = {*first["regions"], *others}
    rows = []
    for own, region in enumerate(first["regions"]):
        other = others.index(region) if region in others else None
        if other is None or first["members"][own] != second["members"][other]:
            continue
        left_out.remove(region)
        if not first["sizes"][own]:
            continue
        r, other_r = first["mean_r"][own], second["mean_r"][other]
        resampled = first["resampled_r"][own] - second["resampled_r"][other]  # [resamples]
        low, high = np.percentile(resampled, [2.5, 97.5])
        gains = second["errors"][other].astype(float) - first["errors"][own]  # [stimuli]
        values = np.round([r, other_r, r - other_r, low, high, gains.mean()], 6).tolist()
        name = region.removeprefix("region ")
        gains = np.bincount(first["blocks"], gains) if "blocks" in first else gains
        rows.append([name, first["sizes"][own], *values, sign_flip_p(gains)])
    problem = f"the runs did not score the same voxels in {some(sorted(left_out))}"
    refuse_if(not rows, problem)
    if left_out:
        log.warn(f"{problem}, so those are left out")
    return rows


def sign_flip_p(gains: np.ndarray) -> float:
    """Two-sided. If neither model is better, each gain could as well be a loss."""
    rng = np.random.default_rng(0)
    observed = abs(gains.sum()) - 1e-9 * np.abs(gains).sum()  # rounding must not break a tie
    as_large = 0
    for _ in range(_FLIPS):
        signs = np.where(rng.random(len(gains)) < 0.5, -1.0, 1.0)
        as_large += abs(signs @ gains) >= observed
    return float((1 + as_large) / (1 + _FLIPS))
