"""The paper's section 4.1: twenty tasks on two curves, and its figures 1 and 2."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import norm
from scipy.spatial.distance import pdist

from ... import plot
from ..._utils.validation import Array
from ...datasets import make_curves
from ...estimators import MRMTLRegressorCV
from ...metrics import nmse
from ...modeling.data import compute_row_products
from ...modeling.terms.losses import Squared
from ..tuning import prepare_folds, tune_method
from .runs import ESTIMATOR, ESTIMATOR_CLAIM, PAPER_METHODS, Errors, format_claim, repeat_experiment

from matplotlib.artist import getp, setp  # isort: skip
from matplotlib.figure import Figure  # isort: skip (after `plot`, whose ImportError names the extra)

REFERENCE = "ground truth"
RECOVERY_THRESHOLD = 0.1  # The relative error up to which the pairwise distances count as recovered.


@dataclass(frozen=True)
class SyntheticResults:
    """The results of each method and of the true weights.

    Attributes:
        weights: for each training size, the first repeat's W by method.
        errors: the test nMSE.
        distance_errors: the relative error of the squared distances between tasks.
    """

    weights: dict[int, dict[str, Array]]
    errors: Errors
    distance_errors: Errors

    def format_report(self) -> str:
        """Return a Markdown report of the errors, and of which of the paper's claims hold."""
        errors = self.errors
        smallest = min(errors.runs)
        largest = max(errors.runs)
        trend = {}
        if smallest < largest:
            _, first_gain = errors.compare_with_baselines("MRMTL", smallest)
            _, last_gain = errors.compare_with_baselines("MRMTL", largest)
            evidence = f"{first_gain:+.1%}, against {last_gain:+.1%} at {largest}"
            trend[smallest] = first_gain > max(last_gain, 0), evidence
        recovery = {}
        for size in sorted(errors.runs.keys() & {30, 40, 50}):
            error = self.distance_errors.compute_mean("MRMTL", size)
            recovery[size] = error <= RECOVERY_THRESHOLD, f"{error:.1%} off"
        claims = [
            errors.check_lowest_error("MRMTL", "MRMTL as written always has the lowest test error"),
            format_claim("Its lead over the best baseline is larger with fewer rows", trend),
            format_claim(
                f"It recovers the true distances from 30, 40 and 50 rows (to {RECOVERY_THRESHOLD:.0%})",
                recovery,
            ),
            errors.check_lowest_error(ESTIMATOR, ESTIMATOR_CLAIM),
        ]
        error_table = errors.format_table(
            f"Mean per-task test nMSE ± standard deviation over {len(errors.runs[smallest])} draws. "
            f"The true weights score {errors.compute_mean(REFERENCE, smallest):.3f}."
        )
        distance_table = self.distance_errors.format_table(
            "Relative error of the squared distances between tasks, which figure 2 shows."
        )
        return "\n\n".join([error_table, distance_table, "\n".join(claims)])

    def plot_weights(self) -> Figure:
        """Plot the first repeat's learned and true weights, at the size nearest to the paper's 30 rows."""
        size = min(self.weights, key=lambda size: abs(size - 30))
        figure = Figure((10, 9), layout="constrained")
        axes = figure.subplots(2, 2, subplot_kw={"projection": "3d"}).ravel()
        for ax, method in zip(axes, PAPER_METHODS):
            plot.principal_components(self.weights[size][method], self.weights[size][REFERENCE], ax)
            ax.set_title(f"{method}, test nMSE {self.errors.runs[size][0][method]:.3f}")
        for name in ("xlim", "ylim", "zlim"):
            limits = np.array([getp(ax, name) for ax in axes])
            setp(axes, name, (limits.min(), limits.max()))
        figure.suptitle(f"Learned and true weights from {size} rows per task")
        return figure

    def plot_distances(self) -> Figure:
        """Plot the first repeat's squared distances between tasks, with a row of panels for each size."""
        names = (REFERENCE, *PAPER_METHODS)
        row_count = len(self.weights)
        figure = Figure((11, 2 * row_count + 0.6), layout="constrained")
        axes = figure.subplots(row_count, len(names), squeeze=False)
        for row, (size, weights) in zip(axes, self.weights.items()):
            for ax, name in zip(row, names):
                plot.distance_grid(weights[name], ax, vmax=pdist(weights[REFERENCE], "sqeuclidean").max())
                ax.set(xticks=[], yticks=[], title=name if ax in axes[0] else "")
            row[0].set_ylabel(f"{size} rows per task", fontsize="large")
        label = "squared distance between weights"
        figure.colorbar(axes[0, 0].images[0], ax=axes, label=label, extend="max", aspect=10 * row_count)
        return figure


def reproduce_synthetic(
    sizes: Sequence[int], repeats: int = 5, seed: int = 0, n_jobs: int | None = None
) -> SyntheticResults:
    """Tune, fit and test each method on data from `make_curves`.

    Args:
        sizes: the numbers of training rows per task.
        repeats: the number of data sets at each size.
        seed: the seed of the first data set.
        n_jobs: the number of parallel runs.

    Returns:
        The weights and errors of each method.

    Raises:
        ValueError: if a size is below 5.
    """
    results = SyntheticResults({}, Errors({}), Errors({}))
    for size, runs in repeat_experiment(_fit_methods, sizes, repeats, seed, n_jobs).items():
        weights, results.errors.runs[size], results.distance_errors.runs[size] = zip(*runs)
        results.weights[size] = weights[0]
    return results


def _fit_methods(size: int, seed: int) -> tuple[dict, dict, dict]:
    """Return each method's W, test nMSE and relative error in the pairwise squared distances."""
    data = make_curves(n_rows=size, random_state=seed)
    model = MRMTLRegressorCV(-1, fit_intercept=False, random_state=seed, progress=False)
    weights = {ESTIMATOR: model.fit(np.c_[data.X, data.task], data.y).coef_, REFERENCE: data.weights}
    factory, splits = prepare_folds(
        data.X, data.y[None], data.task, Squared(), random_state=seed, intercept=False
    )
    for name, method in PAPER_METHODS.items():
        (weights[name],), _ = tune_method(method, factory, splits, whiten=False)
    true_distances = pdist(data.weights, "sqeuclidean")
    errors = {}
    distance_errors = {}
    for name, W in weights.items():
        errors[name] = nmse(data.y_test, compute_row_products(data.X_test, W, data.task_test), data.task_test)
        distance_errors[name] = norm(pdist(W, "sqeuclidean") - true_distances) / norm(true_distances)
    return weights, errors, distance_errors
