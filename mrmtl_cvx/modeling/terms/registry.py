"""The built-in terms, under the names and keys by which model files and case files hold them.

The names and keys are part of both formats, so they never change. A new term takes one line here.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from ..graphs import priors
from . import constraints, losses, multinomial, ordinal, penalties


class Codec:
    """How files hold the objects of one class: as named fields, from which `build` makes an equal object.

    A field is the attribute of the same name, or is computed by a function. `build` takes the fields as
    keyword arguments, and defaults to the class.
    """

    def __init__(
        self,
        kind: type,
        /,
        *attributes: str,
        build: Callable[..., object] | None = None,
        **computed: Callable[[Any], object],
    ) -> None:
        self.kind = kind
        self.build: Callable[..., Any] = build or kind
        self.getters = {name: attrgetter(name) for name in attributes} | computed

    def extract_fields(self, value: object) -> dict[str, Any]:
        return {key: get(value) for key, get in self.getters.items()}


def find_codec_name(kind: type, codecs: Mapping[str, Codec]) -> str | None:
    """Return the name of exactly this class. A subclass has none, since it may behave differently."""
    return next((name for name, codec in codecs.items() if codec.kind is kind), None)


LOSS_CODECS = {
    "squared": Codec(losses.Squared),
    "absolute": Codec(losses.Absolute),
    "huber": Codec(losses.Huber, "delta"),
    "quantile": Codec(losses.Quantile, "q"),
    "epsilon_insensitive": Codec(losses.EpsilonInsensitive, "epsilon"),
    "hinge": Codec(losses.Hinge),
    "squared_hinge": Codec(losses.SquaredHinge),
    "logistic": Codec(losses.Logistic),
    "poisson": Codec(losses.Poisson),
    "binomial": Codec(losses.Binomial),
    "gamma": Codec(losses.Gamma),
    "tweedie": Codec(losses.Tweedie, "power"),
    "negative_binomial": Codec(losses.NegativeBinomial, "dispersion"),
    "expectile": Codec(losses.Expectile, "q"),
    "multinomial": Codec(multinomial.Multinomial, "n_classes"),
    "ordinal": Codec(ordinal.Ordinal, "thresholds"),
}
CONSTRAINT_CODECS = {
    "forbid_edges": Codec(constraints.ForbidEdges, "pairs"),
    "edge_bounds": Codec(constraints.EdgeBounds, "lower", "upper", "pairs"),
    "degree_bounds": Codec(constraints.DegreeBounds, "lower", "upper"),
    "total_degree": Codec(constraints.TotalDegree, "total"),
    "weight_bounds": Codec(constraints.WeightBounds, "lower", "upper"),
}
PENALTY_CODECS = {
    "l1": Codec(penalties.L1, "strength"),
    "l21": Codec(penalties.L21, "strength"),
    "trace_norm": Codec(penalties.TraceNorm, "strength"),
    "log_degree": Codec(penalties.LogDegree, "strength"),
}
PRIOR_CODECS = {
    "complete": Codec(priors.Complete, "weight"),
    "edge_list": Codec(priors.EdgeList, "edges"),
    "chain": Codec(priors.Chain, "order", "weight"),
    "adjacency": Codec(priors.Adjacency, "matrix", "tasks"),
    "clusters": Codec(priors.Clusters, "assignment", "within", "between"),
}
TERM_CODECS = LOSS_CODECS | CONSTRAINT_CODECS | PENALTY_CODECS | PRIOR_CODECS
