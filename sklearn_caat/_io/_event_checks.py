"""Validation of variable names and static covariates, when reading, combining and recoding."""

import warnings
from collections import Counter
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from sklearn_caat._io._event_store import UnsortedEvents
from sklearn_caat._parsing import RawValues, compute_value_keys, match_pattern, strip_strings
from sklearn_caat._ragged import Floats, Mask
from sklearn_caat._records import TEXT_DTYPE, Layout, Schema, format_names, normalize_name

MAX_VARIABLES = 1_000_000
# Read codes (UK primary care) have five characters, padded with dots. They are case-sensitive:
# H33z. and H33Z. are different diagnoses.
_PADDED_READ_CODE_PATTERN = (
    r"[A-Za-z\d]{1,2}\.{3,4}|[A-Za-z\d]{3}\.\.|(?:\d\w|\w\d)\w\w\.|\w\w(?:\d\w|\w\d)\."
)
# Thresholds at which the column in variable= is taken for free text or for ids.
_MAX_MEAN_NAME_LENGTH = 200
_MIN_NAMES_FOR_ID_CHECK = 100
_MIN_SUBJECTS_FOR_ID_CHECK = 10
_MAX_SINGLE_SUBJECT_FRACTION = 0.98  # of rows, whose name occurs in only one subject


def find_missing_static_rows(rows: UnsortedEvents, is_single_valued: Mask) -> Mask:
    """Mask the blank rows of single-valued variables that have a value in another row.

    The blank rows of a variable that never has a value are codes, not missing values.
    """
    is_blank = rows.find_blank_rows()
    has_values = np.isin(rows.variable, rows.variable[~is_blank])
    return is_blank & is_single_valued[rows.variable] & has_values


def check_static_rows(
    rows: UnsortedEvents,
    first_times: Floats,
    names: NDArray[np.object_],
    strings: NDArray[np.object_],
) -> None:
    """Raise if a covariate varies within a sample, or first appears after its ``first_times``.

    ``rows`` must not contain missing values: see `find_missing_static_rows`.
    """
    pair_indices, pairs = pd.factorize(rows.sample * len(names) + rows.variable)

    value_keys = compute_value_keys(rows.value, rows.token, strings)
    last_value_keys = np.empty(len(pairs), dtype=value_keys.dtype)
    last_value_keys[pair_indices] = value_keys
    is_varying = last_value_keys[pair_indices] != value_keys
    if is_varying.any():
        problem = "changes over time, or has several values, for"
        _raise_not_static_error(rows.take(is_varying), names, problem)

    earliest_times = np.full(len(pairs), np.inf)
    np.minimum.at(earliest_times, pair_indices, rows.time)
    is_late = earliest_times[pair_indices] > first_times[rows.sample]
    if is_late.any():
        _raise_not_static_error(rows.take(is_late), names, "is first known after the first row of")


def _raise_not_static_error(
    invalid_rows: UnsortedEvents, names: NDArray[np.object_], problem: str
) -> NoReturn:
    variable_index = invalid_rows.variable[0]
    subject_count = len(np.unique(invalid_rows.sample[invalid_rows.variable == variable_index]))
    raise ValueError(
        f"{names[variable_index]!r} {problem} {subject_count} subject(s), so it is not static. "
        "Leave it among the measurements or in drop=, or pass static= a table of baseline values "
        "with one row for each subject."
    )


def check_read_codes(codes: NDArray[np.object_], schema: Schema) -> None:
    """Raise if ``codes`` include Read codes that case-insensitive matching would merge."""
    if schema.case_sensitive or schema.layout == Layout.MEDS:
        return
    text = strip_strings(codes)
    is_read_code = match_pattern(text, _PADDED_READ_CODE_PATTERN)
    read_codes = pd.Series(pc.unique(text.filter(is_read_code)), dtype=TEXT_DTYPE)
    is_merged = read_codes.str.lower().duplicated(keep=False)
    if is_merged.any():
        raise ValueError(
            f"The codes {format_names(sorted(read_codes[is_merged]))} differ only in letter case, "
            "as distinct Read codes do. Pass case_sensitive=True or, if they are one code, spell "
            "them alike."
        )


def warn_about_merged_names(
    names: NDArray[np.object_], variable_indices: NDArray[np.integer]
) -> None:
    """Warn if ``names`` that differ in letter case map to the same of ``variable_indices``."""
    is_merged = np.bincount(variable_indices)[variable_indices] > 1
    spellings = sorted(
        {
            (variable_indices[index], normalize_name(names[index], keep_case=True))
            for index in np.flatnonzero(is_merged)
        }
    )
    spelling_counts = Counter(variable_index for variable_index, _ in spellings)
    merged_names = [name for index, name in spellings if spelling_counts[index] > 1]
    if merged_names:
        warnings.warn(
            "Variables whose names differ only in letter case are merged: "
            f"{format_names(merged_names)}. To keep them apart, pass case_sensitive=True.",
            stacklevel=2,
        )


def check_variable_column(
    raw_values: RawValues,
    sample_indices: NDArray[np.integer],
    total_name_count: int,
    schema: Schema,
) -> None:
    """Raise if a long table's variable column looks like ids or free text.

    ``total_name_count`` includes the names in earlier batches.
    """
    name_count = len(raw_values.names)
    if total_name_count > MAX_VARIABLES:
        problem = f"{total_name_count:,} distinct values, where the limit is {MAX_VARIABLES:,}"
    elif schema.layout == Layout.MEDS:
        return
    elif sum(len(str(name)) for name in raw_values.names) > _MAX_MEAN_NAME_LENGTH * name_count:
        problem = "long texts"
    elif _has_subject_specific_names(raw_values.variable, name_count, sample_indices):
        problem = f"{name_count:,} distinct values that almost no two subjects share"
    else:
        return
    raise ValueError(
        f"Column {schema.variable!r} holds {problem}, so it looks like ids or free text. "
        "variable= must be the column that names what was measured; a note goes in value=."
    )


def _has_subject_specific_names(
    name_indices: NDArray[np.integer], name_count: int, sample_indices: NDArray[np.integer]
) -> bool:
    """Return whether almost every row has a name that occurs in only one subject."""
    if name_count < _MIN_NAMES_FOR_ID_CHECK:
        return False
    if np.ptp(sample_indices) + 1 < _MIN_SUBJECTS_FOR_ID_CHECK:
        return False
    last_samples = np.zeros(name_count, dtype=sample_indices.dtype)
    last_samples[name_indices] = sample_indices
    is_other_sample = last_samples[name_indices] != sample_indices
    is_single_subject = np.bincount(name_indices, weights=is_other_sample) == 0
    return bool(np.mean(is_single_subject[name_indices]) > _MAX_SINGLE_SUBJECT_FRACTION)
