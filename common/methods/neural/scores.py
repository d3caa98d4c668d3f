"""Each voxel's scores, how sure they are, and their folder: permutation p-values, false discovery
rates (Benjamini and Hochberg, J. R. Stat. Soc. B 57:289, 1995) and bootstrap intervals."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # which loads a subpackage, slowly, only once it is used
import torch
import torch.nn.functional as F
from torch import Tensor

from common import log
from common.data import files, fingerprints, outputs, tables
from common.errors import some
from common.methods.neural.data import Split, Stimuli, Subject, some_columns
from common.methods.neural.spaces import write_map

Scores = dict[str, np.ndarray]  # a value for each voxel, NaN where there is none
_BLOCK = 2**20  # responses at a time, to keep copies small
_NULL_SIZE = 200_000  # permuted values of r, from all voxels together
_ORDERS = 200  # the fewest different permutations
_RESAMPLES = 1000
_GROUPS = 500  # more stimuli than this are resampled in so many groups, which is faster
SIGNIFICANT = 0.05
_FILES = ("voxels.npz", "voxels.csv", "regions.csv", "paired.npz", "predictions.npy", "rows.csv")
_MAPPED = ("r", "r2", "score", "ceiling", "r_low", "r_high", "p", "q")
RUN_FILES = [f"scores/subj[0-9]*/{name}" for name in [*_FILES, *(f"{x}.*" for x in _MAPPED)]]


def finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def finite_mean(values: np.ndarray) -> float:
    return float(finite(values).mean()) if np.isfinite(values).any() else math.nan


def voxel_blocks(stimuli: int, voxels: int) -> list[slice]:
    width = max(1, _BLOCK // stimuli)
    return [slice(start, start + width) for start in range(0, voxels, width)]


def _standardised(values: Tensor, strata: np.ndarray) -> Tensor:
    """Centred columns of length 1, whose dot product is r. A constant one becomes 0.

    Each of the `strata`, such as folds, is centred by itself. A fold's responses are high when the
    mean of the others is low, so a model of that mean alone would otherwise have a negative r.
    """
    _, first, fold = np.unique(strata, return_index=True, return_inverse=True)
    index = torch.from_numpy(fold).to(values.device)
    members = F.one_hot(index).to(values)  # [stimuli, folds]
    # Taking off each fold's first row beforehand leaves exactly 0 of a constant.
    values = values[first].neg_().index_select(0, index).add_(values)
    values.addmm_(members, (members / members.sum(0)).T @ values, alpha=-1)
    return values.div_(values.square().sum(0).sqrt_().clamp_(min=1e-30))


def score_voxels(predicted: Tensor, val: Split, ceiling: np.ndarray | None = None) -> Scores:
    """Pearson's "r" and "r2" with the responses of `val` and, given ceilings, the Algonauts
    "score". "r_shuffled" is the baseline: r with every prediction moved to another image."""
    measured = torch.from_numpy(val.responses)
    order = torch.randperm(len(measured), generator=torch.Generator().manual_seed(0))
    others = order.roll(1)[order.argsort()]  # one cycle, so no image keeps its prediction

    table = torch.empty(3, measured.shape[1], dtype=torch.float64)
    for voxels in voxel_blocks(*measured.shape):
        x, y = predicted[:, voxels], measured[:, voxels].to(predicted)
        error = (x - y).square_().sum(0)  # [voxels]
        usable = error.isfinite() & (y.amin(0) < y.amax(0))
        r2 = 1 - error / (y - y.mean(0)).square_().sum(0)
        x, y = _standardised(x, val.strata), _standardised(y, val.strata)
        r_shuffled = x.index_select(0, others.to(x.device)).mul_(y).sum(0)
        table[:, voxels] = torch.stack([(x * y).sum(0), r2, r_shuffled]).where(usable, torch.nan)

    scores = dict(zip(("r", "r2", "r_shuffled"), table.numpy(), strict=True))
    if ceiling is not None:
        explained = scores["r"].clip(min=0) ** 2
        scores["score"] = 100 * np.minimum(explained / np.maximum(ceiling, 1e-14), 1)
    return scores


def assess(
    predicted: Tensor, val: Split, r: np.ndarray, regions: list, refitted_null: np.ndarray | None
) -> tuple[Scores, np.ndarray, np.ndarray]:
    """For predictions that correlate by `r` with the responses of `val`: each voxel's "r_low",
    "r_high", "p" and "q"; the mean r of each region's scored voxels, as [regions, resamples]; and
    their mean squared error over the responses' variance, as [regions, stimuli].

    The resamples follow the stimuli's ids, so two models of the same stimuli share them.
    Predictions from folds need the `refitted_null` of r. Others are shuffled.
    """
    is_scored = np.isfinite(r)
    members = np.array([np.isin(range(len(r)), voxels) for voxels in regions])
    shares = F.normalize(torch.from_numpy(members).float(), p=1, dim=1)  # [regions, voxels]
    resampled_r = torch.zeros(len(shares), _RESAMPLES)
    errors = torch.zeros(len(shares), len(val.ids))
    low, high, p, q = np.full((4, len(r)), np.nan)
    varies = np.zeros(len(r), bool)

    blocks = val.blocks()
    ranks = val.ids.argsort(kind="stable").argsort()
    group = torch.from_numpy(ranks if blocks is None else blocks) % _GROUPS
    count, generator = int(group.max()) + 1, torch.Generator().manual_seed(0)
    drawn = torch.randint(count, (_RESAMPLES, count), generator=generator)
    draws = torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.ones(drawn.shape))  # counts
    least = 5 if val.are_independent else 50  # see `_p_values`
    shuffles = int(np.clip(_NULL_SIZE // max(1, is_scored.sum()), least, 1000))
    rng = np.random.default_rng(0)
    orders = itertools.cycle(val.shuffled(rng, val.strata) for _ in range(max(shuffles, _ORDERS)))
    null = np.zeros((shuffles, len(r)), np.float32)
    for block in voxel_blocks(len(val.ids), is_scored.sum()):
        voxels = np.flatnonzero(is_scored)[block]
        x = predicted[:, voxels].float()
        y = torch.from_numpy(val.responses.take(voxels, axis=1)).to(x)
        variance = (y - y.mean(0)).square_().mean(0)
        errors += shares[:, voxels] / variance.cpu() @ (x - y).square_().T.cpu()

        x, y = _standardised(x, val.strata), _standardised(y, val.strata)
        resampled = _resampled_r(x, y, group.to(x.device), draws.to(x)).cpu()  # [resamples, voxels]
        if blocks is not None:  # a few blocks vary too little, so widen them as Student's t does
            factor = scipy.special.stdtrit(count - 1, 0.975) / 1.959964 / (1 - 1 / count) ** 0.5
            resampled = torch.from_numpy(r[voxels]).float().lerp(resampled, factor).clamp(-1, 1)
        resampled_r += shares[:, voxels] @ resampled.T
        low[voxels], high[voxels] = np.percentile(resampled.numpy(), [2.5, 97.5], axis=0)

        varies[voxels] = x.any(0).cpu().numpy()  # a constant prediction has no null to add
        for number, shuffled_r in enumerate(null):
            shuffled = x.index_select(0, torch.from_numpy(next(orders)).to(x.device))
            if not val.are_independent:  # a shift repeats some rows
                shuffled = _standardised(shuffled, val.strata)
                if refitted_null is not None:  # a spread must suit a voxel's refits too
                    shuffled = shuffled.roll(number, dims=1)
            shuffled_r[voxels] = shuffled.mul_(y).sum(0).cpu().numpy()

    p[is_scored] = np.where(varies, _p_values(r, null, varies, val, refitted_null), 1)[is_scored]
    falling = np.flatnonzero(is_scored)[np.argsort(-p[is_scored])]  # for Benjamini-Hochberg
    q[falling] = np.minimum.accumulate(p[falling] / np.linspace(1, 0, len(falling), endpoint=False))
    return {"r_low": low, "r_high": high, "p": p, "q": q}, resampled_r.numpy(), errors.numpy()


def _p_values(
    r: np.ndarray, null: np.ndarray, varies: np.ndarray, val: Split, refitted: np.ndarray | None
) -> np.ndarray:
    """The voxels share one null. Among related rows, a voxel that changes slowly has a wider one,
    so each r is first divided by its spread over the shuffles, of which it counts as one."""
    spread = np.ones(len(r))
    if not val.are_independent:
        spread[varies] = np.sqrt(np.mean(np.vstack([r, null]) ** 2, axis=0))[varies] + 1e-9
    pooled = (null / spread)[:, varies]
    if refitted is None:
        return upper_tail(r / spread, pooled)

    # Each fold's predictions come from the others' responses, which can double the variance of r.
    # Allowing for that gives a cautious p, which resolves what no refit reaches.
    cautious = upper_tail(r / spread / math.sqrt(2), pooled)
    refitted = refitted / spread[some_columns(val.responses)]
    p = upper_tail(r / spread, refitted)
    return np.where(r / spread > refitted.max(), np.minimum(p, cautious), p)


def _resampled_r(x: Tensor, y: Tensor, group: Tensor, draws: Tensor) -> Tensor:
    """Each resample's r, from sums over its stimuli. Where x or y is constant, it is 0."""
    groups = draws.shape[1]

    def total(values: Tensor) -> Tensor:
        return draws @ values.new_zeros(groups, values.shape[1]).index_add_(0, group, values)

    count = total(x.new_ones(len(x), 1))  # [resamples, 1]
    sum_x, sum_y = total(x), total(y)  # [resamples, voxels]
    covariance = total(x * y) - sum_x * sum_y / count
    spread_x = total(x * x) - sum_x**2 / count
    spread_y = total(y * y) - sum_y**2 / count
    r = covariance / (spread_x * spread_y).sqrt()
    return r.clamp(-1, 1).where(torch.minimum(spread_x, spread_y) > 1e-6, 0)


def upper_tail(observed: Any, null: np.ndarray) -> np.ndarray:
    """The share of `null` that is at least as large. The observed value counts as one more."""
    smaller = np.searchsorted(np.sort(null, None), observed - 1e-6)  # rounding must keep a tie
    return (1 + null.size - smaller) / (1 + null.size)


# ------------------------------------------------------------------------- the folder of scores


def score_files(parent: Path, subject: Any) -> list[Path]:
    """All that `write_scores` may write for a subject, or for its recording."""
    maps = [name + subject.space.suffix for name in _MAPPED] if subject.space else []
    return [parent / subject.name / name for name in [*_FILES, *maps]]


def write_scores(
    parent: Path, subject: Subject, predicted: Tensor, scores: Scores, stimuli: Stimuli
) -> Scores:
    """Fill the subject's folder in `parent`, given the `scores` of what was `predicted` for it.
    Return them with their statistics."""
    outputs.adopt(score_files(parent, subject))  # `Run`, or --mode eval, has checked them
    folder, val, space, r = parent / subject.name, subject.val, subject.space, scores["r"]
    regions: dict[str, Sequence[int]] = {"all": range(len(r))}
    regions |= {f"region {name}": voxels for name, voxels in subject.regions.items()}
    scored = [np.asarray(voxels)[np.isfinite(r[voxels])] for voxels in regions.values()]
    sureness, resampled_r, errors = assess(predicted, val, r, scored, subject.null_r)
    extras = {"alpha": subject.penalties, "ceiling": subject.estimated_ceiling}
    extras |= {f"r_{layer}": values for layer, values in subject.layer_r.items()}
    scores = scores | {name: x for name, x in extras.items() if x is not None} | sureness
    _write_regions(folder / "regions.csv", scores, regions, resampled_r)
    _write_voxels(folder, scores, subject)
    files.write_rows(folder / "predictions.npy", predicted.split(256))
    names = (str(stimuli.names[index]) for index in val.images)
    tables.write_csv(folder / "rows.csv", ["row", "stimulus"], enumerate(names))
    for name in _MAPPED:
        if space and name in scores:
            write_map(folder / name, scores[name], space)
        elif old := some(folder.glob(f"{name}.*")):
            log.warn_once("old maps", f"{old} is not from this evaluation")

    # What --mode compare needs, so that it reads no data.
    order = np.argsort(val.ids, kind="stable")
    # A mix of each row stands for its responses. Unlike a checksum, it allows for rounding.
    mix = np.cos(np.arange(len(r), dtype=np.float32))
    sketch = [np.where(np.isfinite(row), row, 0) @ mix for row in val.responses]
    blocks = val.blocks()
    files.write_arrays(
        folder / "paired.npz",
        stimuli=val.ids[order],
        folds=np.zeros(len(order), int) if val.folds is None else val.folds[order],
        responses=np.array(sketch)[order],
        r=r,
        regions=list(regions),
        members=[fingerprints.digest([voxels]) for voxels in scored],
        sizes=[len(voxels) for voxels in scored],
        mean_r=[finite_mean(r[voxels]) for voxels in scored],
        resampled_r=resampled_r,
        errors=errors[:, order],
        **({} if blocks is None else {"blocks": blocks[order]}),
    )
    return scores


def _write_voxels(folder: Path, scores: Scores, subject: Subject) -> None:
    if subject.space:
        axes = ["x", "y", "z"] if subject.space.is_volume else ["vertex"]
        scores = scores | dict(zip(axes, subject.space.places().T, strict=True))
    files.write_arrays(folder / "voxels.npz", **scores)
    labels: list[list[str]] = [[] for _ in scores["r"]]
    for name, voxels in subject.regions.items():
        for voxel in voxels:
            labels[voxel].append(name)
    columns = [scores[name] if name in ("p", "q") else scores[name].round(6) for name in scores]
    table = zip(range(len(labels)), map(";".join, labels), *columns, strict=True)
    tables.write_csv(folder / "voxels.csv", ["voxel", "regions", *scores], table)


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
        row["significant"] = int((scores["q"][voxels] <= SIGNIFICANT).sum())
        rows.append([region.removeprefix("region "), *(round(x, 6) for x in row.values())])
    tables.write_csv(path, ["region", *row], rows)
