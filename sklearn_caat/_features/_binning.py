"""Timestamps are grouped into steps. No step depends on a later event."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import numpy as np

from sklearn_caat._features._array_types import Float64Array, IndexArray, MaskArray
from sklearn_caat._features._bin_width import select_bin_width
from sklearn_caat._features._observations import SparseObservations
from sklearn_caat._features._steps import Steps
from sklearn_caat._parsing import TimeAxis
from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import compute_offsets, find_run_starts
from sklearn_caat._records import STATIC_TIME

MAX_STEPS = 200_000
_MAX_UNBINNED_TIMESTAMPS = 16  # in the median sample, for step="auto"
_EDGE_TOLERANCE = 1e-6  # in steps: rounding must not move an event that lies on a bin edge

# The parameter ``step``: a bin width, "auto", or None for one step per timestamp.
type Step = str | float | timedelta | np.timedelta64 | None


@register_storable("grid")
@dataclass(frozen=True)
class TimeBinner:
    """Makes one step per non-empty bin or, unless ``is_binned``, one per timestamp."""

    unit: float  # the bin width, or else the median interval between timestamps
    is_binned: bool

    @classmethod
    def fit(
        cls, sample_index: IndexArray, time: Float64Array, step: Step, time_axis: TimeAxis
    ) -> Self:
        """Resolve the parameter ``step`` on the training timestamps."""
        if step is not None and step != "auto":
            bin_width = time_axis.encode_duration(step, "step")
            if not bin_width:
                raise ValueError("step must be positive; step=None keeps every time point.")
            return cls(bin_width, is_binned=True)
        is_timed = time > STATIC_TIME
        sample_index = sample_index[is_timed]
        time = time[is_timed]
        time_deltas = np.diff(time)[np.diff(sample_index) == 0]
        if not len(time_deltas):
            return cls(1.0, is_binned=False)
        lengths = np.bincount(sample_index)
        lengths = lengths[lengths > 0]
        if step is None or np.median(lengths) <= _MAX_UNBINNED_TIMESTAMPS:
            return cls(float(np.median(time_deltas)), is_binned=False)
        return cls(select_bin_width(time, lengths, time_axis), is_binned=True)

    def is_later_step(self, elapsed: Float64Array, earlier_elapsed: Float64Array) -> MaskArray:
        """Return where ``elapsed`` lies in a later step than ``earlier_elapsed``."""
        if self.is_binned:
            return _compute_bin_numbers(elapsed) > _compute_bin_numbers(earlier_elapsed)
        return elapsed - earlier_elapsed > _EDGE_TOLERANCE

    def assign_steps(self, observations: SparseObservations) -> Steps:
        """Assign each timestamp to a step. Static covariates go to their sample's first step."""
        is_timed = observations.time > STATIC_TIME
        sample_index = observations.sample_index[is_timed]
        time = observations.time[is_timed]
        starts_sample = find_run_starts(sample_index)
        origin = time[starts_sample][np.cumsum(starts_sample) - 1]
        elapsed = (time - origin) / self.unit
        if self.is_binned:
            starts_step = find_run_starts(sample_index, _compute_bin_numbers(elapsed))
        else:
            starts_step = starts_sample | (np.diff(elapsed, prepend=0) > _EDGE_TOLERANCE)

        step_counts = np.bincount(sample_index[starts_step], minlength=observations.sample_count)
        if step_counts.max() > MAX_STEPS:
            raise ValueError(
                f"A record has {step_counts.max():,} steps; the limit is {MAX_STEPS:,}. Use a "
                "longer step=, or truncate the records with X.first or X.until."
            )
        lengths = np.maximum(step_counts, 1)  # a sample without events gets a placeholder step
        first_steps = compute_offsets(lengths)
        earlier_placeholder_counts = first_steps - compute_offsets(step_counts)
        step_index = np.cumsum(starts_step) - 1 + earlier_placeholder_counts[sample_index]
        timestamp_steps = first_steps[observations.sample_index]
        timestamp_steps[is_timed] = step_index

        ends_step = np.roll(starts_step, -1)
        step_time = np.full(lengths.sum(), np.nan)
        step_time[step_index[ends_step]] = time[ends_step]
        step_elapsed = np.zeros(lengths.sum())
        step_elapsed[step_index[ends_step]] = elapsed[ends_step]
        return Steps(lengths, step_time, step_elapsed, timestamp_steps)


def _compute_bin_numbers(elapsed: Float64Array) -> Float64Array:
    return np.floor(elapsed + _EDGE_TOLERANCE)
