"""Scale-free hyperparameters, and the C, gamma and gamma0 that they give on a problem."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ..._utils.validation import Array
from ...modeling import Formulation, Problem
from ...optimization.starts import solve_approximately

DEFAULT_NOISE_EXPONENT = 0.5  # Halfway between a common noise and a separate one per task.
# A more accurate fit on a fold changes no choice.
FOLD_TOLERANCE = 1e-2
MAX_FOLD_ITERATIONS = 10


class MetricConfig(NamedTuple):
    """The choice of a `CoefficientTransform`. The field names are keys of `best_params_`.

    Attributes:
        metric: the centre, and the covariance by which tasks are compared.
        scale_tasks: whether each task's target has a separate origin and unit.
        whiten: whether the metric is built on whitened features, rather than standardized ones.
        task_features: whether they define the tasks' "mean", the prior "graph", or nothing, "".
        own_noise: the exponent of a task's relative noise by which its rows are discounted. Noisy tasks
            also tend to deviate more, so 1 would shrink them too far.
    """

    metric: str
    scale_tasks: bool = False
    whiten: bool = False
    task_features: str = ""
    own_noise: float = DEFAULT_NOISE_EXPONENT


@dataclass(frozen=True)
class Hyperparameters:
    """One candidate of the search.

    Attributes:
        ridge: 1/C, the shrinkage towards the centre.
        pull: γn/C, the shrinkage towards a task's neighbours.
        sharpness: the mean ‖w_i − w_j‖²/(2γ0) at the start. 0 fixes the graph, and n leaves few edges.
    """

    config: MetricConfig
    ridge: float
    pull: float
    sharpness: float = 0.0

    @property
    def is_ridge(self) -> bool:
        """Whether the penalty is a fixed quadratic. A subclass has its own `solve_approximately`."""
        return type(self) is Hyperparameters and not self.sharpness

    def to_dict(self) -> dict[str, Any]:
        model = "MRMTL" if self.sharpness else "RegMTL" if self.pull else "no sharing"
        if self.config.metric == "pooled":
            model = "pooled"
        strengths = {"ridge": self.ridge, "pull": self.pull, "sharpness": self.sharpness}
        return {"model": model, **self.config._asdict(), **strengths}

    def with_config(self, **changes: Any) -> Self:
        return replace(self, config=self.config._replace(**changes))

    def scale_strengths(self, ridge: float = 1, pull: float = 1, sharpness: float = 1) -> Self:
        """Multiply the strengths. Powers of two are exact, so different search paths give equal keys."""
        return replace(
            self, ridge=ridge * self.ridge, pull=pull * self.pull, sharpness=sharpness * self.sharpness
        )

    def configure_problem(self, problem: Problem, start: Array | None = None) -> Problem:
        gamma0 = compute_gamma0(start, self.sharpness) if start is not None and self.sharpness else np.inf
        gamma = self.pull / self.ridge / compute_prior_eigenvalue(problem)
        return problem.replace(C=1 / self.ridge, gamma=gamma, gamma0=gamma0)

    def solve_approximately(self, problem: Problem, start: Array | None = None) -> Array:
        """Return weights for a configured problem that are accurate enough to rank candidates."""
        return solve_approximately(problem, start, FOLD_TOLERANCE, MAX_FOLD_ITERATIONS)


def compute_prior_eigenvalue(problem: Formulation) -> float:
    """Return the mean non-trivial eigenvalue of the prior Laplacian, which is n for the complete graph."""
    return float(problem.prior_graph.degrees.sum() / max(problem.n_tasks - 1, 1)) or 1.0


def compute_gamma0(W: Array, sharpness: float) -> float:
    """Return the γ0 at which the mean of ‖w_i − w_j‖²/(2γ0) is `sharpness`; infinity for equal tasks."""
    variance = float(np.var(W, axis=0).sum())
    return variance / sharpness if variance > 1e-12 * (1 + np.mean(W**2)) else np.inf
