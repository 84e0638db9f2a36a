"""The interface of a solver for one block. Both backends implement it, and certificates read its points."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Self, TypedDict

from .._utils.validation import Array, validate_float
from ..modeling.cones.program import ConeProgram
from ..modeling.problem import Problem

BACKENDS = ("auto", "fast", "cvxpy")
PROJECTIONS = ("newton", "dykstra")
MIN_TOLERANCE = 1e-13  # Asks a W-step for all the accuracy that float64 allows.


class StepOptions(TypedDict, total=False):
    """`Options` as keyword arguments."""

    solver: str | None
    tol: float
    solver_options: Mapping[str, object] | None
    verbose: bool


@dataclass(frozen=True)
class Options:
    """The arguments of one call, as `solve` describes them."""

    backend: str = "auto"
    solver: str | None = None
    tol: float = 1e-6
    solver_options: Mapping[str, object] | None = None
    verbose: bool = False
    on_round: Callable[[float], object] = float  # Receives each round's relative change in W.
    projection: str = "newton"

    def __post_init__(self) -> None:
        validate_float("tol", self.tol)
        if self.backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {self.backend!r}")
        if self.projection not in PROJECTIONS:
            raise ValueError(f"projection must be one of {', '.join(PROJECTIONS)}, not {self.projection!r}")
        if self.solver is not None and self.backend == "fast":
            raise ValueError('solver names a CVXPY solver, which backend="fast" does not use')
        if self.solver_options and self.solver is None:
            raise ValueError("solver_options are those of one CVXPY solver, so name it with solver=")
        if self.projection != "newton" and self.is_reference_only:
            raise ValueError(
                f"projection={self.projection!r} selects a fast L-step, which CVXPY does not use"
            )

    @property
    def is_reference_only(self) -> bool:
        return self.backend == "cvxpy" or self.solver is not None


@dataclass(frozen=True)
class PrimalDualPoint[Value]:
    """A hint for a certificate. Without a dual point, the certificate uses the one that `primal` implies."""

    primal: Value
    dual: Array | None = None  # For W, the slope C ω ℓ′ of each row; for L, the multiplier of each degree.
    subgradients: tuple[Array, ...] = ()  # One for each of the problem's `composed_terms`.
    intercepts: Array | None = None  # Those that go with a primal W. The default is the best ones.


@dataclass(frozen=True)
class ConePoint[Value](PrimalDualPoint[Value]):
    """A point of a cone program: x, the slack s = Π(v) and the dual y = dual_scales · (s − v).

    Π is the projection onto the cones, so s and y are in their cones and orthogonal for any v.
    """

    program: ConeProgram = field(kw_only=True)
    x: Array = field(kw_only=True)
    v: Array = field(kw_only=True)
    dual_scales: Array = field(kw_only=True)  # Positive, and constant within each cone.


class SubproblemSolver[Fixed, Value](ABC):
    """A workspace that solves one block of a problem repeatedly as the other changes. It verifies nothing."""

    block: ClassVar[str]  # "W" or "L"
    name = "fast"  # Shown in `fit.backends`.

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem = problem
        self.options = options

    @classmethod
    def supports_problem(cls, problem: Problem) -> bool:
        """Return whether it can solve its block of `problem`."""
        return not problem.get_conic_terms(cls.block)

    @abstractmethod
    def solve_subproblem(
        self, fixed_block: Fixed, warm_start: Value | None = None, tolerance: float = 1e-10, /
    ) -> Value:
        """Return the optimum. `tolerance` is a relative distance for W, and an objective excess for L."""

    @abstractmethod
    def compute_cost(self, value: Value, /) -> float:
        """Return the terms of the objective in this block only, so without γ tr(Wᵀ L W)."""

    @abstractmethod
    def iterate_points(self, fixed_block: Fixed, candidate: Value, /) -> Iterator[PrimalDualPoint[Value]]:
        """Yield increasingly accurate points near the optimum, starting from `candidate`."""

    def refine_point(
        self, fixed_block: Fixed, point: PrimalDualPoint[Value], tolerance: float = 1e-10, /
    ) -> PrimalDualPoint[Value]:
        """Return `point` moved to within `tolerance` of the optimum, with a dual point exact to rounding.

        A solver for W must define it, since the sensitivity test of an ill-conditioned problem calls it.
        """
        return point

    def with_settings(self, problem: Problem) -> Self:
        """Return a fast solver for `problem`, which differs only in γ and γ0. It may reuse this state."""
        return type(self)(problem, self.options)

    def use_fallback(self) -> bool:
        """Switch to a more reliable method, and return whether there was one."""
        return False
