"""Arrays of `Decimal`, on which the built-in terms' NumPy methods also run. Mixing in a float raises."""

from contextlib import AbstractContextManager
from copy import copy
from dataclasses import is_dataclass
from decimal import Context, Decimal, localcontext
from itertools import combinations
from numbers import Real
from typing import cast

import numpy as np

from ..._utils.validation import Array

DIGITS = 152  # A gap is a square: twice the digits of W and of the ratio of loss to ridge.
ROUNDING_ERROR = Decimal(10) ** (12 - DIGITS)  # The relative rounding error of a Jacobi sweep
MAX_SWEEPS = 40  # They converge quadratically, in about eight.


def use_extended_precision() -> AbstractContextManager[Context]:
    return localcontext(Context(prec=DIGITS))


def to_decimals(values: Array | float) -> Array:
    """Return the same numbers exactly."""
    return np.frompyfunc(Decimal, 1, 1)(np.asarray(values).astype(object))


def convert_term_to_decimals[Value](value: Value) -> Value:
    """Return a copy of a built-in term, or of any part of one, that holds its numbers as `Decimal`."""
    if isinstance(value, tuple):
        return cast(Value, tuple(map(convert_term_to_decimals, value)))
    if is_dataclass(value):
        result = copy(value)
        vars(result).update({name: convert_term_to_decimals(field) for name, field in vars(value).items()})
        return cast(Value, result)
    return (
        cast(Value, to_decimals(np.asarray(value, float))) if isinstance(value, Real | np.ndarray) else value
    )


def compute_capped_exp(z: Array, cap: int) -> Array:
    """Return exp(min(z, cap)), in z's own arithmetic."""
    return np.exp(np.minimum(z, to_decimals(cap) if np.asarray(z).dtype == object else cap))


def compute_thin_svd(M: Array) -> tuple[Array, Array, Array]:
    """Return U, σ and Vᵀ. For decimals, one-sided Jacobi rotations (Hestenes 1958) leave σ unsorted."""
    if M.dtype != object:
        return np.linalg.svd(M, full_matrices=False)
    n, d = M.shape
    noise = ROUNDING_ERROR**2 * (M * M).sum()
    if n > d:
        V, values, Ut = compute_thin_svd(M.T)
        return Ut.T, values, V.T
    table = np.hstack([M, to_decimals(np.eye(n))])  # UᵀM beside Uᵀ
    rows = table[:, :d]
    for _ in range(MAX_SWEEPS):
        squares = (rows * rows).sum(axis=1)
        rotated = False
        for i, j in combinations(range(n), 2):
            product = rows[i] @ rows[j]
            if product**2 > noise * max(squares[i], squares[j]):
                half = (squares[j] - squares[i]) / 2
                tangent = product / (half + (half**2 + product**2).sqrt().copy_sign(half))
                cosine = 1 / (1 + tangent**2).sqrt()
                rotated = True
                table[i], table[j] = (
                    cosine * (table[i] - tangent * table[j]),
                    cosine * (table[j] + tangent * table[i]),
                )
                squares[i] = rows[i] @ rows[i]
                squares[j] = rows[j] @ rows[j]
        if not rotated:
            break
    values = np.sqrt(squares * (squares > noise))
    return table[:, d:].T, values, rows / np.where(values > 0, values, to_decimals(np.inf))[:, None]
