"""A static covariate is not visible before it was recorded."""

import pickle

import pandas as pd
import pytest

from sklearn_caat import Cohort

ROLES = {"subject": "id", "time": "t"}
VITALS = pd.DataFrame({"id": [1, 1, 2, 2], "t": [0, 5, 0, 5], "hr": [70, 71, 80, 82]})
FOLLOW_UP = pd.DataFrame({"id": [2, 1], "t": [500, 0], "crp": [3, 4], "stage": ["iv", "i"]})
LATE_ERROR = r"'stage' is first known after the first row of 1 subject"


def make_cohort(table, **options):
    return Cohort.from_wide(table, **ROLES, **options)


def convert_cohort(table, directory):
    table.melt(["id", "t"]).astype({"value": str}).to_parquet(directory / "0.parquet")
    roles = ROLES | {"variable": "variable", "value": "value"}
    return Cohort.convert(directory / "0.parquet", directory / "cohort", **roles, static=["stage"])


def test_combine_rejects_a_covariate_recorded_after_the_first_event(tmp_path):
    late = make_cohort(FOLLOW_UP, static=["stage"])
    renamed = make_cohort(FOLLOW_UP.rename(columns={"stage": "s"}), static=["s"])
    for X in (
        late,
        pickle.loads(pickle.dumps(late)),
        Cohort.combine([late, make_cohort(FOLLOW_UP[["id", "t", "crp"]])]),
        renamed.recode(pd.DataFrame({"variable": ["s"], "to": ["stage"]})),
        make_cohort(FOLLOW_UP.drop(columns="crp"), static=["stage"]),
        convert_cohort(FOLLOW_UP, tmp_path),
    ):
        with pytest.raises(ValueError, match=LATE_ERROR):
            Cohort.combine([make_cohort(VITALS), X])


def test_earlier_modality_rejects_a_late_covariate():
    X = make_cohort(FOLLOW_UP, static=["stage"])
    with pytest.raises(ValueError, match=LATE_ERROR):
        X.with_modality("omics", [[1.0]], subjects=[2], times=[0])


def test_combine_accepts_a_covariate_that_any_table_has_at_the_start():
    late = make_cohort(FOLLOW_UP, static=["stage"])
    vitals = make_cohort(VITALS)
    for cohorts in (
        [make_cohort(VITALS.assign(stage=["i", "i", "iv", "iv"]), static=["stage"]), late],
        [vitals, late, Cohort.from_wide(FOLLOW_UP, subject="id", time=None, static=["stage"])],
        [vitals, make_cohort(FOLLOW_UP.drop(columns="stage"), static=FOLLOW_UP[["id", "stage"]])],
    ):
        assert Cohort.combine(cohorts).to_static()["stage"].tolist() == ["i", "iv"]


@pytest.mark.parametrize("day", ["2024-03-01", pd.Timestamp("2024-03-01")])
def test_covariate_with_only_a_date_is_known_at_the_end_of_that_day(day):
    staging = make_cohort(FOLLOW_UP[:1].assign(t=day), static=["stage"])
    with pytest.raises(ValueError, match=LATE_ERROR):
        Cohort.combine([make_cohort(VITALS.assign(t="2024-03-01 08:00")), staging])
    assert len(Cohort.combine([make_cohort(VITALS.assign(t=day)), staging])) == 2
