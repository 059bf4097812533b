"""The steps of a chunk of samples, and cumulative operations along them."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._features._array_types import Float32Array, Float64Array, IndexArray
from sklearn_caat._ragged import compute_offsets, compute_run_positions, group_rows_by_position
from sklearn_caat._records import PrefixEnds


@dataclass
class Steps:
    """The concatenated steps of some samples. A sample without events has one step, at time NaN.

    With ``prefix_ends``, the samples are whole records, and the last step of each prefix follows
    all of theirs: see the diagram in `_prefixes`.
    """

    lengths: IndexArray  # per sample
    time: Float64Array  # per step: of its last event, or of the cutoff
    elapsed: Float64Array  # per step: since the sample's first event, in `TimeBinner.unit`
    timestamp_steps: IndexArray  # per timestamp: the index of its step
    prefix_ends: PrefixEnds = field(default_factory=PrefixEnds.make_empty)

    @cached_property
    def previous_indices(self) -> IndexArray:
        """The index of each step's predecessor; -1 for a sample's first step."""
        ends = self.prefix_ends
        positions = np.append(compute_run_positions(self.lengths), ends.shared_step_count)
        # The last step of a prefix has the same predecessor as the record's step at its position.
        replaced_indices = compute_offsets(self.lengths)[ends.record_index] + ends.shared_step_count
        indices = np.append(np.arange(self.lengths.sum()), replaced_indices)
        return np.where(positions > 0, indices - 1, -1)

    @cached_property
    def _scan_order(self) -> list[tuple[IndexArray, IndexArray]]:
        """Every sample's second step, then every third, and so on, each with its predecessors."""
        prefix_steps = self.lengths.sum() + np.flatnonzero(self.prefix_ends.shared_step_count)
        groups = [*group_rows_by_position(self.lengths), prefix_steps]
        return [(indices, self.previous_indices[indices]) for indices in groups if len(indices)]

    def compute_time_deltas(self) -> Float64Array:
        """Return the elapsed time since the previous step; 0 for a sample's first step."""
        previous_indices = self.previous_indices
        return np.where(previous_indices < 0, 0, self.elapsed - self.elapsed[previous_indices])

    def accumulate[T: np.generic](self, operation: np.ufunc, values: NDArray[T]) -> NDArray[T]:
        """Replace each step's row of ``values``, in place, by its reduction over the past."""
        for indices, previous_indices in self._scan_order:  # all samples advance at once
            previous_rows = values.take(previous_indices, axis=0)
            values[indices] = operation(previous_rows, values.take(indices, axis=0))
        return values

    def compute_decayed_sum(self, values: Float32Array, decay_factor: float) -> Float32Array:
        """Sum each step's past, multiplied by ``decay_factor`` per unit of elapsed time."""
        sums = values.copy()
        step_factors = (decay_factor ** self.compute_time_deltas()).astype(np.float32)[:, None]
        for indices, previous_indices in self._scan_order:
            sums[indices] += sums.take(previous_indices, axis=0) * step_factors[indices]
        return sums


def shift_steps(
    values: Float32Array, lengths: IndexArray, shift: int, fill_value: float
) -> Float32Array:
    """Return the row ``shift`` steps after each step, or ``fill_value`` outside its sample."""
    positions = compute_run_positions(lengths) + shift
    shifted = np.roll(values, -shift, axis=0)
    shifted[(positions < 0) | (positions >= np.repeat(lengths, lengths))] = fill_value
    return shifted
