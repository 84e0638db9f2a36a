"""The tuned estimators beside gpboost and lme4, each at its fastest settings of equal accuracy."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, mean_squared_error
from threadpoolctl import threadpool_limits

from . import competitors, public_data
from .common import format_duration, measure_time, parse_data_arguments, print_table, require_certified

TABLES = ("school", "chem97", "contraception")
TRAIN_FRACTION = 0.75
SEED_COUNT = 3
_LME4_TIMEOUT = 60  # Seconds. Beyond this, lme4 is not the faster peer.

# Uncorrelated slopes, no derivative checks, and for classes no adaptive quadrature. R's start is not timed.
_LME4_SCRIPT = """
suppressMessages(library(lme4))
args <- commandArgs(TRUE); train <- read.csv(args[1]); test <- read.csv(args[2]); model <- as.formula(args[3])
fit <- function() suppressMessages(suppressWarnings(
  if (args[4] == "squared") lmer(model, train, control = lmerControl(calc.derivs = FALSE))
  else glmer(model, train, binomial, nAGQ = 0, control = glmerControl("nloptwrap", calc.derivs = FALSE))))
seconds <- system.time(fitted <- fit())[["elapsed"]]
if (seconds < 3) for (run in 1:3) seconds <- min(seconds, system.time(fit())[["elapsed"]])
cat(seconds, predict(fitted, test, type = "response", allow.new.levels = TRUE))
"""


def time_mrmtl(train, test):
    seconds, (_, model) = measure_time(lambda: competitors.predict_mrmtl(train, test.select_rows(slice(1))))
    require_certified(model.solution_)
    if train.loss == "logistic":
        return seconds, model.predict_proba(test.table)[:, 1]
    return seconds, model.predict(test.table)


def time_gpboost(train, test):
    X, X_test = competitors.standardize_features(train, test)
    seconds, predict = measure_time(lambda: competitors.fit_gpboost(X, train.y, train.task, train.loss))
    return seconds, predict(X_test, test.task)["mu"]


def time_lme4(train, test):
    """NaN where R or lme4 is missing, or too slow."""
    matrices = competitors.standardize_features(train, test)
    fixed, slopes = (
        " + ".join(["1", *(f"x{k}" for k in columns)])
        for columns in competitors.select_effects(matrices[0], train.task)
    )
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("fit.R", "train.csv", "test.csv")]
        paths[0].write_text(_LME4_SCRIPT, "ascii")
        for X, rows, path in zip(matrices, (train, test), paths[1:]):
            pd.DataFrame(X).add_prefix("x").assign(y=rows.y, task=rows.task).to_csv(path)
        command = ["Rscript", *paths, f"y ~ {fixed} + ({slopes} || task)", train.loss]
        try:
            process = subprocess.run(command, capture_output=True, check=True, timeout=_LME4_TIMEOUT)
        except OSError, subprocess.SubprocessError:
            return np.nan, None
    seconds, *predictions = map(float, process.stdout.split())
    return seconds, np.array(predictions)


def compare_methods(directory, name):
    results = []
    for seed in range(SEED_COUNT):
        train, test = public_data.load_dataset(directory, name).split(TRAIN_FRACTION, seed)
        error = log_loss if train.loss == "logistic" else mean_squared_error
        fits = (method(train, test) for method in (time_mrmtl, time_gpboost, time_lme4))
        results.append([(seconds, np.nan if z is None else error(test.y, z)) for seconds, z in fits])
    times = np.median(results, axis=0)[:, 0]
    errors = np.mean(results, axis=0)[:, 1]
    cells = [f"{format_duration(t)}, {e:.4g}" if np.isfinite(t) else "not run" for t, e in zip(times, errors)]
    return name, *cells, f"{np.nanmin(times[1:]) / times[0]:.2f}"


if __name__ == "__main__":
    args = parse_data_arguments(__doc__)
    import gpboost as _  # noqa: F401  Its threads can be limited only once it is loaded.

    with threadpool_limits(1):
        rows = [compare_methods(args.data, name) for name in TABLES if args.only in name]
    print_table(
        "Against mixed models",
        ["Table", "Ours: time, test loss", "gpboost", "lme4", "Ratio to the faster"],
        rows,
    )
