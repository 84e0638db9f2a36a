"""`judge_clustered`, against a solver that alternates between W and M as in the cCMTL paper."""

import numpy as np
import pytest
from scipy.optimize import brentq

import mrmtl_cvx as mr
from mrmtl_cvx import testing

PROBLEM = testing.get_case("squared").problem
SETTINGS = {"k": 2, "rho": 1.5, "eta": 0.4}


def solve_alternating(problem, k, rho, eta, iteration_count=500):
    n = problem.n_tasks
    d = problem.n_features
    X = problem.X.copy()
    y = problem.y.copy()
    if problem.intercept:
        for rows in problem.tasks[:, None] == problem.task:
            X[rows] -= X[rows].mean(axis=0)
            y[rows] -= y[rows].mean()
    A = np.array([np.kron(problem.tasks == t, x) for t, x in zip(problem.task, X)])
    M = k / n * np.eye(n)
    for _ in range(iteration_count):
        K = rho * eta * (1 + eta) * np.kron(np.linalg.inv(eta * np.eye(n) + M), np.eye(d))
        W = np.linalg.solve(problem.C * A.T @ A + K, problem.C * A.T @ y).reshape(n, d)
        U, values, _ = np.linalg.svd(W, full_matrices=False)
        t = brentq(lambda t, values=values: np.clip(t * values - eta, 0, 1).sum() - k, 0, 1e9)
        M = U * np.clip(t * values - eta, 0, 1) @ U.T
    return W


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [False, True])
def test_optimum_passes_and_perturbation_fails(intercept):
    problem = PROBLEM.replace(intercept=intercept)
    W = solve_alternating(problem, **SETTINGS)
    residuals = problem.y - (problem.X * W[problem.data.index]).sum(axis=1)
    means = [intercept * residuals[problem.task == t].mean() for t in problem.tasks]
    testing.assert_clustered(problem, W, 2, 1.5, 0.4, means)
    with pytest.raises(testing.WrongAnswer, match="not the optimum of cCMTL"):
        testing.assert_clustered(problem, W + 1e-4 * np.eye(4, 3), 2, 1.5, 0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "diagnosis"),
    [
        ({"k": 1}, "exact for k = 1"),
        ({"rho": 1.5 * 0.8, "eta": 0.4 * 1.3}, "exact for loss x 1.25, eta x 1.3"),
    ],
)
def test_wrong_settings_are_diagnosed(change, diagnosis):
    (actual,) = testing.judge_clustered(
        PROBLEM, solve_alternating(PROBLEM, **SETTINGS | change), **SETTINGS
    ).diagnoses
    assert actual.endswith(diagnosis)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["hinge", "quantile", "logistic", "poisson", "l1", "weight-box", "squared-wide", "logistic-intercepts"],
)
def test_agrees_with_semidefinite_program(name):
    problem = testing.get_case(name).problem
    model = mr.clustered_model(problem, **SETTINGS)
    model.problem.solve("SCS", eps=1e-10)
    testing.assert_clustered(problem, model.variable.value, **SETTINGS)
    assert not testing.judge_clustered(problem, model.variable.value * 0.999, **SETTINGS).ok


@pytest.mark.parametrize("name", ["intercepts", "logistic-intercepts"])
def test_free_intercepts_use_duality_gap(name):
    problem = testing.get_case(name).problem
    problem = problem.replace(X=problem.X + 3, offset=np.cos(np.arange(problem.n_rows)))
    model = mr.clustered_model(problem, **SETTINGS)
    model.problem.solve("SCS", eps=1e-10)
    verdict = testing.judge_clustered(problem, model.variable.value, **SETTINGS)
    assert verdict.ok and verdict.method == "duality gap"
