"""The kinks of a loss as a term on the residuals r = z − at, of shape (kinks, rows)."""

import numpy as np

from ..._utils.validation import Array
from ...modeling.terms.affine import AffineMap, Curvature
from ...modeling.terms.term import Envelope, Term
from .linalg.rows import Rows

ACTIVE_THRESHOLD = 1e-6  # A warm start counts a row as on a kink within this fraction of a typical score.
MIN_RELATIVE_SLACK = 1e-6  # Places the estimated slope of such a row strictly inside its interval.


class KinkResiduals(AffineMap):
    """The map from W to r."""

    def __init__(self, rows: Rows, at: Array) -> None:
        self.rows = rows
        self.at = at
        squared_norms = rows.compute_squared_norms()
        self.row_norms = np.sqrt(np.where(squared_norms > 0, squared_norms, np.inf))

    def __call__(self, W: Array) -> Array:
        return self.apply_linear(W) - self.at

    def apply_linear(self, D: Array) -> Array:
        return np.broadcast_to(self.rows.matvec(D), self.at.shape)

    def apply_adjoint(self, S: Array, absolute: bool = False) -> Array:
        return self.rows.rmatvec(S.sum(axis=0))

    def compute_preimage(self, change: Array) -> Array:
        return change / self.row_norms  # Treats rows independently, which suffices for an error estimate.


class KinkTerm(Term):
    """Σ max(left · r, right · r)"""

    coupled_axes = ()

    def __init__(self, residual_map: KinkResiduals, left: Array, right: Array) -> None:
        self.at = residual_map.at
        self.row_norms = residual_map.row_norms
        self.left = left
        self.right = right
        self.residual_scale = compute_residual_scale(self.at)

    def envelope(self, W: Array, s: Array, sigma: Array) -> Envelope:
        unclipped = s + sigma * W
        slopes = unclipped.clip(self.left, self.right)
        active_set = (slopes == unclipped) & (self.left < self.right)
        return Envelope(
            (unclipped - slopes) / sigma, slopes, lambda sigma: Curvature.diagonal(sigma * active_set)
        )

    def choose_row_sigmas(self, slopes: Array, regularizer_curvature: float, loss_curvature: Array) -> Array:
        """Return the curvature of the smooth terms along each row, or more where the slopes are large."""
        width = np.nan_to_num(self.right - self.left, posinf=0)
        is_nonzero_row = np.isfinite(self.row_norms)
        fractions = np.divide(
            np.abs(slopes), width, out=np.zeros_like(width), where=(width > 0) & is_nonzero_row
        )
        smooth_curvature = regularizer_curvature / self.row_norms**2 + np.median(loss_curvature)
        sigma = np.maximum(smooth_curvature, fractions.max() * width / self.residual_scale)
        # Where x = 0, r is constant and alone determines the slope.
        return np.where(is_nonzero_row, sigma, 1e16 * (width + 1) / self.residual_scale)


def compute_residual_scale(at: Array) -> float:
    """Return the root mean square of r at W = 0, or 1 if that is zero."""
    return float(np.sqrt(np.mean(at**2))) or 1.0


def estimate_kink_slopes(products: Array, at: Array, left: Array, right: Array) -> Array:
    """Return slopes that encode the active set of a primal point whose rows have the `products` x · w.

    A row on a kink gets the interior slope nearest to zero, which the first linear solve corrects.
    """
    residuals = products - at
    active_set = np.abs(residuals) <= ACTIVE_THRESHOLD * np.abs(products).mean()
    slack = MIN_RELATIVE_SLACK * np.nan_to_num(right - left, posinf=1)
    one_sided = np.where(residuals > 0, right, left)
    return np.where(active_set | np.isinf(one_sided), np.clip(0, left + slack, right - slack), one_sided)
