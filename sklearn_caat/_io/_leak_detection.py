"""Detect likely label leaks: variables that differ between subjects but are constant within each.

An outcome that was merged onto every visit has this pattern. The test uses only subjects with
several time points, and has three steps:

1. `_collect_series` reduces each (subject, variable) pair to a *series*: constant or varying.
2. `_find_frequently_varying` rules out the variables that vary in many subjects.
3. `_find_subject_constant` weighs the constant series against the varying ones.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._parsing import compute_value_keys
from sklearn_caat._ragged import (
    Floats,
    Mask,
    concatenate_ranges,
    draw_sample_indices,
    find_run_starts,
)
from sklearn_caat._records import (
    DenseSequences,
    Events,
    Layout,
    RaggedRows,
    Schema,
    Variables,
    count_time_points,
)

# Approximate row counts of successive subsamples. The first, cheap one rules out most variables.
_SUBSAMPLE_ROW_COUNTS = (2**13, 2**22)
# A variable is ruled out if it varies in at least this many and this fraction of its subjects.
_MIN_VARYING_SUBJECTS = 5
_MIN_VARYING_FRACTION = 0.25
# The fraction of a subject's time points that a presence flag must cover.
_MIN_FLAG_COVERAGE = 0.75
# A dense feature is ruled out if its first two steps differ in more than 6 of 40 subjects.
_SCREENING_SUBJECT_COUNT = 40
_MAX_SCREENING_CHANGES = 6
_MAX_CHUNK_CELLS = 2**22  # of a dense modality, converted to events at a time
_NO_STRINGS = np.empty(0, dtype=object)


@dataclass(frozen=True)
class _SubjectSeries:
    """The values of each (subject, variable) pair, for subjects with several time points."""

    variable_count: int
    sample_time_point_counts: NDArray[np.integer]  # by subject of the subsample, of all modalities
    # By series:
    sample_indices: NDArray[np.integer]
    variable_indices: NDArray[np.integer]
    last_value_keys: NDArray[np.complex128]
    is_varying: Mask
    # By value:
    series_indices: NDArray[np.integer]
    row_indices: NDArray[np.integer]  # into the events

    def sum_by_variable(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Sum one weight per series, by default 1, over each variable's subjects."""
        return np.bincount(self.variable_indices, weights=weights, minlength=self.variable_count)


class _ConstancyResult(NamedTuple):
    """Masks over the variables."""

    is_constant: Mask  # in nearly all subjects
    has_varying_subject: Mask


def select_leak_candidates(
    constant_names: list[str],
    variables: Variables,
    blocks: Iterable[DenseSequences],
    schema: Schema,
) -> tuple[str, ...]:
    """Return ``constant_names``, or none if they are all timed variables of a non-wide source.

    A leaked outcome accompanies measurements, so it is never the only content.
    """
    timed_count = np.sum(~variables.static) + sum(len(block.names) for block in blocks)
    if schema.layout != Layout.WIDE and len(constant_names) == timed_count:
        return ()
    return tuple(constant_names)


def find_constant_variables(
    events: Events, variables: Variables, strings: NDArray[np.object_], schema: Schema
) -> list[str]:
    """Return the timed variables that differ between subjects but are constant within each."""
    is_exempt = variables.static | schema.match_names(variables.name, schema.numeric)
    is_candidate = ~is_exempt & (variables.kind != "code")
    is_long_layout = schema.layout in (Layout.LONG, Layout.MEDS)
    result = _test_constancy(events, [events], strings, is_candidate, is_long_layout)
    # Strings that vary in a few subjects can be declared neither static nor numeric, so
    # categorical= and text= exempt them.
    is_declared = schema.match_names(variables.name, [*schema.categorical, *schema.text])
    is_leak = result.is_constant & ~(result.has_varying_subject & is_declared)
    return variables.name[is_leak].tolist()


def find_constant_features(
    block: DenseSequences, timelines: Sequence[RaggedRows], schema: Schema
) -> list[str]:
    """Like `find_constant_variables`, for a dense modality.

    ``timelines`` are the rows, including ``block``, that define each subject's time points.
    """
    first_rows = block.start[block.sizes > 1][:_SCREENING_SUBJECT_COUNT]
    first_differences = np.abs(block.values[first_rows] - block.values[first_rows + 1])
    change_counts = (first_differences > 0).sum(axis=0)
    is_exempt = schema.match_names(block.names, schema.numeric)
    candidate_indices = np.flatnonzero((change_counts <= _MAX_SCREENING_CHANGES) & ~is_exempt)

    constant_names = []
    chunk_count = 1 + len(candidate_indices) * len(block.time) // _MAX_CHUNK_CELLS
    for feature_indices in np.array_split(candidate_indices, chunk_count):
        events = _melt_features(block, feature_indices)
        is_candidate = np.ones(len(feature_indices), dtype=bool)
        result = _test_constancy(events, timelines, _NO_STRINGS, is_candidate, is_long_layout=False)
        constant_names += block.names[feature_indices[result.is_constant]].tolist()
    return constant_names


def _melt_features(block: DenseSequences, feature_indices: NDArray[np.integer]) -> Events:
    """Convert columns of ``block`` to events, with one row per cell."""
    feature_count = len(feature_indices)
    variable_indices = np.tile(np.arange(feature_count), len(block.time))
    return Events(
        start=block.start * feature_count,
        stop=block.stop * feature_count,
        time=np.repeat(block.time, feature_count),
        variable=variable_indices,
        value=block.values[:, feature_indices].ravel().astype(float),
        token=np.full_like(variable_indices, -1),
    )


def _test_constancy(
    events: Events,
    timelines: Sequence[RaggedRows],
    strings: NDArray[np.object_],
    is_candidate: Mask,
    is_long_layout: bool,
) -> _ConstancyResult:
    """Run the three steps on the candidate variables, over growing subsamples of subjects."""
    sample_count = len(events.start)
    for row_count in _SUBSAMPLE_ROW_COUNTS:
        if sample_count < 2 or not is_candidate.any():
            return _ConstancyResult(np.zeros_like(is_candidate), is_candidate)
        sample_indices = draw_sample_indices(events.sizes, row_count)
        series = _collect_series(events, timelines, strings, sample_indices, is_candidate)
        is_candidate = is_candidate & ~_find_frequently_varying(series)
        if len(sample_indices) == sample_count:
            break
    return _ConstancyResult(
        is_constant=is_candidate & _find_subject_constant(series, events.time, is_long_layout),
        has_varying_subject=series.sum_by_variable(series.is_varying) > 0,
    )


def _collect_series(
    events: Events,
    timelines: Sequence[RaggedRows],
    strings: NDArray[np.object_],
    sample_indices: NDArray[np.integer],
    is_candidate: Mask,
) -> _SubjectSeries:
    """Group the non-blank values of the candidate variables by subject and variable."""
    subsample = events.take(sample_indices)
    time_point_counts = count_time_points([rows.take(sample_indices) for rows in timelines])
    row_indices = concatenate_ranges(subsample.start, subsample.sizes)
    candidate_positions = np.flatnonzero(is_candidate[events.variable[row_indices]])
    row_indices = row_indices[candidate_positions]
    row_samples = subsample.get_sample_indices()[candidate_positions]
    is_informative = ~events.find_blank_rows(row_indices) & (time_point_counts[row_samples] > 1)
    row_indices = row_indices[is_informative]
    row_samples = row_samples[is_informative]

    variable_count = len(is_candidate)
    series_indices, pairs = pd.factorize(
        row_samples * variable_count + events.variable[row_indices]
    )
    series_samples, series_variables = np.divmod(pairs, variable_count)
    value_keys = compute_value_keys(events.value[row_indices], events.token[row_indices], strings)
    last_value_keys = np.empty(len(pairs), dtype=value_keys.dtype)
    last_value_keys[series_indices] = value_keys
    differs_from_last = last_value_keys[series_indices] != value_keys
    return _SubjectSeries(
        variable_count=variable_count,
        sample_time_point_counts=time_point_counts,
        sample_indices=series_samples,
        variable_indices=series_variables,
        last_value_keys=last_value_keys,
        is_varying=np.bincount(series_indices, weights=differs_from_last) > 0,
        series_indices=series_indices,
        row_indices=row_indices,
    )


def _find_frequently_varying(series: _SubjectSeries) -> Mask:
    """Mask the variables that vary within too many subjects to be a copied outcome."""
    subject_counts = series.sum_by_variable()
    thresholds = np.maximum(subject_counts * _MIN_VARYING_FRACTION, _MIN_VARYING_SUBJECTS)
    return series.sum_by_variable(series.is_varying) >= thresholds


def _find_subject_constant(
    series: _SubjectSeries, event_times: Floats, is_long_layout: bool
) -> Mask:
    """Mask the variables with subjects constant at a non-modal value, and few exceptions."""
    is_new_time = find_run_starts(series.series_indices, event_times[series.row_indices])
    series_lengths = np.bincount(series.series_indices, weights=is_new_time)  # distinct times
    record_lengths = series.sample_time_point_counts[series.sample_indices]
    total_subject_count = int(np.sum(series.sample_time_point_counts > 1))
    subject_counts = series.sum_by_variable()
    is_repeated = series_lengths > 1
    repeated_counts = series.sum_by_variable(is_repeated)
    is_repeated_constant = is_repeated & ~series.is_varying

    constant_counts = _count_non_modal_subjects(series, is_repeated_constant)
    exception_counts = series.sum_by_variable(series.is_varying)
    # A presence flag has a single value, and blank as its other level. It must cover the records
    # of some subjects and be absent from others; a partly covered record is an exception.
    is_flag = (constant_counts == 0) & (subject_counts < total_subject_count)
    covers_record = is_repeated_constant & (series_lengths >= _MIN_FLAG_COVERAGE * record_lengths)
    covered_counts = series.sum_by_variable(covers_record)
    constant_counts = np.where(is_flag, covered_counts, constant_counts)
    exception_counts = np.where(is_flag, subject_counts - covered_counts, exception_counts)

    tolerance = _compute_exception_tolerance(constant_counts, repeated_counts, total_subject_count)
    is_constant = (constant_counts > 0) & (exception_counts <= tolerance)
    is_constant &= repeated_counts > subject_counts / 2
    if is_long_layout:
        # Among thousands of variables, some repeat a value by chance. So require values at half
        # of the subjects' time points, in a tenth of the subjects (at least 2, at most 5).
        is_constant &= series.sum_by_variable(2 * series_lengths - record_lengths) >= 0
        is_constant &= subject_counts >= np.clip(total_subject_count / 10, 2, 5)
    return is_constant


def _count_non_modal_subjects(series: _SubjectSeries, is_counted: Mask) -> Floats:
    """Count each variable's ``is_counted`` series, except those at its most frequent value."""
    value_indices, _ = pd.factorize(series.last_value_keys)
    level_indices, _ = pd.factorize(value_indices * series.variable_count + series.variable_indices)
    level_counts = np.bincount(level_indices, weights=is_counted)
    modal_counts = np.zeros(series.variable_count)
    np.maximum.at(modal_counts, series.variable_indices, level_counts[level_indices])
    return series.sum_by_variable(is_counted) - modal_counts


def _compute_exception_tolerance(
    constant_counts: Floats,
    repeated_counts: Floats,
    total_subject_count: int,
) -> Floats:
    """Return in how many subjects each variable may vary, as data entry errors would make it."""
    # 1% of all subjects, raised to 3 where that is at most 10% of them.
    base_tolerance = min(total_subject_count / 10, max(3, total_subject_count / 100))
    # Or 5% of the subjects with repeated values; but never above half of the constant subjects.
    tolerance = np.maximum(repeated_counts / 20, base_tolerance)
    return np.minimum(constant_counts / 2, tolerance)
