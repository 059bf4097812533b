"""Conversion of numbers, dates and durations to and from one float axis."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from datetime import timezone, tzinfo
from numbers import Real
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from sklearn_caat._parsing._date_only import restore_dates
from sklearn_caat._parsing._datetime_parser import parse_standalone_times, parse_times
from sklearn_caat._parsing._duration_parser import parse_duration
from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import Floats
from sklearn_caat._records import Schema

_SECOND = pd.Timedelta(1, "s")


@register_storable("clock")
@dataclass(frozen=True)
class TimeAxis:
    """The type, unit and zone of a cohort's times. All but unitless numbers are in seconds."""

    kind: str = "number"  # "number", "duration" or "date"
    unit: float | None = None  # the length of time_unit= in seconds
    zone: str | None = None
    settled: bool = True  # False if UTC offsets differ, so that `zone` is only for display
    precision: str | None = None  # "D" if no event has a time of day; "M" or "Y" for partial dates

    @property
    def in_seconds(self) -> bool:
        return self.kind != "number" or self.unit is not None

    def describe(self) -> str:
        """Return the type of the times as text. Two tables' times are comparable if it is equal."""
        if self.kind == "date":
            return "dates with a time zone" if self.zone else "dates without a time zone"
        if self.kind == "duration":
            return "durations"
        if self.unit:
            return f"numbers in units of {pd.Timedelta(seconds=self.unit)}"
        return "plain numbers"

    def merge(self, other: Self, column_name: Hashable) -> Self:
        """Return the common axis of two parts of one table. Only their zones may differ."""
        if self == other:
            return self
        if not (self.zone and other.zone):
            raise ValueError(
                f"{column_name!r} has different types in different shards or modalities. Use one."
            )
        return replace(self, zone="UTC", settled=False)

    def encode_duration(self, duration: object, name: str) -> float:
        """Convert ``duration``, the value of the parameter ``name``, to a length on the axis."""
        if isinstance(duration, Real) and not isinstance(duration, np.timedelta64):
            if self.kind != "number":
                raise ValueError(
                    f"{name}={duration} has no unit, but the cohort's times are {self.kind}s. "
                    f"Give a duration such as '{duration}h' or '{duration}D'."
                )
            length = float(_convert_to_float64(pd.Series([duration]))[0]) * (self.unit or 1)
        elif not self.in_seconds:
            raise ValueError(
                f"{name}={duration!r} is not a number, but the cohort's times are plain numbers. "
                "Give a number in their unit, or build the cohort with time_unit='h' or 'D'."
            )
        else:
            length = parse_duration(duration, name) / _SECOND
        if not 0 <= length < np.inf:
            raise ValueError(f"{name} must be a finite length of time, not negative.")
        return length

    def encode_times(self, times: object, name: str, schema: Schema) -> Floats:
        """Convert one or more ``times`` to the axis, parsing text with the cohort's ``schema``."""
        column = pd.Series(times, name=name).infer_objects()
        if column.empty:
            return np.empty(0)
        if self.kind == "date" or column.dtype.kind not in "iuf":
            column = parse_standalone_times(column, schema)
        if self.zone and column.dtype.kind == "M" and column.dt.tz is None:
            if not self.settled:
                raise ValueError(
                    f"{name} has no UTC offset, and the cohort's times do not show one time zone. "
                    "Give an offset, as in '2024-01-31 08:00+01:00', or build the cohort with "
                    "time_zone=."
                )
            column = _convert_to_zone(column, self.zone)
        encoded, input_axis = _encode_column(column, time_unit=None)
        null_count = np.count_nonzero(np.isnan(encoded))
        if null_count:
            raise ValueError(f"{name} has no time in {null_count} row(s). Fill or remove those.")
        if input_axis.kind == "duration" and self.unit:
            return encoded
        if input_axis.kind != self.kind or (input_axis.zone and not self.zone):
            zone_text = " without a time zone" if input_axis.zone else ""
            raise ValueError(
                f"{name} holds {input_axis.kind}s, but the cohort's times are {self.kind}s"
                f"{zone_text}. Give times of the same type."
            )
        return encoded * (self.unit or 1)

    def to_index(self, times: Floats) -> pd.Index:
        """Decode the ``times`` of events or steps, with dates moved back to 00:00 as input."""
        if self.precision:
            times = restore_dates(times, self.zone, self.precision)
        return self.decode_times(times)

    def decode_times(self, times: Floats) -> pd.Index:
        """Convert points on the axis to numbers, timedeltas or datetimes."""
        if self.kind == "number":
            return pd.Index(times / (self.unit or 1))
        microseconds = np.round(times * 1e6)
        if self.kind == "duration":
            return pd.Index(microseconds.astype("timedelta64[us]"))
        dates = pd.DatetimeIndex(microseconds.astype("datetime64[us]"))
        return dates.tz_localize("UTC").tz_convert(self.zone) if self.zone else dates

    def decode_duration(self, length: float) -> float | pd.Timedelta:
        """Convert a length on the axis to a number or a timedelta."""
        if self.kind == "number":
            return length / (self.unit or 1)
        return pd.Timedelta(seconds=length)


def read_times(column: pd.Series, schema: Schema) -> tuple[Floats, TimeAxis]:
    """Parse and encode a table's time ``column``, with NaN for null. Return its axis too."""
    column, has_mixed_offsets = parse_times(column, schema)
    if schema.time_zone and column.notna().any():
        return _encode_column(_convert_to_zone(column, schema.time_zone), time_unit=None)
    times, axis = _encode_column(column, schema.time_unit)
    if has_mixed_offsets:
        axis = replace(axis, settled=False)
    return times, axis


def _encode_column(column: pd.Series, time_unit: str | None) -> tuple[Floats, TimeAxis]:
    """Convert parsed timedeltas, datetimes or numbers to floats, and return their axis."""
    if column.dtype.kind == "m":
        return column.to_numpy("timedelta64[us]") / np.timedelta64(1, "s"), TimeAxis("duration")
    if column.dtype.kind == "M":
        axis = TimeAxis("date")
        if column.dt.tz is not None:
            zone_name = _get_zone_name(column.dt.tz)
            axis = TimeAxis("date", zone=zone_name or "UTC", settled=bool(zone_name))
            column = column.dt.tz_convert(None)
        since_epoch = column.to_numpy("datetime64[us]") - np.datetime64(0, "us")
        return since_epoch / np.timedelta64(1, "s"), axis
    try:
        unit_seconds = None if time_unit is None else pd.Timedelta(1, time_unit) / _SECOND
    except ValueError:
        raise ValueError(
            f"time_unit={time_unit!r} is not one of 'ms', 's', 'min', 'h', 'D' and 'W'. For months "
            "or years leave it out, and give durations as plain numbers."
        ) from None
    times = _convert_to_float64(column) * (unit_seconds or 1)
    return np.where(np.isinf(times), np.nan, times), TimeAxis(unit=unit_seconds)


def _get_zone_name(zone: tzinfo) -> str | None:
    """Return the IANA name of ``zone``, or else its UTC offset if that is constant."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo, or pandas 2's pytz
    if name:
        return name
    offset = zone.utcoffset(None)
    return None if offset is None else str(timezone(offset))


def _convert_to_float64(column: pd.Series) -> Floats:
    """Convert to float64. A float32 becomes the decimal that it prints as, so 0.3 equals 0.3."""
    if column.dtype.kind != "f" or column.dtype.itemsize == np.dtype(float).itemsize:
        return column.to_numpy(dtype=float, na_value=np.nan)
    numbers = column.to_numpy(dtype=np.float32, na_value=np.nan)
    codes, unique_numbers = pd.factorize(numbers, use_na_sentinel=False)
    decimals = pa.array(unique_numbers).cast(pa.string()).cast(pa.float64())
    is_integral = unique_numbers == np.floor(unique_numbers)
    return np.where(is_integral, unique_numbers, decimals)[codes]


def _convert_to_zone(column: pd.Series, zone: str) -> pd.Series:
    """Convert aware datetimes to ``zone``, and interpret naive ones as local times there."""
    if column.dtype.kind != "M":
        raise ValueError(f"Column {column.name!r} holds no dates, so time_zone= does not apply.")
    try:
        if column.dt.tz is not None:
            return column.dt.tz_convert(zone)
        localized = column.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    except KeyError:
        raise ValueError(f"time_zone={zone!r} is unknown. Give one like 'Europe/Paris'.") from None
    invalid_count = localized.isna().sum() - column.isna().sum()
    if invalid_count:
        raise ValueError(
            f"{column.name!r} has {invalid_count} time(s) in an hour that daylight saving skips or "
            f"repeats in {zone}. Write the times with UTC offsets, such as +02:00."
        )
    return localized
