"""The report that `mrmtl fit` prints, and the files that it writes."""

import argparse
import re
from collections.abc import Sequence
from contextlib import ExitStack
from copy import replace

import numpy as np
import pandas as pd

from .._utils.display import Table, Tabular
from .._utils.files import write_atomically
from ..estimators.base import Estimator
from ..estimators.similarity import has_graph
from ..estimators.summary import PopulationEffects
from ..io.model_file import write_model
from ..io.tables import write_table
from ..modeling.terms.losses import Loss
from .messages import print_message

MAX_LISTED_NAMES = 6  # As many as fit on a line.
MAX_LISTED_PAIRS = 10
MAX_LISTED_EFFECTS = 30
INTERVAL_LEVEL = 0.9
SUPPORT_THRESHOLD = 0.7  # Tasks that differ only by chance seldom reach this support.


def build_report(
    model: Estimator, row_count: int, holdout_tables: list[Table], neighbours: pd.DataFrame
) -> list[Tabular]:
    """Return the tables to print. `neighbours` is the result of `model.similar()`."""
    tables: list[Tabular] = [_describe_model(model, row_count), *holdout_tables]
    effects = model.model_.get_effects()
    if effects:
        tables.append(_describe_effects(model, effects))
    tables.append(_describe_neighbours(neighbours))
    if model.edges_ and not hasattr(model, "best_params_"):
        tables.append(model.edges_)
    return [*tables, _describe_certificate(model)]


def _describe_model(model: Estimator, row_count: int) -> Table:
    problem = model.solution_.formulation
    method = (
        "MRMTL, tuned by cross-validation"
        if hasattr(model, "best_params_")
        else "MRMTL, at the given settings"
    )
    if len(model.members_) > 1:
        method += (
            f": a weighted mean of {len(model.members_)} fits, "
            f"of which the largest ({model.members_[0].weight:.0%}) has these settings"
        )
    rows = [
        ("features", _format_list(model.coef_names_.tolist())),
        ("loss", _format_loss(model.model_.loss)),
        ("model", method),
        ("graph", _describe_graph(model)),
        ("settings", f"C={problem.C:.4g}, gamma={problem.gamma:.4g}, gamma0={problem.gamma0:.4g}"),
        ("backends", "W-step {W}, L-step {L}".format_map(model.solution_.backends)),
    ]
    schema = model.model_.schema
    if schema.shared:
        rows.insert(1, ("shared", _format_list(schema.columns[schema.shared.features].tolist())))
    kind = "Regression"
    if hasattr(model, "classes_"):
        kind = "Classification"
        rows.insert(1, ("classes", _format_list(model.classes_)))
    return Table(f"{kind} of {row_count:,} rows in {problem.n_tasks:,} tasks", (), rows)


def _format_loss(loss: Loss) -> str:
    """Return the loss with its estimated parameters rounded."""
    return re.sub(r"\d+\.\d{5,}", lambda match: f"{float(match[0]):.4g}", repr(loss))


def _describe_graph(model: Estimator) -> str:
    """Say whether any member learned a graph, and otherwise how the tasks share."""
    weight = sum(member.weight for member in model.members_ if has_graph(member.solution))
    if not weight:
        if any(member.solution.formulation.gamma for member in model.members_):
            return "no graph was learned: all tasks are shrunk towards their mean alike"
        return "no graph was learned: no task is linked to another"
    text = "a graph was learned: each task is shrunk towards the tasks that resemble it"
    return text if len(model.members_) == 1 else f"{text}, in fits with {weight:.0%} of the weight"


def _describe_effects(model: Estimator, effects: PopulationEffects) -> Table:
    """List the population effects, except the levels of random factors."""
    table = effects.tabulate_intervals(INTERVAL_LEVEL, getattr(model, "classes_", None))
    listed = table[np.tile(~effects.is_level, len(effects.estimates))].head(MAX_LISTED_EFFECTS)
    cells = listed.map(lambda cell: f"{cell:.4g}" if isinstance(cell, float) else cell).replace("nan", "-")
    notes = []
    if listed["standard_error"].hasnans:
        notes.append("A dash marks what the rows cannot determine.")
    if len(listed) < len(table):
        notes.append(f"--effects writes all {len(table):,}, with any shrunken levels of a grouping.")
    scale = ", on the scale of the link" if model.model_.loss.has_link else ""
    title = f"Population effects with {INTERVAL_LEVEL:.0%} intervals{scale}"
    header = [name.replace("_", " ") for name in cells]
    return Table(title, header, list(cells.itertuples(index=False)), " ".join(notes))


def _describe_certificate(model: Estimator) -> Table:
    """Return the certificate's table, with a note on the other members of an ensemble."""
    table = model.certificate_.table()
    certificates = [member.solution.certificate for member in model.members_]
    if len(certificates) == 1:
        return table
    status = "proven" if all(certificate.proven for certificate in certificates) else "certified"
    scope = f"All {len(certificates)} are {status} stationary, and the largest is shown."
    failure_count = sum(not certificate.ok for certificate in certificates)
    if failure_count:
        scope = f"Of those, {failure_count} failed, and the first to fail is shown."
    notes = [table.note, f"The model is a weighted mean of {len(certificates)} fits", scope]
    return replace(table, note=". ".join(filter(None, notes)))


def _describe_neighbours(pairs: pd.DataFrame) -> Table:
    """List the pairs with the most support, or the nearest pairs if the model has no support."""
    header = ["task", "task", "distance"]
    note = "The distance is the typical difference between their linear predictions for the same row."
    if pairs["support"].count():
        pairs = pairs[pairs["support"] >= SUPPORT_THRESHOLD]
        header.append("support")
        note += " The support is the probability that they are truly neighbours."
    if pairs.empty:
        return Table("Similar tasks: no pair is clearly more alike than the rest", (), [])
    pairs = pairs.round({"support": 2}).sort_values(["support", "distance"], ascending=[False, True])
    rows = {
        frozenset(labels): (*sorted(labels), f"{distance:.3g}", f"{support:.2f}")[: len(header)]
        for *labels, distance, support in pairs.head(2 * MAX_LISTED_PAIRS).to_numpy()
    }
    return Table("Similar tasks", header, list(rows.values())[:MAX_LISTED_PAIRS], note)


def _format_list(names: Sequence[str]) -> str:
    text = ", ".join(names[:MAX_LISTED_NAMES]) or "none"
    return f"{text}, ... ({len(names):,} in all)" if len(names) > MAX_LISTED_NAMES else text


def write_outputs(args: argparse.Namespace, model: Estimator, neighbours: pd.DataFrame) -> None:
    """Write the requested files. None is replaced until all are written."""
    with ExitStack() as stack:
        paths = filter(
            None, [args.output, args.coefficients, args.effects, args.similar, args.edges, args.plot]
        )
        files = {path: stack.enter_context(write_atomically(path)) for path in paths}
        if args.output:
            write_model(files[args.output], model, args.with_data)
        if args.coefficients:
            write_table(files[args.coefficients], _tabulate_coefficients(model), args.coefficients)
        if args.effects:
            effects = model.model_.summarize_population(INTERVAL_LEVEL, getattr(model, "classes_", None))
            write_table(files[args.effects], effects, args.effects)
        if args.similar:
            write_table(files[args.similar], neighbours, args.similar)
        if args.edges:
            edges = pd.DataFrame(list(model.edges_), columns=["first", "second", "weight"])
            write_table(files[args.edges], edges, args.edges)
        if args.plot:
            from ..plot import overview

            overview(model).savefig(files[args.plot], format=args.plot.suffix[1:], dpi=120)
    if args.edges and not model.edges_:
        print_message(
            "note",
            f"{args.edges} is empty, since no graph was learned in the largest fit; use --similar",
        )


def _tabulate_coefficients(model: Estimator) -> pd.DataFrame:
    """Return the model's summary in wide form: a row for each class and task."""
    summary = model.model_.summarize_coefficients(getattr(model, "classes_", None))
    terms = summary["term"].drop_duplicates()
    labels = pd.DataFrame({model.task_column: summary["task"].to_numpy()[:: len(terms)]})
    if model.model_.loss.binary:  # With two classes, the one set of coefficients scores the second.
        labels["(class)"] = model.classes_.repeat(len(model.tasks_))[-len(labels) :]
    suffixes = {"estimate": ""}
    if "standard_error" in summary:
        for name in ("standard_error", "identified", "population", "population_standard_error"):
            suffixes[name] = f" ({name.replace('_', ' ')})"
    blocks = [
        pd.DataFrame(summary[name].to_numpy().reshape(len(labels), -1), columns=terms + suffix)
        for name, suffix in suffixes.items()
    ]
    return pd.concat([labels, *blocks], axis=1)
