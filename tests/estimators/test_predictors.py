"""The three predictors: labels, weights, leaks, survival curves and files."""

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import cross_val_score

from sklearn_caat import CAATClassifier, CAATEmbedder, CAATRegressor, CAATSurvival, Cohort, load
from sklearn_caat._metrics import compute_concordance
from sklearn_caat.evaluation import compare, report
from sklearn_caat.inspection import attribute
from tests.support.cohorts import (
    make_fast_embedder,
    make_long_cohort,
    make_survival_target,
    simulate_tables,
)
from tests.support.paths import STORED

PREDICTOR_CLASSES = [CAATClassifier, CAATRegressor, CAATSurvival]


def make_fast_predictor(predictor_class=CAATClassifier, embedder=None, **options):
    options = {"max_epochs": 0, "device": "cpu", "random_state": 0} | options
    return predictor_class(embedder or make_fast_embedder(max_epochs=0), **options)


def simulate_clinic(sample_count, seed=0, **covariate_factories):
    """Return records whose mean ``hr`` drives the outcomes, and ``y`` by predictor class."""
    rng = np.random.default_rng(seed)
    level = rng.normal(size=sample_count)
    visits = pd.DataFrame(
        {
            "id": np.repeat([f"mrn{i}" for i in range(sample_count)], 3),
            "t": [0, 1, 2] * sample_count,
        }
    )
    visits["hr"] = level.repeat(3) + rng.normal(0, 0.2, 3 * sample_count)
    visits["sbp"] = rng.random(3 * sample_count)
    event_times = rng.exponential(10 / np.exp(level))
    censoring_times = rng.exponential(30, sample_count)
    labels = {
        CAATClassifier: (level + rng.logistic(size=sample_count) / 2 > 0).astype(int),
        CAATRegressor: 50 + 10 * level + rng.normal(size=sample_count),
        CAATSurvival: make_survival_target(
            event_times < censoring_times, np.minimum(event_times, censoring_times)
        ),
    }
    static = {name: factory(labels) for name, factory in covariate_factories.items()} | {
        "age": rng.random(sample_count)
    }
    static = pd.DataFrame(static, visits["id"].unique())
    return Cohort.from_wide(visits, subject="id", time="t", static=static), labels


@pytest.mark.parametrize(
    ("predictor_class", "min_score"), list(zip(PREDICTOR_CLASSES, [0.75, 0.9, 0.68], strict=True))
)
def test_predictor_learns_and_round_trips_through_file(predictor_class, min_score, tmp_path):
    X, y = simulate_clinic(400)
    model = make_fast_predictor(predictor_class, max_epochs=1).fit(
        X[:200].first(1), y[predictor_class][:200]
    )
    X = X.first(1)
    assert model.score(X[200:], y[predictor_class][200:]) > min_score
    assert len(model.members_) == 4
    assert model.members_["weight"].sum() == pytest.approx(1)
    path = tmp_path / "model.caat"
    model.save(path, {"site": "north"})
    assert not any(word in path.read_bytes() for word in (b"mrn", b"sklearn.", b"torch"))
    loaded = load(path)
    assert (type(loaded), loaded.metadata_) == (predictor_class, {"site": "north"})
    assert (loaded.schema_.subject, loaded.schema_.window) == ("id", {"first": 1})
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert_allclose(loaded._compute_outputs(X[[7]]), model._compute_outputs(X)[[7]], atol=1e-4)
    pd.testing.assert_frame_equal(loaded.members_, model.members_)
    with pytest.warns(UserWarning, match=r"cut with first\(1\)"):
        loaded.predict(simulate_clinic(5)[0].first(2))
    with pytest.raises(ValueError, match=r"sklearn_caat\.load"):
        CAATEmbedder.load(path)
    path.write_bytes(path.read_bytes()[:-9] + b"damaged!!")
    with pytest.raises(ValueError, match="damaged"):
        load(path)


def test_string_classes_and_frozen_embedder_round_trip_through_file(tmp_path):
    X = simulate_clinic(30)[0]
    y = np.array(["low", "mid", "high"] * 10)
    model = make_fast_predictor(embedder=FrozenEstimator(make_fast_embedder().fit(X))).fit(X, y)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.predict(X).tolist() == model.predict(X).tolist()
    assert_array_equal(loaded.fit(X, y).predict_proba(X), model.predict_proba(X))


def test_format_1_predictors_can_be_saved_and_described(tmp_path):
    directory = STORED / "format1"
    X, pipelines = (joblib.load(directory / f"{name}.joblib") for name in ("cohort", "estimators"))
    models = [steps[0] for steps in pipelines.values() if type(steps[0]) in PREDICTOR_CLASSES]
    assert len(models) == 2
    for model in models:
        model.save(tmp_path / "model")
        assert_array_equal(load(tmp_path / "model").predict(X), model.predict(X))
        assert model.members_.index.tolist() == ["frozen network", "fine-tuned network"]
        assert "age" in model.describe_inputs().index


def test_single_predictive_word_is_attributed_to_boosting():
    rng = np.random.default_rng(0)
    y = np.arange(300) % 2
    words = [" ".join(rng.choice([f"w{i}" for i in range(200)], 20)) for _ in range(600)]
    notes = [f"{text} stridor" if y[i // 2] else text for i, text in enumerate(words)]
    rows = [(i // 2, i % 2, "note", note) for i, note in enumerate(notes)]
    X = make_long_cohort(rows)
    model = make_fast_predictor().fit(X[:200], y[:200])
    assert roc_auc_score(y[200:], model.predict_proba(X[200:])[:, 1]) > 0.99
    assert model.members_.loc["frozen network", "weight"] < 0.25
    assert model.members_["weight"].idxmax() == "boosting"


@pytest.mark.parametrize("predictor_class", PREDICTOR_CLASSES)
def test_unlabeled_and_zero_weight_samples_only_pretrain(predictor_class):
    X, y = simulate_clinic(60)
    labeled_mask = np.arange(60) % 3 > 0
    y = y[predictor_class]
    partial_labels = pd.DataFrame(y, X.index).rename(columns={"time": "duration"}).astype(float)
    partial_labels.loc[~labeled_mask] = np.nan
    unlabelled = make_fast_predictor(predictor_class, make_fast_embedder()).fit(
        X, partial_labels.squeeze(axis=1)
    )
    assert_array_equal(
        make_fast_predictor(predictor_class, make_fast_embedder())
        .fit(X, y, 5 * labeled_mask)
        .predict(X),
        unlabelled.predict(X),
    )
    assert unlabelled.score(X, partial_labels.squeeze(axis=1)) == unlabelled.score(
        X[labeled_mask], y[labeled_mask]
    )
    assert_array_equal(unlabelled.embedder_.transform(X), make_fast_embedder().fit(X).transform(X))


def test_sample_weights_shift_risk_and_must_be_aligned():
    X = simulate_clinic(200)[0]
    y = np.random.default_rng(1).random(200) < 0.5
    weight = pd.Series(np.where(y, 9.0, 1.0), X.index)
    risk = make_fast_predictor(max_epochs=1).fit(X, y, weight).predict_proba(X)[:, 1]
    assert risk.mean() == pytest.approx(0.9, abs=0.03)
    with pytest.raises(ValueError, match=r"X\.align\(sample_weight\)"):
        make_fast_predictor().fit(X, y, weight[::-1])


def test_repeated_samples_per_patient_do_not_cause_overconfidence():
    X = simulate_clinic(200)[0]
    y = np.random.default_rng(1).random(200) < 0.3
    repeated = X[:100].at(X.subjects[:100].repeat(40), np.tile(np.linspace(2, 3, 40), 100))
    risk = (
        make_fast_predictor()
        .fit(repeated, y[:100].repeat(40))
        .predict_proba(X[100:].until(2.5))[:, 1]
    )
    assert brier_score_loss(y[100:], risk) < y[100:].var() + 0.02


def test_single_visit_records_fit_with_default_embedder():
    X, y = simulate_clinic(80)
    model = CAATRegressor(max_epochs=0, random_state=0).fit(X.until(0), y[CAATRegressor])
    assert model.members_["r2"].max() > 0.8


@pytest.mark.parametrize(
    ("predictor_class", "make_covariate"),
    [
        (CAATClassifier, lambda y: y[CAATClassifier]),
        (CAATClassifier, lambda y: np.where(y[CAATClassifier], "dead", "home")),
        (CAATClassifier, lambda y: np.where(y[CAATClassifier], np.arange(60), np.nan)),
        (CAATClassifier, lambda y: np.where(y[CAATClassifier], 1, np.arange(60) % 2 * 2)),
        (CAATRegressor, lambda y: 24 * y[CAATRegressor]),
        (CAATSurvival, lambda y: y[CAATSurvival]["event"]),
        (CAATSurvival, lambda y: y[CAATSurvival]["time"]),
    ],
)
def test_covariate_that_copies_label_is_rejected(predictor_class, make_covariate):
    X, y = simulate_clinic(60, outcome=make_covariate)
    with pytest.raises(ValueError, match=r"'outcome' alone separates.*drop="):
        make_fast_predictor(predictor_class).fit(X, y[predictor_class])


def test_strong_covariate_and_small_sample_match_are_accepted():
    X, y = simulate_clinic(60, nearly=lambda y: y[CAATClassifier] ^ (np.arange(60) < 3))
    assert make_fast_predictor().fit(X, y[CAATClassifier]).score(X, y[CAATClassifier]) > 0.9
    X, y = simulate_clinic(6, same=lambda y: y[CAATClassifier])
    assert len(make_fast_predictor().fit(X, y[CAATClassifier]).classes_) == 2


def test_attribution_covers_variables_unknown_to_embedder():
    X, y = simulate_clinic(100)
    events = simulate_tables(30)[0].query("name == 'sbp'")
    frozen = FrozenEstimator(
        make_fast_embedder(max_epochs=0).fit(
            make_long_cohort(events.assign(value=events["t"] / 20))
        )
    )
    with pytest.warns(UserWarning, match="did not see"):
        effects = (
            attribute(make_fast_predictor(embedder=frozen).fit(X, y[CAATClassifier]), X)
            .abs()
            .mean()
        )
    assert effects["hr"] > 3 * effects["sbp"]


@pytest.mark.parametrize("seed", range(5))
def test_concordance_equals_scikit_survival(seed, sksurv):
    rng = np.random.default_rng(seed)
    sample_count = [2, 16, 17, 100, 333][seed]
    event = rng.random(sample_count) < 0.6
    duration = rng.integers(1, 12, sample_count).astype(float)
    event[0] = True
    duration[0] = 0.5
    risk = rng.integers(0, 9, sample_count)
    repeat_counts = rng.integers(1, 4, sample_count)
    concordances = compute_concordance(
        event, duration, risk, np.array([np.ones(sample_count), repeat_counts])
    )
    for score, times in zip(concordances, [1, repeat_counts], strict=True):
        repeated = (column.repeat(times) for column in (event, duration, risk))
        assert score == pytest.approx(sksurv.concordance_index_censored(*repeated)[0])


def test_nearly_deterministic_times_are_ranked_well():
    X, y = simulate_clinic(500)
    times = make_survival_target(np.ones(500, bool), np.exp(5 - y[CAATRegressor] / 10))
    with_exact_covariate = simulate_clinic(500, hint=lambda y: y[CAATRegressor].round())[
        0
    ].allow_separation("hint")
    for records in X, with_exact_covariate:
        model = make_fast_predictor(CAATSurvival).fit(records[:300], times[:300])
        assert model.score(records[300:], times[300:]) > model.members_["concordance"].max() - 0.02


def test_survival_curves_average_to_kaplan_meier(sksurv):
    X, y = simulate_clinic(600)
    y = y[CAATSurvival]
    model = make_fast_predictor(CAATSurvival).fit(X, y)
    curves = model.predict_survival(X, [0, 2, 5, 20])
    times, expected = sksurv.kaplan_meier_estimator(y["event"], y["time"])
    assert_allclose(curves.mean()[1:], np.interp([2, 5, 20], times, expected), atol=0.025)
    assert curves.index.equals(X.index)
    assert (curves[0] == 1).all()
    assert curves[5].corr(pd.Series(model.predict(X), X.index), "spearman") < -0.999
    with pytest.raises(ValueError, match="longest"):
        model.predict_survival(X, [1e4])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ({"event": 1, "duration": [-1.0] + [2] * 11}, "'duration' is negative"),
        ({"event": [0, 1, 2] * 4, "duration": 3}, "status == 2"),
        ({"event": 0, "duration": 3}, "no event"),
        ({"event": 1, "duration": pd.Timedelta("1D")}, "dt.days"),
        ({"died": 1, "days": 3}, "'event' and 'duration'"),
    ],
)
def test_invalid_survival_target_is_rejected(y, message):
    X = simulate_clinic(12)[0]
    with pytest.raises(ValueError, match=message):
        make_fast_predictor(CAATSurvival).fit(X, pd.DataFrame(y, X.index))


def test_folds_and_cross_validation_accept_survival_and_numeric_targets():
    X, y = simulate_clinic(120)
    for _, test in X.folds(y[CAATSurvival], 4):
        assert abs(y[CAATSurvival]["event"][test].sum() - y[CAATSurvival]["event"].sum() / 4) <= 1
    first, other = (X.folds(y[CAATRegressor], random_state=seed)[0][1] for seed in (0, 1))
    assert set(first) != set(other)
    times = pd.DataFrame(y[CAATSurvival], X.index).set_axis(["event", "duration"], axis=1)
    assert (
        cross_val_score(make_fast_predictor(CAATSurvival), X, times, cv=X.folds(times, 2)).min()
        > 0.6
    )


@pytest.mark.parametrize(
    ("predictor_class", "metric", "min_score"),
    [
        (CAATClassifier, "auroc", 0.8),
        (CAATRegressor, "r2", 0.5),
        (CAATSurvival, "concordance", 0.58),
    ],
)
def test_compare_scores_each_target_type_and_feeds_report(predictor_class, metric, min_score):
    X, y = simulate_clinic(200)
    table, predictions = compare(X, y[predictor_class], cv=2, return_predictions=True)
    assert table[metric].min() > min_score
    result = report(
        predictions[predictions["system"] == table.index[0]], X, y[predictor_class], by="age"
    )
    assert result.metrics.loc[metric, "estimate"] == pytest.approx(table[metric].iloc[0], abs=0.03)
    assert result.subgroups["samples"].sum() == 200
    with pytest.raises(ValueError, match="several systems"):
        report(predictions, X, y[predictor_class])
