"""A solver that switches to a slower and more reliable one when it fails."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from ..errors import SolverError, TooLargeError
from .fast.hessian import ProductLimitError, limit_hessian_products
from .interface import PrimalDualPoint, SubproblemSolver


class FallbackSolver[Fixed, Value](SubproblemSolver[Fixed, Value]):
    """Uses `primary` until it raises, exceeds `product_limit` in one step, or `use_fallback` is called.

    If the fallback fails too, `primary` takes over again, without a limit.
    """

    def __init__(
        self,
        primary: SubproblemSolver[Fixed, Value],
        create_fallback: Callable[[], SubproblemSolver[Fixed, Value]],
        product_limit: float,
    ) -> None:
        super().__init__(primary.problem, primary.options)
        self.primary = primary
        self.active = primary
        self.create_fallback = create_fallback
        self.product_limit = product_limit
        self.has_switched = False

    def use_fallback(self) -> bool:
        if self.has_switched:
            return False
        self.has_switched = True
        with suppress(SolverError, TooLargeError):
            self.active = self.create_fallback()
        return self.active is not self.primary

    def solve_subproblem(
        self, fixed_block: Fixed, warm_start: Value | None = None, tolerance: float = 1e-10, /
    ) -> Value:
        if not self.has_switched:
            try:
                with limit_hessian_products(self.product_limit):
                    return self._solve_with_active(fixed_block, warm_start, tolerance)
            except ProductLimitError, SolverError:
                self.use_fallback()
        try:
            return self._solve_with_active(fixed_block, warm_start, tolerance)
        except SolverError:
            if self.active is self.primary:
                raise
        self.active = self.primary
        return self._solve_with_active(fixed_block, warm_start, tolerance)

    def compute_cost(self, value: Value, /) -> float:
        return self.active.compute_cost(value)

    def iterate_points(self, fixed_block: Fixed, candidate: Value, /) -> Iterator[PrimalDualPoint[Value]]:
        return self.active.iterate_points(fixed_block, candidate)

    def _solve_with_active(self, fixed_block: Fixed, warm_start: Value | None, tolerance: float) -> Value:
        value = self.active.solve_subproblem(fixed_block, warm_start, tolerance)
        self.name = self.active.name
        return value
