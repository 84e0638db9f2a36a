"""Competing methods. Each takes training and test rows, and predicts the test rows' conditional mean."""

import warnings

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold

import mrmtl_cvx as mr


def predict_mrmtl(train, test, **options):
    if train.loss == "logistic":
        model = mr.MRMTLClassifierCV(0, progress=False, **options).fit(train.table, train.y)
        return model.predict_proba(test.table)[:, 1], model
    model = mr.MRMTLRegressorCV(0, loss=train.loss, progress=False, **options).fit(train.table, train.y)
    return model.predict(test.table), model


def predict_pooled(train, test):
    X, X_test = standardize_features(train, test)
    return _predict_ridge(X, train.y, X_test, train.loss)


def predict_per_task(train, test):
    X, X_test = standardize_features(train, test)
    predictions = np.empty(len(test.y))
    for task in np.unique(test.task):
        train_rows = train.task == task
        test_rows = test.task == task
        predictions[test_rows] = _predict_ridge(
            X[train_rows], train.y[train_rows], X_test[test_rows], train.loss
        )
    return predictions


def select_effects(X, task):
    """The columns for fixed effects, which must be of full rank, and those that vary freely within tasks."""

    def find_independent_columns(X):
        _, R, order = scipy.linalg.qr(X, mode="economic", pivoting=True)
        return np.sort(order[: np.sum(np.abs(R.diagonal()) > 1e-8 * abs(R[0, 0]))])

    means = np.array([np.bincount(task, x) for x in X.T]).T / np.maximum(np.bincount(task), 1)[:, None]
    return find_independent_columns(X - X.mean(axis=0)), find_independent_columns(X - means[task])


def fit_gpboost(X, y, task, loss, quick=True):
    """Random intercepts and slopes. Returns a function that gives the predictions, as a dict.

    `quick` stops early, and omits slopes that tasks cannot identify. On most tables that is as accurate.
    """
    import gpboost

    fixed, slopes = select_effects(X, task)
    slopes = slopes if quick else np.flatnonzero(X.std(axis=0) > 0)
    model = gpboost.GPModel(
        group_data=task,
        group_rand_coef_data=X[:, slopes],
        ind_effect_group_rand_coef=[1] * len(slopes),
        likelihood={"squared": "gaussian", "logistic": "bernoulli_logit", "poisson": "poisson"}[loss],
        matrix_inversion_method="cholesky",
    )
    model.fit(
        y=y.astype(float),
        X=np.c_[np.ones(len(X)), X[:, fixed]],
        params={"delta_rel_conv": 1e-4} if quick else None,
    )
    return lambda X, task, **options: model.predict(
        group_data_pred=task,
        group_rand_coef_data_pred=X[:, slopes],
        X_pred=np.c_[np.ones(len(X)), X[:, fixed]],
        predict_response=True,
        **options,
    )


def predict_random_slopes(train, test):
    if sp.issparse(train.X):  # GPBoost cannot fit thousands of variance components.
        return None
    X, X_test = standardize_features(train, test)
    return fit_gpboost(X, train.y, train.task, train.loss, quick=False)(X_test, test.task)["mu"]


def predict_correlated_slopes(train, test, rounds=200):
    """Random slopes with a full covariance, lme4's `(x | task)`, by EM for REML (Laird and Ware 1982).

    Under a link, each round works on the linearised model (Breslow and Clayton 1993).
    """
    if sp.issparse(train.X):
        return None
    Z, Z_test = (np.c_[X, np.ones(len(X))] for X in standardize_features(train, test))
    y = train.y
    task = train.task
    N, p = Z.shape
    n = max(train.task.max(), test.task.max()) + 1
    inverse_link = {"squared": np.positive, "logistic": expit, "poisson": np.exp}[train.loss]
    sum_by_task = sp.csr_array((np.ones(N), (task, np.arange(N))), shape=(n, N))
    outer = (Z[:, :, None] * Z[:, None]).reshape(N, -1)
    linear = train.loss == "squared"
    noise = y.var() if linear else 1.0
    z = np.log(y + 0.5) if train.loss == "poisson" else np.zeros(N)
    covariance = noise * np.eye(p) / p
    for k in range(rounds):
        if not linear or not k:
            mean = inverse_link(z)
            h = {"squared": np.ones(N), "logistic": mean * (1 - mean), "poisson": mean}[train.loss]
            grams = (sum_by_task * h @ outer).reshape(n, p, p)
            moments = sum_by_task @ (Z * (h * z + y - mean)[:, None])
        precision = np.linalg.inv(noise * np.eye(p) + grams @ covariance)
        information = precision @ grams
        scores = precision @ moments[:, :, None]
        fixed_covariance = np.linalg.pinv(information.sum(axis=0), 1e-10, hermitian=True)
        fixed = fixed_covariance @ scores.sum(axis=0)
        deviations = (covariance @ (scores - information @ fixed))[:, :, 0]
        W = fixed.T + deviations
        shrinkage = covariance @ information
        z = (Z * W[task]).sum(axis=1)
        complement = np.eye(p) - shrinkage
        if linear:
            posterior = complement @ covariance + complement @ fixed_covariance @ complement.mT
            noise = (np.sum((y - z) ** 2) + np.vdot(grams, posterior)) / N
        error_covariance = (complement @ covariance + shrinkage @ fixed_covariance @ shrinkage.mT).sum(axis=0)
        covariance = (deviations.T @ deviations + (error_covariance + error_covariance.T) / 2) / n
    return inverse_link((Z_test * W[test.task]).sum(axis=1))


def standardize_features(train, test):
    if sp.issparse(train.X):
        return train.X, test.X
    mean = train.X.mean(axis=0)
    deviation = train.X.std(axis=0)
    return [(rows.X - mean) / np.where(deviation > 1e-12, deviation, 1) for rows in (train, test)]


def _predict_ridge(X, y, X_test, loss):
    if loss == "squared" and len(y) > 2:
        return RidgeCV(np.logspace(-3, 4, 15)).fit(X, y).predict(X_test)
    minority_count = min(y.sum(), len(y) - y.sum())
    if loss == "logistic" and minority_count > 1:
        folds = StratifiedKFold(min(5, minority_count), shuffle=True, random_state=0)
        grid = {"C": np.logspace(-3, 2, 6)}
        search = GridSearchCV(LogisticRegression(max_iter=1000), grid, scoring="neg_log_loss", cv=folds)
        return search.fit(X, y).predict_proba(X_test)[:, 1]
    if loss == "poisson" and np.count_nonzero(y) > 2:
        grid = {"alpha": np.logspace(-3, 2, 4)}
        folds = KFold(3, shuffle=True, random_state=0)
        search = GridSearchCV(PoissonRegressor(), grid, scoring="neg_mean_poisson_deviance", cv=folds)
        with warnings.catch_warnings(action="ignore"):
            return search.fit(X, y).predict(X_test)
    constant_predictions = {
        "squared": y.mean(),
        "logistic": (y.sum() + 0.5) / (len(y) + 1),
        "poisson": (y.sum() + 0.5) / len(y),
    }
    return np.full(X_test.shape[0], constant_predictions[loss])


COMPETITORS = {
    "per task": predict_per_task,
    "pooled": predict_pooled,
    "gpboost": predict_random_slopes,
    "correlated": predict_correlated_slopes,
}
