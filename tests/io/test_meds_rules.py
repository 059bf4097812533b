"""MEDS splits, events at birth and unrestricted codes and text, in memory and on disk."""

import pickle

import pandas as pd
import pytest

from sklearn_caat import Cohort
from sklearn_caat.cohort import check_held_out
from sklearn_caat.datasets import read_meds

BIRTH_TIME = pd.Timestamp("2020-03-01 09:30")
DAY = pd.Timedelta(1, "D")


@pytest.fixture(params=["read_meds", "convert"])
def build_cohort(request, tmp_path):
    def write_and_read(rows, splits=None, **options):
        columns = ["subject_id", "time", "code", "numeric_value", "text_value"]
        events = pd.DataFrame([dict(zip(columns, row, strict=False)) for row in rows])
        (tmp_path / "data").mkdir()
        for subject_id, shard in events.groupby("subject_id"):
            shard.to_parquet(tmp_path / "data" / f"{subject_id}.parquet")
        if splits:
            (tmp_path / "metadata").mkdir()
            table = pd.DataFrame({"subject_id": list(splits), "split": list(splits.values())})
            table.to_parquet(tmp_path / "metadata" / "subject_splits.parquet")
        if request.param == "convert":
            return Cohort.convert(tmp_path, tmp_path / "cohort", **options)
        return read_meds(tmp_path, **options).data

    return write_and_read


@pytest.fixture
def split_cohort(build_cohort):
    rows = [(subject_id, BIRTH_TIME, "HR", 60 + subject_id) for subject_id in range(4)]
    return build_cohort(rows, {3: "train", 1: "held_out", 0: "tuning", 9: "train"})


def test_splits_follow_their_samples(split_cohort):
    assert split_cohort.splits.tolist() == ["tuning", "held_out", "", "train"]
    X = pickle.loads(pickle.dumps(split_cohort[1:].at([3, 1, 3], BIRTH_TIME)))
    assert X.splits.tolist() == ["train", "held_out", "train"]
    assert split_cohort.select_split(["train", "tuning"]).subjects.tolist() == [0, 3]
    with pytest.raises(ValueError, match="no split 'test'"):
        split_cohort.select_split("test")


def test_held_out_must_be_named(split_cohort):
    ages = pd.DataFrame({"subject_id": [1, 7], "years": [50, 60]})
    ages = Cohort.from_wide(ages, subject="subject_id", time=None, static=["years"])
    for X in split_cohort, split_cohort[[1]], Cohort.combine([ages, split_cohort]):
        with pytest.raises(ValueError, match=r"1 of \d samples are in the MEDS split 'held_out'"):
            check_held_out(X)
    check_held_out(split_cohort[split_cohort.splits != "held_out"])
    check_held_out(split_cohort.select_split(["train", "held_out"]).first("1D"))


def test_events_at_birth_are_hidden_before_birth(build_cohort):
    rows = [(1, BIRTH_TIME - 90 * DAY, "SCAN")]
    for subject_id in 1, 2:
        rows += [(subject_id, BIRTH_TIME, code) for code in ("MEDS_BIRTH", "PRETERM")]
        rows += [(subject_id, pd.NaT, "SITE"), (subject_id, BIRTH_TIME + DAY, "VISIT")]
    X = pickle.loads(pickle.dumps(build_cohort(rows)))
    samples = X.at([1, 1, 2, 2], [BIRTH_TIME - DAY, BIRTH_TIME] * 2)
    assert samples.to_static()["PRETERM"].notna().tolist() == [False, True, False, True]
    assert samples.to_static()["SITE"].all()
    assert samples.lengths.tolist() == [1, 1, 0, 0]
    assert X.first("1D").to_static()["PRETERM"].notna().tolist() == [False, True]
    assert Cohort.combine([X, X]).until(BIRTH_TIME - DAY).to_static()["PRETERM"].isna().all()


@pytest.mark.parametrize("code", ["AGE", "age"])
def test_code_named_age_is_separate_from_the_derived_age(build_cohort, code):
    X = build_cohort([(1, BIRTH_TIME, "MEDS_BIRTH"), (1, BIRTH_TIME + 800 * DAY, code, 26)])
    values = X.to_events().set_index("variable")["value"]
    assert values.to_dict() == {"age": 2, f"{code}//code": 26}


def test_derived_age_is_known_with_the_first_known_event(build_cohort):
    day = pd.Timestamp("2022-05-01")
    rows = [(1, day, "DRUG"), (1, day + DAY / 3, "HR", 70)]
    X = build_cohort([(1, BIRTH_TIME, "MEDS_BIRTH"), *rows])
    assert X.first("1h").to_events()["variable"].tolist() == ["age", "HR"]


@pytest.mark.parametrize(
    "texts",
    [
        ("5 mg", "10 mL"),
        ("2019-12-11", "12/31/2019 08:00"),
        ("1,234", "5,678"),
        ("1.23E+18", "inf"),
        ("3 days 04:00:00", "1 days 00:00:00"),
    ],
)
def test_any_text_value_is_read(build_cohort, texts):
    rows = [(i, BIRTH_TIME + j * DAY, "ORDER", None, texts[j]) for i in range(3) for j in (0, 1)]
    assert build_cohort(rows).describe().loc["ORDER", "count"] == 6
