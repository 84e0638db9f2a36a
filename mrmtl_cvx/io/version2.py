"""The migration of version 2 of the model file, which is frozen, to the fields of version 3."""

from collections.abc import Callable
from copy import replace
from functools import partial
from typing import Any

import numpy as np

from ..modeling.terms.registry import Codec
from . import version3

CURRENT_CODECS = version3.build_codecs()
ESTIMATOR_TYPES = ("regressor", "classifier", "regressor_cv", "classifier_cv")
# Attributes of an estimator that version 3 stores in its fitted model, or derives from it.
FITTED_KEYS = (
    *("tasks_", "coef_", "intercept_", "population_coef_", "population_intercept_", "encoder_"),
    *("n_iter_", "has_rows_", "members_", "best_params_", "uncertainty_"),
)


def build_codecs() -> dict[str, Codec]:
    """Return codecs that read the keys of version 2, and build current objects."""

    def build_codec(name: str, migrate: Callable[..., object], *old_keys: str) -> Codec:
        codec = CURRENT_CODECS[name]
        return Codec(codec.kind, *codec.getters, *old_keys, build=partial(migrate, codec.build))

    return {
        **CURRENT_CODECS,
        **{name: build_codec(name, _migrate_estimator, *FITTED_KEYS) for name in ESTIMATOR_TYPES},
        "scaling": build_codec("scaling", _migrate_scaling, "spread"),
        "uncertainty": build_codec("uncertainty", _migrate_uncertainty, "trend", "newcomer_factor"),
    }


def _migrate_scaling(build: Callable[..., object], /, **fields: Any) -> object:
    return build(basis_factors=fields.pop("spread", None), **fields)


def _migrate_uncertainty(build: Callable[..., object], /, **fields: Any) -> object:
    """Version 2 has no trend in the offset and no variance of imputed features."""
    return build(
        trends=np.array([fields.pop("trend"), np.zeros(4)]),
        new_task_factor=fields.pop("newcomer_factor"),
        variance_factors=np.ones(len(fields["noise"])),
        feature_covariance=np.zeros_like(fields["moments"]),
        **fields,
    )


def _migrate_estimator(build: Callable[..., object], /, **fields: Any) -> object:
    """Version 2 pools no slopes, and gives an unknown task the mean score."""
    old = {key: fields.pop(key, None) for key in FITTED_KEYS}
    members = tuple(old["members_"])
    output_count, column_count = members[0].scaling.centre.shape
    fitted_count = members[0].solution.formulation.n_tasks

    def join_coefficients(slopes: Any, intercepts: Any) -> Any:
        joined = np.concatenate([slopes, np.expand_dims(intercepts, -1)], axis=-1)
        return joined.reshape(output_count, -1, joined.shape[-1])

    model = CURRENT_CODECS["fitted_model"].build(
        schema=old["encoder_"],
        scaler=members[0].scaling.units,
        tasks=old["tasks_"],
        has_rows=old["has_rows_"],
        is_unknown=np.zeros(len(old["tasks_"]), dtype=bool),
        coefficients=join_coefficients(old["coef_"], old["intercept_"]),
        population=join_coefficients(old["population_coef_"], old["population_intercept_"]),
        averages_responses=False,
        members=members,
        is_pooled=np.zeros(fitted_count, dtype=bool),
        intercept_shifts=np.zeros((output_count, fitted_count)),
        correlations=np.ones(column_count),
        uncertainty=old["uncertainty_"],
    )
    if model.uncertainty and model.uncertainty.quantile_shift:  # The shifts themselves were not stored.
        stored, recomputed = model.recompute_coefficients()
        model = replace(model, intercept_shifts=(stored - recomputed)[..., -1])
    return build(model_=model, **fields)
