"""The multinomial likelihood of a narrow table, with the coefficients of all classes side by side."""

from collections.abc import Sequence

import numpy as np

from ..._utils.validation import Array
from ...modeling.terms.multinomial import Multinomial
from .likelihood import SCORE_MARGIN, Likelihood, NormalEquations

MAX_JOINT_WIDTH = 48  # Classes times columns. With more, conjugate gradients on a `Problem` are faster.
START_FRACTION = 0.6  # One-versus-rest scores differ up to twice as much as multinomial ones.


class MultinomialLikelihood:
    """Joins the one-versus-rest likelihoods of the classes, which have the same rows."""

    is_quadratic = False
    loss = Multinomial()

    def __init__(self, likelihoods: Sequence[Likelihood]) -> None:
        self.rows = likelihoods[0].rows
        self.index = likelihoods[0].index
        self.counts = likelihoods[0].counts
        self.is_observed = np.array([item.rows.y > 0 for item in likelihoods])
        self.offset = np.array([item.rows.offset for item in likelihoods])

    def linearize_loss(self, coefficients: Array | None, noise: Array) -> NormalEquations:
        """Return the equations of a Newton step from (tasks, classes × columns) coefficients or 0."""
        rows = self.rows
        class_count = len(self.offset)
        task_count, width = rows.shape
        z = self.offset
        if coefficients is not None:
            z = z + [rows.matvec(block) for block in np.hsplit(coefficients, class_count)]
        z = np.maximum(z, z.max(axis=0) - 2 * SCORE_MARGIN)
        probabilities = self.loss.inverse_link(z)
        z = z - self.offset
        targets = probabilities * (z - (probabilities * z).sum(axis=0) - 1) + self.is_observed
        moments = np.hstack([rows.rmatvec(rows.weight * target) for target in targets])
        grams = np.empty((task_count, class_count * width, class_count * width))
        for tasks, X, span in rows.stacks:
            # With the rows on the last axis, these products are several times faster.
            columns = np.multiply(X.mT, np.sqrt(rows.weight[span]).reshape(len(X), 1, -1), order="C")
            task_probabilities = probabilities[:, span].reshape(class_count, len(X), 1, -1).swapaxes(0, 1)
            factors = np.multiply(task_probabilities, columns[:, None], order="C")
            factors = factors.reshape(len(X), -1, X.shape[1])
            gram = -(factors @ factors.mT)
            diagonal_blocks = np.einsum("tkikj->tkij", gram.reshape(len(X), *(class_count, width) * 2))
            diagonal_blocks += (factors @ columns.mT).reshape(diagonal_blocks.shape)
            grams[tasks] = gram
        return NormalEquations(grams, moments, np.empty(0), rows.weight, targets)

    def measure_step(self, step: Array) -> Array:
        """Return how far a step in the coefficients moves the log odds of any two classes in each row."""
        return np.ptp([self.rows.matvec(block) for block in np.hsplit(step, len(self.offset))], axis=0)
