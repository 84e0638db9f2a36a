"""A new task's edges and weights, against the newcomer's own problem in CVXPY."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr


def test_new_task_is_stationary():
    data = mr.datasets.make_curves(13, 4, 10, noise=0.3)
    X, new = np.c_[data.task, data.X], data.task == 4
    model = mr.MRMTLRegressor(0, fit_intercept=False).fit(X[~new], data.y[~new])
    problem, V, L, scaling = (
        model.problem_,
        model.solution_.weights,
        model.solution_.laplacian,
        model.scaling_,
    )
    to_user = scaling.scale[0] / scaling.units.unit
    v = model.attach(X[new], data.y[new]).coef_[4] / to_user

    # The graph grows by a row and a column; the old edges stay, and the prior links the newcomer to all.
    edges = cp.Variable(12, nonneg=True)
    prior_term = 2 * cp.sum_squares(edges - 1) + cp.square(cp.sum(edges) - 12)
    # The old tasks' degrees enter through their multipliers, which a newcomer is too small to move.
    prior_term += 2 * (L.diagonal() - 11) @ edges
    distances = ((V - v) ** 2).sum(axis=1)
    cp.Problem(cp.Minimize(distances @ edges + problem.gamma0 / 2 * prior_term)).solve("CLARABEL")

    w = cp.Variable(4)
    loss = scaling.precision[0] * cp.sum_squares(data.y[new] - data.X[new] * to_user @ w)
    pull = sum(edge * cp.sum_squares(w - other) for edge, other in zip(edges.value.clip(0), V))
    cp.Problem(cp.Minimize(problem.C * loss + cp.sum_squares(w) + problem.gamma * pull)).solve("CLARABEL")
    assert 0 < np.sum(edges.value > 1e-6) < 12
    np.testing.assert_allclose(v, w.value, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "error"), [(10, 0.8), (1000, 0.1)])
@pytest.mark.parametrize(("column", "change"), [(0, 4), (2, 5), (2, 5000)])
@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_outlying_new_task(loss, column, change, rows, error):
    rng = np.random.default_rng(0)
    task = np.r_[np.repeat(range(20), 20), np.full(rows, 20)]
    X, weights = np.c_[rng.normal(size=(len(task), 2)), np.ones(len(task))], np.tile([1.0, 0, 0], (21, 1))
    weights[20, column] += change
    y, table, new = (
        (X * weights[task]).sum(axis=1) + rng.normal(size=len(X)) / 2,
        np.c_[task, X[:, :2]],
        task == 20,
    )
    model = mr.MRMTLRegressorCV(0, loss=loss).fit(table[~new], y[~new]).attach(table[new], y[new])
    np.testing.assert_allclose(np.r_[model.coef_[20], model.intercept_[20]], weights[20], atol=error)


def test_new_task_with_high_counts():
    rng = np.random.default_rng(0)
    X = np.c_[np.repeat(range(11), 30), rng.normal(size=330)]
    new = X[:, 0] == 10
    y = rng.poisson(np.where(new, 60, 2))
    model = mr.MRMTLRegressorCV(0, loss="poisson").fit(X[~new], y[~new]).attach(X[new], y[new])
    np.testing.assert_allclose(model.predict(X[new]), 60, rtol=0.1)


def test_typical_new_tasks_are_shrunk():
    rng = np.random.default_rng(0)
    X = np.c_[np.r_[np.repeat(range(20), 20), np.repeat(range(20, 60), 3)], rng.normal(size=(520, 4))]
    y, new = X[:, 1] + rng.normal(size=520), X[:, 0] >= 20
    model = mr.MRMTLRegressorCV(0).fit(X[~new], y[~new]).attach(X[new], y[new])
    assert np.mean(np.sum((model.coef_[20:] - [1, 0, 0, 0]) ** 2, axis=1) + model.intercept_[20:] ** 2) < 0.1
