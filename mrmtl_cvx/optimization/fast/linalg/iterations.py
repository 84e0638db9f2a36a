"""Conjugate gradients (Hestenes and Stiefel 1952) and a line search, which both steps use."""

from collections.abc import Callable

import numpy as np

from ...._utils.deadline import check_deadline
from ...._utils.validation import Array

type Operator = Callable[[Array], Array]


def run_conjugate_gradient(
    apply: Operator,
    precondition: Operator,
    rhs: Array,
    reduction: float,
    limit: int,
    floor: float = 0.0,
    memory: int = 0,
    smooth: bool = False,
) -> tuple[Array, bool]:
    """Solve apply(x) = rhs for a symmetric positive definite operator, starting from zero.

    Args:
        apply: the operator.
        precondition: an approximation of its inverse.
        rhs: the right-hand side, of any shape.
        reduction: stop once the energy, residual · precondition(residual), has fallen by `reduction**2`.
        limit: the maximum number of iterations.
        floor: also stop once the energy is below this value.
        memory: how many initial directions to reorthogonalise against, since rounding destroys conjugacy
            on ill-conditioned systems.
        smooth: whether to add the preconditioned final residual to x, which costs no further product.

    Returns:
        x, and whether a stopping criterion was met.
    """
    x = np.zeros(rhs.shape)
    residual = rhs.copy()
    direction = preconditioned = precondition(residual)
    energy = np.vdot(residual, direction)
    tolerance = max(reduction**2 * energy, floor if energy > floor or smooth else 0.25 * energy)
    directions = np.empty((min(memory, limit), rhs.size))
    images = np.empty(directions.shape)
    for k in range(limit):
        if not energy > tolerance:
            break
        check_deadline()
        image = apply(direction)
        curvature = np.vdot(direction, image)
        if not curvature > 0:  # Only rounding can cause this.
            return x, False
        step = (np.vdot(residual, direction) if memory else energy) / curvature
        x += step * direction
        residual -= step * image
        if k < memory:
            directions[k] = direction.ravel()
            images[k] = image.ravel() / curvature
        preconditioned = precondition(residual)
        previous_energy = energy
        energy = np.vdot(residual, preconditioned)
        direction = preconditioned + energy / previous_energy * direction
        if memory:
            direction -= (images[: k + 1] @ direction.ravel() @ directions[: k + 1]).reshape(rhs.shape)
    return x + preconditioned if smooth else x, bool(0 <= energy <= tolerance)


def search_line(slope_at: Callable[[float], float], slope: float, overshoot: float) -> float:
    """Find a step in [0, 1] near the minimum of a convex function of one variable.

    Only derivatives are used, since they stay accurate where differences of values are rounding error.

    Args:
        slope_at: the derivative. Its last call is at the returned step.
        slope: the derivative at 0, which is negative.
        overshoot: the largest acceptable positive derivative, as a fraction of `-slope`.
    """
    low = high_slope = 0.0
    high = step = 1.0
    low_slope = slope
    for trial in range(60):
        check_deadline()
        step_slope = slope_at(step)
        if step_slope <= -overshoot * slope and (step == 1 or step_slope >= 0.5 * slope):
            return step
        if step_slope < 0:
            low = step
            low_slope = step_slope
        else:
            high = step
            high_slope = step_slope
        fraction = low_slope / (low_slope - high_slope) if high_slope > low_slope else 0.5
        step = low + (high - low) * min(max(fraction, 0.25), 0.9)
        if not low:  # The scale is unknown, so shrink at an increasing rate, then bisect geometrically.
            step = high * min(max(fraction, 0.1), 0.9, 2.0 ** (1 - trial))
        elif high > 10 * low:
            step = np.sqrt(low * high)
    slope_at(low)
    return low
