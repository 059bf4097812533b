"""A cohort's variables are mapped to fitted ones, by name and by the type of each value."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._features._array_types import (
    Float64Array,
    IndexArray,
    KeyArray,
    MaskArray,
    StringArray,
)
from sklearn_caat._features._classified_values import VALUE_TYPE_COUNT, ClassifiedValues, ValueType
from sklearn_caat._features._hashing import find_key_indices
from sklearn_caat._features._observations import EventBatch, EventRows
from sklearn_caat._features._variable_table import VariableKind
from sklearn_caat._io import infer_nullable_variables
from sklearn_caat._ragged import find_run_starts
from sklearn_caat._records import STATIC_TIME, DenseSequences, Events, Variables


class KeyOffset(IntEnum):
    """Added to a variable's key to get that of the fitted variable which reads a value.

    A value that does not suit the variable's kind goes to a derived variable: the numeric glucose
    sends "E5" to WORDS, and an event without a value to BLANKS. Odd offsets are static covariates.
    """

    SELF = 0
    WORDS = 2
    BLANKS = 4
    SECOND_NUMBERS = 6
    IGNORED = 8  # no fitted variable has this key


# The name suffix and the kind of each derived variable.
DERIVED_VARIABLES = {
    KeyOffset.WORDS: ("words", VariableKind.CATEGORICAL),
    KeyOffset.BLANKS: ("no value", VariableKind.CODE),
    KeyOffset.SECOND_NUMBERS: ("second", VariableKind.NUMERIC),
}


def _make_key_offsets() -> KeyArray:
    """Return the `KeyOffset` of each ``(VariableKind, ValueType)``."""
    offsets = np.full((len(VariableKind), VALUE_TYPE_COUNT), KeyOffset.IGNORED, dtype=np.uint64)
    single_values = [ValueType.NUMBER, ValueType.NUMBER_WITH_TEXT, ValueType.BLANK, ValueType.TEXT]
    offsets[:, single_values] = KeyOffset.SELF
    offsets[:, ValueType.BLANK] = KeyOffset.BLANKS
    offsets[VariableKind.CODE, ValueType.BLANK] = KeyOffset.SELF
    offsets[VariableKind.NUMERIC, ValueType.TEXT] = KeyOffset.WORDS
    offsets[VariableKind.NUMERIC, ValueType.SECOND_NUMBER] = KeyOffset.SECOND_NUMBERS
    offsets[VariableKind.TEXT, ValueType.NUMBER] = KeyOffset.WORDS
    offsets[VariableKind.IGNORED] = KeyOffset.IGNORED
    return offsets


KEY_OFFSETS = _make_key_offsets()


class _Timestamps(NamedTuple):
    sample_index: IndexArray
    time: Float64Array


@dataclass(frozen=True)
class VariableMapping:
    """A cohort's values, and the fitted variable that reads each. An index of -1 means none."""

    values: ClassifiedValues
    fitted_count: int
    fitted_indices: IndexArray  # per input variable: the fitted variable of the same name
    target_indices: NDArray[np.integer]  # (input variables, value types): the one that reads it
    projected_modalities: Collection[str]
    counted_blank_mask: MaskArray | None = None  # likewise: what goes to `EventBatch.blanks`

    @classmethod
    def from_keys(
        cls,
        values: ClassifiedValues,
        fitted_keys: KeyArray,
        fitted_kinds: IndexArray,
        projected_modalities: Collection[str],
    ) -> Self:
        fitted_indices = find_key_indices(fitted_keys, values.keys)
        kinds = np.append(fitted_kinds, VariableKind.IGNORED)[fitted_indices]
        target_keys = values.keys[:, None] + KEY_OFFSETS[kinds]
        target_indices = find_key_indices(fitted_keys, target_keys.ravel()).astype(np.int32)
        target_indices = target_indices.reshape(-1, VALUE_TYPE_COUNT)
        return cls(values, len(fitted_keys), fitted_indices, target_indices, projected_modalities)

    def enable_blank_events(self, blank_is_event: MaskArray) -> Self:
        """Return a mapping in which the marked fitted variables count events without a value."""
        has_blanks = self.values.counts[:, ValueType.BLANK] > 0
        is_counted = np.append(blank_is_event, False)[self.fitted_indices] & has_blanks
        records = self.values.records
        if not is_counted.any() or _is_melted_table(records.events, records.variables):
            return self
        is_nullable = infer_nullable_variables(records.events, records.variables, records.schema)
        is_counted[np.flatnonzero(is_nullable)] = False
        counted_mask = np.outer(is_counted, np.arange(VALUE_TYPE_COUNT) == ValueType.BLANK)
        targets = np.where(counted_mask, self.fitted_indices[:, None], self.target_indices)
        return replace(
            self, target_indices=targets.astype(np.int32), counted_blank_mask=counted_mask
        )

    def sum_by_fitted_variable(self, counts: IndexArray) -> Float64Array:
        """Sum ``(input variables, value types)`` counts by the fitted variable that reads them."""
        bins = self.target_indices.ravel() + 1
        return np.bincount(bins, counts.ravel(), minlength=self.fitted_count + 1)[1:]

    def get_variable_names(self) -> StringArray:
        """Return the cohort's name for each fitted variable, or None if it has no such variable."""
        input_names = self.values.variables.name
        names = np.full(self.fitted_count + 1, None, dtype=object)  # the last absorbs index -1
        for value_type, offset in [
            (ValueType.NUMBER, KeyOffset.WORDS),
            (ValueType.TEXT, KeyOffset.WORDS),
            (ValueType.BLANK, KeyOffset.BLANKS),
            (ValueType.SECOND_NUMBER, KeyOffset.SECOND_NUMBERS),
        ]:
            suffix, _ = DERIVED_VARIABLES[offset]
            names[self.target_indices[:, value_type]] = input_names + f" ({suffix})"
        names[self.fitted_indices] = input_names
        return names[:-1]

    def gather_events(self, sample_indices: IndexArray) -> EventBatch:
        """Collect the events, block values and cutoffs of some samples on common timestamps."""
        X = self.values.X
        timestamps, row_parts, blanks = self._gather_event_rows(X.events.take(sample_indices))
        timestamp_parts = [timestamps]
        timestamp_count = len(timestamps.time)
        projected_timestamps: dict[str, IndexArray] = {}
        for modality, full_block in X.blocks.items():
            block = full_block.take(sample_indices)
            if modality in self.projected_modalities:
                time = block.time[block.get_row_indices()]
                timestamps = _Timestamps(block.get_sample_indices(), time)
                projected_timestamps[modality] = timestamp_count + np.arange(len(time))
            elif modality in self.values.block_slices:
                timestamps, rows = self._gather_block_rows(block, modality, timestamp_count)
                row_parts.append(rows)
            else:
                continue
            timestamp_parts.append(timestamps)
            timestamp_count += len(timestamps.time)
        if X.cutoffs is not None:
            cutoffs = X.cutoffs[sample_indices]
            truncated_indices = np.flatnonzero(~np.isnan(cutoffs))
            timestamp_parts.append(_Timestamps(truncated_indices, cutoffs[truncated_indices]))

        sample_index, time = map(np.concatenate, zip(*timestamp_parts, strict=True))
        rows = EventRows.concatenate(row_parts)
        batch = EventBatch(sample_index, time, rows, projected_timestamps, blanks)
        return _merge_timestamps(batch) if len(timestamp_parts) > 1 else batch

    def _gather_event_rows(self, events: Events) -> tuple[_Timestamps, list[EventRows], EventRows]:
        """Return the timestamps of ``events``, the rows with values, and the counted blanks."""
        flat_index, value, string_index = self.values.classify_events(events)
        sample_index = events.get_sample_indices()
        time = events.time[events.get_row_indices()]
        variable = self.target_indices.take(flat_index)
        is_read = variable >= 0
        if not is_read.all():
            sample_index = sample_index[is_read]
            time = time[is_read]
            variable = variable[is_read]
            flat_index = flat_index[is_read]
            value = value[is_read]
            string_index = string_index[is_read]
        first_rows = np.flatnonzero(find_run_starts(sample_index, time))
        timestamps = _Timestamps(sample_index[first_rows], time[first_rows])
        row_counts = np.diff(first_rows, append=len(sample_index))
        timestamp_index = np.repeat(np.arange(len(first_rows)), row_counts)

        rows = EventRows(timestamp_index, variable, value, string_index)
        blanks = EventRows(timestamp_index[:0], variable[:0], value[:0], string_index[:0])
        if self.counted_blank_mask is not None:
            is_blank = self.counted_blank_mask.take(flat_index)
            blanks = rows[is_blank]
            rows = rows[~is_blank]
        if not self.values.has_second_numbers:
            return timestamps, [rows], blanks
        input_variable = flat_index // VALUE_TYPE_COUNT
        second_variable = self.target_indices[input_variable, ValueType.SECOND_NUMBER]
        second_value = self.values.second_numbers[string_index]
        second_rows = EventRows(timestamp_index, second_variable, second_value, string_index)
        has_second = (second_variable >= 0) & ~np.isnan(second_value)
        return timestamps, [rows, second_rows[has_second]], blanks

    def _gather_block_rows(
        self, block: DenseSequences, modality: str, first_timestamp: int
    ) -> tuple[_Timestamps, EventRows]:
        """Convert a narrow block to events, numbering its timestamps from ``first_timestamp``."""
        row_indices = block.get_row_indices()
        values = block.values[row_indices]
        variables = self.target_indices[self.values.block_slices[modality], ValueType.NUMBER]
        observed_mask = ~np.isnan(values) & (variables >= 0)
        has_values = observed_mask.any(axis=1)
        timestamps = _Timestamps(
            block.get_sample_indices()[has_values], block.time[row_indices][has_values]
        )
        row, feature = np.nonzero(observed_mask[has_values])
        no_text = np.full(len(row), -1, dtype=np.int32)
        rows = EventRows(first_timestamp + row, variables[feature], values[observed_mask], no_text)
        return timestamps, rows


def _merge_timestamps(batch: EventBatch) -> EventBatch:
    """Sort and deduplicate the timestamps of ``batch``, and renumber all references to them."""
    order = np.lexsort((batch.time, batch.sample_index))
    is_distinct = find_run_starts(batch.sample_index[order], batch.time[order])
    new_indices = np.empty_like(order)
    new_indices[order] = np.cumsum(is_distinct) - 1
    distinct_indices = order[is_distinct]
    return EventBatch(
        sample_index=batch.sample_index[distinct_indices],
        time=batch.time[distinct_indices],
        rows=replace(batch.rows, timestamp_index=new_indices[batch.rows.timestamp_index]),
        projected_timestamps={
            modality: new_indices[indices]
            for modality, indices in batch.projected_timestamps.items()
        },
        blanks=replace(batch.blanks, timestamp_index=new_indices[batch.blanks.timestamp_index]),
    )


def _is_melted_table(events: Events, variables: Variables) -> bool:
    """Return whether every timestamp has a row of each of several variables.

    Unlike `infer_nullable_variables`, this holds for any subset or prefix of a melted wide table.
    """
    variable_count = np.count_nonzero(~variables.static)
    for chunk in events.iter_chunks():
        rows = chunk.get_row_indices()
        is_timed = chunk.time[rows] > STATIC_TIME
        starts_timestamp = find_run_starts(chunk.get_sample_indices(), chunk.time[rows]) & is_timed
        starts_variable = starts_timestamp | (find_run_starts(chunk.variable[rows]) & is_timed)
        if starts_variable.sum() != starts_timestamp.sum() * variable_count:
            return False
    return bool(variable_count > 1)
