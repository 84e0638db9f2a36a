"""Repeated runs of an experiment, the table of their errors, and checks of the paper's claims."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, product

import numpy as np
from joblib import Parallel, delayed

from ..._utils.display import Table
from ..._utils.progress import create_progress_bar
from ..._utils.validation import Array, validate_integer

# The paper's four methods: each one's name in reports, and its name in `tuning`.
PAPER_METHODS = {"single-task": "per-task", "MRMTL": "MRMTL", "cCMTL": "cCMTL", "RegMTL": "RegMTL"}
BASELINES = ("single-task", "cCMTL", "RegMTL")
ESTIMATOR = "MRMTLRegressorCV"
KERNEL = "with kernel features"
ESTIMATOR_CLAIM = f"{ESTIMATOR}, which is not in the paper, beats its three baselines"


def repeat_experiment[Result](
    run: Callable[[int, int], Result], sizes: Sequence[int], repeats: int, seed: int, n_jobs: int | None
) -> dict[int, Sequence[Result]]:
    """Return the results of `run(size, seed)` for each training size, with `repeats` consecutive seeds."""
    sizes = sorted({validate_integer("each size", size, 5) for size in sizes})
    seeds = range(seed, seed + validate_integer("repeats", repeats))
    jobs = [delayed(run)(*arguments) for arguments in product(sizes, seeds)]
    results = create_progress_bar("runs", None, Parallel(n_jobs, return_as="generator")(jobs), len(jobs))
    return dict(zip(sizes, batched(results, repeats, strict=True), strict=True))


@dataclass(frozen=True)
class Errors:
    """For each training size, each repeat's error by method."""

    runs: dict[int, Sequence[dict[str, float]]]

    def get_errors(self, method: str, size: int) -> Array:
        return np.array([run[method] for run in self.runs[size]])

    def compute_mean(self, method: str, size: int) -> float:
        return self.get_errors(method, size).mean()

    def compare_with_baselines(self, method: str, size: int) -> tuple[str, float]:
        """Return the best baseline, and the fraction by which the mean error of `method` is lower."""
        best = min(BASELINES, key=lambda baseline: self.compute_mean(baseline, size))
        return best, 1 - self.compute_mean(method, size) / self.compute_mean(best, size)

    def format_table(self, title: str, published: Mapping[int, Mapping[str, float]] = {}) -> str:
        """Return Markdown of the means and standard deviations, with published values in parentheses."""

        def format_cell(method: str, size: int) -> str:
            errors = self.get_errors(method, size)
            cell = f"{errors.mean():.3f}"
            if len(errors) > 1:
                cell += f" ± {errors.std(ddof=1):.3f}"
            if method in published.get(size, ()):
                cell += f" ({published[size][method]:.3f})"
            return cell

        first_run = self.runs[min(self.runs)][0]
        methods = [name for name in (*PAPER_METHODS, ESTIMATOR, KERNEL) if name in first_run]
        rows = [(size, *(format_cell(method, size) for method in methods)) for size in self.runs]
        header = ("rows per task", *("MRMTL as written" if name == "MRMTL" else name for name in methods))
        return f"{title}\n\n{Table(title, header, rows).format_body('github')}"

    def check_lowest_error(self, method: str, claim: str) -> str:
        """Report whether `method` beats every baseline at each size, and in how many repeats."""
        findings = {}
        for size in self.runs:
            baseline, gain = self.compare_with_baselines(method, size)
            wins = self.get_errors(method, size) < self.get_errors(baseline, size)
            side = "below" if gain > 0 else "above"
            evidence = f"{abs(gain):.1%} {side} {baseline}, lower in {wins.sum()} of {len(wins)}"
            findings[size] = gain > 0, evidence
        return format_claim(claim, findings)


def format_claim(claim: str, findings: Mapping[int, tuple[bool, str]]) -> str:
    """Return a Markdown list item from whether a claim holds at each size, and the evidence."""
    if not findings:
        return f"- {claim}: **not tested** at these sizes."
    sizes = [str(size) for size, (holds, _) in findings.items() if holds]
    if len(sizes) == len(findings):
        outcome = "holds"
    elif sizes:
        outcome = f"holds only at {', '.join(sizes)} rows"
    else:
        outcome = "does not hold"
    evidence = " ".join(f"At {size} rows: {text}." for size, (_, text) in findings.items())
    return f"- {claim}: **{outcome}**. {evidence}"
