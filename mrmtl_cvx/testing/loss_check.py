"""Check a user's loss class against its own CVXPY expression."""

import numpy as np
from numpy.typing import ArrayLike

from .._utils.expressions import cp, validate_expression
from .._utils.validation import Array, validate_array
from ..errors import SolverError
from ..modeling import Problem
from ..modeling.terms.conformance import find_loss_faults
from ..modeling.terms.losses import KinkedLoss, Loss, SmoothLoss, as_loss
from ..optimization.steps import w_step
from .steps import MAX_TOL, WStep, clip_to_graph
from .targets import sample_targets
from .verdict import WrongAnswer

PROBE_COUNT = 600  # Enough to reach each piece of a loss.


def check_loss(loss: Loss, y: ArrayLike | None = None) -> None:
    """Assert that a loss is convex, and that its NumPy methods agree with its CVXPY expression.

    Args:
        loss: the loss, or the name of a built-in one.
        y: targets to test with, (rows,). The default is the first of these that its `check_targets` accepts:
            real numbers, −1 and +1, counts, positive numbers, proportions, or 0 and 1.

    Raises:
        WrongAnswer: if the loss does not conform. The message names the method.
        ValueError: if `y` is invalid or is needed, or the loss is not a sum over rows.
    """
    __tracebackhide__ = True
    loss = as_loss(loss)
    if not loss.is_elementwise:
        raise ValueError(f"check_loss needs a loss of one score per row, unlike {loss!r}")
    rng = np.random.default_rng(0)
    y = (
        sample_targets(loss, rng.normal(scale=2, size=50), rng)
        if y is None
        else validate_array("y", y, (None,))
    )
    problem = Problem(rng.normal(size=(24, 3)), rng.choice(y, 24), np.arange(24) % 4, loss, 0.7, 1.3)
    graph = clip_to_graph(rng.normal(size=(4, 4)))
    try:
        faults = _probe_methods(loss, rng.choice(y, PROBE_COUNT), rng)
    except (TypeError, ValueError) as error:
        raise WrongAnswer(f"{loss!r} does not conform: {error}") from error
    if faults:
        raise WrongAnswer(f"{loss!r} does not conform: {'; '.join(faults)}")
    step = WStep(problem, graph)
    expected = step.reference_solution
    if isinstance(loss, SmoothLoss | KinkedLoss):
        try:
            comparison = step.compare_answer(w_step(problem, graph, "fast"), expected, MAX_TOL)
        except SolverError as error:
            raise WrongAnswer(f"{loss!r} does not conform: with its NumPy methods, {error}") from error
        if not comparison.ok:
            distance = comparison.relative_distance
            raise WrongAnswer(f"{loss!r} does not conform: the backends' W-steps differ by {distance:.1e}")


def _probe_methods(loss: Loss, y: Array, rng: np.random.Generator) -> list[str]:
    """Describe each NumPy method that disagrees with the CVXPY expression at random scores."""
    variable = cp.Variable(len(y))
    validate_expression(loss.cvxpy(y, variable), variable, y.shape, repr(loss))
    if not isinstance(loss, SmoothLoss | KinkedLoss):
        z = rng.uniform(0.1, 2, len(y))
        is_consistent = np.allclose(loss.value(y, z), Loss.value(loss, y, z))
        return [] if is_consistent else ["its value differs from its CVXPY expression"]
    # Probe around zero and around the target, both closely and on the target's own scale.
    scales = np.where(rng.random(len(y)) < 0.7, 1, np.abs(y)) * 10 ** rng.uniform(-2, 0.7, len(y))
    z = y * (rng.random(len(y)) < 0.5) + scales * rng.normal(size=len(y))
    with np.errstate(all="ignore"):
        z = np.where(np.abs(Loss.value(loss, y, z)) < 1e45, z, rng.normal(size=len(y)))
    return find_loss_faults(loss, y, z)
