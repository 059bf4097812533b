"""The pickled state of a cohort, which omits the data of unselected subjects and later times."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sklearn_caat._io._cohort_data import CohortData
from sklearn_caat._io._disk import find_path_prefix, map_events, read_cohort_data
from sklearn_caat._persistence import pack_state, unpack_state
from sklearn_caat._records import USER_MISSING_CODE, Events, Layout, Variables

_SENTINEL_TOKENS = [USER_MISSING_CODE, -1]  # these sort before every string index


def serialize_cohort_data(data: CohortData) -> dict[str, Any]:
    """Return versioned plain data. Memory-mapped events are stored as their path and offsets."""
    data = replace(
        CohortData.from_data(data),
        blocks={name: block.compact() for name, block in data.blocks.items()},
        static_times=None if data.static_times is None else data.static_times.compact(),
        before_first=None,  # it refers to rows that no sample contains
    )
    path_prefix = find_path_prefix(data.events)
    if path_prefix is None:
        fields = dict(vars(_remove_unreferenced_data(data)))
    else:
        fields = dict(vars(data))
        fields["events"] = {
            "stem": path_prefix,
            "start": data.events.start,
            "stop": data.events.stop,
        }
        del fields["strings"], fields["variables"]
    fields["subjects"] = np.asarray(data.subjects)
    fields["subject_name"] = data.subjects.name
    return pack_state(fields)


def deserialize_cohort_data(state: dict[str, Any]) -> CohortData:
    """Invert `serialize_cohort_data`, for a state of this or an earlier format."""
    fields = unpack_state(state)
    fields["subjects"] = pd.Index(fields["subjects"], name=fields.pop("subject_name"))
    location = fields["events"]
    if not isinstance(location, dict):
        return CohortData(**fields)
    fields["events"] = map_events(location["stem"], location["start"], location["stop"])
    return replace(read_cohort_data(Path(location["stem"]).parent), **fields)


def _remove_unreferenced_data(data: CohortData) -> CohortData:
    """Drop the rows, strings and variable names that no sample references."""
    events = data.events.compact()
    if events is data.events and not _has_removed_rows(events, data.variables):
        return data

    used_tokens, token_ranks = np.unique(
        np.append(events.token, _SENTINEL_TOKENS), return_inverse=True
    )
    sentinel_count = len(_SENTINEL_TOKENS)
    tokens = token_ranks[:-sentinel_count].astype(np.int32) - sentinel_count
    strings = data.strings[used_tokens[sentinel_count:]]

    is_used = np.bincount(events.variable, minlength=len(data.variables.name)) > 0
    is_used |= data.schema.layout == Layout.WIDE  # column names reveal nothing about a subject
    variable_indices = (np.cumsum(is_used) - 1)[events.variable].astype(np.int32)
    variables = Variables(*(column[is_used] for column in vars(data.variables).values()))

    feature_names = (block.names for block in data.blocks.values())
    used_names = data.schema.normalize_names(chain(variables.name, *feature_names))
    schema = data.schema.map_variable_lists(
        lambda names: [name for name in names if data.schema.normalize_names([name]) <= used_names]
    )
    events = replace(events, variable=variable_indices, token=tokens)
    return replace(data, events=events, variables=variables, strings=strings, schema=schema)


def _has_removed_rows(events: Events, variables: Variables) -> bool:
    """Return whether rows were dropped since reading, as by recoding a selection.

    The names and strings of other subjects may then remain.
    """
    original_row_count = (variables.given - variables.repeated - variables.empty).sum()
    return bool(original_row_count > len(events.time))
