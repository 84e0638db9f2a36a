"""Test error of the default CV estimators beside what practitioners use, over five splits."""

from collections import Counter

import numpy as np
from joblib import Parallel, delayed
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error, roc_auc_score

from mrmtl_cvx.metrics import nmse

from . import competitors, public_data, yardstick
from .common import create_parser, print_table
from .public_data import Rows

SEEDS = range(100, 105)
TRAIN_FRACTIONS = (0.2, 0.5)
SARCOS_ROWS = (10, 20, 50, 100)
# Tasks, features, rows and curves.
CURVES = [
    (100, 20, 10, 2),
    (200, 30, 15, 5),
    (60, 20, 15, 3),
    (40, 30, 20, 2),
    (100, 20, 10, 5),
    (40, 20, 12, 4),
    (20, 20, 15, 2),
    (30, 10, 6, 2),
]


def compute_error(name, test, predicted):
    if predicted is None:
        return np.nan
    if name == "sarcos":
        return nmse(test.y, predicted, test.task)
    if test.loss == "logistic":
        return log_loss(test.y, predicted)
    if test.loss == "poisson":
        return mean_poisson_deviance(test.y, predicted.clip(1e-9, 1e12))
    return mean_squared_error(test.y, predicted)


def run_trial(name, train, test):
    """Our error and each competitor's, the model that we chose, and a remark."""
    predicted, model = competitors.predict_mrmtl(train, test)
    assert model.certificate_.ok
    errors = [
        compute_error(name, test, p)
        for p in (predicted, *(f(train, test) for f in competitors.COMPETITORS.values()))
    ]
    return (
        errors,
        model.best_params_["model"],
        score_landmine(test, predicted, model) if name == "landmine" else None,
    )


def score_landmine(test, predicted, model):
    """The mean AUC of the fields, and the fraction of similar pairs that lie within a terrain."""
    auc = np.mean([roc_auc_score(test.y[test.task == k], predicted[test.task == k]) for k in range(29)])
    pairs = model.similar()
    return auc, np.mean((pairs["task"] < 15) == (pairs["other"] < 15))


def draw_curves(shape, seed):
    """Training rows, and test rows whose targets have no noise."""
    case = yardstick.make_helix_case(*shape[:3], seed=seed, n_curves=shape[3])
    task = np.repeat(np.arange(shape[0]), 50)
    X = np.random.default_rng(1000 + seed).normal(size=(len(task), shape[1]))
    return Rows(*case.to_long_format()), Rows(X, (X * case.true_weights[task]).sum(axis=1), task)


def report_studies(title, header, studies, jobs):
    """Each study is its labels, a data set's name and its splits."""
    rows = []
    ratios = []
    for labels, name, splits in studies:
        errors, models, remarks = zip(*Parallel(jobs)(delayed(run_trial)(name, *split) for split in splits))
        means = np.mean(errors, axis=0)
        ratios.append(means[0] / np.nanmin(means[1:]))
        chosen = ", ".join(f"{model} {times}" for model, times in Counter(models).most_common())
        rows.append([*labels, *(f"{m:.4g}".replace("nan", "-") for m in means), f"{ratios[-1]:.3f}", chosen])
        if name == "landmine":
            auc = np.mean(remarks, axis=0)[0]
            within = ", ".join(f"{remark[1]:.0%}" for remark in remarks)
            print(f"\nLandmine at {labels[1]}: mean AUC {auc:.4f}; similar pairs within a terrain {within}")
    print_table(
        title, [*header, "Ours", *map(str.capitalize, competitors.COMPETITORS), "Ratio", "Chosen"], rows
    )
    print(f"\nRatio to the best competitor: mean {np.mean(ratios):.3f}, median {np.median(ratios):.3f}")


def iterate_real_studies(directory):
    for name in (*public_data.CSV_FILES, "amazon"):
        rows = public_data.load_dataset(directory, name)
        for fraction in TRAIN_FRACTIONS:
            yield (name, f"{fraction:.0%}"), name, [rows.split(fraction, seed) for seed in SEEDS]
    rows = public_data.load_dataset(directory, "sarcos")
    for size in SARCOS_ROWS:
        fraction = 7 * size / len(rows.y)
        yield ("sarcos", f"{size} rows"), "sarcos", [rows.split(fraction, seed) for seed in SEEDS]


def run_structured_trial(train, test, features):
    """Our error without and with task features, then that of correlated random slopes."""
    predictions = (competitors.predict_mrmtl(train, test, task_features=item)[0] for item in (None, features))
    return [
        mean_squared_error(test.y, item)
        for item in (*predictions, competitors.predict_correlated_slopes(train, test))
    ]


def report_structured(directory, jobs):
    table = []
    for name, size in public_data.STRUCTURED.items():
        rows = public_data.load_dataset(directory, name)
        features = public_data.load_task_features(directory, name)
        trials = (delayed(run_structured_trial)(*rows.split_by_count(size, seed), features) for seed in SEEDS)
        table.append([name, size, *(f"{mean:.4g}" for mean in np.mean(Parallel(jobs)(trials), axis=0))])
    print_table("Task features", ["Data", "Rows", "Ours", "With features", "Correlated"], table)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    if args.data and args.only in "Real data":
        report_studies("Real data", ["Data", "Training"], iterate_real_studies(args.data), args.jobs)
    if args.data and args.only in "Task features":
        report_structured(args.data / "structured", args.jobs)
    curves = ((shape, "curves", [draw_curves(shape, seed) for seed in SEEDS]) for shape in CURVES)
    if args.only in "Curves":
        report_studies("Curves", ["Tasks", "Features", "Rows", "Curves"], curves, args.jobs)


if __name__ == "__main__":
    main()
