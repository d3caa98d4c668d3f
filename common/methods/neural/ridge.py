"""Ridge regression with a cross-validated penalty for each target, from one decomposition.

Generalised cross-validation: Golub, Heath and Wahba, Technometrics 21:215, 1979.
"""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import distributed, log
from common.errors import refuse_if, some
from common.methods.neural.checks import responds_with
from common.methods.neural.data import Subject
from common.methods.neural.report import Responses, score_voxels
from common.methods.neural.rows import Split, some_columns

_CHUNK = 2**23  # target values in the work space at a time
_FEW_STIMULI = 50  # a smaller study is quick enough to fit so often that its mean r has a test too
_REFITS = 199
_NULL_COLUMNS = 5000  # shuffled voxels in one fit


def start_from_means(model: Any, subjects: Iterable[Subject]) -> None:
    """Give the script's `model` the fit of an infinite penalty: each voxel's mean response."""
    for subject in subjects:
        voxels = model.columns[subject.name]
        usable = model.usable[voxels]
        means = torch.from_numpy(subject.train.responses).mean(0).to(model.linear.bias)
        model.linear.weight[voxels][usable] = 0
        model.linear.bias[voxels][usable] = means[usable]


def fit_subject(model: Any, subject: Subject, features: Tensor, args: Namespace) -> Tensor:
    """Fill in one subject's read-out in the script's `model`, and return each voxel's penalty."""
    train = subject.train.readable(features)
    features = features[train.images].to(distributed.device())  # [images, features]
    fit, chosen = fit_voxels(model.tower, features, train, args)

    voxels = model.columns[subject.name]
    usable = model.usable[voxels]
    model.linear.weight[voxels][usable] = fit.weight[usable]
    model.linear.bias[voxels][usable] = fit.bias[usable]

    names = _feature_sets(model.tower)
    counts = [f"{(chosen[usable] == number).sum()} on {name}" for number, name in enumerate(names)]
    alpha = fit.alpha.where(usable, torch.nan)
    log.info(f"{subject.name}: median penalty {alpha.nanmedian():.3g}; voxels: {some(counts)}")
    check_penalties(subject.name, alpha[usable], fit.r2[usable], _alphas(args))
    return alpha.cpu()


def fit_voxels(
    tower: Any, features: Tensor, split: Split, args: Namespace, rows: np.ndarray | None = None
) -> tuple["RidgeFit", Tensor]:
    """The fit to `split`, or to its `rows` (a mask), and the number of each voxel's feature set."""
    responses = torch.from_numpy(split.responses)  # [images, voxels]
    repeats = torch.from_numpy(split.repeats)
    kept = None if rows is None else torch.from_numpy(rows)

    def fit_on(columns: slice) -> RidgeFit:
        return fit_ridge(features[:, columns], responses, _alphas(args), repeats, args.cv, kept)

    all_features, *subsets = _feature_sets(tower).values()
    best = fit_on(all_features)
    chosen = torch.zeros_like(best.bias)
    for number, columns in enumerate(subsets, 1):
        fit = fit_on(columns)
        better = fit.r2 > best.r2  # bool [voxels]
        best.weight[better] = 0
        best.weight[better, columns] = fit.weight[better]
        best.bias[better] = fit.bias[better]
        best.alpha[better] = fit.alpha[better]
        best.errors[:, better] = fit.errors[:, better]
        best.r2[better] = fit.r2[better]
        chosen[better] = number
    return best, chosen


def _alphas(args: Namespace) -> list[float]:
    return sorted(set(args.alphas or np.logspace(-2, 4, 13)))


def _feature_sets(tower: Any) -> dict[str, slice]:
    """With --layers, cross-validation also picks each voxel's features. One penalty for all of them
    could not switch off a kind that is of no use."""
    sets = {"all features": slice(None)}
    if tower.embedding_width < tower.width:
        sets["the embedding alone"] = slice(tower.embedding_width)
        sets["the layers alone"] = slice(tower.embedding_width, None)
    return sets


def check_penalties(subject: str, chosen: Tensor, r2: Tensor, alphas: list[float]) -> None:
    """Warn if many voxels chose a penalty at an end of `alphas`."""
    predictable = r2 > 0.01
    if predictable.any():  # a voxel of pure noise is right to take the largest penalty
        chosen = chosen[predictable]
    for end, alpha in (("smallest", alphas[0]), ("largest", alphas[-1])):
        count = int((chosen == alpha).sum())
        if len(alphas) > 1 and count > 0.05 * len(chosen):
            log.warn(
                f"{subject}: {count} of the {len(chosen)} best predicted voxels take the {end} "
                f"penalty, {alpha:g}. Extend --alphas beyond it."
            )


@dataclass
class RidgeFit:
    weight: Tensor  # [targets, features]
    bias: Tensor  # [targets]
    alpha: Tensor  # [targets], the chosen penalties
    errors: Tensor  # [alphas, targets], cross-validated mean squared errors
    r2: Tensor  # [targets], the cross-validated share of variance explained at the chosen penalty


def fit_ridge(
    x: Tensor,
    y: Tensor,
    alphas: Sequence[float],
    counts: Tensor | None = None,
    cv: str = "auto",
    rows: Tensor | None = None,
) -> RidgeFit:
    """Minimise sum_i counts_i (y_i - w x_i - b)^2 + alpha |w|^2 for each column of `y`.

    `cv` is "loo", the exact leave-one-out error, or "gcv", which gives every row the mean leverage
    and so needs no pass over the data for each penalty. "auto" takes "gcv" given at least ten rows
    a feature, where leverages are small and the two hardly differ.

    The work is done on the device and in the precision of `x`. `y` may stay on the CPU, and a
    column with NaN affects no other. All ranks call this with the same data, and share the columns.
    The mask `rows` limits the fit to some rows, without a copy of all their targets.
    """
    counts = torch.ones(len(x)) if counts is None else counts
    if rows is not None:
        kept = rows.nonzero()[:, 0]
        x, counts = x[kept], counts[kept]
    if cv == "auto":
        cv = "gcv" if len(x) >= 10 * x.shape[1] else "loo"
    targets = y.shape[1]
    weight = x.new_zeros(targets, x.shape[1])
    bias = x.new_zeros(targets)
    errors = x.new_zeros(len(alphas), targets)
    variance = x.new_zeros(targets)

    # Each rank solves its own chunks of targets, and a sum over the ranks joins them.
    with _without_tf32():
        design = _Design(x, counts.to(x.device), alphas)
        width = max(1, _CHUNK // len(x))
        starts = range(0, targets, width)
        for start in starts[distributed.rank() :: distributed.world_size()]:
            part = slice(start, start + width)
            chunk = y[:, part] if rows is None else y[:, part].index_select(0, kept)
            solution = design.solve(chunk.to(x), cv)
            weight[part], bias[part], errors[:, part], variance[part] = solution
    weight, bias, errors, variance = map(distributed.all_sum, (weight, bias, errors, variance))

    lowest, choice = errors.min(0)
    alpha = design.alphas[choice].where(lowest.isfinite(), torch.nan)
    return RidgeFit(weight, bias, alpha, errors, 1 - lowest / variance)


class _Design:
    """What depends on the features alone. That is found in float64, from the smaller of the two
    Gram matrices, so there may be more features than rows."""

    def __init__(self, features: Tensor, counts: Tensor, alphas: Sequence[float]) -> None:
        counts = counts.double()
        shares = counts / counts.sum()  # [rows]
        scale = counts.sqrt()[:, None]  # [rows, 1]
        mean = shares @ features.double()  # [features]
        x = (features - mean).mul_(scale)  # centred and weighted, [rows, features]

        tall = len(x) > x.shape[1]
        values, vectors = torch.linalg.eigh(x.T @ x if tall else x @ x.T)
        kept = values > 1e-12 * values[-1].clamp(min=1e-12)
        values, vectors = values[kept], vectors[:, kept]
        basis = x @ (vectors / values.sqrt()) if tall else vectors  # orthonormal, [rows, rank]
        to_weights = vectors * values.sqrt() if tall else x.T @ basis  # [features, rank]

        # Residuals and leverages are built from what each penalty leaves unfitted. Subtracting a
        # near-perfect fit instead would leave only rounding errors.
        penalties = x.new_tensor(alphas)[:, None]
        unfitted = penalties / (values + penalties)  # [alphas, rank]
        self.spans_all = len(values) >= len(x) - 1  # then no target lies outside the basis
        squares = basis.square()
        outside = 0 if self.spans_all else (1 - shares - squares.sum(1)).clamp(min=0)
        self.slack = (outside + unfitted @ squares.T).to(features)  # 1 - leverage, [alphas, rows]
        self.alphas = penalties[:, 0].to(features)
        self.unfitted = unfitted.to(features)
        self.values = values.to(features)
        self.basis = basis.to(features)
        self.to_weights = to_weights.to(features)
        self.shares = shares.to(features)
        self.scale = scale.to(features)
        self.mean = mean.to(features)

    def solve(self, y: Tensor, cv: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Weights, biases, each penalty's errors, and the variances, for some targets."""
        mean = self.shares @ y
        y = (y - mean).mul_(self.scale)  # centred and weighted, [rows, targets]
        total = y.square().sum(0)
        inside = self.basis.T @ y  # the targets' coordinates in the basis, [rank, targets]

        if cv == "gcv":
            squares = inside.square()
            outside = 0 if self.spans_all else (total - squares.sum(0)).clamp(min=0)
            residual_squares = outside + self.unfitted.square() @ squares  # [alphas, targets]
            errors = residual_squares / self.slack.mean(1)[:, None] ** 2
        else:
            rest = torch.zeros_like(y) if self.spans_all else y - self.basis @ inside
            errors = y.new_empty(len(self.alphas), y.shape[1])
            for row, (unfitted, slack) in enumerate(zip(self.unfitted, self.slack, strict=True)):
                residuals = torch.addmm(rest, self.basis, unfitted[:, None] * inside)
                errors[row] = slack**-2 @ residuals.square_()
        errors /= len(y)

        alpha = self.alphas[errors.argmin(0)]  # [targets]
        shrunk = inside / (self.values[:, None] + alpha)  # [rank, targets]
        weight = (self.to_weights @ shrunk).T  # [targets, features]
        bias = mean - weight @ self.mean
        return weight, bias, errors, total / len(y)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 has three digits, and neighbouring penalties often differ in the fourth."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


# -------------------------------------------- predictions from fits that never saw the stimuli


class _FoldPredictions:
    """Stands for a tensor [stimuli, voxels]. It computes the columns that are asked for, since
    the whole would take as much memory as the responses."""

    def __init__(
        self, tower: Any, features: Tensor, split: Split, usable: Tensor, args: Namespace
    ) -> None:
        assert split.folds is not None
        self.features = features
        self.usable = usable
        self.fits = []  # each fold's rows, their features, and the fit to the others
        for fold in np.unique(split.folds):
            inside = split.folds == fold
            others = split.apart_from(inside)
            refuse_if(not others.any(), "--folds: the gaps leave nothing to fit on. Take more.")
            fit, _ = fit_voxels(tower, features, split, args, others)
            rows = torch.from_numpy(np.flatnonzero(inside)).to(features.device)
            self.fits.append((rows, features[rows], fit))

    def __getitem__(self, index: Any) -> Tensor:
        rows, voxels = index
        usable = self.usable[voxels]
        predicted = self.features.new_empty(len(self.features), len(usable))
        for inside, features, fit in self.fits:
            predicted.index_copy_(
                0, inside, F.linear(features, fit.weight[voxels], fit.bias[voxels])
            )
        predicted[:, ~usable] = torch.nan
        return predicted[rows]


def cross_validate(model: Any, subject: Subject, features: Tensor, args: Namespace) -> None:
    """If the subject has folds, fit ridge regression without each, its penalties included."""
    split = subject.val.readable(features)
    if split.folds is None:
        return
    features = features[split.images].to(model.usable.device)
    _check_linear(model, subject.name, features[:4])
    usable = model.usable[model.columns[subject.name]]
    log.info(f"{subject.name}: fitting {len(set(split.folds))} folds")
    subject.cross_validated = _FoldPredictions(model.tower, features, split, usable, args)
    subject.null_r = _refitted_null(model.tower, features, split, args)


def _refitted_null(tower: Any, features: Tensor, split: Split, args: Namespace) -> np.ndarray:
    """[refits, voxels], the r of the whole procedure when the responses are `shuffled`."""
    voxels = some_columns(split.responses)
    size = np.clip(20 * split.usable().sum(), 2000, _NULL_COLUMNS)  # 20 resolve p = 0.05 / voxels
    refits = _REFITS if len(features) < _FEW_STIMULI else size // len(voxels)
    responses = split.responses[:, voxels]

    rng = np.random.default_rng(0)
    runs = split.groups if split.is_centred else None
    together = _NULL_COLUMNS // len(voxels)  # side by side, they share each fold's decomposition
    null = []
    for done in range(0, refits, together):
        copies = min(together, refits - done)
        shuffled = np.hstack([responses[split.shuffled(rng, runs)] for _ in range(copies)])
        usable = features.new_ones(shuffled.shape[1], dtype=torch.bool)
        noise = replace(split, responses=shuffled)
        predicted = _FoldPredictions(tower, features, noise, usable, args)
        null.append(score_voxels(predicted, torch.from_numpy(shuffled), None, split.strata)["r"])
    return np.concatenate(null).reshape(refits, len(voxels))


def null_of_mean_r(subjects: list[Subject]) -> np.ndarray | None:
    """The mean r over all voxels in each shuffled refit, if every subject has enough of those."""
    means = []
    for subject in subjects:
        if subject.null_r is None or len(subject.null_r) < _REFITS:
            return None
        means.append(subject.null_r[:_REFITS].mean(1))
    return np.average(means, axis=0, weights=[each.val.usable().sum() for each in subjects])


def _check_linear(model: Any, subject: str, features: Tensor) -> None:
    """The folds' fits stand in for the model, which an edit may have made another."""
    linear = model.linear(features).detach()[:, model.columns[subject]]
    problem = "--folds scores the linear layer alone, but Encoder.forward computes something else"
    refuse_if(not responds_with(model, subject, features, linear), problem)


def held_out(model: Any, subject: Subject, features: Tensor) -> Responses:
    """[stimuli, voxels], for the readable rows of the scored set. With folds, call
    `cross_validate` first: the model itself has been fitted on those stimuli."""
    if subject.cross_validated is not None:
        return subject.cross_validated
    return model.respond(subject.name, features[subject.val.readable(features).images])
