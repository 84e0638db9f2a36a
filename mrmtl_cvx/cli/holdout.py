"""The held-out errors that `mrmtl fit` prints. Nothing here is fitted or tuned on the held-out rows."""

import warnings

import numpy as np
import pandas as pd

from .._utils.display import Table
from .._utils.validation import Array, encode_labels
from ..baselines.comparison import compute_row_errors, select_training_rows
from ..errors import ConvergenceWarning
from ..estimators.base import Estimator
from ..model_selection import latest_rows, time_splits
from ..modeling.terms.losses import Loss
from .frames import Dataset

RANDOM_FOLD_COUNT = 5
_BASELINES = ["per-task", "pooled"]
_LAST_VALUE = "last value"
_HEADINGS = {"squared error": "root mean squared error", "absolute error": "mean absolute error"}


def fit_dataset(model: Estimator, data: Dataset) -> Estimator:
    """Fit `model`, and tune it in time order if `data` has times."""
    if hasattr(model, "cv"):
        model.set_params(cv=_build_folds(data))
    return model.fit(data.X, data.y, data.weight)


def _build_folds(data: Dataset) -> int | list[tuple[Array, Array]]:
    return (data.time is not None and time_splits(data.time)) or RANDOM_FOLD_COUNT


def evaluate_holdout(model: Estimator, data: Dataset, fraction: float, seed: int) -> Table:
    """Hold out `fraction` of the rows, and return the errors of `model` and the baselines on them."""
    if data.weight is not None:
        data = data.select_rows(data.weight > 0)
    data, train, note = _split_dataset(data, fraction, seed)
    if train.all():
        return Table(f"Held-out error: not measured, since {note}", (), [])
    training_data = data.select_rows(train)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # The table reports it.
        fit_dataset(model, training_data)
    tasks, classes = _encode_labels(data)
    y = data.y if classes is None else classes
    errors = compute_row_errors(
        model, _BASELINES, data.X, y, tasks, train, data.weight, _build_folds(training_data), seed
    )

    methods = ["MRMTL", *_BASELINES]
    if data.time is not None:
        methods.append(_LAST_VALUE)
        for measure, values in _measure_last_values(model.model_.loss, y, tasks, data.time, train).items():
            errors[measure][_LAST_VALUE] = values

    weight = None if data.weight is None else data.weight[~train]
    means = pd.DataFrame(errors).map(np.average, weights=weight, na_action="ignore").loc[methods]
    if "squared error" in means:
        means["squared error"] **= 0.5
    cells = means.rename(columns=_HEADINGS).map("{:.4g}".format, na_action="ignore")
    best = cells.iloc[:, 0].astype(float).idxmin()
    if best != "MRMTL":
        gain = 1 - means.loc[best].iloc[0] / means.iloc[0, 0]
        name = best if best == _LAST_VALUE else f"{best} fit"
        note += f" The {name} beat MRMTL on them: its {cells.columns[0]} is {gain:.2%} lower."
    if not model.certificate_.ok:
        cells = cells.rename({"MRMTL": "MRMTL (not certified)"})
    title = (
        f"Held-out error on {np.sum(~train):,} rows, of fits tuned and trained on the other {train.sum():,}"
    )
    return Table(title, ["model", *cells], list(cells.fillna("-").itertuples()), note)


def _measure_last_values(loss: Loss, y: Array, tasks: Array, time: Array, train: Array) -> dict[str, Array]:
    """Return the test rows' errors when each task repeats its latest training target.

    Several rows at that time give their mean, or their most frequent class.
    """
    rows = pd.DataFrame({"task": tasks, "time": time, "y": y})[train]
    latest = rows[rows["time"] == rows.groupby("task")["time"].transform("max")].groupby("task")["y"]
    values = latest.agg(lambda group: group.mode().iloc[0]) if loss.categorical else latest.mean()
    predictions = values.loc[tasks[~train]].to_numpy()
    if loss.categorical:
        return {"error rate": 1.0 * (predictions != y[~train])}
    return loss.compute_errors(y[~train], loss.apply_link(predictions) if loss.has_link else predictions)


def _split_dataset(data: Dataset, fraction: float, seed: int) -> tuple[Dataset, Array, str]:
    """Return the rows in use, a mask of the training rows, and a note that explains the split."""
    tasks, classes = _encode_labels(data)
    if data.time is None:
        train = select_training_rows(tasks, classes, 1 - fraction, seed)
        if train.all():
            return data, train, "no task has a row to spare"
        return data, train, "The rows were drawn at random within each task; to test a forecast, give --time."
    train = ~latest_rows(data.time, fraction)
    is_seen = np.isin(tasks, tasks[train])
    if classes is not None:
        is_seen &= np.isin(classes, classes[train]) & (np.ptp(classes[train]) > 0)
    if train[is_seen].all():
        return data, train[is_seen], "the earlier rows have too few of the later rows' tasks or classes"
    note = "They are the latest rows, and tuning kept to time order too."
    note += " The last value is each task's latest in training."
    if not is_seen.all():
        note += f" Another {np.sum(~is_seen):,} were left out, since their task or class had no earlier rows."
    return data.select_rows(is_seen), train[is_seen], note


def _encode_labels(data: Dataset) -> tuple[Array, Array | None]:
    """Return each row's task index, and its class index or None for a regression."""
    classes = data.encode_classes() if data.has_classes else None
    return encode_labels("task", data.X.iloc[:, 0])[1], classes
