"""Tables with crossed or nested factors, beside gpboost with the same family and factors."""

from typing import NamedTuple

import gpboost
import numpy as np
import pandas as pd
from sklearn.metrics import mean_tweedie_deviance
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr
from mrmtl_cvx.model_selection import split_within_tasks

from .common import format_duration, measure_time, parse_data_arguments, print_table, require_certified

SEEDS = range(100, 105)
TRAIN_FRACTION = 0.75
TIMING_BUDGET = 0.3  # Seconds, within which a quick fit is repeated.


class Study(NamedTuple):
    table: str
    loss: str
    factors: list[str]
    power: int  # Of the Tweedie deviance that measures the test loss.


STUDIES = [
    Study("ames", "gamma", [], 2),
    Study("grouseticks", "poisson", ["LOCATION"], 1),
    Study("grouseticks", "negative_binomial", ["LOCATION"], 1),
    Study("scots_schools", "squared", ["second"], 0),
    Study("pupils", "squared", ["schoolid"], 0),
]


def time_mrmtl(study, X, y, is_train):
    model = mr.MRMTLRegressorCV(X.columns[0], loss=study.loss, shared_columns=study.factors, progress=False)
    seconds, _ = measure_time(lambda: model.fit(X[is_train], y[is_train]), TIMING_BUDGET)
    require_certified(model.solution_)
    return seconds, model.predict(X[~is_train])


def time_gpboost(study, X, y, is_train, has_slopes):
    """Fit a random intercept for the task and each factor, and optionally random slopes for the task."""
    names = [X.columns[0], *study.factors]
    groups = np.column_stack([pd.factorize(X[name])[0] for name in names])
    features = pd.get_dummies(X.drop(columns=names), drop_first=True).to_numpy(float)
    features = (features - features[is_train].mean(axis=0)) / features[is_train].std(axis=0)
    fixed = np.c_[np.ones(len(y)), features]
    varies_within_tasks = pd.DataFrame(features).groupby(groups[:, 0]).nunique().max().to_numpy() > 1
    slopes = features[:, varies_within_tasks & has_slopes]
    fit_options = {}
    predict_options = {}
    if slopes.size:
        fit_options = {
            "group_rand_coef_data": slopes[is_train],
            "ind_effect_group_rand_coef": [1] * slopes.shape[1],
        }
        predict_options = {"group_rand_coef_data_pred": slopes[~is_train]}

    def fit_model():
        likelihood = "gaussian" if study.loss == "squared" else study.loss
        model = gpboost.GPModel(
            likelihood, groups[is_train], matrix_inversion_method="cholesky", **fit_options
        )
        return model.fit(y[is_train], fixed[is_train], {"delta_rel_conv": 1e-4})

    seconds, model = measure_time(fit_model, TIMING_BUDGET)
    predictions = model.predict(group_data_pred=groups[~is_train], X_pred=fixed[~is_train], **predict_options)
    return seconds, predictions["mu"]


def compare_methods(directory, study):
    table = pd.read_csv(directory / "applied" / f"{study.table}.csv")
    categories = table.columns.intersection([*study.factors, "YEAR"])
    X = table.drop(columns=table.columns[1]).astype(dict.fromkeys(categories, "category"))
    y = table.iloc[:, 1].to_numpy(float)
    results = []
    for seed in SEEDS:
        is_train = split_within_tasks(X.iloc[:, 0], TRAIN_FRACTION, seed)
        fits = [time_mrmtl(study, X, y, is_train)]
        fits += [time_gpboost(study, X, y, is_train, has_slopes) for has_slopes in (False, True)]
        results.append(
            [(seconds, mean_tweedie_deviance(y[~is_train], z, power=study.power)) for seconds, z in fits]
        )
    times = np.median(results, axis=0)[:, 0]
    losses = np.mean(results, axis=0)[:, 1]
    cells = [f"{format_duration(seconds)}, {loss:.4g}" for seconds, loss in zip(times, losses)]
    return study.table, study.loss, *cells, f"{losses[0] / losses[1:].min():.3f}"


if __name__ == "__main__":
    args = parse_data_arguments(__doc__)
    with threadpool_limits(1):
        rows = [compare_methods(args.data, study) for study in STUDIES if args.only in study.table]
    header = ["Table", "Loss", "Ours: time, test loss", "gpboost, intercepts", "With slopes", "Loss ratio"]
    print_table("Crossed and nested factors", header, rows)
