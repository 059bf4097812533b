"""Infer whether a row without a value is a missing value or an event, such as a drug order."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sklearn_caat._ragged import Floats, Mask, find_run_starts, make_pair_keys
from sklearn_caat._records import Events, Layout, Schema, Variables

_HASH_MODULUS = np.uint64(2**24)  # small enough for exact sums in float64


class _OccurrenceSummary(NamedTuple):
    """For each variable, where it has rows. A time point is a distinct (sample, time) pair."""

    time_point_counts: Floats
    time_point_checksums: Floats  # equal for variables with the same time points
    value_counts: Floats  # rows that are not blank


def infer_nullable_variables(events: Events, variables: Variables, schema: Schema) -> Mask:
    """Mask the variables whose blank rows are missing values: empty cells of a melted wide table.

    Such variables have rows at exactly the same time points, and values at many of them.
    Any other blank row is an event, such as a drug without a dose.
    """
    if schema.gaps is not None:
        return schema.match_names(variables.name, schema.gaps)
    if schema.layout != Layout.LONG:
        return np.full(len(variables.name), schema.layout != Layout.MEDS)
    return _find_melted_variables(_summarize_occurrences(events, len(variables.name)))


def _summarize_occurrences(events: Events, variable_count: int) -> _OccurrenceSummary:
    time_point_counts = np.zeros(variable_count)
    checksums = np.zeros(variable_count)
    value_counts = np.zeros(variable_count)
    for chunk in events.iter_chunks():
        rows = chunk.get_row_indices()
        row_variables = chunk.variable[rows]
        starts_time_point = find_run_starts(chunk.get_sample_indices(), chunk.time[rows])
        is_first_occurrence = starts_time_point | find_run_starts(row_variables)
        time_point_numbers = np.cumsum(starts_time_point)[is_first_occurrence]
        hashes = pd.util.hash_array(time_point_numbers) % _HASH_MODULUS
        occurring_variables = row_variables[is_first_occurrence]
        checksums += np.bincount(occurring_variables, weights=hashes, minlength=variable_count)
        time_point_counts += np.bincount(occurring_variables, minlength=variable_count)
        has_value = ~chunk.find_blank_rows(rows)
        value_counts += np.bincount(row_variables[has_value], minlength=variable_count)
    return _OccurrenceSummary(time_point_counts, checksums, value_counts)


def _find_melted_variables(summary: _OccurrenceSummary) -> Mask:
    """Group the variables that have the same time points, and mask those of tabular groups."""
    time_point_counts = summary.time_point_counts
    group_indices, _ = pd.factorize(make_pair_keys(summary.time_point_checksums, time_point_counts))

    def sum_over_group(weights: Floats | Mask | None) -> np.ndarray:
        return np.bincount(group_indices, weights=weights)[group_indices]

    has_values = summary.value_counts > 0
    is_partly_blank = has_values & (summary.value_counts < time_point_counts)
    group_sizes = sum_over_group(None)
    has_several_measurements = sum_over_group(has_values) > 1
    has_many_values = sum_over_group(summary.value_counts) > time_point_counts / 2
    is_melted = (group_sizes > 1) & has_many_values
    is_melted |= (group_sizes > 2) & has_several_measurements
    # A variable that never has a value is a code, unless its group shows it is an empty column.
    has_blank_cells = sum_over_group(is_partly_blank) > 0
    is_empty_column = (time_point_counts > 2) & (has_blank_cells | has_several_measurements)
    return is_melted & (has_values | is_empty_column)
