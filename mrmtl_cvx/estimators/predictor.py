"""The part of an estimator that reads and scores rows. It does not import scikit-learn."""

from .._utils.validation import Array, encode_labels
from ..modeling.terms.losses import Loss
from .fitted_model import FittedModel
from .preprocessing.columns import Table, TableLike, get_column_names, get_task_labels, resolve_column_index
from .preprocessing.labels import find_labels
from .preprocessing.offsets import read_offset
from .preprocessing.rows import EncodedRows, encode_features, encode_shared
from .preprocessing.schema import TableSchema, should_impute

COLUMN_PARAMETERS = ("task_column", "offset_column", "exposure_column")


class Predictor:
    """A `FittedModel`, and the estimator's parameters that say how to read a table for it."""

    task_column: int | str | None
    offset_column: int | str | None
    exposure_column: int | str | None
    missing: str
    unknown_task: str
    model_: FittedModel
    classes_: Array
    n_features_in_: int

    def encode_rows(self, X: TableLike) -> EncodedRows:
        """Encode the features, offsets and task labels of X, which has the columns that `fit` had."""
        schema = self.model_.schema
        return self._encode_table(schema.align_table(X), schema, self.model_.loss)

    def predict_scores(self, X: TableLike) -> Array:
        """Return each row's score before the inverse link, as (outputs, rows).

        Without a task column, the last axis runs over the tasks of each row in turn.
        """
        rows = self._encode_known_rows(X)
        return self.model_.predict_scores(rows)

    def predict_rows(self, rows: EncodedRows) -> Array:
        """Return each encoded row's class, or its prediction on the target's scale."""
        model = self.model_
        if model.loss.categorical:
            return self._arrange_outputs(self.classes_[model.predict_classes(rows)])
        return self._arrange_outputs(model.loss.inverse_link(model.predict_scores(rows)[0]))

    def _arrange_outputs(self, values: Array) -> Array:
        """Without a task column, split the first axis of `values` into rows and tasks."""
        if self.model_.task_names is None:
            return values
        return values.reshape(-1, len(self.model_.tasks), *values.shape[1:])

    def _encode_table(self, table: Table, schema: TableSchema, loss: Loss) -> EncodedRows:
        _, offset_index, exposure_index = self._resolve_special_columns(table)
        labels = [] if self.task_column is None else get_task_labels(table, self.task_column)
        tasks, task_index = encode_labels("the task column", labels)
        impute = should_impute(self.missing)
        features, is_imputed = encode_features(schema, table, impute)
        shared, is_shared_missing = encode_shared(schema.shared, table, impute)
        offset = read_offset(table, offset_index, exposure_index, loss)
        return EncodedRows(features, is_imputed, offset, tasks, task_index, shared, is_shared_missing)

    def _encode_known_rows(self, X: TableLike) -> EncodedRows:
        """Encode X, and reject unknown tasks unless `unknown_task` allows them."""
        rows = self.encode_rows(X)
        unknown = rows.tasks[find_labels(rows.tasks, self.model_.tasks) < 0].tolist()
        if not self._allows_unknown_tasks() and unknown:
            others = f" (and {len(unknown) - 1} more)" if len(unknown) > 1 else ""
            raise ValueError(
                f"the task {unknown[0]!r}{others} was not seen in training; attach it, "
                'or set unknown_task="population" to predict with the mean of all tasks'
            )
        return rows

    def _resolve_special_columns(self, table: Table) -> list[int | None]:
        """Return the index of each of COLUMN_PARAMETERS, or None for an absent one."""
        names = get_column_names(table)
        indices = [
            None if getattr(self, name) is None else resolve_column_index(names, getattr(self, name), name)
            for name in COLUMN_PARAMETERS
        ]
        if any(indices.count(index) > 1 for index in indices if index is not None):
            raise ValueError(f"{', '.join(COLUMN_PARAMETERS)} must be different columns")
        return indices

    def _allows_unknown_tasks(self) -> bool:
        if self.unknown_task not in ("error", "population"):
            raise ValueError(f'unknown_task must be "error" or "population", not {self.unknown_task!r}')
        return self.unknown_task == "population"
