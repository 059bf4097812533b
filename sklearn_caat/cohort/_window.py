"""Truncation of new records to the observation window of a model's training records."""

from dataclasses import dataclass, replace

import numpy as np

from sklearn_caat._io import CohortData
from sklearn_caat._parsing import get_missing_numbers, mask_missing_values
from sklearn_caat._ragged import Floats, Mask
from sklearn_caat._records import (
    DenseSequences,
    Events,
    Records,
    Schema,
    find_first_times,
    find_last_times,
    hash_variable_names,
)
from sklearn_caat.cohort._truncation import (
    compute_window_starts,
    get_records,
    truncate_after_starts,
    truncate_records,
)

_ROUNDING_ULPS = 4


@dataclass(frozen=True)
class WindowResult[C: CohortData]:
    """A cohort that is truncated to a model's window, and how each record compares with it."""

    cohort: C
    length_comparisons: (
        np.ndarray | None
    )  # "shorter", "equal" or "longer"; None if the model has no window


def apply_window[C: CohortData](X: C, schema: Schema) -> WindowResult[C]:
    """Truncate ``X`` to the window in a fitted model's ``schema``.

    Events that the model's ``missing`` and ``drop`` remove neither start nor end a record, also
    for a call of ``first`` on ``X`` itself. A record ends at its prediction time or, without one,
    at its last event.
    """
    length = schema.window.get("first")
    end = schema.window.get("until")
    has_window = length is not None or end is not None
    # What the model removes, and the cohort has not removed already.
    missing = tuple(item for item in schema.missing if item not in X.schema.missing)
    dropped_hashes = list(set(schema.dropped_hashes) - set(X.schema.dropped_hashes))
    needs_correction = "first" in X.schema.window and bool(missing or dropped_hashes)
    if not has_window and not needs_correction:
        return WindowResult(X, None)
    if end is not None and X.clock.kind == "date":
        raise ValueError(
            "The model was fitted on records cut with until() at a time since their origin, but "
            "these times are dates. Give them as durations since the same origin."
        )
    records = get_records(X)
    if X.before_first is not None and X.before_first.shares_rows(records):
        records = X.before_first
    starts, record_ends = _find_record_bounds(X, records, missing, dropped_hashes)
    if needs_correction:
        X = _repeat_first_truncation(X, records, starts)
    if not has_window:
        return WindowResult(X, None)

    if records.cutoffs is not None:
        record_ends = np.where(np.isnan(records.cutoffs), record_ends, records.cutoffs)
    if X.cutoffs is not None:
        record_ends = np.fmin(record_ends, X.cutoffs)
    window_ends = np.full(len(X), np.nan)
    if length is not None:
        window_ends = starts + length
        X = truncate_after_starts(X, starts, length)
    if end is not None:
        window_ends = np.fmin(window_ends, end)
        X = truncate_records(X, np.full(len(X), end), {"until": end})
    comparisons = np.where(record_ends > window_ends, "longer", "shorter").astype(object)
    comparisons[_is_within_rounding(record_ends, window_ends)] = "equal"
    return WindowResult(X, comparisons)


def _is_within_rounding(times: Floats, expected: Floats) -> Mask:
    return np.abs(times - expected) <= _ROUNDING_ULPS * np.abs(np.spacing(expected))


def _repeat_first_truncation[C: CohortData](X: C, records: Records, starts: Floats) -> C:
    """Repeat the call of ``first`` on ``X``, counting from ``starts``."""
    length = X.schema.window["first"] or 0.0
    first_times = find_first_times(records.events, list(records.blocks.values()))
    input_starts = compute_window_starts(X, first_times)
    is_moved = (input_starts != starts) & ~np.isnan(input_starts)
    if not is_moved.any():
        return X
    if records is X.before_first:
        restored = replace(X, events=records.events, blocks=records.blocks, cutoffs=records.cutoffs)
        return truncate_after_starts(restored, starts, length)
    if X.cutoffs is None:
        return X
    if (is_moved & _is_within_rounding(X.cutoffs, input_starts + length)).any():
        raise ValueError(
            "first() counted from events that the model's missing= or drop= removes, and this "
            "cohort no longer has the later events. Build it with the same missing= and drop= as "
            "the training cohort, or pass it without calling first()."
        )
    return X


def _find_record_bounds(
    X: CohortData, records: Records, missing: tuple, dropped_hashes: list[int]
) -> tuple[Floats, Floats]:
    """Return the first and last time of each record, without missing and dropped events."""

    def find_dropped_names(names: np.ndarray) -> Mask:
        if not dropped_hashes:
            return np.zeros(len(names), dtype=bool)
        return np.isin(hash_variable_names(names, X.schema), np.array(dropped_hashes, np.uint64))

    is_dropped = find_dropped_names(X.variables.name)
    chunk_first_times = []
    chunk_last_times = []
    for chunk in records.events.iter_chunks():
        events = _filter_events(chunk, is_dropped, X.strings, missing)
        chunk_first_times.append(find_first_times(events, []))
        chunk_last_times.append(find_last_times(events, []))
    first_times = np.concatenate(chunk_first_times)
    last_times = np.concatenate(chunk_last_times)
    blocks = [
        _filter_block(block, find_dropped_names(block.names), missing)
        for block in records.blocks.values()
    ]
    if blocks:
        no_events = replace(records.events, stop=records.events.start)
        first_times = np.fmin(first_times, find_first_times(no_events, blocks))
        last_times = np.fmax(last_times, find_last_times(no_events, blocks))
    return compute_window_starts(X, first_times), last_times


def _filter_events(events: Events, is_dropped: Mask, strings: np.ndarray, missing: tuple) -> Events:
    """Remove the rows of dropped variables, and mask the values that ``missing`` lists."""
    if not missing and not is_dropped.any():
        return events
    events = events.compact()
    values, string_indices = mask_missing_values(events.value, events.token, strings, missing)
    masked = replace(events, value=values, token=string_indices)
    return masked.filter_rows(~is_dropped[events.variable])


def _filter_block(block: DenseSequences, is_dropped: Mask, missing: tuple) -> DenseSequences:
    """Remove the rows in which every feature is dropped, NaN or listed in ``missing``."""
    if not missing and not is_dropped.any():
        return block
    block = block.compact()
    is_observed = ~np.isnan(block.values) & ~np.isin(block.values, get_missing_numbers(missing))
    return block.filter_rows(is_observed[:, ~is_dropped].any(axis=1))
