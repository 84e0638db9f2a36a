"""The estimators at given settings."""

from dataclasses import dataclass, replace

import numpy as np

from .._utils.validation import validate_boolean, validate_float
from ..modeling.terms.ordinal import Ordinal
from ..optimization.solve import solve
from .base import Estimator, FitInputs
from .fitted_model import FittedModel, assemble_model
from .members import Member
from .outputs import Classifier, Regressor
from .preprocessing.training_data import TrainingData
from .preprocessing.transform import Terms
from .tuning.hyperparameters import MetricConfig, compute_gamma0, compute_prior_eigenvalue
from .tuning.transforms import create_transform_factory


@dataclass(eq=False, repr=False, kw_only=True)
class FixedEstimator(Estimator):
    C: float = 1.0
    gamma: float | str = "scale"
    gamma0: float | str = "scale"
    metric: str = "standard"
    scale_tasks: bool | None = None

    def _fit_model(self, data: TrainingData, terms: Terms, inputs: FitInputs) -> FittedModel:
        scale_tasks = self.task_column is None if self.scale_tasks is None else self.scale_tasks
        config = MetricConfig(self.metric, validate_boolean("scale_tasks", scale_tasks))
        factory = create_transform_factory(data, terms["loss"])
        data = factory.data
        transform = factory.build_feasible_transform(config, terms, validate_float("C", self.C))
        problem = transform.build_problem(data, terms, C=self.C, gamma0=np.inf)
        gamma = 3 / compute_prior_eigenvalue(problem) if self.gamma == "scale" else self.gamma
        gamma0 = self.gamma0
        if gamma0 == "scale":
            start = solve(problem.replace(gamma=gamma, constraints=(), penalties=())).weights
            gamma0 = compute_gamma0(start, np.sqrt(problem.n_tasks) / 2)
        problem = problem.replace(gamma=gamma, gamma0=gamma0)
        if problem.loss.categorical and self._has_free_parameters():
            problem = problem.replace(loss=Ordinal())
        solution = solve(problem, self.backend, tol=self.tol, max_iter=self.max_iter)
        if problem.loss == Ordinal():  # The weights are also optimal with the thresholds fixed.
            terms["loss"] = solution.loss
            solution = replace(solution, formulation=problem.replace(loss=solution.loss))
        params = {name: getattr(problem, name) for name in ("C", "gamma", "gamma0")}
        members = [Member(1.0, params, transform, solution)]
        return assemble_model(inputs.schema, data, terms, members, shared=factory.shared)


class MRMTLRegressor(FixedEstimator, Regressor):
    """A linear regression for each task, and the graph that relates them, at given settings.

    Features and target are standardised, so the settings mean the same in any units.

    Args:
        task_column: the name or position of the column of X that holds each row's task. None takes
            each column of a 2-D y as a task, with NaN for an unobserved cell.
        shared_columns: names or positions of columns that have one coefficient for all tasks. The levels of
            a category are shrunk, as a crossed or nested factor.
        loss: a regression loss, by name or instance. "auto" is "squared", or "poisson" with an exposure.
        C, gamma, gamma0: as in `Problem`. "scale" gives a moderate pull and a moderately sparse graph.
        prior: the prior graph, as in `Problem`.
        constraints, penalties: as in `Problem`. Those on W apply to `coef_`, in the user's units.
        fit_intercept: whether each task has an intercept.
        metric: "standard" is the paper's model. "diagonal", "shrunk" and "full" centre on a pooled fit
            and compare tasks by an estimated covariance between them; "pooled" takes that to be zero.
        scale_tasks: whether each task's target is measured in its own units. None means only if
            `task_column` is None.
        missing: "error", or "impute" to fill in a missing feature with its mean in training.
        offset_column: a column that is added to each row's score, with no coefficient.
        exposure_column: for counts, a column that multiplies each row's mean, such as its time at risk.
        unknown_task: "error", or "population" to predict for unseen tasks with the mean of all tasks.
        backend, tol, max_iter: as in `solve`.

    Attributes:
        tasks_: the sorted labels.
        coef_, intercept_: (tasks, features) and (tasks,), in the user's units.
        coef_names_: the columns of `coef_`, with one for each indicator of a text or category column.
        population_coef_, population_intercept_: their means over the fitted tasks.
        edges_, certificate_, problem_, solution_: the graph, and the problem that was solved.
        members_: the fits whose coefficients are averaged, with their weights. Here there is one.
        scaling_: the map from the problem's weights to the coefficients.
        model_: the immutable `FittedModel`, of which the other attributes are read-only views.
    """


class MRMTLClassifier(FixedEstimator, Classifier):
    """A linear classifier for each task, and the graph that relates them, at given settings.

    The arguments and attributes are those of `MRMTLRegressor`, with `classes_`; "auto" is the logistic
    loss for two classes and "multinomial" for more. "ordinal" fits one score and shared `thresholds_`. Any
    other loss sets each class against the rest. With a score for each class, all share one graph, and `coef_`
    and `intercept_` gain a first axis over the classes.
    """
