"""An event that has only a date is known at the end of that day, so it is stored at 23:59:59.

Times are seconds since 1970. A precision is a NumPy unit: "D", or "M" or "Y" for partial dates.
"""

from collections.abc import Callable
from datetime import date

import numpy as np
import pandas as pd

from sklearn_caat._ragged import Floats, Indices, Mask

DAY_SECONDS = 86_400
_DAY_MINUTES = 1_440
# Regular 12-hourly data from midnight to midnight reach a ratio of 2.
_MAX_MIDNIGHT_RATIO = 3
_OFFSET_STEP_SECONDS = 900  # UTC offsets are multiples of 15 minutes
_TIME_OF_DAY_PATTERN = r":|(?:\d\D*){10}"  # a date has at most 8 digits, and 9 as a float


def get_format_precision(time_format: str | None) -> str:
    """Return the precision of dates that are written in ``time_format``."""
    if not time_format or any(f"%{code}" in time_format for code in "dejwuaAxcDF"):
        return "D"
    return "M" if any(f"%{code}" in time_format for code in "mbB") else "Y"


def find_midnights(times: Floats, zone: str | None) -> Mask:
    """Return a mask of the ``times`` that are at 00:00 in ``zone``."""
    step = _OFFSET_STEP_SECONDS if zone else DAY_SECONDS
    is_midnight = (np.floor(times / step) * step == times) & np.isfinite(times)
    if zone:
        local_times = _convert_to_local(times[is_midnight], zone)
        is_midnight[is_midnight] = local_times == local_times.astype("datetime64[D]")
    return is_midnight


def find_written_dates(column: pd.Series, is_midnight: Mask) -> Mask:
    """Return a mask of the values of an unparsed time ``column`` that have no time of day."""
    is_date = np.zeros(len(column), dtype=bool)
    if column.dtype.kind != "M" and is_midnight.any():
        codes, values = pd.factorize(column if is_midnight.all() else column[is_midnight])
        has_time_of_day = values.astype(object).map(str).str.contains(_TIME_OF_DAY_PATTERN)
        is_date[is_midnight] = ~has_time_of_day[codes]
    return is_date


def classify_written_times(column: pd.Series) -> tuple[Mask, Mask]:
    """Return masks of the values that are not datetimes, and of those with a time of day."""
    if column.dtype.kind == "M" or column.empty:
        return np.zeros(len(column), dtype=bool), np.zeros(len(column), dtype=bool)
    codes, values = pd.factorize(column.astype(object), use_na_sentinel=False)
    is_written = np.array([not isinstance(value, date | np.datetime64) for value in values])
    has_time_of_day = is_written & values.astype(object).map(str).str.contains(_TIME_OF_DAY_PATTERN)
    return is_written[codes], has_time_of_day[codes]


class TimeOfDayCounter:
    """Counts each variable's events by minute of the day, over all batches of a table.

    Databases and pandas store a date as 00:00. A variable's midnights are dates if they are over
    `_MAX_MIDNIGHT_RATIO` times as frequent as its most frequent other minute.
    """

    def __init__(self) -> None:
        self.parts: list[pd.Series] = []  # counts by variable * (_DAY_MINUTES + 1) + bin

    def add_times(self, times: Floats, variables: np.ndarray, zone: str | None) -> None:
        """Count ``times``. Bin 0 is exactly 00:00, and the other bins are minutes."""
        is_finite = np.isfinite(times)
        times = times[is_finite]
        seconds = _convert_to_local(times, zone).view(np.int64) % DAY_SECONDS
        is_midnight = (seconds == 0) & (np.floor(times) == times)
        bins = np.where(is_midnight, 0, seconds // 60 + 1)
        keys = variables[is_finite].astype(np.int64) * (_DAY_MINUTES + 1) + bins
        is_written_date = seconds == DAY_SECONDS - 1  # a date that was already moved
        self.parts.append(pd.Series(keys[~is_written_date]).value_counts(sort=False))
        if sum(map(len, self.parts)) > 2 * len(self.parts[0]):  # amortized linear cost
            self.parts = [self._sum_parts()]

    def find_date_variables(self) -> Indices:
        """Return the variables whose midnights are dates."""
        if not self.parts:
            return np.empty(0, dtype=np.int64)
        counts = self._sum_parts()
        variables, bins = np.divmod(counts.index.to_numpy(), _DAY_MINUTES + 1)
        midnight_counts = counts.where(bins == 0, 0).groupby(variables).sum()
        peak_counts = counts.where(bins > 0, 0).groupby(variables).max()
        return midnight_counts.index[midnight_counts > _MAX_MIDNIGHT_RATIO * peak_counts].to_numpy()

    def _sum_parts(self) -> pd.Series:
        return pd.concat(self.parts).groupby(level=0, sort=False).sum()


def find_stored_dates(times: Floats, zone: str | None) -> Mask:
    """Return a mask of one variable's midnights, if `TimeOfDayCounter` infers they are dates."""
    counter = TimeOfDayCounter()
    counter.add_times(times, np.zeros(len(times), dtype=int), zone)
    if not len(counter.find_date_variables()):
        return np.zeros(len(times), dtype=bool)
    return find_midnights(times, zone)


def infer_dates(is_midnight: Mask, series_keys: np.ndarray) -> Mask:
    """Return a mask of the rows of each group in ``series_keys`` that is entirely at midnight."""
    is_date = is_midnight.copy()
    if is_midnight.any():
        timestamped_keys = series_keys[~is_midnight]
        is_date[is_midnight] = ~np.isin(series_keys[is_midnight], timestamped_keys)
    return is_date


def move_to_period_end(times: Floats, mask: Mask, zone: str | None, precision: str = "D") -> Floats:
    """Move the ``times`` in ``mask`` to the last second of their day, month or year."""
    return _replace_times(times, mask, lambda t: _compute_period_start(t, zone, precision, 1) - 1)


def restore_dates(times: Floats, zone: str | None, precision: str = "D") -> Floats:
    """Move the ``times`` at the last second of a day, month or year back to its start."""
    is_finite = np.isfinite(times)
    is_period_end = is_finite & (times == move_to_period_end(times, is_finite, zone, precision))
    return _replace_times(times, is_period_end, lambda t: _compute_period_start(t, zone, precision))


def find_period_starts(times: Floats, zone: str | None, precision: str) -> Mask:
    """Return a mask of the finite ``times`` that are the first instant of a day, month or year."""
    return times == _compute_period_start(times, zone, precision)


def _replace_times(times: Floats, mask: Mask, transform: Callable[[Floats], Floats]) -> Floats:
    if not mask.any():
        return times
    if mask.all():
        return transform(times)
    replaced = times.copy()
    replaced[mask] = transform(times[mask])
    return replaced


def _convert_to_local(times: Floats, zone: str | None) -> np.ndarray:
    utc_times = np.floor(times).astype(np.int64).view("datetime64[s]")
    if not zone:
        return utc_times
    return pd.DatetimeIndex(utc_times, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()


def _compute_period_start(
    times: Floats, zone: str | None, precision: str, period_offset: int = 0
) -> Floats:
    if not zone and precision == "D":  # several times faster than datetime64
        return (np.floor(times / DAY_SECONDS) + period_offset) * DAY_SECONDS
    periods = _convert_to_local(times, zone).astype(f"datetime64[{precision}]")
    offset = np.array(period_offset, dtype=f"timedelta64[{precision}]")
    starts = (periods + offset).astype("datetime64[s]")
    if zone:
        # Some zones change to or from daylight saving time at midnight.
        is_first_occurrence = np.ones(len(starts), dtype=bool)
        local_starts = pd.DatetimeIndex(starts).tz_localize(
            zone, ambiguous=is_first_occurrence, nonexistent="shift_forward"
        )
        starts = local_starts.tz_convert(None).to_numpy("datetime64[s]")
    return starts.view(np.int64).astype(float)
