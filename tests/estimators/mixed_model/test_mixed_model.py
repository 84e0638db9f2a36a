"""The mixed model against statsmodels, and the covariances that it learns."""

import numpy as np
import pytest
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

import mrmtl_cvx as mr


def draw(covariance, n, rows, seed=0):
    """A table, its targets, and each task's slopes with its intercept last."""
    rng = np.random.default_rng(seed)
    weights = rng.multivariate_normal(np.linspace(1, 2, len(covariance)), covariance, n)
    task, X = np.repeat(np.arange(n), rows), rng.normal(size=(n * rows, len(covariance) - 1))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = (X * weights[task, :-1]).sum(axis=1) + weights[task, -1] + rng.normal(size=len(task))
    return np.c_[task, X], y, weights


def fit(X, y, metric):
    """At these settings the problem is the mixed model itself."""
    n = len(np.unique(X[:, 0]))
    model = mr.MRMTLRegressor(0, metric=metric, C=2, gamma=1 / n, gamma0=np.inf).fit(X, y)
    root = model.scaling_.scale[0] * model.scaling_.basis[0]
    return np.c_[model.coef_, model.intercept_], root @ root.T


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["diagonal", "full"])
def test_matches_statsmodels(metric):
    X, y, _ = draw([[0.5, 0.3, 0], [0.3, 0.4, -0.2], [0, -0.2, 1]], n=80, rows=12)
    design = np.c_[X[:, 1:], np.ones(len(y))]
    free = MixedLMParams.from_components(np.ones(3), np.eye(3)) if metric == "diagonal" else None
    reference = MixedLM(y, design, X[:, 0], design).fit(free=free)
    coefficients, covariance = fit(X, y, metric)
    expected = reference.fe_params + np.array(list(reference.random_effects.values()))
    np.testing.assert_allclose(covariance, reference.cov_re, atol=0.02)
    np.testing.assert_allclose(coefficients, expected, atol=0.03)


def test_correlations_reduce_error():
    X, y, weights = draw(np.ones((8, 8)) + 0.01 * np.eye(8), n=100, rows=6)
    diagonal, shrunk, full = (
        np.mean((fit(X, y, m)[0] - weights) ** 2) for m in ("diagonal", "shrunk", "full")
    )
    assert shrunk < 0.7 * diagonal
    assert full < 0.8 * shrunk
