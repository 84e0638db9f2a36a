"""A subproblem under test: its optimum, its default tolerance, and trial solves of changed problems."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import replace
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from .._utils.validation import Array, MatrixLike, validate_float
from ..errors import SolverError
from ..modeling import Problem
from ..modeling.graphs.graph import Graph, read_laplacian
from ..modeling.terms.penalties import CustomPenalty, Penalty
from ..modeling.terms.registry import TERM_CODECS, find_codec_name
from ..optimization.certificates import BlockCertificate
from ..optimization.certificates.graph import add_laplacian_defects
from ..optimization.dispatch import BlockSolvers
from ..optimization.interface import Options
from ..optimization.preparation import PreparedProblem
from ..optimization.steps import l_step, w_step
from ..optimization.subproblem import GraphSubproblem, Subproblem, WeightSubproblem
from ..optimization.verification import verify_solution
from .verdict import DiagnosisKind, OracleError

MIN_TOL = 2e-6  # The default tolerance passes an error of 1e-6.
MAX_TOL = 2e-5  # The default tolerance where every setting has a large effect.
MIN_RIDGE_FACTOR = 1e-7  # Replaces a factor of zero, which a `Problem` cannot express.
SETTING_PERTURBATION = 1.01  # The default tolerance detects this factor on any setting.
ZERO_THRESHOLD = 1e-2  # A smaller optimum, relative to a certificate's minimum scale, counts as zero.

type Factors = Mapping[str, float]  # Multipliers of the objective's terms and of the loss's parameters.
type Candidates = Iterable[tuple[DiagnosisKind, str, Array | None]]  # Causes, each with the answer it gives.


class Step(ABC):
    """One step under test.

    Attributes:
        subproblem: the step as `verify_solution` takes it.
        problem: the problem with this step's terms only. A user's term is reduced to its CVXPY expression.
        tol: the user's tolerance, or None for the default.
        solver: a CVXPY solver to compare with in place of a proof, or None.
    """

    failure_title: ClassVar[str]
    setting_names: ClassVar[dict[str, str]]  # The user's name for each factor.
    solve_step: Callable[..., Array]
    min_scale: float  # A certificate's minimum scale, as a fraction of a typical answer's norm.
    transposed = False  # Whether the solver under test returns W as (features, tasks).

    def __init__(self, subproblem: Subproblem, tol: float | None, solver: str | None) -> None:
        self.subproblem = subproblem
        self.block = subproblem.block
        self.tol = None if tol is None else validate_float("tol", tol)
        self.solver = solver
        self.optimum_tol = min(MIN_TOL, self.tol or np.inf) / 4
        problem = subproblem.prepared.declared
        arguments = ["L"] if self.block == "L" else ["W", "scores"]
        self.problem = problem.replace(
            constraints=[term for term in problem.constraints if term.on in arguments],
            penalties=[term for term in problem.penalties if term.on in arguments],
        )

    @property
    @abstractmethod
    def factors(self) -> dict[str, float]:
        """The correct value of each factor that affects the step."""

    @abstractmethod
    def solve_scaled(self, problem: Problem, factors: Factors) -> Array:
        """Return the uncertified optimum of `problem` under `factors`."""

    def parse_answer(self, answer: Any) -> tuple[Any, dict[str, float]]:
        """Return the answer as the subproblem takes it, and its deviations from a Laplacian."""
        return answer, {}

    def prove_answer(self, answer: Any, tol: float) -> BlockCertificate:
        """Return the certificate that `certify` gives."""
        candidate, defects = self.parse_answer(answer)
        return add_laplacian_defects(verify_solution(self.subproblem, candidate, Options(tol=tol)), defects)

    def compare_answer(self, answer: Any, optimum: Array, tol: float) -> BlockCertificate:
        """Return the certificate that `answer` would have if `optimum` were exact."""
        candidate, defects = self.parse_answer(answer)
        certificate = self.subproblem.certify_by_comparison(candidate, self.parse_answer(optimum)[0], tol)
        return add_laplacian_defects(certificate, defects)

    def compute_distance(self, answer: Array, other: Array) -> float:
        """Return the relative distance, as a certificate measures it."""
        return self.compare_answer(answer, other, MIN_TOL).relative_distance

    def verify_answer(self, answer: Any) -> BlockCertificate:
        """Return the certificate at the tolerance. Only an error within its range needs the default one."""
        certificate = self._certify_answer(answer, self.tol or MIN_TOL)
        if certificate.ok or self.tol:
            return certificate
        certificate = self._certify_answer(answer, self.max_tol)
        return self._certify_answer(answer, self.default_tol) if certificate.ok else certificate

    def _certify_answer(self, answer: Any, tol: float) -> BlockCertificate:
        if self.solver is None:
            proof = self.prove_answer(answer, tol)
            if proof.conclusive:
                return proof
        comparison = self.compare_answer(answer, self.reference_solution, tol)
        return replace(comparison, method=self.solver or "the reference")

    def solve_certified(self, backend: str) -> Array:
        """Return the optimum. Raise `SolverError` unless it is certified to `optimum_tol`."""
        return self.solve_step(
            self.problem, self.subproblem.fixed_block, backend, solver=self.solver, tol=self.optimum_tol
        )

    def solve_trial(self, factors: Factors, **changes: object) -> Array | None:
        """Return the optimum under `factors` and `changes` to the problem, or None if there is none."""
        with suppress(SolverError, ValueError), np.errstate(all="ignore"):
            answer = self.solve_scaled(self.problem.replace(**changes), factors)
            if np.isfinite(answer).all():
                return answer[:, : self.optimum.shape[1]]  # Without the weights of an added intercept column.
        return None

    @cached_property
    def reference_solution(self) -> Array:
        """The certified optimum from the CVXPY reference."""
        try:
            return self.solve_certified("cvxpy")
        except SolverError as error:
            raise OracleError(
                f"the oracle could not certify its own {self.block}-step to {self.optimum_tol:g}, "
                f"so it has not judged your answer: {error}"
            ) from error

    @cached_property
    def optimum(self) -> Array:
        """The certified optimum from the fastest backend that has one."""
        if self.solver is None:
            with suppress(SolverError):
                return self.solve_certified("auto")
        return self.reference_solution

    @cached_property
    def max_tol(self) -> float:
        """`tol`, or else the upper bound of the default tolerance."""
        if self.tol is None and self.compute_distance(0 * self.optimum, self.optimum) <= ZERO_THRESHOLD:
            return MAX_TOL / self.min_scale  # An iterative solver's absolute error does not vanish at zero.
        return self.tol or MAX_TOL

    @property
    def default_tol(self) -> float:
        """Half of the smallest change in the optimum from a 1% change in one setting, within the bounds."""
        tol = self.max_tol
        if tol != MAX_TOL:
            return tol
        for name, value in self.factors.items():
            trial = self.solve_trial({name: SETTING_PERTURBATION}) if value == 1 else None
            change = 0 if trial is None else self.compute_distance(trial, self.optimum)
            if change > MIN_TOL:
                tol = min(tol, change / 2)
        return max(tol, MIN_TOL)

    @property
    def uses_C(self) -> bool:
        """Whether the solver under test has a setting C that affects the step and is not 1."""
        return self.setting_names.get("loss") == "C" and self.problem.C != 1

    def iterate_specific_faults(self) -> Candidates:
        """Yield the faults that apply only to this class of step."""
        return ()


class WStep(Step):
    """The W-step for the Laplacian L."""

    failure_title = "W is not the best for this L"
    setting_names: ClassVar = {
        "loss": "C",
        "ridge": "the ridge term ‖W‖²",
        "graph": "gamma",
        "penalty": "the penalty",
    }
    solve_step = staticmethod(w_step)
    min_scale = 1e-4
    ridge = 1.0  # The weight that the problem's ‖W‖² represents: 1, or tiny if the solver has no ridge.
    is_mrmtl = True  # Whether `problem` defines the full objective, and not only its loss.

    def __init__(
        self, problem: Problem, L: MatrixLike | Graph, tol: float | None = None, solver: str | None = None
    ) -> None:
        prepared = PreparedProblem(problem)
        try:
            self.graph = problem.as_graph(L, "the given L")
        except ValueError as error:
            raise ValueError(f"{error}. For an adjacency matrix S, give L = diag(S 1) − S") from None
        super().__init__(WeightSubproblem(prepared, self.graph), tol, solver)

    @property
    def factors(self) -> dict[str, float]:
        problem = self.problem
        is_present = {
            "graph": problem.gamma and self.graph.degrees.any(),
            "penalty": problem.penalties,
            **_get_parameters(problem.loss),
        }
        return {"loss": 1.0, "ridge": self.ridge} | dict.fromkeys(filter(is_present.get, is_present), 1.0)

    def solve_scaled(self, problem: Problem, factors: Factors) -> Array:
        ridge = max(factors.get("ridge", self.ridge), min(MIN_RIDGE_FACTOR, self.ridge)) / self.ridge
        parameters = {
            key: factors.get(key, 1) * value for key, value in _get_parameters(problem.loss).items()
        }
        problem = problem.replace(
            loss=type(problem.loss)(**parameters) if parameters else problem.loss,
            C=problem.C * factors.get("loss", 1) / ridge,
            gamma=problem.gamma * factors.get("graph", 1) / ridge,
            penalties=scale_penalties(problem, factors.get("penalty", 1) / ridge),
        )
        warm_start = self.optimum if problem.n_features == self.problem.n_features else None
        return BlockSolvers(problem, Options()).weights.solve_subproblem(self.graph, warm_start)


class LStep(Step):
    """The L-step for the weights W. An answer is a graph, or a matrix that need not be a Laplacian."""

    failure_title = "L is not the best for this W"
    setting_names: ClassVar = {"gamma0": "gamma0", "penalty": "the penalty"}
    solve_step = staticmethod(l_step)

    def __init__(
        self, problem: Problem, W: MatrixLike, tol: float | None = None, solver: str | None = None
    ) -> None:
        prepared = PreparedProblem(problem)
        self.weights = problem.as_weights(W, "the given W")
        self.min_scale = 1e-3 if problem.n_tasks > 1 else 1e-6  # One task's prior is zero and has no scale.
        super().__init__(GraphSubproblem(prepared, self.weights), tol, solver)

    @property
    def factors(self) -> dict[str, float]:
        if self.problem.gamma0 == np.inf:
            return {}
        return {"gamma0": 1.0, "penalty": 1.0} if self.problem.penalties else {"gamma0": 1.0}

    @cached_property
    def target(self) -> Array:
        """L0 − WWᵀ/γ0, the matrix that the step projects."""
        return self.problem.prior_graph.laplacian() - self.weights @ self.weights.T / self.problem.gamma0

    def solve_scaled(self, problem: Problem, factors: Factors) -> Array:
        problem = problem.replace(
            gamma0=problem.gamma0 * factors.get("gamma0", 1),
            penalties=scale_penalties(problem, factors.get("penalty", 1)),
        )
        return BlockSolvers(problem, Options()).graph.solve_subproblem(self.weights, None, 0.0).laplacian()

    def parse_answer(self, answer: MatrixLike | Graph) -> tuple[Graph, dict[str, float]]:
        return read_laplacian("L", answer, self.problem.n_tasks)[:2]

    def compute_distance(self, answer: Array, other: Array) -> float:
        # A fault can give a matrix that is not a Laplacian, so only the defects that differ count.
        laplacian = clip_to_graph(other).laplacian()
        return super().compute_distance(laplacian + (answer - other), laplacian)

    def select_optimum(self, L: MatrixLike | Graph) -> LStep:
        """Return this step. If gamma is 0, every feasible graph is optimal, so project L onto those."""
        if self.problem.gamma:
            return self
        projection = self.problem.replace(gamma=1.0, gamma0=np.inf, prior=clip_to_graph(L).laplacian())
        return LStep(projection, self.weights, self.tol, self.solver)


def clip_to_graph(L: MatrixLike | Graph) -> Graph:
    """Return the graph of the negative off-diagonal entries of L."""
    return L if isinstance(L, Graph) else read_laplacian("L", L, np.shape(L)[0])[0]


def scale_penalties(problem: Problem, factor: float) -> list[Penalty]:
    """Return each penalty times `factor`. A built-in one stays built in, and so keeps its fast solver."""

    def scale_penalty(penalty: Penalty) -> Penalty:
        parameters = _get_parameters(penalty)
        if parameters:
            return type(penalty)(**{key: factor * value for key, value in parameters.items()})
        return CustomPenalty(lambda variable: factor * penalty.cvxpy(variable), penalty.on)

    return [penalty if factor == 1 else scale_penalty(penalty) for penalty in problem.penalties]


def _get_parameters(term: object) -> dict[str, float]:
    """Return the scalar parameters of a built-in term. A user's term has none."""
    name = find_codec_name(type(term), TERM_CODECS)
    fields = TERM_CODECS[name].extract_fields(term) if name else {}
    return {key: float(value) for key, value in fields.items() if isinstance(value, Real)}
