"""Slopes converge, censoring is handled within deciles, and intervals cover or are omitted."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.base import BaseEstimator

from sklearn_caat import Cohort
from sklearn_caat._metrics import score_concordance
from sklearn_caat.evaluation import _intervals, report
from sklearn_caat.evaluation._slopes import make_cox_solver, make_logistic_solver


@pytest.fixture(autouse=True)
def reduce_resamples(monkeypatch):
    monkeypatch.setattr(_intervals, "_MAX_RESAMPLES", 200)


class ExponentialModel(BaseEstimator):
    """The hazard is exp(x), for input of shape (samples, 1)."""

    def predict(self, X):
        return X[:, 0]

    def predict_survival(self, X, times):
        return pd.DataFrame(np.exp(-np.exp(X) * times))


def make_survival_report(score, event_time, censoring_time, horizon):
    duration = np.minimum(event_time, censoring_time)
    y = pd.DataFrame({"event": event_time <= censoring_time, "duration": duration})
    return report(ExponentialModel(), score[:, None], y, horizon=horizon)


def make_report_from_column(name, predicted, y, **options):
    return report(pd.DataFrame({name: predicted}), np.ones((len(y), 1)), y, **options)


@pytest.mark.parametrize(("low_risk", "high_risk"), [(0.01, 0.9), (0.002, 0.5), (0.99, 0.1)])
@pytest.mark.parametrize("expected", [1, 0.25, -2])
def test_logistic_slope_converges_for_two_unequal_groups(low_risk, high_risk, expected):
    rates = np.repeat([low_risk, high_risk], [1000, 30])
    group_sizes = np.repeat([1000, 30], [1000, 30])
    is_case = np.r_[np.arange(1000), np.arange(30)] < np.round(rates * group_sizes)
    risk = special.expit(special.logit(rates) / expected / 2)
    [slope] = make_logistic_solver(is_case, risk)(np.ones((1, 1030)))
    assert slope == pytest.approx(2 * expected, rel=1e-4)


@pytest.mark.parametrize("time_step", [1e-9, 0.5])
def test_cox_slope_maximizes_the_efron_likelihood(time_step):
    rng = np.random.default_rng(0)
    score = 4.0 * (np.arange(200) < 12) + rng.normal(0, 0.3, 200)
    duration = np.ceil(rng.exponential(5 * np.exp(-score)) / time_step)
    event = rng.random(200) < 0.7

    def compute_loss(slope):
        hazard = np.exp(slope * score)
        loss = -slope * score[event].sum()
        for time in np.unique(duration[event]):
            tied = hazard[event & (duration == time)]
            loss += np.log(
                hazard[duration >= time].sum() - np.arange(len(tied)) * tied.mean()
            ).sum()
        return loss

    [slope] = make_cox_solver(event, duration, score)(np.ones((1, 200)))
    assert slope == pytest.approx(optimize.minimize_scalar(compute_loss).x, rel=1e-4)


@pytest.mark.parametrize("overlap_count", [0, 1])
def test_slope_has_no_interval_if_resamples_are_separated(overlap_count):
    risk = np.linspace(0.05, 0.95, 60)
    y = risk > 0.5
    y[20 : 20 + overlap_count] = True
    result = make_report_from_column("risk", risk, y)
    row = result.metrics.loc["calibration_slope"]
    assert row.notna().tolist() == [overlap_count > 0, False, False]
    assert "No confidence interval is given" in result.notes[-1]


def test_censoring_at_the_horizon_is_event_free_also_with_tied_events():
    rng = np.random.default_rng(0)
    score = rng.normal(-2, 1, 300)
    event_time = np.ceil(rng.exponential(np.exp(-score)))
    result = make_survival_report(score, event_time, 3.0, horizon=3)
    expected = make_report_from_column("risk", -np.expm1(-3 * np.exp(score)), event_time <= 3)
    names = ["auroc", "average_precision", "brier", "observed_over_expected"]
    np.testing.assert_allclose(result.metrics.loc[names], expected.metrics.loc[names])
    np.testing.assert_allclose(result.calibration, expected.calibration)


def test_deciles_equal_stratified_kaplan_meier_under_dependent_censoring():
    rng = np.random.default_rng(0)
    score = rng.normal(0, 0.8, 2000)
    event_time = np.ceil(20 * rng.exponential(np.exp(-score))) / 20
    censoring_time = np.ceil(20 * rng.exponential(np.exp(-score))) / 20
    result = make_survival_report(score, event_time, censoring_time, horizon=0.4)
    expected = []
    for indices in np.argsort(score).reshape(10, -1):
        duration = np.minimum(event_time, censoring_time)[indices]
        times = stats.CensoredData.right_censored(duration, (censoring_time < event_time)[indices])
        expected.append(stats.ecdf(times).cdf.evaluate(0.4))
    np.testing.assert_allclose(result.calibration["observed"], expected)
    ratio = result.metrics.loc["observed_over_expected", "estimate"]
    assert ratio == pytest.approx(np.mean(expected) / np.mean(-np.expm1(-0.4 * np.exp(score))))


def test_observed_risk_is_missing_where_follow_up_ends_before_the_horizon(tmp_path):
    score = np.repeat([-1.0, 0.0], 100)
    event_time = np.random.default_rng(0).exponential(np.exp(-score))
    result = make_survival_report(score, event_time, np.repeat([5, 0.2], 100), horizon=1)
    assert result.calibration["observed"].isna().tolist() == [False, True]
    result.to_html(tmp_path / "report.html")
    assert "nan" not in (tmp_path / "report.html").read_text("utf-8")


def test_concordance_is_estimated_if_the_horizon_cannot_be_scored():
    score = np.random.default_rng(0).normal(size=100)
    event_time = np.random.default_rng(1).exponential(np.exp(-score))
    estimates = make_survival_report(score, event_time, 1.0, horizon=2).metrics["estimate"]
    assert estimates.dropna().index.tolist() == ["concordance", "calibration_slope"]


def test_intervals_of_a_skewed_outcome_cover_or_are_omitted(tmp_path):
    rng = np.random.default_rng(0)
    mean = np.exp(1.5**2 / 2)
    true_rmse = mean * np.sqrt(np.expm1(1.5**2))
    for _ in range(20):
        result = make_report_from_column(
            "prediction", rng.normal(mean, 0.01, 300), rng.lognormal(0, 1.5, 300)
        )
        assert result.metrics["estimate"].notna().all()
        assert not result.metrics.loc["rmse", "high"] < true_rmse
    result.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "No confidence interval is given" in page
    assert "nan" not in page


def test_rate_interval_is_exact_and_does_not_narrow_with_duplicated_samples():
    risk = np.linspace(0.1, 0.9, 40)
    y = np.arange(40) % 5 == 0
    expected = stats.binomtest(int((risk[y] >= 0.3).sum()), 8).proportion_ci()
    for copy_count in 1, 6:
        groups = np.arange(40).repeat(copy_count)
        X = Cohort.from_arrays({"x": np.ones((len(groups), 1, 1))}, groups=groups)
        result = report(pd.Series(risk[groups], name="risk"), X, y[groups], threshold=0.3)
        row = result.thresholds.iloc[0]
        assert row["sensitivity_low"] <= expected.low + 1e-9
        assert row["sensitivity_high"] >= expected.high - 1e-9
        assert copy_count > 1 or row["sensitivity_low"] == pytest.approx(expected.low)
        assert f"8 patients and {8 * copy_count} samples have the outcome" in result.notes[0]


def test_weighted_concordance_equals_that_of_repeated_samples():
    rng = np.random.default_rng(0)
    y = pd.DataFrame({"event": rng.random(50) < 0.6, "duration": rng.integers(9, size=50)})
    risk = rng.normal(size=50)
    weights = rng.integers(3, size=50)
    repeated = np.arange(50).repeat(weights)
    assert score_concordance(y, risk, weights) == pytest.approx(
        score_concordance(y.iloc[repeated], risk[repeated])
    )
