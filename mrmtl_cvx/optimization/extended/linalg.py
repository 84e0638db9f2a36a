"""A line search and a linear solver for `Decimal` numbers."""

from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from ..._utils.validation import Array
from ...errors import SolverError
from ...modeling.terms.decimals import DIGITS

SLOPE_TOLERANCE = Decimal("0.05")  # A line search ends at this fraction of its initial slope.
MAX_TRIALS = 200
RESOLUTION = Decimal(10) ** -(DIGITS // 2)  # The smallest relative difference that is resolved.


class _Trial(NamedTuple):
    length: Decimal
    slope: Decimal


def search_line(compute_slope: Callable[[Decimal], Decimal], initial_slope: Decimal) -> Decimal:
    """Return a step at which an increasing slope has almost vanished. It may rise within a tiny interval."""
    lower = _Trial(Decimal(0), initial_slope)
    upper = None
    length = Decimal(1)
    for index in range(MAX_TRIALS):
        slope = compute_slope(length)
        # Past the minimum, a small slope may still have undone the whole descent.
        descent = -lower.slope * lower.length - RESOLUTION * initial_slope * length
        has_descended = not index or slope * (length - lower.length) <= descent
        if (abs(slope) <= -SLOPE_TOLERANCE * initial_slope and has_descended) or initial_slope >= 0:
            return length
        previous = (lower if slope < 0 else upper) or lower
        if slope < 0:
            lower = _Trial(length, slope)
        else:
            upper = _Trial(length, slope)
        if upper is None:
            length *= 4
            continue
        # A secant through two points on one side is exact on a linear piece. Bisection safeguards it.
        secant = length - slope * (length - previous.length) / (slope - previous.slope or RESOLUTION)
        if index % 3 < 2 and lower.length < secant < upper.length:
            length = secant
        elif 4 * lower.length < upper.length:
            length = (lower.length * upper.length).sqrt() or upper.length / 2 ** (index + 1)
        else:
            length = (lower.length + upper.length) / 2
    return lower.length


def solve_definite(matrix: Array, rhs: Array) -> Array:
    """Solve by the factors LDLᵀ of a positive definite matrix, which overwrite it."""
    x = rhs.flatten()
    for k in range(len(x)):
        matrix[k:, k] -= matrix[k:, :k] @ matrix[:k, k]
        if matrix[k, k] <= 0:
            raise SolverError("the W-step is singular even in extended precision")
        matrix[k, k + 1 :] = matrix[k + 1 :, k] / matrix[k, k]
        x[k] = (x[k] - matrix[k, :k] @ x[:k]) / matrix[k, k]
    for k in reversed(range(len(x))):
        x[k] -= matrix[k, k + 1 :] @ x[k + 1 :]
    return x.reshape(rhs.shape)
