"""Parse raw values into events, with a sorted variable table and a sorted string table.

Sorting both tables makes the result independent of the order of the source's rows and columns.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sklearn_caat._io._event_checks import (
    check_read_codes,
    check_static_rows,
    check_variable_column,
    find_missing_static_rows,
    warn_about_merged_names,
)
from sklearn_caat._io._event_store import EventStore, UnsortedEvents
from sklearn_caat._io._type_inference import UntypedVariables, infer_variable_types
from sklearn_caat._io._variable_merging import make_variable_keys
from sklearn_caat._parsing import RawValues, raise_infinite_value_error
from sklearn_caat._ragged import Floats, Mask
from sklearn_caat._records import (
    STATIC_TIME,
    USER_MISSING_CODE,
    Events,
    Layout,
    Schema,
    Variables,
    append_sentinels,
    format_code,
    normalize_name,
)

_MIN_ROWS_TO_DEDUPLICATE = 10_000  # for fewer static rows, grouping costs more than it saves


class UntimedValues(NamedTuple):
    """Values of timed variables that are in rows without a time."""

    variable_names: list[str]
    row_indices: NDArray[np.integer]  # into the batch


class EventCollector:
    """Parses batches of values into rows of ``store``.

    While batches arrive, rows index *raw* variables and strings, numbered by first appearance.
    Each spelling of a name is a raw variable. `build_events` merges spellings and renumbers.
    """

    def __init__(self, store: EventStore) -> None:
        self._store = store
        # Keys are (is static, name, has a categorical dtype).
        self._raw_variable_indices: dict[tuple[bool, str, bool], int] = {}
        self._raw_string_indices: dict[str, int] = {}
        # Each part has three rows: raw variable indices, input counts and null counts.
        self._count_parts = [np.zeros((3, 0), dtype=int)]
        self._static_column_names: list[str] = []
        # Static rows are held back from the store until they can be validated together.
        self.static_parts: list[UnsortedEvents] = []

    def list_raw_names(self) -> list[str]:
        """Return the name of each raw variable."""
        return [name for _, name, _ in self._raw_variable_indices]

    def add_values(
        self,
        raw_values: RawValues,
        sample_indices: NDArray[np.integer],
        times: Floats,
        schema: Schema,
    ) -> UntimedValues | None:
        """Parse and store values, given the sample and the time of each row of their batch.

        Return the values that need a time but have none, if there are any.
        """
        values, tokens, strings = raw_values.read(schema, schema.decimal_mark)
        names = [format_code(name).strip() for name in raw_values.names]
        is_static_variable = np.broadcast_to(raw_values.static, len(names))
        raw_variable_keys = (
            (is_static, name, raw_values.is_categorical)
            for is_static, name in zip(is_static_variable.tolist(), names, strict=True)
        )
        raw_variable_indices = _assign_indices(self._raw_variable_indices, raw_variable_keys)
        value_samples = sample_indices[raw_values.row]
        if raw_values.keep_blank_rows:
            raw_variable_count = len(self._raw_variable_indices)
            check_variable_column(raw_values, value_samples, raw_variable_count, schema)

        is_infinite = np.abs(values) > np.finfo(np.float32).max
        if is_infinite.any():
            _check_infinite_values(raw_values.variable[is_infinite & (tokens < 0)], names, schema)
            values = np.where(is_infinite, np.nan, values)
        # A blank in a long table may be an event, so it is stored; a blank cell of a column is not.
        is_null = (is_infinite if raw_values.keep_blank_rows else np.isnan(values)) & (tokens < 0)
        selection = np.flatnonzero(~is_null) if is_null.any() else slice(None)
        name_indices = raw_values.variable[selection]
        self._record_counts(raw_variable_indices, raw_values.variable, name_indices)

        raw_string_indices = _assign_indices(self._raw_string_indices, strings)
        rows = UnsortedEvents(
            sample=value_samples[selection],
            time=times[raw_values.row][selection],
            variable=raw_variable_indices[name_indices],
            value=values[selection],
            token=append_sentinels(raw_string_indices, USER_MISSING_CODE, -1)[tokens[selection]],
        )
        is_static_row = is_static_variable[name_indices]
        if is_static_row.any():
            if not raw_values.keep_blank_rows:
                self._static_column_names += names
            self.static_parts.append(_keep_earliest_rows(rows.take(is_static_row)))
            self._store.add_rows(rows.take(~is_static_row))
        else:
            self._store.add_rows(rows)

        is_untimed = np.isnan(rows.time) & ~is_static_row
        if not is_untimed.any():
            return None
        return UntimedValues(
            variable_names=[names[index] for index in np.unique(name_indices[is_untimed])],
            row_indices=np.arange(len(times))[raw_values.row][selection][is_untimed],
        )

    def _record_counts(
        self,
        raw_variable_indices: NDArray[np.integer],
        input_name_indices: NDArray[np.integer],
        stored_name_indices: NDArray[np.integer],
    ) -> None:
        name_count = len(raw_variable_indices)
        if name_count > 1:
            input_counts = np.bincount(input_name_indices, minlength=name_count)
        else:
            input_counts = np.full(name_count, len(input_name_indices))
        null_counts = input_counts - np.bincount(stored_name_indices, minlength=name_count)
        self._count_parts.append(np.array([raw_variable_indices, input_counts, null_counts]))

    def build_events(
        self, first_times: Floats, schema: Schema
    ) -> tuple[Events, Variables, NDArray[np.object_]]:
        """Return the sorted events, their variable table and their string table.

        ``first_times`` has the time of each sample's first row in the source.
        """
        raw_variables = np.array(list(self._raw_variable_indices), dtype=object).reshape(-1, 3)
        raw_is_static, raw_names, raw_is_categorical = raw_variables.T
        normalized_names = [normalize_name(name, schema.case_sensitive) for name in raw_names]
        variable_map, representatives = _rank_strings(
            make_variable_keys(normalized_names, raw_is_static), tie_breakers=raw_names
        )
        names = raw_names[representatives]
        raw_strings = np.array(list(self._raw_string_indices), dtype=object)
        string_ranks, string_order = _rank_strings(raw_strings)
        token_map = append_sentinels(string_ranks, USER_MISSING_CODE, -1)
        strings = raw_strings[string_order]
        check_read_codes(np.append(raw_names, strings), schema)
        warn_about_merged_names(raw_names, variable_map)

        def renumber_rows(rows: UnsortedEvents) -> UnsortedEvents:
            return rows._replace(variable=variable_map[rows.variable], token=token_map[rows.token])

        raw_indices, raw_input_counts, raw_null_counts = np.hstack(self._count_parts)
        count_variables = variable_map[raw_indices]
        input_counts = np.bincount(count_variables, raw_input_counts, len(names)).astype(int)
        null_counts = np.bincount(count_variables, raw_null_counts, len(names)).astype(int)

        if self.static_parts:
            raw_rows = UnsortedEvents.from_parts(self.static_parts)
            rows = renumber_rows(raw_rows)
            is_single_valued = self._find_single_valued_variables(names, schema)
            is_missing = find_missing_static_rows(rows, is_single_valued)
            checked_rows = rows.take(is_single_valued[rows.variable] & ~is_missing)
            check_static_rows(checked_rows, first_times, names, strings)
            null_counts += np.bincount(rows.variable[is_missing], minlength=len(names))
            raw_rows = raw_rows._replace(time=np.full(len(is_missing), STATIC_TIME))
            self._store.add_rows(raw_rows.take(~is_missing))

        sorted_partitions = (
            renumber_rows(partition).sort_and_deduplicate()
            for partition in self._store.iter_partitions()
        )
        events = self._store.build_events(sorted_partitions, len(first_times))
        untyped_variables = UntypedVariables(
            names=names,
            is_static=raw_is_static[representatives].astype(bool),
            has_categorical_dtype=raw_is_categorical[representatives].astype(bool),
            input_counts=input_counts,
            null_counts=null_counts,
        )
        return events, infer_variable_types(events, strings, untyped_variables, schema), strings

    def _find_single_valued_variables(self, names: NDArray[np.object_], schema: Schema) -> Mask:
        """Mask the variables that, if static, may have only one value per subject.

        MEDS allows several, unless the user declared the variable as static.
        """
        if schema.layout != Layout.MEDS:
            return np.ones(len(names), dtype=bool)
        return schema.match_names(names, [*self._static_column_names, *(schema.static or ())])


def _check_infinite_values(
    name_indices: NDArray[np.integer], names: list[str], schema: Schema
) -> None:
    """Raise unless the layout is MEDS. ``name_indices`` has an entry for each infinite value."""
    if len(name_indices) and schema.layout != Layout.MEDS:
        infinite_names = [names[index] for index in np.unique(name_indices)]
        raise_infinite_value_error(infinite_names, len(name_indices))


def _keep_earliest_rows(rows: UnsortedEvents) -> UnsortedEvents:
    """Reduce repeated static values to their earliest row. A missing time counts as earliest."""
    rows = rows._replace(time=np.nan_to_num(rows.time, nan=STATIC_TIME, neginf=STATIC_TIME))
    if len(rows.time) < _MIN_ROWS_TO_DEDUPLICATE:
        return rows
    keys = [name for name in UnsortedEvents._fields if name != "time"]
    table = pd.DataFrame(rows._asdict()).groupby(keys, dropna=False, as_index=False)["time"].min()
    return UnsortedEvents._make(table[name].to_numpy() for name in UnsortedEvents._fields)


def _assign_indices[Key: Hashable](
    indices: dict[Key, int], keys: Iterable[Key]
) -> NDArray[np.integer]:
    """Look up each key in ``indices``, inserting new keys with the next free index."""
    return np.array([indices.setdefault(key, len(indices)) for key in keys], dtype=np.int32)


def _rank_strings(
    strings: NDArray[np.object_], tie_breakers: NDArray[np.object_] | None = None
) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Return the dense rank of each string, and the index of one representative for each rank.

    Among equal strings, the representative is the one with the smallest of ``tie_breakers``.
    """
    one_based_ranks = pc.rank(pa.array(strings, pa.large_string()), tiebreaker="dense")
    ranks = np.asarray(one_based_ranks).astype(np.int32) - 1
    if tie_breakers is None:
        order = np.arange(len(ranks))
    else:
        order = np.argsort(tie_breakers, kind="stable")
    _, first_positions = np.unique(ranks[order], return_index=True)
    return ranks, order[first_positions]
