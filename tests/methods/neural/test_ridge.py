"""Ridge regression, against reference values, its definition and scikit-learn."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeCV

from common.methods.neural import ridge
from tests.helpers import vector
from tests.methods.neural.helpers import double, near, rows_of

ALPHAS = [0.01, 0.1, 1.0, 10.0, 100.0]


def ridge_of(x, y, alphas, counts=None, cv="auto", folds=None):
    split = rows_of(y, folds)
    split = split if counts is None else replace(split, repeats=np.asarray(counts))
    return ridge.Ridge(x, [split.responses], split, Namespace(alphas=alphas, cv=cv))


def fit_ridge(*arguments, **options):
    return ridge_of(*arguments, **options).fit()


@pytest.mark.parametrize("name", ["ridge_fixed", "ridge_loo", "ridge_repeat_weighted"])
def test_ridge_reference(name):
    inputs, expected, tolerance = vector("neural", name)
    counts = double(inputs["repeats"]) if "repeats" in inputs else None
    alphas = inputs.get("alphas") or [inputs["alpha"]]
    fit = fit_ridge(double(inputs["X"]), double(inputs["Y"]), alphas, counts)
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
    fit = fit_ridge(double(x).to(dtype), double(y), ALPHAS, torch.tensor(counts), "loo")
    tolerance = {"abs": 1e-3 if dtype == torch.float32 else 1e-8}
    assert fit.alpha.numpy() == pytest.approx(theirs.alpha_)
    assert fit.weight.numpy() == near(theirs.coef_, tolerance)
    assert fit.bias.numpy() == near(theirs.intercept_, tolerance)


@pytest.mark.parametrize("shape", [(200, 8), (25, 300)])
def test_generalised_cross_validation_matches_its_definition(shape):
    x, y, _ = problem(*shape)
    fit = fit_ridge(double(x), double(y), ALPHAS, cv="gcv")
    for alpha, errors in zip(ALPHAS, fit.errors.T, strict=True):
        hat = Ridge(alpha).fit(x, np.eye(len(x))).predict(x)
        plain = ((y - hat @ y) ** 2).mean(0) / (1 - hat.trace() / len(x)) ** 2
        assert errors.numpy() == pytest.approx(plain, rel=1e-6)


def plain_fit(x, y, counts, cv):
    """Each penalty's errors from its hat matrix, and the best one's weights, in float64."""
    errors, coefficients = [], []
    for alpha in ALPHAS:
        peer = Ridge(alpha).fit(x, np.eye(len(x)), sample_weight=counts)
        hat = peer.predict(x)
        leverage = hat.diagonal().mean() if cv == "gcv" else hat.diagonal()
        errors.append(counts / (1 - leverage) ** 2 @ (y - hat @ y) ** 2 / len(x))
        coefficients.append(y.T @ np.column_stack([peer.coef_, peer.intercept_]))
    best = np.argmin(errors, axis=0)
    return np.array(errors).T, best, np.array(coefficients)[best, range(len(best))]


@pytest.mark.parametrize("cv", ["gcv", "loo"])
@pytest.mark.parametrize(
    ("shape", "count", "gap"), [((120, 8), 5, 0), ((120, 8), 12, 3), ((30, 50), 3, 1)]
)
def test_a_fold_is_the_plain_fit_to_the_other_rows(shape, count, gap, cv, monkeypatch):
    """With repeats, gaps in time, more folds than piles, and responses far from 0, in float32."""
    monkeypatch.setattr(ridge, "_CHUNK", 5 * shape[0])
    x, y, counts = problem(*shape)
    x, y = double(x).float(), double(y + 1000).float()
    folds = np.arange(len(x)) * count // len(x)
    ours = ridge_of(x, y, ALPHAS, counts, cv, folds)
    for fold in (0, 1, count - 1):
        rows = replace(rows_of(y), gap=gap).apart_from(folds == fold)
        fit = ours.fit(rows)
        plain = (each[rows].double().numpy() for each in (x, y))
        errors, best, coefficients = plain_fit(*plain, counts[rows], cv)
        assert fit.alpha.numpy() == pytest.approx(np.array(ALPHAS)[best])
        np.testing.assert_allclose(fit.errors, errors, rtol=2e-3)
        np.testing.assert_allclose(fit.weight, coefficients[:, :-1], atol=1e-3)
        np.testing.assert_allclose(fit.bias, coefficients[:, -1], atol=2e-3)


@pytest.mark.parametrize("cv", ["gcv", "loo"])
def test_a_nan_target_spoils_no_other(cv):
    x, y, _ = problem(40, 5)
    clean = fit_ridge(double(x), double(y), ALPHAS, cv=cv)
    y[3, 0] = np.nan
    fit = fit_ridge(double(x), double(y), ALPHAS, cv=cv)
    assert fit.weight[0].isnan().all() and fit.alpha[0].isnan()
    assert torch.equal(fit.weight[1:], clean.weight[1:])
