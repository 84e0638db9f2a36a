"""Penalties and bounds on W, and user-defined CVXPY terms."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import lsq_linear

import mrmtl_cvx as mr
from tests.helpers.precise import solve_l_step
from tests.helpers.reference_solutions import (
    FORMULAS,
    build_complete_laplacian,
    build_design_matrix,
    compute_objective,
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    project_by_nnls,
    solve_by_qr,
)


def shrink_singular_values(W, threshold):
    U, values, Vt = np.linalg.svd(W, full_matrices=False)
    return U * np.maximum(values - threshold, 0) @ Vt


PROXIMAL_OPERATORS = {
    mr.L1: lambda W, threshold: np.sign(W) * np.maximum(abs(W) - threshold, 0),
    mr.L21: lambda W, threshold: W * (1 - threshold / np.maximum(np.linalg.norm(W, axis=0), threshold)),
    mr.TraceNorm: shrink_singular_values,
}
NORMS = {
    mr.L1: lambda W: abs(W).sum(),
    mr.L21: lambda W: np.linalg.norm(W, axis=0).sum(),
    mr.TraceNorm: lambda W: np.linalg.norm(W, "nuc"),
}


def run_proximal_gradient(problem, L, proximal):
    A = build_design_matrix(problem).toarray()
    W = np.zeros((5, 3))
    hessian = 2 * (A.T @ A + np.kron(np.eye(5) + problem.gamma * L, np.eye(3)))
    step = 1 / np.linalg.norm(hessian, 2)
    for _ in range(1000):
        W = proximal(W - step * (hessian @ W.ravel() - 2 * A.T @ problem.y).reshape(5, 3), step)
    return W


@pytest.mark.parametrize("strength", [4, 1e3])
@pytest.mark.parametrize("penalty", PROXIMAL_OPERATORS)
def test_penalties_match_proximal_gradient(penalty, strength):
    problem = make_problem(gamma=0.2, gamma0=5, penalties=[penalty(strength)])
    fit = mr.solve(problem)
    W = fit.weights
    L = fit.laplacian
    expected = run_proximal_gradient(
        problem, L, lambda W, step: PROXIMAL_OPERATORS[penalty](W, strength * step)
    )
    assert compute_relative_error(W, expected) < 1e-6
    assert fit.objective == pytest.approx(
        compute_objective(problem, "squared", W, L) + strength * NORMS[penalty](W)
    )
    assert fit.certificate.proven
    assert fit.backends["W"] == "fast"
    assert not mr.certify(problem, W + 1e-4, L).ok


@pytest.mark.parametrize(
    ("lower", "upper"), [(0, np.inf), (-0.2, 0.3), ([-np.inf, 0, 0.5], [0, np.inf, 0.6])]
)
def test_weight_bounds(lower, upper):
    problem = make_problem(constraints=[mr.WeightBounds(lower, upper)])
    L = make_random_laplacian(5)
    stacked = np.vstack(
        [build_design_matrix(problem).toarray(), np.kron(np.linalg.cholesky(np.eye(5) + L).T, np.eye(3))]
    )
    bounds = [np.broadcast_to(bound, (5, 3)).ravel() for bound in (lower, upper)]
    expected = lsq_linear(stacked, np.r_[problem.y, np.zeros(15)], bounds, "bvls").x
    assert compute_relative_error(mr.w_step(problem, L).ravel(), expected) < 1e-6


def test_custom_weight_constraint():
    problem = make_problem(gamma0=5, constraints=[mr.CustomConstraint(lambda W: cp.sum(W, axis=1) == 1)])
    fit = mr.solve(problem)
    expected = run_proximal_gradient(
        problem, fit.laplacian, lambda W, _: W - W.mean(axis=1, keepdims=True) + 1 / 3
    )
    assert compute_relative_error(fit.weights, expected) < 1e-6
    assert fit.backends["L"] == "fast"


def test_custom_weight_penalty():
    problem = make_problem(penalties=[mr.CustomPenalty(lambda W: 3 * cp.sum_squares(W))])
    L = build_complete_laplacian(5)
    expected = solve_by_qr(make_problem(C=1 / 4, gamma=1 / 4), L)
    assert compute_relative_error(mr.w_step(problem, L), expected) < 1e-6


def test_custom_graph_constraint():
    degree_bound = mr.CustomConstraint(lambda L: [cp.diag(L) <= 2], on="L")
    fit = mr.solve(make_problem(gamma=0.2, constraints=[degree_bound]))
    L = fit.laplacian
    assert (
        compute_relative_error(
            L, solve_l_step(fit.weights, build_complete_laplacian(5), 1, L, degrees=(0, 2))
        )
        < 1e-6
    )
    assert fit.backends == {"W": "fast", "L": "fast (SCS)"}
    assert fit.certificate.proven


def test_custom_graph_penalty():
    problem = make_problem(gamma=0.2, gamma0=3, penalties=[mr.CustomPenalty(cp.trace, on="L")])
    fit = mr.solve(problem)
    W = fit.weights
    L = fit.laplacian
    assert (
        compute_relative_error(
            L, project_by_nnls(build_complete_laplacian(5) - W @ W.T / 3 - np.eye(5) / 0.6)
        )
        < 1e-6
    )
    assert fit.objective == pytest.approx(compute_objective(problem, "squared", W, L) + np.trace(L))


def build_concave_term(*arguments):
    """Return a concave expression, as a loss of (y, z) or as a penalty on one variable."""
    if len(arguments) == 2:
        return -cp.square(arguments[-1])
    return -cp.sum_squares(arguments[0])


def exclude_unit_ball(variable):
    return cp.sum_squares(variable) >= 1


@pytest.mark.parametrize("backend", ["auto", "cvxpy"])
@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"loss": mr.CustomLoss(build_concave_term)}, "build_concave_term"),
        ({"penalties": [mr.CustomPenalty(build_concave_term)]}, "build_concave_term"),
        ({"penalties": [mr.CustomPenalty(build_concave_term, on="L")]}, "build_concave_term"),
        ({"constraints": [mr.CustomConstraint(exclude_unit_ball)]}, "exclude_unit_ball"),
        ({"constraints": [mr.CustomConstraint(exclude_unit_ball, on="L")]}, "exclude_unit_ball"),
    ],
)
def test_nonconvex_error_names_term(settings, name, backend):
    with pytest.raises(mr.NotConvexError, match=name):
        mr.solve(make_problem().replace(**settings), backend)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"loss": mr.CustomLoss(lambda y, z: cp.sum_squares(y - z))}, "one value per row"),
        (lambda: {"penalties": [mr.CustomPenalty(cp.abs)]}, "scalar"),
        (lambda: {"penalties": [mr.CustomPenalty(lambda W: 1.0)]}, "CVXPY expression"),
        (lambda: {"penalties": [mr.L1(-1)]}, "strength"),
        (lambda: {"penalties": [cp.norm1]}, "CustomPenalty"),
        (lambda: {"constraints": [mr.CustomConstraint(lambda W: True)]}, "CVXPY constraint"),
        (lambda: {"constraints": [mr.CustomConstraint(exclude_unit_ball, on="S")]}, "on must be"),
        (lambda: {"constraints": [mr.WeightBounds([0, 0])]}, "3 features"),
        (lambda: {"constraints": [mr.WeightBounds(1, 0)]}, "contradictory"),
    ],
)
def test_malformed_terms(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mr.solve(make_problem().replace(**settings()))


@pytest.mark.parametrize(
    "constraints",
    [
        [mr.WeightBounds(lower=1), mr.WeightBounds(upper=0)],
        [mr.WeightBounds(lower=0), mr.CustomConstraint(lambda W: cp.sum(W) <= -1)],
        [mr.CustomConstraint(lambda L: cp.trace(L) <= -1, on="L")],
        [mr.EdgeBounds(lower=1), mr.CustomConstraint(lambda L: cp.norm(L, "fro") <= 1, on="L")],
    ],
)
def test_conflicting_constraints_raise(constraints):
    with pytest.raises(mr.InfeasibleError, match="contradictory"):
        mr.solve(make_problem(constraints=constraints))


@pytest.mark.parametrize(
    ("settings", "block"),
    [
        ({"penalties": [mr.CustomPenalty(cp.norm1)]}, "W"),
        ({"constraints": [mr.CustomConstraint(lambda W: W >= 0)]}, "W"),
        ({"penalties": [mr.CustomPenalty(cp.trace, on="L")]}, "L"),
    ],
)
def test_fast_backend_supports_declared_terms(settings, block):
    fit = mr.solve(make_problem(**settings), "fast")
    assert fit.certificate.proven
    assert fit.backends[block] == "fast (SCS)"


@pytest.mark.slow
@pytest.mark.parametrize("penalty", PROXIMAL_OPERATORS)
@pytest.mark.parametrize("loss", FORMULAS)
def test_loss_penalty_combinations(loss, penalty):
    problem = make_problem(loss, penalties=[penalty(1)])
    fit = mr.solve(problem)
    W = fit.weights
    L = fit.laplacian
    perturbations = 1e-3 * np.random.default_rng(0).normal(size=(30, 5, 3))
    expected = compute_objective(problem, loss, W, L) + NORMS[penalty](W)
    perturbed_objectives = [
        compute_objective(problem, loss, V, L) + NORMS[penalty](V) for V in W + perturbations
    ]
    assert fit.certificate.ok
    assert fit.objective == pytest.approx(expected)
    assert expected < min(perturbed_objectives)


def test_multiple_array_bounds():
    bounds = [mr.WeightBounds(np.zeros(3)), mr.WeightBounds(upper=np.ones(3))]
    W = mr.w_step(make_problem(constraints=bounds), build_complete_laplacian(5))
    assert (W.min(), W.max()) == pytest.approx((0, 1), abs=1e-7)


def test_constraint_with_auxiliary_variable():
    range_constraint = mr.CustomConstraint(lambda W: cp.abs(W - cp.Variable()) <= 0.1)
    W = mr.w_step(make_problem(constraints=[range_constraint]), build_complete_laplacian(5))
    assert np.ptp(W) == pytest.approx(0.2)


def test_single_task_graph_constraint_is_infeasible():
    with pytest.raises(mr.InfeasibleError):
        mr.solve(make_problem(n=1, constraints=[mr.CustomConstraint(lambda L: cp.trace(L) >= 1, on="L")]))


@pytest.mark.parametrize("term_type", [mr.CustomPenalty, mr.CustomConstraint])
def test_parameter_name_reveals_missing_on(term_type):
    with pytest.raises(ValueError, match='pass on="L"'):
        term_type(lambda L: cp.sum(L))
    with pytest.raises(ValueError, match='pass on="scores"'):
        term_type(lambda scores: cp.sum(scores))
    assert term_type(lambda L: cp.sum(L), on="W").on == term_type(cp.norm1).on == "W"


def test_loss_of_one_argument_is_rejected():
    with pytest.raises(TypeError, match=r"CustomLoss takes a function of \(y, z\)"):
        mr.CustomLoss(lambda residual: cp.abs(residual))
