"""What differs between regression and classification: the targets, the losses and the predictions."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from .._utils.validation import Array, encode_labels, validate_array
from ..modeling.terms.losses import Logistic, Loss, NegativeBinomial, as_loss
from ..modeling.terms.multinomial import Multinomial
from ..modeling.terms.ordinal import Ordinal
from .base import Estimator
from .preprocessing.columns import TableLike
from .preprocessing.labels import find_labels
from .preprocessing.training_data import TrainingData

MIN_TARGET_MAGNITUDE = 1e-30  # Its inverse variance must still be a valid row weight.


class Regressor(RegressorMixin, Estimator):
    score = Estimator.score

    def predict(self, X: TableLike) -> Array:
        """Predict each row under its task, on the target's scale: for counts, the mean count.

        Args:
            X: rows with the columns that `fit` had. Named columns may come in any order, among others.

        Returns:
            An array with a number for each row; without a task column, (rows, tasks).
        """
        return self.predict_rows(self._encode_known_rows(X))

    @property
    def dispersion_(self) -> float:
        """Under the negative binomial loss, the α at which a count with mean μ has the variance μ + αμ²."""
        if not isinstance(self.model_.loss, NegativeBinomial):
            raise AttributeError(f"dispersion_ needs the negative binomial loss, not {self.model_.loss!r}")
        return self.model_.loss.dispersion

    def _encode_targets(self, y: Array, reset: bool, original: ArrayLike) -> Array:
        y = validate_array("y", y, (None,))
        if reset and 0 < np.abs(y).max(initial=0) < MIN_TARGET_MAGNITUDE:
            raise ValueError(
                f"all of y is within ±{MIN_TARGET_MAGNITUDE:g}, which is too small to fit; rescale it"
            )
        return y[None]

    def _get_requested_loss(self) -> Loss:
        default = "squared" if self.exposure_column is None else "poisson"
        loss = as_loss(default if self.loss == "auto" else self.loss)
        if loss.categorical:
            raise ValueError(f"loss={self.loss!r} is for classification; use MRMTLClassifier")
        return loss

    def _has_free_parameters(self) -> bool:
        return self.loss == "negative_binomial"

    def _adapt_loss(self, loss: Loss, data: TrainingData) -> Loss:
        """Scale the width of a loss that is given by name to the mean absolute deviation within tasks."""
        if not isinstance(self.loss, str) or loss.least_squares or loss.has_link:
            return loss
        y = data.winsorized.Y[0]
        return loss.scale_to_targets(
            float(data.row_fractions @ np.abs(y - data.average_by_task(y)[data.index])) or 1.0
        )


class Classifier(ClassifierMixin, Estimator):
    score = Estimator.score

    def decision_function(self, X: TableLike) -> Array:
        """Return each row's score for the second class or, with more than two classes, for each class."""
        scores = self.predict_scores(X)
        if isinstance(self.model_.loss, Ordinal):
            scores = np.log(self.model_.predict_probabilities(self._encode_known_rows(X)).T)
            scores = np.diff(scores, axis=0) if len(scores) == 2 else scores
        return self._arrange_outputs(scores[0] if len(scores) == 1 else scores.T)

    def predict(self, X: TableLike) -> Array:
        """Return each row's most likely class under its task."""
        return self.predict_rows(self._encode_known_rows(X))

    @available_if(lambda self: self.loss == "auto" or as_loss(self.loss).has_link)
    def predict_proba(self, X: TableLike) -> Array:
        """Return each class's probability, in the order of `classes_`. Only under a loss with a link."""
        rows = self._encode_known_rows(X)
        return self._arrange_outputs(self.model_.predict_probabilities(rows))

    @property
    def thresholds_(self) -> Array:
        """Under the ordinal loss, the score at which a class above each of `classes_[:-1]` has even odds."""
        if not isinstance(self.model_.loss, Ordinal):
            raise AttributeError(f"thresholds_ needs the ordinal loss, not {self.model_.loss!r}")
        return np.array(self.model_.loss.thresholds)

    def _encode_targets(self, y: Array, reset: bool, original: ArrayLike) -> Array:
        is_ordinal = isinstance(self._get_requested_loss() if reset else self.model_.loss, Ordinal)
        if y.dtype.kind == "f":
            validate_array("y", y, (None,))
        labels, index = encode_labels("y", y)
        if reset:
            check_classification_targets(labels[index] if len(labels) > 2 else index[:1])
            if len(labels) < 2:
                raise ValueError(f"y has only one class, {labels.tolist()[0]!r}")
            is_python_text = y.dtype == object and labels.dtype.kind == "U"
            self.classes_ = labels.astype(object) if is_python_text else labels
            if is_ordinal:
                self.classes_ = _order_classes(self.classes_, original)
        class_indices = find_labels(labels, self.classes_)
        if class_indices.min() < 0:
            label = labels.tolist()[class_indices.argmin()]
            raise ValueError(f"y has the class {label!r}, which was not seen in training")
        if is_ordinal:
            return class_indices[index][None].astype(float)
        class_count = len(self.classes_)
        self._check_memory(class_count, len(index))
        positive_classes = np.arange(1 if class_count == 2 else 0, class_count)
        return np.where(class_indices[index] == positive_classes[:, None], 1.0, -1.0)

    def _get_requested_loss(self) -> Loss:
        loss = as_loss("multinomial" if self.loss == "auto" else self.loss).as_binary()
        if not loss.categorical:
            names = "multinomial, ordinal, logistic, hinge or squared_hinge"
            raise ValueError(f"loss={self.loss!r} is for regression; use {names}")
        return loss

    def _resolve_loss(self) -> Loss:
        loss = self._get_requested_loss()
        class_count = len(self.classes_)
        if isinstance(loss, Ordinal):
            if loss.thresholds is None:  # `_adapt_loss` replaces these.
                return Ordinal(range(class_count - 1))
            if len(loss.thresholds) != class_count - 1:
                raise ValueError(
                    f"loss={loss!r} needs {class_count - 1} thresholds for the {class_count} classes of y"
                )
        return Logistic() if isinstance(loss, Multinomial) and class_count == 2 else loss

    def _adapt_loss(self, loss: Loss, data: TrainingData) -> Loss:
        """Start free thresholds at the marginal logits."""
        if not self._has_free_parameters():
            return loss
        y = data.Y[0]
        return (
            Ordinal()
            .bind_rows(y, data.weight)
            .fix_parameters(y, data.offset - data.row_fractions @ data.offset)
        )

    def _has_free_parameters(self) -> bool:
        return self._get_requested_loss() == Ordinal()


def _order_classes(classes: Array, y: ArrayLike) -> Array:
    """Order the sorted `classes` by the ordered categories of y, or else numeric text by value."""
    dtypes = y.dtypes if isinstance(y, pd.DataFrame) else [getattr(y, "dtype", None)]
    orders = {dtype for dtype in dtypes if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered}
    if len(orders) > 1:
        raise ValueError("the columns of y must have the same ordered categories for the ordinal loss")
    if orders:
        return classes[orders.pop().categories.get_indexer(classes).argsort()]
    values = pd.to_numeric(classes.astype(str), errors="coerce")
    return classes if np.isnan(values).any() else classes[values.argsort(stable=True)]
