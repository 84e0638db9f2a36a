"""Serialization of a `ConventionCase`, as docs/case-format.md specifies."""

from typing import Any

import numpy as np

from .._utils.validation import validate_array
from ..modeling.terms.losses import as_loss
from ..modeling.terms.registry import LOSS_CODECS
from .convention import Convention, ConventionCase
from .json_files import decode_array, decode_term, encode_term, validate_keys, validate_type

_CONVENTION_KEYS = (
    "loss loss_factor ridge_factor graph_factor penalty penalty_factor mean intercept transposed"
)
_RHO_KEYS = "rho_ridge rho_graph rho_penalty"


def encode_convention_case(case: ConventionCase) -> dict[str, object]:
    convention = {key: getattr(case.convention, key) for key in _CONVENTION_KEYS.split()}
    return {
        "name": case.name,
        "convention": convention | {"loss": encode_term(as_loss(case.convention.loss), [])},
        "tasks": [{"X": X.tolist(), "y": y.tolist()} for X, y in zip(case.Xs, case.ys)],
        "L": case.L.tolist(),
        "R": case.R.tolist(),
        **{key: float(getattr(case, key)) for key in _RHO_KEYS.split()},
        "expected": {"W": case.expected_W.tolist(), "intercepts": case.expected_intercepts.tolist()},
    }


def decode_convention_case(document: dict[str, Any]) -> ConventionCase:
    validate_keys("the file", document, f"name convention tasks L R {_RHO_KEYS}", "expected")
    fields = validate_keys("convention", document["convention"], _CONVENTION_KEYS)
    tasks = validate_type("tasks", document["tasks"], list)
    for task in tasks:
        validate_keys("each of tasks", task, "X y")
    n = len(tasks)
    case = ConventionCase(
        validate_type("name", document["name"], str),
        Convention(decode_term("loss", fields.pop("loss"), LOSS_CODECS), **fields),
        [task["X"] for task in tasks],
        [task["y"] for task in tasks],
        decode_array("L", document["L"], n, n),
        *(document[key] for key in _RHO_KEYS.split()),
    )
    R = validate_array("R", document["R"], (n, None))
    if not np.allclose(R @ R.T, case.L):
        raise ValueError("R times its transpose must be L")
    if "expected" in document:
        expected = validate_keys("expected", document["expected"], "W intercepts")
        case.stored_answer = (
            decode_array("expected.W", expected["W"], *case.weight_shape),
            decode_array("expected.intercepts", expected["intercepts"], n).ravel(),
        )
    return case
