"""From nodes to CVXPY expressions. Nodes may come from a file, so they only select among `OPERATIONS`."""

from collections.abc import Sequence
from typing import Any

from ..._utils.expressions import cp
from ..._utils.validation import Array
from .operations import OPERATIONS, Node

MAX_TREE_SIZE = 10_000_000  # CVXPY visits a shared node once per use, so a short list can be a huge tree.


def validate_nodes(nodes: Sequence[Node], outputs: Sequence[int]) -> None:
    """Raise ValueError unless each node is a known operation on earlier nodes, and `outputs` index nodes."""
    tree_sizes: list[int] = []
    for index, node in enumerate(nodes):
        name = node.get("op") if isinstance(node, dict) else None
        if not isinstance(name, str) or name not in OPERATIONS:
            raise ValueError(f"node {index} has the unknown operation {name!r:.40}")
        unknown = node.keys() - {"op", "args", *OPERATIONS[name].getters}
        if unknown:
            raise ValueError(f"node {index}, {name}, has the unknown key {min(unknown)!r:.40}")
        _check_indices(f"the args of node {index}", node.get("args", []), index)
        tree_sizes.append(1 + sum(tree_sizes[operand] for operand in node.get("args", [])))
        if tree_sizes[-1] > MAX_TREE_SIZE:
            raise ValueError(f"node {index} expands to more than {MAX_TREE_SIZE:,} operations")
    _check_indices("outputs", outputs, len(nodes))


def _check_indices(name: str, indices: object, count: int) -> None:
    if not isinstance(indices, list) or not all(type(item) is int and 0 <= item < count for item in indices):
        raise ValueError(f"{name} must be a list of node indices below {count}, not {indices!r:.40}")


def build_expressions(
    nodes: Sequence[Node],
    argument: cp.Expression,
    targets: Array | None = None,
    shared_variables: dict[int, cp.Variable] | None = None,
) -> list[Any]:
    """Return the expression or constraint of each node.

    Args:
        nodes: validated nodes.
        argument: the value of the node "argument".
        targets: the value of the node "targets".
        shared_variables: the variables with the key "shared", by its value. New ones are added to it.

    Raises:
        ValueError: CVXPY rejects a node.
    """
    expressions: list[Any] = []
    for index, node in enumerate(nodes):
        name = node["op"]
        operands = [expressions[operand] for operand in node.get("args", ())]
        fields = {key: tuple(value) if isinstance(value, list) else value for key, value in node.items()}
        keywords = {key: value for key, value in fields.items() if key not in ("op", "args", "shared")}
        try:
            if name in ("argument", "targets"):
                expression = argument if name == "argument" else cp.Constant(targets)
            else:
                expression = (OPERATIONS[name].build or getattr(cp, name))(*operands, **keywords)
        except Exception as error:  # CVXPY raises even the base class for invalid shapes.
            raise ValueError(f"node {index}, {name}, is invalid: {error!s:.200}") from error
        if "shared" in node and shared_variables is not None:
            expression = shared_variables.setdefault(node["shared"], expression)
        expressions.append(expression)
    return expressions
