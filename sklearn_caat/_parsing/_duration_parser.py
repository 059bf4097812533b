"""Durations written as text. pandas parses only the notations that it parses correctly."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sklearn_caat._parsing._number_parser import parse_numbers
from sklearn_caat._parsing._text import match_pattern, strip_strings

DURATION_HINT = (
    "Write durations like '24h', '7D', '47:30' or 'P1DT12H'. Months and years have no fixed "
    "length, so give those in days."
)
# Text that is meant as a duration, whether or not it is valid.
DURATION_PATTERN = (
    r"-?\d+:[0-5]\d(?::[\d.]+)?"
    r"|(?i:[+-]?(?:P[\dT-].*|\d+ days?\b.*|(?:[\d.]+ ?(?:[dhsw]|min|hours?|minutes?) ?)+))"
)
_ISO_COMPONENT = r"(?:(?P<{0}>-?\d+(?:\.\d+)?){0})?"
_ISO_UNIT_SECONDS = {"W": 604_800, "D": 86_400, "H": 3_600, "M": 60, "S": 1}
_ISO_PATTERN = r"(?P<sign>[+-]?)P(?:0+Y)?(?:0+M)?{}{}(?:T{}{}{})?".format(
    *map(_ISO_COMPONENT.format, _ISO_UNIT_SECONDS)
)
# pandas ignores stray separators: it reads '1,5h' and '1 5h' as 15 hours.
_PANDAS_PATTERN = r"[+-]?(?:\d+(?:\.\d+)? *[a-zA-Zµ]+[, ]*)*(?:\+?\d+:[0-5]\d:[0-5]\d(?:\.\d+)?)?"
_MAX_SECONDS = pd.Timedelta.max.total_seconds()


def parse_durations(text: pd.Series) -> pd.Series:
    """Return a timedelta for each string, or NaT where it is invalid or has no fixed length."""
    # pandas needs seconds: 47:30 becomes 47:30:00.
    strings = pc.replace_substring_regex(strip_strings(text), r"^(.*[ +-])?(\d+:\d\d)$", r"\1\2:00")
    is_supported = match_pattern(strings, _PANDAS_PATTERN) & match_pattern(strings, r".*\d.*")
    supported = pd.Series(np.where(is_supported, strings, None), text.index, object)
    durations = pd.to_timedelta(supported, errors="coerce").dt.as_unit("ns")
    return durations.fillna(pd.Series(_parse_iso_durations(strings), text.index))


def parse_duration(duration: object, name: str) -> pd.Timedelta:
    """Convert the value of the parameter ``name`` to a timedelta, or raise a ValueError."""
    message = f"{name}={duration!r} is not a duration. {DURATION_HINT}"
    if isinstance(duration, str):
        duration = parse_durations(pd.Series([duration])).iloc[0]
    try:
        result = pd.Timedelta(duration)
    except ValueError:
        raise ValueError(message) from None
    if pd.isna(result):
        raise ValueError(message)
    return result


def _parse_iso_durations(strings: pa.Array) -> pd.TimedeltaIndex:
    """Parse ISO 8601 durations. pandas reads P6M as 6 minutes, and PT1.5H as 5:00:01."""
    strings = pc.replace_substring(pc.utf8_upper(strings), ",", ".")
    is_valid = match_pattern(strings, _ISO_PATTERN) & match_pattern(strings, r".*\d[A-Z]")
    parts = pc.extract_regex(strings.filter(is_valid), f"^{_ISO_PATTERN}$")
    total_seconds = sum(
        np.nan_to_num(parse_numbers(parts.field(unit))) * unit_seconds
        for unit, unit_seconds in _ISO_UNIT_SECONDS.items()
    )
    seconds = np.full(len(strings), np.nan)
    seconds[is_valid] = np.where(
        match_pattern(parts.field("sign"), "-"), -total_seconds, total_seconds
    )
    seconds[np.abs(seconds) > _MAX_SECONDS] = np.nan
    return pd.to_timedelta(np.round(seconds * 1e6), unit="us")
