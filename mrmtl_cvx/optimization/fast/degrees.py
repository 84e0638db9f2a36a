"""The proximal map of the terms on the degrees: bounds, a fixed total and a logarithmic barrier."""

import numpy as np

from ..._utils.validation import Array
from ...modeling.graphs.bounds import BOUND_TOLERANCE, GraphBounds

EPSILON = float(np.finfo(float).eps)


def project_degrees(bounds: GraphBounds, values: Array, barrier: float) -> tuple[Array, Array]:
    """Minimise ‖d − values‖²/2 − barrier · Σ log d over the degrees d that `bounds` allows.

    Returns:
        d, and the derivative of each entry with respect to its value. Under a fixed total, the derivatives
        treat that constraint's multiplier as constant.
    """
    return _project_elementwise(bounds, shift_to_total(bounds, values, barrier), barrier)


def shift_to_total(bounds: GraphBounds, values: Array, barrier: float) -> Array:
    """Return `values` plus the multiplier of the fixed total, if there is one."""
    if bounds.total is None:
        return values
    values = values - values.max()  # A large common offset would absorb the digits of the multiplier.
    return values + _find_multiplier(bounds, values, barrier, bounds.total)


def _project_elementwise(bounds: GraphBounds, values: Array, barrier: float) -> tuple[Array, Array]:
    slopes = np.ones(bounds.n)
    if barrier:  # The positive root of d² − value · d = barrier, computed without cancellation.
        larger_root = (np.abs(values) + np.sqrt(values**2 + 4 * barrier)) / 2
        values = np.where(values > 0, larger_root, barrier / larger_root)
        slopes = values**2 / (values**2 + barrier)
    if not bounds.limits_degrees:
        return values, slopes
    degrees = values.clip(bounds.min_degree, bounds.max_degree)
    return degrees, slopes * (degrees == values)


def _find_multiplier(bounds: GraphBounds, values: Array, barrier: float, total: float) -> float:
    from scipy.optimize import brentq

    def compute_excess(shift: float) -> float:
        return _project_elementwise(bounds, values + shift, barrier)[0].sum() - total

    estimate = total / bounds.n - values.mean()
    if abs(compute_excess(estimate)) <= bounds.n * EPSILON * total:
        return estimate
    # Outside this bracket, the degrees are at their bounds or their sum is beyond the total.
    radius = np.ptp(values) + total
    low = estimate - radius - barrier * bounds.n / (total * BOUND_TOLERANCE)
    high = estimate + radius
    if compute_excess(low) >= 0:
        return low
    if compute_excess(high) <= 0:
        return high
    return brentq(compute_excess, low, high, xtol=EPSILON * total, rtol=4 * EPSILON, maxiter=500, disp=False)
