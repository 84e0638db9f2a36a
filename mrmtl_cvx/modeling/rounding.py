"""Make exact the zeros and bounds that a conic solver only approaches."""

import numpy as np

from .._utils.validation import Array
from .problem import Problem
from .terms.affine import IDENTITY, AffineMap
from .terms.constraints import Constraint
from .terms.term import snap_weights


def round_weights(problem: Problem, W: Array, relative_error: float) -> Array:
    """Return W with the entries within `relative_error` of a zero or a bound set to it, and within bounds."""
    if problem.get_conic_terms("W") and problem.get_terms("W"):
        W = np.where(np.abs(W) > _compute_tolerance(problem, W, IDENTITY, relative_error), W, 0)
    terms = problem.composed_terms
    W = snap_weights(terms, W, [_compute_tolerance(problem, W, image, relative_error) for _, image in terms])
    for term, image in terms:
        if isinstance(term, Constraint):
            W = image.move_to_image(W, term.prox(image(W), 1.0))
    return W


def _compute_tolerance(problem: Problem, W: Array, image: AffineMap, relative_error: float) -> Array:
    """Return what `relative_error` in W, or in its effect on the scores, amounts to in an image of W."""
    sizes = problem.data.column_rms + 1e-150
    largest = np.minimum(np.abs(W).max(), np.abs(W * sizes).max() / sizes)
    return relative_error * image.compute_magnitude(np.broadcast_to(largest, W.shape))
