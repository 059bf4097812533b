"""Scaled observations, indexed by their cell in a ``(steps, columns)`` table."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._features._array_types import Float32Array, IndexArray, KeyArray
from sklearn_caat._features._binning import TimeBinner
from sklearn_caat._features._observations import SparseObservations
from sklearn_caat._features._prefixes import PrefixGroups, append_prefix_steps
from sklearn_caat._features._scaling import ColumnScaler
from sklearn_caat._ragged import concatenate_ranges
from sklearn_caat._records import RaggedRows


class StepTokens(NamedTuple):
    """The step and the key of each occurrence of a token."""

    step_index: IndexArray
    key: KeyArray


class StepTable:
    """A sparse ``(steps, columns)`` table, in which a cell can hold several observations.

    ``column_order`` lists the columns to keep, by default all. With ``prefix_groups``, the
    observations are those of whole records, and each prefix gets an appended last step.
    """

    def __init__(
        self,
        observations: SparseObservations,
        binner: TimeBinner,
        scaler: ColumnScaler,
        column_order: IndexArray | None = None,
        prefix_groups: PrefixGroups | None = None,
    ) -> None:
        self.steps = binner.assign_steps(observations)
        self._prefix_timestamps: RaggedRows | None = None
        if prefix_groups is not None:
            self.steps, self._prefix_timestamps = append_prefix_steps(
                self.steps, observations, prefix_groups, binner
            )
        value = scaler.transform(observations.column, observations.value)
        step, column, value = self._map_to_steps(
            observations.timestamp_index, observations.column, value
        )
        blank_step, blank_column = self._map_to_steps(*observations.blanks)

        fitted_column_count = len(scaler.center)
        column_count = fitted_column_count if column_order is None else len(column_order)
        if column_order is not None:
            new_indices = pd.Index(column_order).get_indexer(np.arange(fitted_column_count))
            column = new_indices.take(column)
            blank_column = new_indices.take(blank_column)
        if column_count < fitted_column_count:
            is_selected = column >= 0
            step, column, value = (array[is_selected] for array in (step, column, value))

        self.shape = len(self.steps.time), column_count
        self.value: Float32Array = value
        self.tokens = {
            modality: StepTokens(*self._map_to_steps(*occurrences))
            for modality, occurrences in observations.tokens.items()
        }
        self._cell_index = step * column_count + column
        self._blank_cell_index = (blank_step * column_count + blank_column)[blank_column >= 0]

    def _map_to_steps(self, timestamp_index: IndexArray, *arrays: np.ndarray) -> list[np.ndarray]:
        """Return each entry's step and the ``arrays``, with copies for the prefixes' last steps."""
        step_index = self.steps.timestamp_steps.take(timestamp_index)
        ranges = self._prefix_timestamps
        if ranges is None:
            return [step_index, *arrays]
        order = np.argsort(timestamp_index, kind="stable")
        starts, stops = timestamp_index[order].searchsorted([ranges.start, ranges.stop])
        copied_indices = order[concatenate_ranges(starts, stops - starts)]
        prefix_steps = self.steps.lengths.sum() + np.arange(len(starts))
        step_index = np.append(step_index, np.repeat(prefix_steps, stops - starts))
        return [step_index, *(np.append(array, array[copied_indices]) for array in arrays)]

    def reduce_cells[T: np.generic](
        self, operation: np.ufunc, values: NDArray[T], initial: float
    ) -> NDArray[T]:
        """Reduce ``values``, one per observation, within each cell, starting from ``initial``."""
        cells = np.full(self.shape[0] * self.shape[1], initial, dtype=values.dtype)
        operation.at(cells, self._cell_index, values)
        return cells.reshape(self.shape)

    def count_blanks(self) -> Float32Array | None:
        """Count the events without a value in each cell. Return None if there are none."""
        if not len(self._blank_cell_index):
            return None
        counts = np.bincount(self._blank_cell_index, minlength=self.shape[0] * self.shape[1])
        return counts.reshape(self.shape).astype(np.float32)

    def find_last_observations(self) -> NDArray[np.integer]:
        """Return the index into `value` of each cell's last observation; -1 if it has none."""
        indices = np.arange(len(self._cell_index), dtype=np.int32)
        return self.reduce_cells(np.maximum, indices, initial=-1)

    def forward_fill(self) -> Float32Array:
        """Carry each column's last value forward. Before the first, use 0, the training center."""
        indices = self.steps.accumulate(np.maximum, self.find_last_observations())
        return np.append(self.value, np.float32(0)).take(indices)
