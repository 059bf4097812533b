"""Input channels, which summarize each column's past, and targets, which average its future.

To add a channel, write a method of `RunningStatistics` and list it in `CHANNEL_DEFINITIONS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sklearn_caat._features._array_types import Float32Array, Float64Array, IndexArray
from sklearn_caat._features._step_table import StepTable
from sklearn_caat._features._steps import shift_steps
from sklearn_caat._features._vocabulary import TokenSteps
from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import make_pair_keys

_LAST_VALUE_WEIGHT = 1e-3  # as its observations decay, a moving average tends to the last value
_EXTREMITY_OFFSET = 0.6
_TREND_SCALE = 4
_MIN_RECENCY_OFFSET = -30  # in time units; the exponential is negligible beyond
_EXTREME_SENTINEL = 1e9  # finite, so that multiplying it by 0 gives 0
_HORIZON_TOLERANCE = 1.001  # rounding must not exclude a step that ends on the horizon


@register_storable("decay-rates")
@dataclass(frozen=True)
class DecayRates:
    """The exponential decays of the inputs, which are stored with each model.

    A time unit is `TimeBinner.unit`, and a span is the duration of a typical record.
    """

    recent_factor: float = 0.65  # of an observation's weight in "recent", per time unit
    recency_time_constant: float = 2.0  # in time units
    trend_rate: float = 2.0  # per span
    token_rate: float = 2.0  # per span: of the token sums that the network computes
    token_activity_rate: float = 4.0  # per span


class RunningStatistics:
    """Causal ``(steps, columns)`` statistics of a `StepTable`.

    Before a column's first observation, every channel but "recency" is 0.
    """

    def __init__(self, table: StepTable, span: float, decay_rates: DecayRates) -> None:
        self.table = table
        self.steps = table.steps
        self.span = span
        self.decay_rates = decay_rates
        self.step_counts = table.reduce_cells(np.add, np.ones_like(table.value), initial=0)
        self.step_sums = table.reduce_cells(np.add, table.value, initial=0)
        self.cumulative_counts = self.steps.accumulate(np.add, self.step_counts.copy())
        self.cumulative_sums = self.steps.accumulate(np.add, self.step_sums.copy())
        self.observed_indicator = np.minimum(self.cumulative_counts, 1)

        # An event without a value counts for "recency" and "count", but for no other channel.
        self._step_event_counts = self.step_counts
        self._cumulative_event_counts = self.cumulative_counts
        self._event_indicator = self.observed_indicator
        blank_counts = table.count_blanks()
        if blank_counts is not None:
            event_counts = self.step_counts + blank_counts
            self._step_event_counts = event_counts
            self._cumulative_event_counts = self.steps.accumulate(np.add, event_counts.copy())
            self._event_indicator = np.minimum(self._cumulative_event_counts, 1)

    @cached_property
    def last_values(self) -> Float32Array:
        return self.table.forward_fill()

    @cached_property
    def cumulative_means(self) -> Float32Array:
        return self.cumulative_sums / np.maximum(self.cumulative_counts, 1)

    @cached_property
    def fast_ema(self) -> Float32Array:
        return self._compute_ema(self.decay_rates.recent_factor)

    def compute_extremity(self) -> Float32Array:
        """Measure distance from the center: both extremes suggest illness, which is not linear."""
        return np.abs(self.fast_ema) - _EXTREMITY_OFFSET * self.observed_indicator

    def compute_minimum(self) -> Float32Array:
        minima = self.table.reduce_cells(np.minimum, self.table.value, _EXTREME_SENTINEL)
        return self.steps.accumulate(np.minimum, minima) * self.observed_indicator

    def compute_maximum(self) -> Float32Array:
        maxima = self.table.reduce_cells(np.maximum, self.table.value, -_EXTREME_SENTINEL)
        return self.steps.accumulate(np.maximum, maxima) * self.observed_indicator

    def compute_recency(self) -> Float32Array:
        """Return 1 in a step with an event, decaying to 0 after it; -1 before the first event."""
        elapsed = self.steps.elapsed.astype(np.float32)[:, None]
        event_times = np.where(self._step_event_counts > 0, elapsed, -np.inf)
        last_event_times = self.steps.accumulate(np.maximum, event_times)
        time_offsets = (last_event_times - elapsed).clip(_MIN_RECENCY_OFFSET)
        decay = np.exp(time_offsets / self.decay_rates.recency_time_constant)
        return decay + self._event_indicator - 1

    def compute_log_count(self) -> Float32Array:
        return np.log(1 + self._cumulative_event_counts) / 2  # several times faster than log1p

    def compute_trend(self) -> Float32Array:
        """Measure whether high values came late or early, on the time scale of a whole record."""
        slow_ema = self._compute_ema(np.exp(-self.decay_rates.trend_rate / self.span))
        return _TREND_SCALE * (slow_ema - self.cumulative_means)

    def _compute_ema(self, decay_factor: float) -> Float32Array:
        """Return the exponential moving average of each column's observations."""
        counts = self.steps.compute_decayed_sum(self.step_counts, decay_factor)
        sums = self.steps.compute_decayed_sum(self.step_sums, decay_factor)
        return (sums + _LAST_VALUE_WEIGHT * self.last_values) / (counts + _LAST_VALUE_WEIGHT)

    def compute_scaled_time(self) -> Float64Array:
        """Return each step's elapsed time in the decay units of the network's token sums."""
        return self.steps.elapsed / (self.span / self.decay_rates.token_rate)

    def compute_token_activity(self, tokens: TokenSteps) -> Float32Array:
        """Return three log amounts of tokens per step: cumulative, current and decayed."""
        counts = np.diff(tokens.table.indptr).astype(np.float32)[:, None]
        decay_factor = np.exp(-self.decay_rates.token_activity_rate / self.span)
        decayed_counts = self.steps.compute_decayed_sum(counts, decay_factor)
        log_squared_norm = -2 * np.log(tokens.inverse_norm[:, None])
        return np.hstack([log_squared_norm, np.log1p(counts), np.log1p(decayed_counts)])

    def compute_shifted_means(self, shift: int) -> Float32Array:
        """Average the step that is ``shift`` steps after each; NaN without an observation."""
        counts = shift_steps(self.step_counts, self.steps.lengths, shift, fill_value=0)
        sums = shift_steps(self.step_sums, self.steps.lengths, shift, fill_value=0)
        with np.errstate(invalid="ignore"):
            return sums / counts

    def compute_horizon_means(self, horizon: float) -> Float32Array:
        """Average the next step and all later ones that end within ``horizon``."""
        lengths = self.steps.lengths
        last_steps = np.repeat(np.cumsum(lengths) - 1, lengths)
        end_steps = _find_last_steps_within(
            last_steps, self.steps.elapsed, _HORIZON_TOLERANCE * horizon
        )
        end_steps = end_steps.clip(np.arange(len(last_steps)) + 1, last_steps)
        counts = self.cumulative_counts[end_steps] - self.cumulative_counts
        sums = self.cumulative_sums[end_steps] - self.cumulative_sums
        with np.errstate(invalid="ignore"):
            return sums / counts


def _find_last_steps_within(
    sample_keys: IndexArray, elapsed: Float64Array, duration: float
) -> IndexArray:
    """For each step, find the last step of its sample that is at most ``duration`` later."""
    keys = make_pair_keys(sample_keys, elapsed)
    return keys.searchsorted(make_pair_keys(sample_keys, elapsed + duration), "right") - 1


@dataclass(frozen=True)
class ChannelDefinition:
    """How an input channel is computed and trained."""

    compute: Callable[[RunningStatistics], Float32Array]
    is_reconstructed: bool = False  # whether it is a target of the reconstruction loss
    # Equal in all columns of a variable, so only the first keeps it: copies would outweigh the
    # values. It is zeroed in place, so `compute` must return a new array.
    is_per_variable: bool = False


# A model stores the names of its channels, so a new entry does not affect stored models.
CHANNEL_DEFINITIONS = {
    "last": ChannelDefinition(lambda statistics: statistics.last_values),
    "recent": ChannelDefinition(lambda statistics: statistics.fast_ema),
    "extremity": ChannelDefinition(RunningStatistics.compute_extremity),
    "mean": ChannelDefinition(
        lambda statistics: statistics.cumulative_means, is_reconstructed=True
    ),
    "min": ChannelDefinition(RunningStatistics.compute_minimum),
    "max": ChannelDefinition(RunningStatistics.compute_maximum, is_reconstructed=True),
    "recency": ChannelDefinition(RunningStatistics.compute_recency, is_per_variable=True),
    "count": ChannelDefinition(
        RunningStatistics.compute_log_count, is_reconstructed=True, is_per_variable=True
    ),
    "trend": ChannelDefinition(RunningStatistics.compute_trend, is_reconstructed=True),
}
