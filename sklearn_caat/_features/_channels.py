"""The encoder's inputs and pre-training targets at each step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from sklearn_caat._features._array_types import Float32Array, Float64Array, IndexArray
from sklearn_caat._features._binning import TimeBinner
from sklearn_caat._features._column_map import ColumnMap
from sklearn_caat._features._modalities import (
    group_columns_by_modality,
    has_many_variables,
    split_modalities,
)
from sklearn_caat._features._reader import ObservationReader
from sklearn_caat._features._running_statistics import (
    CHANNEL_DEFINITIONS,
    DecayRates,
    RunningStatistics,
)
from sklearn_caat._features._scaling import ColumnScaler
from sklearn_caat._features._step_table import StepTable
from sklearn_caat._features._steps import Steps, shift_steps
from sklearn_caat._features._variable_table import VariableKind
from sklearn_caat._features._vocabulary import TokenSteps
from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import compute_run_positions
from sklearn_caat._records import PrefixEnds

type Recipe = Literal["default", "paper"]

PAPER_MAX_STEPS = 200
PAPER_CHANNELS = ["last"]
DEFAULT_CHANNELS = list(CHANNEL_DEFINITIONS)
RECONSTRUCTED_CHANNELS = [
    name for name, definition in CHANNEL_DEFINITIONS.items() if definition.is_reconstructed
]
_TIME_ENCODING_FREQUENCIES = (1, 3)
_TARGET_SHIFTS = {"forecast": [1, 2], "reconstruct": [-1, 0]}  # in steps, by objective
_MAX_FIT_OBSERVATIONS = 2**20
_MAX_FIT_CELLS = 2**21


@dataclass
class StepArrays:
    """The network's inputs and targets for a chunk of samples, whose steps are concatenated."""

    lengths: IndexArray  # per sample
    time: Float64Array  # per step
    inputs: Float32Array  # (steps, channels, columns)
    context: Float32Array  # (steps, features): time encoding, token activity, static covariates
    targets: Float32Array  # (steps, horizons, columns); the first two horizons are single steps
    tokens: list[TokenSteps] = field(default_factory=list)  # per vocabulary
    prefix_ends: PrefixEnds = field(default_factory=PrefixEnds.make_empty)
    truncated_count: int = 0  # records that lost their earliest steps


@register_storable("channels")
@dataclass(frozen=True, eq=False, kw_only=True)
class Channels:
    """The columns and channels that the encoder reads, and the training records' time scale."""

    recipe: Recipe
    modalities: dict[str, IndexArray]  # the columns of each of the encoder's modalities
    static_columns: IndexArray
    names: list[str]  # keys of `CHANNEL_DEFINITIONS`
    frequency: Float64Array  # per column: the fraction of steps that observe it
    steps_per_row: float
    span: float  # the median duration of a record, in `TimeBinner.unit`
    horizons: list[float]  # over which means are forecast, in the same unit
    decay_rates: DecayRates = field(default_factory=DecayRates)
    time_encoding_frequencies: Sequence[int] = _TIME_ENCODING_FREQUENCIES

    @classmethod
    def fit(
        cls,
        reader: ObservationReader,
        sample_indices: IndexArray,
        binner: TimeBinner,
        scaler: ColumnScaler,
        recipe: Recipe,
    ) -> Self:
        """Fit on a subset of ``sample_indices`` whose dense table is small."""
        columns = reader.columns
        is_input = np.ones(len(columns.name), dtype=bool)
        if recipe == "default":  # codes are tokens; their columns only name the common ones
            is_code = columns.variables.kind[columns.variable_indices] == VariableKind.CODE
            is_input[np.flatnonzero(is_code)] = False
        modalities = group_columns_by_modality(columns, is_input)

        table, sample_indices = _build_fit_table(reader, sample_indices, binner, scaler)
        observed_mask = table.find_last_observations() >= 0
        durations = table.steps.elapsed[np.cumsum(table.steps.lengths) - 1]
        span = float(np.median(durations[durations > 0])) if durations.any() else 1.0
        if recipe == "default" and has_many_variables(modalities, columns.compute_group_ids()):
            statistics = RunningStatistics(table, span, DecayRates())
            log_counts = statistics.compute_log_count()
            modalities = split_modalities(
                modalities, statistics.cumulative_means, log_counts, observed_mask
            )
        return cls(
            recipe=recipe,
            modalities=modalities,
            static_columns=np.flatnonzero(columns.static & is_input),
            names=PAPER_CHANNELS if recipe == "paper" else DEFAULT_CHANNELS,
            frequency=observed_mask.mean(axis=0),
            steps_per_row=float(table.shape[0] / reader.values.row_counts[sample_indices].sum()),
            span=span,
            horizons=[span / 2],
        )

    @property
    def timed_columns(self) -> IndexArray:
        """The time-varying columns, in the encoder's order."""
        return np.concatenate(list(self.modalities.values()))

    def get_column_group_indices(self, columns: ColumnMap) -> IndexArray:
        """For each of `timed_columns`, return the position of the first of the same variable."""
        group_ids = columns.compute_group_ids()[self.timed_columns]
        _, first_indices, inverse = np.unique(group_ids, return_index=True, return_inverse=True)
        return first_indices[inverse]

    def get_modality_index(self, columns: ColumnMap, token_modality: str) -> int:
        """Return the encoder modality that reads a vocabulary. The first reads static tokens."""
        count_column = columns.find_columns("terms", token_modality)
        return int(np.argmax([count_column in members for members in self.modalities.values()]))

    def build_step_arrays(self, table: StepTable, columns: ColumnMap, objective: str) -> StepArrays:
        """Compute inputs and, unless ``objective`` is empty, targets.

        The columns of ``table`` must be `timed_columns` followed by `static_columns`.
        """
        shifts = _TARGET_SHIFTS.get(objective, [])
        timed_count = len(self.timed_columns)
        if self.recipe == "paper":
            return _build_paper_arrays(table, timed_count, shifts)
        steps = table.steps
        statistics = RunningStatistics(table, self.span, self.decay_rates)
        inputs = self._compute_inputs(statistics, self.get_column_group_indices(columns))
        scaled_time = statistics.compute_scaled_time()
        tokens = [
            columns.vocabularies[modality].build_token_steps(step_index, keys, steps, scaled_time)
            for modality, (step_index, keys) in table.tokens.items()
        ]
        context = np.hstack(
            [
                *_encode_time(steps, self.time_encoding_frequencies),
                *map(statistics.compute_token_activity, tokens),
                statistics.last_values[:, timed_count:],
                statistics.observed_indicator[:, timed_count:],
            ]
        )
        means = [statistics.compute_shifted_means(shift) for shift in shifts]
        if objective == "forecast":
            means += [statistics.compute_horizon_means(horizon) for horizon in self.horizons]
        targets = _stack_targets(means, len(inputs), timed_count)
        return StepArrays(
            steps.lengths, steps.time, inputs, context, targets, tokens, steps.prefix_ends
        )

    def _compute_inputs(
        self, statistics: RunningStatistics, column_group_indices: IndexArray
    ) -> Float32Array:
        """Return the ``(steps, channels, timed columns)`` inputs."""
        timed_count = len(column_group_indices)
        repeated_columns = np.flatnonzero(column_group_indices != np.arange(timed_count))
        channels = []
        for name in self.names:
            definition = CHANNEL_DEFINITIONS[name]
            channel = definition.compute(statistics)
            if definition.is_per_variable:
                channel[:, repeated_columns] = 0
            channels.append(channel[:, :timed_count])
        return np.stack(channels, axis=1)


def _build_fit_table(
    reader: ObservationReader, sample_indices: IndexArray, binner: TimeBinner, scaler: ColumnScaler
) -> tuple[StepTable, IndexArray]:
    """Subsample to a bounded number of observations and cells. Return the table and its samples."""
    X = reader.values.X
    if X.subjects.has_duplicates:  # or a stride could select a single prediction time
        sample_indices = np.random.default_rng(0).permutation(sample_indices)
    chunk_count = len(reader.split_samples(_MAX_FIT_OBSERVATIONS))
    sample_indices = sample_indices[:: math.ceil(chunk_count * len(sample_indices) / len(X))]
    table = StepTable(reader.read_observations(sample_indices), binner, scaler)
    stride = math.ceil(table.shape[0] * table.shape[1] / _MAX_FIT_CELLS)
    if stride > 1:
        sample_indices = sample_indices[::stride]
        table = StepTable(reader.read_observations(sample_indices), binner, scaler)
    return table, sample_indices


def _encode_time(steps: Steps, frequencies: Sequence[int]) -> list[Float32Array]:
    """Return the log elapsed time and log time delta of each step, then sinusoids of both."""
    times = np.column_stack([steps.elapsed, steps.compute_time_deltas()])
    log_times = np.log1p(times, dtype=np.float32)
    features = [log_times / 2]
    for frequency in frequencies:
        phases = frequency * log_times
        features += [np.sin(phases), np.cos(phases)]
    return features


def get_reconstructed_context_indices(context_width: int, static_count: int) -> list[int]:
    """Return all context features except the sinusoids and the static covariates' indicators."""
    time_encoding_width = 2 + 4 * len(_TIME_ENCODING_FREQUENCIES)
    return [0, 1, *range(time_encoding_width, context_width - static_count)]


def _stack_targets(horizons: list[Float32Array], step_count: int, timed_count: int) -> Float32Array:
    """Stack the timed columns of zero or more horizons into ``(steps, horizons, columns)``."""
    targets = np.empty((step_count, len(horizons), timed_count), dtype=np.float32)
    for index, values in enumerate(horizons):
        targets[:, index] = values[:, :timed_count]
    return targets


def _build_paper_arrays(table: StepTable, timed_count: int, shifts: list[int]) -> StepArrays:
    """Forward-fill the latest `PAPER_MAX_STEPS` steps of each sample, as the paper does."""
    full_lengths = table.steps.lengths
    lengths = np.minimum(full_lengths, PAPER_MAX_STEPS)
    dropped_counts = full_lengths - lengths
    retained_mask = compute_run_positions(full_lengths) >= np.repeat(dropped_counts, full_lengths)
    values, static_values = np.split(table.forward_fill()[retained_mask], [timed_count], axis=1)
    shifted = [shift_steps(values, lengths, shift, fill_value=np.nan) for shift in shifts]
    return StepArrays(
        lengths=lengths,
        time=table.steps.time[retained_mask],
        inputs=values[:, None],
        context=static_values,
        targets=_stack_targets(shifted, len(values), timed_count),
        truncated_count=int(np.count_nonzero(dropped_counts)),
    )
