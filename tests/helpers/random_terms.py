"""Seeded random compositions of CVXPY atoms as terms on W, L and the scores, and an independent check."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np

import mrmtl_cvx as mr

LOSSES = {
    "squared": lambda y, z: cp.square(y - z),
    "huber": lambda y, z: cp.huber(y - z),
    "absolute": lambda y, z: cp.abs(y - z),
    "logistic": lambda y, z: cp.logistic(-cp.multiply(y, z)),
}
# Convex and non-negative, so that every reduction below keeps them convex.
ELEMENTWISE = {
    "abs": cp.abs,
    "square": cp.square,
    "huber": lambda x: cp.huber(x, 0.5),
    "pos": cp.pos,
    "logistic": cp.logistic,
    "exp": lambda x: cp.exp(x / 3),
    "power 1.5": lambda x: cp.power(cp.abs(x), 1.5),
    "power cone": lambda x: cp.power(cp.abs(x), 1.7, approx=False),
    "squared pos": lambda x: cp.square(cp.pos(x)),
    "max of affine": lambda x: cp.maximum(x, -2 * x, 0),
}
REDUCTIONS = {
    "sum": cp.sum,
    "max": cp.max,
    "row norms": lambda x: cp.sum(cp.norm(x, 2, axis=1)),
    "column maxima": lambda x: cp.sum(cp.max(x, axis=0)),
    "sum of largest": lambda x: cp.sum_largest(x, 2),
    "log-sum-exp": cp.log_sum_exp,
}
MATRIX_ATOMS = {
    "nuclear norm": cp.normNuc,
    "spectral norm": cp.sigma_max,
    "Frobenius norm": lambda x: cp.norm(x, "fro"),
    "3-norm": lambda x: cp.pnorm(cp.vec(x, order="C"), 3),
}
GRAPH_ATOMS = {
    "log degree": lambda L: -cp.sum(cp.log(cp.diag(L) + 0.1)),
    "degree entropy": lambda L: -cp.sum(cp.entr(cp.diag(L))),
    "inverse degree": lambda L: cp.sum(cp.inv_pos(cp.diag(L) + 0.5)),
    "log-det": lambda L: -cp.log_det(L + 0.1 * np.eye(L.shape[0])),
    "largest eigenvalue": cp.lambda_max,
    "connectivity": lambda L: -cp.lambda_min(L + 3 * np.ones(L.shape)),
}
SOLVER_SETTINGS = {
    "CLARABEL": {"tol_gap_abs": 1e-12, "tol_gap_rel": 1e-12, "tol_feas": 1e-12},
    "SCS": {"eps_abs": 1e-11, "eps_rel": 1e-11, "max_iters": 20_000},
}


class RandomCase(NamedTuple):
    problem: mr.Problem
    loss: str
    on: str
    name: str
    function: Callable  # Returns a scalar for a penalty, and a constraint otherwise.


def choose_entry(rng, table):
    name = list(table)[rng.integers(len(table))]
    return name, table[name]


def compose_function(rng, shape, on):
    """Return the name and the function of a convex scalar: atoms applied to a random affine map."""
    if on == "L" and rng.random() < 0.4:
        return choose_entry(rng, GRAPH_ATOMS)
    mixing = rng.normal(size=(shape[1], 2))
    shift = rng.normal(size=shape)
    affine_maps = {
        "identity": lambda x: x,
        "row differences": lambda x: x[1:] - x[:-1],
        "column differences": lambda x: x[:, 1:] - x[:, :-1],
        "centred": lambda x: (np.eye(shape[0]) - 1 / shape[0]) @ x,
        "mixed": lambda x: x @ mixing,
        "shifted": lambda x: x - shift,
    }
    map_name, affine = choose_entry(rng, affine_maps)
    if rng.random() < 0.25:
        name, atom = choose_entry(rng, MATRIX_ATOMS)
        return f"{name} of {map_name}", lambda x: atom(affine(x))
    inner_name, inner = choose_entry(rng, ELEMENTWISE)
    outer_name, outer = choose_entry(rng, REDUCTIONS)
    return f"{outer_name} of {inner_name} of {map_name}", lambda x: outer(inner(affine(x)))


def make_random_case(seed):
    """Return a small problem with one declared term. A constraint is strictly feasible."""
    rng = np.random.default_rng(seed)
    n, d = rng.integers([3, 2], [8, 6])
    task = np.repeat(range(n), 8)
    X = rng.normal(size=(len(task), d)) * 10 ** rng.uniform(-0.5, 0.5, d)
    y = (X * rng.normal(size=(2, d))[task % 2]).sum(axis=1) + rng.normal(size=len(task))
    loss = choose_entry(rng, LOSSES)[0]
    intercept = loss != "logistic" and rng.random() < 0.25
    C, gamma, gamma0 = 10 ** rng.uniform(-1, 1, 3)
    problem = mr.Problem(
        X, np.sign(y) if loss == "logistic" else y, task, loss, C, gamma, gamma0, intercept=intercept
    )
    on = str(rng.choice(["W", "L", "scores"], p=[0.5, 0.35, 0.15]))
    fit = mr.solve(problem, n_starts=1)
    point = {"W": fit.weights, "L": fit.laplacian, "scores": problem.scores(fit.weights).reshape(n, -1)}[on]
    name, matrix_function = compose_function(rng, point.shape, on)

    def evaluate_term(x):
        return matrix_function(cp.reshape(x, point.shape, order="C") if on == "scores" else x)

    if rng.random() < 0.6:
        strength = 10 ** rng.uniform(-1, 0.7)
        term = mr.CustomPenalty(lambda x: strength * evaluate_term(x), on)
        return RandomCase(problem.replace(penalties=[term]), loss, on, f"penalty {name}", term.function)
    anchors = [0.1 * point, problem.prior_graph.laplacian()] if on == "L" else [0.1 * point]
    value, *anchor_values = (float(matrix_function(cp.Constant(x)).value) for x in (point, *anchors))
    level = min(anchor_values) + max((value - min(anchor_values)) / 2, 0.1)
    term = mr.CustomConstraint(lambda x: evaluate_term(x) <= level, on)
    return RandomCase(problem.replace(constraints=[term]), loss, on, f"bound on {name}", term.function)


def solve_independently(case, fit, solver):
    """Return the term's block given the fit's other block, from a CVXPY model that is written out here."""
    problem = case.problem
    n = problem.n_tasks
    if case.on == "L":
        block = argument = cp.Variable((n, n), symmetric=True)
        distance = cp.sum_squares(block - n * np.eye(n) + 1)
        objective = problem.gamma * (
            cp.trace(fit.weights.T @ block @ fit.weights) + problem.gamma0 / 2 * distance
        )
        constraints = [cp.sum(block, axis=1) == 0, cp.upper_tri(block) <= 0]
    else:
        block = cp.Variable((n, problem.n_features))
        scores = cp.sum(cp.multiply(problem.X, block[problem.task]), axis=1)
        if problem.intercept:
            scores += cp.Variable(n)[problem.task]
        root = np.linalg.cholesky(np.eye(n) + problem.gamma * fit.laplacian).T
        objective = problem.C * cp.sum(LOSSES[case.loss](problem.y, scores)) + cp.sum_squares(root @ block)
        argument = block if case.on == "W" else scores
        constraints = [cp.Variable() == 0]
    if problem.penalties:
        objective += case.function(argument)
    else:
        constraints.append(case.function(argument))
    with warnings.catch_warnings(action="ignore"):
        try:
            cp.Problem(cp.Minimize(objective), constraints).solve(solver, **SOLVER_SETTINGS[solver])
        except cp.SolverError:
            return np.full(block.shape, np.inf)
    return block.value


def measure_error(case, fit):
    """Return the relative distance of the term's block from the nearer of two independent solutions."""
    actual, certificate = (
        (fit.laplacian, fit.certificate.graph) if case.on == "L" else (fit.weights, fit.certificate.weights)
    )
    errors = []
    for solver in SOLVER_SETTINGS:
        errors.append(
            np.linalg.norm(actual - solve_independently(case, fit, solver))
            / max(np.linalg.norm(actual), certificate.scale)
        )
        if errors[-1] <= certificate.tol:
            break
    return min(errors)


def accepts_planted_error(case, fit, size=1e-4):
    """Return whether `certify` passes the term's block after a random relative error of `size`."""
    rng = np.random.default_rng(0)
    if case.on == "L":
        edges = np.triu(rng.random(fit.laplacian.shape), 1)
        error = np.diag((edges + edges.T).sum(axis=1)) - edges - edges.T
        error *= (
            size * max(np.linalg.norm(fit.laplacian), fit.certificate.graph.scale) / np.linalg.norm(error)
        )
        return mr.certify(case.problem, fit.weights, fit.laplacian + error).graph.ok
    error = rng.normal(size=fit.weights.shape)
    error *= size * max(np.linalg.norm(fit.weights), fit.certificate.weights.scale) / np.linalg.norm(error)
    return mr.certify(case.problem, fit.weights + error, fit.laplacian).weights.ok
