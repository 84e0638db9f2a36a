"""The bounds that the built-in terms on L impose on edge weights and degrees."""

from functools import cached_property

import numpy as np

from ..._utils.validation import Array
from ...errors import InfeasibleError

BOUND_TOLERANCE = 1e-12  # Relative. Bounds that conflict by less differ only by rounding.


class GraphBounds:
    """Bounds on every edge and on listed pairs; bounds, a total and a barrier for the degrees."""

    def __init__(self, n: int) -> None:
        self.n = n
        self.lower = 0.0
        self.upper = np.inf
        self.pairs: dict[tuple[int, int], tuple[float, float]] = {}
        self.min_degree = np.full(n, -np.inf)
        self.max_degree = np.full(n, np.inf)
        self.limits_degrees = False
        self.total: float | None = None
        self.barrier = 0.0  # a, in −a Σ log degree
        self.known_feasible = False

    def limit_edges(self, lower: float, upper: float) -> None:
        self.lower = max(self.lower, lower)
        self.upper = min(self.upper, upper)

    def limit_pairs(self, first: Array, second: Array, lower: float, upper: float) -> None:
        for pair in zip(first.tolist(), second.tolist()):
            low, high = self.pairs.get(pair, (0.0, np.inf))
            self.pairs[pair] = max(low, lower), min(high, upper)

    def limit_degrees(self, lower: Array, upper: Array) -> None:
        self.min_degree = np.maximum(self.min_degree, lower)
        self.max_degree = np.minimum(self.max_degree, upper)
        self.limits_degrees = True

    def fix_total(self, total: float) -> None:
        if self.total not in (None, total):
            raise make_infeasible_error(f"the degrees must sum to both {self.total:g} and {total:g}")
        self.total = total
        self.limits_degrees = True

    @property
    def can_force_edges(self) -> bool:
        """Whether the degree terms can require an edge regardless of its cost."""
        return bool(self.barrier or self.total or (self.min_degree > 0).any())

    @property
    def limits_edges(self) -> bool:
        return bool(self.pairs) or self.lower > 0 or self.upper < np.inf

    @cached_property
    def _pair_arrays(self) -> tuple[Array, Array, Array, Array]:
        """The endpoints and the bounds of `pairs`, with each pair in both directions."""
        endpoints = np.array(list(self.pairs), dtype=np.intp).reshape(-1, 2)
        lower, upper = np.tile(np.array(list(self.pairs.values())).reshape(-1, 2).T, 2)
        first, second = np.concatenate([endpoints, endpoints[:, ::-1]]).T
        return first, second, np.maximum(lower, self.lower), np.minimum(upper, self.upper)

    def find_listed_tasks(self, rows: Array) -> Array:
        """Return the tasks that are in `pairs` with one of `rows`."""
        first, second, _, _ = self._pair_arrays
        return second[np.isin(first, rows)] if self.pairs else second

    def get_block(self, rows: Array, columns: Array) -> tuple[Array | float, Array | float]:
        """Return the lower and upper bounds of the edges from `rows` to `columns`, as scalars if uniform."""
        if not self.pairs:
            return self.lower, self.upper
        first, second, pair_lower, pair_upper = self._pair_arrays
        row_index, column_index = np.full((2, self.n), -1)
        row_index[rows] = np.arange(len(rows))
        column_index[columns] = np.arange(len(columns))
        inside = (row_index[first] >= 0) & (column_index[second] >= 0)
        entries = row_index[first[inside]], column_index[second[inside]]
        lower, upper = (np.full((len(rows), len(columns)), bound) for bound in (self.lower, self.upper))
        lower[entries] = pair_lower[inside]
        upper[entries] = pair_upper[inside]
        return lower, upper

    def check(self, tasks: Array) -> None:
        """Raise `InfeasibleError` if the bounds of one edge, of one task or of the total degree conflict."""
        first, second, lower, upper = self._pair_arrays
        labels = tasks.tolist()
        if self.lower > self.upper and self.n > 1:
            raise make_infeasible_error(
                f"every edge weight must be at least {self.lower:g} and at most {self.upper:g}"
            )
        if (lower > upper).any():
            k = np.argmax(lower > upper)
            edge = labels[first[k]], labels[second[k]]
            raise make_infeasible_error(
                f"the weight of edge {edge} must be at least {lower[k]:g} and at most {upper[k]:g}"
            )
        unlisted_counts = self.n - 1 - np.bincount(first, minlength=self.n)
        lower_sums = np.bincount(first, lower, self.n) + unlisted_counts * self.lower
        upper_sums = np.bincount(first, upper, self.n) + unlisted_counts * np.where(
            unlisted_counts, self.upper, 0
        )
        minima = np.maximum(lower_sums, self.min_degree)
        maxima = np.minimum(upper_sums, self.max_degree)
        if self.barrier and maxima.min() <= 0:
            k = maxima.argmin()
            raise make_infeasible_error(
                f"LogDegree needs an edge at the task {labels[k]!r}, which can have none"
            )
        if self.total and not minima.sum() * (1 - BOUND_TOLERANCE) <= self.total <= maxima.sum() * (
            1 + BOUND_TOLERANCE
        ):
            raise make_infeasible_error(
                f"the degrees must sum to {self.total:g}, outside [{minima.sum():g}, {maxima.sum():g}]"
            )
        conflicts = minima > maxima * (1 + BOUND_TOLERANCE)
        if conflicts.any():
            k = conflicts.argmax()
            raise make_infeasible_error(
                f"the degree of task {labels[k]!r} must be at least {minima[k]:g} and at most {maxima[k]:g}"
            )
        # If one degree is feasible for all tasks, a graph with equal edge weights satisfies every bound.
        common_degree = self.total / self.n if self.total else maxima.min()
        self.known_feasible = not self.pairs and bool(minima.max() <= common_degree <= maxima.min())


def make_infeasible_error(cause: str) -> InfeasibleError:
    return InfeasibleError(f"the constraints are contradictory (infeasible): {cause}")
