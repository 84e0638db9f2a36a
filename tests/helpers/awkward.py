"""Seeded tables with the awkward traits of real ones, and linear fits as baselines.

Nothing here but `fit_estimator` uses the package.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear
from scipy.special import expit, kl_div

import mrmtl_cvx as mr

TRAITS = (
    "polynomial in raw units",
    "meter readings",
    "levels differ by task",
    "rare large effects",
    "heavy tails",
    "one outlier",
    "near copies",
    "unequal tasks",
    "trend",
    "sign bounds",
)
LOSSES = {"squared": 0.45, "huber": 0.08, "absolute": 0.07, "poisson": 0.2, "logistic": 0.2}
TEST_ROWS = 100
MAX_ERROR_RATIO = 1.25  # Of the estimator's test error to the best baseline's.


class Table(NamedTuple):
    traits: tuple
    loss: str
    lower: np.ndarray | None  # bounds on the slopes
    train: tuple  # X, y and task
    test: tuple


def draw_table(seed):
    """A table with one to three traits."""
    rng = np.random.default_rng(seed)
    traits = tuple(sorted(rng.choice(TRAITS, rng.integers(1, 4), replace=False).tolist()))
    loss = str(rng.choice(list(LOSSES), p=list(LOSSES.values())))
    has_link = loss in ("poisson", "logistic")
    n = rng.integers(4, 25)
    d = rng.integers(3, 8)
    sizes = np.full(n, rng.choice([8, 15, 30, 80]) * (2 if loss == "logistic" else 1))
    if "unequal tasks" in traits:
        sizes = np.ceil(sizes * rng.lognormal(-0.5, 1.2, n)).astype(int).clip(1, 400)
    if "near copies" in traits:
        sizes = sizes.clip(max=30)
    task = np.repeat(np.arange(n), sizes + TEST_ROWS)
    position = np.concatenate([np.arange(size + TEST_ROWS) for size in sizes])
    train = position < sizes[task]

    # The signal is linear in well-conditioned features U, of which the table holds awkward linear images X.
    U = rng.normal(size=(len(task), d)) + rng.choice([0, 0.5, 2]) * rng.normal(size=(len(task), 1))
    U /= U.std()
    if "heavy tails" in traits:
        U[:, 2] = rng.standard_t(8 if has_link else 3, len(task))
    if "trend" in traits:  # the test rows come later
        U[:, 2] = 3 * np.where(train, position / sizes[task], rng.uniform(1, 1.3, len(task))) - 1.5
    X = U.copy()
    if "trend" in traits:
        X[:, 2] = 1.7e9 + 1e7 * U[:, 2]
    if "polynomial in raw units" in traits:
        year = rng.integers(2010, 2025, len(task)).astype(float)
        X[:, :2] = np.c_[year, year**2]
        U[:, :2] = np.c_[(year - 2017) / 4.3, ((year - 2017) / 4.3) ** 2 - 1]
    elif "meter readings" in traits:  # only the difference between two readings matters much
        X[:, 0] = 10 ** rng.uniform(2, 4) * U[:, 0] + 1e5
        X[:, 1] = X[:, 0] + U[:, 1]
    if "levels differ by task" in traits:
        X[:, 2:] += 10 ** rng.uniform(0.5, 3) * X[:, 2:].std(axis=0) * rng.normal(size=(n, d - 2))[task]

    deviation = rng.choice([0, 0.2, 0.5, 1.5])
    slopes = (rng.normal(size=d) + deviation * rng.normal(size=(n, d))) * (
        0.7 / np.sqrt(d) if has_link else 1
    )
    levels = rng.choice([0, 0.5, 1.5] if has_link else [0, 1, 30]) * rng.normal(size=n)
    z = (U * slopes[task]).sum(axis=1) + levels[task]
    if "rare large effects" in traits:
        event = 1.0 * (rng.random(len(task)) < 0.1)
        size = 3 if has_link else 10 ** rng.uniform(1, 3)
        X = np.c_[X, event]
        z = z + event * size * rng.uniform(0.1, 1, n)[task]

    if loss == "poisson":
        y = 1.0 * rng.poisson(np.exp(z.clip(max=12) + rng.choice([-1, 1, 3])))
    elif loss == "logistic":
        y = 1.0 * (2 * z + rng.choice([0, -2]) + rng.logistic(size=len(z)) > 0)
    else:
        noise = rng.standard_t(2.5, len(z)) if "heavy tails" in traits else rng.normal(size=len(z))
        y = z + rng.choice([0.1, 0.5, 2]) * noise
        if "unequal tasks" in traits:
            y *= rng.lognormal(0, rng.choice([0, 1]), n)[task]

    rows = np.flatnonzero(train)
    if "one outlier" in traits:
        row = rng.choice(rows)
        size = 10 ** rng.uniform(1.5, 5)
        if has_link or rng.random() < 0.5:
            X[row, 2] += size * X[:, 2].std()
        else:
            y[row] += size * y.std()
    if "near copies" in traits:
        rows = np.repeat(rows, rng.integers(2, 9))
    jitter = np.zeros((len(rows), X.shape[1]))
    jitter[:, 2] = ("near copies" in traits) * 10 ** rng.uniform(-8, -4) * rng.normal(size=len(rows))
    lower = np.where(rng.random(X.shape[1]) < 0.6, 0, -np.inf) if "sign bounds" in traits else None
    return Table(
        traits, loss, lower, (X[rows] + jitter, y[rows], task[rows]), (X[~train], y[~train], task[~train])
    )


def compute_error(table, z):
    """The mean test loss of the scores z; for counts, the deviance."""
    y = table.test[1]
    if table.loss == "poisson":
        return 2 * kl_div(y, np.exp(z.clip(-300, 300))).mean()
    if table.loss == "logistic":
        return np.logaddexp(0, (1 - 2 * y) * z).mean()
    r = np.abs(y - z)
    return np.mean({"squared": r**2, "absolute": r, "huber": np.where(r < 1, r**2, 2 * r - 1)}[table.loss])


def fit_estimator(table):
    """The default estimator's test scores, and the estimator."""
    X, y, task = table.train
    X_test, _, task_test = table.test
    estimator_class = mr.MRMTLClassifierCV if table.loss == "logistic" else mr.MRMTLRegressorCV
    bounds = [] if table.lower is None else [mr.WeightBounds(table.lower)]
    loss = mr.Huber(1.0) if table.loss == "huber" else table.loss
    model = estimator_class(0, loss=loss, constraints=bounds, progress=False).fit(np.c_[task, X], y)
    return (X_test * model.coef_[task_test]).sum(axis=1) + model.intercept_[task_test], model


def compute_baseline_error(table):
    """The least test error of pooled and per-task fits, each with hardly any ridge and with a unit one."""
    X, y, task = table.train
    X_test, _, task_test = table.test
    errors = []
    for ridge in (1e-12, 1.0):
        errors.append(compute_error(table, _predict_linear_fit(table, X, y, X_test, ridge)))
        per_task_scores = [
            _predict_linear_fit(table, X[task == t], y[task == t], X_test[task_test == t], ridge)
            for t in set(task)
        ]
        errors.append(compute_error(table, np.concatenate(per_task_scores)))
    return np.nanmin(errors)


def _predict_linear_fit(table, X, y, X_test, ridge):
    """Test scores by iteratively reweighted least squares on standardised features."""
    mean = X.mean(axis=0)
    unit = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1)
    Z, Z_test = (np.c_[(rows - mean) / unit, np.ones(len(rows))] for rows in (X, X_test))
    penalty = np.diag(np.sqrt(np.r_[np.full(len(mean), ridge), 1e-12 if np.ptp(y) else 1e-2 * ridge]))
    z = np.log(y + 0.5) if table.loss == "poisson" else np.zeros(len(y))
    for step in range(1 if table.loss == "squared" else 25):
        weight = np.ones(len(y))
        target = y
        if table.loss in ("poisson", "logistic"):
            mu = np.exp(z) if table.loss == "poisson" else expit(z)
            weight = mu if table.loss == "poisson" else mu * (1 - mu)
            target = z + (y - mu) / weight
        elif step:
            weight = 1 / np.maximum(np.abs(y - z), 1 if table.loss == "huber" else 1e-3)
        A = np.r_[Z * np.sqrt(weight)[:, None], penalty]
        b = np.r_[target * np.sqrt(weight), 0 * penalty[0]]
        if table.lower is None:
            w = np.linalg.lstsq(A, b)[0]
        else:
            w = lsq_linear(A, b, (np.r_[table.lower, -np.inf], np.inf), "bvls").x
        z = (Z @ w).clip(-20, 20) if table.loss in ("poisson", "logistic") else Z @ w
    return Z_test @ w
