"""Other systems' exports match what pandas reads, or raise an error that names a fix."""

import re

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_caat import Cohort, SummaryFeatures
from sklearn_caat.datasets import read_meds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OMOP_COLUMNS = ("person_id", "measurement_datetime", "measurement_concept_id", "value_as_number")
COLUMNS_BY_FILE = {
    "omop/MEASUREMENT.csv": OMOP_COLUMNS,
    "omop/measurement.parquet": OMOP_COLUMNS,
    "synthea/observations.csv": ("PATIENT", "DATE", "CODE", "VALUE"),
    "synthea/conditions.csv": ("PATIENT", "START", "CODE", None),
    "sdtm/lb_metabolic.csv": ("USUBJID", "LBDTC", "LBTESTCD", "LBSTRESC"),
    "sdtm/vs_metabolic.csv": ("USUBJID", "VSDTC", "VSTESTCD", "VSSTRESN"),
    "sdtm/ae.csv": ("USUBJID", "AEDTC", "AEDECOD", "AESEV"),
}


@pytest.fixture
def exports(data_home):
    return data_home / "exports"


def read_export(exports, file, **options):
    roles = dict(zip(("subject", "time", "variable", "value"), COLUMNS_BY_FILE[file], strict=True))
    return Cohort.read(exports / file, **roles | options)


def read_with_pandas(path):
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)


def compute_summary(X):
    return SummaryFeatures().set_output(transform="pandas").fit_transform(X)


def count_input_rows(X):
    return X.describe()[["count", "repeated", "empty", "left_out"]].sum(axis=1)


@pytest.mark.parametrize("file", COLUMNS_BY_FILE)
def test_long_export_matches_pandas(exports, file):
    X = read_export(exports, file)
    table = read_with_pandas(exports / file)
    subject, time, variable, value = COLUMNS_BY_FILE[file]
    assert X.subjects.tolist() == table[subject].unique().tolist()
    assert X.lengths.tolist() == table.groupby(subject, sort=False)[time].nunique().tolist()
    names = table[variable].astype("str")
    described = X.describe()
    assert count_input_rows(X).to_dict() == names.value_counts().to_dict()
    distinct = table.drop_duplicates([name for name in COLUMNS_BY_FILE[file] if name])
    assert described["count"].to_dict() == names[distinct.index].value_counts().to_dict()
    if value:
        numbers = pd.to_numeric(table[value], errors="coerce")
        actual = compute_summary(X)
        maxima = numbers.groupby([table[subject], names]).max().unstack()
        maxima = maxima.loc[:, maxima.count() >= 5]  # rarer names are not kept as text
        expected = maxima.loc[X.subjects].add_suffix("_max")
        assert_allclose(actual[expected.columns], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("events", "file", "options", "dates", "covariate"),
    [
        ("omop/MEASUREMENT.csv", "omop/PERSON.csv", {}, "birth_datetime", "year_of_birth"),
        ("omop/measurement.parquet", "omop/person.parquet", {}, "birth_datetime", "year_of_birth"),
        ("omop/MEASUREMENT.csv", "omop/DEATH.csv", {}, "death_date death_datetime", None),
        (
            "synthea/observations.csv",
            "synthea/patients.csv",
            {"static_subject": "Id"},
            "BIRTHDATE DEATHDATE",
            "LAT",
        ),
        (
            "sdtm/vs_metabolic.csv",
            "sdtm/dm.csv",
            {},
            "RFSTDTC RFENDTC RFXSTDTC RFXENDTC RFPENDTC DTHDTC BRTHDTC DMDTC",
            "AGE",
        ),
    ],
)
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_static_export_is_rejected_until_dates_are_dropped(
    exports, events, file, options, dates, covariate, is_in_memory
):
    table = read_with_pandas(exports / file)
    options = options | {"static": table if is_in_memory else exports / file}
    with pytest.raises(ValueError, match="drop=") as error:
        read_export(exports, events, **options)
    assert set(re.findall(r"'(\w+)'", str(error.value))) == set(dates.split())
    X = read_export(exports, events, **options, drop=dates.split())
    if covariate:
        expected = table.set_index(options.get("static_subject", COLUMNS_BY_FILE[events][0]))[
            covariate
        ]
        assert_allclose(compute_summary(X)[covariate], expected[X.subjects], rtol=1e-5)


def test_synthea_requires_static_subject(exports):
    with pytest.raises(ValueError, match=r"static_subject=.*'Id'"):
        read_export(exports, "synthea/observations.csv", static=exports / "synthea/patients.csv")


def test_partial_start_dates_are_named(exports):
    with pytest.raises(ValueError, match=r"'AESTDTC'.*partial dates.*another column"):
        read_export(exports, "sdtm/ae.csv", time="AESTDTC")


def test_snomed_values_are_codes(exports):
    X = read_export(exports, "synthea/conditions.csv", variable="DESCRIPTION", value="CODE")
    assert set(X.describe()["kind"]) == {"categorical"}


def test_redcap_covariates_come_from_the_undated_row(exports):
    path = exports / "redcap/multilevel-model-1.csv"
    roles = {"subject": "patient_id"}
    covariates = ["county_id", "gender_id", "race", "ethnicity", "patient_complete"]
    with pytest.raises(ValueError, match="static=") as error:
        Cohort.read(path, **roles, time="date_at_visit")
    assert all(repr(name) in str(error.value) for name in covariates)
    X = Cohort.read(path, **roles, time="date_at_visit", static=covariates)
    with pytest.raises(ValueError, match="drop=") as error:
        compute_summary(X)
    constant = re.findall(r"'(\w+)'", str(error.value))
    X = Cohort.read(path, **roles, time="date_at_visit", static=covariates, drop=constant)
    patients = read_with_pandas(path).groupby("patient_id")
    actual = compute_summary(X)
    assert X.lengths.tolist() == patients["date_at_visit"].nunique().tolist()
    assert_allclose(actual["county_id"], patients["county_id"].first())
    assert_allclose(actual["cog_1_mean"], patients["cog_1"].mean(), rtol=1e-5)


def test_meds_demo_keeps_every_row(data_home):
    root = data_home / "mimic4_demo_meds"
    columns = ["subject_id", "time", "code"]
    table = pd.read_parquet(root / "data", columns=[*columns, "numeric_value", "text_value"])
    X = read_meds(root, split=["train", "tuning", "held_out"]).data
    assert count_input_rows(X).drop("age").sum() == len(table)
    assert X.describe()["empty"].sum() == 0
    pressure = table[table["code"] == "Blood Pressure"]
    pairs = pressure["text_value"].str.split("/", expand=True).astype(float)
    expected = pairs.groupby(pressure["subject_id"]).max().reindex(X.subjects)
    actual = compute_summary(X)[["Blood Pressure_max", "Blood Pressure (second)_max"]]
    assert_allclose(actual, expected)
