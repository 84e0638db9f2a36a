"""Gaussian kernel features for the Sarcos arm, in a scikit-learn Pipeline before the tuned estimator."""

from itertools import product

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from ..._utils.validation import Array
from ...estimators import MRMTLRegressorCV

INPUT_COLUMNS = {"positions": slice(0, 7), "velocities": slice(7, 14), "accelerations": slice(14, 21)}
# The kernel is exp(−γ ‖x − x′‖²) on standardised inputs, with the velocities multiplied by a weight.
GAMMAS = (0.003, 0.006, 0.012)
VELOCITY_WEIGHTS = (1, 0.5, 0.25, 0.1)
MAX_LANDMARKS = 350  # More barely change the error.


def fit_kernel_model(table: Array, y: Array, seed: int = 0) -> Pipeline:
    """Fit kernel features and a tuned estimator.

    The kernel's bandwidths minimise the leave-one-out nMSE of a ridge regression for each joint.

    Args:
        table: (rows, 22), the 21 inputs and then the joint.
        y: each row's torque.
        seed: the seed of the landmarks and the folds.

    Returns:
        The fitted Pipeline, which predicts from such a table.
    """
    masks = [table[:, -1] == joint for joint in np.unique(table[:, -1])]
    ridge = RidgeCV(np.logspace(-5, 0, 11))

    def compute_error(kernel: Pipeline) -> float:
        features = kernel.fit_transform(table[:, :-1])
        return sum(-ridge.fit(features[rows], y[rows]).best_score_ / y[rows].var() for rows in masks)

    kernels = []
    for gamma, weight in product(GAMMAS, VELOCITY_WEIGHTS):
        scalers = [(name, StandardScaler(), columns) for name, columns in INPUT_COLUMNS.items()]
        inputs = ColumnTransformer(scalers, transformer_weights={"velocities": weight})
        nystroem = Nystroem(gamma=gamma, n_components=min(MAX_LANDMARKS, len(y)), random_state=seed)
        kernels.append(make_pipeline(inputs, nystroem))
    best = min(kernels, key=compute_error)
    transformer = ColumnTransformer([("kernel", best, slice(-1))], remainder="passthrough")
    return make_pipeline(transformer, MRMTLRegressorCV(-1, random_state=seed, progress=False)).fit(table, y)
