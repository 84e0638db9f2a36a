"""Check a saved fit with NumPy alone: python check_fit.py FILE.

FILE comes from `mr.save(fit, path, data=True)`. It claims that the weights W, (tasks, features), and the
graph Laplacian L are each within 1e-6, relative to its norm, of the minimiser given the other, of

    C Σ ω ℓ(y, z) + ‖W‖² + γ (tr(Wᵀ L W) + γ0/2 ‖L − L0‖²) + terms.

Both steps are strongly convex, so a residual of the optimality conditions bounds the distance to the optimum.
The file's points are only hints: a wrong one loosens a bound. Terms, and any loss that is not in `SLOPES`,
are read from the file's cone data. `mrmtl verify` checks that those are the compiled form of the terms.

The exit status is 0 if both bounds hold, 1 if the file is rejected, and 3 if this script cannot check it.
"""

import hashlib
import json
import sys

import numpy as np

TOLERANCE = 1e-6
MAX_BACKWARD_ERROR = 1e-12  # The relative change in the data that may be attributed to rounding.

SLOPES = {  # ∂ℓ/∂z
    "squared": lambda y, z: 2 * (z - y),
    "huber": lambda y, z, delta: 2 * np.clip(z - y, -delta, delta),
    "squared_hinge": lambda y, z: -2 * y * np.maximum(0, 1 - y * z),
    "logistic": lambda y, z: -y * np.exp(-np.logaddexp(0, y * z)),
    "binomial": lambda y, z: np.exp(-np.logaddexp(0, -z)) - y,
    "poisson": lambda y, z: np.exp(z) - y,
    "gamma": lambda y, z: 1 - y * np.exp(-z),
    "tweedie": lambda y, z, power: np.exp((2 - power) * z) - y * np.exp((1 - power) * z),
    "negative_binomial": lambda y, z, dispersion: (np.exp(z) - y) / (1 + dispersion * np.exp(z)),
    "expectile": lambda y, z, q: 2 * np.where(y > z, q, 1 - q) * (z - y),
}


class Sparse:
    """A CSR matrix with both products."""

    def __init__(self, data, indices, indptr, shape):
        self.values = data
        self.rows = np.repeat(np.arange(shape[0]), np.diff(indptr))
        self.columns = indices
        self.shape = shape

    def multiply(self, x, transform=np.positive):
        return np.bincount(self.rows, transform(self.values) * x[self.columns], self.shape[0])

    def multiply_transposed(self, y, transform=np.positive):
        return np.bincount(self.columns, transform(self.values) * y[self.rows], self.shape[1])


def decode_tree(tree, arrays, path):
    """Replace the manifest's references by their arrays."""
    if isinstance(tree, list):
        return [decode_tree(item, arrays, f"{path}.{index}") for index, item in enumerate(tree)]
    if not isinstance(tree, dict):
        return tree
    fields = {key: decode_tree(value, arrays, f"{path}.{key}") for key, value in tree.items()}
    match fields:
        case {"type": "array"}:
            return arrays[path]
        case {"type": "float", "text": text}:
            return float(text)
        case {"type": "tuple", "items": items}:
            return items
        case {"type": "sparse"}:
            return Sparse(fields["data"], fields["indices"], fields["indptr"], fields["shape"])
    return fields


def read_file(path):
    """Return the fit, its proof, and whether the content has the stored digest."""
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    manifest = json.loads(arrays.pop("manifest.json"))
    if "proof" not in manifest:
        raise NotImplementedError("the file is not that of a Solution saved with data=True")
    digest = manifest.pop("digest", None)
    hashes = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()}
    is_intact = digest == hashlib.sha256(json.dumps([manifest, hashes], sort_keys=True).encode()).hexdigest()
    return *(decode_tree(manifest[key], arrays, key) for key in ("model", "proof")), is_intact


def build_laplacian(edges, task_count):
    if "multipliers" in edges:
        raise NotImplementedError("the graph is too large to be stored as edges")
    weights = np.full((task_count, task_count), float(edges.get("uniform", 0)))
    if "weight" in edges:
        np.add.at(weights, (edges["first"], edges["second"]), edges["weight"])
        weights += weights.T
    return np.diag(weights.sum(axis=1)) - weights


def project_onto_cones(v, cones):
    """Return the projection of v onto the product of cones, and the number of rows of each cone."""
    if cones["exponential"] or len(cones["power"]):
        raise NotImplementedError("a term needs exponential or power cones")
    linear_count = cones["zero"] + cones["nonnegative"]
    projected = np.maximum(v, 0)
    projected[: cones["zero"]] = 0
    start = linear_count
    for size in cones["second_order"]:
        height = v[start]
        radius = np.linalg.norm(v[start + 1 : start + size])
        cone = v[start : start + size]
        if radius > height:
            cone = max(height + radius, 0) / 2 * np.r_[1, cone[1:] / (radius or 1)]
        projected[start : start + size] = cone
        start += size
    for order in cones["semidefinite"]:  # A triangle, with its off-diagonal entries times √2.
        i, j = np.triu_indices(order)
        factors = np.where(i == j, 1, np.sqrt(2))
        matrix = np.zeros((order, order))
        matrix[i, j] = matrix[j, i] = v[start : start + len(i)] / factors
        values, vectors = np.linalg.eigh(matrix)
        projected[start : start + len(i)] = (vectors * np.maximum(values, 0) @ vectors.T)[i, j] * factors
        start += len(i)
    triangles = [order * (order + 1) // 2 for order in cones["semidefinite"]]
    return projected, np.array([*[1] * linear_count, *cones["second_order"], *triangles])


def add_cone_residual(point, gradient, magnitude, typical_primal, typical_dual):
    """Add the terms of min f(x) + xᵀPx/2 + cᵀx subject to b − Ax ∈ K to ∇f(x) and to its summands' size.

    The projection gives s ∈ K and y ∈ K* with ⟨s, y⟩ = 0. The gradient is infinite unless s = b − Ax.
    """
    P, c, A, b, cones = (point["program"][key] for key in ("P", "c", "A", "b", "cones"))
    x = point["primal"]
    v = point["slack"] - point["dual"] / point["dual_scales"]
    s, sizes = project_onto_cones(v, cones)
    starts = np.cumsum(sizes) - sizes
    y = np.abs(point["dual_scales"][starts]).repeat(sizes) * (s - v)
    row_sizes = A.multiply(np.maximum(np.abs(x), typical_primal), np.abs) + np.abs(b)
    row_sizes = np.maximum(np.maximum.reduceat(row_sizes, starts).repeat(sizes), typical_primal)
    if not (np.abs(A.multiply(x) + s - b) <= MAX_BACKWARD_ERROR * row_sizes).all():
        gradient += np.inf
    gradient += P.multiply(x) + c + A.multiply_transposed(y)
    dual_sizes = np.full(len(y), max(np.abs(y).max(), typical_dual))
    magnitude += P.multiply(np.abs(x), np.abs) + np.abs(c) + A.multiply_transposed(dual_sizes, np.abs)


def measure_residual(gradient, magnitude, size):
    """Return the norm of the block's residual, if that of every other variable is a rounding error."""
    is_stationary = (np.abs(gradient[size:]) <= MAX_BACKWARD_ERROR * magnitude[size:]).all()
    return np.linalg.norm(gradient[:size]) if is_stationary else np.inf


def has_terms(settings, block):
    graph_terms = ("forbid_edges", "edge_bounds", "degree_bounds", "total_degree", "log_degree")
    terms = settings["constraints"] + settings["penalties"]
    return any((term["type"] in graph_terms or term.get("on") == "L") == (block == "L") for term in terms)


def bound_weights(fit, point, L):
    """‖W − W*‖ ≤ ‖W − V‖ + ‖∇‖/2 for the hint V, since the objective's Hessian is at least 2I."""
    W, rows, settings = (fit[key] for key in ("weights", "rows", "settings"))
    program = point and point.get("program")
    if not program and has_terms(settings, "W"):
        raise NotImplementedError("the terms on W are too large or need exponential or power cones")
    x = point["primal"] if program else np.r_[(point or {}).get("primal", W).ravel(), fit["intercepts"]]
    if point and not program:
        x[W.size :] = point["intercepts"]
    V = x[: W.size].reshape(W.shape)
    gradient = np.zeros(len(x))
    magnitude = np.zeros(len(x))
    gradient[: W.size] = 2 * (V + settings["gamma"] * L @ (V - V[0])).ravel()

    X = rows["X"]
    if isinstance(X, Sparse):
        X = np.column_stack([X.multiply(unit) for unit in np.eye(W.shape[1])])
    task = rows["task"]
    if settings["loss"] and not (program and program["includes_loss"]):
        parameters = dict(settings["loss"])
        name = parameters.pop("type")
        if name not in SLOPES:
            raise NotImplementedError(f"the loss ({name}) is too large or needs exponential or power cones")
        intercepts = slice(W.size, W.size + len(W))
        z = (X * V[task]).sum(axis=1) + rows["offset"] + (x[intercepts][task] if settings["intercept"] else 0)
        slopes, shifted = (
            settings["C"] * rows["sample_weight"] * SLOPES[name](rows["y"], scores, **parameters)
            for scores in (z, z + 1e-6 * (np.abs(z) + np.abs(z).mean()))
        )
        np.add.at(gradient[: W.size].reshape(W.shape), task, slopes[:, None] * X)
        if settings["intercept"]:
            gradient[intercepts] = np.bincount(task, slopes, len(W))
            magnitude[intercepts] = np.bincount(task, np.abs(slopes) + 1e6 * np.abs(shifted - slopes), len(W))
    # A W of zero is measured against a small fraction of the size that the data suggest.
    norm = max(np.linalg.norm(W), 1e-4 * min(np.abs(rows["y"]).mean(), 1) / np.sqrt((X**2).sum() / len(X)))
    if program:
        typical = max(np.abs(V).max(), norm / np.sqrt(W.size))
        add_cone_residual(point, gradient, magnitude, typical, 2 * typical)
    return (np.linalg.norm(W - V) + measure_residual(gradient, magnitude, W.size) / 2) / norm


def bound_graph(fit, point, L, prior):
    """The L-step is a projection of a target T, so it moves by no more than T does."""
    W, settings = (fit[key] for key in ("weights", "settings"))
    i, j = np.triu_indices(len(W), 1)
    program = point and point.get("program")
    if not program and has_terms(settings, "L"):
        raise NotImplementedError("the terms on L are too large or need exponential or power cones")
    if (L[i, j] > 0).any():
        return np.inf
    if settings["gamma"] == 0 and not program:  # Every Laplacian is optimal.
        return 0.0
    target_edges = -prior[i, j] - ((W[i] - W[j]) ** 2).sum(axis=1) / (2 * settings["gamma0"])
    if program:  # x holds the edge weights, then the degrees.
        x = point["primal"]
        edges = x[: len(i)]
        size = len(i) + len(W)
        weight = (
            settings["gamma"] * settings["gamma0"]
            if 0 < settings["gamma"] * settings["gamma0"] < np.inf
            else 1
        )
        gradient = np.zeros(len(x))
        magnitude = np.zeros(len(x))
        gradient[:size] = weight * np.r_[2 * (edges - target_edges), x[len(i) : size] - prior.diagonal()]
        typical = max(np.abs(x[len(i) : size]).max(), 1e-3 * prior.max())
        add_cone_residual(point, gradient, magnitude, typical, weight * typical)
        gradient[: len(i)] /= np.sqrt(2)  # An edge counts twice in ‖L‖².
        nearby = build_laplacian({"first": i, "second": j, "weight": edges}, len(W))
        residual = measure_residual(gradient, magnitude, size) / weight
    else:  # These edges are the exact projection of a T whose diagonal is off by the residual.
        u = point["dual"] if point else np.diag(prior - L)
        edges = np.maximum(target_edges + (u[i] + u[j]) / 2, 0)
        nearby = build_laplacian({"first": i, "second": j, "weight": edges}, len(W))
        residual = np.linalg.norm(np.diag(nearby - prior) + u)
    norm = max(np.linalg.norm(L), 1e-3 * np.linalg.norm(prior.diagonal())) or 1
    return (np.linalg.norm(L - nearby) + residual) / norm


def check_file(path):
    """Print both bounds, and return the exit status."""
    fit, proof, is_intact = read_file(path)
    L, prior = (build_laplacian(edges, len(fit["weights"])) for edges in (fit["graph"], proof["prior"]))
    statuses = {0}
    for block, compute_bound in (
        ("W", lambda: bound_weights(fit, proof["W"], L)),
        ("L", lambda: bound_graph(fit, proof["L"], L, prior)),
    ):
        try:
            bound = compute_bound()
        except NotImplementedError as error:
            print(f"{block}: cannot check, since {error}")
            statuses.add(3)
        else:
            print(f"{block}: within {bound:.1e} of its optimum: {'ok' if bound <= TOLERANCE else 'REJECTED'}")
            statuses.add(0 if bound <= TOLERANCE else 1)
    if not is_intact:
        print("REJECTED: the file was changed after it was saved")
    return 1 if 1 in statuses or not is_intact else max(statuses)


if __name__ == "__main__":
    try:
        sys.exit(check_file(sys.argv[1]))
    except NotImplementedError as error:
        print(f"cannot check, since {error}")
        sys.exit(3)
