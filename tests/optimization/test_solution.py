"""The predictions and the duals of a `Solution`."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mrmtl_cvx as mr

DATA = mr.datasets.make_curves(n_tasks=5, n_features=3, n_rows=8)
LABELS = np.array(list("edcba"))[DATA.task]
BASE = mr.Problem(DATA.X, DATA.y, LABELS, C=2, gamma=0.7, gamma0=3)


def test_predict_applies_intercepts_offset_and_link():
    fit = mr.solve(BASE.replace(y=np.round(np.exp(DATA.y / 4)) + 1, loss="poisson", intercept=True))
    X = DATA.X[:3]
    expected = np.exp((X * fit.weights[[4, 0, 4]]).sum(axis=1) + fit.intercepts[[4, 0, 4]] + [1, 2, 3])
    for features in (X, sp.csr_array(X), pd.DataFrame(X)):
        np.testing.assert_allclose(fit.predict(features, pd.Series(list("eae")), [1, 2, 3]), expected)
    np.testing.assert_allclose(fit.predict(X, "b"), np.exp(X @ fit.weights[1] + fit.intercepts[1]))


@pytest.mark.parametrize(
    ("X", "task", "message"),
    [([[1, 2, 3]], ["z"], "'z'"), ([[1, 2]], ["a"], "X"), ([[1, 2, 3]], ["a", "b"], "each of the 1 rows")],
)
def test_predict_rejects_bad_input(X, task, message):
    with pytest.raises(ValueError, match=message):
        mr.solve(BASE).predict(X, task)


def make_constraints(bounds):
    return [
        mr.TotalDegree(bounds[0]),
        mr.CustomConstraint(lambda W: cp.norm(W, "fro") <= bounds[1]),
        mr.CustomConstraint(lambda L: [L[0, 0] <= 100, L[1, 1] <= bounds[2]], on="L"),
        mr.CustomConstraint(lambda z: cp.mean(z) == bounds[3], on="scores"),
        mr.WeightBounds(-100, bounds[4]),
    ]


@pytest.mark.slow
def test_duals_are_derivatives_of_optimal_value():
    bounds = np.array([12, 1.5, 1, 0.1, 0.5])
    fit = mr.solve(BASE.replace(constraints=make_constraints(bounds)), n_starts=1)
    total, ball, (slack, degree), mean, (lower, upper) = fit.duals
    assert upper.shape == fit.weights.shape
    assert abs(slack) < 1e-7 and np.abs(lower).max() < 1e-7
    for step, dual in zip(1e-3 * np.eye(5), (total, ball, degree, mean, upper.sum())):
        below, above = (
            mr.solve(BASE.replace(constraints=make_constraints(moved)), start=fit, n_starts=1).objective
            for moved in (bounds - step, bounds + step)
        )
        assert abs(dual) > 0.01
        assert dual == pytest.approx((below - above) / 2e-3, rel=1e-3)


def test_no_constraints_have_no_duals():
    assert mr.solve(BASE).duals == []
