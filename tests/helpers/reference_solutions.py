"""Random problems, and reference solutions that are independent of the package."""

import warnings

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.linalg import solve_triangular
from scipy.optimize import lsq_linear, nnls
from scipy.spatial.distance import pdist, squareform

import mrmtl_cvx as mr
from tests.helpers import precise
from tests.helpers.stress_cases import BINARY, LOSSES, WITH_PARAMETER

BACKENDS = ("fast", "cvxpy")
PARAMETER = 0.3  # δ, q or ε
FORMULAS = {
    "squared": lambda y, z: (y - z) ** 2,
    "absolute": lambda y, z: abs(y - z),
    "huber": lambda y, z: np.where(abs(y - z) <= 0.3, (y - z) ** 2, 0.6 * abs(y - z) - 0.09),
    "quantile": lambda y, z: np.maximum(0.3 * (y - z), -0.7 * (y - z)),
    "epsilon_insensitive": lambda y, z: np.maximum(0, abs(y - z) - 0.3),
    "hinge": lambda y, z: np.maximum(0, 1 - y * z),
    "squared_hinge": lambda y, z: np.maximum(0, 1 - y * z) ** 2,
    "logistic": lambda y, z: np.logaddexp(0, -y * z),
    "poisson": lambda y, z: np.exp(z) - y * z,
}
assert tuple(FORMULAS) == LOSSES


def make_problem(
    loss="squared",
    n=5,
    d=3,
    rows=8,
    *,
    seed=0,
    scale=1.0,
    density=1.0,
    weighted=False,
    shifted=False,
    **settings,
):
    """Shuffled rows of tasks in two clusters. `rows` is one count for all tasks or one for each."""
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.repeat(np.arange(n), rows))
    X = rng.normal(size=(len(task), d)) * (rng.random((len(task), d)) < density)
    W = (rng.normal(size=(2, d))[np.arange(n) % 2] + 0.3 * rng.normal(size=(n, d))) / np.sqrt(d * density / 3)
    y = (X * W[task]).sum(axis=1) + 0.5 * rng.normal(size=len(task))
    if loss in BINARY:
        y = np.sign(y)
    elif loss == "gamma":
        y = np.exp(y)
    elif loss in ("poisson", "tweedie", "negative_binomial"):
        y = rng.poisson(np.exp(y.clip(-3, 3)))
    elif loss == "binomial":
        y = rng.binomial(4, 1 / (1 + np.exp(-y))) / 4
    if weighted:
        settings["sample_weight"] = rng.uniform(0.1, 3, len(y)) * (rng.random(len(y)) > 0.1)
    if shifted:
        settings["offset"] = rng.normal(size=len(y))
    X = X * scale if density == 1 else sp.csr_array(X * scale)
    if loss in WITH_PARAMETER:
        loss = WITH_PARAMETER[loss](PARAMETER)
    return mr.Problem(X, y, task, loss, **settings)


def build_laplacian(adjacency):
    return np.diag(adjacency.sum(axis=1)) - adjacency


def build_complete_laplacian(n):
    return n * np.eye(n) - 1


def make_random_laplacian(n, seed=0, density=0.5):
    rng = np.random.default_rng(seed)
    pairs = n * (n - 1) // 2
    return build_laplacian(squareform(rng.random(pairs) * (rng.random(pairs) < density)))


def compute_relative_error(actual, expected):
    """Return the relative error, or the absolute error if `expected` is zero."""
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


def to_dense(X):
    return X.toarray() if sp.issparse(X) else X


def build_design_matrix(problem):
    """Return the sparse matrix that maps W, flattened by rows, to the predictions."""
    X = sp.coo_array(problem.X)
    index = np.searchsorted(problem.tasks, problem.task)
    shape = (X.shape[0], problem.n_tasks * X.shape[1])
    return sp.csr_array((X.data, (X.row, index[X.row] * X.shape[1] + X.col)), shape=shape)


def compute_objective(problem, loss, W, L, prior=None):
    losses = FORMULAS[loss](problem.y, build_design_matrix(problem) @ W.ravel() + problem.offset)
    prior_distance = np.sum((L - (build_complete_laplacian(len(L)) if prior is None else prior)) ** 2)
    graph = np.trace(W.T @ L @ W) + (problem.gamma0 / 2 * prior_distance if problem.gamma0 < np.inf else 0)
    return problem.C * problem.sample_weight @ losses + np.sum(W**2) + problem.gamma * graph


def solve_by_qr(problem, L):
    """The W-step for the squared loss, by QR of the stacked system."""
    n = problem.n_tasks
    d = problem.n_features
    root = np.sqrt(problem.C * problem.sample_weight)
    ridge = np.kron(np.linalg.cholesky(np.eye(n) + problem.gamma * L).T, np.eye(d))
    Q, R = np.linalg.qr(np.vstack([root[:, None] * build_design_matrix(problem).toarray(), ridge]))
    return solve_triangular(R, Q[: len(root)].T @ (root * (problem.y - problem.offset))).reshape(n, d)


def solve_by_cvxpy(problem, loss, L, terms=lambda W: (0, [])):
    """W and the intercepts from an explicit CVXPY model. `terms` gives its penalty and its constraints."""
    W = cp.Variable((problem.n_tasks, problem.n_features))
    b = cp.Variable(problem.n_tasks)
    index = np.searchsorted(problem.tasks, problem.task)
    z = build_design_matrix(problem) @ cp.vec(W, "C") + b[index] + problem.offset
    y = problem.y
    losses = {
        "squared": lambda: cp.square(y - z),
        "absolute": lambda: cp.abs(y - z),
        "huber": lambda: cp.huber(y - z, 0.3),
        "quantile": lambda: cp.maximum(0.3 * (y - z), -0.7 * (y - z)),
        "epsilon_insensitive": lambda: cp.pos(cp.abs(y - z) - 0.3),
        "hinge": lambda: cp.pos(1 - cp.multiply(y, z)),
        "squared_hinge": lambda: cp.square(cp.pos(1 - cp.multiply(y, z))),
        "logistic": lambda: cp.logistic(-cp.multiply(y, z)),
        "poisson": lambda: cp.exp(z) - cp.multiply(y, z),
        "binomial": lambda: cp.logistic(z) - cp.multiply(y, z),
    }[loss]()
    penalty, constraints = terms(W)
    ridge = cp.sum_squares(np.linalg.cholesky(np.eye(len(L)) + problem.gamma * L).T @ W)
    free = problem.intercept & (np.bincount(index, minlength=len(L)) > 0)
    model = cp.Problem(
        cp.Minimize(problem.C * problem.sample_weight @ losses + ridge + penalty),
        [*constraints, *([] if free.all() else [b[~free] == 0])],
    )
    with warnings.catch_warnings(action="ignore"):
        model.solve("CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return W.value, b.value


def solve_in_high_precision(problem, loss, L, start):
    """The W-step for any built-in loss of a tiny problem, proven in high precision."""
    return precise.solve_w_step(
        to_dense(problem.X),
        problem.y,
        np.searchsorted(problem.tasks, problem.task),
        L,
        start,
        loss=loss,
        parameter=PARAMETER,
        C=problem.C,
        gamma=problem.gamma,
        weight=problem.sample_weight,
        offset=problem.offset,
    ).value


def project_by_nnls(M):
    """The projection, as non-negative least squares in the edge weights."""
    first, second = np.triu_indices(len(M), 1)
    incidence = np.eye(len(M))[first] - np.eye(len(M))[second]
    edges = np.einsum("ei,ej->ije", incidence, incidence).reshape(M.size, -1)
    return build_laplacian(squareform(nnls(edges, M.ravel(), maxiter=100 * len(incidence))[0]))


def compute_graph_residual(W, L, prior, gamma0, lower=0.0, upper=np.inf):
    """Return the relative norm of a projected gradient step in the edge weights: zero only at the optimum."""
    change = L - prior
    s = -squareform(L, checks=False)
    i, j = np.triu_indices(len(L), 1)
    gradient = pdist(W, "sqeuclidean") / gamma0 + change[i, i] + change[j, j] - 2 * change[i, j]
    return np.linalg.norm(s - (s - gradient / 2).clip(lower, upper)) / np.linalg.norm(L)


def compute_weight_error_bound(problem, loss, W, L):
    """Bound the relative distance from W to its optimum, in float64, for large problems.

    Smooth losses give ‖gradient‖/2. For kinked ones, slopes are fitted to the rows that lie on a kink.
    """
    A = build_design_matrix(problem)
    scale = problem.C * problem.sample_weight
    z = A @ W.ravel() + problem.offset
    h = 1e-6

    def compute_slopes(scores):
        return (
            scale * (FORMULAS[loss](problem.y, scores + h) - FORMULAS[loss](problem.y, scores - h)) / (2 * h)
        )

    gradient = (A.T @ compute_slopes(z)).reshape(W.shape) + 2 * (W + problem.gamma * L @ W)
    if loss in ("absolute", "quantile", "epsilon_insensitive", "hinge"):
        low = compute_slopes(z - 3 * h) - compute_slopes(z)
        high = compute_slopes(z + 3 * h) - compute_slopes(z)
        index = np.searchsorted(problem.tasks, problem.task)
        for k in range(len(W)):
            free = np.flatnonzero((index == k) & (high - low > 1e-3))
            if len(free):
                rows = to_dense(problem.X[free]).T
                gradient[k] = lsq_linear(rows, -gradient[k], (low[free], high[free]), "bvls").fun
    return np.linalg.norm(gradient) / 2 / np.linalg.norm(W)
