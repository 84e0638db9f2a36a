"""What a distance is measured against, so that a norm cannot hide an error in one task, feature or edge.

The relative distance is the larger of ‖error‖/‖block‖ and, over the parts, ‖part's error‖/(100 · its size).
The certificates and the oracle share this measure.
"""

from typing import NamedTuple

import numpy as np

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from .loss_gap import ULPS

PART_TOLERANCE = 1e2  # A part may be this many tolerances off, relative to its own size.
MIN_PART_FRACTION = 1e-7  # Of the block. A smaller part's digits are lost in the rounding of the rest.


class Measure(NamedTuple):
    """A certificate's `uncertainty` and `scale`. Uncertainty counts for more where a part is small."""

    uncertainty: float
    scale: float


def measure_weights(problem: Problem, V: Array, error: Array, uncertainty: float, norm: float) -> Measure:
    """Return the measure for W = V + error, where V is within `uncertainty` of the optimum.

    A task or a feature counts as small only if its data are too, since a weight may be zero by chance.
    """
    errors = [np.array([np.linalg.norm(error)])]
    sizes = [np.array([norm])]
    for axis, estimate_sizes in ((1, _estimate_task_sizes), (0, _estimate_feature_sizes)):
        norms = np.linalg.norm(V, axis=axis)
        if PART_TOLERANCE * norms.min() < norm:
            errors.append(np.linalg.norm(error, axis=axis))
            sizes.append(_compute_part_sizes(norms, estimate_sizes(problem), norm))
    return _combine_parts(np.concatenate(errors), np.concatenate(sizes), uncertainty)


def measure_graph(
    graph: Graph, squared_edges: float, error: float, max_edge_error: float, uncertainty: float, norm: float
) -> Measure:
    """Return the measure for a graph whose error has the norm `error`.

    Edges are measured against a typical one, Σ S²/Σ S, or else one of a complete graph with this norm.
    """
    typical = max(squared_edges / (float(graph.degrees.sum()) or 1), norm / graph.n**1.5)
    return _combine_parts(
        np.array([error, max_edge_error]), np.array([norm, PART_TOLERANCE * typical]), uncertainty
    )


def compute_intercept_errors(problem: Problem, W: Array, intercepts: Array, tol: float) -> Array:
    """Return each task's relative distance from its best intercept for W."""
    data = problem.data
    best = problem.best_intercepts(W)
    effects = W * data.column_rms
    norm = float(np.linalg.norm(best) + np.linalg.norm(effects)) or 1.0
    task_norms = np.abs(best) + np.linalg.norm(effects, axis=1)
    sizes = np.minimum(norm, _compute_part_sizes(task_norms, data.mean_absolute_targets, norm))
    # The best intercepts may fill an interval, so an error counts only where it increases the loss.
    nearer = intercepts + (best - intercepts).clip(-tol * sizes, tol * sizes)
    best_losses, losses = (
        data.weight * problem.loss.value(data.y, problem.scores(W, b)) for b in (best, nearer)
    )
    is_worse = data.sum_by_task(losses - best_losses) > ULPS * data.sum_by_task(np.abs(best_losses))
    return is_worse * np.abs(intercepts - best) / sizes


def _compute_part_sizes(norms: Array, expected: Array, block_norm: float) -> Array:
    fractions = np.where(expected > 0, expected / (expected.max() or 1), 1)
    return PART_TOLERANCE * np.maximum(norms, block_norm * np.maximum(fractions, MIN_PART_FRACTION))


def _combine_parts(errors: Array, sizes: Array, uncertainty: float) -> Measure:
    """The first error and size are the block's, and the others those of its parts."""
    distance = errors[0] + uncertainty
    if not 0 < distance < np.inf:
        return Measure(uncertainty, float(sizes[0]))
    scale = float(1 / np.max((errors + uncertainty) / distance / sizes))
    return Measure(float(uncertainty * (scale / sizes.min())), scale)


def _estimate_task_sizes(problem: Problem) -> Array:
    data = problem.data
    lengths = np.sqrt(data.average_by_task(data.compute_squared_norms()))
    return data.mean_absolute_targets * _compute_ridge_weight(problem, lengths)


def _estimate_feature_sizes(problem: Problem) -> Array:
    return _compute_ridge_weight(problem, problem.data.column_rms)


def _compute_ridge_weight(problem: Problem, x: Array) -> Array:
    """Return the weight that one task's ridge regression gives a feature of size x, for targets of size 1."""
    return x / (x**2 + 1 / problem.loss_weight)
