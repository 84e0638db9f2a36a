"""Fit candidates on one set of rows: all of them, or a fold."""

from copy import replace

import numpy as np

from ..._utils.validation import Array
from ...modeling import Problem
from ..preprocessing.training_data import TrainingData
from ..preprocessing.transform import CoefficientTransform, Terms, drop_graph_terms
from .hyperparameters import Hyperparameters, MetricConfig
from .smoothing import smooth_problem
from .transforms import MixedModelFactory, TransformFactory

PENALIZED_C = 2.0  # That of the mixed model. With C free, a search could cancel the user's penalty.


class CandidateFitter:
    """Builds and approximately solves the problem of each candidate.

    Args:
        strength: the ridge and pull of the RegMTL fit from which a learned graph starts.

    Attributes:
        graph_weights: for a wide table, the weights under each learned graph, which are costly to refit.
    """

    def __init__(self, factory: TransformFactory, terms: Terms, strength: float) -> None:
        self.factory = factory
        self.data = factory.data
        self.terms = terms
        self.strength = strength
        self.graph_weights: dict[Hyperparameters, Array] = {}
        self._transforms: dict[MetricConfig, CoefficientTransform] = {}
        self._graph_starts: dict[MetricConfig, Array] = {}
        # Each copies the rows, so only the members' problems and the latest surrogate are kept.
        self._problems: dict[tuple[MetricConfig, bool], tuple[CoefficientTransform, Problem]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_problems": {}}

    def create_fold(self, weight: Array) -> CandidateFitter:
        """Return the fitter of the same rows and terms under the row weights `weight`."""
        return CandidateFitter(self.factory.create_fold(weight), self.terms, self.strength)

    @property
    def has_terms(self) -> bool:
        """Whether the user gave a prior graph, a constraint or a penalty."""
        return bool(self.terms["prior"] is not None or self.terms["constraints"] or self.terms["penalties"])

    def get_transform(self, config: MetricConfig) -> CoefficientTransform:
        if config not in self._transforms:
            self._transforms[config] = self.factory.build_feasible_transform(config, self.terms, PENALIZED_C)
        return self._transforms[config]

    def build_problem(
        self, candidate: Hyperparameters, surrogate: bool = False
    ) -> tuple[CoefficientTransform, Problem, Array | None]:
        """Return a candidate's transform, problem and initial weights.

        A `surrogate` problem may have compressed rows and a smoothed loss.
        """
        config = candidate.config
        transform = self.get_transform(config)
        start = (
            self._get_graph_start(config) if candidate.sharpness else self.factory.get_initial_weights(config)
        )
        terms = self.terms
        if config.task_features == "graph" and self.factory.features:
            terms = {**terms, "prior": self.factory.features.prior}
        factor = self._get_basis_shrinkage(candidate)
        if factor != 1:
            transform = replace(transform, basis=transform.basis / np.sqrt(factor))
            candidate = candidate.scale_strengths(1 / factor, 1 / factor)
            start = None if start is None else start * np.sqrt(factor)
        cached_transform, problem = self._problems.get((config, surrogate), (None, None))
        if problem is None or cached_transform is not transform:
            if surrogate:
                self._problems.clear()
                problem = _build_surrogate_problem(transform, self.data, terms)
            else:
                problem = transform.build_problem(self.data, terms)
            self._problems[config, surrogate] = transform, problem
        return transform, candidate.configure_problem(problem, start), start

    def estimate_coefficients(self, candidate: Hyperparameters, pilot_mask: Array | None = None) -> Array:
        """Return standardized coefficients that are accurate enough to rank candidates.

        A graph is learned among the tasks in `pilot_mask`, by default all.
        """
        config = candidate.config
        factory = self.factory
        transform = self.get_transform(config)
        if config.metric == "pooled" and not self.data.is_wide:  # The centre is the pooled fit.
            return transform.compute_standardized_coefficients(transform.zero_weights)
        if candidate.sharpness and pilot_mask is not None and config.task_features != "graph":
            return transform.compute_standardized_coefficients(self._fit_pilot(candidate, pilot_mask))
        is_complete_graph = candidate.is_ridge and not (self.has_terms or config.task_features == "graph")
        if (
            is_complete_graph
            # Reweighting clips the scores, so a member that started at its result could overflow a log link.
            and (factory.parent or self.terms["loss"].least_squares or self.terms["loss"].categorical)
            and isinstance(factory, MixedModelFactory)
            and (factory.is_likelihood_exact or factory.joins_classes)
        ):
            V = factory.solve_complete_graph(candidate, transform)
        else:
            transform, problem, start = self.build_problem(candidate, surrogate=True)
            V = self.graph_weights.get(candidate)
            if V is None:
                V = candidate.solve_approximately(problem, start)
        if self.data.is_wide and candidate.sharpness:
            self.graph_weights[candidate] = V
        if candidate == Hyperparameters(config, self.strength, self.strength):
            self._graph_starts[config] = V / np.sqrt(self._get_basis_shrinkage(candidate))
        return transform.compute_standardized_coefficients(V)

    def _fit_pilot(self, candidate: Hyperparameters, mask: Array) -> Array:
        """Learn a graph among the tasks in `mask`. The others keep their RegMTL weights."""
        V = self._get_graph_start(candidate.config).copy()
        transform = self.get_transform(candidate.config).select_tasks(mask)
        problem = _build_surrogate_problem(transform, self.data.select_tasks(mask), self.terms)
        candidate = candidate.scale_strengths(sharpness=float(mask.mean()))  # Proportional to the task count.
        V[mask] = candidate.solve_approximately(candidate.configure_problem(problem, V[mask]), V[mask])
        return V

    def _get_basis_shrinkage(self, candidate: Hyperparameters) -> float:
        """Return the part of the ridge that moves into the basis, since a penalty on W fixes C."""
        return candidate.ridge * PENALIZED_C if drop_graph_terms(self.terms)["penalties"] else 1.0

    def _get_graph_start(self, config: MetricConfig) -> Array:
        if config not in self._graph_starts:
            self.estimate_coefficients(Hyperparameters(config, self.strength, self.strength))
        return self._graph_starts[config]


def _build_surrogate_problem(transform: CoefficientTransform, data: TrainingData, terms: Terms) -> Problem:
    problem = transform.build_problem(data.compressed if terms["loss"].least_squares else data, terms)
    return smooth_problem(problem, transform.precision)
