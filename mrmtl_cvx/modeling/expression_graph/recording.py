"""From CVXPY expressions to nodes."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..._utils.expressions import cp
from ..._utils.validation import Array
from ..indicators import inline_partial_problem
from .operations import OPERATION_NAMES, OPERATIONS, VARIABLE_KEYS, Node

BROADCASTING_OPERATIONS = ("add", "multiply", "divide")


class UnknownAtomError(TypeError):
    """An expression has an atom that is not CVXPY's own, so it is code."""


class NodeRecorder:
    """Appends expressions to `nodes`. A parameter becomes a constant with its current value.

    Args:
        argument: the variable that becomes the node "argument".
        targets: constants that equal it become the node "targets".
        shared_variables: a number for the id of each variable that other terms use too.
    """

    def __init__(
        self, argument: cp.Variable, targets: Array | None = None, shared_variables: Mapping[int, int] = {}
    ) -> None:
        self.nodes: list[Node] = [{"op": "argument"}]
        self.targets = targets
        self.shared_variables = shared_variables
        # Holding each expression keeps its id from being reused.
        self._recorded: dict[int, tuple[object, int]] = {id(argument): (argument, 0)}

    def record_expression(self, expression: Any) -> int:
        """Return the index of the node of an expression or a constraint, adding it if it is new."""
        if id(expression) not in self._recorded:
            self._recorded[id(expression)] = (expression, self._add_expression(expression))
        return self._recorded[id(expression)][1]

    def _add_expression(self, expression: Any) -> int:
        if isinstance(expression, cp.Variable):
            flags = {key: expression.attributes[key] or None for key in VARIABLE_KEYS}
            shared = self.shared_variables.get(expression.id)
            return self._add_node("variable", shape=expression.shape, shared=shared, **flags)
        class_name = type(expression).__name__.removesuffix("Approx")
        if not type(expression).__module__.startswith("cvxpy."):
            class_name = ""
        if class_name in ("index", "special_index"):
            return self._add_index(expression.args[0], expression.get_data()[-1])
        if class_name == "PartialProblem":
            return self.record_expression(inline_partial_problem(expression))
        if class_name in OPERATION_NAMES:
            name = OPERATION_NAMES[class_name]
            fields = {key: get(expression) for key, get in OPERATIONS[name].getters.items()}
            return self._add_node(name, _get_operands(name, expression), **fields)
        if expression.variables():
            raise UnknownAtomError(f"{type(expression).__name__} is not one of CVXPY's convex atoms")
        return self._add_constant(expression.value)

    def _add_constant(self, value: Any) -> int:
        if sp.issparse(value):
            matrix = sp.coo_array(value)
            return self._add_node(
                "sparse_constant", shape=matrix.shape, rows=matrix.row, columns=matrix.col, values=matrix.data
            )
        if self.targets is not None and np.array_equal(value, self.targets):
            return self._add_node("targets")
        return self._add_node("constant", value=value)

    def _add_index(self, operand: cp.Expression, key: Any) -> int:
        items = key if isinstance(key, tuple) else (key,)
        if all(isinstance(item, int | np.integer | slice) for item in items):
            bounds = [[k.start, k.stop, k.step] if isinstance(k, slice) else k for k in items]
            return self._add_node("index", [operand], key=bounds)
        return self._add_node("take", [operand], indices=np.arange(operand.size).reshape(operand.shape)[key])

    def _add_node(self, name: str, operands: Sequence[Any] = (), /, **fields: object) -> int:
        node: Node = {"op": name}
        if operands:
            node["args"] = [self.record_expression(operand) for operand in operands]
        self.nodes.append(
            node | {key: _copy_value(value) for key, value in fields.items() if value is not None}
        )
        return len(self.nodes) - 1


def _get_operands(name: str, expression: Any) -> list[Any]:
    if name == "perspective":
        operands = [expression.f, expression.args[0], expression.f_recession]
        return [operand for operand in operands if operand is not None]
    if name == "suppfunc":
        support_function = expression.get_data()[0]
        return [*expression.args, support_function.x, *support_function.constraints]
    if name in BROADCASTING_OPERATIONS:  # CVXPY inserts the same broadcasts when it builds the expression.
        operands = [
            operand.args[0] if type(operand).__name__ in ("Promote", "broadcast_to") else operand
            for operand in expression.args
        ]
        if np.broadcast_shapes(*(operand.shape for operand in operands)) == expression.shape:
            return operands
    return list(expression.args)


def _copy_value(value: Any) -> object:
    """Return a key's value as a Python scalar, a list or a new array."""
    if isinstance(value, cp.Expression):
        value = value.value
    if isinstance(value, list | tuple):
        return [_copy_value(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return np.array(value) if value.ndim else value.item()
    return float(value) if isinstance(value, Fraction) else value
