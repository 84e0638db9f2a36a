"""Cases in the convention of another solver's objective.

A case is verified as a `Problem`: the solver's objective divided by its ridge weight. Without a ridge, a
vanishing one, ε‖W‖², is added. If half the Hessian of the smooth terms is at least μI, the optimum is unique,
and that ridge moves it by at most ε/μ of its norm.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from .._utils.memory import check_memory
from .._utils.validation import Array, MatrixLike, to_dense, validate_boolean, validate_float
from ..modeling import Problem
from ..modeling.terms.losses import Loss, SmoothLoss, as_loss
from ..modeling.terms.registry import PENALTY_CODECS
from .fault_models import count_task_rows
from .oracle import split_intercepts, verify_weights
from .steps import MIN_TOL, WStep
from .targets import sample_targets
from .verdict import OracleError, Verdict

RIDGE_BIAS = MIN_TOL / 10  # ε/μ. With less, rounding errors would dominate the certificates.
MIN_CURVATURE_RATIO = 1e-3  # μ at the optimum over μ at zero. Below it, the optimum may be at infinity.
MIN_EIGENVALUE_RATIO = 1e-7  # Of the Hessian. Below it, rounding errors determine the answer.


class NoUniqueAnswer(ValueError):
    """A case without a ridge cannot be shown to have a unique optimum."""


@dataclass(frozen=True)
class Convention:
    """A solver's objective. The factors are fixed, and each case has its own settings ρ:

        loss_factor Σ_tasks Σ_rows ℓ + ridge_factor ρ_ridge ‖W‖²
        + graph_factor ρ_graph Σ_edges S_ij ‖w_i − w_j‖² + penalty_factor ρ_penalty P(W)

    Args:
        loss: ℓ, by name or as a `Loss`. The squared loss is (y − z)², with no half.
        loss_factor, penalty_factor: the positive constants on the loss and on P.
        ridge_factor, graph_factor: the constants on those terms, or 0 if the solver lacks the term.
        penalty: P, as "l1", "l21" or "trace_norm", or None.
        mean: whether each task's rows are averaged rather than summed.
        intercept: whether each task has a free intercept.
        transposed: whether W is (features, tasks).

    Raises:
        ValueError, TypeError: if an argument is invalid.
    """

    loss: str | Loss = "squared"
    _: KW_ONLY
    loss_factor: float = 1.0
    ridge_factor: float = 1.0
    graph_factor: float = 1.0
    penalty: str | None = None
    penalty_factor: float = 1.0
    mean: bool = False
    intercept: bool = False
    transposed: bool = False

    def __post_init__(self) -> None:
        if not as_loss(self.loss).is_elementwise:
            raise ValueError(f"loss must be a sum over rows, unlike {self.loss!r}; use judge_w_step for it")
        for name in ("loss_factor", "ridge_factor", "graph_factor", "penalty_factor"):
            validate_float(name, getattr(self, name), zero=name in ("ridge_factor", "graph_factor"))
        for name in ("mean", "intercept", "transposed"):
            validate_boolean(name, getattr(self, name))
        known = [name for name, codec in PENALTY_CODECS.items() if codec.build(strength=1).on == "W"]
        if self.penalty not in (None, *known):
            raise ValueError(f"penalty must be None or one of {', '.join(known)}, not {self.penalty!r}")

    def case(
        self,
        Xs: Sequence[MatrixLike],
        ys: Sequence[ArrayLike],
        L: MatrixLike | None = None,
        *,
        rho_ridge: float = 0.0,
        rho_graph: float = 0.0,
        rho_penalty: float = 0.0,
        name: str = "mine",
    ) -> ConventionCase:
        """Create a case from your own data.

        Args:
            Xs, ys: each task's features, (rows, features), and targets, (rows,).
            L: the Laplacian R Rᵀ, (tasks, tasks). The default has no edges.
            rho_ridge, rho_graph, rho_penalty: the solver's non-negative settings.
            name: the case's identifier.

        Returns:
            The case.

        Raises:
            ValueError: if an argument is invalid, or if rho_ridge is 0 and the optimum may not be unique.
        """
        if L is None:
            if rho_graph:
                raise ValueError("rho_graph needs a Laplacian L")
            L = np.zeros((len(Xs), len(Xs)))
        return ConventionCase(name, self, Xs, ys, L, rho_ridge, rho_graph, rho_penalty)

    def cases(self, seed: int = 0) -> list[ConventionCase]:
        """Generate small, well-conditioned cases, with and without a ridge.

        Args:
            seed: the random seed.

        Returns:
            The cases, which `pytest.mark.parametrize` identifies by name.

        Raises:
            ValueError: if the convention has no ridge, and no case has a unique optimum.
        """
        cases = list(_generate_cases(self, seed))
        if not cases:
            raise NoUniqueAnswer(f"without a ridge, no case of the loss {self.loss!r} has a unique answer")
        return cases

    @property
    def _term_factors(self) -> dict[str, float]:
        penalty_factor = self.penalty_factor if self.penalty else 0
        return {"ridge": self.ridge_factor, "graph": self.graph_factor, "penalty": penalty_factor}


class ConventionCase:
    """The inputs of a solver in its own convention.

    Attributes:
        Xs, ys: each task's features, (rows, features), and targets, (rows,).
        L: the graph's Laplacian, (tasks, tasks). See also `R`.
        rho_ridge, rho_graph, rho_penalty: the settings to pass to the solver.
        weight_shape: the shape of W in the convention's layout.
        problem: a `Problem` with the same minimizer.
    """

    stored_answer: tuple[Array, Array] | None = None  # The W and the intercepts in the case's file.

    def __init__(
        self,
        name: str,
        convention: Convention,
        Xs: Sequence[MatrixLike],
        ys: Sequence[ArrayLike],
        L: MatrixLike,
        *rhos: float,
    ) -> None:
        self.name = self.__name__ = name  # pytest uses `__name__` as the parameter id.
        self.convention = convention
        self.rho_ridge, self.rho_graph, self.rho_penalty = rhos
        weights = {}
        for rho, (term, factor) in zip(rhos, convention._term_factors.items()):
            if validate_float(f"rho_{term}", rho, zero=True) and not factor:
                raise ValueError(f"rho_{term} must be 0, since the convention has no {term} term")
            weights[term] = rho * factor
        problem = Problem.from_tasks(
            Xs, ys, loss=convention.loss, gamma0=np.inf, intercept=convention.intercept
        )
        if convention.mean:
            problem = problem.replace(sample_weight=1 / count_task_rows(problem))
        # The solver may modify its inputs, so they are copies.
        boundaries = np.bincount(problem.data.index).cumsum()[:-1]
        self.Xs = np.split(to_dense(problem.X).copy(), boundaries)
        self.ys = np.split(problem.y.copy(), boundaries)
        self.L = problem.as_graph(L).laplacian()
        self._graph = problem.as_graph(self.L.copy())
        shape = problem.n_tasks, problem.n_features
        self.weight_shape = shape[::-1] if convention.transposed else shape

        def divide_objective(ridge: float) -> Problem:
            penalties = []
            if weights["penalty"]:
                penalties.append(
                    PENALTY_CODECS[str(convention.penalty)].build(strength=weights["penalty"] / ridge)
                )
            return problem.replace(
                C=convention.loss_factor / ridge, gamma=weights["graph"] / ridge, penalties=penalties
            )

        self._ridge = 1.0  # As `WStep.ridge`.
        if not weights["ridge"]:
            # The curvature may be lower at the optimum than at zero, so a first solve locates the optimum.
            initial_modulus = _compute_convexity_modulus(divide_objective(1), self.L, np.zeros(shape))
            optimum = WStep(divide_objective(RIDGE_BIAS * initial_modulus), self._graph).optimum
            modulus = _compute_convexity_modulus(divide_objective(1), self.L, optimum)
            if modulus < MIN_CURVATURE_RATIO * initial_modulus:
                raise NoUniqueAnswer("without a ridge, the loss is too flat at the optimum; give rho_ridge")
            self._ridge = RIDGE_BIAS * modulus
        self.problem = divide_objective(weights["ridge"] or self._ridge)

    @property
    def R(self) -> Array:
        """The weighted incidence matrix, (tasks, edges), with R Rᵀ = L. Without edges, one zero column."""
        L = self._graph.laplacian()
        first, second = np.nonzero(np.triu(L, 1))
        R = (np.eye(len(L))[first] - np.eye(len(L))[second]).T * np.sqrt(-L[first, second])
        return R if R.size else np.zeros((len(L), 1))

    @property
    def expected_W(self) -> Array:
        """The optimal W, in the convention's layout."""
        return np.array(self._optimum.T if self.convention.transposed else self._optimum)

    @property
    def expected_intercepts(self) -> Array:
        """The optimal intercepts, (tasks,)."""
        return self._create_step().subproblem.problem.best_intercepts(self._optimum)

    def assert_answer(
        self, W: ArrayLike, intercepts: ArrayLike | None = None, *, tol: float | None = None
    ) -> None:
        """Assert that an answer is the optimum.

        Args:
            W: the solver's output, of shape `weight_shape`.
            intercepts, tol: as in `assert_w_step`. Without a ridge, `tol` must be at least 1e-6.

        Raises:
            WrongAnswer, OracleError: as in `assert_w_step`.
        """
        __tracebackhide__ = True
        self.judge(W, intercepts, tol=tol).require()

    def judge(
        self, W: ArrayLike, intercepts: ArrayLike | None = None, *, tol: float | None = None
    ) -> Verdict:
        """Return the verdict of `assert_answer`, in place of raising `WrongAnswer`."""
        return verify_weights(self._create_step(tol), W, intercepts)

    def judge_part(
        self, part: str, answer: Any, tol: float | None = None, solver: str | None = None
    ) -> Verdict:
        """Return the verdict on W or (W, intercepts), as `Case.judge_part` does for the part "w_step"."""
        return verify_weights(self._create_step(tol, solver), *split_intercepts(answer))

    def get_stored_answers(self) -> dict[str, object]:
        """Return the answer in the case's file, or else the expected one, as `judge_part` takes it."""
        return {"w_step": self.stored_answer or (self.expected_W, self.expected_intercepts)}

    def _create_step(self, tol: float | None = None, solver: str | None = None) -> WStep:
        if not self.rho_ridge and tol is not None and 0 < tol < 5 * RIDGE_BIAS:
            raise OracleError(f"with rho_ridge=0, tol must be at least {5 * RIDGE_BIAS:g}, not {tol:g}")
        step = _ConventionStep(self.problem, self._graph, tol, solver)
        step.ridge = self._ridge
        step.transposed = self.convention.transposed
        return step

    @cached_property
    def _optimum(self) -> Array:
        return self._create_step().optimum

    def __repr__(self) -> str:
        return f"ConventionCase({self.name!r})"


class _ConventionStep(WStep):
    failure_title = "W is not the optimum"
    setting_names: ClassVar = {
        "loss": "the loss",
        "ridge": "rho_ridge",
        "graph": "rho_graph",
        "penalty": "rho_penalty",
    }


def _compute_convexity_modulus(problem: Problem, L: Array, W: Array) -> float:
    """Return the least eigenvalue of half the Hessian of the loss and graph terms, intercepts eliminated."""
    if not isinstance(problem.loss, SmoothLoss):
        raise NoUniqueAnswer(f"without a ridge, {problem.loss!r} may have many answers; give rho_ridge")
    check_memory(24.0 * W.size**2, f"showing that {W.size:,} weights are unique", "give rho_ridge")
    curvatures = problem.C * problem.sample_weight * problem.loss.curvature(problem.y, problem.scores(W)) / 2
    blocks = []
    for task_index in range(problem.n_tasks):
        rows = problem.data.index == task_index
        X = to_dense(problem.X[rows])
        if problem.intercept:
            X = X - curvatures[rows] @ X / (curvatures[rows].sum() or 1)
        blocks.append(X.T * curvatures[rows] @ X)
    eigenvalues = np.linalg.eigvalsh(
        block_diag(*blocks) + np.kron(problem.gamma * L, np.eye(problem.n_features))
    )
    if eigenvalues[0] <= MIN_EIGENVALUE_RATIO * eigenvalues[-1]:
        raise NoUniqueAnswer(
            "without a ridge, these rows and this graph do not fix an answer; give rho_ridge"
        )
    return float(eigenvalues[0])


class _CaseSpec(NamedTuple):
    """The size of a generated case. The weights of its terms are relative to the loss's gradient at zero."""

    row_counts: Sequence[int] = (19, 33, 24, 41)
    feature_count: int = 3
    ridge: float = 0.07
    graph: float = 0.15
    penalty: float = 0.3
    edge_density: float = 0.7


_CASE_SPECS = {
    "ordinary": _CaseSpec(),
    "single-task": _CaseSpec(row_counts=[40]),
    "single-feature": _CaseSpec(feature_count=1),
    "as-many-tasks-as-features": _CaseSpec(feature_count=4),
    "short-tasks": _CaseSpec(row_counts=[4, 3, 5, 40], feature_count=5),
    "many-tasks": _CaseSpec(row_counts=range(20, 32), edge_density=0.2),
    "no-graph": _CaseSpec(graph=0),
    "strong-graph": _CaseSpec(graph=2),
    "no-penalty": _CaseSpec(penalty=0),
    "strong-penalty": _CaseSpec(feature_count=6, penalty=1.2),
}


def _generate_cases(convention: Convention, seed: int) -> Iterator[ConventionCase]:
    factors = convention._term_factors
    for index, (name, spec) in enumerate(_CASE_SPECS.items()):
        if any(name.endswith(term) and not factor for term, factor in factors.items()):
            continue
        Xs, ys, L = _sample_data(convention, spec, np.random.default_rng([seed, index]))
        scale = _estimate_gradient_scale(convention, Xs, ys)
        rho_ridge, *other_rhos = (
            float(f"{scale * getattr(spec, term) / factor:.2g}") if factor else 0.0
            for term, factor in factors.items()
        )
        if convention.ridge_factor:
            with suppress(NoUniqueAnswer):
                yield ConventionCase(name, convention, Xs, ys, L, rho_ridge, *other_rhos)
        with suppress(NoUniqueAnswer):
            yield ConventionCase(f"{name}-no-ridge", convention, Xs, ys, L, 0.0, *other_rhos)


def _sample_data(
    convention: Convention, spec: _CaseSpec, rng: np.random.Generator
) -> tuple[list[Array], list[Array], Array]:
    """Return each task's features and targets, and a Laplacian."""
    n = len(spec.row_counts)
    d = spec.feature_count
    Xs = [(rng.normal(size=(row_count, d)) + 0.3).round(2) for row_count in spec.row_counts]
    W = (rng.normal(size=d) + rng.normal(size=(n, d)) / 2) / np.sqrt(d)
    task_scores = [
        X @ w + rng.normal(size=len(X)) + convention.intercept * rng.normal() / 2 for X, w in zip(Xs, W)
    ]
    ys = []
    for scores in task_scores:
        scores[:2] = 1, -1  # Both classes occur, so that an intercept is bounded.
        ys.append(sample_targets(as_loss(convention.loss), scores, rng).round(2))
    S = np.triu(rng.integers(2, 9, (n, n)) / 4 * (rng.random((n, n)) < spec.edge_density), 1)
    if n > 1:
        S[0, -1] = 0.75
    return Xs, ys, np.diag((S + S.T).sum(axis=1)) - S - S.T


def _estimate_gradient_scale(convention: Convention, Xs: list[Array], ys: list[Array]) -> float:
    """Return the mean magnitude of the loss's gradient at W = 0, from secants that span any kink."""
    loss = as_loss(convention.loss)
    gradients = []
    for X, y in zip(Xs, ys):
        slopes = loss.value(y, np.full(len(y), 0.5)) - loss.value(y, np.full(len(y), -0.5))
        if convention.intercept:
            X = X - X.mean(axis=0)
        gradients.append(slopes @ X / (len(y) if convention.mean else 1))
    return convention.loss_factor * float(np.abs(gradients).mean())
