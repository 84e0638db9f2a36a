"""The operations of an expression graph, under the names and keys by which files hold them.

Those names and keys never change. Most are those of a public CVXPY function and its keyword arguments.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..._utils.expressions import cp

type Node = dict[str, Any]


class Operation:
    """How to read one CVXPY class, and how to build an equal expression.

    Args:
        class_name: the class, if its name is not the operation's.
        *attributes: the keys that are attributes of the same name.
        build: takes the arguments, then the keys. The default is CVXPY's function of the operation's name.
        **computed: the other keys, each with a function of the expression.
    """

    def __init__(
        self,
        class_name: str | None = None,
        /,
        *attributes: str,
        build: Callable[..., Any] | None = None,
        **computed: Callable[[Any], object],
    ) -> None:
        self.class_name = class_name
        self.build = build
        self.getters = {name: attrgetter(name) for name in attributes} | computed


def _is_approximation(atom: cp.Expression) -> bool:
    return type(atom).__name__.endswith("Approx")


def _build_sparse_constant(shape: tuple[int, int], rows: Any, columns: Any, values: Any) -> cp.Expression:
    indices = (np.asarray(rows, dtype=int), np.asarray(columns, dtype=int))
    return cp.Constant(sp.csc_array((np.asarray(values), indices), shape=shape))


def _build_variable(shape: tuple[int, ...], bounds: Any = None, sparsity: Any = None, **flags: bool) -> Any:
    return cp.Variable(
        shape,
        bounds=bounds and [np.asarray(bound, dtype=float) for bound in bounds],
        sparsity=tuple(np.asarray(axis, dtype=int) for axis in sparsity) if sparsity else False,
        **flags,
    )


def _build_index(x: cp.Expression, key: tuple[Any, ...]) -> cp.Expression:
    return x[tuple(item if isinstance(item, int) else slice(*item) for item in key)]


def _build_wrap(name: str, x: cp.Expression) -> cp.Expression:
    return getattr(cp.atoms.affine.wraps, name)(x)


AXIS_KEYS = ("axis", "keepdims")
VARIABLE_KEYS = (
    *("nonneg", "nonpos", "pos", "neg", "symmetric", "diag", "PSD", "NSD"),
    *("complex", "imag", "hermitian", "bounds", "sparsity"),
)
KEYLESS_FUNCTIONS = (
    *("abs", "conj", "convolve", "dotsort", "entr", "exp", "imag", "kl_div", "kron", "lambda_max"),
    *("log", "log1p", "log_det", "logistic", "maximum", "minimum", "multiply", "normNuc", "real"),
    *("rel_entr", "sigma_max", "tr_inv", "upper_tri", "xexp", "ExpCone", "NonNeg", "PSD", "Zero"),
)
REDUCTIONS = ("log_sum_exp", "max", "min", "norm1", "norm_inf", "quad_over_lin")
WRAPS = ("hermitian", "nonneg", "nonpos", "nsd", "psd", "skew_symmetric", "symmetric")

OPERATIONS = {
    **{name: Operation() for name in KEYLESS_FUNCTIONS},
    **{name: Operation(None, *AXIS_KEYS) for name in REDUCTIONS},
    **{f"{name}_wrap": Operation(build=partial(_build_wrap, f"{name}_wrap")) for name in WRAPS},
    "add": Operation("AddExpression", build=lambda *summands: reduce(operator.add, summands)),
    "negate": Operation("NegExpression", build=operator.neg),
    "divide": Operation("DivExpression", build=operator.truediv),
    "matmul": Operation("MulExpression", build=operator.matmul),
    "equal": Operation("Equality", build=operator.eq),
    "less_equal": Operation("Inequality", build=operator.le),
    "broadcast_to": Operation(None, "shape"),
    "promote": Operation("Promote", "shape"),
    "reshape": Operation(None, "shape", "order"),
    "transpose": Operation(None, "axes"),
    "hstack": Operation("Hstack", build=lambda *parts: cp.hstack(parts)),
    "vstack": Operation("Vstack", build=lambda *parts: cp.vstack(parts)),
    "concatenate": Operation(
        "Concatenate", "axis", build=lambda *parts, axis=None: cp.concatenate([*parts], axis)
    ),
    "diag": Operation(None, "k"),
    "trace": Operation("Trace"),
    "sum": Operation("Sum", *AXIS_KEYS),
    "cumsum": Operation(None, "axis"),
    "cummax": Operation(None, "axis"),
    "sum_largest": Operation(None, "k", *AXIS_KEYS),
    "lambda_sum_largest": Operation(None, "k"),
    "power": Operation("Power", "p", "max_denom", approx=_is_approximation),
    "pnorm": Operation(
        "Pnorm", *AXIS_KEYS, "max_denom", p=attrgetter("original_p"), approx=_is_approximation
    ),
    "geo_mean": Operation(
        "GeoMean", *AXIS_KEYS, "max_denom", p=lambda atom: atom.get_data()[0], approx=_is_approximation
    ),
    "huber": Operation("HuberAtom", "M"),
    "huber_perspective": Operation("HuberPerspectiveAtom", "M", build=lambda x, t, M: cp.huber(x, M, t)),
    "quad_form": Operation("QuadForm"),
    "matrix_frac": Operation("MatrixFrac"),
    "von_neumann_entr": Operation(None, "quad_approx"),
    "quantum_rel_entr": Operation(None, "quad_approx"),
    "perspective": Operation("PerspectiveAtom"),
    "suppfunc": Operation(
        "SuppFuncAtom", build=lambda y, x, *constraints: cp.suppfunc(x, list(constraints))(y)
    ),
    "indicator": Operation(build=lambda *constraints: cp.transforms.indicator(list(constraints))),
    "SOC": Operation(None, "axis"),
    "RSOC": Operation(None, "axis"),
    "PowCone3D": Operation(None, "alpha"),
    "PowConeND": Operation(None, "axis", "alpha"),
    "RelEntrConeQuad": Operation(None, "m", "k"),
    # The recorder computes the keys of the rest. The caller of `build_expressions` supplies the first two.
    "argument": Operation(),
    "targets": Operation(),
    "constant": Operation(None, "value", build=lambda value: cp.Constant(np.asarray(value))),
    "sparse_constant": Operation(None, "shape", "rows", "columns", "values", build=_build_sparse_constant),
    "variable": Operation(None, "shape", "shared", *VARIABLE_KEYS, build=_build_variable),
    "index": Operation(None, "key", build=_build_index),
    "take": Operation(
        None, "indices", build=lambda x, indices: x[np.unravel_index(np.asarray(indices, dtype=int), x.shape)]
    ),
}
OPERATION_NAMES = {operation.class_name or name: name for name, operation in OPERATIONS.items()} | {
    "conv": "convolve",
    "diag_mat": "diag",
    "diag_vec": "diag",
}
