"""Ridge regression with a cross-validated penalty for each target, from one decomposition.

Generalised cross-validation: Golub, Heath and Wahba, Technometrics 21:215, 1979.
`model` is the script's Encoder.
"""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import distributed, log
from common.errors import refuse_if
from common.methods.neural.data import Split, Subject, some_columns
from common.methods.neural.scores import score_voxels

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
    solve = _solver(x, counts.to(x.device), alphas, cv)
    width = max(1, _CHUNK // len(x))
    for start in range(0, targets, width)[distributed.rank() :: distributed.world_size()]:
        part = slice(start, start + width)
        weight[part], bias[part], errors[part], variance[part] = solve(y[:, part][rows].to(x))
    torch.set_float32_matmul_precision(precision)
    weight, bias, errors, variance = map(distributed.all_sum, (weight, bias, errors, variance))

    lowest, choice = errors.min(1)
    alpha = x.new_tensor(alphas)[choice].where(lowest.isfinite(), torch.nan)
    return RidgeFit(weight, bias, alpha, errors, 1 - lowest / variance)


def _solver(features: Tensor, counts: Tensor, alphas: Sequence[float], cv: str) -> Callable:
    """Does the work that depends on the features alone. That is in float64, and from the smaller of
    the two Gram matrices, so there may be more features than rows."""
    shares = counts.double() / counts.sum()  # [rows]
    scale = counts.double().sqrt()[:, None]  # [rows, 1]
    centre = shares @ features.double()  # [features]
    x = (features - centre).mul_(scale)  # centred and weighted, [rows, features]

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
    spans_all = len(values) >= len(x) - 1  # then no target lies outside the basis
    outside = 0 if spans_all else (1 - shares - basis.square().sum(1)).clamp(min=0)
    slack = (outside + unfitted @ basis.square().T).to(features)  # 1 - leverage, [alphas, rows]
    basis, unfitted, to_weights = (each.to(features) for each in (basis, unfitted, to_weights))

    def solve(y: Tensor) -> tuple[Tensor, ...]:
        """Weights, biases, each penalty's errors, and the variances, for some targets."""
        mean = shares.to(y) @ y
        y = (y - mean).mul_(scale.to(y))  # centred and weighted, [rows, targets]
        total = y.square().sum(0)
        inside = basis.T @ y  # the targets' coordinates in the basis, [rank, targets]
        if cv == "gcv":
            beyond = 0 if spans_all else (total - inside.square().sum(0)).clamp(min=0)
            errors = (beyond + unfitted.square() @ inside.square()) / slack.mean(1)[:, None] ** 2
        else:
            rest = torch.zeros_like(y) if spans_all else y - basis @ inside
            errors = y.new_empty(len(alphas), y.shape[1])
            for row, share in enumerate(unfitted):
                residuals = rest.addmm(basis, share[:, None] * inside)
                errors[row] = slack[row] ** -2 @ residuals.square_()
        shrunk = inside / (values + penalties).to(y)[errors.argmin(0)].T  # [rank, targets]
        weight = (to_weights @ shrunk).T  # [targets, features]
        return weight, mean - weight @ centre.to(y), errors.T / len(y), total / len(y)

    return solve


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


def fit_subject(model: Any, subject: Subject, features: Tensor, args: Namespace) -> None:
    """Fill in the subject's read-out, and note each voxel's penalty."""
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
    subject.penalties = fit.alpha.where(usable, torch.nan).double().cpu().numpy()


# ------------------------------------ --folds: predictions from fits that never saw the stimuli


def _predict_folds(tower: Any, features: Tensor, split: Split, args: Namespace) -> Tensor:
    """[stimuli, voxels] on the CPU: each fold's rows, from a fit to the other folds."""
    predicted = torch.empty(split.responses.shape)
    for fold in np.unique(np.asarray(split.folds)):
        inside = split.folds == fold
        others = np.flatnonzero(split.apart_from(inside))
        refuse_if(not len(others), "--folds: the gaps leave nothing to fit on. Take more.")
        fit = _fit_voxels(tower, features, split, others, args)
        predicted[inside] = F.linear(features[inside], fit.weight, fit.bias).cpu()
    return predicted


def cross_validate(model: Any, subject: Subject, features: Tensor, args: Namespace) -> None:
    """If the subject has folds, fit ridge regression without each, its penalties included."""
    split = subject.val
    if split.folds is None:
        return
    model.read_out(subject.name)  # refuses an edited model, which the folds would not be fits of
    log.info(f"{subject.name}: fitting {len(set(split.folds))} folds")
    features = features[split.images].to(model.usable.device)
    subject.cross_validated = _predict_folds(model.tower, features, split, args)

    # The null is the r of the whole procedure when the responses are shuffled.
    voxels = some_columns(split.responses)
    size = np.clip(20 * split.usable().sum(), 2000, _NULL_COLUMNS)  # 20 resolve p = 0.05 / voxels
    refits = _REFITS if len(features) < _FEW_STIMULI else size // len(voxels)
    responses = split.responses[:, voxels]
    rng = np.random.default_rng(0)
    runs = replace(split, folds=None).strata  # responses may leave their fold, but not their run
    together = _NULL_COLUMNS // len(voxels)  # side by side, they share each fold's decomposition
    null = []
    for done in range(0, refits, together):
        copies = min(together, refits - done)
        shuffled = np.hstack([responses[split.shuffled(rng, runs)] for _ in range(copies)])
        noise = replace(split, responses=shuffled)
        null.append(score_voxels(_predict_folds(model.tower, features, noise, args), noise)["r"])
    subject.null_r = np.concatenate(null).reshape(refits, len(voxels))


def null_of_mean_r(subjects: list[Subject]) -> np.ndarray | None:
    """The mean r over all voxels in each shuffled refit, if every subject has enough of those."""
    nulls = [each.null_r for each in subjects if each.null_r is not None]
    if len(nulls) < len(subjects) or min(map(len, nulls)) < _REFITS:
        return None
    weights = [subject.val.usable().sum() for subject in subjects]
    return np.average([null[:_REFITS].mean(1) for null in nulls], axis=0, weights=weights)
