"""Read and write case files and answer files, as docs/case-format.md specifies."""

from pathlib import PurePath
from typing import Any

from .._utils.validation import Array, to_dense, validate_array
from ..modeling import Problem
from ..modeling.graphs.graph import as_graph
from ..modeling.terms.recorded import link_constraints, record_terms
from ..modeling.terms.registry import CONSTRAINT_CODECS, LOSS_CODECS, PENALTY_CODECS
from ..modeling.terms.zero_loss import ZeroLoss
from .case import Case
from .convention import ConventionCase
from .convention_files import decode_convention_case, encode_convention_case
from .json_files import (
    FilePath,
    decode_array,
    decode_numbers,
    decode_term,
    encode_numbers,
    encode_term,
    open_document,
    validate_keys,
    validate_labels,
    validate_type,
    write_document,
)

_METADATA_TYPES = {"name": str, "purpose": str, "source": str, "exact": bool}


def read_case(path: FilePath) -> Case | ConventionCase:
    """Read a case file.

    Args:
        path: a JSON file of format "mrmtl-case" or "mrmtl-convention-case".

    Returns:
        A `Case` or a `ConventionCase`, depending on the format.

    Raises:
        ValueError: if the file is invalid. The message names the file and the cause.
        OSError: if the file cannot be opened.
    """
    with open_document(path, "case", "convention-case") as (kind, document):
        return _decode_case(document) if kind == "case" else decode_convention_case(document)


def write_case(case: Case | ConventionCase, path: FilePath) -> None:
    """Write a case file. An existing file is replaced only on success.

    Args:
        case: the case. Its task labels must be text or numbers.
        path: the output file.

    Raises:
        ValueError: if the case has an atom that is not CVXPY's or an unsupported label, or exceeds 20 MB.
    """
    if isinstance(case, ConventionCase):
        write_document(path, "convention-case", encode_convention_case(case))
    else:
        write_document(path, "case", _encode_case(case))


def read_answer(path: FilePath, case: Case | ConventionCase) -> dict[str, object]:
    """Read an answer file.

    Args:
        path: a JSON file of format "mrmtl-answer".
        case: the case that it answers.

    Returns:
        The parts that are present: W under "w_step", L under "l_step" and (W, L) under "fit". With
        intercepts, the first is (W, intercepts) and the last (W, L, intercepts).

    Raises:
        ValueError: if the file is invalid, has no part, or names another case.
    """
    n = case.problem.n_tasks

    def append_intercepts(fields: dict[str, Any], *arrays: Array) -> object:
        if "intercepts" in fields:
            return (*arrays, decode_array("intercepts", fields["intercepts"], n).ravel())
        return arrays if len(arrays) > 1 else arrays[0]

    with open_document(path, "answer") as (_, document):
        required = "w_step" if "intercepts" in document else ""
        graph_parts = "l_step fit" if isinstance(case, Case) else ""
        validate_keys("the file", document, required, f"case w_step intercepts {graph_parts}")
        if document.get("case", case.name) != case.name:
            raise ValueError(f"it answers the case {document['case']!r:.80}, not {case.name!r:.80}")
        parts = {}
        if "w_step" in document:
            W = decode_array("w_step", document["w_step"], *case.weight_shape)
            parts["w_step"] = append_intercepts(document, W)
        if "l_step" in document:
            parts["l_step"] = decode_array("l_step", document["l_step"], n, n)
        if "fit" in document:
            fit = validate_keys("fit", document["fit"], "W L", "intercepts")
            W = decode_array("fit.W", fit["W"], *case.weight_shape)
            parts["fit"] = append_intercepts(fit, W, decode_array("fit.L", fit["L"], n, n))
        if not parts:
            raise ValueError("it has none of w_step, l_step and fit")
        return parts


def read_answered_case_name(path: FilePath) -> str | None:
    """Return the case name in an answer file, by default the file's stem. Return None for a case file."""
    with open_document(path, "answer", "case", "convention-case") as (kind, document):
        if kind != "answer":
            return None
        return validate_type("case", document.get("case", PurePath(path).stem), str)


def _decode_case(document: dict[str, Any]) -> Case:
    validate_keys("the file", document, "name purpose source exact problem w_step l_step", "fixed_points")
    metadata = {key: validate_type(key, document[key], kind) for key, kind in _METADATA_TYPES.items()}
    problem = _decode_problem(document["problem"])

    def decode_pair(name: str, value: object) -> tuple[Array, ...]:
        pair = validate_keys(name, value, "W L")
        shapes = {"W": (problem.n_tasks, problem.n_features), "L": (problem.n_tasks, problem.n_tasks)}
        return tuple(
            validate_array(f"{name}.{key}", decode_array(f"{name}.{key}", pair[key], *shape), shape)
            for key, shape in shapes.items()
        )

    W, L = decode_pair("w_step", document["w_step"])
    as_graph("w_step.L", L, problem.n_tasks)
    given_W, expected_L = decode_pair("l_step", document["l_step"])
    points = validate_type("fixed_points", document.get("fixed_points", []), list)
    return Case(
        **metadata,
        problem=problem,
        given_L=L,
        expected_W=W,
        given_W=given_W,
        expected_L=expected_L,
        fixed_points=tuple(decode_pair("fixed_points", point) for point in points),
    )


def _encode_case(case: Case) -> dict[str, object]:
    return {key: getattr(case, key) for key in _METADATA_TYPES} | {
        "problem": _encode_problem(case.problem),
        "w_step": {"L": case.given_L.tolist(), "W": case.expected_W.tolist()},
        "l_step": {"W": case.given_W.tolist(), "L": case.expected_L.tolist()},
        "fixed_points": [{"W": W.tolist(), "L": L.tolist()} for W, L in case.fixed_points],
    }


def _decode_problem(value: object) -> Problem:
    optional = "sample_weight offset prior constraints penalties intercept"
    fields = validate_keys("problem", value, "X y task tasks loss C gamma gamma0", optional)
    tasks = fields.pop("tasks")
    validate_labels("task", fields["task"])
    validate_labels("tasks", tasks)
    fields["gamma0"] = decode_numbers(fields["gamma0"])
    if fields["loss"] is not None:
        fields["loss"] = decode_term("loss", fields["loss"], LOSS_CODECS, "declared_loss")
    for key, codecs, declared_name in (
        ("constraints", CONSTRAINT_CODECS, "declared_constraint"),
        ("penalties", PENALTY_CODECS, "declared_penalty"),
    ):
        terms = validate_type(key, fields.get(key, []), list)
        fields[key] = [decode_term(key, term, codecs, declared_name) for term in terms]
    link_constraints(fields["constraints"])
    problem = Problem(**fields, tasks=tasks if set(tasks) > set(fields["task"]) else None)
    if tasks != problem.tasks.tolist():
        raise ValueError(f"tasks must list the distinct labels in order: {problem.tasks.tolist()!r:.200}")
    problem.graph_bounds  # noqa: B018 (raises for contradictory constraints)
    return problem


def _encode_problem(problem: Problem) -> dict[str, object]:
    problem = problem.replace(**record_terms(problem))
    tasks = problem.tasks.tolist()
    validate_labels("tasks", tasks)
    optional = {
        "sample_weight": problem.sample_weight.tolist() if (problem.sample_weight != 1).any() else None,
        "offset": problem.offset.tolist() if problem.offset.any() else None,
        "intercept": problem.intercept,
        "prior": None if problem.prior is None else problem.prior_graph.laplacian().tolist(),
        "constraints": [encode_term(term, tasks) for term in problem.constraints],
        "penalties": [encode_term(term, tasks) for term in problem.penalties],
    }
    return {
        "loss": None if isinstance(problem.loss, ZeroLoss) else encode_term(problem.loss, tasks),
        **{key: encode_numbers(getattr(problem, key)) for key in ("C", "gamma", "gamma0")},
        "tasks": tasks,
        "task": problem.task.tolist(),
        "X": to_dense(problem.X).tolist(),
        "y": problem.y.tolist(),
        **{key: value for key, value in optional.items() if value},
    }
