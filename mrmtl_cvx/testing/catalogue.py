"""The cases that ship with the package, and seeded random cases."""

import re
from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.validation import validate_integer
from ..modeling import Problem
from ..modeling.graphs.priors import Chain
from ..modeling.terms.constraints import DegreeBounds, EdgeBounds, ForbidEdges, WeightBounds
from ..modeling.terms.losses import LOSSES, NAMED_LOSSES, as_loss
from ..modeling.terms.penalties import L1, L21
from .case import Case, make_case
from .formats import read_case
from .steps import clip_to_graph
from .targets import sample_targets

type Losses = str | Iterable[str] | None


def case_files() -> list[Path]:
    """Return the paths of the catalogue's JSON files, sorted by name."""
    return sorted(Path(str(files("mrmtl_cvx.problems"))).glob("*.json"))


def cases(loss: Losses = None, *, plain: bool | None = None, exact: bool | None = None) -> list[Case]:
    """Select cases from the catalogue. A filter that is None keeps all cases.

    Args:
        loss: the name of a loss, or a list of names.
        plain: True keeps the paper's problem: no constraint, penalty, prior, row weight, offset,
            intercept, task without rows or infinite gamma0. False keeps the other cases.
        exact: True keeps the cases whose answers were derived without a numerical solver.

    Returns:
        The cases, which `pytest.mark.parametrize` identifies by name.

    Raises:
        ValueError: if a loss name is unknown.
    """
    loss_types = [NAMED_LOSSES[name] for name in _validate_loss_names(loss, NAMED_LOSSES)]
    return [
        case
        for case in _load_catalogue().values()
        if type(case.problem.loss) in loss_types
        and plain in (None, case.plain)
        and exact in (None, case.exact)
    ]


def get_case(name: str) -> Case:
    """Look up a case.

    Args:
        name: the name of a case of the catalogue or of `random_cases`.

    Returns:
        The case.

    Raises:
        ValueError: if no case has this name.
    """
    if name in _load_catalogue():
        return _load_catalogue()[name]
    match = re.fullmatch(r"random-(\w+)-(plain|extended)-(\d+)-(\d+)", name)
    if match and match[1] in LOSSES:
        return _generate_case(match[1], match[2] == "plain", int(match[3]), int(match[4]))
    raise ValueError(
        f"there is no case named {name!r} in the catalogue, which `mrmtl verify --list` shows; "
        "for another case, give its file or its directory"
    )


def random_cases(n: int = 20, loss: Losses = None, *, plain: bool | None = None, seed: int = 0) -> list[Case]:
    """Generate random cases with up to 7 tasks and 5 features.

    Args:
        n: the number of cases.
        loss, plain: as in `cases`, without "multinomial" and "ordinal".
        seed: the random seed.

    Returns:
        The cases, which cycle through the selected losses.

    Raises:
        ValueError: if a loss name is unknown, or `n` or `seed` is negative.
    """
    names = _validate_loss_names(loss, LOSSES)
    seed = validate_integer("seed", seed, 0)
    return [
        _generate_case(names[k % len(names)], k // len(names) % 2 == 0 if plain is None else plain, seed, k)
        for k in range(validate_integer("n", n, 0))
    ]


@cache
def _load_catalogue() -> dict[str, Case]:
    return {case.name: case for case in map(read_case, case_files()) if isinstance(case, Case)}


def _validate_loss_names(loss: Losses, known: Collection[str]) -> list[str]:
    if loss is None:
        return sorted(known)
    names = loss if isinstance(loss, list | tuple | set) else [loss]
    if not names or not all(isinstance(name, str) and name in known for name in names):
        raise ValueError(f"loss must be one or a list of the names {', '.join(known)}, not {loss!r}")
    return sorted(map(str, names))


@lru_cache(maxsize=256)
def _generate_case(loss: str, plain: bool, seed: int, index: int) -> Case:
    rng = np.random.default_rng([seed, index])
    n = rng.integers(2, 8)
    d = rng.integers(1, 6)
    task = rng.permutation(np.repeat(np.arange(n), rng.integers(1, 9, n)))
    X = rng.normal(size=(len(task), d))
    W = rng.normal(size=(n, d))
    scores = (X * W[task]).sum(axis=1) + rng.normal(scale=0.5, size=len(task))
    y = sample_targets(as_loss(loss), scores, rng)
    C, gamma, gamma0 = 10 ** rng.uniform(-0.7, 0.7, 3)
    extensions: list[dict[str, Any]] = [
        {"sample_weight": rng.uniform(0.2, 3, len(y))},
        {"offset": rng.normal(size=len(y))},
        {"prior": Chain()},
        {"constraints": [ForbidEdges([(0, 1)])]},
        {"constraints": [EdgeBounds(0.1, 0.8)]},
        {"constraints": [DegreeBounds(0.5, 1.5)]},
        {"penalties": [L21(0.5)]},
        {"constraints": [WeightBounds(-0.2, 0.4)]},
        {"penalties": [L1(0.5)]},
    ]
    extension = {} if plain else extensions[rng.integers(len(extensions))]
    problem = Problem(X, y, task, loss, C, gamma, gamma0, **extension)
    name = f"random-{loss}-{'plain' if plain else 'extended'}-{seed}-{index}"
    L = clip_to_graph(rng.normal(size=(n, n))).laplacian()
    return make_case(name, problem, L, W, purpose="A seeded random problem.")
