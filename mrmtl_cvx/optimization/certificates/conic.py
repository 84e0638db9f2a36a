"""The certificate of either step with declared terms. docs/mathematics.md derives it.

A point gives a slack s in the cones and a dual y in the dual cones, with ⟨s, y⟩ = 0. It is therefore the
exact optimum of the program in which b and c are moved by its residuals. The residual r of the block's own
variables bounds the distance, through the strong convexity of f. All others must be rounding errors.
"""

import numpy as np

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph, MatrixGraph
from ...modeling.terms.losses import SmoothLoss
from ..interface import ConePoint
from .chords import check_declared_slopes
from .graph import MIN_NORM_FRACTION, compare_graphs
from .report import BlockCertificate
from .weights import MIN_NORM_FRACTION as MIN_WEIGHT_FRACTION
from .weights import certify_weights_near, estimate_min_norm

METHOD = "conic duality"
MAX_BACKWARD_ERROR = 1e-13  # Two tangent balls that move by δ shift their common point by √δ.


def certify_weights_in_cones(
    problem: Problem, graph: Graph, W: Array, tol: float, point: ConePoint[Array]
) -> BlockCertificate:
    """Bound ‖W − W*‖ by ‖W − V‖ + ‖r‖/2, where V is the point's own W."""
    data = problem.data
    V = point.x[: W.size].reshape(W.shape)
    intercepts = point.x[W.size : point.program.size]
    scores = problem.scores(V, intercepts if problem.intercept else None)
    gradient = np.zeros(len(point.x))
    magnitude = np.zeros(len(point.x))
    gradient[: W.size] = 2 * (V + problem.gamma * graph.apply(V)).ravel()
    if not point.program.includes_loss:
        if not isinstance(problem.loss, SmoothLoss):
            return BlockCertificate.unknown(METHOD, tol)
        row_weights = problem.C * data.weight
        slopes = row_weights * problem.loss.slope(data.y, scores)
        if not check_declared_slopes(problem, scores, slopes):
            return BlockCertificate.unknown(METHOD, tol)
        gradient[: W.size] += data.rmatvec(slopes).ravel()
        if problem.intercept:
            score_sizes = np.abs(scores) + np.abs(intercepts[data.index]) + np.abs(data.offset)
            sensitivity = row_weights * problem.loss.curvature(data.y, scores) * score_sizes
            gradient[W.size : point.program.size] = data.sum_by_task(slopes)
            magnitude[W.size : point.program.size] = data.sum_by_task(np.abs(slopes) + sensitivity)
    total_loss = float(problem.C * data.weight @ np.abs(problem.loss.value(data.y, scores)))
    min_norm = estimate_min_norm(problem, total_loss)
    errors = _measure_errors(point, gradient, magnitude, W.size, max(np.abs(V).max(), min_norm), modulus=2)
    if errors is None:
        return BlockCertificate.unknown(METHOD, tol)
    residual, objective_error = errors
    norm = max(float(np.linalg.norm(V)), min_norm / MIN_WEIGHT_FRACTION)
    distance = (float(np.linalg.norm(residual)) + objective_error / norm) / 2
    return certify_weights_near(problem, graph, W, tol, V, scores, distance**2, method=METHOD)


def certify_graph_in_cones(
    problem: Problem, W: Array, graph: Graph, tol: float, point: ConePoint[Graph]
) -> BlockCertificate:
    """Bound ‖L − L*‖ by the distance to the point's own graph, plus the norm of r over γγ0."""
    n = problem.n_tasks
    i, j = np.triu_indices(n, 1)
    edges = point.x[: len(i)]
    degrees = point.x[len(i) : point.program.size]
    prior = problem.prior_graph.laplacian()
    weight = problem.gamma * problem.gamma0 if problem.is_coupled else 1.0
    squared_distances = np.concatenate([((W[k + 1 :] - W[k]) ** 2).sum(axis=1) for k in range(n)])
    gradient = np.zeros(len(point.x))
    gradient[: len(i)] = weight * (2 * (edges + prior[i, j]) + squared_distances / problem.gamma0)
    gradient[len(i) : point.program.size] = weight * (degrees - prior.diagonal())
    typical = max(np.abs(degrees).max(), MIN_NORM_FRACTION * prior.max())
    errors = _measure_errors(point, gradient, np.zeros(len(point.x)), point.program.size, typical, weight)
    if errors is None:
        return BlockCertificate.unknown(METHOD, tol)
    residual, objective_error = errors
    norm = max(float(np.linalg.norm(degrees)), float(prior.max())) or 1.0
    residual[: len(i)] /= np.sqrt(2)  # An edge counts twice in ‖L‖².
    uncertainty = (float(np.linalg.norm(residual)) + objective_error / norm) / weight
    return compare_graphs(problem, graph, tol, MatrixGraph.from_edges(n, i, j, edges), uncertainty, METHOD)


def _measure_errors(
    point: ConePoint, gradient: Array, magnitude: Array, size: int, typical: float, modulus: float
) -> tuple[Array, float] | None:
    """Return the block's stationarity residual, and the first-order effect of the others on the objective.

    The result is None if one of the others is too large. Their effect matters where a cone holds a tiny value
    beside a constant, as CVXPY's (1 + t, 1 − t, 2r) for ‖r‖² ≤ t does.

    Args:
        point: the solver's point.
        gradient: that of f.
        magnitude: the sum of the absolute summands of `gradient`, beyond the first `size` entries.
        size: the number of variables in which f is strongly convex.
        typical: the size of those variables, below which no variable counts as smaller.
        modulus: that of the strong convexity. No dual counts as smaller than `modulus` times `typical`.
    """
    program = point.program
    cones = program.cones
    x = point.x
    scales = cones.compute_cone_maxima(point.dual_scales)
    s = cones.project_point(point.v)
    y = scales * (s - point.v)
    absolute = abs(program.A)
    row_sizes = cones.compute_cone_maxima(absolute @ np.maximum(np.abs(x), typical) + np.abs(program.b))
    violations = np.abs(program.A @ x + s - program.b)
    is_feasible = violations <= MAX_BACKWARD_ERROR * np.maximum(row_sizes, typical)
    residual = gradient + program.P @ x + program.c + y @ program.A
    typical_dual = max(np.abs(y).max(), modulus * typical)
    column_rms = (
        magnitude + abs(program.P) @ np.abs(x) + np.abs(program.c) + typical_dual * absolute.sum(axis=0)
    )
    is_stationary = np.abs(residual) <= MAX_BACKWARD_ERROR * column_rms
    if not ((scales > 0).all() and is_feasible.all() and is_stationary[size:].all()):
        return None
    rounding = np.finfo(float).eps * (absolute @ np.abs(x) + np.abs(program.b))
    return residual[:size], float(
        np.abs(y) @ (violations + rounding) + np.abs(x[size:]) @ np.abs(residual[size:])
    )
