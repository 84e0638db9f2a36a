"""The default estimators on awkward tables, against the better of pooled and per-task linear fits."""

import argparse

import numpy as np
from joblib import Parallel, delayed

from tests.helpers import awkward

from .common import print_table


def run_trial(seed):
    """Return the table's loss and traits, our test error over the baseline's, and the fit's verdict."""
    table = awkward.draw_table(seed)
    scores, model = awkward.fit_estimator(table)
    ratio = awkward.compute_error(table, scores) / awkward.compute_baseline_error(table)
    return (table.loss, *table.traits), ratio, model.certificate_.ok


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=60_000)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.tables)
    labels, ratios, certified = zip(*Parallel(args.jobs)(map(delayed(run_trial), seeds)))
    limit = awkward.MAX_ERROR_RATIO
    rows = []
    for label in ("all", *awkward.LOSSES, *awkward.TRAITS):
        selected = np.array([ratio for ratio, items in zip(ratios, labels) if label in ("all", *items)])
        if selected.size:
            figures = (f"{value:.2f}" for value in np.quantile(selected, [0.5, 0.99, 1]))
            rows.append([label, len(selected), *figures, np.sum(~(selected <= limit))])
    header = ["Tables", "Number", "Median", "99th percentile", "Worst", f"Above {limit}"]
    print_table("Test error over the best linear fit's", header, rows)
    print(f"\nCertified: {sum(certified)} of {len(seeds)}")
    for seed, items, ratio in zip(seeds, labels, ratios):
        if not ratio <= limit:
            print(f"Seed {seed}: {ratio:.2f} ({', '.join(items)})")


if __name__ == "__main__":
    main()
