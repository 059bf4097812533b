"""A predicted risk is a probability: on patients like the training ones, its mean is the rate."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score

from sklearn_caat import (
    CAATClassifier,
    CAATEmbedder,
    CAATRegressor,
    CAATSurvival,
    Cohort,
    LSTMClassifier,
    LSTMRegressor,
    SummaryFeatures,
    datasets,
)
from sklearn_caat.evaluation import make_linear

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def simulate_samples(patient_count, samples_per_patient=1, seed=0):
    """Return a sample per visit, and the severity that its last ``hr`` measures."""
    rng = np.random.default_rng(seed)
    severity = rng.normal(size=patient_count * samples_per_patient)
    visits = pd.DataFrame({"id": np.arange(patient_count).repeat(samples_per_patient)})
    visits["hour"] = visits.groupby("id").cumcount()
    visits["hr"] = 80 + 10 * severity
    visits["sbp"] = rng.normal(120, 10, len(visits))
    records = Cohort.from_wide(visits, subject="id", time="hour")
    return records.at(visits["id"], visits["hour"]), severity


def make_fast_predictor(predictor_class, max_epochs=0):
    embedder = CAATEmbedder(max_epochs=0, width=16, objective="reconstruct")
    return predictor_class(embedder, max_epochs=max_epochs, device="cpu", random_state=0)


def draw_labels(severity, event_count):
    scores = severity + np.random.default_rng(1).logistic(size=len(severity))
    return scores >= np.sort(scores)[-event_count]


@pytest.mark.parametrize(
    ("prevalence", "patient_count", "samples_per_patient", "use_weights", "max_epochs"),
    [
        (0.005, 6000, 1, False, 1),
        (0.005, 6000, 1, True, 0),
        (0.005, 30, 200, False, 0),
        (0.02, 150, 10, True, 1),
        (0.5, 600, 1, True, 0),
    ],
)
def test_mean_risk_is_the_training_rate(
    prevalence, patient_count, samples_per_patient, use_weights, max_epochs
):
    X, severity = simulate_samples(patient_count, samples_per_patient)
    y = draw_labels(severity, round(prevalence * len(X)))
    weight = np.exp(np.random.default_rng(2).normal(0, 0.5 * use_weights, len(X)))
    model = make_fast_predictor(CAATClassifier, max_epochs).fit(X, y, weight)
    test, _ = simulate_samples(6000 // samples_per_patient, samples_per_patient, seed=3)
    mean_risk = model.predict_proba(test)[:, 1].mean()
    assert mean_risk == pytest.approx(np.average(y, weights=weight), rel=0.1)


def test_mean_risk_of_a_sequence_head_is_the_training_rate():
    X, severity = simulate_samples(1500)
    model = LSTMClassifier(max_epochs=2, random_state=0).fit(X, draw_labels(severity, 30))
    risk = model.predict_proba(simulate_samples(3000, seed=3)[0])[:, 1]
    assert risk.mean() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("class_count", [3, 20])
def test_mean_risk_of_every_class_is_its_training_rate(class_count):
    X, severity = simulate_samples(1500)
    rng = np.random.default_rng(1)
    logits = np.outer(severity, rng.normal(0, 0.5, class_count)) - np.linspace(0, 1, class_count)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    model = make_fast_predictor(CAATClassifier).fit(X, y)
    risks = model.predict_proba(simulate_samples(3000, seed=3)[0])
    assert_allclose(risks.mean(axis=0), np.bincount(y) / len(y), rtol=0.1)


def test_mean_risk_is_the_training_rate_for_rare_deaths_in_physionet(data_home):
    def read_rare_deaths(name):
        icu = datasets.fetch_physionet2012(name, data_home)
        died = icu.outcomes["In-hospital_death"]
        retained_mask = (died == 0) | (died.cumsum() % 10 == 0)
        return icu.data[retained_mask], died[retained_mask]

    X, y = read_rare_deaths("a")
    model = CAATClassifier(CAATEmbedder(max_epochs=2), max_epochs=1, random_state=0).fit(X, y)
    risk = model.predict_proba(read_rare_deaths("b")[0])[:, 1]
    assert risk.mean() == pytest.approx(y.mean(), rel=0.1)


def compute_kaplan_meier(y, times, weight=1):
    """Multiply the conditional survival of each event time, one at a time."""
    curve = pd.Series(1.0, times)
    for time in np.unique(y["duration"][y["event"]]):
        event_weight = (weight * (y["event"] & (y["duration"] == time))).sum()
        curve[curve.index >= time] *= 1 - event_weight / (weight * (y["duration"] >= time)).sum()
    return curve.to_numpy()


def draw_times(X, severity, censoring_rate, time_unit):
    rng = np.random.default_rng(1)
    event_time = np.ceil(rng.exponential(np.exp(-severity)) / time_unit)
    censoring_time = np.ceil(rng.exponential(1 / censoring_rate, len(X)) / time_unit)
    duration = np.minimum(event_time, censoring_time)
    return pd.DataFrame({"event": event_time <= censoring_time, "duration": duration}, X.index)


@pytest.mark.parametrize(("censoring_rate", "time_unit"), [(0.01, 1), (5, 0.2), (5, 0.002)])
def test_mean_survival_equals_kaplan_meier(censoring_rate, time_unit):
    X, severity = simulate_samples(4000)
    y = draw_times(X, severity, censoring_rate, time_unit)
    times = np.unique(y["duration"].quantile([0.1, 0.5, 0.7, 0.9]))
    model = make_fast_predictor(CAATSurvival).fit(X, y)
    survival = model.predict_survival(simulate_samples(4000, seed=3)[0], times)
    assert_allclose(survival.mean(), compute_kaplan_meier(y, times), atol=0.015)


def test_log_hazard_ratio_is_not_attenuated_by_ties():
    X, severity = simulate_samples(3000)
    model = make_fast_predictor(CAATSurvival).fit(X, draw_times(X, severity, 0.01, 1))
    assert np.polyfit(severity, model.predict(X), 1)[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("censoring_rate", [1e-6, 1])
def test_survival_without_covariates_equals_kaplan_meier(censoring_rate):
    X = Cohort.from_arrays({"hr": np.full((300, 2, 1), 70.0)})
    y = draw_times(X, np.zeros(300), censoring_rate, 0.5)
    weight = np.random.default_rng(2).uniform(0.5, 2, 300)
    with pytest.warns(UserWarning, match="no better than a constant"):
        model = make_fast_predictor(CAATSurvival).fit(X, y, weight)
    expected = compute_kaplan_meier(y, model.times_, weight)
    assert_allclose(model.predict_survival(X[:1], model.times_).iloc[0], expected, atol=1e-3)


@pytest.mark.parametrize(
    "outliers", [[999], [-999, -999, -999, 1e12], [999] * 20, range(999, 1005)]
)
def test_regressor_is_robust_to_outlying_labels(outliers):
    X, severity = simulate_samples(600)
    y = 10 + 2 * severity + np.random.default_rng(1).normal(size=600)
    y[: len(outliers)] = outliers
    with pytest.warns(UserWarning, match=f"{len(outliers)} label.*clipped"):
        model = make_fast_predictor(CAATRegressor).fit(X[:300], y[:300])
    assert r2_score(y[300:], model.predict(X[300:])) > 0.7


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "y",
    [
        np.repeat([0, 1, 2, 30], [200, 130, 61, 9]),
        np.repeat([0, 1, 7, 14, 21, 28], [360, 24, 4, 4, 4, 4]),
        np.repeat([0, 1, 2, 3, 50], [396, 1, 1, 1, 1]),
    ],
)
def test_rare_high_labels_of_a_zero_inflated_outcome_are_not_clipped(y):
    model = LSTMRegressor(max_epochs=0).fit(np.ones((400, 1, 1)), y)
    assert model.predict(np.ones((1, 1, 1))) == pytest.approx(y.mean(), rel=1e-3)


def test_one_outlier_among_few_labels_is_clipped():
    with pytest.warns(UserWarning, match="999.*clipped"):
        model = LSTMRegressor(max_epochs=0).fit(np.ones((15, 1, 1)), [*range(14), 999])
    assert model.predict(np.ones((1, 1, 1))) < 8


@pytest.mark.filterwarnings("error")
def test_regressor_keeps_the_mean_of_a_skewed_outcome():
    X, severity = simulate_samples(2000)
    cost = np.exp(severity + np.random.default_rng(1).normal(size=2000))
    model = make_fast_predictor(CAATRegressor).fit(X, cost)
    assert model.predict(simulate_samples(4000, seed=3)[0]).mean() == pytest.approx(
        cost.mean(), rel=0.05
    )


@pytest.mark.parametrize(
    "model", [make_fast_predictor(CAATRegressor), LSTMRegressor(random_state=0)]
)
def test_regressor_resolves_small_differences_between_large_labels(model):
    X, severity = simulate_samples(100)
    y = 1.7e9 + severity
    assert r2_score(y, model.fit(X, y).predict(X)) > 0.8


@pytest.mark.parametrize("predictor_class", [CAATClassifier, CAATSurvival])
def test_fit_warns_if_few_patients_have_the_event(predictor_class):
    X, _ = simulate_samples(40, samples_per_patient=5)
    y = event = np.arange(200) < 45
    if predictor_class is CAATSurvival:
        y = pd.DataFrame({"event": event, "duration": 1.0}, X.index)
    with pytest.warns(UserWarning, match="Only 9 labelled patient"):
        make_fast_predictor(predictor_class).fit(X, y)


def test_fit_warns_only_if_it_is_no_better_than_a_constant(recwarn):
    X, severity = simulate_samples(300)
    y = draw_labels(severity, 100)
    make_fast_predictor(CAATClassifier).fit(X, y)
    assert not recwarn
    with pytest.warns(UserWarning, match="no better than a constant"):
        make_fast_predictor(CAATClassifier).fit(X, y[::-1])


@pytest.mark.parametrize("name", ["x_total", "x_count", "hr_max", "record_length", "word#1"])
def test_result_does_not_depend_on_the_name_of_a_static_covariate(name):
    rng = np.random.default_rng(0)
    values = rng.normal(200, 40, 100)
    y = values + rng.normal(0, 40, 100) > 200
    visits = pd.DataFrame({"id": range(100), "hour": 0, "hr": rng.normal(80, 9, 100)})
    risks = []
    for column in "x", name:
        table = visits.assign(**{column: values})
        X = Cohort.from_wide(table, subject="id", time="hour", static=[column])
        risks.append(make_linear().fit(X, y).predict_proba(X))
        assert pd.Index(SummaryFeatures().fit(X).get_feature_names_out()).is_unique
    assert_allclose(*risks, atol=1e-5)


def test_summary_names_are_unique_if_a_variable_is_named_like_a_category():
    visits = pd.DataFrame({"id": range(20), "hour": 0, "eyes": ["open", "shut"] * 10})
    visits["eyes=open"] = np.arange(20) / 2
    X = Cohort.from_wide(visits, subject="id", time="hour")
    assert pd.Index(SummaryFeatures().fit(X).get_feature_names_out()).is_unique
