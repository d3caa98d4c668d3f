"""How sure each score is: permutation p-values, false discovery rates and bootstrap intervals.

Benjamini and Hochberg, Journal of the Royal Statistical Society B 57:289, 1995.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import false_discovery_control
from torch import Tensor

from common.methods.neural.report import Responses, Scores, centred, voxel_blocks

_NULL_SIZE = 200_000  # permuted values of r, from all voxels together
_RESAMPLES = 1000
_GROUPS = 500  # more stimuli than this are resampled in so many groups, which is faster


@dataclass
class Uncertainty:
    voxels: Scores  # "r_low", "r_high", "p" and "q"
    resampled_r: np.ndarray  # [regions, resamples], each region's mean r
    errors: np.ndarray  # [regions, stimuli], its mean squared error over the responses' variance


def assess(
    predicted: Responses,
    measured: Tensor,
    r: np.ndarray,
    regions: Mapping[str, Sequence[int]],
    order: np.ndarray,
    folds: np.ndarray | None = None,
    refitted_null: np.ndarray | None = None,
) -> Uncertainty:
    """For predictions and responses [stimuli, voxels] that correlate by `r`.

    The random draws follow the rows in `order`, so two models of the same stimuli share them.
    Predictions from `folds` need the `refitted_null` of r. Others are permuted.
    """
    is_scored = np.isfinite(r)
    shares = _shares(regions, is_scored)  # [regions, voxels]
    resampled_r = torch.zeros(len(regions), _RESAMPLES)
    errors = torch.zeros(len(regions), len(order))
    intervals = np.full((2, len(r)), np.nan)
    varies = np.zeros(len(r), bool)

    generator = torch.Generator().manual_seed(0)
    draws = _draw_counts(min(len(order), _GROUPS), generator)  # [resamples, groups]
    permutations = int(np.clip(_NULL_SIZE // max(1, is_scored.sum()), 5, 1000))
    folds = None if folds is None else folds[order]
    rows = torch.from_numpy(order)
    null = np.zeros((permutations, len(r)), np.float32)
    for voxels in voxel_blocks(measured):
        kept = torch.from_numpy(is_scored[voxels])
        x = predicted[:, voxels].float()
        x = x.index_select(0, rows.to(x.device))
        y = measured[:, voxels].index_select(0, rows).to(x)
        if not kept.all():
            x, y = x[:, kept], y[:, kept]
        weights = shares[:, voxels][:, kept]
        columns = np.arange(len(r))[voxels][kept.numpy()]
        variance = centred(y).square_().mean(0)
        errors += weights / variance.cpu() @ (x - y).square_().T.cpu()

        x = _unit(centred(x, folds))
        y = _unit(centred(y, folds))
        resampled = _resampled_r(x, y, draws.to(x)).cpu()  # [resamples, voxels]
        resampled_r += weights @ resampled.T
        intervals[:, columns] = np.percentile(resampled.numpy(), [2.5, 97.5], axis=0)

        varies[columns] = x.any(0).cpu().numpy()  # a constant prediction has no null to add
        for permuted in null:
            shuffled = x.index_select(0, _permutation(len(x), folds, generator).to(x.device))
            permuted[columns] = shuffled.mul_(y).sum(0).cpu().numpy()

    if refitted_null is None:
        p = upper_tail(r, null[:, varies])
    else:
        # Each fold's predictions come from the others' responses, which can double the variance
        # of r. Allowing for that gives a cautious p, which resolves what no refit reaches.
        cautious = upper_tail(r / math.sqrt(2), null[:, varies])
        p = upper_tail(r, refitted_null)
        p = np.where(r > refitted_null.max(), np.minimum(p, cautious), p)
    p = np.where(is_scored, np.where(varies, p, 1), np.nan)
    voxel_scores = {"r_low": intervals[0], "r_high": intervals[1], "p": p, "q": adjusted(p)}
    return Uncertainty(voxel_scores, resampled_r.numpy(), errors.numpy())


def adjusted(p: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's q, among the values that are not NaN."""
    q = p.copy()
    q[np.isfinite(p)] = false_discovery_control(p[np.isfinite(p)])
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


def _draw_counts(groups: int, generator: torch.Generator) -> Tensor:
    """How often each resample draws each group."""
    drawn = torch.randint(groups, (_RESAMPLES, groups), generator=generator)
    return torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.ones(drawn.shape))


def _resampled_r(x: Tensor, y: Tensor, draws: Tensor) -> Tensor:
    """Each resample's r, from sums over its stimuli. Where x or y is constant, it is 0."""
    groups = draws.shape[1]
    group = torch.arange(len(x), device=x.device) % groups

    def total(values: Tensor) -> Tensor:
        return draws @ values.new_zeros(groups, values.shape[1]).index_add_(0, group, values)

    count = total(x.new_ones(len(x), 1))  # [resamples, 1]
    sum_x, sum_y = total(x), total(y)  # [resamples, voxels]
    covariance = total(x * y) - sum_x * sum_y / count
    spread_x = total(x * x) - sum_x**2 / count
    spread_y = total(y * y) - sum_y**2 / count
    r = covariance / (spread_x * spread_y).sqrt()
    return r.clamp(-1, 1).where(torch.minimum(spread_x, spread_y) > 1e-6, 0)


def _permutation(rows: int, folds: np.ndarray | None, generator: torch.Generator) -> Tensor:
    """A random order in which every stimulus stays in its fold."""
    shuffled = torch.randperm(rows, generator=generator).numpy()
    if folds is not None:
        by_fold = shuffled[np.argsort(folds[shuffled], kind="stable")]
        shuffled[np.argsort(folds, kind="stable")] = by_fold
    return torch.from_numpy(shuffled)


def upper_tail(observed: Any, null: np.ndarray) -> np.ndarray:
    """The share of `null` that is at least as large. The observed value counts as one more."""
    smaller = np.searchsorted(np.sort(null, None), observed - 1e-6)  # rounding must keep a tie
    return (1 + null.size - smaller) / (1 + null.size)
