"""Screening, sparse graphs and threads, compared with dense computations over all pairs."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import pdist, squareform
from threadpoolctl import threadpool_info, threadpool_limits

import mrmtl_cvx as mr
from mrmtl_cvx.modeling.graphs.graph import MatrixGraph
from mrmtl_cvx.optimization.fast import GraphSolver, tiled
from mrmtl_cvx.optimization.fast.l_step import rebuild_graph
from mrmtl_cvx.optimization.interface import Options
from tests.helpers.reference_solutions import (
    build_complete_laplacian,
    build_laplacian,
    compute_graph_residual,
    compute_objective,
    make_problem,
)

N = 700
CHAIN = build_laplacian(np.eye(N, k=1) + np.eye(N, k=-1))
FORMS = {
    "pairs": ({"gamma0": 1e-5}, tiled.ListedGraph),
    "strips": ({"gamma0": 0.3}, tiled.StripGraph),
    "sparse prior": ({"gamma0": 0.3, "prior": sp.csr_array(CHAIN)}, tiled.StripGraph),
    "dense prior": ({"gamma0": 0.3, "prior": CHAIN + build_complete_laplacian(N) / 100}, tiled.StripGraph),
}


def get_dense_prior(settings):
    prior = settings.get("prior", build_complete_laplacian(N))
    return prior.toarray() if sp.issparse(prior) else prior


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("offset", [0, 1e4], ids=["one cluster", "distant clusters"])
def test_screen_updates_keep_all_edges(monkeypatch, form, offset):
    monkeypatch.setattr(tiled, "SMALL_GRAPH_THRESHOLD", 0)
    settings, graph_class = FORMS[form]
    rng = np.random.default_rng(0)
    problem = make_problem(n=N, rows=1, **settings)
    prior = get_dense_prior(settings)
    solver = GraphSolver(problem, Options())
    W = rng.normal(size=(N, 3)) + offset * (np.arange(N) % 2)[:, None]
    for jump_count in (0, 1, 40, 0, 400):
        W = W + 1e-3 * rng.normal(size=W.shape)
        W[rng.choice(N, jump_count)] += rng.normal(size=(jump_count, 3))
        graph = solver.solve_subproblem(W)
        assert offset or isinstance(graph, graph_class)
        L = graph.laplacian()
        assert compute_graph_residual(W, L, prior, problem.gamma0) < (1e-7 if offset else 1e-9)
        assert np.allclose(graph.apply(W), L @ (W - W[0]), atol=1e-9 * abs(L).max() * (1 + offset))
        assert problem.compute_graph_cost(graph) == pytest.approx(
            problem.gamma * problem.gamma0 / 2 * np.sum((L - prior) ** 2), rel=1e-12
        )


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_certificate_detects_missing_edge(form):
    settings, _ = FORMS[form]
    problem = make_problem(n=N, rows=1, **settings)
    W = np.random.default_rng(0).normal(size=(N, 3))
    S = sp.csr_array(-np.triu(mr.l_step(problem, W), 1))
    assert mr.certify(problem, W, MatrixGraph(S + S.T)).graph.ok
    # With one edge forbidden, the optimum violates optimality only at that pair, which its strips omit.
    first, second = S.nonzero()
    k = np.argmax(S.data * (second - first > 200))
    constrained = problem.replace(constraints=[mr.ForbidEdges([(first[k], second[k])])])
    S = sp.csr_array(-np.triu(mr.l_step(constrained, W), 1))
    assert not mr.certify(problem, W, MatrixGraph(S + S.T)).graph.ok


@pytest.mark.parametrize("gamma0", [1e-5, 0.3])
def test_rebuild_graph(gamma0):
    rng = np.random.default_rng(1)
    W = rng.normal(size=(N, 3))
    u = rng.uniform(-0.2, 1, N) * 0.05 / gamma0
    S = np.maximum(1 - squareform(pdist(W, "sqeuclidean")) / (2 * gamma0) + (u[:, None] + u) / 2, 0)
    np.fill_diagonal(S, 0)
    graph = rebuild_graph(make_problem(n=N, rows=1, gamma0=gamma0), W, u)
    assert np.allclose(graph.laplacian(), build_laplacian(S), atol=1e-8 * S.max())
    assert graph.n_edges == np.count_nonzero(S) // 2


@pytest.mark.slow
@pytest.mark.parametrize("gamma0", [3e-3, 0.1])
def test_fit_is_independent_of_thread_count(monkeypatch, gamma0):
    monkeypatch.setattr(tiled, "SMALL_GRAPH_THRESHOLD", 0)
    monkeypatch.setattr(tiled, "PARALLEL_THRESHOLD", 0)
    data = mr.datasets.make_curves(N, 16, 30)
    problem = mr.Problem(data.X, data.y, data.task, gamma=3 / N, gamma0=gamma0)
    fits = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            before = threadpool_info()
            fits.append(mr.solve(problem, n_starts=1))
            assert threadpool_info() == before
    W = fits[0].weights
    L = fits[0].laplacian
    assert np.array_equal(W, fits[1].weights)
    assert fits[0].certificate.ok
    assert compute_graph_residual(W, L, build_complete_laplacian(N), gamma0) < 1e-9
    assert fits[0].objective == pytest.approx(compute_objective(problem, "squared", W, L), rel=1e-11)
    assert (np.diff(fits[0].history) <= 1e-12 * fits[0].objective).all()


@pytest.mark.slow
def test_long_chain_stays_sparse(tmp_path):
    n = 60_000
    fit = mr.solve(
        mr.Problem(np.ones((n, 1)), np.arange(n) % 7, np.arange(n), prior=mr.Chain(), gamma0=np.inf)
    )
    mr.save(fit, tmp_path / "chain.npz")
    edges = mr.load(tmp_path / "chain.npz").edges
    assert [edge[:2] for edge in edges] == [(k, k + 1) for k in range(n - 1)]
    assert len(edges) == n - 1
    assert edges.neighbours(5) == {4: 1, 6: 1}
    assert len(edges.components()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("tolerance", [1e-2, 1e2, 1e9])
def test_inexact_step_returns_float64_graph(monkeypatch, tolerance):
    monkeypatch.setattr(tiled, "SMALL_GRAPH_THRESHOLD", 0)
    problem = make_problem(n=N, rows=1, gamma0=0.3)
    W = np.random.default_rng(0).normal(size=(N, 3))
    W[:5] *= 20  # Outliers, which take secant steps.
    graph = GraphSolver(problem, Options()).solve_subproblem(W, None, tolerance)
    assert graph.degrees == pytest.approx(graph.laplacian().diagonal(), rel=1e-11)
    excess = problem.objective(W, graph) - problem.objective(W, mr.l_step(problem, W))
    assert abs(excess - graph.excess) <= tolerance
