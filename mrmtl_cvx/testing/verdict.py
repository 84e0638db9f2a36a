"""The result of verifying an answer."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import Literal, Self

from .._utils.display import format_printable
from ..errors import SolverError

type DiagnosisKind = Literal[
    "objective",
    "intercept",
    "form",
    "omission",
    "linear_system",
    "projection",
    "early_stop",
    "ambiguous",
    "unexplained",
]


class Diagnosis(str):
    """A string that describes the cause of a wrong answer.

    Attributes:
        kind: the category of the cause, as listed under "Diagnoses" in the oracle's guide.
    """

    kind: DiagnosisKind

    def __new__(cls, text: str, kind: DiagnosisKind = "unexplained") -> Self:
        diagnosis = super().__new__(cls, text)
        diagnosis.kind = kind
        return diagnosis


def select_explained(diagnoses: Iterable[Diagnosis]) -> tuple[Diagnosis, ...]:
    """Return the diagnoses that identify a cause."""
    return tuple(diagnosis for diagnosis in diagnoses if diagnosis.kind != "unexplained")


@dataclass(frozen=True)
class Verdict:
    """The oracle's result for one answer.

    Attributes:
        error: the relative distance from the optimum, or infinity if the answer is malformed.
        findings: the size and location of each error. It is empty if the answer passes.
        diagnoses: the causes that reproduce the answer, or else the location of the unexplained error.
        method: the evidence for the verdict.
    """

    error: float
    findings: tuple[str, ...] = ()
    diagnoses: tuple[Diagnosis, ...] = ()
    method: str = ""

    @property
    def ok(self) -> bool:
        """Whether the answer passed."""
        return not self.findings

    def require(self) -> None:
        """Raise `WrongAnswer` unless the answer passed."""
        __tracebackhide__ = True
        if not self.ok:
            raise WrongAnswer(str(self), self)

    def __str__(self) -> str:
        if self.ok:
            return f"The answer is right to {self.error:.1e} (relative)."
        lines = [*self.findings, *(f"Diagnosis: {diagnosis}." for diagnosis in self.diagnoses)]
        return "\n".join(map(format_printable, lines))


class WrongAnswer(AssertionError):
    """An answer failed. `verdict` holds the error and the diagnoses."""

    def __init__(self, message: str, verdict: Verdict | None = None) -> None:
        super().__init__(message)
        self.verdict = verdict or Verdict(inf, (message,))


class OracleError(SolverError):
    """The oracle could not certify its own solution. This implies nothing about the answer under test."""
