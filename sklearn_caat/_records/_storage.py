"""Ragged, time-sorted storage. Selection and truncation change offsets and copy no rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import (
    Floats,
    Indices,
    Mask,
    compute_offsets,
    concatenate_ranges,
    make_pair_keys,
    split_into_chunks,
)

# The time of a static covariate. It precedes every event, so no truncation removes it.
STATIC_TIME = -np.inf
# The string index of a value that missing= lists. Such a row is neither a value nor an event.
USER_MISSING_CODE = -2
CHUNK_ROW_COUNT = 2**22  # bounds the temporary memory of a pass over a cohort on disk

type RowSelector = slice | NDArray[np.integer] | Mask


def append_sentinels(values: np.ndarray, if_user_missing: object, if_no_text: object) -> np.ndarray:
    """Extend a lookup array with one entry per string, so that the codes -2 and -1 index it too."""
    return np.append(values, np.array([if_user_missing, if_no_text], dtype=values.dtype))


@dataclass(frozen=True, eq=False)
class RaggedRows:
    """Rows of which sample ``i`` has ``start[i]:stop[i]``, sorted by time. Ranges may overlap."""

    start: Indices
    stop: Indices
    time: Floats

    def __post_init__(self) -> None:
        for array in vars(self).values():
            array.flags.writeable = False

    @property
    def sizes(self) -> Indices:
        """The row count of each sample."""
        return self.stop - self.start

    def get_row_indices(self) -> slice | Indices:
        """Return the rows of all samples in order: a slice, which avoids a copy, if contiguous."""
        if len(self.start) and np.array_equal(self.start[1:], self.stop[:-1]):
            return slice(self.start[0], self.stop[-1])
        return concatenate_ranges(self.start, self.sizes)

    def get_last_row_indices(self) -> Indices:
        return self.stop - 1

    def get_sample_indices(self) -> Indices:
        """Return the sample index of each row in `get_row_indices`."""
        return np.repeat(np.arange(len(self.start)), self.sizes)

    def take(self, sample_indices: NDArray[np.integer]) -> Self:
        """Select samples, without copying rows."""
        return replace(self, start=self.start[sample_indices], stop=self.stop[sample_indices])

    def find_rows_after(self, times: Floats | float) -> Indices:
        """Return each sample's first row later than its time, by a vectorised binary search."""
        low = self.start
        high = self.stop
        while (is_active := low < high).any():
            middle = (low + high) // 2
            is_later = self.time[np.where(is_active, middle, 0)] > times
            high = np.where(is_active & is_later, middle, high)
            low = np.where(is_active & ~is_later, middle + 1, low)
        return low

    def until(self, times: Floats) -> "RaggedRows":
        """Truncate each sample to the rows at or before its entry in ``times``."""
        return replace(self, stop=self.find_rows_after(times))

    def iter_chunks(self, max_rows: int = CHUNK_ROW_COUNT) -> Iterator[Self]:
        """Yield consecutive samples, about ``max_rows`` rows at a time."""
        if self.sizes.sum() <= max_rows:
            return iter([self])
        return (self.take(indices) for indices in split_into_chunks(self.sizes, max_rows))

    def remove_overlap(self) -> Self:
        """Return disjoint ranges, sorted by start, that cover the same rows."""
        order = np.argsort(self.start, kind="stable")
        stop = np.maximum.accumulate(self.stop[order])
        start = np.maximum(self.start[order], np.append(0, stop[:-1]))
        return replace(self, start=start, stop=stop)


@dataclass(frozen=True, eq=False)
class RaggedTable[Copy: RaggedRows](RaggedRows, ABC):
    """Ragged rows with further columns, and the operations that copy rows.

    ``Copy`` is the class of such a copy. It is the subclass itself, except that a copy of
    `SharedPrefixSequences` is a plain `DenseSequences`.
    """

    @abstractmethod
    def select_rows(self, rows: RowSelector, start: Indices, sizes: Indices) -> Copy:
        """Copy ``rows``. ``start`` and ``sizes`` locate the samples in the copy."""

    def until(self, times: Floats) -> Self | Copy:
        return replace(self, stop=self.find_rows_after(times))

    def filter_rows(self, keep_mask: Mask) -> Self | Copy:
        """Keep the stored rows in ``keep_mask``. Samples that share rows still share them."""
        if keep_mask.all():
            return self
        new_indices = np.append(0, np.cumsum(keep_mask))
        start = new_indices[self.start]
        return self.select_rows(keep_mask, start, new_indices[self.stop] - start)

    def materialize_rows(self) -> Copy:
        """Copy the rows so that the samples are contiguous and do not overlap."""
        return self.select_rows(self.get_row_indices(), compute_offsets(self.sizes), self.sizes)

    def compact(self) -> Self | Copy:
        """Drop the rows that no sample refers to. Samples that share rows still share them."""
        disjoint = self.remove_overlap()
        if disjoint.sizes.sum() == len(self.time):
            return self
        order = np.argsort(self.start, kind="stable")
        start = self.start.copy()
        start[order] += compute_offsets(disjoint.sizes) - disjoint.start
        rows = concatenate_ranges(disjoint.start, disjoint.sizes)
        return self.select_rows(rows, start, self.sizes)


@register_storable("events")
@dataclass(frozen=True, eq=False)
class Events(RaggedTable["Events"]):
    """A row per measurement, code, note or static covariate.

    A row stores its value both as a number and as text, so that a fitted model can apply the
    variable types of its training data.
    """

    variable: NDArray[np.integer]  # index into the cohort's `Variables`
    value: Floats  # NaN unless the value parses as a number
    token: NDArray[np.integer]  # index into the cohort's strings; -1 if `value` loses nothing

    def select_rows(self, rows: RowSelector, start: Indices, sizes: Indices) -> "Events":
        return Events(
            start=start,
            stop=start + sizes,
            time=self.time[rows],
            variable=self.variable[rows],
            value=self.value[rows],
            token=self.token[rows],
        )

    def find_blank_rows(self, rows: RowSelector) -> Mask:
        """Return a mask of the ``rows`` that have neither a number nor a text."""
        return np.isnan(self.value[rows]) & (self.token[rows] < 0)

    def find_missing_rows(self, rows: RowSelector, is_nullable: Mask) -> Mask:
        """Return a mask of the ``rows`` that are missing values rather than valueless events.

        ``is_nullable`` marks the variables whose blank rows are missing values.
        """
        is_null = self.find_blank_rows(rows) & is_nullable[self.variable[rows]]
        return is_null | (self.token[rows] == USER_MISSING_CODE)


@register_storable("block")
@dataclass(frozen=True, eq=False)
class DenseSequences(RaggedTable["DenseSequences"]):
    """A dense row per step: arrays, very wide modalities and embeddings."""

    values: NDArray[np.float32]  # (rows, features); NaN is missing
    names: np.ndarray  # one per feature

    @classmethod
    def from_lengths(
        cls, lengths: NDArray[np.integer], time: Floats, values: np.ndarray, names: np.ndarray
    ) -> Self:
        """Build from contiguous samples with ``lengths`` rows each."""
        return cls(compute_offsets(lengths), np.cumsum(lengths), time, values, names)

    def select_rows(self, rows: RowSelector, start: Indices, sizes: Indices) -> "DenseSequences":
        return DenseSequences(start, start + sizes, self.time[rows], self.values[rows], self.names)


@register_storable("branches")
@dataclass(frozen=True, eq=False)
class SharedPrefixSequences(DenseSequences):
    """Sequences in which the samples of one subject share all rows but their last.

    Sample ``i`` has the rows ``start[i]:stop[i] - 1``, and then the row ``tip[i]``. If that is its
    only row, ``start[i]`` equals ``tip[i]``. Call `materialize_rows` before `filter_rows`, which
    assumes that each sample is one range.
    """

    tip: Indices

    def get_row_indices(self) -> Indices:
        rows = concatenate_ranges(self.start, self.sizes)
        rows[np.cumsum(self.sizes) - 1] = self.tip
        return rows

    def get_last_row_indices(self) -> Indices:
        return self.tip

    def take(self, sample_indices: NDArray[np.integer]) -> Self:
        return replace(super().take(sample_indices), tip=self.tip[sample_indices])

    def until(self, times: Floats) -> DenseSequences:
        return self.materialize_rows().until(times)

    def compact(self) -> Self:
        shared = RaggedRows(self.start, self.stop - 1, self.time).remove_overlap()
        used_rows = np.union1d(concatenate_ranges(shared.start, shared.sizes), self.tip)
        if len(used_rows) == len(self.time):
            return self
        start = used_rows.searchsorted(self.start)
        return replace(
            self,
            start=start,
            stop=start + self.sizes,
            time=self.time[used_rows],
            values=self.values[used_rows],
            tip=used_rows.searchsorted(self.tip),
        )


@dataclass(frozen=True, eq=False)
class Records:
    """The rows of a cohort's samples, and the times at which they were truncated."""

    events: Events
    blocks: dict[str, DenseSequences]
    cutoffs: Floats | None  # NaN for a sample that was not truncated

    def take(self, sample_indices: NDArray[np.integer]) -> Self:
        """Select samples, without copying rows."""
        blocks = {name: block.take(sample_indices) for name, block in self.blocks.items()}
        cutoffs = None if self.cutoffs is None else self.cutoffs[sample_indices]
        return type(self)(self.events.take(sample_indices), blocks, cutoffs)

    def truncate(self, times: Floats, tolerance_ulps: int = 0) -> Self:
        """Keep the rows up to ``times``, plus ``tolerance_ulps`` units in the last place."""
        cutoffs = np.array(times) if self.cutoffs is None else np.fmin(times, self.cutoffs)
        # A start plus a duration can be a rounding error below the time of the intended event.
        limits = cutoffs + tolerance_ulps * np.abs(np.spacing(cutoffs))
        blocks = {name: block.until(limits) for name, block in self.blocks.items()}
        return type(self)(self.events.until(limits), blocks, cutoffs)

    def shares_rows(self, other: Self) -> bool:
        """Return whether ``other`` has the same stored arrays, so that only offsets differ."""
        return self._list_column_ids() == other._list_column_ids()

    def _list_column_ids(self) -> list[int]:
        return [
            id(column)
            for table in (self.events, *self.blocks.values())
            for name, column in vars(table).items()
            if name not in ("start", "stop")
        ]


def join_blocks_on_time(
    blocks: list[DenseSequences], include_values: bool = True
) -> DenseSequences:
    """Outer-join ``blocks`` on sample and time, with NaN where a block lacks a step.

    Without ``include_values``, only the offsets and times of the result are meaningful.
    """
    if len(blocks) == 1 and not include_values:
        return blocks[0]
    names = np.concatenate([block.names for block in blocks])
    sizes = blocks[0].sizes
    features = slice(None) if include_values else slice(0)
    times = [block.time[block.get_row_indices()] for block in blocks]
    matrices = [block.values[:, features][block.get_row_indices()] for block in blocks]
    has_equal_sizes = all(np.array_equal(block.sizes, sizes) for block in blocks)
    # NaN is the time of an empty history.
    if has_equal_sizes and all(np.array_equal(t, times[0], equal_nan=True) for t in times[1:]):
        values = np.hstack(matrices) if len(matrices) > 1 else matrices[0]
        return DenseSequences.from_lengths(sizes, times[0], values, names)

    block_keys = [
        make_pair_keys(block.get_sample_indices(), time)
        for block, time in zip(blocks, times, strict=True)
    ]
    step_keys = np.unique(np.concatenate(block_keys))  # sorted by sample, then by time
    expanded_matrices = []
    for keys, matrix in zip(block_keys, matrices, strict=True):
        expanded = np.full((len(step_keys), matrix.shape[1]), np.nan, dtype=np.float32)
        expanded[step_keys.searchsorted(keys)] = matrix
        expanded_matrices.append(expanded)
    sizes = np.bincount(step_keys.real.astype(int), minlength=len(sizes))
    step_times = step_keys.imag.copy()
    return DenseSequences.from_lengths(sizes, step_times, np.hstack(expanded_matrices), names)


def make_empty_events(sample_count: int) -> Events:
    offsets = np.zeros(sample_count, dtype=np.int64)
    codes = np.empty(0, dtype=np.int32)
    return Events(
        start=offsets,
        stop=offsets,
        time=np.empty(0),
        variable=codes,
        value=np.empty(0),
        token=codes,
    )
