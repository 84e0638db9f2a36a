"""The W-step, the L-step and the Laplacian projection, against independent reference solutions."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import mrmtl_cvx as mr
from tests.helpers.precise import solve_l_step
from tests.helpers.reference_solutions import (
    BACKENDS,
    build_complete_laplacian,
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    project_by_nnls,
    solve_by_qr,
    solve_in_high_precision,
)

SOLVERS = ("CLARABEL", "OSQP", "SCS")
METHODS = ("newton", "dykstra", "cvxpy")


def make_scaled_problem(loss, seed):
    """Sample feature scales in [1e-3, 1e3], global or per column, and hyperparameters over five decades."""
    rng = np.random.default_rng(seed)
    C, gamma, gamma0 = 10 ** rng.uniform(-2.5, 2.5, 3)
    scale = 10 ** rng.uniform(-3, 3, 4 if seed % 2 else 1)
    rows = rng.integers(1, 10, 6)
    return make_problem(loss, 6, 4, rows, seed=seed, scale=scale, C=C, gamma=gamma, gamma0=gamma0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(24))
class TestAcrossScales:
    def test_squared_w_step(self, backend, seed):
        problem = make_scaled_problem("squared", seed)
        L = make_random_laplacian(6, seed)
        assert compute_relative_error(mr.w_step(problem, L, backend), solve_by_qr(problem, L)) < 1e-6

    def test_hinge_w_step(self, backend, seed):
        problem = make_scaled_problem("hinge", seed)
        L = make_random_laplacian(6, seed)
        W = mr.w_step(problem, L, backend)
        assert compute_relative_error(W, solve_in_high_precision(problem, "hinge", L, W)) < 1e-6

    def test_l_step(self, backend, seed):
        problem = make_scaled_problem("squared", seed)
        W = solve_by_qr(problem, make_random_laplacian(6, seed))
        L = mr.l_step(problem, W, backend)
        assert (
            compute_relative_error(
                L, solve_l_step(W, build_complete_laplacian(6), problem.gamma0, L).round(25)
            )
            < 1e-6
        )


@pytest.mark.parametrize("solver", SOLVERS)
def test_steps_with_named_solver(solver):
    problem = make_problem()
    L = make_random_laplacian(5)
    W = mr.w_step(problem, L, solver=solver)
    assert compute_relative_error(W, solve_by_qr(problem, L)) < 1e-6
    assert (
        compute_relative_error(
            mr.l_step(problem, W, solver=solver), project_by_nnls(build_complete_laplacian(5) - W @ W.T)
        )
        < 1e-6
    )
    hinge = make_problem("hinge")
    W = mr.w_step(hinge, L, solver=solver)
    assert compute_relative_error(W, solve_in_high_precision(hinge, "hinge", L, W)) < 1e-6


def test_osqp_rejects_non_qp():
    with pytest.raises(ValueError, match="not a QP"):
        mr.w_step(make_problem("logistic"), build_complete_laplacian(5), solver="OSQP")


@pytest.mark.slow
def test_false_optimal_status_is_rejected(monkeypatch):
    unpack = cp.Problem.unpack_results
    faulty_solvers = ("CLARABEL", "OSQP")

    def unpack_perturbed_results(model, result, chain, inverse_data):
        unpack(model, result, chain, inverse_data)
        if chain.solver.name() in faulty_solvers:
            for variable in model.variables():
                variable.value = variable.value * 1.01

    monkeypatch.setattr(cp.Problem, "unpack_results", unpack_perturbed_results)
    problem = make_problem()
    L = make_random_laplacian(5)
    W = mr.w_step(problem, L, "cvxpy")
    assert compute_relative_error(W, solve_by_qr(problem, L)) < 1e-6
    assert (
        compute_relative_error(
            mr.l_step(problem, W, "cvxpy"), project_by_nnls(build_complete_laplacian(5) - W @ W.T)
        )
        < 1e-6
    )
    faulty_solvers = SOLVERS
    with pytest.raises(mr.SolverError, match="W-step"):
        mr.w_step(problem, L, "cvxpy")
    with pytest.raises(mr.SolverError, match="L-step"):
        mr.l_step(problem, W, "cvxpy")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n", "scale"), [(2, 1), (3, 1e-8), (7, 1), (7, 1e8), (20, 1)])
def test_projection(method, n, scale):
    M = scale * (np.random.default_rng(n).normal(size=(n, n)) + np.eye(n))
    L = mr.project_laplacian(M, method)
    expected = project_by_nnls(M)
    assert compute_relative_error(L, expected) < 1e-8
    assert np.array_equal(L == 0, expected == 0)
    assert np.array_equal(L, L.T)


@pytest.mark.parametrize("method", METHODS)
def test_projection_special_cases(method):
    L = make_random_laplacian(6)
    assert compute_relative_error(mr.project_laplacian(sp.csr_array(L), method), L) < 1e-9
    for M in (-L, -np.eye(4), np.zeros((3, 3)), [[5.0]]):
        assert np.abs(mr.project_laplacian(M, method)).max() < 1e-9
    off_diagonal = L - np.diag(L.diagonal())
    assert (
        compute_relative_error(mr.project_laplacian(off_diagonal, method), project_by_nnls(off_diagonal))
        < 1e-8
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_absent_edges_are_exact_zeros(backend):
    W = np.random.default_rng(0).normal(size=(12, 2))
    expected = project_by_nnls(build_complete_laplacian(12) - W @ W.T / 0.2)
    assert 0 < np.count_nonzero(expected == 0) < 12 * 11
    assert np.array_equal(mr.l_step(make_problem(n=12, d=2, gamma0=0.2), W, backend) == 0, expected == 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_l_step_with_distant_clusters(backend):
    W = np.random.default_rng(0).normal(size=(6, 3)) + 1e7 * (np.arange(6) % 2)[:, None]
    L = mr.l_step(make_problem(n=6), W, backend)
    assert compute_relative_error(L, solve_l_step(W, build_complete_laplacian(6), 1.0, L)) < 1e-6


def test_models_are_solvable_and_extensible():
    problem = make_problem(gamma=0.7, gamma0=0.4, C=2)
    L = make_random_laplacian(5)
    model, W = mr.w_model(problem, L)
    assert isinstance(model, cp.Problem)
    assert model.is_qp()
    model.solve(solver="CLARABEL")
    assert compute_relative_error(W.value, solve_by_qr(problem, L)) < 1e-6

    model, variable = mr.l_model(problem, W.value)
    model.solve(solver="OSQP", eps_abs=1e-9, eps_rel=1e-9)
    assert (
        compute_relative_error(
            variable.value, project_by_nnls(build_complete_laplacian(5) - W.value @ W.value.T / 0.4)
        )
        < 1e-6
    )
    cp.Problem(model.objective, [*model.constraints, cp.trace(variable) == 1]).solve(solver="CLARABEL")
    assert np.trace(variable.value) == pytest.approx(1)


@pytest.mark.parametrize(
    ("L", "message"),
    [
        (np.eye(5), "rows do not sum to zero"),
        (-build_complete_laplacian(5), "positive entries"),
        (np.eye(5) - np.roll(np.eye(5), 1, axis=0), "not symmetric"),
        (build_complete_laplacian(4), "shape"),
        (build_complete_laplacian(5) * np.nan, "NaN"),
    ],
)
def test_w_step_rejects_invalid_laplacian(L, message):
    for function in (mr.w_step, mr.w_model):
        with pytest.raises(ValueError, match=f"^L .*{message}"):
            function(make_problem(), L)


@pytest.mark.parametrize("W", [np.zeros((3, 5)), np.zeros(15), np.full((5, 3), np.inf)])
def test_l_step_rejects_invalid_weights(W):
    for function in (mr.l_step, mr.l_model):
        with pytest.raises(ValueError, match=r"^W must"):
            function(make_problem(), W)


@pytest.mark.parametrize(
    ("M", "method", "message"),
    [(np.ones((2, 3)), "newton", "square"), ([[np.nan]], "dykstra", "NaN"), (np.eye(2), "admm", "method")],
)
def test_projection_rejects_invalid_input(M, method, message):
    with pytest.raises(ValueError, match=message):
        mr.project_laplacian(M, method)
