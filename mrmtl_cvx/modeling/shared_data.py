"""Tasks that share one feature matrix, which is stored once."""

from functools import cached_property

import numpy as np

from .._utils.validation import Array, Label, Matrix, encode_labels
from .data import Data


class SharedData(Data):
    """A row for each observed cell of a (tasks, observations) grid, in row-major order.

    Args:
        features: the validated matrix, (observations, features).
        labels: a distinct label for each row of the grid.
        is_observed: the grid's Boolean mask.
        y, sample_weight, offset: one value for each observed cell.
    """

    def __init__(
        self,
        features: Matrix,
        labels: list[Label],
        is_observed: Array,
        y: Array,
        sample_weight: Array | None,
        offset: Array | None,
    ) -> None:
        self._X = features
        self.tasks, self.grid_tasks = encode_labels("tasks", np.fromiter(labels, object))
        self.lists_tasks = False
        self.is_observed = None if is_observed.all() else is_observed
        self.index = self.grid_tasks.repeat(np.count_nonzero(is_observed, axis=1))
        self.tasks.flags.writeable = self.index.flags.writeable = False
        self.shape = (len(self.index), features.shape[1])
        self._set_row_values(y, sample_weight, offset)

    @property
    def X(self) -> Matrix:
        return self._X[self._observations]

    @property
    def features(self) -> Matrix:
        return self._X

    def take_rows(self, rows: Array) -> Matrix:
        return self._X[self._observations[rows]]

    @cached_property
    def _observations(self) -> Array:
        return self._flatten_grid(np.arange(self._X.shape[0]))

    @cached_property
    def common_weight(self) -> Array | None:
        """Each observation's weight, if every task has all observations with the same weights."""
        if self.is_observed is not None:
            return None
        grid = self.weight.reshape(len(self.tasks), -1)
        return grid[0] if not any(grid.strides) or (grid == grid[0]).all() else None

    def matvec(self, W: Array) -> Array:
        return self._flatten_grid(W[self.grid_tasks] @ self._X.T)

    def rmatvec(self, values: Array, X: Matrix | None = None) -> Array:
        return self._order_by_task(self.build_grid(values) @ (self._X if X is None else X))

    def sum_by_task(self, values: Array | None = None) -> Array:
        if values is None:
            values = np.broadcast_to(1, len(self.index))
        return self._order_by_task(self.build_grid(values).sum(axis=1))

    def compute_squared_norms(self) -> Array:
        return self._flatten_grid(super().compute_squared_norms())

    def sum_feature_weights(self) -> Array:
        return self.build_grid(self.weight).sum(axis=0)

    def build_grid(self, values: Array) -> Array:
        """Return one value for each row as the grid, with zeros in the unobserved cells."""
        if self.is_observed is None:
            return values.reshape(len(self.tasks), -1)
        grid = np.zeros(self.is_observed.shape, values.dtype)
        grid[self.is_observed] = values
        return grid

    def _flatten_grid(self, grid: Array) -> Array:
        grid = np.broadcast_to(grid, (len(self.tasks), self._X.shape[0]))
        return grid.flatten() if self.is_observed is None else grid[self.is_observed]

    def _order_by_task(self, values: Array) -> Array:
        ordered = np.empty_like(values)
        ordered[self.grid_tasks] = values
        return ordered
