"""Seeded wrong answers with known causes. The solvers here use only NumPy, SciPy and CVXPY."""

import copy
import re
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
from scipy import optimize
from scipy.special import expit

import mrmtl_cvx as mr
from mrmtl_cvx import testing

OUTCOMES = {
    "named": "the diagnosis is the injected mistake",
    "listed": "the diagnosis lists the injected mistake among others that give the same answer",
    "unexplained": "no cause is diagnosed, and any reported location of the error is correct",
    "FALSE": "the diagnosis names another cause or another location",
    "PASSED": "the answer has a relative error over 1e-3, and passed",
}
SLOPES = {
    "squared": lambda y, z: 2 * (z - y),
    "logistic": lambda y, z: -y * expit(-y * z),
    "huber": lambda y, z: 2 * np.clip(z - y, -1, 1),
}
LOSS_EXPRESSIONS = {
    "squared": lambda y, z: cp.square(y - z),
    "logistic": lambda y, z: cp.logistic(-cp.multiply(y, z)),
    "huber": lambda y, z: cp.huber(y - z, 1),
    "absolute": lambda y, z: cp.abs(y - z),
    "hinge": lambda y, z: cp.pos(1 - cp.multiply(y, z)),
}


@dataclass(frozen=True)
class Objective:
    """A solver's objective, as factors on the terms of the correct one."""

    loss: float = 1
    ridge: float = 1
    graph: float = 1
    penalty: float = 1
    mean: bool = False
    intercept: str = ""  # Or "free", or "penalised".


@dataclass(frozen=True)
class Mistake:
    """A wrong answer, and what a correct diagnosis may state."""

    W: np.ndarray | None = None
    L: np.ndarray | None = None
    objective: Objective | None = None
    gamma0_factor: float = 1
    pattern: str = ""  # Matches the diagnosis of a cause other than a changed objective.
    location: tuple = ()  # The (task, feature) index, if the error is confined to it.


def build_laplacian(adjacency):
    return np.diag(adjacency.sum(axis=1)) - adjacency


def solve_l_step(W, gamma0):
    """Project nI − 11ᵀ − WWᵀ/γ0 onto the Laplacians, by non-negative least squares in the edge weights."""
    n = len(W)
    if n == 1:
        return np.zeros((1, 1))
    first, second = np.triu_indices(n, 1)
    B = np.array([np.outer(row, row).ravel() for row in np.eye(n)[first] - np.eye(n)[second]]).T
    return (B @ optimize.nnls(B, build_target(W, gamma0).ravel())[0]).reshape(n, n)


def build_target(W, gamma0):
    """Return the matrix that the L-step projects, for the complete prior."""
    return len(W) * np.eye(len(W)) - 1 - W @ W.T / gamma0


def run_dykstra(target, sweep_count, corrected=True):
    """Alternate the projections onto zero row and column sums, and onto non-positive off-diagonal entries."""
    identity = np.eye(len(target))
    centering = identity - 1 / len(target)
    L = target
    correction = 0
    for _ in range(sweep_count):
        shifted = centering @ L @ centering + correction
        L = np.where(identity, shifted, np.minimum(shifted, 0))
        if corrected:
            correction = shifted - L
    return L


class RandomProblem:
    """A random problem with inputs L and W for its steps, and solvers that accept a changed objective."""

    def __init__(self, rng, loss, has_l1):
        self.rng = rng
        self.loss = loss
        self.n = n = rng.integers(2, 8)
        self.d = d = rng.integers(1, 6)
        self.task = task = np.repeat(np.arange(n), rng.integers(4, 25, n))
        self.X = rng.normal(size=(len(task), d)) * 10 ** rng.uniform(-0.4, 0.4, d) + rng.normal(0, 0.3, d)
        self.W = rng.normal(size=(n, d)) / np.sqrt(d)
        scores = (self.X * self.W[task]).sum(axis=1) + rng.normal(size=n)[task] / 2
        self.y = scores + rng.normal(size=len(task))
        if loss in ("logistic", "hinge"):
            # Each task has both classes, so that a free intercept is bounded.
            self.y = np.sign(self.y)
            first_rows = np.searchsorted(task, range(n))
            self.y[first_rows] = 1
            self.y[first_rows + 1] = -1
        self.C, self.gamma, self.gamma0 = 10 ** rng.uniform(-0.7, 0.5, 3)
        self.l1 = has_l1 * self.C * rng.uniform(0.5, 2)
        S = np.triu(rng.uniform(0.2, 2, (n, n)) * (rng.random((n, n)) < 0.7), 1)
        S[0, 1] = 1
        self.L = build_laplacian(S + S.T)
        penalties = [mr.L1(self.l1)] if has_l1 else []
        self.problem = mr.Problem(
            self.X, self.y, task, loss, self.C, self.gamma, self.gamma0, penalties=penalties
        )

    def build_design_matrix(self, intercept=False):
        X = np.c_[self.X, np.ones(len(self.X))] if intercept else self.X
        return np.array([np.kron(np.arange(self.n) == t, x) for t, x in zip(self.task, X)])

    def solve_w_step(self, objective=Objective(), L=None):
        L = self.L if L is None else L
        A = self.build_design_matrix(bool(objective.intercept))
        is_penalized = np.ones(self.d + bool(objective.intercept))
        is_penalized[-1] = objective.intercept != "free"
        K = np.kron(
            objective.ridge * np.eye(self.n) + objective.graph * self.gamma * L, np.diag(is_penalized)
        )
        row_weights = objective.loss * self.C / np.bincount(self.task)[self.task] ** objective.mean
        if self.loss == "squared" and not self.l1:
            w = np.linalg.lstsq(A.T * row_weights @ A + K, A.T @ (row_weights * self.y))[0]
        else:
            v = cp.Variable(len(K))
            cost = row_weights @ LOSS_EXPRESSIONS[self.loss](self.y, A @ v) + cp.quad_form(v, cp.psd_wrap(K))
            cost += objective.penalty * self.l1 * np.tile(is_penalized, self.n) @ cp.abs(v)
            cp.Problem(cp.Minimize(cost)).solve("SCS", eps=1e-10, max_iters=50_000)
            w = v.value
        return w.reshape(self.n, -1)[:, : self.d]

    def solve_l_step(self, W, gamma0_factor=1):
        return solve_l_step(W, gamma0_factor * self.gamma0)

    def solve_alternating(self, objective=Objective(), gamma0_factor=1, max_iterations=2000):
        W = np.inf
        L = self.n * np.eye(self.n) - 1
        for _ in range(max_iterations):
            previous = W
            W = self.solve_w_step(objective, L)
            L = self.solve_l_step(W, gamma0_factor)
            if np.linalg.norm(W - previous) <= 1e-11 * np.linalg.norm(W):
                break
        return W, L

    def compute_gradient(self, w, A):
        K = np.kron(np.eye(self.n) + self.gamma * self.L, np.eye(self.d))
        return self.C * A.T @ SLOPES[self.loss](self.y, A @ w) + 2 * K @ w

    def sample_factor(self):
        return self.rng.choice([0.5, 2, 10 ** self.rng.uniform(-1, 1), self.rng.uniform(1.01, 1.2)])

    def sample_objective(self, change_count):
        changes = [
            {"loss": self.rng.choice([self.sample_factor(), 1 / len(self.y)], p=[0.8, 0.2])},
            {"ridge": self.sample_factor() * (self.loss != "squared" or self.rng.random() < 0.6)},
            {"graph": self.sample_factor() * (self.rng.random() < 0.8)},
            {"mean": True},
            {"intercept": self.rng.choice(["free", "penalised"], p=[0.7, 0.3])},
            {"penalty": self.sample_factor() * (self.rng.random() < 0.8)},
        ]
        if not self.l1:
            changes.pop()
        indices = self.rng.choice(len(changes), change_count, replace=False)
        return Objective(**{key: value for k in indices for key, value in changes[k].items()})

    def transform_weights(self, W):
        """Return W scaled, negated, permuted or transposed, and the pattern of that diagnosis."""
        options = [
            (self.sample_factor() * W, "times the right W"),
            (-W, "wrong sign"),
            (np.roll(W, 1, axis=0), "another order"),
        ]
        if self.d > 1:
            options.append((W.T.reshape(W.shape), "transposed"))
        return options[self.rng.integers(len(options))]


def inject_one_term(instance):
    objective = instance.sample_objective(1)
    return Mistake(instance.solve_w_step(objective), objective=objective)


def inject_several_terms(instance):
    objective = instance.sample_objective(instance.rng.integers(2, 4))
    return Mistake(instance.solve_w_step(objective), objective=objective)


def inject_transformation(instance):
    W, pattern = instance.transform_weights(instance.solve_w_step())
    return Mistake(W, pattern=pattern)


def inject_term_and_transformation(instance):
    """No single cause reproduces these answers."""
    return Mistake(instance.transform_weights(inject_one_term(instance).W)[0])


def inject_unmodeled_fault(instance):
    """Faults that the oracle does not model: another matrix for L, a dropped row, or rescaled features."""
    changed = copy.copy(instance)
    choice = instance.rng.integers(6)
    if choice == 4:
        changed.X = instance.X[:-1]
        changed.y = instance.y[:-1]
        changed.task = instance.task[:-1]
        return Mistake(changed.solve_w_step())
    if choice == 5:
        task_norms = np.sqrt(np.bincount(instance.task, (instance.X**2).mean(axis=1)))
        changed.X = instance.X / task_norms[instance.task, None]
        return Mistake(changed.solve_w_step())
    L = instance.L
    root_degrees = np.sqrt(np.maximum(L.diagonal(), 1e-12))
    M = [L / np.outer(root_degrees, root_degrees), L @ L, np.abs(L), build_laplacian(1.0 * (L < 0))][choice]
    factor = np.vdot(M, L) / np.vdot(L, L)
    # With a single edge, most of these matrices are a multiple of L.
    objective = Objective(graph=factor) if np.allclose(M, factor * L) else None
    return Mistake(instance.solve_w_step(L=M), objective=objective)


def inject_noise(instance):
    rng = instance.rng
    W = instance.solve_w_step(instance.sample_objective(rng.integers(2)))
    return Mistake(W + 10 ** rng.uniform(-3.5, -0.5) * np.abs(W).max() * rng.normal(size=W.shape))


def inject_local_error(instance):
    rng = instance.rng
    W = instance.solve_w_step()
    location = [rng.integers(instance.n), rng.integers(instance.d)]
    axis = rng.integers(3)
    if axis < 2 and instance.d > 1:
        location[axis] = slice(None)
    W[*location] *= rng.choice([0, -1, 0.9, 1.5])
    return Mistake(W, location=tuple(location))


def inject_early_stop(instance):
    """Gradient descent, FISTA, and random or decaying step sizes, which the oracle does not model."""
    rng = instance.rng
    A = instance.build_design_matrix()
    iteration_count = int(10 ** rng.uniform(0, 1.5))
    method = rng.choice(["plain", "fista", "adaptive", "root"], p=[0.35, 0.35, 0.15, 0.15])
    lipschitz = 2 * (
        instance.C * np.linalg.norm(A, 2) ** 2 + 1 + instance.gamma * np.linalg.norm(instance.L, 2)
    )
    step_size = rng.uniform(0.2, 1) / lipschitz
    w = extrapolated = np.zeros(A.shape[1])
    t = 1.0
    for _ in range(iteration_count):
        previous = w
        w = extrapolated - step_size * instance.compute_gradient(extrapolated, A)
        w = np.sign(w) * np.maximum(np.abs(w) - step_size * instance.l1, 0)
        next_t = (1 + np.sqrt(1 + 4 * t * t)) / 2
        extrapolated = w + (t - 1) / next_t * (w - previous) if method == "fista" else w
        step_size *= {"adaptive": rng.uniform(0.7, 1.2), "root": np.sqrt(t / next_t)}.get(method, 1)
        t = next_t
    return Mistake(w.reshape(instance.n, instance.d), pattern="stopped early")


def inject_l_step_fault(instance):
    rng = instance.rng
    L = instance.solve_l_step(instance.W)
    factor = instance.sample_factor()
    target = build_target(instance.W, instance.gamma0)
    noise = np.triu(rng.normal(size=L.shape), 1) * 10 ** rng.uniform(-3, -1)
    options = [
        lambda: Mistake(L=instance.solve_l_step(instance.W, factor), gamma0_factor=factor),
        lambda: Mistake(L=factor * L, pattern="times the right L"),
        lambda: Mistake(L=np.diag(L.diagonal()) - L, pattern="adjacency"),
        lambda: Mistake(L=target, pattern="not projected"),
        lambda: Mistake(L=run_dykstra(target, 3000, corrected=False), pattern="correction"),
        lambda: Mistake(L=run_dykstra(target, rng.integers(1, 8)), pattern="stopped early"),
        lambda: Mistake(L=L + build_laplacian(np.abs(noise + noise.T))),
        lambda: Mistake(L=instance.sample_factor() * instance.solve_l_step(instance.W, factor)),
    ]
    return options[rng.integers(len(options))]()


def inject_fit_fault(instance):
    objective = instance.sample_objective(1)
    factor = instance.sample_factor()
    match instance.rng.integers(6):
        case 0:
            return Mistake(*instance.solve_alternating(objective), objective)
        case 1:
            return Mistake(*instance.solve_alternating(gamma0_factor=factor), gamma0_factor=factor)
        case 2:
            return Mistake(*instance.solve_alternating(objective, factor), objective, factor)
        case 3:
            W, L = instance.solve_alternating(max_iterations=instance.rng.integers(1, 5))
            return Mistake(W, L, pattern="stopped early")
        case 4:
            W, L = instance.solve_alternating(gamma0_factor=factor)
            return Mistake(instance.transform_weights(W)[0], L)
    W, L = instance.solve_alternating()
    W, pattern = instance.transform_weights(W)
    return Mistake(W, L, pattern=pattern)


INJECTORS = {
    "one term": inject_one_term,
    "two or three terms": inject_several_terms,
    "another form": inject_transformation,
    "a term and a form": inject_term_and_transformation,
    "an unmodeled fault": inject_unmodeled_fault,
    "noise": inject_noise,
    "one task or feature": inject_local_error,
    "early stop": inject_early_stop,
    "L-step": inject_l_step_fault,
    "full fit": inject_fit_fault,
}


def run_trial(seed):
    """Sample until an answer is wrong, and return the category of mistake, the outcome and the details."""
    category = list(INJECTORS)[seed % len(INJECTORS)]
    rng = np.random.default_rng(seed)
    learns_graph = category in ("L-step", "full fit")
    losses = list(SLOPES) if category == "early stop" else ["squared", "squared", *LOSS_EXPRESSIONS]
    while True:
        loss = str(rng.choice(["squared"] if learns_graph else losses))
        instance = RandomProblem(rng, loss, has_l1=not learns_graph and rng.random() < 0.25)
        mistake = INJECTORS[category](instance)
        W = mistake.W
        L = mistake.L
        if L is None:
            pairs = [(W, instance.solve_w_step())]
            verdict = testing.judge_w_step(instance.problem, instance.L, W)
        elif W is None:
            pairs = [(L, instance.solve_l_step(instance.W))]
            verdict = testing.judge_l_step(instance.problem, instance.W, L)
        else:
            pairs = [(W, instance.solve_w_step(L=L)), (L, instance.solve_l_step(W))]
            verdict = testing.judge_stationary(instance.problem, W, L)
        details = f"{instance.problem} {replace(mistake, W=None, L=None)} {verdict.diagnoses}"
        if not verdict.ok:
            outcomes = [_classify_diagnosis(diagnosis, mistake, instance) for diagnosis in verdict.diagnoses]
            return category, min(outcomes, key=["FALSE", "listed", "named", "unexplained"].index), details
        for actual, expected in pairs:
            if np.linalg.norm(actual - expected) > 1e-3 * max(np.linalg.norm(expected), 0.1):
                return category, "PASSED", details


def _classify_diagnosis(diagnosis, mistake, instance):
    if diagnosis.startswith("the error is unexplained"):
        match = re.search(r"lies only in (?:feature (\d+))?(?: of )?(?:the task (\d+))?", diagnosis)
        reported_location = match.groups()[::-1] if match else ()
        for reported, actual in zip(reported_location, mistake.location):
            if reported and isinstance(actual, np.integer) and int(reported) != actual:
                return "FALSE"
        return "unexplained"
    causes = diagnosis.split("; or ")
    if not any(_is_true_cause(cause, mistake, instance) for cause in causes):
        return "FALSE"
    return "listed" if len(causes) > 1 else "named"


def _is_true_cause(cause, mistake, instance):
    if "exact" not in cause:
        return bool(mistake.pattern and re.search(mistake.pattern, cause))
    factors = {name: float(value) for name, value in re.findall(r"(\w+) x ([\d.e+-]+)", cause)}
    if "gamma0" in factors:
        return np.isclose(factors["gamma0"], mistake.gamma0_factor, rtol=0.02)
    actual = mistake.objective
    if actual is None or not np.isclose(factors.pop("delta", 1), 1, rtol=0.02):
        return False
    row_counts = np.bincount(instance.task)
    if actual.mean and not np.ptp(row_counts):  # With equal row counts, a mean is a factor on the loss.
        actual = replace(actual, mean=False, loss=actual.loss / row_counts[0])
    intercept = "free" if "free intercept" in cause else "penalised" if "penalised" in cause else ""
    reported = Objective(**factors, mean="with the loss averaged" in cause, intercept=intercept)
    terms = ["ridge", "graph", "penalty"] if instance.l1 else ["ridge", "graph"]
    ratios = [
        [getattr(objective, term) / objective.loss for term in terms] for objective in (reported, actual)
    ]
    return (reported.mean, reported.intercept) == (actual.mean, actual.intercept) and np.allclose(
        *ratios, rtol=0.02
    )
