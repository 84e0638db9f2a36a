"""What is solved: the problem, its terms and its graphs."""

from .formulation import Formulation
from .problem import Problem

__all__ = ["Formulation", "Problem"]
