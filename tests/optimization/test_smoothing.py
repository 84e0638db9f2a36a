"""The smoothed loss that continuation follows."""

import cvxpy as cp
import numpy as np
import pytest

from mrmtl_cvx.optimization.smoothing import smooth_kinks
from tests.helpers.reference_solutions import make_problem


@pytest.mark.parametrize("name", ["hinge", "quantile", "epsilon_insensitive"])
def test_smoothed_loss_matches_expression(name):
    problem = make_problem(name)
    W = np.random.default_rng(0).normal(size=(problem.n_tasks, problem.n_features))
    loss = smooth_kinks(problem, problem.loss, W).loss
    y = problem.y
    z = problem.scores(W)
    assert loss.value(y, z) == pytest.approx(loss.cvxpy(y, cp.Constant(z)).value)
    assert np.abs(loss.value(y, z) - problem.loss.value(y, z)).max() <= loss.width
    for function, derivative in ((loss.value, loss.slope), (loss.slope, loss.curvature)):
        expected = (function(y, z + 1e-6) - function(y, z - 1e-6)) / 2e-6
        assert derivative(y, z) == pytest.approx(expected, abs=1e-6)
