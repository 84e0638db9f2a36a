"""The W-step and its certificate in decimal arithmetic, for small problems that defeat float64."""

from .certificate import certify_in_extended_precision
from .solver import ExtendedSolver

__all__ = ["ExtendedSolver", "certify_in_extended_precision"]
