"""Each voxel's scores, and how sure they are: permutation p-values, false discovery rates
(Benjamini and Hochberg, J. R. Stat. Soc. B 57:289, 1995) and bootstrap intervals.

`predicted` is a tensor [stimuli, voxels], or anything that gives its columns as one does.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from common.methods.neural.splitting import Split, some_columns

Scores = dict[str, np.ndarray]  # a value for each voxel, NaN where there is none
_BLOCK = 2**21  # responses at a time, to keep copies small
_NULL_SIZE = 200_000  # permuted values of r, from all voxels together
_ORDERS = 200  # the fewest different permutations
_RESAMPLES = 1000
_GROUPS = 500  # more stimuli than this are resampled in so many groups, which is faster
_FLIPS = 9999


def finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def finite_mean(values: np.ndarray) -> float:
    return float(finite(values).mean()) if np.isfinite(values).any() else math.nan


def voxel_blocks(stimuli: int, voxels: int) -> list[slice]:
    width = max(1, _BLOCK // stimuli)
    return [slice(start, start + width) for start in range(0, voxels, width)]


def _standardised(values: Tensor, strata: np.ndarray | None) -> Tensor:
    """Centred columns of length 1, whose dot product is r. A constant one becomes 0.

    Each of the `strata`, such as folds, is centred by itself. A fold's responses are high when the
    mean of the others is low, so a model of that mean alone would otherwise have a negative r.
    """
    if strata is None:
        values = values - values.mean(0, dtype=torch.float64).to(values)
    else:
        _, first, fold = np.unique(strata, return_index=True, return_inverse=True)
        index = torch.from_numpy(fold).to(values.device)
        members = F.one_hot(index).to(values)  # [stimuli, folds]
        # Taking off each fold's first row beforehand leaves exactly 0 of a constant.
        values = values[first].neg_().index_select(0, index).add_(values)
        means = (members / members.sum(0)).T @ values  # [folds, voxels]
        values.addmm_(members, means, alpha=-1)
    return values.div_(values.square().sum(0).sqrt_().clamp_(min=1e-30))


def score_voxels(predicted: Any, val: Split, ceiling: np.ndarray | None = None) -> Scores:
    """Pearson's "r" and "r2" with the responses of `val` and, given ceilings, the Algonauts
    "score". "r_shuffled" is the baseline: r with every prediction moved to another image."""
    measured = torch.from_numpy(val.responses)
    order = torch.randperm(len(measured), generator=torch.Generator().manual_seed(0))
    others = torch.empty_like(order)
    others[order] = order.roll(1)  # one cycle through the images, so none keeps its prediction

    table = torch.empty(3, measured.shape[1], dtype=torch.float64)
    for voxels in voxel_blocks(*measured.shape):
        x = predicted[:, voxels].double()
        y = measured[:, voxels].to(x)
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
    predicted: Any, val: Split, r: np.ndarray, regions: Iterable, refitted_null: np.ndarray | None
) -> tuple[Scores, np.ndarray, np.ndarray]:
    """For predictions that correlate by `r` with the responses of `val`: each voxel's "r_low",
    "r_high", "p" and "q"; each region's mean r, as [regions, resamples]; and its mean squared error
    over the responses' variance, as [regions, stimuli].

    The resamples follow the stimuli's ids, so two models of the same stimuli share them.
    Predictions from folds need the `refitted_null` of r. Others are shuffled.
    """
    is_scored = np.isfinite(r)
    members = np.array([np.isin(range(len(r)), voxels) & is_scored for voxels in regions])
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
            factor = stats.t.ppf(0.975, count - 1) / stats.norm.ppf(0.975) / (1 - 1 / count) ** 0.5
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
    q[is_scored] = stats.false_discovery_control(p[is_scored])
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


def sign_flip_p(gains: np.ndarray) -> float:
    """Two-sided. If neither model is better, each gain could as well be a loss."""
    rng = np.random.default_rng(0)
    observed = abs(gains.sum()) - 1e-9 * np.abs(gains).sum()  # rounding must not break a tie
    signs = (np.where(rng.random(len(gains)) < 0.5, -1.0, 1.0) for _ in range(_FLIPS))
    return float((1 + sum(abs(each @ gains) >= observed for each in signs)) / (1 + _FLIPS))
