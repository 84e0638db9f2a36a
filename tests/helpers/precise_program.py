"""Minimise  xᵀQx + bᵀx + smooth terms + nonsmooth terms  in Decimals, with a proof by duality gap.

Q ⪰ I on the leading variables w, so a gap g proves ‖w − w*‖ ≤ √g. The last `n_free` variables are
not in Q. Each adds to the gap its residual times a bound on its distance from an optimum.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np

from tests.helpers.precise_terms import CONSTRAINT_SLOPE, ONE, ZERO, Kinks, NuclearNorm, Smooth

RELATIVE_TOLERANCE = Decimal("1e-14")  # On the proven distance to the optimum.
ABSOLUTE_TOLERANCE = Decimal("1e-45")  # The same, for an optimum of 0.
MAX_PENALTY = Decimal("1e110")  # A larger one would leave the Newton system no correct digits.
MIN_DAMPING = Decimal("1e-100")  # Keeps the Newton system nonsingular in the free variables.
LINE_SEARCH_TOLERANCE = Decimal("0.01")  # The final slope, relative to the initial slope.
# The initial penalty, its growth factor, and the maximum Newton steps per round.
WARM_SCHEDULE = (10**5, 10**3, 40)  # Fast from a start near the optimum.
COLD_SCHEDULE = (1, 30, 300)  # Robust from any other start.
MAX_ROUNDS = 60


class UnprovenError(Exception):
    """The optimum could not be proven."""


@dataclass
class Program:
    Q: Any
    b: Any
    smooth: list[Smooth]
    nonsmooth: list[Kinks | NuclearNorm]
    n_free: int = 0
    free_radius: Callable[[Any], Decimal] = lambda x: ONE  # Bounds the error of the free variables.

    def find_minimum(self, start: Any) -> Any:
        schedules = [COLD_SCHEDULE, WARM_SCHEDULE]
        if start[: len(start) - self.n_free].any():
            schedules.reverse()
        for schedule in schedules:
            x = self._run_method_of_multipliers(start, *schedule)
            if x is not None:
                w = x[: len(x) - self.n_free]
                if w @ w <= ABSOLUTE_TOLERANCE**2:
                    w[:] = ZERO
                return x
        raise UnprovenError

    def _run_method_of_multipliers(self, x: Any, initial: int, growth: int, max_steps: int) -> Any:
        """Newton's method on each augmented Lagrangian. None if it ends without a proof."""
        multipliers = [0 * term.rows(x) for term in self.nonsmooth]
        for round_index in range(MAX_ROUNDS):
            penalties = [
                np.minimum(t.penalty_scale * initial * growth**round_index, MAX_PENALTY)
                for t in self.nonsmooth
            ]
            for steps in range(max_steps):
                points = [m + p * t.rows(x) for t, m, p in zip(self.nonsmooth, multipliers, penalties)]
                duals = [term.project_dual(point) for term, point in zip(self.nonsmooth, points)]
                gradient, curvatures = self._compute_gradient(x, duals)
                residual, tolerance = self._compute_residual_gap(x, gradient)
                if residual <= tolerance and steps:
                    break
                direction = _solve_linear_system(
                    self._compute_hessian(x, gradient, curvatures, points, penalties), -gradient
                )
                slope, breakpoints = self._restrict_to_line(x, direction, points, penalties)
                x = x + _search_line(slope, gradient @ direction, breakpoints) * direction
            else:
                return None
            if self._compute_fenchel_gap(x, duals) <= tolerance and all(
                (abs(dual) < CONSTRAINT_SLOPE).all() for dual in duals
            ):
                return x
            multipliers = duals
        return None

    def _compute_residual_gap(self, x: Any, gradient: Any) -> tuple[Decimal, Decimal]:
        """Return the gap due to the Lagrangian's gradient, and the tolerance for each part of the gap."""
        w = x[: len(x) - self.n_free]
        penalised, free = np.split(gradient, [len(w)])
        residual = penalised @ penalised / 4 + abs(free).sum() * self.free_radius(x)
        return residual, (RELATIVE_TOLERANCE**2 * (w @ w) + ABSOLUTE_TOLERANCE**2) / 2

    def _compute_fenchel_gap(self, x: Any, duals: list[Any]) -> Decimal:
        """Return the Fenchel-Young gap of the nonsmooth terms."""
        return sum(t.value(t.rows(x)).sum() - dual @ t.rows(x) for t, dual in zip(self.nonsmooth, duals))

    def _compute_gradient(self, x: Any, duals: list[Any]) -> tuple[Any, list[Any]]:
        """The Lagrangian's gradient, and the curvatures of the smooth terms."""
        gradient = 2 * (self.Q @ x) + self.b
        curvatures = []
        for term in self.smooth:
            slope, curvature = term.derivatives(term.rows(x))
            term.rows.add_rmatvec(gradient, slope)
            curvatures.append(curvature)
        for term, dual in zip(self.nonsmooth, duals):
            term.rows.add_rmatvec(gradient, dual)
        return gradient, curvatures

    def _compute_hessian(self, x: Any, gradient: Any, curvatures: list, points: list, penalties: list) -> Any:
        hessian = 2 * self.Q
        for term, curvature in zip(self.smooth, curvatures):
            term.rows.add_gram(hessian, curvature)
        for term, point, penalty in zip(self.nonsmooth, points, penalties):
            term.add_jacobian(hessian, point, penalty)
        free = np.arange(len(x) - self.n_free, len(x))
        hessian[free, free] += abs(gradient[free]) / self.free_radius(x) + MIN_DAMPING
        return hessian

    def _restrict_to_line(
        self, x: Any, direction: Any, points: list, penalties: list
    ) -> tuple[Callable, list]:
        """The augmented Lagrangian's derivative as a function of the step, and its known breakpoints."""
        curvature = 2 * (self.Q @ direction)
        linear = x @ curvature + self.b @ direction
        quadratic = direction @ curvature
        smooth = [(term, term.rows(x), term.rows.matvec(direction)) for term in self.smooth]
        changes = [term.rows.matvec(direction) for term in self.nonsmooth]
        nonsmooth = list(zip(self.nonsmooth, points, penalties, changes))

        @cache
        def compute_slope(step: Decimal) -> Decimal:
            total = linear + step * quadratic
            for term, r, change in smooth:
                slopes = term.derivatives(r + step * change)[0]
                if not all(map(Decimal.is_finite, slopes)):
                    return Decimal("Infinity")
                total += slopes @ change
            return total + sum(t.project_dual(point + step * p * dr) @ dr for t, point, p, dr in nonsmooth)

        return compute_slope, [
            step for t, point, p, dr in nonsmooth for step in t.find_breakpoints(point, p * dr)
        ]


def _search_line(
    slope: Callable[[Decimal], Decimal], initial: Decimal, breakpoints: list[Decimal]
) -> Decimal:
    """Return an approximate root of the increasing function `slope`, which is `initial` at 0."""
    if initial >= 0:
        return ZERO
    low = ZERO
    high = ONE
    while slope(high) < initial / 4:
        low = high
        high = 2 * high
    if slope(high) <= -LINE_SEARCH_TOLERANCE * initial:
        return high
    ends = [low, *sorted(step for step in breakpoints if low < step < high), high]
    k = bisect_left(ends, ZERO, 1, len(ends) - 1, key=slope)
    low, high = ends[k - 1 : k + 1]
    for attempt in range(400):
        if attempt % 3 == 0 and slope(high).is_finite() and slope(low) < 0:
            step = low + (high - low) * slope(low) / (slope(low) - slope(high))
        elif 0 < 4 * low < high:
            step = (low * high).sqrt()
        else:
            step = (low + high) / 2
        if abs(slope(step)) <= -LINE_SEARCH_TOLERANCE * initial:
            return step
        low, high = (step, high) if slope(step) < 0 else (low, step)
    return low


def _solve_linear_system(matrix: Any, rhs: Any) -> Any:
    """Gaussian elimination on the upper triangle, which needs no pivoting for a positive definite matrix."""
    augmented = np.column_stack([matrix, rhs])
    for k in range(len(rhs)):
        if augmented[k, k] <= 0:
            raise UnprovenError
        row = augmented[k, k:] / augmented[k, k]
        for i in k + 1 + np.flatnonzero(row[1:-1]):
            augmented[i, i:] -= augmented[k, i] * row[i - k :]
        augmented[k, k:] = row
    x = augmented[:, -1]
    for k in reversed(range(len(rhs))):
        x[:k] -= augmented[:k, k] * x[k]
    return x
