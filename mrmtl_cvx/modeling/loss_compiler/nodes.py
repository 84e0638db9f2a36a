"""Functions of each row's score z, which evaluate their first two derivatives by the chain rule.

A constant is a scalar, or an array whose last axis is the rows. z has shape (rows,) or (points, rows), and
results broadcast to it. At a kink, the slope is that of either side.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._utils.validation import Array
from .atoms import Derivatives

type Constant = Any  # A float or an `Array`.


class Node(ABC):
    @abstractmethod
    def evaluate(self, z: Array) -> Derivatives:
        """Return the value, the slope and the curvature."""

    def compute_magnitude(self, z: Array) -> Array:
        """Return a running error bound: the value's rounding error in units of the machine epsilon."""
        raise NotImplementedError

    @property
    def children(self) -> list[Node]:
        return [field for field in vars(self).values() if isinstance(field, Node)]

    def iterate_nodes(self) -> Iterator[Node]:
        """Yield the nodes of this tree, each after its children."""
        for child in self.children:
            yield from child.iterate_nodes()
        yield self


@dataclass(frozen=True, eq=False)
class Affine(Node):
    """slope · z + offset"""

    slope: Constant
    offset: Constant

    def evaluate(self, z: Array) -> tuple[Array, Constant, Constant]:
        return self.slope * z + self.offset, self.slope, 0.0

    def compute_magnitude(self, z: Array) -> Array:
        return np.abs(self.slope * z) + np.abs(self.offset)


@dataclass(frozen=True, eq=False)
class Sum(Node):
    """affine + Σ coefficient · term"""

    affine: Affine
    coefficients: tuple[Constant, ...]
    terms: tuple[Node, ...]

    @property
    def children(self) -> list[Node]:
        return list(self.terms)

    def evaluate(self, z: Array) -> Derivatives:
        value, slope, curvature = self.affine.evaluate(z)
        for coefficient, term in zip(self.coefficients, self.terms):
            term_value, term_slope, term_curvature = term.evaluate(z)
            value = value + coefficient * term_value
            slope = slope + coefficient * term_slope
            curvature = curvature + coefficient * term_curvature
        return value, slope, curvature

    def compute_magnitude(self, z: Array) -> Array:
        magnitude = self.affine.compute_magnitude(z)
        for coefficient, term in zip(self.coefficients, self.terms):
            magnitude = magnitude + np.abs(coefficient) * term.compute_magnitude(z)
        return magnitude


@dataclass(frozen=True, eq=False)
class Composition(Node):
    """atom(argument), for a function from `atoms`."""

    atom: Callable[[Array], Derivatives]
    argument: Node

    def evaluate(self, z: Array) -> Derivatives:
        inner_value, inner_slope, inner_curvature = self.argument.evaluate(z)
        value, outer_slope, outer_curvature = self.atom(inner_value)
        curvature = outer_curvature * (inner_slope * inner_slope)
        if not isinstance(self.argument, Affine):
            curvature = curvature + outer_slope * inner_curvature
        return value, outer_slope * inner_slope, curvature

    def compute_magnitude(self, z: Array) -> Array:
        value, slope, _ = self.atom(self.argument.evaluate(z)[0])
        return np.abs(value) + np.abs(slope) * self.argument.compute_magnitude(z)


@dataclass(frozen=True, eq=False)
class Maximum(Node):
    first: Node
    second: Node

    def evaluate(self, z: Array) -> Derivatives:
        first = self.first.evaluate(z)
        second = self.second.evaluate(z)
        is_first = first[0] >= second[0]
        value, slope, curvature = (np.where(is_first, *pair) for pair in zip(first, second))
        return value, slope, curvature

    def compute_magnitude(self, z: Array) -> Array:
        return np.maximum(self.first.compute_magnitude(z), self.second.compute_magnitude(z))


@dataclass(frozen=True, eq=False)
class Product(Node):
    first: Node
    second: Node

    def evaluate(self, z: Array) -> Derivatives:
        u, du, ddu = self.first.evaluate(z)
        v, dv, ddv = self.second.evaluate(z)
        return u * v, du * v + u * dv, ddu * v + 2 * du * dv + u * ddv

    def compute_magnitude(self, z: Array) -> Array:
        return self.first.compute_magnitude(z) * self.second.compute_magnitude(z)


@dataclass(frozen=True, eq=False)
class Extension(Node):
    """`function` on [lower, upper], extended quadratically past a barrier and otherwise linearly."""

    function: Node
    bounds: Array  # (2, rows): lower and upper
    is_barrier: Array  # (2, rows)

    def evaluate(self, z: Array) -> Derivatives:
        clipped = np.minimum(np.maximum(z, self.bounds[0]), self.bounds[1])
        value, slope, curvature = self.function.evaluate(clipped)
        excess = z - clipped
        if not excess.any():
            return value, slope, curvature
        is_curved = (excess == 0) | np.where(excess < 0, *self.is_barrier)
        curvature = curvature * is_curved
        slope_change = curvature * excess
        return value + (slope + slope_change / 2) * excess, slope + slope_change, curvature

    def compute_magnitude(self, z: Array) -> Array:
        return self.function.compute_magnitude(z)


@dataclass(frozen=True, eq=False)
class Remainder(Node):
    """`function` minus its kinks, which is differentiable. z must have shape (rows,).

    Within `radius` of a kink, rounding decides which branch `function` takes, so z is moved to the right.
    """

    function: Node
    kinks: Array  # (3, kinks, rows): at, left and right
    radius: Array  # (kinks, rows)

    def evaluate(self, z: Array) -> Derivatives:
        at, left, right = self.kinks
        is_near = np.abs(z - at) < self.radius
        z = np.maximum(z, np.where(is_near, at + self.radius, -np.inf).max(axis=0))
        value, slope, curvature = self.function.evaluate(z)
        residuals = z - at
        kink_slopes = np.where(residuals > 0, right, left)
        return value - (kink_slopes * residuals).sum(axis=0), slope - kink_slopes.sum(axis=0), curvature


def combine_linearly(*pairs: tuple[Constant, Node]) -> Node:
    """Return Σ coefficient · node, with nested sums flattened and affine parts merged."""
    affine = Affine(0.0, 0.0)
    coefficients: list[Constant] = []
    terms: list[Node] = []
    for coefficient, node in pairs:
        if isinstance(node, Sum):
            coefficients.extend(coefficient * inner for inner in node.coefficients)
            terms.extend(node.terms)
            node = node.affine
        if isinstance(node, Affine):
            affine = Affine(
                affine.slope + coefficient * node.slope, affine.offset + coefficient * node.offset
            )
        else:
            coefficients.append(coefficient)
            terms.append(node)
    return Sum(affine, tuple(coefficients), tuple(terms)) if terms else affine


def select_rows(value: Any, index: Array | slice) -> Any:
    """Return a node, a constant or a tuple of them, restricted to the rows `index`."""
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value[..., index])
    if isinstance(value, tuple):
        return tuple(select_rows(item, index) for item in value)
    if isinstance(value, Node):
        node: Any = value
        return replace(node, **{name: select_rows(field, index) for name, field in vars(node).items()})
    return value
