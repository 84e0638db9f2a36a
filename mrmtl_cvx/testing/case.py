"""A test case: a problem, with an input and the expected output for each step."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.validation import Array, MatrixLike
from ..modeling import Problem
from .oracle import judge_l_step, judge_stationary, judge_w_step, split_intercepts
from .steps import LStep, WStep
from .verdict import Verdict


@dataclass(frozen=True, repr=False, eq=False)
class Case:
    """A small problem with known answers.

    Attributes:
        name: the case's identifier, which is also its id in `pytest.mark.parametrize`.
        purpose: what it tests.
        source: how its answers were computed.
        exact: whether they were derived without a numerical solver.
        problem: the data and the settings.
        given_L: the input of the W-step, (tasks, tasks).
        expected_W: the output of the W-step, (tasks, features).
        given_W: the input of the L-step, (tasks, features).
        expected_L: the output of the L-step, (tasks, tasks).
        fixed_points: known stationary points, each (W, L). There may be others.
    """

    name: str
    purpose: str
    source: str
    exact: bool
    problem: Problem
    given_L: Array
    expected_W: Array
    given_W: Array
    expected_L: Array
    fixed_points: tuple[tuple[Array, ...], ...] = ()

    @property
    def plain(self) -> bool:
        """Whether the problem is the paper's: only X, y, task, a loss, C, gamma and a finite gamma0."""
        problem = self.problem
        return not (
            problem.intercept
            or problem.constraints
            or problem.penalties
            or problem.prior is not None
            or problem.gamma0 == np.inf
            or problem.offset.any()
            or (problem.sample_weight != 1).any()
            or not problem.data.sum_by_task().all()
        )

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of W: (tasks, features)."""
        return self.given_W.shape

    def judge_part(
        self, part: str, answer: Any, tol: float | None = None, solver: str | None = None
    ) -> Verdict:
        """Verify an answer to one part of the case.

        Args:
            part: "w_step", "l_step", or any other name for a full fit.
            answer: W or (W, intercepts); L; or (W, L) or (W, L, intercepts), respectively.
            tol, solver: as in `judge_w_step`.

        Returns:
            The verdict.
        """
        if part == "w_step":
            return judge_w_step(self.problem, self.given_L, *split_intercepts(answer), tol=tol, solver=solver)
        if part == "l_step":
            return judge_l_step(self.problem, self.given_W, answer, tol=tol, solver=solver)
        if not isinstance(answer, tuple | list) or len(answer) not in (2, 3):
            return Verdict(np.inf, (f"A fit must be the pair (W, L), not a {type(answer).__name__}.",))
        return judge_stationary(self.problem, *answer, tol=tol, solver=solver)

    def get_stored_answers(self) -> dict[str, object]:
        """Return the case's expected answers by part, as `judge_part` takes them."""
        points = {f"fixed point {k}": point for k, point in enumerate(self.fixed_points, 1)}
        return {"w_step": self.expected_W, "l_step": self.expected_L, **points}

    @property
    def __name__(self) -> str:  # pytest uses it as the parameter id.
        return self.name

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Case({self.name!r})"


def make_case(
    name: str,
    problem: Problem,
    L: MatrixLike | None = None,
    W: MatrixLike | None = None,
    *,
    purpose: str = "",
) -> Case:
    """Create a case from a problem, with answers from the CVXPY reference.

    Args:
        name: the case's identifier.
        problem: the data and the settings.
        L: the input of the W-step, (tasks, tasks). The default is the prior.
        W: the input of the L-step, (tasks, features). The default is the optimal W for L.
        purpose: what the case tests.

    Returns:
        The case.

    Raises:
        OracleError: if the reference's answers cannot be certified.
    """
    w_step = WStep(problem, problem.prior_graph if L is None else L)
    l_step = LStep(problem.replace(gamma=problem.gamma or 1.0), w_step.reference_solution if W is None else W)
    source = "The CVXPY reference, accepted on a certificate of 5e-7 or better."
    answers = w_step.graph.laplacian(), w_step.reference_solution, l_step.weights, l_step.reference_solution
    return Case(name, purpose, source, False, problem, *answers)
