"""A whole fit."""

import time
import warnings
from collections.abc import Mapping
from contextlib import closing, nullcontext
from typing import Literal

import numpy as np

from .._utils.deadline import DeadlineError, limit_time
from .._utils.progress import RoundCounter
from .._utils.threads import use_thread_pool
from .._utils.validation import validate_float, validate_integer
from ..errors import ConvergenceWarning
from ..modeling import Problem
from ..modeling.terms.recorded import record_terms
from .dispatch import BlockSolvers, run_with_solvers
from .interface import Options
from .multistart import Multistart
from .solution import Solution
from .starts import StartLike, create_start

THREAD_POOL_THRESHOLD = 500  # Tasks. With fewer, BLAS makes better use of the threads.
VERIFICATION_TIME_FRACTION = 0.2  # Of `time_limit`: the extra time to verify a run that it interrupts.


def solve(
    problem: Problem,
    backend: str = "auto",
    accelerate: bool = True,
    tol: float = 1e-6,
    max_iter: int = 5000,
    start: StartLike = None,
    *,
    solver: str | None = None,
    solver_options: Mapping[str, object] | None = None,
    verbose: bool = False,
    n_starts: int | Literal["auto"] = "auto",
    random_state: int | None = 0,
    progress: bool | None = None,
    projection: str = "newton",
    time_limit: float | None = None,
) -> Solution:
    """Alternate W-steps and L-steps until the certificate shows a stationary point.

    Args:
        problem: what to solve.
        backend: "fast", "cvxpy", or "auto", which is "fast" but recovers where that fails on a custom term.
        accelerate: False gives the paper's plain alternation.
        tol: the largest relative distance from each block to its optimum that the certificate passes.
        max_iter: the most rounds of a run. Reaching it warns, and leaves `certificate.ok` false.
        start: an earlier `Solution`, a W, (tasks, features), or a Laplacian. The default is the prior, L0.
        solver: the name of any installed CVXPY solver, to use the reference backend with only that one.
        solver_options: its settings, which override the tight ones used by default.
        verbose: whether to print each round, and to let CVXPY's solvers print.
        n_starts: "auto" runs from `start`, and unless that fit is proved global, also from the prior and by
            continuation; with `accelerate=False` it is one run. 1 is one run. A larger number adds that many,
            less one, to those of "auto": no graph, then random graphs. The best certified fit is returned.
        random_state: the seed of the random starts.
        progress: whether a fit that takes over three seconds counts its rounds. By default, on a terminal.
        projection: the fast L-step: "newton", or "dykstra", the paper's Bregman projection, which takes no
            terms on L.
        time_limit: the seconds after which to return the best fit so far. If that is an unfinished run, its
            verification may take 20% longer, and unless it passes, the fit warns and `certificate.reason`
            names the limit. A factorisation or a compilation by CVXPY is not interrupted.

    Returns:
        The best fit, with its certificate.

    Raises:
        InfeasibleError: the constraints contradict each other.
        NotConvexError: CVXPY cannot show a custom term to be convex.
        SolverError: no solver gave a usable answer to a step.
        TooLargeError: the fit would not fit in memory.
        ValueError: an argument is invalid, or with "fast" a term's NumPy methods are wrong.
    """
    start_time = time.perf_counter()
    max_iter = validate_integer("max_iter", max_iter)
    extra_count = (
        0 if n_starts == "auto" else validate_integer('n_starts, unless it is "auto",', n_starts) - 1
    )
    seconds = np.inf if time_limit is None else validate_float("time_limit", time_limit, infinite=True)
    counter = RoundCounter(False if verbose else progress)

    def run_starts(multistart: Multistart) -> None:
        has_start = start is not None
        first = create_start(multistart.solvers, start)
        multistart.run_start("given" if has_start else "prior", first, exact=has_start and first.W is None)
        if extra_count or (accelerate and n_starts == "auto"):
            multistart.run_schedule(has_start, extra_count, random_state)

    def fit_problem(solvers: BlockSolvers) -> Solution:
        multistart = Multistart(solvers, accelerate, max_iter)
        with use_thread_pool() if problem.n_tasks >= THREAD_POOL_THRESHOLD else nullcontext():
            try:
                with limit_time(seconds - (time.perf_counter() - start_time)):
                    run_starts(multistart)
            except DeadlineError:
                multistart.finish_interrupted_run(VERIFICATION_TIME_FRACTION * seconds)
        assert multistart.best_run
        final, certificate, history = multistart.best_run
        final.W.flags.writeable = False
        objectives, changes = np.array(history).T
        return Solution(
            formulation=problem,
            weights=final.W,
            graph=final.graph,
            certificate=certificate,
            history=objectives,
            changes=changes,
            backends={"W": solvers.weights.name, "L": solvers.graph.name},
            intercepts=solvers.prepared.defined.best_intercepts(final.W),
            starts=multistart.list_stationary_points(final.W),
            recorded_terms=record_terms(problem),
            seconds=time.perf_counter() - start_time,
        )

    with closing(counter):
        options = Options(backend, solver, tol, solver_options, verbose, counter, projection)
        fit = run_with_solvers(problem, options, fit_problem)
    if not fit.certificate.ok:
        cause = f"max_iter={max_iter} was reached" if len(fit.history) == max_iter else "progress has stalled"
        if fit.certificate.is_timed_out:
            cause = f"time_limit={seconds:g}"
        warnings.warn(f"the fit is not certified ({cause}): {fit.certificate.reason}", ConvergenceWarning, 2)
    return fit
