"""Inexact, warm-started W-steps for kinked losses, for many tasks."""

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.fast import KinkedSolver
from mrmtl_cvx.optimization.fast.linalg.blocks import build_hessian_blocks
from mrmtl_cvx.optimization.fast.linalg.rows import group_rows
from mrmtl_cvx.optimization.interface import Options


def make_problem(loss, n=60, d=10):
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(n), rng.integers(6, 15, n))
    X = rng.normal(size=(len(task), d))
    y = (X * rng.normal(size=(2, d))[task % 2]).sum(axis=1) + rng.normal(size=len(task))
    return mr.Problem(X, np.sign(y) if loss == "hinge" else y, task, loss, gamma=2 / n, gamma0=0.1)


@pytest.mark.parametrize("loss", ["quantile", "hinge", "epsilon_insensitive"])
def test_inexact_step_meets_accuracy(loss):
    problem = make_problem(loss, 50, 4)
    solver = KinkedSolver(problem, Options())
    L = 1.1 * problem.prior_graph.laplacian()
    expected = mr.w_step(problem, L, "cvxpy", tol=1e-8)
    for accuracy in (1e-3, 1e-5, 1e-7):
        solver.solve_subproblem(problem.prior_graph)
        W = solver.solve_subproblem(problem.as_graph(L), accuracy=accuracy)
        assert np.linalg.norm(W - expected) <= accuracy * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["quantile", "hinge"])
def test_inexact_steps_match_exact_alternation(loss):
    accelerated, exact = (
        mr.solve(make_problem(loss), accelerate=choice, n_starts=1) for choice in (True, False)
    )
    assert accelerated.certificate.proven
    assert accelerated.objective == pytest.approx(exact.objective, rel=1e-8)


def test_block_update_preserves_old_inverse():
    rows = group_rows(make_problem("hinge").data, False)
    rng = np.random.default_rng(1)
    curvature = rng.random(len(rows.y))
    shift = np.full((60, 1), 3.0)
    V = rng.normal(size=rows.shape)
    old = build_hessian_blocks(rows, curvature)
    old_inverse = old.build_inverse(shift, False)
    changed = curvature * np.where(rng.random(len(curvature)) < 0.02, 100, 1)
    new_shift = shift.copy()
    new_shift[7] = 9
    new_inverse = old.update_curvature(changed).build_inverse(new_shift, False)
    for inverse, D, added in ((old_inverse, curvature, shift), (new_inverse, changed, new_shift)):
        assert inverse(rows.rmatvec(D * rows.matvec(V)) + added * V) == pytest.approx(V, abs=1e-10)
