"""Manifold regularized multi-task learning: a fast solver, a CVXPY reference and certificates."""

import lazy_loader

__version__ = "0.3.0.dev0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("plot")  # So that `import *` works without Matplotlib.
