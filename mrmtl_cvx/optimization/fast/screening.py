"""Find the pairs of tasks that can have an edge, without examining most pairs.

A pair that no prior or bound lists has an edge only if ‖p_i − p_j‖² < t_i + t_j, with thresholds
t = (u + base)/2. As in a Verlet list (Verlet 1967), pairs are screened with a margin at anchor points a, so
that the list stays complete under small displacements m = ‖p − a‖. For any ε > 0, an edge implies

    ‖a_i − a_j‖² < c_i + c_j,    if each task's cutoff satisfies c ≥ (1 + ε) t + 2 (1 + 1/ε) m².

Only the tasks that violate this condition are screened again.
"""

from collections.abc import Iterator
from copy import copy
from typing import Literal

import numpy as np

from ..._utils.memory import check_memory
from ..._utils.validation import Array
from ...modeling.graphs.graph import UniformGraph, restore_order
from .threshold import Target

TILE_SIZE = 64  # Tasks per strip. Smaller tiles have fewer candidates, but more interpreter overhead.
BOX_SIZE = 16  # Tasks per bounding box.
MAX_AXES = 6  # Principal axes for sorting and for bounding boxes. Further axes seldom separate tasks.
EPSILON = 0.06  # The ε above. Larger values lengthen the list by more than they save in screening.
MARGIN = 0.12  # Relative to t, with the same trade-off.
STALE_THRESHOLD = 0.4  # An update also screens the tasks with less than this fraction of their margin left.
MAX_STALE_FRACTION = 0.25  # With more stale tasks, a new list is faster to build and shorter.
MAX_GROWTH = 1.3  # A list that has grown by this factor is rebuilt.
DENSITY_THRESHOLD = 0.15  # If a smaller fraction of strip entries are candidates, a pair list is faster.
MAX_PAIRS = 15_000_000  # About 700 MB with temporary arrays. Strips need almost no memory.
DENSITY_SAMPLE_SIZE = 12  # Strips that suffice to estimate the density.
AXES_SAMPLE_SIZE = 256  # Tasks that suffice to estimate the principal axes.
CHUNK_SIZE = 131_072  # Entries of a product that fit in the CPU cache.


class Screen:
    """A spatial `order` of the tasks, and the candidate pairs. All indices refer to that order.

    Tasks are grouped `height` at a time. Group g has the sorted candidates
    `columns[starts[g] : starts[g + 1]]`, and `keys` holds g × n + column for each. A tile's candidates are
    its tasks, then later ones. In a sparse graph a group is one task, with only later candidates.
    """

    def __init__(self, target: Target, u: Array) -> None:
        n = len(u)
        self.axes, self.order = sort_spatially(target.points)
        self.anchors = target.points[self.order]
        self.cutoffs = _compute_cutoffs(self._compute_thresholds(target, u))
        boxes = _Boxes(self)
        tiles = np.split(np.arange(n), range(TILE_SIZE, n, TILE_SIZE))
        is_uniform = isinstance(target.base, UniformGraph) and not target.bounds.limits_edges
        pair_count, density = _estimate_density(boxes, tiles)
        self.is_dense = density > DENSITY_THRESHOLD
        if is_uniform and not self.is_dense and pair_count <= MAX_PAIRS:
            self.height = 1
            keys = [_find_pair_keys(boxes, rows, int(rows[0])) for rows in tiles]
        else:
            self.height = TILE_SIZE
            keys = list(self._iterate_strip_keys(target, boxes, tiles))
        self._set_keys(np.concatenate(keys))
        self.max_key_count = MAX_GROWTH * len(self.keys)

    def update_candidates(self, target: Target, u: Array) -> Screen:
        """Return a screen that contains every edge of the target's graph at u. `self` is not modified."""
        points = target.points.take(self.order, axis=0)
        displacements = points - self.anchors
        thresholds = self._compute_thresholds(target, u)
        slack = self.cutoffs - (1 + EPSILON) * thresholds
        magnitudes = np.abs(thresholds)
        if slack.sum() > 2 * MARGIN * magnitudes.sum() or len(self.keys) > self.max_key_count:
            return Screen(target, u)
        slack -= 2 * (1 + 1 / EPSILON) * np.einsum("ij,ij->i", displacements, displacements)
        if slack.min() >= 0:
            return self
        is_stale = slack < STALE_THRESHOLD * MARGIN * magnitudes
        stale = np.flatnonzero(is_stale)
        if len(stale) > MAX_STALE_FRACTION * len(u):
            return Screen(target, u)
        screen = copy(self)
        screen.anchors = np.where(is_stale[:, None], points, self.anchors)
        screen.cutoffs = np.where(is_stale, _compute_cutoffs(thresholds), self.cutoffs)
        boxes = _Boxes(screen)
        old_keys = self.keys
        if self.height == 1:
            old_keys = old_keys[~(is_stale.take(self.columns) | is_stale.repeat(np.diff(self.starts)))]
            groups = np.split(stale, range(BOX_SIZE, len(stale), BOX_SIZE))
            new_keys = [_find_pair_keys(boxes, rows, 0) for rows in groups]
        else:  # No key is removed, since a tile's other tasks may still need the column.
            groups = np.split(stale, np.flatnonzero(np.diff(stale // TILE_SIZE)) + 1)
            new_keys = [_find_tile_keys(boxes, rows) for rows in groups]
        keys = np.concatenate([old_keys, np.sort(np.concatenate(new_keys))])
        screen._set_keys(_sort_unique(keys, "stable"))
        return screen

    def _compute_thresholds(self, target: Target, u: Array) -> Array:
        return (u[self.order] + target.base.background) / 2

    def _iterate_strip_keys(self, target: Target, boxes: _Boxes, tiles: list[Array]) -> Iterator[Array]:
        """Yield each tile's keys: the close tasks, and those that the prior or the bounds list."""
        n = boxes.n
        sorted_index = restore_order(np.arange(n), self.order)
        key_count = 0
        for tile, rows in enumerate(tiles):
            candidates = [rows, *boxes.iterate_close_columns(rows, rows[0])]
            for source in (target.base, target.bounds):
                candidates.append(sorted_index[source.find_listed_tasks(self.order[rows])])
            if target.bounds.lower > 0:
                candidates.append(np.arange(rows[0], n))
            columns = _sort_unique(np.concatenate(candidates))
            columns = columns[columns >= rows[0]]
            key_count += len(columns)
            check_memory(32.0 * key_count, f"a graph of over {key_count * TILE_SIZE:,} edges", "lower gamma0")
            yield tile * n + columns

    def _set_keys(self, keys: Array) -> None:
        n = len(self.order)
        group_offsets = n * np.arange(-(-n // self.height) + 1)
        self.keys = keys
        self.starts = keys.searchsorted(group_offsets)
        self.columns = keys - group_offsets[:-1].repeat(np.diff(self.starts))


def _find_pair_keys(boxes: _Boxes, rows: Array, start: int) -> Array:
    """Return i × n + j for the close pairs i < j between `rows` and the tasks from `start` on."""
    keys = [rows[:0]]
    for columns, is_close in boxes.iterate_close_blocks(rows, start):
        i, j = np.divmod(np.flatnonzero(is_close), len(columns))
        i = rows[i]
        j = columns[j]
        keys.append((np.minimum(i, j) * boxes.n + np.maximum(i, j))[i != j])
    return _sort_unique(np.concatenate(keys))


def _find_tile_keys(boxes: _Boxes, rows: Array) -> Array:
    """Return tile × n + column for every strip entry that `rows`, which lie in one tile, require."""
    tile = rows[0] // TILE_SIZE
    close = np.concatenate([rows, *boxes.iterate_close_columns(rows, 0)])
    is_earlier = close < tile * TILE_SIZE
    earlier_tiles = _sort_unique(close[is_earlier] // TILE_SIZE)
    return np.r_[(earlier_tiles[:, None] * boxes.n + rows).ravel(), tile * boxes.n + close[~is_earlier]]


def _estimate_density(boxes: _Boxes, tiles: list[Array]) -> tuple[float, float]:
    """Estimate the number of close pairs, and the fraction of strip entries that they fill."""
    sample = tiles[:: 1 + len(tiles) // DENSITY_SAMPLE_SIZE]
    pair_count = entry_count = 0.0
    for rows in sample:
        for _, is_close in boxes.iterate_close_blocks(rows, 0):
            pair_count += float(np.count_nonzero(is_close))
            entry_count += float(len(rows) * np.count_nonzero(is_close.any(axis=0)))
    return pair_count / len(sample) * len(tiles) / 2, pair_count / max(entry_count, 1)


class _Boxes:
    """The anchors of a screen in bounding boxes, in float32 if the margin covers its rounding error."""

    def __init__(self, screen: Screen) -> None:
        self.n, d = screen.anchors.shape
        norms = np.einsum("ij,ij->i", screen.anchors, screen.anchors)
        scale = max(norms.max(), np.abs(screen.cutoffs).max()) or 1.0
        padded = np.arange(-(-self.n // BOX_SIZE) * BOX_SIZE).clip(max=self.n - 1)
        anchors = screen.anchors[padded] / np.sqrt(scale)
        norms = norms[padded] / scale
        self.cutoffs = screen.cutoffs[padded] / scale
        rounding = 2 * (d + 4) * (norms + np.abs(self.cutoffs))
        fits_float32 = np.finfo(np.float32).eps * rounding.sum() <= MARGIN * np.abs(self.cutoffs).sum()
        self.dtype: type[np.floating] = np.float32 if fits_float32 else np.float64
        self.cutoffs += np.finfo(self.dtype).eps * rounding
        ones = np.ones(len(padded))
        offsets = self.cutoffs - norms
        # left_i · right_j = c_i + c_j − ‖a_i − a_j‖²
        self.left: Array = np.column_stack([offsets, ones, 2 * anchors]).astype(self.dtype)
        self.right = np.column_stack([ones, offsets, anchors]).astype(self.dtype).reshape(-1, BOX_SIZE, d + 2)
        self.projected = (screen.axes @ anchors.T).astype(self.dtype)
        boxed = self.projected.reshape(len(self.projected), -1, BOX_SIZE)
        self.lower = boxed.min(axis=2)
        self.upper = boxed.max(axis=2)
        self.box_cutoffs = self.cutoffs.reshape(-1, BOX_SIZE).max(axis=1)

    def iterate_close_blocks(self, rows: Array, start: int) -> Iterator[tuple[Array, Array]]:
        """Yield (columns, mask) blocks that cover all close pairs of `rows` with tasks from `start` on."""
        points = self.projected[:, rows]
        first = start // BOX_SIZE
        gaps = np.maximum(
            self.lower[:, first:] - points.max(axis=1, keepdims=True),
            points.min(axis=1, keepdims=True) - self.upper[:, first:],
        )
        np.maximum(gaps, 0, out=gaps)
        cutoffs = self.box_cutoffs[first:] + self.cutoffs[rows].max()
        close_boxes = first + np.flatnonzero(np.einsum("ab,ab->b", gaps, gaps) < cutoffs)
        left = self.left[rows]
        step = CHUNK_SIZE // (len(rows) * BOX_SIZE)
        for begin in range(0, len(close_boxes), step):
            boxes = close_boxes[begin : begin + step]
            columns = (BOX_SIZE * boxes[:, None] + np.arange(BOX_SIZE)).ravel().clip(max=self.n - 1)
            yield columns, left @ self.right.take(boxes, axis=0).reshape(len(columns), -1).T > 0

    def iterate_close_columns(self, rows: Array, start: int) -> Iterator[Array]:
        """Yield the tasks from `start` on that are close to any of `rows`."""
        for columns, is_close in self.iterate_close_blocks(rows, start):
            yield columns.compress(is_close.view(np.uint8).max(axis=0))  # Several times faster than `any`.


def sort_spatially(points: Array) -> tuple[Array, Array]:
    """Return the principal axes, and the order of the points in a k-d tree along them."""
    from scipy.spatial import cKDTree

    sample = points[:: 1 + len(points) // AXES_SAMPLE_SIZE]
    axes = np.linalg.svd(sample, full_matrices=False).Vh[:MAX_AXES]
    return axes, cKDTree(points @ axes.T, leafsize=BOX_SIZE // 2).indices


def _compute_cutoffs(thresholds: Array) -> Array:
    magnitudes = np.abs(thresholds)
    return (1 + EPSILON) * thresholds + MARGIN * (magnitudes + magnitudes.mean()) / 2


def _sort_unique(values: Array, kind: Literal["stable"] | None = None) -> Array:
    """Like `np.unique`, but several times faster. A stable sort is faster on a few sorted runs."""
    values = np.sort(values, kind=kind)
    is_first = np.ones(len(values), dtype=bool)
    is_first[1:] = values[1:] != values[:-1]
    return values[is_first]
