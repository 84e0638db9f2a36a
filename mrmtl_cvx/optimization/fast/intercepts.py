"""Free intercepts, as an additional column of weights that the regularizer and the terms ignore."""

from collections.abc import Iterator
from copy import replace

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array, Matrix, is_sparse
from ...modeling import Problem
from ...modeling.data import Data
from ...modeling.graphs.graph import Graph
from ...modeling.shared_data import SharedData
from ...modeling.terms.affine import RowMap
from ...modeling.terms.mapped import MappedConstraint, MappedPenalty
from ..interface import Options, PrimalDualPoint
from .delegating import DelegatingSolver
from .kinked import KinkedSolver
from .proximal import ProximalSolver
from .smooth import SmoothSolver

MAX_COLUMN_VALUE = 1e29  # The column is appended to X, whose entries `Problem` limits.


class InterceptSolver(DelegatingSolver):
    """Solves for [W, θ], where a task's intercept is base_intercept + column_value · θ − feature_means · w.

    Centering the features on each task's means keeps θ small, and nearly independent of W.
    """

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        data = problem.data
        task_count = problem.n_tasks
        feature_count = problem.n_features
        zeros = np.zeros((task_count, feature_count))
        self.base_intercepts = problem.best_intercepts(zeros)
        self.feature_means = zeros
        X = data.features
        if not is_sparse(X):
            self.feature_means = _compute_feature_means(data)
            if isinstance(data, SharedData):  # Any centre is valid, and a common one keeps X shared.
                self.feature_means[:] = self.feature_means.mean(axis=0)
                X = X - self.feature_means[0]
            else:
                X = X - self.feature_means[data.index]
        self.column_value = _choose_column_value(problem, X)
        column = np.full((X.shape[0], 1), self.column_value)
        X = sp.hstack([X, sp.csr_array(column)]) if is_sparse(X) else np.hstack([X, column])
        selection = sp.eye_array(feature_count + 1, feature_count, format="csr")
        maps = (RowMap(selection, np.ones((task_count, 1)), zeros),)
        augmented = problem.replace_data(
            data.with_features(X).replace_rows(offset=data.offset + self.base_intercepts[data.index]),
            intercept=False,
            constraints=[MappedConstraint(term, maps) for term in problem.get_constraints("W")],
            penalties=[MappedPenalty(term, maps) for term in problem.get_penalties("W")],
        )
        candidates = (SmoothSolver, KinkedSolver, ProximalSolver)
        solver_class = next(candidate for candidate in candidates if candidate.supports_problem(augmented))
        inner_solver = solver_class(augmented, options)
        inner_solver.hessian.has_intercept_column = True
        self.inner_solver = inner_solver
        self.last_solution = np.zeros((task_count, feature_count + 1))

    @classmethod
    def supports_problem(cls, problem: Problem) -> bool:
        return problem.intercept and super().supports_problem(problem)

    def solve_subproblem(self, graph: Graph, start: Array | None = None, accuracy: float = 1e-10) -> Array:
        augmented_start = None if start is None else self._append_intercepts(start)
        self.last_solution = self.inner_solver.solve_subproblem(graph, augmented_start, accuracy)
        return self.last_solution[:, :-1].copy()

    def compute_cost(self, W: Array) -> float:
        return self.problem.compute_weight_cost(W)

    def iterate_points(self, graph: Graph, start: Array) -> Iterator[PrimalDualPoint[Array]]:
        points = self.inner_solver.iterate_points(graph, self._append_intercepts(start))
        return map(self._split_intercepts, points)

    def refine_point(
        self, graph: Graph, point: PrimalDualPoint[Array], accuracy: float = 1e-10
    ) -> PrimalDualPoint[Array]:
        augmented = replace(point, primal=self._append_intercepts(point.primal))
        return self._split_intercepts(self.inner_solver.refine_point(graph, augmented, accuracy))

    def _append_intercepts(self, W: Array) -> Array:
        """Return [W, θ] for the best intercepts."""
        if np.array_equal(W, self.last_solution[:, :-1]):
            return self.last_solution
        shift = self.problem.best_intercepts(W) - self.base_intercepts + (self.feature_means * W).sum(axis=1)
        return np.column_stack([W, shift / self.column_value])

    def _split_intercepts(self, point: PrimalDualPoint[Array]) -> PrimalDualPoint[Array]:
        W = point.primal[:, :-1]
        theta = point.primal[:, -1]
        intercepts = self.base_intercepts + self.column_value * theta - (self.feature_means * W).sum(axis=1)
        return replace(point, primal=W, intercepts=None if point.dual is None else intercepts)


def _compute_feature_means(data: Data) -> Array:
    """Return each task's weighted feature means, or 0 for a feature with zeros, which must stay exact."""
    means = data.rmatvec(data.weight) / np.maximum(data.sum_by_task(data.weight), 1e-300)[:, None]
    return means * (data.rmatvec(data.weight, data.features == 0) == 0)


def _choose_column_value(problem: Problem, X: Matrix) -> float:
    """Return about the ratio of a score to a weight, even under a strong ridge, so that |θ| ≲ |W|."""
    data = problem.data
    total_weight = data.weight.sum()
    feature_scale = float(np.sqrt(np.mean(data.sum_feature_weights() @ X**2) / total_weight)) or 1.0
    target_scale = 1 if problem.loss.least_squares else max(1, data.mean_absolute_targets.max())
    ridge_scale = target_scale * problem.n_tasks / (problem.C * total_weight * feature_scale)
    return min(feature_scale + ridge_scale, MAX_COLUMN_VALUE)
