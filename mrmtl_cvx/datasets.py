"""Synthetic tasks whose weights lie on curves, as in the paper's section 4.1."""

from dataclasses import dataclass

import numpy as np

from ._utils.validation import Array, validate_float, validate_integer


@dataclass(frozen=True)
class Tasks:
    """Training rows, test rows, and the true weights that generated both.

    Attributes:
        X: the training features, (rows, features).
        y, task: each training row's target and task index, (rows,).
        X_test, y_test, task_test: the same for the test rows.
        weights: the true W, (tasks, features).
    """

    X: Array
    y: Array
    task: Array
    X_test: Array
    y_test: Array
    task_test: Array
    weights: Array


def make_curves(
    n_tasks: int = 20,
    n_features: int = 30,
    n_rows: int = 30,
    *,
    n_test_rows: int = 500,
    n_curves: int = 2,
    noise: float = 1.0,
    random_state: int | None = 0,
) -> Tasks:
    """Generate regression tasks in clusters, each on a curve in a three-dimensional subspace.

    Features are standard normal. For a given seed, the weights and test rows do not depend on `n_rows`.

    Args:
        n_tasks: the number of tasks, which are split evenly and in order among the curves.
        n_features: the number of features, at least 3.
        n_rows, n_test_rows: the numbers of training and test rows per task.
        n_curves: the number of clusters.
        noise: the standard deviation of the normal noise in the targets.
        random_state: the seed.

    Returns:
        The rows and the true weights, as `Tasks`.

    Raises:
        TypeError: if a count is not an integer.
        ValueError: if a count is too small, or `noise` is negative.
    """
    validate_integer("n_tasks", n_tasks)
    validate_integer("n_features", n_features, 3)
    validate_integer("n_rows", n_rows)
    validate_integer("n_test_rows", n_test_rows, 0)
    validate_integer("n_curves", n_curves)
    noise = validate_float("noise", noise, zero=True)
    rng = np.random.default_rng(random_state)
    curves = []
    for members in np.array_split(range(n_tasks), n_curves):
        angle = np.linspace(-np.pi / 2, np.pi / 2, len(members))
        arc = np.c_[np.sin(angle), np.cos(angle), np.sin(2 * angle) / 4]
        basis = np.linalg.qr(rng.standard_normal((n_features, 3))).Q
        curves.append(2 * arc @ basis.T + rng.normal(0, 3 / np.sqrt(n_features), n_features))
    weights = np.concatenate(curves)

    def draw_rows(rows_per_task: int) -> tuple[Array, Array, Array]:
        task = np.arange(n_tasks).repeat(rows_per_task)
        X = rng.standard_normal((len(task), n_features))
        y = (X * weights[task]).sum(axis=1) + rng.normal(0, noise, len(task))
        return X, y, task

    test_rows = draw_rows(n_test_rows)
    return Tasks(*draw_rows(n_rows), *test_rows, weights)
