"""The estimators that tune themselves."""

from collections.abc import Iterable
from copy import replace
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.model_selection import BaseCrossValidator, GroupKFold, check_cv
from sklearn.utils.validation import check_is_fitted

from .._utils.progress import create_progress_bar
from .._utils.validation import (
    Array,
    check_rows,
    encode_labels,
    validate_array,
    validate_boolean,
    validate_float,
    validate_integer,
)
from ..model_selection import Seed
from ..optimization.dispatch import run_with_solvers
from ..optimization.interface import Options
from ..optimization.solve import solve
from .adjustments import average_tasks, clip_to_range, compute_balancing_shifts, shift_intercepts
from .base import Estimator, FitInputs
from .fitted_model import FittedModel, assemble_model
from .members import Member
from .outputs import Classifier, Regressor
from .preprocessing.columns import TableLike
from .preprocessing.labels import find_labels
from .preprocessing.schema import should_impute
from .preprocessing.task_features import TaskFeatures, encode_task_features
from .preprocessing.training_data import TrainingData
from .preprocessing.transform import Terms, drop_graph_terms, get_weight_terms
from .summary import mask_identified_terms
from .tuning.evaluator import CandidateEvaluator
from .tuning.fitter import CandidateFitter
from .tuning.folds import Splits, convert_splits, split_observations
from .tuning.hyperparameters import Hyperparameters, MetricConfig
from .tuning.loss_parameters import estimate_loss_parameters
from .tuning.search import search_candidates, should_search_starts
from .tuning.stacking import Blend, fit_stacking_weights
from .tuning.transforms import MixedModelFactory, TransformFactory, create_transform_factory
from .uncertainty.calibration import calibrate_uncertainty
from .uncertainty.model import Uncertainty

MULTISTART_THRESHOLD = 0.25  # Searching over starts for lighter members gained little, in 1.5 times the time.


@dataclass(eq=False, repr=False, kw_only=True)
class TunedEstimator(Estimator):
    task_features: pd.DataFrame | None = None
    cv: int | BaseCrossValidator | Iterable[tuple[Array, Array]] | None = 5
    random_state: Seed = 0
    n_jobs: int | None = None
    progress: bool = True

    _target_array_count = 60  # The folds and the members each hold some.
    _shares_constant_columns = True
    # As for a group splitter, metadata routing passes the groups without a request.
    __metadata_request__fit: ClassVar = {"groups": True}

    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Tune and fit a model for each task.

        Args:
            X: a frame, array or sparse matrix with the task column and the features.
            y: each row's target.
            sample_weight: each row's weight. Only the ratios of the weights matter.
            groups: a label for each row, for the splitter `cv`. If that is a number, the rows of a group are
                held out together.

        Returns:
            The estimator itself.
        """
        return self._fit_atomically(X, y, sample_weight, groups)

    def summary(self) -> pd.DataFrame:
        """Return each task's coefficients with their standard errors, beside the population's.

        Returns:
            A frame with a row for each task and term, the term `(intercept)` first, and these columns:

            - `task`, `term`; and with three or more classes, `class`;
            - `estimate`, as in `intercept_` and `coef_`, and its `standard_error`;
            - `rows`, the task's number of training rows;
            - `identified`, which is false if the task's own rows cannot determine the term, as when a feature
              is constant within the task. The estimate then rests on the other tasks;
            - `population`, the mean over tasks, and its `population_standard_error`.
        """
        check_is_fitted(self)
        self.model_.get_uncertainty()
        return self.model_.summarize_coefficients(getattr(self, "classes_", None))

    def summarize_population(self, level: float = 0.9) -> pd.DataFrame:
        """Return the effects of the features, the shared columns and the task features, over all tasks.

        They are the fixed effects of a mixed model, so unlike `population_coef_` they are not shrunk.

        Args:
            level: the probability of the intervals, between 0 and 1.

        Returns:
            A frame with the columns `term`, `estimate`, `standard_error`, `lower` and `upper`, after `class`
            if there are three or more unordered classes. A term that earlier terms determine has NaN.
        """
        check_is_fitted(self)
        if validate_float("level", level) >= 1:
            raise ValueError(f"level must be below 1, such as 0.9, not {level}")
        return self.model_.summarize_population(level, getattr(self, "classes_", None))

    @property
    def best_params_(self) -> dict[str, str | bool | float]:
        """The model and settings of the leading member."""
        return self.members_[0].params

    @property
    def uncertainty_(self) -> Uncertainty | None:
        """What `predict_interval`, `summary` and `similar` work from."""
        return self.model_.uncertainty

    def _fit_model(self, data: TrainingData, terms: Terms, inputs: FitInputs) -> FittedModel:
        weight_unit = data.mean_observation_weight
        data = data.normalize_weights()
        all_features = features = None
        if inputs.task_features is not None:
            all_features = encode_task_features(inputs.task_features, data.tasks, should_impute(self.missing))
            features = all_features.select_tasks(data.tasks)
        create_factory = partial(
            create_transform_factory, data, features=features if features and features.blocks.size else None
        )
        if self._has_free_parameters():
            terms["loss"] = estimate_loss_parameters(terms["loss"], create_factory)
        factory = create_factory(terms["loss"])
        data = factory.data
        evaluator, blend = self._run_search(factory, terms, inputs)
        members = [self._fit_member(evaluator, candidate, weight) for candidate, weight in blend.items()]
        self.cv_results_ = _tabulate_results(evaluator, blend)

        predict = partial(_predict_from_task_features, factory, terms)
        model = assemble_model(
            inputs.schema,
            data,
            terms,
            members,
            partial(predict, factory.features) if factory.features else None,
            shared=factory.shared,
        )
        fitted = model.coefficients
        described = None
        if all_features and len(all_features.tasks) > len(data.tasks):
            expected = predict(all_features, fitted)
            indices = find_labels(data.tasks, all_features.tasks)
            described = data.scaler.standardize_coefficients(expected[:, indices])
            expected = shift_intercepts(
                expected, compute_balancing_shifts(expected[:, indices], data, terms["loss"])
            )
            model = model.insert_tasks(
                np.delete(all_features.tasks, indices), np.delete(expected, indices, axis=1)
            )
        B = data.scaler.standardize_coefficients(fitted)
        identified = mask_identified_terms(data, inputs.schema)
        return model.with_uncertainty(
            *calibrate_uncertainty(evaluator, blend, inputs.rows, B, described, identified, weight_unit)
        )

    def _run_search(
        self, factory: TransformFactory, terms: Terms, inputs: FitInputs
    ) -> tuple[CandidateEvaluator, Blend]:
        # Invalid settings must fail before the search.
        validate_integer("max_iter", self.max_iter)
        options = Options(self.backend, tol=self.tol)
        if terms["constraints"] or terms["penalties"] or self.backend != "auto":
            problem = factory.build_transform(MetricConfig("standard")).build_problem(factory.data, terms)
            run_with_solvers(problem, options, lambda solvers: (solvers.weights, solvers.graph))
        fitter = CandidateFitter(factory, terms, factory.compute_initial_strength())
        with create_progress_bar(
            "tuning", None if validate_boolean("progress", self.progress) else False
        ) as bar:
            evaluator = CandidateEvaluator(
                fitter, self._build_splits(factory.data, inputs), self.n_jobs, bar.update
            )
            if not evaluator.folds:
                return evaluator, {
                    Hyperparameters(MetricConfig("diagonal"), fitter.strength, fitter.strength): 1.0
                }
            # An average would fill in the zeros, or raise the rank, that a penalty is meant to give.
            single = bool(drop_graph_terms(terms)["penalties"])
            return evaluator, fit_stacking_weights(evaluator, search_candidates(evaluator), single)

    def _fit_member(self, evaluator: CandidateEvaluator, candidate: Hyperparameters, weight: float) -> Member:
        transform, problem, start = evaluator.fitter.build_problem(candidate)
        # A start at a fold's fit would be faster, but keeps the worse graph of its fewer rows.
        solution = solve(
            problem,
            self.backend,
            tol=self.tol,
            max_iter=self.max_iter,
            start=start,
            n_starts="auto" if weight >= MULTISTART_THRESHOLD and should_search_starts(evaluator) else 1,
            progress=None if self.progress else False,
        )
        if evaluator.fitter.data.is_wide:
            evaluator.fitter.graph_weights[candidate] = solution.weights
        params = candidate.to_dict() | {name: getattr(problem, name) for name in ("C", "gamma", "gamma0")}
        return Member(weight, params, transform, solution)

    def _build_splits(self, data: TrainingData, inputs: FitInputs) -> Splits:
        cv = 5 if self.cv is None else self.cv
        row_count = len(inputs.rows.offset)
        split_arguments = {}
        if inputs.groups is not None:
            labels, index = encode_labels("groups", inputs.groups)
            if len(index) != row_count:
                raise ValueError(
                    f"groups must have a label for each of the {row_count} rows, not {len(index)}"
                )
            split_arguments["groups"] = inputs.groups
        if isinstance(cv, Integral):
            fold_count = validate_integer("cv", cv, 2)
            if inputs.groups is None:
                return split_observations(data, fold_count, self.random_state)
            cv = GroupKFold(min(fold_count, validate_integer("the number of groups", len(labels), 2)))
        return convert_splits(data, check_cv(cv).split(inputs.X, inputs.y, **split_arguments), row_count)


def _tabulate_results(evaluator: CandidateEvaluator, blend: Blend) -> dict[str, Array]:
    results = {item: (result.loss, len(evaluator.folds)) for item, result in evaluator.results.items()}
    results |= evaluator.rejected
    records = [candidate.to_dict() for candidate in results]
    return {
        **{name: np.array([record[name] for record in records]) for name in next(iter(blend)).to_dict()},
        "loss": np.array([loss for loss, _ in results.values()]),
        "weight": np.array([blend.get(candidate, 0.0) for candidate in results]),
        "folds": np.array([fold_count for _, fold_count in results.values()]),
    }


def _predict_from_task_features(
    factory: TransformFactory, terms: Terms, queries: TaskFeatures, fitted: Array
) -> Array:
    """Return the coefficients of `queries` by the mixed model's regression on task features.

    Without a mixed model, or under terms on W, each gets the mean of `fitted` over its nearest tasks.
    """
    if not factory.features:
        return average_tasks(fitted).repeat(len(queries.tasks), axis=1)
    if not isinstance(factory, MixedModelFactory) or get_weight_terms(terms):
        neighbours = factory.features.find_neighbours(queries)
        return clip_to_range(np.array([neighbours @ output for output in fitted]), fitted)
    config = MetricConfig("shrunk", task_features="mean")
    transform = factory.build_transform(config).select_tasks(np.zeros(len(queries.tasks), dtype=int))
    transform = replace(transform, task_centres=factory.compute_task_centres(config, queries))
    return transform.compute_coefficients(transform.zero_weights)


class MRMTLRegressorCV(TunedEstimator, Regressor):
    """A blend of certified `MRMTLRegressor` fits, chosen and weighted by cross-validation within tasks.

    The candidates include no sharing, full pooling and RegMTL, so the blend may hold no learned graph.
    It has the arguments and attributes of `MRMTLRegressor`, except for the settings that it tunes, and these.

    Args:
        task_features: a DataFrame of numbers and categories, indexed by task label or with the task column.
            It may list tasks that have no rows, which are then predicted from it.
        cv: the number of folds, or a scikit-learn splitter or list of splits.
        random_state: the seed of the folds. The result does not depend on `n_jobs`.
        n_jobs: how many folds joblib runs at once.
        progress: whether a search that takes over three seconds shows a progress bar on a terminal.

    Attributes:
        best_params_: the model and settings of the leading member.
        cv_results_: every candidate's settings, held-out loss and weight, as a dict of arrays. A candidate
            that is rejected early has fewer `folds`, and its loss is extrapolated from those.
    """

    def predict_interval(
        self, X: TableLike, level: float = 0.9, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Return an interval for each row's target, wider where its task has fewer rows or more noise.

        The widths are set so that the given share of held-out rows falls inside. That is an average over
        rows like the training rows, and no promise for each task. Tasks without rows have their own widths.

        Args:
            X: the rows, as for `predict`.
            level: the share of targets that should fall inside, between 0 and 1.
            sample_weight: for targets that are means or proportions, the number of observations or trials
                behind each. The default is a typical training row's.

        Returns:
            An array (rows, 2) of lower and upper bounds, both inclusive. For counts they are whole numbers.
        """
        rows = self._encode_known_rows(X)
        if validate_float("level", level) >= 1:
            raise ValueError(f"level must be below 1, such as 0.9, not {level}")
        weight = None
        if sample_weight is not None:
            weight = validate_array("sample_weight", sample_weight, rows.offset.shape)
            check_rows("sample_weight", weight, weight > 0, "positive")
        return self.model_.predict_intervals(rows, level, weight)


class MRMTLClassifierCV(TunedEstimator, Classifier):
    """`MRMTLClassifier` with its settings chosen as `MRMTLRegressorCV` chooses them.

    The arguments and attributes are those of `MRMTLRegressorCV`, with `classes_`. In `summary` and `similar`,
    the default loss gives coefficients and distances in log odds.
    """
