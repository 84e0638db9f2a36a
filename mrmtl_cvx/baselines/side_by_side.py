"""Several fits of the same tasks in one table."""

from collections.abc import Mapping

from numpy.linalg import norm

from .._utils.display import Table
from .._utils.validation import Label
from ..optimization.solution import Solution
from .methods import ClusteredFit


def side_by_side(fits: Mapping[Label, Solution | ClusteredFit]) -> Table:
    """Tabulate each fit's objective, edge count, distance from the first fit, certificate, backends and time.

    Args:
        fits: a name for each result of `solve` or of a baseline.

    Returns:
        A printable table with one row per fit.

    Raises:
        TypeError: if `fits` is not a non-empty mapping to fits.
        ValueError: if the fits differ in their tasks or number of features.
    """
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("fits must be a dict from names to fits, with at least one entry")
    first_name, first = next(iter(fits.items()))
    rows = []
    for name, fit in fits.items():
        if isinstance(fit, Solution):
            edges = f"{len(fit.edges):,}"
            status = "stationary" if fit.certificate.ok else "NOT stationary"
            backends = " / ".join(fit.backends.values())
        elif isinstance(fit, ClusteredFit):
            edges = "-"
            status = "optimal" if fit.ok else "NOT optimal"
            backends = "fast"
        else:
            raise TypeError(f"{name!r} must be a fit from solve or a baseline, not a {type(fit).__name__}")
        if _get_tasks(fit) != _get_tasks(first) or fit.weights.shape != first.weights.shape:
            raise ValueError(f"{name!r} must have the same tasks and features as {first_name!r}")
        distance = norm(fit.weights - first.weights) / (norm(first.weights) or 1)
        rows.append(
            (name, f"{fit.objective:.7g}", edges, f"{distance:.3g}", status, backends, f"{fit.seconds:.3f}")
        )
    header = ("variant", "objective", "edges", "distance", "certificate", "W / L by", "seconds")
    note = f"distance: from the weights of {first_name!r}, relative to their norm."
    return Table(f"Variants on {len(first.weights):,} tasks", header, rows, note)


def _get_tasks(fit: Solution | ClusteredFit) -> list[Label]:
    return (fit.formulation if isinstance(fit, Solution) else fit.problem).tasks.tolist()
