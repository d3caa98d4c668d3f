"""Ridge regression with a cross-validated penalty for each target, from one decomposition.

Generalised cross-validation: Golub, Heath and Wahba, Technometrics 21:215, 1979.
`model` is the script's Encoder.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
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
_SHARPNESS = 20  # in a blend, a layer with 3.5% more error counts half as much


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
    """Without --blend, cross-validation also picks each voxel's features: the embedding, the layers
    or both. One penalty for all of them could not switch off a kind that is of no use."""
    responses, repeats = torch.from_numpy(split.responses), torch.from_numpy(split.repeats)
    alphas = sorted(set(args.alphas or _ALPHAS))
    best = fit_ridge(features, responses, alphas, repeats, args.cv, rows)
    border = tower.embedding_width
    for columns in (slice(border), slice(border, None)) if tower.layers and not args.blend else ():
        fit = fit_ridge(features[:, columns], responses, alphas, repeats, args.cv, rows)
        better = fit.r2 > best.r2  # bool [voxels]
        best.weight[better] = 0
        best.weight[better, columns] = fit.weight[better]
        for name in ("bias", "alpha", "errors", "r2"):
            getattr(best, name)[better] = getattr(fit, name)[better]
    return best


def _parts(tower: Any, features: Tensor, args: Namespace) -> list[Tensor]:
    """What gets a fit of its own. With --blend, the embedding and each layer, at length 1."""
    if not (args.blend and tower.layers):
        return [features]
    return [part * len(tower.widths) ** 0.5 for part in features.split(tower.widths, dim=1)]


def _predict(fit: RidgeFit, features: Tensor) -> Tensor:
    return F.linear(features, fit.weight, fit.bias)


def _shares(fits: list[RidgeFit]) -> Tensor:
    """[parts, voxels]: how much each fit counts for a voxel, by its cross-validated error."""
    errors = torch.stack([fit.errors.amin(1) for fit in fits]).clamp(min=1e-37)
    return (-_SHARPNESS * errors.log()).softmax(0)


def _score_parts(tower: Any, subject: Subject, predictions: Iterable[Tensor]) -> None:
    for name, predicted in zip(["embedding", *tower.layers], predictions, strict=True):
        subject.layer_r[name] = score_voxels(predicted, subject.val)["r"]


def fit_subject(model: Any, subject: Subject, features: Tensor, args: Namespace) -> RidgeFit:
    """Fill in the subject's read-out, and note each voxel's penalty. Return the first fit."""
    tower, device, train = model.tower, distributed.device(), subject.train.readable(features)
    parts = _parts(tower, features[train.images].to(device), args)
    fits = [_fit_voxels(tower, x, train, slice(None), args) for x in parts]
    shares, voxels = _shares(fits), model.columns[subject.name]
    usable = model.usable[voxels]
    model.linear.bias[voxels][usable] = 0
    weights = model.linear.weight[voxels].split([x.shape[1] for x in parts], dim=1)
    for weight, fit, share in zip(weights, fits, shares, strict=True):
        weight[usable] = fit.weight[usable].mul_(share[usable, None] * len(fits) ** 0.5)
        model.linear.bias[voxels][usable] += (share * fit.bias)[usable]
    if len(fits) > 1 and subject.val.folds is None:
        scored = _parts(tower, features[subject.val.images].to(device), args)
        _score_parts(tower, subject, map(_predict, fits, scored))

    r2, best = torch.stack([fit.r2 for fit in fits]).max(0)  # a blend reports its best part's
    alpha = torch.stack([fit.alpha for fit in fits]).gather(0, best[None])[0]
    alphas = args.alphas or _ALPHAS
    chosen = alpha[usable & (r2 > 0.01)]  # pure noise is right to take the largest penalty
    for end in (min(alphas), max(alphas)) if len(alphas) > 1 else ():
        if (count := int((chosen == end).sum())) > 0.05 * len(chosen):
            share = f"{count} of {subject.name}'s {len(chosen)} predictable voxels"
            log.warn(f"{share} take the penalty {end:g}. Extend --alphas beyond it.")
    subject.penalties = alpha.where(usable, torch.nan).double().cpu().numpy()
    return fits[0]


# ------------------------------------ --folds: predictions from fits that never saw the stimuli


def _predict_folds(tower: Any, parts: list[Tensor], split: Split, args: Namespace) -> list[Tensor]:
    """[stimuli, voxels] on the CPU: each fold's rows, from fits to the other folds. The blend comes
    first and, if there are several parts, each of them follows."""
    predicted = [torch.empty(split.responses.shape) for _ in range(len(parts) + (len(parts) > 1))]
    for fold in np.unique(np.asarray(split.folds)):
        inside = split.folds == fold
        others = np.flatnonzero(split.apart_from(inside))
        refuse_if(not len(others), "--folds: the gaps leave nothing to fit on. Take more.")
        fits = [_fit_voxels(tower, x, split, others, args) for x in parts]
        alone = [_predict(fit, x[inside]) for fit, x in zip(fits, parts, strict=True)]
        blend = (_shares(fits)[:, None] * torch.stack(alone)).sum(0)
        for whole, rows in zip(predicted, [blend, *alone], strict=False):
            whole[inside] = rows.cpu()
    return predicted


def cross_validate(model: Any, subject: Subject, features: Tensor, args: Namespace) -> None:
    """If the subject has folds, fit ridge regression without each, with all its choices."""
    split = subject.val
    if split.folds is None:
        return
    model.read_out(subject.name)  # refuses an edited model, which the folds would not be fits of
    log.info(f"{subject.name}: fitting {len(set(split.folds))} folds")
    parts = _parts(model.tower, features[split.images].to(model.usable.device), args)
    if len(parts) > 1:  # a rotation changes no prediction, and leaves no more columns than rows
        parts = [torch.linalg.qr(x.double().T, "r").R.T.float() for x in parts]
    subject.cross_validated, *alone = _predict_folds(model.tower, parts, split, args)
    subject.cross_validated[:, ~split.usable()] = torch.nan
    if alone:
        _score_parts(model.tower, subject, alone)

    # The null is the r of the whole procedure when the responses are shuffled.
    voxels = some_columns(split.responses)
    size = np.clip(20 * split.usable().sum(), 2000, _NULL_COLUMNS)  # 20 resolve p = 0.05 / voxels
    refits = _REFITS if len(split.images) < _FEW_STIMULI else size // len(voxels)
    responses = split.responses[:, voxels]
    rng = np.random.default_rng(0)
    runs = replace(split, folds=None).strata  # responses may leave their fold, but not their run
    together = _NULL_COLUMNS // len(voxels)  # side by side, they share each fold's decomposition
    null = []
    for done in range(0, refits, together):
        copies = min(together, refits - done)
        shuffled = np.hstack([responses[split.shuffled(rng, runs)] for _ in range(copies)])
        noise = replace(split, responses=shuffled)
        null.append(score_voxels(_predict_folds(model.tower, parts, noise, args)[0], noise)["r"])
    subject.null_r = np.concatenate(null).reshape(refits, len(voxels))


def null_of_mean_r(subjects: list[Subject]) -> np.ndarray | None:
    """The mean r over all voxels in each shuffled refit, if every subject has enough of those."""
    nulls = [each.null_r for each in subjects if each.null_r is not None]
    if len(nulls) < len(subjects) or min(map(len, nulls)) < _REFITS:
        return None
    weights = [subject.val.usable().sum() for subject in subjects]
    return np.average([null[:_REFITS].mean(1) for null in nulls], axis=0, weights=weights)
