import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from sklearn_caat import Cohort
from sklearn_caat.datasets import make_cohort


@pytest.fixture(scope="module")
def simulated():
    return make_cohort(1000, random_state=0)


def find_episode_hours(simulated):
    events = simulated.events
    rate = events[events["variable"] == "heart_rate"].astype({"value": float})
    surge = rate.loc[rate.groupby("subject")["value"].idxmax()].set_index("subject")["hour"]
    return surge, events[events["value"] == "ventilator"].groupby("subject")["hour"].mean()


def test_seed_is_reproducible_and_global_state_is_unchanged():
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first, same, other = (make_cohort(20, random_state=seed) for seed in (1, 1, 2))
    for table in ("events", "static", "outcomes"):
        pd.testing.assert_frame_equal(first[table], same[table])
        assert not first[table].equals(other[table])
    np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002


@pytest.mark.parametrize("n_subjects", [1, 30])
def test_cohort_has_four_modalities_and_no_outcome(n_subjects):
    simulated = make_cohort(n_subjects, random_state=0)
    assert simulated.data.modalities == ["categorical", "numeric", "static", "text"]
    assert simulated.outcomes.index.equals(simulated.data.index)
    assert not simulated.data.describe().index.isin(simulated.outcomes.columns).any()


def test_tables_rebuild_the_cohort_through_csv(tmp_path):
    simulated = make_cohort(20, random_state=0)
    simulated.events.to_csv(tmp_path / "events.csv", index=False)
    roles = {"subject": "subject", "time": "hour", "variable": "variable", "value": "value"}
    X = Cohort.from_long(pd.read_csv(tmp_path / "events.csv"), **roles, static=simulated.static)
    pd.testing.assert_frame_equal(X.describe(), simulated.data.describe())
    np.testing.assert_array_equal(X.events.value, simulated.data.events.value)
    assert len(set(X.lengths)) > 5


def test_label_depends_on_the_order_of_two_modalities(simulated):
    surge, ventilation = find_episode_hours(simulated)
    died = simulated.outcomes["died"]
    assert ((surge > ventilation) == died).mean() > 0.95
    assert roc_auc_score(died, surge) < 0.78
    assert roc_auc_score(died, -ventilation) < 0.78
    assert np.corrcoef(surge - ventilation, simulated.outcomes["length_of_stay"])[0, 1] > 0.9


def test_summaries_without_order_carry_no_signal(simulated):
    events = simulated.events
    number = pd.to_numeric(events["value"], errors="coerce")
    summaries = number.groupby([events["subject"], events["variable"]])
    table = summaries.agg(["mean", "std", "min", "max", "first", "last", "size"]).unstack()
    counts = pd.crosstab(events["subject"], events["value"].where(number.isna()))
    features = np.hstack([table.dropna(axis=1, how="all"), counts])
    model = HistGradientBoostingClassifier(max_iter=20, max_depth=3)
    scores = cross_val_score(model, features, simulated.outcomes["died"], scoring="roc_auc", cv=3)
    assert scores.mean() < 0.57


def test_values_can_be_forecast(simulated):
    pressure = simulated.events.query("variable == 'systolic_bp'").astype({"value": float})
    assert pressure["value"].corr(pressure.groupby("subject")["value"].shift()) > 0.8


@pytest.mark.parametrize("n_subjects", [0, 2.5, "10"])
def test_invalid_subject_count_raises(n_subjects):
    with pytest.raises(ValueError, match="n_subjects"):
        make_cohort(n_subjects)
