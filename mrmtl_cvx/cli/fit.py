"""Fit a model to a table, and print its held-out error, effects, similar tasks and certificate.

The hyperparameters are tuned unless some are given. A target of text, or of two numbers, is taken as classes.
"""

import argparse
from pathlib import Path

from .._utils.validation import validate_float
from .options import add_column_list, add_training_options, check_outputs, parse_table_path

_HYPERPARAMETERS = {
    "C": "the weight of the loss",
    "gamma": "the weight of the graph; 0 shares nothing",
    "gamma0": "the weight of the prior; inf fixes it",
}
_COLUMN_OPTIONS = {
    "--weight": "each row's weight; for --loss binomial, its number of trials",
    "--exposure": "the multiplier of a row's mean count, such as its time at risk (implies --loss poisson)",
    "--offset": "a term added to each row's score, with no coefficient",
    "--time": "dates or numbers by which to hold out the latest rows, and to tune in time order",
}
_TABLE_OUTPUTS = {
    "--coefficients": "each task's coefficients, with their standard errors",
    "--effects": "the population effects, with their 90%% intervals",
    "--similar": "each task's five nearest tasks, with their support",
    "--edges": "every edge of a learned graph",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_options(parser)
    parser.add_argument(
        "--holdout",
        type=float,
        default=0.2,
        metavar="FRACTION",
        help="the fraction of rows on which a second fit is tested (default: 0.2); 0 skips the test",
    )
    for option, help_text in _COLUMN_OPTIONS.items():
        parser.add_argument(option, metavar="COLUMN", help=help_text)
    parser.add_argument("--time-format", metavar="FORMAT", help="of --time, such as %%d/%%m/%%Y")
    parser.add_argument("--task-features", type=Path, metavar="FILE", help="a table with a row for each task")
    add_column_list(
        parser,
        "--shared",
        "features with one coefficient for all tasks; list a grouping by numeric IDs in --categorical too",
    )
    add_column_list(parser, "--nonnegative", "features whose coefficients must be 0 or more")
    add_column_list(parser, "--nonpositive", "features whose coefficients must be 0 or less")
    hyperparameters = parser.add_argument_group("hyperparameters", "Any of these turns tuning off.")
    for name, help_text in _HYPERPARAMETERS.items():
        hyperparameters.add_argument(f"--{name}", type=float, metavar="NUMBER", help=help_text)
    outputs = parser.add_argument_group("outputs")
    outputs.add_argument("-o", "--output", type=Path, metavar="MODEL", help="the model, fitted on all rows")
    outputs.add_argument("--with-data", action="store_true", help="keep the training rows in the model file")
    for option, help_text in _TABLE_OUTPUTS.items():
        outputs.add_argument(option, type=parse_table_path, metavar="CSV", help=help_text)
    outputs.add_argument("--plot", type=Path, metavar="IMAGE", help="the plots, as PNG, PDF or SVG")


def run(args: argparse.Namespace) -> int:
    from .fit_outputs import build_report, write_outputs
    from .training import train_estimator

    hyperparameters = {
        name: validate_float(f"--{name}", value, zero=name == "gamma", infinite=name == "gamma0")
        for name, value in vars(args).items()
        if name in _HYPERPARAMETERS and value is not None
    }
    for option, value in {"--task-features": args.task_features, "--effects": args.effects}.items():
        if value and hyperparameters:
            raise ValueError(f"{option} needs tuning; leave out --C, --gamma and --gamma0")
    _check_options(args)
    model, row_count, holdout_tables = train_estimator(args, hyperparameters)
    neighbours = model.similar()
    report = build_report(model, row_count, holdout_tables, neighbours)
    write_outputs(args, model, neighbours)
    print(*report, sep="\n\n")
    return 0 if model.certificate_.ok else 1


def _check_options(args: argparse.Namespace) -> None:
    outputs = [args.output, args.coefficients, args.effects, args.similar, args.edges, args.plot]
    check_outputs(outputs, [args.table, args.task_features])
    if args.with_data and not args.output:
        raise ValueError("--with-data needs a model file; give one with -o")
    if args.time_format and not args.time:
        raise ValueError("--time-format needs a column; give one with --time")
    if not 0 <= args.holdout < 1:
        raise ValueError(f"--holdout must be at least 0 and below 1, not {args.holdout}")
    if args.plot:
        from .. import plot  # noqa: F401  Fail before the fit if Matplotlib is not installed.

        if args.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ValueError(f"--plot must end in .png, .pdf or .svg, unlike {args.plot}")
