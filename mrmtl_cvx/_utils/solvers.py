"""Run native solvers without unrequested output, and terminate them on Ctrl-C."""

import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from threading import Event, RLock, Thread, current_thread, main_thread
from typing import Any, TextIO

import numpy as np
import scipy.sparse as sp

from .deadline import check_deadline
from .expressions import cp

# The tightest tolerances that each solver can meet.
SOLVERS: dict[str, dict[str, float]] = {
    "CLARABEL": {"tol_gap_abs": 1e-13, "tol_gap_rel": 1e-13, "tol_feas": 1e-13, "tol_ktratio": 1e-10},
    "OSQP": {"eps_abs": 1e-10, "eps_rel": 1e-10, "max_iter": 50_000, "polishing": True},
    "SCS": {"eps_abs": 1e-11, "eps_rel": 1e-11, "max_iters": 20_000},
}
TIME_LIMIT_OPTIONS = {"CLARABEL": "time_limit", "OSQP": "time_limit", "SCS": "time_limit_secs"}
MAX_TIME_LIMIT = 1e10  # Seconds. SCS rejects an infinite limit.
POLL_INTERVAL = 0.05  # Seconds. On Windows, Ctrl-C does not interrupt a wait.
INTERCEPT_INTERVAL = 0.001  # Seconds. A solve can return this much later than it ends.

# Protects process-wide state: the SIGINT handler, sys.stdout and the warning filters.
_process_lock = RLock()
_is_muted = ContextVar("is_muted", default=False)


def run_solver(
    problem: cp.Problem, solver: str, options: Mapping[str, object] | None = None, verbose: bool = False
) -> bool:
    """Compile `problem` and call `solve_compiled`. Return False if `solver` does not support it."""
    for parameter in problem.parameters():
        if parameter.value is None:
            raise cp.error.ParameterError(f"the CVXPY parameter {parameter.name()} has no value")
    try:
        with _ignore_cvxpy_warnings():
            compiled = problem.get_problem_data(solver, verbose=verbose, solver_opts=dict(options or {}))
    except cp.SolverError:
        return False
    data, chain, inverse_data = compiled
    return solve_compiled(problem, solver, data, chain, inverse_data, options, verbose)


def solve_compiled(
    problem: cp.Problem,
    solver: str,
    data: dict[str, Any],
    chain: Any,
    inverse_data: list[Any],
    options: Mapping[str, object] | None = None,
    verbose: bool = False,
    warm_start: bool = False,
) -> bool:
    """Solve compiled data, and store the status and the primal and dual values in `problem`.

    Args:
        problem: the problem that was compiled.
        solver: the solver's name, in upper case.
        data, chain, inverse_data: the result of `problem.get_problem_data(solver, solver_opts=...)`.
            `data` may be a modified copy.
        options: solver settings, which override those in `SOLVERS`.
        verbose: whether the solver prints its log.
        warm_start: whether to start from the previous solution of `problem`. OSQP can then report that
            solution as optimal.

    Returns:
        Whether the solver returned a point. The caller must verify its accuracy.

    Raises:
        TypeError, ValueError: the solver rejects an entry of `options`.
        KeyboardInterrupt: on Ctrl-C, once the solver has terminated.
    """
    settings = {**SOLVERS.get(solver, {}), **(options or {})}
    try:
        if solver == "CLARABEL":
            result = run_clarabel(data, settings, verbose)
        else:
            settings = add_time_limit(solver, settings)
            solve = partial(
                chain.solve_via_data, warm_start=warm_start, verbose=verbose, solver_opts=settings
            )
            terminate = _forward_interrupt if solver in SOLVERS else None
            with guard_native_solver(verbose):
                result = _run_interruptibly(partial(solve, problem, data), terminate)
            check_interrupt(result)
        with _ignore_cvxpy_warnings():
            problem.unpack_results(result, chain, inverse_data)
    except cp.SolverError as error:
        # CVXPY wraps OSQP's errors about its settings.
        if isinstance(error.__context__, TypeError | ValueError):
            raise ValueError(f"invalid solver_options for {solver}: {error}") from None
        return False
    return problem.status in cp.settings.SOLUTION_PRESENT


@contextmanager
def guard_native_solver(verbose: bool = False) -> Iterator[None]:
    """Serialize calls into SCS and OSQP, and discard their output unless `verbose`. Reentrant.

    Both replace the process's SIGINT handler during setup and solve, so overlapping calls would restore
    the wrong one. Pass each result to `check_interrupt`.
    """
    with _process_lock, _is_muted.set(not verbose), redirect_stdout(_FilteredStream(sys.stdout)):  # type: ignore[type-var]
        yield


def check_interrupt(result: Any) -> None:
    """Raise if the solve by SCS or OSQP that gave `result` received SIGINT or reached the deadline."""
    status = _get_field(_get_field(result, "info"), "status")
    if "interrupt" in str(status).lower():
        raise KeyboardInterrupt
    check_deadline()


def add_time_limit(solver: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with a time limit no later than the deadline, if `solver` is one of `SOLVERS`."""
    remaining = check_deadline()
    if solver not in TIME_LIMIT_OPTIONS:
        return settings
    name = TIME_LIMIT_OPTIONS[solver]
    return {**settings, name: min(settings.get(name) or MAX_TIME_LIMIT, remaining)}


def _get_field(record: object, name: str) -> object:
    return record.get(name) if isinstance(record, dict) else getattr(record, name, None)


def run_clarabel(data: dict[str, Any], settings: dict[str, object], verbose: bool) -> object:
    """Call Clarabel directly, because CVXPY's interface does not expose its termination callback."""
    import clarabel
    from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL, dims_to_solver_cones

    size = len(data["c"])
    P = sp.triu(data.get("P", sp.csc_array((size, size))), format="csc")
    cones = dims_to_solver_cones(data["dims"])
    native_settings = CLARABEL.parse_solver_opts(verbose, add_time_limit("CLARABEL", settings))
    terminated = Event()

    def solve() -> object:
        solver = clarabel.DefaultSolver(P, data["c"], data["A"], data["b"], cones, native_settings)
        solver.set_termination_callback(lambda _: terminated.is_set())
        return solver.solve()

    result = _run_interruptibly(solve, terminated.set)
    check_deadline()
    return result


def _run_interruptibly(solve: Callable[[], object], terminate: Callable[[], None] | None) -> object:
    """Call `solve` in a worker thread, since native code delays Python's signal handlers.

    If the wait is interrupted, call `terminate` until the worker has exited, then propagate the exception.
    """
    future: Future[object] = Future()

    def run_worker() -> None:
        try:
            future.set_result(solve())
        except BaseException as error:
            # Some numerical failures of Clarabel are Rust panics, whose class cannot be imported.
            is_panic = type(error).__name__ == "PanicException"
            future.set_exception(cp.SolverError(str(error)) if is_panic else error)

    worker = Thread(target=run_worker, context=copy_context(), daemon=True)
    try:
        worker.start()
        if terminate is _forward_interrupt:
            _intercept_interrupt(worker)
        while worker.is_alive():
            worker.join(POLL_INTERVAL)
    finally:
        while worker.is_alive():
            if terminate is not None:
                terminate()
            worker.join(POLL_INTERVAL)
    return future.result()


def _intercept_interrupt(worker: Thread) -> None:
    """Receive SIGINT ahead of the native handler until `worker` exits, where the platform allows it.

    SCS discards a signal that arrives during its factorisation, and OSQP one that arrives during polishing.
    """
    if sys.platform == "linux" and current_thread() is main_thread() and _has_default_handler():
        worker.join(INTERCEPT_INTERVAL)
        while worker.is_alive():
            if signal.sigtimedwait([signal.SIGINT], INTERCEPT_INTERVAL):
                raise KeyboardInterrupt


def _has_default_handler() -> bool:
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def _forward_interrupt() -> None:
    """Send SIGINT to the handler of SCS or OSQP, which have no other means of termination."""
    # Between their native calls Python's handler receives the signal, so it must be the default one.
    if _has_default_handler():
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _ignore_cvxpy_warnings() -> Iterator[None]:
    with _process_lock, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "(?s).*(inaccurate|SCIPY backend|infeasible or unbounded)")
        yield


class _FilteredStream:
    """A stream that discards the writes of muted contexts only, so that other threads can still print."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        if self.stream is None or _is_muted.get():
            return len(text)
        return self.stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)
