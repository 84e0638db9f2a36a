"""Estimates of the multipliers where Newton's method for the L-step is far from its solution."""

import numpy as np

from ..._utils.validation import Array
from ...modeling.graphs.graph import UniformGraph
from .screening import TILE_SIZE, sort_spatially
from .threshold import Target

SAMPLE_SIZE = 256  # The estimate uses this many nearby tasks, and as many from the full set.


def estimate_multipliers(target: Target) -> Array:
    """Estimate u, so that no intermediate graph on many tasks is nearly complete.

    If a task's neighbours had the same u, its degree would be Σ_j (u + base − ‖p_i − p_j‖²)₊. Nearby tasks
    give an upper bound on that u, and a sample of all tasks estimates it where the graph is dense.
    """
    n = len(target.degrees)
    # This u gives about the right degrees if every edge is present.
    u = (target.degrees - target.base.degrees) / n + target.norms + target.norms.mean()
    u = np.minimum(u, target.degrees)
    if not isinstance(target.base, UniformGraph) or n <= 2 * SAMPLE_SIZE:
        return u
    order = sort_spatially(target.points)[1]
    base = target.base.weight
    sample = order[:: n // SAMPLE_SIZE]
    for start in range(0, n, TILE_SIZE):
        rows = order[start : start + TILE_SIZE]
        first = np.clip(start - (SAMPLE_SIZE - TILE_SIZE) // 2, 0, n - SAMPLE_SIZE)
        for columns, fraction in ((order[first : first + SAMPLE_SIZE], 1.0), (sample, len(sample) / n)):
            distances = target.norms[columns] - 2 * target.points[rows] @ target.points[columns].T
            if fraction < 1:
                distances[rows[:, None] == columns] = np.inf
            sums = np.sort(distances).cumsum(axis=1) + fraction * (target.degrees[rows, None] + base)
            threshold = (sums / np.arange(1, len(columns) + 1)).min(axis=1) + target.norms[rows]
            u[rows] = np.minimum(u[rows], threshold - base)
    return u


def solve_single_multipliers(target: Target, u: Array, tasks: Array) -> Array:
    """Return for each of `tasks` the change in its u that alone makes its residual zero.

    The target must be factored, with no bounds.
    """
    left, right = target.build_factors(u)
    negated_weights = -left[tasks] @ right.T
    negated_weights[np.arange(len(tasks)), tasks] = np.inf
    negated_weights.sort()
    degrees = target.degrees[tasks] - u[tasks]
    # The residual is the maximum of linear functions of the change, one for each number of edges.
    roots = (degrees[:, None] + negated_weights.cumsum(axis=1)) / (1 + np.arange(1, len(u) + 1) / 2)
    return np.minimum(degrees, roots.min(axis=1))
