"""The extended-precision W-step, its certificate and the escalation from float64."""

from dataclasses import replace
from decimal import Context, Decimal, Inexact, localcontext
from fractions import Fraction

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.modeling.terms.decimals import compute_thin_svd, to_decimals, use_extended_precision
from mrmtl_cvx.optimization.definitions import define_problem
from mrmtl_cvx.optimization.extended import ExtendedSolver, linalg
from mrmtl_cvx.optimization.extended import solver as extended
from mrmtl_cvx.optimization.extended.step import DecimalStep
from mrmtl_cvx.optimization.interface import Options
from tests.helpers import stress_trials as stress
from tests.helpers.stress_term_cases import make_term_case


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "seed"),
    [
        pytest.param("terms", 70265, id="hinge_weights_below_intercept_roundoff"),
        pytest.param("terms", 71564, id="zero_sum_subgradients_large_features"),
        pytest.param("terms", 70347, id="separable_with_intercepts"),
        pytest.param("terms", 71856, id="squared_hinge_hard_margin"),
        pytest.param("terms", 71742, id="huber_zero_curvature"),
        pytest.param("terms", 70545, id="ill_conditioned_hinge"),
        pytest.param("terms", 70234, id="trace_norm_repeated_rejections"),
        pytest.param("terms", 72335, id="trace_norm_slow_convergence"),
        pytest.param("terms", 70900, id="duplicate_rows_and_features"),
        pytest.param("terms", 71834, id="active_bounds_at_zero"),
        pytest.param("terms", 110178, id="correct weights that float64 rejects"),
        pytest.param("plain", 692, id="sensitive_to_input_roundoff"),
    ],
)
def test_ill_conditioned_cases_are_certified(family, seed):
    assert stress.run_trial(seed, "fast", family=family).outcome == "right"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_duality_gap_bounds_distance(seed):
    case = make_term_case(seed)
    rng = np.random.default_rng(seed)
    problem = define_problem(case.build_problem())
    n = len(case.prior)
    d = case.X.shape[1]
    solver = ExtendedSolver(problem, Options())
    W = solver.solve_subproblem(problem.prior_graph)
    intercepts = problem.best_intercepts(W) if case.intercept else None
    expected = stress.solve_precise_w_step(case, case.prior, W, intercepts).value
    assert np.linalg.norm(W - expected) <= 1e-12 * np.linalg.norm(expected) + 1e-30
    point = next(solver.iterate_points(problem.prior_graph, W))
    with use_extended_precision():
        step = DecimalStep(problem)
        for noise_scale in (1e-9, 1e-3, 1):
            factors = 1 + noise_scale * rng.normal(size=(n, d + case.intercept))
            V = step.project_onto_bounds(point.primal * to_decimals(factors))
            gap = step.compute_gap(step.build_regulariser(problem.prior_graph), replace(point, primal=V))
            error = np.linalg.norm(V[:, :d].astype(float) - expected)
            assert error <= float(gap.sqrt()) + 1e-13 * abs(expected).max()


def make_hard_margin_problem():
    """Return a squared-hinge problem and its optimal weight.

    The support vectors are 2x = 2e12 apart, and C · 2(1 − xw)² + w² has its minimum at w = 2Cx/(1 + 2Cx²).
    """
    x = 10**12
    X = np.array([[3.0 * x], [1.0 * x], [5.0 * x]])
    problem = mr.Problem(X, [1, -1, 1], [0, 0, 0], "squared_hinge", intercept=True)
    expected = float(Fraction(2 * x, 1 + 2 * x**2))
    return problem, expected


def test_solver_ignores_caller_decimal_context():
    problem, expected = make_hard_margin_problem()
    with localcontext(Context(prec=3, traps=[Inexact])):
        W = ExtendedSolver(define_problem(problem), Options()).solve_subproblem(problem.prior_graph)
    assert W.item() == pytest.approx(expected, rel=1e-13, abs=0)


@pytest.mark.slow
def test_perturbed_weights_are_rejected():
    problem = make_term_case(70347).build_problem()
    fit = mr.solve(problem, n_starts=1)
    assert mr.certify(problem, fit.weights, fit.laplacian).proven
    assert not mr.certify(problem, fit.weights * (1 + 3e-6), fit.laplacian).weights.ok


@pytest.mark.parametrize("loss", ["squared", "quantile", "hinge", "logistic"])
def test_well_conditioned_fit_uses_float64(loss, monkeypatch):
    monkeypatch.setattr(ExtendedSolver, "__init__", None)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 4))
    task = np.arange(90) % 6
    y = np.sign(X[:, 0] + rng.normal(size=90))
    assert mr.solve(mr.Problem(X, y, task, loss, penalties=[mr.L21(1)], intercept=True)).certificate.proven


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["MAX_STEPS", "MAX_ENTRIES"])
def test_exceeded_limit_is_uncertified(limit, monkeypatch):
    monkeypatch.setattr(extended, limit, 5)
    assert stress.run_trial(70545, "fast", family="terms").outcome == "uncertified"


def test_line_search_does_not_increase_objective():
    # The slope is −1 up to 1e-9, then 0.01 up to 0.9, then 1: only steps up to 1e-7 decrease the function.
    def compute_slope(step):
        return min(max((step - Decimal("1e-9")) * 10**15, -1), Decimal("0.01")) + (step > Decimal("0.9"))

    with use_extended_precision():
        assert 0 < linalg.search_line(compute_slope, Decimal(-1)) <= 1.02e-7


@pytest.mark.parametrize("transposed", [False, True])
def test_svd_resolves_tiny_singular_values(transposed):
    with use_extended_precision():
        small_singular_value = Decimal("1e-50")
        rotation = to_decimals(np.array([[3, -4, 0], [4, 3, 0], [0, 0, 5]])) / 5
        right_vectors = np.hstack([rotation, 0 * rotation[:, :1]])
        M = rotation[::-1].T @ np.diag([7, small_singular_value, 0]) @ right_vectors
        if transposed:
            M = M.T
        U, values, Vt = compute_thin_svd(M)
        assert abs(np.sort(values) - [0, small_singular_value, 7]).max() < 1e-130
        assert abs(U * values @ Vt - M).max() < 1e-130


@pytest.mark.slow
@pytest.mark.parametrize(("doubles_only", "outcome"), [(True, "uncertified"), (False, "right")])
def test_duplicate_rows_with_opposite_targets(doubles_only, outcome):
    assert stress.run_trial(100289, "fast", family="terms", doubles_only=doubles_only).outcome == outcome
