"""Penalties and constraints that are declared in CVXPY, through the cone program."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from cvxpy.transforms.partial_optimize import partial_optimize
from scipy.optimize import isotonic_regression

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.conic import step
from mrmtl_cvx.optimization.dispatch import BlockSolvers
from mrmtl_cvx.optimization.interface import Options
from mrmtl_cvx.optimization.subproblem import WeightSubproblem
from mrmtl_cvx.optimization.verification import verify_solution, verify_with_fast_solver
from tests.helpers.random_terms import accepts_planted_error, make_random_case, measure_error
from tests.helpers.reference_solutions import (
    build_complete_laplacian,
    compute_relative_error,
    make_problem,
    solve_by_cvxpy,
)

SIMPLEX = mr.CustomConstraint(lambda W: [W >= 0, cp.sum(W, axis=1) == 1])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(20, 44), 1156])
def test_random_composition(seed):
    case = make_random_case(seed)
    fit = mr.solve(case.problem, n_starts=1)
    assert fit.certificate.proven
    assert measure_error(case, fit) < 2e-6
    assert not accepts_planted_error(case, fit)


@pytest.mark.parametrize("backend", ["fast", "cvxpy"])
@pytest.mark.parametrize(
    ("builtin", "declared"),
    [
        (mr.L1(2), lambda W: 2 * cp.norm1(cp.vec(W, order="C"))),
        (mr.TraceNorm(2), lambda W: 2 * cp.normNuc(W)),
        (mr.LogDegree(2), lambda L: -2 * cp.sum(cp.log(cp.diag(L)))),
    ],
)
def test_declared_term_matches_builtin(builtin, declared, backend):
    problem = make_problem("poisson", gamma0=3, intercept=True, weighted=True, penalties=[builtin])
    expected = mr.solve(problem, n_starts=1)
    fit = mr.solve(problem.replace(penalties=[mr.CustomPenalty(declared, builtin.on)]), backend, n_starts=1)
    assert fit.certificate.proven
    assert fit.certificate.is_global == expected.certificate.is_global
    assert fit.objective == pytest.approx(expected.objective, rel=1e-8)
    assert compute_relative_error(fit.weights, expected.weights) < 1e-5
    np.testing.assert_allclose(fit.intercepts, expected.intercepts, atol=1e-5)


def test_ordering_constraint_gives_isotonic_regression():
    Y = np.random.default_rng(3).normal(size=(9, 8))
    ordered = mr.CustomConstraint(lambda W: W[:, :-1] <= W[:, 1:])
    fit = mr.solve(mr.Problem.from_shared(np.eye(9), Y, gamma=0, constraints=[ordered]))
    assert fit.certificate.is_global
    np.testing.assert_allclose(fit.weights, [isotonic_regression(y / 2).x for y in Y.T], atol=1e-7)


def test_penalty_variables_are_minimised_out():
    """The infimal convolution of the square and twice the absolute value is the Huber function."""

    def convolve_terms(W):
        outliers = cp.Variable(W.shape)
        return cp.sum_squares(W - outliers) + 0.6 * cp.sum(cp.abs(outliers))

    problem = make_problem(gamma0=5, penalties=[mr.CustomPenalty(convolve_terms)])
    fit = mr.solve(problem)
    expected = solve_by_cvxpy(problem, "squared", fit.laplacian, lambda W: (cp.sum(cp.huber(W, 0.3)), []))[0]
    assert fit.certificate.proven
    assert compute_relative_error(fit.weights, expected) < 2e-6
    assert fit.objective == pytest.approx(problem.objective(fit.weights, fit.graph))


@pytest.mark.parametrize("intercept", [False, True])
def test_penalty_on_scores_equals_loss(intercept):
    problem = make_problem(gamma0=5, intercept=intercept, shifted=True)
    penalty = mr.CustomPenalty(lambda z: cp.sum_squares(problem.y - z), on="scores")
    fit = mr.solve(problem.replace(loss=None, penalties=[penalty]), n_starts=1)
    expected = mr.solve(problem, n_starts=1)
    assert fit.certificate.proven
    assert fit.objective == pytest.approx(expected.objective, rel=1e-8)
    assert compute_relative_error(fit.weights, expected.weights) < 1e-5
    np.testing.assert_allclose(fit.intercepts, expected.intercepts, atol=1e-5)


@pytest.mark.parametrize("intercept", [False, True])
def test_constraint_on_scores(intercept):
    problem = make_problem(gamma0=np.inf, intercept=intercept)
    contrast = np.where(problem.X[:, 0] > 0, 1.0, -1.0) / problem.n_rows
    fair = problem.replace(constraints=[mr.CustomConstraint(lambda z: contrast @ z == 0.01, on="scores")])
    fit = mr.solve(fair)
    assert fit.certificate.is_global
    assert contrast @ problem.scores(fit.weights, fit.intercepts) == pytest.approx(0.01, abs=1e-7)
    assert not mr.certify(fair, mr.solve(problem).weights, build_complete_laplacian(5)).ok


@pytest.mark.parametrize(
    "settings", [{"gamma": 0}, {"gamma0": np.inf}, {"n": 1}, {"d": 160, "density": 0.05}]
)
def test_declared_terms_on_both_blocks(settings):
    cap = mr.CustomConstraint(lambda L: cp.diag(L) <= 2, on="L")
    problem = make_problem(constraints=[SIMPLEX, cap, mr.WeightBounds(upper=0.6)], **settings)
    fit = mr.solve(problem.replace(X=sp.csr_array(problem.X)), n_starts=1)
    assert fit.certificate.proven
    assert fit.weights.min() == 0 and fit.weights.max() <= 0.6
    assert fit.laplacian.diagonal().max() <= 2 + 1e-6
    np.testing.assert_allclose(fit.weights.sum(axis=1), 1, atol=1e-6)


def test_tiny_coefficients_do_not_disable_a_constraint():
    fit = mr.solve(make_problem(constraints=[mr.CustomConstraint(lambda W: 1e-12 * W >= 0)]))
    assert fit.certificate.proven and fit.weights.min() == 0


def test_large_penalty_gives_exact_zero():
    fit = mr.solve(make_problem(penalties=[mr.CustomPenalty(lambda W: 1e3 * cp.sum(cp.abs(W)))]))
    assert fit.certificate.proven and not fit.weights.any()


def test_terms_are_compiled_once_per_call(monkeypatch):
    calls = []
    compile_program = step.compile_weight_program
    monkeypatch.setattr(
        step, "compile_weight_program", lambda problem: calls.append(1) or compile_program(problem)
    )
    assert mr.solve(make_problem(gamma=5, gamma0=0.01, constraints=[SIMPLEX]), n_starts=3).certificate.proven
    assert len(calls) == 1


def bound_below(W):
    return W >= 1


def bound_total(W):
    return cp.sum(W) <= 2


def subtract_variable(W):
    return cp.sum_squares(W) - cp.Variable()


def apply_barrier(W):
    return -cp.sum(cp.log(W))


@pytest.mark.parametrize("backend", ["auto", "cvxpy"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {
                "constraints": [
                    mr.CustomConstraint(bound_below),
                    mr.WeightBounds(upper=5),
                    mr.CustomConstraint(bound_total),
                ]
            },
            r"no W satisfies CustomConstraint\(bound_below, on='W'\) and CustomConstraint\(bound_total",
        ),
        ({"penalties": [mr.CustomPenalty(subtract_variable)]}, "subtract_variable.*unbounded"),
        (
            {"penalties": [mr.CustomPenalty(apply_barrier)], "constraints": [mr.WeightBounds(upper=0)]},
            "apply_barrier.*infinite",
        ),
        ({"penalties": [mr.CustomPenalty(cp.trace)]}, "trace.*on='W'"),
    ],
)
def test_invalid_declaration_is_named(settings, message, backend):
    with pytest.raises(ValueError, match=message):
        mr.solve(make_problem(**settings), backend)


def test_variable_shared_with_penalty_is_rejected():
    centre = cp.Variable()
    penalty = mr.CustomPenalty(lambda W: cp.sum_squares(W - centre))
    with pytest.raises(ValueError, match="shares a CVXPY variable"):
        mr.solve(make_problem(penalties=[penalty], constraints=[mr.CustomConstraint(lambda _: centre >= 1)]))


def test_zero_optimum_of_loss_without_derivatives():
    """For y > 0 and small z, the two largest of y − z, z − y and z sum to the constant y."""
    loss = mr.CustomLoss(lambda y, z: cp.sum_largest(cp.vstack([y - z, z - y, z]), 2, axis=0))
    problem = make_problem()
    fit = mr.solve(problem.replace(loss=loss, y=np.abs(problem.y) + 1))
    assert fit.certificate.proven and not fit.weights.any()


def test_tiny_scale_is_not_proven_wrongly():
    """The objective is homogeneous in W and y, but CVXPY's cone for a square holds the constant 1."""

    def make_minimax_problem(scale):
        problem = make_problem(n=3, gamma0=np.inf)
        masks = [problem.task == task for task in problem.tasks]
        y = scale * problem.y
        penalty = mr.CustomPenalty(
            lambda z: cp.max(cp.hstack([cp.sum_squares((y - z)[m]) for m in masks])), "scores"
        )
        return problem.replace(y=y, loss=None, penalties=[penalty])

    expected = 1e-8 * mr.w_step(make_minimax_problem(1), build_complete_laplacian(3))
    solvers = BlockSolvers(make_minimax_problem(1e-8), Options("fast"))
    subproblem = WeightSubproblem(solvers.prepared, solvers.problem.prior_graph)
    W = solvers.weights.solve_subproblem(subproblem.fixed_block)
    certificate = verify_solution(subproblem, W, solvers.options, [verify_with_fast_solver])
    assert not certificate.ok or compute_relative_error(W, expected) < 2e-6


def limit_trace_by_variable(L):
    limit = cp.Variable()
    return [cp.trace(L) <= limit, limit <= 1]


def test_constraint_with_variable_is_checked_without_coupling():
    problem = make_problem(gamma=0, constraints=[mr.CustomConstraint(limit_trace_by_variable, "L")])
    fit = mr.solve(problem)
    assert fit.certificate.proven
    assert "L is infeasible" in mr.certify(problem, fit.weights, build_complete_laplacian(5)).reason
    positive_trace = mr.CustomConstraint(lambda L: cp.trace(L) == 1 + cp.Variable(nonneg=True), "L")
    with pytest.raises(mr.InfeasibleError):
        mr.solve(make_problem(n=1, constraints=[positive_trace]))


def test_variable_shared_between_blocks_is_rejected():
    limit = cp.Variable()
    on_weights = mr.CustomConstraint(lambda W: cp.norm(W, "fro") <= limit)
    on_graph = mr.CustomConstraint(lambda L: cp.trace(L) + limit <= 2, "L")
    with pytest.raises(ValueError, match="shares a CVXPY variable"):
        mr.solve(make_problem(constraints=[on_weights, on_graph]))


def test_infinite_bound():
    upper = np.array([np.inf, 0.1, np.inf])
    fit = mr.solve(
        make_problem(gamma0=5, constraints=[mr.CustomConstraint(lambda W: np.tile(upper, (5, 1)) >= W)]),
        "fast",
    )
    assert fit.certificate.proven
    expected = mr.w_step(make_problem(constraints=[mr.WeightBounds(upper=upper)]), fit.graph)
    assert compute_relative_error(fit.weights, expected) < 2e-6


def test_penalty_that_is_infinite_at_a_fixed_graph():
    barrier = mr.CustomPenalty(lambda L: -cp.log(1 - cp.trace(L)), "L")
    with pytest.raises(mr.InfeasibleError, match="infinite at the prior"):
        mr.solve(make_problem(gamma0=np.inf, penalties=[barrier]))


def test_estimator_takes_constraint_without_prox():
    problem = make_problem()
    sums_to_one = mr.CustomConstraint(lambda W: cp.sum(W, axis=1) == 1)
    model = mr.MRMTLRegressor(0, constraints=[sums_to_one]).fit(np.c_[problem.task, problem.X], problem.y)
    assert model.certificate_.proven
    np.testing.assert_allclose(model.coef_.sum(axis=1), 1, atol=1e-6)


def state_trace_norm_by_constraints(W):
    n, d = W.shape
    M = cp.Variable((n + d, n + d), symmetric=True)
    return cp.trace(M) / 2, [M >> 0, M[:n, n:] == W]


def state_trace_norm_by_partial_problem(W):
    n, d = W.shape
    M = cp.Variable((n + d, n + d), symmetric=True)
    return partial_optimize(cp.Problem(cp.Minimize(cp.trace(M) / 2), [M >> 0, M[:n, n:] == W]), [M])


@pytest.mark.parametrize("function", [state_trace_norm_by_constraints, state_trace_norm_by_partial_problem])
def test_semidefinite_constraint_inside_penalty(function):
    data = mr.datasets.make_curves(n_tasks=4, n_features=3, n_rows=8)
    problem = mr.Problem(data.X, data.y, data.task, penalties=[mr.TraceNorm(1)])
    expected = mr.solve(problem, n_starts=1)
    fit = mr.solve(problem.replace(penalties=[mr.CustomPenalty(function)]), n_starts=1)
    assert fit.certificate.proven
    np.testing.assert_allclose(fit.weights, expected.weights, atol=1e-5)
