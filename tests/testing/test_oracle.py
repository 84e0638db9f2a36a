import subprocess
import sys
import warnings
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from mrmtl_cvx.optimization import fast, reference
from mrmtl_cvx.optimization.interface import PrimalDualPoint

CASE = testing.get_case("squared")
REGULAR_CASES = [
    "squared",
    "huber",
    "logistic",
    "poisson",
    "absolute",
    "quantile",
    "hinge",
    "epsilon-insensitive",
]


def add_noise(answer, relative_norm=1e-6):
    noise = np.random.default_rng(0).normal(size=answer.shape)
    return answer + relative_norm * (np.linalg.norm(answer) or 1) * noise / np.linalg.norm(noise)


def scale_setting(problem, name, factor=1.01):
    return problem.replace(**{name: factor * getattr(problem, name)})


@pytest.mark.parametrize("case", testing.cases())
def test_steps_pass_at_1e_6(case):
    testing.assert_w_step(case.problem, case.given_L, add_noise(case.expected_W))
    testing.assert_l_step(case.problem, case.given_W, add_noise(case.expected_L))


@pytest.mark.parametrize("name", [*REGULAR_CASES, "strong-sharing", "graph-sparse", "shifted-weights"])
def test_fit_passes_at_1e_6(name):
    problem = testing.get_case(name).problem
    fit = mr.solve(problem, tol=1e-8)
    testing.assert_stationary(problem, add_noise(fit.weights), add_noise(fit.laplacian))


def test_fit_passes_with_sensitive_l_step():
    problem = CASE.problem.replace(X=np.ones((22, 1)), y=1000 + CASE.problem.task / 2, C=1e5)
    fit = mr.solve(problem, tol=1e-9)
    W = add_noise(fit.weights)
    assert not testing.judge_l_step(problem, W, fit.laplacian).ok
    testing.assert_stationary(problem, W, fit.laplacian)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["C", "gamma", "gamma0"])
@pytest.mark.parametrize("name", REGULAR_CASES)
def test_one_percent_error_is_diagnosed(name, setting):
    case = testing.get_case(name)
    problem = case.problem
    wrong = scale_setting(case.problem, setting)
    if setting == "gamma0":
        verdict = testing.judge_l_step(problem, case.given_W, mr.l_step(wrong, case.given_W))
    else:
        verdict = testing.judge_w_step(problem, case.given_L, mr.w_step(wrong, case.given_L))
    term = {"C": "loss", "gamma": "graph"}.get(setting, setting)
    assert verdict.diagnoses == (
        f"{setting} is 1.01 times what it should be: the answer is exact for {term} x 1.01",
    )
    fit = mr.solve(wrong, tol=1e-8)
    assert not testing.judge_stationary(problem, fit.weights, fit.laplacian).ok


def test_default_tolerance_adapts():
    weak = CASE.problem.replace(gamma=1e-3)
    W, wrong = (mr.w_step(problem, CASE.given_L) for problem in (weak, scale_setting(weak, "gamma")))
    change = np.linalg.norm(wrong - W) / np.linalg.norm(W)
    assert 2e-6 < change < 2e-5
    assert not testing.judge_w_step(weak, CASE.given_L, wrong).ok
    testing.assert_w_step(weak, CASE.given_L, add_noise(W))
    testing.assert_w_step(CASE.problem, CASE.given_L, add_noise(CASE.expected_W, change))


def test_explicit_tolerance():
    testing.assert_w_step(CASE.problem, CASE.given_L, add_noise(CASE.expected_W, 1e-3), tol=2e-3)
    assert not testing.judge_w_step(CASE.problem, CASE.given_L, add_noise(CASE.expected_W, 1e-7), tol=1e-8).ok
    with pytest.raises(ValueError, match="tol must be"):
        testing.assert_w_step(CASE.problem, CASE.given_L, CASE.expected_W, tol=np.nan)


@pytest.mark.slow
def test_small_weights_of_large_feature_are_verified():
    problem = CASE.problem.replace(X=CASE.problem.X * [1e7, 1, 1])
    W = mr.w_step(problem, CASE.given_L)
    testing.assert_w_step(problem, CASE.given_L, W * (1 + 1e-6))
    with pytest.raises(AssertionError, match="feature 0"):
        testing.assert_w_step(problem, CASE.given_L, W * [0, 1, 1])


def test_multiple_stationary_points():
    case = testing.get_case("several-fixed-points")
    for W, L in case.fixed_points:
        testing.assert_stationary(case.problem, W, L)
    assert not testing.judge_stationary(case.problem, case.fixed_points[0][0], case.fixed_points[2][1]).ok


def test_zero_gamma_accepts_feasible_graphs():
    problem = CASE.problem.replace(gamma=0)
    testing.assert_l_step(problem, CASE.given_W, CASE.given_L)
    assert not testing.judge_l_step(problem, CASE.given_W, -CASE.given_L).ok
    forbidden = problem.replace(constraints=[mr.ForbidEdges([(1, 2)])])
    assert not testing.judge_l_step(forbidden, CASE.given_W, CASE.given_L).ok


def test_failure_reports_error_and_location():
    case = testing.get_case("text-labels")
    W = case.expected_W.copy()
    W[2, 1] += 0.01 * np.linalg.norm(W)
    with pytest.raises(
        AssertionError, match=r"(?s)error is 1.0e-02.*W\[2, 1\], of the task labelled 'NA':"
    ) as failure:
        testing.assert_w_step(case.problem, case.given_L, W)
    assert "stopped early" not in str(failure.value)


@pytest.mark.parametrize(
    "W", [None, "W", [[1], [1, 2]], np.zeros(12), *(np.full((4, 3), v) for v in (np.nan, 1e200, 1j))]
)
def test_malformed_answer_fails(W):
    with pytest.raises(AssertionError, match=r"^W "):
        testing.assert_w_step(CASE.problem, CASE.given_L, W)
    with pytest.raises(AssertionError, match=r"^W "):
        testing.assert_stationary(CASE.problem, W, CASE.given_L)


def test_list_and_sparse_inputs():
    testing.assert_l_step(CASE.problem, CASE.given_W.tolist(), sp.csr_array(CASE.expected_L))


def test_invalid_given_laplacian():
    with pytest.raises(ValueError, match="adjacency"):
        testing.assert_w_step(CASE.problem, 1 - np.eye(4), CASE.expected_W)


def test_uncertified_reference_raises_oracle_error(monkeypatch):
    monkeypatch.setattr(reference.WeightReference, "iterate_results", lambda *_, **__: iter(()))
    monkeypatch.setattr("mrmtl_cvx.optimization.certificates.conic.MAX_BACKWARD_ERROR", -1.0)
    unproven = CASE.problem.replace(penalties=[mr.CustomPenalty(cp.norm1)])
    with pytest.raises(testing.OracleError, match="has not judged your answer"):
        testing.assert_w_step(unproven, CASE.given_L, 0 * CASE.expected_W)
    testing.assert_w_step(CASE.problem, CASE.given_L, CASE.expected_W)  # A proof needs no reference.
    assert not issubclass(testing.OracleError, AssertionError)


def test_warning_filters_are_unchanged(monkeypatch):
    """They are process-wide, so changing them is unsafe in threads."""
    fit = mr.solve(CASE.problem, n_starts=1)
    callers = []
    catch_warnings = warnings.catch_warnings

    def record_caller(**options):
        callers.append(sys._getframe(1).f_globals["__name__"])
        return catch_warnings(**options)

    monkeypatch.setattr(warnings, "catch_warnings", record_caller)
    assert not testing.judge_stationary(CASE.problem, 1.001 * fit.weights, fit.graph).ok
    assert not testing.judge_clustered(CASE.problem, 0 * fit.weights, 2).ok
    assert not [name for name in callers if name.startswith("mrmtl_cvx.testing")]


@pytest.mark.slow
def test_import_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; from mrmtl_cvx import testing; testing.cases()"
    subprocess.run([sys.executable, "-c", code], check=True)


@dataclass(frozen=True)
class Quartic(mr.SmoothLoss):
    factors: tuple = (1, 4, 12)

    def cvxpy(self, y, z):
        return cp.power(y - z, 4)

    def value(self, y, z):
        return self.factors[0] * (z - y) ** 4

    def slope(self, y, z):
        return self.factors[1] * (z - y) ** 3

    def curvature(self, y, z):
        return self.factors[2] * (z - y) ** 2


class WrongKinks(mr.Absolute):
    def kinks(self, y):
        return [(y, -1, 2)]


@pytest.mark.parametrize(
    "loss", [*mr.modeling.terms.losses.LOSSES, Quartic(), mr.CustomLoss(lambda y, z: cp.abs(y - z))], ids=str
)
def test_check_loss_accepts(loss):
    testing.check_loss(loss)


@pytest.mark.parametrize(
    ("loss", "fault"),
    [
        (Quartic((2, 8, 24)), "its value"),
        (Quartic((1, 2, 6)), "its slope"),
        (Quartic((1, 4, 6)), "its curvature"),
        (WrongKinks(), "its kinks"),
        (mr.CustomLoss(lambda y, z: cp.sqrt(z)), "not convex"),
        (mr.CustomLoss(lambda y, z: cp.sum_squares(y - z)), "one value per row"),
    ],
)
def test_check_loss_rejects(loss, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_loss(loss)


def test_factor_needs_enough_entries():
    case = testing.get_case("two-tasks")
    L = mr.l_step(scale_setting(case.problem, "gamma0"), case.given_W)
    (diagnosis,) = testing.judge_l_step(case.problem, case.given_W, L).diagnoses
    assert diagnosis.startswith("the error is unexplained")


def test_faulty_fast_path_keeps_verdicts(monkeypatch):
    wrong = 1.01 * CASE.expected_W
    monkeypatch.setattr(fast.SmoothSolver, "iterate_points", lambda *_: iter([PrimalDualPoint(wrong)]))
    assert not testing.judge_w_step(CASE.problem, CASE.given_L, wrong).ok
    testing.assert_w_step(CASE.problem, CASE.given_L, CASE.expected_W)
