"""Accumulate unordered event rows for sorting, in memory or by an external sort on disk."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from tqdm.auto import tqdm

from sklearn_caat._io._disk import COLUMN_DTYPES, get_column_path, map_events
from sklearn_caat._ragged import (
    Floats,
    Mask,
    compute_offsets,
    concatenate_arrays,
    find_run_starts,
    split_into_chunks,
)
from sklearn_caat._records import Events

MAX_BATCH_ROWS = 2**20  # read from a shard, or sorted, at a time
SUBJECTS_PER_FILE = 128  # in one temporary file of the external sort
_ROW_DTYPE = np.dtype([("sample", "<i8"), *COLUMN_DTYPES.items()])
_MAX_SORT_KEY = 2**62  # leaves headroom below the limit of int64


class UnsortedEvents(NamedTuple):
    """The columns of `Events`, with the sample index of each row in place of offsets."""

    sample: NDArray[np.integer]
    time: Floats
    variable: NDArray[np.integer]
    value: Floats
    token: NDArray[np.integer]

    @classmethod
    def from_parts(cls, parts: list[Self]) -> Self:
        """Concatenate the rows of ``parts``."""
        if not parts:
            return cls(*(np.empty(0, _ROW_DTYPE[name]) for name in cls._fields))
        return cls(*(concatenate_arrays(columns) for columns in zip(*parts, strict=True)))

    @classmethod
    def from_events(cls, events: Events) -> Self:
        """List the rows of each sample of ``events``."""
        rows = events.get_row_indices()
        return cls(
            sample=events.get_sample_indices(),
            time=events.time[rows],
            variable=events.variable[rows],
            value=events.value[rows],
            token=events.token[rows],
        )

    def take(self, rows: NDArray[np.integer] | Mask) -> Self:
        """Select rows by their indices or by a mask."""
        columns: list[np.ndarray] = [column[rows] for column in self]
        return type(self)(*columns)

    def find_blank_rows(self) -> Mask:
        """Return a mask of the rows that have neither a number nor a string."""
        return np.isnan(self.value) & (self.token < 0)

    def sort_and_deduplicate(self) -> Self:
        """Sort by sample, time, variable, value and string, and drop exact duplicates."""
        keys = self._compute_sort_keys()
        order = np.argsort(keys, kind="stable")
        keys = keys[order]

        # Only rows that share a key need the slower comparison of their values.
        is_run_start = find_run_starts(keys)
        is_run_end = np.append(is_run_start[1:], True)
        tied_positions = np.flatnonzero(~(is_run_start & is_run_end))
        tied_keys = keys[tied_positions]
        tied_rows = order[tied_positions]
        tied_rows = tied_rows[np.lexsort((self.token[tied_rows], self.value[tied_rows], tied_keys))]
        order[tied_positions] = tied_rows

        comparable_values = np.nan_to_num(self.value[tied_rows], nan=np.inf)  # NaN != NaN
        is_distinct = find_run_starts(tied_keys, comparable_values, self.token[tied_rows])
        if not is_distinct.all():
            order = np.delete(order, tied_positions[~is_distinct])
        return self.take(order)

    def _compute_sort_keys(self) -> NDArray[np.integer]:
        """Encode (sample, time, variable) as one integer, which sorts several times faster."""
        run_starts = np.flatnonzero(find_run_starts(self.sample, self.time))
        samples = self.sample[run_starts]
        times = self.time[run_starts]
        sample_steps = np.diff(samples)
        is_increasing = np.where(sample_steps, sample_steps > 0, times[1:] > times[:-1])
        if is_increasing.all():
            run_keys = np.arange(len(run_starts))
        else:
            time_ranks, unique_times = pd.factorize(times, sort=True)
            run_keys = samples.astype(np.int64) * len(unique_times) + time_ranks
        variable_count = int(self.variable.max(initial=0)) + 1
        if int(run_keys.max(initial=0)) * variable_count >= _MAX_SORT_KEY:
            run_keys = pd.factorize(run_keys, sort=True)[0]
        run_lengths = np.diff(run_starts, append=len(self.time))
        return np.repeat(run_keys * variable_count, run_lengths) + self.variable

    def to_events(self, sample_count: int) -> Events:
        """Convert rows that are already sorted to `Events`, without copying."""
        sizes = np.bincount(self.sample, minlength=sample_count)
        starts = compute_offsets(sizes)
        return Events(starts, np.cumsum(sizes), self.time, self.variable, self.value, self.token)


class EventStore(ABC):
    """Holds rows between reading and sorting.

    The caller adds all rows, sorts each partition, and passes the partitions to `build_events`.
    """

    @abstractmethod
    def add_rows(self, rows: UnsortedEvents) -> None:
        """Store rows in any order."""

    @abstractmethod
    def iter_partitions(self) -> Iterator[UnsortedEvents]:
        """Yield all rows, in partitions that each hold every row of consecutive samples."""

    @abstractmethod
    def build_events(
        self, sorted_partitions: Iterable[UnsortedEvents], sample_count: int
    ) -> Events:
        """Concatenate the sorted partitions."""


class MemoryEventStore(EventStore):
    """Holds all rows in memory, as one partition."""

    def __init__(self) -> None:
        self._parts: list[UnsortedEvents] = []

    def add_rows(self, rows: UnsortedEvents) -> None:
        self._parts.append(rows)

    def iter_partitions(self) -> Iterator[UnsortedEvents]:
        yield UnsortedEvents.from_parts(self._parts)

    def build_events(
        self, sorted_partitions: Iterable[UnsortedEvents], sample_count: int
    ) -> Events:
        [rows] = sorted_partitions
        return rows.to_events(sample_count)


class DiskEventStore(EventStore):
    """Spills rows to temporary files by subject, and writes column files at ``path_prefix``."""

    def __init__(self, path_prefix: Path, verbose: bool) -> None:
        self._path_prefix = path_prefix
        self._verbose = verbose

    def add_rows(self, rows: UnsortedEvents) -> None:
        rows = rows.take(np.argsort(rows.sample // SUBJECTS_PER_FILE, kind="stable"))
        file_numbers = rows.sample // SUBJECTS_PER_FILE
        file_starts = np.flatnonzero(find_run_starts(file_numbers))
        records = np.rec.fromarrays(list(rows), dtype=_ROW_DTYPE)
        records_by_file = np.split(records, file_starts)[1:]
        for number, file_records in zip(file_numbers[file_starts], records_by_file, strict=True):
            with self._path_prefix.with_name(f"{number}.rows").open("ab") as stream:
                stream.write(file_records.tobytes())

    def iter_partitions(self) -> Iterator[UnsortedEvents]:
        paths = sorted(self._path_prefix.parent.glob("*.rows"), key=lambda path: int(path.stem))
        if not paths:
            raise ValueError("The source is empty. A cohort on disk needs at least one event.")
        row_counts = np.array([path.stat().st_size // _ROW_DTYPE.itemsize for path in paths])
        chunks = split_into_chunks(row_counts, MAX_BATCH_ROWS)
        for path_indices in tqdm(chunks, "Sorting", disable=not self._verbose):
            chunk_paths = [paths[index] for index in path_indices]
            records = np.concatenate([np.fromfile(path, _ROW_DTYPE) for path in chunk_paths])
            for path in chunk_paths:
                path.unlink()
            yield UnsortedEvents._make(records[name] for name in UnsortedEvents._fields)

    def build_events(
        self, sorted_partitions: Iterable[UnsortedEvents], sample_count: int
    ) -> Events:
        sizes = np.zeros(sample_count, dtype=np.int64)
        for rows in sorted_partitions:
            sizes += np.bincount(rows.sample, minlength=sample_count)
            columns = (rows.time, rows.variable, rows.value, rows.token)
            for column, (name, dtype) in zip(columns, COLUMN_DTYPES.items(), strict=True):
                with get_column_path(self._path_prefix, name).open("ab") as stream:
                    stream.write(column.astype(dtype, copy=False).tobytes())
        return map_events(str(self._path_prefix), compute_offsets(sizes), np.cumsum(sizes))
