"""A user's terms as data: expression graphs, which files can hold and which no later assignment changes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._utils.expressions import cp, validate_constraints, validate_expression
from ..._utils.validation import Array
from ..expression_graph import (
    Node,
    NodeRecorder,
    UnknownAtomError,
    build_expressions,
    format_nodes,
    validate_nodes,
)
from .constraints import Constraint
from .declared import is_builtin
from .losses import Logistic, Loss, Poisson
from .mapped import MappedTerm, remove_maps
from .penalties import Penalty
from .registry import Codec
from .term import Term, validate_argument_name

if TYPE_CHECKING:
    from ..problem import Problem

INVERSE_LINKS: dict[str, Callable[[Array], Array]] = {
    "identity": np.asarray,
    "log": Poisson().inverse_link,
    "logit": Logistic().inverse_link,
}
LINK_PROBES = np.array([-30, -3, -0.4, 0.1, 2, 30])


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RecordedTerm:
    """The nodes of a term, and the indices of those that it returns. `shape` is its argument's."""

    nodes: list[Node]
    outputs: list[int]
    shape: tuple[int, ...]
    on: str

    def __post_init__(self) -> None:
        validate_argument_name(self.on)
        validate_nodes(self.nodes, self.outputs)
        if len(self.outputs) != 1 and not isinstance(self, Constraint):
            raise ValueError(f"a loss or a penalty must have one output, not {len(self.outputs)}")

    @property
    def text(self) -> str:
        """The printed form."""
        return format_nodes(self.nodes, self.outputs, "z" if self.on == "scores" else self.on)

    def build_outputs(self, argument: cp.Expression, **leaves: Any) -> list[Any]:
        if self.shape and argument.shape != tuple(self.shape):
            raise ValueError(f"{self!r} was saved for the shape {tuple(self.shape)}, not {argument.shape}")
        expressions = build_expressions(self.nodes, argument, **leaves)
        return [expressions[index] for index in self.outputs]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.text})"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RecordedPenalty(RecordedTerm, Penalty):
    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        return validate_expression(self.build_outputs(variable)[0], variable, (), repr(self))


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RecordedConstraint(RecordedTerm, Constraint):
    shared_variables: dict[int, Any] = field(default_factory=dict)  # See `link_constraints`.

    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        outputs = self.build_outputs(variable, shared_variables=self.shared_variables)
        return validate_constraints(outputs, repr(self))


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RecordedLoss(RecordedTerm, Loss):
    """A loss of the scores z and the targets y.

    Attributes:
        link: a key of `INVERSE_LINKS`, or None for any other `inverse_link`, which is code.
        is_binary: whether the targets are −1 and +1.
        targets: the only y for which the nodes are valid, if they hold constants that depend on the rows.
    """

    shape: tuple[int, ...] = ()
    on: str = "scores"
    link: str | None = "identity"
    is_binary: bool = False
    targets: Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.link is not None and self.link not in INVERSE_LINKS:
            raise ValueError(f"link must be one of {', '.join(INVERSE_LINKS)}, not {self.link!r:.40}")
        vars(self)["binary"] = self.is_binary

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        if self.targets is not None and not np.array_equal(y, self.targets):
            raise ValueError(
                f"{self!r} holds constants for the rows that it was saved with; declare it again for other y"
            )
        return validate_expression(self.build_outputs(z, targets=y)[0], z, y.shape, repr(self))

    def inverse_link(self, z: Array) -> Array:
        if self.link is None:
            raise ValueError(
                f"{self!r} was saved without its inverse_link, which is code; apply it to problem.scores"
            )
        return INVERSE_LINKS[self.link](z)

    @property
    def has_link(self) -> bool:
        return self.link != "identity"

    def as_binary(self) -> Loss:
        return replace(self, is_binary=True)


def _build_codec(kind: type[RecordedTerm], *keys: str) -> Codec:
    """The key "text" is for people, and reading ignores it."""
    return Codec(kind, "text", *keys, "nodes", "outputs", build=lambda text="", **fields: kind(**fields))


RECORDED_CODECS = {
    "declared_loss": _build_codec(RecordedLoss, "link", "is_binary", "targets"),
    "declared_penalty": _build_codec(RecordedPenalty, "on", "shape"),
    "declared_constraint": _build_codec(RecordedConstraint, "on", "shape"),
}


def link_constraints(constraints: Iterable[Constraint]) -> None:
    """Make recorded constraints that were created one by one use the same shared variables."""
    shared_variables: dict[int, Any] = {}
    for constraint in constraints:
        inner = remove_maps(constraint)
        if isinstance(inner, RecordedConstraint):
            vars(inner)["shared_variables"] = shared_variables


def record_terms(problem: Problem) -> dict[str, Any]:
    """Return the arguments of `problem.replace` that turn the user's terms into data.

    A term with an atom of the user's own is left as it is.
    """
    changes: dict[str, Any] = {}
    if not is_builtin(problem.loss) and not isinstance(problem.loss, RecordedLoss):
        with suppress(UnknownAtomError):
            changes["loss"] = _record_loss(problem.loss, problem.y)
    for name in ("constraints", "penalties"):
        if not all(map(is_builtin, getattr(problem, name))):
            changes[name] = _record_term_list(getattr(problem, name), problem)
    link_constraints(changes.get("constraints", ()))
    return changes


def _record_term_list(terms: Sequence[Term], problem: Problem) -> list[Term]:
    declarations = {}
    for index, term in enumerate(terms):
        shape = problem.get_argument_shape(term.on)
        if isinstance(term, MappedTerm):
            shape = (problem.n_tasks, term.maps[0].matrix.shape[1])
            term = term.term
        if not is_builtin(term):
            argument = cp.Variable(shape, symmetric=term.on == "L")
            declarations[index] = (argument, _declare_outputs(term, argument, problem.tasks))
    use_counts = Counter(
        variable_id
        for _, outputs in declarations.values()
        for variable_id in dict.fromkeys(variable.id for item in outputs for variable in item.variables())
    )
    shared_ids = [variable_id for variable_id, count in use_counts.items() if count > 1]
    shared_variables = {variable_id: number for number, variable_id in enumerate(shared_ids, 1)}

    recorded = list(terms)
    for index, (argument, outputs) in declarations.items():
        recorder = NodeRecorder(argument, shared_variables=shared_variables)
        term = terms[index]
        recorded_type = RecordedPenalty if isinstance(term, Penalty) else RecordedConstraint
        with suppress(UnknownAtomError):
            indices = [recorder.record_expression(output) for output in outputs]
            inner = recorded_type(nodes=recorder.nodes, outputs=indices, shape=argument.shape, on=term.on)
            recorded[index] = replace(term, term=inner) if isinstance(term, MappedTerm) else inner
    return recorded


def _declare_outputs(term: Term, argument: cp.Variable, tasks: Array) -> list[Any]:
    if isinstance(term, Penalty):
        return [validate_expression(term.cvxpy(argument), argument, (), repr(term))]
    assert isinstance(term, Constraint)
    return validate_constraints(term.cvxpy(argument, tasks), repr(term))


def _record_loss(loss: Loss, y: Array) -> RecordedLoss:
    """The loss is valid for any targets if each half of y gives the same nodes as y itself."""

    def record_nodes(targets: Array) -> list[Node]:
        z = cp.Variable(len(targets))
        recorder = NodeRecorder(z, targets)
        recorder.record_expression(validate_expression(loss.cvxpy(targets, z), z, targets.shape, repr(loss)))
        return recorder.nodes

    nodes = record_nodes(y)
    is_general = False
    if not any(isinstance(value, np.ndarray) for node in nodes for value in node.values()):
        with suppress(Exception):  # The user's function may accept only its own rows.
            is_general = all(record_nodes(half) == nodes for half in np.array_split(y, 2))
    with np.errstate(all="ignore"):
        means = loss.inverse_link(LINK_PROBES)
    links = [
        name
        for name, invert in INVERSE_LINKS.items()
        if np.allclose(invert(LINK_PROBES), means, 1e-12, 1e-15)
    ]
    return RecordedLoss(
        nodes=nodes,
        outputs=[len(nodes) - 1],
        link=links[0] if links else None,
        is_binary=loss.binary,
        targets=None if is_general else y,
    )
