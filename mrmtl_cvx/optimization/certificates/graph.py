"""The certificate of the L-step.

For any multipliers u, the graph L(u) with the edge weights

    S_ij = clip(prior_ij − ‖w_i − w_j‖²/(2γ0) + (u_i + u_j)/2, lower_ij, upper_ij)

is the exact projection of a target whose diagonal is off by r = S 1 − d, where d is the nearest feasible
degrees to diag(L0) − u. A projection shrinks distances, so ‖L − L*‖ ≤ ‖L − L(u)‖ + ‖r‖. A barrier −κ Σ log d
adds, for each task, the lesser of 2κ|r|/(d · S 1) and √κ |r|/d.
"""

from copy import replace
from functools import cached_property

import numpy as np

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph, sum_strip_products
from ..definitions.graph_terms import solve_degrees
from ..interface import PrimalDualPoint
from .distance import measure_graph
from .feasibility import measure_graph_infeasibility
from .loss_gap import ULPS
from .report import BlockCertificate

METHOD = "optimality residual"
MIN_NORM_FRACTION = 1e-3  # Of the prior's degrees. A smaller graph is measured against this.
CHUNK_SIZE = 1024  # Columns of a product that stays in the cache.


def certify_graph(
    problem: Problem, W: Array, graph: Graph, tol: float, point: PrimalDualPoint[Graph]
) -> BlockCertificate:
    """Bound the error of a graph, from the point's multipliers or else those that its degrees imply."""
    from scipy.spatial.distance import cdist

    if problem.get_conic_terms("L"):
        return BlockCertificate.unknown(METHOD, tol)
    prior = problem.prior_graph
    u = prior.degrees - graph.degrees if point.dual is None else point.dual
    min_degree = graph.degrees.min(initial=np.inf, where=graph.degrees > 0)
    degrees = np.zeros(graph.n)
    squared_error = 0.0
    squared_edges = 0.0
    max_error = 0.0
    for rows, columns, weights in graph.iterate_covering_strips(_PossibleEdges(problem, W, u)):
        lower, upper = problem.graph_bounds.get_block(rows, columns)
        S = cdist(W[rows], W[columns], "sqeuclidean")
        S /= -2 * problem.gamma0
        S += prior.get_block(rows, columns)
        S += u[rows, None] / 2
        S += u[columns] / 2
        if len(rows) == graph.n and ULPS * np.abs(u).max() > tol * min_degree:
            correction = _recover_lost_digits(weights, S, lower, upper)
            S += (correction[:, None] + correction) / 2
            u = u + correction
        np.fill_diagonal(S.clip(lower, upper, out=S), 0)
        degrees[rows] += S.sum(axis=1)
        degrees[columns[len(rows) :]] += S[:, len(rows) :].sum(axis=0)
        S -= weights
        squared_error += sum_strip_products(S, S)
        max_error = max(max_error, float(S.max()), -float(S.min()))
        squared_edges += sum_strip_products(weights, weights)
    norm = _compute_norm(problem, graph, squared_edges)
    infeasibility = measure_graph_infeasibility(problem, graph, norm)
    if problem.gamma == 0:
        return BlockCertificate("feasibility", infeasibility, 0.0, 0.0, 0.0, norm, tol)
    uncertainty = _bound_degree_error(problem, degrees, u)
    error = float(np.sqrt(squared_error + np.sum((degrees - graph.degrees) ** 2)))
    measure = measure_graph(graph, squared_edges, error, max_error, uncertainty, norm)
    return BlockCertificate(METHOD, infeasibility, 0.0, error + uncertainty, *measure, tol)


class _PossibleEdges:
    """For some rows, each later task whose edge with one of them in L(u) may be nonzero."""

    def __init__(self, problem: Problem, W: Array, u: Array) -> None:
        self.problem = problem
        self.W = W
        self.u = u

    @cached_property
    def _factors(self) -> tuple[Array, Array]:
        """Their product, even when rounded, exceeds the unclipped weight of any pair that is not listed."""
        points = (self.W - self.W.mean(axis=0)) / np.sqrt(2 * self.problem.gamma0)
        halves = (self.u + self.problem.prior_graph.background) / 2
        norms = (points**2).sum(axis=1)
        constants = halves - norms + ULPS * (self.W.shape[1] + 4) * (norms + np.abs(halves) + np.abs(self.u))
        ones = np.ones(len(constants))
        return np.column_stack([constants, ones, 2 * points]), np.column_stack([ones, constants, points])

    def __call__(self, rows: Array, is_later: Array) -> Array:
        problem = self.problem
        later = np.flatnonzero(is_later)
        if problem.graph_bounds.lower > 0:
            return later
        left, right = self._factors
        found = [problem.prior_graph.find_listed_tasks(rows), problem.graph_bounds.find_listed_tasks(rows)]
        for start in range(0, len(later), CHUNK_SIZE):
            columns = later[start : start + CHUNK_SIZE]
            found.append(columns[~((left[rows] @ right.take(columns, axis=0).T).max(axis=0) <= 0)])
        return np.concatenate(found)


def certify_projection(M: Array, graph: Graph, tol: float = 1e-6) -> BlockCertificate:
    """Return the same bound for the projection of any symmetric matrix M."""
    u = M.diagonal() - graph.degrees
    S = np.maximum((u[:, None] + u) / 2 - M, 0)
    np.fill_diagonal(S, 0)
    L = graph.laplacian()
    degrees = S.sum(axis=1)
    distance = float(np.linalg.norm(np.diag(degrees) - S - L) + np.linalg.norm(degrees - graph.degrees))
    return BlockCertificate(
        METHOD, 0.0, 0.0, distance, 0.0, max(float(np.linalg.norm(L)), MIN_NORM_FRACTION), tol
    )


def compare_graphs(
    problem: Problem,
    graph: Graph,
    tol: float,
    other: Graph,
    uncertainty: float = 0.0,
    proof: str | None = None,
) -> BlockCertificate:
    """Certify `graph`, given that the method `proof` puts `other` within `uncertainty` of the optimum."""
    L = graph.laplacian()
    difference = L - other.laplacian()
    error = float(np.linalg.norm(difference))
    squared_edges = float(np.vdot(L, L) - graph.degrees @ graph.degrees)
    norm = _compute_norm(problem, graph, squared_edges)
    measure = measure_graph(
        graph, squared_edges, error, float(np.abs(np.triu(difference, 1)).max()), uncertainty, norm
    )
    infeasibility = measure_graph_infeasibility(problem, graph, norm)
    return BlockCertificate(
        proof or "comparison", infeasibility, 0.0, error + uncertainty, *measure, tol, proven=bool(proof)
    )


def add_laplacian_defects(certificate: BlockCertificate, defects: dict[str, float]) -> BlockCertificate:
    """Return the certificate of a graph as that of a matrix which differs from a Laplacian by `defects`."""
    defect = sum(defects.values())
    infeasibility = max(certificate.infeasibility, defect / certificate.scale)
    return replace(certificate, infeasibility=infeasibility, distance=certificate.distance + defect)


def _recover_lost_digits(weights: Array, S: Array, lower: Array | float, upper: Array | float) -> Array:
    """Return the rounding error of large multipliers, which is known if the degrees fix the free edges."""
    is_free = (lower < weights) & (weights < upper) & ~np.eye(len(S), dtype=bool)
    system = is_free + np.diag(is_free.sum(axis=1))
    correction, _, rank, _ = np.linalg.lstsq(system, 2 * (is_free * (weights - S)).sum(axis=1))
    return correction if 2 * rank == is_free.sum() else np.zeros(len(S))


def _bound_degree_error(problem: Problem, degrees: Array, u: Array) -> float:
    """Return a bound on ‖L(u) − L*‖, given the degrees of L(u)."""
    kappa = problem.barrier
    feasible, derivatives = solve_degrees(problem.graph_bounds, problem.prior_graph.degrees - u, kappa)
    r = np.abs(degrees - feasible)
    if not kappa:
        return float(np.linalg.norm(r))
    # Like a bound, the barrier may be moved by the rounding error of S(u).
    is_moved = (derivatives > 0) & (r > ULPS * np.sqrt(len(u)) * np.abs(u).max())
    if (r > feasible / 2)[is_moved].any():
        return np.inf
    barrier = r[is_moved] / feasible[is_moved] * np.minimum(2 * kappa / degrees[is_moved], np.sqrt(kappa))
    return float(np.linalg.norm(r) + np.linalg.norm(barrier))


def _compute_norm(problem: Problem, graph: Graph, squared_edges: float) -> float:
    """Return ‖L‖, with a floor for an almost empty graph, provided that γ times the floor is small too."""
    floor = MIN_NORM_FRACTION * float(np.linalg.norm(problem.prior_graph.degrees)) or 1e-6
    norm = float(np.sqrt(max(squared_edges, 0) + graph.degrees @ graph.degrees))
    return max(norm, floor / max(problem.gamma * floor, 1))
