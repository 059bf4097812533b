"""Parsing of a time column to numbers, datetimes or timedeltas."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from datetime import date, timezone
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

from sklearn_caat._parsing._date_formats import (
    PACKED_DATE_PATTERN,
    PARTIAL_DATE_PATTERN,
    check_century,
    extract_day_strings,
    infer_date_order,
    is_packed_date,
    parse_days,
    split_datetime_strings,
)
from sklearn_caat._parsing._decimal_mark import normalize_number_format
from sklearn_caat._parsing._duration_parser import DURATION_HINT, DURATION_PATTERN, parse_durations
from sklearn_caat._parsing._null_times import find_null_text, mask_listed_times
from sklearn_caat._parsing._number_parser import parse_numbers
from sklearn_caat._parsing._text import factorize_column, match_pattern, strip_strings
from sklearn_caat._ragged import Indices
from sklearn_caat._records import TEXT_DTYPE, Layout, Schema

_TIME_FORMAT_HINT = "If they are dates say how, as in time_format='%d/%m/%Y %H:%M'."
_ISO_FORMAT_HINT = "Give datetimes, or dates written like '2024-01-31 08:00'."
_PARTIAL_DATE_HINT = (
    "They are partial dates, without a day, which cannot be compared with a cutoff. Complete or "
    "remove those rows, use another column or, if all are months, give time_format='%Y-%m'."
)
# The fraction of a column's unique strings above which it is parsed as packed dates, and as
# numbers or durations.
_MIN_PACKED_FRACTION = 0.9
_MIN_MAJORITY_FRACTION = 0.5
_MAX_PACKED_DATE_CANDIDATES = 1000


class ParsedTimes(NamedTuple):
    times: pd.Series  # numbers, datetimes or timedeltas
    has_mixed_offsets: bool = False  # the written UTC offsets differ, so the datetimes are in UTC


def parse_times(column: pd.Series, schema: Schema, hint: str = _TIME_FORMAT_HINT) -> ParsedTimes:
    """Parse a time ``column``. ``hint`` ends the message if a value cannot be parsed."""
    times, has_mixed_offsets = _parse_column(column, schema, hint)
    return ParsedTimes(mask_listed_times(times, schema.missing), has_mixed_offsets)


def parse_standalone_times(column: pd.Series, schema: Schema | None = None) -> pd.Series:
    """Parse times such as cutoffs with a cohort's ``schema``, or else with an inferred format."""
    schema = schema or Schema(layout=Layout.LONG)
    try:
        return parse_times(column, schema, _ISO_FORMAT_HINT).times
    except ValueError:
        schema = replace(schema, time_format=None)
        days = extract_day_strings(column.dropna().astype(TEXT_DTYPE).unique())
        order = schema.date_order or infer_date_order(days, schema, column.name, _ISO_FORMAT_HINT)
        return parse_times(column, replace(schema, date_order=order), _ISO_FORMAT_HINT).times


def _parse_column(column: pd.Series, schema: Schema, hint: str) -> ParsedTimes:
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "mM":
        column = pa.array(column).to_pandas(date_as_object=False).rename(column.name)
    if not _needs_parsing(column, schema):
        return ParsedTimes(column)
    codes, unique_values = factorize_column(column)
    if unique_values.dtype != TEXT_DTYPE:
        unique_values = np.asarray(unique_values)
    values = pd.Series(unique_values).infer_objects()
    if values.dtype.kind in "mM":
        return ParsedTimes(_expand_to_rows(values, codes, column))
    if values.dtype == object:
        _check_swapped_dates(values, column.name)
    if values.dtype.kind == "f" and (values % 1 == 0).all():
        values = values.astype(np.int64)
    text = values.astype(TEXT_DTYPE).str.strip()
    text = text[~find_null_text(text, schema.missing)].rename(column.name)
    times, has_mixed_offsets = _parse_strings(text, schema)
    is_invalid = times.isna().to_numpy()
    if is_invalid.any():
        if times.dtype.kind == "m":
            hint = DURATION_HINT
        _raise_invalid_time_error(text[is_invalid], codes, schema, hint)
    return ParsedTimes(_expand_to_rows(times, codes, column), has_mixed_offsets)


def _needs_parsing(column: pd.Series, schema: Schema) -> bool:
    """Return False for datetimes and timedeltas, and for numbers that are not packed dates."""
    if column.dtype.kind in "mM":
        return False
    if schema.time_format or column.dtype.kind not in "iuf":
        return True
    if schema.time_unit in ("s", "ms"):  # Unix times can resemble packed dates
        return False
    numbers = column.to_numpy(dtype=float, na_value=np.nan)
    candidates = numbers[numbers > 1e7][:_MAX_PACKED_DATE_CANDIDATES]
    return bool(is_packed_date(candidates).any())


def _expand_to_rows(values_by_code: pd.Series, codes: Indices, column: pd.Series) -> pd.Series:
    """Return the value of each row of the factorised ``column``, or null if its code has none."""
    return values_by_code.reindex(codes).set_axis(column.index).rename(column.name)


def _raise_invalid_time_error(
    invalid_text: pd.Series, codes: Indices, schema: Schema, hint: str
) -> NoReturn:
    is_invalid_row = np.isin(codes, invalid_text.index)
    if match_pattern(pa.array(invalid_text), rf"{PARTIAL_DATE_PATTERN}|\d{{4}}").all():
        hint = _PARTIAL_DATE_HINT
    # The value is not quoted: in a misaligned row it could be an id or a note.
    raise ValueError(
        f"{invalid_text.name!r} cannot be read as {schema.time_format or 'times of one kind'} in "
        f"{is_invalid_row.sum()} row(s), first in data row {is_invalid_row.argmax() + 1}. {hint}"
    )


def _check_swapped_dates(values: pd.Series, column_name: Hashable) -> None:
    """Raise if a spreadsheet converted only the dates that are valid in its locale."""
    if pd.api.types.infer_dtype(values) == "string":
        return
    days = [value.day for value in values if isinstance(value, date)]
    text = strip_strings(values.astype(TEXT_DTYPE))
    has_text_dates = match_pattern(text, r"\d\d?[/.-]\d\d?[/.-].*").any()
    if days and max(days) <= 12 and has_text_dates:
        raise ValueError(
            f"{column_name!r} has date cells for days up to the 12th, and text for others, so a "
            "spreadsheet has probably swapped their day and month. Read the original export."
        )


def _parse_strings(text: pd.Series, schema: Schema) -> ParsedTimes:
    """Parse unique strings in ``time_format`` or their majority notation. Others become null."""
    if text.empty:
        return ParsedTimes(pd.Series([], dtype=float))
    time_format = schema.time_format
    if time_format and ("%H" in time_format or "%I" in time_format):
        return _parse_with_format(text, time_format)
    if not time_format:
        strings = pa.array(text)
        is_packed = match_pattern(strings, rf"{PACKED_DATE_PATTERN}(?:\.0)?")
        if is_packed.mean() > _MIN_PACKED_FRACTION:
            digits = text.str.replace(r"T|\.0", "", regex=True).str.ljust(14, "0").where(is_packed)
            return ParsedTimes(pd.to_datetime(digits, format="%Y%m%d%H%M%S", errors="coerce"))
        number_strings = normalize_number_format(strings, schema.decimal_mark)
        numbers = pd.Series(parse_numbers(number_strings), text.index)
        if numbers.notna().mean() > _MIN_MAJORITY_FRACTION:
            return ParsedTimes(numbers.mask(text.str.match("[<>≤≥]")))
        if match_pattern(strings, DURATION_PATTERN).mean() > _MIN_MAJORITY_FRACTION:
            return ParsedTimes(parse_durations(text))
    return _parse_datetime_parts(text, schema)


def _parse_with_format(text: pd.Series, time_format: str) -> ParsedTimes:
    has_offsets = "%z" in time_format
    times = pd.to_datetime(text, format=time_format, utc=has_offsets, errors="coerce")
    check_century(times, time_format, text.name)
    if not has_offsets:
        return ParsedTimes(times)
    return _restore_utc_offset(times, split_datetime_strings(text).utc_offset)


def _parse_datetime_parts(text: pd.Series, schema: Schema) -> ParsedTimes:
    """Parse the day and the time of day separately, since exports often omit a time of 00:00."""
    days, times_of_day, offsets = split_datetime_strings(text)
    times = _map_unique_strings(
        lambda strings: parse_days(strings, schema.date_order, schema.time_format, text.name), days
    )
    times += _map_unique_strings(_parse_time_of_day, times_of_day.mask(times_of_day == "", "00:00"))
    if (offsets == "").all():
        return ParsedTimes(times)
    if (offsets[times.notna()] == "").any():
        raise ValueError(
            f"{text.name!r} has times both with and without a UTC offset, so the intervals between "
            "them are unknown. Give every time an offset, or none."
        )
    times += _map_unique_strings(_parse_time_of_day, "00:00 " + offsets)
    return _restore_utc_offset(times.dt.tz_localize("UTC"), offsets)


def _map_unique_strings(parse: Callable[[pd.Series], pd.Series], text: pd.Series) -> pd.Series:
    """Return ``parse(text)``, but parse each unique string only once."""
    codes, unique_strings = pd.factorize(text)
    return parse(pd.Series(unique_strings)).take(codes).set_axis(text.index)


def _parse_time_of_day(text: pd.Series) -> pd.Series:
    """Return the timedelta since 00:00 UTC of times such as "8:30 PM" and "00:00 +02:00"."""
    times = pd.to_datetime("1970-01-01 " + text, format="mixed", utc=True, errors="coerce")
    return (times - pd.Timestamp(0, tz="UTC")).dt.as_unit("us")


def _restore_utc_offset(utc_times: pd.Series, offsets: pd.Series) -> ParsedTimes:
    """Convert ``utc_times`` to the written offset, if they all have the same one."""
    unique_offsets = offsets[offsets != ""].drop_duplicates()
    shifts = _parse_time_of_day("00:00 " + unique_offsets).dropna().unique()
    if len(shifts) != 1:
        return ParsedTimes(utc_times, has_mixed_offsets=True)
    return ParsedTimes(utc_times.dt.tz_convert(timezone(-shifts[0])))
