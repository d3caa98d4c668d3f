"""How sure each score is: permutation p-values, false discovery rates and bootstrap intervals.

Benjamini and Hochberg, Journal of the Royal Statistical Society B 57:289, 1995.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from common.methods.neural.report import Responses, Scores, centred, voxel_blocks
from common.methods.neural.rows import Split, some_columns

_NULL_SIZE = 200_000  # permuted values of r, from all voxels together
_ORDERS = 200  # the fewest different permutations
_RESAMPLES = 1000
_GROUPS = 500  # more stimuli than this are resampled in so many groups, which is faster


@dataclass
class Uncertainty:
    voxels: Scores  # "r_low", "r_high", "p" and "q"
    resampled_r: np.ndarray  # [regions, resamples], each region's mean r
    errors: np.ndarray  # [regions, stimuli], its mean squared error over the responses' variance
    blocks: np.ndarray | None  # [stimuli], if related stimuli were resampled together


def assess(
    predicted: Responses,
    val: Split,
    r: np.ndarray,
    regions: Mapping[str, Sequence[int]],
    order: np.ndarray,
    refitted_null: np.ndarray | None = None,
) -> Uncertainty:
    """For predictions [stimuli, voxels] that correlate by `r` with the responses of `val`.

    The resamples follow the rows in `order`, so two models of the same stimuli share them.
    Predictions from folds need the `refitted_null` of r. Others are shuffled.
    """
    measured = torch.from_numpy(val.responses)
    is_scored = np.isfinite(r)
    shares = _shares(regions, is_scored)  # [regions, voxels]
    resampled_r = torch.zeros(len(regions), _RESAMPLES)
    errors = torch.zeros(len(regions), len(order))
    intervals = np.full((2, len(r)), np.nan)
    varies = np.zeros(len(r), bool)

    blocks = val.blocks()
    group = torch.from_numpy(np.argsort(order) if blocks is None else blocks) % _GROUPS
    draws = _draw_counts(int(group.max()) + 1)  # [resamples, groups]
    least = 5 if val.are_independent else 50  # see `_p_values`
    shuffles = int(np.clip(_NULL_SIZE // max(1, is_scored.sum()), least, 1000))
    rng = np.random.default_rng(0)
    orders = itertools.cycle(val.shuffled(rng, val.strata) for _ in range(max(shuffles, _ORDERS)))
    null = np.zeros((shuffles, len(r)), np.float32)
    for voxels in voxel_blocks(measured):
        kept = torch.from_numpy(is_scored[voxels])
        x = predicted[:, voxels].float()
        y = measured[:, voxels].to(x)
        if not kept.all():
            x, y = x[:, kept], y[:, kept]
        weights = shares[:, voxels][:, kept]
        columns = np.arange(len(r))[voxels][kept.numpy()]
        variance = centred(y).square_().mean(0)
        errors += weights / variance.cpu() @ (x - y).square_().T.cpu()

        x = _unit(centred(x, val.strata))
        y = _unit(centred(y, val.strata))
        resampled = _resampled_r(x, y, group.to(x.device), draws.to(x)).cpu()  # [resamples, voxels]
        if blocks is not None:
            resampled = _widened(resampled, torch.from_numpy(r[columns]).float(), draws.shape[1])
        resampled_r += weights @ resampled.T
        intervals[:, columns] = np.percentile(resampled.numpy(), [2.5, 97.5], axis=0)

        varies[columns] = x.any(0).cpu().numpy()  # a constant prediction has no null to add
        for number, shuffled_r in enumerate(null):
            shuffled = x.index_select(0, torch.from_numpy(next(orders)).to(x.device))
            if not val.are_independent:  # a shift repeats some rows
                shuffled = _unit(centred(shuffled, val.strata))
                if refitted_null is not None:  # a spread must suit a voxel's refits too
                    shuffled = shuffled.roll(number, dims=1)
            shuffled_r[columns] = shuffled.mul_(y).sum(0).cpu().numpy()

    p = _p_values(r, null, varies, val, refitted_null)
    p = np.where(is_scored, np.where(varies, p, 1), np.nan)
    voxel_scores = {"r_low": intervals[0], "r_high": intervals[1], "p": p, "q": adjusted(p)}
    return Uncertainty(voxel_scores, resampled_r.numpy(), errors.numpy(), blocks)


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


def adjusted(p: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's q, among the values that are not NaN."""
    q = p.copy()
    q[np.isfinite(p)] = stats.false_discovery_control(p[np.isfinite(p)])
    return q


def _shares(regions: Mapping[str, Sequence[int]], is_scored: np.ndarray) -> Tensor:
    """The weights that average over each region's scored voxels."""
    members = np.zeros((len(regions), len(is_scored)), np.float32)
    for row, voxels in enumerate(regions.values()):
        members[row, voxels] = is_scored[voxels]
    return F.normalize(torch.from_numpy(members), p=1, dim=1)


def _unit(values: Tensor) -> Tensor:
    """Centred columns of length 1, whose dot product is r. A constant one stays 0."""
    return values.div_(values.square().sum(0).sqrt_().clamp_(min=1e-30))


def _draw_counts(groups: int) -> Tensor:
    """How often each resample draws each group."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(groups, (_RESAMPLES, groups), generator=generator)
    return torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.ones(drawn.shape))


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


def _widened(resampled: Tensor, r: Tensor, blocks: int) -> Tensor:
    """Resamples of a few blocks vary too little. This widens them as Student's t does."""
    factor = stats.t.ppf(0.975, blocks - 1) / stats.norm.ppf(0.975) * (1 - 1 / blocks) ** -0.5
    return (r + float(factor) * (resampled - r)).clamp(-1, 1)


def upper_tail(observed: Any, null: np.ndarray) -> np.ndarray:
    """The share of `null` that is at least as large. The observed value counts as one more."""
    smaller = np.searchsorted(np.sort(null, None), observed - 1e-6)  # rounding must keep a tie
    return (1 + null.size - smaller) / (1 + null.size)
