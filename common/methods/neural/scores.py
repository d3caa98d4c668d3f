"""Each voxel's scores, how sure they are, and their folder: permutation p-values, false discovery
rates (Benjamini and Hochberg, J. R. Stat. Soc. B 57:289, 1995) and bootstrap intervals."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # which loads a subpackage, slowly, only once it is used
import torch
import torch.nn.functional as F
from torch import Tensor

from common import log
from common.data import files, fingerprints, outputs, tables
from common.methods.neural import data, spaces

Scores = dict[str, np.ndarray]  # a value for each voxel, NaN where there is none
_BLOCK = 2**20  # responses at a time, to keep copies small
_NULL_SIZE = 200_000  # permuted values of r, from all voxels together
_ORDERS = 200  # the fewest different permutations
_RESAMPLES = 1000
_GROUPS = 500  # more stimuli than this are resampled in so many groups, which is faster
# Each fold's predictions come from the others' responses, which can double the variance of r.
FOLD_SPREAD = 2**0.5
SIGNIFICANT = 0.05
_FILES = ("voxels.npz", "voxels.csv", "regions.csv", "paired.npz", "predictions.npy", "rows.csv")
_MAPPED = ("r", "r2", "score", "ceiling", "r_low", "r_high", "p", "q")
RUN_FILES = [f"scores/subj[0-9]*/{name}" for name in [*_FILES, *(f"{x}.*" for x in _MAPPED)]]


def finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def finite_mean(values: np.ndarray) -> float:
    return float(finite(values).mean()) if np.isfinite(values).any() else np.nan


def _blocks(predicted: Tensor, val: data.Split, voxels: np.ndarray) -> Iterator[tuple]:
    """A few of the `voxels` at a time: their indices, predictions and responses."""
    width = max(1, _BLOCK // len(predicted))
    for block in (voxels[start : start + width] for start in range(0, len(voxels), width)):
        x = predicted[:, block]
        yield block, x, torch.from_numpy(val.responses.take(block, axis=1)).to(x)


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


def score_voxels(predicted: Tensor, val: data.Split, ceiling: np.ndarray | None = None) -> Scores:
    """Pearson's "r" and "r2" with the responses of `val` and, given ceilings, the Algonauts
    "score". "r_shuffled" is the baseline: r with every prediction moved to another image."""
    order = torch.randperm(len(predicted), generator=torch.Generator().manual_seed(0))
    others = order.roll(1)[order.argsort()]  # one cycle, so no image keeps its prediction

    r, r2, r_shuffled = table = np.empty((3, predicted.shape[1]))
    for voxels, x, y in _blocks(predicted, val, np.arange(len(r))):
        error = (x - y).square_().sum(0)  # [voxels]
        usable = error.isfinite() & (y.amin(0) < y.amax(0))
        explained = 1 - error / (y - y.mean(0)).square_().sum(0)
        x, y = _standardised(x, val.strata), _standardised(y, val.strata)
        shuffled = x.index_select(0, others.to(x.device)).mul_(y).sum(0)
        found = torch.stack([(x * y).sum(0), explained, shuffled])
        table[:, voxels] = found.where(usable, torch.nan).cpu().numpy()

    scores = {"r": r, "r2": r2, "r_shuffled": r_shuffled}
    if ceiling is not None:
        scores["score"] = 100 * np.minimum(r.clip(min=0) ** 2 / np.maximum(ceiling, 1e-14), 1)
    return scores


def significance(predicted: Tensor, val: data.Split, r: np.ndarray, refitted: Any) -> Scores:
    """Each voxel's "p" and "q", for predictions that correlate by `r` with the responses of `val`.
    Predictions from folds need the `refitted` null of r. Others are only shuffled."""
    scored, rng = np.flatnonzero(np.isfinite(r)), np.random.default_rng(0)
    least = 5 if val.are_independent else 50  # related rows need each voxel's spread
    shuffles = int(np.clip(_NULL_SIZE // max(1, len(scored)), least, 1000))
    orders = itertools.cycle(val.shuffled(rng, val.strata) for _ in range(max(shuffles, _ORDERS)))
    null = np.zeros((shuffles, len(r)), np.float32)
    for voxels, x, y in _blocks(predicted, val, scored):
        x, y = _standardised(x, val.strata), _standardised(y, val.strata)
        for number, shuffled_r in enumerate(null):
            shuffled = x.index_select(0, torch.from_numpy(next(orders)).to(x.device))
            if not val.are_independent:  # a shift repeats some rows
                shuffled = _standardised(shuffled, val.strata)
                if refitted is not None:  # a spread must suit a voxel's refits too
                    shuffled = shuffled.roll(number, dims=1)
            shuffled_r[voxels] = shuffled.mul_(y).sum(0).cpu().numpy()

    # The voxels share one null. Among related rows, a voxel that changes slowly has a wider one,
    # so each r is first divided by its spread over the shuffles, of which it counts as one.
    spread, varies = np.ones(len(r)), null.any(0)  # a constant prediction has no null to add
    if not val.are_independent:
        spread[varies] = np.sqrt(np.mean(np.vstack([r, null]) ** 2, axis=0))[varies] + 1e-9
    observed, pooled = r / spread, (null / spread)[:, varies]
    if refitted is None:
        p = upper_tail(observed, pooled)
    else:
        # The shuffles give a cautious p, which resolves what no refit reaches.
        refitted = refitted / spread[data.some_columns(val.responses)]
        p, cautious = upper_tail(observed, refitted), upper_tail(observed / FOLD_SPREAD, pooled)
        p = np.where(observed > refitted.max(), np.minimum(p, cautious), p)
    p, q = np.select([np.isnan(r), varies], [np.nan, p], 1), np.full(len(r), np.nan)
    falling = scored[np.argsort(-p[scored])]  # SciPy has this too, but takes a second to import it
    q[falling] = np.minimum.accumulate(p[falling] / np.linspace(1, 0, len(falling), endpoint=False))
    return {"p": p, "q": q}


def bootstrap(predicted: Tensor, val: data.Split, r: np.ndarray, regions: list) -> tuple:
    """Each voxel's "r_low" and "r_high"; each region's mean r, as [regions, resamples]; and its
    mean squared error over the responses' variance, as [regions, stimuli].

    The resamples follow the stimuli's ids, so two models of the same stimuli share them.
    """
    members = np.array([np.isin(range(len(r)), voxels) for voxels in regions])
    shares = F.normalize(torch.from_numpy(members).float(), p=1, dim=1)  # [regions, voxels]
    resampled_r, errors = (torch.zeros(len(shares), size) for size in (_RESAMPLES, len(val.ids)))
    low, high = np.full((2, len(r)), np.nan)

    blocks = val.blocks()
    ranks = val.ids.argsort(kind="stable").argsort()
    group = torch.from_numpy(ranks if blocks is None else blocks) % _GROUPS
    count, generator = int(group.max()) + 1, torch.Generator().manual_seed(0)
    drawn = torch.randint(count, (_RESAMPLES, count), generator=generator)
    draws = torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.ones(drawn.shape))  # counts
    for voxels, x, y in _blocks(predicted, val, np.flatnonzero(np.isfinite(r))):
        variance = (y - y.mean(0)).square_().mean(0)
        errors += shares[:, voxels] / variance.cpu() @ (x - y).square_().T.cpu()

        x, y = _standardised(x, val.strata), _standardised(y, val.strata)
        resampled = _resampled_r(x, y, group.to(x.device), draws.to(x)).cpu()  # [resamples, voxels]
        if blocks is not None:  # a few blocks vary too little, so widen them as Student's t does
            factor = scipy.special.stdtrit(count - 1, 0.975) / 1.959964 / (1 - 1 / count) ** 0.5
            resampled = torch.from_numpy(r[voxels]).float().lerp(resampled, factor).clamp(-1, 1)
        resampled_r += shares[:, voxels] @ resampled.T
        low[voxels], high[voxels] = interval(r[voxels], resampled.numpy(), val.folds is not None)
    if len(val.ids) < max(20, 5 * len(set(val.strata))):  # they would miss the true r too often
        log.warn_once("intervals", "intervals need 20 scored stimuli, and 5 in a fold or run")
        low[:] = high[:] = resampled_r[:] = np.nan
    return {"r_low": low, "r_high": high}, resampled_r.numpy(), errors.numpy()


def interval(r: Any, resampled: np.ndarray, has_folds: bool, limit: float = 1) -> np.ndarray:
    """The low and high end around `r`, from its values in [resamples, ...]."""
    offsets = np.percentile(resampled, [2.5, 97.5], axis=0) - r
    return np.clip(r + offsets * (FOLD_SPREAD if has_folds else 1), -limit, limit)


def _resampled_r(x: Tensor, y: Tensor, group: Tensor, draws: Tensor) -> Tensor:
    """Each resample's r, from sums over its stimuli. Where x or y is constant, it is 0."""
    terms = torch.stack([x, y, x * y, x * x, y * y])  # [5, stimuli, voxels]
    grouped = terms.new_zeros(5, draws.shape[1], x.shape[1]).index_add_(1, group, terms)
    sum_x, sum_y, sum_xy, sum_xx, sum_yy = draws @ grouped  # each [resamples, voxels]
    count = draws @ group.bincount().to(x)[:, None]  # [resamples, 1]
    spread_x, spread_y = sum_xx - sum_x**2 / count, sum_yy - sum_y**2 / count
    r = (sum_xy - sum_x * sum_y / count) / (spread_x * spread_y).sqrt()
    return r.clamp(-1, 1).where(torch.minimum(spread_x, spread_y) > 1e-6, 0)


def upper_tail(observed: Any, null: np.ndarray) -> np.ndarray:
    """The share of `null` that is at least as large. The observed value counts as one more."""
    smaller = np.searchsorted(np.sort(null, None), observed - 1e-6)  # rounding must keep a tie
    return (1 + null.size - smaller) / (1 + null.size)


def score_files(parent: Path, subject: Any) -> list[Path]:
    """All that `Assessment` may write for a subject, or for its recording."""
    maps = [name + subject.space.suffix for name in _MAPPED] if subject.space else []
    return [parent / subject.name / name for name in [*_FILES, *maps]]


class Assessment:
    """How well a subject's held-out responses are `predicted` [stimuli, voxels]. `voxels` has the
    columns of voxels.csv, and `regions` the rows of regions.csv, of which the first is "all"."""

    def __init__(self, subject: data.Subject, predicted: Tensor) -> None:
        self.subject, self.predicted, val = subject, predicted, subject.val
        ceiling, estimate = subject.ceiling, subject.estimated_ceiling
        if estimate is not None:  # where it is 0, any positive r would score 100
            ceiling = np.where(estimate > 0, estimate, np.nan)
        self.voxels = score_voxels(predicted, val, ceiling)
        r = self.voxels["r"]
        regions = [("all", range(len(r))), *subject.regions.items()]
        self._scored = [np.asarray(voxels)[np.isfinite(r[voxels])] for _, voxels in regions]
        intervals, self.resampled_r, self._errors = bootstrap(predicted, val, r, self._scored)
        extras = {"alpha": subject.penalties, "ceiling": estimate}
        extras |= {f"r_{layer}": values for layer, values in subject.layer_r.items()}
        self.voxels |= {name: values for name, values in extras.items() if values is not None}
        self.voxels |= intervals | significance(predicted, val, r, subject.null_r)
        self.regions = [self._row(place, *region) for place, region in enumerate(regions)]

    def _row(self, place: int, region: str, voxels: Any) -> dict[str, Any]:
        row = {"region": region, "voxels": len(voxels), "scored": len(self._scored[place])}
        for name in [name for name in ("r", "r2", "score") if name in self.voxels]:
            values = finite(self.voxels[name][voxels])
            row[f"{name}_mean"] = finite_mean(values)
            row[f"{name}_median"] = np.median(values) if len(values) else np.nan
        ends = interval(row["r_mean"], self.resampled_r[place], self.subject.val.folds is not None)
        row["r_low"], row["r_high"] = ends.tolist()
        return row | {"significant": int((self.voxels["q"][voxels] <= SIGNIFICANT).sum())}

    def write(self, parent: Path, stimuli: data.Stimuli) -> None:
        """Fill the subject's folder in `parent`."""
        subject, scores, space = self.subject, self.voxels, self.subject.space
        outputs.adopt(score_files(parent, subject))  # `Run`, or --mode eval, has checked them
        folder = parent / subject.name
        write_table(folder / "regions.csv", self.regions)
        files.write_rows(folder / "predictions.npy", self.predicted.split(256))
        names = (str(stimuli.names[index]) for index in subject.val.images)
        tables.write_csv(folder / "rows.csv", ["row", "stimulus"], enumerate(names))
        files.write_arrays(folder / "paired.npz", **self._paired())
        for name in _MAPPED:
            if space and name in scores:
                spaces.write_map(folder / name, scores[name], space)
            elif old := next(folder.glob(f"{name}.*"), None):
                log.warn_once("old maps", f"{old} is not from this evaluation")

        if space:
            axes = ["x", "y", "z"] if space.is_volume else ["vertex"]
            scores = scores | dict(zip(axes, space.places().T, strict=True))
        files.write_arrays(folder / "voxels.npz", **scores)
        labels: list[list[str]] = [[] for _ in scores["r"]]
        for name, voxels in subject.regions.items():
            for voxel in voxels:
                labels[voxel].append(name)
        columns = [scores[name] if name in ("p", "q") else scores[name].round(6) for name in scores]
        table = zip(range(len(labels)), map(";".join, labels), *columns, strict=True)
        tables.write_csv(folder / "voxels.csv", ["voxel", "regions", *scores], table)

    def _paired(self) -> dict[str, Any]:
        """What --mode compare needs, so that it reads no data."""
        val, r = self.subject.val, self.voxels["r"]
        order, blocks = np.argsort(val.ids, kind="stable"), val.blocks()
        # A mix of each row stands for its responses. Unlike a checksum, it allows for rounding.
        mix = np.cos(np.arange(len(r), dtype=np.float32))
        sketch = np.array([np.where(np.isfinite(row), row, 0) @ mix for row in val.responses])
        return ({} if blocks is None else {"blocks": blocks[order]}) | {
            "stimuli": val.ids[order],
            "folds": np.zeros(len(order), int) if val.folds is None else val.folds[order],
            "responses": sketch[order],
            "r": r,
            "regions": ["all", *(f"region {name}" for name in self.subject.regions)],
            "members": [fingerprints.digest([voxels]) for voxels in self._scored],
            "sizes": [row["scored"] for row in self.regions],
            "mean_r": [row["r_mean"] for row in self.regions],
            "resampled_r": self.resampled_r,
            "errors": self._errors[:, order],
        }


def write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    rounded = ([x if isinstance(x, str) else round(x, 6) for x in row.values()] for row in rows)
    tables.write_csv(path, list(rows[0]), rounded)
