"""The variables of a training cohort are listed, and their statistics are computed."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._features._array_types import (
    Float64Array,
    IndexArray,
    KeyArray,
    MaskArray,
    StringArray,
)
from sklearn_caat._features._classified_values import ClassifiedValues, ValueType
from sklearn_caat._features._codes import infer_exact_categories
from sklearn_caat._features._hashing import MIN_PATIENTS
from sklearn_caat._features._observations import EventBatch, EventRows
from sklearn_caat._features._scaling import Moments
from sklearn_caat._features._variable_mapping import (
    DERIVED_VARIABLES,
    KEY_OFFSETS,
    KeyOffset,
    VariableMapping,
)
from sklearn_caat._features._variable_table import (
    INFINITE_BOUNDS,
    VariableKind,
    VariableStatistics,
    VariableTable,
)
from sklearn_caat._io import infer_nullable_variables
from sklearn_caat._ragged import compute_offsets, count_distinct, split_into_chunks
from sklearn_caat._records import Layout, format_names
from sklearn_caat.cohort import Cohort

SCAN_CHUNK_ROWS = 2**22
_MIN_RANGE_PATIENTS = 10
_FAR_RANGE_MULTIPLE = 3
_QUANTILE_SAMPLE_SIZE = 2**13
_MIN_QUANTILE_VALUES = 50
_TAIL_QUANTILES = 0.02, 0.98


@dataclass(frozen=True)
class VariableListing:
    """What is known about each variable before any event is gathered."""

    keys: KeyArray
    kind: NDArray[np.int8]
    modality: StringArray
    unit: StringArray
    blank_is_event: MaskArray
    has_nullable_variables: bool


@dataclass(frozen=True)
class FitSubset:
    """The samples on which statistics are fitted, and their events."""

    sample_indices: IndexArray
    events: EventBatch
    patient_index: IndexArray  # per timestamp

    @property
    def patient_count(self) -> int:
        return int(self.patient_index.max(initial=0)) + 1

    @property
    def is_tiny(self) -> bool:
        """Whether there are too few patients to apply `MIN_PATIENTS` to names and units."""
        return self.patient_count < 2 * MIN_PATIENTS

    def count_patients(self, rows: EventRows, items: IndexArray, item_count: int) -> IndexArray:
        """Count the distinct patients of each item, given the item of each of the ``rows``."""
        return count_distinct(items, self.patient_index[rows.timestamp_index], item_count)


def has_event_layout(X: Cohort) -> bool:
    """Return whether the variable names of ``X`` were cell values rather than column names."""
    return X.schema.layout in (Layout.LONG, Layout.MEDS)


def list_training_variables(
    X: Cohort, values: ClassifiedValues, selected_modalities: Collection[str]
) -> VariableListing:
    """List every variable that has values, and then the derived variables that those need."""
    variables = values.variables
    observed_mask = values.counts > 0  # (variables, value types)
    has_blanks = observed_mask[:, ValueType.BLANK].copy()
    is_nullable = np.full(len(has_blanks), not has_event_layout(X))
    if has_blanks.any():
        event_variables = slice(len(X.variables.name))
        is_nullable[event_variables] = infer_nullable_variables(X.events, X.variables, X.schema)
    has_nulls = has_blanks & is_nullable
    has_nullable_variables = bool(has_nulls.any()) or not has_event_layout(X)
    always_has_value = ~has_blanks & ~(is_nullable & has_nullable_variables) & ~variables.static
    observed_mask[has_nulls, ValueType.BLANK] = False  # a null is no event

    input_kinds = _resolve_kinds(variables.kind, observed_mask)
    is_selected = np.isin(variables.modality, [*selected_modalities, "static"])
    input_kinds[~is_selected] = VariableKind.IGNORED

    # One row for the variables themselves, then one for each type of derived variable.
    is_required = [observed_mask.any(axis=1)]
    for offset in DERIVED_VARIABLES:
        is_required.append((observed_mask & (KEY_OFFSETS[input_kinds] == offset)).any(axis=1))
    derivation, source_indices = np.nonzero(is_required)
    offsets = np.array([KeyOffset.SELF, *DERIVED_VARIABLES], dtype=np.uint64)
    keys = values.keys[source_indices] + offsets[derivation]
    derived_kinds = [kind for _, kind in DERIVED_VARIABLES.values()]
    kinds = np.choose(derivation, [input_kinds[source_indices], *derived_kinds])
    duplicate_names = variables.name[source_indices[pd.Index(keys).duplicated()]]
    if len(duplicate_names):
        raise ValueError(f"{format_names(duplicate_names)} is in two modalities. Rename one.")
    has_values = ~np.isin(kinds, [VariableKind.IGNORED, VariableKind.CODE])
    return VariableListing(
        keys=keys,
        kind=kinds.astype(np.int8),
        modality=variables.modality[source_indices],
        unit=np.where(variables.kind == "numeric", variables.unit, "")[source_indices],
        blank_is_event=always_has_value[source_indices] & has_values,
        has_nullable_variables=has_nullable_variables,
    )


def _resolve_kinds(kind_names: StringArray, observed_mask: MaskArray) -> IndexArray:
    """Return each `VariableKind`. Truncation can remove the numbers or notes that decided it."""
    kinds = pd.Index([kind.name.lower() for kind in VariableKind]).get_indexer(kind_names)
    has_numbers = observed_mask[:, ValueType.NUMBER]
    has_numbers_with_text = observed_mask[:, ValueType.NUMBER_WITH_TEXT]
    has_text = observed_mask[:, ValueType.TEXT]
    has_defining_values = np.where(kinds == VariableKind.TEXT, has_text, has_numbers)
    kinds[~(has_defining_values | has_numbers_with_text)] = VariableKind.CATEGORICAL
    kinds[~(has_numbers | has_numbers_with_text | has_text)] = VariableKind.CODE
    return kinds


def build_variable_table(X: Cohort, listing: VariableListing, subset: FitSubset) -> VariableTable:
    rows = subset.events.rows
    categorical_rows = rows[(listing.kind == VariableKind.CATEGORICAL).take(rows.variable)]
    modality_indices, modality_names = pd.factorize(listing.modality, sort=True)
    return VariableTable(
        keys=listing.keys,
        kind=listing.kind,
        modality_indices=modality_indices,
        modality_names=modality_names.tolist(),
        case_sensitive=X.schema.case_sensitive,
        exact_names=True,
        exact_categories=infer_exact_categories(categorical_rows, X.strings, len(listing.keys)),
        blank_is_event=listing.blank_is_event,
    )


def compute_variable_statistics(
    variables: VariableTable, units: StringArray, mapping: VariableMapping, subset: FitSubset
) -> VariableStatistics:
    """Compute moments and extremes over the whole cohort, and the rest over ``subset``."""
    rows = subset.events.rows
    row_counts = mapping.values.row_counts
    if len(subset.sample_indices) == len(row_counts):
        batches = iter([rows])
    else:
        chunks = split_into_chunks(row_counts, SCAN_CHUNK_ROWS)
        batches = (mapping.gather_events(chunk).rows for chunk in chunks)
    numeric_batches = (variables.select_kinds(batch, VariableKind.NUMERIC) for batch in batches)
    moments = Moments.from_batches(
        ((batch.variable, batch.value) for batch in numeric_batches), len(variables)
    )
    patient_counts = subset.count_patients(rows, rows.variable, len(variables))
    return VariableStatistics(
        coverage=patient_counts / subset.patient_count,
        mean=moments.mean.astype(np.float32),
        std=moments.std.astype(np.float32),
        bounds=_compute_bounds(rows, moments, patient_counts),
        unit=np.where((patient_counts >= MIN_PATIENTS) | subset.is_tiny, units, ""),
    )


def _compute_bounds(rows: EventRows, moments: Moments, patient_counts: IndexArray) -> Float64Array:
    """Return `VariableStatistics.bounds`. Outliers must not extend a range to another unit's."""
    sample_size = min(len(rows), _QUANTILE_SAMPLE_SIZE)
    indices = np.random.default_rng(0).choice(len(rows), sample_size, replace=False)
    indices = indices[np.lexsort((rows.value[indices], rows.variable[indices]))]
    value_counts = np.bincount(rows.variable[indices], minlength=len(patient_counts))
    sorted_values = np.append(rows.value[indices], 0)  # the 0 pads variables without values
    low_quantile, high_quantile = (
        sorted_values[compute_offsets(value_counts) + (value_counts * level).astype(int)]
        for level in _TAIL_QUANTILES
    )
    has_quantiles = (value_counts > _MIN_QUANTILE_VALUES) & (high_quantile > low_quantile)
    quantile_range = np.where(has_quantiles, high_quantile - low_quantile, np.inf)
    low = np.fmax(moments.minimum, low_quantile - quantile_range)
    high = np.fmin(moments.maximum, high_quantile + quantile_range)

    has_range = (patient_counts >= _MIN_RANGE_PATIENTS) & (low <= high)
    far_margin = _FAR_RANGE_MULTIPLE * np.where(has_range, high - low, 0)
    bounds = [moments.minimum - far_margin, low, high, moments.maximum + far_margin]
    return np.where(has_range, bounds, INFINITE_BOUNDS[:, None]).T.copy()
