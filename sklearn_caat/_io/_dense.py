"""Dense modalities: numeric matrices with a row per step, from arrays or very wide tables."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._io._value_statistics import MIN_LARGE_NUMBER
from sklearn_caat._parsing import (
    RawValues,
    get_missing_numbers,
    infer_decimal_mark,
    is_packed_date,
    parse_numbers,
    raise_date_variable_error,
    strip_strings,
)
from sklearn_caat._records import (
    TEXT_DTYPE,
    DenseSequences,
    Layout,
    Schema,
    append_sentinels,
    format_names,
    normalize_name,
    to_list,
)

# A numeric modality with more columns stays dense: as events it would take six times the memory.
MAX_EVENT_COLUMNS = 2_000
NUMERIC_DTYPE_KINDS = "biuf"
_MAX_CHUNK_CELLS = 2**23  # converted to float32 at a time
# How many leading rows are inspected for long codes and for dates.
_CODE_CHECK_ROWS = 1000
_DATE_CHECK_ROWS = 200


def make_feature_names(modality: Hashable, feature_count: int) -> NDArray[np.object_]:
    """Return the default names of an array's features: ``vitals_0``, ``vitals_1``, ..."""
    return np.array([f"{modality}_{index}" for index in range(feature_count)], dtype=object)


def make_feature_table(rows: np.ndarray, modality: Hashable) -> pd.DataFrame:
    """Wrap a ``(steps, features)`` array in a table with default names, without copying."""
    return pd.DataFrame(rows, columns=make_feature_names(modality, rows.shape[1]), copy=False)


def select_dense_modalities(table: pd.DataFrame, schema: Schema) -> dict[str, pd.DataFrame]:
    """Return the numeric columns of each modality that has over `MAX_EVENT_COLUMNS` of them."""
    table = table.loc[:, ~table.columns.isin([*schema.text, *schema.categorical])]
    numbers = table.select_dtypes(["number", "bool"], exclude="timedelta")
    text = table.loc[:, [dtype == TEXT_DTYPE for dtype in table.dtypes]]
    if text.size:
        numbers = pd.concat([numbers, _parse_numeric_text_columns(text, schema)], axis=1)
    # Columns of large numbers may be dates or codes, which only type inference on events detects.
    is_large = numbers.iloc[:_CODE_CHECK_ROWS].min() >= MIN_LARGE_NUMBER
    candidates = numbers.columns[~is_large.to_numpy(bool, na_value=False)]

    members = {str(modality): to_list(names) for modality, names in schema.modalities.items()}
    assigned_columns = [name for names in members.values() for name in names]
    members.setdefault("numeric", candidates.difference(assigned_columns))
    tables = {}
    for modality, names in members.items():
        columns = candidates[candidates.isin(names)]
        if len(columns) > MAX_EVENT_COLUMNS:
            sorted_columns = columns[np.argsort(columns.map(normalize_name))]
            tables[modality] = numbers[sorted_columns]
    return tables


def _parse_numeric_text_columns(text: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Parse the text columns whose cells are all numbers or missing, and omit the others."""
    raw_values = stack_text_columns([column for _, column in text.items()])
    decimal_mark = infer_decimal_mark(raw_values.collect_number_strings(schema), schema)
    values, tokens, strings = raw_values.read(schema, decimal_mark)
    is_non_numeric = append_sentinels(np.isnan(parse_numbers(strip_strings(strings))), False, False)
    is_numeric_column = np.bincount(raw_values.variable, weights=is_non_numeric[tokens]) == 0
    matrix = values.reshape(-1, len(text))[is_numeric_column].T
    return pd.DataFrame(matrix, index=text.index, columns=text.columns[is_numeric_column])


def stack_text_columns(columns: list[pd.Series], is_static: bool = False) -> RawValues:
    """Concatenate text columns so that one call parses them all; there may be 100,000."""
    shape = (len(columns), len(columns[0]))
    column_indices, row_indices = np.indices(shape, dtype=np.int32).reshape(2, -1)
    names = [column.name for column in columns]
    stacked = pd.concat(columns, ignore_index=True)
    return RawValues.from_column(stacked, row_indices, column_indices, names, static=is_static)


def make_dense_sequences(
    table: pd.DataFrame,
    sample_indices: NDArray[np.integer],
    times: NDArray[np.floating],
    sample_count: int,
    modality: str,
    schema: Schema | None = None,
) -> DenseSequences:
    """Sort the rows of ``table`` by sample and time into a float32 block.

    Rows with sample index -1 or without any value are dropped. Without ``schema``, the table is a
    bare array, which is not checked for dates.
    """
    schema = schema or Schema(layout=Layout.BARE)
    table = _require_numeric_columns(table)
    if schema.layout != Layout.BARE:
        _check_no_packed_dates(table, schema)
    row_indices = np.lexsort((times, sample_indices))
    row_indices = row_indices[sample_indices[row_indices] >= 0]
    values, row_indices = _copy_non_empty_rows(table, row_indices, modality, schema)
    row_times = times[row_indices]
    untimed_count = np.count_nonzero(np.isnan(row_times))
    if untimed_count:
        raise ValueError(
            f"The time is empty at {untimed_count} step(s) of {modality!r} with values."
        )
    lengths = np.bincount(sample_indices[row_indices], minlength=sample_count)
    names = table.columns.astype(TEXT_DTYPE).to_numpy(dtype=object)
    return DenseSequences.from_lengths(lengths, row_times, values, names)


def _require_numeric_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` with object columns converted to numbers, or raise."""
    if all(dtype.kind in NUMERIC_DTYPE_KINDS for dtype in set(table.dtypes)):
        return table
    table = table.infer_objects()
    invalid_names = [
        name for name, dtype in table.dtypes.items() if dtype.kind not in NUMERIC_DTYPE_KINDS
    ]
    if invalid_names:
        raise ValueError(
            f"{format_names(invalid_names)} holds dates or words. Convert it or leave it out."
        )
    return table


def _check_no_packed_dates(table: pd.DataFrame, schema: Schema) -> None:
    """Raise if a column that is not in numeric= holds dates written as numbers, like 20240131."""
    head = table[:_DATE_CHECK_ROWS].to_numpy(dtype=float, na_value=np.nan)
    large_number_counts = (head > MIN_LARGE_NUMBER).sum(axis=0)
    is_date = is_packed_date(head).sum(axis=0) > np.maximum(2, large_number_counts / 2)
    is_date &= ~schema.match_names(table.columns, schema.numeric)
    if is_date.any():
        raise_date_variable_error(table.columns[is_date])


def _copy_non_empty_rows(
    table: pd.DataFrame, row_indices: NDArray[np.integer], modality: str, schema: Schema
) -> tuple[NDArray[np.float32], NDArray[np.integer]]:
    """Return the values and the indices of the rows that have a value. Chunks bound the memory."""
    missing_numbers = get_missing_numbers(schema.missing)
    values = np.empty((len(row_indices), table.shape[1]), dtype=np.float32)
    copied_indices = np.empty_like(row_indices)
    row_count = 0
    for chunk_indices in np.array_split(row_indices, max(1, values.size // _MAX_CHUNK_CELLS)):
        chunk = table.take(chunk_indices).to_numpy(dtype=np.float32, na_value=np.nan)
        if len(missing_numbers):
            chunk = np.where(np.isin(chunk, missing_numbers), np.float32(np.nan), chunk)
        if np.isinf(chunk).any():
            raise ValueError(
                f"Modality {modality!r} holds infinite values. Replace them with NaN, which is "
                "read as missing."
            )
        has_value = ~np.isnan(chunk).all(axis=1)
        destination = slice(row_count, row_count + int(has_value.sum()))
        values[destination] = chunk[has_value]
        copied_indices[destination] = chunk_indices[has_value]
        row_count = destination.stop
    return values[:row_count], copied_indices[:row_count]
