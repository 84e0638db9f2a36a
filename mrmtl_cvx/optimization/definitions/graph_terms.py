"""The bounds that each built-in term on L imposes, and the degrees that are optimal under them."""

import numpy as np

from ..._utils.validation import Array, find_pair_indices
from ...modeling.graphs.bounds import GraphBounds
from ...modeling.graphs.graph import Graph
from ...modeling.terms import constraints, penalties

MAX_BISECTIONS = 200  # Enough for an interval that is 1e44 times the total degree.


class ForbidEdges(constraints.ForbidEdges):
    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        first, second = find_pair_indices("ForbidEdges", self.pairs, tasks)
        bounds.limit_pairs(first, second, 0.0, 0.0)


class EdgeBounds(constraints.EdgeBounds):
    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        lower = 0.0 if self.lower is None else float(self.lower)
        upper = np.inf if self.upper is None else float(self.upper)
        if self.pairs is None:
            bounds.limit_edges(lower, upper)
        else:
            bounds.limit_pairs(*find_pair_indices("EdgeBounds", self.pairs, tasks), lower, upper)


class DegreeBounds(constraints.DegreeBounds):
    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        lower, upper = self._get_task_bounds(tasks)
        bounds.limit_degrees(lower, upper)


class TotalDegree(constraints.TotalDegree):
    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        bounds.fix_total(float(self.total))


class LogDegree(penalties.LogDegree):
    def evaluate_graph(self, graph: Graph) -> float:
        return float(-self.strength * np.log(graph.degrees.clip(np.finfo(float).tiny)).sum())

    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        bounds.barrier = bounds.barrier + self.strength


def solve_degrees(bounds: GraphBounds, target: Array, barrier: float) -> tuple[Array, Array]:
    """Return the feasible d that minimises ‖d − target‖²/2 − barrier · Σ log d, and each ∂d/∂target.

    The derivatives take the multiplier of a total degree as constant.
    """
    if bounds.total is None:
        return _solve_separately(bounds, target, barrier)
    target = target - target.max()  # A large common part would absorb the digits of the multiplier.
    lower = -1e12 * barrier * len(target) / bounds.total
    upper = bounds.total - target.min()
    for _ in range(MAX_BISECTIONS):
        multiplier = (lower + upper) / 2
        degrees, derivatives = _solve_separately(bounds, target + multiplier, barrier)
        if multiplier in (lower, upper):
            break
        if degrees.sum() < bounds.total:
            lower = multiplier
        else:
            upper = multiplier
    return degrees, derivatives


def _solve_separately(bounds: GraphBounds, target: Array, barrier: float) -> tuple[Array, Array]:
    unconstrained = target
    derivatives = np.ones(len(target))
    if barrier:  # The positive root of d² − target · d = barrier.
        root = np.hypot(target, 2 * np.sqrt(barrier))
        unconstrained = np.where(target > 0, (root + target) / 2, 2 * barrier / (root + np.abs(target)))
        derivatives = unconstrained / root
    degrees = np.minimum(np.maximum(unconstrained, bounds.min_degree), bounds.max_degree)
    return degrees, np.where(degrees == unconstrained, derivatives, 0)


GRAPH_DEFINITIONS = (ForbidEdges, EdgeBounds, DegreeBounds, TotalDegree, LogDegree)
