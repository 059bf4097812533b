"""Format 1 becomes format 2. The names here are those of these two formats."""

from itertools import zip_longest

import numpy as np

from sklearn_caat._persistence._stored_records import (
    Fields,
    Upgrade,
    rename_fields,
    stored,
    upgrade_records,
)

_CHANNEL_NAMES = ["last", "recent", "extremity", "mean", "min", "max", "recency", "count"]
_STATISTIC_COUNT = 8  # in format 2; format 1 had the first seven
_LAST_VALUE_INDEX = 5  # the one statistic of a static covariate


def upgrade_format1(attributes: Fields) -> Fields:
    attributes = upgrade_records(attributes, _UPGRADES)
    if "variables" in attributes:
        return _upgrade_cohort(attributes)
    return _upgrade_estimator(attributes)


def _upgrade_cohort(attributes: Fields) -> Fields:
    layout = "wide" if attributes.pop("wide", False) else "long"
    if attributes.pop("anonymous", False):
        layout = "bare"
    attributes.pop("partial", None)
    # Its numbers were parsed when it was built, and it can no longer be given static covariates.
    schema = stored(
        "schema",
        layout=layout,
        subject=attributes["subject_name"],
        static=(),
        decimal_mark=".",
        constant=attributes.pop("suspects", ()),
    )
    return attributes | {"schema": schema, "selection": None, "left_out": {}}


def _upgrade_estimator(attributes: Fields) -> Fields:
    if "cross_attention" in attributes:
        attributes["distributed"] = False
    if "members_" in attributes:
        attributes["networks_"] = attributes.pop("members_")
        attributes["heads_"] = []
        attributes["credit_"] = _tabulate_learner_weights(attributes["weights_"])
    if "columns_" in attributes:
        attributes["input_"] = _make_preprocessor({"columns": attributes.pop("columns_")})
    attributes = rename_fields(attributes, {"layout_": "input_", "channels_": "input_"})
    if "seen_" in attributes:
        static_mask = _get_column_fields(attributes["input_"])["modality"] == "static"
        attributes["kept_"] = _index_summary_features(attributes.pop("seen_"), static_mask)
    if "profile_" in attributes:
        coverage = attributes["profile_"]["fields"]["coverage"]
        _get_column_fields(attributes["input_"])["coverage"] = coverage
    history = attributes.pop("history_", None)
    if history:
        epochs = zip_longest(history["train_loss"], history["valid_loss"], fillvalue=np.nan)
        attributes["losses_"] = np.reshape(list(epochs), (-1, 2))
    return attributes


def _tabulate_learner_weights(model_weights: np.ndarray) -> np.ndarray:
    """Return (score, weight) of the frozen and the fine-tuned network. No score was stored."""
    weights = np.array([model_weights[0], model_weights[1:].sum()], dtype=float)
    return np.column_stack([np.full(2, np.nan), weights / weights.sum()])


def _index_summary_features(observed_mask: np.ndarray, static_mask: np.ndarray) -> np.ndarray:
    timed_offsets = np.flatnonzero(observed_mask & ~static_mask) * _STATISTIC_COUNT
    static_offsets = np.flatnonzero(observed_mask & static_mask) * _STATISTIC_COUNT
    timed_indices = timed_offsets[:, None] + np.arange(_STATISTIC_COUNT - 1)
    return np.append(timed_indices, static_offsets + _LAST_VALUE_INDEX)


def _get_column_fields(preprocessor: Fields) -> Fields:
    return preprocessor["fields"]["columns"]["fields"]


def _make_preprocessor(fields: Fields) -> Fields:
    return stored("input", schema=stored("schema", layout="long"), **fields)


def _upgrade_channels(fields: Fields) -> Fields:
    preprocessor = fields.pop("layout")
    fields["modalities"] = fields.pop("streams")
    fields["static"] = np.flatnonzero(_get_column_fields(preprocessor)["modality"] == "static")
    fields |= {"names": list(_CHANNEL_NAMES), "span": 12, "horizons": [3, 6]}
    return stored("input", **preprocessor["fields"], channels=stored("channels", **fields))


def _upgrade_columns(fields: Fields) -> Fields:
    del fields["first_column"]
    fields["variable_modality"] = fields.pop("home")
    variable_count = len(fields["variable_modality"])
    # No range was stored. A spread of 1 stood for a constant, and for a variable without a scale.
    has_scale = (fields["n_columns"] > 0) & (fields["spread"] != 1)
    distances = np.where(has_scale, fields["spread"], np.inf)[:, None] * [-60, -6, 6, 60]
    fields |= {
        "bounds": fields["mean"][:, None] + distances,
        "unit": np.full(variable_count, "", dtype=object),
        "coverage": np.zeros(variable_count),
        "case_sensitive": False,
        "has_gaps": False,
    }
    return stored("columns", **fields)


def _upgrade_network(fields: Fields) -> Fields:
    del fields["weights"]["column_weight"]  # it served only the loss
    return stored("caat", **fields)


def _upgrade_variables(fields: Fields) -> Fields:
    variable_count = len(fields["name"])
    for name in "given", "repeated", "empty":
        fields[name] = np.zeros(variable_count, dtype=np.int64)
    return stored("variables", **fields, unit=np.full(variable_count, "", dtype=object))


_UPGRADES: dict[str, Upgrade] = {
    "layout": _make_preprocessor,
    "channels": _upgrade_channels,
    "caat": _upgrade_network,
    "columns": _upgrade_columns,
    "variables": _upgrade_variables,
    "notes": lambda fields: stored("notes", **fields, word=r"\w+|^\W+$"),
    "behrt-pretraining": lambda fields: stored(
        "behrt-pretraining", **rename_fields(fields, {"layout": "input"})
    ),
    # Times with any offset were held as UTC, so that says nothing of where they were written.
    "clock": lambda fields: stored("clock", **fields, settled=fields["zone"] != "UTC"),
}
