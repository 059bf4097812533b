"""The most common numeric variables, categories and codes are selected as feature columns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sklearn_caat._features._array_types import (
    IndexArray,
    KeyArray,
    MaskArray,
    StringArray,
)
from sklearn_caat._features._codes import strip_point_zero
from sklearn_caat._features._column_map import SMALL_VOCABULARY_SIZE
from sklearn_caat._features._hashing import MIN_PATIENTS
from sklearn_caat._features._observations import EventRows, factorize_categories
from sklearn_caat._features._variable_fitting import FitSubset, has_event_layout
from sklearn_caat._features._variable_mapping import VariableMapping
from sklearn_caat._features._variable_table import VariableKind, VariableStatistics, VariableTable
from sklearn_caat._records import normalize_name


class _Column(NamedTuple):
    variable_index: int
    level_key: int
    role: str
    name: str


@dataclass(frozen=True)
class CommonColumns:
    """The number and level columns, in order of variable."""

    # One entry per column.
    name: StringArray
    modality: StringArray
    role: StringArray
    level_keys: KeyArray
    # One entry per variable.
    column_counts: IndexArray
    has_rare_events: MaskArray

    expected_names: list[str]  # of the variables whose absence is reported


def select_common_columns(
    variables: VariableTable,
    statistics: VariableStatistics,
    mapping: VariableMapping,
    subset: FitSubset,
    max_columns: int,
) -> CommonColumns:
    """Select up to ``max_columns`` numbers and half as many levels; as many again if static."""
    patient_counts = np.rint(statistics.coverage * subset.patient_count).astype(np.int64)
    is_public = _find_public_variables(variables, statistics, patient_counts, subset.is_tiny)
    is_public |= not has_event_layout(mapping.values.X)  # a column's name identifies nobody
    names = mapping.get_variable_names()
    names[~is_public] = [f"#{key:016x}" for key in variables.keys[~is_public]]

    numeric_indices = np.flatnonzero(variables.kind == VariableKind.NUMERIC)
    is_common = _select_most_common(
        variables.modality[numeric_indices],
        variables.keys[numeric_indices],
        patient_counts[numeric_indices],
        max_columns,
    )
    numbers = [_Column(index, 0, "number", names[index]) for index in numeric_indices[is_common]]
    levels, rare_level_variables = _select_levels(
        variables, names, subset, mapping.values.strings, max_columns // 2
    )
    columns = sorted(numbers + levels)
    variable_indices = np.array([column.variable_index for column in columns], dtype=int)
    column_counts = np.bincount(variable_indices, minlength=len(variables))

    # This includes the variables that occur only outside `subset`.
    has_rare_events = column_counts == 0
    has_rare_events &= ~np.isin(variables.kind, [VariableKind.IGNORED, VariableKind.TEXT])
    has_rare_events[rare_level_variables] = True
    is_expected = (column_counts > 0) & (variables.kind != VariableKind.CODE)
    is_expected |= variables.kind == VariableKind.TEXT
    is_input_variable = np.isin(np.arange(len(variables)), mapping.fitted_indices)  # not derived
    return CommonColumns(
        name=np.array([column.name for column in columns], dtype=object),
        modality=variables.modality[variable_indices],
        role=np.array([column.role for column in columns], dtype=object),
        level_keys=np.array([column.level_key for column in columns], dtype=np.uint64),
        column_counts=column_counts,
        has_rare_events=has_rare_events,
        expected_names=names[is_expected & is_public & is_input_variable].tolist(),
    )


def _find_public_variables(
    variables: VariableTable,
    statistics: VariableStatistics,
    patient_counts: IndexArray,
    is_tiny_cohort: bool,
) -> MaskArray:
    """Mark the names that a model may store: those of common variables and of measurements."""
    is_measurement = (statistics.std > 0) | (is_tiny_cohort & (variables.kind != VariableKind.CODE))
    has_few_variables = len(variables) <= SMALL_VOCABULARY_SIZE
    return (patient_counts >= MIN_PATIENTS) | (is_measurement & has_few_variables)


def _select_levels(
    variables: VariableTable,
    variable_names: StringArray,
    subset: FitSubset,
    strings: StringArray,
    max_levels: int,
) -> tuple[list[_Column], IndexArray]:
    """Return the columns of the common levels, and the variable of each other level."""
    rows = variables.select_kinds(subset.events.rows, VariableKind.CATEGORICAL, VariableKind.CODE)
    keys, first_rows, level_index = np.unique(
        variables.compute_level_keys(rows, strings), return_index=True, return_inverse=True
    )
    level_variables = rows.variable[first_rows]
    patient_counts = subset.count_patients(rows, level_index, len(keys))
    modality = variables.modality[level_variables]
    is_common = _select_most_common(modality, keys, patient_counts, max_levels)
    columns = []
    for level in np.flatnonzero(is_common):
        variable = level_variables[level]
        name = variable_names[variable]
        is_code = variables.kind[variable] == VariableKind.CODE
        if patient_counts[level] < MIN_PATIENTS:
            prefix = "code" if is_code else name
            name = f"{prefix}=#{keys[level]:016x}"
        elif not is_code:
            label = _format_category(variables, rows, int(first_rows[level]), strings)
            name = f"{name.removesuffix(' (words)')}={label}"
        columns.append(_Column(variable, int(keys[level]), "level", name))
    return columns, level_variables[~is_common]


def _format_category(
    variables: VariableTable, rows: EventRows, row_index: int, strings: StringArray
) -> str:
    """Return the normalized category of one event."""
    row = [row_index]
    _, [label] = factorize_categories(rows.value[row], rows.string_index[row], strings)
    if not variables.exact_categories[rows.variable[row_index]]:
        label = strip_point_zero(label)
    return normalize_name(label, variables.case_sensitive)


def _select_most_common(
    modality: StringArray, keys: KeyArray, patient_counts: IndexArray, max_count: int
) -> MaskArray:
    """Mark the ``max_count`` most common static candidates, and as many time-varying ones."""
    is_static = modality == "static"
    is_common = np.zeros(len(keys), dtype=bool)
    for candidates in (np.flatnonzero(is_static), np.flatnonzero(~is_static)):
        ranked = candidates[np.lexsort((keys[candidates], -patient_counts[candidates]))]
        is_eligible = (patient_counts[ranked] >= MIN_PATIENTS) | (len(candidates) <= max_count)
        is_common[ranked[is_eligible][:max_count]] = True
    return is_common
