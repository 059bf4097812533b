"""The time points of ragged records: their count, the first and the last."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sklearn_caat._ragged import (
    Floats,
    Indices,
    concatenate_ranges,
    find_run_starts,
    split_into_chunks,
)
from sklearn_caat._records._storage import (
    CHUNK_ROW_COUNT,
    STATIC_TIME,
    USER_MISSING_CODE,
    DenseSequences,
    Events,
    RaggedRows,
)


def count_time_points(tables: Sequence[RaggedRows]) -> Indices:
    """Count each sample's distinct times over all ``tables``."""
    row_counts = np.sum([table.sizes for table in tables], axis=0)
    counts = []
    for chunk_indices in split_into_chunks(row_counts, CHUNK_ROW_COUNT):
        chunks = [table.take(chunk_indices) for table in tables]
        sample_indices = np.concatenate([chunk.get_sample_indices() for chunk in chunks])
        times = np.concatenate([chunk.time[chunk.get_row_indices()] for chunk in chunks])
        if len(chunks) > 1:
            order = np.lexsort((times, sample_indices))
            sample_indices = sample_indices[order]
            times = times[order]
        is_new_time = find_run_starts(sample_indices, times) & (times > STATIC_TIME)
        counts.append(np.bincount(sample_indices[is_new_time], minlength=len(chunk_indices)))
    return np.concatenate(counts)


def find_first_times(events: Events, blocks: Sequence[DenseSequences]) -> Floats:
    """Return the time of each sample's first event, from its rows alone; NaN if it has none."""
    first_event_rows = np.concatenate([_find_first_rows(chunk) for chunk in events.iter_chunks()])
    first_rows: list[tuple[RaggedRows, Indices]] = [(events, first_event_rows)]
    first_rows += [(block, block.start) for block in blocks]
    first_times = np.full(len(first_event_rows), np.nan)
    for table, rows in first_rows:
        has_row = rows < table.stop
        first_row_indices = rows[has_row]
        times = table.time[first_row_indices]
        previous_times = first_times[has_row]
        earliest_times = np.fmin(previous_times, times)
        first_times[has_row] = earliest_times
    return first_times


def find_last_times(events: Events, blocks: Sequence[DenseSequences]) -> Floats:
    """Return the time of each sample's last row; `STATIC_TIME` if it has no timed row."""
    last_times = np.full(len(events.start), STATIC_TIME)
    tables: list[RaggedRows] = [events, *blocks]
    for table in tables:
        has_row = table.sizes > 0
        last_row_indices = table.get_last_row_indices()[has_row]
        times = table.time[last_row_indices]
        previous_times = last_times[has_row]
        latest_times = np.fmax(previous_times, times)
        last_times[has_row] = latest_times
    return last_times


def _find_first_rows(events: Events) -> Indices:
    """Return each sample's first timed row, skipping empty visits and values in ``missing``."""
    start = events.find_rows_after(STATIC_TIME)
    timed = replace(events, start=start).remove_overlap()
    rows = concatenate_ranges(timed.start, timed.sizes)  # unique and sorted
    is_blank = events.find_blank_rows(rows)
    if not is_blank.any() or is_blank.all():
        return start
    value_rows = _find_next_rows(events, start, rows[~is_blank])
    value_times = events.time[value_rows.clip(max=rows.max())]
    value_times = np.where(value_rows < events.stop, value_times, STATIC_TIME)
    start = _skip_empty_visits(events, start, value_times)
    return _find_next_rows(events, start, rows[events.token[rows] != USER_MISSING_CODE])


def _find_next_rows(events: Events, start: Indices, candidate_rows: Indices) -> Indices:
    """Return each sample's first of the sorted ``candidate_rows`` from ``start``, or its stop."""
    next_rows = np.append(candidate_rows, len(events.time))[candidate_rows.searchsorted(start)]
    return np.minimum(next_rows, events.stop)


def _skip_empty_visits(events: Events, start: Indices, first_value_times: Floats) -> Indices:
    """Advance ``start`` past the leading visits without values that melting a wide table leaves.

    Such visits have the same variables, at least two, as the first visit with a value.
    """
    visit_start = events.find_rows_after(np.nextafter(first_value_times, STATIC_TIME))
    visit_start = np.maximum(visit_start, start)
    visit_size = events.find_rows_after(first_value_times) - visit_start
    leading_count = visit_start - start
    leading_rows = concatenate_ranges(start, leading_count)
    sample_indices = np.repeat(np.arange(len(start)), leading_count)
    next_visit_rows = leading_rows + visit_size[sample_indices]
    is_mismatch = events.variable[leading_rows] != events.variable[next_visit_rows]
    mismatch_count = np.bincount(sample_indices, weights=is_mismatch, minlength=len(start))
    has_whole_visits = (visit_size > 1) & (leading_count % visit_size.clip(1) == 0)
    return np.where(has_whole_visits & (mismatch_count == 0), visit_start, start)
