"""The global optimality certificate, against a dense eigenvalue computation and random restarts."""

import numpy as np
import pytest
from scipy.linalg import eigh

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.certificates import global_minimum
from tests.helpers.multimodal import make_multimodal_problem, run_random_restarts
from tests.helpers.reference_solutions import build_design_matrix, make_problem


def compute_critical_ratio(problem, W):
    """Compute the supremum of γ/γ0 with H + I − (2γ/γ0) AᵀA positive definite, using dense matrices."""
    n, d = W.shape
    J = np.eye(n) - 1 / n
    X = np.sqrt(problem.C * problem.sample_weight)[:, None] * build_design_matrix(problem).toarray()
    if problem.intercept:
        intercept_columns = np.sqrt(problem.sample_weight)[:, None] * (problem.task[:, None] == np.arange(n))
        X -= intercept_columns @ np.linalg.lstsq(intercept_columns, X)[0]
    products = [J @ direction.reshape(n, d) @ W.T @ J for direction in np.eye(n * d)]
    A = np.array([(product + product.T).ravel() / 2 for product in products])
    return 1 / (2 * eigh(A @ A.T, X.T @ X + np.eye(n * d), eigvals_only=True)[-1])


def make_random_case(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(2, 14)
    d = rng.integers(1, 8)
    settings = {"density": rng.choice([1, 0.7]), "intercept": bool(seed % 2), "C": 10 ** rng.uniform(-1, 1)}
    problem = make_problem(n=n, d=d, rows=rng.integers(3, 20, n), seed=seed, weighted=True, **settings)
    return problem, 3 + rng.normal(size=(n, d)) * rng.random(d)


def is_certified_global(problem, W, ratio):
    return global_minimum.is_global_minimum(problem.replace(gamma=ratio, gamma0=1.0), W, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("max_directions", [12, 2])
def test_global_certificate_is_sound(max_directions, monkeypatch):
    monkeypatch.setattr(global_minimum, "MAX_DIRECTIONS", max_directions)
    for problem, W in map(make_random_case, range(60)):
        critical_ratio = compute_critical_ratio(problem, W)
        assert not is_certified_global(problem, W, 1.0001 * critical_ratio)
        assert is_certified_global(problem, W, 0.2 * critical_ratio) or problem.n_tasks < 4


def test_global_certificate_is_usually_tight():
    verdicts = [
        is_certified_global(problem, W, 0.99 * compute_critical_ratio(problem, W))
        for problem, W in map(make_random_case, range(60))
    ]
    assert np.mean(verdicts) > 0.8


def test_roundoff_adds_no_curvature():
    problem = make_problem(rows=1, scale=1e12)  # Singular blocks: only the ridge term adds curvature.
    W = np.random.default_rng(0).normal(size=(5, 3))
    assert not any(is_certified_global(problem, W, ratio) for ratio in np.geomspace(10, 1e6, 20))


@pytest.mark.parametrize("settings", [{"gamma": 0.0}, {"gamma0": np.inf}, {"n": 1}])
def test_convex_problem_is_global(settings):
    fit = mr.solve(make_problem("hinge", C=1e3, **settings))
    assert fit.certificate.is_global
    assert "global minimum" in repr(fit)


@pytest.mark.slow
def test_restarts_do_not_improve_global_minimum():
    fits = [mr.solve(make_multimodal_problem(seed)[0], n_starts=1) for seed in range(20, 44)]
    global_fits = [fit for fit in fits if fit.certificate.is_global]
    assert 3 <= len(global_fits) < len(fits)
    for fit in global_fits:
        assert run_random_restarts(fit.problem, 6).min() >= fit.objective - 1e-9 * abs(fit.objective)


def test_global_certificate_requires_stationarity():
    problem = make_problem(gamma0=10.0)
    fit = mr.solve(problem)
    assert mr.certify(problem, fit.weights, fit.laplacian).is_global
    assert not mr.certify(problem, 1.001 * fit.weights, fit.laplacian).is_global
    assert not mr.certify(problem, fit.weights, fit.laplacian + np.eye(5)).is_global
