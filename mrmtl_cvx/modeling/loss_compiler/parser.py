"""Translates a CVXPY expression into nodes.

Parsing is top-down. `positions` holds, for each row, the flat index of the entry of a subexpression that the
row's loss reads. Stacking, indexing and broadcasting only change `positions`, and a reduction over an axis
parses its argument once for each summand. The recursion must reach z with each row at its own position.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import scipy.sparse as sp

from ..._utils.expressions import cp
from ..._utils.validation import Array, to_dense
from . import atoms
from .nodes import Affine, Composition, Constant, Maximum, Node, Product, combine_linearly

# Atoms whose result consists of entries of their arguments.
REARRANGING_ATOMS = frozenset(
    {"Promote", "broadcast_to", "reshape", "transpose", "index", "special_index"}
    | {"Hstack", "Vstack", "Concatenate"}
)
ONE = Affine(0.0, 1.0)


class UnsupportedExpressionError(Exception):
    """The expression has an atom without a rule, or reads the score of another row."""


class ExpressionParser:
    """Parses one expression. `domain_functions` collects the concave g for which it requires g(z) ≥ 0."""

    def __init__(self, row_count: int) -> None:
        self.row_indices = np.arange(row_count)
        self.domain_functions: list[Node] = []

    def parse_expression(self, expression: cp.Expression, positions: Array) -> Node:
        if not expression.variables():
            return Affine(0.0, _read_constant(expression, positions))
        if isinstance(expression, cp.Variable):
            if not np.array_equal(positions, self.row_indices):
                raise UnsupportedExpressionError
            return Affine(1.0, 0.0)
        # Exact class names, because a subclass may redefine an atom.
        name = type(expression).__name__.removesuffix("Approx")
        if name in REARRANGING_ATOMS:
            return self._parse_rearrangement(expression, positions)
        if name == "MulExpression":
            return self._parse_matrix_product(expression, positions)
        if name in REDUCTION_RULES:
            return REDUCTION_RULES[name](expression, self._parse_summands(expression, positions))
        if name not in ELEMENTWISE_RULES:
            raise UnsupportedExpressionError
        arguments = [
            self.parse_expression(argument, _broadcast_positions(argument, expression, positions))
            for argument in expression.args
        ]
        is_restricted_power = (
            name == "Power" and expression.p.value not in (0, 1) and not is_even_power(expression)
        )
        if name in NONNEGATIVE_DOMAIN_ATOMS or is_restricted_power:
            for argument, node in zip(expression.args, arguments):
                self._require_nonnegative(argument, node)
        if name == "log1p":
            self._require_nonnegative(expression.args[0] + 1, _build_sum(arguments[0], ONE))
        return ELEMENTWISE_RULES[name](expression, *arguments)

    def _require_nonnegative(self, argument: cp.Expression, node: Node) -> None:
        if argument.is_nonneg():
            return
        if not argument.is_concave():  # CVXPY's value and its conic form then define different functions.
            raise UnsupportedExpressionError
        self.domain_functions.append(node)

    def _parse_rearrangement(self, expression: cp.Expression, positions: Array) -> Node:
        """Apply the atom to consecutive integers, to find where each entry comes from."""
        starts = np.cumsum([0, *(argument.size for argument in expression.args)])
        labels = [
            start + np.arange(argument.size, dtype=float).reshape(argument.shape)
            for start, argument in zip(starts, expression.args)
        ]
        sources = np.ravel(expression.numeric(labels))[positions].astype(int)
        index = np.searchsorted(starts, sources[0], side="right") - 1
        if sources.min() < starts[index] or sources.max() >= starts[index + 1]:
            raise UnsupportedExpressionError
        return self.parse_expression(expression.args[index], sources - starts[index])

    def _parse_summands(self, expression: cp.Expression, positions: Array) -> list[Node]:
        """Parse the entries of the first argument that a reduction combines into each row's entry."""
        argument, *others = expression.args
        if any(other.variables() or other.size > 1 for other in others):
            raise UnsupportedExpressionError
        axes = np.arange(argument.ndim) if expression.axis is None else np.atleast_1d(expression.axis)
        labels = np.arange(argument.size).reshape(argument.shape)
        labels = np.moveaxis(labels, axes.tolist(), range(len(axes))).reshape(-1, expression.size)
        return [self.parse_expression(argument, summand[positions]) for summand in labels]

    def _parse_matrix_product(self, expression: cp.Expression, positions: Array) -> Node:
        """Parse a product with a constant matrix as a sum over its nonzero entries."""
        left, right = expression.args
        if max(left.ndim, right.ndim) > 2 or (left.variables() and right.variables()):
            raise UnsupportedExpressionError
        inner_size = left.shape[-1]
        column_count = right.size // inner_size
        rows, columns = np.divmod(positions, column_count)
        if right.variables():
            operand = right
            matrix = sp.csr_array(left.value.reshape(-1, inner_size))[rows]
            stride = column_count
            offsets = columns
        else:
            operand = left
            matrix = sp.csr_array(right.value.reshape(inner_size, -1).T)[columns]
            stride = 1
            offsets = rows * inner_size
        counts = np.diff(matrix.indptr)
        if not counts.all():
            raise UnsupportedExpressionError
        summands = []
        for rank in range(counts.max()):
            entries = matrix.indptr[:-1] + np.minimum(rank, counts - 1)
            node = self.parse_expression(operand, offsets + stride * matrix.indices[entries])
            summands.append((matrix.data[entries] * (rank < counts), node))
        return combine_linearly(*summands)


def _read_constant(expression: cp.Expression, positions: Array) -> Constant:
    """Return each row's entry of a constant expression, or a float if they are all equal."""
    values = np.ravel(to_dense(expression.value))[positions].astype(float)
    if not np.isfinite(values).all():
        raise UnsupportedExpressionError
    return float(values[0]) if (values == values[0]).all() else values


def _broadcast_positions(argument: cp.Expression, result: cp.Expression, positions: Array) -> Array:
    if argument.shape == result.shape:
        return positions
    return np.broadcast_to(np.arange(argument.size).reshape(argument.shape), result.shape).ravel()[positions]


def is_even_power(atom: cp.Expression) -> bool:
    """Return whether `atom` is x^p for p = 2, 4, 8, ..., which CVXPY does not restrict to x ≥ 0."""
    exponent = getattr(atom, "p_used", None)
    return isinstance(exponent, int) and exponent > 1 and exponent.bit_count() == 1


def _is_constant(node: Node) -> bool:
    return isinstance(node, Affine) and not np.any(node.slope)


def _build_sum(*nodes: Node) -> Node:
    return combine_linearly(*((1.0, node) for node in nodes))


def _build_negation(node: Node) -> Node:
    return combine_linearly((-1.0, node))


def _build_product(first: Node, second: Node) -> Node:
    for factor, other in ((first, second), (second, first)):
        if isinstance(factor, Affine) and _is_constant(factor):
            return combine_linearly((factor.offset, other))
    return Product(first, second)


def _build_quotient(numerator: Node, denominator: Node) -> Node:
    if not (isinstance(denominator, Affine) and _is_constant(denominator) and np.all(denominator.offset)):
        raise UnsupportedExpressionError
    return combine_linearly((1 / denominator.offset, numerator))


def _build_composition(atom: Callable[[Array], atoms.Derivatives], node: Node) -> Node:
    if isinstance(node, Affine) and _is_constant(node):
        return Affine(0.0, atom(node.offset)[0])
    return Composition(atom, node)


def _build_power(node: Node, exponent: float) -> Node:
    if exponent == 0:
        return ONE
    if exponent == 1:
        return node
    if exponent >= 2 and np.log2(exponent).is_integer():
        return _build_power(_build_composition(atoms.evaluate_square, node), exponent / 2)
    return _build_composition(partial(atoms.evaluate_power, exponent=exponent), node)


def _build_abs(node: Node) -> Node:
    return _build_composition(atoms.evaluate_abs, node)


def _build_minimum(*nodes: Node) -> Node:
    return _build_negation(reduce(Maximum, map(_build_negation, nodes)))


def _build_relative_entropy(x: Node, y: Node) -> Node:
    """x log(x / y)"""
    return _build_negation(
        _build_sum(
            _build_composition(atoms.evaluate_entropy, x),
            _build_product(x, _build_composition(atoms.evaluate_log, y)),
        )
    )


def _build_log_add_exp(first: Node, second: Node) -> Node:
    return _build_sum(
        first, _build_composition(atoms.evaluate_logistic, _build_sum(second, _build_negation(first)))
    )


def _build_norm(nodes: list[Node], order: float) -> Node:
    if order < 1:
        raise UnsupportedExpressionError
    return _build_power(_build_sum(*(_build_power(_build_abs(node), order) for node in nodes)), 1 / order)


def _build_huber(atom: cp.Expression, node: Node) -> Node:
    return _build_composition(partial(atoms.evaluate_huber, threshold=float(atom.M.value)), node)


def _build_quad_over_lin(atom: cp.Expression, nodes: list[Node]) -> Node:
    squares = _build_sum(*(_build_power(node, 2) for node in nodes))
    return _build_quotient(squares, Affine(0.0, np.asarray(atom.args[1].value).item()))


NONNEGATIVE_DOMAIN_ATOMS = frozenset({"log", "entr", "xexp", "kl_div", "rel_entr"})

# Each rule receives the CVXPY atom and the nodes of its arguments.
ELEMENTWISE_RULES: dict[str, Callable[..., Node]] = {
    "AddExpression": lambda _, *nodes: _build_sum(*nodes),
    "NegExpression": lambda _, x: _build_negation(x),
    "multiply": lambda _, x, y: _build_product(x, y),
    "DivExpression": lambda _, x, y: _build_quotient(x, y),
    "maximum": lambda _, *nodes: reduce(Maximum, nodes),
    "minimum": lambda _, *nodes: _build_minimum(*nodes),
    "abs": lambda _, x: _build_abs(x),
    "Power": lambda atom, x: _build_power(x, float(atom.p.value)),
    "HuberAtom": _build_huber,
    "exp": lambda _, x: _build_composition(atoms.evaluate_exp, x),
    "xexp": lambda _, x: _build_product(x, _build_composition(atoms.evaluate_exp, x)),
    "log": lambda _, x: _build_composition(atoms.evaluate_log, x),
    "log1p": lambda _, x: _build_composition(atoms.evaluate_log, _build_sum(x, ONE)),
    "logistic": lambda _, x: _build_composition(atoms.evaluate_logistic, x),
    "entr": lambda _, x: _build_composition(atoms.evaluate_entropy, x),
    "rel_entr": lambda _, x, y: _build_relative_entropy(x, y),
    "kl_div": lambda _, x, y: _build_sum(_build_relative_entropy(x, y), _build_negation(x), y),
}

# Each rule receives the CVXPY atom and the nodes along the reduced axis.
REDUCTION_RULES: dict[str, Callable[[cp.Expression, list[Node]], Node]] = {
    "Sum": lambda _, nodes: _build_sum(*nodes),
    "max": lambda _, nodes: reduce(Maximum, nodes),
    "min": lambda _, nodes: _build_minimum(*nodes),
    "log_sum_exp": lambda _, nodes: reduce(_build_log_add_exp, nodes),
    "norm1": lambda _, nodes: _build_norm(nodes, 1),
    "norm_inf": lambda _, nodes: reduce(Maximum, map(_build_abs, nodes)),
    "Pnorm": lambda atom, nodes: _build_norm(nodes, float(atom.p)),
    "quad_over_lin": _build_quad_over_lin,
}
