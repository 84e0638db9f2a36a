"""Which rows are separate observations, and which are copies of one.

Equal rows are separate observations if a row can repeat by chance: equal features often come with different
targets, and equal targets with different features. Otherwise equal and nearly equal rows are copies.
"""

import numpy as np

from ..._utils.validation import Array, Matrix, is_sparse
from .robust import compute_medians

CHANCE_THRESHOLD = 0.1  # "Often", as a fraction of the rate among all pairs of rows within a task.
NEAR_COPY_THRESHOLD = 0.02  # The distance between copies, as a fraction of the mean spacing of a task's rows.


def label_observations(blocks: list[Matrix], Y: Array, index: Array, weight: Array, offset: Array) -> Array:
    """Return each row's observation number, or -1 at zero weight. `blocks` hold the standardized columns.

    The numbers increase with the task, and depend neither on the order of rows or columns nor on units.
    """
    sort_key, feature_hash, target = _compute_row_keys(blocks, Y, weight)
    rows = np.flatnonzero(weight)
    by_features = _label_groups(index[rows], sort_key[rows], feature_hash[rows], offset[rows])
    by_row = _label_groups(by_features, target[rows])
    observations = np.full(len(index), -1)
    if _can_repeat_by_chance(index[rows], by_features, _label_groups(index[rows], target[rows]), by_row):
        observations[rows] = np.lexsort((weight[rows], by_row)).argsort()
    else:
        distinct_rows = rows[np.unique(by_row, return_index=True)[1]]
        observations[rows] = _label_near_copies(blocks, index, distinct_rows, sort_key, target, offset)[
            by_row
        ]
    return observations


def _can_repeat_by_chance(*groupings: Array) -> bool:
    """Compare the numbers of pairs with the same task, the same features, the same target, and both."""
    same_task, same_features, same_target, same_row = (
        float(sizes @ (sizes - 1)) for sizes in map(np.bincount, groupings)
    )
    if not same_row:
        return False
    targets_vary = 1 - same_row / same_features > CHANCE_THRESHOLD * (1 - same_target / same_task)
    features_vary = 1 - same_row / same_target >= CHANCE_THRESHOLD * (1 - same_features / same_task)
    return targets_vary and features_vary


def _label_near_copies(
    blocks: list[Matrix], index: Array, rows: Array, sort_key: Array, target: Array, offset: Array
) -> Array:
    """Number the distinct `rows` so that near copies share a number."""
    order = np.lexsort((sort_key[rows] + np.pi * target[rows], index[rows]))
    rows = rows[order]
    task = index[rows]
    sizes = np.bincount(task)
    starts = (np.cumsum(sizes) - sizes)[task]
    ranks = np.arange(len(rows)) - starts

    def compute_distances(step: Array | int) -> Array:
        others = rows[starts + (ranks + step) % sizes[task]]
        squares = sum(((Z[rows] - Z[others]) ** 2).sum(axis=1) for Z in blocks)
        return np.sqrt(squares + (target[rows] - target[others]) ** 2)

    diameters = compute_medians(compute_distances(sizes[task] // 2), np.ones(len(rows)), task)
    is_near = compute_distances(-1) < NEAR_COPY_THRESHOLD * diameters[task] / sizes[task]
    is_copy = is_near & (ranks > 0) & np.isclose(offset[rows], np.roll(offset[rows], 1))
    return (np.cumsum(~is_copy) - 1)[order.argsort()]


def _compute_row_keys(blocks: list[Matrix], Y: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Return each row's sort key, feature hash and standardized target.

    The sort key and the target are invariant to units, signs and the order of columns.
    """
    fractions = weight / weight.sum()
    target = np.arange(1, len(Y) + 1) @ Y
    target = target - fractions @ target
    target = target / (np.sqrt(fractions @ target**2) or 1)
    target = target * np.sign(fractions @ target**3 + 1e-7)
    rng = np.random.default_rng(0)
    keys = np.zeros((2, len(target)))
    for Z in blocks:
        effects = (fractions * target) @ Z
        multipliers = np.copysign(rng.uniform(1, 2, len(effects)), effects + 1e-7)
        for key, vector in zip(keys, (np.sin(3 * effects), multipliers)):
            # Unlike BLAS, these sum every row in the same order, so equal rows get equal keys.
            key += Z @ vector if is_sparse(Z) else np.einsum("ij,j->i", Z, vector)
    sort_key, feature_hash = keys
    return sort_key.round(5), feature_hash, target


def _label_groups(*keys: Array) -> Array:
    """Number the distinct combinations of `keys` in lexicographic order."""
    order = np.lexsort(keys[::-1])
    is_new = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    labels = np.empty(len(order), dtype=np.intp)
    labels[order] = np.cumsum(np.r_[0, is_new])
    return labels
