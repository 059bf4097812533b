"""Landmarking: a sample per (subject, prediction time) pair, truncated at that time."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sklearn_caat._io import CohortData
from sklearn_caat._parsing import DAY_SECONDS, align_by_subject, find_id_indices, restore_dates
from sklearn_caat._ragged import Floats, Indices, compute_run_positions
from sklearn_caat._records import find_first_times, find_last_times
from sklearn_caat.cohort._alignment import Column
from sklearn_caat.cohort._selection import get_split_provenance, take_samples
from sklearn_caat.cohort._truncation import resolve_date_cutoffs, truncate_records

MAX_GRID_SAMPLES = 20_000_000
# An event is on the grid if it is within this fraction of a step, or this many ULPs, of a point.
_GRID_TOLERANCE = 1e-9
_GRID_TOLERANCE_ULPS = 4


def sample_at_times[C: CohortData](X: C, subjects: Column, times: Any, include_others: bool) -> C:
    """Make a sample for each pair of ``subjects`` and ``times``. Implements `Cohort.at`."""
    if X.subjects.has_duplicates:
        raise ValueError("This cohort repeats subjects. Call at() on the one that it came from.")
    if isinstance(times, pd.Series | pd.DataFrame):
        times = _align_times(times, subjects, X.subjects.name)
    if np.ndim(subjects) != 1 or (np.ndim(times) and len(times) != len(subjects)):
        raise ValueError("Give a list of subjects, and one time or a time for each.")
    subject_indices = find_id_indices(X.subjects, subjects, "subjects")
    unknown_count = np.count_nonzero(subject_indices < 0)
    if unknown_count:
        raise ValueError(
            f"{unknown_count} of the subjects are not in the cohort, whose ids have type "
            f"{X.subjects.dtype}. Keep those for which subjects.isin(X.subjects) holds."
        )
    encoded_times = X.clock.encode_times(times, "times", X.schema)
    prediction_times = np.broadcast_to(encoded_times, len(subject_indices)).copy()
    cutoffs = resolve_date_cutoffs(X, encoded_times, times)
    cutoffs = np.broadcast_to(cutoffs, len(subject_indices)).copy()
    if include_others:
        last_times = find_last_times(X.events, list(X.blocks.values()))
        other_indices = np.setdiff1d(np.flatnonzero(np.isfinite(last_times)), subject_indices)
        subject_indices = np.append(subject_indices, other_indices)
        prediction_times = np.append(prediction_times, last_times[other_indices])
        cutoffs = np.append(cutoffs, last_times[other_indices])
    return _make_landmark_samples(X, subject_indices, prediction_times, cutoffs)


def _align_times(
    times: pd.Series | pd.DataFrame, subjects: Column, subject_column: object
) -> pd.Series:
    """Match ``times`` to ``subjects`` by id, unless both are columns of one table."""
    ids = pd.Index(subjects, name=subject_column)
    is_same_table = isinstance(subjects, pd.Series) and times.index.identical(subjects.index)
    if times.ndim == 1 and (is_same_table or times.index.equals(ids)):
        return times
    return align_by_subject(times, ids, "times", one_column=True)


def sample_on_grid[C: CohortData](X: C, step: object) -> C:
    """Make a sample every ``step`` from each subject's first event. Implements `Cohort.every`."""
    step_length = X.clock.encode_duration(step, "step")
    if not step_length or X.subjects.has_duplicates:
        raise ValueError("every() needs a positive step, and a cohort with each subject once.")
    blocks = list(X.blocks.values())
    first_times = find_first_times(X.events, blocks)
    last_times = find_last_times(X.events, blocks)
    step_counts = np.floor((last_times - first_times) / step_length + _GRID_TOLERANCE)
    float_counts = np.nan_to_num(step_counts + 1)  # too large a count would overflow an integer
    if float_counts.sum() > MAX_GRID_SAMPLES:
        raise ValueError(
            f"That step makes {float_counts.sum():,.0f} samples; the limit is "
            f"{MAX_GRID_SAMPLES:,}. Use a longer step, or truncate the records first."
        )
    sample_counts = float_counts.astype(int)
    subject_indices = np.repeat(np.arange(len(X)), sample_counts)
    grid = first_times[subject_indices] + step_length * compute_run_positions(sample_counts)
    cutoffs = _snap_grid_to_events(X, subject_indices, grid, step_length)
    prediction_times = cutoffs
    if X.clock.precision and step_length % DAY_SECONDS == 0:
        prediction_times = restore_dates(cutoffs, X.clock.zone)
    return _make_landmark_samples(X, subject_indices, prediction_times, cutoffs)


def _snap_grid_to_events(
    X: CohortData, subject_indices: Indices, grid: Floats, step_length: float
) -> Floats:
    """Replace each grid time by the time of an event that differs from it only by rounding."""
    tolerance = np.maximum(
        _GRID_TOLERANCE * step_length, _GRID_TOLERANCE_ULPS * np.abs(np.spacing(grid))
    )
    limits = grid + tolerance
    events = X.events.take(subject_indices).until(limits)
    blocks = [block.take(subject_indices).until(limits) for block in X.blocks.values()]
    last_times = find_last_times(events, blocks)
    return np.where(last_times > grid - tolerance, last_times, grid)


def _make_landmark_samples[C: CohortData](
    X: C, subject_indices: Indices, prediction_times: Floats, cutoffs: Floats
) -> C:
    """Make samples that are truncated at ``cutoffs`` and labelled by ``prediction_times``."""
    samples = truncate_records(take_samples(X, subject_indices), cutoffs, {"at": None})
    row_counts = samples.events.sizes + sum(block.sizes for block in samples.blocks.values())
    provenance = get_split_provenance(samples).mark_landmarks(prediction_times, row_counts)
    return replace(samples, moments=prediction_times, selection=provenance)
