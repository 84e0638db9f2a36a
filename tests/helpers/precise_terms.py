"""The convex terms of a precise program, on arrays of Decimals.

A nonsmooth term is the support function of a convex set of multipliers. It gives its `value`, the
projection on that set, and the projection's Jacobian.
"""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from itertools import combinations, combinations_with_replacement
from math import isqrt
from typing import Any

import numpy as np

DIGITS = 150
ORTHOGONALITY_THRESHOLD = Decimal(10) ** (10 - DIGITS)  # A smaller cosine is rounding error.
CONSTRAINT_SLOPE = Decimal("1e60")  # The slope of the exact penalty that replaces a constraint.
ZERO = Decimal(0)
ONE = Decimal(1)

to_decimals = np.frompyfunc(
    lambda value: value if isinstance(value, Decimal) else Decimal(float(value)), 1, 1
)


def build_identity(n: int) -> Any:
    return to_decimals(np.eye(n))


def compute_sqrt(value: Decimal) -> Decimal:
    """Several times faster than `Decimal.sqrt`, but the last digit is not correctly rounded."""
    shift = DIGITS - value.adjusted() // 2
    return Decimal(isqrt(int(value.scaleb(2 * shift)))).scaleb(-shift) if value else ZERO


@dataclass
class AffineMap:
    """The affine map A x − shift, where row i of A holds values[i] in columns[i]."""

    columns: np.ndarray
    values: Any
    shift: Any = ZERO

    @classmethod
    def from_sums(cls, columns: np.ndarray, shift: Any = ZERO) -> AffineMap:
        return cls(columns, np.full(columns.shape, ONE), shift)

    def __call__(self, x: Any) -> Any:
        return self.matvec(x) - self.shift

    def matvec(self, x: Any) -> Any:
        return (self.values * x[self.columns]).sum(axis=1)

    def compute_magnitude(self, x: Any) -> Any:
        """Return each row's magnitude without cancellation."""
        return abs(self.values * x[self.columns]).sum(axis=1) + abs(self.shift)

    def add_rmatvec(self, total: Any, weights: Any) -> None:
        np.add.at(total, self.columns, weights[:, None] * self.values)

    def add_gram(self, total: Any, weights: Any) -> None:
        for k in np.flatnonzero(weights):
            columns = self.columns[k]
            values = self.values[k]
            total[columns[:, None], columns] += np.outer(weights[k] * values, values)


@dataclass
class Smooth:
    """Σ φ(r), where `derivatives` gives each φ' and φ''. Outside its domain, φ' is −∞."""

    rows: AffineMap
    value: Callable[[Any], Any]
    derivatives: Callable[[Any], tuple[Any, Any]]


@dataclass
class Kinks:
    """Σ max(left r, right r). `penalty_scale` is a typical slope over a typical r."""

    rows: AffineMap
    left: Any
    right: Any
    penalty_scale: Any

    def value(self, r: Any) -> Any:
        return np.maximum(self.left * r, self.right * r)

    def project_dual(self, point: Any) -> Any:
        return np.minimum(np.maximum(point, self.left), self.right)

    def add_jacobian(self, total: Any, point: Any, penalty: Any) -> None:
        self.rows.add_gram(total, np.where(self.project_dual(point) == point, penalty, ZERO))

    def find_breakpoints(self, point: Any, change: Any) -> list[Decimal]:
        """The steps along `change` at which the projection changes its formula."""
        moving = change != 0
        return [t for end in (self.left, self.right) for t in (end - point)[moving] / change[moving]]


class Bounds(Kinks):
    """lower ≤ A x ≤ upper, as kinks whose outer slope no multiplier reaches."""

    @classmethod
    def from_sums(cls, columns: np.ndarray, lower: Any, upper: Any, penalty_scale: Any) -> list[Bounds]:
        """A term for each side that has a finite bound."""
        terms = []
        for bound, left, right in ((lower, -CONSTRAINT_SLOPE, ZERO), (upper, ZERO, CONSTRAINT_SLOPE)):
            bound = np.broadcast_to(bound, len(columns))
            penalty_scales = np.broadcast_to(penalty_scale, len(columns))
            finite = np.isfinite(bound)
            if finite.any():
                terms.append(
                    cls(
                        AffineMap.from_sums(columns[finite], to_decimals(bound[finite])),
                        left,
                        right,
                        penalty_scales[finite],
                    )
                )
        return terms


class NuclearNorm:
    """strength × the sum of the singular values of x[entries]. For one row, that is its Euclidean norm."""

    def __init__(self, entries: np.ndarray, strength: Decimal, penalty_scale: Decimal) -> None:
        self.entries = entries if len(entries) <= entries.shape[1] else entries.T
        self.rows = AffineMap.from_sums(self.entries.reshape(-1, 1))
        self.strength = strength
        self.penalty_scale = penalty_scale
        self._basis = build_identity(len(self.entries))  # Warm-starts the next decomposition.

    def value(self, r: Any) -> Any:
        return self.strength * self._compute_svd(r)[2]

    def project_dual(self, point: Any) -> Any:
        U, B, sigma = self._compute_svd(point)
        return (U.T * self._compute_shrinkage(sigma) @ B).ravel()

    def add_jacobian(self, total: Any, point: Any, penalty: Decimal) -> None:
        """The projection is g(M Mᵀ) M, whose derivative has the divided differences of g (Daleckii-Krein)."""
        U, B, sigma = self._compute_svd(point)
        shrinkage = self._compute_shrinkage(sigma)
        outside = sigma > self.strength
        block = U.T * (penalty * shrinkage) @ U
        for column in self.entries.T:
            total[column[:, None], column] += block
        entries = self.entries.ravel()
        for i, j in combinations_with_replacement(range(len(sigma)), 2):
            if outside[i] and outside[j]:
                difference = -self.strength / (sigma[i] * sigma[j] * (sigma[i] + sigma[j]))
            elif outside[i] or outside[j]:
                difference = (shrinkage[i] - shrinkage[j]) / (sigma[i] ** 2 - sigma[j] ** 2)
            else:
                continue
            pair = (np.outer(U[i], B[j]) + np.outer(U[j], B[i])).ravel()
            total[entries[:, None], entries] += np.outer(penalty * difference / (1 + (i == j)) * pair, pair)

    def find_breakpoints(self, point: Any, change: Any) -> list[Decimal]:
        """Return none: they have no closed form."""
        return []

    def _compute_shrinkage(self, sigma: Any) -> Any:
        return self.strength / np.maximum(sigma, self.strength)

    def _compute_svd(self, flat: Any) -> tuple[Any, Any, Any]:
        """One-sided Jacobi: an orthogonal U, B = U M with orthogonal rows, and their norms."""
        U = self._basis
        B = U @ flat.reshape(self.entries.shape)
        noise = ORTHOGONALITY_THRESHOLD**2 * (flat @ flat)
        rotated = True
        while rotated:
            rotated = False
            for i, j in combinations(range(len(B)), 2):
                first = B[i] @ B[i]
                second = B[j] @ B[j]
                inner = B[i] @ B[j]
                if inner * inner <= noise * max(first, second):
                    continue
                cotangent = (second - first) / (2 * inner)
                tangent = ONE.copy_sign(cotangent) / (
                    abs(cotangent) + compute_sqrt(1 + cotangent * cotangent)
                )
                cosine = 1 / compute_sqrt(1 + tangent * tangent)
                sine = cosine * tangent
                for M in (U, B):
                    M[i], M[j] = cosine * M[i] - sine * M[j], sine * M[i] + cosine * M[j]
                rotated = True
        return U, B, np.array([compute_sqrt(row @ row) for row in B])
