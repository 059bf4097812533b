"""`CAATClassifier` and `CAATRegressor`."""

import pickle

import joblib
import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import brier_score_loss, r2_score, roc_auc_score
from sklearn.model_selection import cross_val_score

from sklearn_caat import CAATClassifier, CAATEmbedder, CAATRegressor, Cohort
from sklearn_caat.datasets import make_cohort


@pytest.fixture(scope="module")
def icu():
    return make_cohort(700, random_state=0)


@pytest.fixture(scope="module")
def embedder(icu):
    return CAATEmbedder(max_epochs=2, width=32, random_state=0).fit(icu.data[:500])


def test_fine_tuning_beats_frozen_head_and_preserves_embedder(icu, embedder):
    X = icu.data
    y = icu.outcomes["died"]
    initial_hash = joblib.hash(embedder)
    scores = []
    for max_epochs in 0, "auto":
        model = CAATClassifier(FrozenEstimator(embedder), max_epochs=max_epochs, random_state=0)
        risk = model.fit(X[:500], y.iloc[:500]).predict_proba(X[500:])[:, 1]
        scores.append(roc_auc_score(y.iloc[500:], risk))
    assert scores[1] > max(scores[0], 0.85)
    assert joblib.hash(embedder) == initial_hash
    np.testing.assert_allclose(model.predict_proba(X[[503]])[0, 1], risk[3], atol=1e-4)
    stored = pickle.dumps(model)
    assert b"torch" not in stored
    np.testing.assert_array_equal(pickle.loads(stored).predict_proba(X[500:])[:, 1], risk)


def test_random_labels_give_probabilities_near_prevalence(icu, embedder):
    y = np.random.default_rng(0).random(700) < 0.3
    model = CAATClassifier(FrozenEstimator(embedder), max_epochs=2, random_state=0)
    risk = model.fit(icu.data[:500], y[:500]).predict_proba(icu.data[500:])[:, 1]
    assert brier_score_loss(y[500:], risk) < y[500:].var() + 0.01


def test_regressor_predicts_in_units_of_y():
    rng = np.random.default_rng(0)
    level = rng.normal(size=300)
    X = Cohort.from_arrays({"x": level[:, None, None] + 0.3 * rng.normal(size=(300, 5, 2))})
    model = CAATRegressor(CAATEmbedder(max_epochs=1, width=16), max_epochs=2, random_state=0)
    y = 1000 + 50 * level
    assert r2_score(y[200:], model.fit(X[:200], y[:200]).predict(X[200:])) > 0.9


def test_paper_recipe_fine_tunes_on_three_string_classes(icu):
    y = np.array(["low", "mid", "high"] * 10)
    model = CAATClassifier(CAATEmbedder.from_paper(max_epochs=1), max_epochs=1, random_state=0)
    assert set(model.fit(icu.data[:30], y).predict(icu.data[30:60])) <= set(y)
    np.testing.assert_allclose(model.predict_proba(icu.data[:5]).sum(axis=1), 1, atol=1e-6)


def test_fitted_embedder_must_be_frozen(icu, embedder):
    X = icu.data[:40]
    y = icu.outcomes["died"].iloc[:40]
    with pytest.raises(ValueError, match="FrozenEstimator"):
        CAATClassifier(embedder).fit(X, y)
    with pytest.raises(ValueError, match="FrozenEstimator"):
        cross_val_score(CAATClassifier(embedder), X, y)
    with pytest.raises(ValueError, match="a fitted one inside"):
        CAATClassifier(FrozenEstimator(CAATEmbedder())).fit(X, y)


def test_frozen_embedder_rejects_array_of_different_width():
    X = np.random.default_rng(0).normal(size=(8, 3, 3))
    frozen = FrozenEstimator(CAATEmbedder(max_epochs=0, width=8).fit(X))
    with pytest.raises(ValueError, match="2 features, but CAATEmbedder is expecting 3"):
        CAATClassifier(frozen).fit(X[..., 1:], [0, 1] * 4)


@pytest.mark.parametrize("predictor_class", [CAATClassifier, CAATRegressor])
def test_score_rejects_misordered_labels(icu, predictor_class):
    X = icu.data[:20]
    y = icu.outcomes["died"].iloc[:20]
    model = predictor_class(CAATEmbedder(max_epochs=0, width=8), max_epochs=0, random_state=0).fit(
        X, y
    )
    assert model.score(X, y) == model.score(X, y.to_numpy())
    with pytest.raises(ValueError, match=r"X\.align"):
        model.score(X, y.iloc[::-1])
