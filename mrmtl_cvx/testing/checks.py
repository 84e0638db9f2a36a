"""Check a solver on many cases in one call."""

from collections.abc import Callable
from copy import replace
from itertools import islice
from typing import TypedDict, Unpack

import numpy as np

from .._utils.validation import Array
from ..modeling import Problem
from .case import Case
from .catalogue import Losses, cases, random_cases
from .verdict import Verdict, WrongAnswer, select_explained

MAX_FOLLOW_UP_CASES = 5  # Run after a tiny case fails, to find one that identifies the cause.

# For each part of a case: the attribute that is the solver's input, and the call that reproduces a failure.
_PARTS = {
    "w_step": ("given_L", "assert_w_step(case.problem, case.given_L, {}(case.problem, case.given_L)"),
    "l_step": ("given_W", "assert_l_step(case.problem, case.given_W, {}(case.problem, case.given_W)"),
    "fit": ("", "assert_stationary(case.problem, *{}(case.problem)"),
}

type StepSolver = Callable[[Problem, Array], object]


class CheckOptions(TypedDict, total=False):
    """The keyword arguments that `check_w_step` describes."""

    plain: bool | None
    where: Callable[[Case], bool] | None
    n_random: int
    seed: int
    tol: float | None


def check_w_step(solver: StepSolver, loss: Losses = None, **options: Unpack[CheckOptions]) -> None:
    """Run a W-step solver on the catalogue and on random cases, smallest first.

    Args:
        solver: `solver(problem, L)` returns W, (tasks, features), or the pair (W, intercepts).
        loss: the name of the loss that the solver supports, or a list of names. The default is all.
        options: `plain=True` if it supports only the paper's problem (see `cases`); `where`, a predicate
            that selects cases; `n_random` (20) and `seed` (0) for the random cases; and `tol`, as in
            `assert_w_step`.

    Raises:
        WrongAnswer: for the first failing case, with a diagnosis and two lines that reproduce it.
        ValueError: if no case is selected.
    """
    __tracebackhide__ = True
    _check_cases("w_step", solver, loss, **options)


def check_l_step(solver: StepSolver, loss: Losses = None, **options: Unpack[CheckOptions]) -> None:
    """Run an L-step solver on the catalogue and on random cases, smallest first.

    Args:
        solver: `solver(problem, W)` returns L, (tasks, tasks).
        loss, options: as in `check_w_step`.

    Raises:
        WrongAnswer, ValueError: as in `check_w_step`.
    """
    __tracebackhide__ = True
    _check_cases("l_step", solver, loss, **options)


def check_solver(
    solver: Callable[[Problem], object], loss: Losses = None, **options: Unpack[CheckOptions]
) -> None:
    """Run a full solver on the catalogue and on random cases. Any stationary point passes.

    Args:
        solver: `solver(problem)` returns (W, L) or (W, L, intercepts).
        loss, options: as in `check_w_step`.

    Raises:
        WrongAnswer, ValueError: as in `check_w_step`.
    """
    __tracebackhide__ = True
    _check_cases("fit", solver, loss, **options)


def _check_cases(
    part: str,
    solver: Callable[..., object],
    loss: Losses,
    plain: bool | None = None,
    where: Callable[[Case], bool] | None = None,
    n_random: int = 20,
    seed: int = 0,
    tol: float | None = None,
) -> None:
    __tracebackhide__ = True
    if not callable(solver):
        raise TypeError(f"solver must be a function, not {type(solver).__name__}")
    available = cases(loss, plain=plain) + random_cases(n_random, loss, plain=plain, seed=seed)
    selected = sorted(filter(where, available), key=lambda case: (case.given_W.size, case.problem.n_rows))
    if not selected:
        raise ValueError("loss, plain and where leave no case to run")
    input_name, assertion = _PARTS[part]

    def run_case(case: Case) -> tuple[Verdict, Exception | None]:
        inputs = [getattr(case, input_name).copy()] if input_name else []
        try:
            answer = solver(case.problem, *inputs)
        except Exception as error:
            return Verdict(np.inf, (f"The solver raised {error!r}.",)), error
        return case.judge_part(part, answer, tol), None

    for case in selected:
        verdict, cause = run_case(case)
        if not verdict.ok:
            break
    else:
        return
    passed_count = selected.index(case)
    report = str(verdict)
    if np.isfinite(verdict.error) and not _is_identifiable(case):
        for larger_case in islice(filter(_is_identifiable, selected[passed_count:]), MAX_FOLLOW_UP_CASES):
            larger_verdict, _ = run_case(larger_case)
            if not larger_verdict.ok:
                verdict, report = _merge_verdicts(verdict, larger_verdict, larger_case.name)
                break
    name = getattr(solver, "__name__", "")
    call = assertion.format(name if name.isidentifier() else "solver") + (f", tol={tol})" if tol else ")")
    message = (
        f"The smallest failing case is {case.name!r}, after {passed_count} of {len(selected)} passed.\n"
        f"{case.purpose} {case.problem!r}\n{report}\n"
        f"To reproduce:\n    case = testing.get_case({case.name!r})\n    testing.{call}"
    )
    raise WrongAnswer(message, verdict) from cause


def _is_identifiable(case: Case) -> bool:
    """Return whether W has enough entries to fit factors, and a task mean differs from a factor."""
    problem = case.problem
    return problem.n_tasks >= 4 and problem.n_features >= 2 and bool(np.ptp(np.bincount(problem.data.index)))


def _merge_verdicts(verdict: Verdict, larger: Verdict, larger_name: str) -> tuple[Verdict, str]:
    """Return the verdict with the larger case's diagnoses, and the report of both cases."""
    if not select_explained(larger.diagnoses) and np.isfinite(larger.error):
        # A cause that does not explain the larger case matched the smaller one by coincidence.
        verdict = replace(verdict, diagnoses=())
    elif select_explained(verdict.diagnoses + larger.diagnoses):
        verdict = replace(verdict, diagnoses=select_explained(verdict.diagnoses))
        larger = replace(larger, diagnoses=select_explained(larger.diagnoses))
    report = f"{verdict}\nThe case {larger_name!r} fails too, and tells more causes apart.\n{larger}"
    return replace(verdict, diagnoses=larger.diagnoses or verdict.diagnoses), report
