"""Decimal marks and dates are parsed identically by every entry point."""

from datetime import date

import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from sklearn_caat import Cohort
from sklearn_caat.cli import main
from tests.support.cohorts import ROLES
from tests.support.records import list_events
from tests.support.value_tables import NUMBERS, compute_summary, extract_values, make_value_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


DAY = pd.Timestamp("2022-05-17")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["2.500", "3,25", "4,5", "0,75"], [2500, 3.25, 4.5, 0.75]),
        (["2,500", "3.25", "4.5", "1,000,000"], [2500, 3.25, 4.5, 1e6]),
        (["2,500", "0,125", "<0,5", "1 200,5"], [2.5, 0.125, 0.5, 1200.5]),
    ],
)
def test_decimal_mark_is_inferred_from_numbers(build, cells, numbers):
    assert_allclose(extract_values(compute_summary(build(make_value_table(cells)))), numbers)


@pytest.mark.parametrize(
    "other_values",
    [
        ["36,37"],
        ["took 2,5 mg"],
        ["3,1", "8,4", "2,1", "none", "all", "left", "right"],
        ["21,11", "37,36", "48,18"],
    ],
    ids=lambda other_values: other_values[0],
)
def test_decimal_mark_is_inferred_only_from_numeric_cells(build, other_values):
    table = pd.concat(
        [
            make_value_table(["1.015", "1.020", "1.031", "1.008"]),
            make_value_table(other_values, "teeth"),
        ]
    )
    options = {"categorical": ["teeth"]} if len(other_values) == 3 else {}
    assert_allclose(
        compute_summary(build(table, **options))["x_first"][:2], [1.015, 1.031], rtol=1e-6
    )


def test_model_parses_numbers_with_its_fitted_decimal_mark(build):
    train = build(make_value_table(["2.400", "3,25", "4,5", "0,75", "1.900", "3.100"]))
    assert train.schema.decimal_mark == ","
    assert_allclose(
        extract_values(compute_summary(build(make_value_table(["2.300", "2.050"])), train)),
        [2300, 2050],
    )


@pytest.mark.parametrize(
    ("time_format", "cell", "number"), [("%d.%m.%Y", "1,5", 2300), ("%m.%d.%Y", "1.5", 2.3)]
)
def test_command_line_reuses_decimal_mark_and_date_order(
    tmp_path, monkeypatch, time_format, cell, number
):
    monkeypatch.chdir(tmp_path)
    train = make_value_table([cell + str(i % 10) for i in range(22)] + ["2.100", "2.900"])
    train["t"] = (DAY + pd.to_timedelta(train.index, "D")).strftime(time_format)
    train.to_csv("train.csv", sep=";", index=False)
    days = pd.to_datetime(["2022-03-04", "2022-04-02"])
    make_value_table(["2.300", "2"]).assign(t=days.strftime(time_format)).to_csv(
        "new.csv", sep=";", index=False
    )
    make_value_table([number, 2.0]).assign(t=days).to_parquet("plain.parquet")
    flags = [f"--{role}={column}" for role, column in ROLES.items()]
    assert main(["fit", "train.csv", *flags, "--epochs=0", "-o", "model"]) == 0
    for name in "new.csv", "plain.parquet":
        assert main(["embed", "model", name, "--steps", "-o", f"{name}.csv"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("new.csv.csv"), pd.read_csv("plain.parquet.csv"))


DAYS = [date(2019, 2, 27), date(2019, 3, 1)]


TIMES = {
    "integers": [20190227, 20190301],
    "floats": [20190227.0, 20190301.0],
    "with the hour": [201902270000, 201903010000],
    "day first": ["27.02.2019", "01.03.2019"],
    "month first": ["2/27/2019", "3/1/2019"],
    "SAS": ["27FEB2019:00:00:00", "01MAR2019:00:00:00"],
    "named month": ["February 27, 2019", "March 1, 2019"],
    "objects": DAYS,
    "date32": pd.array(DAYS, pd.ArrowDtype(pa.date32())),
    "date64": pd.array(DAYS, pd.ArrowDtype(pa.date64())),
    "category": pd.Categorical(["2019-02-27", "2019-03-01"]),
}


@pytest.mark.parametrize("build", ["wide", "csv", "parquet", "convert"], indirect=True)
@pytest.mark.parametrize("time_format", TIMES)
def test_date_representations_parse_identically(build, time_format):
    X = build(make_value_table([4, 5]).assign(t=TIMES[time_format]))
    assert [time for time, *_ in list_events(X, 0)] == [pd.Timestamp(day) for day in DAYS]


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["2016-11-05", "2016-12"], "partial"),
        (["2016-11", "2016-12"], "partial"),
        (["2016-11-05", "2017"], "partial"),
        (["11/2016", "12/2016"], "partial"),
        (["25/12/67", "25/12/70"], "two-digit"),
        (["25-Dec-68", "03-Jan-69"], "two-digit"),
        (["03/04/2016", "05/04/2016"], "day first"),
    ],
    ids=str,
)
def test_ambiguous_times_name_their_cause(build, times, cause):
    with pytest.raises(ValueError, match=f"'t'.*{cause}"):
        build(make_value_table([4, 5]).assign(t=times))


@pytest.mark.parametrize(
    "times", [["2016-11-25", "2016-11-25T09:30"], ["25/11/2016", "25/11/2016 9:30"]]
)
def test_date_among_timestamps_is_at_the_end_of_its_day(build, times):
    X = build(make_value_table([4, 5]).assign(t=times))
    assert [(time.hour, value) for time, _, value in list_events(X, 0)] == [(9, 5), (23, 4)]


def test_several_value_columns_are_rejected():
    with pytest.raises(ValueError, match="value= takes one column"):
        Cohort.from_long(make_value_table([4, 5]), **ROLES | {"value": ["value", "t"]})


@pytest.mark.parametrize("dose", ["12.5-25", "Januvia 50", "Decadron 10"])
def test_dose_is_not_parsed_as_a_date(build, dose):
    assert build(make_value_table([dose, dose])).describe().loc["x", "kind"] == "categorical"


@pytest.mark.parametrize(
    "time_format",
    [
        "%d-%b-%y %I.%M.%S.%f %p",
        "%Y-%m-%d %H:%M EST",
        "%b-%y",
        "%b %Y",
        "%Y年%m月%d日",
        "%A, %B %d, %Y",
        "%a %b %d %H:%M:%S %Y",
    ],
)
def test_dates_in_rare_formats_are_rejected_as_covariates(time_format):
    covariate = pd.Series(
        [DAY.strftime(time_format), None], pd.Index([0, 1], name="id"), name="dod"
    )
    with pytest.raises(ValueError, match="'dod' holds dates"):
        Cohort.from_long(make_value_table(NUMBERS), **ROLES, static=covariate)
