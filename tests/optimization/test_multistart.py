"""Multistart search and regularization paths."""

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.optimization import multistart, starts
from mrmtl_cvx.optimization.alternation import OuterIterate
from tests.helpers.multimodal import make_multimodal_problem, run_random_restarts
from tests.helpers.reference_solutions import compute_relative_error, make_problem

DATA = mr.datasets.make_curves(40, 12, 8, random_state=3)
MULTIMODAL_PROBLEM = mr.Problem(DATA.X, DATA.y, DATA.task, gamma=5, gamma0=0.1)
SMALL_PROBLEM = make_problem(n=6, rows=6, seed=1, gamma=5.0, gamma0=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem", [MULTIMODAL_PROBLEM, *(make_multimodal_problem(seed)[0] for seed in (4, 7, 9, 12))]
)
def test_default_matches_random_restarts(problem):
    fit = mr.solve(problem)
    assert fit.certificate.proven
    assert fit.objective <= 1.01 * run_random_restarts(problem, 20).min()


def test_starts_are_distinct_and_sorted():
    single_fit = mr.solve(MULTIMODAL_PROBLEM, n_starts=1)
    fit = mr.solve(MULTIMODAL_PROBLEM)
    assert single_fit.starts == (("prior", single_fit.objective, 0),)
    assert single_fit.objective > 1.1 * fit.objective
    assert fit.starts[0][1:] == (fit.objective, 0)
    assert (np.diff([point.objective for point in fit.starts]) > 0).all()
    expected_distance = compute_relative_error(single_fit.weights, fit.weights)
    assert ("prior", single_fit.objective, pytest.approx(expected_distance)) in fit.starts
    assert "stationary point" in repr(fit)
    assert "other points met" in repr(fit)


@pytest.mark.slow
def test_suboptimal_start_is_recovered():
    suboptimal_fit = mr.solve(MULTIMODAL_PROBLEM, start=np.zeros((40, 40)), n_starts=1)
    warm_fit = mr.solve(MULTIMODAL_PROBLEM, start=suboptimal_fit)
    expected = mr.solve(MULTIMODAL_PROBLEM).objective
    assert warm_fit.objective == pytest.approx(expected, rel=1e-12)
    assert suboptimal_fit.objective > 1.1 * expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 7, 9, 79])
def test_objective_is_monotone_in_n_starts(seed):
    objectives = [mr.solve(make_multimodal_problem(seed)[0], n_starts=n).objective for n in (1, "auto", 2, 6)]
    assert objectives == sorted(objectives, reverse=True)


def test_default_search_is_deterministic():
    unseeded = mr.solve(MULTIMODAL_PROBLEM, random_state=None)
    seeded = mr.solve(MULTIMODAL_PROBLEM, random_state=1)
    assert np.array_equal(unseeded.weights, seeded.weights)


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (MULTIMODAL_PROBLEM, {"n_starts": 1}),
        (SMALL_PROBLEM, {"accelerate": False}),
        (MULTIMODAL_PROBLEM.replace(gamma0=100), {"n_starts": 9}),
    ],
    ids=["single_start", "unaccelerated", "global_certificate"],
)
def test_single_run_conditions(problem, options, capsys):
    mr.solve(problem, verbose=True, **options)
    assert capsys.readouterr().out.count("start: ") == 1


@pytest.mark.slow
def test_backends_find_same_stationary_points():
    fast, reference = mr.cross_check(SMALL_PROBLEM, max_iter=1).fits
    assert len(fast.starts) > 1
    assert [point.start for point in fast.starts] == [point.start for point in reference.starts]
    assert compute_relative_error(fast.weights, reference.weights) < 1e-4


def test_failed_start_is_skipped(monkeypatch):
    def raise_solver_error(*args):
        raise mr.SolverError("injected failure")

    monkeypatch.setattr(multistart.Continuation, "create_start", raise_solver_error)
    assert mr.solve(MULTIMODAL_PROBLEM).objective == mr.solve(MULTIMODAL_PROBLEM, n_starts=1).objective


def test_diverged_continuation_is_skipped(monkeypatch):
    diverged = OuterIterate(np.full((40, 12), 1e40), MULTIMODAL_PROBLEM.prior_graph, np.inf, np.inf)
    monkeypatch.setattr(starts, "_run_uncertified", lambda *_: diverged)
    assert mr.solve(MULTIMODAL_PROBLEM).objective == mr.solve(MULTIMODAL_PROBLEM, n_starts=1).objective


def test_cross_check_compares_final_fits():
    report = mr.cross_check(make_problem(gamma0=10.0), max_iter=2)
    assert report.same_point
    assert "end at the same point" in str(report)
    vars(report)["fits"] = mr.solve(MULTIMODAL_PROBLEM), mr.solve(MULTIMODAL_PROBLEM, n_starts=1)
    assert report.ok
    assert not report.same_point
    assert "DIFFERENT points" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "values"), [("gamma0", [0.03, 0.1, 1, np.inf]), ("gamma", [0, 5]), ("C", [1, 9])]
)
def test_path_is_order_independent(setting, values):
    forward = mr.path(MULTIMODAL_PROBLEM, **{setting: values})
    backward = mr.path(MULTIMODAL_PROBLEM, **{setting: reversed(values)})
    assert [getattr(fit.problem, setting) for fit in forward] == values == forward.values.tolist()
    for forward_fit, backward_fit in zip(forward, backward[::-1], strict=True):
        assert mr.certify(forward_fit.problem, forward_fit.weights, forward_fit.laplacian).ok
        assert np.array_equal(forward_fit.weights, backward_fit.weights)
    assert len(forward.table().rows) == len(values)
    assert f"along {setting}" in forward._repr_html_()


def test_path_forwards_options(capsys, monkeypatch):
    monkeypatch.setattr("mrmtl_cvx._utils.progress.DISPLAY_DELAY", 0)
    options = {"n_starts": 1, "projection": "dykstra"}
    [fit] = mr.path(SMALL_PROBLEM, gamma0=[1.0], progress=True, **options)
    assert "round" in capsys.readouterr().err
    expected = mr.solve(SMALL_PROBLEM.replace(gamma0=1.0), **options)
    assert fit.backends["L"] == "fast (dykstra)"
    assert np.array_equal(fit.weights, expected.weights)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"C": [1], "gamma": [1]}, "exactly one"),
        ({"C": 1}, "C must list"),
        ({"C": [1, -1]}, "C"),
    ],
)
def test_path_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        mr.path(SMALL_PROBLEM, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 6, 12, 19, 21])
def test_abandoned_runs_would_not_be_best(seed, monkeypatch):
    problem = make_multimodal_problem(seed)[0]
    fit = mr.solve(problem)
    monkeypatch.setattr(multistart, "MAX_REMAINING_GAIN", 1e300)
    monkeypatch.setattr(multistart, "_compute_basin_radius", lambda *_: 0.0)
    complete_fit = mr.solve(problem)
    assert len(fit.starts) <= len(complete_fit.starts)
    assert fit.objective == pytest.approx(complete_fit.objective, rel=1e-8)
