"""Fit one stress problem, and verify the fit in 150-digit arithmetic."""

import _thread
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.extended import ExtendedSolver
from tests.helpers import precise
from tests.helpers.stress_cases import Case, make_case
from tests.helpers.stress_term_cases import make_term_case

TOL = 1e-6
FAMILIES = {"plain": make_case, "terms": make_term_case}
OUTCOMES = {
    "right": "certified, and each block is within the tolerance of its optimum, relative to its norm",
    "near zero": "certified, and right against the certificate's floor for a block that is nearly zero",
    "unjudged": "certified, but the precise solver could not prove the optimum",
    "WRONG": "certified, but further from an optimum than the tolerance, or outside a bound",
    "uncertified": "returned with a warning and a reason",
    "raised": "raised SolverError",
    "CRASHED": "any other exception, a NumPy warning, or no certificate and no reason",
    "NAN": "returned a value that is not finite",
    "SLOW": "stopped at the time limit",
}
CERTIFIED = ("right", "near zero", "unjudged", "WRONG")
FAULTS = ("WRONG", "CRASHED", "NAN", "SLOW")


class Trial(NamedTuple):
    seed: int
    backend: str
    loss: str
    outcome: str
    detail: str
    family: str
    terms: list[str]


def run_trial(
    seed: int, backend: str, time_limit: float = 60.0, family: str = "plain", doubles_only: bool = False
) -> Trial:
    """Fit one problem and verify the fit. `doubles_only` treats it as too large for extended precision."""
    case = FAMILIES[family](seed)
    with disable_extended_precision() if doubles_only else nullcontext():
        return Trial(
            seed, backend, case.loss, *_fit_and_verify(case, backend, time_limit), family, case.terms
        )


def disable_extended_precision() -> AbstractContextManager:
    return patch.object(ExtendedSolver, "supports_problem", return_value=False)


def _fit_and_verify(case: Case, backend: str, time_limit: float) -> tuple[str, str]:
    try:
        with _limit_time(time_limit), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit = mr.solve(case.build_problem(), backend, tol=TOL, n_starts=1)
    except _TimeLimitError:
        return "SLOW", f"more than {time_limit:g} s"
    except mr.SolverError as error:
        return "raised", str(error)
    except Exception as error:
        return "CRASHED", repr(error)
    returned = (fit.weights, fit.laplacian, fit.history, fit.intercepts if case.intercept else 0)
    if not all(np.isfinite(values).all() for values in returned):
        return "NAN", ""
    if fit.certificate.ok:
        outcome, detail = verify_fit(case, fit)
        if outcome == "WRONG":
            return outcome, detail
    for warning in caught:
        if warning.category is RuntimeWarning:
            return "CRASHED", f"{warning.message} at {warning.filename}:{warning.lineno}"
    if fit.certificate.ok:
        return outcome, detail
    reasons = [str(warning.message) for warning in caught if warning.category is mr.ConvergenceWarning]
    return ("uncertified", reasons[0]) if reasons and fit.certificate.reason else ("CRASHED", "no reason")


def verify_fit(case: Case, fit: mr.Solution) -> tuple[str, str]:
    """Compare each block of a certified fit with its precise optimum, given the other block."""
    W = fit.weights
    L = fit.laplacian
    certificate = fit.certificate
    intercepts = fit.intercepts if case.intercept else None
    violation = find_violated_bound(case, W, L, intercepts)
    if violation:
        return "WRONG", violation
    try:
        best_W, excess, _ = solve_precise_w_step(case, L, W, intercepts)
        best_L = solve_precise_l_step(case, W, L)
    except precise.UnprovenError:
        return "unjudged", ""
    norm = np.linalg.norm
    W_error = norm(W - best_W) / max(norm(W), certificate.weights.scale)
    L_error = norm(L - best_L) / max(norm(L), certificate.graph.scale)
    if max(W_error, L_error, excess) > TOL:
        return "WRONG", f"W is {W_error:.1e} off, L is {L_error:.1e} off, the objective {excess:.1e}"
    W_error = norm(W - best_W) / (norm(W) or 1)
    L_error = norm(L - best_L) / (norm(L) or 1)
    outcome = "near zero" if max(W_error, L_error) > TOL else "right"
    return outcome, f"W is {W_error:.1e} off, L is {L_error:.1e} off"


def solve_precise_w_step(
    case: Case, L: np.ndarray, W: np.ndarray, intercepts: np.ndarray | None
) -> precise.Optimum:
    names = ("loss", "parameter", "C", "gamma", "weight", "offset", "l1", "l21", "trace_norm", "bounds")
    settings = {name: getattr(case, name) for name in names}
    return precise.solve_w_step(case.X, case.y, case.index, L, W, intercepts=intercepts, **settings)


def solve_precise_l_step(case: Case, W: np.ndarray, L: np.ndarray) -> np.ndarray:
    # With gamma = 0 any feasible graph is optimal, so L is compared with its own projection.
    prior_settings = (case.prior, case.gamma0) if case.gamma else (L, np.inf)
    settings = {name: getattr(case, name) for name in ("total_degree", "log_degree", "gamma")}
    return precise.solve_l_step(W, *prior_settings, L, case.edges, case.degrees, **settings)


def find_violated_bound(case: Case, W: np.ndarray, L: np.ndarray, intercepts: np.ndarray | None) -> str:
    """Describe a violated bound, if any. Bounds on W are exact, and those on L have a relative tolerance."""
    if (np.clip(W, *case.bounds) != W).any():
        return "a weight is outside its bounds"
    if intercepts is not None and np.delete(intercepts, case.index[case.weight > 0]).any():
        return "a task without weighted rows has an intercept"
    if case.log_degree and case.gamma0 < np.inf and np.diag(L).min() <= 0:
        return "a degree is not positive under LogDegree"
    i, j = np.triu_indices(len(L), 1)
    bounded = {"an edge": (-L[i, j], *case.edges[:, i, j]), "a degree": (np.diag(L), *case.degrees)}
    if case.total_degree is not None:
        bounded["the total degree"] = (np.trace(L), case.total_degree, case.total_degree)
    for name, (values, lower, upper) in bounded.items():
        if np.any((lower > 0) & (values < lower * (1 - TOL)) | (upper > 0) & (values > upper * (1 + TOL))):
            return f"{name} is outside its bounds"
    return ""


class _TimeLimitError(Exception):
    """The fit was stopped at its time limit."""


@contextmanager
def _limit_time(seconds: float) -> Iterator[None]:
    """Interrupt the main thread after `seconds`, and replace any resulting exception by `_TimeLimitError`."""
    expired = threading.Event()

    def interrupt_fit() -> None:
        expired.set()
        _thread.interrupt_main()

    timer = threading.Timer(seconds, interrupt_fit)
    # A process that was started in the background would ignore the interrupt.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        try:
            timer.start()
            yield
        finally:
            timer.cancel()
            timer.join()
    finally:
        signal.signal(signal.SIGINT, previous)
        if expired.is_set():
            raise _TimeLimitError
