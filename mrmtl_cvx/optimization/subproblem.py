"""One block of a problem, with the other block fixed."""

from abc import ABC, abstractmethod
from copy import replace
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .._utils.validation import Array
from ..modeling import Problem
from ..modeling.graphs.graph import Graph
from .certificates import BlockCertificate
from .certificates.conic import certify_graph_in_cones, certify_weights_in_cones
from .certificates.graph import certify_graph, compare_graphs
from .certificates.weights import certify_weights, compare_weights
from .interface import ConePoint, PrimalDualPoint
from .preparation import PreparedProblem


@dataclass(frozen=True)
class Subproblem[Fixed, Value](ABC):
    """A convex problem in one block. Its methods call nothing that the fast path computes with."""

    block: ClassVar[str]

    prepared: PreparedProblem
    fixed_block: Fixed

    @property
    def problem(self) -> Problem:
        return self.prepared.defined

    @abstractmethod
    def certify_point(self, candidate: Value, point: PrimalDualPoint[Value], tol: float) -> BlockCertificate:
        """Return the bound on `candidate`'s error that `point` proves. A wrong point only loosens it."""

    @abstractmethod
    def certify_by_comparison(self, candidate: Value, optimum: Value, tol: float) -> BlockCertificate:
        """Return the certificate that `candidate` would have if `optimum` were exact. It is not a proof."""

    def certify_directly(self, candidate: Value, tol: float) -> BlockCertificate | None:
        """Return a certificate if the subproblem needs no solver."""
        return None


class WeightSubproblem(Subproblem[Graph, Array]):
    """The W-step for a fixed graph."""

    block = "W"

    def certify_point(self, candidate: Array, point: PrimalDualPoint[Array], tol: float) -> BlockCertificate:
        if isinstance(point, ConePoint):
            return certify_weights_in_cones(self.problem, self.fixed_block, candidate, tol, point)
        return certify_weights(self.problem, self.fixed_block, candidate, tol, point)

    def certify_by_comparison(self, candidate: Array, optimum: Array, tol: float) -> BlockCertificate:
        return compare_weights(self.problem, self.fixed_block, candidate, tol, optimum)


class GraphSubproblem(Subproblem[Array, Graph]):
    """The L-step for fixed weights."""

    block = "L"

    def certify_point(self, candidate: Graph, point: PrimalDualPoint[Graph], tol: float) -> BlockCertificate:
        if isinstance(point, ConePoint):
            return certify_graph_in_cones(self.problem, self.fixed_block, candidate, tol, point)
        return certify_graph(self.problem, self.fixed_block, candidate, tol, point)

    def certify_by_comparison(self, candidate: Graph, optimum: Graph, tol: float) -> BlockCertificate:
        return compare_graphs(self.problem, candidate, tol, optimum)

    def certify_directly(self, candidate: Graph, tol: float) -> BlockCertificate | None:
        problem = self.problem
        if problem.has_fixed_graph and candidate is problem.prior_graph:
            norm = float(np.linalg.norm(candidate.degrees)) or 1.0
            return BlockCertificate("being the fixed prior", 0.0, 0.0, 0.0, 0.0, norm, tol)
        if not problem.get_conic_terms("L"):
            return None
        if problem.gamma == 0 or problem.n_tasks == 1:  # Every feasible graph is optimal.
            return replace(
                self.certify_by_comparison(candidate, candidate, tol), method="feasibility", proven=True
            )
        return None
