"""Recognition of dates written as text, and inference of the order of day, month and year."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sklearn_caat._parsing._null_times import find_null_text
from sklearn_caat._parsing._text import match_pattern, strip_strings
from sklearn_caat._ragged import Floats, Mask
from sklearn_caat._records import TEXT_DTYPE, Schema

# 20240131, with an optional time such as T0800 or 080000.
PACKED_DATE_PATTERN = (
    r"(?:19|2[0-2])\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])(?:T?\d{4}(?:\d\d)?)?"
)
# A year and a month, without a day.
PARTIAL_DATE_PATTERN = r"(?:19|2[0-2])\d\d[/-](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[/-](?:19|20)\d\d"
_DATETIME_PARTS_PATTERN = (
    r"(?i)^(?P<day>.*?)(?:[T ,:]+(?P<time_of_day>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?)"
    r" ?(?P<offset>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?$"
)
_SEPARATOR_PATTERN = r"[\s/.,-]+"
_DAY_PATTERN = (
    rf"(?:\w{{1,9}}{_SEPARATOR_PATTERN}\w{{1,9}}{_SEPARATOR_PATTERN}\d{{1,4}}"
    r"|\d\d?[A-Za-z]{3}\d\d).{0,30}"
)
_MONTH_NAME_PATTERN = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sept?|oct(?:ober)?|nov|dec|(?:sept|nov|dec)ember)"
)
# Dates that can be parsed only with time_format=.
_CUSTOM_DATE_PATTERN = (
    rf"(?i:(?:[a-z]{{3,9}},? )?(?:\d\d?[ -])?{_MONTH_NAME_PATTERN}"
    r"\.?[ -]+\d\d?(?:\d\d|,? \d\d[-+\d:. A-Z]*)?"
    r"|\d{1,4}[/.-]\d\d?[/.-]\d{2,4}[ T]+\d\d?[:.]\d\d.{0,20}|\d{4} ?[年년] ?\d\d? ?[月월].{0,20})"
)
_TIMEDELTA_PATTERN = r"-?\d+ days \d\d:\d\d.*"
_DOSE_RANGE_PATTERN = r"\d+\.\d+-\d+|\d+-\d+\.\d+"
# In these formats "/" stands for any separator. A format with a two-digit year is last.
_FORMATS_BY_ORDER = {
    "dmy": ["%d/%m/%Y", "%d/%m/%y"],
    "mdy": ["%m/%d/%Y", "%m/%d/%y"],
    "ymd": ["%y/%m/%d"],
}
_UNAMBIGUOUS_FORMATS = [
    *("%Y/%m/%d", "%d/%b/%Y", "%d/%B/%Y", "%b/%d/%Y", "%B/%d/%Y", "%Y/%b/%d", "%d%b%Y"),
    *("%d/%b/%y", "%d%b%y"),
]
_MAX_TWO_DIGIT_YEAR_SPAN = 60


class DatetimeParts(NamedTuple):
    """The substrings of written datetimes. An absent part is ""."""

    day: pd.Series
    time_of_day: pd.Series
    utc_offset: pd.Series


def split_datetime_strings(text: pd.Series) -> DatetimeParts:
    parts = pc.extract_regex(pa.array(text, pa.large_string()), _DATETIME_PARTS_PATTERN).flatten()
    return DatetimeParts(*(part.to_pandas().set_axis(text.index).fillna("") for part in parts))


def parse_days(
    days: pd.Series,
    date_order: str | None,
    time_format: str | None = None,
    column_name: Hashable = None,
) -> pd.Series:
    """Parse each day with the first format that matches, or to NaT.

    With a ``column_name`` for the message, raise if the century of two-digit years is ambiguous.
    """
    days = days.where(days.str.contains(r"\d"))  # pandas would parse "today"
    if time_format:
        formats = [time_format]
    else:
        formats = [*_UNAMBIGUOUS_FORMATS, *_FORMATS_BY_ORDER.get(date_order or "", [])]
        days = days.str.replace(_SEPARATOR_PATTERN, "/", regex=True)
    dates = pd.Series(pd.NaT, days.index, dtype="datetime64[us]")
    for date_format in formats:
        is_unparsed = dates.isna()
        if is_unparsed.any():
            parsed = pd.to_datetime(days[is_unparsed], format=date_format, errors="coerce")
            dates[is_unparsed] = parsed
            if column_name is not None:
                check_century(parsed, date_format, column_name)
    return dates


def check_century(dates: pd.Series, date_format: str, column_name: Hashable) -> None:
    """Raise if two-digit years span so many years that some are in the wrong century."""
    if "%y" in date_format and dates.dt.year.max() - dates.dt.year.min() > _MAX_TWO_DIGIT_YEAR_SPAN:
        raise ValueError(
            f"{column_name!r} has two-digit years whose century is unclear: 68 would be read as "
            "2068, and 69 as 1969. Write the years with four digits."
        )


def is_packed_date(numbers: Floats) -> Mask:
    """Return a mask of the numbers that are dates, such as 20240131."""
    is_date = (numbers > 1.9e7) & (numbers < 2.3e13)
    if is_date.any():
        digits = strip_strings(np.strings.mod("%.15g", numbers[is_date]))
        is_date[is_date] = match_pattern(digits, PACKED_DATE_PATTERN)
    return is_date


def extract_day_strings(strings: object) -> set[str]:
    """Return the day parts of the ``strings`` that are dates and do not start with their year."""
    text = strip_strings(strings)
    dates = text.filter(match_pattern(text, _DAY_PATTERN) & ~match_pattern(text, r"\d{4}.*"))
    return set(split_datetime_strings(dates.to_pandas()).day) if len(dates) else set()


def infer_date_order(
    day_strings: set[str], schema: Schema, column_name: Hashable, hint: str = ""
) -> str | None:
    """Infer "dmy", "mdy" or "ymd" from `extract_day_strings`, by default ``schema.date_order``.

    Raise if several orders parse all days, with different results. ``hint`` ends that message.
    """
    if schema.time_format:
        return _get_format_order(schema.time_format)
    days = pd.Series(sorted(day_strings), dtype=TEXT_DTYPE)
    days = days[~find_null_text(days, schema.missing)]
    if days.empty:
        return schema.date_order
    parsed = {order: parse_days(days, order) for order in _FORMATS_BY_ORDER}
    best_order = max(parsed, key=lambda order: (parsed[order].count(), order == schema.date_order))
    valid_orders = [order for order, dates in parsed.items() if dates.notna().all()]
    conflicts = [order for order in valid_orders if not parsed[order].equals(parsed[best_order])]
    if conflicts and best_order != schema.date_order:
        has_two_digit_years = "ymd" in valid_orders or not days.str.contains(r"\d{4}").any()
        hint = hint or _suggest_formats(days, [best_order, conflicts[0]], has_two_digit_years)
        raise ValueError(
            f"{column_name!r} has ambiguous dates: they read with the day first or the month "
            f"first, or in another order. {hint}"
        )
    parse_days(days, best_order, column_name=column_name)  # checks the century
    is_order_irrelevant = len(valid_orders) > 1 and not conflicts
    return schema.date_order if is_order_irrelevant else best_order


def _get_format_order(time_format: str) -> str | None:
    order = "".join(sorted("dmy", key=lambda code: time_format.lower().find(f"%{code}")))
    return order if order in _FORMATS_BY_ORDER and "%m" in time_format else None


def _suggest_formats(days: pd.Series, orders: list[str], has_two_digit_years: bool) -> str:
    """Return a sentence that offers a ``time_format`` for each of two ``orders``."""
    separator = days.str.extract(r"([/.-])")[0].fillna("/").iloc[0]
    format_index = -1 if has_two_digit_years else 0
    first, second = (
        _FORMATS_BY_ORDER[order][format_index].replace("/", separator) for order in orders
    )
    return f"Say which with time_format={first!r} or {second!r}."


def match_date_strings(text: pa.Array, time_format: str | None) -> Mask:
    """Return a mask of the strings that would parse as dates in a time column, or as timedeltas."""
    patterns = PACKED_DATE_PATTERN, PARTIAL_DATE_PATTERN, _CUSTOM_DATE_PATTERN, _TIMEDELTA_PATTERN
    is_date = match_pattern(text, "|".join(patterns))
    is_candidate = match_pattern(text, r".{0,20}\d.{0,20}" if time_format else _DAY_PATTERN)
    if is_candidate.any():
        is_candidate &= ~match_pattern(text, _DOSE_RANGE_PATTERN)
        candidates = text.filter(is_candidate).to_pandas()
        days = split_datetime_strings(candidates).day
        parsed = [parse_days(days, order) for order in _FORMATS_BY_ORDER]
        if time_format:
            parsed.append(pd.to_datetime(candidates, format=time_format, utc=True, errors="coerce"))
        is_date[is_candidate] |= np.any([dates.notna() for dates in parsed], axis=0)
    return is_date
