"""The problems that speed is measured on, and two baselines that are independent of the package.

`fit_cvxpy` alternates in CVXPY with the fastest solver for each step. `fit_numpy` is an optimized dense
solver for the squared loss, with no checks and no certificate. Both return W and the edge weights S.
"""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse as sp


@dataclass(frozen=True)
class Case:
    X: np.ndarray  # (tasks, rows, features)
    y: np.ndarray  # (tasks, rows)
    true_weights: np.ndarray
    loss: str
    C: float
    gamma: float
    gamma0: float

    def to_long_format(self):
        """X, y and the task of each row, as one table."""
        n, m, d = self.X.shape
        return self.X.reshape(-1, d), self.y.ravel(), np.repeat(np.arange(n), m)


def make_helix_case(n, d, m, loss="squared", seed=0, n_curves=2, noise=1.0):
    """Tasks whose weights lie on helical arcs, with settings that give a sparse graph."""
    rng = np.random.default_rng(seed)
    W = np.empty((n, d))
    for members in np.array_split(np.arange(n), n_curves):
        basis = np.linalg.qr(rng.normal(size=(d, 3)))[0]
        t = np.linspace(0, 1.5 * np.pi, len(members))
        centre = rng.normal(size=d) * 4 / np.sqrt(d)
        W[members] = 3 * np.c_[np.cos(t), np.sin(t), 0.3 * t] @ basis.T + centre
    X = rng.normal(size=(n, m, d))
    y = np.einsum("tmd,td->tm", X, W) + noise * rng.normal(size=(n, m))
    sharpness = min(n / 5, 100)
    if loss in ("hinge", "logistic"):
        return Case(X, np.sign(y), W, loss, 1.0, 2 / n, 0.5 / sharpness)
    return Case(X, y, W, loss, 1.0, 10 / n, 8 / sharpness)


def compute_squared_distances(W):
    W = W - W.mean(axis=0)
    norms = (W * W).sum(axis=1)
    D = W @ W.T
    D *= -2
    D += norms[:, None]
    D += norms
    return np.maximum(D, 0, out=D)


def solve_cvxpy_w_step(case, S):
    n, _, d = case.X.shape
    K = np.diag(1 + case.gamma * S.sum(axis=1)) - case.gamma * S
    penalty = sp.kron(sp.csr_array((K + K.T) / 2), sp.eye(d), format="csc")
    w = cp.Variable(n * d)
    z = sp.block_diag(list(case.X), format="csr") @ w
    y = case.y.ravel()
    loss = {
        "squared": lambda: cp.sum_squares(z - y),
        "hinge": lambda: cp.sum(cp.pos(1 - cp.multiply(y, z))),
        "logistic": lambda: cp.sum(cp.logistic(-cp.multiply(y, z))),
    }[case.loss]()
    problem = cp.Problem(cp.Minimize(case.C * loss + cp.quad_form(w, cp.psd_wrap(penalty))))
    if case.loss == "squared" or n * d < 1000:  # The faster solver at this size.
        problem.solve(solver="CLARABEL")
    else:
        problem.solve(solver="SCS", eps_abs=1e-7, eps_rel=1e-7)
    return w.value.reshape(n, d)


def solve_cvxpy_l_step(W, gamma0):
    n = len(W)
    i, j = np.triu_indices(n, 1)
    edge = np.arange(len(i))
    incidence = sp.csr_array((np.ones(2 * len(i)), (np.r_[i, j], np.r_[edge, edge])))
    cost = np.minimum(compute_squared_distances(W)[i, j] / gamma0, 2 * n + 2)
    s = cp.Variable(len(i), nonneg=True)
    objective = cost @ s + cp.sum_squares(s - 1) + cp.sum_squares(incidence @ s - (n - 1)) / 2
    cp.Problem(cp.Minimize(objective)).solve(solver="OSQP", eps_abs=1e-8, eps_rel=1e-8, max_iter=50_000)
    S = np.zeros((n, n))
    S[i, j] = np.where(s.value > 1e-7, s.value, 0)
    return S + S.T


def fit_cvxpy(case, tol=1e-6, max_iter=1000):
    W = solve_cvxpy_w_step(case, 1 - np.eye(len(case.X)))
    for _ in range(max_iter):
        S = solve_cvxpy_l_step(W, case.gamma0)
        previous = W
        W = solve_cvxpy_w_step(case, S)
        if np.linalg.norm(W - previous) <= tol * np.linalg.norm(W):
            break
    return W, S


def run_conjugate_gradient(apply_operator, precondition, rhs, reduction):
    x = np.zeros_like(rhs)
    r = rhs.copy()
    p = precondition(r)
    rz = np.vdot(r, p)
    stop = reduction * np.linalg.norm(r)
    while np.linalg.norm(r) > stop:
        q = apply_operator(p)
        step = rz / np.vdot(p, q)
        x += step * p
        r -= step * q
        z = precondition(r)
        previous = rz
        rz = np.vdot(r, z)
        p = z + rz / previous * p
    return x


def run_jacobi_cg(diagonal, off_diagonal, rhs):
    return run_conjugate_gradient(
        lambda p: diagonal * p + off_diagonal @ p, lambda r: r / diagonal, rhs, 1e-4
    )


def solve_numpy_l_step(D, gamma0, deficit=None):
    """Newton's method on the degree deficits. Returns S and the deficits."""
    n = len(D)
    base = 1 - D / (2 * gamma0)
    u = np.clip(1 - base.mean(axis=1), 0, n - 1) if deficit is None else deficit
    np.fill_diagonal(base, -np.inf)
    for _ in range(100):
        S = base + u[:, None] / 2
        S += u / 2
        np.maximum(S, 0, out=S)
        residual = u + S.sum(axis=1) - (n - 1)
        if np.abs(residual).max() < 1e-11 * n:
            return S, u
        half = (S > 0) / 2
        diagonal = 1 + half.sum(axis=1)
        if n <= 200:
            u = u - np.linalg.solve(half + np.diag(diagonal), residual)
        else:
            u = u - run_jacobi_cg(diagonal, half, residual)
    raise RuntimeError("the L-step did not converge")


def fit_numpy(case, tol=1e-6, max_iter=1000, memory=6):
    """Preconditioned CG for W, Newton for L, safeguarded Anderson acceleration outside."""
    n, _, d = case.X.shape
    gram = case.C * case.X.transpose(0, 2, 1) @ case.X
    moment = case.C * np.einsum("tmd,tm->td", case.X, case.y)
    values, vectors = np.linalg.eigh(gram)
    pooled = np.linalg.inv(gram.sum(axis=0) + n * np.eye(d))

    def apply_blocks(blocks, W):
        return (blocks @ W[:, :, None])[:, :, 0]

    def compute_w_change(W, S, reduction):
        shift = 1 + case.gamma * S.sum(axis=1, keepdims=True)
        inverse = (vectors / (values + shift)[:, None, :]) @ vectors.transpose(0, 2, 1)

        def apply_operator(V):
            return apply_blocks(gram, V) + shift * V - case.gamma * (S @ V)

        def precondition(R):
            return apply_blocks(inverse, R) + pooled @ R.sum(axis=0)

        return run_conjugate_gradient(apply_operator, precondition, moment - apply_operator(W), reduction)

    def compute_state(W, u):
        D = compute_squared_distances(W)
        S, u = solve_numpy_l_step(D, case.gamma0, u)
        prior = ((S - 1) ** 2).sum() - n + (u * u).sum()
        data_term = np.vdot(W, apply_blocks(gram, W) + W - 2 * moment)
        return data_term + case.gamma * (np.vdot(S, D) + case.gamma0 * prior) / 2, W, S, u

    value, W, S, u = compute_state(compute_w_change(np.zeros((n, d)), 1 - np.eye(n), 1e-10), None)
    history = []
    for _ in range(max_iter):
        change = compute_w_change(W, S, 1e-2)
        if np.linalg.norm(change) <= tol * np.linalg.norm(W):
            break
        history = [*history, ((W + change).ravel(), change.ravel())][-memory:]
        points, changes = map(np.array, zip(*history))
        overlap = changes @ changes.T
        mixing_weights = np.linalg.solve(
            overlap + 1e-12 * np.trace(overlap) * np.eye(len(overlap)), np.ones(len(overlap))
        )
        trial = compute_state((mixing_weights / mixing_weights.sum() @ points).reshape(n, d), u)
        if trial[0] > value + 1e-13 * abs(value):
            history = history[-1:]
            trial = compute_state(W + change, u)
        value, W, S, u = trial
    return W, S
