"""A cohort directory and a command-line model in format 1, with their source events."""

import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator

from sklearn_caat import CAATClassifier, CAATEmbedder, Cohort
from sklearn_caat.cli import main
from tests.support.paths import STORED

FORMAT_1 = STORED / "format1"


@pytest.fixture(scope="module")
def expected():
    return dict(np.load(FORMAT_1 / "folder_expected.npz"))


def test_cohort_directory_reproduces_its_stored_output(expected):
    X = Cohort.open(FORMAT_1 / "folder")
    assert X.groups.tolist() == [index // 2 for index in range(12)]
    # Format 1's counts excluded six heparin events without a value, and one non-numeric heart rate.
    assert (X.describe()["count"] - expected["count"]).tolist() == [0, 0, 6, 1, 0, 0, 0]
    embeddings = CAATEmbedder.load(FORMAT_1 / "command.caat").transform(X)
    np.testing.assert_allclose(np.asarray(embeddings), expected["steps"], atol=1e-4)


def test_migrated_embedder_supports_fine_tuning_and_warm_start():
    X = Cohort.open(FORMAT_1 / "folder")
    embedder = CAATEmbedder.load(FORMAT_1 / "command.caat")
    before = np.asarray(embedder.transform(X))
    classifier = CAATClassifier(FrozenEstimator(embedder), max_epochs=1).fit(X, np.arange(12) % 2)
    assert np.isfinite(classifier.predict_proba(X)).all()
    after = np.asarray(embedder.set_params(warm_start=True, max_epochs=2).fit_transform(X))
    assert 0 < np.nanmax(np.abs(after - before)) < np.nanmax(np.abs(before))


def test_command_line_model_retains_its_format_1_parsing(expected, tmp_path):
    """For this model, blood pressure is categorical and heparin without a dose is ignored."""
    output_path = tmp_path / "out.csv"
    arguments = FORMAT_1 / "command.caat", FORMAT_1 / "events.csv", "-o", output_path
    assert main(["embed", *map(str, arguments)]) == 0
    pooled = pd.read_csv(output_path, index_col="id")
    np.testing.assert_allclose(pooled, expected["pooled"], atol=1e-4)
