"""Priors and built-in constraints on the graph."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mrmtl_cvx as mr
from tests.helpers.precise import solve_l_step
from tests.helpers.reference_solutions import (
    BACKENDS,
    build_complete_laplacian,
    build_laplacian,
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    solve_by_qr,
)

LABELS = np.array(list("abcde"))
W = np.array([[0, 0, 0], [0.2, 0, 0], [0, 0.5, 0], [2, 2, 0], [2, 3, 1]])
# name: (constraint, (bound kind, 0 for lower or 1 for upper, task indices, bound value))
CONSTRAINTS = {
    "forbid": (mr.ForbidEdges([("b", "a")]), ("edges", 1, (0, 1), 0)),
    "must_link": (mr.EdgeBounds(lower=0.4, pairs=[("a", "e")]), ("edges", 0, (0, 4), 0.4)),
    "edge_upper": (mr.EdgeBounds(upper=0.9), ("edges", 1, (), 0.9)),
    "edge_lower": (mr.EdgeBounds(lower=0.05), ("edges", 0, (), 0.05)),
    "degree_upper": (mr.DegreeBounds(upper=2.5), ("degrees", 1, (), 2.5)),
    "degree_lower": (mr.DegreeBounds(lower={"e": 2.4}), ("degrees", 0, (4,), 2.4)),
}
COMBINATIONS = [
    names
    for size in (1, 2, 5)
    for names in combinations(CONSTRAINTS, size)
    if not {"forbid", "edge_lower"} <= set(names)
]


def make_labelled_problem(**settings):
    problem = make_problem(gamma=0.2, gamma0=0.5)
    return problem.replace(task=LABELS[problem.task], **settings)


def make_constrained_problem(names, **settings):
    bounds = {"edges": np.zeros((2, 5, 5)), "degrees": np.zeros((2, 5))}
    bounds["edges"][1] = np.inf
    bounds["degrees"][1] = np.inf
    constraints = []
    for name in names:
        constraint, (kind, side, task_indices, value) = CONSTRAINTS[name]
        constraints.append(constraint)
        index = (side, *task_indices)
        tighten_bound = np.maximum if side == 0 else np.minimum
        bounds[kind][index] = tighten_bound(bounds[kind][index], value)
    return make_labelled_problem(constraints=constraints, **settings), bounds


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("names", COMBINATIONS, ids=" + ".join)
def test_constrained_l_step(names, backend):
    problem, bounds = make_constrained_problem(names)
    L = mr.l_step(problem, W, backend)
    assert compute_relative_error(L, solve_l_step(W, build_complete_laplacian(5), 0.5, L, **bounds)) < 1e-6
    assert compute_relative_error(L, solve_l_step(W, build_complete_laplacian(5), 0.5, L)) > 1e-3
    if "forbid" in names:
        assert L[0, 1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("gamma0", [0.5, np.inf])
@pytest.mark.parametrize("names", COMBINATIONS[-2:], ids=" + ".join)
def test_constrained_fit(names, gamma0, backend):
    problem, bounds = make_constrained_problem(names, gamma0=gamma0)
    fit = mr.solve(problem, backend)
    L = fit.laplacian
    assert (
        compute_relative_error(L, solve_l_step(fit.weights, build_complete_laplacian(5), gamma0, L, **bounds))
        < 1e-6
    )
    assert compute_relative_error(fit.weights, solve_by_qr(problem, L)) < 1e-6
    assert np.diff(fit.history).max(initial=0) <= 1e-9 * fit.objective


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scale", [1, 1e3])
def test_equal_degrees(backend, scale):
    L = mr.l_step(make_labelled_problem(constraints=[mr.DegreeBounds(1, 1)]), scale * W, backend)
    assert (
        compute_relative_error(
            L, solve_l_step(scale * W, build_complete_laplacian(5), 0.5, L, degrees=(1, 1))
        )
        < 1e-6
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "constraints",
    [
        [mr.ForbidEdges([("a", "b")]), mr.EdgeBounds(lower=0.1)],
        [mr.EdgeBounds(lower=1), mr.EdgeBounds(upper=0.5)],
        [mr.EdgeBounds(upper=0.1), mr.DegreeBounds(lower=1)],
        [mr.EdgeBounds(lower=1), mr.DegreeBounds(upper=3)],
        [mr.DegreeBounds(lower=[5, 0, 0, 0, 0], upper=[9, 1, 1, 1, 1])],
        [mr.DegreeBounds(lower=[4.001, 0, 0, 0, 0], upper=[9, 1, 1, 1, 1])],
        [mr.ForbidEdges([("a", "b"), *combinations("cde", 2)]), mr.DegreeBounds(1, 1)],
    ],
)
def test_conflicting_constraints_raise(constraints, backend):
    with pytest.raises(mr.InfeasibleError, match="contradictory"):
        mr.solve(make_labelled_problem(constraints=constraints), backend)
    assert issubclass(mr.InfeasibleError, ValueError)


ADJACENCY = np.diag(make_random_laplacian(5).diagonal()) - make_random_laplacian(5)
CHAIN_ADJACENCY = np.eye(5, k=1) + np.eye(5, k=-1)
ORDER = [3, 0, 4, 1, 2]
PERMUTATION = np.ix_(ORDER, ORDER)
INVERSE_PERMUTATION = np.ix_(np.argsort(ORDER), np.argsort(ORDER))
CLUSTER_PROJECTOR = np.array([[1 / 3, 0, 1 / 3, 0, 1 / 3], [0, 1 / 2, 0, 1 / 2, 0]])[[0, 1, 0, 1, 0]]
PRIORS = {
    "default": (None, build_complete_laplacian(5)),
    "complete": (mr.Complete(0.5), build_complete_laplacian(5) / 2),
    "empty": (mr.EdgeList([]), np.zeros((5, 5))),
    "chain": (mr.Chain(), build_laplacian(CHAIN_ADJACENCY)),
    "ordered chain": (mr.Chain(LABELS[ORDER], 2), build_laplacian(2 * CHAIN_ADJACENCY[INVERSE_PERMUTATION])),
    "edge list": (
        mr.EdgeList([("b", "a"), ("b", "c", 1), ("d", "c"), ("d", "e"), ("a", "b")]),
        build_laplacian(CHAIN_ADJACENCY),
    ),
    "adjacency": (mr.Adjacency(ADJACENCY[PERMUTATION], LABELS[ORDER]), build_laplacian(ADJACENCY)),
    "sparse adjacency": (mr.Adjacency(sp.csr_matrix(ADJACENCY + np.eye(5))), build_laplacian(ADJACENCY)),
    "matrix": (build_laplacian(ADJACENCY), build_laplacian(ADJACENCY)),
    "sparse matrix": (sp.coo_array(build_laplacian(ADJACENCY)), build_laplacian(ADJACENCY)),
    "frame": (
        pd.DataFrame(build_laplacian(ADJACENCY)[PERMUTATION], LABELS[ORDER], LABELS[ORDER]),
        build_laplacian(ADJACENCY),
    ),
    "clusters": (
        mr.Clusters(dict(zip("edcba", "xyxyx")), within=3, between=0.5),
        0.5 * (CLUSTER_PROJECTOR - 1 / 5) + 3 * (np.eye(5) - CLUSTER_PROJECTOR),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PRIORS)
def test_priors(name, backend):
    prior, L0 = PRIORS[name]
    problem = make_labelled_problem(prior=prior, gamma0=4)
    L = mr.l_step(problem, W, backend)
    assert compute_relative_error(L, solve_l_step(W, L0, 4, L).round(25)) < 1e-6
    fixed_graph_fit = mr.solve(problem.replace(gamma0=np.inf), backend)
    assert compute_relative_error(fixed_graph_fit.laplacian, L0) < 1e-12
    assert compute_relative_error(fixed_graph_fit.weights, solve_by_qr(problem, L0)) < 1e-6


def test_labelled_laplacian_is_aligned():
    frame, L = PRIORS["frame"]
    problem = make_labelled_problem()
    assert compute_relative_error(mr.w_step(problem, frame), solve_by_qr(problem, L)) < 1e-6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"constraints": [mr.ForbidEdges([("a", "z")])]}, "unknown task 'z'"),
        (lambda: {"constraints": [mr.ForbidEdges([("a", "a")])]}, "itself"),
        (lambda: {"constraints": [mr.ForbidEdges(("ab", "cd"))]}, "pairs"),
        (lambda: {"constraints": [mr.EdgeBounds(lower=-1)]}, "non-negative"),
        (lambda: {"constraints": [mr.EdgeBounds(2, 1)]}, "contradictory"),
        (lambda: {"constraints": [mr.EdgeBounds(upper=np.nan)]}, "NaN"),
        (lambda: {"constraints": [mr.DegreeBounds(upper=[1, 2])]}, "5 tasks"),
        (lambda: {"constraints": [mr.DegreeBounds(upper={"z": 1})]}, "unknown task 'z'"),
        (lambda: {"prior": ADJACENCY}, "not a Laplacian"),
        (lambda: {"prior": build_complete_laplacian(4)}, "prior must have shape"),
        (lambda: {"prior": mr.Complete(-1)}, "weight"),
        (lambda: {"prior": mr.Adjacency(np.triu(ADJACENCY))}, "symmetric"),
        (lambda: {"prior": mr.Adjacency(ADJACENCY, list("aabcd"))}, "each task once"),
        (lambda: {"prior": mr.EdgeList([("a", "b", 1), ("b", "a", 2)])}, "two different weights"),
        (lambda: {"prior": mr.Chain(["a", "z"])}, "unknown task 'z'"),
        (lambda: {"prior": mr.Clusters({"a": 0})}, "each task once"),
        (lambda: {"prior": mr.Clusters(dict.fromkeys("abcde", 0), 1, 2)}, "within"),
    ],
)
def test_invalid_terms_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        make_labelled_problem(**settings())
