"""The interface of this package: a fitted `Preprocessor`, and a cohort that it was applied to.

A chunk of samples passes through four forms. Each model stops at the one that it needs.

1. `EventBatch`: events, by fitted variable (`_variable_mapping`).
2. `SparseObservations`: values, by feature column (`_reader`).
3. `StepTable`: scaled values, by step (`_binning`, `_scaling`).
4. `StepArrays`: the encoder's inputs and targets (`_channels`).
"""

import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sklearn_caat._features._array_types import (
    Float64Array,
    FloatArray,
    IndexArray,
    MaskArray,
    StringArray,
)
from sklearn_caat._features._binning import Step, TimeBinner
from sklearn_caat._features._channels import Channels, Recipe, StepArrays
from sklearn_caat._features._checks import check_cohort
from sklearn_caat._features._classified_values import ClassifiedValues, ValueType
from sklearn_caat._features._column_fitting import fit_column_map
from sklearn_caat._features._column_map import ColumnMap
from sklearn_caat._features._notes import TextEncoder
from sklearn_caat._features._observations import EventBatch, SparseObservations
from sklearn_caat._features._prefixes import PrefixGroups, select_longest_prefixes
from sklearn_caat._features._profile import InputProfile
from sklearn_caat._features._reader import ObservationReader
from sklearn_caat._features._scaling import ColumnScaler, Scaling
from sklearn_caat._features._step_table import StepTable
from sklearn_caat._features._variable_fitting import FitSubset
from sklearn_caat._features._variable_mapping import VariableMapping
from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import split_into_chunks
from sklearn_caat._records import Events, Schema, Variables
from sklearn_caat.cohort import Cohort

_DEFAULT_MAX_COLUMNS = 128
_DEFAULT_CHUNK_SIZE = 2**18
_SCALER_CHUNK_ROWS = 2**17


@register_storable("input")
@dataclass(frozen=True, eq=False)
class Preprocessor:
    """Everything that a model has learned about reading records.

    Each ``fit_for_*`` method fits on one random subset of the records, and returns the training
    cohort, with each record once, preprocessed by the result.
    """

    schema: Schema
    columns: ColumnMap
    binner: TimeBinner | None = None  # None after `fit_for_table`
    scaler: ColumnScaler | None = None  # likewise
    encoder_channels: Channels | None = None  # set only by `fit_for_encoder`

    @classmethod
    def fit_for_table(
        cls,
        X: Cohort,
        *,
        modalities: str | Iterable[str] | None = None,
        text_encoder: TextEncoder | None = None,
        max_columns: int = _DEFAULT_MAX_COLUMNS,
    ) -> "PreprocessedCohort":
        """Fit only the columns, for a model that reads unscaled observations."""
        records = select_longest_prefixes(X)
        reader, _ = fit_column_map(records, modalities, text_encoder, max_columns, use_tokens=False)
        preprocessor = cls(X.schema.remove_variable_names(), reader.columns)
        return PreprocessedCohort(preprocessor, reader)

    @classmethod
    def fit_for_steps(
        cls,
        X: Cohort,
        *,
        scaling: Scaling,
        step: Step = None,
        modalities: str | Iterable[str] | None = None,
        text_encoder: TextEncoder | None = None,
        max_columns: int = _DEFAULT_MAX_COLUMNS,
    ) -> "PreprocessedCohort":
        """Fit the columns, the steps and the scales, for a model that reads a `StepTable`."""
        records = select_longest_prefixes(X)
        reader, subset = fit_column_map(
            records, modalities, text_encoder, max_columns, use_tokens=False
        )
        binner, scaler = _fit_binner_and_scaler(reader, subset, step, scaling)
        preprocessor = cls(X.schema.remove_variable_names(), reader.columns, binner, scaler)
        return PreprocessedCohort(preprocessor, reader)

    @classmethod
    def fit_for_encoder(
        cls,
        X: Cohort,
        *,
        recipe: Recipe,
        step: Step = None,
        modalities: str | Iterable[str] | None = None,
        text_encoder: TextEncoder | None = None,
        max_columns: int = _DEFAULT_MAX_COLUMNS,
    ) -> "PreprocessedCohort":
        """Fit the channels as well, for the CAAT encoder of this ``recipe``."""
        records = select_longest_prefixes(X)
        reader, subset = fit_column_map(
            records, modalities, text_encoder, max_columns, use_tokens=recipe == "default"
        )
        scaling: Scaling = "z" if recipe == "paper" else "rank"
        binner, scaler = _fit_binner_and_scaler(reader, subset, step, scaling)
        channels = Channels.fit(reader, subset.sample_indices, binner, scaler, recipe)
        schema = X.schema.remove_variable_names()
        return PreprocessedCohort(cls(schema, reader.columns, binner, scaler, channels), reader)

    @property
    def channels(self) -> Channels:
        return _require_fitted(self.encoder_channels, "fit_for_encoder")

    @property
    def bin_width(self) -> float | None:
        """The width of a step on the time axis; None unless timestamps are binned."""
        return self.binner.unit if self.binner is not None and self.binner.is_binned else None

    def transform(self, X: Cohort, *, check: bool = True) -> "PreprocessedCohort":
        """Apply the preprocessing to ``X``, after checking it against the training cohort.

        ``check=False`` is for inspection: it raises and warns of nothing, and encodes no note
        unless observations are read.
        """
        if check:
            return apply_preprocessors([self], X)[0]
        return PreprocessedCohort(self, _map_variables(self, X))

    def invert_scaling(self, scores: FloatArray, column_indices: IndexArray) -> Float64Array:
        """Convert ``(rows, columns)`` of scaled values to their original units."""
        scaler = _require_fitted(self.scaler, "fit_for_steps")
        return scaler.inverse_transform(scores, column_indices)


class PreprocessedCohort:
    """A cohort and a `Preprocessor`. Features are computed on demand, for any chunk of samples.

    ``source`` is the cohort's reader, or a mapping from which one is built on first use.
    """

    def __init__(
        self, preprocessor: Preprocessor, source: ObservationReader | VariableMapping
    ) -> None:
        self.preprocessor = preprocessor
        self._reader = source if isinstance(source, ObservationReader) else None
        self._mapping = source.mapping if isinstance(source, ObservationReader) else source

    def _get_reader(self) -> ObservationReader:
        if self._reader is None:
            self._reader = ObservationReader(self.columns, self._mapping)
        return self._reader

    @property
    def X(self) -> Cohort:
        return self._mapping.values.X

    @property
    def columns(self) -> ColumnMap:
        return self.preprocessor.columns

    @property
    def channels(self) -> Channels:
        return self.preprocessor.channels

    @property
    def row_counts(self) -> IndexArray:
        """The number of input rows of each sample."""
        return self._mapping.values.row_counts

    @property
    def prefix_groups(self) -> PrefixGroups | None:
        """The samples by record; None unless two are prefixes of one record."""
        return self._mapping.values.prefix_groups

    @property
    def strings(self) -> StringArray:
        """The table that an event's ``string_index`` refers to."""
        return self._mapping.values.strings

    # Selecting and splitting samples.

    def take(self, sample_indices: IndexArray) -> Self:
        """Select samples, without checking them or encoding their notes again."""
        return type(self)(self.preprocessor, self._get_reader().take(sample_indices))

    def expand_to_samples(self, X: Cohort) -> Self:
        """Switch from each record once to ``X``, all the samples that are prefixes of them."""
        if len(X) == len(self.X):
            return self
        mapping = _map_variables(self.preprocessor, X)
        reader = ObservationReader(self.columns, mapping, self._get_reader().encoded_notes)
        return type(self)(self.preprocessor, reader)

    def split_samples(self, max_size: int = _DEFAULT_CHUNK_SIZE) -> list[IndexArray]:
        """Split the samples into chunks of about ``max_size`` observations or step table cells."""
        return self._get_reader().split_samples(max_size, self._estimate_cells_per_row())

    def split_prefix_groups(self, max_size: int = _DEFAULT_CHUNK_SIZE) -> list[PrefixGroups]:
        """Split likewise, by whole records. Return [] unless prefixes can share their record."""
        channels = self.preprocessor.encoder_channels
        if channels is not None and channels.recipe == "paper":  # its attention is not causal
            return []
        return self._get_reader().split_prefix_groups(max_size, self._estimate_cells_per_row())

    def _estimate_cells_per_row(self) -> float:
        channels = self.preprocessor.encoder_channels
        return 1 if channels is None else channels.steps_per_row * len(channels.frequency)

    # The four forms of a chunk.

    def gather_events(self, sample_indices: IndexArray) -> EventBatch:
        """Return the events of some samples, by fitted variable."""
        return self._mapping.gather_events(sample_indices)

    def read_observations(
        self, sample_indices: IndexArray, events: EventBatch | None = None
    ) -> SparseObservations:
        """Return unscaled feature values. Pass their ``events`` if already gathered."""
        return self._get_reader().read_observations(sample_indices, events)

    def build_step_table(
        self, samples: IndexArray | PrefixGroups, column_order: IndexArray | None = None
    ) -> StepTable:
        """Scale the samples' observations and assign them to steps."""
        binner = _require_fitted(self.preprocessor.binner, "fit_for_steps")
        scaler = _require_fitted(self.preprocessor.scaler, "fit_for_steps")
        if isinstance(samples, PrefixGroups):
            observations = self.read_observations(samples.longest_indices)
            return StepTable(observations, binner, scaler, column_order, prefix_groups=samples)
        return StepTable(self.read_observations(samples), binner, scaler, column_order)

    def build_step_arrays(
        self, samples: IndexArray | PrefixGroups, objective: str = ""
    ) -> StepArrays:
        """Compute the encoder's inputs and, unless ``objective`` is empty, its targets."""
        channels = self.channels
        column_order = np.append(channels.timed_columns, channels.static_columns)
        table = self.build_step_table(samples, column_order)
        return channels.build_step_arrays(table, self.columns, objective)

    # Inspection.

    @property
    def input_variables(self) -> Variables:
        """The cohort's variables, followed by the features of its narrow blocks."""
        return self._mapping.values.variables

    @property
    def unknown_variable_mask(self) -> MaskArray:
        """Whether each of `input_variables` matches no fitted variable."""
        return self._mapping.fitted_indices < 0

    @property
    def projected_modalities(self) -> Collection[str]:
        """The wide blocks that the model reads."""
        return self._mapping.projected_modalities

    def get_variable_names(self) -> StringArray:
        """Return the cohort's name for each fitted variable, or None if it has no such variable."""
        return self._mapping.get_variable_names()

    def find_read_events(self, events: Events) -> MaskArray:
        """Mark the rows of the cohort's ``events`` that the model reads."""
        flat_index = self._mapping.values.classify_events(events).flat_index
        return self._mapping.target_indices.take(flat_index) >= 0

    def find_read_features(self) -> dict[str, MaskArray]:
        """Mark the features of each narrow block that the model reads."""
        return {
            modality: self._mapping.target_indices[features, ValueType.NUMBER] >= 0
            for modality, features in self._mapping.values.block_slices.items()
        }

    def compute_profile(
        self, sample_indices: IndexArray | None = None, reference: InputProfile | None = None
    ) -> InputProfile:
        """Profile some samples, by default a random subset, for comparison with ``reference``."""
        return InputProfile.fit(self.columns, self._mapping, sample_indices, reference)

    def get_fingerprint(self) -> object:
        """Return a small picklable value that differs between training cohorts."""
        return self.preprocessor.scaler, self.channels.frequency, self.row_counts


def apply_preprocessors(
    preprocessors: Sequence[Preprocessor], X: Cohort
) -> list[PreprocessedCohort]:
    """Transform ``X`` with each of one model's ``preprocessors``, and emit each warning once."""
    results = []
    messages: list[str] = []
    for preprocessor in preprocessors:
        mapping = _map_variables(preprocessor, X)
        messages += check_cohort(preprocessor.columns, mapping)
        reader = ObservationReader(preprocessor.columns, mapping)
        results.append(PreprocessedCohort(preprocessor, reader))
    for message in dict.fromkeys(messages):
        warnings.warn(message, stacklevel=2)
    return results


def _map_variables(preprocessor: Preprocessor, X: Cohort) -> VariableMapping:
    """Map the variables of ``X`` to the fitted ones."""
    projections = preprocessor.columns.projections
    variables = preprocessor.columns.variables
    values = ClassifiedValues(X, preprocessor.schema, wide_modalities=projections)
    if not variables.exact_names:
        is_present = values.counts.any(axis=1)
        names = values.variables.name[is_present]
        values.keys[is_present] = variables.compute_keys(names, values.variables.static[is_present])
    projected_modalities = [name for name in X.blocks if projections.get(name) is not None]
    mapping = VariableMapping.from_keys(
        values, variables.keys, variables.kind, projected_modalities
    )
    if variables.blank_is_event is None:
        return mapping
    return mapping.enable_blank_events(variables.blank_is_event)


def _fit_binner_and_scaler(
    reader: ObservationReader, subset: FitSubset, step: Step, scaling: Scaling
) -> tuple[TimeBinner, ColumnScaler]:
    values = reader.values
    binner = TimeBinner.fit(subset.events.sample_index, subset.events.time, step, values.X.clock)
    chunks = split_into_chunks(values.row_counts[subset.sample_indices], _SCALER_CHUNK_ROWS)
    batches = (reader.read_observations(subset.sample_indices[chunk]) for chunk in chunks)
    return binner, ColumnScaler.fit(batches, reader.columns, scaling)


def _require_fitted[T](part: T | None, method_name: str) -> T:
    if part is None:
        raise RuntimeError(f"This requires a preprocessor from Preprocessor.{method_name}.")
    return part
