"""Times that stand for "unknown": those listed in ``missing=``, and placeholder dates."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sklearn_caat._parsing._date_only import DAY_SECONDS
from sklearn_caat._parsing._text import (
    find_null_markers,
    match_missing_words,
    match_pattern,
    strip_strings,
)
from sklearn_caat._parsing._value_parser import get_missing_numbers
from sklearn_caat._ragged import Floats, Indices, Mask
from sklearn_caat._records import STATIC_TIME, RaggedRows

_YEAR_SECONDS = 365.25 * DAY_SECONDS
_MAX_OFFSET_SECONDS = 14 * 3_600
# What databases, spreadsheets and statistics packages write for a zero or an unknown date.
_PLACEHOLDER_DATES = [
    *("1800-01-01", "1840-12-31", "1841-01-01", "1858-11-17", "1899-12-30", "1899-12-31"),
    *("1900-01-01", "1901-01-01", "1904-01-01", "1960-01-01", "1970-01-01"),
]
_PLACEHOLDER_TIMES = np.array(_PLACEHOLDER_DATES, "datetime64[s]").astype(float)
_NEIGHBOURHOOD_SECONDS = 5 * _YEAR_SECONDS
_MIN_DISTANCE_SECONDS = 10 * _YEAR_SECONDS
# As MySQL and SAP write them.
_ZERO_DATE_PATTERN = r"0{4}[/.-]?00[/.-]?00(?:[ T][0:.]+)?|00[/.-]00[/.-]0{4}(?:[ T][0:.]+)?"
_ISO_DATE_PATTERN = r"\d{4}-\d\d-\d\d"
_ISO_DATETIME_PATTERN = rf"{_ISO_DATE_PATTERN}(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?"


def find_null_text(text: pd.Series, missing: tuple) -> Mask:
    """Return a mask of the null markers, zero dates, and words that ``missing`` lists."""
    strings = strip_strings(text)
    is_zero_date = match_pattern(strings, _ZERO_DATE_PATTERN) & ~match_pattern(strings, "0{8}")
    is_null = find_null_markers(strings) | is_zero_date
    if missing:
        is_listed = match_missing_words(strings, missing)
        # A short number may be an ordinary time, which `mask_listed_times` decides.
        numbers = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
        is_null |= np.where(np.isnan(numbers), is_listed, _find_listed_numbers(numbers, missing))
    return is_null


def mask_listed_times(times: pd.Series, missing: tuple) -> pd.Series:
    """Replace the parsed numbers or dates that ``missing`` lists by null."""
    if not missing or times.dtype.kind not in "iufM":
        return times
    if times.dtype.kind != "M":
        return times.mask(_find_listed_numbers(times.to_numpy(float, na_value=np.nan), missing))
    words = strip_strings([str(item) for item in missing])
    local_times = times.dt.tz_localize(None).to_numpy("datetime64[us]")
    is_listed = np.zeros(len(times), dtype=bool)
    for word in words.filter(match_pattern(words, _ISO_DATETIME_PATTERN)).to_pylist():
        try:
            listed = np.datetime64(word)
        except ValueError:  # such as 9999-99-99, which only text can hold
            continue
        is_listed |= local_times.astype(listed.dtype) == listed  # a date matches its whole day
    return times.mask(is_listed)


def _find_listed_numbers(numbers: Floats, missing: tuple) -> Mask:
    """Return a mask of the listed numbers that are negative or above all other times."""
    # So missing=[0, 9] does not remove an ordinary hour 9.
    is_listed = np.isin(numbers, get_missing_numbers(missing))
    other_numbers = numbers[~is_listed & ~np.isnan(numbers)]
    limit = other_numbers.max() + 1 if len(other_numbers) else np.inf
    return is_listed & ((numbers < 0) | (numbers > max(limit, 0)))


def check_placeholder_dates(tables: Sequence[RaggedRows], column_name: object) -> None:
    """Raise if there is a placeholder date in ``tables``, whose times are seconds since 1970.

    Such a date is real if most events are within ten years after it, or if the five years on
    either side have at least as many events as that one day.
    """
    limit = _PLACEHOLDER_TIMES[-1] + _NEIGHBOURHOOD_SECONDS + _MIN_DISTANCE_SECONDS
    early_parts = [np.empty(0)]
    timed_count = 0
    for table in tables:
        for chunk in table.iter_chunks():
            times = chunk.time[chunk.get_row_indices()]
            is_timed = times > STATIC_TIME
            timed_count += int(np.count_nonzero(is_timed))
            early_parts.append(times[is_timed & (times < limit)])
    early_times = np.sort(np.concatenate(early_parts))
    # Any date before 1800 is a candidate too, such as 0001-01-01 or 1753-01-01.
    days_before_1800 = np.unique(early_times[early_times < _PLACEHOLDER_TIMES[0]] // DAY_SECONDS)
    days = np.append(_PLACEHOLDER_TIMES, days_before_1800 * DAY_SECONDS)

    def count_events_between(start: float, stop: float) -> Indices:
        stop_indices = early_times.searchsorted(days + stop)
        return stop_indices - early_times.searchsorted(days + start)

    day_count = count_events_between(-_MAX_OFFSET_SECONDS, DAY_SECONDS)
    nearby_count = count_events_between(-_NEIGHBOURHOOD_SECONDS, _NEIGHBOURHOOD_SECONDS) - day_count
    later_count = timed_count - early_times.searchsorted(days + _MIN_DISTANCE_SECONDS)
    is_placeholder = (day_count > nearby_count) & (later_count > (timed_count - day_count) / 2)
    if is_placeholder.any():
        index = np.argmax(np.where(is_placeholder, day_count, 0))
        date = np.datetime64(int(days[index]), "s").astype("datetime64[D]")
        raise ValueError(
            f"Column {column_name!r} has {day_count[index]} event(s) on {date}, far from its other "
            "dates. That is a placeholder for an unknown date, and would start a record. Correct "
            "or remove those rows."
        )
