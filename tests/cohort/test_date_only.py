"""An event with only a date is known at the end of that day."""

import pickle
from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_caat import CAATEmbedder, Cohort
from sklearn_caat.datasets import read_meds

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROLES = {"subject": "id", "time": "t", "variable": "code"}
TIMESTAMPS = [(1, "2024-03-01 06:00", "hr"), (1, "2024-03-02 00:00", "hr")]
DATES = [(1, "2024-03-01", "saline"), (1, "2024-03-02", "morphine")]


def make_table(rows):
    return pd.DataFrame(rows, columns=["id", "t", "code"])


def make_cohort(rows, **options):
    return Cohort.from_long(make_table(rows), **ROLES, **options)


def list_codes(X):
    return X.to_events()["variable"].tolist()


def build_cohort(source, rows, directory, **options):
    table = make_table(rows)
    parsed = table.assign(t=pd.to_datetime(table["t"], format="ISO8601"))
    if source == "text":
        return Cohort.from_long(table, **ROLES, **options)
    if source == "datetime":
        return Cohort.from_long(parsed, **ROLES, **options)
    if source == "combine":
        parts = [Cohort.from_long(part, **ROLES, **options) for _, part in parsed.groupby("code")]
        return Cohort.combine(parts)
    if source == "csv":  # a date is written with 00:00:00 beside timestamps
        parsed.to_csv(directory / "events.csv", index=False)
        return Cohort.read(directory / "events.csv", **ROLES, **options)
    (directory / "data").mkdir()
    if source == "convert":
        for index in parsed.index:
            parsed.loc[[index]].to_parquet(directory / "data" / f"{index}.parquet")
        return Cohort.convert(directory / "data", directory / "cohort", **ROLES, **options)
    parsed = parsed.set_axis(["subject_id", "time", "code"], axis=1)
    for subject, shard in parsed.groupby("subject_id"):
        shard.to_parquet(directory / "data" / f"{subject}.parquet")
    if source == "convert_meds":
        return Cohort.convert(directory, directory / "cohort", **options)
    return read_meds(directory, **options).data


SOURCES = ["text", "datetime", "combine", "csv", "convert", "meds", "convert_meds"]


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize("source", SOURCES)
def test_date_among_timestamps_is_hidden_until_the_day_ends(source, zone, tmp_path):
    X = build_cohort(source, TIMESTAMPS + DATES, tmp_path, time_zone=zone)
    for cutoff in "2024-03-02", "2024-03-02 08:00", "2024-03-02 23:59":
        assert list_codes(X.until(cutoff)) == ["hr", "saline", "hr"]
        assert list_codes(X.at([1], [pd.Timestamp(cutoff)])) == ["hr", "saline", "hr"]
    assert list_codes(X.until("2024-03-03"))[-1] == "morphine"
    assert list_codes(X.first("12h")) == ["hr"]
    assert list_codes(X.first("18h")) == ["hr", "saline", "hr"]
    assert X.every("12h").lengths.tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize("zone", [None, "Asia/Kathmandu"])
@pytest.mark.parametrize("source", SOURCES)
def test_cohort_of_dates_includes_the_day_only_for_a_date_cutoff(source, zone, tmp_path):
    X = pickle.loads(pickle.dumps(build_cohort(source, DATES, tmp_path, time_zone=zone)))
    for cutoff in "2024-03-02", pd.Timestamp("2024-03-02"), date(2024, 3, 2):
        assert list_codes(X.until(cutoff)) == ["saline", "morphine"]
    for cutoff in "2024-03-02 08:00", "2024-03-02 00:00":
        assert list_codes(X.until(cutoff)) == list_codes(X.at([1], cutoff)) == ["saline"]
    days = pd.date_range("2024-03-01", periods=2, tz=zone)
    assert X.to_events()["time"].tolist() == days.tolist()
    labels = pd.Series([1, 0], pd.MultiIndex.from_product([[1], days[::-1]]))
    for samples in X.at([1, 1], days), X.every("1D"):
        assert samples.lengths.tolist() == [1, 2]
        assert samples.align(labels).tolist() == [0, 1]
    assert X.first("1D").lengths.tolist() == [2]
    assert X.every("12h").lengths.tolist() == [1, 1, 2]


@pytest.mark.parametrize(
    ("cutoffs", "expected"),
    [
        (["2024-03-02 00:00", "2024-03-02 08:00"], [1, 1]),
        (["2024-03-02 00:00", "2024-03-02 00:00"], [1, 1]),
        (["2024-03-02", "2024-03-02"], [2, 2]),
        ([datetime(2024, 3, 2), datetime(2024, 3, 2, 8)], [1, 1]),
        ([datetime(2024, 3, 2), datetime(2024, 3, 2)], [2, 2]),
    ],
)
def test_cutoffs_with_a_time_of_day_are_not_dates(cutoffs, expected):
    X = make_cohort([(subject, *row[1:]) for subject in (1, 2) for row in DATES])
    assert X.until(pd.Series(cutoffs, [1, 2])).lengths.tolist() == expected
    assert X.at([1, 2], cutoffs).lengths.tolist() == expected


@pytest.mark.parametrize(("subject_count", "expected"), [(2, 1), (6, 0)])
@pytest.mark.parametrize("source", SOURCES)
def test_midnight_is_read_alike_for_all_subjects(source, subject_count, expected, tmp_path):
    rows = [(subject, "2024-01-01 00:00", "lactate") for subject in range(subject_count)]
    X = build_cohort(source, [*rows, (0, "2024-01-05 10:00", "lactate")], tmp_path)
    assert X.until("2024-01-01 08:00").lengths.tolist() == [expected] * subject_count


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
@pytest.mark.parametrize(("step", "row_count"), [("1h", 25), ("12h", 3)])
def test_regular_series_from_midnight_keeps_its_times(step, row_count, zone):
    times = pd.date_range("2024-01-01", periods=row_count, freq=step, tz=zone)
    X = make_cohort([(subject, time, "hr") for subject in range(20) for time in times])
    assert X.to_events()["time"].tolist() == times.tolist() * 20


def test_midnight_among_prediction_times_is_a_timestamp():
    times = pd.date_range("2024-03-01 16:00", periods=3, freq="8h")
    assert make_cohort(DATES).at([1] * 3, times).lengths.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    "times",
    [
        ["2024-03-01 06:00", "2024-03-02 00:00", "2024-03-02"],
        ["13.03.2024 06:00", "14.03.2024 00:00", "14.03.2024"],
        [202403010600, 202403020000, 20240302],
        [datetime(2024, 3, 1, 6), datetime(2024, 3, 2), date(2024, 3, 2)],
    ],
)
def test_written_date_is_distinguished_from_midnight_in_one_variable(times):
    X = Cohort.from_wide(
        pd.DataFrame({"id": 1, "t": times, "hr": [1, 2, 3]}), subject="id", time="t"
    )
    assert X.first("26h").to_events()["value"].tolist() == [1, 2]


def test_visit_at_midnight_is_not_split():
    times = pd.to_datetime(["2024-03-01 00:00", "2024-03-01 06:00", "2024-03-02 00:00"])
    columns = {"hr": [70, 80, None], "height": [170, None, None], "dose": [None, None, 5]}
    X = Cohort.from_wide(pd.DataFrame({"id": 1, "t": times, **columns}), subject="id", time="t")
    assert list_codes(X.until("2024-03-02 08:00")) == ["height", "hr", "hr"]


def test_dense_modality_with_dates_is_hidden_until_the_day_ends():
    day = pd.to_datetime(["2024-03-02"])
    vitals = pd.DataFrame({"id": [1], "t": "2024-03-01 06:00", "hr": 70})
    added = Cohort.from_wide(vitals, subject="id", time="t").with_modality(
        "omics", [[1.0]], subjects=[1], times=day
    )
    arrays = Cohort.from_arrays({"omics": [[[1.0]]]}, times=day)
    for X in added, arrays:
        assert "omics_0" not in list_codes(X.until("2024-03-02 08:00"))
        assert "omics_0" in list_codes(X.until("2024-03-03"))


def test_modality_with_timestamps_makes_a_date_cutoff_midnight():
    X = make_cohort(DATES).with_modality("ecg", [[1.0]], subjects=[1], times=["2024-03-02 09:00"])
    assert list_codes(X.until("2024-03-02")) == ["saline"]


def test_month_is_known_at_its_end():
    X = make_cohort([(1, "2024-01", "a"), (1, "2024-02", "b")], time_format="%Y-%m")
    assert list_codes(X.until("2024-02-15")) == ["a"]
    assert list_codes(X.until("2024-02")) == ["a", "b"]


@pytest.mark.parametrize(
    ("zone", "day", "expected"),
    [
        ("Europe/Paris", "2024-03-31", "2024-03-31 21:59:59"),
        ("America/Santiago", "2024-04-06", "2024-04-07 03:59:59"),  # 23:00 is repeated
        ("America/Santiago", "2024-09-07", "2024-09-08 03:59:59"),  # midnight is skipped
    ],
)
def test_day_ends_in_the_time_zone_of_the_cohort(zone, day, expected):
    X = make_cohort([(1, "2024-01-01 08:00", "hr"), (1, day, "drug")], time_zone=zone)
    assert X.to_events()["time"].iloc[-1] == pd.Timestamp(expected, tz="UTC")


def test_embedding_does_not_depend_on_whether_other_subjects_have_timestamps():
    other_rows = [(2, "2024-03-01 07:00", "hr"), (2, "2024-03-01 19:00", "hr")]
    table = make_table([*DATES, (1, "2024-03-04", "saline"), *other_rows])
    table["t"] = pd.to_datetime(table["t"], format="ISO8601")
    together = Cohort.from_long(table, **ROLES)
    alone = Cohort.from_long(table[table["id"] == 1], **ROLES)
    embedder = CAATEmbedder(max_epochs=0, random_state=0).fit(together)
    expected = np.asarray(embedder.transform(alone.until("2024-03-04 08:00")))
    actual = np.asarray(embedder.transform(together.until("2024-03-04 08:00")[:1]))
    assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float[pyarrow]"])
def test_float32_time_equals_its_decimal(dtype):
    X = Cohort.from_long(make_table([(1, 0, "a"), (1, 0.3, "b")]).astype({"t": dtype}), **ROLES)
    assert list_codes(X.until(0.3)) == list_codes(X.first(np.float32(0.3))) == ["a", "b"]


def test_window_that_starts_with_a_date_does_not_end_late():
    times = ["2020-01-01", "2020-01-02 00:00:00.5", "2020-01-02 22:00"]
    events = pd.DataFrame({"id": 1, "t": times, "code": ["admit", "dose", "scan"]})
    X = Cohort.from_long(events, subject="id", time="t", variable="code")
    assert X.first("25h").to_events()["variable"].tolist() == ["admit", "dose"]
