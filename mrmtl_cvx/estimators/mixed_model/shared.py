"""The effects of the columns that have one coefficient for all tasks."""

from dataclasses import dataclass

from ..._utils.validation import Array, Matrix


@dataclass(frozen=True, eq=False, repr=False)
class SharedEffects:
    """Estimates in the user's units. Each array is (outputs, shared columns), except `constant`.

    Attributes:
        values: the coefficients.
        constant: (outputs,), which centres the scores of the training rows.
        variances: the posterior variance of each coefficient.
        prior_variances: its prior variance. Within a category, that is the variance between levels.
    """

    values: Array
    constant: Array
    variances: Array
    prior_variances: Array

    def compute_scores(self, matrix: Matrix) -> Array:
        """Return the (outputs, rows) contribution of the encoded shared columns `matrix` to the scores."""
        return (matrix @ self.values.T + self.constant).T
