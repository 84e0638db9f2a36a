"""Build the frames that an estimator takes from table files. Each frame is indexed by row number."""

import argparse
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._utils.validation import Array, encode_labels
from ..estimators.predictor import Predictor
from ..estimators.preprocessing.columns import format_names, raise_cell_error, resolve_column_index
from ..estimators.preprocessing.labels import find_labels, is_number
from ..estimators.preprocessing.schema import TableSchema
from ..io.cells import MISSING_MARKERS, RawTable
from ..io.summary_rows import check_summary_rows
from ..io.tables import read_table
from ..io.times import parse_times
from ..modeling.terms.losses import Loss, as_loss
from .messages import describe_error, print_message
from .options import split_names

_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?")  # Row names that pandas has written, read and written again.


class Dataset(NamedTuple):
    """Training rows. The task is the first column of X, and classes in y are text or ordered categories."""

    X: pd.DataFrame
    y: Array
    weight: Array | None
    time: Array | None

    @property
    def has_classes(self) -> bool:
        return self.y.dtype.kind == "O"

    def encode_classes(self) -> Array:
        """Return the index of each row's class, in the order of a classifier's `classes_`."""
        return encode_labels("y", getattr(self.y, "codes", self.y))[1]

    def select_rows(self, mask: Array) -> Dataset:
        """Return the rows where `mask` is true."""
        return Dataset._make(None if part is None else part[mask] for part in self)


def read_training_data(args: argparse.Namespace, task_feature_names: Collection[str] = ()) -> Dataset:
    """Read the table of `fit` or `compare`. --ignore and --categorical may also list `task_feature_names`."""
    table = read_table(args.table, [args.task, args.target], args.encoding, args.decimal, args.sheet)

    def resolve_names(arguments: Iterable[str | None]) -> list[str]:
        names = split_names([item for item in arguments if item is not None], table.names)
        return [
            table.resolve_name(name)
            for name in names
            if name in table.names or name not in task_feature_names
        ]

    task = table.resolve_name(args.task)
    target = table.resolve_name(args.target)
    offsets = resolve_names([args.offset, args.exposure])
    categorical = resolve_names(args.categorical)
    excluded = {task, target, *offsets, *resolve_names([args.weight, args.time, *args.ignore])}
    features = list(dict.fromkeys(resolve_names(args.features))) or [
        name for name in table.names if name not in excluded and not _SAVED_INDEX.fullmatch(name)
    ]
    if "" in features:
        raise ValueError(f"column {table.names.index('') + 1} has no name; name it, or give --features")
    if not pd.Index([task, target, *offsets, *dict.fromkeys(features)]).is_unique:
        raise ValueError("the task, the target, the features and any offset must be different columns")
    numeric = [target, *features, *offsets, *resolve_names([args.weight])]
    table = table.infer_decimal_mark(name for name in numeric if name not in categorical)

    tasks = table.parse_tasks(task)
    if task not in categorical:
        check_summary_rows(tasks, table.coerce_numbers(target)[0], "list the column in --categorical")
    _warn_similar_labels(tasks.cat.categories)
    columns = [tasks, *_parse_features(table, features, categorical), *map(table.parse_numbers, offsets)]
    if args.classes:
        args.loss = args.loss or "ordinal"
    y = _parse_target(table, target, target in categorical or bool(args.classes), args.loss)
    data = build_dataset(args, table, pd.concat(columns, axis=1), y, features)
    if args.loss == "ordinal":
        return data._replace(y=pd.Categorical(data.y, _order_classes(y, args.classes), ordered=True))
    if args.classes:
        raise ValueError("--classes gives an order, which only --loss ordinal uses")
    return data


def _order_classes(y: pd.Series, arguments: list[str] | None) -> list[str]:
    """Return the ordinal classes, the lowest first: as --classes lists them, or numbers by value."""
    labels = sorted(y.dropna().unique())
    if arguments:
        classes = list(dict.fromkeys(split_names(arguments, labels)))
        is_unlisted = y.notna() & ~y.isin(classes)
        if is_unlisted.any():
            raise_cell_error(y, is_unlisted, "is not listed in --classes")
        return classes
    if not all(map(is_number, labels)):
        raise ValueError(
            f"--loss ordinal needs the order of {format_names(labels)}; list them after --classes"
        )
    return sorted(labels, key=lambda label: float(label.replace(",", ".").replace("−", "-")))


def read_task_features(args: argparse.Namespace) -> tuple[list[str], pd.DataFrame]:
    """Return all column names of --task-features, and the columns in use, indexed by task label."""
    try:
        table = read_table(args.task_features, [args.task], args.encoding, args.decimal)
        tasks = table.parse_tasks(args.task)
        categorical = split_names(args.categorical, table.names)
        excluded = [tasks.name, *split_names(args.ignore, table.names)]
        names = [name for name in table.names if name not in excluded]
        table = table.infer_decimal_mark(name for name in names if name not in categorical)
        frame = pd.concat([tasks, *_parse_features(table, names, categorical)], axis=1)
        check_complete(table, frame, names, "impute" in args.missing)
        if not tasks.is_unique:
            raise_cell_error(tasks, tasks.duplicated(), "has a row already")
    except ValueError as error:
        raise ValueError(f"in --task-features, {describe_error(error)}") from None
    return table.names, frame[names].set_axis(tasks.astype(object))


def check_model(model: object, path: Path) -> None:
    """Raise ValueError unless `model`, from `path`, was fitted on named columns that include the task."""
    if not isinstance(model, Predictor):
        raise ValueError(f"{path} holds a Solution, not an estimator; only Python can use it")
    if model.task_column is None:
        raise ValueError(
            "the model has no task column, since y had a column per task; only Python can use it"
        )
    if not model.model_.schema.has_names:
        raise ValueError("the model has no column names; fit it with `mrmtl fit`, or on a DataFrame")


def read_model_inputs(
    args: argparse.Namespace, model: Predictor, *numeric_names: str | None
) -> tuple[RawTable, pd.DataFrame, list[str]]:
    """Return the table, the columns that `model` takes with the task first, and the names of its features.

    `numeric_names` are further columns that may show the decimal mark.
    """
    schema = model.model_.schema
    names = schema.columns.tolist()
    assert model.task_column is not None
    task = names[resolve_column_index(names, model.task_column)]
    shared = schema.shared or schema
    categories = schema.categories | shared.categories
    levels = {names[index]: {*item.levels, *item.unused} for index, item in categories.items()}
    numeric = [name for name in names if name != task and name not in levels]
    table = read_table(args.table, names, args.encoding, args.decimal, args.sheet)
    table = table.infer_decimal_mark(filter(None, [*numeric, *numeric_names]))
    columns = [
        table.parse_tasks(task, set(model.model_.tasks.tolist())),
        *(table.parse_labels(name, MISSING_MARKERS, known) for name, known in levels.items()),
        *map(table.parse_numbers, numeric),
    ]
    X = pd.concat(columns, axis=1, keys=[task, *levels, *numeric])
    return table, X, schema.columns[np.union1d(schema.features, shared.features)].tolist()


def _parse_features(table: RawTable, names: Iterable[str], categorical: Collection[str]) -> list[pd.Series]:
    advice = "leave the column out with --ignore, or take it as written with --categorical"
    return [
        table.parse_labels(name) if name in categorical else table.parse_column(name, advice)
        for name in names
    ]


def _warn_similar_labels(labels: Iterable[str]) -> None:
    spellings: dict[str, str] = {}
    for label in labels:
        first = spellings.setdefault(label.casefold().removesuffix(".0"), label)
        if first != label:
            print_message(
                "warning", f"{first!r} and {label!r} are two tasks; if they are one, spell them alike"
            )
            return


def _parse_target(table: RawTable, name: str, is_categorical: bool, loss: str | Loss | None) -> pd.Series:
    """Unless `loss` decides, a target of text or of exactly two numbers is categorical."""
    if loss and not as_loss(loss).categorical:
        return parse_numeric_target(table, name, as_loss(loss))
    if is_categorical:
        return table.parse_labels(name)
    y = table.parse_column(name, "take the column as classes with --categorical", is_feature=False)
    if y.dtype == "category" or (y.nunique() != 2 and not loss):
        return y
    if y.nunique() > 2 and (y % 1).any():
        advice = "for proportions give --loss binomial and the trials as --weight, or else --categorical"
        raise_cell_error(table[name], y % 1 > 0, f"is not a class; {advice}")
    # 1 and 1.0 are one class, which keeps its first spelling.
    return table.parse_labels(name).groupby(y).transform("first")


def parse_numeric_target(table: RawTable, name: str, loss: Loss) -> pd.Series:
    """Return a regression target, which must lie in the domain of `loss`."""
    y = table.parse_numbers(name, ", which this loss needs")
    is_invalid = ~loss.accepts(y.to_numpy()) & y.notna()
    if is_invalid.any():
        reason = f"is out of range: under the {type(loss).__name__} loss, targets must be {loss.target_rule}"
        raise_cell_error(table[name], is_invalid, reason)
    return y


def build_dataset(
    args: argparse.Namespace, table: RawTable, X: pd.DataFrame, y: pd.Series, features: list[str]
) -> Dataset:
    """Add the weights and times to X and y, and apply --missing."""
    weight = table.parse_numbers(args.weight) if args.weight else None
    if weight is not None and (weight < 0).any():
        raise_cell_error(table[args.weight], weight < 0, "is negative, which a weight cannot be")
    time = parse_times(table, args.time, args.time_format) if args.time else None
    required = pd.concat([X.drop(columns=features), y, weight, time], axis=1)
    if "impute" not in args.missing:
        required = pd.concat([required, X[features]], axis=1)
    if "drop" not in args.missing:
        table.check_missing(required, "fill it in, add --missing drop, or for a feature add --missing impute")
    is_complete = required.notna().all(axis=1).to_numpy()
    if not is_complete.any():
        raise ValueError(f"every row has a missing value: {_format_missing_counts(required)}")
    if not is_complete.all():
        counts = f"{np.sum(~is_complete):,} of {len(X):,} rows"
        print_message("note", f"dropped {counts} for missing values: {_format_missing_counts(required)}")
    arrays = (None if column is None else column.to_numpy() for column in (y, weight, time))
    dataset = Dataset._make([X, *arrays]).select_rows(is_complete)
    report_imputed(dataset.X)
    return dataset


def check_complete(table: RawTable, X: pd.DataFrame, features: list[str], impute: bool) -> None:
    """Raise CellError for a missing value in X, unless it is in one of `features` and `impute` is true."""
    table.check_missing(X.drop(columns=features), "fill it in")
    if not impute:
        table.check_missing(X[features], "fill it in, or give --missing impute")


def report_imputed(X: pd.DataFrame) -> None:
    """Print how many cells of each column will be imputed."""
    counts = _format_missing_counts(X)
    if counts:
        print_message("note", f"filled in missing values: {counts}")


def report_unseen_levels(X: pd.DataFrame, schema: TableSchema) -> None:
    """Print how many rows of each shared category have a level without an estimated effect."""
    if schema.shared is None:
        return
    for index, category in schema.shared.categories.items():
        column = X[schema.columns[index]].dropna()
        unseen = column[category.encode_column(column) < 0]
        if len(unseen):
            levels = f"an unseen level of {column.name!r}, such as {unseen.iloc[0]!r}"
            print_message(
                "note", f"{len(unseen):,} of {len(X):,} rows have {levels}, whose effect is taken as 0"
            )


def _format_missing_counts(frame: pd.DataFrame) -> str:
    return ", ".join(f"{count:,} in {name!r}" for name, count in frame.isna().sum().items() if count)


def mask_known_tasks(tasks: pd.Series, known: Array) -> Array:
    """Return a mask of the rows whose task matches one of the labels `known`."""
    return find_labels(tasks.cat.categories.to_numpy(object), known)[tasks.cat.codes] >= 0
