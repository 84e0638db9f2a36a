"""Write the catalogue: `python -m mrmtl_cvx.problems.generate DIRECTORY`. It is not used at run time."""

import argparse
import zlib
from collections.abc import Iterator, Sequence
from copy import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from mrmtl_cvx._utils.validation import Array
from mrmtl_cvx.modeling.terms.losses import LOSSES, Loss, as_loss
from mrmtl_cvx.testing.targets import sample_targets

from . import exact

EXACT_SOURCE = "Exact rational arithmetic (problems/exact.py), rounded once to double precision."


def build_case(
    name: str, purpose: str, problem: mr.Problem, L: Array | None = None, W: ArrayLike | None = None
) -> testing.Case:
    """Build a case. L and W default to random inputs, seeded by `name`."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    n = problem.n_tasks
    if L is None:
        S = np.triu(rng.integers(1, 9, (n, n)) / 4 * (rng.random((n, n)) < 0.7), 1)
        S[0, 1:2] = 0.75
        L = build_laplacian(S + S.T)
    W = round_decimals(rng.normal(size=(n, problem.n_features)), 1) if W is None else np.array(W, dtype=float)
    if exact.supports_problem(problem):
        expected_W = exact.solve_w_step(problem, L)
        expected_L = exact.solve_l_step(problem, W)
        return testing.Case(name, purpose, EXACT_SOURCE, True, problem, L, expected_W, W, expected_L)
    case = testing.make_case(name, problem, L, W, purpose=purpose)
    return replace(
        case, expected_W=round_decimals(case.expected_W, 12), expected_L=round_decimals(case.expected_L, 12)
    )


def round_decimals(values: Array, decimals: int) -> Array:
    return values.round(decimals) + 0.0  # Adding zero turns -0.0 into 0.0.


def build_laplacian(S: ArrayLike) -> Array:
    return np.diag(np.sum(np.asarray(S), axis=1)) - np.array(S, dtype=float)


def sample_problem(
    seed: int,
    row_counts: Sequence[int] = (5, 7, 4, 6),
    d: int = 3,
    loss: str | Loss = "squared",
    **overrides: Any,
) -> mr.Problem:
    """Sample tasks labeled 1, 2, ... No default setting is 1, which would hide a solver that ignores it."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(len(row_counts)), row_counts)
    X = round_decimals(rng.normal(size=(len(task), d)), 1)
    W = rng.normal(size=(len(row_counts), d))
    scores = (X * W[task]).sum(axis=1) + rng.normal(scale=0.7, size=len(task))
    y = sample_targets(as_loss(loss), scores, rng, max_log_mean=2.5)
    settings: dict[str, Any] = {"C": 1.5, "gamma": 0.7, "gamma0": 1.25, **overrides}
    return mr.Problem(X, round_decimals(y, 1), task + 1, loss, **settings)


def iterate_loss_cases() -> Iterator[testing.Case]:
    non_default_losses = {
        "huber": mr.Huber(0.6),
        "quantile": mr.Quantile(0.8),
        "epsilon_insensitive": mr.EpsilonInsensitive(0.3),
        "tweedie": mr.Tweedie(1.3),
        "negative_binomial": mr.NegativeBinomial(0.4),
        "expectile": mr.Expectile(0.8),
    }
    for seed, name in enumerate(LOSSES):
        loss = non_default_losses.get(name, name)
        title = name.replace("_", "-")
        yield build_case(title, f"The {title} loss on ordinary data.", sample_problem(seed, loss=loss))
        wide = sample_problem(10 + seed, (2, 3, 2), 5, loss)
        yield build_case(f"{title}-wide", f"The {title} loss with more features than a task has rows.", wide)
    for loss in ("hinge", "squared_hinge", "logistic"):
        problem = sample_problem(20, (6, 5, 6), 2, C=50.0)
        problem = problem.replace(loss=loss, y=np.where(problem.X @ [1, 0.53] > 0, 1, -1))
        purpose = "Separable classes and a large C: only the ridge term keeps W bounded."
        yield build_case(f"{loss.replace('_', '-')}-separable", purpose, problem)
    problem = sample_problem(21, (4, 5, 3), 2, "logistic")
    one_class = problem.replace(y=np.where(problem.task == 2, 1, problem.y))
    yield build_case("logistic-one-class", "A task that has seen only one class.", one_class)
    problem = sample_problem(22, loss=mr.Huber(0.5))
    outliers = problem.replace(y=np.where(np.arange(22) % 7, problem.y, 1000))
    yield build_case("huber-outliers", "Gross outliers, far into the linear part of the loss.", outliers)
    exposure = sample_problem(23, loss="poisson", offset=np.arange(22) % 4 / 2 - 1)
    yield build_case("poisson-offset", "Counts with a log exposure as the offset.", exposure)
    weights = np.arange(22) % 3 / 2 + 0.5
    base = sample_problem(24, d=2, sample_weight=weights)
    classes = np.digitize(base.y, [-1, 0, 1])
    purpose = "Four ordered classes with row weights. All tasks share three free thresholds."
    yield build_case("ordinal", purpose, base.replace(loss="ordinal", y=classes))
    settings = {name: getattr(base, name) for name in ("sample_weight", "C", "gamma", "gamma0")}
    stacked = mr.Problem.from_classes(base.X, classes % 3, base.task, **settings)
    yield build_case(
        "multinomial", "Three classes with row weights, as a block of rows for each class.", stacked
    )


def iterate_data_cases() -> Iterator[testing.Case]:
    yield build_case("one-task", "One task: ridge regression, and L = 0.", sample_problem(30, (6,), 2))
    yield build_case("two-tasks", "Two tasks, and so one edge.", sample_problem(31, (4, 3), 3, gamma0=4.0))
    yield build_case("one-feature", "One feature, so that W is a column.", sample_problem(32, d=1))
    yield build_case(
        "square-weights", "As many tasks as features: a transposed W fits.", sample_problem(33, (4, 6, 5))
    )
    yield build_case("one-row-task", "A task with a single row.", sample_problem(34, (6, 1, 5), 2))
    yield build_case(
        "more-features-than-rows", "More features than rows in all.", sample_problem(35, (2, 1, 2), 8)
    )
    yield build_case(
        "twelve-tasks", "Labels 1 to 12, which sort otherwise as text.", sample_problem(36, [3] * 12, 2)
    )
    base = sample_problem(37, (4, 4, 4), 2)
    X = base.X
    y = base.y
    row_indices = np.r_[0:4, 0:4, 8:12]
    duplicated = base.replace(X=X[row_indices], y=y[row_indices])
    yield build_case("duplicate-tasks", "Two identical tasks.", duplicated, W=[[1, 0.5], [1, 0.5], [-0.5, 1]])
    yield build_case(
        "collinear-columns", "One column is twice another.", base.replace(X=np.c_[X, 2 * X[:, 0]])
    )
    yield build_case(
        "zero-column", "A column of zeros has weight zero.", base.replace(X=np.c_[X, np.zeros(12)])
    )
    yield build_case("zero-targets", "All targets are zero, and so is W.", base.replace(y=np.zeros(12)))
    badly_scaled = base.replace(X=(X * [1e3, 1e-3]).round(6))
    yield build_case("bad-scaling", "Columns whose sizes differ a millionfold.", badly_scaled)
    yield build_case(
        "large-targets",
        "Targets near a million.",
        base.replace(y=(1e6 * y).round(), gamma0=1e11),
        W=1e5 * X[:3].round(),
    )
    yield build_case(
        "uncentred-column", "A column far from zero.", base.replace(X=(X + np.array([100, 0])).round(1))
    )
    labels = base.replace(task=["Zürich", "7", "NA", "007"] * 3)
    yield build_case("text-labels", "Interleaved rows, with text labels that are not in order.", labels)
    weighted = base.replace(sample_weight=np.arange(12) % 5 / 2)
    yield build_case("sample-weights", "Uneven row weights, some of them zero.", weighted)
    shifted = base.replace(y=y + np.repeat([3, 0, -2], 4), intercept=True)
    yield build_case("intercepts", "A free intercept for each task.", shifted)
    classes = sample_problem(38, (9, 12, 10), 2, "logistic", intercept=True)
    yield build_case(
        "logistic-intercepts", "Free intercepts under a loss that centring cannot serve.", classes
    )
    with_empty_task = base.replace(task=np.repeat([1, 3, 4], 4), tasks=[1, 2, 3, 4])
    yield build_case("task-without-rows", "The graph alone places a task that has no rows.", with_empty_task)
    yield build_case(
        "offset", "A known part of each prediction.", base.replace(offset=np.arange(12) % 3 - 0.5)
    )


def iterate_graph_cases() -> Iterator[testing.Case]:
    base = sample_problem(40, d=2)
    line = sample_problem(41, (3, 4, 3), 1, gamma0=1.0)
    empty = base.replace(gamma0=0.001)
    yield build_case("graph-empties", "Tasks so far apart that no edge is left.", empty, L=np.zeros((4, 4)))
    pairs = build_laplacian(np.kron(np.eye(2), [[0, 1.5], [1.5, 0]]))
    W = np.array([[2, 2], [2.5, 2], [-2, 0], [-2, 0.3]])
    yield build_case("graph-splits", "The graph falls into two components.", base, pairs, W)
    yield build_case(
        "graph-sparse", "Few edges survive the projection.", sample_problem(42, [3] * 7, 2, gamma0=0.2)
    )
    purpose = "Edge (1, 3) is exactly at the threshold: its weight and its multiplier are both zero."
    yield build_case("edge-at-threshold", purpose, line, W=[[-1], [0], [1]])
    yield build_case(
        "edge-barely-present", "Edge (1, 3) is just inside the threshold.", line, W=[[-1.0], [0.0], [0.999]]
    )
    yield build_case("equal-weights", "All rows of the given W are equal, so L = L0.", base, W=[[1, -2]] * 4)
    shifted = np.array([[0, 0], [1, 0], [0, 2], [1.5, 1]]) + 100
    yield build_case("shifted-weights", "The rows of the given W share a large part.", base, W=shifted)
    complete = build_laplacian(1 - np.eye(4))
    yield build_case("regmtl", "gamma0 is infinite, so L = L0.", base.replace(gamma0=np.inf), complete)
    yield build_case(
        "regmtl-limit", "gamma0 is huge, so L is all but L0.", base.replace(gamma0=1e9), complete
    )
    yield build_case(
        "no-sharing", "gamma = 0: separate tasks, and any Laplacian is optimal.", base.replace(gamma=0)
    )
    yield build_case(
        "strong-sharing", "gamma is large, so the tasks are all but pooled.", base.replace(gamma=1e3)
    )
    yield build_case("chain-prior", "The prior is a chain.", base.replace(prior=mr.Chain(weight=2.0)))
    clusters = base.replace(prior=mr.Clusters({1: "a", 2: "a", 3: "b", 4: "b"}, 3.0, 1.0))
    yield build_case("cluster-prior", "The prior has two clusters.", clusters)
    # With W = (v, −v) and edge weight s, the steps are v = 2/(1 + 4s) and s = max(0, 1 − v²).
    # So v = 2, or else (2v − 1)(2v² + v − 2) = 0.
    problem = mr.Problem([[1], [1]], [4, -4], [1, 2], C=1.0, gamma=4.0, gamma0=1.0)
    roots = (0.5, (17**0.5 - 1) / 4, 2.0)
    points = tuple(
        (np.array([[v], [-v]]), build_laplacian(max(0, 1 - v * v) * (1 - np.eye(2)))) for v in roots
    )
    purpose = "Three stationary points: linked tasks, a saddle and unlinked tasks. The last is the best."
    source = f"{EXACT_SOURCE} The fixed points have W = (v, -v) for v = 1/2, (sqrt(17) - 1)/4 and 2."
    yield replace(build_case("several-fixed-points", purpose, problem), source=source, fixed_points=points)


def iterate_term_cases() -> Iterator[testing.Case]:
    base = sample_problem(50)
    W = np.array([[0, 0, 1], [0.5, 0, 1], [1, 1, 0], [-1, 2, -1]])
    must_link = mr.EdgeBounds(lower=1.5, pairs=[(1, 4)])
    for name, purpose, constraints in (
        ("forbid-edges", "The closest tasks may not be linked.", [mr.ForbidEdges([(1, 2)])]),
        ("edge-bounds", "A floor and a cap on every edge.", [mr.EdgeBounds(0.25, 1.0)]),
        ("must-link", "Two distant tasks must be linked.", [must_link]),
        ("degree-cap", "A cap on every degree.", [mr.DegreeBounds(upper=1.5)]),
        ("degree-floor", "A floor on each degree.", [mr.DegreeBounds(lower=[0, 0, 1, 2])]),
        (
            "mixed-constraints",
            "Three kinds at once.",
            [must_link, mr.ForbidEdges([(2, 3)]), mr.DegreeBounds(upper=2)],
        ),
        ("total-degree", "The degrees must sum to a given total.", [mr.TotalDegree(3.0)]),
        ("nonnegative-weights", "W may not be negative.", [mr.WeightBounds(lower=0)]),
        ("weight-box", "Bounds for each feature.", [mr.WeightBounds([-0.1, -np.inf, 0], [0.2, 0.1, np.inf])]),
    ):
        yield build_case(name, purpose, base.replace(constraints=constraints), W=W)
    for name, purpose, penalty in (
        ("l1", "An L1 penalty, with positive, negative and zero weights.", mr.L1(4.0)),
        ("l1-all-zero", "An L1 penalty so strong that W = 0.", mr.L1(500.0)),
        ("l21", "An L21 penalty that removes a feature from all tasks.", mr.L21(20.0)),
        ("trace-norm", "A trace norm that lowers the rank of W.", mr.TraceNorm(10.0)),
    ):
        yield build_case(name, purpose, base.replace(penalties=[penalty]))
    barrier = base.replace(penalties=[mr.LogDegree(0.8)])
    yield build_case("log-degree", "A barrier that keeps an edge at a distant task.", barrier, W=W)
    yield build_case(
        "logistic-l1",
        "An L1 penalty on a classifier.",
        sample_problem(51, loss="logistic", penalties=[mr.L1(0.8)]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="receives one file per case")
    parser.add_argument("--only", help="write only this case, since the last digits differ between machines")
    args = parser.parse_args()
    args.output_directory.mkdir(exist_ok=True)
    for case in (*iterate_loss_cases(), *iterate_data_cases(), *iterate_graph_cases(), *iterate_term_cases()):
        if args.only in (None, case.name):
            testing.write_case(case, args.output_directory / f"{case.name}.json")


if __name__ == "__main__":
    main()
