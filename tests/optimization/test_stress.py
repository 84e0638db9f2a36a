"""A sample of the stress benchmark, and tests of its high-precision verification."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from benchmarks.stress import main
from tests.helpers import precise
from tests.helpers import stress_trials as stress
from tests.helpers.stress_cases import LOSSES, TERMS, make_case
from tests.helpers.stress_term_cases import TERM_LOSSES, make_term_case

CLARABEL = {"solver": "CLARABEL", "tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "count"), [("plain", 200), ("terms", 100)])
def test_fast_backend_in_float64(family, count):
    trials = [stress.run_trial(seed, "fast", family=family, doubles_only=True) for seed in range(count)]
    assert [trial for trial in trials if trial.outcome in (*stress.FAULTS, "unjudged")] == []
    assert sum(trial.outcome in stress.CERTIFIED for trial in trials) >= 0.99 * len(trials)


@pytest.mark.parametrize("seed", [326, 412, 533, 726, 892, 982])
def test_ill_conditioned_cases(seed):
    assert stress.run_trial(seed, "fast", doubles_only=True).outcome == "right"


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(692, id="one ulp in X moves the optimum by 1e-4"),
        pytest.param(2027, id="cancelling slopes", marks=pytest.mark.slow),
    ],
)
def test_no_false_certificate_at_rounding_limit(seed):
    """Whether float64 suffices for these problems depends on the BLAS kernel and the NumPy version."""
    assert stress.run_trial(seed, "fast", doubles_only=True).outcome in ("right", "uncertified")


@pytest.mark.slow
def test_command_reports_losses(capsys):
    assert main(["--problems", "9", "--first-seed", "9"]) == 0
    rows = parse_table_rows(capsys.readouterr().out)
    for backend in ("fast", "cvxpy"):
        assert all(["plain", backend, loss, "1"] in rows for loss in LOSSES)


@pytest.mark.slow
def test_command_reports_terms(capsys):
    main(["--problems", "3", "--family", "both", "--backend", "fast"])
    rows = parse_table_rows(capsys.readouterr().out)
    drawn = [term for seed in range(3) for term in make_term_case(seed).terms]
    assert all(["terms", "fast", term, str(drawn.count(term))] in rows for term in drawn)
    assert ["plain", "fast", "all", "3"] in rows


def parse_table_rows(text):
    return [[cell.strip() for cell in line.split("|")[1:5]] for line in text.splitlines() if line[:1] == "|"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(LOSSES)))
def test_perturbed_weights_are_rejected(seed):
    case = make_case(seed)
    fit = mr.solve(case.build_problem())
    assert stress.verify_fit(case, fit)[0] == "right"
    assert stress.verify_fit(case, replace(fit, weights=fit.weights * (1 + 3e-6)))[0] == "WRONG"


def test_perturbed_graph_is_rejected():
    case = replace(make_case(0), gamma=1e-9, gamma0=1e9)
    fit = mr.solve(case.build_problem())
    other = mr.solve(case.build_problem().replace(prior=case.prior * (1 + 3e-6)))
    assert stress.verify_fit(case, fit)[0] == "right"
    assert stress.verify_fit(case, replace(fit, graph=other.graph))[0] == "WRONG"


def test_timeout_is_reported():
    assert stress.run_trial(0, "cvxpy", time_limit=1e-4).outcome == "SLOW"


@pytest.mark.parametrize(
    ("loss", "parameter", "y", "expected"),
    [  # the minimum of 3 ℓ(y, 2w) + w², in closed form
        ("squared", 0, 5, 30 / 13),
        ("huber", 0.1, 5, 0.6),
        ("absolute", 0, 5, 2.5),
        ("quantile", 0.25, 5, 0.75),
        ("epsilon_insensitive", 1, 5, 2),
        ("hinge", 0, -1, -0.5),
        ("squared_hinge", 0, 1, 6 / 13),
        ("poisson", 0, np.e + 1 / 6, 0.5),
        ("binomial", 0, 1 / (1 + np.exp(-1)) + 1 / 6, 0.5),
    ],
)
def test_precise_losses(loss, parameter, y, expected):
    X = np.array([[2.0]])
    zero = np.zeros((1, 1))
    optimum = precise.solve_w_step(
        X, [y], np.array([0]), zero, zero, loss=loss, parameter=parameter, C=3, gamma=1
    )
    assert optimum.value.item() == pytest.approx(expected, rel=1e-13)


def solve_squared_w_step(Y, unit=1.0, **terms):
    """The minimum of ‖W − Y‖² + ‖W‖² + terms, which is the terms' proximal map at Y/2, with step 1/4."""
    n, d = np.shape(Y)
    y = unit * np.ravel(Y)
    X = np.tile(np.eye(d), (n, 1))
    index = np.repeat(range(n), d)
    settings = {"loss": "squared", "parameter": 0, "C": 1, "gamma": 0}
    terms = {name: unit * np.array(value) for name, value in terms.items()}
    return (
        precise.solve_w_step(X, y, index, np.zeros((n, n)), np.ones((n, d)), **settings, **terms).value / unit
    )


@pytest.mark.parametrize("unit", [1e-10, 1, 1e12])
@pytest.mark.parametrize(
    ("Y", "terms", "expected"),
    [
        ([[6, -1], [-8, 2]], {"l1": 4}, [[2, 0], [-3, 0]]),
        ([[6, -1], [-8, 1]], {"l21": 4}, [[2.4, 0], [-3.2, 0]]),
        ([[8, -1], [-10, 1]], {"l1": 4, "l21": 4}, [[2.4, 0], [-3.2, 0]]),
        ([[5, 4], [4, 5]], {"trace_norm": 4}, [[1.75, 1.75], [1.75, 1.75]]),  # singular values 9 and 1
        ([[0, 6], [8, 0], [0, 0]], {"trace_norm": 4}, [[0, 2], [3, 0], [0, 0]]),
        ([[5, 4], [4, 5]], {"trace_norm": 19}, [[0, 0], [0, 0]]),
        ([[6, -1], [-8, 2]], {"bounds": ([0, 0.25], [np.inf, 0.25])}, [[3, 0.25], [0, 0.25]]),
        ([[6, -1], [-8, 2]], {"l21": 4, "bounds": (0, np.inf)}, [[2, 0], [0, 0]]),
    ],
)
def test_precise_weight_terms(Y, terms, expected, unit):
    assert solve_squared_w_step(Y, unit, **terms) == pytest.approx(np.array(expected), abs=1e-13)


@pytest.mark.parametrize(
    ("loss", "y", "weight", "intercept"),
    [  # two rows, with x = 0 and x = 2, in the first of two tasks
        ("squared", [1, 4], 1, 1.5),
        ("poisson", [1 - 0.25, np.exp(0.5) + 0.25], 0.25, 0),
        ("binomial", [1 / (1 + np.e) - 0.25, 1 / (1 + np.exp(0.5)) + 0.25], 0.25, -1),
    ],
)
def test_precise_intercepts(loss, y, weight, intercept):
    X = np.array([[0.0], [2.0]])
    index = np.zeros(2, int)
    L = np.array([[1.0, -1], [-1, 1]])
    # The task without rows takes half its neighbour's weight, so ridge and graph sum to 1.5 w² = C w².
    settings = {"loss": loss, "parameter": 0, "C": 1.5, "gamma": 1, "intercepts": [3, 3]}
    optimum = precise.solve_w_step(X, y, index, L, np.zeros((2, 1)), **settings)
    assert optimum.value.ravel() == pytest.approx([weight, weight / 2], abs=1e-13)
    assert optimum.intercepts == pytest.approx([intercept, 0], abs=1e-13)


@pytest.mark.parametrize(("intercept", "excess"), [(1, 0), (2.5, 0), (4, 0), (4.003, 0.002)])
def test_any_median_intercept_is_optimal(intercept, excess):
    X = np.zeros((2, 1))
    zero = np.zeros((1, 1))
    settings = {"loss": "absolute", "parameter": 0, "C": 1, "gamma": 1, "intercepts": [intercept]}
    optimum = precise.solve_w_step(X, [1, 4], np.zeros(2, int), zero, zero, **settings)
    assert optimum.excess == pytest.approx(excess, abs=1e-12)


@pytest.mark.parametrize(
    ("w", "gamma0", "terms", "edges"),
    [
        ([0, 2], 2, {"log_degree": 6, "gamma": 3}, [1]),  # 2 (s − 1)² + 2 s − 2 log s
        ([0, 1e15], 1, {"log_degree": 1}, [2e-30]),
        ([0, 2], np.inf, {"log_degree": 6}, [1]),
        ([0, 1, 2], np.inf, {"total_degree": 3}, [0.5, 0.5, 0.5]),
        ([0, 0, 3], 1, {"total_degree": 12}, [4, 1, 1]),  # 3 s + ‖w_i − w_j‖² is the same on each edge
        ([0, 0, 3], 1, {"total_degree": 1e-9}, [5e-10, 0, 0]),
    ],
)
def test_precise_graph_terms(w, gamma0, terms, edges):
    n = len(w)
    prior = n * np.eye(n) - 1
    L = precise.solve_l_step(np.c_[w], prior, gamma0, 0 * prior, **terms)
    assert -L[np.triu_indices(n, 1)] == pytest.approx(edges, abs=1e-13 * max(edges))


@pytest.mark.slow
def test_cases_cover_terms_and_losses():
    cases = [make_term_case(seed) for seed in range(600)]
    assert all(case.terms for case in cases)
    assert len({(case.loss, term) for case in cases for term in case.terms}) == len(TERM_LOSSES) * len(TERMS)


def test_bound_tolerance_is_relative():
    case = replace(make_case(0), bounds=(0, np.inf), total_degree=1e-9)
    n = len(case.prior)
    W = np.zeros((n, 1))
    L = (n * np.eye(n) - 1) * 1e-9 / (n * (n - 1))
    for bounds in (case.edges, case.degrees):
        bounds[0] = 0
        bounds[1] = np.inf
    assert stress.find_violated_bound(case, W, L, None) == ""
    assert "weight" in stress.find_violated_bound(case, W - 1e-300, L, None)
    assert "total degree" in stress.find_violated_bound(case, W, L * (1 + 3e-6), None)
    case.degrees[0] = np.diag(L) * (1 + 3e-6)
    assert "a degree" in stress.find_violated_bound(case, W, L, None)
    case.edges[1] = -L * (1 - 3e-6)
    assert "an edge" in stress.find_violated_bound(case, W, L, None)


def solve_from_cold_start(case):
    """The W-step at the prior from W = 0, and the L-step after it from the prior."""
    n = len(case.prior)
    start = np.zeros((n, case.X.shape[1])), np.zeros(n) if case.intercept else None
    W = stress.solve_precise_w_step(case, case.prior, *start).value
    return W, stress.solve_precise_l_step(case, W, case.prior)


def solve_cvxpy_w_step(case):
    n = len(case.prior)
    y = case.y
    p = case.parameter
    W = cp.Variable((n, case.X.shape[1]))
    intercepts = cp.Variable(n)
    z = cp.sum(cp.multiply(case.X, W[case.index]), axis=1) + case.offset
    z = z + intercepts[case.index] if case.intercept else z
    loss = {
        "squared": lambda: cp.square(z - y),
        "absolute": lambda: cp.abs(z - y),
        "huber": lambda: cp.huber(z - y, p),
        "quantile": lambda: cp.maximum(p * (y - z), (p - 1) * (y - z)),
        "epsilon_insensitive": lambda: cp.pos(cp.abs(z - y) - p),
        "hinge": lambda: cp.pos(1 - cp.multiply(y, z)),
        "squared_hinge": lambda: cp.square(cp.pos(1 - cp.multiply(y, z))),
        "logistic": lambda: cp.logistic(-cp.multiply(y, z)),
        "poisson": lambda: cp.exp(z) - cp.multiply(y, z),
        "binomial": lambda: cp.logistic(z) - cp.multiply(y, z),
    }[case.loss]()
    root = np.linalg.cholesky(np.eye(n) + case.gamma * case.prior)
    objective = case.C * case.weight @ loss + cp.sum_squares(root.T @ W)
    norms = [(case.l1, cp.sum(cp.abs(W))), (case.l21, cp.mixed_norm(W.T)), (case.trace_norm, cp.normNuc(W))]
    objective += sum(strength * norm for strength, norm in norms if strength)
    cp.Problem(cp.Minimize(objective), build_bound_constraints(W, *case.bounds)).solve(**CLARABEL)
    return W.value


def solve_cvxpy_l_step(case, W):
    n = len(W)
    L = cp.Variable((n, n), symmetric=True)
    pairs = np.triu_indices(n, 1)
    objective = cp.sum_squares(L - case.prior) / 2
    if case.gamma0 < np.inf:
        objective += cp.trace(W.T @ L @ W) / case.gamma0
        if case.log_degree:
            objective -= case.log_degree / (case.gamma * case.gamma0) * cp.sum(cp.log(cp.diag(L)))
    constraints = [cp.sum(L, axis=1) == 0, *build_bound_constraints(cp.diag(L), *case.degrees)]
    constraints += build_bound_constraints(-L[pairs], case.edges[0][pairs], case.edges[1][pairs])
    if case.total_degree is not None:
        constraints.append(cp.trace(L) == case.total_degree)
    cp.Problem(cp.Minimize(objective), constraints).solve(**CLARABEL)
    return L.value


def build_bound_constraints(expression, lower, upper):
    constraints = []
    for sign, bound in ((-1, lower), (1, upper)):
        bound = np.broadcast_to(bound, expression.shape)
        finite = np.isfinite(bound)
        if finite.any():
            constraints.append(sign * expression[finite] <= sign * bound[finite])
    return constraints


def is_well_scaled(case):
    excluded_traits = ("extreme", "huge", "tiny", "one task", "gamma = 0", "wide")
    return not any(trait.startswith(excluded_traits) for trait in case.traits)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_precise_solver_matches_cvxpy():
    well_scaled = list(filter(is_well_scaled, map(make_term_case, range(700))))
    cases = [case for loss in TERM_LOSSES for case in [c for c in well_scaled if c.loss == loss][:2]]
    assert {case.loss for case in cases} == set(TERM_LOSSES)
    assert {term for case in cases for term in case.terms} == set(TERMS)
    for case in cases:
        W, L = solve_from_cold_start(case)
        # An interior-point solver is accurate to about the square root of its gap.
        assert solve_cvxpy_w_step(case) == pytest.approx(W, abs=1e-4 * max(abs(W).max(), 1))
        assert solve_cvxpy_l_step(case, W) == pytest.approx(L, abs=1e-4 * max(abs(L).max(), 1))


@pytest.mark.slow
def test_precise_cold_start_in_extreme_units():
    for case in map(make_term_case, range(30)):
        if "extreme units" in case.traits:
            W, L = solve_from_cold_start(case)
            assert stress.find_violated_bound(case, np.clip(W, *case.bounds), L, None) == ""
            assert np.clip(W, *case.bounds) == pytest.approx(W, abs=1e-13 * abs(W).max())


def test_weights_below_intercept_rounding():
    assert stress.run_trial(50335, "fast", family="terms", doubles_only=True).outcome not in stress.FAULTS


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(262, id="a Huber loss that is linear at the start"),
        pytest.param(728, id="a Poisson task that is fitted perfectly"),
        pytest.param(50384, id="duplicate features with a penalty far larger than the ridge"),
        pytest.param(60221, id="duplicate features with bounds"),
        pytest.param(60419, id="intercepts beside a huge feature with zeros"),
        pytest.param(50352, id="a barrier whose multipliers are 1e16"),
    ],
)
def test_ill_conditioned_terms(seed):
    assert stress.run_trial(seed, "fast", family="terms", doubles_only=True).outcome == "right"


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [pytest.param(70167, id="a bound that a solver violates"), pytest.param(70148, id="a singular polish")],
)
def test_ill_conditioned_terms_on_reference(seed):
    assert stress.run_trial(seed, "cvxpy", family="terms").outcome == "right"


@pytest.mark.slow
def test_no_false_certificate_after_failed_polish():
    assert stress.run_trial(70133, "cvxpy", family="terms").outcome not in stress.FAULTS
