"""A graph's edges, identified by task label."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._utils.display import Table, Tabular
from ..._utils.validation import Array, Label, find_task_indices, validate_integer
from .graph import Graph


class Edge(NamedTuple):
    """Two task labels and the weight of the edge between them."""

    first: Label
    second: Label
    weight: float


class Edges(Tabular):
    """A sequence of `Edge`, with each edge of a graph once.

    Iteration generates the edges lazily, so it needs little memory. Indexing stores them all.

    Args:
        graph: the graph.
        tasks: the label of each node, of shape (tasks,).
    """

    def __init__(self, graph: Graph, tasks: Array) -> None:
        self.graph = graph
        self.tasks = tasks

    def __len__(self) -> int:
        return self.graph.n_edges

    def __iter__(self) -> Iterator[Edge]:
        for batch in self.graph.iterate_edge_batches():
            yield from self._label_edges(*batch)

    def __getitem__(self, index: int | slice) -> Edge | list[Edge]:
        return self._edge_list[index]

    @cached_property
    def _edge_list(self) -> list[Edge]:
        return list(self)

    def strongest(self, k: int = 10) -> list[Edge]:
        """Find the edges with the largest weights.

        Args:
            k: the maximum number of edges.

        Returns:
            Up to `k` edges, by decreasing weight.

        Raises:
            TypeError: `k` is not an integer.
            ValueError: `k` is negative.
        """
        validate_integer("k", k, minimum=0)
        top: list[Array] = [np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0)]  # first, second, weight
        for batch in self.graph.iterate_edge_batches():
            candidates = batch[2] > top[2][-1] if 0 < k == len(top[2]) else slice(None)
            top = [np.concatenate([column, new[candidates]]) for column, new in zip(top, batch)]
            order = np.argsort(-top[2], kind="stable")[:k]
            top = [column[order] for column in top]
        return list(self._label_edges(*top))

    def neighbours(self, task: Label) -> dict[Label, float]:
        """Find the tasks that have an edge with one task.

        Args:
            task: a task label.

        Returns:
            The edge weight for each neighbour's label, by decreasing weight.

        Raises:
            ValueError: `task` is not a task of this graph.
        """
        indicator = np.zeros((self.graph.n, 1))
        indicator[find_task_indices("neighbours", [task], self.tasks)] = 1
        weights = self.graph.multiply_adjacency(indicator)[:, 0]
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        return dict(zip(self.tasks[order].tolist(), weights[order].tolist()))

    def components(self) -> list[list[Label]]:
        """Return a list of task labels for each connected component, by decreasing size."""
        labels = self.graph.label_components()
        boundaries = np.cumsum(np.bincount(labels))[:-1]
        members = np.split(self.tasks[np.argsort(labels, kind="stable")], boundaries)
        return sorted((group.tolist() for group in members), key=len, reverse=True)

    def table(self) -> Table:
        noun = "edge" if len(self) == 1 else "edges"
        title = f"{len(self):,} {noun} among {len(self.tasks):,} tasks"
        rows = [(str(first), str(second), f"{weight:.4g}") for first, second, weight in self.strongest()]
        if len(self) > len(rows):
            title += "; the strongest:"
        return Table(title, ("task", "task", "weight"), rows)

    def _label_edges(self, first: Array, second: Array, weight: Array) -> Iterator[Edge]:
        return map(Edge, self.tasks[first].tolist(), self.tasks[second].tolist(), weight.tolist())
