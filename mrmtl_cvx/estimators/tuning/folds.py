"""Folds for tuning. No row is in both the training and the test part of a fold."""

from collections.abc import Iterable

import numpy as np

from ..._utils.validation import Array
from ...model_selection import Seed, task_folds
from ..preprocessing.training_data import TrainingData

type Splits = list[tuple[Array, Array]]  # For each fold, factors on the row weights in training and in test.

TARGET_TEST_SIZE = 2000  # Observations; further folds add time and no accuracy.
TARGET_WIDE_TEST_SIZE = 1000  # Wide fits cost far more, and their candidates differ far more.
TRAINING_FRACTION_EXPONENT = 4  # A split that trains on half as much favours sharing, and counts a sixteenth.
REASSIGNED_FRACTION = 0.8  # Of the test rows of a task that has no training rows.
MIN_PILOT_TASKS = 500  # Fewer show too little of a graph.
# Enough to detect a graph that gains a few percent.
MIN_PROBE_TASKS = 250
TARGET_PROBE_SIZE = 400
MAX_PILOT_FRACTION = 0.7  # More saves too little time.


def split_observations(data: TrainingData, fold_count: int, random_state: Seed) -> Splits:
    """Assign each task's observations to folds, independently of row order. Weights are normalized."""
    numbers, first_rows, inverse = np.unique(data.observations, return_index=True, return_inverse=True)
    folds = np.full(len(numbers), -1)
    rows = first_rows[numbers >= 0]
    if data.tasks_share_rows:  # Their noise may be correlated.
        source_folds = task_folds(np.zeros(data.source_rows.max() + 1), fold_count, random_state)
        folds[numbers >= 0] = source_folds[data.source_rows[rows]]
    else:
        folds[numbers >= 0] = task_folds(data.index[rows], fold_count, random_state)
    test_masks = folds[inverse] == np.arange(folds.max() + 1)[:, None]
    target_size = TARGET_WIDE_TEST_SIZE if data.is_wide else TARGET_TEST_SIZE
    used_count = 1 + np.sum(np.cumsum(test_masks @ data.weight) < target_size)
    return [(1.0 - mask, 1.0 * mask) for mask in test_masks[:used_count]]


def convert_splits(data: TrainingData, index_pairs: Iterable[tuple[Array, Array]], row_count: int) -> Splits:
    """Convert a splitter's indices, and weight test rows by the fraction of their task that is trained on.

    A test row that is also a training row, or a copy of one, is left out of the test.
    """
    rows = np.arange(row_count)
    splits = []
    trained_fractions = []
    has_test_rows = False
    for number, pair in enumerate(index_pairs):
        train, test = (1.0 * np.bincount(rows[part], minlength=row_count)[data.source_rows] for part in pair)
        if not train @ data.weight:
            raise ValueError(f"split {number} of cv has no rows to train on")
        if not test @ data.weight:
            continue
        has_test_rows = True
        test[np.isin(data.observations, data.observations[train > 0])] = 0
        untrained = (data.sum_by_task(train) == 0)[data.index] * test
        if 2 * untrained @ data.weight > test @ data.weight:
            # Tasks without training rows say nothing about sharing, so they train on their first rows.
            reassigned = untrained * _mask_leading_rows(data.index, untrained > 0)
            train += reassigned
            test -= reassigned
        if test @ data.weight:
            splits.append((train, test))
            trained_fractions.append(data.average_by_task(train)[data.index] ** TRAINING_FRACTION_EXPONENT)
    if not has_test_rows:
        raise ValueError("cv holds out no rows")
    pairs = list(zip(splits, trained_fractions))
    largest = max(
        (np.average(fractions, weights=test * data.weight) for (_, test), fractions in pairs), default=0
    )
    if not largest:
        return splits
    weighted = [(train, test * fractions / largest) for (train, test), fractions in pairs]
    return [(train, test) for train, test in weighted if test @ data.weight]


def select_pilot_tasks(data: TrainingData, splits: Splits) -> Array | None:
    """Return a mask of enough tasks to rank candidates; None for all."""
    test_size = sum(float(test @ data.weight) for _, test in splits)
    return _sample_tasks(data, None, MIN_PILOT_TASKS, TARGET_TEST_SIZE / max(test_size, 1))


def select_probe_tasks(data: TrainingData, pilot_mask: Array | None, test_size: float) -> Array | None:
    """Return a mask of enough pilot tasks to detect a graph, given their held-out size; None for all."""
    return _sample_tasks(data, pilot_mask, MIN_PROBE_TASKS, TARGET_PROBE_SIZE / test_size)


def _sample_tasks(data: TrainingData, mask: Array | None, min_count: int, fraction: float) -> Array | None:
    """Sample the tasks in `mask`, stratified by size and level. Return None if that keeps most of them."""
    order = np.lexsort((data.sum_by_task(data.Y[0]), data.task_weights))
    if mask is not None:
        order = order[mask[order]]
    count = max(min_count, fraction * len(order))
    if count > MAX_PILOT_FRACTION * len(order):
        return None
    sample = np.zeros(len(data.tasks), dtype=bool)
    sample[order[np.linspace(0, len(order) - 1, int(count)).round().astype(int)]] = True
    return sample


def _mask_leading_rows(index: Array, is_selected: Array) -> Array:
    """Return a mask of the first REASSIGNED_FRACTION of each task's selected rows, rounded down."""
    rows = np.flatnonzero(is_selected)[np.argsort(index[is_selected], kind="stable")]
    sizes = np.bincount(index[rows])
    ranks = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[index[rows]]
    mask = np.zeros(len(index), dtype=bool)
    mask[rows] = ranks < np.floor(REASSIGNED_FRACTION * sizes)[index[rows]]
    return mask
