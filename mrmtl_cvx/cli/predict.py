"""Predict each row of a table with a saved model, as CSV with the column "prediction"."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

from .._utils.files import write_atomically
from .messages import print_message
from .options import add_column_list, add_reading_options, check_outputs, parse_table_path, split_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from `mrmtl fit -o` or `save`")
    add_reading_options(parser)
    parser.add_argument(
        "-o", "--output", type=parse_table_path, metavar="FILE", help="instead of standard output"
    )
    add_column_list(parser, "--keep", "columns to copy to the output, such as IDs")
    parser.add_argument("--probabilities", action="store_true", help="add each class's probability")
    parser.add_argument(
        "--interval", type=float, metavar="LEVEL", help='add the columns "lower" and "upper", as for 0.9'
    )
    parser.add_argument("--weight", metavar="COLUMN", help="for --interval, each proportion's trial count")
    parser.add_argument(
        "--unknown-task",
        choices=("error", "population"),
        help="for a task that the model has not seen, stop or use the mean of all tasks (default: as fitted)",
    )
    parser.add_argument(
        "--missing",
        choices=("error", "impute"),
        help="for a missing feature, stop or impute its training mean (default: as fitted)",
    )


def run(args: argparse.Namespace) -> int:
    from ..estimators.preprocessing.columns import raise_cell_error
    from ..io.model_file import load_predictor
    from ..io.tables import write_table
    from . import frames

    check_outputs([args.output], [args.model, args.table])
    if args.interval is not None and not 0 < args.interval < 1:
        raise ValueError(f"--interval must be between 0 and 1, such as 0.9, not {args.interval:g}")
    if args.weight and not args.interval:
        raise ValueError("--weight changes only intervals; give --interval too")
    model = load_predictor(args.model)
    frames.check_model(model, args.model)
    fitted = model.model_
    if args.interval and (fitted.loss.categorical or not hasattr(model, "cv")):
        raise ValueError("--interval needs a tuned regression: one fitted without --C, --gamma and --gamma0")
    if args.probabilities and not (fitted.loss.categorical and fitted.loss.has_link):
        raise ValueError("--probabilities needs a classifier with the logistic, multinomial or ordinal loss")
    model.unknown_task = args.unknown_task or model.unknown_task
    model.missing = args.missing or model.missing

    table, X, features = frames.read_model_inputs(args, model, args.weight)
    frames.check_complete(table, X, features, model.missing == "impute")
    weight = table.parse_numbers(args.weight).to_numpy() if args.weight else None
    if weight is not None and not (weight > 0).all():
        raise_cell_error(table[args.weight], ~(weight > 0), "is not a positive number, as a weight must be")
    tasks = X.iloc[:, 0]
    is_unseen = ~frames.mask_known_tasks(tasks, fitted.tasks)
    if is_unseen.any() and model.unknown_task == "error":
        advice = "add it with `mrmtl attach`, or give --unknown-task population for the mean of all tasks"
        raise_cell_error(tasks, is_unseen, f"is not a task that the model was fitted on; {advice}")

    rows = model.encode_rows(X)
    columns = {"prediction": model.predict_rows(rows)}
    if args.interval:
        columns.update(zip(("lower", "upper"), fitted.predict_intervals(rows, args.interval, weight).T))
    if args.probabilities:
        columns.update(
            zip((f"probability_{label}" for label in model.classes_), fitted.predict_probabilities(rows).T)
        )
    copied = table.frame[list(dict.fromkeys(map(table.resolve_name, split_names(args.keep, table.names))))]
    for name in copied:
        if name in columns:
            raise ValueError(f"--keep cannot copy {name!r}, since the output has such a column; rename it")
    with write_atomically(args.output) if args.output else nullcontext(sys.stdout.buffer) as file:
        write_table(file, copied.assign(**columns), args.output)
    frames.report_imputed(X)
    frames.report_unseen_levels(X, fitted.schema)
    if is_unseen.any():
        unseen = tasks[is_unseen]
        print_message(
            "note",
            f"predicted {len(unseen):,} of {len(X):,} rows from the population: "
            f"the model has not seen {unseen.nunique():,} task(s), such as {unseen.iloc[0]!r}",
        )
    return 0
