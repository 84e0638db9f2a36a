"""Newton's method on the optimality conditions of a cone program (Busseti, Moursi and Boyd 2019).

With s = Π(v) and y = σ(s − v), the conditions are two equations in x and v:

    ∇f(x) + Px + c + Aᵀy = 0,    Ax + s − b = 0.

GMRES solves each step, preconditioned by the same system with the sparse metric in place of ∇²f.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._utils.deadline import check_deadline
from ..._utils.validation import Array
from ..interface import ConePoint
from .step import ConicStep
from .workspace import ConeIterate, Workspace

MAX_STEPS = 10  # From a solver's answer, Newton's method needs two or three.
STEP_LENGTHS = (1.0, 0.3, 0.05)
REGULARISATION = 1e-9  # Auxiliary variables and duals need not be unique.
RESIDUAL_THRESHOLD = 2e-15  # Relative to the largest variable: the rounding error.
GMRES_TOLERANCE = 1e-8
MAX_GMRES_ITERATIONS = 150
MIN_DUAL_SCALE = 1e-6  # Relative to the objective's. Smaller duals are a solver's noise.


class Refinement[Value](NamedTuple):
    point: ConePoint[Value]
    iterate: ConeIterate
    residual: float  # Relative to the largest variable.


@np.errstate(all="ignore")
def refine_iterate[Value](
    step: ConicStep[Value], workspace: Workspace, iterate: ConeIterate, max_steps: int = MAX_STEPS
) -> Refinement[Value]:
    """Return the point with the least residual that Newton's method reaches from `iterate`."""
    system = _NewtonSystem(step, workspace, iterate)
    point = np.concatenate([iterate.x, iterate.s - iterate.y / system.dual_scales])
    residual = system.compute_residual(point)
    magnitude = max(np.abs(iterate.x).max(), system.magnitude)
    for _ in range(max_steps):
        check_deadline()
        if not np.abs(residual).max() > RESIDUAL_THRESHOLD * magnitude:
            break
        direction = system.solve_step(point, residual)
        for length in STEP_LENGTHS:
            trial_residual = system.compute_residual(point + length * direction)
            if np.linalg.norm(trial_residual) < (1 - length / 4) * np.linalg.norm(residual):
                break
        else:
            break
        point = point + length * direction
        residual = trial_residual
    x, v = np.split(point, [len(iterate.x)])
    program = step.program
    s = program.cones.project_point(v)
    refined = ConePoint(
        step.decode_value(x[: program.size]), program=program, x=x, v=v, dual_scales=system.dual_scales
    )
    return Refinement(
        refined, ConeIterate(x, s, system.dual_scales * (s - v)), float(np.abs(residual).max() / magnitude)
    )


class _NewtonSystem:
    """The two equations, scaled so that all residuals and unknowns have the units of x."""

    def __init__(self, step: ConicStep, workspace: Workspace, iterate: ConeIterate) -> None:
        self.step = step
        self.workspace = workspace
        self.program = step.program
        # Since v holds both s and y, they must have similar sizes, or the smaller would lose its digits.
        self.magnitude = magnitude = step.estimate_magnitude(iterate.x[: self.program.size])
        scale = np.clip(
            np.abs(iterate.y).max() / magnitude, MIN_DUAL_SCALE * workspace.scale, workspace.scale
        )
        slacks, duals = (self.program.cones.compute_cone_maxima(np.abs(values)) for values in iterate[1:])
        self.dual_scales = np.maximum(scale, duals / np.maximum(slacks, magnitude))
        self.is_auxiliary = np.arange(len(iterate.x)) >= self.program.size
        curvatures = np.where(self.is_auxiliary, scale, workspace.scale)
        self.row_scales = 1 / np.maximum(
            curvatures, abs(self.program.A).multiply(self.dual_scales[:, None]).max(axis=0).toarray()
        )

    def compute_residual(self, point: Array) -> Array:
        program = self.program
        x, v = np.split(point, [len(program.c)])
        s = program.cones.project_point(v)
        stationarity = program.P @ x + program.c + self.dual_scales * (s - v) @ program.A
        stationarity[: program.size] += self.step.compute_gradient(x[: program.size])
        return np.concatenate([self.row_scales * stationarity, program.A @ x + s - program.b])

    def solve_step(self, point: Array, residual: Array) -> Array:
        from scipy.sparse.linalg import LinearOperator, gmres, splu

        program = self.program
        workspace = self.workspace
        x, v = np.split(point, [len(program.c)])
        apply_hessian = self.step.build_hessian(x[: program.size])
        apply_derivative, derivative = program.cones.differentiate_projection(v)

        def apply_jacobian(direction: Array) -> Array:
            dx, dv = np.split(direction, [len(x)])
            ds = apply_derivative(dv)
            stationarity = program.P @ dx + self.dual_scales * (ds - dv) @ program.A
            stationarity[: program.size] += apply_hessian(dx[: program.size])
            first = self.row_scales * stationarity + REGULARISATION * self.is_auxiliary * dx
            return np.concatenate([first, program.A @ dx + ds + REGULARISATION * dv])

        # The metric's auxiliary variables are further unknowns, with zero right-hand sides.
        column_count = workspace.A.shape[1]
        row_scales = sp.diags_array(
            np.pad(self.row_scales, (0, column_count - len(x)), constant_values=1 / workspace.scale)
        )
        P = workspace.scale * (workspace.P + sp.triu(workspace.P, 1).T)
        identity = sp.eye_array(len(v))
        coupling = workspace.A.T @ sp.diags_array(self.dual_scales) @ (derivative - identity)
        matrix = sp.block_array(
            [[row_scales @ P, row_scales @ coupling], [workspace.A, derivative]], format="csc"
        )
        matrix = matrix + REGULARISATION * sp.eye_array(matrix.shape[0])
        indices = np.r_[: len(x), column_count : matrix.shape[0]]
        try:
            factors = splu(sp.csc_array(matrix), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0)
        except RuntimeError:  # The matrix is singular.
            return np.zeros_like(point)

        def precondition(values: Array) -> Array:
            return factors.solve(np.bincount(indices, values, matrix.shape[0]))[indices]

        operator = LinearOperator(
            (len(point), len(point)), lambda values: apply_jacobian(precondition(values)), dtype=float
        )
        solution = gmres(operator, -residual, rtol=GMRES_TOLERANCE, restart=MAX_GMRES_ITERATIONS, maxiter=1)[
            0
        ]
        return precondition(solution)
