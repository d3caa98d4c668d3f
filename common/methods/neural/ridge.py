"""Ridge regression with a cross-validated penalty for each target, from one decomposition.

Generalised cross-validation: Golub, Heath and Wahba, Technometrics 21:215, 1979.
`model` is the script's Encoder.
"""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import distributed, log
from common.errors import refuse_if
from common.methods.neural.model import check_linear
from common.methods.neural.scores import score_voxels
from common.methods.neural.splitting import Split, Subject, some_columns

_ALPHAS = np.logspace(-2, 4, 13)
_CHUNK = 2**23  # target values in the work space at a time
_FEW_STIMULI = 50  # a smaller study is quick enough to fit so often that its mean r has a test too
_REFITS = 199
_NULL_COLUMNS = 5000  # shuffled voxels in one fit


@dataclass
class RidgeFit:
    weight: Tensor  # [targets, features]
    bias: Tensor  # [targets]
    alpha: Tensor  # [targets], the chosen penalties
    errors: Tensor  # [targets, alphas], cross-validated mean squared errors
    r2: Tensor  # [targets], the cross-validated share of variance explained at the chosen penalty


def fit_ridge(
    x: Tensor,
    y: Tensor,
    alphas: Sequence[float],
    counts: Tensor | None = None,
    cv: str = "auto",
    rows: np.ndarray | slice = slice(None),
) -> RidgeFit:
    """Minimise sum_i counts_i (y_i - w x_i - b)^2 + alpha |w|^2 over `rows`, for each column of y.

    `cv` is "loo", the exact leave-one-out error, or "gcv", which gives every row the mean leverage
    and so needs no pass over the data for each penalty. "auto" takes "gcv" given at least ten rows
    a feature, where leverages are small and the two hardly differ.

    The work is done on the device and in the precision of `x`. `y` may stay on the CPU, and a
    column with NaN affects no other. All ranks call this with the same data, and share the columns.
    """
    counts = torch.ones(len(x)) if counts is None else counts
    x, counts = x[rows], counts[rows]
    if cv == "auto":
        cv = "gcv" if len(x) >= 10 * x.shape[1] else "loo"
    targets = y.shape[1]
    weight, errors = x.new_zeros(targets, x.shape[1]), x.new_zeros(targets, len(alphas))
    bias, variance = x.new_zeros(targets), x.new_zeros(targets)

    # TF32 has three digits, and neighbouring penalties often differ in the fourth.
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    design = _Design(x, counts.to(x.device), alphas)
    width = max(1, _CHUNK // len(x))
    for start in range(0, targets, width)[distributed.rank() :: distributed.world_size()]:
        part = slice(start, start + width)
        solution = design.solve(y[:, part][rows].to(x), cv)
        weight[part], bias[part], errors[part], variance[part] = solution
    torch.set_float32_matmul_precision(precision)
    weight, bias, errors, variance = map(distributed.all_sum, (weight, bias, errors, variance))

    lowest, choice = errors.min(1)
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
        return weight, bias, errors.T, total / len(y)


def _fit_voxels(tower: Any, features: Tensor, split: Split, rows: Any, args: Namespace) -> RidgeFit:
    """With --layers, cross-validation also picks each voxel's features: the embedding, the layers
    or both. One penalty for all of them could not switch off a kind that is of no use."""
    responses, repeats = torch.from_numpy(split.responses), torch.from_numpy(split.repeats)
    alphas = sorted(set(args.alphas or _ALPHAS))
    best = fit_ridge(features, responses, alphas, repeats, args.cv, rows)
    border = tower.embedding_width
    for columns in (slice(border), slice(border, None)) if border < tower.width else ():
        fit = fit_ridge(features[:, columns], responses, alphas, repeats, args.cv, rows)
        better = fit.r2 > best.r2  # bool [voxels]
        best.weight[better] = 0
        best.weight[better, columns] = fit.weight[better]
        for name in ("bias", "alpha", "errors", "r2"):
            getattr(best, name)[better] = getattr(fit, name)[better]
    return best


def start_from_means(model: Any, subject: Subject) -> None:
    """The fit of an infinite penalty: each voxel's mean response."""
    voxels = model.columns[subject.name]
    means = torch.from_numpy(subject.train.responses).mean(0).to(model.linear.bias)
    model.linear.weight[voxels] = 0
    model.linear.bias[voxels] = means.where(model.usable[voxels], 0)


def fit_subject(model: Any, subject: Subject, features: Tensor, args: Namespace) -> Tensor:
    """Fill in the subject's read-out, and return each voxel's penalty."""
    train = subject.train.readable(features)
    features = features[train.images].to(distributed.device())
    fit = _fit_voxels(model.tower, features, train, slice(None), args)
    voxels = model.columns[subject.name]
    usable = model.usable[voxels]
    model.linear.weight[voxels][usable] = fit.weight[usable]
    model.linear.bias[voxels][usable] = fit.bias[usable]

    alphas = args.alphas or _ALPHAS
    chosen = fit.alpha[usable & (fit.r2 > 0.01)]  # pure noise is right to take the largest penalty
    for end in (min(alphas), max(alphas)) if len(alphas) > 1 else ():
        if (count := int((chosen == end).sum())) > 0.05 * len(chosen):
            share = f"{count} of {subject.name}'s {len(chosen)} predictable voxels"
            log.warn(f"{share} take the penalty {end:g}. Extend --alphas beyond it.")
    return fit.alpha.where(usable, torch.nan).cpu()


# ------------------------------------ --folds: predictions from fits that never saw the stimuli


class _FoldPredictions:
    """Stands for a tensor [stimuli, voxels]. It computes the columns that are asked for, since
    the whole would take as much memory as the responses."""

    def __init__(self, tower: Any, features: Tensor, split: Split, args: Namespace) -> None:
        self.features = features
        self.fits = []  # each fold's rows, and the fit to the others
        for fold in np.unique(np.asarray(split.folds)):
            inside = split.folds == fold
            others = np.flatnonzero(split.apart_from(inside))
            refuse_if(not len(others), "--folds: the gaps leave nothing to fit on. Take more.")
            self.fits.append((inside, _fit_voxels(tower, features, split, others, args)))

    def __getitem__(self, index: Any) -> Tensor:
        rows, voxels = index
        predicted = self.features.new_empty(len(self.features), len(self.fits[0][1].bias[voxels]))
        for inside, fit in self.fits:
            weight, bias = fit.weight[voxels], fit.bias[voxels]
            predicted[inside] = F.linear(self.features[inside], weight, bias)
        return predicted[rows]


def cross_validate(model: Any, subject: Subject, features: Tensor, args: Namespace) -> None:
    """If the subject has folds, fit ridge regression without each, its penalties included."""
    split = subject.val
    if split.folds is None:
        return
    voxels = model.columns[subject.name]
    linear = model.linear.weight.detach()[voxels], model.linear.bias.detach()[voxels]
    problem = "--folds scores the linear layer alone, but Encoder.forward computes something else"
    check_linear(model, subject.name, *linear, problem)
    log.info(f"{subject.name}: fitting {len(set(split.folds))} folds")
    features = features[split.images].to(model.usable.device)
    subject.cross_validated = _FoldPredictions(model.tower, features, split, args)
    subject.null_r = _refitted_null(model.tower, features, split, args)


def _refitted_null(tower: Any, features: Tensor, split: Split, args: Namespace) -> np.ndarray:
    """[refits, voxels], the r of the whole procedure when the responses are shuffled."""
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
        noise = replace(split, responses=shuffled)
        null.append(score_voxels(_FoldPredictions(tower, features, noise, args), noise)["r"])
    return np.concatenate(null).reshape(refits, len(voxels))


def null_of_mean_r(subjects: list[Subject]) -> np.ndarray | None:
    """The mean r over all voxels in each shuffled refit, if every subject has enough of those."""
    means = []
    for subject in subjects:
        if subject.null_r is None or len(subject.null_r) < _REFITS:
            return None
        means.append(subject.null_r[:_REFITS].mean(1))
    return np.average(means, axis=0, weights=[each.val.usable().sum() for each in subjects])
