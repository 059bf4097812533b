"""The prediction tasks of the benchmarks. Each loader returns a cohort and its labels."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sklearn_caat import Cohort, datasets
from sklearn_caat.datasets._download import get_data_home

DAYS_PER_YEAR = 365.25
LONG_STAY_DAYS = 7
SEPSIS_OBSERVATION_HOURS = 24


@dataclass(frozen=True)
class PreparedSource:
    """A data set whose Parquet files are under ``tasks/`` in the data directory."""

    time_unit: str | None
    label_columns: list[str]


PREPARED_SOURCES = {
    "chats": PreparedSource(None, ["donated"]),
    "eicu": PreparedSource("h", ["death", "long_stay"]),
    "liver_cancer": PreparedSource("D", ["death"]),
    "meps": PreparedSource("D", ["admission", "high_cost"]),
    "nafld": PreparedSource("D", ["death", "diabetes"]),
    "oncology": PreparedSource("D", ["admission"]),
}
# How docs/results.md names each source, and the outcomes that it does not name by their column.
SOURCE_TITLES = {
    "chats": "Chats",
    "eicu": "eICU",
    "liver_cancer": "Liver cancer",
    "meps": "MEPS",
    "nafld": "NAFLD",
    "oncology": "Oncology",
    "physionet2012": "PhysioNet 2012",
    "physionet2019": "PhysioNet 2019",
    "pbcseq": "pbcseq",
    "paquid": "paquid",
}
OUTCOME_TITLES = {"donated": "donation (text, not medical)", "mortality": "death", "died": "death"}


def format_task_title(source, outcome):
    """Return the row label of a task, such as ``"eICU, long stay"``."""
    outcome_title = OUTCOME_TITLES.get(outcome, outcome.replace("_", " "))
    return f"{SOURCE_TITLES[source]}, {outcome_title}"


def get_data_path(*parts):
    return get_data_home(None).joinpath(*parts)


def load_prepared_source(name, label_columns=None):
    """Return records truncated at their prediction times, and labels that are NaN if unknown."""
    source = PREPARED_SOURCES[name]
    directory = get_data_path("tasks", name)
    events = pd.read_parquet(directory / "events.parquet")
    labels = pd.read_parquet(directory / "labels.parquet").set_index("id")
    if events["text"].notna().any():
        events["value"] = events["text"].astype(object).fillna(events["value"])
    X = Cohort.from_long(
        events,
        subject="id",
        time="time",
        variable="variable",
        value="value",
        static=directory / "static.parquet",
        time_unit=source.time_unit,
    )
    X = X[X.subjects.get_indexer(labels.index)].until(labels["cutoff"])
    return X, X.align(labels[label_columns or source.label_columns])


def load_physionet2012_outcomes(sets=("a",)):
    """Return every stay, and a column per task. ``long_stay`` is NaN if the length is unknown."""
    dataset = datasets.fetch_physionet2012(sets)
    days = dataset.outcomes["Length_of_stay"]
    outcomes = {
        "mortality": dataset.outcomes["In-hospital_death"],
        "long_stay": (days > LONG_STAY_DAYS).astype(int).where(days >= 0),
    }
    return dataset.data, pd.DataFrame(outcomes)


def load_physionet2012_mortality(sets=("a",)):
    """Return 48 ICU hours of each stay, and whether the patient died in hospital."""
    X, outcomes = load_physionet2012_outcomes(sets)
    labeled_mask = outcomes["mortality"].notna()
    return X[labeled_mask], outcomes["mortality"][labeled_mask].astype(int)


def load_physionet2019_sepsis():
    """Return the first 24 hours of the stays that are then still at risk, and later sepsis."""
    dataset = datasets.fetch_physionet2019(("a",))
    stays = dataset.outcomes
    early_sepsis_mask = stays["first_positive_hour"] < SEPSIS_OBSERVATION_HOURS
    at_risk_mask = (stays["record_hours"] > SEPSIS_OBSERVATION_HOURS) & ~early_sepsis_mask
    X = dataset.data[at_risk_mask].until(SEPSIS_OBSERVATION_HOURS - 1)
    return X, stays["SepsisLabel"][at_risk_mask].rename("sepsis")


def load_paquid(path=None):
    """Return the visits before both the last visit and any diagnosis, and dementia at the last.

    ``path`` is the ``paquid`` table of the R package lcmm, as CSV.
    """
    visits = pd.read_csv(path or get_data_path("visits", "paquid.csv"))
    diagnosed_mask = visits["dem"].eq(1) & (visits["age"] >= visits["agedem"])
    before_last_mask = visits["age"] < visits.groupby("ID")["age"].transform("max")
    X = Cohort.from_wide(
        visits[before_last_mask & ~diagnosed_mask],
        subject="ID",
        time="age",
        static=["age_init", "CEP", "male"],
        drop=["dem", "agedem"],
        modalities={"cognition": ["MMSE", "BVRT", "IST"], "wellbeing": ["HIER", "CESD"]},
    )
    y = diagnosed_mask.groupby(visits["ID"]).any().astype(int).rename("dementia")
    return X, X.align(y)


def load_pbcseq():
    """Return the first two years of patients followed that long, and death in the next five.

    Patients who are censored or have a transplant in those five years are excluded. The input is
    the ``pbcseq`` table of the R package survival, as CSV.
    """
    visits = pd.read_csv(get_data_path("visits", "pbcseq.csv"))
    prediction_day = 2 * DAYS_PER_YEAR
    horizon_day = 7 * DAYS_PER_YEAR
    follow_up_days = visits["futime"]
    died_mask = visits["status"].eq(2) & (follow_up_days <= horizon_day)
    labeled_mask = (follow_up_days > prediction_day) & (died_mask | (follow_up_days > horizon_day))
    X = Cohort.from_wide(
        visits[labeled_mask],
        subject="id",
        time="day",
        static=["age", "sex", "trt"],
        drop=["futime", "status"],
        time_unit="D",
    ).until(prediction_day)
    y = died_mask.groupby(visits["id"]).any().astype(int).rename("died")
    return X, X.align(y)


def remove_modalities(X):
    """Return a numeric cohort as if it had been built without ``modalities=``."""
    modality = np.where(X.variables.static, "static", "numeric").astype(object)
    return replace(X, variables=replace(X.variables, modality=modality))
