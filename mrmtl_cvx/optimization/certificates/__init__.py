"""Bounds on the distance of each block from its optimum.

Each is a pure function of the problem, the candidate, and a solver's primal and dual point. The point is
checked, never trusted: a wrong one can only make a bound looser.
"""

from .report import BlockCertificate, Certificate, Outcome

__all__ = ["BlockCertificate", "Certificate", "Outcome"]
