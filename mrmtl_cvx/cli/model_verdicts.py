"""`mrmtl verify` on a model file: what the file claims, and a verdict on each claim."""

from pathlib import Path

import numpy as np

from .. import testing
from .._utils.display import format_printable
from .._utils.validation import Array
from ..io.model_file import Provenance, get_package_versions, load, read_provenance
from ..io.proofs import ProgramMismatchError, certify_proof
from ..optimization.preparation import PreparedProblem
from ..optimization.solution import Solution
from .verdicts import Row, verify_answer

MAX_RECOMPUTATION_ERROR = 1e-6  # Relative; the default tolerance of a fit.


def verify_model(path: str, tol: float | None) -> list[Row]:
    """Print the problem of each fit in a file, and verify it from its rows. Stored verdicts are ignored."""
    model = load(path)
    provenance = read_provenance(path)
    name = Path(path).name
    if isinstance(model, Solution):
        rows = _verify_fit(name, model, tol)
        if provenance.proof:
            rows += [
                _verify_proof(name, model, provenance, block, tol)
                for block in "WL"
                if provenance.proof[block]
            ]
    else:
        members = model.members_
        rows = []
        for number, member in enumerate(members, 1):
            rows += _verify_fit(
                f"{name}, member {number}" if len(members) > 1 else name, member.solution, tol
            )
        rows.append(_compare_recomputed(name, "coefficients", *model.model_.recompute_coefficients()))
    if provenance.is_intact is not None:
        details = "" if provenance.is_intact else "The file was changed after it was saved."
        rows.append(Row(name, "digest", "WRONG" if details else "ok", details, "SHA-256"))
    if provenance.versions:
        print("Saved with", format_printable(", ".join(f"{k} {v}" for k, v in provenance.versions.items())))
    print(f"SHA-256 of the content: {provenance.digest}\n")
    return rows


def _verify_fit(name: str, fit: Solution, tol: float | None) -> list[Row]:
    def verify_with(solver: str | None) -> testing.Verdict:
        return testing.judge_stationary(
            fit.problem, fit.weights, fit.graph, fit.intercepts, tol=tol, solver=solver
        )

    formula = fit.problem.format_formula()
    print(f"{format_printable(name)} claims a stationary point of\n\n{formula}\n")
    # A compiled loss is finite at scores that rounding puts just outside its domain.
    objective = PreparedProblem(fit.problem).defined.objective(fit.weights, fit.graph)
    ridge = float(np.vdot(fit.weights, fit.weights))  # The other terms may cancel it.
    return [
        verify_answer(name, "fit", verify_with),
        _compare_recomputed(name, "objective", fit.objective, objective, ridge),
    ]


def _verify_proof(name: str, fit: Solution, provenance: Provenance, block: str, tol: float | None) -> Row:
    part = f"proof of {block}"
    try:
        # The fit is verified afresh at the default tolerance, so a looser stored one weakens only this row.
        certificate = certify_proof(fit, provenance.proof, block, tol or fit.certificate.weights.tol)
    except ProgramMismatchError as error:
        # Another version may compile the same problem to other cone data.
        is_same_compiler = provenance.versions == get_package_versions()
        return Row(name, part, "WRONG" if is_same_compiler else "skipped", str(error))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        return Row(name, part, "WRONG", f"The stored point is malformed: {format_printable(error):.200}")
    details = "" if certificate.ok else f"By the stored dual point, {certificate.describe_failure(block)}."
    error_bound = f"{certificate.relative_distance:.1e}"
    return Row(name, part, "WRONG" if details else "ok", details, certificate.method, error_bound)


def _compare_recomputed(
    name: str, quantity: str, stored: Array | float, recomputed: Array | float, min_scale: float = 0.0
) -> Row:
    column_scales = np.abs(np.atleast_2d(recomputed)).max(axis=-2, keepdims=True, initial=min_scale)
    error = np.max(np.abs(stored - recomputed) / np.where(column_scales, column_scales, 1))
    details = (
        "" if error <= MAX_RECOMPUTATION_ERROR else f"The file's {quantity} and its weights do not agree."
    )
    return Row(name, quantity, "WRONG" if details else "ok", details, "recomputing", f"{error:.1e}")
