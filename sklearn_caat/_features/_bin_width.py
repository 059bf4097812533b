"""The bin width that ``step="auto"`` selects.

``time`` holds the samples' concatenated timestamps, and ``lengths`` their number per sample.
"""

import numpy as np

from sklearn_caat._features._array_types import Float64Array, IndexArray
from sklearn_caat._parsing import TimeAxis
from sklearn_caat._ragged import compute_offsets, compute_run_positions, find_run_starts

_TARGET_STEP_COUNT = 12
_BISECTION_COUNT = 16
_MIN_BURST_TIMESTAMPS = 5
_MIN_IDLE_TO_BURST_RATIO = 10
_MIN_BURST_SAMPLE_FRACTION = 0.1
_CALENDAR_UNITS = (60, 3600, 86400)  # a minute, an hour and a day, in seconds
_ROUND_MANTISSAS = np.array([1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8])


def select_bin_width(time: Float64Array, lengths: IndexArray, time_axis: TimeAxis) -> float:
    """Return a round width that divides a typical record, and its final burst, into 12 steps."""
    record_width = _find_widest_bin(time, lengths)
    burst_width = measure_final_burst(time, lengths) / _TARGET_STEP_COUNT
    return _round_width_down(min(record_width, burst_width), time_axis)


def _find_widest_bin(time: Float64Array, lengths: IndexArray) -> float:
    """Bisect for the widest bin that leaves the median sample enough non-empty bins."""
    starts = compute_offsets(lengths)
    sample_index = np.repeat(np.arange(len(lengths)), lengths)
    elapsed = time - time[starts][sample_index]
    low = elapsed[elapsed > 0].min() / 1e3
    high = elapsed.max()
    for _ in range(_BISECTION_COUNT):
        middle = np.sqrt(low * high)
        starts_bin = find_run_starts(sample_index, np.floor(elapsed / middle))
        bin_counts = np.add.reduceat(starts_bin, starts, dtype=int)
        if np.median(bin_counts) >= _TARGET_STEP_COUNT:
            low = middle
        else:
            high = middle
    return float(low)


def measure_final_burst(time: Float64Array, lengths: IndexArray) -> float:
    """Return the median duration of the burst that ends a record; infinity if few have one.

    A burst is five or more timestamps after an idle interval ten times its duration. Years of
    sparse history would otherwise merge the most informative day into one step.
    """
    sample_index = np.repeat(np.arange(len(lengths)), lengths)
    remaining_time = time[np.cumsum(lengths) - 1][sample_index] - time
    positions = compute_run_positions(lengths)
    idle_time = np.where(positions > 0, np.diff(time, prepend=time[0]), 0)
    starts_burst = idle_time > _MIN_IDLE_TO_BURST_RATIO * remaining_time
    starts_burst &= lengths[sample_index] - positions >= _MIN_BURST_TIMESTAMPS
    durations = np.full(len(lengths), np.inf)
    np.minimum.at(durations, sample_index[starts_burst], remaining_time[starts_burst])
    has_burst = np.isfinite(durations)
    if has_burst.mean() < _MIN_BURST_SAMPLE_FRACTION:
        return np.inf
    return float(np.median(durations[has_burst]))


def _round_width_down(width: float, time_axis: TimeAxis) -> float:
    """Round down, by at most a quarter, to a round number of the largest unit that fits."""
    calendar_units = _CALENDAR_UNITS if time_axis.in_seconds else ()
    unit = max((unit for unit in calendar_units if unit <= width), default=1)
    decade = 10.0 ** np.floor(np.log10(width / unit)) * unit
    candidates = decade * _ROUND_MANTISSAS
    return float(candidates[candidates <= width * (1 + 1e-9)].max(initial=decade))
