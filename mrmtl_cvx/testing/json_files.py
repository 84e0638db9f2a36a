"""JSON primitives of the oracle's files: header, strict keys, matrices and terms.

A file can only select among the built-in terms and the operations of an expression graph,
 so reading one never executes code.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._utils.files import write_atomically
from .._utils.validation import Array, Label, to_float_array
from ..modeling.terms.recorded import RECORDED_CODECS
from ..modeling.terms.registry import TERM_CODECS, Codec, find_codec_name

VERSION = 1
MAX_BYTES = 20_000_000  # Cases are small, so a larger file is probably the wrong file.
ARRAY_KEYS = ("value", "values", "indices", "rows", "columns", "alpha")  # Of a node.

type FilePath = str | os.PathLike[str]


@contextmanager
def open_document(path: FilePath, *kinds: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a file's kind, which must be one of `kinds`, and its JSON object without the header.

    A validation error, here or in the `with` block, is re-raised as a ValueError that names the file.
    """
    with open(path, "rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES / 1e6:g} MB")
        document = json.loads(content, object_pairs_hook=_build_object)
        if not isinstance(document, dict) or document.get("format") not in [f"mrmtl-{k}" for k in kinds]:
            raise ValueError(f'it lacks "format": "mrmtl-{kinds[0]}"')
        version = document.pop("version", None)
        if version != VERSION:
            is_newer = isinstance(version, int) and version > VERSION
            advice = "; a newer mrmtl_cvx wrote it, so upgrade" if is_newer else ""
            raise ValueError(f"its version is {version!r:.20}, and this release reads {VERSION}{advice}")
        with np.errstate(over="raise"):
            yield document.pop("format").removeprefix("mrmtl-"), document
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        cause = f"it is truncated, corrupt or not JSON ({error})"
    except (ValueError, TypeError, ArithmeticError) as error:
        cause = str(error)
    else:
        return
    raise ValueError(f"cannot read the {kinds[0]} file {os.fspath(path)}: {cause}") from None


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r:.80} appears twice in one object")
    return dict(pairs)


def write_document(path: FilePath, kind: str, document: dict[str, object]) -> None:
    """Write the header and `document` atomically, with each innermost list on one line."""
    text = json.dumps({"format": f"mrmtl-{kind}", "version": VERSION, **document}, indent=1, allow_nan=False)
    # JSON strings contain no raw line breaks, so the pattern cannot match inside one.
    text = re.sub(r"\[\n(?:.*[^\[{\n]\n)+? *\]", lambda match: json.dumps(json.loads(match[0])), text)
    if len(text) >= MAX_BYTES:
        raise ValueError(f"the case needs {len(text) / 1e6:.0f} MB, and the limit is {MAX_BYTES / 1e6:g} MB")
    with write_atomically(path) as stream:
        stream.write(f"{text}\n".encode())


def validate_type(name: str, value: object, expected_type: type) -> Any:
    """Return `value` if it has the expected JSON type."""
    if not isinstance(value, expected_type):
        description = {str: "text", list: "a list", dict: "an object", bool: "true or false"}[expected_type]
        raise ValueError(f"{name} must be {description}, not {value!r:.40}")
    return value


def validate_keys(name: str, value: object, required: str, optional: str = "") -> dict[str, Any]:
    """Return a JSON object that has all `required` keys and may have `optional` ones, both space-separated.

    Other keys are rejected, since a misspelled key would silently change the problem.
    """
    fields = validate_type(name, value, dict)
    unknown = fields.keys() - f"{required} {optional}".split()
    if unknown:
        raise ValueError(f"{name} has the unknown key {min(unknown)!r:.80}")
    missing = required.split() - fields.keys()
    if missing:
        raise ValueError(f"{name} lacks the key {min(missing)!r}")
    return fields


def validate_labels(name: str, labels: object) -> None:
    """Require a list of task labels that JSON can represent."""
    for label in validate_type(name, labels, list):
        if type(label) not in (str, int, float):
            raise ValueError(f"a task label must be text or a number, not {label!r:.40}")


def decode_array(name: str, value: object, *shape: int) -> Array:
    """Convert to an array. A single row or column may be a flat list or a scalar, as MATLAB and R write it.

    Any other shape mismatch is preserved, so that the oracle can diagnose it.
    """
    array = to_float_array(name, value)
    is_flattened = array.ndim < 2 and array.size == max(shape) == np.prod(shape)
    return array.reshape(shape) if is_flattened else array


def decode_term(location: str, value: object, codecs: Mapping[str, Codec], declared_name: str = "") -> Any:
    """Build the term that a JSON object describes: one of `codecs`, or a recorded one of `declared_name`."""
    name = validate_type(location, value, dict).get("name")
    if declared_name and name == declared_name:
        return _decode_recorded_term(declared_name, value)
    if not isinstance(name, str) or name not in codecs:
        raise ValueError(f"the name in {location} must be one of {', '.join(codecs)}, not {name!r:.80}")
    keys = " ".join(codecs[name].getters)
    # Only bounds and thresholds are optional, since a reader in another language knows no other defaults.
    fields = validate_keys(
        name, value, "name" if name.endswith(("bounds", "ordinal")) else f"name {keys}", keys
    )
    del fields["name"]
    if fields.get("pairs") is not None:
        for pair in validate_type("pairs", fields["pairs"], list):
            validate_labels("each of pairs", pair)
    return codecs[name].build(
        **{key: v if key == "pairs" else decode_numbers(v) for key, v in fields.items()}
    )


def _decode_recorded_term(name: str, value: object) -> Any:
    codec = RECORDED_CODECS[name]
    required = "nodes outputs" if name == "declared_loss" else "on shape nodes outputs"
    fields = validate_keys(name, value, f"name {required}", " ".join(codec.getters))
    del fields["name"]
    for node in validate_type("nodes", fields["nodes"], list):
        for key, item in validate_type("each of nodes", node, dict).items():
            is_array = key in ARRAY_KEYS and isinstance(item, list)
            node[key] = np.array(decode_numbers(item), dtype=float) if is_array else decode_numbers(item)
    return codec.build(**fields)


def _convert_to_json(value: object) -> object:
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, np.ndarray | float):
        return encode_numbers(value) if np.asarray(value).dtype.kind == "f" else np.asarray(value).tolist()
    return value


def encode_term(term: object, tasks: list[Label]) -> object:
    """Describe a term as a JSON object. Bounds by label become lists in the order of `tasks`."""
    name = find_codec_name(type(term), RECORDED_CODECS)
    if name:
        return _convert_to_json({"name": name, **RECORDED_CODECS[name].extract_fields(term)})
    name = find_codec_name(type(term), TERM_CODECS)
    if name is None:
        raise ValueError(f"a case file cannot hold {term!r}, which is code and not CVXPY's atoms alone")
    fields: dict[str, object] = {"name": name}
    for key, value in TERM_CODECS[name].extract_fields(term).items():
        if isinstance(value, Mapping):
            value = [value.get(label, -np.inf if key == "lower" else np.inf) for label in tasks]
        if value is not None:
            fields[key] = value if key == "pairs" else encode_numbers(value)
    return fields


def decode_numbers(value: object) -> object:
    """Replace "inf" and "-inf" by floats in a scalar or a nested list."""
    if isinstance(value, list):
        return [decode_numbers(item) for item in value]
    if isinstance(value, dict):
        raise ValueError(f"a setting must be a number or a list of numbers, not {value!r:.40}")
    return float(str(value)) if value in ("inf", "-inf") else value


def encode_numbers(value: ArrayLike) -> object:
    """Convert to a float or a nested list, with infinities as text."""
    numbers = np.asarray(value, dtype=float)
    return np.where(np.isfinite(numbers), numbers.astype(object), numbers.astype(str)).tolist()
