"""Similar tasks: those whose models predict alike over the training rows of all tasks."""

from collections.abc import Iterable

import numpy as np
import scipy

from .._utils.display import Table
from .._utils.validation import Array, Label
from ..modeling.graphs.edges import Edges
from ..modeling.graphs.graph import UniformGraph
from ..optimization.solution import Solution
from .mixed_model.posterior import compute_mean_variances
from .preprocessing.columns import format_names
from .preprocessing.schema import TableSchema
from .summary import INTERCEPT

NEIGHBOUR_THRESHOLD = 0.6  # The distance between neighbours, as a fraction of that of a typical pair.
MAX_BATCH_ENTRIES = 2_000_000  # Of the pairs' covariances.


class EmptyEdges(Edges):
    """The edges of a model that has learned no graph."""

    def table(self) -> Table:
        return Table("No graph was learned. For the tasks that are most alike, call similar().", (), [])


def has_graph(solution: Solution) -> bool:
    """Return whether the graph has any effect, and differs between pairs."""
    return bool(solution.formulation.gamma) and not isinstance(solution.graph, UniformGraph)


def mask_terms(schema: TableSchema, intercept: bool, terms: Iterable[Label] | None) -> Array:
    """Return a mask of the standardized columns that `terms` names; of all, if it is None.

    Raises:
        ValueError: `terms` is empty, or has a name of neither a coefficient nor a column with coefficients.
    """
    mask = np.full(len(schema.names) + intercept, terms is None)
    if terms is None:
        return mask
    columns: dict[Label, list[int]] = {INTERCEPT: [len(mask) - 1]} if intercept else {}
    for index, (source, label) in enumerate(zip(schema.columns[schema.sources].tolist(), schema.labels)):
        columns.setdefault(source, []).append(index)
        columns.setdefault(label, []).append(index)
    choices = f"the coefficients that differ between tasks are {format_names(list(columns))}"
    for term in [terms] if isinstance(terms, str) or not isinstance(terms, Iterable) else terms:
        if term not in columns:
            raise ValueError(f"terms names {term!r}, but {choices}")
        mask[columns[term]] = True
    if not mask.any():
        raise ValueError(f"terms is empty; {choices}")
    return mask


def embed_tasks(B: Array, moments: Array) -> Array:
    """Return a point per task. A distance is the root mean square difference between two tasks' scores."""
    root = _compute_root(moments)
    centred = B - B.mean(axis=1, keepdims=True)
    return np.hstack(centred * root if root.ndim == 1 else centred @ root)


def find_nearest_pairs(points: Array, tasks: Array, k: int) -> tuple[Array, Array, Array]:
    """Return (task, other, distance) for the k nearest points to each of `tasks`, the nearest first."""
    from sklearn.neighbors import NearestNeighbors  # Deferred: prediction does not need it.

    k = min(k, len(points) - 1)
    if not k:
        return tasks[:0], tasks[:0], np.empty(0)
    others = NearestNeighbors(n_neighbors=k + 1).fit(points).kneighbors(points[tasks], return_distance=False)
    distances = np.array([np.linalg.norm(points[tasks] - points[column], axis=1) for column in others.T]).T
    # Among equal points, a task need not be its own nearest.
    order = np.lexsort((distances, others == tasks[:, None]))[:, :k]
    others, distances = (np.take_along_axis(values, order, 1).ravel() for values in (others, distances))
    return tasks.repeat(k), others, distances


def compute_support(points: Array, covariances: Array, moments: Array, first: Array, second: Array) -> Array:
    """Return the probability that each pair are neighbours, given the errors of their coefficients.

    A squared distance is a quadratic form in normal errors, approximated by the gamma distribution with its
    mean and variance (Satterthwaite 1946).
    """
    root = _compute_root(moments)
    errors = np.sum([compute_mean_variances(stack, moments) for stack in covariances], axis=0)
    typical = 2 * (np.sum(points**2) / max(len(points) - 1, 1) + np.mean(errors))
    mean = errors[first] + errors[second] + 1e-300
    variance = np.full(len(first), 1e-300)
    batch_size = 1 + MAX_BATCH_ENTRIES // covariances[0, 0].size
    for stack, block in zip(covariances, np.hsplit(points, len(covariances))):
        stack = stack * moments if root.ndim == 1 else root.T @ stack @ root
        for start in range(0, len(first), batch_size):
            batch = slice(start, start + batch_size)
            C = stack[first[batch]] + stack[second[batch]]
            differences = block[first[batch]] - block[second[batch]]
            products = C * differences if root.ndim == 1 else np.matvec(C, differences)
            mean[batch] += np.vecdot(differences, differences)
            variance[batch] += 2 * (C**2).reshape(len(C), -1).sum(axis=1) + 4 * np.vecdot(
                differences, products
            )
    shape = np.minimum(mean**2 / np.maximum(variance, 1e-300), 1e12)
    return scipy.special.gammainc(shape, shape * NEIGHBOUR_THRESHOLD**2 * typical / mean)


def _compute_root(moments: Array) -> Array:
    if moments.ndim == 1:
        return np.sqrt(moments)
    values, vectors = np.linalg.eigh(moments)
    return vectors * np.sqrt(np.maximum(values, 0))
