"""Paths over any argument of a problem."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr

DATA = mr.datasets.make_curves(5, 3, 8, n_test_rows=0)
PROBLEM = mr.Problem(DATA.X, DATA.y, DATA.task, gamma0=0.5)
SWEEPS = [
    ("penalties", [[mr.L21(1), mr.L1(a)] for a in (3, 1)], "L1.strength", [3, 1]),
    ("constraints", [mr.DegreeBounds(upper=a) for a in (1, 2)], "DegreeBounds.upper", [1, 2]),
    ("loss", [mr.Huber(0.5), mr.Huber(2)], "Huber.delta", [0.5, 2]),
    ("prior", [mr.Chain(weight=2), mr.Chain()], "Chain.weight", [2, 1]),
    ("loss", ["squared", mr.Huber(2)], "loss", ["squared", "Huber(delta=2)"]),
    ("penalties", [[], [mr.L1(1)]], "penalties", ["[]", "[L1(strength=1)]"]),
    ("penalties", [mr.L1(1), mr.L21(2)], "penalties", ["L1(strength=1)", "L21(strength=2)"]),
    ("intercept", [False, True], "intercept", ["False", "True"]),
    ("y", [DATA.y, -DATA.y], "y", ["0: array of shape (40,)", "1: array of shape (40,)"]),
    ("sample_weight", [None, 1 + DATA.task], "sample_weight", ["None", "array of shape (40,)"]),
    ("X", [DATA.X, DATA.X[:, :2]], "X", ["array of shape (40, 3)", "array of shape (40, 2)"]),
    ("task", [DATA.task, DATA.task // 2], "task", ["0: array of shape (40,)", "1: array of shape (40,)"]),
]


@pytest.mark.parametrize("gamma0", [0.5, np.inf])
@pytest.mark.parametrize(("setting", "values", "axis_name", "axis_values"), SWEEPS)
def test_path_matches_solve(setting, values, axis_name, axis_values, gamma0):
    problem = PROBLEM.replace(gamma0=gamma0)
    fits = mr.path(problem, **{setting: values})
    assert (fits.setting, fits.axis_name, fits.values.tolist()) == (setting, axis_name, axis_values)
    assert fits[::-1].table().rows[0][0] == axis_values[-1]
    for fit, value in zip(fits, values, strict=True):
        np.testing.assert_allclose(
            fit.weights, mr.solve(problem.replace(**{setting: value})).weights, atol=1e-5
        )


def test_dict_keys_are_axis_values():
    penalties = {a: mr.CustomPenalty(lambda W, a=a: a * cp.sum(cp.abs(W))) for a in (2, 0.5)}
    fits = mr.path(PROBLEM, penalties=penalties, n_starts=1)
    expected = mr.path(PROBLEM, penalties=[mr.L1(2), mr.L1(0.5)], n_starts=1)
    assert fits.values.tolist() == [2, 0.5]
    np.testing.assert_allclose([fit.weights for fit in fits], [fit.weights for fit in expected], atol=1e-5)


def test_only_convex_problems_are_warm_started():
    fits = mr.path(PROBLEM, gamma0=[1, 2, np.inf, np.inf])
    assert [fit.starts[0].start for fit in fits] == ["prior", "prior", "prior", "given"]


def test_invalid_keywords():
    with pytest.raises(ValueError, match="loss must list"):
        mr.path(PROBLEM, loss="huber")
    with pytest.raises(ValueError, match=r"exactly one of .*penalties"):
        mr.path(PROBLEM, penalty=[mr.L1(1)])
    with pytest.raises(TypeError, match="n_start"):
        mr.path(PROBLEM, C=[1], n_start=1)


def test_late_bound_strength_is_rejected():
    problem = mr.Problem([[1.0], [2.0]], [1.0, 3.0], [0, 1])
    late = [[mr.CustomPenalty(lambda W: s * cp.norm1(W))] for s in (1, 4)]  # noqa: B023
    with pytest.raises(ValueError, match="loop variable"):
        mr.path(problem, penalties=late)
    bound = [[mr.CustomPenalty(lambda W, s=s: s * cp.norm1(W))] for s in (1, 4)]
    first, second = mr.path(problem, penalties=bound)
    assert first.objective < second.objective
