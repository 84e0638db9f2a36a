"""A small problem's W-step, stated exactly in `Decimal` numbers. Use it under `use_extended_precision`."""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from ..._utils.validation import Array, to_dense
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ...modeling.terms.constraints import Constraint
from ...modeling.terms.decimals import convert_term_to_decimals, to_decimals
from ...modeling.terms.losses import KinkedLoss, SmoothLoss
from ...modeling.terms.penalties import Penalty
from ..interface import PrimalDualPoint

MAX_LOGARITHM = 1500  # Above the logarithm of any ratio of float64 numbers.


def find_distinct_rows(problem: Problem) -> tuple[Array, Array]:
    """Return a table of task, y, offset and x without repeats, and the index in it of each weighted row."""
    data = problem.data
    rows = np.flatnonzero(data.weight)
    table = np.column_stack([data.index[rows], data.y[rows], data.offset[rows], to_dense(data.X[rows])])
    return np.unique(table, axis=0, return_inverse=True)


class DecimalStep:
    """The unknown V is W, with any free intercepts as one more column."""

    def __init__(self, problem: Problem) -> None:
        table, indices = find_distinct_rows(problem)
        self.problem = problem
        self.d = problem.n_features
        self.index = table[:, 0].astype(int)
        self.y, self.offset = to_decimals(table[:, 1:3].T)
        self.X = to_decimals(np.column_stack([table[:, 3:], np.ones((len(table), int(problem.intercept)))]))
        self.row_weights = to_decimals(np.zeros(len(table)))
        np.add.at(self.row_weights, indices, to_decimals(problem.sample_weight[problem.sample_weight > 0]))
        self.row_weights *= Decimal(problem.C)
        self.loss = convert_term_to_decimals(problem.loss)
        self.terms = [convert_term_to_decimals(term) for term, _ in problem.composed_terms]
        self.max_row_norm = abs(self.X).sum(axis=1).max()
        self.kinks = None
        if isinstance(self.loss, KinkedLoss):
            at, left, right = self.loss.stack_kinks(self.y)
            self.kinks = at, self.row_weights * left, self.row_weights * right

    def build_regulariser(self, graph: Graph) -> Array:
        """Return 2(I + γL), with degrees that are the exact sums of the edges."""
        L = graph.laplacian()
        edges = to_decimals(np.diag(L.diagonal()) - L) * Decimal(self.problem.gamma)
        return 2 * (np.diag(1 + edges.sum(axis=1)) - edges)

    def matvec(self, V: Array) -> Array:
        return (self.X * V[self.index]).sum(axis=1)

    def compute_smooth_slopes(self, z: Array) -> Array:
        assert isinstance(self.loss, SmoothLoss)
        return self.row_weights * self.loss.slope(self.y, z)[None]

    def compute_gradient(
        self, regulariser: Array, V: Array, slopes: Array, subgradients: Sequence[Array]
    ) -> Array:
        gradient = 0 * V
        np.add.at(gradient, self.index, slopes.sum(axis=0)[:, None] * self.X)
        gradient[:, : self.d] += regulariser @ V[:, : self.d] + sum(subgradients)
        return gradient

    def compute_gap(self, regulariser: Array, point: PrimalDualPoint[Array]) -> Decimal:
        """Bound the objective's excess, and so ‖W − W*‖², at the point moved into the bounds."""
        V = self.project_onto_bounds(point.primal)
        W = V[:, : self.d]
        z = self.matvec(V) + self.offset
        gap = Decimal(0)
        if self.kinks:
            assert point.dual is not None
            at, left, right = self.kinks
            slopes = point.dual.clip(left, right)
            gap += np.maximum((left - slopes) * (z - at), (right - slopes) * (z - at)).sum()
        else:
            slopes = self.compute_smooth_slopes(z)
        subgradients = []
        for term, (original, _), s in zip(
            self.terms, self.problem.composed_terms, point.subgradients, strict=True
        ):
            Z, s, _ = term.envelope(W, s, to_decimals(np.ones((1, 1))))
            subgradients.append(s)
            gap += abs((s * (W - Z)).sum())
            if isinstance(original, Penalty):  # It is a norm, so g(W) − g(Z) ≤ g(W − Z).
                gap += Decimal(original.value((W - Z).astype(float)))
        return gap + self.compute_residual_gap(self.compute_gradient(regulariser, V, slopes, subgradients), z)

    def project_onto_bounds(self, V: Array) -> Array:
        V = V.copy()
        for term in self.terms:
            if isinstance(term, Constraint):
                V[:, : self.d] = term.prox(V[:, : self.d], 1)
        return V

    def compute_residual_gap(self, gradient: Array, z: Array) -> Decimal:
        """Return the gradient's part of the gap. The best intercepts move by at most ‖x‖ ‖W − W*‖ with W."""
        weight_norm = (gradient[:, : self.d] ** 2).sum().sqrt()
        intercept_norm = abs(gradient[:, self.d :]).sum()
        return (
            weight_norm + intercept_norm * self.max_row_norm
        ) ** 2 / 4 + intercept_norm * self.bound_intercept_error(z)

    def bound_intercept_error(self, z: Array) -> Decimal:
        """Return how far the intercepts can be from the best for their W, under any built-in loss."""
        return abs(z).max() + abs(self.y).max() + MAX_LOGARITHM
