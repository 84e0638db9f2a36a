"""Projections onto exponential and power cones. Points have their three coordinates on the last axis."""

from collections.abc import Callable

import numpy as np
import scipy

from ..._utils.validation import Array

BISECTIONS = 60  # They narrow an interval of 100 to the rounding error.
MAX_RATIO = 1e20  # Beyond it, a boundary ray of the exponential cone is constant to rounding.
MAX_LOGIT = 6.5  # As an inverse hyperbolic sine: a fraction of 1e-144, whose square does not underflow.


@np.errstate(all="ignore")
def project_exponential(points: Array) -> Array:
    """Project onto the closure of {(r, s, t): s > 0, s exp(r/s) ≤ t}.

    A point outside the cone and its polar is a (ρ, 1, e^ρ) + b (1, 1 − ρ, −e^−ρ) with a, b > 0, and its
    projection is the first summand. That leaves one increasing equation in ρ (Friberg 2023).
    """
    r, s, t = np.moveaxis(points, -1, 0)
    lower = np.maximum(np.where(r > 0, 1 - s / r, -np.inf), np.where(s < 0, r / s, -np.inf))
    upper = np.minimum(np.where(r < 0, 1 - s / r, np.inf), np.where(s > 0, r / s, np.inf))

    def compute_residual(position: Array) -> Array:
        rho = np.sinh(position)
        decay = np.exp(-np.abs(rho))  # The equation is multiplied by this, so that nothing overflows.
        primal = np.maximum((rho - 1) * r + s, 0) * np.where(rho > 0, 1, decay**2)
        polar = np.maximum(r - rho * s, 0) * np.where(rho > 0, decay**2, 1)
        return primal - polar - (rho * (rho - 1) + 1) * t * decay

    rho = np.sinh(_find_root(compute_residual, *np.arcsinh(np.clip([lower, upper], -MAX_RATIO, MAX_RATIO))))
    shrink = np.exp(-np.maximum(rho, 0))
    rays = np.stack([rho * shrink, shrink, np.exp(np.minimum(rho, 0))], axis=-1)
    result = rays * (np.maximum(np.vecdot(points, rays), 0) / np.vecdot(rays, rays))[..., None]
    on_face = (r <= 0) & (s <= 0)
    result[on_face] = np.stack([r, 0 * s, np.maximum(t, 0)], axis=-1)[on_face]
    result[(r > 0) & (r * np.exp(s / r - 1) <= -t)] = 0
    is_inside = (s > 0) & (s * np.exp(r / s) <= t)
    return np.where(is_inside[..., None], points, result)


@np.errstate(all="ignore")
def project_power(points: Array, exponents: Array) -> Array:
    """Project onto {(x, y, z): x^α y^(1 − α) ≥ |z|}, by one equation in the projected z."""
    x, y, z = np.moveaxis(points, -1, 0)

    def build_projection(position: Array) -> tuple[Array, Array, Array]:
        logit = np.sinh(position)
        height = np.abs(z) * scipy.special.expit(logit)
        product = height * np.abs(z) * scipy.special.expit(-logit)
        return (
            _solve_quadratic(x, exponents * product),
            _solve_quadratic(y, (1 - exponents) * product),
            height,
        )

    def compute_residual(position: Array) -> Array:
        first, second, height = build_projection(position)
        return height - first**exponents * second ** (1 - exponents)

    limits = np.full(z.shape, MAX_LOGIT)
    first, second, height = build_projection(_find_root(compute_residual, -limits, limits))
    return np.stack([first, second, np.sign(z) * height], axis=-1)


def _solve_quadratic(linear: Array, constant: Array) -> Array:
    """Return the non-negative root of u² − linear · u = constant, without cancellation."""
    larger = (np.abs(linear) + np.sqrt(linear**2 + 4 * constant)) / 2
    return np.where(linear >= 0, larger, constant / larger)


def _find_root(function: Callable[[Array], Array], lower: Array, upper: Array) -> Array:
    """Bisect each entry's interval, over which `function` changes from negative to positive."""
    for _ in range(BISECTIONS):
        middle = (lower + upper) / 2
        is_below = function(middle) < 0
        lower = np.where(is_below, middle, lower)
        upper = np.where(is_below, upper, middle)
    return (lower + upper) / 2
