"""Least squares with a shared X and the L21 penalty, by projected Newton steps on the feature norms.

Since a‖w‖ = min over η ≥ 0 of a(‖w‖²/η + η)/2, the step is a convex problem in one η per feature (Argyriou,
Evgeniou and Pontil 2008). Rotating the tasks to L's eigenvectors changes no norm and decouples them. Row k of
W is then η ∘ t, where ((G + (1 + γλ_k) I) diag(η) + a/2 I) t = b_k, and a t is the penalty's subgradient.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._utils.validation import Array, is_sparse
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ...modeling.shared_data import SharedData
from ...modeling.terms.penalties import L21
from ..interface import Options, PrimalDualPoint, SubproblemSolver
from .intercepts import InterceptSolver
from .proximal import ProximalSolver

MAX_NEWTON_STEPS = 40  # It usually takes under ten.
MAX_FACTOR_WORK = 2e8  # Systems × features³. Beyond it, the iterative solver is faster.
MAX_CONDITION_RATIO = 1e13  # Of the condition number to `tol`. Beyond it, the Gram matrix is too inexact.
STEP_LENGTHS = 0.25 ** np.arange(12)
VALUE_ROUNDING = 1e-13  # The relative increase of the reduced objective that rounding can explain.


class _Iterate(NamedTuple):
    norms: Array  # η
    directions: Array  # t for each rotated task, (systems, features, tasks of that system)
    sensitivities: Array  # For each system, the derivative of −t by η_j is column j times t_j.
    value: float


class GroupLassoSolver(SubproblemSolver[Graph, Array]):
    block = "W"

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        data = problem.data
        assert isinstance(data, SharedData) and data.common_weight is not None
        assert isinstance(problem.composed_terms[0].term, L21)
        self.strength = problem.composed_terms[0].term.strength
        X = data.features
        if problem.intercept:
            X = X - np.average(X, axis=0, weights=data.common_weight)
        self.gram = X.T * (problem.C * data.common_weight) @ X
        self.moments = data.rmatvec(problem.C * data.weight * (data.y - data.offset), X)
        self.is_accurate = self.gram.trace() <= MAX_CONDITION_RATIO * options.tol
        self.subgradient: Array | None = None

    @classmethod
    def supports_problem(cls, problem: Problem) -> bool:
        data = problem.data
        if not (isinstance(data, SharedData) and problem.loss.least_squares and not is_sparse(data.features)):
            return False
        terms = problem.get_terms("W") + problem.get_terms("scores")
        factor_work = problem.n_features**3
        if problem.gamma:  # One system for each eigenvalue of L.
            factor_work = max(problem.n_tasks * factor_work, problem.n_tasks**3)
        return (
            len(terms) == 1
            and type(terms[0]) is L21
            and terms[0].strength > 0
            and data.common_weight is not None
            and factor_work <= MAX_FACTOR_WORK
        )

    @cached_property
    def general_solver(self) -> SubproblemSolver[Graph, Array]:
        return (InterceptSolver if self.problem.intercept else ProximalSolver)(self.problem, self.options)

    def solve_subproblem(self, graph: Graph, start: Array | None = None, accuracy: float = 1e-10) -> Array:
        self.subgradient = None
        if not self.is_accurate:
            return self.general_solver.solve_subproblem(graph, start, accuracy)
        task_count, feature_count = self.moments.shape
        shifts = np.ones(1)
        rotation = None
        if self.problem.gamma:
            eigenvalues, rotation = np.linalg.eigh(graph.laplacian())
            shifts = 1 + self.problem.gamma * np.maximum(eigenvalues, 0)
        moments = self.moments if rotation is None else rotation.T @ self.moments
        hessians = self.gram + shifts[:, None, None] * np.eye(feature_count)
        norms = np.zeros(feature_count) if start is None else np.linalg.norm(start, axis=0)
        final = self._minimize_norms(
            hessians, moments.reshape(len(shifts), -1, feature_count).mT, norms, accuracy
        )
        if final is None:
            return self.general_solver.solve_subproblem(graph, start, accuracy)
        directions = final.directions.mT.reshape(task_count, feature_count)
        if rotation is not None:
            directions = rotation @ directions
        self.subgradient = self.strength * directions
        return directions * final.norms

    def _minimize_norms(
        self, hessians: Array, moments: Array, norms: Array, accuracy: float
    ) -> _Iterate | None:
        """Return the optimum, or None if Newton's method does not reach it."""
        half_strength = self.strength / 2
        diagonal = half_strength * np.eye(len(norms))
        right_sides = np.concatenate([moments, hessians], axis=2)

        def evaluate_norms(norms: Array) -> _Iterate:
            solutions = np.linalg.solve(hessians * norms + diagonal, right_sides)
            directions = solutions[:, :, : moments.shape[2]]
            value = norms @ (half_strength - (directions * moments).sum(axis=(0, 2)))
            return _Iterate(norms, directions, solutions[:, :, moments.shape[2] :], float(value))

        current = evaluate_norms(norms)
        for _ in range(MAX_NEWTON_STEPS):
            norms, directions, sensitivities, value = current
            products = directions @ directions.mT
            lengths = np.sqrt(products.sum(axis=0).diagonal())
            free = np.flatnonzero((norms > 0) | (lengths > 1))
            # This is the norm of the gradient in W over the ridge's modulus, which bounds the error.
            error = half_strength * np.linalg.norm(lengths[free] - 1)
            if error <= max(accuracy * np.linalg.norm(norms), VALUE_ROUNDING * half_strength * len(free)):
                return current
            hessian = (products * sensitivities).sum(axis=0)
            step = _compute_step(hessian, norms, lengths, free)
            for length in STEP_LENGTHS:
                current = evaluate_norms(np.maximum(norms + length * step, 0))
                if current.value <= value + VALUE_ROUNDING * abs(value):
                    break
            else:
                return None
        return None

    def compute_cost(self, W: Array) -> float:
        return self.problem.compute_weight_cost(W)

    def iterate_points(self, graph: Graph, start: Array) -> Iterator[PrimalDualPoint[Array]]:
        W = self.solve_subproblem(graph, start, self.options.tol / 100)
        if self.subgradient is not None:
            yield PrimalDualPoint(W, subgradients=(self.subgradient,))
        yield from self.general_solver.iterate_points(graph, W)

    def refine_point(
        self, graph: Graph, point: PrimalDualPoint[Array], accuracy: float = 1e-10
    ) -> PrimalDualPoint[Array]:
        return self.general_solver.refine_point(graph, point, accuracy)


def _compute_step(hessian: Array, norms: Array, lengths: Array, free: Array) -> Array:
    """Newton's step for 1/‖t_j‖ = 1, which is almost linear in η (Moré and Sorensen 1983), within η ≥ 0.

    A norm that the step makes negative is fixed at zero, and the rest are solved for again.
    """
    residual = lengths**2 * (lengths - 1)
    step = np.zeros(len(norms))
    while len(free):
        rows = hessian[free]
        step[free] = 0
        system = rows[:, free] + VALUE_ROUNDING * hessian.diagonal().max() * np.eye(len(free))
        step[free] = np.linalg.solve(system, residual[free] - rows @ step)
        is_negative = norms[free] + step[free] < 0
        if not is_negative.any():
            break
        step[free[is_negative]] = -norms[free[is_negative]]
        free = free[~is_negative]
    return step
