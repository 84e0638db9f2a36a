"""Nodes as text, in CVXPY's notation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .operations import Node

MAX_TEXT_LENGTH = 400  # A loop over edges can write thousands of summands.
MAX_INLINE_ENTRIES = 6  # A larger array is printed as its shape.

RELATION, SUM, PRODUCT, POWER, ATOM = range(5)  # Precedences.
INFIX_OPERATORS = {
    "equal": (" = ", RELATION),
    "less_equal": (" ≤ ", RELATION),
    "add": (" + ", SUM),
    "multiply": (" · ", PRODUCT),
    "divide": (" / ", PRODUCT),
    "matmul": (" @ ", PRODUCT),
}
SILENT_KEYS = ("op", "args", "max_denom", "approx", "keepdims", "shared")


class _Text(NamedTuple):
    text: str
    precedence: int = ATOM

    def parenthesize(self, min_precedence: int) -> str:
        return self.text if self.precedence >= min_precedence else f"({self.text})"


def format_nodes(nodes: Sequence[Node], outputs: Sequence[int], argument_name: str) -> str:
    """Return the `outputs` as one line, followed by the term's own variables."""
    texts: list[_Text] = []
    variables: list[str] = []
    for node in nodes:
        if node["op"] == "variable":
            name = f"s{node['shared']}" if "shared" in node else f"u{len(variables) + 1}"
            variables.append(f"{name} = Variable({', '.join(_format_keys(node))})")
            texts.append(_Text(name))
        elif node["op"] == "argument":
            texts.append(_Text(argument_name))
        else:
            text, precedence = _format_operation(node, [texts[index] for index in node.get("args", ())])
            texts.append(_Text(_truncate_text(text), precedence))
    line = _truncate_text(", ".join(texts[index].text for index in outputs))
    return f"{line}, over {_truncate_text(', '.join(variables))}" if variables else line


def _format_operation(node: Node, operands: list[_Text]) -> _Text:
    match node, operands:
        case {"op": "targets"}, _:
            return _Text("y")
        case {"op": "constant", "value": value}, _:
            return _Text(_format_value(value))
        case {"op": "sparse_constant", "shape": shape}, _:
            return _Text(_format_shape(shape))
        case {"op": name}, [first, *others] if name in INFIX_OPERATORS:
            symbol, precedence = INFIX_OPERATORS[name]
            parts = [first.parenthesize(precedence), *(item.parenthesize(precedence + 1) for item in others)]
            return _Text(symbol.join(parts).replace("+ -", "- "), precedence)
        case {"op": "negate"}, [operand]:
            return _Text(f"-{operand.parenthesize(PRODUCT)}", PRODUCT)
        case {"op": "power", "p": exponent}, [operand]:
            return _Text(f"{operand.parenthesize(ATOM)}^{_format_value(exponent)}", POWER)
        case {"op": "transpose"}, [operand] if "axes" not in node:
            return _Text(f"{operand.parenthesize(ATOM)}.T")
        case {"op": "index", "key": key}, [operand]:
            return _Text(f"{operand.parenthesize(ATOM)}[{', '.join(map(_format_slice, key))}]")
        case {"op": "take", "indices": indices}, [operand]:
            return _Text(f"{operand.parenthesize(ATOM)}[{_format_value(indices)}]")
        case {"op": "reshape", "shape": [1]}, [operand]:
            return operand
        case {"op": "quad_over_lin"}, [operand, _Text(text="1")]:
            return _format_operation(node | {"op": "sum_squares"}, [operand])
        case {"op": "PSD"}, [operand]:
            return _Text(f"{operand.text} ⪰ 0", RELATION)
    return _Text(f"{node['op']}({', '.join([*(item.text for item in operands), *_format_keys(node)])})")


def _format_keys(node: Node) -> list[str]:
    return [f"{key}={_format_value(value)}" for key, value in node.items() if key not in SILENT_KEYS]


def _format_slice(item: Any) -> str:
    if not isinstance(item, list):
        return str(item)
    return ":".join("" if bound is None else str(bound) for bound in item).removesuffix(":")


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > MAX_INLINE_ENTRIES:
        return _format_shape(value.shape)
    if isinstance(value, list | np.ndarray):
        return f"[{', '.join(map(_format_value, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_shape(shape: Sequence[int]) -> str:
    return f"array({'×'.join(map(str, shape))})"


def _truncate_text(text: str) -> str:
    half = MAX_TEXT_LENGTH // 2
    return text if len(text) <= MAX_TEXT_LENGTH + 3 else f"{text[:half]} … {text[-half:]}"
