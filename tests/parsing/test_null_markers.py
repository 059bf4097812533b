"""Null markers, placeholder dates, footers and unusual types in id and time columns."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sklearn_caat import Cohort

ROLES = {"subject": "id", "time": "t"}
LONG_ROLES = ROLES | {"variable": "name", "value": "value"}


def make_events(times, ids=1):
    return pd.DataFrame({"id": ids, "t": times, "name": "hr", "value": 60 + np.arange(len(times))})


@pytest.fixture(params=["from_long", "read", "convert"])
def build_cohort(request, tmp_path_factory):
    def build(table, **options):
        directory = tmp_path_factory.mktemp("input")
        if request.param == "from_long":
            return Cohort.from_long(table, **LONG_ROLES, **options)
        if request.param == "read":
            table.to_csv(directory / "events.csv", index=False)
            return Cohort.read(directory / "events.csv", **LONG_ROLES, **options)
        table.to_parquet(directory / "events.parquet")
        return Cohort.convert(
            directory / "events.parquet", directory / "X", **LONG_ROLES, **options
        )

    return build


@pytest.mark.parametrize("marker", ["NULL", "Null", "(null)", "NA", "None", r"\N", ".", "\0", "-"])
def test_null_marker_is_not_a_subject(build_cohort, marker):
    with pytest.raises(ValueError, match="'id' is empty in 2 row"):
        build_cohort(make_events([0, 1, 2, 3], ["1", marker, marker, "2"]))


def test_null_marker_is_not_a_patient():
    table = make_events([0, 1, 2], [1, 2, 3]).assign(patient=["a", "NULL", "NULL"])
    with pytest.raises(ValueError, match="is empty"):
        Cohort.from_long(table, **LONG_ROLES, groups="patient")


def test_nul_character_is_a_null_value():
    table = pd.DataFrame({"id": 1, "t": [0, 1, 2], "rhythm": ["sinus", "\0", "paced"]})
    assert Cohort.from_wide(table, **ROLES).to_events()["value"].tolist() == ["sinus", "paced"]


@pytest.mark.parametrize(
    ("times", "missing"),
    [
        ([0, 5, -999], [-999]),
        ([0, 5, 9999], ["9999"]),
        (["0", "5", "unknown"], ["Unknown"]),
        ([20240101, 20240102, 99999999], [99999999]),
        (["2024-01-01", "2024-01-02", "0000-00-00"], []),
        (["2024-01-01", "2024-01-02", "None"], []),
        (["30/01/2024", "31/01/2024", "99/99/9999"], ["99/99/9999"]),
        (["30/01/2024", "31/01/2024", "11/11/2011"], ["2011-11-11"]),
        (pd.to_datetime([0, 1, 9], unit="D", utc=True), [pd.Timestamp("1970-01-10")]),
    ],
)
def test_listed_time_is_null(build_cohort, times, missing):
    with pytest.raises(ValueError, match=r"'t' has no time.* in 1 row"):
        build_cohort(make_events(times), missing=missing)


def test_listed_number_on_the_time_axis_is_a_time(build_cohort):
    assert build_cohort(make_events(range(10)), missing=[0, 5, 9]).lengths.tolist() == [10]


@pytest.mark.parametrize(
    "placeholder", ["1900-01-01 00:00", "1899-12-30 08:00", "1753-01-01", "1969-12-31 19:00"]
)
@pytest.mark.parametrize("row_count", [1, 9])
def test_placeholder_date_is_rejected(build_cohort, placeholder, row_count):
    times = [*pd.date_range("2020-03-01", periods=4), *[pd.Timestamp(placeholder)] * row_count]
    with pytest.raises(ValueError, match=rf"'t' has {row_count} event.* placeholder"):
        build_cohort(make_events(times))


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("1880-01-01", "2020-01-01", freq="YS"),
        pd.date_range("1900-01-01", periods=30, freq="h"),
        pd.date_range("1700-01-01", periods=30, freq="YS"),
        pd.date_range("2150-01-01", periods=3),
        pd.to_datetime(["1931-05-04", "2020-01-01", "2020-01-02"]),
    ],
)
def test_real_dates_are_accepted(build_cohort, times):
    assert build_cohort(make_events(times)).lengths.tolist() == [len(times)]


@pytest.mark.parametrize("ids", [["1", "2"], ["P01", "P02"], ["Ann Lee", "Bo Ek"]])
@pytest.mark.parametrize(
    "footer", ["Exported by J Smith,,", "(2 rows affected),,", "Total,1,9", "Printed on ward 3,5,"]
)
def test_footer_is_rejected(tmp_path, ids, footer):
    path = tmp_path / "visits.csv"
    path.write_text(f"id,t,hr\n{ids[0]},0,70\n{ids[1]},0,80\n{footer}\n")
    with pytest.raises(ValueError, match=r"footer|totals"):
        Cohort.read(path, **ROLES)


def test_footer_of_a_static_table_is_rejected():
    static = pd.DataFrame({"id": ["1", "2", "Confidential"], "age": [50, 60, None]})
    with pytest.raises(ValueError, match="'id' has a footer"):
        Cohort.from_long(make_events([0, 1], [1, 2]), **LONG_ROLES, static=static)


def test_last_subject_without_events_is_not_a_footer():
    table = pd.DataFrame({"id": ["P1", "P2", "P10"], "t": [0, 0, None], "hr": [70, 80, None]})
    assert Cohort.from_wide(table, **ROLES).lengths.tolist() == [1, 1, 0]


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.parametrize("number", [7, 10**22 + 1])
def test_whole_decimals_are_integers(convert, number):
    decimals = [Decimal(f"{number}.0000000000"), Decimal("20.0000000000")]
    table = convert({"id": decimals, "t": decimals[1:] * 2, "name": decimals})
    X = Cohort.from_long(table, **ROLES, variable="name")
    assert set(X.describe().index) == {str(number), "20"}
    for ids in [20, number], decimals[::-1]:
        assert X.align(pd.Series([1, 0], pd.Index(ids, name="id"))).tolist() == [0, 1]


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_bytes_are_decoded(convert):
    table = convert({"id": [b"a"], "t": [0], "name": [b"eyes"], "value": [b"open"]})
    events = Cohort.from_long(table, **LONG_ROLES).to_events()
    assert events.iloc[0].tolist() == ["a", 0, "eyes", "open"]


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.parametrize("name", ["id", "t", "name", "value"])
def test_nested_column_is_named(convert, name):
    columns = make_events([0, 1]).to_dict("list") | {name: [{"key": "a"}, {"key": "b"}]}
    with pytest.raises(ValueError, match=f"'{name}' holds lists, dicts"):
        Cohort.from_long(convert(columns), **LONG_ROLES)


def test_suggested_fix_for_multiindex_columns_works():
    columns = pd.MultiIndex.from_tuples([("id", ""), ("t", ""), ("hr", "mean")])
    table = pd.DataFrame([[1, 0, 70]], columns=columns)
    with pytest.raises(ValueError, match="MultiIndex") as caught:
        Cohort.from_wide(table, **ROLES)
    exec(str(caught.value).split("first: ")[1].removesuffix("."), {"table": table})
    assert Cohort.from_wide(table, **ROLES).describe().index.tolist() == ["hr_mean"]


def test_suggested_fix_for_date_and_time_columns_works():
    table = pd.DataFrame({"id": 1, "a": pd.Timestamp("2020-01-20"), "b": ["08:00", "20:00"]})
    table["hr"] = [70, 80]
    with pytest.raises(ValueError, match="one column") as caught:
        Cohort.from_wide(table, subject="id", time=["a", "b"])
    table["t"] = eval(str(caught.value).split("as in ")[1].removesuffix("."), {"table": table})
    X = Cohort.from_wide(table, **ROLES, drop=["a", "b"])
    assert X.until("2020-01-20 10:00").to_events()["value"].tolist() == [70]
