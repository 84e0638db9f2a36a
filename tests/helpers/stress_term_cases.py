"""Stress problems with penalties, bounds on W, free intercepts and empty tasks, in extreme units."""

from typing import Any

import numpy as np

from tests.helpers.stress_cases import BINARY, LOSSES, Case, CaseSampler, draw_case

TERM_LOSSES = (*LOSSES, "binomial")
UNIT_EXPONENTS = (-10, 12)  # The range of log10 of the units.


class _TermSampler(CaseSampler):
    def __init__(self, seed: int) -> None:
        super().__init__([seed, 1])  # Independent of the stream of `make_case(seed)`.
        self.extreme = self.draw_trait("extreme units", 0.5)
        self.target_unit = 1.0

    def draw_target_units(self) -> tuple[float, float]:
        self.target_unit = self.draw_log_uniform(*UNIT_EXPONENTS) if self.extreme else 1.0
        return self.target_unit, 0

    def rescale_features(self, X: np.ndarray) -> np.ndarray:
        if not self.extreme:
            return X
        return X * self.draw_log_uniform(
            *UNIT_EXPONENTS, X.shape[1] if self.draw_trait("column scales", 0.5) else None
        )

    def draw_feasible_graph(self, n: int) -> np.ndarray:
        adjacency = super().draw_feasible_graph(n)
        for task in range(n if n > 1 else 0):
            if not adjacency[task].any():  # LogDegree needs every degree positive
                adjacency[task, task - 1] = adjacency[task - 1, task] = self.rng.uniform(0.1, 1)
        adjacency *= (
            self.draw_log_uniform(-10, -2)
            if self.draw_trait("tiny graph bounds", 0.15)
            else self.draw_log_uniform(-1, 1)
        )
        self.total_degree = adjacency.sum()
        return adjacency


def make_term_case(seed: int) -> Case:
    """A case with at least one of `TERMS`. The seed cycles through the losses."""
    sampler = _TermSampler(seed)
    case = draw_case(sampler, TERM_LOSSES[seed % len(TERM_LOSSES)])
    case.offset *= sampler.target_unit
    has_several_tasks = len(case.prior) > 1
    # A fixed graph ignores LogDegree, whose value is finite only if that graph has no isolated task.
    may_connect = case.gamma0 < np.inf or (np.diag(case.prior).all() and not case.constraints)
    while not case.terms:
        for name in ("L1", "L21", "TraceNorm", "WeightBounds", "intercept=True"):
            sampler.draw_trait(name, 0.25)
        sampler.draw_trait("LogDegree", 0.15 * (has_several_tasks and case.gamma > 0 and may_connect))
        sampler.draw_trait(
            "TotalDegree",
            0.15 * (has_several_tasks and (case.gamma0 < np.inf or "LogDegree" not in case.terms)),
        )
        sampler.draw_trait("empty tasks", 0.12 * has_several_tasks)
    if "empty tasks" in case.terms:
        _remove_task_rows(sampler, case)
    if "intercept=True" in case.terms:
        case.intercept = True
        _ensure_finite_intercepts(case)
    gradient, sizes = _estimate_gradient_and_sizes(case)
    if "L1" in case.terms:
        case.l1 = _draw_strength(sampler, abs(gradient).max())
    if "L21" in case.terms:
        case.l21 = _draw_strength(sampler, np.linalg.norm(gradient, axis=0).max())
    if "TraceNorm" in case.terms:
        case.trace_norm = _draw_strength(sampler, np.linalg.norm(gradient, 2))
    if "WeightBounds" in case.terms:
        case.bounds = _draw_weight_bounds(sampler, sizes)
    if "LogDegree" in case.terms:
        # This strength gives degrees of about 1, against the prior term and the weight distances.
        curvature = (case.gamma0 if case.gamma0 < np.inf else 1) + sizes @ sizes
        case.log_degree = _draw_strength(sampler, 10 * case.gamma * curvature)
    if "TotalDegree" in case.terms:
        case.total_degree = sampler.total_degree
    return case


def _take_rows(case: Case, rows: np.ndarray) -> None:
    for name in ("X", "y", "index", "weight", "offset"):
        setattr(case, name, getattr(case, name)[rows])


def _remove_task_rows(sampler: CaseSampler, case: Case) -> None:
    others = np.delete(np.arange(len(case.prior)), case.index[0])  # the first row always has weight
    emptied = sampler.rng.choice(others, sampler.rng.integers(1, len(others) // 2 + 2), replace=False)
    _take_rows(case, np.flatnonzero(~np.isin(case.index, emptied)))


def _ensure_finite_intercepts(case: Case) -> None:
    """Where a task's targets all lie at one end of their range, add a row from the other end."""
    opposite = {"logistic": {-1: 1, 1: -1}, "binomial": {0: 1, 1: 0}, "poisson": {0: 1}}.get(case.loss, {})
    for task in range(len(case.prior)):
        rows = np.flatnonzero((case.index == task) & (case.weight > 0))
        targets = set(case.y[rows])
        if len(targets) == 1 and targets <= opposite.keys():
            _take_rows(case, np.r_[np.arange(len(case.y)), rows[0]])
            case.y[-1] = opposite[targets.pop()]


def _estimate_gradient_and_sizes(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Roughly, the loss's gradient at W = 0 and the size of each feature's weights without any terms."""
    y = case.y
    p = case.parameter
    n = len(case.prior)
    slopes = {
        "squared": -2 * y,
        "absolute": -np.sign(y),
        "huber": -2 * y.clip(-p, p),
        "quantile": (y < 0) - p,
        "epsilon_insensitive": -np.sign(y) * (abs(y) > p),
        "hinge": -y,
        "squared_hinge": -2 * y,
        "logistic": -y / 2,
        "poisson": 1 - y,
        "binomial": 0.5 - y,
    }[case.loss]
    weights = (case.index == np.arange(n)[:, None]) * case.weight
    gradient = case.C * (weights * slopes) @ case.X
    if case.intercept:  # The intercept absorbs each task's mean slope.
        means = weights @ slopes / np.where(weights.any(axis=1), weights.sum(axis=1), 1)
        centred = case.C * (weights * (slopes - means[case.index])) @ case.X
        gradient = centred if abs(centred).max() > 1e-9 * abs(gradient).max() else gradient
    prediction = 1 if case.loss in (*BINARY, "poisson", "binomial") else abs(y).mean() or 1
    column_maxima = abs(case.X).max(axis=0)
    unpenalised = prediction / np.where(column_maxima > 0, column_maxima, 1)
    ridge_limit = abs(gradient).max(axis=0) / 2
    return gradient, np.where(ridge_limit > 0, np.minimum(unpenalised, ridge_limit), unpenalised)


def _draw_strength(sampler: CaseSampler, critical: float) -> float:
    """Usually draw a fraction of the `critical` strength, at which a norm penalty makes W zero."""
    if sampler.draw_trait("absolute strength", 0.15) or not critical:
        return sampler.draw_log_uniform(-3, 2)
    return critical * sampler.draw_log_uniform(-3, 0.15)


def _draw_weight_bounds(sampler: CaseSampler, sizes: np.ndarray) -> tuple[Any, Any]:
    rng = sampler.rng

    def draw_interval(size: float, min_size: float) -> tuple[float, float]:
        """Bounds that exclude 0 scale with `min_size`, since larger ones could make e^z overflow."""
        wide, other, narrow = np.array([size, size, min_size]) * sampler.draw_log_uniform(-2, 0.3, 3)
        kinds = [(0, np.inf), (0, np.inf), (0, wide), (-wide, np.inf), (-wide, other), (-wide, wide)]
        kinds += [(narrow, np.inf), (narrow, narrow + wide), (narrow, narrow), (0, 0)]
        lower, upper = map(float, kinds[rng.integers(len(kinds))])
        return (lower, upper) if rng.random() < 0.6 else (-upper, -lower)

    if not sampler.draw_trait("bounds by feature", 0.5):
        return draw_interval(rng.choice(sizes), sizes.min())
    lower, upper = np.transpose([draw_interval(size, size) for size in sizes])
    free = rng.permutation(len(sizes))[: rng.integers(len(sizes))]
    lower[free] = -np.inf
    upper[free] = np.inf
    return lower, upper
