"""Compare per-task, pooled, RegMTL, cCMTL and MRMTL fits on held-out rows."""

import argparse
import sys

from .options import add_training_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_options(parser)
    parser.add_argument(
        "--train-share",
        type=float,
        default=0.7,
        metavar="FRACTION",
        help="of each task's rows (default: 0.7)",
    )
    parser.add_argument("--per-task", action="store_true", help="print the errors of every task instead")
    parser.set_defaults(weight=None, time=None, offset=None, exposure=None)


def run(args: argparse.Namespace) -> int:
    from ..baselines.comparison import compare
    from .frames import read_training_data

    data = read_training_data(args)
    comparison = compare(
        data.X,
        data.encode_classes() if data.has_classes else data.y,
        data.X.columns[0],
        loss=args.loss or ("multinomial" if data.has_classes else "squared"),
        missing="impute",  # Values are still missing only under --missing impute.
        train_share=args.train_share,
        random_state=args.seed,
        n_jobs=args.jobs,
        progress=sys.stderr.isatty(),
    )
    print(comparison.per_task() if args.per_task else comparison)
    return 0
