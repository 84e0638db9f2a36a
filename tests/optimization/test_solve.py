"""Alternating minimization: convergence, initial points, options and reports."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from sklearn.linear_model import Ridge

import mrmtl_cvx as mr
from tests.helpers.reference_solutions import (
    BACKENDS,
    FORMULAS,
    build_complete_laplacian,
    compute_objective,
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    project_by_nnls,
    solve_by_qr,
)


@pytest.mark.parametrize("backend", BACKENDS)
def test_unaccelerated_iterates_match_paper(backend):
    problem = make_problem(gamma=0.3, gamma0=0.5)
    fit = mr.solve(problem, backend, accelerate=False)
    L = build_complete_laplacian(5)
    history = []
    for _ in fit.history:
        W = solve_by_qr(problem, L)
        L = project_by_nnls(build_complete_laplacian(5) - W @ W.T / 0.5)
        history.append(compute_objective(problem, "squared", W, L))
    assert fit.certificate.ok
    assert fit.history == pytest.approx(history, rel=1e-8)
    assert max(compute_relative_error(fit.weights, W), compute_relative_error(fit.laplacian, L)) < 1e-6


@pytest.mark.slow
def test_unaccelerated_hinge_backends_match():
    problem = make_problem("hinge", gamma=0.2)
    fast, reference = (mr.solve(problem, backend, accelerate=False) for backend in BACKENDS)
    assert (
        max(
            compute_relative_error(fast.weights, reference.weights),
            compute_relative_error(fast.laplacian, reference.laplacian),
        )
        < 1e-5
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_zero_gamma_matches_ridge(backend):
    problem = make_problem(C=4, gamma=0, weighted=True)
    fit = mr.solve(problem, backend)
    for task, w in enumerate(fit.weights):
        rows = problem.task == task
        ridge = Ridge(1 / 4, fit_intercept=False)
        ridge.fit(problem.X[rows], problem.y[rows], problem.sample_weight[rows])
        assert compute_relative_error(w, ridge.coef_) < 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
def test_infinite_gamma0_matches_regmtl(backend):
    problem = make_problem(C=2, gamma=0.3, gamma0=np.inf)
    fit = mr.solve(problem, backend)
    # Σ ‖w_i‖² + γn Σ ‖w_i − mean‖² is equivalent to kernel ridge regression with `task_kernel`.
    task_kernel = (np.eye(5) + 0.3) / (1 + 0.3 * 5)
    X = problem.X
    task = problem.task
    alpha = np.linalg.solve(X @ X.T * task_kernel[np.ix_(task, task)] + np.eye(len(X)) / 2, problem.y)
    assert compute_relative_error(fit.weights, task_kernel[:, task] @ (alpha[:, None] * X)) < 1e-6
    assert np.array_equal(fit.laplacian, build_complete_laplacian(5))
    assert len(fit.history) == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [[6], [1], [1, 1], [1, 9, 2, 1]])
def test_small_problems(backend, rows):
    problem = make_problem(n=len(rows), rows=rows)
    fit = mr.solve(problem, backend)
    assert fit.certificate.ok
    assert compute_relative_error(fit.weights, solve_by_qr(problem, fit.laplacian)) < 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("loss", ["squared", "absolute"])
@pytest.mark.parametrize("field", ["X", "y"])
def test_all_zero_data(backend, loss, field):
    problem = make_problem(loss)
    fit = mr.solve(problem.replace(**{field: 0 * getattr(problem, field)}), backend)
    assert fit.certificate.ok
    assert np.abs(fit.weights).max() < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize("loss", FORMULAS)
def test_objective_is_monotone(loss, accelerate):
    history = mr.solve(make_problem(loss, n=12, gamma=0.2, gamma0=0.2), accelerate=accelerate).history
    assert len(history) > 2
    assert np.diff(history).max() <= 1e-12 * abs(history[0])


def test_acceleration_reduces_iterations():
    problems = [make_problem(n=30, seed=seed, gamma=0.1, gamma0=0.05) for seed in range(4)]
    accelerated_count = sum(len(mr.solve(problem, accelerate=True).history) for problem in problems)
    unaccelerated_count = sum(len(mr.solve(problem, accelerate=False).history) for problem in problems)
    assert accelerated_count < unaccelerated_count


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("accelerate", [False, True])
def test_max_iter_warns(backend, accelerate):
    with pytest.warns(mr.ConvergenceWarning, match="max_iter=2"):
        fit = mr.solve(make_problem(gamma0=0.2), backend, accelerate, max_iter=2)
    assert not fit.certificate.ok
    assert len(fit.history) == 2
    assert fit.certificate.reason in repr(fit)


@pytest.mark.parametrize("tol", [1e-2, 1e-10])
def test_tolerance_is_met(tol):
    problem = make_problem(gamma0=0.2)
    fit = mr.solve(problem, tol=tol)
    assert compute_relative_error(fit.weights, solve_by_qr(problem, fit.laplacian)) <= tol


@pytest.mark.parametrize("ratio", [1e3, 1e5, 1e7])
def test_imbalanced_target_scales(ratio):
    problem = make_problem(n=6, d=8, rows=30)
    problem = problem.replace(y=problem.y * np.where(problem.task == 0, ratio, 1))
    fit = mr.solve(problem)
    assert max(map(compute_relative_error, fit.weights, solve_by_qr(problem, fit.laplacian))) < 1e-4


@pytest.mark.parametrize("kind", ["solution", "weights", "laplacian"])
@pytest.mark.parametrize("d", [3, 5])
def test_warm_start_at_solution(kind, d):
    problem = make_problem(d=d, gamma0=0.2)
    fit = mr.solve(problem, tol=1e-9)
    warm_fit = mr.solve(problem, start=getattr(fit, kind, fit))
    assert len(warm_fit.history) < len(mr.solve(problem).history)
    assert compute_relative_error(warm_fit.weights, fit.weights) < 1e-6


def test_fixed_graph_ignores_start():
    problem = make_problem(gamma0=np.inf)
    fit = mr.solve(problem, start=make_random_laplacian(5))
    assert compute_relative_error(fit.weights, solve_by_qr(problem, build_complete_laplacian(5))) < 1e-6


@pytest.mark.slow
def test_multistart_is_seeded_and_monotone():
    improvements = []
    for seed in range(6):
        problem = make_problem(n=10, rows=3, seed=seed, C=10, gamma=3, gamma0=0.02)
        single_fit = mr.solve(problem, n_starts=1)
        multistart_fit = mr.solve(problem, n_starts=4)
        assert multistart_fit.objective == pytest.approx(
            compute_objective(problem, "squared", multistart_fit.weights, multistart_fit.laplacian)
        )
        improvements.append(single_fit.objective - multistart_fit.objective)
    assert min(improvements) >= 0
    assert max(improvements) > 0.01
    assert np.array_equal(mr.solve(problem, n_starts=4).weights, multistart_fit.weights)


def test_solve_is_thread_safe():
    problem = make_problem("logistic", n=12)
    variants = [problem.replace(gamma0=gamma0) for gamma0 in (0.1, 0.3, 1, 3)]
    with ThreadPoolExecutor(4) as pool:
        for fit in list(pool.map(mr.solve, variants)):
            assert compute_relative_error(fit.weights, mr.solve(fit.problem).weights) < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_solution_pickle_round_trip(backend):
    fit = mr.solve(make_problem(), backend)
    restored = pickle.loads(pickle.dumps(fit))
    assert np.array_equal(restored.laplacian, fit.laplacian)
    assert repr(restored) == repr(fit)
    assert mr.solve(restored.problem, start=restored).certificate.ok


@pytest.mark.slow
def test_solution_reports_backends():
    assert mr.solve(make_problem()).backends == {"W": "fast", "L": "fast"}
    assert mr.solve(make_problem(), solver="SCS").backends == {"W": "cvxpy (SCS)", "L": "cvxpy (SCS)"}


def test_edges_match_laplacian():
    problem = make_problem(n=8, gamma=0.05, gamma0=0.1)
    names = np.array(list("abcdefgh"))
    fit = mr.solve(problem.replace(task=names[problem.task]))
    L = fit.laplacian
    expected = [(names[i], names[j], -L[i, j]) for i, j in zip(*np.nonzero(np.triu(L, 1)))]
    assert sorted(fit.edges) == expected
    assert len(fit.edges) == len(expected)
    assert fit.edges.strongest(3) == sorted(expected, key=lambda edge: -edge[2])[:3]
    assert fit.edges.neighbours("a") == {b: weight for a, b, weight in expected if a == "a"}
    count, labels = connected_components(L)
    assert count > 1
    assert sorted(fit.edges.components()) == sorted(names[labels == k].tolist() for k in range(count))


def test_reports_escape_labels():
    problem = make_problem(n=2, gamma0=100)
    fit = mr.solve(problem.replace(task=np.array(["<b>x", "\x1b[31m"])[problem.task]))
    assert all(word in repr(fit) for word in ("2 tasks", "objective", "proven", "fast"))
    assert "duality gap" in repr(fit.certificate)
    assert "<table>" in fit._repr_html_()
    assert "&lt;b&gt;x" in fit.edges._repr_html_()
    assert "\x1b" not in repr(fit.edges)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "gpu"}, "backend"),
        ({"solver": "ECOS"}, "solver"),
        ({"backend": "fast", "solver": "SCS"}, "solver"),
        ({"tol": 0}, "tol"),
        ({"max_iter": 0}, "max_iter"),
        ({"max_iter": 2.5}, "max_iter"),
        ({"n_starts": 0}, "n_starts"),
        ({"start": np.ones((2, 2))}, "start"),
        ({"start": np.eye(5)}, "start"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mr.solve(make_problem(), **options)


def test_start_with_different_tasks_raises():
    problem = make_problem()
    with pytest.raises(ValueError, match="same tasks"):
        mr.solve(problem.replace(task=problem.task + 1), start=mr.solve(problem))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "hinge"])
def test_cross_check_reports_iterations(loss):
    report = mr.cross_check(make_problem(loss, gamma0=0.2), max_iter=3)
    assert report.ok
    assert len(report.w_steps) == len(report.l_steps) == 3
    assert 0 < report.max_difference < 1e-6
    assert "agree" in repr(report)


@pytest.mark.slow
def test_cross_check_detects_faulty_loss(monkeypatch):
    monkeypatch.setattr(mr.Absolute, "kinks", lambda self, y: [(y, -2, 2)])
    report = mr.cross_check(make_problem("absolute"), max_iter=1)
    assert not report.ok
    assert "DISAGREE" in repr(report)
