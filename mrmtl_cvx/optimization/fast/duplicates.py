"""Duplicate features. The optimum is unique, so their weights are equal if the terms are symmetric in them.

Only the ridge enforces this, and with huge features its gradient is below rounding error. The solvers then
project onto equal weights explicitly.
"""

from weakref import WeakKeyDictionary

import numpy as np

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.data import Data
from .linalg.iterations import Operator

CONDITION_THRESHOLD = 1e8  # Below this ratio of loss to ridge curvature, solves keep duplicates equal.
SUMMATION_TOLERANCE = 1e-12  # The relative effect of the order of summation.

# Variants of a problem share their Data, so a continuation or a path searches once.
_DUPLICATE_CACHE: WeakKeyDictionary[Data, list[Array]] = WeakKeyDictionary()


def build_duplicate_projection(problem: Problem) -> Operator | None:
    """Return the projection of W onto equal weights for duplicate features, or None if none is needed."""
    data = problem.data
    if problem.loss_weight * (data.column_rms @ data.column_rms) <= CONDITION_THRESHOLD:
        return None
    if data not in _DUPLICATE_CACHE:
        _DUPLICATE_CACHE[data] = _find_duplicate_columns(data)
    pairs = [pair for pair in _DUPLICATE_CACHE[data] if _are_terms_symmetric(problem, pair)]
    if not pairs:
        return None
    groups = np.arange(problem.n_features)
    for first, second in pairs:
        groups[second] = groups[first]
    group_sizes = np.bincount(groups)[groups]
    return lambda W: np.array([np.bincount(groups, row)[groups] for row in W]) / group_sizes


def _find_duplicate_columns(data: Data) -> list[Array]:
    """Return pairs of column indices that connect each set of equal columns."""
    checksums = data.rmatvec(np.random.default_rng(0).random(data.shape[0])).sum(axis=0)
    order = np.argsort(checksums)
    is_tie = np.diff(checksums[order]) < SUMMATION_TOLERANCE * np.abs(checksums[order[1:]])
    if not is_tie.any():  # The features of several outputs are then never formed.
        return []
    X = data.features
    candidates = (order[index : index + 2] for index in np.flatnonzero(is_tie))
    return [pair for pair in candidates if abs(X[:, pair[:1]] - X[:, pair[1:]]).max() == 0]


def _are_terms_symmetric(problem: Problem, pair: Array) -> bool:
    """Return whether each envelope keeps two equal columns equal, at zero and at ±1e30."""
    probe = np.random.default_rng(0).uniform(1, 2, (problem.n_tasks, 1)) * np.ones(problem.n_features)
    for term, affine_map in problem.composed_terms:
        for scale in (-1e30, 0, 1e30):
            image = affine_map(scale * probe)
            envelope = term.envelope(image, np.zeros_like(image), np.ones((1, 1)))
            for output in (envelope.point, envelope.subgradient):
                first, second = affine_map.apply_adjoint(output)[:, pair].T
                if not np.allclose(first, second, rtol=SUMMATION_TOLERANCE, atol=0):
                    return False
    return True
