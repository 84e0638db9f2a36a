"""Derives a loss's NumPy implementation from its CVXPY expression tree.

`parser` turns the expression into `nodes`, which evaluate derivatives by the chain rule. `analysis` locates
the domain and the kinks, and `compiled` presents the result as a `Loss`.
"""

from .compiled import CompiledLoss
from .compiler import compile_loss
from .parser import is_even_power

__all__ = ["CompiledLoss", "compile_loss", "is_even_power"]
