"""A diagnosis names a cause only if that cause reproduces the answer."""

import pickle

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from tests.helpers.mistakes import INJECTORS, Objective, RandomProblem, run_trial

INSTANCE = RandomProblem(np.random.default_rng(4), "squared", has_l1=False)


def diagnose_weights(W):
    return testing.judge_w_step(INSTANCE.problem, INSTANCE.L, W).diagnoses


@pytest.mark.slow
def test_seeded_mistakes_have_no_false_diagnosis():
    outcomes = [run_trial(seed)[1] for seed in range(3 * len(INJECTORS))]
    assert set(outcomes) <= {"named", "listed", "unexplained"} and outcomes.count("named") >= 12


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (Objective(loss=0.5, graph=2), "for loss x 0.5, graph x 2"),
        (Objective(loss=0.5, ridge=0, intercept="free"), "for loss x 0.5, ridge x 0, with a free intercept"),
        (Objective(graph=0.3, mean=True), "for graph x 0.3, with the loss averaged over each task's rows"),
        (Objective(intercept="penalised"), "with an intercept that is penalised like a weight"),
    ],
)
def test_changed_objective_is_reported(objective, expected):
    assert diagnose_weights(INSTANCE.solve_w_step(objective)) == (f"the answer is exact {expected}",)


@pytest.mark.slow
def test_unexplained_error_is_located():
    W = INSTANCE.solve_w_step()
    noisy = W + 0.01 * np.random.default_rng(0).normal(size=W.shape)
    assert diagnose_weights(noisy)[0].startswith("the error is unexplained: in W it is spread over")
    W[1] *= 0.5
    assert diagnose_weights(W) == ("the error is unexplained: in W it lies only in the task 1",)
    L = INSTANCE.solve_l_step(INSTANCE.W)
    incidence = np.eye(INSTANCE.n)[0] - np.eye(INSTANCE.n)[2]
    (diagnosis,) = testing.judge_l_step(
        INSTANCE.problem, INSTANCE.W, L + np.outer(incidence, incidence)
    ).diagnoses
    assert diagnosis.endswith("only in the edge between 0 and 2")


def test_early_stop_needs_enough_entries():
    """Some step size and iteration count reach almost any two weights."""
    problem = mr.Problem([[1], [2]], [3, -1], [0, 1])
    L = np.array([[1, -1], [-1, 1]])
    W = np.linalg.solve(np.diag([2, 5]) + L, [[3], [-2]])
    for noise in np.random.default_rng(0).normal(scale=1e-3, size=(6, 2, 1)):
        (diagnosis,) = testing.judge_w_step(problem, L, W + noise).diagnoses
        assert diagnosis.startswith("the error is unexplained")


def test_corrupted_block_is_identified():
    W, L = INSTANCE.solve_alternating()
    assert testing.judge_stationary(INSTANCE.problem, 1.01 * W, L).diagnoses == (
        "W is 1.01 times the right W",
    )
    assert testing.judge_stationary(INSTANCE.problem, W, 1.01 * L).diagnoses == (
        "L is 1.01 times the right L",
    )


def test_intercepts_are_verified():
    problem = INSTANCE.problem.replace(intercept=True)
    W = INSTANCE.solve_w_step(Objective(intercept="free"))
    means = np.bincount(
        INSTANCE.task, INSTANCE.y - (INSTANCE.X * W[INSTANCE.task]).sum(axis=1)
    ) / np.bincount(INSTANCE.task)
    testing.assert_w_step(problem, INSTANCE.L, W)
    testing.assert_w_step(problem, INSTANCE.L, W, means)
    assert testing.judge_w_step(problem, INSTANCE.L, W, -means).diagnoses == (
        "the intercepts have the wrong sign",
    )
    for wrong in (means + 1e-3, means[1:], np.nan * means):
        assert not testing.judge_w_step(problem, INSTANCE.L, W, wrong).ok
    assert not testing.judge_w_step(INSTANCE.problem, INSTANCE.L, INSTANCE.solve_w_step(), means).ok
    fit = mr.solve(problem, n_starts=1)
    testing.assert_stationary(problem, fit.weights, fit.graph, fit.intercepts)
    assert not testing.judge_stationary(problem, fit.weights, fit.graph, fit.intercepts + 1e-3).ok


def solve_linear_system(problem, L, fault):
    n = problem.n_tasks
    d = problem.n_features
    C = problem.C
    by_columns = "columns" in fault
    M = np.eye(n) + problem.gamma * L
    pairs = [(problem.tasks == t, x) for t, x in zip(problem.task, problem.X)]
    A = np.array([np.kron(*pair[:: -1 if by_columns else 1]) for pair in pairs])
    K = np.kron(np.eye(d), M) if by_columns != ("swapped" in fault) else np.kron(M, np.eye(d))
    left, right = {"no C left": (1, C), "no C right": (C, 1), "C twice": (C, C * C)}.get(fault, (C, C))
    w = np.linalg.solve(left * A.T @ A + K, right * A.T @ problem.y)
    return w.reshape((n, d), order="F" if by_columns else "C")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("swapped", "the Kronecker product is in the wrong order"),
        ("swapped, by columns", "the Kronecker product is in the wrong order"),
        ("no C right", "W is 0.667 times the right W: that factor is 1/C, as when"),
        ("C twice", "W is 1.5 times the right W: that factor is C"),
        ("no C left", "C is left out of the left-hand side"),
    ],
)
def test_linear_system_faults(fault, expected):
    with pytest.raises(testing.WrongAnswer) as failure:
        testing.check_w_step(lambda p, L: solve_linear_system(p, L, fault), "squared", plain=True, n_random=0)
    (diagnosis,) = failure.value.verdict.diagnoses
    assert diagnosis.startswith(expected) and "unexplained" not in str(failure.value)


def test_explained_error_omits_unexplained():
    """The smallest case has too few entries to fit a factor, and a larger case has enough."""
    with pytest.raises(testing.WrongAnswer, match=r"fails too(.|\n)*W is 1.1 times") as failure:
        testing.check_w_step(
            lambda p, L: 1.1 * solve_linear_system(p, L, ""), "squared", plain=True, n_random=0
        )
    assert "unexplained" not in str(failure.value)
    problem = INSTANCE.problem.replace(intercept=True)
    W = INSTANCE.solve_w_step(Objective(intercept="free"))
    verdict = testing.judge_w_step(problem, INSTANCE.L, 1.1 * W, np.arange(INSTANCE.n))
    assert verdict.diagnoses == ("W is 1.1 times the right W",) and "intercepts" in verdict.findings[-1]


@pytest.mark.parametrize(
    ("kind", "solve"),
    [
        ("objective", lambda: INSTANCE.solve_w_step(Objective(graph=2))),
        ("intercept", lambda: INSTANCE.solve_w_step(Objective(intercept="free"))),
        ("form", lambda: -INSTANCE.solve_w_step()),
        ("linear_system", lambda: solve_linear_system(INSTANCE.problem, INSTANCE.L, "swapped")),
        ("unexplained", lambda: 0 * INSTANCE.W),
    ],
)
def test_diagnosis_kind(kind, solve):
    (diagnosis,) = pickle.loads(pickle.dumps(diagnose_weights(solve())))
    assert isinstance(diagnosis, str)
    assert diagnosis.kind == kind


@pytest.mark.slow
def test_task_label_does_not_affect_diagnosis():
    problem = INSTANCE.problem.replace(task=[f"intercept {t}" for t in INSTANCE.task], intercept=True)
    W = INSTANCE.solve_w_step(Objective(intercept="free"))
    W[1] *= 0.5
    verdict = testing.judge_w_step(problem, INSTANCE.L, W, np.zeros(INSTANCE.n))
    assert verdict.diagnoses == ("the intercepts are all zero",)
