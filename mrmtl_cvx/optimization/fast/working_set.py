"""Wide problems whose penalty zeroes most features, by working sets (Johnson and Guestrin 2015).

The W-step is solved on a few features. Those outside the set that violate the optimality conditions at zero
are added, the largest violation first, until there is none.
"""

from collections.abc import Iterator
from copy import replace

import numpy as np

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ...modeling.terms.losses import SmoothLoss
from ...modeling.terms.mapped import restrict_to_features
from ...modeling.terms.penalties import Penalty
from ..interface import Options, PrimalDualPoint
from .delegating import DelegatingSolver
from .group_lasso import GroupLassoSolver
from .intercepts import InterceptSolver
from .proximal import ProximalSolver
from .subgradients import balance_subgradients

INITIAL_FEATURE_COUNT = 24  # Up to this size, interpreter overhead dominates a step.
SCREENING_ACCURACY = 1e-2  # Sufficient to identify the missing features.
VIOLATION_THRESHOLD = 1e-14  # A smaller fraction of a gradient is rounding error.


class WorkingSetSolver(DelegatingSolver):
    """Delegates to a solver on the columns `features`, a set that only grows."""

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        self.features = np.empty(0, np.intp)
        slopes = _compute_slopes(problem, np.zeros((problem.n_tasks, problem.n_features)))
        _, violations = self._compute_subgradients(slopes)
        self._add_features(np.argsort(-violations)[:INITIAL_FEATURE_COUNT])

    @classmethod
    def supports_problem(cls, problem: Problem) -> bool:
        if problem.n_features <= 2 * INITIAL_FEATURE_COUNT or not isinstance(problem.loss, SmoothLoss):
            return False
        if problem.loss.score_bounds is not None:  # The domain may be out of reach of a subset of features.
            return False
        is_separable = all(restrict_to_features(term, np.arange(1)) for term in problem.composed_terms)
        return bool(problem.get_penalties("W")) and is_separable and super().supports_problem(problem)

    def solve_subproblem(self, graph: Graph, start: Array | None = None, accuracy: float = 1e-10) -> Array:
        screening_accuracy = max(accuracy, SCREENING_ACCURACY)
        inner_accuracy = screening_accuracy if start is None else accuracy
        W = start
        while True:
            restricted = None if W is None else self._restrict_weights(W)
            restricted = self.inner_solver.solve_subproblem(graph, restricted, inner_accuracy)
            W = self._expand_weights(restricted)
            _, violations = self._compute_subgradients(_compute_slopes(self.inner_solver.problem, restricted))
            violations[self.features] = 0
            violation_count = np.count_nonzero(violations)
            if violation_count == 0 and inner_accuracy == accuracy:
                return W
            inner_accuracy = screening_accuracy if violation_count else accuracy
            self._add_features(np.argsort(-violations)[: min(violation_count, len(self.features))])

    def compute_cost(self, W: Array) -> float:
        restricted = self._restrict_weights(W)  # May replace `inner_solver`.
        return self.inner_solver.compute_cost(restricted)

    def iterate_points(self, graph: Graph, start: Array) -> Iterator[PrimalDualPoint[Array]]:
        restricted = self._restrict_weights(self.solve_subproblem(graph, start, self.options.tol / 100))
        return map(self._expand_point, self.inner_solver.iterate_points(graph, restricted))

    def refine_point(
        self, graph: Graph, point: PrimalDualPoint[Array], accuracy: float = 1e-10
    ) -> PrimalDualPoint[Array]:
        restricted = self._restrict_weights(self.solve_subproblem(graph, point.primal, accuracy))
        return self._expand_point(
            self.inner_solver.refine_point(graph, PrimalDualPoint(restricted), accuracy)
        )

    def _add_features(self, features: Array) -> None:
        problem = self.problem
        features = np.union1d(self.features, features)
        if len(features) == len(self.features):
            return
        self.features = features if 2 * len(features) < problem.n_features else np.arange(problem.n_features)
        restrictions = (restrict_to_features(term, self.features) for term in problem.composed_terms)
        terms, self.term_columns = zip(*filter(None, restrictions))
        penalty_count = sum(isinstance(term, Penalty) for term, _ in problem.composed_terms)
        restricted = problem.replace_data(
            problem.data.with_features(problem.data.features[:, self.features]),
            penalties=terms[:penalty_count],
            constraints=terms[penalty_count:],
        )
        candidates = (GroupLassoSolver, InterceptSolver, ProximalSolver)
        solver_class = next(candidate for candidate in candidates if candidate.supports_problem(restricted))
        self.inner_solver = solver_class(restricted, self.options)

    def _restrict_weights(self, W: Array) -> Array:
        """Add the nonzero columns of W to the working set, and return W's columns in that set."""
        self._add_features(np.flatnonzero(W.any(axis=0)))
        return W[:, self.features]

    def _expand_weights(self, restricted: Array) -> Array:
        W = np.zeros((len(restricted), self.problem.n_features))
        W[:, self.features] = restricted
        return W

    def _expand_point(self, point: PrimalDualPoint[Array]) -> PrimalDualPoint[Array]:
        slopes = (
            _compute_slopes(self.inner_solver.problem, point.primal) if point.dual is None else point.dual
        )
        subgradients, _ = self._compute_subgradients(slopes)
        for subgradient, columns, restricted in zip(subgradients, self.term_columns, point.subgradients):
            subgradient[:, columns] = restricted
        return replace(point, primal=self._expand_weights(point.primal), subgradients=tuple(subgradients))

    def _compute_subgradients(self, slopes: Array) -> tuple[list[Array], Array]:
        """Return the subgradients at W = 0 that best cancel Xᵀ slopes, and each feature's residual norm."""
        terms = self.problem.composed_terms
        gradient = self.problem.data.rmatvec(slopes)
        subgradients, residual = balance_subgradients(terms, np.zeros_like(gradient), gradient)
        is_violated = np.abs(residual) > VIOLATION_THRESHOLD * np.abs(gradient)
        return subgradients, np.linalg.norm(residual * is_violated, axis=0)


def _compute_slopes(problem: Problem, W: Array) -> Array:
    assert isinstance(problem.loss, SmoothLoss)
    return problem.C * problem.sample_weight * problem.loss.slope(problem.y, problem.scores(W))
