"""A problem's objective and constraints as a formula, in text and in LaTeX."""

import re
from typing import TYPE_CHECKING

import numpy as np

from .._utils.display import format_term
from .terms.losses import Loss
from .terms.mapped import MappedTerm
from .terms.recorded import RecordedTerm
from .terms.registry import TERM_CODECS, find_codec_name
from .terms.term import Term
from .terms.zero_loss import ZeroLoss

if TYPE_CHECKING:
    from .problem import Problem

# By codec name, with its keys as fields. Any other built-in term prints as its repr.
FORMULAS = {
    "squared": "(y - z)^2",
    "absolute": "|y - z|",
    "huber": "huber(y - z, {delta:g})",
    "quantile": "max({q:g} · (y - z), (1 - {q:g}) · (z - y))",
    "epsilon_insensitive": "max(0, |y - z| - {epsilon:g})",
    "hinge": "max(0, 1 - y · z)",
    "squared_hinge": "max(0, 1 - y · z)^2",
    "logistic": "log(1 + exp(-y · z))",
    "binomial": "log(1 + exp(z)) - y · z",
    "poisson": "exp(z) - y · z",
    "negative_binomial": "(y + 1/{dispersion:g}) · log(1 + {dispersion:g} · exp(z)) - y · z",
    "gamma": "y · exp(-z) + z",
    "tweedie": "exp((2 - {power:g}) · z)/(2 - {power:g}) + y · exp((1 - {power:g}) · z)/({power:g} - 1)",
    "expectile": "{q:g} · max(0, y - z)^2 + (1 - {q:g}) · max(0, z - y)^2",
    "multinomial": "log(sum(exp(z))) - z[y]",
    "ordinal": "-log(expit(threshold[y] - z) - expit(threshold[y - 1] - z))",
    "l1": "{strength:g} · sum(|W|)",
    "l21": "{strength:g} · sum(norm(W, axis=0))",
    "trace_norm": "{strength:g} · normNuc(W)",
    "log_degree": "-{strength:g} · sum(log(diag(L)))",
    "total_degree": "tr(L) = {total:g}",
}
LATEX_SYMBOLS = {
    **{"Σ": r"\sum ", "ω": r"\omega ", "ℓ": r"\ell ", "·": r"\cdot ", "×": r"\times ", "‖": r"\|"},
    **{"ᵀ": r"^\top ", "₀": "_0", "≤": r"\le ", "⪰": r"\succeq ", "…": r"\dots ", "@": r"\,", "∈": r"\in "},
}
# An exponent, a number, a name, or a character that may mean something to LaTeX or HTML. Spaces are kept only
# before a word.
LATEX_TOKEN = re.compile(
    r"\^(-?[\d.]+)|([\d.]+(?:e[+-]\d+)?)|([A-Za-z]\w+)|([^-+=()\[\],/|:A-Za-z ]|(?<=[\w,]) (?=\w))", re.ASCII
)


def list_formula_lines(problem: Problem) -> list[tuple[str, str]]:
    """Return the lines of the formula, each with its heading or an empty one."""
    summands = ["‖W‖^2"]
    score_parts = {"x · W[task]": True, "intercept[task]": problem.intercept, "offset": problem.offset.any()}
    definitions = ["z = " + " + ".join(part for part, is_present in score_parts.items() if is_present)]
    if not isinstance(problem.loss, ZeroLoss):
        weight = "" if (problem.sample_weight == 1).all() else "ω · "
        summands.insert(0, f"{problem.C:g} · Σ {weight}ℓ(y, z)")
        definitions.insert(0, f"ℓ(y, z) = {_format_formula(problem.loss)}")
    if problem.gamma:
        summands.append(f"{problem.gamma:g} · tr(Wᵀ L W)")
    if problem.gamma and problem.gamma0 < np.inf:
        summands.append(f"{problem.gamma * problem.gamma0 / 2:g} · ‖L - L₀‖^2")
    objective = [
        " + ".join(summand.removeprefix("1 · ") for summand in summands),
        *(f"+ {_format_formula(term)}" for term in problem.penalties),
    ]
    graph = "L ∈ Laplacians" if problem.gamma0 < np.inf else "L = the feasible Laplacian nearest to L₀"
    constraints = [graph, *map(_format_formula, problem.constraints)]
    prior = "Complete" if problem.prior is None else type(problem.prior).__name__
    definitions.append(f"L₀ = {prior}, with {problem.prior_graph.n_edges:,} edges")
    definitions.append(f"{problem.n_tasks:,} tasks, {problem.n_features:,} features, {problem.n_rows:,} rows")
    sections = {"minimize": objective, "subject to": constraints, "where": definitions}
    return [
        ("" if index else heading, line.replace("+ -", "- "))
        for heading, lines in sections.items()
        for index, line in enumerate(lines)
    ]


def _format_formula(term: Loss | Term) -> str:
    if isinstance(term, MappedTerm):
        return f"{_format_formula(term.term)}, on the coefficients"
    if isinstance(term, RecordedTerm):
        return term.text
    name = find_codec_name(type(term), TERM_CODECS)
    if name is None or name not in FORMULAS:
        return format_term(term)
    return FORMULAS[name].format(**TERM_CODECS[name].extract_fields(term))


def convert_to_latex(lines: list[tuple[str, str]]) -> str:
    """Return the lines as a displayed formula."""
    rows = (rf"\text{{{heading}}} \quad & {LATEX_TOKEN.sub(_convert_token, line)}" for heading, line in lines)
    return "$$\\begin{aligned}\n" + " \\\\\n".join(rows) + "\n\\end{aligned}$$"


def _convert_token(match: re.Match[str]) -> str:
    exponent, number, name, symbol = match.groups()
    if exponent:
        return f"^{{{exponent}}}"
    if symbol:
        return LATEX_SYMBOLS.get(symbol, symbol if symbol.isalpha() else r"\ ")
    return rf"\mathrm{{{(number or name).replace('_', r'\_')}}}" if name or "e" in number else number
