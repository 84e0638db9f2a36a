"""Plots of a fit. Each function draws on `ax`, or on a new figure, and returns the axes."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("plots need Matplotlib: pip install 'mrmtl_cvx[plot]'") from error

from .diagnostics import convergence, path, tuning_surface
from .panels import overview
from .similarity import similarity_map
from .terms import coefficients
from .weights import distance_grid, principal_components, task_graph

__all__ = [
    "coefficients",
    "convergence",
    "distance_grid",
    "overview",
    "path",
    "principal_components",
    "similarity_map",
    "task_graph",
    "tuning_surface",
]
