"""The public data sets of the benchmarks, read from a directory. docs/results.md has their credits."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.io import loadmat
from sklearn.datasets import load_svmlight_files

from mrmtl_cvx.model_selection import split_within_tasks

LOSSES = {"landmine": "logistic", "contraception": "logistic", "detailing": "poisson"}
CSV_FILES = ("school", "computer_survey", "radon", "chem97", "landmine", "contraception", "detailing")
# The tables that come with task features, and their training rows per task.
STRUCTURED = {
    "aemet": 5,
    "velib": 12,
    "bike_hours": 8,
    "orange_juice": 12,
    "parkinsons": 10,
    "yeast": 7,
    "retail": 12,
}
_LABEL_COLUMNS = ["name", "province"]
_INTEGER_CODED_COLUMNS = ("store", "brand", "weekday", "hour")


@dataclass
class Rows:
    X: object
    y: np.ndarray
    task: np.ndarray
    loss: str = "squared"
    in_time_order: bool = False

    def select_rows(self, mask):
        return Rows(self.X[mask], self.y[mask], self.task[mask], self.loss)

    def split(self, train_fraction, seed):
        """Training and test rows within each task: at random, or for time series a window and its future."""
        if not self.in_time_order:
            train = split_within_tasks(self.task, train_fraction, seed)
            return self.select_rows(train), self.select_rows(~train)
        tasks = pd.Series(self.task).groupby(self.task)
        month = tasks.cumcount().to_numpy() - seed % 5
        length = np.round(train_fraction * tasks.transform("size").to_numpy())
        return self.select_rows((month >= 0) & (month < length)), self.select_rows(month >= length)

    def split_by_count(self, size, seed):
        """Return `size` random training rows of each task, and the other rows."""
        random_keys = pd.Series(np.random.default_rng(seed).random(len(self.y)))
        train = random_keys.groupby(self.task).rank().to_numpy() <= size
        return self.select_rows(train), self.select_rows(~train)

    @property
    def table(self):
        """The task in column 0, then the features."""
        if sp.issparse(self.X):
            return sp.hstack([sp.csr_array(self.task[:, None]), self.X], format="csr")
        return np.column_stack([self.task, self.X])


def from_frame(frame, loss, in_time_order=False):
    """Rows from a frame of the task, the target and the features."""
    X = pd.get_dummies(frame.iloc[:, 2:], drop_first=True).to_numpy(float)
    y = frame.iloc[:, 1]
    y = pd.factorize(y, sort=True)[0] if loss == "logistic" else y.to_numpy(float)
    return Rows(X, y, pd.factorize(frame.iloc[:, 0], sort=True)[0], loss, in_time_order)


def load_task_features(directory, name):
    """Return the task features of a structured table, indexed like the tasks in `Rows`."""
    table = pd.read_csv(directory / f"{name}_tasks.csv", index_col="task").sort_index().reset_index(drop=True)
    table = table.drop(columns=_LABEL_COLUMNS, errors="ignore")
    return table.astype({column: "category" for column in _INTEGER_CODED_COLUMNS if column in table})


def load_dataset(directory, name):
    if name == "sarcos":
        table = loadmat(directory / "sarcos_inv_test.mat")["sarcos_inv_test"]
        return Rows(
            np.tile(table[:, :21], (7, 1)), table[:, 21:].T.ravel(), np.repeat(np.arange(7), len(table))
        )
    if name == "amazon":
        parts = load_svmlight_files(sorted(map(str, (directory / "amazon").glob("*.svmlight"))))
        task = np.repeat(np.arange(len(parts) // 2), [len(y) for y in parts[1::2]])
        return Rows(
            sp.csr_array(sp.vstack(parts[::2])), (np.concatenate(parts[1::2]) > 0) * 1, task, "logistic"
        )
    return from_frame(
        pd.read_csv(directory / f"{name}.csv"), LOSSES.get(name, "squared"), name == "detailing"
    )
