"""Rerun the paper's experiments, and say which of its claims hold.

Each method is tuned by 5-fold cross-validation on the training rows. The report is Markdown.
"""

import argparse
from pathlib import Path

from .._utils.files import write_atomically
from .._utils.validation import validate_integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    experiments = parser.add_subparsers(title="experiments", dest="experiment", required=True)
    synthetic = experiments.add_parser("synthetic", help="figures 1 and 2: twenty tasks on two curves")
    synthetic.add_argument(
        "-o", "--output", type=Path, default=".", metavar="DIRECTORY", help="for the figures (default: .)"
    )
    synthetic.add_argument("--force", action="store_true", help="replace figures that are already there")
    sarcos = experiments.add_parser("sarcos", help="table 1: the seven joints of a robot arm")
    files = "sarcos_inv.mat, sarcos_inv_test.mat or both, from gaussianprocess.org/gpml/data"
    sarcos.add_argument("paths", nargs="+", metavar="PATH", help=files)
    for experiment, sizes in ((synthetic, [10, 20, 30, 40, 50]), (sarcos, [10, 20, 50, 100])):
        help_text = "training rows per task (default: %(default)s)"
        experiment.add_argument("--sizes", type=int, nargs="+", default=sizes, metavar="N", help=help_text)
        experiment.add_argument("--repeats", type=int, default=5, help="draws of the data (default: 5)")
        experiment.add_argument("--seed", type=int, default=0, help="seed of the first draw (default: 0)")
        experiment.add_argument("--jobs", type=int, help="parallel runs; -1 uses every core (default: 1)")


def run(args: argparse.Namespace) -> int:
    settings = args.sizes, args.repeats, validate_integer("--seed", args.seed, 0), args.jobs
    if args.experiment == "sarcos":
        from ..baselines.reproduce.sarcos import format_sarcos_report, read_sarcos, reproduce_sarcos

        X, Y = read_sarcos(*args.paths)
        print(format_sarcos_report(reproduce_sarcos(X, Y, *settings), X, Y))
        return 0

    from ..baselines.reproduce.synthetic import reproduce_synthetic

    paths = [args.output / "figure1.png", args.output / "figure2.png"]
    for path in paths:
        if path.exists() and not args.force:
            raise FileExistsError(
                f"{path} exists; choose another directory with -o, or replace it with --force"
            )
    args.output.mkdir(parents=True, exist_ok=True)
    results = reproduce_synthetic(*settings)
    print(results.format_report(), flush=True)
    for path, figure in zip(paths, (results.plot_weights(), results.plot_distances())):
        with write_atomically(path) as file:
            figure.savefig(file, format="png", dpi=100)
    print(f"\nWrote {paths[0]} and {paths[1]}.")
    return 0
