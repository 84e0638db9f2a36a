"""How often the 90% intervals of `summarize_population` cover the simulated effects."""

import argparse
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit

import mrmtl_cvx as mr
from mrmtl_cvx.estimators.uncertainty.population import PopulationEstimator

from .common import print_table

FIRST_SEED = 10_000  # Above the seeds of the tests.
EFFECTS = {"x": 0.8, "dose": -0.4, "treated": 0.6}  # A random slope, a shared column and a task feature.
THRESHOLDS = (-1.0, 0.2, 1.5)


@dataclass(frozen=True)
class Scenario:
    """A simulated study.

    Attributes:
        size_deviation, noise_deviation: the standard deviations of the tasks' log sizes and log noise levels.
        treated_fraction: the fraction of tasks with the task feature.
        factor: "crossed" or "nested" for a second grouping factor of 15 levels, or "".
    """

    loss: str
    task_count: int
    row_count: int
    size_deviation: float = 0.0
    noise_deviation: float = 0.0
    treated_fraction: float = 0.5
    factor: str = ""
    slope_deviation: float = 0.4


SCENARIOS = {
    "6 tasks": Scenario("squared", 6, 20),
    "300 tasks": Scenario("squared", 300, 10),
    "2 rows per task": Scenario("squared", 80, 2),
    "unbalanced tasks": Scenario("squared", 25, 8, size_deviation=1.3),
    "4 of 40 tasks treated": Scenario("squared", 40, 10, treated_fraction=0.1),
    "heteroscedastic tasks": Scenario("squared", 30, 10, noise_deviation=0.8),
    "crossed factor": Scenario("squared", 30, 10, factor="crossed"),
    "nested factor": Scenario("squared", 60, 5, factor="nested"),
    "logistic, 12 tasks": Scenario("logistic", 12, 40),
    "logistic, 5 rows per task": Scenario("logistic", 150, 5),
    "logistic, equal slopes": Scenario("logistic", 100, 10, slope_deviation=0.0),
    "Poisson, 10 tasks": Scenario("poisson", 10, 20),
    "Poisson, 3 rows per task": Scenario("poisson", 150, 3),
    "Poisson, equal slopes": Scenario("poisson", 60, 8, slope_deviation=0.0),
    "gamma": Scenario("gamma", 40, 8),
    "ordinal": Scenario("ordinal", 80, 4),
    "multinomial": Scenario("multinomial", 40, 25),
}


def summarize_effects(X, y, task_features, loss, is_tuned):
    """The effects depend on the fit only through their start, so an untuned fit can supply it sooner."""
    is_regression = loss in ("squared", "poisson", "gamma")
    settings = {"loss": loss, "shared_columns": list(X)[2:]}
    if is_tuned:
        estimator = mr.MRMTLRegressorCV if is_regression else mr.MRMTLClassifierCV
        return (
            estimator("task", task_features=task_features, progress=False, **settings)
            .fit(X, y)
            .summarize_population()
        )
    estimator = mr.MRMTLRegressor if is_regression else mr.MRMTLClassifier
    model = estimator("task", gamma0=np.inf, tol=1e-3, **settings)
    with patch.object(estimator, "_fit_model", autospec=True, side_effect=estimator._fit_model) as spy:
        model.fit(X, y)
    classes = getattr(model, "classes_", None)
    effects = PopulationEstimator(model.model_, spy.call_args_list[0].args[1], task_features, classes)()
    return effects.tabulate_intervals(0.9, classes)


def measure_coverage(scenario, seed, is_tuned):
    """Return whether each interval of one simulated study covers its effect."""
    rng = np.random.default_rng(seed)
    count = scenario.task_count
    sizes = np.ceil(scenario.row_count * rng.lognormal(0, scenario.size_deviation, count)).astype(int)
    task = np.repeat(range(count), sizes)
    features = pd.DataFrame({"treated": 1.0 * (np.arange(count) < scenario.treated_fraction * count)})
    X = pd.DataFrame({"task": task, "x": rng.normal(size=len(task)), "dose": rng.normal(size=len(task))})
    mean = X.assign(treated=features.treated.to_numpy()[task])[list(EFFECTS)].to_numpy() @ [*EFFECTS.values()]

    def draw_task_effects():
        return (
            0.8 * rng.normal(size=count)[task]
            + scenario.slope_deviation * rng.normal(size=count)[task] * X.x.to_numpy()
        )

    z = mean + draw_task_effects()
    if scenario.factor:
        sites = rng.integers(15, size=len(task)) if scenario.factor == "crossed" else task * 15 // count
        X["site"] = pd.Categorical(sites)
        z += 0.7 * rng.normal(size=15)[sites]
    match scenario.loss:
        case "squared":
            y = rng.normal(z, rng.lognormal(0, scenario.noise_deviation, count)[task])
        case "logistic":
            y = rng.binomial(1, expit(z))
        case "poisson":
            y = rng.poisson(np.exp(z))
        case "gamma":
            y = rng.gamma(3, np.exp(z) / 3)
        case "ordinal":
            y = np.digitize(rng.logistic(z), THRESHOLDS)
        case "multinomial":
            scores = np.array([z, draw_task_effects() - mean, draw_task_effects()])
            y = rng.gumbel(scores).argmax(axis=0)
    table = (
        summarize_effects(X, y, features, scenario.loss, is_tuned).drop_duplicates("term").set_index("term")
    )
    return [table.lower[term] <= effect <= table.upper[term] for term, effect in EFFECTS.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400, help="the number of studies per scenario")
    parser.add_argument(
        "--tuned", action="store_true", help="tune each fit, which takes several times as long"
    )
    args = parser.parse_args()
    rows = []
    for name, scenario in SCENARIOS.items():
        seeds = range(FIRST_SEED, FIRST_SEED + args.studies)
        coverage = np.mean([measure_coverage(scenario, seed, args.tuned) for seed in seeds], axis=0)
        rows.append([name, *(f"{fraction:.1%}" for fraction in coverage)])
    header = ["Scenario", "Mean slope", "Shared column", "Task feature"]
    print_table(f"Coverage of 90% intervals in {args.studies} studies", header, rows)


if __name__ == "__main__":
    main()
