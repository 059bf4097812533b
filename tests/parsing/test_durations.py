"""A duration written as text is parsed correctly, or rejected."""

import pandas as pd
import pytest

from sklearn_caat import Cohort
from sklearn_caat._parsing._duration_parser import parse_duration

VALID_HOURS = {
    "PT1.5H": 1.5,
    "PT1,5H": 1.5,
    "P0.5D": 12,
    "PT90M": 1.5,
    "P1W2DT3H": 219,
    "P0Y0M1DT0H0M3600S": 25,
    "PT100H": 100,
    "-PT1H30M": -1.5,
    "P1DT-2H": 22,
    "47:30": 47.5,
    "-01:30": -1.5,
    "2 days 04:00": 52,
    "-1 days +22:00:00": -2,
    "1 day, 2:00:00": 26,
    "1.5h 30min": 2,
}
INVALID = ["P6M", "P1Y", "P1Y2DT3H", "P", "P1DT", "P1H", "1,5h", "1 5h", "1.2.3h", "6M", "24"]


def read_last_time(text):
    table = pd.DataFrame({"id": 1, "t": ["-P9D", "-P8D", text], "hr": [60, 65, 70]})
    return Cohort.from_wide(table, subject="id", time="t").to_events()["time"].max()


@pytest.mark.parametrize(("text", "hours"), VALID_HOURS.items())
def test_duration_is_parsed(text, hours):
    assert parse_duration(text, "step") == read_last_time(text) == pd.Timedelta(hours, "h")


@pytest.mark.parametrize("text", INVALID)
def test_invalid_duration_is_rejected(text):
    with pytest.raises(ValueError, match=r"step=.* in days"):
        parse_duration(text, "step")
    with pytest.raises(ValueError, match=r"'t' cannot be read.* in days"):
        read_last_time(text)


@pytest.mark.parametrize("method", ["first", "every"])
def test_window_uses_the_same_parser(method):
    table = pd.DataFrame({"id": 1, "t": [0, 1, 2, 3], "hr": [60, 65, 70, 75]})
    apply_window = getattr(Cohort.from_wide(table, subject="id", time="t", time_unit="h"), method)
    assert apply_window("PT1.5H").lengths.tolist() == apply_window("90min").lengths.tolist()
    with pytest.raises(ValueError, match="in days"):
        apply_window("P6M")
