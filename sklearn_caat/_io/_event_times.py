"""Parse the times of batches. A date without a time of day is moved to the end of that day."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._io._event_store import EventStore, UnsortedEvents
from sklearn_caat._io._meds import MedsBatch
from sklearn_caat._io._table_batches import TableBatch
from sklearn_caat._parsing import (
    TimeAxis,
    TimeOfDayCounter,
    find_midnights,
    find_stored_dates,
    find_written_dates,
    get_format_precision,
    infer_dates,
    move_to_period_end,
    read_times,
)
from sklearn_caat._ragged import Floats, make_pair_keys
from sklearn_caat._records import (
    STATIC_TIME,
    Columns,
    Events,
    Layout,
    Schema,
    StaticTimes,
    hash_variable_names,
)


class TimeReader(EventStore):
    """Parses the times of batches, and wraps ``store`` to move the dates among its rows.

    A datetime at midnight is a date or a timestamp depending on all rows of its variable, which
    may be in other batches. So it is resolved only when the store yields its partitions.
    """

    def __init__(self, store: EventStore, schema: Schema) -> None:
        self._store = store
        self._schema = schema
        self._time_axis: TimeAxis | None = None
        self._has_time_of_day = False
        self._time_of_day_counter = TimeOfDayCounter()
        self.birth_events: list[Columns] = []  # MEDS events at birth, as columns of `StaticTimes`

    def read_batch_times(
        self, batch: TableBatch, time_column: pd.Series, sample_indices: NDArray[np.integer]
    ) -> Floats:
        """Return the time of each row of ``batch`` on the float axis, or NaN."""
        times, time_axis = read_times(time_column, self._schema)
        if isinstance(batch, MedsBatch):
            self._add_birth_events(batch.birth_events, sample_indices)
        if np.isnan(times).all():
            return times
        self._time_axis = (self._time_axis or time_axis).merge(time_axis, time_column.name)
        if time_axis.kind != "date":
            return times
        is_midnight = find_midnights(times, time_axis.zone)
        is_timestamp = ~is_midnight & ~np.isnan(times)
        self._has_time_of_day |= any(is_timestamp[part.row].any() for part in batch.raw_values)
        self._has_time_of_day |= bool(batch.dense and is_timestamp.any())
        if isinstance(batch, MedsBatch):
            return move_to_period_end(times, batch.is_date, time_axis.zone)
        is_date = find_written_dates(time_column, is_midnight)
        precision = get_format_precision(self._schema.time_format)
        return move_to_period_end(times, is_date, time_axis.zone, precision)

    def get_time_axis(self) -> TimeAxis:
        """Return the time axis of the batches read so far."""
        default_kind = "date" if self._schema.layout == Layout.MEDS else "number"
        time_axis = self._time_axis or TimeAxis(default_kind)
        if time_axis.kind != "date" or self._has_time_of_day:
            return time_axis
        return replace(time_axis, precision=get_format_precision(self._schema.time_format))

    def resolve_dense_dates(self, times: Floats, sample_indices: NDArray[np.integer]) -> Floats:
        """Move the dates among the rows of a dense modality. Padding has sample index -1."""
        time_axis = self.get_time_axis()
        if time_axis.kind != "date":
            return times
        is_date = find_stored_dates(np.where(sample_indices >= 0, times, np.nan), time_axis.zone)
        return move_to_period_end(times, is_date, time_axis.zone)

    def add_rows(self, rows: UnsortedEvents) -> None:
        if self._has_unresolved_dates():
            self._time_of_day_counter.add_times(rows.time, rows.variable, self.get_time_axis().zone)
        self._store.add_rows(rows)

    def iter_partitions(self) -> Iterator[UnsortedEvents]:
        if not self._has_unresolved_dates():
            return self._store.iter_partitions()
        date_variables = self._time_of_day_counter.find_date_variables()
        return (self._move_dates(rows, date_variables) for rows in self._store.iter_partitions())

    def build_events(
        self, sorted_partitions: Iterable[UnsortedEvents], sample_count: int
    ) -> Events:
        return self._store.build_events(sorted_partitions, sample_count)

    def _has_unresolved_dates(self) -> bool:
        """Return whether midnights may be dates. MEDS batches arrive with theirs resolved."""
        is_datetime_axis = self._time_axis is not None and self._time_axis.kind == "date"
        return is_datetime_axis and self._schema.layout != Layout.MEDS

    def _move_dates(
        self, rows: UnsortedEvents, date_variables: NDArray[np.integer]
    ) -> UnsortedEvents:
        zone = self.get_time_axis().zone
        is_midnight = find_midnights(rows.time, zone)
        if not is_midnight.any():
            return rows
        is_date = is_midnight
        if self._has_time_of_day:
            is_date = is_midnight & np.isin(rows.variable, date_variables)
        if self._has_time_of_day and self._schema.layout == Layout.WIDE:
            # The cells of a visit share one time, which is a timestamp if it is one for any.
            visit_keys = make_pair_keys(rows.sample[is_midnight], rows.time[is_midnight])
            visit_indices, _ = pd.factorize(visit_keys)
            is_date[is_midnight] = infer_dates(is_date[is_midnight], visit_indices)
        return rows._replace(time=move_to_period_end(rows.time, is_date, zone))

    def _add_birth_events(
        self, birth_events: pd.DataFrame, sample_indices: NDArray[np.integer]
    ) -> None:
        if birth_events.empty:
            return
        times, time_axis = read_times(birth_events["time"], self._schema)
        times = move_to_period_end(times, find_midnights(times, time_axis.zone), time_axis.zone)
        code_indices, codes = pd.factorize(birth_events["code"])
        keys = hash_variable_names(codes, self._schema)[code_indices]
        self.birth_events.append(
            _make_static_time_columns(
                sample_indices[birth_events.index], times, keys, at_birth=True
            )
        )

    def collect_static_times(
        self, static_rows: UnsortedEvents, names: list[str], first_times: Floats
    ) -> StaticTimes | None:
        """Return when each covariate in ``static_rows`` first had a value, if it has a time.

        ``names`` are indexed by the rows' variables. ``first_times`` has each sample's first event.
        """
        is_blank = static_rows.find_blank_rows()
        has_values = np.isin(static_rows.variable, static_rows.variable[~is_blank])
        rows = static_rows.take(~is_blank | ~has_values)
        pair_indices, pairs = pd.factorize(rows.sample * len(names) + rows.variable)
        times = np.full(len(pairs), np.inf)
        np.minimum.at(times, pair_indices, rows.time)
        sample_indices, variable_indices = np.divmod(pairs, max(len(names), 1))

        time_axis = self.get_time_axis()
        if time_axis.kind == "date":
            # A midnight is a date here too, unless this table has an earlier event on that day.
            is_midnight = find_midnights(times, time_axis.zone)
            day_ends = move_to_period_end(times, is_midnight, time_axis.zone)
            earliest_times = np.maximum(times, first_times[sample_indices])
            times = np.fmin(day_ends, earliest_times)

        is_timed = times > STATIC_TIME
        key_indices, used_variables = pd.factorize(variable_indices[is_timed])
        keys = hash_variable_names((names[index] for index in used_variables), self._schema)
        columns = _make_static_time_columns(
            sample_indices[is_timed], times[is_timed], keys[key_indices], at_birth=False
        )
        parts = [columns, *self.birth_events]
        table = {name: np.concatenate([part[name] for part in parts]) for name in columns}
        return StaticTimes.from_columns(table, len(first_times))


def _make_static_time_columns(
    sample_indices: NDArray[np.integer],
    times: Floats,
    keys: NDArray[np.integer],
    at_birth: bool,
) -> Columns:
    return {
        "sample": sample_indices,
        "time": times,
        "key": keys,
        "at_birth": np.full(len(keys), at_birth),
    }
