"""The reference and fast backends execute disjoint code, so each is an independent oracle for the other."""

import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.certificates.weights import certify_weights
from mrmtl_cvx.optimization.interface import PrimalDualPoint
from tests.helpers.reference_solutions import (
    FORMULAS,
    compute_relative_error,
    make_problem,
    solve_in_high_precision,
)


@contextmanager
def record_called_packages():
    """Yield a set that, on exit, holds the names of the mrmtl_cvx subpackages whose code was executed."""
    root = Path(mr.__file__).parent
    files = set()
    called = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        yield called
    finally:
        sys.setprofile(None)
    called.update(Path(file).parent.name for file in files if root in Path(file).parents)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"constraints": [mr.DegreeBounds(1, 2), mr.ForbidEdges([(0, 1)])]}, {"C": 1e4, "scale": 1e3}],
    ids=["unconstrained", "graph_bounds", "ill_conditioned"],
)
@pytest.mark.parametrize("loss", FORMULAS)
def test_reference_fit_avoids_fast_backend(loss, settings):
    problem = make_problem(loss, n=4, d=2, rows=30, gamma=0.2, **settings)
    solve = mr.solve  # Its first use imports both backends.
    with record_called_packages() as called:
        fit = solve(problem, "cvxpy")
    assert {"reference", "certificates"} <= called
    assert not called & {"fast", "linalg"}
    assert fit.certificate.ok
    assert fit.certificate.weights.method == "duality gap"
    assert fit.certificate.graph.method == "optimality residual"
    assert (
        compute_relative_error(
            fit.weights, solve_in_high_precision(problem, loss, fit.laplacian, fit.weights)
        )
        < 1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", FORMULAS)
def test_fast_fit_avoids_reference_backend(loss):
    with record_called_packages() as called:
        mr.solve(make_problem(loss, constraints=[mr.DegreeBounds(1, 2)]), "fast")
    assert {"fast", "linalg", "certificates"} <= called
    assert "reference" not in called


@pytest.mark.parametrize("loss", FORMULAS)
def test_bound_is_valid_for_any_dual_point(loss):
    problem = make_problem(loss)
    rng = np.random.default_rng(0)
    graph = problem.prior_graph
    expected = solve_in_high_precision(problem, loss, graph.laplacian(), mr.w_step(problem, graph))
    for noise_scale in np.geomspace(1e-6, 10, 20):
        W = expected + noise_scale * rng.normal(size=expected.shape)
        point = PrimalDualPoint(W, rng.normal(scale=noise_scale, size=problem.n_rows))
        assert certify_weights(problem, graph, W, 1e-6, point).distance >= np.linalg.norm(W - expected)
