"""The paper's error measure."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest

from ._utils.validation import Array, Label, check_rows, encode_labels, validate_array
from .estimators.mixed_model.variances import estimate_task_variances
from .estimators.preprocessing.columns import TableLike, get_task_labels

MIN_ROWS_FOR_VARIANCE = 20  # With fewer, a task's variance is shrunk towards the other tasks'.


def nmse(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    task: Iterable[Label] | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """The normalised mean squared error: 0 is perfect, and 1 is no better than predicting the mean.

    Args:
        y_true, y_pred: the targets and the predictions.
        task: each row's task. If given, each task's error is divided by its own variance, and the ratios
            are averaged. A task whose targets are all equal does not count.
        sample_weight: one non-negative weight a row.
    """
    errors, variation, *_ = _compute_task_sums(y_true, y_pred, task, sample_weight)
    if not variation.any():
        raise ValueError("nMSE is undefined: y_true does not vary" + ("" if task is None else " in any task"))
    return float(np.mean(errors[variation > 0] / variation[variation > 0]))


def _compute_task_sums(
    y_true: ArrayLike, y_pred: ArrayLike, task: Iterable[Label] | None, sample_weight: ArrayLike | None
) -> list[Array]:
    """Return each task's weighted squared errors and squared deviations, its weight and its row count."""
    y = validate_array("y_true", y_true, (None,))
    errors = y - validate_array("y_pred", y_pred, y.shape)
    weight = np.ones(len(y))
    if sample_weight is not None:
        weight = validate_array("sample_weight", sample_weight, y.shape)
    check_rows("sample_weight", weight, weight >= 0, "non-negative")
    index = np.zeros(len(y), dtype=np.intp) if task is None else encode_labels("task", task)[1]
    if len(index) != len(y):
        raise ValueError(f"task must have a label for each of the {len(y)} rows, not {len(index)}")
    y, errors, index, weight = (values[weight > 0] for values in (y, errors, index, weight))
    _, first, index = np.unique(index, return_index=True, return_inverse=True)
    y = y - y[first][index]  # measuring from one of the task's own values makes a constant task exactly zero
    deviations = y - (np.bincount(index, weight * y) / np.bincount(index, weight))[index]
    return [
        np.bincount(index, values) for values in (weight * errors**2, weight * deviations**2, weight, None)
    ]


class NmseScorer:
    """The scorer that `nmse_scorer` returns."""

    def __init__(self, task_column: int | str) -> None:
        self.task_column = task_column
        self.weight_request: bool | str | None = True

    def __call__(
        self, estimator: BaseEstimator, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        errors, squares, totals, rows = _compute_task_sums(
            y, estimator.predict(X), get_task_labels(X, self.task_column), sample_weight
        )
        per_row = rows / totals
        if not squares.any():  # With one row per task, only the variance over all tasks is defined.
            return -nmse(y, estimator.predict(X), sample_weight=sample_weight)
        moderated = estimate_task_variances(squares * per_row, rows - 1.0) * totals
        variation = np.where(rows < MIN_ROWS_FOR_VARIANCE, moderated, squares)
        return -float(np.mean(errors[variation > 0] / variation[variation > 0]))

    def __repr__(self) -> str:
        return f"nmse_scorer({self.task_column!r})"

    # How scikit-learn learns that a scorer takes row weights: without metadata routing, and with it.

    def _accept_sample_weight(self) -> bool:
        return True

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        self.weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self.weight_request)
        return request


def nmse_scorer(task_column: int | str) -> NmseScorer:
    """Minus the mean per-task nMSE, for scikit-learn's `scoring=`. It takes row weights.

    A few held-out rows say little of a task's variance. So for a task with under 20, that is drawn
    towards the other tasks' as far as their differences could be chance.
    """
    return NmseScorer(task_column)
