"""Identify the objective that a wrong answer minimizes: the factor on each term, and the variant of the loss.

The factors are fitted jointly, by least squares between the answer and a trial solution. Only their ratios
are identifiable, so the fit fixes the loss's factor at 1, and the report leaves as many at 1 as possible.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.optimize import least_squares

from .._utils.validation import Array, is_sparse
from .fault_models import count_task_rows
from .steps import MAX_TOL, MIN_RIDGE_FACTOR, MIN_TOL, Candidates, Factors, Step
from .verdict import DiagnosisKind

# The terms whose factors share one scale, in the order in which they are presumed correct.
_HOMOGENEOUS_TERMS = ("ridge", "rho", "graph", "penalty", "loss")
MIN_SURPLUS_ENTRIES = 2  # Beyond one per fitted parameter, so that a match is not a coincidence.
DIFFERENCE_STEP = 1e-4  # Relative step of a finite difference, far above the trial solutions' error.
TRIAL_ERROR = 1e-8  # The relative error of a trial solution, and so the smallest meaningful residual.
MAX_FACTOR_UNCERTAINTY = 0.01  # Relative. A less precise factor is not reported.
PROBE_STEP = 0.05  # A factor is not reported if this relative change leaves the answer unchanged.
MAX_RESIDUAL_FRACTION = 3e-3  # Of the error. With more, a late stop could match slightly wrong factors.
STALL_THRESHOLD = 0.02  # With a smaller relative decrease, the squared residual does not tend to zero.
MAX_EVALUATIONS = 30  # A factor of 100 takes about ten.


class LossVariant(NamedTuple):
    """A way to average the loss and to treat the intercept, as changes to the problem."""

    phrases: list[str]
    changes: dict[str, Any]


def iterate_common_objectives(step: Step) -> Candidates:
    """Yield the most common wrong objectives, which have no fitted parameter."""
    problem = step.problem
    for (name, correct), factor in product(step.factors.items(), (2.0, 0.5, 0.0)):
        if correct == 1 and (factor or name in ("ridge", "graph", "penalty")):
            yield "objective", _describe_change(step, {name: factor}), step.solve_trial({name: factor})
    if "loss" in step.factors:
        divisors: dict[str, float] = {"the tasks": problem.n_tasks, "all rows": problem.n_rows}
        if (problem.sample_weight != 1).any():
            divisors["the rows' weights"] = problem.sample_weight.sum()
        if not np.ptp(np.bincount(problem.data.index)):
            divisors["each task's rows"] = problem.n_rows / problem.n_tasks
        for divisor in sorted(set(divisors.values()) - {0, 1}):
            names = " or ".join(name for name in divisors if divisors[name] == divisor)
            factors = {"loss": 1 / divisor}
            text = (
                f"the loss is averaged over {names} where it should be summed: {_describe_objective(factors)}"
            )
            yield "objective", text, step.solve_trial(factors)
    yield from _solve_variants(step, {}, _list_loss_variants(step)[1:])


def iterate_multiples(step: Step, answer: Array) -> Candidates:
    """Yield the multiple of the optimum that is nearest to the answer, if its factor is identifiable."""
    optimum = step.optimum
    if not optimum.any():
        return
    factor = np.vdot(answer, optimum) / np.vdot(optimum, optimum)
    explanation = ""
    if step.uses_C and abs(factor * step.problem.C - 1) <= MAX_TOL:
        explanation = ": that factor is 1/C"
        if step.problem.loss.least_squares:
            explanation += ", as when C multiplies XᵀX but is left out of the right-hand side, Xᵀy"
    elif step.uses_C and abs(factor / step.problem.C - 1) <= MAX_TOL:
        explanation = ": that factor is C"
    # C and 1/C are not fitted, so they need no surplus entries. The factor −1 has its own diagnosis.
    if (explanation or is_identifiable(1, step, answer)) and not np.isclose(factor, -1):
        text = f"{step.block} is {_format_factor(factor)} times the right {step.block}{explanation}"
        yield "form", text, factor * optimum


def iterate_fitted_objectives(step: Step, answer: Array) -> Iterator[Candidates]:
    """Fit the factors under each loss variant. Each group also has the later variants, which may tie."""
    names = [name for name in step.factors if name != "loss"]
    if names and is_identifiable(len(names), step, answer):
        variants = _list_loss_variants(step)
        for k, variant in enumerate(variants):
            factors = _fit_factors(step, answer, names, variant)
            if factors:
                yield _solve_variants(step, factors, variants[k:])


def is_identifiable(parameter_count: int, step: Step, answer: Array) -> bool:
    """Return whether the answer and its error both have more distinct magnitudes than `parameter_count`."""
    is_free = np.ones(answer.shape, bool)
    if step.block == "L":
        is_free = np.triu(is_free, 1)
    if is_free.sum() < parameter_count + MIN_SURPLUS_ENTRIES:
        return False
    for values in (answer, answer - step.optimum):
        magnitudes = np.abs(values[is_free])
        if np.count_nonzero(np.unique((magnitudes / (magnitudes.max() or 1)).round(3))) <= parameter_count:
            return False
    return True


def _list_loss_variants(step: Step) -> list[LossVariant]:
    """Return the unchanged problem, followed by each other combination of averaging and intercept."""
    problem = step.problem
    if "loss" not in step.factors:
        return [LossVariant([], {})]
    averagings = [LossVariant([], {})]
    row_counts = count_task_rows(problem)
    if np.ptp(row_counts):  # With equal row counts, a mean is only a factor.
        if np.allclose(problem.sample_weight * row_counts, 1):
            averagings.append(LossVariant(["the loss summed over each task's rows"], {"sample_weight": None}))
        else:
            changes = {"sample_weight": problem.sample_weight / row_counts}
            averagings.append(LossVariant(["the loss averaged over each task's rows"], changes))
    hstack = sp.hstack if is_sparse(problem.X) else np.hstack
    X_with_ones = hstack([problem.X, np.ones((problem.n_rows, 1))])
    intercepts = [
        LossVariant([], {}),
        LossVariant(
            ["no intercept" if problem.intercept else "a free intercept"],
            {"intercept": not problem.intercept},
        ),
        LossVariant(["an intercept that is penalised like a weight"], {"X": X_with_ones, "intercept": False}),
    ]
    return [
        LossVariant(averaging.phrases + intercept.phrases, averaging.changes | intercept.changes)
        for intercept, averaging in product(intercepts, averagings)
    ]


def _solve_variants(step: Step, factors: Factors, variants: list[LossVariant]) -> Candidates:
    for phrases, changes in variants:
        kind: DiagnosisKind = "intercept" if "intercept" in changes else "objective"
        yield (
            kind,
            _describe_change(step, _normalize_factors(step, factors), phrases),
            step.solve_trial(factors, **changes),
        )


def _fit_factors(step: Step, answer: Array, names: list[str], variant: LossVariant) -> Factors | None:
    """Return the factors that reproduce the answer, or None unless they are unique and precise."""
    scale = np.linalg.norm(answer) or np.linalg.norm(step.optimum)

    @lru_cache(maxsize=1)  # The Jacobian is evaluated at the point of the last residual.
    def solve_at(*values: float) -> Array | None:
        return step.solve_trial(dict(zip(names, values)), **variant.changes)

    def compute_residual(values: Array) -> Array:
        trial = solve_at(*values)
        return np.ones(answer.size) if trial is None else (trial - answer).ravel() / scale

    def compute_jacobian(values: Array) -> Array:
        steps = DIFFERENCE_STEP * _compute_scales(values)
        residual = compute_residual(values)
        return np.array([compute_residual(values + shift) - residual for shift in np.diag(steps)]).T / steps

    start = [step.factors[name] for name in names]
    if not np.any(solve_at(*start)):  # A missing or zero solution has no useful derivative.
        return None
    with np.errstate(all="ignore"):
        fit = least_squares(
            compute_residual,
            start,
            compute_jacobian,
            (0, np.inf),
            "dogbox",
            ftol=STALL_THRESHOLD,
            xtol=TRIAL_ERROR,
            gtol=None,
            max_nfev=MAX_EVALUATIONS,
        )
        sensitivities = np.sqrt(np.abs(np.linalg.pinv(fit.jac.T @ fit.jac, rcond=0).diagonal()))
    residual_norm = float(np.linalg.norm(fit.fun))
    error = np.linalg.norm(answer - step.optimum) / scale
    if residual_norm > min(max(step.tol or 0, MAX_TOL), MAX_RESIDUAL_FRACTION * error):
        return None
    scales = _compute_scales(fit.x)
    uncertainties = sensitivities * max(residual_norm, TRIAL_ERROR)
    if not ((uncertainties > 0) & (uncertainties <= MAX_FACTOR_UNCERTAINTY * scales)).all():
        return None
    # Under a non-smooth loss the answer can be constant on a range of factors, and the fit ends at its edge.
    weakest_direction = np.linalg.svd(fit.jac * scales, full_matrices=False)[2][-1]
    shifts = PROBE_STEP * scales * np.vstack([weakest_direction, np.eye(len(names))])
    for values in fit.x + np.vstack([shifts, -shifts]):
        if values.min() >= 0 and np.linalg.norm(compute_residual(values)) <= 2 * residual_norm + MIN_TOL:
            return None
    return dict(zip(names, np.where(fit.x <= uncertainties + 10 * MIN_RIDGE_FACTOR, 0.0, fit.x).tolist()))


def _compute_scales(values: Array) -> Array:
    """Return the scale of each factor's relative changes: its value, bounded away from zero."""
    return np.maximum(values, 0.01 * max(values.max(), 1))


def _normalize_factors(step: Step, factors: Factors) -> Factors:
    """Return the incorrect factors, divided by the common scale that leaves the fewest."""
    correct = step.factors
    factors = correct | dict(factors)

    def select_incorrect(scale: float) -> Factors:
        scaled = {
            name: value / scale if name in _HOMOGENEOUS_TERMS else value for name, value in factors.items()
        }
        return {name: value for name, value in scaled.items() if abs(value - correct[name]) > DIFFERENCE_STEP}

    if "loss" not in correct:
        return select_incorrect(1)
    scales = [factors[name] for name in _HOMOGENEOUS_TERMS if correct.get(name) == 1 and factors[name]]
    return min(map(select_incorrect, scales), key=len)


def _describe_change(step: Step, factors: Factors, phrases: Sequence[str] = ()) -> str:
    """Describe the objective. If one factor is the only change, first name the user's setting."""
    factors = dict(factors)
    if "ridge" in factors and step.factors["ridge"] != 1:
        phrases = [f"a ridge term of {_format_factor(factors.pop('ridge'))} ‖W‖²", *phrases]
    objective = _describe_objective(factors, phrases)
    if phrases or len(factors) != 1:
        return objective
    name, factor = factors.popitem()
    setting = step.setting_names.get(name, f"the loss's {name}")
    if factor == 0:
        return f"{'the graph term' if name == 'graph' else setting} is dropped: {objective}"
    if factor == 2:
        return f"{setting} is off by a factor of two (doubled): {objective}"
    if factor == 0.5:
        example = ", as when a gradient is half of its objective's" if name == "loss" else ""
        return f"{setting} is off by a factor of two (halved){example}: {objective}"
    return f"{setting} is {_format_factor(factor)} times what it should be: {objective}"


def _describe_objective(factors: Factors, phrases: Sequence[str] = ()) -> str:
    clauses = []
    if factors:
        clauses.append(
            "for " + ", ".join(f"{name} x {_format_factor(value)}" for name, value in factors.items())
        )
    if phrases:
        clauses.append("with " + " and ".join(phrases))
    return "the answer is exact " + ", ".join(clauses)


def _format_factor(factor: float) -> str:
    """Format with three significant digits, or as many as distinguish `factor` from 1."""
    digit_count = 1 - int(np.floor(np.log10(abs(factor - 1) * 1.05 or 1)))
    return f"{factor:.{max(3, digit_count)}g}"
