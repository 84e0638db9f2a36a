"""The multinomial, ordinal, gamma and negative binomial losses on real tables, beside other methods."""

import time

import numpy as np
import pandas as pd
import scipy
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mean_gamma_deviance, mean_poisson_deviance
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr

from .common import format_duration, parse_data_arguments, print_table

SPLIT_COUNT = 5
TEST_FRACTION = 0.25
QUADRATURE_NODES = 40
RIDGE_GRID = (
    0.01,
    0.1,
    1,
    10,
    100,
)  # Of a per-task fit, which is reported at its best value on the test rows.


def split_rows(task, seed):
    """Return a mask of training rows, which has each task's first row in a random order."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(task))
    is_train = rng.random(len(task)) > TEST_FRACTION
    is_train[order[np.unique(task[order], return_index=True)[1]]] = True
    return is_train


def standardize_features(train, test):
    features = train.columns[1:]
    return [
        ((X[features] - train[features].mean()) / train[features].std()).to_numpy() for X in (train, test)
    ]


def fit_mrmtl(loss):
    def predict(train, y, test):
        if loss in ("gamma", "negative_binomial", "poisson"):
            model = mr.MRMTLRegressorCV(0, loss=loss).fit(train, y)
        else:
            model = mr.MRMTLClassifierCV(0, loss=loss).fit(train, y)
        assert model.certificate_.ok
        return getattr(model, "predict_proba", model.predict)(test)

    return predict


def predict_by_quadrature(train, y, test):
    """A cumulative logit with normal random intercepts, integrated out by Gauss-Hermite quadrature."""
    X, X_test = standardize_features(train, test)
    tasks, index = np.unique(train.iloc[:, 0], return_inverse=True)
    nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODES)

    def compute_probabilities(parameters, features):
        """Return (rows, classes, nodes) probabilities."""
        slopes, (log_deviation, first), log_gaps = np.split(parameters, [X.shape[1], X.shape[1] + 2])
        thresholds = np.r_[-np.inf, first, first + np.exp(log_gaps).cumsum(), np.inf]
        scores = (features @ slopes)[:, None, None] + np.exp(log_deviation) * nodes
        return np.diff(scipy.special.expit(thresholds[:, None] - scores), axis=1)

    def compute_log_joint(parameters):
        """Return the (tasks, nodes) log probability of a task's rows and of its intercept."""
        log_joint = np.tile(np.log(weights / weights.sum()), (len(tasks), 1))
        np.add.at(
            log_joint, index, np.log(compute_probabilities(parameters, X)[np.arange(len(y)), y] + 1e-300)
        )
        return log_joint

    parameters = scipy.optimize.minimize(
        lambda parameters: -scipy.special.logsumexp(compute_log_joint(parameters), axis=1).sum(),
        np.zeros(X.shape[1] + y.max() + 1),
    ).x
    posterior = scipy.special.softmax(compute_log_joint(parameters), axis=1)
    return np.matvec(
        compute_probabilities(parameters, X_test), posterior[tasks.searchsorted(test.iloc[:, 0])]
    )


def fit_per_task(alpha):
    def predict(train, y, test):
        X, X_test = standardize_features(train, test)
        classes = np.arange(y.max() + 1)
        probabilities = np.empty((len(test), len(classes)))
        for task in np.unique(test.iloc[:, 0]):
            rows, test_rows = (table.iloc[:, 0] == task for table in (train, test))
            # One more observation, at the mean features, covers the classes that the task lacks.
            weight = np.r_[np.ones(rows.sum()), np.bincount(y) / len(y)]
            features = np.r_[X[rows], np.zeros((len(classes), X.shape[1]))]
            model = LogisticRegression(alpha=alpha, max_iter=1000).fit(
                features, np.r_[y[rows], classes], weight
            )
            probabilities[test_rows] = model.predict_proba(X_test[test_rows])
        return probabilities

    return predict


def fit_gpboost(likelihood, random_slopes):
    def predict(train, y, test):
        import gpboost

        X, X_test = standardize_features(train, test)
        varies = train.groupby(train.columns[0]).nunique().max().to_numpy() > 1
        has_slopes = random_slopes and varies.any()
        model = gpboost.GPModel(
            group_data=train.iloc[:, 0].to_numpy(),
            group_rand_coef_data=X[:, varies] if has_slopes else None,
            ind_effect_group_rand_coef=[1] * varies.sum() if has_slopes else None,
            likelihood=likelihood,
        )
        model.fit(y, np.c_[np.ones(len(X)), X])
        return model.predict(
            group_data_pred=test.iloc[:, 0].to_numpy(),
            group_rand_coef_data_pred=X_test[:, varies] if has_slopes else None,
            X_pred=np.c_[np.ones(len(X_test)), X_test],
        )["mu"]

    return predict


def compute_log_loss(y, probabilities):
    return -np.log(probabilities[np.arange(len(y)), y]).mean()


TABLES = {
    "arthritis": (
        compute_log_loss,
        {
            "ordinal": fit_mrmtl("ordinal"),
            "multinomial": fit_mrmtl("multinomial"),
            "random intercepts by quadrature": predict_by_quadrature,
        },
    ),
    "yogurt": (
        compute_log_loss,
        {
            "multinomial": fit_mrmtl("multinomial"),
            "one-vs-rest": fit_mrmtl("logistic"),
            **{f"per-task multinomial, alpha={alpha}": fit_per_task(alpha) for alpha in RIDGE_GRID},
        },
    ),
    "ames": (
        mean_gamma_deviance,
        {
            "gamma": fit_mrmtl("gamma"),
            "gpboost, intercepts": fit_gpboost("gamma", False),
            "gpboost, slopes": fit_gpboost("gamma", True),
        },
    ),
    "grouseticks": (
        mean_poisson_deviance,
        {
            "negative binomial": fit_mrmtl("negative_binomial"),
            "poisson": fit_mrmtl("poisson"),
            "gpboost, negative binomial": fit_gpboost("negative_binomial", False),
        },
    ),
}


def load_table(directory, name):
    """Return the task and the features, and the target, with classes as indices."""
    table = (
        pd.read_csv(directory / "applied" / f"{name}.csv").dropna().drop(columns="LOCATION", errors="ignore")
    )
    y = table.pop(table.columns[1]).to_numpy()
    return table, np.unique(y, return_inverse=True)[1] if TABLES[name][0] is compute_log_loss else y.astype(
        float
    )


def measure_method(predict, metric, table, y):
    """Return the mean test loss and the median CPU time."""
    losses = []
    times = []
    for seed in range(SPLIT_COUNT):
        is_train = split_rows(table.iloc[:, 0].to_numpy(), seed)
        start_time = time.process_time()
        predictions = predict(table[is_train], y[is_train], table[~is_train])
        times.append(time.process_time() - start_time)
        losses.append(metric(y[~is_train], predictions))
    return f"{np.mean(losses):.4g}", format_duration(np.median(times))


if __name__ == "__main__":
    args = parse_data_arguments(__doc__)
    import gpboost as _  # noqa: F401  Its threads can be limited only once it is loaded.

    for name, (metric, methods) in TABLES.items():
        if args.only in name:
            with threadpool_limits(1):
                rows = [
                    (label, *measure_method(method, metric, *load_table(args.data, name)))
                    for label, method in methods.items()
                ]
            print_table(name, ["Method", "Test loss", "CPU time"], rows)
