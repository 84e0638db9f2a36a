"""Fit seeded ill-conditioned problems, and verify every certified fit in 150-digit arithmetic.

    python -m benchmarks.stress --problems 2000 --backend both --family both --jobs 2

The family "terms" adds penalties, bounds on W, free intercepts and tasks without rows, in units from
1e-10 to 1e12. `FAMILIES[family](seed).build_problem()` rebuilds any problem, and
`run_trial(seed, backend, family=family)` repeats its trial.

The exit status is 1 if a fit was wrongly certified, contained NaN, crashed or ran out of time.
"""

import argparse
from collections import Counter
from itertools import product

from joblib import Parallel, delayed
from tabulate import tabulate

from tests.helpers.stress_cases import TERMS
from tests.helpers.stress_term_cases import TERM_LOSSES
from tests.helpers.stress_trials import CERTIFIED, FAMILIES, FAULTS, OUTCOMES, Trial, run_trial


def format_summary(trials: list[Trial]) -> str:
    """The count of each outcome for each family, backend, and loss or term, as a Markdown table."""
    rows = []
    for group in dict.fromkeys((trial.family, trial.backend) for trial in trials):
        members = [trial for trial in trials if (trial.family, trial.backend) == group]
        for name in (*TERM_LOSSES, *TERMS, "all"):
            counts = Counter(t.outcome for t in members if name in (t.loss, *t.terms, "all"))
            total = counts.total()
            if total:
                certified_fraction = f"{sum(counts[outcome] for outcome in CERTIFIED) / total:.1%}"
                rows.append(
                    [*group, name, total, certified_fraction, *(counts[outcome] for outcome in OUTCOMES)]
                )
    headers = ["family", "backend", "loss or term", "fits", "certified", *OUTCOMES]
    return tabulate(rows, headers, tablefmt="github")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--problems", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--backend", choices=("fast", "cvxpy", "both"), default="both")
    parser.add_argument("--family", choices=(*FAMILIES, "both"), default="plain")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--time-limit", type=float, default=60.0, help="seconds for one fit")
    parser.add_argument("--doubles-only", action="store_true", help="as for problems too large for decimals")
    args = parser.parse_args(argv)
    backends = ("fast", "cvxpy") if args.backend == "both" else (args.backend,)
    seeds = range(args.first_seed, args.first_seed + args.problems)
    families = FAMILIES if args.family == "both" else (args.family,)
    jobs = (
        delayed(run_trial)(seed, backend, args.time_limit, family, args.doubles_only)
        for family, backend, seed in product(families, backends, seeds)
    )
    trials = []
    for trial in Parallel(args.jobs, return_as="generator")(jobs):
        trials.append(trial)
        if trial.outcome != "right":
            case = " ".join([trial.family, "seed", str(trial.seed), trial.backend, trial.loss, *trial.terms])
            print(f"{case}: {trial.outcome}. {trial.detail}", flush=True)
    print(f"\n{format_summary(trials)}\n")
    print("\n".join(f"{outcome}: {meaning}" for outcome, meaning in OUTCOMES.items()))
    return int(any(trial.outcome in FAULTS for trial in trials))


if __name__ == "__main__":
    raise SystemExit(main())
