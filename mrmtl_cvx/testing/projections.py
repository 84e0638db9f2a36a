"""Projection onto the Laplacians by alternating projections, as solvers commonly implement it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

import numpy as np

from .._utils.validation import Array

MAX_TASKS = 100  # Sixteen variants are run, at n² operations per sweep.
MAX_SWEEPS = 1000  # Ample for convergence at this size.
CONVERGENCE_THRESHOLD = 1e-10  # The largest change in a sweep, relative to the target's largest entry.


def iterate_projection_runs(target: Array, corrected: bool) -> Iterator[Iterator[Array]]:
    """Yield the iterates of each common splitting and order of the constraints, up to `MAX_TASKS` tasks.

    They converge to the nearest Laplacian only if `corrected`, as in Boyle and Dykstra (1986).
    """
    if len(target) > MAX_TASKS:
        return
    for clip in (_clip_all_entries, _clip_edges):
        for projections in ([_center_symmetrically, clip], [_center_rows, _make_symmetric, clip]):
            for cycle in permutations(projections):
                yield _iterate_sweeps(target, cycle, corrected)


def _iterate_sweeps(M: Array, cycle: Sequence[Callable[[Array], Array]], corrected: bool) -> Iterator[Array]:
    corrections = np.zeros((len(cycle), *M.shape))
    threshold = CONVERGENCE_THRESHOLD * np.abs(M).max()
    for _ in range(MAX_SWEEPS):
        previous = M
        for project, correction in zip(cycle, corrections):
            shifted = M + correction
            M = project(shifted)
            if corrected:
                correction[:] = shifted - M
        yield M
        if np.abs(M - previous).max() <= threshold:
            return


def _clip_edges(M: Array) -> Array:
    return np.minimum(M, 0) + np.diag(np.maximum(M.diagonal(), 0))  # The diagonal is unchanged.


def _clip_all_entries(M: Array) -> Array:
    return _clip_edges(M) - np.diag(np.minimum(M.diagonal(), 0))


def _center_rows(M: Array) -> Array:
    return M - M.sum(axis=1, keepdims=True) / len(M)


def _make_symmetric(M: Array) -> Array:
    return (M + M.T) / 2


def _center_symmetrically(M: Array) -> Array:
    return _center_rows(_center_rows(_make_symmetric(M)).T)
