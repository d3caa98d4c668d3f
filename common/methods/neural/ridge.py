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
from common.methods.neural.data import Split, Subject, some_columns, usable
from common.methods.neural.scores import score_voxels, significance

_ALPHAS = np.logspace(-2, 4, 13)
_CHUNK = 2**22  # target values in the work space at a time
_PILES = 10  # sums are kept for each fold, but more folds share so many piles, to bound the memory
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

    def predict(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class Ridge:
    """Minimises sum_i repeats_i (y_i - w x_i - b)^2 + alpha |w|^2, for each column y of `targets`.

    --cv is "loo", the exact leave-one-out error, or "gcv", which gives every row the mean leverage
    and so needs only sums over the rows. "auto" takes "gcv" given at least ten rows a feature,
    where leverages are small and the two hardly differ.

    The work is done on the device and in the precision of `x`. The targets stay on the CPU, and a
    column with NaN affects no other. All ranks call this with the same data, and share the columns.
    """

    def __init__(self, x: Tensor, targets: list[np.ndarray], split: Split, args: Namespace) -> None:
        self.alphas, self.cv = sorted(set(args.alphas or _ALPHAS)), args.cv
        self.origin = x.mean(0)  # sums about the means lose no digits to a large offset
        self.x, self.counts = x - self.origin, torch.from_numpy(split.repeats).to(x)
        width = max(1, _CHUNK // len(x))
        self.blocks = [block for y in targets for block in torch.from_numpy(y).split(width, dim=1)]
        self.piles = np.zeros(len(x), int) if split.folds is None else split.folds % _PILES
        self._kept: dict[int, tuple[Tensor, dict]] = {}  # a block's means, and each pile's sums

    def fit(self, rows: np.ndarray | None = None) -> RidgeFit:
        """To all rows, or to those of this mask."""
        rows = np.ones(len(self.x), bool) if rows is None else rows
        x, ends = self.x[rows], np.cumsum([0, *(y.shape[1] for y in self.blocks)])
        is_gcv = len(x) >= 10 * x.shape[1] if self.cv == "auto" else self.cv == "gcv"
        weight, errors = x.new_zeros(ends[-1], x.shape[1]), x.new_zeros(ends[-1], len(self.alphas))
        bias, variance = x.new_zeros(2, ends[-1])

        solve = _solver(x, self.counts[rows], self.alphas, is_gcv)
        for block in range(len(self.blocks))[distributed.rank() :: distributed.world_size()]:
            part = slice(ends[block], ends[block + 1])
            given = self._sums(block, rows) if is_gcv else [self.blocks[block][rows].to(x)]
            weight[part], bias[part], errors[part], variance[part] = solve(*given)
        weight, bias, errors, variance = map(distributed.all_sum, (weight, bias, errors, variance))

        lowest, choice = errors.min(1)
        alpha = x.new_tensor(self.alphas)[choice].where(lowest.isfinite(), torch.nan)
        return RidgeFit(weight, bias - weight @ self.origin, alpha, errors, 1 - lowest / variance)

    def _sums(self, block: int, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """A block's means, and the weighted sums of y, y^2 and x y over `rows`, with y less those
        means. Each pile of rows is read once. Only a pile that `rows` cut has some read again."""

        def over(some: np.ndarray, mean: Tensor) -> Tensor:
            x, y = self.x[some], self.blocks[block][some].to(mean).sub_(mean)
            weighted = y * self.counts[some, None]
            return torch.vstack([weighted.sum(0), y.mul_(weighted).sum(0), x.T @ weighted])

        if block not in self._kept:
            mean = self.blocks[block].to(self.x).mean(0)
            self._kept[block] = mean, {n: over(self.piles == n, mean) for n in set(self.piles)}
        mean, sums = self._kept[block]
        piles = np.unique(self.piles[rows])
        return mean, sum(sums[n] for n in piles) - over(np.isin(self.piles, piles) & ~rows, mean)


def _solver(features: Tensor, counts: Tensor, alphas: Sequence[float], is_gcv: bool) -> Callable:
    """Does the work that depends on the features alone. That is in float64, and from the smaller of
    the two Gram matrices. What it returns solves for some targets, from their sums or rows."""
    shares = counts.double() / counts.double().sum()  # [rows]
    scale = counts.double().sqrt()[:, None]  # [rows, 1]
    centre = shares @ features.double()  # [features]
    x = (features - centre).mul_(scale)  # centred and weighted, [rows, features]

    tall = len(x) > x.shape[1]
    values, vectors = torch.linalg.eigh(x.T @ x if tall else x @ x.T)
    kept = values > 1e-12 * values[-1].clamp(min=1e-12)
    values, vectors = values[kept], vectors[:, kept]
    to_weights = (vectors * values.sqrt() if tall else x.T @ vectors).to(features)

    # Residuals and leverages are built from what each penalty leaves unfitted. Subtracting a
    # near-perfect fit instead would leave only rounding errors.
    penalties = x.new_tensor(alphas)[:, None]
    unfitted = (penalties / (values + penalties)).to(features)  # [alphas, rank]
    spare = max(0, len(x) - 1 - len(values))  # the dimensions of a target outside the basis

    def solution(mean: Tensor, total: Tensor, inside: Tensor, errors: Tensor) -> tuple[Tensor, ...]:
        """Weights, biases, each penalty's errors, and the variances, for some targets.
        `inside` [rank, targets] has their coordinates in the basis."""
        shrunk = inside / (values + penalties).to(mean)[errors.argmin(0)].T
        weight = (to_weights @ shrunk).T  # [targets, features]
        return weight, mean - weight @ centre.to(mean), errors.T / len(x), total / len(x)

    def from_sums(offset: Tensor, sums: Tensor) -> tuple[Tensor, ...]:
        mean = sums[0] / counts.sum()
        total, products = sums[1] - mean * sums[0], sums[2:].addr(centre.to(sums), -sums[0])
        inside = to_weights.T @ products / values.to(sums)[:, None]
        beyond = (total - inside.square().sum(0)).clamp(min=0) if spare else 0
        slack = (spare + unfitted.sum(1, keepdim=True)) / len(x)  # 1 - the mean leverage
        errors = (beyond + unfitted.square() @ inside.square()) / slack**2
        return solution(offset + mean, total, inside, errors)

    if is_gcv:
        return from_sums
    basis = x @ (vectors / values.sqrt()) if tall else vectors  # orthonormal, [rows, rank]
    outside = (1 - shares - basis.square().sum(1)).clamp(min=0) if spare else 0
    slack = (outside + unfitted.double() @ basis.square().T).to(features)  # 1 - leverage
    basis = basis.to(features)

    def from_rows(y: Tensor) -> tuple[Tensor, ...]:
        mean = shares.to(y) @ y
        y = (y - mean).mul_(scale.to(y))  # centred and weighted, [rows, targets]
        inside = basis.T @ y
        rest = y - basis @ inside if spare else torch.zeros_like(y)
        errors = y.new_empty(len(alphas), y.shape[1])
        for row, share in enumerate(unfitted):
            errors[row] = slack[row] ** -2 @ rest.addmm(basis * share, inside).square_()
        return solution(mean, y.square().sum(0), inside, errors)

    return from_rows


def _parts(tower: Any, args: Namespace) -> tuple[list[slice], float]:
    """The features of each fit, and a factor on them. A blend has the embedding and each layer, at
    length 1. Otherwise a voxel picks both, the embedding or the layers: one penalty for all of them
    could not switch off a kind that is of no use."""
    if not tower.layers:
        return [slice(None)], 1
    ends = np.cumsum([0, *tower.widths]).tolist()
    if args.blend:
        return list(map(slice, ends, ends[1:])), len(tower.widths) ** 0.5
    return [slice(None), slice(ends[1]), slice(ends[1], None)], 1


def _shares(fits: list[RidgeFit], args: Namespace) -> Tensor:
    """[parts, voxels]: how much each fit counts for a voxel, by its cross-validated error."""
    errors = torch.stack([fit.errors.amin(1) for fit in fits]).clamp(min=1e-37)
    if args.blend:
        return (-_SHARPNESS * errors.log()).softmax(0)
    return F.one_hot(errors.argmin(0), len(fits)).T.to(errors)


def _score_parts(tower: Any, subject: Subject, predictions: Iterable[Tensor], null: Any) -> None:
    """With folds, `null` has the embedding's r for shuffled responses."""
    for name, predicted in zip(["embedding", *tower.layers], predictions, strict=True):
        subject.layer_r[name] = r = score_voxels(predicted, subject.val)["r"]
        if name == "embedding":
            q = significance(predicted, subject.val, r, null)["q"]
            subject.embedding |= {"r": torch.tensor(r), "q": torch.tensor(q)}


def fit_subject(model: Any, subject: Subject, features: Tensor, args: Namespace) -> None:
    """Fill in the subject's read-out, and note each voxel's penalty."""
    tower, device, train = model.tower, distributed.device(), subject.train.readable(features)
    parts, scale = _parts(tower, args)
    x = features[train.images].to(device)
    fits = [Ridge(scale * x[:, part], [train.responses], train, args).fit() for part in parts]
    voxels = model.columns[subject.name]
    weight, bias = model.linear.weight[voxels].zero_(), model.linear.bias[voxels].zero_()
    for part, fit, share in zip(parts, fits, _shares(fits, args), strict=True):
        weight[:, part].addcmul_(fit.weight, share[:, None], value=scale)
        bias.addcmul_(fit.bias, share)
    is_idle = ~model.usable[voxels]
    weight[is_idle], bias[is_idle] = 0, 0
    if args.blend and tower.layers:
        subject.embedding = {"weight": fits[0].weight.cpu(), "bias": fits[0].bias.cpu()}
    if subject.embedding and subject.val.folds is None:
        scored = (scale * features[subject.val.images, part].to(device) for part in parts)
        _score_parts(tower, subject, map(RidgeFit.predict, fits, scored), None)

    r2, best = torch.stack([fit.r2 for fit in fits]).max(0)  # a blend reports its best part's
    alpha = torch.stack([fit.alpha for fit in fits]).gather(0, best[None])[0]
    chosen = alpha[~is_idle & (r2 > 0.01 + 10 / len(x))]  # noise fits less, and takes any penalty
    alphas = args.alphas or _ALPHAS
    for end, further in ((min(alphas), 0.01), (max(alphas), 100)) if len(alphas) > 1 else ():
        if (count := int((chosen == end).sum())) > 0.05 * len(chosen):
            wider = " ".join(f"{alpha:.3g}" for alpha in sorted([*alphas, end * further]))
            log.warn(f"{count} voxels take the penalty {end:g}, an extreme. Try --alphas {wider}")
    subject.penalties = alpha.masked_fill(is_idle, torch.nan).double().cpu().numpy()


def _shuffled_responses(split: Split) -> np.ndarray:
    """[stimuli, refits, some voxels]. The null is the r that the whole procedure gives these."""
    responses = split.responses[:, some_columns(split.responses)]
    size = np.clip(20 * usable(split.responses).sum(), 2000, _NULL_COLUMNS)  # for p = 0.05 / voxels
    refits = _REFITS if len(responses) < _FEW_STIMULI else size // responses.shape[1]
    rng = np.random.default_rng(0)
    runs = replace(split, folds=None).strata  # responses may leave their fold, but not their run
    return np.stack([responses[split.shuffled(rng, runs)] for _ in range(refits)], axis=1)


def cross_validate(model: Any, subject: Subject, features: Tensor, args: Namespace) -> None:
    """If the subject has folds, predict each from a fit to the others, with all its choices."""
    split, tower = subject.val, model.tower
    if split.folds is None:
        return
    model.read_out(subject.name)  # refuses an edited model, which the folds would not be fits of
    log.info(f"{subject.name}: fitting {len(set(split.folds))} folds")
    columns, scale = _parts(tower, args)
    parts = [scale * features[split.images, each].to(model.usable.device) for each in columns]
    if features.shape[1] > len(split.images):  # a rotation leaves no more columns than rows
        parts = [torch.linalg.qr(x.double().T, "r").R.T.float() for x in parts]
    shuffled = _shuffled_responses(split)
    noise = replace(split, responses=shuffled.reshape(len(shuffled), -1))
    # Side by side, the responses and the null share each fold's decomposition.
    ridges = [Ridge(x, [split.responses, noise.responses], split, args) for x in parts]

    voxels, has_parts = split.responses.shape[1], args.blend and tower.layers
    predicted = torch.empty(len(shuffled), voxels + noise.responses.shape[1])  # the null's follow
    alone = torch.empty(len(parts) if has_parts else 0, *predicted.shape)
    for fold in np.unique(split.folds):
        inside = split.folds == fold
        others = split.apart_from(inside)
        refuse_if(not others.any(), "--folds: the gaps leave nothing to fit on. Take more.")
        fits = [each.fit(others) for each in ridges]
        shares = _shares(fits, args)[:, None]
        for rows in torch.from_numpy(np.flatnonzero(inside)).split(128):  # to keep copies small
            own = torch.stack([fit.predict(x[rows]) for fit, x in zip(fits, parts, strict=True)])
            alone[:, rows] = own[: len(alone)].cpu()
            predicted[rows] = own.mul_(shares).sum(0).cpu()

    subject.cross_validated = predicted[:, :voxels]
    subject.cross_validated[:, ~usable(split.responses)] = torch.nan
    subject.null_r = score_voxels(predicted[:, voxels:], noise)["r"].reshape(shuffled.shape[1:])
    if has_parts:
        null = score_voxels(alone[0, :, voxels:], noise)["r"].reshape(shuffled.shape[1:])
        _score_parts(tower, subject, alone[:, :, :voxels], null)


def null_of_mean_r(subjects: list[Subject]) -> np.ndarray | None:
    """The mean r over all voxels in each shuffled refit, if every subject has enough of those."""
    nulls = [each.null_r for each in subjects if each.null_r is not None]
    if len(nulls) < len(subjects) or min(map(len, nulls)) < _REFITS:
        return None
    weights = [usable(subject.val.responses).sum() for subject in subjects]
    return np.average([null[:_REFITS].mean(1) for null in nulls], axis=0, weights=weights)
