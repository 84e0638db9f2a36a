"""Estimate a `CoefficientTransform` for each metric: a centre, and a covariance between tasks."""

from copy import replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import scipy
from scipy.special import logit

from ..._utils.validation import Array, Matrix
from ...modeling.outputs import apply_basis
from ...modeling.terms.losses import Loss, Squared
from ...modeling.terms.multinomial import Multinomial
from ...optimization.starts import solve_approximately
from ..mixed_model.estimates import Estimate
from ..mixed_model.likelihood import Likelihood
from ..mixed_model.means import MeanModel
from ..mixed_model.model import ITERATION_COUNTS, MixedModel
from ..mixed_model.multinomial import MAX_JOINT_WIDTH, START_FRACTION, MultinomialLikelihood
from ..mixed_model.ridge import RidgePrior, fit_common_change, solve_ridge
from ..mixed_model.shared import SharedEffects
from ..preprocessing.task_features import TaskFeatures
from ..preprocessing.training_data import TrainingData
from ..preprocessing.transform import (
    CoefficientTransform,
    Terms,
    compute_scores,
    get_weight_terms,
    multiply_bases,
    subtract_origins,
)
from ..preprocessing.whitening import Whitening, fit_whitening
from .hyperparameters import DEFAULT_NOISE_EXPONENT, Hyperparameters, MetricConfig
from .likelihoods import build_likelihoods, refit_effects
from .shared_columns import SharedFit, fit_shared_columns
from .smoothing import with_derivatives
from .targets import TargetScaler, get_family

FOLD_ITERATION_COUNT = 2  # A fold starts from the estimate on all rows.
RESTART_ITERATION_COUNT = 6  # From the estimate at another noise exponent.
POOLED_ROOT_FACTOR = 1e-4  # Not zero, so that the problem keeps some degrees of freedom.
TASK_UNIT_THRESHOLD = 0.6  # The standard deviation of the tasks' log units above which they differ.
MIN_ROWS_FOR_TASK_UNITS = 3
WHITENING_THRESHOLD = 3.0  # A condition number; that of two features with a correlation of 0.8.
PROJECTION_TOLERANCE = 1e-8  # A pooled fit cannot correct a remaining constraint violation.
MIN_INTERCEPT_BASIS = 3  # Intercepts differ more than slopes do.


def create_transform_factory(
    data: TrainingData, loss: Loss, features: TaskFeatures | None = None
) -> TransformFactory:
    """Choose the covariance strategy: diagonal for a wide table, and otherwise the mixed model."""
    return (TransformFactory if data.is_wide else MixedModelFactory)(data, loss, features)


class TransformFactory:
    """Transforms with zero slopes at the centre and a diagonal covariance, which suit any number of features.

    Args:
        parent: for a fold, the factory of all rows, whose estimates warm-start the fold's.

    Attributes:
        data: the given rows, with the scores of any shared columns added to their offset.
    """

    metrics: ClassVar[tuple[str, ...]] = ("standard", "pooled", "diagonal")

    def __init__(
        self,
        data: TrainingData,
        loss: Loss,
        features: TaskFeatures | None = None,
        parent: TransformFactory | None = None,
    ) -> None:
        self._given_data = self.data = data
        self._shared_fit: SharedFit | None = None
        if data.shared:
            self._shared_fit = fit_shared_columns(data, loss, parent._shared_fit if parent else None)
            self.data = data.add_offset(self._shared_fit.effects.compute_scores(data.shared.matrix))
        self.loss = loss
        self.features = features
        self.parent = parent
        self._target_scalers: dict[bool, TargetScaler] = {}
        self._whitenings: dict[bool, Whitening] = {}
        self._estimates: dict[MetricConfig, list[Estimate]] = {}

    @property
    def shared(self) -> SharedEffects | None:
        return self._shared_fit.effects if self._shared_fit else None

    def create_fold(self, weight: Array) -> Self:
        """Return the factory of the same rows under the row weights `weight`."""
        return type(self)(replace(self._given_data, weight=weight), self.loss, self.features, self)

    def build_transform(self, config: MetricConfig) -> CoefficientTransform:
        """Return the paper's model around a common intercept, with a scale per feature unless "standard"."""
        if config.metric not in self.metrics:
            expected = f"one of {', '.join(self.metrics)} for {len(self.data.scaler.unit)} features"
            raise ValueError(f"metric must be {expected}, not {config.metric!r}")
        data = self.data
        targets = self.get_target_scaler(config.scale_tasks)
        centre = np.zeros((len(data.Y), data.Z.shape[1]))
        basis = np.ones_like(centre) if config.metric == "standard" else _compute_relevance(targets)
        if data.scaler.intercept:  # It must be able to offset many slopes together.
            basis[:, -1] = targets.separation * max(MIN_INTERCEPT_BASIS, np.sqrt(data.mean_squared_norm))
            if self.loss.binary and self.loss.has_link:
                centre[:, -1] = logit(((data.Y > 0) @ data.weight + 0.5) / (data.weight.sum() + 1))
        origins = None
        if config.whiten:
            matrix, origins = self.get_whitening(config)
            basis = matrix * basis[:, None]
        precision = targets.compute_precision()
        return CoefficientTransform(
            data.scaler, centre, basis, targets.shift, targets.scale, precision, None, origins
        )

    def build_feasible_transform(self, config: MetricConfig, terms: Terms, C: float) -> CoefficientTransform:
        """Return a transform under which every task can satisfy the terms on W."""
        return self.build_transform(config)

    def get_initial_weights(self, config: MetricConfig) -> Array | None:
        return None

    def prepare_folds(self, config: MetricConfig) -> None:
        """Compute once what each fold would ask of this factory."""

    def compute_initial_strength(self) -> float:
        """Return the ridge and the pull at which a search starts."""
        return float(f"{self.data.mean_squared_norm / 16:.2g}")

    @cached_property
    def task_costs(self) -> Array | None:
        """The loss of an error of one standard deviation per task, or None if the tasks' units agree."""
        data = self.data.winsorized if get_family(self.loss).least_squares else self.data
        targets = TargetScaler(data, self.loss, scale_tasks=True)
        units_differ = (data.tasks_share_rows and not self.loss.categorical) or np.log(
            targets.scale
        ).std() >= TASK_UNIT_THRESHOLD
        return 1 / targets.compute_precision() if units_differ else None

    @property
    def has_task_units(self) -> bool:
        """Whether the tasks' units differ, and each task has enough rows to estimate them."""
        return self.task_costs is not None and np.median(self.data.task_weights) >= MIN_ROWS_FOR_TASK_UNITS

    def get_target_scaler(self, scale_tasks: bool) -> TargetScaler:
        if scale_tasks not in self._target_scalers:
            self._target_scalers[scale_tasks] = TargetScaler(self.data, self.loss, scale_tasks)
        return self._target_scalers[scale_tasks]

    def get_whitening(self, config: MetricConfig) -> Whitening:
        """Return the coordinates of `config`. A fold keeps its parent's axes, to start from its Σ."""
        if not config.whiten:
            return Whitening(np.eye(self.data.Z.shape[1]), None)
        within_tasks = config.metric != "pooled"
        if within_tasks not in self._whitenings:
            matrix = self.parent.get_whitening(config).matrix if self.parent else None
            Z = (self.parent or self).data.winsorized_features
            self._whitenings[within_tasks] = fit_whitening(self.data, Z, within_tasks, matrix)
        return self._whitenings[within_tasks]


class MixedModelFactory(TransformFactory):
    """Transforms whose centre and full covariance come from the mixed model."""

    metrics = (*TransformFactory.metrics, "shrunk", "full")
    parent: MixedModelFactory | None
    _latest_likelihoods: tuple[tuple[bool, bool], list[Likelihood]] | None = None  # Each copies the rows.

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_latest_likelihoods": None}

    def build_transform(self, config: MetricConfig) -> CoefficientTransform:
        if config.metric not in ITERATION_COUNTS:
            return super().build_transform(config)
        targets = self.get_target_scaler(config.scale_tasks)
        estimates = self.get_estimates(config)
        matrix, origins = self.get_whitening(config)
        transform = CoefficientTransform(
            self.data.scaler,
            centre=np.array([matrix @ estimate.effects.values[0] for estimate in estimates]),
            basis=np.array([matrix @ estimate.root for estimate in estimates]),
            shift=targets.shift,
            scale=targets.scale,
            precision=targets.compute_precision(estimates[0].noise),
            origins=origins,
            basis_factors=np.max([estimate.basis_factors for estimate in estimates], axis=0),
        )
        if self.features and config.task_features == "mean":
            transform = replace(transform, task_centres=self.compute_task_centres(config, self.features))
        if not self.is_likelihood_exact:
            transform = replace(transform, centre=transform.centre + self._compute_centre_correction(config))
        return transform

    def build_feasible_transform(self, config: MetricConfig, terms: Terms, C: float) -> CoefficientTransform:
        """Move each task's centre as the terms on W move its fit.

        The mixed model ignores terms, and its Σ may be too small for a task to satisfy them. So its fit b_t
        is projected: w_t minimizes C Σ (w_t − b_t)ᵀ G (w_t − b_t) + terms, with G the mean Gram matrix.
        """
        transform = self.build_transform(config)
        if config.metric == "standard" or not get_weight_terms(terms):
            return transform
        estimates = self.get_estimates(config)
        matrix = self.get_whitening(config).matrix
        task_count = len(self.data.tasks)
        roots = np.array([matrix @ _compute_inverse_root(C * item.gram / task_count) for item in estimates])
        projection = replace(
            transform,
            centre=np.zeros_like(transform.centre),
            basis=roots,
            task_centres=np.array([estimate.coefficients for estimate in estimates]) @ matrix.T,
            origins=None,
            basis_factors=None,
        )
        zero_rows = replace(
            self.data,
            Z=np.zeros((task_count, len(matrix))),
            Y=np.zeros((len(roots), task_count)),
            index=np.arange(task_count),
            weight=np.ones(task_count),
            offset=np.zeros(task_count),
            shared=None,
        )
        weight_terms = Terms(
            loss=Squared(),
            prior=None,
            constraints=[term for term in terms["constraints"] if term.on == "W"],
            penalties=[term for term in terms["penalties"] if term.on == "W"],
        )
        problem = projection.build_problem(zero_rows, weight_terms, gamma=0.0, gamma0=np.inf)
        moves = multiply_bases(solve_approximately(problem, tol=PROJECTION_TOLERANCE), roots)
        return replace(
            transform, task_centres=moves + (0 if transform.task_centres is None else transform.task_centres)
        )

    def get_initial_weights(self, config: MetricConfig) -> Array | None:
        """Return the V at which the transform gives its mixed model's fit."""
        if config.metric in ("standard", "pooled"):
            return None
        return np.hstack([estimate.weights for estimate in self.get_estimates(config)])

    def prepare_folds(self, config: MetricConfig) -> None:
        self.get_whitening(config)
        if config.metric not in ("standard", "pooled"):
            self.get_estimates(config._replace(metric="diagonal"))

    def compute_initial_strength(self) -> float:
        """Return 1/2, which gives the mixed model, raised as far as its Σ is uncertain."""
        evidence = np.mean([estimate.evidence for estimate in self.get_estimates(MetricConfig("diagonal"))])
        # Reweighting underestimates Σ for classes.
        base = 0.3 if self.loss.categorical else 0.5
        if self.data.Z.shape[1] == 1:  # Only the largest of several estimated variances are too large.
            return base
        return float(np.round(base * (1 + 4 / np.sqrt(abs(evidence) + 4)), 2))

    def compute_task_centres(self, config: MetricConfig, features: TaskFeatures) -> Array:
        """Return what `features` add to the centre, as (outputs, tasks, columns)."""
        matrix = self.get_whitening(config).matrix
        return np.array(
            [features.basis @ item.effects.values[1:] @ matrix.T for item in self.get_estimates(config)]
        )

    def get_estimates(self, config: MetricConfig) -> list[Estimate]:
        """Return the fitted mixed model of each output. Richer metrics start from simpler ones."""
        if config.task_features == "graph":
            config = config._replace(task_features="")
        if config in self._estimates:
            return self._estimates[config]
        models = self.get_models(config)
        iteration_count = ITERATION_COUNTS[config.metric]
        default_config = config._replace(own_noise=DEFAULT_NOISE_EXPONENT)
        if config.metric in ("shrunk", "full"):
            starts = self.get_estimates(config._replace(metric="diagonal"))
        elif config.metric == "diagonal" and self.parent:
            starts = self.parent.get_estimates(config)
            iteration_count = FOLD_ITERATION_COUNT
        elif config.metric == "diagonal" and default_config in self._estimates:
            starts = self._estimates[default_config]
            iteration_count = RESTART_ITERATION_COUNT
        else:
            separation = self.get_target_scaler(config.scale_tasks).separation
            root_factor = POOLED_ROOT_FACTOR if config.metric == "pooled" else 1
            starts = [model.initialize_estimate(separation, root_factor) for model in models]
        self._estimates[config] = [
            model.fit(config.metric, start, iteration_count) for model, start in zip(models, starts)
        ]
        return self._estimates[config]

    def get_models(self, config: MetricConfig) -> list[MixedModel]:
        features = self.features if config.task_features == "mean" else None
        return [
            MixedModel(likelihood, MeanModel(likelihood, features), config.own_noise)
            for likelihood in self._get_likelihoods(config)
        ]

    def solve_complete_graph(self, candidate: Hyperparameters, transform: CoefficientTransform) -> Array:
        """Return the V of a candidate without terms or a learned graph, if `is_likelihood_exact`."""
        config = candidate.config
        inverse = np.linalg.inv(self.get_whitening(config).matrix)
        noise = self.get_target_scaler(config.scale_tasks).compute_precision() / transform.precision
        factors = np.ones(len(noise)) if transform.basis_factors is None else transform.basis_factors
        task_centres = 0 if transform.task_centres is None else transform.task_centres
        centres = (transform.centre[:, None] + task_centres) @ inverse.T
        starts = self._estimates.get(config) or self._estimates.get(config._replace(metric="diagonal"))
        if self.joins_classes:
            root = scipy.linalg.block_diag(*(apply_basis(inverse, basis) for basis in transform.basis))
            start = (
                START_FRACTION * np.hstack([estimate.coefficients for estimate in starts]) if starts else None
            )
            joint = MultinomialLikelihood(self._get_likelihoods(config))
            prior = RidgePrior(np.hstack(centres), root, factors)
            return solve_ridge(joint, noise, prior, candidate.ridge, candidate.pull, start)
        blocks = []
        for output, likelihood in enumerate(self._get_likelihoods(config)):
            prior = RidgePrior(centres[output], apply_basis(inverse, transform.basis[output]), factors)
            start = starts[output].coefficients if starts else None
            blocks.append(solve_ridge(likelihood, noise, prior, candidate.ridge, candidate.pull, start))
        return np.hstack(blocks)

    @property
    def needs_whitening(self) -> bool:
        """Whether the features are so ill-conditioned within tasks that whitening changes the model."""
        matrix = self.get_whitening(MetricConfig("diagonal", whiten=True)).matrix
        return bool(np.linalg.cond(matrix) > WHITENING_THRESHOLD)

    @cached_property
    def is_likelihood_exact(self) -> bool:
        """Whether the mixed model's likelihood is the user's loss."""
        return get_family(self.loss) == with_derivatives(self.loss)

    @property
    def joins_classes(self) -> bool:
        """Whether a `MultinomialLikelihood` serves in place of a `Problem`."""
        return (
            isinstance(self.loss, Multinomial) and len(self.data.Y) * self.data.Z.shape[1] <= MAX_JOINT_WIDTH
        )

    def _get_likelihoods(self, config: MetricConfig) -> list[Likelihood]:
        key = config.scale_tasks, config.whiten
        if config.metric == "pooled":
            return self._build_likelihoods(config)
        if self._latest_likelihoods is None or self._latest_likelihoods[0] != key:
            self._latest_likelihoods = key, self._build_likelihoods(config)
        return self._latest_likelihoods[1]

    def _build_likelihoods(self, config: MetricConfig) -> list[Likelihood]:
        targets = self.get_target_scaler(config.scale_tasks)
        data = self.data.compressed if self.loss.least_squares else self.data
        Z = self._whiten_features(data, config)
        return build_likelihoods(targets, data, Z, self.data.sample_sizes, config.metric == "pooled")

    def _whiten_features(self, data: TrainingData, config: MetricConfig) -> Matrix:
        matrix, origins = self.get_whitening(config)
        return subtract_origins(data, origins) @ matrix if config.whiten else data.Z

    def _compute_centre_correction(self, config: MetricConfig) -> Array:
        """Return how far the user's loss moves the centre from that of the mixed model."""
        estimates = self.get_estimates(config)
        coefficients = np.array([estimate.coefficients for estimate in estimates])
        variances = np.array([estimate.effects.prior_variances[0] for estimate in estimates])
        if self.joins_classes:
            joint = MultinomialLikelihood(self._get_likelihoods(config))
            correction = fit_common_change(joint, np.hstack(coefficients), variances.ravel())
        else:
            Z = self._whiten_features(self.data, config)
            scores = compute_scores(Z, coefficients, self.data.index % coefficients.shape[1])
            targets = self.get_target_scaler(config.scale_tasks)
            correction = refit_effects(targets, self.data, Z, scores, variances, estimates[0].noise)
        return correction.reshape(variances.shape) @ self.get_whitening(config).matrix.T


def _compute_relevance(targets: TargetScaler) -> Array:
    """Return a scale per output and feature that grows with the feature's marginal effect on the target."""
    data = targets.data
    Y = (data.Y - targets.family.least_squares * data.offset - targets.shift[data.index]) / targets.scale[
        data.index
    ]
    Y = Y - (Y @ data.row_fractions)[:, None]
    Y /= np.sqrt(Y**2 @ data.row_fractions + 1e-300)[:, None]
    squares = np.maximum(data.weight @ data.Z**2 - (data.weight @ data.Z) ** 2 / data.weight.sum(), 0) + 3
    basis = np.abs((Y * data.weight) @ data.Z) / squares + 0.5 / np.sqrt(squares)
    return basis * np.sqrt(squares.sum() / (basis**2 @ squares))[:, None]


def _compute_inverse_root(gram: Array) -> Array:
    """Return R with R Rᵀ = gram⁻¹, regularized in directions that the rows do not observe."""
    values, vectors = np.linalg.eigh(gram)
    return vectors / np.sqrt(np.maximum(values, 1e-10 * values[-1] + 1e-10))
