"""A cone program with a fixed quadratic model of f, kept factorised while only the gradient changes."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._utils.expressions import cp
from ..._utils.solvers import SOLVERS, add_time_limit, check_interrupt, guard_native_solver, run_clarabel
from ..._utils.validation import Array
from ...modeling.cones.program import ConeProgram

INITIAL_SCS_SCALE = 0.1


class ConeIterate(NamedTuple):
    """A solver's variables, slacks and duals, the duals in the objective's own scale."""

    x: Array
    s: Array
    y: Array


class Workspace:
    """Minimises ⟨g, u − u0⟩ + ‖u − u0‖²/2 in a metric, plus the program's own objective and constraints.

    Args:
        program: the compiled terms.
        metric: from `ConicStep.build_metric`. Its auxiliary variables follow the program's.
        scs_scale: the initial ratio of SCS's dual to its primal step, which it adapts.
    """

    def __init__(
        self, program: ConeProgram, metric: sp.csc_array, scs_scale: float = INITIAL_SCS_SCALE
    ) -> None:
        self.program = program
        self.metric = metric
        size = program.size
        variable_count = len(program.c) + metric.shape[0] - size
        self.scale = float(np.exp(np.log(metric.diagonal()[:size]).clip(-20).mean()))
        self.columns = np.r_[:size, len(program.c) : variable_count]
        self.mean_map = sp.diags_array(-1 / metric.diagonal()[size:]) @ metric[size:, :size]
        entries = metric.tocoo()
        shape = (variable_count, variable_count)
        P = program.P.copy()
        P.resize(shape)
        P = P + sp.csc_array(
            (entries.data, (self.columns[entries.row], self.columns[entries.col])), shape=shape
        )
        self.P = sp.csc_array(sp.triu(P / self.scale))
        self.A = program.A.copy()
        self.A.resize((len(program.b), variable_count))
        self.scs: Any = None
        self.scs_scale = scs_scale

    def apply_metric(self, u: Array) -> Array:
        """Return the product of the metric's Schur complement with u."""
        return (self.metric @ np.concatenate([u, self.mean_map @ u]))[: len(u)]

    def solve_with_scs(
        self,
        u0: Array,
        gradient: Array,
        start: ConeIterate,
        tolerance: float,
        magnitude: float,
        max_iterations: int,
    ) -> tuple[ConeIterate | None, bool]:
        """Return SCS's last iterate, or None if it has none, and whether it met `tolerance` · `magnitude`."""
        import scs

        program = self.program
        c = self._build_linear_term(u0, gradient)
        if self.scs is None:
            cones = program.cones
            dimensions = {
                "z": cones.zero,
                "l": cones.nonnegative,
                "q": list(cones.second_order),
                "s": list(cones.semidefinite),
                "ep": cones.exponential,
                "p": list(cones.power),
            }
            data = {"P": self.P, "A": self.A, "b": program.b, "c": c}
            with guard_native_solver():
                self.scs = scs.SCS(
                    data,
                    dimensions,
                    verbose=False,
                    linear_solver="qdldl",
                    scale=self.scs_scale,
                    adaptive_diag_scale=False,
                )
        settings = {"eps_rel": tolerance, "eps_abs": tolerance * magnitude / 10, "max_iters": max_iterations}
        self.scs.update(c=c, **add_time_limit("SCS", settings))
        x = np.concatenate([start.x, self.mean_map @ start.x[: program.size]])
        with guard_native_solver():
            result = self.scs.solve(x=x, s=start.s, y=start.y / self.scale)
        check_interrupt(result)
        self.scs_scale = result["info"]["scale"]
        iterate = self._read_iterate(result["x"], result["s"], result["y"])
        return iterate, result["info"]["status_val"] == scs.SOLVED

    def solve_with_clarabel(self, u0: Array, gradient: Array) -> ConeIterate | None:
        """Return Clarabel's last iterate, or None if it found the program infeasible or unbounded."""
        cones = self.program.cones
        dims = SimpleNamespace(
            zero=cones.zero,
            nonneg=cones.nonnegative,
            soc=cones.second_order,
            psd=cones.semidefinite,
            exp=cones.exponential,
            p3d=cones.power,
            pnd=(),
        )
        rows = np.arange(len(self.program.b))
        first_cone = cones.zero + cones.nonnegative + len(cones.second_order)
        for start, order in zip(cones.starts[first_cone:], cones.semidefinite):
            # Clarabel stores a lower triangle by rows, and SCS by columns.
            i, j = np.triu_indices(order)
            rows[start : start + len(i)] = start + np.lexsort((i, j))
        c = self._build_linear_term(u0, gradient)
        data = {"P": self.P, "c": c, "A": sp.csc_array(self.A[rows]), "b": self.program.b[rows], "dims": dims}
        try:
            result: Any = run_clarabel(data, dict(SOLVERS["CLARABEL"]), verbose=False)
        except cp.SolverError:
            return None
        if "Infeasible" in str(result.status):
            return None
        inverse = np.argsort(rows)
        return self._read_iterate(
            np.array(result.x), np.array(result.s)[inverse], np.array(result.z)[inverse]
        )

    def _build_linear_term(self, u0: Array, gradient: Array) -> Array:
        c = np.zeros(self.A.shape[1])
        c[: len(self.program.c)] = self.program.c
        c[: len(u0)] += gradient - self.apply_metric(u0)
        return c / self.scale

    def _read_iterate(self, x: Array, s: Array, y: Array) -> ConeIterate | None:
        iterate = ConeIterate(x[: len(self.program.c)], s, self.scale * y)
        return iterate if all(np.isfinite(values).all() for values in iterate) else None


def create_start(program: ConeProgram, u: Array, previous: ConeIterate | None = None) -> ConeIterate:
    """Return an iterate at u, with the other variables of `previous`, or else zeros."""
    x, s, y = previous or (np.zeros(len(program.c)), program.b, np.zeros(len(program.b)))
    return ConeIterate(np.concatenate([u, x[len(u) :]]), s, y)
