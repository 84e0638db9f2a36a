"""The certificate and the oracle detect an error in one task, feature or edge that a global norm masks."""

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from tests.helpers.reference_solutions import build_complete_laplacian, make_problem, solve_by_qr


def collect_verdicts(problem, W, L):
    """Return whether W passes the certificate, the oracle at tol=1e-6 and the oracle at its default tol."""
    oracle_verdicts = [testing.judge_w_step(problem, L, W, tol=tol).ok for tol in (1e-6, None)]
    return [mr.certify(problem, W, L).weights.ok, *oracle_verdicts]


@pytest.mark.parametrize("factor", [-1, 0, 1.01])
@pytest.mark.parametrize("scale", [1, 1e-3, 1e-7])
@pytest.mark.parametrize("part", ["targets", "small rows", "large rows", "small feature", "large feature"])
def test_detects_localized_weight_error(part, scale, factor):
    problem = make_problem(gamma=0)
    L = build_complete_laplacian(5)
    multiplier = 1 / scale if "large" in part else scale
    is_first_task = problem.data.index == 0
    if part == "targets":
        problem = problem.replace(y=np.where(is_first_task, multiplier, 1) * problem.y)
    elif "rows" in part:
        problem = problem.replace(X=np.where(is_first_task, multiplier, 1)[:, None] * problem.X)
    else:
        problem = problem.replace(X=problem.X * [multiplier, 1, 1])
    W = solve_by_qr(problem, L)
    assert collect_verdicts(problem, W * (1 + 1e-7), L) == [True] * 3
    if "feature" in part:
        W[:, 0] *= factor
    else:
        W[0] *= factor
    assert collect_verdicts(problem, W, L) == [False] * 3


@pytest.mark.parametrize("scale", [1, 1e-3, 1e-7])
def test_detects_small_task_intercept_error(scale):
    problem = make_problem(gamma=0)
    L = build_complete_laplacian(5)
    index = problem.data.index
    problem = problem.replace(y=np.where(index == 0, scale, 1) * (problem.y + 3), intercept=True)
    W = mr.w_step(problem, L)
    means = np.bincount(index, problem.y - (problem.X * W[index]).sum(axis=1)) / np.bincount(index)
    testing.assert_w_step(problem, L, W, means * (1 + 1e-7))
    (finding,) = testing.judge_w_step(problem, L, W, means * [1.01, 1, 1, 1, 1]).findings
    assert f"the task {problem.tasks.tolist()[0]!r} is" in finding


def test_near_zero_weight_uses_problem_scale():
    problem = mr.Problem(np.ones((6, 1)), [1, 2, 3, 1, 1, -1 + 1e-7], [0, 0, 1, 1, 2, 2], gamma=0)
    assert (
        collect_verdicts(problem, np.array([[1], [4 / 3], [5e-7]]), build_complete_laplacian(3)) == [True] * 3
    )


@pytest.mark.slow
@pytest.mark.parametrize("change", [0, -1, 0.01])
def test_detects_single_edge_error(change):
    n = 600
    problem = mr.Problem(np.ones((n, 1)), np.ones(n), range(n))
    incidence = np.eye(n)[3] - np.eye(n)[500]
    W = np.ones((n, 1))  # With identical rows in W, the optimal L is the prior.
    L = build_complete_laplacian(n) + change * np.outer(incidence, incidence)
    oracle_verdicts = [testing.judge_l_step(problem, W, L, tol=tol).ok for tol in (1e-6, None)]
    assert [mr.certify(problem, W, L).graph.ok, *oracle_verdicts] == [change == 0] * 3
