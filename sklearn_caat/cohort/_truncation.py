"""Truncation of records, so that a sample holds only what was known at its cutoff time."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sklearn_caat._io import CohortData
from sklearn_caat._parsing import (
    classify_written_times,
    find_period_starts,
    move_to_period_end,
    restore_dates,
)
from sklearn_caat._ragged import Floats
from sklearn_caat._records import Records, Window, find_first_times, hide_birth_events
from sklearn_caat.cohort._alignment import align_to_samples

_SUM_TOLERANCE_ULPS = 2  # covers the rounding error of a start time plus a duration


def truncate_at_time[C: CohortData](X: C, time: Any) -> C:
    """Truncate at one ``time``, or at a time per subject. Implements `Cohort.until`."""
    is_scalar = np.ndim(time) == 0
    raw_times = [time] if is_scalar else align_to_samples(X, time, "t", one_column=True)
    times = X.clock.encode_times(raw_times, "t", X.schema)
    applies_to_new_subjects = is_scalar and X.clock.kind != "date"
    window = {"until": float(times[0]) if applies_to_new_subjects else None}
    cutoffs = resolve_date_cutoffs(X, times, raw_times)
    return truncate_records(X, np.broadcast_to(cutoffs, len(X)), window)


def resolve_date_cutoffs(X: CohortData, times: Floats, raw_times: object) -> Floats:
    """In a cohort of dates, move the ``times`` that are dates to the end of their day.

    ``raw_times`` are the same times before parsing. Text is a date if it has no time of day.
    Datetimes are dates if all of them are at midnight.
    """
    precision = X.clock.precision
    if precision is None:
        return times
    is_text, has_time_of_day = classify_written_times(pd.Series(raw_times))
    is_date = find_period_starts(times, X.clock.zone, precision) & ~has_time_of_day
    if not is_date.all():
        is_date &= is_text
    return move_to_period_end(times, is_date, X.clock.zone, precision)


def truncate_to_duration[C: CohortData](X: C, duration: object) -> C:
    """Truncate ``duration`` after each sample's first event. Implements `Cohort.first`."""
    starts = compute_window_starts(X, find_first_times(X.events, list(X.blocks.values())))
    return truncate_after_starts(X, starts, X.clock.encode_duration(duration, "duration"))


def compute_window_starts(X: CohortData, first_event_times: Floats) -> Floats:
    """Start at 00:00 where a date precedes timestamps, since the event may have been that early."""
    if X.clock.kind != "date" or X.clock.precision:
        return first_event_times
    return restore_dates(first_event_times, X.clock.zone)


def truncate_after_starts[C: CohortData](X: C, starts: Floats, length: float) -> C:
    """Truncate at ``starts + length``, and keep the untruncated records in ``before_first``."""
    before_first = X.before_first if "first" in X.schema.window else get_records(X)
    truncated = truncate_records(
        replace(X, before_first=None), starts + length, {"first": length}, _SUM_TOLERANCE_ULPS
    )
    return replace(truncated, before_first=before_first)


def truncate_records[C: CohortData](
    X: C, cutoffs: Floats, window: Window, tolerance_ulps: int = 0
) -> C:
    """Keep each sample's rows up to its entry in ``cutoffs``, and add ``window`` to the schema."""
    records = get_records(X).truncate(cutoffs, tolerance_ulps)
    events = records.events
    if X.static_times is not None:
        events = hide_birth_events(events, cutoffs, X.static_times, X.variables, X.schema)
    before_first = X.before_first
    if before_first is not None:
        before_first = before_first.truncate(cutoffs, tolerance_ulps)
    return replace(
        X,
        events=events,
        blocks=records.blocks,
        cutoffs=records.cutoffs,
        before_first=before_first,
        schema=replace(X.schema, window=_intersect_windows(X.schema.window, window)),
    )


def _intersect_windows(previous: Window, new: Window) -> Window:
    """Keep the smaller limit of each truncation method, and a known limit rather than None."""
    merged = previous | new
    for method, previous_limit in previous.items():
        new_limit = new.get(method)
        if previous_limit is not None and (new_limit is None or previous_limit < new_limit):
            merged[method] = previous_limit
    return merged


def get_records(X: CohortData) -> Records:
    return Records(X.events, X.blocks, X.cutoffs)


def format_window(X: CohortData, window: Window) -> str:
    """Return the method calls that truncate to ``window``, such as "first(24)", for a message."""
    calls = []
    for method, limit in window.items():
        if limit is not None:
            duration = X.clock.decode_duration(limit)
            argument = f"{duration:g}" if isinstance(duration, float) else repr(str(duration))
            calls.append(f"{method}({argument})")
    return ".".join(calls)
