"""CVXPY solver options, dual values, and the side effects of solvers on the process."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pytest
import scs
from scipy.spatial.distance import pdist, squareform

import mrmtl_cvx as mr
from tests.helpers.reference_solutions import (
    build_complete_laplacian,
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    solve_by_qr,
)

PROBLEM = make_problem(gamma=3.0, gamma0=0.2)
L = make_random_laplacian(5)


@pytest.mark.skipif("HIGHS" not in cp.installed_solvers(), reason="HiGHS is not installed")
def test_solver_selection_by_name():
    assert compute_relative_error(mr.w_step(PROBLEM, L, solver="highs"), solve_by_qr(PROBLEM, L)) < 1e-6
    with pytest.raises(ValueError, match=r"installed .*CLARABEL"):
        mr.w_step(PROBLEM, L, solver="NO_SUCH")


def test_solver_options_are_forwarded():
    with pytest.raises(mr.SolverError):
        mr.w_step(make_problem("hinge"), L, solver="SCS", solver_options={"max_iters": 2})
    with pytest.raises(ValueError, match="solver="):
        mr.solve(PROBLEM, solver_options={"max_iters": 2})


def test_solver_output_requires_verbose(capfd):
    with pytest.raises(mr.SolverError):
        mr.w_step(make_problem("hinge"), L, solver="SCS", solver_options={"max_iters": 2})
    mr.solve(PROBLEM, "cvxpy", n_starts=1)
    assert capfd.readouterr() == ("", "")
    mr.solve(PROBLEM, solver="SCS", n_starts=1, verbose=True)
    output = capfd.readouterr().out
    assert "round 1: objective" in output
    assert "SCS" in output


def test_w_model_dual_scaling():
    model = mr.w_model(PROBLEM.replace(constraints=[mr.CustomConstraint(lambda W: cp.sum(W) <= -3)]), L)
    model.problem.solve("CLARABEL")
    objectives = []
    for bound in (-3.01, -2.99):
        perturbed_problem = PROBLEM.replace(
            constraints=[mr.CustomConstraint(lambda W, bound=bound: cp.sum(W) <= bound)]
        )
        objectives.append(PROBLEM.objective(mr.w_step(perturbed_problem, L), L))
    expected = (objectives[0] - objectives[1]) / 0.02
    assert model.problem.constraints[-1].dual_value == pytest.approx(expected, rel=1e-3)


def test_l_model_dual_scaling():
    W = solve_by_qr(PROBLEM, 0 * L)
    model = mr.l_model(PROBLEM.replace(constraints=[mr.CustomConstraint(lambda L: cp.trace(L) <= 2, "L")]), W)
    model.problem.solve("CLARABEL")
    S = model.variable.value
    change = S - build_complete_laplacian(5)
    i, j = np.unravel_index(S.argmin(), S.shape)
    # KKT condition: at an edge with positive weight, γ · slope + 2 · (trace multiplier) = 0.
    slope = squareform(pdist(W, "sqeuclidean"))[i, j] + 0.2 * (change[i, i] + change[j, j] - 2 * change[i, j])
    assert model.problem.constraints[-1].dual_value == pytest.approx(-3.0 * slope / 2, rel=1e-4)


def test_boolean_variable_error_names_variable():
    def limit_cardinality(W):
        support = cp.Variable(W.shape, boolean=True, name="support")
        return [cp.abs(W) <= 10 * support, cp.sum(support) <= 1]

    with pytest.raises(mr.NotConvexError, match=r"limit_cardinality.*Boolean variable support"):
        mr.solve(PROBLEM.replace(constraints=[mr.CustomConstraint(limit_cardinality)]))


def test_solver_interrupt_is_propagated(monkeypatch):

    original_solve = scs.solve
    calls = []

    def solve_with_interrupt(*args, **settings):
        result = original_solve(*args, **settings)
        calls.append(result)
        result["info"].update(status="interrupted", status_val=-5)
        return result

    monkeypatch.setattr(scs, "solve", solve_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        mr.solve(PROBLEM, solver="SCS")
    assert len(calls) == 1


def test_threads_preserve_warning_filters():
    mr.w_step(PROBLEM, L, "cvxpy")  # Triggers lazy imports, which may register filters.
    initial_filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: mr.w_step(PROBLEM, L, "cvxpy"), range(16)))
    assert warnings.filters == initial_filters
