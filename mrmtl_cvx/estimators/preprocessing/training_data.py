"""Training rows in standardized units."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array, Matrix, is_sparse, to_dense
from ...modeling.data import Data
from ...optimization.fast.linalg.rows import StackedRows, group_rows
from .observations import label_observations
from .robust import compute_medians, compute_outlier_excess, find_outlier_columns
from .scaler import MAX_NARROW_FEATURES, FeatureScaler, standardize_shared_columns


class SharedColumns(NamedTuple):
    """The columns that have one coefficient for all tasks.

    Attributes:
        matrix: (rows, shared columns), in the user's units.
        blocks: for each column, the number of the category whose level it indicates, or -1.
    """

    matrix: sp.csr_array
    blocks: Array


@dataclass(frozen=True)
class TrainingData:
    """Standardized rows. A fold is the same rows with other weights.

    Attributes:
        Z: (rows, columns), the standardized features.
        Y: (outputs, rows), the targets. Only three or more classes give several outputs.
        tasks, index: the sorted task labels, and each row's index into them.
        offset: what is added to each row's score; (outputs, rows) if it differs between outputs.
        source_rows: each row's index in the user's table.
        observations: each row's observation number, which its copies share; -1 at zero weight.
        shared: the shared columns, which are not in Z.
    """

    Z: Matrix
    Y: Array
    tasks: Array
    index: Array
    weight: Array
    offset: Array
    scaler: FeatureScaler
    source_rows: Array
    observations: Array
    shared: SharedColumns | None = None

    @classmethod
    def from_features(
        cls,
        X: Matrix,
        Y: Array,
        tasks: Array,
        index: Array,
        weight: Array,
        offset: Array,
        scaler: FeatureScaler,
        shared: SharedColumns | None = None,
    ) -> Self:
        Z = scaler.standardize_features(X)
        blocks = (
            [Z] if shared is None else [Z, standardize_shared_columns(*shared, weight, scaler.intercept)[0]]
        )
        observations = label_observations(blocks, Y, index, weight, offset)
        return cls(Z, Y, tasks, index, weight, offset, scaler, np.arange(len(index)), observations, shared)

    def select_tasks(self, mask: Array) -> Self:
        """Return the rows of the tasks in the Boolean `mask`."""
        if mask.all():
            return self
        rows = np.flatnonzero(mask[self.index])
        names = ("Z", "weight", "source_rows", "observations")
        selected = {name: getattr(self, name)[rows] for name in names}
        selected |= {"Y": self.Y[:, rows], "offset": self.offset[..., rows]}
        if self.shared:
            selected["shared"] = self.shared._replace(matrix=self.shared.matrix[rows])
        return replace(
            self, tasks=self.tasks[mask], index=(np.cumsum(mask) - 1)[self.index[rows]], **selected
        )

    def add_offset(self, scores: Array) -> Self:
        """Add (outputs, rows) `scores` to the offset."""
        return replace(self, offset=self.offset + (scores[0] if len(scores) == 1 else scores))

    def normalize_weights(self, unit: float | None = None) -> Self:
        """Divide the weights by `unit`, by default `mean_observation_weight`."""
        return replace(self, weight=self.weight / (unit or self.mean_observation_weight))

    @property
    def is_wide(self) -> bool:
        return len(self.scaler.unit) > MAX_NARROW_FEATURES

    @cached_property
    def tasks_share_rows(self) -> bool:
        """Whether the tasks are the columns of a 2-D target, which have unrelated units."""
        return bool(np.bincount(self.source_rows).max() > 1)

    @cached_property
    def row_fractions(self) -> Array:
        return self.weight / self.weight.sum()

    @cached_property
    def task_weights(self) -> Array:
        return self.sum_by_task(1.0)

    @cached_property
    def row_counts(self) -> Array:
        """Each task's number of rows with positive weight."""
        return np.bincount(self.index[self.weight > 0], minlength=len(self.tasks))

    @cached_property
    def observation_counts(self) -> Array:
        """Each task's number of observations. A fold has those of the full data."""
        numbers, first_rows = np.unique(self.observations, return_index=True)
        return np.bincount(self.index[first_rows[numbers >= 0]], minlength=len(self.tasks))

    @property
    def sample_sizes(self) -> Array:
        """`task_weights`, but at most 1 for a single observation, which shows nothing of the noise."""
        return np.where(self.observation_counts == 1, np.minimum(self.task_weights, 1), self.task_weights)

    @property
    def mean_observation_weight(self) -> float:
        return float(self.weight.sum() / self.observation_counts.sum())

    @cached_property
    def mean_squared_norm(self) -> float:
        return float((self.row_fractions @ self.Z**2).sum()) or 1.0

    @cached_property
    def compressed(self) -> Self:
        """Fewer rows with the same sums of squares in each task, for least squares."""
        if is_sparse(self.Z) or len(self.index) < 2 * len(self.tasks) * (self.Z.shape[1] + 1):
            return self
        rows = stack_rows(Data(self.Z, self.Y[0], self.index, self.weight, self.offset), compress=True)
        Z = np.concatenate([X.reshape(-1, X.shape[2]) for _, X, _ in rows.stacks])
        index = np.concatenate([np.repeat(tasks, X.shape[1]) for tasks, X, _ in rows.stacks])
        return replace(self, Z=Z, Y=rows.y[None], index=index, weight=rows.weight, offset=rows.offset)

    @cached_property
    def winsorized(self) -> Self:
        """The data with each target clipped to ten median deviations from its offset and task's median."""
        medians = self.offset + compute_medians(self.Y[0] - self.offset, self.weight, self.index)[self.index]
        deviations = np.abs(self.Y[0] - medians)
        task_deviations = compute_medians(deviations, self.weight, self.index)[self.index]
        limits = 10 * np.maximum(task_deviations, compute_medians(deviations, self.weight * (deviations > 0)))
        return replace(self, Y=self.Y.clip(medians - limits, medians + limits))

    @cached_property
    def winsorized_features(self) -> Array:
        """Dense Z with outliers clipped, first over each column and then within tasks."""
        Z = to_dense(self.Z).copy()
        for index in find_outlier_columns(Z, self.weight):
            Z[:, index] -= compute_outlier_excess(Z[:, index], self.weight)
        # Means are cheaper than medians, so they screen the columns.
        deviations = Z - self.average_rows_by_task(Z)[self.index]
        for index in find_outlier_columns(deviations, self.weight):
            if compute_outlier_excess(deviations[:, index], self.weight).any():
                column = Z[:, index]
                medians = compute_medians(column, self.weight, self.index)
                column -= compute_outlier_excess(column - medians[self.index], self.weight)
        return Z

    def sum_by_task(self, values: Array | float) -> Array:
        """Return the weighted sum of one value per row over each task."""
        return np.bincount(self.index, self.weight * values, len(self.tasks))

    def average_by_task(self, values: Array) -> Array:
        return self.sum_by_task(values) / np.maximum(self.task_weights, 1e-300)

    def sum_rows_by_task(self, matrix: Matrix, factors: Array | float = 1.0) -> Array:
        """Return Σ weight · factor · row of `matrix` over each task."""
        layout = self.weight * factors, self.index, np.arange(len(self.index) + 1)
        return to_dense(sp.csc_array(layout, shape=(len(self.tasks), len(self.index))) @ matrix)

    def average_rows_by_task(self, matrix: Matrix) -> Array:
        return self.sum_rows_by_task(matrix) / np.maximum(self.task_weights, 1e-300)[:, None]

    def compute_grams(self, weight: Array) -> Array:
        """Return Σ weight · z zᵀ over each task, for a table that is not wide."""
        rows = stack_rows(Data(self.Z, weight, self.index))
        return compute_cross_products(rows, rows.y * rows.weight)


def compute_cross_products(rows: StackedRows, weight: Array, columns: Array | None = None) -> Array:
    """Return Σ weight · x cᵀ over each task's rows x, with c the same row of `columns`, by default x."""
    products = np.empty((*rows.shape, rows.shape[1] if columns is None else columns.shape[1]))
    for tasks, X, span in rows.stacks:
        right = X if columns is None else columns[span].reshape(*X.shape[:2], -1)
        products[tasks] = (X * weight[span].reshape(len(X), -1, 1)).mT @ right
    return products


def stack_rows(data: Data, compress: bool = False) -> StackedRows:
    """Group dense rows by task."""
    rows = group_rows(data, compress=compress)
    assert isinstance(rows, StackedRows)
    return rows
