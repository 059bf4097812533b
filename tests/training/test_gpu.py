"""On a real GPU, every model trains, and its outputs match the CPU's. Skipped without one."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import sklearn_caat as caat
from sklearn_caat import baselines
from sklearn_caat.datasets import make_cohort
from sklearn_caat.evaluation import make_probe
from tests.support.cohorts import (
    assert_embeddings_close,
    make_fast_embedder,
    make_survival_target,
    simulate_cohort,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def copy_to_cpu(model):
    return pickle.loads(pickle.dumps(model)).set_params(device="cpu")


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("visits", [(1, 6), (150, 190)])
def test_embeddings_and_forecasts_match_cpu(recipe, visits):
    X = simulate_cohort(12, visits)
    embedder = make_fast_embedder(recipe, device="cuda", max_epochs=2, step=None).fit(X)
    for records in X, X.every(40):
        assert_embeddings_close(
            embedder.transform(records), copy_to_cpu(embedder).transform(records)
        )
    assert_allclose(embedder.forecast(X), copy_to_cpu(embedder).forecast(X), rtol=1e-3, atol=1e-3)


def test_training_reaches_similar_loss_and_score_as_cpu():
    icu = make_cohort(1500, random_state=0)
    X = icu.data
    y = icu.outcomes["died"]
    losses = []
    scores = []
    for device in "cpu", "cuda":
        model = make_probe(caat.CAATEmbedder(max_epochs=6, device=device, random_state=0))
        risk = model.fit(X[:1000], y[:1000]).decision_function(X[1000:])
        scores.append(roc_auc_score(y[1000:], risk))
        losses.append(model[0].history_["validation_loss"].min())
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
    assert scores[1] > scores[0] - 0.04


@pytest.mark.parametrize("name", ["CAATClassifier", "CAATRegressor", "CAATSurvival"])
def test_predictions_match_cpu(name):
    X = simulate_cohort(30).every(3)
    labels = {"CAATClassifier": X.moments // 3 % 3, "CAATRegressor": X.moments}
    y = labels.get(name, make_survival_target(X.moments > 4, 1 / X.moments))
    embedder = make_fast_embedder(device="cuda")
    model = getattr(caat, name)(embedder, max_epochs=1, device="cuda").fit(X, y)
    assert_allclose(model._compute_outputs(X), copy_to_cpu(model)._compute_outputs(X), atol=1e-3)


@pytest.mark.parametrize(
    "estimator_class",
    [caat.LSTMClassifier, caat.TARNNClassifier, baselines.OvOClassifier, baselines.BEHRTClassifier],
)
def test_heads_and_baselines_match_cpu(estimator_class):
    X = simulate_cohort(24)
    y = np.arange(24) % 2
    if estimator_class is not baselines.BEHRTClassifier:
        X = caat.StepVectorizer().fit_transform(X)
    model = estimator_class(max_epochs=1, device="cuda").fit(X, y)
    assert_allclose(model.predict_proba(X), copy_to_cpu(model).predict_proba(X), atol=2e-3)
