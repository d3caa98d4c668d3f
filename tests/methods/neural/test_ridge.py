"""Ridge regression, against reference values, its definition and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeCV

from common.methods.neural import ridge
from tests.helpers import vector
from tests.methods.neural.helpers import double, near

ALPHAS = [0.01, 0.1, 1.0, 10.0, 100.0]


@pytest.mark.parametrize("name", ["ridge_fixed", "ridge_loo", "ridge_repeat_weighted"])
def test_ridge_reference(name):
    inputs, expected, tolerance = vector("neural", name)
    counts = double(inputs["repeats"]) if "repeats" in inputs else None
    alphas = inputs.get("alphas") or [inputs["alpha"]]
    fit = ridge.fit_ridge(double(inputs["X"]), double(inputs["Y"]), alphas, counts)
    for key, values in expected.items():
        found = fit.errors.T if key == "loo_mse" else getattr(fit, key)
        assert found.numpy() == near(values, tolerance)


def problem(rows, features, targets=12):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, features)) / features**0.5 + 1
    x[:, -1] = x[:, 0]  # so that it is never of full rank
    noise = rng.normal(size=(rows, targets)) * np.geomspace(0.05, 5, targets)
    return x, x @ rng.normal(size=(features, targets)) + noise + 7, rng.integers(1, 4, rows)


@pytest.mark.parametrize("shape", [(200, 8), (31, 30), (30, 31), (25, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ridge_matches_scikit_learn(shape, dtype, monkeypatch):
    monkeypatch.setattr(ridge, "_CHUNK", 5 * shape[0])
    x, y, counts = problem(*shape)
    theirs = RidgeCV(ALPHAS, alpha_per_target=True).fit(x, y, sample_weight=counts)
    fit = ridge.fit_ridge(double(x).to(dtype), double(y), ALPHAS, torch.tensor(counts), "loo")
    tolerance = {"abs": 1e-3 if dtype == torch.float32 else 1e-8}
    assert fit.alpha.numpy() == pytest.approx(theirs.alpha_)
    assert fit.weight.numpy() == near(theirs.coef_, tolerance)
    assert fit.bias.numpy() == near(theirs.intercept_, tolerance)


@pytest.mark.parametrize("shape", [(200, 8), (25, 300)])
def test_generalised_cross_validation_matches_its_definition(shape):
    x, y, _ = problem(*shape)
    fit = ridge.fit_ridge(double(x), double(y), ALPHAS, cv="gcv")
    for alpha, errors in zip(ALPHAS, fit.errors.T, strict=True):
        hat = Ridge(alpha).fit(x, np.eye(len(x))).predict(x)
        plain = ((y - hat @ y) ** 2).mean(0) / (1 - hat.trace() / len(x)) ** 2
        assert errors.numpy() == pytest.approx(plain, rel=1e-6)


def test_a_nan_target_spoils_no_other():
    x, y, _ = problem(40, 5)
    clean = ridge.fit_ridge(double(x), double(y), ALPHAS)
    y[3, 0] = np.nan
    fit = ridge.fit_ridge(double(x), double(y), ALPHAS)
    assert fit.weight[0].isnan().all() and fit.alpha[0].isnan()
    assert torch.equal(fit.weight[1:], clean.weight[1:])
