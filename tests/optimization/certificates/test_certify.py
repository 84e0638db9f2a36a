"""Certificates of externally computed solutions."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import mrmtl_cvx as mr
from tests.helpers.reference_solutions import (
    FORMULAS,
    build_complete_laplacian,
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    project_by_nnls,
    solve_by_qr,
    solve_in_high_precision,
)


@pytest.fixture(scope="module")
def stationary_point():
    """Return (problem, W, L) at a stationary point computed by an independent implementation."""
    problem = make_problem(gamma=0.3, gamma0=0.5)
    L = build_complete_laplacian(5)
    for _ in range(200):
        W = solve_by_qr(problem, L)
        L = project_by_nnls(build_complete_laplacian(5) - W @ W.T / 0.5)
    return problem, W, L


def test_stationary_point_is_certified(stationary_point):
    problem, W, L = stationary_point
    assert mr.certify(problem, W, L, tol=1e-9).ok
    assert mr.certify(problem, W.tolist(), sp.csr_array(L)).reason == ""


@pytest.mark.parametrize("error", [1e-12, 3e-6, 1e-2, 10])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("loss", FORMULAS)
def test_weight_bound_is_valid_and_tight(loss, scale, error):
    problem = make_problem(loss, n=3, rows=6, scale=scale, weighted=True)
    L = build_complete_laplacian(3)
    expected = solve_in_high_precision(problem, loss, L, mr.w_step(problem, L))
    noise = np.random.default_rng(0).normal(size=expected.shape)
    W = expected + error * np.linalg.norm(expected) * noise / np.linalg.norm(noise)
    block = mr.certify(problem, W, L).weights
    assert block.ok == (error < 1e-6)
    assert block.distance >= np.linalg.norm(W - expected) - 1e-12 * np.linalg.norm(expected)
    assert block.distance <= 2 * np.linalg.norm(W - expected) + 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("error", [0, 1e-9, 1e-5, 1e-2, 1])
def test_graph_bound_is_valid(stationary_point, error):
    problem, W, expected = stationary_point
    L = expected + error * make_random_laplacian(5)
    block = mr.certify(problem, W, L).graph
    assert block.ok == (error < 1e-6)
    assert block.distance >= np.linalg.norm(L - expected) - 1e-12


def test_detects_error_in_large_scale_feature():
    problem = make_problem(scale=np.array([1e7, 1, 1]))
    L = build_complete_laplacian(5)
    W = solve_by_qr(problem, L)
    perturbed_weights = W * [1.5, 1, 1]
    assert compute_relative_error(perturbed_weights, W) < 1e-6
    assert mr.certify(problem, W, L).weights.ok
    assert mr.certify(problem, perturbed_weights, L).weights.relative_distance > 1e-3


@pytest.mark.parametrize("gamma", [0, 0.3])
@pytest.mark.parametrize(
    "perturbation",
    [
        np.eye(5),
        np.triu(np.ones((5, 5)), 1) - np.diag(np.arange(5)[::-1]),
        -1e3 * build_complete_laplacian(5),
    ],
)
def test_non_laplacian_is_infeasible(stationary_point, perturbation, gamma):
    problem, W, L = stationary_point
    certificate = mr.certify(problem.replace(gamma=gamma), W, L + 1e-3 * perturbation)
    assert not certificate.graph.ok
    assert certificate.graph.infeasibility > 1e-4
    assert "NOT stationary" in repr(certificate)


@pytest.mark.parametrize("gamma", [0, 0.3])
@pytest.mark.parametrize(
    ("constraint", "block"),
    [
        (mr.EdgeBounds(upper=0.1), "graph"),
        (mr.DegreeBounds(lower=10), "graph"),
        (mr.ForbidEdges([(0, 2)]), "graph"),
        (mr.CustomConstraint(lambda L: cp.trace(L) <= 1, on="L"), "graph"),
        (mr.WeightBounds(upper=0), "weights"),
    ],
)
def test_violated_constraint_is_infeasible(stationary_point, constraint, block, gamma):
    problem, W, L = stationary_point
    certificate = mr.certify(problem.replace(constraints=[constraint], gamma=gamma), W, L)
    block_certificate = getattr(certificate, block)
    assert not block_certificate.ok
    assert block_certificate.infeasibility > 0.01


def test_fixed_graph_must_equal_prior():
    problem = make_problem(gamma0=np.inf)
    L = make_random_laplacian(5)
    assert mr.certify(
        problem, solve_by_qr(problem, build_complete_laplacian(5)), build_complete_laplacian(5)
    ).ok
    assert not mr.certify(problem, solve_by_qr(problem, L), L).ok


@pytest.mark.parametrize("constraints", [[], [mr.CustomConstraint(lambda L: cp.trace(L) <= 99, on="L")]])
def test_zero_gamma_accepts_feasible_graph(constraints):
    problem = make_problem(gamma=0, constraints=constraints)
    L = make_random_laplacian(5)
    assert mr.certify(problem, solve_by_qr(problem, L), L).ok


def test_non_finite_input_raises(stationary_point):
    problem, W, L = stationary_point
    with pytest.raises(ValueError, match="W must be finite"):
        mr.certify(problem, W * np.nan, L)
    with pytest.raises(ValueError, match="L must be finite"):
        mr.certify(problem, W, L * np.nan)
