"""The log-degree barrier and the total-degree constraint."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from tests.helpers.reference_solutions import (
    BACKENDS,
    build_complete_laplacian,
    compute_objective,
    compute_relative_error,
    make_problem,
)

TERMS = {
    "barrier": {"penalties": [mr.LogDegree(3.0)]},
    "total": {"constraints": [mr.TotalDegree(7.0)]},
    "both": {
        "penalties": [mr.LogDegree(3.0)],
        "constraints": [mr.TotalDegree(7.0), mr.DegreeBounds(upper=1.5)],
    },
}


def solve_reference_l_step(problem, term, W):
    L = cp.Variable((5, 5), symmetric=True)
    cost = problem.gamma * (
        cp.trace(W.T @ L @ W) + problem.gamma0 / 2 * cp.sum_squares(L - build_complete_laplacian(5))
    )
    if term != "total":
        cost -= 3 * cp.sum(cp.log(cp.diag(L)))
    constraints = [cp.sum(L, axis=0) == 0, cp.upper_tri(L) <= 0]
    if term != "barrier":
        constraints.append(cp.trace(L) == 7)
    if term == "both":
        constraints.append(cp.diag(L) <= 1.5)
    cp.Problem(cp.Minimize(cost), constraints).solve("SCS", eps_abs=1e-10, eps_rel=1e-10)
    return L.value


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("term", TERMS)
def test_fit_matches_cvxpy_model(term, backend):
    problem = make_problem(gamma=0.7, gamma0=0.1, **TERMS[term])
    fit = mr.solve(problem, backend, n_starts=1)
    W = fit.weights
    L = fit.laplacian
    assert fit.certificate.proven
    assert compute_relative_error(L, solve_reference_l_step(problem, term, W)) < 2e-6
    expected = compute_objective(problem, "squared", W, L)
    if term != "total":
        expected -= 3 * np.log(L.diagonal()).sum()
    assert fit.objective == pytest.approx(expected)
    assert not mr.certify(problem, W, 1.001 * L).ok


def test_barrier_prevents_isolated_tasks():
    problem = make_problem(gamma0=1e-3)
    W = 10 * np.random.default_rng(0).normal(size=(5, 3))
    assert not mr.l_step(problem, W).any()
    assert mr.l_step(problem.replace(penalties=[mr.LogDegree(1e-3)]), W).diagonal().min() > 0


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "constraint", [mr.DegreeBounds(upper={2: 0}), mr.ForbidEdges([(2, k) for k in (0, 1, 3, 4)])]
)
def test_infeasible_barrier_error_names_task(constraint, backend):
    with pytest.raises(mr.InfeasibleError, match=r"LogDegree.*task 2|task 2.*LogDegree"):
        mr.solve(make_problem(penalties=[mr.LogDegree(1.0)], constraints=[constraint]), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_infeasible_total_degree_raises(backend):
    with pytest.raises(mr.InfeasibleError):
        mr.solve(make_problem(constraints=[mr.TotalDegree(7.0), mr.DegreeBounds(upper=1)]), backend)
