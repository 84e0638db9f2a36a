"""Compare the NumPy methods of a loss with its CVXPY expression."""

import numpy as np

from ..._utils.validation import Array
from .losses import KinkedLoss, Loss, SmoothLoss

DIFFERENCE_STEP = 1e-5
RELATIVE_ERROR = 1e-9  # Of a value, and so of a difference quotient at that step.


def find_loss_faults(loss: SmoothLoss | KinkedLoss, y: Array, z: Array) -> list[str]:
    """Describe each NumPy method that disagrees with the CVXPY expression in a row of y and z."""
    h = (z + DIFFERENCE_STEP + RELATIVE_ERROR * np.abs(z)) - z
    below, values, above = (Loss.value(loss, y, z + shift) for shift in (-h, 0, h))
    rounding = RELATIVE_ERROR * (np.abs(values) + np.abs(y).max())
    checks = [("value", "its CVXPY expression", loss.value(y, z), values, values, rounding)]
    if isinstance(loss, SmoothLoss):
        # A convex function's derivative lies between its difference quotients on either side.
        slopes = loss.slope(y, z)
        quotients = (values - below) / h, (above - values) / h
        checks.append(("slope", "the derivative of its CVXPY expression", slopes, *quotients, rounding))
        lower, upper = np.sort([slopes - loss.slope(y, z - h), loss.slope(y, z + h) - slopes], axis=0) / h
        noise = RELATIVE_ERROR * np.abs(slopes) + 1e-4 * np.abs(upper)
        checks.append(("curvature", "the derivative of its slope", loss.curvature(y, z), lower, upper, noise))
    else:
        checks.append(
            ("kinks", "its CVXPY expression", KinkedLoss.value(loss, y, z), values, values, rounding)
        )
    faults = []
    for method, source, result, lower, upper, noise in checks:
        actual = np.broadcast_to(result, y.shape)
        margin = noise + RELATIVE_ERROR
        is_wrong = np.isnan(actual) | (actual < lower - margin) | (actual > upper + margin)
        if is_wrong.any():
            row = np.argmax(is_wrong)
            faults.append(
                f"its {method} gives {actual[row]:.6g} at y={y[row]:.6g}, z={z[row]:.6g}, "
                f"where {source} gives {(lower[row] + upper[row]) / 2:.6g}"
            )
    if isinstance(loss, KinkedLoss) and (np.diff(loss.stack_kinks(y)[1:], axis=0) <= 0).any():
        faults.append("one of its kinks does not have left < right")
    return faults
