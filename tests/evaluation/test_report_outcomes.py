"""Reports and comparisons name their outcome, direction, subgroups and patients correctly."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from sklearn_caat import Cohort
from sklearn_caat._metrics import score_concordance
from sklearn_caat.evaluation import _intervals, compare, make_linear, report
from sklearn_caat.evaluation._svm import RareClassCalibratedClassifier
from sklearn_caat.inspection import attribute

X = np.random.default_rng(0).normal(size=(240, 1))
DIED = X[:, 0] + np.random.default_rng(1).logistic(0, 0.5, 240) > 1
STRING_LABELS = np.where(DIED, "died", "survived")
SURVIVAL_LABELS = pd.DataFrame({"event": True, "duration": np.exp(DIED - 3 * X[:, 0])})


@pytest.fixture(autouse=True)
def reduce_resamples(monkeypatch):
    monkeypatch.setattr(_intervals, "_MAX_RESAMPLES", 50)


def make_cohort(**static):
    visits = pd.DataFrame({"id": range(240), "t": 0, "x": X[:, 0]} | static)
    return Cohort.from_wide(visits, subject="id", time="t", static=list(static))


class DeclaredClassifier(LogisticRegression):
    pos_label = pos_label_ = "died"


class TimeModel(BaseEstimator):
    """Predicts a time, and reverses it in ``score``, as scikit-survival's AFT models do."""

    def __init__(self, scale=1):
        self.scale = scale

    def fit(self, X, y):
        self.fitted_ = True
        return self

    def predict(self, X):
        return self.scale * np.exp(-X[:, 0])

    def score(self, X, y):
        return score_concordance(y, -self.predict(X))


@pytest.mark.parametrize(("outcome", "other"), [("died", "survived"), (1, 2), (0, 1)])
def test_report_refers_to_the_stated_class(outcome, other, tmp_path):
    y = np.where(DIED, outcome, other)
    model = LogisticRegression().fit(X[:120], y[:120])
    result = report(model, X[120:], y[120:], pos_label=outcome, threshold=0.3)
    alerted = model.predict_proba(X[120:])[:, 0] >= 0.3
    assert result.thresholds["ppv"].item() == pytest.approx(DIED[120:][alerted].mean())
    assert result.pos_label == outcome
    for table in result.metrics, result.calibration, result.thresholds, result.subgroups:
        assert table.columns.name == f"outcome: {outcome}"
    result.to_html(tmp_path / "report.html")
    assert f"Outcome: {outcome}" in (tmp_path / "report.html").read_text("utf-8")


def test_each_class_is_named_unless_the_model_declares_one():
    model = LogisticRegression().fit(X[:120], STRING_LABELS[:120])
    both = report(model, X[120:], STRING_LABELS[120:]).metrics
    assert both.index.unique("class").tolist() == ["died", "survived"]
    declared = make_pipeline(DeclaredClassifier()).fit(X[:120], STRING_LABELS[:120])
    result = report(FrozenEstimator(declared), X[120:], STRING_LABELS[120:])
    np.testing.assert_allclose(result.metrics, both.loc["died"])
    assert compare(X, STRING_LABELS, {"declared": declared})["outcome"].item() == "died"


def test_risk_column_of_an_unknown_class_requires_pos_label():
    risk = pd.Series(1 / (1 + np.exp(-X[:, 0])), name="risk")
    with pytest.raises(ValueError, match="pos_label"):
        report(risk, X, STRING_LABELS)
    assert report(risk, X, STRING_LABELS, pos_label="died").metrics.loc["auroc", "estimate"] > 0.8


@pytest.mark.parametrize("pos_label", [None, "died", "survived"])
def test_compare_names_the_class_and_report_reads_it(pos_label):
    split = [(np.arange(120), np.arange(120, 240))]
    systems = {"linear": LogisticRegression()}
    table, predictions = compare(
        X, STRING_LABELS, systems, cv=split, pos_label=pos_label, return_predictions=True
    )
    expected = average_precision_score(DIED[120:], X[120:, 0])
    if pos_label is None:
        assert table["average_precision_died"].item() == pytest.approx(expected)
        assert "average_precision" not in table
    else:
        assert {*table["outcome"], *predictions["outcome"]} == {pos_label}
        assert np.isclose(table["average_precision"].item(), expected) == (pos_label == "died")
    estimates = report(predictions, X, STRING_LABELS, pos_label="died").metrics["estimate"]
    assert estimates["average_precision"] == pytest.approx(expected)


def test_attribution_explains_the_outcome_class():
    cohort = make_cohort()
    model = make_linear().fit(cohort, STRING_LABELS)
    with pytest.raises(ValueError, match="target="):
        attribute(model, cohort)
    model.steps[-1] = "head", DeclaredClassifier()
    effects = attribute(model.fit(cohort, STRING_LABELS), cohort)
    assert effects.attrs["target"] == "died"
    assert effects["x"].corr(pd.Series(X[:, 0])) > 0.5


def test_report_counts_a_class_that_training_lacks_but_rejects_another_coding():
    model = LogisticRegression().fit(X[:120], DIED[:120].astype(int))
    y = np.append(DIED[120:-1].astype(int), 9)
    assert "training data lacked the class '9'" in str(report(model, X[120:], y))
    for recoded in DIED[120:] + 1, STRING_LABELS[120:]:
        with pytest.raises(ValueError, match="as in fit"):
            report(model, X[120:], recoded)


def test_compare_scores_splits_that_lack_a_class():
    y = np.append(STRING_LABELS[:-1], "moved")
    systems = {
        "linear": LogisticRegression(),
        "margin": RidgeClassifier(),
        "svm": RareClassCalibratedClassifier(SVC(), cv=2, ensemble=False),
    }
    table, predictions = compare(X, y, systems, return_predictions=True)
    assert (table["auroc"] > 0.6).all()
    result = report(predictions[predictions["system"] == "linear"], X, y)
    assert result.notes[0].startswith("240 patients")
    assert result.metrics.loc[("died", "auroc"), "estimate"] > 0.8


def test_model_that_predicts_time_is_scored_in_its_direction():
    search = GridSearchCV(TimeModel(), {"scale": [1]}, cv=2, scoring=lambda *_: 0.5)
    systems = {"bare": TimeModel(), "nested": make_pipeline(StandardScaler(), search)}
    table, predictions = compare(X, SURVIVAL_LABELS, systems, return_predictions=True)
    assert (table["concordance"] > 0.9).all()
    for source in TimeModel(), predictions[predictions["system"] == "bare"]:
        assert report(source, X, SURVIVAL_LABELS).metrics.loc["concordance", "estimate"] > 0.9
    assert "calibration_slope" not in report(TimeModel(), X, SURVIVAL_LABELS).metrics.index


def test_survival_prediction_column_is_rejected_as_ambiguous():
    with pytest.raises(ValueError, match=r"'prediction'.*'risk'"):
        report(pd.DataFrame({"prediction": SURVIVAL_LABELS["duration"]}), X, SURVIVAL_LABELS)


def test_subgroups_keep_their_spelling_and_digits():
    rank = np.arange(240)
    cohort = make_cohort(
        unit=["ICU", "ICU", "icu", "Ward B"] * 60,
        year=2011 + rank % 12,
        ph=7.4 + rank / 1e4,
        income=1_234_000 + rank,
    )
    risk = pd.Series(0.2, cohort.index, name="risk")
    table = report(risk, cohort, DIED, by=["unit", "year", "ph", "income"]).subgroups
    assert table.loc["unit", "patients"].to_dict() == {"ICU": 180, "Ward B": 60}
    assert (table.drop("unit", level=0)["patients"] == 60).all()
    first_groups = [table.loc[name].index[0] for name in ("year", "ph", "income")]
    assert first_groups == ["≤ 2013", "≤ 7.4059", "≤ 1234059"]


def test_training_patients_are_rejected_unless_declared():
    cohort = make_cohort()
    model = make_linear().fit(cohort[:120], DIED[:120])
    systems = {"frozen": make_pipeline(FrozenEstimator(model))}
    with pytest.raises(ValueError, match="allow_shared_patients"):
        report(model, cohort[100:], DIED[100:])
    with pytest.raises(ValueError, match="allow_shared_patients"):
        compare(cohort, DIED, systems)
    report(model, cohort[120:], DIED[120:])
    report(model, cohort.allow_shared_patients(), DIED)
    compare(cohort.allow_shared_patients(), DIED, systems)
    compare(cohort, DIED, {"refitted": model})


def test_compare_issues_each_warning_once():
    with warnings.catch_warnings(record=True, action="always") as caught:
        compare(X, DIED, {"unconverged": LogisticRegression(max_iter=1)})
    assert len(caught) == 1


def test_attribution_ignores_events_after_the_window():
    visits = pd.DataFrame({"id": range(240), "t": 0, "first": 1.0})
    later = [visits[["id"]].assign(t=time, x=X[:, 0] * time) for time in (2, 4)]
    records = Cohort.from_wide(pd.concat([visits, *later]), subject="id", time="t", numeric=["x"])
    model = make_linear().fit(records.first(3), DIED)
    with pytest.warns(UserWarning, match="longer"):
        effects = attribute(model, records)
    pd.testing.assert_frame_equal(effects, attribute(model, records.first(3)))
