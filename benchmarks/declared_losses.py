"""Losses declared only in CVXPY: whether their fits are proven and right, and how long they take.

    python -m benchmarks.declared_losses proofs --problems 300
    python -m benchmarks.declared_losses speed

`proofs` fits random compositions of atoms. It compares each W with a plain CVXPY model, and certifies a W
with a planted relative error of 1e-4. Its exit status is 1 if a proof is wrong or an error is accepted.
`speed` reports the CPU time of one run, at 20 tasks, 10 features and 30 rows per task.
"""

import argparse
import time
import timeit

import cvxpy as cp
import numpy as np
from scipy.stats import gmean
from tabulate import tabulate

import mrmtl_cvx as mr
from tests.helpers.random_losses import run_trial

# Each loss's function, its nearest built-in loss, and the kind of its targets.
SMOOTH_LOSSES = {
    "expectile": (
        lambda y, z: 0.8 * cp.square(cp.pos(y - z)) + 0.2 * cp.square(cp.neg(y - z)),
        "huber",
        "real",
    ),
    "gamma": (lambda y, z: z + cp.multiply(y, cp.exp(-z)), "poisson", "positive"),
    "Tweedie": (lambda y, z: 2 * cp.exp(z / 2) + 2 * cp.multiply(y, cp.exp(-z / 2)), "poisson", "count"),
    "negative binomial": (
        lambda y, z: cp.multiply(y + 1, cp.logistic(z)) - cp.multiply(y, z),
        "poisson",
        "count",
    ),
    "censored": (
        lambda y, z: cp.square(cp.pos(z - y)) + cp.multiply(y > y.min(), cp.square(cp.neg(z - y))),
        "huber",
        "censored",
    ),
    "exponential": (lambda y, z: cp.exp(-cp.multiply(y, z)), "logistic", "binary"),
}
OTHER_LOSSES = {
    "abs(r)^1.5": (lambda y, z: cp.power(cp.abs(y - z), 1.5), "huber", "real"),
    "yz - log z": (lambda y, z: cp.multiply(y, z) - cp.log(z), "poisson", "positive"),
    "square + pos": (lambda y, z: cp.square(y - z) + cp.pos(y - z), "quantile", "real"),
    "berhu": (lambda y, z: cp.abs(y - z) + cp.square(cp.pos(cp.abs(y - z) - 1)) / 2, "absolute", "real"),
    "max of affine": (lambda y, z: cp.maximum(y - z, (z - y) / 2, 2 * (z - y) - 1), "quantile", "real"),
    "max(abs, square)": (lambda y, z: cp.maximum(cp.abs(y - z), cp.square(y - z)), "absolute", "real"),
}


def make_problem(loss: str | mr.Loss, target_kind: str, seed: int) -> mr.Problem:
    """Return 20 tasks in three groups, with a constant feature and nine normal ones."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(20), 30)
    X = np.column_stack([np.ones(len(task)), rng.normal(size=(len(task), 9))])
    scores = (X * rng.normal(0, 0.3, (3, 10))[task % 3]).sum(axis=1)
    noisy_scores = 3 * scores + rng.normal(size=len(task))
    targets = {
        "real": noisy_scores,
        "censored": np.maximum(noisy_scores, -1),
        "binary": np.sign(noisy_scores),
        "positive": rng.gamma(3, np.exp(scores) / 3),
        "count": rng.poisson(np.exp(scores)),
    }
    return mr.Problem(X, targets[target_kind], task, loss)


def time_fits(loss: str | mr.Loss, target_kind: str, backend: str = "auto", repeats: int = 5) -> float:
    """Return the geometric mean over three seeds of the least CPU time of a certified fit, in ms."""
    times = []
    for seed in range(3):
        problem = make_problem(loss, target_kind, seed)

        def fit(problem: mr.Problem = problem) -> None:
            assert mr.solve(problem, backend, n_starts=1).certificate.ok

        times.append(1e3 * min(timeit.repeat(fit, timer=time.process_time, repeat=repeats, number=1)))
    return float(gmean(times))


def report_speed(with_reference: bool) -> None:
    rows = []
    for group, losses in (("smooth", SMOOTH_LOSSES), ("other", OTHER_LOSSES)):
        ratios = []
        for name, (function, builtin, target_kind) in losses.items():
            loss = mr.CustomLoss(function)
            declared = time_fits(loss, target_kind)
            reference = time_fits(loss, target_kind, "cvxpy", repeats=1) if with_reference else np.nan
            ratios.append([declared / time_fits(builtin, target_kind), reference / declared])
            rows.append([name, declared, builtin, *ratios[-1]])
        rows.append([f"geometric mean, {group}", None, None, *gmean(ratios)])
    headers = ["loss", "ms", "nearest built-in", "time over built-in", "speedup over reference"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".1f"))


def report_proofs(seeds: range) -> int:
    trials = []
    for seed in seeds:
        trial = run_trial(seed)
        trials.append(trial)
        if trial.is_wrong or not (trial.is_proven and trial.rejects_error):
            print(f"seed {seed}: {trial}", flush=True)
    wrong_count = sum(trial.is_wrong for trial in trials)
    accepted_count = sum(not trial.rejects_error for trial in trials)
    print(f"proven: {sum(trial.is_proven for trial in trials)} of {len(trials)}")
    print(f"proven but wrong by the plain model: {wrong_count}")
    print(f"planted errors accepted: {accepted_count}")
    return int(wrong_count + accepted_count > 0)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", choices=("proofs", "speed"))
    parser.add_argument("--problems", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--no-reference", action="store_true", help="do not time the reference backend")
    args = parser.parse_args(argv)
    if args.report == "proofs":
        return report_proofs(range(args.first_seed, args.first_seed + args.problems))
    report_speed(not args.no_reference)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
