"""Time `mrmtl predict` and `mrmtl fit` on a large CSV file, beside pandas and the same fits in Python."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import mrmtl_cvx as mr
from mrmtl_cvx.baselines.comparison import compute_row_errors

from .common import format_duration, print_table


def make_sales(n_rows, n_tasks=1000, n_numbers=8):
    """An ID, a task, numbers, a category of three levels and a target."""
    rng = np.random.default_rng(0)
    task = rng.integers(n_tasks, size=n_rows)
    X = rng.normal(size=(n_rows, n_numbers))
    day = rng.integers(3, size=n_rows)
    slopes = rng.normal(size=n_numbers) + 0.3 * rng.normal(size=(n_tasks, n_numbers))
    y = (X * slopes[task]).sum(axis=1) + day + rng.normal(size=n_rows)
    table = pd.DataFrame(X.round(4)).add_prefix("x")
    days = np.array(["weekday", "saturday", "sunday"])[day]
    return table.assign(
        id=range(n_rows), shop=np.char.add("shop ", task.astype(str)), day=days, sales=y.round(4)
    )


def measure_cpu_seconds(work):
    """The CPU time of this process, and of the commands that it runs."""

    def get_cpu_time():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start = get_cpu_time()
    work()
    return get_cpu_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    table = make_sales(args.rows)
    X = table.drop(columns=["id", "sales"])
    y = table["sales"]
    index = pd.factorize(table["shop"], sort=True)[0]
    train = mr.model_selection.split_within_tasks(index, 0.8)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "sales.csv")
        out = Path(directory, "out.csv")
        table.to_csv(path, index=False)

        def make_command(line):
            arguments = [sys.executable, "-m", "mrmtl_cvx", *line.split()]
            return lambda: subprocess.run(arguments, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        def fit_tuned(rows=slice(None)):
            return mr.MRMTLRegressorCV("shop", progress=False).fit(X[rows], y[rows])

        def make_pandas_job(*copied):
            return lambda: pd.read_csv(path)[[*copied]].assign(prediction=y / 3).to_csv(out, index=False)

        fit = "fit sales.csv --task shop --target sales --ignore id -o m --jobs 1"
        predict = "predict m sales.csv -o out.csv"
        tested = fit_tuned(train)
        jobs = {
            "fit --holdout 0": make_command(f"{fit} --holdout 0"),
            "all rows": fit_tuned,
            "fit": make_command(fit),
            "80%": lambda: fit_tuned(train),
            "baselines": lambda: compute_row_errors(
                tested, ["per-task", "pooled"], X, y.to_numpy(), index, train
            ),
            "predict": make_command(predict),
            "pandas": make_pandas_job(),
            "predict --keep id": make_command(f"{predict} --keep id"),
            "pandas with IDs": make_pandas_job("id"),
        }
        runs = [[measure_cpu_seconds(job) for job in jobs.values()] for _ in range(args.repeats)]
        title = f"{args.rows:,} rows, {path.stat().st_size / 1e6:.0f} MB"

    min_seconds = dict(zip(jobs, np.min(runs, axis=0)))
    rows = []
    for name, peer, parts in [
        ("predict", "pandas reads the table and writes a column", ["pandas"]),
        ("predict --keep id", "pandas reads it and writes two", ["pandas with IDs"]),
        ("fit --holdout 0", "The same tuned fit", ["all rows"]),
        ("fit", "The same fits: all rows, 80% of them, two baselines", ["all rows", "80%", "baselines"]),
        ("fit", "The first two of those alone", ["all rows", "80%"]),
    ]:
        seconds = min_seconds[name]
        peer_seconds = sum(map(min_seconds.get, parts))
        rows.append(
            (
                f"`mrmtl {name}`",
                format_duration(seconds),
                peer,
                format_duration(peer_seconds),
                f"{seconds / peer_seconds:.2f}",
            )
        )
    print_table(title, ("Command", "Time", "In Python", "Time", "Ratio"), rows)


if __name__ == "__main__":
    main()
