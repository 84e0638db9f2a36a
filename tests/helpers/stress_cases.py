"""Tiny ill-conditioned problems, each a function of its seed."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse as sp

import mrmtl_cvx as mr

BINARY = ("hinge", "squared_hinge", "logistic")
LOSSES = ("squared", "absolute", "huber", "quantile", "epsilon_insensitive", *BINARY, "poisson")
TERMS = (
    "L1",
    "L21",
    "TraceNorm",
    "WeightBounds",
    "LogDegree",
    "TotalDegree",
    "intercept=True",
    "empty tasks",
)
WITH_PARAMETER = {"huber": mr.Huber, "quantile": mr.Quantile, "epsilon_insensitive": mr.EpsilonInsensitive}


@dataclass
class Case:
    """A problem as plain arrays, for the high-precision solver. `problem` converts it to a `Problem`."""

    loss: str
    X: np.ndarray
    y: np.ndarray
    index: np.ndarray
    weight: np.ndarray
    offset: np.ndarray
    parameter: float
    C: float
    gamma: float
    gamma0: float
    prior: np.ndarray
    edges: np.ndarray  # lower and upper bounds, (2, tasks, tasks)
    degrees: np.ndarray  # lower and upper bounds, (2, tasks)
    constraints: list[Any] = field(default_factory=list)
    traits: list[str] = field(default_factory=list)
    l1: float = 0.0
    l21: float = 0.0
    trace_norm: float = 0.0
    bounds: tuple[Any, Any] = (-np.inf, np.inf)  # on W: numbers, or one value per feature
    log_degree: float = 0.0
    total_degree: float | None = None
    intercept: bool = False

    @property
    def terms(self) -> list[str]:
        return [name for name in TERMS if name in self.traits]

    def build_problem(self) -> mr.Problem:
        X = self.X
        columns = [self.y, self.index, self.weight, self.offset]
        # These two traits preserve the objective, but select the code paths for large inputs.
        if "many rows" in self.traits:
            copies = 2 ** int(np.ceil(np.log2(30_000 / X.size)))
            X = np.tile(X, (copies, 1))
            columns = [np.tile(column, copies) for column in columns]
            columns[2] = columns[2] / copies
        if "masked rows" in self.traits:
            extra = 200_000 // X.shape[1]
            X = sp.vstack([sp.csr_array(X), sp.csr_array((extra, X.shape[1]))])
            columns = [np.r_[column, np.full(extra, fill)] for column, fill in zip(columns, (1, 0, 0, 0))]
        y, index, weight, offset = columns
        strengths = {
            "L1": self.l1,
            "L21": self.l21,
            "TraceNorm": self.trace_norm,
            "LogDegree": self.log_degree,
        }
        constraints = list(self.constraints)
        options = {}
        if np.isfinite(np.r_[self.bounds]).any():
            constraints.append(mr.WeightBounds(*self.bounds))
        if self.total_degree is not None:
            constraints.append(mr.TotalDegree(self.total_degree))
        if self.intercept:
            options["intercept"] = True
        if "empty tasks" in self.traits:
            options["tasks"] = list(range(len(self.prior)))
        return mr.Problem(
            sp.csr_array(X) if "sparse" in self.traits else X,
            y,
            index,
            loss=WITH_PARAMETER[self.loss](self.parameter) if self.loss in WITH_PARAMETER else self.loss,
            C=self.C,
            gamma=self.gamma,
            gamma0=self.gamma0,
            sample_weight=weight,
            prior=self.prior if "prior" in self.traits else None,
            constraints=constraints,
            penalties=[getattr(mr, name)(strength) for name, strength in strengths.items() if strength],
            offset=offset,
            **options,
        )


class CaseSampler:
    """Random draws, with a record of the traits that were drawn."""

    def __init__(self, seed: int | list[int]) -> None:
        self.rng = np.random.default_rng(seed)
        self.traits: list[str] = []

    def draw_trait(self, trait: str, probability: float) -> bool:
        present = self.rng.random() < probability
        if present:
            self.traits.append(trait)
        return present

    def draw_log_uniform(self, low: float, high: float, size: int | None = None) -> Any:
        return 10 ** self.rng.uniform(low, high, size)

    def draw_hyperparameter(self, name: str) -> float:
        return (
            self.draw_log_uniform(-6, 6)
            if self.draw_trait(f"extreme {name}", 0.4)
            else self.draw_log_uniform(-2, 2)
        )

    def draw_target_units(self) -> tuple[float, float]:
        """The unit of regression targets, and their shift in that unit."""
        unit = self.draw_log_uniform(-6, 6) if self.draw_trait("target scale", 0.3) else 1
        return unit, self.draw_log_uniform(2, 6) if self.draw_trait("target offset", 0.15) else 0

    def rescale_features(self, X: np.ndarray) -> np.ndarray:
        d = X.shape[1]
        if self.draw_trait("feature offsets", 0.2):
            X = X + (X != 0) * self.draw_log_uniform(2, 6, d) * (self.rng.random(d) < 0.6)
        if self.draw_trait("column scales", 0.35):
            return X * self.draw_log_uniform(-6, 6, d)
        return X * self.draw_log_uniform(-6, 6) if self.draw_trait("overall scale", 0.55) else X

    def draw_feasible_graph(self, n: int) -> np.ndarray:
        """Edge weights that will satisfy every constraint on the graph."""
        return _draw_adjacency(self, n)


def make_case(seed: int) -> Case:
    """Up to 6 tasks and 9 features. The seed cycles through the losses; traits are independent."""
    return draw_case(CaseSampler(seed), LOSSES[seed % len(LOSSES)])


def draw_case(sampler: CaseSampler, loss: str) -> Case:
    rng = sampler.rng
    n = 1 if sampler.draw_trait("one task", 0.03) else int(rng.integers(2, 7))
    wide = sampler.draw_trait("wide", 0.2)
    d = int(rng.integers(5, 10) if wide else rng.integers(1, 5))
    index = np.repeat(np.arange(n), rng.integers(1, 5 if wide else 11, n))
    X = rng.normal(size=(len(index), d))
    if sampler.draw_trait("integer features", 0.15):
        X = X.round()
    if sampler.draw_trait("sparse", 0.2):
        X *= rng.random(X.shape) < 0.5
        sampler.draw_trait("masked rows", 0.25)
    elif loss == "squared":
        sampler.draw_trait("many rows", 0.2)
    if d > 1 and sampler.draw_trait("duplicate columns", 0.15):
        X[:, -1] = X[:, 0]
    W = rng.normal(size=(2, d))[rng.integers(2, size=n)] + sampler.draw_log_uniform(-2, 0) * rng.normal(
        size=(n, d)
    )
    y, parameter = _draw_targets(sampler, loss, (X * W[index]).sum(axis=1))
    rows = np.arange(len(y))
    if sampler.draw_trait("duplicate rows", 0.2):
        rows = np.r_[rows, rng.choice(rows, len(rows) // 2 + 1)]
    X = X[rows]
    y = y[rows]
    index = index[rows]
    if n > 1 and sampler.draw_trait("duplicate tasks", 0.15):
        other_rows = np.flatnonzero(index < n - 1)
        first = np.flatnonzero(index == 0)
        rows = np.r_[other_rows, first]
        X = X[rows]
        y = y[rows]
        index = np.r_[index[other_rows], np.full(len(first), n - 1)]
    order = rng.permutation(len(y))
    X = sampler.rescale_features(X[order])
    y = y[order]
    index = index[order]
    if d > 2 and sampler.draw_trait("intercept", 0.25):
        X[:, 1] = 1
    weight = np.ones(len(y))
    if sampler.draw_trait("row weights", 0.3):
        weight = sampler.draw_log_uniform(-3, 3, len(y))
        weight[1:] *= rng.random(len(y) - 1) > 0.1
    offset = rng.normal(size=len(y)) * sampler.draw_trait("offset", 0.1)
    C, gamma, gamma0 = map(sampler.draw_hyperparameter, ("C", "gamma", "gamma0"))
    gamma = 0.0 if sampler.draw_trait("gamma = 0", 0.04) else gamma
    gamma0 = np.inf if sampler.draw_trait("gamma0 = inf", 0.06) else gamma0
    adjacency = (
        _draw_adjacency(sampler, n) * sampler.draw_log_uniform(-2, 2)
        if sampler.draw_trait("prior", 0.2)
        else 1 - np.eye(n)
    )
    prior = np.diag(adjacency.sum(axis=1)) - adjacency
    bounds = _draw_graph_bounds(sampler, n)
    return Case(
        loss, X, y, index, weight, offset, parameter, C, gamma, gamma0, prior, *bounds, sampler.traits
    )


def _draw_targets(sampler: CaseSampler, loss: str, signal: np.ndarray) -> tuple[np.ndarray, float]:
    """y, and the δ, q or ε of the loss."""
    rng = sampler.rng
    noisy = signal if sampler.draw_trait("separable or exact", 0.3) else signal + rng.normal(size=len(signal))
    if loss in BINARY:
        return np.where(noisy > 0, 1.0, -1.0), 0.0
    if loss == "poisson":
        exposure = sampler.draw_log_uniform(3, 9) if sampler.draw_trait("huge counts", 0.4) else 1
        return rng.poisson(exposure * np.exp(noisy.clip(-4, 4))).astype(float), 0.0
    if loss == "binomial":
        trials = rng.integers(1, 20, len(noisy)) if sampler.draw_trait("proportions", 0.7) else 1
        return rng.binomial(trials, 1 / (1 + np.exp(-noisy))) / trials, 0.0
    unit, shift = sampler.draw_target_units()
    parameter = rng.uniform(0.02, 0.98) if loss == "quantile" else unit * sampler.draw_log_uniform(-2, 0.5)
    return unit * (noisy + shift), parameter


def _draw_adjacency(sampler: CaseSampler, n: int) -> np.ndarray:
    upper_triangle = np.triu(sampler.rng.random((n, n)) * (sampler.rng.random((n, n)) < 0.6), 1)
    return upper_triangle + upper_triangle.T


def _draw_graph_bounds(sampler: CaseSampler, n: int) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    """Draw constraints that one random graph satisfies, so that they are feasible together."""
    rng = sampler.rng
    feasible = sampler.draw_feasible_graph(n)
    constraints = []
    edges = np.stack([np.zeros((n, n)), np.full((n, n), np.inf)])
    degrees = np.stack([np.zeros(n), np.full(n, np.inf)])
    pairs = list(zip(*np.triu_indices(n, 1)))
    absent = [p for p in pairs if not feasible[p]]
    present = [p for p in pairs if feasible[p]]
    if absent and sampler.draw_trait("forbidden edges", 0.12):
        constraints.append(mr.ForbidEdges(absent))
        edges[1][feasible == 0] = 0
    if present and sampler.draw_trait("must-link", 0.1):
        edges[0][present[0]] = lower = feasible[present[0]] * rng.uniform(0.5, 1)
        constraints.append(mr.EdgeBounds(lower=lower, pairs=present[:1]))
    if present and sampler.draw_trait("edge cap", 0.1):
        constraints.append(mr.EdgeBounds(upper=feasible.max()))
        edges[1] = np.minimum(edges[1], feasible.max())
    if sampler.draw_trait("degree floor", 0.1):
        degrees[0] = feasible.sum(axis=1) * rng.uniform(0.5, 1, n)
        constraints.append(mr.DegreeBounds(lower=degrees[0]))
    if sampler.draw_trait("degree cap", 0.1):
        degrees[1] = feasible.sum(axis=1) * rng.uniform(1, 1.5, n)
        constraints.append(mr.DegreeBounds(upper=degrees[1]))
    return edges, degrees, constraints
