"""Ridge regression with a cross-validated penalty for each target, from one decomposition.

Generalised cross-validation: Golub, Heath and Wahba, Technometrics 21:215, 1979.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from common import distributed

_CHUNK = 2**23  # target values in the work space at a time


@dataclass
class RidgeFit:
    weight: Tensor  # [targets, features]
    bias: Tensor  # [targets]
    alpha: Tensor  # [targets], the chosen penalties
    errors: Tensor  # [alphas, targets], cross-validated mean squared errors
    r2: Tensor  # [targets], the cross-validated share of variance explained at the chosen penalty


def fit_ridge(
    x: Tensor, y: Tensor, alphas: Sequence[float], counts: Tensor | None = None, cv: str = "auto"
) -> RidgeFit:
    """Minimise sum_i counts_i (y_i - w x_i - b)^2 + alpha |w|^2 for each column of `y`.

    `cv` is "loo", the exact leave-one-out error, or "gcv", which gives every row the mean leverage
    and so needs no pass over the data for each penalty. "auto" takes "gcv" from ten rows a feature
    on, where leverages are small and the two hardly differ.

    The work is done on the device and in the precision of `x`. `y` may stay on the CPU, and a
    column with NaN affects no other. All ranks call this with the same data, and share the columns.
    """
    if cv == "auto":
        cv = "gcv" if len(x) >= 10 * x.shape[1] else "loo"
    counts = torch.ones(len(x)) if counts is None else counts
    weight, errors = x.new_zeros(y.shape[1], x.shape[1]), x.new_zeros(len(alphas), y.shape[1])
    bias, variance = x.new_zeros(y.shape[1]), x.new_zeros(y.shape[1])
    with _without_tf32():
        design = _Design(x, counts.to(x.device), alphas)
        width = max(1, _CHUNK // len(x))
        for start in range(0, y.shape[1], width)[distributed.rank() :: distributed.world_size()]:
            part = slice(start, start + width)
            solution = design.solve(y[:, part].to(x), cv)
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
        shares, scale = counts / counts.sum(), counts.sqrt()[:, None]
        mean = shares @ features.double()
        x = (features - mean).mul_(scale)
        tall = len(x) > x.shape[1]
        values, vectors = torch.linalg.eigh(x.T @ x if tall else x @ x.T)
        kept = values > 1e-12 * values[-1].clamp(min=1e-12)
        values, vectors = values[kept], vectors[:, kept]
        basis = x @ (vectors / values.sqrt()) if tall else vectors  # orthonormal, [rows, rank]
        to_weights = vectors * values.sqrt() if tall else x.T @ basis

        # Residuals and leverages are built from what each penalty leaves unfitted. Subtracting a
        # near-perfect fit instead would leave only rounding errors.
        penalties = x.new_tensor(alphas)[:, None]
        unfitted = penalties / (values + penalties)  # [alphas, rank]
        self.spans_all = len(values) >= len(x) - 1
        squares = basis.square()
        outside = 0 if self.spans_all else (1 - shares - squares.sum(1)).clamp(min=0)
        self.slack = (outside + unfitted @ squares.T).to(features)  # 1 - leverage, [alphas, rows]
        self.unfitted, self.alphas = unfitted.to(features), penalties[:, 0].to(features)
        self.basis, self.to_weights = basis.to(features), to_weights.to(features)
        self.values, self.mean = values.to(features), mean.to(features)
        self.shares, self.scale = shares.to(features), scale.to(features)

    def solve(self, y: Tensor, cv: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Weights, biases, each penalty's errors, and the variances, for some targets."""
        mean = self.shares @ y
        y = (y - mean).mul_(self.scale)
        total = y.square().sum(0)
        inside = self.basis.T @ y
        if cv == "gcv":
            squares = inside.square()
            outside = 0 if self.spans_all else (total - squares.sum(0)).clamp(min=0)
            errors = (outside + self.unfitted.square() @ squares) / self.slack.mean(1)[:, None] ** 2
        else:
            rest = torch.zeros_like(y) if self.spans_all else y - self.basis @ inside
            errors = y.new_empty(len(self.alphas), y.shape[1])
            for row, (unfitted, slack) in enumerate(zip(self.unfitted, self.slack, strict=True)):
                residuals = torch.addmm(rest, self.basis, unfitted[:, None] * inside)
                errors[row] = slack**-2 @ residuals.square_()
        errors /= len(y)
        alpha = self.alphas[errors.argmin(0)]
        weight = (self.to_weights @ (inside / (self.values[:, None] + alpha))).T
        return weight, mean - weight @ self.mean, errors, total / len(y)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 has three digits, and neighbouring penalties often differ in the fourth."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
