"""A new cohort is checked against the training cohort, with errors and warnings."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from sklearn_caat._features._array_types import (
    Float64Array,
    FloatArray,
    IndexArray,
    MaskArray,
)
from sklearn_caat._features._classified_values import VALUE_TYPE_COUNT, ClassifiedValues, ValueType
from sklearn_caat._features._column_map import ColumnMap
from sklearn_caat._features._decomposition import Projection
from sklearn_caat._features._hashing import find_key_indices
from sklearn_caat._features._variable_mapping import VariableMapping
from sklearn_caat._features._variable_table import (
    FAR_HIGH,
    FAR_LOW,
    HIGH,
    INFINITE_BOUNDS,
    LOW,
    VariableKind,
)
from sklearn_caat._io import infer_nullable_variables, resolve_unit
from sklearn_caat._ragged import count_distinct, draw_sample_indices
from sklearn_caat._records import DenseSequences, Layout, format_names

_MIN_EVIDENCE_PATIENTS = 20  # a pattern in fewer patients may be a coincidence
_NEARLY_ALL_FRACTION = 0.85
_MAX_COINCIDENTAL_VARIABLES = 5  # a small cohort may have this many, all unknown to the model
# With a large vocabulary, ignored values are reported only if this many samples have them.
_MIN_REPORTED_SAMPLES = 5
_MIN_REPORTED_SUBJECT_RATIO = 5  # and at least one subject in this many
_RANGE_CHUNK_ROWS = 2**18
_CATEGORY_SAMPLE_ROWS = 2**15
_WIDE_BLOCK_SAMPLE_SIZE = 50


class _Outliers(NamedTuple):
    """Values outside their variable's training range."""

    sample_index: IndexArray
    variable: IndexArray
    value: FloatArray


def check_cohort(columns: ColumnMap, mapping: VariableMapping) -> list[str]:
    """Raise `ValueError` if the output would be wrong. Return the messages of any warnings."""
    _check_any_variable_known(columns, mapping)
    _check_static_covariates(columns, mapping)
    _check_time_type(columns, mapping)
    _check_units(columns, mapping)
    return [
        *_check_ranges(columns, mapping),
        *_report_ignored_values(columns, mapping),
        *_report_new_categories(columns, mapping),
        *_report_absent_variables(columns, mapping),
    ]


def _find_timed_variables(values: ClassifiedValues) -> MaskArray:
    """Mark the input variables that are time-varying and have at least one value."""
    return values.counts.any(axis=1) & ~values.variables.static


def _check_any_variable_known(columns: ColumnMap, mapping: VariableMapping) -> None:
    variables = mapping.values.variables
    is_timed = _find_timed_variables(mapping.values)
    has_known_input = (mapping.fitted_indices[is_timed] >= 0).any() or mapping.projected_modalities
    if has_known_input or not is_timed.any():
        return
    # Variables without values in these samples count too, and one subject may have only rare codes.
    keys = columns.variables.compute_keys(variables.name[~variables.static], is_static=False)
    may_be_coincidence = (
        columns.has_large_vocabulary
        and len(keys) <= _MAX_COINCIDENTAL_VARIABLES
        and len(mapping.values.X) < _MIN_EVIDENCE_PATIENTS
    )
    if (find_key_indices(columns.variables.keys, keys) < 0).all() and not may_be_coincidence:
        expected_names = [*columns.expected_names, *columns.projections] or columns.name
        raise ValueError(
            f"The model knows none of the variables {format_names(variables.name[is_timed])}. It "
            f"was fitted on {format_names(expected_names)}: use those names, or fit a new model."
        )


def _check_static_covariates(columns: ColumnMap, mapping: VariableMapping) -> None:
    values = mapping.values
    variables = values.variables
    if columns.static.any() and values.X.schema.static is None and not variables.static.any():
        raise ValueError(
            "The model was fitted with the static covariates "
            f"{format_names(columns.name[columns.static])}, but this cohort has none. Build it "
            "with the same static=, or omit them explicitly with static=[]."
        )
    is_unknown = _find_timed_variables(values) & (mapping.fitted_indices < 0)
    if not is_unknown.any():
        return
    static_indices = find_key_indices(columns.variables.keys, values.keys + np.uint64(1))
    was_static = is_unknown & (static_indices >= 0)
    was_static &= ~np.isin(static_indices, mapping.fitted_indices)
    if was_static.any():
        raise ValueError(
            f"{format_names(variables.name[was_static])} was static in fit. Add to static=."
        )


def _check_time_type(columns: ColumnMap, mapping: VariableMapping) -> None:
    X = mapping.values.X
    has_times = _find_timed_variables(mapping.values).any() or X.blocks
    if has_times and X.clock.in_seconds != columns.in_seconds:
        descriptions = {False: "plain numbers", True: "dates or durations"}
        raise ValueError(
            f"The model's times were {descriptions[columns.in_seconds]}, but these are "
            f"{descriptions[X.clock.in_seconds]}. Set the unit of numbers with time_unit='h' or "
            "'D' when building the cohorts, or use one type of time for both."
        )


def _check_units(columns: ColumnMap, mapping: VariableMapping) -> None:
    """Raise `ValueError` if a numeric variable states a different unit than it did in fit."""
    variables = mapping.values.variables
    is_numeric = _get_fitted_kinds(columns, mapping) == VariableKind.NUMERIC
    for index in np.flatnonzero((variables.unit != "") & is_numeric):
        fitted_unit = columns.statistics.unit[mapping.fitted_indices[index]]
        resolve_unit(variables.name[index], [variables.unit[index], fitted_unit])


def _get_fitted_kinds(columns: ColumnMap, mapping: VariableMapping) -> IndexArray:
    """Return the fitted kind of each input variable; IGNORED if the model does not know it."""
    return np.append(columns.variables.kind, VariableKind.IGNORED)[mapping.fitted_indices]


def _check_ranges(columns: ColumnMap, mapping: VariableMapping) -> Iterator[str]:
    """Raise `ValueError` for a variable that seems to be in another unit. Warn of far outliers."""
    values = mapping.values
    X = values.records
    names = values.variables.name
    bounds = np.vstack([columns.statistics.bounds, INFINITE_BOUNDS])[mapping.fitted_indices]
    sample_index, variable, value = _find_outliers(values, bounds)
    if not len(sample_index) and not mapping.projected_modalities:
        return
    number_counts = values.counts[:, [ValueType.NUMBER, ValueType.NUMBER_WITH_TEXT]].sum(axis=1)
    is_shifted = find_shifted_variables(variable, X.groups[sample_index], number_counts)
    shifted_names = list(names[is_shifted])
    for modality in mapping.projected_modalities:
        projection = columns.projections[modality]
        if projection is not None and _is_block_shifted(X.blocks[modality], projection):
            shifted_names.append(modality)
    if shifted_names:
        raise ValueError(
            f"Nearly all values of {format_names(shifted_names)} are outside the training range, "
            "as in another unit. Convert them, exclude them with drop=, or fit a new model."
        )
    is_far = (value < bounds[variable, FAR_LOW]) | (value > bounds[variable, FAR_HIGH])
    if is_far.any():
        yield (
            f"Some values of {format_names(names[np.unique(variable[is_far])])} are far outside "
            "the training range. Check their unit."
        )


def _find_outliers(values: ClassifiedValues, bounds: Float64Array) -> _Outliers:
    """Find the values outside the usual range, given the ``bounds`` of each input variable."""
    X = values.records
    low = np.repeat(bounds[:, LOW], VALUE_TYPE_COUNT)
    high = np.repeat(bounds[:, HIGH], VALUE_TYPE_COUNT)
    parts = []
    first_sample = 0
    for events in X.events.iter_chunks(_RANGE_CHUNK_ROWS):
        flat_index, value, _ = values.classify_events(events)
        rows = np.flatnonzero((value < low.take(flat_index)) | (value > high.take(flat_index)))
        sample_index = first_sample + np.cumsum(events.sizes).searchsorted(rows, "right")
        parts.append(_Outliers(sample_index, flat_index[rows] // VALUE_TYPE_COUNT, value[rows]))
        first_sample += len(events.start)
    for modality, features in values.block_slices.items():
        block = X.blocks[modality]
        table = block.values[block.get_row_indices()]
        is_outside = (table < bounds[features, LOW]) | (table > bounds[features, HIGH])
        row, feature = np.nonzero(is_outside)
        row_samples = block.get_sample_indices()[row]
        parts.append(_Outliers(row_samples, features.start + feature, table[row, feature]))
    return _Outliers(*map(np.concatenate, zip(*parts, strict=True)))


def find_shifted_variables(
    outlier_variables: IndexArray, outlier_patients: np.ndarray, value_counts: IndexArray
) -> MaskArray:
    """Mark the variables of which nearly all values, from many patients, are outliers.

    The first two arrays have an entry per outlier, and ``value_counts`` one per variable.
    """
    variable_count = len(value_counts)
    patient_index = pd.factorize(outlier_patients)[0]
    patient_counts = count_distinct(outlier_variables, patient_index, variable_count)
    outlier_counts = np.bincount(outlier_variables, minlength=variable_count)
    is_nearly_all = outlier_counts >= _NEARLY_ALL_FRACTION * value_counts
    return is_nearly_all & (patient_counts >= _MIN_EVIDENCE_PATIENTS)


def _is_block_shifted(block: DenseSequences, projection: Projection) -> bool:
    """Return whether most values in the samples' first rows are outside the training range."""
    first_rows = block.values[block.start[block.sizes > 0][:_WIDE_BLOCK_SAMPLE_SIZE]]
    low, high = projection.bounds
    outlier_count = np.sum((first_rows < low) | (first_rows > high))
    value_count = np.sum(~np.isnan(first_rows))
    return len(first_rows) >= _MIN_EVIDENCE_PATIENTS and bool(outlier_count > value_count / 2)


def _report_ignored_values(columns: ColumnMap, mapping: VariableMapping) -> Iterator[str]:
    """Warn of the variables with values that the model does not read."""
    names = mapping.values.variables.name
    is_known = mapping.fitted_indices >= 0
    is_code = _get_fitted_kinds(columns, mapping) == VariableKind.CODE
    ignored_mask = _find_ignored_values(columns, mapping)
    has_ignored_values = is_known & np.delete(ignored_mask, ValueType.BLANK, axis=1).any(axis=1)
    has_ignored_blanks = is_known & ignored_mask[:, ValueType.BLANK]
    templates = {
        "Variables that fit did not see are ignored: {}.": ~is_known & ignored_mask.any(axis=1),
        "{} had no values in fit, so only its presence counts.": has_ignored_values & is_code,
        "{} has values of a type that it did not have in fit, such as words, which are ignored.": (
            has_ignored_values & ~is_code
        ),
        "{} always had a value in fit, so its events without one are ignored.": has_ignored_blanks,
    }
    for template, variable_mask in templates.items():
        if variable_mask.any():
            yield template.format(format_names(names[variable_mask]))


def _find_ignored_values(columns: ColumnMap, mapping: VariableMapping) -> MaskArray:
    """Mark the ``(input variables, value types)`` that are ignored and deserve a warning."""
    values = mapping.values
    X = values.X
    kinds = _get_fitted_kinds(columns, mapping)
    is_known = mapping.fitted_indices >= 0
    is_code = kinds == VariableKind.CODE
    is_excluded = is_known & (kinds == VariableKind.IGNORED)  # by modalities=
    observed_mask = values.counts > 0
    ignored_mask = observed_mask & (mapping.target_indices < 0) & ~is_excluded[:, None]
    ignored_mask[is_code] = observed_mask[is_code]
    ignored_mask[kinds != VariableKind.NUMERIC, ValueType.SECOND_NUMBER] = False

    ignored_mask[is_code, ValueType.BLANK] = False
    if columns.has_nullable_variables or columns.variables.blank_is_event is not None:
        ignored_mask[is_known, ValueType.BLANK] = False  # a blank that is not counted is null
    if ignored_mask[:, ValueType.BLANK].any():
        is_nullable = infer_nullable_variables(values.records.events, X.variables, X.schema)
        ignored_mask[np.flatnonzero(is_nullable), ValueType.BLANK] = False

    if ignored_mask.any() and columns.has_large_vocabulary and X.schema.layout != Layout.WIDE:
        # Every new cohort brings new codes, so only frequent ones are reported.
        min_count = max(_MIN_REPORTED_SAMPLES, X.subjects.nunique() / _MIN_REPORTED_SUBJECT_RATIO)
        ignored_mask &= _count_samples(values, ignored_mask) >= min_count
    return ignored_mask


def _count_samples(values: ClassifiedValues, selected_mask: MaskArray) -> IndexArray:
    """Count the samples that have each selected ``(input variable, value type)``."""
    counts = np.zeros(selected_mask.size, dtype=int)
    for events in values.X.events.remove_overlap().iter_chunks():
        flat_index = values.classify_events(events).flat_index
        is_selected = selected_mask.take(flat_index)
        sample_index = events.get_sample_indices()[is_selected]
        counts += count_distinct(flat_index[is_selected], sample_index, selected_mask.size)
    return counts.reshape(selected_mask.shape)


def _report_new_categories(columns: ColumnMap, mapping: VariableMapping) -> Iterator[str]:
    """Warn of the categorical variables of which no category occurred in fit."""
    variables = columns.variables
    is_checked = variables.kind == VariableKind.CATEGORICAL
    is_checked &= np.isin(np.arange(len(variables)), mapping.fitted_indices)
    if not is_checked.any():
        return
    sample_indices = draw_sample_indices(mapping.values.row_counts, _CATEGORY_SAMPLE_ROWS)
    events = mapping.gather_events(sample_indices)
    unknown_rows = columns.select_unknown_categories(events.rows, mapping.values.strings)
    unknown_counts = np.bincount(unknown_rows.variable, minlength=len(variables))
    event_counts = np.bincount(events.rows.variable, minlength=len(variables))
    sample_index = events.sample_index[unknown_rows.timestamp_index]
    sample_counts = count_distinct(unknown_rows.variable, sample_index, len(variables))
    # In a modality with rare categories, a few patients may have no others.
    has_rare_events = np.isin(variables.modality, list(columns.rare_embeddings))
    min_counts = np.where(has_rare_events, _MIN_EVIDENCE_PATIENTS, 1)
    is_all_new = is_checked & (unknown_counts == event_counts) & (sample_counts >= min_counts)
    if is_all_new.any():
        names = mapping.get_variable_names()[is_all_new]
        yield f"Every category of {format_names(names)} is new. Spell them as in fit."


def _report_absent_variables(columns: ColumnMap, mapping: VariableMapping) -> Iterator[str]:
    """Warn of missing columns, and of nearly universal variables that a large cohort lacks."""
    template = "No value of {}, which fit had: read as never measured."
    X = mapping.values.X
    is_large_cohort = len(X) >= _MIN_EVIDENCE_PATIENTS
    present_blocks = [name for name in mapping.projected_modalities if X.blocks[name].sizes.any()]
    absent_blocks = [
        name
        for name, projection in columns.projections.items()
        if projection is not None and name not in present_blocks
    ]
    if absent_blocks and is_large_cohort:
        yield template.format(format_names(absent_blocks))

    variables = columns.variables
    is_static = variables.modality == "static"
    is_absent = mapping.sum_by_fitted_variable(mapping.values.counts) == 0
    is_absent &= variables.kind != VariableKind.IGNORED
    is_absent &= ~is_static | X.variables.static.any()  # static=[] omits all, without a warning
    is_expected = (columns.statistics.coverage >= _NEARLY_ALL_FRACTION) & is_large_cohort
    is_table_column = (X.schema.layout == Layout.WIDE) | (
        is_static & (X.schema.layout == Layout.LONG)
    )
    if not (is_absent & (is_expected | is_table_column)).any():
        return
    input_keys = variables.compute_keys(X.variables.name, X.variables.static)
    is_missing_column = is_table_column & ~np.isin(variables.keys, input_keys)
    names = columns.get_variable_names()[is_absent & (is_expected | is_missing_column)]
    names = names[pd.notna(names)]
    if len(names):
        yield template.format(format_names(names))
