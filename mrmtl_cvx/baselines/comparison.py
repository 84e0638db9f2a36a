"""Compare MRMTL with four baselines, each tuned on training rows and evaluated on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp
from joblib import Parallel, delayed
from numpy.typing import ArrayLike
from sklearn.utils.validation import column_or_1d

from .._utils.display import Table, Tabular
from .._utils.progress import create_progress_bar
from .._utils.validation import Array, encode_labels, is_sparse, validate_array, validate_integer
from ..estimators import MRMTLClassifierCV, MRMTLRegressorCV
from ..estimators.base import Estimator
from ..estimators.preprocessing.columns import (
    TableLike,
    as_table,
    get_column_names,
    get_task_labels,
    resolve_column_index,
)
from ..estimators.preprocessing.schema import infer_schema, should_impute
from ..estimators.responses import compute_class_probabilities, select_classes
from ..estimators.tuning.smoothing import with_derivatives
from ..model_selection import split_within_tasks, task_folds
from ..modeling import Problem
from ..modeling.data import compute_row_products
from ..modeling.terms.losses import KinkedLoss, Loss, SmoothLoss, as_loss
from ..modeling.terms.ordinal import Ordinal
from ..optimization.solve import solve
from .tuning import prepare_folds, tune_method

BASELINES = ("per-task", "pooled", "RegMTL", "cCMTL")
MAX_PRINTED_TASKS = 30  # More do not fit on a screen.


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Tabular):
    """The held-out error of each method.

    Attributes:
        train: a mask of the rows of the table that were used for tuning and fitting.
        task: the task label of each held-out row.
        row_errors: for each measure, the main one first, and each method, the error on each held-out row.
    """

    train: Array
    task: Array
    row_errors: dict[str, dict[str, Array]]

    @property
    def measure(self) -> str:
        """The name of the main measure of error."""
        return next(iter(self.row_errors))

    @property
    def errors(self) -> dict[str, float]:
        """Each method's mean error over all held-out rows."""
        return {method: float(errors.mean()) for method, errors in self.row_errors[self.measure].items()}

    @property
    def tasks(self) -> Array:
        """The sorted labels of the tasks that have held-out rows."""
        return encode_labels("task", self.task)[0]

    @property
    def task_errors(self) -> dict[str, Array]:
        """Each method's mean error on each of `tasks`."""
        _, index = encode_labels("task", self.task)
        by_method = self.row_errors[self.measure]
        return {name: np.bincount(index, errors) / np.bincount(index) for name, errors in by_method.items()}

    def per_task(self) -> Table:
        """Return a printable table of `task_errors`, with one row per task."""
        return Table(f"Held-out {self.measure}", ("task", "rows", *self.errors), self._format_task_rows(""))

    def table(self) -> Table:
        task_errors = self.task_errors
        task_count = len(self.tasks)
        rows = [
            (measure, f"{len(self.task):,}", *(f"{errors.mean():.4g}" for errors in by_method.values()))
            for measure, by_method in self.row_errors.items()
        ]
        wins = [np.sum(errors < task_errors["per-task"]) for errors in task_errors.values()]
        rows.append(("tasks that gain", "", "", *(f"{count:,} of {task_count:,}" for count in wins[1:])))
        note = f"MRMTL is {self._describe_difference('per-task')}, and {self._describe_difference('pooled')}."
        task_rows = self._format_task_rows("task ")
        if task_count > MAX_PRINTED_TASKS:
            order = np.argsort(task_errors["MRMTL"] - task_errors["per-task"], stable=True)
            task_rows = [task_rows[index] for index in (*order[:5], *order[-5:])]
            note += " The tasks shown are the five that it helps most and the five that it helps least."
        best = min(self.errors, key=self.errors.__getitem__)
        title = f"Held-out {self.measure} on {task_count:,} tasks: lowest for {best}"
        return Table(title, ("", "rows", *task_errors), rows + task_rows, note)

    def _format_task_rows(self, prefix: str) -> list[tuple[str, ...]]:
        tasks, index = encode_labels("task", self.task)
        return [
            (f"{prefix}{task}", f"{row_count:,}", *(f"{error:.4g}" for error in errors))
            for task, row_count, *errors in zip(
                tasks.tolist(), np.bincount(index), *self.task_errors.values()
            )
        ]

    def _describe_difference(self, baseline: str) -> str:
        """Describe MRMTL's paired relative difference from `baseline`, ± two standard errors."""
        errors = self.row_errors[self.measure]
        differences = (errors["MRMTL"] - errors[baseline]) / (errors[baseline].mean() or 1)
        mean = differences.mean()
        margin = 2 * differences.std(ddof=1) / len(differences) ** 0.5 if len(differences) > 1 else np.inf
        relation = "better than" if mean < 0 else "worse than"
        if abs(mean) <= margin:
            relation = "not clearly different from"
        return f"{relation} {baseline} ({mean:+.1%} ± {margin:.1%})"


def compare(
    X: TableLike,
    y: ArrayLike,
    task_column: int | str,
    *,
    loss: str | Loss = "auto",
    missing: str = "error",
    train_share: float = 0.7,
    cv: int = 5,
    random_state: int | None = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Hold out rows of each task, and report the error of per-task, pooled, RegMTL, cCMTL and MRMTL fits.

    MRMTL is the default CV estimator. The others are linear models with an intercept on standardized or
    whitened features, with the same loss, tuned by cross-validation on the same training rows.

    Args:
        X: the features and the task column, as for the estimators.
        y: each row's target: a number or a class.
        task_column: the name or index of the column with each row's task.
        loss: a loss with a fast path. "auto" classifies a y of text or two values, as the estimator does,
            and is otherwise squared. With "ordinal", all baselines but the pooled one use
            MRMTL's thresholds.
        missing: "error", or "impute" to replace missing features by their means in the training rows.
        train_share: the fraction of each task's rows to train on. A task's only row is never held out.
        cv: the number of folds for tuning.
        random_state: the seed of the split and the folds.
        n_jobs: the number of fits that joblib runs in parallel.
        progress: whether to show a progress bar on a terminal after three seconds.

    Returns:
        The `Comparison`, which prints as a table.

    Raises:
        ValueError: if X or y is invalid, the loss has neither a fast path nor a link, or there are too few
            rows for a test set and two folds.
    """
    tasks, index = encode_labels("task", get_task_labels(X, task_column))
    y, is_classification = _encode_targets(column_or_1d(y), loss, len(index))
    train = select_training_rows(index, y if is_classification else None, train_share, random_state)
    if train.all() or task_folds(index[train], validate_integer("cv", cv, 2), random_state).max() < 1:
        raise ValueError(
            f"too few rows for a test set and 2 non-empty folds: {len(y)} rows in {len(tasks)} tasks, "
            f"with {train_share=}"
        )

    X = as_table(X)
    schema = infer_schema(X, [resolve_column_index(get_column_names(X), task_column)], train.astype(float))
    features = schema.encode_table(X, should_impute(missing))
    table = sp.hstack([features, index[:, None]], "csr") if is_sparse(features) else np.c_[features, index]
    estimator = MRMTLClassifierCV if is_classification else MRMTLRegressorCV
    model = estimator(-1, loss=loss, cv=cv, random_state=random_state, n_jobs=n_jobs, progress=progress)
    model.fit(table[train], y[train])
    errors = compute_row_errors(
        model, BASELINES, table, y, index, train, None, cv, random_state, n_jobs, progress
    )
    if next(iter(errors)) != "absolute error":
        errors.pop("absolute error", None)
    return Comparison(train, tasks[index[~train]], errors)


def select_training_rows(
    task: Array, classes: Array | None, fraction: float, random_state: int | None
) -> Array:
    """Return a mask of a random `fraction` of each task's rows, extended to include every class."""
    train = split_within_tasks(task, fraction, random_state)
    if classes is not None:
        labels, first_rows = np.unique(classes, return_index=True)
        train[first_rows[~np.isin(labels, classes[train])]] = True
    return train


def compute_row_errors(
    model: Estimator,
    baselines: Sequence[str],
    X: TableLike,
    y: Array,
    index: Array,
    train: Array,
    weight: Array | None = None,
    cv: int | Sequence[tuple[Array, Array]] = 5,
    random_state: int | None = 0,
    n_jobs: int | None = None,
    progress: bool = False,
) -> dict[str, dict[str, Array]]:
    """Tune baselines on the training rows, and measure them and `model` on the other rows.

    Args:
        model: an estimator that was fitted on the training rows.
        baselines: methods of `tune_method`.
        X: all rows, with the columns that `model` expects.
        y: each row's target, or the index of its class in `model.classes_`.
        index: each row's task index.
        train: a mask of the training rows.
        weight: each row's weight.
        cv: the number of folds, or the training and test indices of each among the training rows.
        random_state, n_jobs, progress: as in `compare`.

    Returns:
        The errors, as in `Comparison.row_errors`.
    """
    loss = model.model_.loss
    rows = model.encode_rows(X)
    features = rows.stack_features()
    Y = y[None].astype(float)
    if loss.binary:
        positive_classes = np.arange(y.max() + 1) if y.max() > 1 else 1
        Y = np.where(y == np.c_[positive_classes], 1.0, -1.0)
    create_folds = partial(
        prepare_folds,
        features[train],
        Y[:, train],
        index[train],
        weight=None if weight is None else weight[train],
        offset=rows.offset[train],
        cv=cv,
        random_state=random_state,
    )
    losses = dict.fromkeys([*baselines, "MRMTL"], loss)
    folds = dict.fromkeys(baselines, create_folds(loss))
    if isinstance(loss, Ordinal) and "pooled" in folds:  # Without task effects, the thresholds lie closer.
        data = folds["pooled"][0].data
        pooled = Problem(
            data.Z, data.Y[0], 0 * data.index, "ordinal", sample_weight=data.weight, offset=data.offset
        )
        losses["pooled"] = solve(pooled).loss
        folds["pooled"] = create_folds(losses["pooled"])
    methods = create_progress_bar("baselines", None if progress else False, baselines)
    fits = Parallel(n_jobs)(delayed(tune_method)(method, *folds[method]) for method in methods)

    task = index[~train]
    scores = {}
    for method, (slopes, intercepts) in zip(baselines, fits):
        products = [compute_row_products(features[~train], W, task) for W in slopes]
        scores[method] = products + intercepts[:, task] + rows.offset[~train]
    scores["MRMTL"] = model.model_.predict_scores(rows)[:, ~train]
    errors: dict[str, dict[str, Array]] = {}
    for method in scores:
        for measure, values in _measure_errors(losses[method], y[~train], scores[method]).items():
            errors.setdefault(measure, {})[method] = values
    return errors


def _encode_targets(y: Array, loss: str | Loss, row_count: int) -> tuple[Array, bool]:
    """Return the targets as numbers or as class indices, and whether they are classes."""
    if len(y) != row_count:
        raise ValueError(f"y must have a value for each of the {row_count} rows of X, not {len(y)}")
    labels, index = encode_labels("y", y)
    if loss == "auto":
        loss = "logistic" if len(labels) == 2 or isinstance(labels[0], str) else "squared"
    loss = as_loss(loss)
    if not isinstance(with_derivatives(loss), SmoothLoss | KinkedLoss):
        raise ValueError(f"compare needs a loss with a fast path or a link, which {loss!r} does not have")
    if loss.categorical:
        if len(labels) < 2:
            raise ValueError(f"y has only one class, {labels.item()!r}")
        return index, True
    y = validate_array("y", y, (row_count,))
    loss.check_targets(y)
    return y, False


def _measure_errors(loss: Loss, y: Array, scores: Array) -> dict[str, Array]:
    """Return each row's error by each measure that suits the loss, from `scores`, (outputs, rows)."""
    if not loss.categorical:
        return loss.compute_errors(y, scores[0])
    errors = {}
    if loss.has_link:
        errors["log loss"] = -np.log(compute_class_probabilities(loss, scores)[np.arange(len(y)), y])
    errors["error rate"] = (select_classes(loss, scores) != y).astype(float)
    return errors
