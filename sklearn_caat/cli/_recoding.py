"""The table of --recode."""

from argparse import Namespace

import numpy as np
import pandas as pd

from sklearn_caat._io import TableBatch, infer_format, read_table
from sklearn_caat._parsing import RawValues
from sklearn_caat._records import Layout, Schema, normalize_name


def read_recoding_table(args: Namespace) -> pd.DataFrame:
    """Read --recode as a table for `Cohort.recode`."""
    schema = Schema(layout=Layout.WIDE, encoding=args.encoding or None)
    table, schema = read_table(args.recode, ["variable"], schema)
    numeric_names = [name for name in table if normalize_name(name) in ("factor", "offset")]
    return table.assign(**{name: _parse_numbers(table[name], schema) for name in numeric_names})


def _parse_numbers(column: pd.Series, schema: Schema) -> pd.Series:
    """Parse a column to floats. If a value is no number, return text for `recode` to reject."""
    raw_values = RawValues.from_column(column)
    decimal_mark = infer_format([TableBatch(column, None, [raw_values])], schema).decimal_mark
    numbers, string_indices, _ = raw_values.read(schema, decimal_mark)
    is_filled = ~np.isnan(numbers) | (string_indices >= 0)
    if is_filled.sum() > np.isfinite(numbers).sum():
        return column.map(normalize_name).astype(object).where(is_filled)
    return pd.Series(numbers, column.index, name=column.name)
