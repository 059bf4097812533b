"""Conversion of pandas, Polars and Arrow tables to DataFrames with uniform dtypes."""

from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

# The "str" dtype of pandas 3. In pandas 2 that name means object, and converts NaN to "nan".
TEXT_DTYPE = pd.StringDtype("pyarrow", na_value=np.nan)


def is_table(item: object) -> bool:
    """Return whether ``item`` is a table that implements the Arrow stream interface."""
    return hasattr(item, "columns") and hasattr(item, "__arrow_c_stream__")


def to_dataframe(table: object) -> pd.DataFrame:
    """Convert a pandas, Polars or Arrow table, and normalise its text, bytes and decimals."""
    frame: pd.DataFrame
    if isinstance(table, pd.DataFrame):
        frame = table
    elif is_table(table):
        frame = _convert_arrow_table(pa.table(table))
    else:
        raise TypeError(
            f"The table must be a pandas, Polars or Arrow table, not {type(table).__name__}. "
            "For a file use Cohort.read, and for arrays Cohort.from_arrays."
        )
    if frame.columns.nlevels > 1:
        raise ValueError(
            f"The table's columns are a MultiIndex of {frame.columns.nlevels} levels. Flatten "
            "them first: table.columns = ['_'.join(map(str, name)).strip('_') for name in table]."
        )
    frame = frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind in "OS" and dtype != TEXT_DTYPE:
            frame.isetitem(index, _normalize_column(frame.iloc[:, index]))
    return frame


def _convert_arrow_table(table: pa.Table) -> pd.DataFrame:
    for index, column_field in enumerate(table.schema):
        if pa.types.is_decimal(column_field.type):
            with suppress(pa.ArrowInvalid):  # a fraction, or more than 18 digits
                table = table.set_column(index, column_field.name, table[index].cast(pa.int64()))
    text_dtypes = dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], TEXT_DTYPE)
    return table.to_pandas(
        integer_object_nulls=True,  # otherwise nullable ids become floats and lose digits
        date_as_object=False,
        types_mapper=text_dtypes.get,
    )


def _normalize_column(column: pd.Series) -> pd.Series:
    """Convert strings and UTF-8 bytes to `TEXT_DTYPE`, and whole decimals to integers."""
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    inferred_type = pd.api.types.infer_dtype(column.cat.categories if is_categorical else column)
    if inferred_type == "string" and column.dtype == object:
        return column.astype(TEXT_DTYPE)
    if inferred_type not in ("bytes", "decimal"):
        return column
    codes, unique_values = pd.factorize(column)
    if inferred_type == "decimal":
        values = pd.Series([convert_decimal(item) for item in unique_values], dtype=object)
    else:
        try:
            values = pd.Series([item.decode() for item in unique_values], dtype=TEXT_DTYPE)
        except UnicodeDecodeError:  # binary ids, such as UUIDs
            return column
    return values.reindex(codes).set_axis(column.index)


def convert_decimal(item: object) -> object:
    """Return a whole `Decimal` as an integer, with every digit, and anything else unchanged."""
    if isinstance(item, Decimal) and item.is_finite() and item == int(item):
        return int(item)
    return item
