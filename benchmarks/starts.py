"""Compare the default fit with the best of many random starts, on seeded problems."""

import argparse
import time

import numpy as np
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr
from tests.helpers.multimodal import make_multimodal_problem, run_random_restarts

from .common import print_table, require_certified


def measure_cpu_time(function):
    times = []
    for _ in range(2):
        start_time = time.process_time()
        result = function()
        times.append(time.process_time() - start_time)
    return min(times), result


def run_trial(seed, starts):
    problem, (_, loss, _) = make_multimodal_problem(seed)
    single_run_time, single_run = measure_cpu_time(lambda: mr.solve(problem, n_starts=1))
    default_time, fit = measure_cpu_time(lambda: require_certified(mr.solve(problem)))
    best = run_random_restarts(problem, starts).min()
    # The Poisson objective has an arbitrary zero, so it is also measured from a perfect fit's.
    saturated_loss = (
        problem.loss.value(problem.y, problem.loss.apply_link(problem.y)).sum() if loss == "poisson" else 0
    )
    excess = (np.array([single_run.objective, fit.objective]) - best) / min(abs(best), best - saturated_loss)
    return loss, *excess, default_time / single_run_time, fit.certificate.is_global


def summarize_trials(name, trials):
    single_run, default, cost, proved = (np.array(column) for column in list(zip(*trials))[1:])
    excesses = (f"{np.mean(e <= 0.01):.1%}, {max(e.max(), 0):.1%}" for e in (single_run, default))
    contradiction_count = np.sum(proved & (default > 1e-7))
    return name, len(trials), *excesses, f"{np.median(cost):.1f}", f"{proved.mean():.0%}", contradiction_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--starts", type=int, default=50)
    args = parser.parse_args()
    with threadpool_limits(1):
        trials = [run_trial(args.first_seed + k, args.starts) for k in range(args.problems)]
    groups = {loss: [t for t in trials if t[0] == loss] for loss in sorted({t[0] for t in trials})}
    groups |= {"all": trials, "proved global": [t for t in trials if t[-1]]}
    groups |= {"one run is over 1% above": [t for t in trials if t[1] > 0.01]}
    header = ["Problems", "Count", "One run: within 1%, worst", "Default: within 1%, worst", "Median cost"]
    rows = [summarize_trials(name, group) for name, group in groups.items() if group]
    print_table("Against random starts", [*header, "Proved global", "Proved, yet beaten"], rows)
