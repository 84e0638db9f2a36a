"""From a classifier's scores to its predictions. This module does not import scikit-learn."""

import numpy as np

from .._utils.validation import Array
from ..modeling.terms.losses import Loss
from ..modeling.terms.ordinal import Ordinal


def compute_class_probabilities(loss: Loss, scores: Array) -> Array:
    """Return (rows, classes) probabilities from (outputs, rows) scores."""
    if loss.binary and len(scores) == 1:
        scores = np.r_[-scores, scores]
    odds = loss.compute_responses(scores) + np.finfo(float).tiny
    return (odds / odds.sum(axis=0)).T


def select_classes(loss: Loss, scores: Array) -> Array:
    """Return the index of each row's most likely class, from (outputs, rows) scores."""
    if isinstance(loss, Ordinal):
        scores = loss.compute_responses(scores)
    return (scores[0] > 0).astype(int) if len(scores) == 1 else scores.argmax(axis=0)
