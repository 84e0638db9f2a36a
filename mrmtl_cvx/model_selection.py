"""Splits drawn within each task, so that every task is seen in training."""

from collections.abc import Iterable, Iterator

import numpy as np
from narwhals.stable.v2.typing import IntoDataFrame
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import check_random_state

from ._utils.validation import Array, Label, MatrixLike, encode_labels, validate_float, validate_integer
from .estimators.preprocessing.columns import get_task_labels

type Seed = int | np.random.Generator | np.random.RandomState | None


def task_folds(task: Iterable[Label], n_splits: int = 5, random_state: Seed = 0) -> Array:
    """Return each row's fold, stratified by task. A task's only row gets -1 and is never held out."""
    validate_integer("n_splits", n_splits, 2)
    index = encode_labels("task", task)[1]
    split = np.flatnonzero(np.bincount(index)[index] > 1)
    folds = np.full(len(index), -1)
    # Round-robin across tasks balances the folds when tasks have fewer rows than `n_splits`.
    folds[split[_shuffle_within_tasks(index[split], random_state)]] = np.arange(len(split)) % n_splits
    return folds


def split_within_tasks(task: Iterable[Label], train_share: float, random_state: Seed = 0) -> Array:
    """Return a mask of training rows: the fraction `train_share` of each task's rows, and at least one."""
    if validate_float("train_share", train_share) >= 1:
        raise ValueError(f"train_share must be below 1, not {train_share}")
    index = encode_labels("task", task)[1]
    sizes = np.bincount(index)
    order = _shuffle_within_tasks(index, random_state)
    rank = np.empty_like(index)
    rank[order] = np.arange(len(index)) - (np.cumsum(sizes) - sizes)[index[order]]
    return rank < np.round(train_share * sizes).clip(1, np.maximum(sizes - 1, 1))[index]


def latest_rows(time: Array, share: float) -> Array:
    """Return a mask of the latest fraction `share` of rows, without splitting ties or the earliest time."""
    index = encode_labels("time", time)[1]
    counts = np.bincount(index)
    if len(counts) < 2:
        return np.zeros(len(time), dtype=bool)
    later = 1 - np.cumsum(counts[:-1]) / len(time)
    return index > np.argmin(np.abs(later - share))


def time_splits(time: Array, n_splits: int = 3, share: float = 0.1) -> list[tuple[Array, Array]]:
    """Return splits in time order, for `cv=`. Each tests on a late block, and trains on all earlier rows.

    Args:
        time: each row's time, as anything that sorts. Equal times stay together.
        n_splits: the number of blocks, counted back from the end.
        share: the approximate fraction of the rows in each block.

    Returns:
        For each split, the indices of its training rows and of its test rows.
    """
    time = encode_labels("time", time)[1]
    splits = []
    tested = np.zeros(len(time), dtype=bool)
    for k in range(1, n_splits + 1):
        late = latest_rows(time, k * share)
        block = late & ~tested
        if block.any():
            splits.append((np.flatnonzero(~late), np.flatnonzero(block)))
        tested = late
    return splits


class TaskKFold(BaseCrossValidator):
    """K-fold cross-validation within each task, for scikit-learn's `cv=`.

    Every task is seen in training: a task's only row is never held out.

    Args:
        task_column: the name or position of the column of X that holds each row's task.
        n_splits: the number of folds.
        random_state: the seed of the shuffle.
    """

    def __init__(self, task_column: int | str, n_splits: int = 5, random_state: Seed = 0) -> None:
        self.task_column = task_column
        self.n_splits = n_splits
        self.random_state = random_state

    def get_n_splits(self, X: object = None, y: object = None, groups: object = None) -> int:
        return self.n_splits

    def split(
        self, X: MatrixLike | IntoDataFrame, y: object = None, groups: object = None
    ) -> Iterator[tuple[Array, Array]]:
        """Yield the training rows and the test rows of each fold."""
        folds = task_folds(get_task_labels(X, self.task_column), self.n_splits, self.random_state)
        test_count = np.sum(folds >= 0)
        if test_count < self.n_splits:
            raise ValueError(f"n_splits={self.n_splits} is more than the {test_count} rows to hold out")
        for fold in range(self.n_splits):
            yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def _shuffle_within_tasks(index: Array, random_state: Seed) -> Array:
    rng = random_state if isinstance(random_state, np.random.Generator) else check_random_state(random_state)
    shuffled = rng.permutation(len(index))
    return shuffled[np.argsort(index[shuffled], kind="stable")]
