"""The base class of W-step solvers that transform the problem and pass it to another solver."""

from copy import copy
from typing import Self

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ..interface import SubproblemSolver


class DelegatingSolver(SubproblemSolver[Graph, Array]):
    """`inner_solver` solves a problem with other features and terms, but the same γ."""

    block = "W"
    inner_solver: SubproblemSolver[Graph, Array]

    def with_settings(self, problem: Problem) -> Self:
        solver = copy(self)
        solver.problem = problem
        solver.inner_solver = self.inner_solver.with_settings(
            self.inner_solver.problem.replace(gamma=problem.gamma)
        )
        return solver
