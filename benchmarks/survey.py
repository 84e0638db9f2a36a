"""Time every loss, graph term, baseline, estimator, oracle assertion and command, small and large."""

import subprocess
import sys
import tempfile
from copy import copy
from functools import partial
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from mrmtl_cvx.modeling.terms.losses import LOSSES
from mrmtl_cvx.testing.targets import sample_targets

from .common import format_duration, measure_time, print_table, require_certified

SIZES = (20, 300)  # tasks, each of 30 rows and 10 features


def iterate_variants(data, n):
    """Each variant's changes to the problem."""
    rng = np.random.default_rng(0)
    for name, loss in LOSSES.items():
        yield (
            name,
            {"loss": name, "y": sample_targets(loss(), data.y / 4 if loss().has_link else data.y, rng)},
        )
    yield "Chain prior", {"prior": mr.Chain(), "gamma0": 1}
    yield "Clusters prior", {"prior": mr.Clusters({k: 2 * k // n for k in range(n)}, n, 1)}
    yield "ForbidEdges", {"constraints": [mr.ForbidEdges([(k, k + 1) for k in range(n - 1)])]}
    yield "EdgeBounds", {"constraints": [mr.EdgeBounds(upper=1.5)]}
    yield "DegreeBounds", {"constraints": [mr.DegreeBounds(n / 4, n / 2)]}
    yield "LogDegree", {"penalties": [mr.LogDegree(1.0)]}
    yield "TotalDegree", {"constraints": [mr.TotalDegree(n * n / 4)]}
    yield "Free intercepts", {"intercept": True}
    if n <= 50:
        yield "Custom loss (CVXPY)", {"loss": mr.CustomLoss(lambda y, z: cp.power(cp.abs(y - z), 1.5))}
        budget = mr.CustomConstraint(lambda L: cp.trace(L) <= 5 * n, on="L")
        yield "Custom constraint on L (CVXPY)", {"constraints": [budget]}


def fit_variant(base, changes, n_starts):
    return require_certified(mr.solve(base.replace(**{"y": base.y, **changes}), n_starts=n_starts))


def iterate_workloads(n, directory):
    data = mr.datasets.make_curves(n, 10, 30, n_test_rows=0)
    base = mr.Problem(data.X, data.y, data.task, gamma=10 / n, gamma0=20 / n)
    for name, changes in iterate_variants(data, n):
        yield (
            f"Fit: {name}",
            partial(fit_variant, base, changes, 1),
            partial(fit_variant, base, changes, "auto"),
        )
    yield "single_task", partial(mr.single_task, base)
    yield "regmtl", partial(mr.regmtl, base)
    yield "clustered_mtl", partial(mr.clustered_mtl, base, 2)
    X = np.column_stack([data.task, data.X])
    fit = mr.solve(base)
    yield "certify", partial(mr.certify, base, fit.weights, fit.laplacian)
    for estimator_class in (mr.MRMTLRegressor, mr.MRMTLClassifier, mr.MRMTLRegressorCV, mr.MRMTLClassifierCV):
        quiet = {"progress": False} if "CV" in estimator_class.__name__ else {}
        yield (
            estimator_class.__name__,
            partial(
                estimator_class(0, **quiet).fit,
                X,
                data.y if "Regr" in estimator_class.__name__ else data.y > 0,
            ),
        )
    yield (
        "MRMTLClassifierCV, hinge",
        partial(mr.MRMTLClassifierCV(0, loss="hinge", progress=False).fit, X, data.y > 0),
    )
    yield "path, 5 values", partial(mr.path, base, gamma0=base.gamma0 * 2.0 ** np.arange(5))
    yield from iterate_tuned_workloads(X, data.y, n, directory)
    if n <= 50:
        W = mr.w_step(base, fit.laplacian)
        yield "assert_w_step", partial(testing.assert_w_step, base, fit.laplacian, W)
        yield "assert_l_step", partial(testing.assert_l_step, base, fit.weights, fit.laplacian)
        yield "assert_stationary", partial(testing.assert_stationary, base, fit.weights, fit.laplacian)
        yield (
            "import mrmtl_cvx",
            partial(subprocess.run, [sys.executable, "-c", "import mrmtl_cvx"], check=True),
        )
        for arguments in (["--help"], ["demo"], ["verify"]):
            yield f"mrmtl {arguments[0]}", partial(run_command, *arguments)
    table = directory / f"{n}.csv"
    model = directory / f"{n}.npz"
    pd.DataFrame(data.X).add_prefix("x").assign(task=data.task, y=data.y).to_csv(table, index=False)
    columns = "--task", "task", "--target", "y"
    yield "mrmtl fit", partial(run_command, "fit", table, *columns, "-o", model)
    yield "mrmtl predict", partial(run_command, "predict", model, table)
    yield "mrmtl predict --interval", partial(run_command, "predict", model, table, "--interval", "0.9")
    yield "mrmtl compare", partial(run_command, "compare", table, *columns)


def iterate_tuned_workloads(X, y, n, directory):
    tuned = partial(mr.MRMTLRegressorCV, 0, progress=False)
    yield "MRMTLRegressorCV, quantile", partial(tuned(loss=mr.Quantile(0.9)).fit, X, y)
    yield "MRMTLRegressorCV, L1", partial(tuned(penalties=[mr.L1(1.0)]).fit, X, y)
    yield (
        "MRMTLRegressorCV, task features",
        partial(tuned(task_features=pd.DataFrame({"position": range(n)})).fit, X, y),
    )
    frame = pd.DataFrame(X).assign(site=pd.Categorical(np.arange(len(y)) % (n - 1))).rename(columns=str)
    shared = mr.MRMTLRegressorCV("0", shared_columns=["site"], progress=False)
    yield "MRMTLRegressorCV, crossed factor", partial(shared.fit, frame, y)
    is_fitted = X[:, 0] >= 10
    model = tuned().fit(X[is_fitted], y[is_fitted])
    path = directory / "model.npz"
    yield "predict", partial(model.predict, X[is_fitted])
    yield "predict_interval", partial(model.predict_interval, X[is_fitted])
    yield "summary", model.summary
    yield "similar", model.similar
    yield "attach, 10 tasks", lambda: copy(model).attach(X[~is_fitted], y[~is_fitted])
    yield "save and load", lambda: (mr.save(model, path), mr.load(path))


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "mrmtl_cvx", *arguments], check=True, capture_output=True)


if __name__ == "__main__":
    times = {}
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        for n in SIZES:
            for name, *runs in iterate_workloads(n, Path(directory)):
                times.setdefault(name, []).append(
                    " / ".join(format_duration(measure_time(run, 0.5)[0]) for run in runs)
                )
    print_table(
        "Everything else", ["Work", *(f"{n} tasks" for n in SIZES)], [[k, *v] for k, v in times.items()]
    )
