import tempfile
from datetime import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sklearn_caat._records import TEXT_DTYPE
from sklearn_caat.datasets import read_meds
from tests.support.records import list_events

T = pd.Timestamp
ROWS = [
    (1, None, "GENDER//F", None, None),
    (1, None, "ALLERGY//nuts", None, None),
    (1, None, "ALLERGY//latex", None, None),
    (1, None, "EDUCATION", 12, None),
    (1, "1950-06-15", "MEDS_BIRTH", None, None),
    (1, "2020-06-01 08:00", "DX//I10", None, None),
    (1, "2020-06-01 08:00", "DX//E11", None, None),
    (1, "2020-06-14 23:00", "HR", 80, "eighty"),
    (1, "2020-06-15", "HR", None, ">180"),
    (1, "2020-07-01", "RHYTHM", None, "None"),
    (1, "2020-08-01", "MEDS_DEATH", None, None),
    (2, "2021-01-01", "HR", 60, None),
    (3, "1990-01-01", "MEDS_BIRTH", None, None),
]


def make_events(rows=ROWS):
    events = pd.DataFrame(
        rows, columns=["subject_id", "time", "code", "numeric_value", "text_value"]
    )
    events["time"] = pd.to_datetime(events["time"], format="ISO8601")
    return events.astype(
        {"time": "datetime64[us]", "numeric_value": "float32", "text_value": TEXT_DTYPE}
    )


def write_parquet(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(path)


def read_single_shard(frame):
    with tempfile.TemporaryDirectory() as directory:
        write_parquet(frame, Path(directory, "data", "0.parquet"))
        return read_meds(directory).data


def make_labels(subjects, times, **values):
    return pd.DataFrame(
        {"subject_id": subjects, "prediction_time": pd.to_datetime(times), **values}
    )


@pytest.fixture
def root(tmp_path):
    events = make_events()
    write_parquet(
        events[events["subject_id"] == 1].assign(extra="x"), tmp_path / "data/a/deep/0.parquet"
    )
    write_parquet(
        events[events["subject_id"] > 1].drop(columns="text_value"), tmp_path / "data/b.parquet"
    )
    write_parquet(events[:0], tmp_path / "data/empty.parquet")
    splits = pd.DataFrame({"subject_id": [2, 1], "split": ["held_out", "train"]})
    write_parquet(splits, tmp_path / "metadata/subject_splits.parquet")
    return tmp_path


def test_without_labels_each_subject_is_a_sample(root):
    meds = read_meds(root)
    assert list_events(meds.data, 0) == [
        (None, "ALLERGY//latex", None),
        (None, "ALLERGY//nuts", None),
        (None, "EDUCATION", 12),
        (None, "GENDER//F", None),
        (T("2020-06-01 08:00"), "age", 69),
        (T("2020-06-01 08:00"), "DX//E11", None),
        (T("2020-06-01 08:00"), "DX//I10", None),
        (T("2020-06-14 23:00"), "HR", 80),
        (T("2020-06-15"), "age", 70),
        (T("2020-06-15"), "HR", ">180"),
        (T("2020-07-01 23:59:59"), "RHYTHM", "None"),
    ]
    assert list_events(meds.data, 1) == [(T("2021-01-01"), "HR", 60)]
    assert list_events(meds.data, 2) == []
    assert meds.outcomes.index.equals(meds.data.index)
    assert meds.outcomes["died"].tolist() == [1, 0, 0]
    assert meds.outcomes["death_time"].dropna().to_dict() == {1: T("2020-08-01")}
    assert meds.outcomes["split"].fillna("").tolist() == ["train", "held_out", ""]


@pytest.mark.parametrize("rows", [ROWS[:4], ROWS[4:5]])
def test_shard_may_have_no_timed_events(rows):
    X = read_single_shard(make_events(rows))
    assert X.lengths.tolist() == [0]


def test_row_order_does_not_matter():
    X = read_single_shard(make_events(ROWS))
    reversed_cohort = read_single_shard(make_events(ROWS[::-1]))
    assert list_events(X, 0) == list_events(reversed_cohort, 2)


@pytest.mark.parametrize(
    "prediction_time", ["1940-01-01", "2020-06-01 08:00", "2020-06-14 23:30", "2020-06-15"]
)
def test_later_events_do_not_change_earlier_samples(prediction_time):
    events = make_events([*ROWS, (1, "1930-01-01 08:00", "PRENATAL", None, None)])
    is_later = events["time"] > prediction_time
    altered = events.assign(
        numeric_value=events["numeric_value"].mask(is_later, 5),
        time=events["time"].mask(is_later, events["time"] + pd.Timedelta(400, "D")),
    )
    altered.loc[events["code"] == "MEDS_BIRTH", "time"] = events["time"]
    visible_events = [
        list_events(read_single_shard(rows).at([1], [T(prediction_time)]), 0)
        for rows in (events, altered, events[~is_later])
    ]
    assert visible_events[0] == visible_events[1] == visible_events[2]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("boolean_value", [True, False, True]),
        ("integer_value", [3, 1, 2]),
        ("float_value", [0.5, 1.5, 2.5]),
        ("categorical_value", ["home", "None", "ward"]),
    ],
)
def test_with_labels_each_label_is_a_sample(root, column, values):
    empty = dict.fromkeys(["boolean_value", "integer_value", "float_value", "categorical_value"])
    times = ["2020-06-15 00:00", "2020-01-01 00:00", "2020-06-01 08:00"]
    task = make_labels([1, 2, 1], times, **empty | {column: values})
    for shard, rows in enumerate([task[:2], task[:0], task[2:]]):
        write_parquet(rows, root / f"tasks/one/{shard}.parquet")
    meds = read_meds(root, root / "tasks/one")
    assert meds.outcomes.columns.tolist() == [column, "split"]
    assert meds.outcomes[column].tolist() == values
    assert meds.outcomes.index.tolist() == list(zip([1, 2, 1], map(T, times), strict=True))
    assert meds.data.lengths.tolist() == [3, 0, 1]
    assert meds.data.groups.tolist() == [1, 2, 1]
    assert meds.data.events.start[0] == meds.data.events.start[2]
    assert read_meds(root, task, split="train").outcomes[column].tolist() == values[::2]


def test_split_and_modalities_options_apply(root):
    X = read_meds(root, split=["held_out"], modalities={"vitals": ["HR"]}).data
    assert (X.subjects.tolist(), X.modalities) == ([2], ["vitals"])
    with pytest.raises(ValueError, match=r"no split 'test'.*'held_out'"):
        read_meds(root, split="test")
    (root / "metadata/subject_splits.parquet").unlink()
    assert "split" not in read_meds(root).outcomes
    with pytest.raises(FileNotFoundError, match="subject_splits"):
        read_meds(root, split="train")


def test_invalid_input_raises(root):
    with pytest.raises(FileNotFoundError, match="holds data/"):
        read_meds(root / "data")
    with pytest.raises(ValueError, match="1 of 2 labels"):
        read_meds(root, make_labels([1, 9], ["2020-01-01"] * 2))
    with pytest.raises(ValueError, match="no column 'prediction_time'"):
        read_meds(root, pd.DataFrame({"subject_id": [1]}))
    with pytest.raises(ValueError, match="'code' is empty in 1 row"):
        read_single_shard(make_events([*ROWS, (1, None, None, None, None)]))
    write_parquet(
        make_events().rename(columns={"subject_id": "patient_id"}), root / "data/old.parquet"
    )
    with pytest.raises(ValueError, match=r"old.parquet.* no column 'subject_id'"):
        read_meds(root)


def test_real_demo_has_expected_samples_and_lengths(data_home):
    root = data_home / "mimic4_demo_meds"
    task = read_meds(root, root / "tasks" / "ICU Mortality first 24h.parquet")
    X = task.data
    assert (len(X), len(set(X.groups)), task.outcomes["boolean_value"].sum()) == (74, 56, 9)
    assert not {"MEDS_DEATH", "MEDS_BIRTH"} & set(X.variables.name)
    events = pd.read_parquet(root / "data", columns=["subject_id", "time", "code"])
    events = events[~events["code"].isin(["MEDS_BIRTH", "MEDS_DEATH"])].dropna(subset="time")
    is_midnight = events["time"] == events["time"].dt.normalize()
    # A code's midnights are dates if they are over three times as frequent as any other minute.
    timed = events[~is_midnight & (events["time"].dt.time != time(23, 59, 59))]
    minutes = timed["time"].dt.hour * 60 + timed["time"].dt.minute
    peak_counts = timed.groupby(["code", minutes]).size().groupby("code").max()
    midnight_counts = is_midnight.groupby(events["code"]).transform("sum")
    is_date = is_midnight & (midnight_counts > 3 * events["code"].map(peak_counts).fillna(0))
    events.loc[is_date, "time"] += np.timedelta64(86_399, "s")
    events = events.drop_duplicates(["subject_id", "time"])
    expected = [((events["subject_id"] == s) & (events["time"] <= t)).sum() for s, t in X.index]
    np.testing.assert_array_equal(X.lengths, expected)
