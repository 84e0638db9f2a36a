"""Seeded random compositions of CVXPY atoms as losses, and a plain CVXPY model to check their fits."""

import warnings
from typing import NamedTuple

import cvxpy as cp
import numpy as np

import mrmtl_cvx as mr

# Convex functions of an affine argument x, with a constant c in (0.3, 1.5).
NONNEGATIVE_ATOMS = {
    "abs": lambda x, c: cp.abs(x),
    "pos": lambda x, c: cp.pos(x),
    "neg": lambda x, c: cp.neg(x),
    "square": lambda x, c: cp.square(x),
    "huber": lambda x, c: cp.huber(x, c),
    "exp": lambda x, c: cp.exp(x / 2),
    "logistic": lambda x, c: cp.logistic(x),
    "scalene": lambda x, c: cp.scalene(x, c, 1),
    "norm": lambda x, c: cp.norm(cp.vstack([x, np.full(x.shape, c)]), 2, axis=0),
}
SIGNED_ATOMS = {
    "identity": lambda x, c: x,
    "log_sum_exp": lambda x, c: cp.log_sum_exp(cp.vstack([x, -c * x]), axis=0),
    "max": lambda x, c: cp.max(cp.vstack([x, -c * x, 2 * x - c]), axis=0),
    "log_normcdf": lambda x, c: -cp.log_normcdf(x),
}
# Convex functions on a restricted domain, which contains x = 1.
RESTRICTED_ATOMS = {
    "log": lambda x, c: -cp.log(x),
    "log1p": lambda x, c: -cp.log1p(x - 1),
    "inv_pos": lambda x, c: cp.inv_pos(x),
    "sqrt": lambda x, c: -cp.sqrt(x),
    "entr": lambda x, c: -cp.entr(x),
    "kl_div": lambda x, c: cp.kl_div(c, x),
    "power": lambda x, c: cp.power(x, 1.5),
    "interval": lambda x, c: -cp.log(1 + c - cp.square(x - 1)),
}
# Convex, nondecreasing functions of a nonnegative convex argument.
OUTER_ATOMS = {
    "square": lambda x, c: cp.square(x) / 2,
    "power1.5": lambda x, c: cp.power(x, 1.5),
    "power3": lambda x, c: cp.power(x, 3) / 5,
    "huber": lambda x, c: cp.huber(x, c),
    "hinge": lambda x, c: cp.pos(x - c),
    "logistic": lambda x, c: cp.logistic(x - c),
}


class RandomLoss:
    """The function (y, z) ↦ loss for one seed. `description` names its atoms after a call."""

    def __init__(self, seed):
        self.seed = seed
        self.__name__ = f"random_loss_{seed}"

    def __call__(self, y, z):
        self.rng = np.random.default_rng([self.seed, 0])
        self.description = ""
        loss = self.draw_nonnegative(y, z, depth=2)
        if self.rng.random() < 0.3:
            loss = loss + self.draw_atom(SIGNED_ATOMS, self.draw_affine(y, z))
        if self.rng.random() < 0.3:
            loss = loss + self.draw_atom(RESTRICTED_ATOMS, 1 + self.rng.choice([-0.5, 0.5, 1]) * z)
        return loss

    def draw_atom(self, atoms, argument):
        name = self.rng.choice(list(atoms))
        self.description += f"{name} "
        return atoms[name](argument, self.rng.uniform(0.3, 1.5))

    def draw_affine(self, y, z):
        slope = self.rng.choice([-1, 1]) * self.rng.uniform(0.5, 1.5)
        return slope * (z - y) + self.rng.choice([0, self.rng.normal()])

    def draw_nonnegative(self, y, z, depth):
        kind = self.rng.choice(["leaf", "outer", "sum", "maximum", "weighted"]) if depth else "leaf"
        if kind == "leaf":
            return self.draw_atom(NONNEGATIVE_ATOMS, self.draw_affine(y, z))
        first = self.draw_nonnegative(y, z, depth - 1)
        if kind == "outer":
            return self.draw_atom(OUTER_ATOMS, first)
        second = self.draw_nonnegative(y, z, depth - 1)
        self.description += f"{kind} "
        if kind == "sum":
            return first + self.rng.uniform(0.2, 2) * second
        if kind == "maximum":
            return cp.maximum(first, second)
        mask = 1.0 * (self.rng.random(len(y)) < 0.5)
        return cp.multiply(mask, first) + cp.multiply(1 - mask, second)


def make_problem(seed):
    """Return a problem with a random loss, in shuffled tasks of unequal size, with random settings."""
    rng = np.random.default_rng([seed, 1])
    task_count = 5
    task = rng.permutation(np.repeat(np.arange(task_count), rng.integers(6, 16, task_count)))
    X = rng.normal(size=(len(task), 3))
    y = (X * rng.normal(0, 0.6, (2, 3))[task % 2]).sum(axis=1) + rng.normal(0, 0.5, len(task))
    function = RandomLoss(seed)
    intercept = bool(rng.random() < 0.3)
    # The second term grows faster than any linear one, so that the intercepts have a minimum.
    loss = (lambda y, z: function(y, z) + cp.square(cp.pos(cp.abs(y - z) - 2))) if intercept else function
    problem = mr.Problem(
        X,
        y,
        task,
        mr.CustomLoss(loss),
        C=10 ** rng.uniform(-1, 1),
        gamma=10 ** rng.uniform(-1, 0.5),
        sample_weight=rng.uniform(0.5, 2, len(y)) if rng.random() < 0.3 else None,
        penalties=[[], [], [], [mr.L1(0.5)], [mr.L21(0.5)]][rng.integers(5)],
        intercept=intercept,
    )
    return problem, function


class Trial(NamedTuple):
    description: str
    is_proven: bool
    distance: float  # From the plain model's W, relative to its norm.
    is_wrong: bool
    rejects_error: bool


def solve_plain_model(problem, laplacian):
    """Return the W-step's solutions by CVXPY's solvers, with none of the package's modeling code."""
    W = cp.Variable((problem.n_tasks, problem.n_features))
    z = cp.sum(cp.multiply(problem.X, W[problem.task]), axis=1)
    if problem.intercept:
        z = z + cp.Variable(problem.n_tasks)[problem.task]
    factor = np.linalg.cholesky(np.eye(problem.n_tasks) + problem.gamma * laplacian)
    objective = problem.C * problem.sample_weight @ problem.loss.function(problem.y, z)
    objective += cp.sum_squares(factor.T @ W) + sum(penalty.cvxpy(W) for penalty in problem.penalties)
    model = cp.Problem(cp.Minimize(objective))
    settings = {
        "CLARABEL": {"tol_gap_abs": 1e-12, "tol_gap_rel": 1e-12, "tol_feas": 1e-12},
        "SCS": {"eps": 1e-10, "max_iters": 50_000},
    }
    for solver, options in settings.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                model.solve(solver, **options)
        except cp.SolverError:
            continue
        if W.value is not None:
            yield W.value


def run_trial(seed):
    """Fit one problem, compare it with the plain model, and certify a W with a relative error of 1e-4."""
    problem, function = make_problem(seed)
    with warnings.catch_warnings(action="ignore", category=mr.ConvergenceWarning):
        fit = mr.solve(problem, n_starts=1)
    norm = max(np.linalg.norm(fit.weights), 1e-3)
    max_distance = 2e-6  # The certified 1e-6, and as much again for CVXPY's own error.
    distance = np.inf
    for expected in solve_plain_model(problem, fit.laplacian):
        distance = min(distance, np.linalg.norm(fit.weights - expected) / norm)
        if distance <= max_distance:
            break
    error = np.random.default_rng([seed, 2]).normal(size=fit.weights.shape)
    perturbed = fit.weights + 1e-4 * norm * error / np.linalg.norm(error)
    rejects_error = not mr.certify(problem, perturbed, fit.laplacian).weights.ok
    is_proven = fit.certificate.ok and fit.certificate.proven
    return Trial(
        function.description, is_proven, distance, is_proven and distance > max_distance, rejects_error
    )
