"""The errors and the warning that the package raises beyond ValueError and TypeError."""


class InfeasibleError(ValueError):
    """The constraints contradict each other. The message lists an irreducible infeasible subset of terms."""


class NotConvexError(ValueError):
    """A user's function returned something that CVXPY cannot verify as convex."""


class TermMismatchError(ValueError):
    """A user's NumPy methods disagree with the term's CVXPY expression."""


class TooLargeError(ValueError):
    """The computation would exceed the available memory."""


class CellError(ValueError):
    """One cell of X cannot be used. `row` is its position, from 0, and `index` its label in pandas."""

    def __init__(self, shown: str, row: int, index: object, column: object, reason: str) -> None:
        super().__init__(shown, row, index, column, reason)
        self.shown = shown
        self.row = row
        self.index = index
        self.column = column
        self.reason = reason

    def __str__(self) -> str:
        label = "" if self.index == self.row else f" (index {self.index!r})"
        return f"X has {self.shown} at row {self.row}{label}, column {self.column!r}, which {self.reason}"


class NoRowsError(ValueError, AttributeError):
    """A model that was saved without its training rows was asked for them."""


class SolverError(RuntimeError):
    """No solver returned a solution that passed its certificate."""


class ConvergenceWarning(UserWarning):
    """A fit ended without passing its certificate."""
