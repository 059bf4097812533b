"""Files in format 2 must reproduce their stored outputs. Never regenerate them."""

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from sklearn_caat import CAATClassifier, Cohort, load
from sklearn_caat.cli import main
from tests.support.cohorts import apply_steps
from tests.support.paths import STORED

FORMAT_2 = STORED / "format2"


@pytest.fixture(scope="module")
def X():
    """Return measurements, codes, notes, static covariates and a modality of 260 features."""
    return joblib.load(FORMAT_2 / "cohort.joblib")


@pytest.fixture(scope="module")
def disk_cohort():
    """Return the same records without the wide modality."""
    return Cohort.open(FORMAT_2 / "directory")


@pytest.fixture(scope="module")
def expected():
    return dict(np.load(FORMAT_2 / "expected.npz"))


@pytest.mark.parametrize(
    ("filename", "load_model"), [("embedder.caat", load), ("embedder.joblib", joblib.load)]
)
def test_embedder_reproduces_its_stored_output(X, expected, filename, load_model):
    embedder = load_model(FORMAT_2 / filename)
    assert_allclose(np.asarray(embedder.transform(X)), expected["steps"], atol=1e-4)
    assert_allclose(embedder.forecast(X), expected["forecast"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("file_type", ["caat", "joblib"])
@pytest.mark.parametrize("name", ["classifier", "regressor", "survival"])
def test_predictor_reproduces_its_stored_output(X, expected, name, file_type):
    if file_type == "caat":
        model = load(FORMAT_2 / f"{name}.caat")
    else:
        model = joblib.load(FORMAT_2 / "predictors.joblib")[name]
    X = X.first("12h")
    assert_allclose(apply_steps([model], X), expected[name], atol=1e-4)
    assert_allclose(model.members_, expected[f"{name}_members"])
    assert clone(model).n_copies == 2
    if name == "survival":
        survival = model.predict_survival(X, [2, 5, 10])
        assert_allclose(survival, expected["survival_curves"], atol=1e-5)


@pytest.mark.parametrize("name", ["classifier", "regressor", "survival"])
def test_migrated_predictor_can_be_saved_again(X, expected, name, tmp_path):
    load(FORMAT_2 / f"{name}.caat").save(tmp_path / "model.caat")
    model = load(tmp_path / "model.caat")
    assert_allclose(apply_steps([model], X.first("12h")), expected[name], atol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ["linear", "boosting"])
def test_baseline_reproduces_its_stored_output(disk_cohort, expected, name):
    pipeline = joblib.load(FORMAT_2 / f"{name}.joblib")
    assert_allclose(pipeline.predict_proba(disk_cohort), expected[name], atol=1e-6)
    assert pipeline[0].get_feature_names_out().tolist() == expected["summary_names"].tolist()


def test_every_other_estimator_reproduces_its_stored_output(disk_cohort, expected):
    models = joblib.load(FORMAT_2 / "estimators.joblib")
    assert len(models) == 7
    for name, steps in models.items():
        assert_allclose(apply_steps(steps, disk_cohort), expected[name], atol=1e-4, err_msg=name)


def test_cohort_directory_has_its_stored_events(disk_cohort, expected):
    assert disk_cohort.describe()["count"].tolist() == expected["directory_counts"].tolist()


def test_stored_embedder_can_be_fine_tuned(X):
    embedder = FrozenEstimator(load(FORMAT_2 / "embedder.caat"))
    model = CAATClassifier(embedder, n_copies=2, max_epochs=1, random_state=0)
    assert np.isfinite(model.fit(X, np.arange(len(X)) % 2).predict_proba(X)).all()


def test_command_line_model_reproduces_its_stored_predictions(tmp_path):
    input_paths = [
        FORMAT_2 / name for name in ("command.caat", "labs.csv", "codes.csv", "people.csv")
    ]
    assert main(["predict", *map(str, input_paths), "-q", "-o", str(tmp_path / "risks.csv")]) == 0
    actual = pd.read_csv(tmp_path / "risks.csv", index_col="id")["risk"]
    expected = pd.read_csv(FORMAT_2 / "risks.csv", index_col="id")["risk"]
    pd.testing.assert_series_equal(actual, expected, atol=1e-5)
