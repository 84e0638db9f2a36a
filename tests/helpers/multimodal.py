"""Seeded problems with many stationary points, and a random-restart baseline for their minimum."""

import numpy as np

import mrmtl_cvx as mr

GENERATORS = ("curves", "clusters", "unrelated", "outliers", "line")
LOSSES = ("squared", "squared", "squared", "huber", "logistic", "poisson", "hinge", "quantile")
TERMS = {
    "L1": lambda n: {"penalties": [mr.L1(1.0)]},
    "L21": lambda n: {"penalties": [mr.L21(np.sqrt(n))]},
    "WeightBounds": lambda n: {"constraints": [mr.WeightBounds(-1, 1)]},
    "LogDegree": lambda n: {"penalties": [mr.LogDegree(1.0)]},
    "DegreeBounds": lambda n: {"constraints": [mr.DegreeBounds(upper=n / 3)]},
    "intercept": lambda n: {"intercept": True},
}


def draw_weights(generator, n, d, rng):
    if generator == "curves":
        seed = rng.integers(2**31)
        curves = rng.integers(1, 4)
        return mr.datasets.make_curves(n, d, 1, n_test_rows=0, n_curves=curves, random_state=seed).weights
    deviations = rng.normal(size=(n, d)) * 2.5 / np.sqrt(d)
    if generator == "clusters":
        return deviations[rng.integers(rng.integers(2, 7), size=n)] + 0.15 * deviations
    if generator == "outliers":
        return deviations[0] + np.where(rng.random((n, 1)) < 0.2, 1.5, 0.15) * deviations
    if generator == "line":
        return deviations[0] + rng.uniform(-1.5, 1.5, (n, 1)) * deviations[1] + 0.1 * deviations
    return deviations


def make_multimodal_problem(seed):
    """Return a problem and the names of its generator, loss and term. Most settings make the graph sparse."""
    rng = np.random.default_rng([14, seed])
    generator = rng.choice(GENERATORS)
    loss = rng.choice(LOSSES)
    n = rng.integers(10, 51)
    d = rng.integers(3, 16)
    rows = rng.integers(5, 31)
    W = draw_weights(generator, n, d, rng)
    task = np.repeat(np.arange(n), rows)
    X = rng.normal(size=(len(task), d))
    z = (X * W[task]).sum(axis=1)
    y = z + rng.uniform(0.3, 1.5) * rng.normal(size=len(z))
    if loss in ("logistic", "hinge"):
        y = np.sign(y)
    elif loss == "poisson":
        y = rng.poisson(np.exp(z.clip(-6, 6) / 2))
    gamma = 10 ** rng.uniform(-1, 1.3)
    gamma0 = 10 ** rng.uniform(-2, 0.3)
    term = rng.choice(list(TERMS)) if rng.random() < 0.3 else ""
    if term == "intercept" and loss in ("logistic", "poisson"):  # The objective could be unbounded.
        term = ""
    settings = TERMS[term](n) if term else {}
    problem = mr.Problem(X, y, task, str(loss), gamma=gamma, gamma0=gamma0, **settings)
    return problem, (str(generator), str(loss), str(term))


def run_random_restarts(problem, starts, seed=0):
    """Return the objective reached from each of `starts` random perturbations of the single-task weights."""
    rng = np.random.default_rng(seed)
    single_task = mr.solve(problem.replace(gamma=0.0, penalties=problem.get_penalties("W"))).weights
    objectives = []
    for k in range(starts):
        perturbed = (
            rng.permutation(single_task)
            if k % 2
            else single_task + single_task.std() * rng.normal(size=single_task.shape)
        )
        start = rng.uniform(0.2, 1) * (single_task + rng.random() * (perturbed - single_task))
        objectives.append(mr.solve(problem, start=start, tol=1e-4, n_starts=1).objective)
    return np.array(objectives)
