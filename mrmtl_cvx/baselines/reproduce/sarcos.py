"""The paper's section 4.2: the torques of a robot arm's seven joints, and its table 1."""

import os
from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from ..._utils.validation import Array, validate_array
from ...estimators import MRMTLRegressorCV
from ...metrics import nmse
from ...modeling.terms.losses import Squared
from ..tuning import prepare_folds, tune_method
from .kernel import fit_kernel_model
from .runs import ESTIMATOR, ESTIMATOR_CLAIM, KERNEL, PAPER_METHODS, Errors, format_claim, repeat_experiment

COLUMN_COUNT = 28  # 21 inputs, then the torque of each joint.
JOINT_COUNT = 7

# Table 1 of Yang, Zhang, Huang and Liu (2012).
PUBLISHED = {
    10: {"single-task": 2.8788, "MRMTL": 1.7843, "cCMTL": 2.7532, "RegMTL": 2.8867},
    20: {"single-task": 0.8383, "MRMTL": 0.5487, "cCMTL": 0.7953, "RegMTL": 0.5766},
    50: {"single-task": 0.2615, "MRMTL": 0.1709, "cCMTL": 0.4377, "RegMTL": 0.2066},
    100: {"single-task": 0.1664, "MRMTL": 0.1188, "cCMTL": 0.3378, "RegMTL": 0.1202},
}


def read_sarcos(*paths: str | os.PathLike[str]) -> tuple[Array, Array]:
    """Read the distinct rows of sarcos_inv.mat, sarcos_inv_test.mat or both.

    Nearly every row of the second file is also in the first, and duplicates would leak into the test set.

    Returns:
        The inputs, (rows, 21), and the torques, (rows, 7).

    Raises:
        ValueError: if a file is not a MATLAB file with a finite matrix of 28 columns.
    """
    tables = []
    for path in paths:
        with open(path, "rb") as file:
            try:
                variables = loadmat(file)
            except (ValueError, IndexError, OSError, MatReadError, NotImplementedError) as error:
                raise ValueError(f"{path} cannot be read as a MATLAB file: {error}") from None
        matrices = [value for value in variables.values() if np.shape(value)[1:] == (COLUMN_COUNT,)]
        if not matrices:
            raise ValueError(f"{path} is not a Sarcos file: it has no matrix of {COLUMN_COUNT} columns")
        tables += [validate_array(str(path), matrix, (None, None)) for matrix in matrices]
    rows = np.unique(np.concatenate(tables), axis=0)
    return rows[:, :-JOINT_COUNT], rows[:, -JOINT_COUNT:]


def draw_rows(row_count: int, size: int, seed: int) -> Array:
    """Return a (rows, joints) mask of training rows, with `size` drawn independently for each joint."""
    mask = np.tile(np.arange(row_count)[:, None] < size, JOINT_COUNT)
    return np.random.default_rng(seed).permuted(mask, axis=0)


def reproduce_sarcos(
    X: Array, Y: Array, sizes: Sequence[int], repeats: int = 5, seed: int = 0, n_jobs: int | None = None
) -> Errors:
    """Tune and fit each method on random training rows, and test it on all other rows.

    Args:
        X, Y: the inputs and torques from `read_sarcos`.
        sizes: the numbers of training rows per joint.
        repeats: the number of draws at each size.
        seed: the seed of the first draw.
        n_jobs: the number of parallel runs.

    Returns:
        The mean per-joint test nMSE of each run and method.

    Raises:
        ValueError: if a size is below 5, or leaves fewer than two test rows.
    """
    if max(sizes) > len(X) - 2:
        raise ValueError(f"{max(sizes)} training rows per joint leave too few of the {len(X):,} to test on")
    return Errors(repeat_experiment(partial(_measure_errors, X, Y), sizes, repeats, seed, n_jobs))


def _measure_errors(X: Array, Y: Array, size: int, seed: int) -> dict[str, float]:
    train = draw_rows(len(X), size, seed)
    rows, joint = np.nonzero(train)
    y = Y[train]
    factory, splits = prepare_folds(X[rows], y[None], joint, Squared(), random_state=seed)
    predictions = {}
    for name, method in PAPER_METHODS.items():
        (W,), (b,) = tune_method(method, factory, splits, whiten=False)
        predictions[name] = X @ W.T + b
    table = np.c_[X[rows], joint]
    model = MRMTLRegressorCV(-1, random_state=seed, progress=False).fit(table, y)
    predictions[ESTIMATOR] = X @ model.coef_.T + model.intercept_
    transformer, model = fit_kernel_model(table, y, seed)
    # The features do not depend on the joint, so each row is transformed once.
    features = transformer.transform(np.c_[X, np.zeros(len(X))])[:, :-1]
    predictions[KERNEL] = features @ model.coef_.T + model.intercept_
    return {name: nmse(Y[~train], Z[~train], np.nonzero(~train)[1]) for name, Z in predictions.items()}


def format_sarcos_report(errors: Errors, X: Array, Y: Array) -> str:
    """Return a Markdown report of `errors` beside the paper's table 1, and of which of its claims hold."""

    def check_published(method: str, claim: str) -> str:
        findings = {}
        for size in sorted(PUBLISHED.keys() & errors.runs):
            error = errors.compute_mean(method, size)
            published = PUBLISHED[size]["MRMTL"]
            findings[size] = error <= published, f"{error:.3f} against {published:.3f}"
        return format_claim(claim, findings)

    design = np.c_[X, np.ones(len(X))]
    residuals = Y - design @ np.linalg.lstsq(design, Y)[0]
    title = (
        f"Sarcos, {len(X):,} distinct rows: mean per-joint test nMSE ± standard deviation over "
        f"{len(errors.runs[min(errors.runs)])} draws, with the paper's figures in brackets."
    )
    claims = [
        errors.check_lowest_error("MRMTL", "MRMTL as written has the lowest error at every size"),
        check_published("MRMTL", "MRMTL as written reaches the paper's figures"),
        errors.check_lowest_error(ESTIMATOR, ESTIMATOR_CLAIM),
        check_published(ESTIMATOR, f"{ESTIMATOR} reaches the paper's figures for MRMTL"),
        check_published(KERNEL, f"{ESTIMATOR} {KERNEL} reaches them"),
    ]
    note = (
        "The paper does not say how it scales or averages. Its four methods get standardised inputs, an "
        "intercept and the torques in their own units. Least squares, fitted and scored on all rows, gives "
        f"{np.mean(residuals.var(axis=0) / Y.var(axis=0)):.3f}: about the best that a linear model can do."
    )
    return "\n\n".join([errors.format_table(title, PUBLISHED), "\n".join(claims), note])
