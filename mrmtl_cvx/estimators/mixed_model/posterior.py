"""The covariance of each task's coefficients, given its rows and how tasks differ.

A stack of covariances is (tasks, columns, columns), or for a wide table only the diagonals, (tasks, columns).
"""

import numpy as np

from ..._utils.validation import Array, Matrix
from ...modeling.data import compute_row_products

MAX_GATHERED_ENTRIES = 200_000  # Covariance entries per batch of rows, so that they stay in the cache.
VARIANCE_INFLATION = 0.3  # In standard errors of a variance; without it, simulated intervals were too narrow.
MAX_VARIANCE_INFLATION = 0.01  # Beyond the largest variance, in standardized units.
MEAN_FIELD_ITERATIONS = 8  # Reaches the fixed point within a few percent.


def compute_population_posterior(
    grams: Array, prior: Array, basis_factors: Array, centre_prior: Array
) -> tuple[Array, Array]:
    """Return the centre's covariance, and each task's prior covariance around the centre.

    The model is w_t = centre + d_t with d_t ~ N(0, basis_factors[t]² prior), and the rows have the
    information `grams` (Henderson 1975). An estimated variance may be too small by chance, so each is
    inflated by a part of its standard error.
    """
    identity = np.eye(len(prior))
    priors = basis_factors[:, None, None] ** 2 * prior
    information = grams @ np.linalg.inv(identity + priors @ grams)
    centre = np.linalg.solve(identity + centre_prior @ information.sum(axis=0), centre_prior)
    precision = (information.diagonal(axis1=1, axis2=2) ** 2).sum(axis=0) / 2
    limit = prior.diagonal().max() + MAX_VARIANCE_INFLATION
    inflation = np.minimum(VARIANCE_INFLATION / np.sqrt(precision + 1e-300), limit)
    # A direction that no row observes has no standard error, and keeps its variance.
    return centre, priors + np.diag(inflation * (precision > 0))


def compute_task_posteriors(grams: Array, priors: Array, centre: Array) -> Array:
    """Return each task's covariance, including the error of a centre with the covariance `centre`."""
    shrinkage = np.linalg.inv(np.eye(len(centre)) + priors @ grams)
    return shrinkage @ (priors + centre @ shrinkage.mT)


def compute_diagonal_posteriors(
    squares: Array, row_counts: Array, prior: Array, centre_prior: Array
) -> tuple[Array, Array]:
    """Return the variances of the tasks and of the centre, from the diagonals `squares` of the grams.

    To each feature, the others' errors are additional noise: the mean-field equations of Tanaka (2002).
    """
    noise = np.ones((len(squares), 1))
    for _ in range(MEAN_FIELD_ITERATIONS):
        shrinkage = 1 / (1 + prior * squares / noise)
        centre = centre_prior / (1 + centre_prior * (squares * shrinkage / noise).sum(axis=0))
        variances = shrinkage * (prior + centre * shrinkage)
        noise = 1 + ((squares * variances).sum(axis=1) / np.maximum(row_counts, 1e-300))[:, None]
    return variances, centre


def compute_typical_grams(
    moments: Array, prior: Array, counts: Array, precision: Array, intercept: bool
) -> Array:
    """Return the effective information of `counts` random rows per task, by the same mean-field equations.

    The rows have the second moments `moments` and each task's `precision`. A task's first row informs only
    its intercept.
    """
    level = np.outer(moments[-1], moments[-1]) / moments[-1, -1] if intercept else np.zeros_like(moments)
    contrasts = np.maximum(counts - 1, 0)
    signal = precision[:, None] * np.maximum(np.linalg.eigvals(prior @ (moments - level)).real, 0)
    noise = np.ones(len(counts))
    for _ in range(MEAN_FIELD_ITERATIONS):
        noise = 1 + (signal / (1 + signal * (contrasts / noise)[:, None])).sum(axis=1)
    grams = np.multiply.outer(counts, level) + np.multiply.outer(contrasts, moments - level)
    return scale_stack(grams, precision / noise)


def compute_row_variances(Z: Matrix, stack: Array, index: Array) -> Array:
    """Return zᵀ C z for each row z of Z, with C the covariance at its `index`."""
    if stack.ndim == 2:
        return compute_row_products(Z**2, stack, index)
    variances = np.empty(len(index))
    batch_size = 1 + MAX_GATHERED_ENTRIES // stack[0].size
    for start in range(0, len(index), batch_size):
        batch = slice(start, start + batch_size)
        variances[batch] = np.vecdot(Z[batch], np.matvec(stack[index[batch]], Z[batch]))
    return np.maximum(variances, 0)


def compute_mean_variances(stack: Array, moments: Array) -> Array:
    """Return, for each covariance C, the mean zᵀ C z over rows with the second moments `moments`."""
    return np.maximum(stack.reshape(len(stack), -1) @ moments.ravel(), 0)


def compute_covariance(rows: Array, diagonal: bool) -> Array:
    centred = (rows - rows.mean(axis=0)) / np.sqrt(max(len(rows) - 1, 1))
    return (centred**2).sum(axis=0) if diagonal else centred.T @ centred


def scale_stack(stack: Array, factors: Array) -> Array:
    """Multiply each covariance by its factor."""
    return (stack.T * factors).T
