"""What the Newton solvers need for a loss that is not elementwise."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._utils.expressions import cp
from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.outputs import OutputData
from ...modeling.terms.loss_types import Coupling, Loss, SmoothLoss
from ...modeling.terms.multinomial import Multinomial, split_classes
from .linalg.iterations import Operator
from .linalg.rows import OutputRows, Rows

MAX_NULL_SPACE_ERROR = 1e-10  # Of the scores of a null vector: their largest difference between classes.


@dataclass(frozen=True, eq=False)
class GroupedLoss(SmoothLoss):
    """The loss of `problem` on `rows`, which are permuted and padded. Its methods ignore `y`."""

    problem: Problem
    rows: Rows

    @property
    def is_elementwise(self) -> bool:
        return False

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        raise TypeError("a GroupedLoss has only NumPy methods")

    def value(self, y: Array, z: Array) -> Array:
        return self._loss.value(self.problem.y, self._restore_order(z))[self.rows.source]

    def slope(self, y: Array, z: Array) -> Array:
        return self._loss.slope(self.problem.y, self._restore_order(z))[self.rows.source]

    def curvature(self, y: Array, z: Array) -> Array:
        return self._loss.curvature(self.problem.y, self._restore_order(z))[self.rows.source]

    def build_coupling(self, y: Array, z: Array, row_weights: Array) -> Coupling:
        coupling = self._loss.build_coupling(self.problem.y, *map(self._restore_order, (z, row_weights)))
        assert coupling
        is_real = row_weights > 0
        source = self.rows.source
        return Coupling(
            coupling.diagonal[source] * is_real,
            lambda: sp.csr_array(coupling.factor)[source] * is_real[:, None],
            lambda direction: coupling.apply(self._restore_order(direction))[source] * is_real,
        )

    @property
    def _loss(self) -> SmoothLoss:
        assert isinstance(self.problem.loss, SmoothLoss)
        return self.problem.loss

    def _restore_order(self, values: Array) -> Array:
        return self.rows.restore_row_order(values, self.problem.n_rows)


def group_loss(problem: Problem, rows: Rows) -> Loss:
    """Return the loss of `problem` in the order of `rows`."""
    loss = problem.loss
    # `OutputRows` keep one block for each class, in a common order.
    if rows.source is None or (
        isinstance(loss, Multinomial)
        and isinstance(rows, OutputRows)
        and len(rows.parts) == len(split_classes(problem.y, problem.y))
    ):
        return loss
    return loss.select_rows(rows.source) if loss.is_elementwise else GroupedLoss(problem, rows)


def add_class_projection(problem: Problem, project: Operator | None) -> Operator | None:
    """Compose `project` with the removal of the weights that shift the scores of all classes alike.

    The multinomial loss ignores them, so without terms on W they are zero at the optimum. A preconditioner
    that treats the classes separately would overestimate their curvature.
    """
    data = problem.data
    if not isinstance(problem.loss, Multinomial) or problem.get_terms("W"):
        return project
    class_count = len(split_classes(data.y, data.y))
    if problem.n_features % class_count:
        return project
    bases = np.ones((class_count, problem.n_features // class_count))
    if isinstance(data, OutputData):
        bases = data.bases
    if bases.ndim == 3:
        null_space = np.linalg.qr(np.concatenate(np.linalg.pinv(bases))).Q

        def get_common_part(W: Array) -> Array:
            return W @ null_space @ null_space.T
    else:
        directions = 1 / np.where(bases, bases, 1)
        directions /= np.linalg.norm(directions, axis=0)

        def get_common_part(W: Array) -> Array:
            lengths = (W.reshape(-1, *bases.shape) * directions).sum(axis=1, keepdims=True)
            return (lengths * directions).reshape(W.shape)

    probe = get_common_part(np.random.default_rng(0).normal(size=(problem.n_tasks, problem.n_features)))
    scores = split_classes(data.y, data.matvec(probe))
    if np.ptp(scores, axis=0).max() > MAX_NULL_SPACE_ERROR * np.abs(scores).max():
        return project
    if project is None:
        return lambda W: W - get_common_part(W)
    return lambda W: project(W - get_common_part(W))
