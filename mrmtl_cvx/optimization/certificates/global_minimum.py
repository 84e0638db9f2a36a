"""A sufficient test that a stationary point is the global minimum. docs/mathematics.md derives it.

Let H be a lower bound on half the loss's Hessian, J the centring matrix, and JW = U diag(σ) Vᵀ. No other
point has a lower objective if, for every change Δ in W,

    ⟨Δ, (H + I) Δ⟩ ≥ κ ‖sym(J Δ Wᵀ J)‖²,    κ = 2γ/γ0.
"""

from collections.abc import Iterator

import numpy as np
from numpy.linalg import LinAlgError, cholesky

from ..._utils.validation import Array, to_dense
from ...modeling import Problem
from ...modeling.data import Data
from ...modeling.shared_data import SharedData
from ...modeling.terms.losses import SmoothLoss
from .loss_gap import ULPS, compute_summation_factors

MAX_DIRECTIONS = 12  # Singular vectors with exact cross terms. The cost is its sixth power.
BATCH_ENTRIES = 100_000  # Entries of X for each batched product, which then stays in the cache.
MAX_FACTOR_WORK = 2e7  # Tasks × features³ that take a few milliseconds.


def is_global_minimum(problem: Problem, W: Array, tol: float) -> bool:
    """Return whether a point with these weights that is stationary to `tol` is the global minimum."""
    if not problem.is_coupled:
        return True
    U, sigma, Vt = np.linalg.svd(W - W.mean(axis=0), full_matrices=False)
    # The margin keeps the inequality strict enough to absorb a residual of `tol`.
    sigma *= np.sqrt(2 * problem.gamma / problem.gamma0 * (1 + np.sqrt(tol)))
    if sigma[0] <= 1:  # The ridge suffices.
        return True
    if not (problem.loss.least_squares and _can_factorise(problem)):
        return False
    assert isinstance(problem.loss, SmoothLoss)
    weight = problem.C * problem.sample_weight * problem.loss.curvature(problem.y, problem.y) / 2
    if 1 + weight @ problem.data.matvec(np.outer(U[:, 0], Vt[0])) ** 2 < sigma[0] ** 2:
        return False  # The most likely Δ already fails.
    blocks = _build_blocks(problem, weight)
    # With the whole right-hand side bounded by ‖Δ V diag(σ)‖², the test splits by task.
    return _is_definite(blocks - Vt.T * sigma**2 @ Vt) or _check_cross_terms(blocks, U, sigma, Vt)


def _can_factorise(problem: Problem) -> bool:
    """Return whether a d × d factor per task costs no more than a fit. If not, the test uses H = 0."""
    d = problem.n_features
    features = problem.data.features
    entry_count = features.size * problem.n_rows / features.shape[0]
    return problem.n_tasks * d**3 <= max(MAX_FACTOR_WORK, 4 * entry_count * d)


def _build_blocks(problem: Problem, weight: Array) -> Array:
    """Return H + I for each task, less its rounding error. A free intercept centres the task's features."""
    data = problem.data
    d = problem.n_features
    blocks = np.zeros((problem.n_tasks, d, d))
    for tasks, X, row_weights in _iterate_batches(data, weight):
        if problem.intercept:
            X = X - row_weights @ X / (row_weights.sum(axis=2, keepdims=True) + 1e-300)
        blocks[tasks] = X.mT * row_weights @ X
    diagonals = blocks.reshape(len(blocks), -1)[:, :: d + 1]
    diagonals += 1 - ULPS * d * compute_summation_factors(problem) * diagonals
    return blocks


def _iterate_batches(data: Data, weight: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Yield tasks of one size, their rows, (tasks, rows, features), and their weights, (tasks, 1, rows)."""
    if isinstance(data, SharedData) and data.common_weight is not None:
        yield np.arange(len(data.tasks)), to_dense(data.features)[None], data.build_grid(weight)[:1, None]
        return
    d = data.shape[1]
    counts = data.sum_by_task()
    order = np.argsort(data.index, kind="stable")
    starts = np.cumsum(counts) - counts
    for count in np.unique(counts[counts > 0]):
        group = np.flatnonzero(counts == count)
        batch = 1 + BATCH_ENTRIES // (count * d)
        for first in range(0, len(group), batch):
            tasks = group[first : first + batch]
            rows = order[starts[tasks, None] + np.arange(count)]
            yield tasks, to_dense(data.take_rows(rows.ravel())).reshape(-1, count, d), weight[rows][:, None]


def _check_cross_terms(blocks: Array, U: Array, sigma: Array, Vt: Array) -> bool:
    """The test itself, by a Schur complement of the size of C = UᵀΔV. With κ taken into σ, its right side is

    ½ Σ_b σ_b² ‖J Δ v_b‖² + ½ Σ_ab σ_a σ_b C_ab C_ba.
    """
    n = len(U)
    k = min(len(sigma), MAX_DIRECTIONS)
    # Beyond the first k directions, 2 C_ab C_ba ≤ C_ab² + C_ba².
    partner = np.where(np.arange(len(sigma)) < k, sigma[k:].max(initial=0), sigma[0])
    blocks = blocks - Vt.T * (sigma * (sigma + partner) / 2) @ Vt
    if not _is_definite(blocks):
        return False
    # What is left is a form K in c = [U, 1/√n]ᵀ Δ V, and the minimum of the blocks' form for c is cᵀT⁻¹c.
    left = np.column_stack([U[:, :k], np.full(n, n**-0.5)])
    size = (k + 1) * k
    inverses = Vt[:k] @ np.linalg.solve(blocks, Vt[:k].T)
    T = np.tensordot(left[:, :, None] * left[:, None], inverses, (0, 0)).swapaxes(1, 2).reshape(size, size)
    K = np.zeros((k + 1, k, k + 1, k))
    a, b = np.indices((k, k))
    K[a, b, b, a] = sigma[a] * sigma[b] / 2
    K[k, b[0], k, b[0]] = -(sigma[:k] ** 2) / 2
    try:
        root = cholesky(T + size * ULPS * T.max() * np.eye(size))
    except LinAlgError:
        return False
    return _is_definite(np.eye(size) - root.T @ K.reshape(size, size) @ root)


def _is_definite(matrices: Array) -> bool:
    try:
        return bool(np.isfinite(cholesky(matrices)).all())
    except LinAlgError:
        return False
