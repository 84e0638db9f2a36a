"""The units of the targets, and the likelihood that approximates a loss."""

import numpy as np

from ..._utils.validation import Array
from ...modeling.terms.losses import Gamma, Logistic, Loss, SmoothLoss, Squared, Tweedie
from ..mixed_model.variances import estimate_task_variances
from ..preprocessing.offsets import compute_typical_offset
from ..preprocessing.training_data import TrainingData
from .smoothing import with_derivatives

MAX_ABSOLUTE_SCORE = 30.0  # Beyond it, a row's information would round to zero.


class TargetScaler:
    """The standardization of the targets for the mixed model.

    Attributes:
        family: the loss that the mixed model minimizes.
        is_robust: whether it must resist outliers, so that least squares does not undo a robust loss.
        data: the training data, winsorized if `is_robust`.
        shift, scale: each task's origin and unit.
        separation: the standard deviation of all targets, divided by that within a task.
        dispersion: the unit of a loss with a link.
    """

    def __init__(self, data: TrainingData, loss: Loss, scale_tasks: bool) -> None:
        self.loss = loss
        self.family = get_family(loss)
        self.is_robust = self.family.least_squares and not loss.least_squares
        self.data = data.winsorized if self.is_robust else data
        self.shift = np.zeros(len(data.tasks))
        self.scale = np.ones(len(data.tasks))
        self.separation = self.dispersion = 1.0
        if self.family.least_squares:
            self.shift, self.scale, self.separation = _estimate_units(self.data, scale_tasks)
        elif data.scaler.intercept:
            self.shift -= compute_typical_offset(data.offset, data.row_fractions, loss)
            if not loss.categorical:
                level, self.dispersion = _estimate_level_and_dispersion(self.family, data)
                self.shift += level

    def standardize_targets(self, data: TrainingData) -> tuple[Array, Array | None]:
        """Return the targets and the offsets of `data`, whose rows may be compressed."""
        if not self.family.least_squares:
            return data.Y, self.shift[data.index] + data.offset
        return (data.Y - data.offset - self.shift[data.index] * data.Z[:, -1]) / self.scale[data.index], None

    def compute_precision(self, noise: Array | float = 1.0) -> Array:
        """Return the row weight per task that makes the loss −2 log likelihood, as ‖v‖² is −2 log prior."""
        if self.family.least_squares:
            return 1 / compute_error_cost(self.loss, self.shift, self.scale * np.sqrt(noise))
        return 2 / (noise * self.dispersion * self.scale)


def get_family(loss: Loss) -> SmoothLoss:
    """Return the negative log likelihood for the same kind of target as `loss`."""
    family = Logistic() if loss.binary else with_derivatives(loss) if loss.has_link else Squared()
    assert isinstance(family, SmoothLoss)
    return family


def compute_information(family: SmoothLoss, z: Array) -> Array:
    """Return the Fisher information of rows with the scores z, at a dispersion of 1."""
    if family.least_squares:
        return np.ones_like(z)
    return family.compute_information(z.clip(-MAX_ABSOLUTE_SCORE, MAX_ABSOLUTE_SCORE)) + 1e-300


def compute_pearson_residuals(family: SmoothLoss, y: Array, z: Array) -> Array:
    if family.least_squares:
        return y - z
    z = z.clip(-MAX_ABSOLUTE_SCORE, MAX_ABSOLUTE_SCORE)
    return -family.slope(y, z) / np.sqrt(compute_information(family, z))


def compute_error_cost(loss: Loss, y: Array, error: Array) -> Array:
    """Return the mean loss of the scores y ± error, or error² where that loss is not positive."""
    if loss.least_squares:
        return loss.value(0 * error, error)
    with np.errstate(all="ignore"):
        cost = (loss.value(y, y + error) + loss.value(y, y - error)) / 2 - loss.value(y, y)
    return np.where(np.isfinite(cost) & (cost > 0), cost, error**2)


def _estimate_level_and_dispersion(family: SmoothLoss, data: TrainingData) -> tuple[float, float]:
    """Return the score that predicts the mean target, and the unit of the loss.

    That unit is 1 for counts and for outcomes of 0 or 1. Small rates are counts of a smaller unit.
    Amounts have no natural unit, so theirs is the dispersion around the mean.
    """
    y = data.Y[0]
    observed = y[data.weight > 0]
    variation = (data.row_fractions @ (y > observed.min())) * (data.row_fractions @ (y < observed.max()))
    mean = data.Y @ data.row_fractions
    level = family.apply_link(mean)
    if isinstance(family, Gamma | Tweedie) and variation:
        return float(level[0]), float(data.row_fractions @ compute_pearson_residuals(family, y, level) ** 2)
    return float(level[0]), min(
        1.0, float(family.curvature(mean, level)[0] / variation)
    ) if variation else 1.0


def _estimate_units(data: TrainingData, scale_tasks: bool) -> tuple[Array, Array, float]:
    """Return the `shift`, `scale` and `separation` of a `TargetScaler`."""
    y = data.Y[0] - data.offset
    intercept = data.scaler.intercept
    first = y[np.argmax(data.weight > 0)]
    mean = first + data.row_fractions @ (y - first) if intercept else 0.0
    task_means = mean + intercept * data.average_by_task(y - mean)
    total = data.row_fractions @ (y - mean) ** 2
    if total <= 1e-28 * mean**2:
        total = mean**2 or 1.0
    squares = data.sum_by_task((y - task_means[data.index]) ** 2)
    dof = np.maximum(data.sample_sizes - intercept, 0)
    within = max((squares.sum() + 1e-4 * total) / (dof.sum() + 1e-4), 1e-6 * total)
    if scale_tasks and squares.any():
        return task_means, np.sqrt(np.maximum(estimate_task_variances(squares, dof), 1e-16 * within)), 1.0
    return np.full(len(dof), mean), np.full(len(dof), np.sqrt(within)), float(np.sqrt(total / within))
