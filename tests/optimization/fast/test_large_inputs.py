"""Code paths for large inputs, verified by independently computed optimality conditions."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog
from scipy.sparse.csgraph import connected_components

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.fast import tiled
from tests.helpers.reference_solutions import (
    build_complete_laplacian,
    build_laplacian,
    compute_graph_residual,
    compute_objective,
    compute_relative_error,
    compute_weight_error_bound,
    make_problem,
    make_random_laplacian,
    solve_by_qr,
)

SHAPES = {
    "many tasks": {"n": 260, "d": 3, "rows": 5, "gamma": 0.003, "gamma0": 0.05},
    "tasks in strips": {"n": 330, "d": 2, "rows": 4, "gamma": 0.003, "gamma0": 0.05},
    "ragged": {"n": 24, "d": 12, "rows": [1500, 400, 300, *range(1, 22)], "gamma": 0.1},
    "tall": {"n": 4, "d": 8, "rows": 900},
    "wide": {"n": 5, "d": 400, "rows": [3, 30, 12, 1, 20], "gamma": 0.1},
    "large and wide": {"n": 14, "d": 260, "rows": [400, *range(20, 85, 5)], "gamma": 0.3, "gamma0": 30},
    "sparse": {"n": 6, "d": 900, "rows": 50, "density": 0.01, "gamma": 0.1, "gamma0": 50},
    "sparse and tall": {"n": 3, "d": 120, "rows": 600, "density": 0.03, "gamma0": 50},
}


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "logistic", "huber", "hinge", "epsilon_insensitive"])
@pytest.mark.parametrize("shape", SHAPES)
def test_fit_is_stationary(shape, loss):
    problem = make_problem(loss, weighted=True, shifted=True, **SHAPES[shape])
    fit = mr.solve(problem, "fast")
    W = fit.weights
    L = fit.laplacian
    assert fit.certificate.ok
    assert compute_graph_residual(W, L, build_complete_laplacian(len(W)), problem.gamma0) < 1e-9
    assert fit.objective == pytest.approx(compute_objective(problem, loss, W, L), rel=1e-10)
    assert np.diff(fit.history).max() <= 1e-12 * fit.objective
    assert compute_weight_error_bound(problem, loss, mr.w_step(problem, L), L) < 1e-6
    assert compute_relative_error(W, mr.w_step(problem, L)) < 1e-6


@pytest.mark.parametrize(
    "shape",
    [
        {"n": 4, "d": 8, "rows": 900},
        {"n": 12, "d": 10, "rows": [2000, *range(1, 12)]},
        {"n": 3, "d": 60, "rows": 8},
        {"n": 2, "d": 320, "rows": 10},
        {"n": 2, "d": 250, "rows": 450, "density": 0.02},
    ],
)
def test_badly_scaled_columns(shape):
    problem = make_problem(scale=np.logspace(-3, 3, shape["d"]), C=100, shifted=True, **shape)
    L = make_random_laplacian(shape["n"], density=1)
    assert compute_relative_error(mr.w_step(problem, L), solve_by_qr(problem, L)) < 1e-6


@pytest.mark.parametrize("loss", ["squared", "hinge"])
@pytest.mark.parametrize("shape", ["tall", "sparse"])
def test_zero_weight_tasks(shape, loss):
    problem = make_problem(loss, **SHAPES[shape])
    problem = problem.replace(sample_weight=problem.task % (problem.n_tasks - 1) > 0)
    L = build_complete_laplacian(problem.n_tasks)
    assert compute_weight_error_bound(problem, loss, mr.w_step(problem, L), L) < 1e-6


@pytest.mark.parametrize("n", [129, 193, 450, 1030])
@pytest.mark.parametrize("gamma0", [1e-4, 0.01, 10])
def test_l_step_in_strips(n, gamma0):
    W = np.random.default_rng(n).normal(size=(n, 3))
    L = mr.l_step(make_problem(n=n, rows=1, gamma0=gamma0), W)
    assert compute_graph_residual(W, L, build_complete_laplacian(n), gamma0) < 1e-9


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_strips_with_prior_and_bounds(convert):
    n = 300
    W = np.random.default_rng(0).normal(size=(n, 3))
    prior = make_random_laplacian(n, density=0.1)
    i, j = np.triu_indices(n, 1)
    required = j == n - 1 - i
    forbidden = j == i + 2
    constraints = [
        mr.EdgeBounds(upper=0.8),
        mr.EdgeBounds(lower=0.5, pairs=zip(i[required], j[required])),
        mr.ForbidEdges(zip(j[forbidden], i[forbidden])),
    ]
    problem = make_problem(n=n, rows=1, prior=convert(prior), constraints=constraints)
    L = mr.l_step(problem, W)
    assert compute_graph_residual(W, L, prior, 1.0, 0.5 * required, 0.8 * ~forbidden) < 1e-9
    assert mr.certify(problem, W, L).graph.ok
    assert not mr.certify(problem, W, L * (1 + 1e-5)).graph.ok


@pytest.mark.parametrize("gamma0", [1e-3, 1])
def test_degree_bounds_in_strips(gamma0):
    n = 230
    W = np.random.default_rng(0).normal(size=(n, 3))
    L = mr.l_step(make_problem(n=n, rows=1, gamma0=gamma0, constraints=[mr.DegreeBounds(5, 5)]), W)
    # At fixed degrees, optimality requires 2 s_ij + cost_ij ≥ v_i + v_j, with equality on edges.
    i, j = np.triu_indices(n, 1)
    gradient = ((W[i] - W[j]) ** 2).sum(axis=1) / gamma0 - 2 * L[i, j]
    present = L[i, j] < 0
    assert L.diagonal() == pytest.approx(5, rel=1e-7)
    incidence = sp.eye_array(n, format="csr")[i] + sp.eye_array(n, format="csr")[j]
    slack = 1e-6
    result = linprog(
        np.zeros(n),
        sp.vstack([incidence, -incidence[present]]),
        np.r_[gradient, -gradient[present]] + slack,
        bounds=(None, None),
    )
    assert result.success


@pytest.mark.parametrize("method", ["newton", "dykstra"])
def test_projection_in_strips(method):
    W = np.random.default_rng(0).normal(size=(200, 2))
    L = mr.project_laplacian(build_complete_laplacian(200) - W @ W.T, method)
    assert compute_graph_residual(W, L, build_complete_laplacian(200), 1.0) < 1e-9


def test_edges_in_strips():
    fit = mr.solve(make_problem(n=300, rows=12, gamma=1e-4, gamma0=1e-3))
    first, second, weight = map(np.array, zip(*fit.edges))
    adjacency = sp.coo_array((weight, (first, second)), shape=(300, 300)).toarray()
    adjacency += adjacency.T
    assert len(fit.edges) == len(weight) < 300 * 299 / 4
    assert (
        compute_graph_residual(fit.weights, build_laplacian(adjacency), build_complete_laplacian(300), 1e-3)
        < 1e-9
    )
    assert [edge.weight for edge in fit.edges.strongest(5)] == sorted(weight)[:-6:-1]
    assert fit.edges.neighbours(7) == pytest.approx(
        {k: adjacency[7, k] for k in np.flatnonzero(adjacency[7])}
    )
    count, labels = connected_components(adjacency)
    assert count > 1
    assert sorted(fit.edges.components()) == sorted(
        np.flatnonzero(labels == k).tolist() for k in range(count)
    )


@pytest.mark.slow
@pytest.mark.parametrize("constraints", [[], [mr.EdgeBounds(upper=3)]])
def test_large_graph_is_not_cached(monkeypatch, constraints):
    monkeypatch.setattr(tiled, "MAX_CACHED_ENTRIES", 0)
    monkeypatch.setattr(tiled, "SMALL_GRAPH_THRESHOLD", 0)
    problem = make_problem(n=400, rows=5, gamma=0.002, gamma0=0.05, constraints=constraints)
    fit = mr.solve(problem)
    W = fit.weights
    L = fit.laplacian
    upper = 3 if constraints else np.inf
    assert fit.certificate.ok
    assert fit.graph._cache is None
    assert compute_graph_residual(W, L, build_complete_laplacian(400), 0.05, upper=upper) < 1e-9
    assert compute_weight_error_bound(problem, "squared", mr.w_step(problem, fit.graph), L) < 1e-6
    assert len(fit.edges) == np.count_nonzero(np.triu(L, 1)) < 400 * 399 / 2
