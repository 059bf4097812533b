"""The stored names and fitted attributes of estimators that changed in format 3."""

from collections.abc import Callable

import numpy as np

from sklearn_caat._persistence._stored_records import Fields, rename_fields

_RENAMED_ATTRIBUTES = {
    "kept_": "feature_indices_",
    "clock_": "time_axis_",
    "typical_gap_": "median_time_delta_",
    "longest_gap_": "max_time_delta_",
}
# The order in which `SummaryFeatures` of formats 1 and 2 indexed its statistics.
_STATISTIC_NAMES = ("mean", "min", "max", "std", "first", "last", "count", "total")


def _upgrade_sequence_preprocessor(fields: Fields) -> Fields:
    new_names = {
        "names": "feature_names",
        "by_position": "match_by_position",
        "widths": "modality_widths",
        "in_seconds": "has_time_unit",
    }
    return {"has_time_unit": None} | rename_fields(fields, new_names)  # format 1 did not store it


def _upgrade_behrt_pretraining(fields: Fields) -> Fields:
    return rename_fields(fields, {"input": "preprocessor"})


# By registered class name: a function from the fields in format 2 to those in format 3.
UPGRADES: dict[str, Callable[[Fields], Fields]] = {
    "step-input": _upgrade_sequence_preprocessor,
    "behrt-pretraining": _upgrade_behrt_pretraining,
}


def upgrade_attributes(attributes: Fields) -> Fields:
    """Upgrade an estimator's fitted attributes. The records in them must still be in format 2.

    The attributes of a cohort or of an unfitted estimator are returned unchanged.
    """
    is_fitted = any(name.endswith("_") for name in attributes)
    if not is_fitted:
        return attributes
    return _make_default_attributes(attributes) | rename_fields(attributes, _RENAMED_ATTRIBUTES)


def _make_default_attributes(attributes: Fields) -> Fields:
    """Return values for the attributes that formats 1 and 2 did not store."""
    defaults: Fields = {
        "window_": {},
        "selection_": None,
        "training_patients_": np.empty(0, dtype=int),
    }
    if attributes.get("selection_") is not None:
        defaults["training_patients_"] = attributes["selection_"]["fields"]["patient"]
    if "net_" in attributes and attributes.keys() & {"classes_", "target_mean_"}:
        defaults["offset_"] = np.zeros(1, dtype=np.float32)  # a supervised skorch estimator
    if "kept_" in attributes:  # SummaryFeatures
        defaults["disambiguate_names_"] = False
        defaults["statistic_names_"] = list(_STATISTIC_NAMES)
    if "network_" in attributes:  # CAATEmbedder
        modalities = attributes["modalities"]
        if isinstance(modalities, str):
            modalities = [modalities]
        defaults["selected_modalities_"] = None if modalities is None else sorted(modalities)
    return defaults
