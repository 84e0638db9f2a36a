"""The Fenchel gap ε = g(U) + g*(s) − ⟨s, U⟩ of a built-in term on W."""

import numpy as np

from ..._utils.validation import Array
from ...modeling.terms.penalties import Penalty
from ...modeling.terms.term import ComposedTerm
from .loss_gap import ULPS

PROJECTION_ULPS = 16 * ULPS  # The rounding error of a projection, which may take an SVD.


def project_subgradient(
    composed: ComposedTerm, V: Array, s: Array, residual: Array | None = None
) -> tuple[Array, float]:
    """Return an s′ near s at which the conjugate is finite, and its ε at U = AV.

    The projection also gives the Z that attains the conjugate: g*(s′) = ⟨s′, Z⟩ − g(Z). Where Z is at a kink
    or a bound, s′ absorbs its part of `residual`.
    """
    term, image = composed
    U = image(V)
    magnitude = term.compute_group_norms(image.compute_magnitude(V))
    sigma = term.estimate_natural_sigma(magnitude, s)  # Any positive σ is valid.
    sigma = np.where(sigma > 0, sigma, np.where(magnitude.any(axis=0), 1, 1e100))
    if residual is not None and residual.any():
        # Under a very large σ, the Hessian over σ is the projection onto the directions in which s is free.
        hessian = term.envelope(U, s, sigma).curvature(sigma / ULPS**0.5)
        s = s - hessian.apply(image.estimate_multiplier(residual)) * ULPS**0.5 / sigma
    Z, s, _ = term.envelope(U, s, sigma)
    difference = U - Z
    if (np.abs(difference) <= PROJECTION_ULPS * magnitude + 1e-100).all():
        return s, 0.0
    inner_product = float(np.vdot(s, difference))
    if isinstance(term, Penalty):
        value = term.value(U)
        return s, max(value - term.value(Z) - inner_product, 0.0) + ULPS / 8 * abs(value)
    is_feasible = (np.abs(term.prox(U, 1.0) - U) <= 2 * ULPS * magnitude).all()
    return s, abs(inner_product) if is_feasible else np.inf
