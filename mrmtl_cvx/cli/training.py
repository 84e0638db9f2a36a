"""Build and fit the estimator that the options of `mrmtl fit` describe."""

import argparse
import sys
import warnings

import pandas as pd
from joblib import Parallel, cpu_count, delayed
from sklearn.base import clone

from .._utils.display import Table
from .._utils.validation import Label
from ..estimators import MRMTLClassifier, MRMTLClassifierCV, MRMTLRegressor, MRMTLRegressorCV
from ..estimators.base import Estimator
from ..estimators.preprocessing.columns import find_column, normalize_name
from ..modeling.terms.constraints import WeightBounds
from .frames import Dataset, read_task_features, read_training_data
from .holdout import evaluate_holdout, fit_dataset
from .options import split_names

MIN_PARALLEL_ROWS = 10_000  # A smaller search ends before a second process has started.


def train_estimator(
    args: argparse.Namespace, hyperparameters: dict[str, float]
) -> tuple[Estimator, int, list[Table]]:
    """Return the fitted model, its row count, and the table of held-out errors unless --holdout is 0."""
    if args.exposure and not args.loss:
        args.loss = "poisson"
    task_feature_names, task_features = read_task_features(args) if args.task_features else ([], None)
    data = read_training_data(args, task_feature_names)
    model = _build_estimator(args, hyperparameters, data, task_features)
    # The held-out error needs a second search. For a large table, it overlaps the fit on all rows.
    is_parallel = not hyperparameters and args.jobs is None and len(data.y) >= MIN_PARALLEL_ROWS
    jobs = [delayed(evaluate_holdout)(clone(model), data, args.holdout, args.seed)] if args.holdout else []
    tables = Parallel(2 if jobs and is_parallel and cpu_count() > 1 else 1, return_as="generator")(jobs)
    try:
        if not hyperparameters:
            model.set_params(progress=sys.stderr.isatty())
        return fit_dataset(model, data), len(data.y), list(tables)
    finally:
        with warnings.catch_warnings(action="ignore"):  # After an error, joblib warns of unused results.
            tables.close()


def _build_estimator(
    args: argparse.Namespace,
    hyperparameters: dict[str, float],
    data: Dataset,
    task_features: pd.DataFrame | None,
) -> Estimator:
    names = data.X.columns.tolist()
    is_classifier = data.has_classes
    model: Estimator
    if hyperparameters:
        model = (MRMTLClassifier if is_classifier else MRMTLRegressor)(names[0])
    else:
        model = (MRMTLClassifierCV if is_classifier else MRMTLRegressorCV)(
            names[0], task_features=task_features, random_state=args.seed, n_jobs=args.jobs, progress=False
        )
    lower = _build_zero_bounds(args.nonnegative, data.X)
    upper = _build_zero_bounds(args.nonpositive, data.X)
    return model.set_params(
        loss=args.loss or "auto",
        shared_columns=_resolve_shared_columns(args.shared, names) or None,
        constraints=(WeightBounds(lower, upper),) if lower or upper else (),
        missing="impute" if "impute" in args.missing else "error",
        offset_column=args.offset and names[find_column(names, args.offset)],
        exposure_column=args.exposure and names[find_column(names, args.exposure)],
        **hyperparameters,
    )


def _resolve_shared_columns(arguments: list[str], names: list[str]) -> list[str]:
    try:
        return [names[1 + find_column(names[1:], name)] for name in split_names(arguments, names)]
    except ValueError as error:
        raise ValueError(f"--shared takes features, and among those {error}") from None


def _build_zero_bounds(arguments: list[str], X: pd.DataFrame) -> dict[Label, float | None] | None:
    """Return a bound of 0 for each named coefficient. A Boolean column stands for its one indicator."""
    terms = dict(zip(X, X))
    for name, column in X.select_dtypes("category").items():
        levels = sorted(column.cat.categories)
        if list(map(str.lower, levels)) in (["false", "true"], ["no", "yes"]):
            terms[name] = f"{name}={levels[1]}"
    terms = {normalize_name(name): term for name, term in terms.items()} | terms
    names = split_names(arguments, list(X))
    return {terms.get(name) or terms.get(normalize_name(name), name): 0.0 for name in names} or None
