"""scikit-learn estimators: from a table with a task column to a fitted, certified model."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["MRMTLClassifier", "MRMTLClassifierCV", "MRMTLRegressor", "MRMTLRegressorCV"]

if TYPE_CHECKING:
    from .fixed import MRMTLClassifier, MRMTLRegressor
    from .tuned import MRMTLClassifierCV, MRMTLRegressorCV
else:

    def __getattr__(name: str) -> object:
        """Import an estimator on first use, since a saved model predicts without scikit-learn."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(".tuned" if name.endswith("CV") else ".fixed", __name__), name)
