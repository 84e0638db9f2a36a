"""The subgradients of several terms that best cancel a gradient."""

import numpy as np

from ..._utils.validation import Array
from ...modeling.terms.term import ComposedTerm

PROJECTION_SIGMA = np.full((1, 1), 1e100)  # With this σ, an envelope projects onto the subdifferential at W.


def balance_subgradients(
    terms: list[ComposedTerm], W: Array, gradient: Array, sweep_count: int = 1
) -> tuple[list[Array], Array]:
    """Return a subgradient of each term at W, and their sum with `gradient`, whose norm each sweep reduces.

    Entrywise terms go first, which minimizes the residual left for terms on whole features. At W = 0, one
    sweep is then exact.
    """
    images = [affine_map(W) for _, affine_map in terms]
    subgradients = list(map(np.zeros_like, images))
    order = np.argsort([len(term.coupled_axes) for term, _ in terms], stable=True)
    for index in np.tile(order, sweep_count):
        term, affine_map = terms[index]
        previous = subgradients[index]
        estimate = previous - affine_map.estimate_multiplier(gradient)
        subgradients[index] = term.envelope(images[index], estimate, PROJECTION_SIGMA).subgradient
        gradient = gradient + affine_map.apply_adjoint(subgradients[index] - previous)
    return subgradients, gradient
