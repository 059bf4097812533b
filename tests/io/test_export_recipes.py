"""The manual's recipes for hospital exports match reference cohorts built with pandas."""

import re

import pandas as pd
import pytest

from sklearn_caat import Cohort
from tests.support.cohorts import assert_finite, make_fast_embedder
from tests.support.paths import ROOT
from tests.support.records import list_events

PAGE = (ROOT / "docs" / "exports.md").read_text("utf-8")
IMPORTS, *BLOCKS = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
RECIPES = dict(zip(re.findall(r"\n## (\w+)", PAGE), BLOCKS, strict=True))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def read_as_text(name):
    return pd.read_csv(name, dtype=object, keep_default_na=False).replace({"NA": ""})


def make_event_table(table, subject, time, name, unit=None, value=None):
    names = table[name] if unit is None else (table[name] + "//" + table[unit]).str.rstrip("/ ")
    times = pd.to_datetime(table[time], format="ISO8601", utc=True).dt.tz_localize(None)
    values = table[value] if value else ""
    return pd.DataFrame({"id": table[subject], "t": times, "name": names, "value": values})


def build_mimic_tables():
    diagnoses = read_as_text("DIAGNOSES_ICD.csv.gz").merge(
        read_as_text("ADMISSIONS.csv.gz"), on=["subject_id", "hadm_id"]
    )
    return read_as_text("PATIENTS.csv.gz").set_index("subject_id")[["gender"]], [
        make_event_table(
            read_as_text("LABEVENTS.csv.gz"),
            "subject_id",
            "charttime",
            "itemid",
            "valueuom",
            "value",
        ),
        make_event_table(read_as_text("PRESCRIPTIONS.csv.gz"), "subject_id", "startdate", "drug"),
        make_event_table(diagnoses, "subject_id", "dischtime", "icd9_code"),
    ]


def build_omop_tables():
    covariates = ["year_of_birth", "gender_concept_id", "race_concept_id"]
    roles = "measurement_datetime", "measurement_concept_id", "unit_concept_id", "value_as_number"
    measurements = make_event_table(read_as_text("MEASUREMENT.csv"), "person_id", *roles)
    return read_as_text("PERSON.csv").set_index("person_id")[covariates], [measurements]


def build_synthea_tables():
    return read_as_text("patients.csv").set_index("Id")[["GENDER", "RACE"]], [
        make_event_table(
            read_as_text("observations.csv"), "PATIENT", "DATE", "CODE", "UNITS", "VALUE"
        ),
        make_event_table(read_as_text("conditions.csv"), "PATIENT", "START", "DESCRIPTION"),
    ]


def build_sdtm_tables():
    return read_as_text("dm.csv").set_index("USUBJID")[["AGE", "SEX", "ARM"]], [
        make_event_table(
            read_as_text("lb_metabolic.csv"), "USUBJID", "LBDTC", "LBTESTCD", "LBSTRESU", "LBSTRESC"
        ),
        make_event_table(
            read_as_text("vs_metabolic.csv"), "USUBJID", "VSDTC", "VSTESTCD", "VSSTRESU", "VSSTRESC"
        ),
        make_event_table(read_as_text("ae.csv"), "USUBJID", "AEDTC", "AEDECOD"),
    ]


def list_records(X):
    return {
        str(subject): sorted(list_events(X, i), key=repr) for i, subject in enumerate(X.subjects)
    }


@pytest.mark.parametrize(
    ("name", "directory", "build_reference_tables", "max_line_count", "options"),
    [
        ("MIMIC", "mimic3_demo", build_mimic_tables, 6, {}),
        ("OMOP", "exports/omop", build_omop_tables, 9, {}),
        ("Synthea", "exports/synthea", build_synthea_tables, 9, {"time_zone": "UTC"}),
        ("SDTM", "exports/sdtm", build_sdtm_tables, 9, {}),
    ],
)
def test_recipe_matches_pandas_reference(
    name, directory, build_reference_tables, max_line_count, options, data_home, monkeypatch
):
    monkeypatch.chdir(data_home / directory)
    scope = {}
    exec(IMPORTS + re.sub(r"(lb|vs)\.csv", r"\1_metabolic.csv", RECIPES[name]), scope)
    static, tables = build_reference_tables()
    roles = {"subject": "id", "time": "t", "variable": "name", "value": "value"}
    expected = Cohort.from_long(pd.concat(tables), **roles, static=static, **options)
    assert list_records(scope["X"]) == list_records(expected)
    assert RECIPES[name].count("\n") <= max_line_count
    assert_finite(make_fast_embedder().fit_transform(scope["X"][:20]))
