"""The report's metrics match references, its intervals cover, and its HTML escapes text."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics

from sklearn_caat import Cohort
from sklearn_caat.evaluation import _intervals, make_linear, report
from sklearn_caat.evaluation._baselines import make_logistic_regression
from sklearn_caat.evaluation._prediction_sets import (
    BinaryPredictions,
    HorizonPredictions,
    RegressionPredictions,
    SurvivalPredictions,
)
from tests.support.cohorts import make_long_cohort, make_survival_target, simulate_tables

REGRESSION_METRICS = ["r2", "mae", "rmse", "mean_error", "calibration_slope"]


def make_patients(patient_count, **covariates):
    visits = pd.DataFrame({"id": range(patient_count), "t": 0, "hr": 1.0} | covariates)
    return Cohort.from_wide(visits, subject="id", time="t", static=list(covariates))


def simulate_risks_and_labels(sample_count, seed=0):
    rng = np.random.default_rng(seed)
    risk = special.expit(rng.normal(-1, 1.2, sample_count)).round(2).clip(0.01, 0.99)
    return pd.Series(risk, name="risk"), rng.random(sample_count) < risk


def make_horizon_predictions(event_time, censoring_time, risk_score, risk, horizon):
    event = event_time < censoring_time
    duration = np.minimum(event_time, censoring_time)
    survival = SurvivalPredictions(np.arange(len(event)), event, duration, risk_score)
    return HorizonPredictions(survival, risk, horizon)


def compute_point_estimates(predictions):
    weights = np.ones((1, predictions.sample_count))
    return pd.DataFrame(predictions.compute_metrics(weights, with_slope=True)).iloc[0]


def test_binary_metrics_and_threshold_rates_match_scikit_learn():
    risk, y = simulate_risks_and_labels(500)
    result = report(risk, make_patients(500), y, threshold=0.3)
    log_odds = special.logit(risk).to_frame()
    slope = make_logistic_regression(1e-9, tol=1e-9).fit(log_odds, y).coef_.item()
    expected = [
        metrics.roc_auc_score(y, risk),
        metrics.average_precision_score(y, risk),
        metrics.brier_score_loss(y, risk),
        y.sum() / risk.sum(),
        slope,
    ]
    np.testing.assert_allclose(result.metrics["estimate"], expected, rtol=1e-4)
    is_alert = risk >= 0.3
    expected_rates = {
        "sensitivity": is_alert[y].mean(),
        "specificity": (~is_alert[~y]).mean(),
        "ppv": y[is_alert].mean(),
        "npv": (~y[~is_alert]).mean(),
        "alerts_per_100": 100 * is_alert.mean(),
    }
    rates = result.thresholds.loc[0.3, list(expected_rates)]
    np.testing.assert_allclose(rates, list(expected_rates.values()))
    deciles = result.calibration
    assert deciles["samples"] @ deciles["observed"] == pytest.approx(y.sum())


def test_patient_level_rates_match_a_groupby():
    risk, y = simulate_risks_and_labels(600)
    X = make_patients(100).at(np.arange(600) % 100, np.arange(600) // 100)
    row = report(risk.set_axis(X.index), X, y, threshold=0.5).thresholds.iloc[0]
    alerts = pd.Series((risk >= 0.5).to_numpy(), X.groups)
    assert row["alerts_per_patient"] == pytest.approx(alerts.sum() / 100)
    assert row["patients_alerted"] == pytest.approx(alerts.groupby(level=0).any().mean())
    assert row["patient_sensitivity"] == pytest.approx(alerts[y].groupby(level=0).any().mean())


def test_regression_metrics_match_scikit_learn():
    predicted, noise = np.random.default_rng(0).normal(1000, 1, size=(2, 200))
    y = predicted + noise - 1000.5
    estimates = report(pd.Series(predicted, name="prediction"), make_patients(200), y).metrics[
        "estimate"
    ]
    expected = [
        metrics.r2_score(y, predicted),
        metrics.mean_absolute_error(y, predicted),
        metrics.root_mean_squared_error(y, predicted),
        np.mean(predicted - y),
        np.polyfit(predicted, y, 1)[0],
    ]
    np.testing.assert_allclose(estimates, expected)


def test_survival_metrics_match_scikit_survival(sksurv):
    rng = np.random.default_rng(0)
    score = rng.normal(size=400)
    event_time = rng.exponential(10 / np.exp(score))
    censoring_time = rng.exponential(15, 400)
    y = make_survival_target(event_time < censoring_time, np.minimum(event_time, censoring_time))
    survival_probability = np.exp(-np.exp(score) / 2)

    class OracleModel:
        __sklearn_tags__ = sksurv.CoxPHSurvivalAnalysis().__sklearn_tags__

        def predict(self, X):
            return score

        def predict_survival(self, X, times):
            return pd.DataFrame(survival_probability)

    table = report(OracleModel(), np.ones((400, 1)), y, horizon=5).metrics["estimate"]
    expected = {
        "concordance": sksurv.concordance_index_censored(y["event"], y["time"], score)[0],
        "brier": sksurv.brier_score(y, y, survival_probability, 5)[1].item(),
        "auroc": sksurv.cumulative_dynamic_auc(y, y[y["time"] < 30], score[y["time"] < 30], 5)[1],
        "calibration_slope": sksurv.CoxPHSurvivalAnalysis().fit(score[:, None], y).coef_.item(),
    }
    assert table.pop("auroc") == pytest.approx(expected.pop("auroc"), abs=0.02)
    np.testing.assert_allclose(table[list(expected)], list(expected.values()), rtol=1e-4)


@pytest.mark.parametrize("samples_per_patient", [1, 10])
def test_binary_intervals_have_nominal_coverage(samples_per_patient, monkeypatch):
    monkeypatch.setattr(_intervals, "_MAX_RESAMPLES", 300)
    rng = np.random.default_rng(0)

    def simulate_predictions(patient_count):
        """A patient's samples share a random intercept, and the noise in their labels."""
        intercepts = rng.normal(-0.7, 1, (patient_count, 1))
        log_odds = intercepts + rng.normal(0, 0.4, (patient_count, samples_per_patient))
        is_case = log_odds > rng.logistic(size=(patient_count, 1))
        groups = np.arange(patient_count).repeat(samples_per_patient)
        return BinaryPredictions(groups, is_case.ravel(), special.expit(log_odds).ravel())

    true_values = compute_point_estimates(simulate_predictions(100_000))
    tables = [simulate_predictions(200).estimate_metrics(seed=0) for _ in range(150)]
    is_covered = [true_values.between(table["low"], table["high"]) for table in tables]
    coverage = np.mean(is_covered, axis=0)
    assert coverage.min() > 0.89
    assert 0.925 < coverage.mean() < 0.975


@pytest.mark.parametrize("is_survival", [False, True])
def test_regression_and_survival_intervals_have_nominal_coverage(is_survival, monkeypatch):
    monkeypatch.setattr(_intervals, "_MAX_RESAMPLES", 300)
    rng = np.random.default_rng(0)

    def simulate_predictions(patient_count):
        score = rng.normal(size=patient_count)
        if not is_survival:
            observed = score + rng.normal(size=patient_count)
            return RegressionPredictions(np.arange(patient_count), observed, score)
        event_time = rng.exponential(1 / np.exp(score))
        censoring_time = rng.exponential(2, patient_count)
        risk = -np.expm1(-0.7 * np.exp(score))
        return make_horizon_predictions(event_time, censoring_time, score, risk, horizon=0.7)

    if is_survival:
        true_values = compute_point_estimates(simulate_predictions(100_000))
    else:
        true_values = pd.Series([0.5, np.sqrt(2 / np.pi), 1, 0, 1], REGRESSION_METRICS)
    tables = [simulate_predictions(150).estimate_metrics(seed=0) for _ in range(100)]
    is_covered = [true_values.between(table["low"], table["high"]) for table in tables]
    assert 0.92 < np.mean(is_covered) < 0.98


def test_cox_slope_of_a_strong_score_matches_scikit_survival(sksurv):
    rng = np.random.default_rng(0)
    score = rng.normal(0, 5, 300)
    y = make_survival_target(rng.random(300) < 0.8, rng.exponential(1 / np.exp(score)))
    table = report(pd.Series(score, name="risk"), make_patients(300), y).metrics["estimate"]
    expected = sksurv.CoxPHSurvivalAnalysis().fit(score[:, None], y).coef_.item()
    assert table["calibration_slope"] == pytest.approx(expected, rel=1e-3)


def test_subgroup_with_short_follow_up_has_an_unbiased_observed_expected_ratio():
    rng = np.random.default_rng(0)
    event_time = rng.exponential(size=4000)
    censoring_time = rng.exponential(np.tile([0.7, 9], 2000))
    ones = np.ones(4000)
    risk = ones - np.exp(-1)
    predictions = make_horizon_predictions(event_time, censoring_time, ones, risk, horizon=1)
    for site_indices in np.arange(4000).reshape(-1, 2).T:
        estimates = compute_point_estimates(predictions.select_samples(site_indices))
        assert estimates["observed_over_expected"] == pytest.approx(1, abs=0.06)


def test_proportion_of_one_has_an_interval_of_positive_width():
    risk, y = simulate_risks_and_labels(60)
    row = report(risk, make_patients(60), y, threshold=0).thresholds.iloc[0]
    assert row["alerts_per_100_low"] == pytest.approx(100 * 0.025 ** (1 / 60))
    assert row["sensitivity"] == 1
    assert row["sensitivity_low"] == pytest.approx(0.025 ** (1 / y.sum()))


def test_subgroups_partition_the_samples_and_small_ones_have_a_note():
    risk, y = simulate_risks_and_labels(400)
    site = np.array(["North", "south"] * 195 + ["tiny"] * 6 + [None] * 4)
    X = make_patients(400, site=site, age=np.arange(400) / 4)
    table = report(risk, X, y, by=["site", "AGE"]).subgroups
    assert table.loc["site", "samples"].to_dict() == {
        "North": 195,
        "south": 195,
        "tiny": 6,
        "(unknown)": 4,
    }
    assert table.loc["AGE", "samples"].tolist() == [100] * 4
    expected = metrics.roc_auc_score(y[site == "south"], risk[site == "south"])
    assert table.loc[("site", "south"), "auroc"] == pytest.approx(expected)
    assert table.loc[("site", "tiny"), "note"].startswith("Too few patients")
    assert table["auroc"].isna().equals(table["note"] != "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "hr"}, "not a static covariate"),
        ({"by": "mrn"}, "too many values"),
        ({"threshold": 30}, "from 0 to 1"),
        ({"horizon": 3}, "time to event"),
    ],
)
def test_report_rejects_invalid_options(options, message):
    risk, y = simulate_risks_and_labels(60)
    with pytest.raises(ValueError, match=message):
        report(risk, make_patients(60, mrn=[f"x{i}" for i in range(60)]), y, **options)


@pytest.mark.parametrize("class_count", [2, 3])
def test_html_escapes_text_and_holds_no_id_note_or_link(class_count, tmp_path):
    events, static = simulate_tables(120)
    events["name"] = events["name"].replace("hr", "<script>hr")
    events.loc[len(events)] = "mrn7070", 1, "a_code_of_one_patient", None
    static["<i>"] = np.where(static.pop("sex") == "f", "<img src=x>", "m")
    X = make_long_cohort(events, static=static)
    y = np.array(["<u>", "b", "c"])[np.arange(120) % class_count][::-1]
    result = report(make_linear().fit(X, y), X.allow_shared_patients(), y, by="<i>")
    result.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert all(text in page for text in ("&lt;script&gt;hr", "&lt;img src=x&gt;", "<svg"))
    assert not re.search(r"<script|<img|<i>|<u>|mrn|breath|one_patient|http|nan", page)


def test_html_notes_a_class_with_too_few_patients(tmp_path):
    X = make_long_cohort(simulate_tables(60)[0])
    y = np.append(np.arange(57) % 2, [2] * 3)
    report(make_linear().fit(X, y), X.allow_shared_patients(), y).to_html(tmp_path / "page.html")
    assert "Too few patients for estimation" in (tmp_path / "page.html").read_text("utf-8")


def test_auroc_has_no_interval_under_complete_separation():
    risk, _ = simulate_risks_and_labels(60)
    row = report(risk, make_patients(60), risk > 0.3).metrics.loc["auroc"]
    assert row["estimate"] == 1
    assert row[["low", "high"]].isna().all()


def test_report_on_too_few_patients_has_a_note_and_no_estimates(tmp_path):
    risk, _ = simulate_risks_and_labels(6)
    result = report(risk, make_patients(6, sex=[0, 1] * 3), np.zeros(6, int), by="sex")
    result.to_html(tmp_path / "page.html")
    assert result.metrics.isna().all(axis=None)
    assert result.notes[0].endswith(" 0 patients and 0 samples have the outcome.")
    assert "Too few patients for estimation" in (tmp_path / "page.html").read_text("utf-8")
