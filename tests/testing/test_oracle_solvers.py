"""Correct solvers pass, and faulty ones are diagnosed. The solvers share no code with the package."""

from functools import partial

import numpy as np
import pytest
from scipy import optimize
from scipy.linalg import fractional_matrix_power
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from tests.helpers.mistakes import build_target, run_dykstra, solve_l_step

SMALL_SELECTION = {"loss": "squared", "plain": True, "n_random": 4}


def build_design_matrix(problem):
    return np.array([np.kron(problem.tasks == t, x) for t, x in zip(problem.task, problem.X)])


def build_coupling(problem, L, ridge=1):
    return np.kron(ridge * np.eye(len(L)) + problem.gamma * L, np.eye(problem.n_features))


def solve_weights(problem, L, ridge=1, row_weight=1):
    A = build_design_matrix(problem)
    weighted = A.T * (problem.C * row_weight)
    w = np.linalg.lstsq(weighted @ A + build_coupling(problem, L, ridge), weighted @ problem.y)[0]
    return w.reshape(len(L), -1)


def run_descent(problem, L, iteration_count=3000, loss_slope=2, prox=lambda w, step_size: w):
    A = build_design_matrix(problem)
    K = build_coupling(problem, L)
    w = np.zeros(len(K))
    step_size = 0.5 / np.linalg.norm(problem.C * A.T @ A + K, 2)
    for _ in range(iteration_count):
        w = prox(w - step_size * (loss_slope * problem.C * A.T @ (A @ w - problem.y) + 2 * K @ w), step_size)
    return w.reshape(len(L), -1)


def solve_lasso(problem, L, shrink):
    return run_descent(
        problem, L, prox=lambda w, step_size: shrink(w, step_size * problem.penalties[0].strength)
    )


def solve_graph(problem, W):
    return solve_l_step(W, problem.gamma0)


def solve_bregman(problem, W, corrected=True, sweep_count=2000):
    return run_dykstra(build_target(W, problem.gamma0), sweep_count, corrected)


def solve_alternating(problem, w_step=solve_weights, l_step=solve_graph, max_iterations=1000):
    L = problem.n_tasks * np.eye(problem.n_tasks) - 1
    W = np.inf
    for _ in range(max_iterations):
        previous = W
        W = w_step(problem, L)
        L = l_step(problem, W)
        if np.linalg.norm(W - previous) <= 1e-10 * np.linalg.norm(W):
            break
    return W, L


def scale_setting(solver, name, factor):
    return lambda problem, *inputs: solver(
        problem.replace(**{name: factor * getattr(problem, name)}), *inputs
    )


def order_by_appearance(solver):
    def solve_relabeled(problem, *inputs):
        labels = list(dict.fromkeys(problem.task))
        return solver(problem.replace(task=[labels.index(label) for label in problem.task]), *inputs)

    return solve_relabeled


def to_adjacency(L):
    return np.diag(np.diag(L)) - L


def solve_task_mean(problem, L):
    return solve_weights(problem, L, row_weight=1 / (problem.task[:, None] == problem.task).sum(axis=1))


def wrap_single_task_model(model):
    def solver(problem, L):
        root = fractional_matrix_power(build_coupling(problem, L), -0.5).real
        weight = np.full(problem.n_rows, problem.C / 2)  # The model minimises Σ weight · ℓ + ‖u‖²/2.
        return (
            root @ model.fit(build_design_matrix(problem) @ root, problem.y, weight).coef_.ravel()
        ).reshape(len(L), -1)

    return solver


def solve_poisson(problem, L):
    A = build_design_matrix(problem)
    K = build_coupling(problem, L)

    def compute_objective(w):
        mean = np.exp(A @ w)
        value = problem.C * (mean - problem.y * (A @ w)).sum() + w @ K @ w
        return value, problem.C * A.T @ (mean - problem.y) + 2 * K @ w

    return optimize.minimize(compute_objective, np.zeros(len(K)), jac=True, tol=1e-10).x.reshape(len(L), -1)


SVM = {"fit_intercept": False, "tol": 1e-10, "max_iter": 10**6, "random_state": 0}
MODELS = {
    "squared": Ridge(0.5, fit_intercept=False, solver="svd"),
    "logistic": LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-10),
    "hinge": LinearSVC(loss="hinge", **SVM),
    "squared_hinge": LinearSVC(dual=True, **SVM),
}


@pytest.mark.slow
@pytest.mark.parametrize("loss", MODELS)
def test_scikit_learn_passes(loss):
    def has_two_classes(case):
        return len(set(case.problem.y)) > 1

    testing.check_w_step(
        wrap_single_task_model(MODELS[loss]), loss, plain=True, where=has_two_classes, n_random=8
    )


@pytest.mark.slow
def test_scipy_and_numpy_solvers_pass():
    testing.check_w_step(solve_poisson, "poisson", plain=True, n_random=8)
    testing.check_w_step(solve_weights, **SMALL_SELECTION)
    testing.check_l_step(solve_graph, plain=True)
    testing.check_l_step(solve_bregman, **SMALL_SELECTION, where=lambda case: case.name != "graph-empties")
    testing.check_solver(solve_alternating, **SMALL_SELECTION)
    soft = partial(solve_lasso, shrink=lambda w, t: np.sign(w) * np.maximum(abs(w) - t, 0))
    testing.check_w_step(soft, "squared", where=has_l1)


@pytest.mark.slow
def test_fast_path_passes():
    def is_supported(case):
        return not case.problem.penalties and not case.problem.get_constraints("W")

    def solve_fast(problem):
        solution = mr.solve(problem, "fast")
        return solution.weights, solution.laplacian

    testing.check_w_step(partial(mr.w_step, backend="fast"), where=is_supported)
    testing.check_l_step(partial(mr.l_step, backend="fast"))
    testing.check_solver(solve_fast, where=is_supported)


WRONG_W_STEPS = {
    "ridge dropped": (partial(solve_weights, ridge=0), "ridge term ‖W‖² is dropped"),
    "half gradient": (partial(run_descent, loss_slope=1), "gradient is half of its objective's"),
    "half ridge": (partial(solve_weights, ridge=0.5), "ridge term ‖W‖² is off by a factor of two (halved)"),
    "C doubled": (scale_setting(solve_weights, "C", 2), "C is off by a factor of two (doubled)"),
    "gamma doubled": (scale_setting(solve_weights, "gamma", 2), "gamma is off by a factor of two (doubled)"),
    "gamma halved": (scale_setting(solve_weights, "gamma", 0.5), "gamma is off by a factor of two (halved)"),
    "no graph": (scale_setting(solve_weights, "gamma", 0), "graph term is dropped"),
    "mean loss": (lambda p, L: solve_weights(p, L, row_weight=1 / len(p.y)), "averaged over all rows"),
    "mean per task": (solve_task_mean, "averaged over each task's rows"),
    "transposed": (lambda p, L: solve_weights(p, L).T, "W is transposed"),
    "column-major": (lambda p, L: solve_weights(p, L).T.reshape(len(L), -1), "W is transposed"),
    "reversed": (lambda p, L: solve_weights(p, L)[::-1], "another order"),
    "by appearance": (order_by_appearance(solve_weights), "another order"),
    "adjacency": (lambda p, L: solve_weights(p, to_adjacency(L)), "adjacency matrix"),
    "few steps": (partial(run_descent, iteration_count=5), "stopped early"),
}
WRONG_L_STEPS = {
    "gamma0 doubled": (scale_setting(solve_graph, "gamma0", 2), "gamma0 is off by a factor of two (doubled)"),
    "gamma0 halved": (scale_setting(solve_graph, "gamma0", 0.5), "gamma0 is off by a factor of two (halved)"),
    "no correction": (partial(solve_bregman, corrected=False), "correction"),
    "adjacency": (lambda p, W: to_adjacency(solve_graph(p, W)), "adjacency matrix"),
    "sign": (lambda p, W: -solve_graph(p, W), "wrong sign"),
    "reversed": (lambda p, W: solve_graph(p, W[::-1]), "another order"),
    "not projected": (lambda p, W: build_target(W, p.gamma0), "not projected"),
    "few sweeps": (partial(solve_bregman, sweep_count=3), "stopped early"),
}
WRONG_FITS = {
    "two rounds": (partial(solve_alternating, max_iterations=2), "stopped early"),
    "ridge dropped": (
        partial(solve_alternating, w_step=partial(solve_weights, ridge=0)),
        "ridge term ‖W‖² is dropped",
    ),
    "gamma doubled": (scale_setting(solve_alternating, "gamma", 2), "gamma is off by a factor of two"),
    "gamma0 doubled": (scale_setting(solve_alternating, "gamma0", 2), "gamma0 is off by a factor of two"),
    "adjacency": (
        lambda p: (solve_alternating(p)[0], to_adjacency(solve_alternating(p)[1])),
        "adjacency matrix",
    ),
    "transposed": (lambda p: (solve_alternating(p)[0].T, solve_alternating(p)[1]), "W is transposed"),
    "by appearance": (order_by_appearance(solve_alternating), "another order"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "solver", "diagnosis"),
    [
        pytest.param(check, *wrong, id=f"{check.__name__}: {name}")
        for check, solvers in [
            (testing.check_w_step, WRONG_W_STEPS),
            (testing.check_l_step, WRONG_L_STEPS),
            (testing.check_solver, WRONG_FITS),
        ]
        for name, wrong in solvers.items()
    ],
)
def test_faulty_solvers_are_diagnosed(check, solver, diagnosis):
    with pytest.raises(testing.WrongAnswer) as failure:
        check(solver, **SMALL_SELECTION)
    assert diagnosis in " ".join(failure.value.verdict.diagnoses)


@pytest.mark.parametrize(
    ("solver", "diagnosis"), [wrong for name, wrong in WRONG_W_STEPS.items() if name != "by appearance"]
)
def test_diagnosis_is_unique(solver, diagnosis):
    case = testing.get_case("squared")
    (actual,) = testing.judge_w_step(case.problem, case.given_L, solver(case.problem, case.given_L)).diagnoses
    assert diagnosis in actual


def has_l1(case):
    return any(isinstance(term, mr.L1) for term in case.problem.penalties)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shrink", "effect"),
    [(lambda w, t: np.maximum(w - t, 0), "zeroes"), (lambda w, t: w - np.clip(w, 0, t), "keeps")],
)
def test_one_sided_prox_is_diagnosed(shrink, effect):
    with pytest.raises(AssertionError, match=f"shrinks only positive values, and {effect}"):
        testing.check_w_step(partial(solve_lasso, shrink=shrink), "squared", where=has_l1)


@pytest.mark.slow
def test_smallest_failure_is_reproducible():
    def solver(problem, L):
        return solve_weights(problem, L) * (1.1 if len(L) >= 5 else 1)

    with pytest.raises(testing.WrongAnswer) as failure:
        testing.check_w_step(solver, "squared", plain=True, where=lambda case: "random" in case.name, seed=3)
    scope = {"testing": testing, "solver": solver}
    with pytest.raises(testing.WrongAnswer) as reproduced:
        exec("\n".join(line.strip() for line in str(failure.value).splitlines()[-2:]), scope)
    assert reproduced.value.verdict == failure.value.verdict
    failing = [c for c in testing.random_cases(20, "squared", plain=True, seed=3) if len(c.given_L) >= 5]
    assert scope["case"].given_W.size == min(case.given_W.size for case in failing)


def test_solver_exception_is_chained():
    with pytest.raises(testing.WrongAnswer, match="raised ZeroDivisionError") as failure:
        testing.check_l_step(lambda problem, W: 1 / 0, **SMALL_SELECTION)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)


def test_empty_selection_raises():
    with pytest.raises(ValueError, match="no case to run"):
        testing.check_w_step(solve_weights, **SMALL_SELECTION, where=lambda case: False)


@pytest.mark.parametrize(("power", "expected"), [(1, "diagonal of L was left out"), (3, None)])
def test_coincidence_in_smallest_case_is_not_reported(power, expected):
    """On two tasks with opposite weights, dropping L's diagonal has the effect of halving gamma."""

    def solve_without_diagonal(problem, L):
        A = problem.data.build_design_matrix().toarray()
        coupling = np.eye(len(L)) + problem.gamma * (L - np.diag(L.diagonal())) ** power
        system = problem.C * A.T @ A + np.kron(coupling, np.eye(problem.n_features))
        return np.linalg.solve(system, problem.C * A.T @ problem.y).reshape(len(L), -1)

    with pytest.raises(testing.WrongAnswer) as caught:
        testing.check_w_step(solve_without_diagonal, "squared", plain=True)
    diagnoses = " ".join(caught.value.verdict.diagnoses)
    assert "gamma" not in diagnoses
    assert expected is None or expected in diagnoses
