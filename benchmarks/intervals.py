"""How often 90% intervals hold: on the public tables beside gpboost's, and against simulated truth."""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy import stats
from scipy.special import expit

import mrmtl_cvx as mr
from mrmtl_cvx.estimators import tuned

from . import competitors, public_data
from .common import print_table

LEVEL = 0.9
SEEDS = range(100, 105)  # not those on which any constant was set
TRAINING_FRACTIONS = (0.2, 0.5)
REGRESSIONS = ("school", "computer_survey", "radon", "chem97", "detailing")
SARCOS_ROWS = 50
# How tasks differ, the numbers of tasks, features and rows per task, and the loss.
SIMULATIONS = [
    ("scattered", 50, 3, 8, "squared"),
    ("scattered", 12, 5, 25, "squared"),
    ("scattered", 50, 3, 15, "poisson"),
    ("scattered", 50, 3, 40, "logistic"),
    ("scattered", 15, 160, 60, "squared"),
    ("clusters", 48, 8, 10, "squared"),
    ("clusters", 48, 4, 40, "logistic"),
    ("curves", 80, 12, 10, "squared"),
    ("identical", 30, 3, 12, "squared"),
]
NEW_TASKS = 20
SIMULATED_SEEDS = range(100, 110)


def predict_gpboost_intervals(train, test):
    """Random intercepts and slopes at gpboost's fastest fair settings, with its full predictive variance.

    For counts, the quantiles of the negative binomial with its predictive mean and variance.
    """
    X, X_test = competitors.standardize_features(train, test)
    predicted = competitors.fit_gpboost(X, train.y, train.task, train.loss)(
        X_test, test.task, predict_var=True
    )
    mu = predicted["mu"]
    variance = predicted["var"]
    tails = np.array([[1 - LEVEL], [1 + LEVEL]]) / 2
    if train.loss == "squared":
        return stats.norm.ppf(tails, mu, np.sqrt(variance)).T
    success = np.minimum(mu / variance, 1 - 1e-9)
    return stats.nbinom.ppf(tails, mu * success / (1 - success), success).T


def predict_intervals(train, test):
    """Our intervals, and the time that the fit spent on them as a fraction of the rest of its time."""
    spent = []

    def record_time(function):
        def call_timed(*args):
            start_time = time.process_time()
            result = function(*args)
            spent.append(time.process_time() - start_time)
            return result

        return call_timed

    model = mr.MRMTLRegressorCV(0, loss=train.loss, progress=False)
    with patch.multiple(
        tuned,
        calibrate_uncertainty=record_time(tuned.calibrate_uncertainty),
        mask_identified_terms=record_time(tuned.mask_identified_terms),
    ):
        record_time(model.fit)(train.table, train.y)
    return model.predict_interval(test.table, LEVEL), sum(spent[:-1]) / (spent[-1] - sum(spent[:-1]))


def measure_intervals(bounds, y):
    return np.mean((bounds[:, 0] <= y) & (y <= bounds[:, 1])), np.mean(bounds[:, 1] - bounds[:, 0])


def iterate_studies(directory, seeds):
    """Each table's name, its training size and its splits."""
    for name in REGRESSIONS:
        rows = public_data.load_dataset(directory, name)
        for fraction in TRAINING_FRACTIONS:
            yield name, f"{fraction:.0%}", [rows.split(fraction, seed) for seed in seeds]
    for name, size in {"sarcos": SARCOS_ROWS, **public_data.STRUCTURED}.items():
        rows = public_data.load_dataset(directory if name == "sarcos" else directory / "structured", name)
        yield name, f"{size} rows", [rows.split_by_count(size, seed) for seed in seeds]


def simulate_tasks(kind, n, d, m, loss, seed):
    """True intercepts and slopes for n tasks and some new ones, training rows and test rows."""
    rng = np.random.default_rng(seed)
    shape = (n + NEW_TASKS, d + 1)
    W = {
        "scattered": lambda: rng.normal(size=d + 1) + 0.5 * rng.normal(size=shape),
        "clusters": lambda: (
            rng.normal(size=(3, d + 1))[np.arange(shape[0]) % 3] + 0.1 * rng.normal(size=shape)
        ),
        "curves": lambda: rng.permutation(mr.datasets.make_curves(*shape, random_state=seed).weights),
        "identical": lambda: rng.normal(size=d + 1) + np.zeros(shape),
    }[kind]() * (0.2 if d > 100 else 0.5 if loss == "poisson" else 1)
    draw = {
        "squared": rng.normal,
        "poisson": lambda z: rng.poisson(np.exp(z)),
        "logistic": lambda z: rng.binomial(1, expit(z)),
    }[loss]

    def draw_rows(size):
        task = np.repeat(np.arange(len(W)), size)
        X = rng.normal(size=(len(task), d))
        return public_data.Rows(X, draw(W[task, 0] + (X * W[task, 1:]).sum(axis=1)), task, loss)

    return W, draw_rows(m), draw_rows(40)


def run_simulated_trial(kind, n, d, m, loss, seed):
    """The graphs' fraction of the blend, then the coverage of coefficients and of three kinds of task."""
    W, train, test = simulate_tasks(kind, n, d, m, loss, seed)
    estimator = mr.MRMTLClassifierCV if loss == "logistic" else mr.MRMTLRegressorCV
    old = train.select_rows(train.task < n)
    new = train.select_rows(train.task >= n)
    model = estimator(0, loss=loss, unknown_task="population", progress=False).fit(old.table, old.y)
    table = model.summary()
    inside = np.abs(table["estimate"] - W[:n].ravel()) <= stats.norm.ppf(0.95) * table["standard_error"]
    figures = [
        sum(member.weight for member in model.members_ if member.params["model"] == "MRMTL"),
        inside.mean(),
    ]
    if loss == "logistic":
        return figures + [np.nan] * 3

    def measure_coverage(rows):
        return measure_intervals(model.predict_interval(rows.table, LEVEL), rows.y)[0]

    later = test.select_rows(test.task >= n)
    figures += [measure_coverage(test.select_rows(test.task < n)), measure_coverage(later)]
    model.attach(new.table, new.y)
    return [*figures, measure_coverage(later)]


def run_quantile_trial(seed):
    """The fraction of new targets between the fits for 5% and 95%, with eight rows per task."""
    _, train, test = simulate_tasks(*SIMULATIONS[0], seed)
    models = (mr.MRMTLRegressorCV(0, loss=mr.Quantile(q), progress=False) for q in (0.05, 0.95))
    bounds = np.column_stack([model.fit(train.table, train.y).predict(test.table) for model in models])
    return measure_intervals(bounds, test.y)[0]


def report_simulations():
    table = []
    for design in SIMULATIONS:
        means = np.mean([run_simulated_trial(*design, seed) for seed in SIMULATED_SEEDS], axis=0)
        table.append([*design, *(f"{mean:.0%}".replace("nan%", "-") for mean in means)])
    header = [
        "Truth",
        "Tasks",
        "Features",
        "Rows",
        "Loss",
        "Graph",
        "Coefficients",
        "Known",
        "Unknown",
        "Attached",
    ]
    print_table("Simulated tasks", header, table)
    coverage = np.mean([run_quantile_trial(seed) for seed in SIMULATED_SEEDS])
    print(f"\nBetween the 5% and 95% quantile fits: {coverage:.1%}")


def report_tables(directory):
    table = []
    ratios = []
    for name, size, splits in iterate_studies(directory, SEEDS):
        trials = []
        for train, test in splits:
            bounds, added = predict_intervals(train, test)
            peer = predict_gpboost_intervals(train, test)
            trials.append([*measure_intervals(bounds, test.y), *measure_intervals(peer, test.y), added])
        covered, width, peer_covered, peer_width, added = np.mean(trials, axis=0)
        ratios.append(width / peer_width)
        figures = (
            f"{covered:.1%} {width:.3g} {peer_covered:.1%} {peer_width:.3g} {ratios[-1]:.3f} {added:.0%}"
        )
        table.append([name, size, *figures.split()])
    header = ["Data", "Training", "Covered", "Width", "Gpboost covered", "Its width", "Ratio", "Added time"]
    print_table("90% prediction intervals", header, table)
    print(f"\nRatio of widths: mean {np.mean(ratios):.3f}, median {np.median(ratios):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory of public data sets; without it, simulate")
    directory = parser.parse_args().data
    if directory:
        report_tables(directory)
    else:
        report_simulations()


if __name__ == "__main__":
    main()
