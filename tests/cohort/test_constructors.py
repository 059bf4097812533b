"""Construction of cohorts from tables and arrays, and the errors for invalid input."""

import datetime

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from sklearn_caat import Cohort
from tests.support.records import hash_contents

ROLES = {"subject": "id", "time": "t", "variable": "name", "value": "value"}
VISITS = pd.DataFrame(
    {"id": [2, 2, 1, 1], "t": [0, 5, 0, 3], "hr": [70, 80, None, 60], "eyes": list("abba")}
)


def make_long_cohort(values, **options):
    table = pd.DataFrame({"id": 1, "t": range(len(values)), "name": "x", "value": values})
    return Cohort.from_long(table, **ROLES, **options)


def make_wide_cohort(table=VISITS, **options):
    return Cohort.from_wide(table, **{"subject": "id", "time": "t"} | options)


def test_long_and_wide_tables_give_the_same_contents():
    melted = VISITS.melt(["id", "t"], var_name="name").dropna()
    assert hash_contents(Cohort.from_long(melted, **ROLES)) == hash_contents(make_wide_cohort())


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        pd.DataFrame.convert_dtypes,
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: table.astype(object),
        lambda table: table.astype({"id": "category"}),
        lambda table: table.set_index(["id", "t"]),
        lambda table: table[table.columns[::-1]],
    ],
)
@pytest.mark.parametrize("t", [VISITS["t"], pd.to_datetime(VISITS["t"], unit="D", utc=True)])
def test_all_table_types_give_the_same_cohort(convert, t):
    table = VISITS.assign(t=t)
    assert joblib.hash(make_wide_cohort(convert(table))) == joblib.hash(make_wide_cohort(table))


def test_input_table_is_neither_modified_nor_aliased():
    table = VISITS.copy()
    X = make_wide_cohort(table)
    initial_hash = joblib.hash(X)
    pd.testing.assert_frame_equal(table, VISITS)
    table.loc[:, ["id", "t", "hr"]] = 0
    assert joblib.hash(X) == initial_hash


@pytest.mark.parametrize(
    "times",
    [
        pd.to_timedelta([0, 2], "D"),
        pd.to_datetime(["1800-01-01", "1800-01-03"]),
        [datetime.date(2024, 2, 28), datetime.date(2024, 3, 1)],
        [pd.Timestamp("2024-01-01", tz="UTC"), pd.Timestamp("2024-01-03 01:00", tz="CET")],
        ["2024-02-28", "2024-03-01"],
        ["28/02/2024", "01/03/2024"],
        ["00:00", "48:00"],
    ],
)
def test_all_time_types_are_encoded_in_seconds(times):
    X = make_wide_cohort(pd.DataFrame({"id": 1, "t": times, "x": [1, 2]}))
    assert np.diff(X.events.time).tolist() == [2 * 86400]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1.5, 2], "numeric"),
        (["1.5", " 2 ", "1e3"], "numeric"),
        ([True, False], "numeric"),
        (["250", "250", "V10"], "categorical"),
        (["038", "250"], "categorical"),
        (["None", "To Pain"], "categorical"),
        (["slept well all night", "pain in the left arm"], "text"),
        ([None, None], "code"),
    ],
)
def test_variable_kind_is_inferred_from_values(values, kind):
    assert make_long_cohort(values).variables.kind.tolist() == [kind]


def test_declared_kinds_and_modalities_override_inference():
    X = make_wide_cohort(categorical="hr", text=["eyes"], modalities={"vitals": ["hr"]})
    assert X.describe()[["kind", "modality"]].to_numpy().tolist() == [
        ["text", "text"],
        ["categorical", "vitals"],
    ]
    with pytest.warns(UserWarning, match="Did you mean 'eyes'"):
        Cohort.from_long(VISITS.melt(["id", "t"], var_name="name"), **ROLES, text=["eyess"])


def test_variable_names_are_normalized():
    table = pd.DataFrame(
        {"id": 1, "t": [0, 1], "name": ["Pr\u00e9 Op", "pre\u0301  op "], "value": 1}
    )
    assert Cohort.from_long(table, **ROLES).describe()["count"].tolist() == [2]


def test_duplicates_are_dropped_and_ties_are_sorted():
    table = pd.DataFrame({"id": 1, "t": 0, "name": "hr", "value": [100, 80, 100]})
    assert Cohort.from_long(table, **ROLES).events.value.tolist() == [80, 100]


def test_censored_values_are_read_as_their_bound():
    X = make_long_cohort([">60", "<0.01", "45"])
    assert X.events.value.tolist() == [60, 0.01, 45]
    assert X.describe().loc["x", ["kind", "censored"]].tolist() == ["numeric", 2]


@pytest.mark.parametrize(
    "value_format",
    [
        *("{} kg", "{}kg", "{}%", "{} °C", "{} mmol/L", "{} x10^9/L", "{} mL/min/1.73 m2"),
        *("{} years", "{} beats per minute", "{}*", "{} H", "~{}", "${}", "{},5", "{}/80"),
    ],
)
@pytest.mark.parametrize("numbers", [[70], [70, 72, 70], range(60, 70)])
def test_numbers_with_a_unit_or_a_flag_are_numeric(value_format, numbers):
    values = [value_format.format(number) for number in numbers]
    for column in values, [*values, *values, *values, "unknown", "71"]:
        X = make_long_cohort(column)
        assert X.variables.kind.tolist() == ["numeric"]
        assert np.floor(X.events.value[: len(values)]).tolist() == list(numbers)


def test_numbers_in_an_unsupported_notation_warn():
    with pytest.warns(UserWarning, match="'x' look like numbers"):
        make_long_cohort([f"({number})" for number in range(60, 70)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [["1st", "2nd"], ["3a", "3b"], ["4 Spontaneously", "1 None"], ["V10", "038", "250.10"]],
)
def test_labels_that_begin_with_a_digit_are_categorical(values):
    assert make_long_cohort(values).describe().loc["x", "kind"] == "categorical"
    make_long_cohort(["2 mm", "3 mm"], categorical=["x"])


def test_subject_only_in_the_static_table_has_an_empty_history():
    X = make_wide_cohort(static=pd.DataFrame({"age": [50, 60]}, index=pd.Index([9, 1], name="id")))
    assert X.subjects.tolist() == [2, 1, 9]
    assert X.lengths.tolist() == [2, 2, 0]
    assert X.events.value[X.events.start[1:]].tolist() == [60, 50]


def test_subject_constant_column_is_flagged_unless_declared():
    table = VISITS.assign(died=[1, 1, 0, 0], site=3)
    assert make_wide_cohort(table).schema.constant == ("died",)
    assert make_wide_cohort(table, drop="died").schema.constant == ()
    assert make_wide_cohort(table, static="died").schema.constant == ()


def test_very_wide_modality_is_stored_dense():
    values = np.random.default_rng(0).random((4, 2001), dtype=np.float32)
    table = VISITS.join(pd.DataFrame(values, columns=[f"cg{i:04}" for i in range(2001)]))
    X = make_wide_cohort(table, modalities={"omics": table.columns[4:]})
    np.testing.assert_array_equal(X.blocks["omics"].values, values)
    assert X.variables.name.tolist() == ["eyes", "hr"]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (VISITS, {"subject": "idd"}, "Did you mean 'id'"),
        (VISITS, {"time": "id"}, "two roles"),
        (VISITS, {"drop": ["died"]}, "no column 'died'"),
        (VISITS, {"static": ["hr"]}, "changes over time.* for 1"),
        (VISITS, {"static": pd.DataFrame({"age": [5]})}, "row number"),
        (VISITS, {"static": pd.DataFrame({"age": 5}, ["a"])}, "shares no id"),
        (VISITS, {"static": pd.DataFrame({"id": 1, "age": [5, 6]})}, "several values"),
        (VISITS, {"groups": pd.Series({1: "a"}).rename_axis("id")}, "no entry for 1"),
        (VISITS, {"groups": pd.Series({1: "a", 2: None})}, "groups is empty"),
        (VISITS, {"modalities": {"a": ["hr"], "b": ["hr"]}}, "more than one modality"),
        (VISITS, {"modalities": {"static": ["hr"]}}, "reserved"),
        (VISITS, {"time_unit": "Y"}, "time_unit='Y'"),
        (VISITS[:0], {}, "empty"),
        (VISITS.assign(t=[0, None, None, 1]), {}, "'t' has no time.* 2 row"),
        (VISITS.assign(t=["1", "soon", "2", "3"]), {}, "'t' cannot be read.* row 2"),
        (VISITS.assign(t="today"), {}, "'t' cannot be read"),
        (VISITS.assign(t="01/02/2024"), {}, "time_format="),
        (VISITS.assign(id=["a", None, " ", "b"]), {}, "'id' is empty in 2 row"),
        (VISITS.assign(id=1e18), {}, "lost digits"),
        (VISITS.assign(hr=np.inf), {}, "'hr' holds 4 infinite"),
        (VISITS.assign(hr=["1", "2", "3", "-inf"]), {}, "'hr' holds 1 infinite"),
        (VISITS[["id", "t", "hr", "hr"]], {}, "same name"),
        (VISITS.assign(dod=pd.Timestamp(0)), {}, "'dod' holds dates"),
        (VISITS.assign(drugs=[["a"]] * 4), {}, "explode"),
        (VISITS.assign(note="x" * 1_000_001), {}, "limit is 1,000,000"),
    ],
)
def test_invalid_table_raises(table, options, message):
    with pytest.raises(ValueError, match=message):
        make_wide_cohort(table, **options)


def test_path_in_place_of_a_table_raises_type_error():
    with pytest.raises(TypeError, match=r"Cohort\.read"):
        make_wide_cohort("visits.csv")


@pytest.mark.parametrize("names", [np.arange(400), ["word " * 50] * 400])
def test_ids_or_notes_as_variable_names_raise(names):
    table = pd.DataFrame({"id": np.arange(400) // 10, "t": 0, "name": names, "value": 1})
    with pytest.raises(ValueError, match="ids or free text"):
        Cohort.from_long(table, **ROLES)


def test_arrays_round_trip_without_their_padding():
    array = np.arange(12.0).reshape(2, 3, 2)
    padded = array.copy()
    padded[1, 1:] = -50
    expected = array.copy()
    expected[1, 1:] = np.nan
    for X in (
        Cohort.from_arrays({"a": padded}, pad_value=-50),
        Cohort.from_arrays({"a": array[..., :1], "b": array[..., 1:]}, lengths=[3, 1]),
    ):
        np.testing.assert_array_equal(X, expected)
        assert X.to_frame().index.tolist() == [(0, 0), (0, 1), (0, 2), (1, 0)]
    assert padded[1, 1, 0] == -50


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        (np.ones((2, 3, 1)), {}, "dict by modality"),
        ({"a": np.ones((2, 3))}, {}, "subjects, steps, features"),
        ({"a": np.ones((2, 3, 1)), "b": np.ones((3, 3, 1))}, {}, "numbers of subjects"),
        ({"a": np.full((2, 3, 1), np.inf)}, {}, "infinite"),
        ({"a": np.ones((2, 3, 1))}, {"lengths": [1, 4]}, "from 0 to 3"),
        ({"a": np.ones((2, 3, 1))}, {"times": [1, 4]}, "times has shape"),
        ({"a": np.ones((2, 3, 1))}, {"times": [1, np.nan, 4]}, "empty at 2 step"),
    ],
)
def test_invalid_arrays_raise(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        Cohort.from_arrays(arrays, **options)


def test_units_are_checked_beside_a_dense_modality():
    genes = pd.DataFrame(np.arange(4 * 2001).reshape(4, -1)).add_prefix("g")
    with pytest.raises(ValueError, match="'weight' has values in several units"):
        make_wide_cohort(VISITS.join(genes).assign(weight=["70 kg", "71 kg", "154 lb", "72 kg"]))


def test_integer_dates_are_detected_after_many_untimed_rows():
    covariates = pd.DataFrame({"id": range(1500), "age": 50})
    visits = pd.DataFrame({"id": 0, "t": [20231231, 20240101], "hr": [70, 71]})
    assert make_wide_cohort(pd.concat([covariates, visits]), static=["age"]).clock.kind == "date"


def test_misspelled_drop_name_in_a_long_table_raises():
    events = pd.DataFrame({"id": range(40), "t": 0, "name": ["hr", "died"] * 20, "value": 1})
    with pytest.raises(ValueError, match="Did you mean 'died'"):
        Cohort.from_long(events, **ROLES, drop=["deid"])
