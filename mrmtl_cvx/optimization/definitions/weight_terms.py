"""The value and the conjugate of each built-in term on W. All but `value` also run on `Decimal`.

The conjugate of a norm is zero on the dual ball and infinite outside it. Splitting G into its projection onto
that ball and the remainder (Moreau's decomposition) gives a dual and a primal point with no Fenchel gap.
"""

from collections.abc import Callable

import numpy as np

from ..._utils.validation import Array
from ...modeling.terms import constraints, penalties
from ...modeling.terms.affine import Curvature
from ...modeling.terms.decimals import compute_thin_svd
from ...modeling.terms.term import Envelope, Term

type Operator = Callable[[Array], Array]


class _DualBall(Term):
    """A norm that is defined by the projection onto its dual ball."""

    def decompose_point(self, G: Array) -> tuple[Array, Array]:
        """Return the projection of G onto the dual ball, and G minus that."""
        raise NotImplementedError

    def differentiate_projection(self, G: Array) -> Operator:
        """Return the derivative of that projection."""
        raise NotImplementedError

    def envelope(self, W: Array, s: Array, sigma: Array) -> Envelope:
        dual, remainder = self.decompose_point(s + sigma * W)
        primal = remainder / sigma

        def compute_curvature(sigma: Array) -> Curvature:
            derivative = self.differentiate_projection(dual + sigma * primal)
            return Curvature(lambda D: sigma * derivative(D), np.zeros(W.shape))

        return Envelope(primal, dual, compute_curvature)


class L1(_DualBall, penalties.L1):
    def value(self, point: Array) -> float:
        return self.strength * float(np.linalg.vector_norm(point, ord=1))

    def decompose_point(self, G: Array) -> tuple[Array, Array]:
        dual = np.maximum(np.minimum(G, self.strength), -self.strength)
        return dual, G - dual

    def differentiate_projection(self, G: Array) -> Operator:
        return lambda D: (np.abs(G) <= self.strength) * D

    def merge_with(self, other: Term) -> Term | None:
        return SparseGroup(self, other) if isinstance(other, L21) else None


class L21(_DualBall, penalties.L21):
    def value(self, point: Array) -> float:
        return self.strength * float(np.sqrt((point**2).sum(axis=0)).sum())

    def decompose_point(self, G: Array) -> tuple[Array, Array]:
        norms = np.sqrt((G * G).sum(axis=0))
        is_outside = norms > self.strength
        directions = _divide(G, norms * is_outside, 0)
        return np.where(is_outside, self.strength * directions, G), directions * (norms - self.strength)

    def differentiate_projection(self, G: Array) -> Operator:
        norms = np.sqrt((G * G).sum(axis=0))
        directions = _divide(G, norms * (norms > self.strength), 0)
        factors = _divide(np.minimum(norms, self.strength), norms, 1)
        return lambda D: factors * (D - directions * (directions * D).sum(axis=0))


class SparseGroup(_DualBall, penalties.SparseGroup):
    """Its dual ball is the sum of those of L1 and L21."""

    entries: L1
    groups: L21

    def decompose_point(self, G: Array) -> tuple[Array, Array]:
        in_box, outside_box = self.entries.decompose_point(G)
        in_ball, remainder = self.groups.decompose_point(outside_box)
        return in_box + in_ball, remainder

    def differentiate_projection(self, G: Array) -> Operator:
        box = self.entries.differentiate_projection(G)
        ball = self.groups.differentiate_projection(self.entries.decompose_point(G)[1])
        return lambda D: box(D) + ball(D - box(D))


class TraceNorm(_DualBall, penalties.TraceNorm):
    def value(self, point: Array) -> float:
        return self.strength * float(np.linalg.matrix_norm(point, ord="nuc"))

    def decompose_point(self, G: Array) -> tuple[Array, Array]:
        U, values, Vt = compute_thin_svd(G)
        return U * np.minimum(values, self.strength) @ Vt, U * np.maximum(values - self.strength, 0) @ Vt

    def differentiate_projection(self, G: Array) -> Operator:
        """In the singular vectors, divided differences scale a direction's symmetric and skew parts."""
        U, values, Vt = compute_thin_svd(G)
        clipped = np.minimum(values, self.strength)
        is_inside = values == clipped
        symmetric = _divide(
            clipped[:, None] - clipped, values[:, None] - values, np.outer(is_inside, is_inside)
        )
        skew = _divide(clipped[:, None] + clipped, values[:, None] + values, 1)
        ratios = _divide(clipped, values, 1)

        def apply_derivative(D: Array) -> Array:
            core = U.T @ D @ Vt.T
            inside = (symmetric * (core + core.T) + skew * (core - core.T)) / 2
            return (
                U @ (inside @ Vt + ratios[:, None] * (U.T @ D - core @ Vt))
                + (D @ Vt.T - U @ core) * ratios @ Vt
            )

        return apply_derivative


class WeightBounds(constraints.WeightBounds):
    """Its conjugate is the support function of the box, which is attained at the bound that s points to."""

    def prox(self, W: Array, step: float) -> Array:
        lower, upper = self.bound_arrays
        return np.maximum(np.minimum(W, upper), lower)

    def envelope(self, W: Array, s: Array, sigma: Array) -> Envelope:
        lower, upper = self.bound_arrays
        lower_dual = s - sigma * (lower - W)
        upper_dual = s - sigma * (upper - W)
        conditions = [lower_dual <= 0, upper_dual >= 0]
        primal = np.select(conditions, [lower, upper], W + s / sigma)
        dual = np.select(conditions, [lower_dual, upper_dual], 0 * s)
        return Envelope(primal, dual, lambda sigma: Curvature.diagonal(sigma * np.logical_or(*conditions)))


def _divide(numerator: Array, denominator: Array, limit: Array | int) -> Array:
    """Return the quotient, or `limit` where the denominator is zero."""
    return np.divide(numerator, denominator, out=0 * numerator + limit, where=denominator != 0)


WEIGHT_DEFINITIONS = (L1, L21, TraceNorm, WeightBounds)
