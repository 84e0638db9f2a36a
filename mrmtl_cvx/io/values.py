"""Values as JSON with named arrays beside it: labels, containers, matrices and random generators.

A value that JSON cannot represent becomes {"type": name, key: field, ...}, by the `Codec` of that name.
Reading builds nothing but the codecs' types, so a file cannot run code.
"""

import datetime as dt
import math
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import scipy.sparse as sp

from .._utils.validation import Array
from ..modeling.terms.registry import Codec, find_codec_name


def encode_tree(value: object, codecs: Mapping[str, Codec], arrays: dict[str, Array], path: str) -> object:
    """Return `value` as JSON. Each of its arrays goes into `arrays`, under its path of keys."""

    def encode_fields(fields: Mapping[str, object]) -> dict[str, object]:
        return {key: encode_tree(field, codecs, arrays, f"{path}.{key}") for key, field in fields.items()}

    value = _normalize_value(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        arrays[path] = np.asarray(value)
        return {"type": "array"}
    if isinstance(value, dict) and all(type(k) is str and k.isidentifier() and k != "type" for k in value):
        return encode_fields(value)
    name = find_codec_name(type(value), codecs)
    if name:
        return {"type": name, **encode_fields(codecs[name].extract_fields(value))}
    if isinstance(value, Collection):
        return [encode_tree(item, codecs, arrays, f"{path}.{k}") for k, item in enumerate(value)]
    raise TypeError(
        f"cannot save {value!r:.80}. A declared term needs data=True, since its constants may be training "
        "data. Other functions and classes, such as a subclass of a CVXPY atom, can only be pickled"
    )


def decode_tree(
    tree: object, codecs: Mapping[str, Codec], read_array: Callable[[str], Array], path: str
) -> object:
    """Invert `encode_tree`, given a function from a path to its array."""
    if isinstance(tree, list):
        return [decode_tree(item, codecs, read_array, f"{path}.{k}") for k, item in enumerate(tree)]
    if not isinstance(tree, dict):
        return tree
    if not all(key.isidentifier() for key in tree):  # or many paths could lead to one large array
        raise ValueError(f"{path} has a key that is not a name")
    fields = {key: decode_tree(field, codecs, read_array, f"{path}.{key}") for key, field in tree.items()}
    name = fields.pop("type", None)
    if name is None:
        return fields
    if name == "array":
        return read_array(path)[()]  # with no axes, a scalar
    if name not in codecs or fields.keys() - codecs[str(name)].getters.keys():
        raise ValueError(f"{path} is of an unknown type, {name!r} with {', '.join(fields)}")
    return codecs[str(name)].build(**fields)


def _normalize_value(value: object) -> object:
    """Return one class for each family of equivalent ones."""
    if isinstance(value, np.generic):
        return value if value.dtype.kind in "mM" else value.item()
    if sp.issparse(value):
        return sp.csr_array(value)
    for family, kind in ((Mapping, dict), (tuple, tuple), (np.ndarray, np.asarray)):
        if isinstance(value, family):
            return kind(value)
    return np.asarray(value) if hasattr(value, "__array__") and not isinstance(value, Collection) else value


def _build_text_codec(
    kind: type, parse: Callable[[str], object], format_text: Callable[[Any], str] = str
) -> Codec:
    return Codec(kind, text=format_text, build=lambda text: parse(text))


def _build_frame(data: Array, index: object, columns: object, categories: list[bool]) -> pd.DataFrame:
    frame = pd.DataFrame(data, index, columns).infer_objects()
    return frame.astype(dict.fromkeys(frame.columns[categories], "category"))


def _extract_labels(index: pd.Index) -> list[object] | None:
    """Return None for pandas' default numbering, which stands for positions and not for labels."""
    return None if isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index))) else [*index]


def _build_sparse_matrix(data: Array, indices: Array, indptr: Array, shape: tuple[int, int]) -> sp.csr_array:
    matrix = sp.csr_array((data, indices, indptr), shape=shape)
    matrix.check_format(full_check=True)  # compiled code trusts the indices
    return matrix


def _build_bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    if state["bit_generator"] not in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
        raise ValueError("a random generator is of an unknown kind")
    inner = state["state"]  # NumPy does not check these positions
    if not 0 <= inner.get("pos", 0) <= len(inner.get("key", ())) or state.get("buffer_pos", 0) < 0:
        raise ValueError("a random state is out of range")
    bits = getattr(np.random, state["bit_generator"])()
    bits.state = state
    return bits


def _build_random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_build_bit_generator(state))
    generator.set_state(state)
    return generator


def _build_generator(state: dict[str, Any]) -> np.random.Generator:
    return np.random.Generator(_build_bit_generator(state))


VALUE_CODECS = {
    "tuple": Codec(tuple, items=list, build=lambda items: tuple(items)),
    "mapping": Codec(dict, pairs=lambda d: [[*pair] for pair in d.items()], build=lambda pairs: dict(pairs)),
    "object_array": Codec(
        np.ndarray,
        "shape",
        items=lambda array: list(array.flat),
        build=lambda shape, items: np.fromiter(items, object).reshape(shape),
    ),
    "sparse": Codec(sp.csr_array, "data", "indices", "indptr", "shape", build=_build_sparse_matrix),
    "series": Codec(pd.Series, data=pd.Series.to_numpy, index=lambda series: _extract_labels(series.index)),
    "frame": Codec(
        pd.DataFrame,
        data=pd.DataFrame.to_numpy,
        index=lambda frame: _extract_labels(frame.index),
        columns=lambda frame: _extract_labels(frame.columns),
        categories=lambda frame: [bool(dtype == "category") for dtype in frame.dtypes],
        build=_build_frame,
    ),
    "generator": Codec(
        np.random.Generator, state=lambda rng: rng.bit_generator.state, build=_build_generator
    ),
    "random_state": Codec(
        np.random.RandomState, state=lambda rng: rng.get_state(False), build=_build_random_state
    ),
    "float": _build_text_codec(float, float),
    "bytes": _build_text_codec(bytes, bytes.fromhex, bytes.hex),
    "decimal": _build_text_codec(Decimal, Decimal),
    "fraction": Codec(Fraction, "numerator", "denominator"),
    "uuid": _build_text_codec(UUID, UUID),
    "date": _build_text_codec(dt.date, dt.date.fromisoformat),
    "time": _build_text_codec(dt.time, dt.time.fromisoformat),
    "datetime": _build_text_codec(dt.datetime, dt.datetime.fromisoformat),
    "duration": Codec(dt.timedelta, "days", "seconds", "microseconds"),
    "timestamp": _build_text_codec(pd.Timestamp, pd.Timestamp),
    "timedelta": Codec(pd.Timedelta, value=lambda duration: duration.asm8),
    "period": Codec(pd.Period, "ordinal", freq=lambda period: period.freqstr),
    "interval": Codec(pd.Interval, "left", "right", "closed"),
}
