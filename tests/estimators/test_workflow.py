"""The embedder inside scikit-learn's pipelines, searches and other meta-estimators."""

import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GridSearchCV,
    StratifiedGroupKFold,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.svm import SVC

from sklearn_caat import CAATEmbedder, LSTMClassifier, SequenceAggregator
from tests.support.cohorts import (
    compute_embeddings,
    make_fast_embedder,
    make_long_cohort,
    simulate_cohort,
    simulate_tables,
)


@pytest.fixture(scope="module")
def dataset():
    events, patients = simulate_tables()
    X = make_long_cohort(events, static=patients)
    outcomes = pd.DataFrame({"died": np.arange(len(X)) % 2}, patients.index)[::-1]
    return X, X.align(outcomes["died"])


def make_linear_pipeline(**options):
    return make_pipeline(
        make_fast_embedder(), SequenceAggregator(), LogisticRegression(), **options
    )


def test_default_pipeline_cross_validates(dataset):
    model = make_pipeline(
        CAATEmbedder(random_state=0), SequenceAggregator(), RandomForestClassifier()
    )
    assert np.isfinite(cross_val_score(model, *dataset, cv=2, error_score="raise")).all()


def test_frozen_embedder_is_unchanged_by_parallel_search(dataset):
    embedder = make_fast_embedder().fit(simulate_cohort(seed=1))
    initial_hash = joblib.hash(embedder)
    steps = [("embed", FrozenEstimator(embedder)), ("pool", SequenceAggregator()), ("head", SVC())]
    grid = [
        {"head": [SVC(), RandomForestClassifier(10)]},
        {"pool": ["passthrough"], "head": [LSTMClassifier(max_epochs=1)]},
    ]
    search = GridSearchCV(Pipeline(steps), grid, scoring="roc_auc", n_jobs=2).fit(*dataset)
    assert np.isfinite(search.cv_results_["mean_test_score"]).tolist() == [True] * 3
    assert joblib.hash(embedder) == initial_hash
    assert_array_equal(
        compute_embeddings(search.best_estimator_[0], dataset[0]),
        compute_embeddings(embedder, dataset[0]),
    )


def test_grouped_parallel_search_tunes_embedder(dataset):
    X, y = dataset
    model = make_pipeline(make_fast_embedder(), LSTMClassifier(max_epochs=1))
    grid = {"caatembedder__cross_attention": [True, False]}
    search = GridSearchCV(model, grid, cv=StratifiedGroupKFold(3), error_score="raise", n_jobs=2)
    assert np.isfinite(search.fit(X, y, groups=X.groups).cv_results_["mean_test_score"]).all()


def test_joblib_file_gives_identical_output_in_new_process(dataset, tmp_path):
    X, y = dataset
    model = make_pipeline(make_fast_embedder(), LSTMClassifier(max_epochs=1)).fit(
        X, y.map({0: "no", 1: "yes"})
    )
    joblib.dump((X, model), tmp_path / "in")
    script = (
        "import joblib, numpy; X, m = joblib.load('in');"
        "joblib.dump((numpy.asarray(m[0].transform(X)), m.predict_proba(X), m.classes_), 'out')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    embedded, risk, classes = joblib.load(tmp_path / "out")
    assert_array_equal(embedded, compute_embeddings(model[0], X))
    assert_array_equal(risk, model.predict_proba(X))
    assert classes.tolist() == ["no", "yes"]


def test_pipeline_memory_caches_embedder_fit(dataset, tmp_path, monkeypatch):
    expected = make_linear_pipeline(memory=str(tmp_path)).fit(*dataset).predict_proba(dataset[0])
    monkeypatch.setattr(CAATEmbedder, "_validate_fit_input", lambda *_: pytest.fail("fitted again"))
    assert_array_equal(
        make_linear_pipeline(memory=str(tmp_path)).fit(*dataset).predict_proba(dataset[0]), expected
    )


def test_cross_val_predict_preserves_sample_order(dataset):
    X, y = dataset
    folds = X.folds(y, n_splits=2)
    risk = cross_val_predict(make_linear_pipeline(), X, y, cv=folds, method="predict_proba")
    train, test = folds[1]
    assert_array_equal(
        risk[test], make_linear_pipeline().fit(X[train], y.iloc[train]).predict_proba(X[test])
    )


def test_calibrated_pipeline_returns_probabilities(dataset):
    X, y = dataset
    risk = (
        CalibratedClassifierCV(make_linear_pipeline(), cv=X.folds(y, n_splits=2))
        .fit(X, y)
        .predict_proba(X)
    )
    assert risk.shape == (len(X), 2)
    assert risk.sum(axis=1) == pytest.approx(1)


def test_pandas_output_has_sample_index_and_feature_names(dataset):
    X, y = dataset
    model = make_linear_pipeline().set_output(transform="pandas").fit(X, y)
    table = model[:-1].transform(X)
    assert table.index.equals(X.subjects)
    assert table.columns.tolist() == model[:-1].get_feature_names_out().tolist()
    landmark_samples = X.at(X.subjects[[0, 0]], [3, 9])
    assert model[:-1].transform(landmark_samples).index.equals(landmark_samples.index)
