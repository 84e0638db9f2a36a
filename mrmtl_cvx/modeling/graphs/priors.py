"""Prior graphs L0, described by task labels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import numpy as np

from ..._utils.memory import check_memory
from ..._utils.validation import (
    Array,
    Label,
    MatrixLike,
    align_by_label,
    encode_labels,
    find_pair_indices,
    find_task_indices,
    find_task_order,
    validate_float,
    validate_matrix,
    validate_tuples,
)
from .graph import MatrixGraph, StoredGraph, UniformGraph, as_graph, extract_symmetric_off_diagonal


class Prior(ABC):
    """A specification of the prior graph.

    It is built and validated when a `Problem` is created, which raises the errors listed for each subclass.
    """

    @abstractmethod
    def graph(self, tasks: Array) -> StoredGraph:
        """Build the graph on `tasks`, the sorted labels of shape (tasks,), with its nodes in that order."""


@dataclass(frozen=True)
class Complete(Prior):
    """An edge between every pair of tasks. The default is the paper's L0 = nI − 11ᵀ.

    Args:
        weight: the weight of each edge.

    Raises:
        ValueError: `weight` is negative or not finite.
    """

    weight: float = 1.0

    def graph(self, tasks: Array) -> StoredGraph:
        return UniformGraph(len(tasks), validate_float("weight", self.weight, zero=True))


@dataclass(frozen=True)
class EdgeList(Prior):
    """The listed edges and no others.

    Args:
        edges: tuples (label, label), which have weight 1, or (label, label, weight).

    Raises:
        ValueError: an edge is malformed, is a loop, names an unknown task, or has a negative weight or
            two different weights.
    """

    edges: Iterable[tuple[Label, ...]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "edges", validate_tuples("EdgeList", self.edges, (2, 3)))

    def graph(self, tasks: Array) -> StoredGraph:
        weights: dict[tuple[int, int], float] = {}
        pairs = zip(*find_pair_indices("EdgeList", self.edges, tasks))
        for edge, pair in zip(self.edges, pairs):
            weight = validate_float(f"the weight of edge {edge[:2]}", edge[2] if edge[2:] else 1, zero=True)
            if weights.setdefault(pair, weight) != weight:
                raise ValueError(f"EdgeList gives the edge {edge[:2]} two different weights")
        first, second = np.array(list(weights), dtype=np.intp).reshape(-1, 2).T
        return MatrixGraph.from_edges(len(tasks), first, second, np.array(list(weights.values())))


@dataclass(frozen=True)
class Chain(Prior):
    """An edge from each task to the next.

    Args:
        order: task labels in the order of the chain. The default is all labels, sorted.
        weight: the weight of each edge.

    Raises:
        ValueError: `order` names an unknown task or one task twice in a row, or `weight` is negative.
    """

    order: Sequence[Label] | None = None
    weight: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", _make_copyable(self.order))

    def graph(self, tasks: Array) -> StoredGraph:
        order = list(tasks if self.order is None else self.order)
        find_task_indices("Chain", order, tasks)
        first, second = np.unique(find_pair_indices("Chain", pairwise(order), tasks), axis=1)
        weights = np.full(len(first), validate_float("weight", self.weight, zero=True))
        return MatrixGraph.from_edges(len(tasks), first, second, weights)


@dataclass(frozen=True, eq=False)
class Adjacency(Prior):
    """The graph of a matrix of edge weights.

    Args:
        matrix: (tasks, tasks), dense, sparse or a labelled data frame. Its diagonal is ignored.
        tasks: the label of each row. The default is the frame's labels, or else the sorted labels.

    Raises:
        ValueError: `matrix` has the wrong shape, is asymmetric or has a negative entry, or the labels do
            not name each task once.
    """

    matrix: MatrixLike
    tasks: Sequence[Label] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tasks", _make_copyable(self.tasks))

    def graph(self, tasks: Array) -> StoredGraph:
        order: slice | Array = slice(None)
        matrix = self.matrix
        if self.tasks is None:
            matrix = align_by_label("Adjacency", matrix, tasks, square=True)
        else:
            order = find_task_order("Adjacency", self.tasks, tasks)
        S = validate_matrix("Adjacency", matrix, (len(tasks), len(tasks)))[order][:, order]
        if S.min() < 0 or abs(S - S.T).max() > 1e-12 * S.max():
            raise ValueError("Adjacency must be a symmetric matrix of non-negative weights")
        return MatrixGraph(extract_symmetric_off_diagonal(S))


@dataclass(frozen=True)
class Clusters(Prior):
    """The clustered prior K = ε_B (M − U) + ε_W (I − M) of the paper's section 2.3.

    Args:
        assignment: the cluster label of each task label.
        within: ε_W, the penalty on variance within clusters.
        between: ε_B, the penalty on variance between clusters.

    Raises:
        ValueError: `assignment` does not name each task once, or `within ≥ between ≥ 0` does not hold.
        TooLargeError: the dense (tasks, tasks) matrix does not fit in memory.
    """

    assignment: Mapping[Label, Label]
    within: float = 1.0
    between: float = 0.0

    def graph(self, tasks: Array) -> StoredGraph:
        within = validate_float("within", self.within, zero=True)
        between = validate_float("between", self.between, zero=True)
        if within < between:
            raise ValueError(f"Clusters needs within ≥ between, not {self.within} and {self.between}")
        n = len(tasks)
        check_memory(24.0 * n**2, f"a Clusters prior on {n:,} tasks", "use EdgeList or Complete instead")
        cluster = encode_labels("Clusters", list(dict(self.assignment).values()))[1]
        cluster = cluster[find_task_order("Clusters", self.assignment.keys(), tasks)]
        M = (cluster[:, None] == cluster) / np.bincount(cluster)[cluster]
        S = (within - between) * M + between / n
        np.fill_diagonal(S, 0)
        return MatrixGraph(S)


def _make_copyable(labels: object) -> object:
    """Convert a dict view or an iterator to a list, because `Problem` deep-copies its prior."""
    return list(labels) if isinstance(labels, KeysView | ValuesView | Iterator) else labels


def build_prior_graph(prior: Prior | MatrixLike | None, tasks: Array) -> StoredGraph:
    """Build the graph on `tasks` from a `Prior`, a Laplacian matrix, or None for the complete graph."""
    if prior is None or isinstance(prior, Prior):
        return (prior or Complete()).graph(tasks)
    laplacian = align_by_label("prior", prior, tasks, square=True)
    return cast(StoredGraph, as_graph("prior", laplacian, len(tasks)))
