"""Features of the tasks, as basis functions for their mean and as a nearest-neighbour graph."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import scipy
import scipy.sparse as sp
from pandas.api.types import infer_dtype

from ..._utils.validation import Array, encode_labels
from ...modeling.graphs.priors import Adjacency
from .columns import as_numbers
from .labels import cast_labels
from .schema import infer_levels

NUMERIC_DTYPES = ("floating", "integer", "mixed-integer-float", "decimal")
NEIGHBOUR_COUNT = 8  # Few enough to follow a small category, and enough to average out noise.
MAX_LANDMARKS = 300  # More tasks to span the kernel's functions add time and little accuracy.
MAX_KERNEL_FUNCTIONS = 30


@dataclass(frozen=True)
class TaskFeatures:
    """One row per task.

    Attributes:
        basis: Φ, whose columns are category indicators, numbers, or a kernel's eigenfunctions.
        blocks: the block number of each column of Φ. The effects in a block share a prior.
        points: coordinates in which similar tasks are near.
    """

    tasks: Array
    basis: sp.csr_array
    blocks: Array
    points: sp.csr_array

    def select_tasks(self, tasks: Array) -> Self:
        """Return the rows with the labels `tasks`."""
        indices = {label: row for row, label in enumerate(self.tasks.tolist())}
        for label in tasks.tolist():
            if label not in indices:
                raise ValueError(
                    f"task_features has no row for the task {label!r}; its index must hold the labels"
                )
        rows = np.array([indices[label] for label in tasks.tolist()], dtype=np.intp)
        return replace(self, tasks=tasks, basis=self.basis[rows], points=self.points[rows])

    def find_neighbours(self, queries: TaskFeatures | None = None) -> sp.csr_array:
        """Return averaging weights over the nearest tasks of each query, by default of each task."""
        from sklearn.neighbors import NearestNeighbors  # Deferred: prediction does not need it.

        count = min(NEIGHBOUR_COUNT, len(self.tasks) - (queries is None))
        search = NearestNeighbors(n_neighbors=count).fit(self.points)
        return sp.csr_array(search.kneighbors_graph(queries and queries.points)) / count

    @cached_property
    def prior(self) -> Adjacency:
        """The nearest-neighbour graph, with the mean degree of the complete graph."""
        neighbours = self.find_neighbours()
        return Adjacency((neighbours + neighbours.T) * (len(self.tasks) - 1) / 2)


def index_by_task(table: pd.DataFrame, task_column: int | str | None) -> pd.DataFrame:
    """Convert a frame to pandas, and index it by its task column if it has one."""
    if not isinstance(table, pd.DataFrame):
        frame = nw.from_native(table, eager_only=True, pass_through=True)
        if not (isinstance(frame, nw.DataFrame) and task_column in frame.columns):
            raise TypeError(
                "task_features must be a DataFrame indexed by task label, or with the task column"
            )
        table = frame.to_pandas()
    return table.set_index(task_column) if isinstance(task_column, str) and task_column in table else table


def encode_task_features(table: pd.DataFrame, fitted_tasks: Array, impute: bool) -> TaskFeatures:
    """Encode a frame that is indexed by task label. Its labels take the type of `fitted_tasks`."""
    tasks, index = encode_labels("the index of task_features", table.index.tolist())
    tasks, cast_index = encode_labels("the index of task_features", cast_labels(tasks, fitted_tasks))
    if len(tasks) < len(table):
        label = tasks.tolist()[np.bincount(cast_index[index]).argmax()]
        raise ValueError(f"task_features has more than one row for the task {label!r}")
    numeric_columns = [np.empty((len(tasks), 0))]
    blocks = []
    for name, column in table.iloc[np.argsort(cast_index[index])].items():
        is_invalid = (column.isna() & (not impute)) | column.isin([np.inf, -np.inf])
        if is_invalid.any():
            label = tasks.tolist()[is_invalid.argmax()]
            raise ValueError(f"task_features has no usable {name!r} for the task {label!r}")
        if column.dtype.kind in "mM":
            column = pd.to_numeric(column).where(column.notna())
        elif column.dtype.kind not in "biuf" and infer_dtype(column) not in NUMERIC_DTYPES:
            column = column.astype("category")
        levels = infer_levels(column, np.ones(len(column)))
        if levels:
            blocks.append(_build_indicators(levels.encode_column(column) + 1))
        else:
            numeric_columns.append(_standardize_column(as_numbers(column)))
    X = np.hstack(numeric_columns)
    points = sp.hstack([sp.csr_array(X), *blocks], format="csr")
    blocks += [sp.csr_array(X / np.sqrt(max(X.shape[1], 1))), sp.csr_array(_compute_kernel_functions(X))]
    numbers = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    return TaskFeatures(
        tasks, sp.hstack(blocks, format="csr"), np.unique(numbers, return_inverse=True)[1], points
    )


def _standardize_column(values: Array) -> Array:
    """Return one column with missing values at its mean, or no column if it is constant."""
    observed = values[~np.isnan(values)]
    if len(np.unique(observed)) < 2:
        return np.empty((len(values), 0))
    centred = np.nan_to_num(values - observed.mean())
    return (centred / centred.std())[:, None]


def _build_indicators(codes: Array) -> sp.csr_array:
    """Return a column for each level that several tasks, but not all, have. Code 0 means no level."""
    sizes = np.bincount(codes)
    sizes[0] = 0
    indicators = sp.eye_array(len(sizes), format="csr")[codes]
    return indicators[:, np.flatnonzero((sizes > 1) & (sizes < len(codes)))]


def _compute_kernel_functions(X: Array) -> Array:
    """Return the leading principal components of a Gaussian kernel's features, by Nyström's method.

    The squared bandwidth is half the mean squared distance between the standardized rows.
    """
    if not X.size:
        return X
    step = 1 + len(X) // MAX_LANDMARKS
    kernel = np.exp(-scipy.spatial.distance.cdist(X, X[::step], "sqeuclidean") / X.shape[1])
    values, vectors = np.linalg.eigh(kernel[::step])
    is_significant = values > 1e-6 * values[-1]
    features = kernel @ (vectors[:, is_significant] / np.sqrt(values[is_significant]))
    U, singular_values, _ = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
    return (U * singular_values)[:, singular_values > 1e-3 * singular_values[0]][:, :MAX_KERNEL_FUNCTIONS]
