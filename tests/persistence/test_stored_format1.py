"""Files in format 1 must reproduce their stored outputs. Never regenerate them."""

import joblib
import numpy as np
import pytest

from sklearn_caat import CAATEmbedder
from tests.support.cohorts import apply_steps
from tests.support.paths import STORED

FORMAT_1 = STORED / "format1"


@pytest.fixture(scope="module")
def X():
    return joblib.load(FORMAT_1 / "cohort.joblib")


@pytest.fixture(scope="module")
def expected():
    return dict(np.load(FORMAT_1 / "expected.npz"))


@pytest.mark.parametrize(
    ("filename", "load"), [("embedder.caat", CAATEmbedder.load), ("embedder.joblib", joblib.load)]
)
def test_embedder_reproduces_its_stored_output(X, expected, filename, load):
    embedder = load(FORMAT_1 / filename)
    np.testing.assert_allclose(np.asarray(embedder.transform(X)), expected["steps"], atol=1e-4)
    np.testing.assert_allclose(embedder.forecast(X), expected["forecast"], rtol=1e-3, atol=1e-3)
    assert embedder.history_["epoch"].tolist() == [1, 2]


def test_every_other_estimator_reproduces_its_stored_output(X, expected):
    models = joblib.load(FORMAT_1 / "estimators.joblib")
    assert models.keys() == expected.keys() - {"steps", "forecast"}
    for name, steps in models.items():
        np.testing.assert_allclose(apply_steps(steps, X), expected[name], atol=1e-3, err_msg=name)
