"""The certificate of a block, and of a pair of blocks."""

from dataclasses import dataclass
from enum import StrEnum
from math import inf

from ..._utils.display import Table, Tabular

MAX_UNCERTAINTY_FRACTION = 0.25  # Of the distance. With less uncertainty, a failure is conclusive.


class Outcome(StrEnum):
    """What a certificate shows about a block."""

    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class BlockCertificate:
    """How near W is to the best W for the given L, or L to the best L for the given W.

    Attributes:
        method: what the figures rest on.
        infeasibility: the largest violation of a constraint, relative to what it constrains.
        gap: a bound on the objective's excess over the block's optimum, relative to the objective.
        distance: a bound on the Frobenius distance to the block's optimum.
        uncertainty: the part of `distance` that is uncertainty about where the optimum is.
        scale: the norm that `distance` is measured against.
        tol: the largest relative distance, gap and infeasibility that pass.
        proven: whether the bounds are proofs, rather than the agreement of solvers.
    """

    method: str
    infeasibility: float
    gap: float
    distance: float
    uncertainty: float
    scale: float
    tol: float
    proven: bool = True

    @classmethod
    def unknown(cls, method: str, tol: float) -> BlockCertificate:
        """Return the certificate of a block about which nothing could be shown."""
        return cls(method, 0.0, inf, inf, inf, 1.0, tol, proven=False)

    @property
    def relative_distance(self) -> float:
        """`distance` over `scale`."""
        return self.distance / self.scale if self.distance else 0.0

    @property
    def ok(self) -> bool:
        """Whether the relative distance, the gap and the infeasibility are all within `tol`."""
        return bool(
            self.relative_distance <= self.tol and self.gap <= self.tol and self.infeasibility <= self.tol
        )

    @property
    def excess(self) -> float:
        """How many times over the tolerance the block is."""
        return max(self.relative_distance, self.gap, self.infeasibility) / self.tol

    @property
    def outcome(self) -> Outcome:
        """Whether the block is shown to be optimal, shown not to be, or neither."""
        if self.ok:
            return Outcome.PASSED
        if self.infeasibility > self.tol or self.uncertainty < MAX_UNCERTAINTY_FRACTION * self.distance:
            return Outcome.FAILED
        return Outcome.INCONCLUSIVE

    @property
    def conclusive(self) -> bool:
        return self.outcome is not Outcome.INCONCLUSIVE

    def describe_failure(self, block: str) -> str:
        """Return why the block does not pass, or an empty string if it does."""
        if self.ok:
            return ""
        if self.infeasibility > self.tol:
            return f"{block} is infeasible: it breaks a constraint by {self.infeasibility:.1e} (relative)"
        if self.distance == inf:
            return f"{block} has no bound on its distance from its optimum"
        if self.relative_distance <= self.tol:
            return f"the objective may be {self.gap:.1e} (relative) above that of the best {block}"
        if self.conclusive:
            return f"{block} is about {self.relative_distance:.1e} (relative) from its optimum"
        return (
            f"{block} could only be shown to be within {self.relative_distance:.1e} (relative) of its optimum"
        )


@dataclass(frozen=True, repr=False)
class Certificate(Tabular):
    """Whether (W, L) is stationary: each block optimal given the other, and whether it is the best of all.

    Attributes:
        weights: the certificate of W, given L.
        graph: the certificate of L, given W.
        passes_global_test: whether no point can be lower, granted that this one is stationary.
        is_timed_out: whether `time_limit` ended the run before it converged.
    """

    weights: BlockCertificate
    graph: BlockCertificate
    passes_global_test: bool = False
    is_timed_out: bool = False

    @property
    def ok(self) -> bool:
        """Whether both blocks are feasible, and optimal to within the tolerance."""
        return self.weights.ok and self.graph.ok

    @property
    def proven(self) -> bool:
        """Whether the answer passes by proofs alone, with no block resting on the agreement of solvers."""
        return self.ok and self.weights.proven and self.graph.proven

    @property
    def is_global(self) -> bool:
        """Whether the answer is proved to be the global minimum. If not, it may still be."""
        return self.proven and self.passes_global_test

    @property
    def verdict(self) -> str:
        """The outcome in a few words."""
        if not self.ok:
            return f"NOT stationary to {self.weights.tol:g}"
        kind = "global minimum" if self.is_global else "stationary point"
        evidence = "proven" if self.proven else "by agreement between solvers"
        return f"{kind} to {self.weights.tol:g}, {evidence}"

    @property
    def excess(self) -> float:
        """How many times over the tolerance the worse block is."""
        return max(self.weights.excess, self.graph.excess)

    @property
    def conclusive(self) -> bool:
        return self.weights.conclusive and self.graph.conclusive

    @property
    def reason(self) -> str:
        """Why the answer does not pass, or nothing if it does."""
        causes = [self.weights.describe_failure("W"), self.graph.describe_failure("L")]
        if self.is_timed_out and not self.ok:
            causes.insert(0, "the time limit was reached")
        return "; ".join(filter(None, causes))

    def table(self) -> Table:
        header = ("block", "infeasibility", "gap bound", "distance bound", "by")
        # L is certified by its distance only, and has no gap to show.
        rows = [
            (name, f"{b.infeasibility:.1e}", gap, f"{b.relative_distance:.1e}", b.method)
            for name, b, gap in (("W", self.weights, f"{self.weights.gap:.1e}"), ("L", self.graph, "-"))
        ]
        return Table(f"Certificate: {self.verdict}", header, rows, self.reason)
