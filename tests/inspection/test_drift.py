"""`drift`: new records against the training ones."""

import pickle

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import (
    CAATEmbedder,
    Cohort,
)
from sklearn_caat.datasets import fetch_physionet2012, make_cohort
from sklearn_caat.inspection import (
    drift,
)
from tests.support.inspection import ROLES, make_hourly_cohort, make_untrained_embedder


def test_drift_names_each_kind_of_change(model):
    new = make_cohort(100, random_state=1)
    events = new.events[new.events["variable"] != "note"].copy()
    creatinine = events["variable"] == "creatinine"
    events.loc[creatinine, "value"] = (events["value"][creatinine].astype(float) * 88.4).astype(str)
    events["variable"] = events["variable"].replace({"temperature": "temp"})
    events["value"] = events["value"].replace({"drowsy": "Somnolent"})
    table = drift(
        pickle.loads(pickle.dumps(model)), make_hourly_cohort(events, new.static[["age"]])
    )
    assert table.loc[table["flagged"], "reason"].to_dict() == {
        "creatinine": "values",
        "consciousness": "values, unseen categories",
        "temperature": "coverage",
        "note": "coverage",
        "sex": "coverage",
        "temp": "unseen variable",
    }
    assert table.loc["consciousness", "unseen_categories"] == "'somnolent'"
    ratio = table.loc["creatinine", "median"] / table.loc["creatinine", "train_median"]
    assert ratio == pytest.approx(88.4, rel=0.1)


@pytest.mark.parametrize("patient_count", [1, 3, 10, 40])
def test_drift_raises_no_false_alarm_on_small_cohorts(model, patient_count):
    X = make_cohort(5 * patient_count, random_state=patient_count).data
    assert not any(drift(model, X[i::5])["flagged"].any() for i in range(5))


def test_drift_counts_patients_not_samples(simulated, model):
    X = simulated.data.at(["P0600"] * 200, np.linspace(40, 45, 200))
    assert not drift(model, X)["flagged"].any()


def test_new_rare_codes_are_listed_but_not_flagged():
    def make_code_cohort(seed):
        codes = np.strings.mod("C%d", np.random.default_rng(seed).zipf(1.3, 4000))
        events = pd.DataFrame({"subject": np.arange(4000) // 20, "hour": np.arange(4000) % 20})
        return Cohort.from_long(events.assign(variable=codes), **ROLES | {"value": None})

    table = drift(make_untrained_embedder().fit(make_code_cohort(0)), make_code_cohort(1))
    assert (table["reason"] == "unseen variable").sum() > 100
    assert not table["flagged"].any()


def test_drift_flags_only_a_converted_unit_on_physionet(data_home):
    set_a, set_b = (fetch_physionet2012(name, data_home).data for name in "ab")
    embedder = make_untrained_embedder().fit(set_a)
    assert not drift(embedder, set_b)["flagged"].any()
    events = set_b.events
    factor = np.where(set_b.variables.name[events.variable] == "Creatinine", 88.4, 1)
    fields = vars(events) | {"value": events.value * factor}
    converted = Cohort(**vars(set_b) | {"events": type(events)(**fields)})
    for X in (converted, converted[:20]):
        assert drift(embedder, X).query("flagged").index.tolist() == ["Creatinine"]


def test_drift_needs_a_fitted_embedder(simulated):
    with pytest.raises(ValueError, match="fitted CAATEmbedder"):
        drift(CAATEmbedder(), simulated.data)
