"""Prefix sharing: samples that are prefixes of one record share the work of encoding it.

`Cohort.at` and `Cohort.every` make many samples from one record. Steps and attention are causal,
so a prefix has the same steps as its record, except for its last, which may hold only part of a
bin and ends at the cutoff. The record is therefore encoded once, plus one step per prefix::

    time --------------------------------------------->      PrefixEnds
                                                             record   shared_step   ends_on
    record 0   [  s0  ][  s1  ][  s2  ][  s3  ]              _index   _count        _train_batch
    prefix A   [  s0  ][ a ]                                 0        1             False
    prefix B   [  s0  ][  s1  ][  b   ]          b == s2     0        2             True
    prefix C   [  s0  ][  s1  ][  s2  ][  c   ]  c == s3     0        3             True

    record 1   [  t0  ][  t1  ]
    prefix D   [ d ]                                         1        0             False
    prefix E   [  t0  ][  e   ]                  e == t1     1        1             True

    rows of every per-step array:   s0 s1 s2 s3  t0 t1  |  a b c d e
                                    lengths = [4, 2]       one last step per prefix

`PrefixGroups` finds the samples of each record, which is read as its longest sample.
`append_prefix_steps` adds the last steps and builds `PrefixEnds`. The network attends from each
last step to its shared steps, and `SharedPrefixSequences` stores the result without copies.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from sklearn_caat._features._array_types import Float64Array, IndexArray
from sklearn_caat._features._binning import TimeBinner
from sklearn_caat._features._observations import SparseObservations
from sklearn_caat._features._steps import Steps
from sklearn_caat._ragged import compute_offsets, find_run_starts, split_into_chunks
from sklearn_caat._records import (
    STATIC_TIME,
    PrefixEnds,
    RaggedRows,
    SharedPrefixSequences,
    find_last_times,
)
from sklearn_caat.cohort import Cohort


@dataclass(frozen=True)
class PrefixGroups:
    """Samples grouped by record, with one entry per sample, sorted by record and then by cutoff."""

    sample_indices: IndexArray  # into the cohort
    record_indices: IndexArray  # from 0
    cutoffs: Float64Array
    max_visible_times: Float64Array  # which rounding can put just past the cutoff

    @classmethod
    def from_cohort(cls, X: Cohort) -> Self | None:
        """Group the samples of ``X``. Return None unless two are prefixes of one record."""
        blocks = list(X.blocks.values())
        if X.cutoffs is None or X.subjects.is_unique or np.isnan(X.cutoffs).any():
            return None
        if any(isinstance(block, SharedPrefixSequences) for block in blocks):
            return None  # each sample has its own last step, so none is a prefix of another
        tables: list[RaggedRows] = [X.events, *blocks]
        record_keys = [pd.factorize(X.subjects)[0], *(table.start for table in tables)]
        max_visible_times = np.maximum(X.cutoffs, find_last_times(X.events, blocks))
        groups = cls._from_record_keys(record_keys, X.cutoffs, max_visible_times)

        # After occlusion an empty sample can have the same `start` as the next. Give it its own
        # group, since it is not a prefix of that record.
        singleton_keys = np.zeros(len(X), dtype=int)
        for table in tables:
            records = table.take(groups.longest_indices[groups.record_indices])
            expected_stops = records.find_rows_after(groups.max_visible_times)
            is_mismatch = expected_stops != table.stop[groups.sample_indices]
            mismatch_indices = groups.sample_indices[is_mismatch]
            singleton_keys[mismatch_indices] = 1 + mismatch_indices
        if singleton_keys.any():
            record_keys.append(singleton_keys)
            groups = cls._from_record_keys(record_keys, X.cutoffs, max_visible_times)
        return groups if groups.sizes.max() > 1 else None

    @classmethod
    def _from_record_keys(
        cls, record_keys: list[IndexArray], cutoffs: Float64Array, max_visible_times: Float64Array
    ) -> Self:
        order = np.lexsort([cutoffs, *reversed(record_keys)])
        record_indices = np.cumsum(find_run_starts(*(keys[order] for keys in record_keys))) - 1
        return cls(order, record_indices, cutoffs[order], max_visible_times[order])

    @property
    def sizes(self) -> IndexArray:
        """The number of samples of each record."""
        return np.bincount(self.record_indices)

    @property
    def longest_indices(self) -> IndexArray:
        """The cohort index of each record's longest sample."""
        return self.sample_indices[np.cumsum(self.sizes) - 1]

    def split_records(self, record_costs: IndexArray, max_cost: int) -> list[Self]:
        """Split into chunks of whole records, whose costs sum to about ``max_cost``."""
        edges = np.append(compute_offsets(self.sizes), len(self.sample_indices))
        chunks = split_into_chunks(record_costs, max_cost)
        return [self._select(slice(edges[chunk[0]], edges[chunk[-1] + 1])) for chunk in chunks]

    def _select(self, entries: slice) -> Self:
        record_indices = self.record_indices[entries]
        return type(self)(
            self.sample_indices[entries],
            record_indices - record_indices[0],
            self.cutoffs[entries],
            self.max_visible_times[entries],
        )

    def get_visible_timestamps(self, record_index: IndexArray, time: Float64Array) -> RaggedRows:
        """Return the range of the records' timestamps that is visible to each prefix."""
        starts = record_index.searchsorted(self.record_indices, "left")
        stops = record_index.searchsorted(self.record_indices, "right")
        # `RaggedRows` makes its arrays read-only; a view leaves the caller's writable.
        return RaggedRows(starts, stops, time.view()).until(self.max_visible_times)


def select_longest_prefixes(X: Cohort) -> Cohort:
    """Keep each record once, up to its latest cutoff."""
    groups = PrefixGroups.from_cohort(X)
    return X if groups is None else X.take(np.sort(groups.longest_indices))


def append_prefix_steps(
    steps: Steps, observations: SparseObservations, groups: PrefixGroups, binner: TimeBinner
) -> tuple[Steps, RaggedRows]:
    """Append the last step of each prefix to the ``steps`` of the records.

    Also return the range of timestamps that each appended step contains.
    """
    time = observations.time
    visible = groups.get_visible_timestamps(observations.sample_index, time)
    first_timestamps = visible.find_rows_after(STATIC_TIME)
    last_timestamps = visible.stop - 1
    has_events = visible.stop > first_timestamps
    origin_time = np.where(has_events, time[first_timestamps], groups.cutoffs)
    last_event_time = np.where(has_events, time[last_timestamps], groups.cutoffs)
    end_time = np.maximum(groups.cutoffs, last_event_time)
    end_elapsed = (end_time - origin_time) / binner.unit
    last_event_elapsed = (last_event_time - origin_time) / binner.unit

    # A cutoff beyond the step of the last event makes an empty step. Otherwise the prefix ends
    # with the visible part of that step.
    is_empty_step = binner.is_later_step(end_elapsed, last_event_elapsed)
    first_steps = compute_offsets(steps.lengths)[groups.record_indices]
    last_event_steps = np.where(has_events, steps.timestamp_steps[last_timestamps], first_steps)
    step_starts = steps.timestamp_steps.searchsorted(last_event_steps)
    starts = np.where(is_empty_step, visible.stop, step_starts)
    prefix_ends = PrefixEnds(
        record_index=groups.record_indices,
        shared_step_count=last_event_steps - first_steps + is_empty_step,
        ends_on_step=has_events & (end_time == steps.time[last_event_steps]),
    )
    extended_steps = Steps(
        lengths=steps.lengths,
        time=np.append(steps.time, end_time),
        elapsed=np.append(steps.elapsed, end_elapsed),
        timestamp_steps=steps.timestamp_steps,
        prefix_ends=prefix_ends,
    )
    return extended_steps, RaggedRows(starts, visible.stop, visible.time)
