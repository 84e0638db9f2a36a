"""Native solvers: compiled data, options, output and interrupts."""

import _thread
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import clarabel
import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx._utils.solvers import SOLVERS, guard_native_solver, run_solver, solve_compiled
from tests.helpers.reference_solutions import (
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    solve_by_qr,
)

# With these settings SCS and OSQP only stop if they are interrupted.
UNREACHABLE_TOLERANCES = {
    "SCS": {"eps_abs": 1e-300, "eps_rel": 1e-300, "max_iters": 10**9, "time_limit_secs": 30},
    "OSQP": {"eps_abs": 1e-300, "eps_rel": 1e-300, "max_iter": 10**9, "time_limit": 30},
}


def build_regression(row_count=60, feature_count=20):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count))
    y = rng.normal(size=row_count)
    return cp.Problem(cp.Minimize(cp.norm1(X @ cp.Variable(feature_count) - y)))


@pytest.mark.parametrize("solver", SOLVERS)
def test_patched_data_is_solved(solver):
    x = cp.Variable(2)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x)), [x >= 0])
    data, chain, inverse_data = problem.get_problem_data(solver, solver_opts={})
    patched = data | {"q" if solver == "OSQP" else "c": np.array([-6.0, 4.0])}
    assert solve_compiled(problem, solver, patched, chain, inverse_data)
    assert x.value == pytest.approx([3, 0], abs=1e-8)
    assert problem.constraints[0].dual_value == pytest.approx([0, 4], abs=1e-8)


@pytest.mark.parametrize("solver", SOLVERS)
def test_unknown_option_is_named(solver):
    with pytest.raises((TypeError, ValueError), match="iteration_cap"):
        mr.solve(make_problem(), solver=solver, solver_options={"iteration_cap": 5})


@pytest.mark.slow
@pytest.mark.parametrize("solver", UNREACHABLE_TOLERANCES)
@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send SIGINT")
def test_interrupt_terminates_first_order_solver(solver, simulated):
    problem = build_regression()
    compiled = problem.get_problem_data(solver, solver_opts={})
    threads = set(threading.enumerate())
    send_signal = partial(os.kill, os.getpid(), signal.SIGINT)
    timer = threading.Timer(0.5, _thread.interrupt_main if simulated else send_signal)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        solve_compiled(problem, solver, *compiled, UNREACHABLE_TOLERANCES[solver])
    timer.join()
    assert set(threading.enumerate()) <= threads


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other platforms leave the signal to SCS")
def test_interrupt_during_scs_setup_is_not_lost():
    problem = build_regression(600, 300)  # Its factorisation takes several times the timer's delay.
    compiled = problem.get_problem_data("SCS", solver_opts={})
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        solve_compiled(problem, "SCS", *compiled, {"linear_solver": "qdldl", "max_iters": 1})
        timer.join()


def test_interrupt_terminates_clarabel(monkeypatch):
    create_solver = clarabel.DefaultSolver
    statuses = []

    class InterruptedSolver:
        """Clarabel, with Ctrl-C pressed in its first iteration."""

        def __init__(self, *arguments):
            self.solver = create_solver(*arguments)

        def set_termination_callback(self, callback):
            def interrupt(info):
                if info.iterations == 1:
                    _thread.interrupt_main()
                    return any(threading.Event().wait(0.01) or callback(info) for _ in range(1000))
                return callback(info)

            self.solver.set_termination_callback(interrupt)

        def solve(self):
            statuses.append(str(self.solver.solve().status))

    monkeypatch.setattr(clarabel, "DefaultSolver", InterruptedSolver)
    with pytest.raises(KeyboardInterrupt):
        mr.solve(make_problem("hinge"), solver="CLARABEL")
    assert statuses == ["CallbackTerminated"]


def test_clarabel_panic_falls_back(monkeypatch):
    def raise_panic(*arguments):
        raise type("PanicException", (BaseException,), {})

    monkeypatch.setattr(clarabel, "DefaultSolver", raise_panic)
    assert not run_solver(build_regression(), "CLARABEL")
    problem = make_problem()
    L = make_random_laplacian(5)
    assert compute_relative_error(mr.w_step(problem, L, "cvxpy"), solve_by_qr(problem, L)) < 1e-6


@pytest.mark.slow
def test_concurrent_solves_preserve_sigint_handler():
    def solve(solver):
        run_solver(build_regression(), solver, {"max_iter" if solver == "OSQP" else "max_iters": 2000})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(solve, ["OSQP", "OSQP", "SCS"] * 4))
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_guard_mutes_only_its_own_thread(capsys):
    with guard_native_solver(), guard_native_solver():
        print("solver log")
        thread = threading.Thread(target=print, args=["other thread"])
        thread.start()
        thread.join()
    with guard_native_solver(verbose=True):
        print("verbose log")
    assert capsys.readouterr().out == "other thread\nverbose log\n"
