"""Add a table's new tasks to a saved model. The fitted tasks do not change."""

import argparse
from pathlib import Path

from .options import add_target_options, check_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from `mrmtl fit -o` or `save`")
    add_target_options(parser)
    parser.add_argument("--weight", metavar="COLUMN", help="each row's weight")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="MODEL", help="the extended model"
    )
    parser.set_defaults(time=None)


def run(args: argparse.Namespace) -> int:
    from ..estimators.preprocessing.columns import raise_cell_error
    from ..io.cells import MISSING_MARKERS
    from ..io.model_file import load, save
    from ..io.summary_rows import check_summary_rows
    from . import frames

    check_outputs([args.output], [args.model, args.table])
    model = load(args.model)
    frames.check_model(model, args.model)
    saved_missing = model.missing
    args.missing = args.missing or [saved_missing]
    table, X, features = frames.read_model_inputs(args, model, args.target, args.weight)
    check_summary_rows(X.iloc[:, 0], table.coerce_numbers(args.target)[0], "rename it")
    if hasattr(model, "classes_"):
        y = table.parse_labels(args.target, MISSING_MARKERS, set(model.classes_.tolist()))
    else:
        y = frames.parse_numeric_target(table, args.target, model.model_.loss)
    data = frames.build_dataset(args, table, X, y, features)
    tasks = data.X.iloc[:, 0]
    is_fitted = frames.mask_known_tasks(tasks, model.tasks_[model.has_rows_])
    if is_fitted.any():
        reason = "is already in the model; give only the rows of new tasks, or fit again on all rows"
        raise_cell_error(tasks, is_fitted, reason)
    model.set_params(missing="impute").attach(data.X, data.y, data.weight)
    save(model.set_params(missing=saved_missing), args.output)
    print(
        f"Attached {tasks.nunique():,} task(s) from {len(tasks):,} rows; the model has {len(model.tasks_):,}."
    )
    return 0
