"""Time the terms on W, on one thread: full fits, and single steps against two peers."""

import argparse
import warnings
from functools import partial

import numpy as np
from sklearn.linear_model import MultiTaskElasticNet
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr

from .common import format_duration, measure_time, print_table, require_certified

TERMS = {
    "WeightBounds": lambda n: {"constraints": [mr.WeightBounds(lower=0)]},
    "L1": lambda n: {"penalties": [mr.L1(5)]},
    "L21": lambda n: {"penalties": [mr.L21(10 * n**0.5)]},
    "TraceNorm": lambda n: {"penalties": [mr.TraceNorm(10 * n**0.5)]},
}


def prepare_full_fit(term, n, n_starts):
    data = mr.datasets.make_curves(n, 10, 30, n_test_rows=0, random_state=1)
    settings = {"gamma": 10 / n, "gamma0": 20 / n, **TERMS[term](n)}
    return lambda: require_certified(
        mr.solve(mr.Problem(data.X, data.y, data.task, **settings), n_starts=n_starts)
    )


def time_full_fits(sizes):
    for n in sizes:
        for term in TERMS:
            seconds = (measure_time(prepare_full_fit(term, n, n_starts))[0] for n_starts in ("auto", 1))
            yield term, f"{n:,}", *map(format_duration, seconds)


def shrink_singular_values(W, threshold):
    U, values, Vt = np.linalg.svd(W, full_matrices=False)
    return U * np.maximum(values - threshold, 0) @ Vt


PROXIMAL_MAPS = {
    "WeightBounds": lambda W, threshold: np.maximum(W, 0),
    "L1": lambda W, threshold: W - W.clip(-threshold, threshold),
    "L21": lambda W, threshold: W * (1 - threshold / np.maximum(np.sqrt((W * W).sum(axis=0)), threshold)),
    "TraceNorm": shrink_singular_values,
}


def run_fista(X, y, coupling, prox, steps, optimum=None):
    """Accelerated proximal gradient on Gram matrices. Return the steps to within 1e-6 of `optimum`."""
    grams = 2 * X.mT @ X
    moments = 2 * (y[:, None] @ X)[:, 0]
    step = 1 / (np.linalg.eigvalsh(grams).max() + np.linalg.eigvalsh(coupling)[-1])
    W = V = np.zeros_like(moments)
    momentum = 1.0
    for k in range(1, steps + 1):
        gradient = (grams @ V[:, :, None])[:, :, 0] - moments + coupling @ V
        last = W
        W = prox(V - step * gradient, step)
        previous = momentum
        momentum = (1 + np.sqrt(1 + 4 * momentum**2)) / 2
        V = W + (previous - 1) / momentum * (W - last)
        if optimum is not None and np.linalg.norm(W - optimum) <= 1e-6 * np.linalg.norm(optimum):
            return k
    return steps


def time_correlated_steps(n=100, d=20, rows=30):
    rng = np.random.default_rng(1)
    true_weights = mr.datasets.make_curves(n, d, 1, n_test_rows=0).weights
    X = np.sqrt(0.05) * rng.normal(size=(n, rows, d)) + np.sqrt(0.95) * rng.normal(size=(n, rows, 1))
    y = (X @ true_weights[:, :, None])[:, :, 0] + rng.normal(size=(n, rows))
    table = X.reshape(-1, d), y.ravel(), np.repeat(np.arange(n), rows)
    L = mr.l_step(mr.Problem(*table, gamma0=20 / n), true_weights)
    for term, settings in TERMS.items():
        settings = settings(n / 100)  # correlated features carry less evidence each
        mrmtl_time, W = measure_time(lambda s=settings: mr.w_step(mr.Problem(*table, gamma=10 / n, **s), L))
        strength = settings["penalties"][0].strength if "penalties" in settings else 0

        def prox(W, step, term=term, strength=strength):
            return PROXIMAL_MAPS[term](W, step * strength)

        peer = partial(run_fista, X, y, 2 * (np.eye(n) + 10 / n * L), prox)
        peer_time = measure_time(partial(peer, peer(100_000, W)))[0]
        yield (
            f"W-step, {term}, correlation 0.95",
            "FISTA",
            format_duration(mrmtl_time),
            format_duration(peer_time),
            f"{peer_time / mrmtl_time:.2g}",
        )


def time_shared_design(n=20, rows=100):
    for d in (100, 1000):
        rng = np.random.default_rng(1)
        X = rng.normal(size=(rows, d))
        Y = X[:, :10] @ rng.normal(size=(10, n)) + rng.normal(size=(rows, n))
        a = 0.2 * np.linalg.norm(X.T @ Y, axis=1).max()  # a tenth of the strength that makes W zero

        def solve(X=X, Y=Y, a=a):
            return require_certified(mr.solve(mr.Problem.from_shared(X, Y, gamma=0, penalties=[mr.L21(a)])))

        mrmtl_time, fit = measure_time(solve)
        for tol in 10.0 ** -np.arange(3, 14):
            net = MultiTaskElasticNet(
                (a + 2) / (2 * rows), l1_ratio=a / (a + 2), fit_intercept=False, tol=tol
            )
            with warnings.catch_warnings(action="ignore"):
                peer_time = measure_time(partial(net.fit, X, Y), 0.3)[0]
            if np.linalg.norm(net.coef_ - fit.weights) <= 1e-6 * np.linalg.norm(fit.weights):
                break
        workload = f"L21, shared X, {d:,} features"
        yield (
            workload,
            "MultiTaskElasticNet",
            format_duration(mrmtl_time),
            format_duration(peer_time),
            f"{peer_time / mrmtl_time:.2g}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs="*", default=[20, 100, 1000])
    args = parser.parse_args()
    with threadpool_limits(1):
        header = ["Workload", "Peer", "Ours", "Peer's", "Ratio"]
        print_table("Against peers", header, [*time_correlated_steps(), *time_shared_design()])
        header = ["Term", "Tasks", "Default call", "One run"]
        print_table("Whole fits", header, list(time_full_fits(args.tasks)))
