"""A solver for convex clustered MTL that forms no (tasks, tasks) matrix.

It runs Newton's method for a smooth loss, inside an augmented Lagrangian method for a piecewise-linear one.
Any loss slopes α are dual feasible, so each iterate has a duality gap: the Fenchel gap of the loss at α,
plus that of the penalty at −Xᵀα.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .._utils.validation import Array
from ..modeling import Problem
from ..modeling.terms.losses import KinkedLoss, SmoothLoss
from ..optimization.fast.coupled import group_loss
from ..optimization.fast.linalg.blocks import build_hessian_blocks
from ..optimization.fast.linalg.damping import update_secant_damping
from ..optimization.fast.linalg.iterations import Operator, run_conjugate_gradient, search_line
from ..optimization.fast.linalg.rows import group_rows
from .cluster_penalty import ClusterPenalty

FORCING_TERM = 0.05  # The relative residual of an inexact Newton step and of its line search.
MAX_CG_STEPS = 500  # A truncated step is still a descent direction.
SIGMA_GROWTH = 3  # The factor on the augmented Lagrangian's penalty σ at each multiplier update.
MAX_SIGMA = 1e6  # A larger σ makes the Newton system ill-conditioned.


class Iterate(NamedTuple):
    W: Array
    objective: float
    gap: float  # A bound on the objective's excess over its minimum, relative to the objective.


class ClusteredSolver:
    """The iterates of one cCMTL problem, each with its duality gap."""

    def __init__(self, problem: Problem, k: int, rho: float, eta: float) -> None:
        self.rows = group_rows(problem.data, problem.loss.least_squares)
        self.loss = group_loss(problem, self.rows)
        self.row_weights = problem.C * self.rows.weight
        self.evaluate_penalty = partial(ClusterPenalty, k=k, rho=rho, eta=eta)

    def solve(self, W: Array, tol: float, max_iter: int = 2000) -> Iterate:
        """Start at W, and return the first iterate with a gap within `tol`, or else the smallest gap."""
        iterates = self.generate_iterates(W)
        best = next(iterates)
        for _ in range(max_iter):
            if best.gap <= tol:
                break
            best = min(best, next(iterates), key=lambda iterate: iterate.gap)
        return best

    def generate_iterates(self, W: Array) -> Iterator[Iterate]:
        """Return an infinite sequence of iterates that starts at W and converges to the minimum."""
        loss = self.loss
        if isinstance(loss, KinkedLoss):
            return self._iterate_augmented_lagrangian(loss, W)
        assert isinstance(loss, SmoothLoss)
        steps = self._iterate_newton(
            lambda z: self.row_weights * loss.slope(self.rows.y, z),
            lambda z: self.row_weights * loss.curvature(self.rows.y, z),
            W,
        )
        return (self._build_iterate(*step) for step in steps)

    def _build_iterate(self, penalty: ClusterPenalty, z: Array, gap: float) -> Iterate:
        losses = self.row_weights * self.loss.value(self.rows.y, z)
        magnitude = float(abs(losses).sum()) + penalty.value
        return Iterate(penalty.W, float(losses.sum()) + penalty.value, gap / (magnitude or 1))

    def _iterate_augmented_lagrangian(self, loss: KinkedLoss, W: Array) -> Iterator[Iterate]:
        """Run the method of multipliers (Rockafellar 1976): α ← clip(α + σ (z − kink)), with increasing σ."""
        kinks, left, right = loss.stack_kinks(self.rows.y)
        left = self.row_weights * left
        right = self.row_weights * right
        scale = np.sqrt(np.mean((kinks - self.rows.offset) ** 2)) or 1.0
        rate = (right - left) / scale
        alpha = np.zeros_like(kinks)
        sigma = 1.0

        def compute_slopes(z: Array) -> Array:
            return (alpha + sigma * rate * (z - kinks)).clip(left, right)

        def compute_curvature(z: Array) -> Array:
            slopes = compute_slopes(z)
            return (sigma * rate * ((left < slopes) & (slopes < right))).sum(axis=0)

        while True:
            for penalty, z, gap in self._iterate_newton(
                lambda z: compute_slopes(z).sum(axis=0), compute_curvature, W
            ):
                slopes = compute_slopes(z)
                residuals = z - kinks
                residuals[abs(residuals) <= 1e-14 * (abs(kinks) + scale)] = 0  # Within rounding of a kink.
                loss_gap = float(np.maximum((left - slopes) * residuals, (right - slopes) * residuals).sum())
                yield self._build_iterate(penalty, z, gap + loss_gap)
                if gap < loss_gap:
                    break
            W = penalty.W
            alpha = slopes
            sigma = min(SIGMA_GROWTH * sigma, MAX_SIGMA)

    def _iterate_newton(self, slope: Operator, curvature: Operator, W: Array) -> Iterator[tuple]:
        """Yield the penalty at W, the scores z and the penalty's Fenchel gap before each Newton step."""
        rows = self.rows
        penalty = self.evaluate_penalty(W)
        damping = 1.0
        secants = np.zeros(len(self.row_weights))
        coupling = None

        def apply_hessian(V: Array) -> Array:
            product = blocks.apply(V) + penalty.apply_hessian(V, damping)
            return product + rows.rmatvec(coupling.apply(rows.matvec(V))) if coupling else product

        def compute_line_slope(step: float) -> float:
            nonlocal penalty  # The line search evaluates the accepted step last.
            penalty = self.evaluate_penalty(W + step * direction)
            return float(slope(z + step * z_direction) @ z_direction + np.vdot(penalty.gradient, direction))

        while True:
            W = penalty.W
            z = rows.matvec(W) + rows.offset
            loss_gradient = rows.rmatvec(slope(z))
            yield penalty, z, penalty.compute_fenchel_gap(-loss_gradient)
            gradient = loss_gradient + penalty.gradient
            blocks = build_hessian_blocks(rows, np.maximum(curvature(z), secants))
            if isinstance(self.loss, SmoothLoss):
                coupling = self.loss.build_coupling(rows.y, z, self.row_weights)
            inverse = blocks.build_inverse(
                np.full((len(W), 1), penalty.curvatures.mean()), strong_preconditioner=False
            )
            direction, *_ = run_conjugate_gradient(
                apply_hessian, inverse, -gradient, FORCING_TERM, MAX_CG_STEPS
            )
            z_direction = rows.matvec(direction)
            step = search_line(compute_line_slope, float(np.vdot(gradient, direction)), FORCING_TERM)
            if self.loss.is_elementwise:
                secants = update_secant_damping(secants, slope, z, z_direction, step)
            damping = max(damping / 10, 1e-8) if step > 0.5 else min(3 * damping, 1)
