"""The first pass over a source, which infers its decimal mark and its date order."""

from collections.abc import Iterable
from dataclasses import replace

from sklearn_caat._io._table_batches import TableBatch
from sklearn_caat._parsing import (
    RawValues,
    extract_day_strings,
    infer_date_order,
    infer_decimal_mark,
)
from sklearn_caat._records import TEXT_DTYPE, Layout, Schema

_MAX_NUMBER_STRINGS = 2**20  # bounds memory


def infer_format(batches: Iterable[TableBatch], schema: Schema) -> Schema:
    """Return ``schema`` with the decimal mark and the date order inferred from ``batches``."""
    number_strings: set[tuple[str, str]] = set()  # (variable name, text)
    day_strings: set[str] = set()
    for batch in batches:
        raw_columns = list(batch.raw_values)
        if batch.times is not None and batch.times.dtype.kind not in "biufmM":
            raw_times = RawValues.from_column(batch.times.astype(TEXT_DTYPE))
            raw_columns.append(raw_times)
            day_strings |= extract_day_strings(raw_times.unique_values)
        for raw_values in raw_columns:
            if raw_values.unique_values is not None and len(number_strings) < _MAX_NUMBER_STRINGS:
                number_strings |= raw_values.collect_number_strings(schema)
    try:
        decimal_mark = infer_decimal_mark(number_strings, schema)
    except ValueError:
        if schema.layout != Layout.MEDS or schema.decimal:
            raise
        decimal_mark = None  # MEDS allows any text_value, and without a mark "1,234" stays text
    date_order = infer_date_order(day_strings, schema, schema.time)
    return replace(schema, decimal_mark=decimal_mark, date_order=date_order)
