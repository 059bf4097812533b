"""The computation of `SummaryFeatures`: per-column statistics, record features and TF-IDF.

Samples that are prefixes of one record share work. Each event is aggregated once, into the
shortest prefix that contains it, and the aggregates are then accumulated over longer prefixes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._features import (
    EventBatch,
    PrefixGroups,
    PreprocessedCohort,
    SparseObservations,
    VariableKind,
    make_incidence_matrix,
)
from sklearn_caat._ragged import group_rows_by_position
from sklearn_caat._records import STATIC_TIME, RaggedRows

STATISTIC_NAMES = ("mean", "min", "max", "std", "first", "last", "count", "total")
# In the order of `_compute_record_features`. Stored models index these, so the list cannot change.
RECORD_FEATURE_NAMES = ("record_events", "record_times", "record_length", "record_silence")
_ADDITIVE_STATISTICS = ("count", "total")  # 0 for a column without values; the others are NaN
_SECONDS_PER_DAY = 86_400


@dataclass
class VisibleTimestamps:
    """The timestamps of an `EventBatch` that each sample contains."""

    ranges: RaggedRows  # of timestamp indices, per sample
    end_times: NDArray[np.float64]  # per sample: its cut-off, or else its last timestamp
    sample_indices: NDArray[np.integer]  # per timestamp: the shortest sample that contains it
    # The sample indices of every record's second prefix, then of every third one, and so on.
    later_prefix_indices: list[NDArray[np.integer]]

    @classmethod
    def from_samples(cls, events: EventBatch, sample_count: int) -> Self:
        """Describe samples that share no events."""
        offsets = events.sample_index.searchsorted(np.arange(sample_count + 1))
        ranges = RaggedRows(offsets[:-1], offsets[1:], events.time.view())
        end_times = np.append(events.time, np.nan)[offsets[1:] - 1]
        return cls(ranges, end_times, events.sample_index, [])

    @classmethod
    def from_prefix_groups(cls, events: EventBatch, groups: PrefixGroups) -> Self:
        """Describe prefixes, where ``events`` holds the longest prefix of each record."""
        ranges = groups.get_visible_timestamps(events.sample_index, events.time)
        sample_indices = ranges.stop.searchsorted(np.arange(len(events.time)), side="right")
        return cls(ranges, groups.cutoffs, sample_indices, group_rows_by_position(groups.sizes))

    @property
    def sample_count(self) -> int:
        return len(self.end_times)

    def accumulate_prefixes[Scalar: np.generic](
        self, operation: np.ufunc, table: NDArray[Scalar]
    ) -> NDArray[Scalar]:
        """Combine, in place, each sample's row with those of its record's shorter prefixes."""
        for indices in self.later_prefix_indices:
            table[indices] = operation(table[indices - 1], table[indices])
        return table


def iter_summary_chunks(
    preprocessed: PreprocessedCohort, statistic_names: list[str], word_count: int
) -> Iterator[tuple[NDArray[np.integer], NDArray[np.float32]]]:
    """Yield sample indices, and those samples' features before any are selected.

    The features are ``statistic_names`` for each column in turn, then `RECORD_FEATURE_NAMES`, then
    the TF-IDF of the first ``word_count`` words.
    """
    columns = preprocessed.columns
    time_unit = _SECONDS_PER_DAY if columns.in_seconds else 1
    for chunk in preprocessed.split_prefix_groups() or preprocessed.split_samples():
        if isinstance(chunk, PrefixGroups):
            sample_indices = chunk.sample_indices
            record_indices = chunk.longest_indices
            events = preprocessed.gather_events(record_indices)
            timestamps = VisibleTimestamps.from_prefix_groups(events, chunk)
        else:
            sample_indices = record_indices = chunk
            events = preprocessed.gather_events(record_indices)
            timestamps = VisibleTimestamps.from_samples(events, len(chunk))
        observations = preprocessed.read_observations(record_indices, events)
        features: list[np.ndarray] = [
            _compute_statistics(observations, timestamps, len(columns.name), statistic_names),
            _compute_record_features(events, timestamps, time_unit),
            _compute_word_features(preprocessed, events, timestamps, word_count),
        ]
        yield sample_indices, np.hstack(features, dtype=np.float32)


class _ObservationAggregator:
    """Reduces one value per observation to a ``(samples, columns)`` table."""

    def __init__(
        self,
        timestamp_indices: NDArray[np.integer],
        column_indices: NDArray[np.integer],
        timestamps: VisibleTimestamps,
        column_count: int,
    ) -> None:
        self.timestamps = timestamps
        self.shape = (timestamps.sample_count, column_count)
        row_offsets = timestamps.sample_indices * column_count
        self.flat_indices = row_offsets.take(timestamp_indices) + column_indices

    def count_observations(self) -> NDArray[np.number]:
        return self.sum_values(None)

    def sum_values(self, values: NDArray[np.floating] | None) -> NDArray[np.number]:
        sums = np.bincount(self.flat_indices, values, minlength=self.shape[0] * self.shape[1])
        return self.timestamps.accumulate_prefixes(np.add, sums.reshape(self.shape))

    def reduce_values[Scalar: np.number](
        self, operation: np.ufunc, values: NDArray[Scalar], initial: float
    ) -> NDArray[Scalar]:
        table = np.full(self.shape, initial, dtype=values.dtype)
        operation.at(table.ravel(), self.flat_indices, values)
        return self.timestamps.accumulate_prefixes(operation, table)


def _compute_statistics(
    observations: SparseObservations,
    timestamps: VisibleTimestamps,
    column_count: int,
    statistic_names: list[str],
) -> NDArray[np.float32]:
    """Return ``(samples, columns * statistics)``, with each column's statistics adjacent."""
    aggregator = _ObservationAggregator(
        observations.timestamp_index, observations.column, timestamps, column_count
    )
    values = observations.value
    counts = aggregator.count_observations()
    totals = aggregator.sum_values(values)
    means = totals / np.maximum(counts, 1)

    positions = np.arange(len(values))
    padded_values = np.append(values, np.float32(np.nan))  # both initial positions index the NaN
    first_values = padded_values[aggregator.reduce_values(np.minimum, positions, len(values))]
    last_values = padded_values[aggregator.reduce_values(np.maximum, positions, -1)]
    # Shifting by the first value preserves precision, and makes a constant's variance exactly 0.
    shifted_squares = np.square(values - first_values.take(aggregator.flat_indices), dtype=float)
    mean_squares = aggregator.sum_values(shifted_squares) / np.maximum(counts, 1)
    variances = (mean_squares - (means - first_values) ** 2).clip(0)

    statistics = {
        "mean": means,
        "min": aggregator.reduce_values(np.minimum, values, np.inf),
        "max": aggregator.reduce_values(np.maximum, values, -np.inf),
        "std": np.sqrt(variances),
        "first": first_values,
        "last": last_values,
        "count": counts,
        "total": totals,
    }
    table = np.stack([statistics[name] for name in statistic_names], axis=2, dtype=np.float32)
    table[counts == 0] = [0 if name in _ADDITIVE_STATISTICS else np.nan for name in statistic_names]

    blank_timestamps, blank_columns = observations.blanks
    if len(blank_timestamps):  # events without a value affect only the count
        blanks = _ObservationAggregator(blank_timestamps, blank_columns, timestamps, column_count)
        table[:, :, statistic_names.index("count")] += blanks.count_observations()
    return table.reshape(timestamps.sample_count, -1)


def _compute_record_features(
    events: EventBatch, timestamps: VisibleTimestamps, time_unit: float
) -> NDArray[np.float64]:
    """Return the numbers of events and of timestamps, and the times since the first and last."""
    sample_count = timestamps.sample_count
    event_timestamps = np.concatenate(
        [
            events.rows.timestamp_index,
            events.blanks.timestamp_index,
            *events.projected_timestamps.values(),
        ]
    )
    events_per_timestamp = np.bincount(event_timestamps, minlength=len(events.time))
    events_per_timestamp = np.where(events.time > STATIC_TIME, events_per_timestamp, 0)
    has_events = events_per_timestamp > 0
    sample_indices = timestamps.sample_indices[has_events]
    times = events.time[has_events]

    event_counts = np.bincount(timestamps.sample_indices, events_per_timestamp, sample_count)
    timestamp_counts = np.bincount(sample_indices, minlength=sample_count)
    counts = np.column_stack([event_counts, timestamp_counts])
    counts = timestamps.accumulate_prefixes(np.add, counts)

    def reduce_times(operation: np.ufunc) -> NDArray[np.float64]:
        reduced_times = np.full(sample_count, np.nan)
        operation.at(reduced_times, sample_indices, times)
        return timestamps.accumulate_prefixes(operation, reduced_times)

    first_times = reduce_times(np.fmin)
    last_times = reduce_times(np.fmax)
    end_times = np.fmax(timestamps.end_times, last_times)
    durations = (end_times[:, None] - np.column_stack([first_times, last_times])) / time_unit
    return np.nan_to_num(np.hstack([counts, durations]))


def _compute_word_features(
    preprocessed: PreprocessedCohort,
    events: EventBatch,
    timestamps: VisibleTimestamps,
    word_count: int,
) -> NDArray[np.float32]:
    """Return the ``(samples, word_count)`` TF-IDF of each sample's notes, as one document."""
    table = np.zeros((timestamps.sample_count, word_count), dtype=np.float32)
    columns = preprocessed.columns
    if columns.note_encoder is None or word_count == 0:
        return table
    text_events = columns.variables.select_kinds(events.rows, VariableKind.TEXT)
    string_indices, note_indices = np.unique(text_events.string_index, return_inverse=True)
    if not len(string_indices):
        return table
    starts = text_events.timestamp_index.searchsorted(timestamps.ranges.start)
    stops = text_events.timestamp_index.searchsorted(timestamps.ranges.stop)
    sample_notes = RaggedRows(starts, stops, note_indices.astype(float))
    note_incidence = make_incidence_matrix(
        sample_notes.get_sample_indices(),
        note_indices[sample_notes.get_row_indices()],
        len(string_indices),
    )
    notes = preprocessed.strings[string_indices]
    tf_idf = columns.note_encoder.compute_tf_idf(notes, note_incidence)
    table[: tf_idf.shape[0]] = tf_idf[:, :word_count].toarray()  # later samples have no notes
    return table
