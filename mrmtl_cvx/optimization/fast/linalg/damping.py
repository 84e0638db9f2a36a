"""Damping for Newton's method on losses whose curvature changes abruptly."""

from collections.abc import Callable

import numpy as np

from ...._utils.validation import Array

MIN_SECANT_LENGTH = 1e-9  # Relative to z. Over a shorter interval, a difference of slopes is rounding error.


def update_secant_damping(
    damping: Array, slope: Callable[[Array], Array], z: Array, move: Array, step: float
) -> Array:
    """Return each row's minimum curvature for the next Newton step, after a step of `step * move` from z.

    After a shortened step, each row gets the secant (ℓ′(z + s) − ℓ′(z)) / s over twice the step taken.
    Otherwise the damping decays, as in the Levenberg-Marquardt method.
    """
    if step == 1:
        return damping / 10
    move = np.sign(move) * np.maximum(2 * step * np.abs(move), MIN_SECANT_LENGTH * np.abs(z))
    secant = np.divide(slope(z + move) - slope(z), move, out=np.zeros_like(z), where=move != 0)
    return np.maximum(damping / 2, secant)
