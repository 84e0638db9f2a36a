"""Argument checks, axes, projections and colours that the plots share."""

import numpy as np
from matplotlib.axes import Axes

from .._utils.validation import Array
from ..estimators.base import Estimator
from ..optimization.solution import Solution

type Fit = Solution | Estimator

FONT_SIZE = 8  # Points.
COMPONENT_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")  # C7 is grey.
ISOLATED_COLOUR = "0.6"
LEADER_LINE = {"arrowstyle": "-", "color": "0.7", "linewidth": 0.5}


def ensure_axes(ax: Axes | None, projection: str | None = None, size: tuple | None = None) -> Axes:
    """Return `ax`, or if it is None the axes of a new figure of `size` inches."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.figure(figsize=size, layout="constrained").add_subplot(projection=projection)


def get_solution(fit: object) -> Solution:
    """Return `fit` itself, or the solution of an estimator's leading member."""
    solution = getattr(fit, "solution_", fit)
    if not isinstance(solution, Solution):
        raise TypeError(f"fit must be a Solution or a fitted estimator, not this {type(fit).__name__}")
    return solution


def check_fitted(model: object) -> None:
    if not hasattr(model, "model_"):
        raise TypeError(f"model must be a fitted estimator, not this {type(model).__name__}")


def project_on_components(W: Array, reference: Array, count: int) -> tuple[Array, Array]:
    """Return W in the first `count` principal components of `reference`, and their fractions of variance."""
    mean = reference.mean(axis=0)
    _, singular_values, directions = np.linalg.svd(reference - mean, full_matrices=False)
    variances = singular_values**2
    # Components beyond the rank of `reference` are zero.
    selection = np.eye(len(variances), count)
    return (W - mean) @ (directions.T @ selection), variances @ selection / (variances.sum() or 1)


def compute_marker_area(task_count: int) -> float:
    return np.clip(400 / task_count**0.5, 2, 70)


def compute_line_width(task_count: int) -> float:
    return np.clip(8 / task_count**0.5, 0.3, 1.5)


def assign_colours(components: list[list], task_count: int) -> Array:
    """Return each task's colour, from the task indices of each connected component, the largest first."""
    colours = np.full(task_count, ISOLATED_COLOUR)
    for rank, indices in enumerate(components):
        if len(indices) > 1:
            colours[indices] = COMPONENT_COLOURS[rank % len(COMPONENT_COLOURS)]
    return colours


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def sample_indices(length: int, max_count: int) -> Array:
    """Return up to `max_count` evenly spaced indices below `length`."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int)
