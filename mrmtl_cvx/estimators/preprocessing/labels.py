"""Match the labels of tasks, categories and classes across types, as after a round trip through a file."""

import datetime as dt
import re
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real

import numpy as np
import pandas as pd

from ..._utils.validation import Array, Label

NUMBER_PATTERN = r"[-+−]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?"
_TEMPORAL_PARSERS = {
    re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d.*)?"): pd.Timestamp,
    re.compile(r"-?\d+ days?\b[-+ ,:.\d]*|\d\d:\d\d:\d\d(?:\.\d+)?"): pd.Timedelta,
}
_INTEGRAL_FLOAT = re.compile(r"^(-?\d+)[.,]0$")  # How an integer column is written once it has held a NaN.
_ZERO_PADDED = re.compile(r"0\d")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_ZERO_WIDTH = re.compile(r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
_SPACES = re.compile(r"[^\S\r\n]+")
_BOOLEANS = {"true": Decimal(1), "false": Decimal(0)}


def find_labels(labels: Array, known: Array) -> Array:
    """Return the index in `known` of each of the distinct `labels`, or -1.

    Without an exact match, labels match by value: 7, 7.0 and "7" are equal, and so are a date and its
    text. Between two texts the digits count as written, so "007" is not "7".

    Raises:
        ValueError: a label matches several known labels.
    """
    queries = _to_list(labels)
    candidates = _to_list(known)
    exact_indices = {label: index for index, label in enumerate(candidates)}
    indices = np.array([exact_indices.get(label, -1) for label in queries], dtype=np.intp)
    if indices.min(initial=0) >= 0:
        return indices
    query_texts = {label for label in queries if isinstance(label, str)}
    indices_by_value = defaultdict(list)
    for index, label in enumerate(candidates):
        indices_by_value[_parse_label(label)].append(index)
    for row in np.flatnonzero(indices < 0):
        label = queries[row]
        equal_indices = indices_by_value[_parse_label(label)]
        matches = [index for index in equal_indices if _is_same_label(label, candidates[index], query_texts)]
        if len(matches) > 1:
            choices = [candidates[index] for index in matches]
            raise ValueError(f"the label {label!r} could be any of {choices}; give it as text, as written")
        if matches:
            indices[row] = matches[0]
    return indices


def cast_labels(labels: Array, known: Array) -> list[Label]:
    """Replace each label by its match in `known`, or else cast it to the type of `known` where possible.

    Raises:
        ValueError: two distinct labels would become equal.
    """
    candidates = known.tolist()
    result = [
        candidates[index] if index >= 0 else _cast_label(label, candidates[0])
        for label, index in zip(_to_list(labels), find_labels(labels, known))
    ]
    for label, count in Counter(result).items():
        if count > 1:
            duplicates = [original for original, cast in zip(labels.tolist(), result) if cast == label]
            raise ValueError(
                f"the labels {duplicates} would both be the model's {label!r}; use text labels throughout"
            )
    return result


def normalize_label(text: str) -> str:
    """Remove invisible differences: Unicode composition, zero-width characters and extra spaces."""
    return _SPACES.sub(" ", unicodedata.normalize("NFC", _ZERO_WIDTH.sub("", text))).strip()


def is_number(text: str) -> bool:
    """Return whether `text` is a plain number, with either decimal mark."""
    return bool(re.fullmatch(NUMBER_PATTERN, text))


def _to_list(labels: Array) -> list[Label]:
    # `tolist` would convert nanosecond times to integers.
    return list(pd.Index(labels)) if labels.dtype.kind in "mM" else labels.tolist()


def _parse_label(label: Label) -> Label:
    """Return the Decimal, Timestamp or Timedelta that a label denotes, or else its normalized text."""
    text = normalize_label(str(label))
    if is_number(text) and not _THOUSANDS.fullmatch(text):
        with suppress(ArithmeticError):
            number = Decimal(text.replace(",", ".").replace("−", "-"))
            is_small_fraction = number != number.to_integral() and abs(number) < 2**24
            # Writers print the same float32 as 0.1 or as 0.10000000149011612.
            if is_small_fraction and float(np.float32(number)) == float(number):
                return Decimal(str(np.float32(number)))
            return number
    for pattern, parse in _TEMPORAL_PARSERS.items():
        if pattern.fullmatch(text):
            with suppress(ValueError):
                return parse(text)
    return _BOOLEANS.get(text.lower(), text)


def _is_same_label(label: Label, candidate: Label, query_texts: set[str]) -> bool:
    """Return whether two labels of equal value are the same, given the texts that came with `label`."""
    if not isinstance(label, str):
        return True
    if not isinstance(candidate, str):  # In a column that also has "7", "007" is not the number 7.
        return not (_ZERO_PADDED.match(label) and str(candidate).removesuffix(".0") in query_texts)
    texts = {_INTEGRAL_FLOAT.sub(r"\1", normalize_label(text)) for text in (label, candidate)}
    return len(texts) == 1 or not any(map(is_number, texts))


def _cast_label(label: Label, example: Label) -> Label:
    if isinstance(example, str):
        return str(int(label) if isinstance(label, float) and label.is_integer() else label)
    value = _parse_label(label)
    if isinstance(example, Real) and isinstance(label, str) and isinstance(value, Decimal):
        return int(value) if isinstance(example, Integral) and value == int(value) else float(value)
    if isinstance(example, dt.date) and isinstance(value, pd.Timestamp):
        return value if isinstance(example, dt.datetime) else value.date()
    return label
