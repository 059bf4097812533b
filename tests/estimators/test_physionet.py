"""The default embedder on real stays: fitted on PhysioNet 2012 set A, applied to set B."""

import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import roc_auc_score

from sklearn_caat import CAATEmbedder
from sklearn_caat.datasets import fetch_physionet2012
from sklearn_caat.evaluation import make_probe


@pytest.fixture(scope="module")
def physionet_sets(data_home):
    return [fetch_physionet2012((name,), data_home) for name in "ab"]


@pytest.fixture(scope="module")
def embedder(physionet_sets):
    return CAATEmbedder(device="cpu", random_state=0).fit(physionet_sets[0].data)


def test_pretraining_improves_mortality_auroc(physionet_sets, embedder):
    X_train, X_test = (icu.data for icu in physionet_sets)
    y_train, y_test = (icu.outcomes["In-hospital_death"] for icu in physionet_sets)
    controls = [CAATEmbedder(max_epochs=0, random_state=seed) for seed in range(3)]
    trained_auroc, *untrained_aurocs = (
        roc_auc_score(y_test, make_probe(model).fit(X_train, y_train).decision_function(X_test))
        for model in (FrozenEstimator(embedder), *controls)
    )
    assert trained_auroc > 0.86
    assert trained_auroc > np.mean(untrained_aurocs) + 0.004  # whose seeds differ by up to 0.015


def test_forecasts_beat_carrying_the_last_value_forward(physionet_sets, embedder):
    """From the first 40 hours, predict each variable's mean over the next two steps."""
    X_test = physionet_sets[1].data
    assert embedder.step_ == 4
    row_indices = X_test.events.get_row_indices()
    events = pd.DataFrame(
        {
            "subject": X_test.subjects[X_test.events.get_sample_indices()],
            "value": X_test.events.value[row_indices],
        }
    )
    events = events.assign(
        name=X_test.variables.name[X_test.events.variable[row_indices]],
        t=X_test.events.time[row_indices],
    )
    events = events[np.isfinite(events["t"])]
    step_indices = (events["t"] - events.groupby("subject")["t"].transform("min")) // (4 * 3600)
    last_values = events[step_indices < 10].groupby(["subject", "name"])["value"].last()
    forecast = embedder.forecast(X_test.first(39.999))
    for ahead in 1, 2:
        observed = events[step_indices == 9 + ahead].groupby(["subject", "name"])["value"].mean()
        predicted = (
            forecast.xs(ahead, level="ahead").rename_axis(index="subject", columns="name").stack()
        )
        error = (
            pd.DataFrame({"forecast": predicted - observed, "last_value": last_values - observed})
            .dropna()
            .abs()
        )
        mean_deviations = observed.groupby("name").agg(lambda x: (x - x.median()).abs().mean())
        scaled_errors = error.div(mean_deviations[mean_deviations > 0], axis=0, level="name").mean()
        assert scaled_errors["forecast"] < scaled_errors["last_value"], scaled_errors
