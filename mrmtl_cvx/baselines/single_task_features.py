"""The paper's section 3.2: the W-step as one single-task problem."""

from collections.abc import Iterable

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from .._utils.memory import check_memory
from .._utils.validation import (
    Array,
    Label,
    Matrix,
    MatrixLike,
    find_task_indices,
    validate_array,
    validate_matrix,
)
from ..modeling import Problem
from .methods import reject_intercepts_and_terms


class SingleTaskFeatures:
    """Features X for which the W-step is: minimise C Σ ω ℓ(y, u · x + offset) + ‖u‖² over one vector u.

    A row x of task t becomes b_t ⊗ x, where b_t is column t of B = (I + γL)^(−1/2). Any single-task solver
    without an intercept can then find u, given the problem's y, `sample_weight` ω and `offset`, which the
    map leaves unchanged. `weights` converts u to W = B u.

    Args:
        problem: the source of the rows and γ.
        L: the fixed Laplacian, (tasks, tasks).

    Attributes:
        X: the problem's mapped rows, (rows, tasks · features), sparse if the problem's are.
        root: the matrix B, (tasks, tasks).

    Raises:
        ValueError: if L is not a Laplacian, or the problem has free intercepts or a constraint or penalty on
            W or the scores, which a ridge-penalised single-task problem cannot represent.
        TooLargeError: if X would not fit in memory.
    """

    def __init__(self, problem: Problem, L: MatrixLike) -> None:
        reject_intercepts_and_terms(problem, "SingleTaskFeatures", "w_step")
        self.problem = problem
        values, vectors = np.linalg.eigh(problem.as_graph(L).laplacian())
        # A large γ would amplify the rounding errors in L's zero eigenvalues.
        values[values < len(values) * np.finfo(float).eps * values[-1]] = 0
        self.root = vectors / np.sqrt(1 + problem.gamma * values) @ vectors.T
        self.X = self.transform(problem.X, problem.task)

    def transform(self, X: MatrixLike, task: Iterable[Label]) -> Matrix:
        """Map other rows, such as test rows.

        Args:
            X: (rows, features), dense or sparse.
            task: each row's task label.

        Returns:
            The mapped rows, (rows, tasks · features), sparse if X is.

        Raises:
            ValueError: if a label is unknown, or X has the wrong shape.
        """
        task_count = self.problem.n_tasks
        index = find_task_indices("task", task, self.problem.tasks)
        X = validate_matrix("X", X, (len(index), self.problem.n_features))
        width = task_count * X.shape[1]
        entry_bytes = 40.0 if sp.issparse(X) else 8.0
        description = f"a map to {width:,} single-task features"
        check_memory(entry_bytes * task_count * X.size, description, "use w_step instead")
        if sp.issparse(X):
            return sp.hstack([sp.diags_array(column[index]) @ X for column in self.root.T], format="csr")
        return (self.root[index, :, None] * X[:, None]).reshape(-1, width)

    def weights(self, u: ArrayLike) -> Array:
        """Convert a single-task solution to W.

        Args:
            u: a vector of length tasks · features, or one such row, as in a classifier's `coef_`.

        Returns:
            W, (tasks, features).

        Raises:
            ValueError: if u has the wrong shape or is not finite.
        """
        u = validate_array("u", np.atleast_1d(np.squeeze(u)), self.X.shape[1:])
        return self.root @ u.reshape(len(self.root), -1)
