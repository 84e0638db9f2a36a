"""Free intercepts, tasks without rows, and the binomial loss."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from tests.helpers.reference_solutions import (
    BACKENDS,
    FORMULAS,
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    solve_by_cvxpy,
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("loss", [*FORMULAS, "binomial"])
def test_intercepts_are_unpenalized(loss, backend):
    settings = {"penalties": [mr.L1(0.5)], "constraints": [mr.WeightBounds(upper=0.3)]}
    problem = make_problem(loss, rows=15, weighted=True, intercept=True, gamma0=5.0, **settings)
    fit = mr.solve(problem, backend, n_starts=1)
    W, b = solve_by_cvxpy(problem, loss, fit.laplacian, lambda W: (0.5 * cp.sum(cp.abs(W)), [W <= 0.3]))
    assert (
        fit.certificate.proven
        and compute_relative_error(fit.weights, W) < 1e-4
        and compute_relative_error(fit.intercepts, b) < 1e-3
    )


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
def test_target_shift_changes_only_intercepts(loss):
    problem = make_problem(loss, rows=9, intercept=True)
    shift = 1e6 * np.arange(5.0)
    original = mr.solve(problem)
    shifted = mr.solve(problem.replace(y=problem.y + shift[problem.task]))
    assert compute_relative_error(shifted.weights, original.weights) < 1e-5
    np.testing.assert_allclose(shifted.intercepts - shift, original.intercepts, atol=1e-5)


def test_intercepts_are_certified_and_default_to_zero():
    problem = make_problem(intercept=True)
    fit = mr.solve(problem)
    assert mr.certify(problem, fit.weights, fit.laplacian, intercepts=fit.intercepts).ok
    assert not mr.certify(problem, fit.weights, fit.laplacian, intercepts=fit.intercepts + 1e-3).ok
    assert mr.solve(make_problem()).intercepts.tolist() == [0] * 5


@pytest.mark.parametrize(
    ("loss", "target"), [("logistic", 1), ("poisson", 0), ("binomial", 1), ("binomial", 0)]
)
def test_unbounded_intercept_names_task(loss, target):
    problem = make_problem(loss, rows=20)
    with pytest.raises(ValueError, match="intercept of task 3 is unbounded"):
        problem.replace(y=np.where(problem.task == 3, target, problem.y), intercept=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("loss", ["squared", "hinge"])
def test_empty_task_is_determined_by_graph(loss, intercept, backend):
    problem = make_problem(
        loss, rows=[12, 12, 0, 12, 0], tasks=range(5), intercept=intercept, prior=mr.Chain()
    )
    fit = mr.solve(problem, backend, n_starts=1)
    W = fit.weights
    L = fit.laplacian
    assert fit.certificate.proven and compute_relative_error(W, solve_by_cvxpy(problem, loss, L)[0]) < 1e-5
    assert np.abs((W + L @ W)[[2, 4]]).max() < 1e-5 < np.abs(W[2]).max()
    assert fit.intercepts[[2, 4]].tolist() == [0, 0]


def test_invalid_task_list_is_rejected():
    with pytest.raises(ValueError, match="4"):
        make_problem(tasks=range(4))
    with pytest.raises(ValueError, match="more than once"):
        make_problem(tasks=[*range(5), 0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_binomial_equals_weighted_logistic(backend):
    problem = make_problem("binomial")
    L = make_random_laplacian(5)
    X = np.vstack([problem.X] * 2)
    task = np.tile(problem.task, 2)
    y = problem.y
    trials = mr.Problem(X, np.repeat([1, -1], len(y)), task, "logistic", sample_weight=np.r_[y, 1 - y])
    assert (
        compute_relative_error(mr.w_step(problem, L, backend), solve_by_cvxpy(trials, "logistic", L)[0])
        < 1e-5
    )
    with pytest.raises(ValueError, match="Binomial"):
        problem.replace(y=2 * y)


def test_intercepts_with_extreme_scales():
    X = np.array([[1e-20], [2e-20], [4e-20]])
    y = np.array([1e12, 3e12, 2e12])
    fit = mr.solve(mr.Problem(X, y, [0, 0, 0], "absolute", intercept=True))
    assert fit.certificate.proven
    assert fit.intercepts == pytest.approx([2e12])  # the median
    # The slopes are +1, −1 and 0, so 2w = x₂ − x₁.
    assert fit.weights.item() == pytest.approx(0.5e-20, rel=1e-6, abs=0)
