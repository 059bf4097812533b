"""Merge variables that have the same name, after cohorts are combined or recoded."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._io._event_checks import (
    check_read_codes,
    check_static_rows,
    find_missing_static_rows,
    warn_about_merged_names,
)
from sklearn_caat._io._event_store import UnsortedEvents
from sklearn_caat._io._units import resolve_unit
from sklearn_caat._ragged import Mask, find_run_starts
from sklearn_caat._records import Events, Schema, Variables, format_names, normalize_name


def make_variable_keys(
    normalized_names: list[str] | NDArray[np.object_], is_static: Mask
) -> NDArray[np.object_]:
    """Return one string per variable that sorts timed before static variables, then by name."""
    return np.where(is_static, "1", "0").astype(object) + normalized_names


def merge_variables(
    events: Events, variables: Variables, strings: NDArray[np.object_], schema: Schema
) -> tuple[Events, Variables]:
    """Merge variables of one name, and order variables and events as `CohortBuilder` does."""
    normalized_names = [normalize_name(name, schema.case_sensitive) for name in variables.name]
    keys = make_variable_keys(np.array(normalized_names, dtype=object), variables.static)
    _, merged_indices = np.unique(keys, return_inverse=True)  # of each input variable
    # An all-null variable has no meaningful kind, so a non-null one represents the merged variable.
    is_all_null = variables.given == variables.empty
    order = np.argsort(is_all_null, kind="stable")
    _, first_positions = np.unique(merged_indices[order], return_index=True)
    representatives = order[first_positions]

    check_read_codes(np.append(variables.name, strings), schema)
    warn_about_merged_names(variables.name, merged_indices)
    _check_same_types(variables, representatives[merged_indices], is_all_null)
    units = _merge_units(variables, merged_indices, representatives)
    events, duplicate_variables = _renumber_events(events, merged_indices)

    def sum_counts(counts: NDArray[np.integer]) -> NDArray[np.integer]:
        return np.bincount(merged_indices, weights=counts, minlength=len(units)).astype(int)

    new_duplicate_counts = np.bincount(duplicate_variables, minlength=len(units))
    merged_variables = Variables(
        name=variables.name[representatives],
        kind=variables.kind[representatives],
        modality=variables.modality[representatives],
        unit=units,
        given=sum_counts(variables.given),
        repeated=sum_counts(variables.repeated) + new_duplicate_counts,
        empty=sum_counts(variables.empty),
    )
    is_merged_static = (np.bincount(merged_indices) > 1) & merged_variables.static
    if is_merged_static.any():
        _check_static_values_agree(events, is_merged_static, merged_variables.name, strings)
    return events, merged_variables


def _check_same_types(
    variables: Variables, representative_indices: NDArray[np.integer], is_exempt: Mask
) -> None:
    """Raise if a variable's kind or modality differs from that of its representative."""
    for labels in (variables.kind, variables.modality):
        is_conflicting = (labels != labels[representative_indices]) & ~is_exempt
        if is_conflicting.any():
            raise ValueError(
                f"{format_names(variables.name[is_conflicting])} would join variables of different "
                "kinds or modalities. Declare one kind, as with numeric= or categorical=, or use "
                "two names."
            )


def _merge_units(
    variables: Variables, merged_indices: NDArray[np.integer], representatives: NDArray[np.integer]
) -> NDArray[np.object_]:
    """Return the unit of each merged variable. Raise if numeric ones conflict."""
    units = variables.unit[representatives]
    has_other_unit = (variables.unit != units[merged_indices]) & (variables.kind == "numeric")
    for index in np.unique(merged_indices[has_other_unit]).tolist():
        is_member = merged_indices == index
        name = variables.name[is_member][0]
        units[index] = resolve_unit(name, variables.unit[is_member].tolist())
    return units


def _renumber_events(
    events: Events, merged_indices: NDArray[np.integer]
) -> tuple[Events, NDArray[np.integer]]:
    """Renumber the variables, sort the rows of each time point, and drop exact duplicates.

    Also return the variable index of each dropped row.
    """
    starts_time_point = np.append(find_run_starts(events.time), True)  # a slot for empty samples
    starts_time_point[events.start] = True
    time_point_numbers = np.cumsum(starts_time_point[:-1])
    row_variables = merged_indices[events.variable].astype(np.int32)
    order = np.lexsort((events.token, events.value, row_variables, time_point_numbers))
    events = replace(events, variable=row_variables).select_rows(order, events.start, events.sizes)
    comparable_values = np.nan_to_num(events.value, nan=np.inf)  # NaN != NaN
    is_distinct = find_run_starts(
        time_point_numbers, events.variable, comparable_values, events.token
    )
    return events.filter_rows(is_distinct), events.variable[~is_distinct]


def _check_static_values_agree(
    events: Events,
    is_checked: Mask,
    names: NDArray[np.object_],
    strings: NDArray[np.object_],
) -> None:
    """Raise if a sample has two values of a static variable that ``is_checked`` selects."""
    rows = UnsortedEvents.from_events(events)
    rows = rows.take(is_checked[rows.variable])
    rows = rows.take(~find_missing_static_rows(rows, is_checked))
    unbounded_first_times = np.full(len(events.start), np.inf)
    check_static_rows(rows, unbounded_first_times, names, strings)
