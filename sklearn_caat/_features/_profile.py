"""The distribution of a cohort's inputs, to describe a model and to detect drift."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from sklearn_caat._features._array_types import Float32Array, Float64Array, IndexArray, StringArray
from sklearn_caat._features._column_map import ColumnMap
from sklearn_caat._features._observations import EventBatch, EventRows
from sklearn_caat._features._variable_mapping import DERIVED_VARIABLES, VariableMapping
from sklearn_caat._features._variable_table import VariableKind
from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import compute_offsets, count_distinct, draw_sample_indices
from sklearn_caat._records import disambiguate_names

_QUANTILE_LEVELS = np.linspace(0.05, 0.95, 19)
_MAX_PROFILE_ROWS = 2**21
_MAX_PROFILE_SAMPLES = 1000  # enough to estimate fractions within a few percentage points


@register_storable("profile")
@dataclass
class InputProfile:
    """The coverage of each variable, and the distribution of each column.

    A sample contributes its mean to a column, since its observations are not independent.
    """

    sample_count: int
    patient_count: int
    # One entry per variable: the fraction of samples with it, and with an unknown category.
    coverage: Float64Array
    unknown_fraction: Float64Array
    # One entry per column; 0 or NaN unless it is a number or a level.
    column_sample_counts: IndexArray
    quantiles: Float32Array  # (columns, levels); the middle one is the median
    cdf: Float32Array  # (columns, 2, levels): the fractions below, and up to, each quantile

    @classmethod
    def fit(
        cls,
        columns: ColumnMap,
        mapping: VariableMapping,
        sample_indices: IndexArray | None = None,
        reference: Self | None = None,
    ) -> Self:
        """Profile some samples. `cdf` is evaluated at the quantiles of ``reference``, if any."""
        values = mapping.values
        if sample_indices is None:
            sample_indices = draw_sample_indices(
                values.row_counts, _MAX_PROFILE_ROWS, _MAX_PROFILE_SAMPLES
            )
        sample_count = len(sample_indices)
        events = mapping.gather_events(sample_indices)

        def compute_coverage(rows: EventRows) -> Float64Array:
            sample_index = events.sample_index[rows.timestamp_index]
            return (
                count_distinct(rows.variable, sample_index, len(columns.variables)) / sample_count
            )

        column_count = len(columns.name)
        column_sample_counts = np.zeros(column_count, dtype=np.int64)
        quantiles = np.full((column_count, len(_QUANTILE_LEVELS)), np.nan, dtype=np.float32)
        cdf = np.full((column_count, 2, len(_QUANTILE_LEVELS)), np.nan, dtype=np.float32)
        for column, means in _compute_sorted_means(columns, events, values.strings).items():
            column_sample_counts[column] = len(means)
            quantiles[column] = np.quantile(means, _QUANTILE_LEVELS)
            thresholds = (quantiles if reference is None else reference.quantiles)[column]
            cdf[column, 0] = means.searchsorted(thresholds, "left")
            cdf[column, 1] = means.searchsorted(thresholds, "right")
            cdf[column] /= len(means)
        unknown_rows = columns.select_unknown_categories(events.rows, values.strings)
        return cls(
            sample_count=sample_count,
            patient_count=len(pd.unique(values.X.groups[sample_indices])),
            coverage=compute_coverage(events.rows),
            unknown_fraction=compute_coverage(unknown_rows),
            column_sample_counts=column_sample_counts,
            quantiles=quantiles,
            cdf=cdf,
        )

    def describe(self, columns: ColumnMap) -> pd.DataFrame:
        """Tabulate the variables, in decreasing order of coverage."""
        variables = columns.variables
        names = pd.Series(columns.get_variable_names(), dtype=object)
        names = names.fillna(pd.Series(variables.keys).map("#{:016x}".format))
        low, median, high = self._get_typical_values(columns).T
        table = pd.DataFrame(
            {
                "name": names,
                "kind": [VariableKind(kind).name.lower() for kind in variables.kind],
                "modality": variables.modality,
                "unit": columns.statistics.unit,
                "coverage": columns.statistics.coverage,
                "low": low,
                "median": median,
                "high": high,
                "categories": _format_categories(columns, names),
            }
        )
        derived_keys = variables.keys[:, None] + np.array(list(DERIVED_VARIABLES), dtype=np.uint64)
        is_derived = np.isin(variables.keys, derived_keys)
        table = table[(variables.kind != VariableKind.IGNORED) & ~is_derived]
        wide_names = [name for name, projection in columns.projections.items() if projection]
        if wide_names:
            blocks = pd.DataFrame({"name": wide_names, "kind": "array", "modality": wide_names})
            table = pd.concat([table, blocks])
        table.index = disambiguate_names(table.pop("name").to_numpy(), table["modality"].to_numpy())
        return table.sort_values("coverage", ascending=False, kind="stable")

    def _get_typical_values(self, columns: ColumnMap) -> Float64Array:
        """Return each variable's 5th, 50th and 95th percentile; NaN unless it has a number."""
        has_number = (columns.variables.kind == VariableKind.NUMERIC) & (columns.column_counts > 0)
        quantiles = self.quantiles[compute_offsets(columns.column_counts)[has_number]]
        typical_values = np.full((len(columns.variables), 3), np.nan)
        typical_values[has_number] = quantiles[:, [0, len(_QUANTILE_LEVELS) // 2, -1]]
        return typical_values


def _format_categories(columns: ColumnMap, variable_names: pd.Series) -> list[str]:
    """Return each variable's common categories, separated by commas."""
    variable_indices = columns.variable_indices
    level_names = pd.Series(columns.name[: len(variable_indices)]).groupby(variable_indices)
    has_levels = (columns.variables.kind == VariableKind.CATEGORICAL) & (columns.column_counts > 0)
    categories = [""] * len(columns.variables)
    for index in np.flatnonzero(has_levels):
        labels = level_names.get_group(index).str.removeprefix(f"{variable_names[index]}=")
        categories[index] = ", ".join(labels)
    return categories


def _compute_sorted_means(
    columns: ColumnMap, events: EventBatch, strings: StringArray
) -> dict[int, Float32Array]:
    """Return, by number or level column, the sorted means of the samples that have it."""
    parts = [columns.encode_numbers(events.rows), *columns.encode_levels(events.rows, strings)]
    timestamp_index, column, value = map(np.concatenate, zip(*parts, strict=True))
    sample_count = events.sample_index.max(initial=0) + 1
    shape = len(columns.variable_indices), sample_count
    cell_count = shape[0] * shape[1]
    cell_index = column * sample_count + events.sample_index.take(timestamp_index)
    sums = np.bincount(cell_index, value.astype(np.float32), minlength=cell_count).reshape(shape)
    counts = np.bincount(cell_index, minlength=cell_count).reshape(shape)
    sorted_means = {}
    for index, is_observed in enumerate(counts > 0):
        if is_observed.any():
            means = sums[index, is_observed] / counts[index, is_observed]
            sorted_means[index] = np.sort(means.astype(np.float32))
    return sorted_means
