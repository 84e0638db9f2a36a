"""Cases in other conventions, against the objectives as their authors state them."""

import runpy

import cvxpy as cp
import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import Lasso

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from mrmtl_cvx.modeling.terms.losses import LOSSES
from tests.helpers import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "accelerated_gradient.py"))
MALSAR = EXAMPLE["MALSAR"]
least_srmtl = EXAMPLE["least_srmtl"]
LOGISTIC = testing.Convention("logistic", mean=True, intercept=True, penalty="l1", transposed=True)
CASES = {case.name: case for case in MALSAR.cases()}
CLASS_CASES = {case.name: case for case in LOGISTIC.cases()}


def solve_malsar(case, graph=1, penalty=1, ridge=1, **options):
    rhos = graph * case.rho_graph, penalty * case.rho_penalty, ridge * case.rho_ridge
    return least_srmtl(case.Xs, case.ys, case.R, *rhos, **options)


def solve_logistic(case, mean=True, intercept=True, max_iter=5000):
    """FISTA on W and the intercepts together."""
    Xs = [np.c_[X, np.full(len(X), intercept)] for X in case.Xs]
    divisors = [len(X) if mean else 1 for X in Xs]
    is_penalized = np.c_[[1] * (Xs[0].shape[1] - 1) + [0]]
    lipschitz = max(np.linalg.norm(X, 2) ** 2 / 4 / divisor for X, divisor in zip(Xs, divisors))
    lipschitz += 2 * case.rho_graph * np.linalg.norm(case.L, 2) + 2 * case.rho_ridge
    W = extrapolated = np.zeros((len(is_penalized), len(Xs)))
    t = 1.0
    for _ in range(max_iter):
        slopes = [
            -X.T @ (y * expit(-y * (X @ w))) / divisor
            for X, y, w, divisor in zip(Xs, case.ys, extrapolated.T, divisors)
        ]
        gradient = np.transpose(slopes) + 2 * is_penalized * (
            case.rho_graph * extrapolated @ case.L + case.rho_ridge * extrapolated
        )
        V = extrapolated - gradient / lipschitz
        previous = W
        W = np.sign(V) * np.maximum(abs(V) - is_penalized * case.rho_penalty / lipschitz, 0)
        if np.linalg.norm(W - extrapolated) <= 1e-10 * np.linalg.norm(W):
            break
        previous_t = t
        t = (1 + np.sqrt(1 + 4 * t * t)) / 2
        extrapolated = W + (previous_t - 1) / t * (W - previous)
    return W[:-1], W[-1]


@pytest.mark.parametrize("case", CASES.values())
def test_example_passes(case):
    EXAMPLE["test_least_srmtl"](case)


@pytest.mark.slow
@pytest.mark.parametrize("case", CLASS_CASES.values())
def test_logistic_convention_passes(case):
    W, intercepts = solve_logistic(case)
    case.assert_answer(W, intercepts)
    np.testing.assert_allclose(
        np.r_[case.expected_W, [case.expected_intercepts]], np.r_[W, [intercepts]], atol=1e-5
    )


def test_cases_cover_present_and_absent_terms():
    for cases in (CASES.values(), CLASS_CASES.values()):
        for term in ("rho_ridge", "rho_graph", "rho_penalty"):
            assert {getattr(case, term) > 0 for case in cases} == {False, True}
        assert sum(case.rho_ridge == 0 for case in cases) >= 8
        assert all(case.expected_W.any() for case in cases)
        assert any(not case.expected_W.all() for case in cases)


def test_scikit_learn_lasso_passes():
    lasso = testing.Convention(
        loss_factor=0.5, mean=True, ridge_factor=0, graph_factor=0, penalty="l1", intercept=True
    )
    for case in lasso.cases():
        if case.rho_penalty:
            fits = [Lasso(case.rho_penalty, tol=1e-12).fit(X, y) for X, y in zip(case.Xs, case.ys)]
            case.assert_answer([fit.coef_ for fit in fits], [fit.intercept_ for fit in fits])


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "penalty"), list(zip(LOSSES, 4 * ["l21", None, "trace_norm", "l1"])))
def test_factors_match_stated_objective(loss, penalty):
    factors = {"loss_factor": 3, "ridge_factor": 0.5, "graph_factor": 0.25, "penalty_factor": 2}
    norms = {
        "l1": lambda W: cp.sum(cp.abs(W)),
        "l21": lambda W: cp.mixed_norm(W.T, 2, 1),
        "trace_norm": cp.normNuc,
    }
    for case in testing.Convention(loss, **factors, penalty=penalty).cases()[:2]:
        W = cp.Variable(case.expected_W.shape)
        cost = 3 * sum(cp.sum(LOSSES[loss]().cvxpy(y, X @ w)) for X, y, w in zip(case.Xs, case.ys, W))
        cost += case.rho_ridge / 2 * cp.sum_squares(W) + case.rho_graph / 4 * cp.sum_squares(case.R.T @ W)
        cp.Problem(cp.Minimize(cost + (2 * case.rho_penalty * norms[penalty](W) if penalty else 0))).solve(
            "SCS", eps=1e-10
        )
        assert case.expected_W.any()
        case.assert_answer(W.value)
        assert not case.judge(0 * W.value).ok
        np.testing.assert_allclose(case.expected_W, W.value, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "solver", "diagnosis"),
    [
        (
            "ordinary",
            lambda case: solve_malsar(case, graph=3, penalty=0.7),
            "exact for graph x 3, penalty x 0.7",
        ),
        (
            "ordinary",
            lambda case: solve_malsar(case, 2, 0, 0),
            "exact for loss x 0.5, ridge x 0, penalty x 0",
        ),
        ("no-penalty", lambda case: solve_malsar(case, 2, 2, 0), "exact for loss x 0.5, ridge x 0"),
        ("ordinary-no-ridge", lambda case: solve_malsar(case, 2, 2), "exact for loss x 0.5"),
        ("ordinary-no-ridge", lambda case: solve_malsar(case, penalty=1.01), "exact for penalty x 1.01"),
        (
            "ordinary-no-ridge",
            lambda case: least_srmtl(case.Xs, case.ys, case.R, case.rho_graph, case.rho_penalty, 0.3),
            "exact with a ridge term of 0.3 ‖W‖²",
        ),
        (
            "ordinary-no-ridge",
            lambda case: solve_malsar(case, max_iter=7),
            "accelerated gradient descent from W = 0 is after 7 steps",
        ),
        ("ordinary", lambda case: solve_malsar(case).T, "one row for each feature"),
        ("as-many-tasks-as-features", lambda case: solve_malsar(case).T, "one row for each feature"),
    ],
)
def test_diagnoses_use_convention_terms(name, solver, diagnosis):
    (actual,) = CASES[name].judge(solver(CASES[name])).diagnoses
    assert actual.endswith(diagnosis)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "diagnosis"),
    [
        ({"mean": False}, "exact with the loss summed over each task's rows"),
        ({"intercept": False}, "exact with no intercept"),
        ({"max_iter": 10}, "after 10 steps"),
    ],
)
def test_averaging_and_intercept_diagnoses(mistake, diagnosis):
    (actual,) = CLASS_CASES["ordinary"].judge(*solve_logistic(CLASS_CASES["ordinary"], **mistake)).diagnoses
    assert actual.endswith(diagnosis)


def test_worst_entry_uses_convention_layout():
    W = CASES["ordinary"].expected_W
    W[2, 0] += 1
    assert "W[2, 0], of the task labelled 0:" in str(CASES["ordinary"].judge(W))
    assert CASES["ordinary"].judge(CASES["ordinary"].expected_W).ok


def test_custom_data():
    Xs = [[[1.0], [2.0]], [[1.0]]]
    ys = [[1.0, 2.0], [4.0]]
    # The gradient of ½(5(a − 1)² + (b − 4)²) + ½(a − b)² vanishes at a = 14/11, b = 29/11.
    case = MALSAR.case(Xs, ys, [[1, -1], [-1, 1]], rho_graph=0.5)
    case.assert_answer([[14 / 11, 29 / 11]])
    assert not case.judge([[14 / 11, 29.01 / 11]]).ok


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MALSAR.case([[[1.0, 2.0]]], [[1.0]]), "do not fix an answer"),
        (lambda: testing.Convention("logistic").case([[[1.0], [-1.0]]], [[1, -1]]), "too flat"),
        (lambda: testing.Convention("hinge", ridge_factor=0).cases(), "no case"),
        (lambda: testing.Convention().case([[[1.0]]], [[1.0]], rho_penalty=1), "no penalty term"),
        (lambda: testing.Convention(penalty="lasso"), "one of l1"),
        (lambda: testing.Convention(loss_factor=0), "loss_factor must be"),
    ],
)
def test_invalid_case_raises(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_case_round_trip(tmp_path):
    case = testing.Convention(mr.Huber(0.5), loss_factor=2, intercept=True, transposed=True).cases()[1]
    testing.write_case(case, tmp_path / "case.json")
    loaded = testing.read_case(tmp_path / "case.json")
    assert (loaded.name, loaded.convention) == (case.name, case.convention)
    loaded.assert_answer(case.expected_W, case.expected_intercepts)
