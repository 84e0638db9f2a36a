"""Fit new tasks against a fitted model, which does not change.

This is the paper's alternation over each new task's weights and edges alone. Its prior links it to every
fitted task with the prior's mean edge weight. The fitted tasks may be similar by chance, so a new task gets a
wider prior if its rows clearly favour one. New tasks are independent, and are solved as one problem.
"""

from dataclasses import dataclass, replace

import numpy as np

from .._utils.validation import Array, to_dense
from ..modeling import Problem
from ..modeling.terms.losses import Loss
from ..optimization.solution import Solution
from ..optimization.solve import solve
from ..optimization.starts import solve_approximately
from .members import Member
from .preprocessing.scaler import scale_matrix
from .preprocessing.training_data import TrainingData
from .preprocessing.transform import CoefficientTransform, Terms, get_weight_terms, multiply_bases
from .tuning.hyperparameters import compute_prior_eigenvalue
from .tuning.targets import compute_error_cost, compute_information, get_family

MAX_ITERATIONS = 200
TOLERANCE = 1e-6
MAX_EDGES_PER_BATCH = 5_000_000  # Between new and fitted tasks; each takes several floats.
# Standardized variances that are added to all slopes together and to the intercept, the widest first.
PRIOR_WIDENINGS = ((1e4, 1e8), (1.0, 10.0), (0.0, 1e8), (0.0, 10.0))
WIDENING_THRESHOLD = 2 * np.log(30)  # The prior odds against each wider prior, as a deviance.
NOISE_PRIOR_DOF = 5  # The weight, in rows, of the fitted tasks' noise in that of a new task.


@dataclass(frozen=True, eq=False, repr=False)
class TaskPrior:
    """The pooled quantities of a member that new tasks are fitted against.

    Attributes:
        transform: that of one typical task.
        origin_projection: the projection on the directions in which the tasks' origins differ, or None.
        error_cost: the typical weighted loss of one standard deviation if tasks have separate units, or None.
        weight_means, weight_slopes: the regression of each column of the member's weights on the same
            function of the final coefficients, which locates the fitted tasks without storing those weights.
        multipliers: each fitted task's prior degree minus its learned degree.
    """

    transform: CoefficientTransform
    origin_projection: Array | None
    error_cost: float | None
    weight_means: Array
    weight_slopes: Array
    multipliers: Array

    def convert_to_weights(self, B: Array) -> Array:
        """Map standardized coefficients to centred weights, up to a factor per column."""
        B = B - B.mean(axis=1, keepdims=True)
        if self.transform.units.intercept and (self.origin_projection is not None or self.error_cost):
            B[..., -1] = 0  # Intercepts at separate origins are not comparable.
        bases = self.transform.basis
        return np.hstack(
            multiply_bases(np.hstack(B), 1 / bases if bases.ndim == 2 else np.linalg.pinv(bases))
        )


def build_task_prior(member: Member, B: Array) -> TaskPrior:
    """Summarize a member, given the final standardized coefficients B of its tasks."""
    transform = member.get_transform()
    problem = member.solution.formulation
    shift, scale, precision = np.median(
        [transform.shift, transform.scale, transform.precision], 1, keepdims=True
    )
    centre = transform.centre + (0 if transform.task_centres is None else transform.task_centres.mean(axis=1))
    origin = projection = error_cost = None
    if transform.origins is not None:
        origin = transform.origins.mean(axis=0, keepdims=True)
        projection = np.linalg.pinv(transform.origins - origin, TOLERANCE) @ (transform.origins - origin)
    if np.ptp(transform.shift) or np.ptp(transform.scale):
        costs = compute_error_cost(problem.loss, transform.shift, transform.scale)
        error_cost = float(np.median(transform.precision * costs))
    typical = CoefficientTransform(
        transform.units, centre, transform.basis, shift, scale, precision, None, origin
    )
    V = member.solution.weights
    multipliers = problem.prior_graph.degrees - member.solution.graph.degrees
    prior = TaskPrior(typical, projection, error_cost, V.mean(axis=0), np.zeros(V.shape[1]), multipliers)
    if not problem.is_coupled:
        return prior
    proxy = prior.convert_to_weights(B)
    return replace(prior, weight_slopes=np.vecdot(proxy, V, axis=0) / ((proxy**2).sum(axis=0) + 1e-300))


def fit_new_tasks(
    member: Member, prior: TaskPrior, B: Array, data: TrainingData, terms: Terms, expected: Array
) -> Array:
    """Return the coefficients that a member gives the tasks of `data`, in the user's units.

    Args:
        B: the standardized coefficients of the fitted tasks.
        terms: the loss and the terms on W, which apply to each new task separately.
        expected: the standardized deviation of each new task that its task features predict.
    """
    transform = _build_transform(prior, data, terms["loss"])
    if member.params.get("task_features"):
        transform = replace(transform, task_centres=expected / transform.scale[:, None])
    neighbours = prior.weight_means + prior.weight_slopes * prior.convert_to_weights(B)
    couples_tasks = any(0 in term.coupled_axes for term in get_weight_terms(terms))
    batch_size = 1 if couples_tasks else 1 + MAX_EDGES_PER_BATCH // len(neighbours)
    batch_numbers = np.arange(len(data.tasks)) // batch_size
    batches = []
    for number in range(batch_numbers[-1] + 1):
        mask = batch_numbers == number
        batches.append(
            _fit_batch(
                member, prior, neighbours, transform.select_tasks(mask), data.select_tasks(mask), terms
            )
        )
    return np.concatenate(batches, axis=1)


def _build_transform(prior: TaskPrior, data: TrainingData, loss: Loss) -> CoefficientTransform:
    """Return the typical transform, with each task's origin and units where the fitted tasks have theirs."""
    transform = prior.transform.select_tasks(np.zeros(len(data.tasks), dtype=int))
    transform = replace(transform, task_centres=np.zeros((len(data.Y), len(data.tasks), data.Z.shape[1])))
    if prior.error_cost:
        shift = data.average_by_task(data.Y[0]) * data.scaler.intercept
        squares = data.sum_by_task((data.Y[0] - shift[data.index]) ** 2)
        scale = np.sqrt((squares + transform.scale**2) / np.maximum(data.task_weights, 1))
        precision = prior.error_cost / compute_error_cost(loss, shift, scale)
        transform = replace(transform, shift=shift, scale=scale, precision=precision)
    if transform.origins is not None:
        displacements = (data.average_rows_by_task(data.Z) - transform.origins) @ prior.origin_projection
        transform = replace(transform, origins=transform.origins + displacements)
    return transform


def _fit_batch(
    member: Member,
    prior: TaskPrior,
    neighbours: Array,
    transform: CoefficientTransform,
    data: TrainingData,
    terms: Terms,
) -> Array:
    problem = member.solution.formulation
    degree = compute_prior_eigenvalue(problem)
    V = transform.zero_weights
    edges = np.full((len(V), len(neighbours)), degree / len(neighbours))
    for _ in range(MAX_ITERATIONS):
        # ‖v‖² + γ Σ s_j ‖v − v_j‖² is a ridge penalty around a weighted mean of the neighbours.
        ridges = 1 + problem.gamma * edges.sum(axis=1, keepdims=True)
        means = problem.gamma * edges @ neighbours / ridges
        centres = transform.task_centres + multiply_bases(means, transform.basis)
        local = replace(transform, task_centres=centres, basis_factors=1 / np.sqrt(ridges[:, 0]))
        if not problem.gamma or problem.gamma0 == np.inf:
            break
        previous = V
        V = means + solve_approximately(
            _build_problem(local, data, terms, problem.C), tol=TOLERANCE / 100
        ) / np.sqrt(ridges)
        if (np.linalg.norm(V - previous, axis=1) <= TOLERANCE * np.linalg.norm(V, axis=1)).all():
            break
        distances = (V**2).sum(axis=1)[:, None] - 2 * V @ neighbours.T + (neighbours**2).sum(axis=1)
        edges = _solve_edges(
            degree / len(neighbours) + prior.multipliers / 2 - distances / (2 * problem.gamma0), degree
        )
    solution = _solve_tasks(local, data, terms, problem.C)
    coefficients = local.compute_coefficients(solution.weights, get_weight_terms(terms))
    typical = replace(local, basis=local.basis / np.sqrt(1 + problem.gamma * degree), basis_factors=None)
    return _select_priors(coefficients, solution, typical, data, terms)


def _build_problem(transform: CoefficientTransform, data: TrainingData, terms: Terms, C: float) -> Problem:
    return transform.build_problem(data, terms, C=C, gamma=0.0, gamma0=np.inf)


def _solve_tasks(transform: CoefficientTransform, data: TrainingData, terms: Terms, C: float) -> Solution:
    return solve(_build_problem(transform, data, terms, C), n_starts=1)


def _solve_edges(base: Array, degree: float) -> Array:
    """Return the L-step's max(base + u/2, 0), where each row's u solves u + Σ edges = degree.

    That function is convex and piecewise linear, so Newton's method from above ends at its root.
    """
    is_active = np.ones(base.shape, dtype=bool)
    while True:
        u = (degree - (base * is_active).sum(axis=1)) / (1 + is_active.sum(axis=1) / 2)
        edges = np.maximum(base + u[:, None] / 2, 0)
        if edges[is_active].all():
            return edges
        is_active &= edges > 0


def _select_priors(
    coefficients: Array, solution: Solution, transform: CoefficientTransform, data: TrainingData, terms: Terms
) -> Array:
    """Return each task's coefficients under the prior with the highest marginal likelihood (Laplace)."""
    C = solution.problem.C
    transforms = [
        _widen_prior(transform, C * slopes / data.Z.shape[1], C * level) for slopes, level in PRIOR_WIDENINGS
    ]
    widest = _solve_tasks(transforms[0], data, terms, C)
    min_deviances = _compute_deviances(widest)
    noise = np.ones(len(data.tasks))
    if not terms["loss"].categorical:  # A noisy task must not be classified as an outlying one.
        dof = np.maximum(data.task_weights - transform.centre.size, 0)
        noise = np.maximum((min_deviances + NOISE_PRIOR_DOF) / (dof + NOISE_PRIOR_DOF), 1)
    suspects = np.flatnonzero((_compute_costs(solution) - min_deviances) / noise >= WIDENING_THRESHOLD)
    if not len(suspects):
        return coefficients
    solutions = [solution, widest, *(_solve_tasks(item, data, terms, C) for item in transforms[1:])]
    scores = np.array([(_compute_costs(item) / noise)[suspects] for item in solutions])
    scores += [
        _compute_log_determinants(item.problem, item.weights, transform, suspects) for item in solutions
    ]
    scores[1:] += WIDENING_THRESHOLD
    weight_terms = get_weight_terms(terms)
    options = [
        coefficients,
        *(t.compute_coefficients(s.weights, weight_terms) for t, s in zip(transforms, solutions[1:])),
    ]
    for task, choice in zip(suspects, scores.argmin(axis=0)):
        coefficients[:, task] = options[choice][:, task]
    return coefficients


def _widen_prior(
    transform: CoefficientTransform, slope_variance: float, intercept_variance: float
) -> CoefficientTransform:
    variances = np.full(transform.centre.shape[1], slope_variance)
    variances[len(transform.units.unit) :] = intercept_variance
    if transform.basis.ndim == 2:
        return replace(transform, basis=np.sqrt(transform.basis**2 + variances))
    roots = [np.linalg.qr(np.r_[basis.T, np.diag(np.sqrt(variances))]).R.T for basis in transform.basis]
    return replace(transform, basis=np.array(roots))


def _compute_deviances(solution: Solution) -> Array:
    """Return each task's −2 log likelihood, up to a constant."""
    problem = solution.problem
    deviances = problem.loss.deviance(problem.y, problem.scores(solution.weights))
    return problem.data.sum_by_task(problem.sample_weight * deviances) / (2 if problem.loss.has_link else 1)


def _compute_costs(solution: Solution) -> Array:
    """Return each task's −2 log posterior, up to a constant."""
    return _compute_deviances(solution) + (solution.weights**2).sum(axis=1) / solution.problem.C


def _compute_log_determinants(
    problem: Problem, V: Array, transform: CoefficientTransform, tasks: Array
) -> list[float]:
    """Return log det(I + C XᵀHX) for each of `tasks`, with H the rows' Fisher information."""
    family = get_family(problem.loss)
    weight = problem.C * problem.sample_weight * compute_information(family, problem.scores(V))
    if family.least_squares:  # Per unit of the target, under any loss.
        costs = compute_error_cost(problem.loss, transform.shift, transform.scale) / transform.scale**2
        weight = 2 * weight * costs[problem.data.index]
    X = scale_matrix(problem.X, np.sqrt(weight / 2)[:, None])
    results = []
    for task in tasks:
        block = X[np.flatnonzero(problem.data.index == task)]
        gram = to_dense(block @ block.T if block.shape[0] < block.shape[1] else block.T @ block)
        results.append(float(np.log1p(np.maximum(np.linalg.eigvalsh(gram), 0)).sum()))
    return results
