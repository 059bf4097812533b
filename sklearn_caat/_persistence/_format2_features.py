"""The stored names of features that changed in format 3."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sklearn_caat._persistence._stored_records import Fields, rename_fields, stored


def _upgrade_column_map(fields: Fields) -> Fields:
    """Move the per-variable arrays into two records, and state what format 2 left implicit."""
    variables = stored(
        "variable-table",
        keys=fields["keys"],
        kind=fields["kind"],
        modality_indices=fields["variable_modality"],
        modality_names=fields["modalities"],
        case_sensitive=fields["case_sensitive"],
        exact_names=False,
        exact_categories=np.zeros(len(fields["keys"]), dtype=bool),
        blank_is_event=None,
    )
    statistics = stored(
        "variable-statistics",
        coverage=fields["coverage"],
        mean=fields["mean"],
        std=fields["spread"],
        bounds=fields["bounds"],
        unit=fields["unit"],
    )
    unchanged_names = "name", "modality", "role", "level_keys", "in_seconds"
    return {name: fields[name] for name in unchanged_names} | {
        "variables": variables,
        "statistics": statistics,
        "column_counts": fields["n_columns"],
        "expected_names": fields.get("expected", ()),
        "vocabularies": fields.get("terms", {}),
        "rare_embeddings": fields.get("rare", {}),
        "projections": fields["wide"],
        "note_encoder": fields.get("notes"),
        "has_nullable_variables": fields["has_gaps"],
        "z_score_bin_edges": (-1.5, -0.5, 0.5, 1.5),
    }


def _upgrade_channels(fields: Fields) -> Fields:
    """Name the recipe, and store the constants that format 2 took from the code."""
    fields = rename_fields(fields, {"static": "static_columns"})
    fields["recipe"] = "paper" if fields.pop("paper") else "default"
    fields["time_encoding_frequencies"] = (1, 3)
    fields["decay_rates"] = stored(
        "decay-rates",
        recent_factor=0.65,
        recency_time_constant=2.0,
        trend_rate=2.0,
        token_rate=2.0,
        token_activity_rate=4.0,
    )
    return fields


def _upgrade_projection(fields: Fields) -> Fields:
    no_range = {"bounds": (-np.inf, np.inf)}  # format 1 stored none
    return no_range | rename_fields(fields, {"directions": "components"})


def _make_renamer(**new_names: str) -> Callable[[Fields], Fields]:
    return partial(rename_fields, new_names=new_names)


# By registered class name: a function from the fields in format 2 to those in format 3.
UPGRADES: dict[str, Callable[[Fields], Fields]] = {
    "channels": _upgrade_channels,
    "columns": _upgrade_column_map,
    "grid": _make_renamer(binned="is_binned"),
    "input": _make_renamer(grid="binner", scale="scaler", channels="encoder_channels"),
    "notes": _make_renamer(lexicon="lsa", directions="components", word="word_pattern"),
    "profile": _make_renamer(
        n_samples="sample_count",
        n_patients="patient_count",
        unknown="unknown_fraction",
        sizes="column_sample_counts",
        shares="cdf",
    ),
    "projection": _upgrade_projection,
    "scale": _make_renamer(centre="center", spread="scale", table="knot_scores"),
    "vocabulary": _make_renamer(share="document_frequency"),
}
