"""A chunk of samples in coordinate format: first by fitted variable, then by feature column.

A timestamp is a distinct (sample, time) pair. Timestamps are sorted by sample, then by time.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._features._array_types import (
    Float32Array,
    Float64Array,
    FloatArray,
    IndexArray,
    KeyArray,
    MaskArray,
    StringArray,
)


@dataclass
class EventRows:
    """Events that a model reads, with one entry per event in each array."""

    timestamp_index: IndexArray
    variable: NDArray[np.integer]  # index into the fitted `VariableTable`
    value: FloatArray
    string_index: NDArray[np.integer]  # negative if the event has no text

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.timestamp_index)

    def __getitem__(self, mask: MaskArray) -> Self:
        if mask.all():
            return self
        return type(self)(*(array[mask] for array in vars(self).values()))


@dataclass
class EventBatch:
    """The events of some samples.

    Static covariates have time ``-inf``. A truncated record has a timestamp at its cutoff.
    """

    sample_index: IndexArray  # per timestamp
    time: Float64Array  # per timestamp
    rows: EventRows
    projected_timestamps: dict[str, IndexArray]  # by wide modality: the timestamp of each row
    blanks: EventRows  # events without a value, of variables that always had one in fit


class ColumnValues(NamedTuple):
    """Feature values, with one entry per value in each array."""

    timestamp_index: IndexArray
    column: IndexArray
    value: NDArray[np.number]


class BlankColumns(NamedTuple):
    """The columns in which an event is counted although it has no value."""

    timestamp_index: IndexArray
    column: IndexArray


class TokenOccurrences(NamedTuple):
    """Distinct (timestamp, token key) pairs, in sorted order."""

    timestamp_index: IndexArray
    key: KeyArray


@dataclass
class SparseObservations:
    """The feature values of some samples, sorted within a column by timestamp, then by value."""

    sample_count: int
    sample_index: IndexArray  # per timestamp
    time: Float64Array  # per timestamp
    timestamp_index: IndexArray  # per observation
    column: IndexArray  # per observation
    value: Float32Array  # per observation
    tokens: dict[str, TokenOccurrences]  # by modality
    blanks: BlankColumns


def factorize_categories(
    value: FloatArray, string_index: NDArray[np.integer], strings: StringArray
) -> tuple[IndexArray, list[str | float]]:
    """Read events as categories. Return each event's label index, and the distinct labels."""
    has_text = string_index >= 0
    text_codes, string_indices = pd.factorize(string_index[has_text])
    number_codes, numbers = pd.factorize(value[~has_text] + 0.0)  # -0.0 + 0.0 is 0.0
    label_indices = np.empty(len(string_index), dtype=np.int64)
    label_indices[has_text] = text_codes
    label_indices[~has_text] = number_codes + len(string_indices)
    return label_indices, [*strings[string_indices], *numbers.tolist()]
