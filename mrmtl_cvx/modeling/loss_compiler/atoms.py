"""Value, slope and curvature of the univariate atoms. Each is finite everywhere, also outside its domain."""

import numpy as np

from ..._utils.validation import Array

type Derivatives = tuple[Array, Array, Array]

MAX_EXPONENT = 120.0  # Prevents overflow in a line search, and keeps the sign of a vanishing slope.
MIN_ARGUMENT = 1e-75  # Its inverse square is finite, also when multiplied by other large factors.


def evaluate_abs(x: Array) -> Derivatives:
    return np.abs(x), np.copysign(1.0, x), np.zeros(1)


def evaluate_square(x: Array) -> Derivatives:
    return x * x, 2 * x, np.full(1, 2.0)


def evaluate_power(x: Array, exponent: float) -> Derivatives:
    """Evaluate x^exponent for x ≥ 0."""
    base = np.maximum(x, 0 if exponent > 1 else MIN_ARGUMENT ** (2 / (2 - exponent)))
    ratio = base ** (exponent - 1)
    slope = exponent * ratio
    return ratio * base, slope, (exponent - 1) * slope / (base + 1e-300)


def evaluate_exp(x: Array) -> Derivatives:
    value = np.exp(np.minimum(np.maximum(x, -MAX_EXPONENT), MAX_EXPONENT))
    return value, value, value


def evaluate_log(x: Array) -> Derivatives:
    base = np.maximum(x, MIN_ARGUMENT)
    slope = 1 / base
    return np.log(base), slope, -slope * slope


def evaluate_entropy(x: Array) -> Derivatives:
    logarithm, reciprocal, _ = evaluate_log(x)
    return -x * logarithm, -1 - logarithm, -reciprocal


def evaluate_logistic(x: Array) -> Derivatives:
    odds = np.exp(-np.minimum(np.abs(x), MAX_EXPONENT))
    probability = 1 / (1 + odds)
    tail = odds * probability
    return np.log1p(odds) + np.maximum(x, 0), np.where(x > 0, probability, tail), tail * probability


def evaluate_huber(x: Array, threshold: float) -> Derivatives:
    clipped = np.minimum(np.maximum(x, -threshold), threshold)
    return clipped * (2 * x - clipped), 2 * clipped, 2.0 * (clipped == x)
