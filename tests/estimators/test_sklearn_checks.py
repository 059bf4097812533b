"""Every estimator passes scikit-learn's checks, and has a shallow class hierarchy."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.utils.estimator_checks import check_estimator

import sklearn_caat as caat
from sklearn_caat import baselines

# Few, large steps on small networks: the checks fit about a hundred times, and some need accuracy.
FAST_NET_PARAMETERS = {
    "max_epochs": 5,
    "batch_size": 64,
    "learning_rate": 0.05,
    "dropout": 0,
    "random_state": 0,
}
FAST_PREDICTOR_PARAMETERS = {
    "embedder": caat.CAATEmbedder(max_epochs=0),
    "n_copies": 2,
    "max_epochs": 1,
}
PARAMETERS = {
    "SequenceAggregator": {},
    "SummaryFeatures": {},
    "StepVectorizer": {},
    "LSTMClassifier": FAST_NET_PARAMETERS | {"hidden_sizes": (8,)},
    "LSTMRegressor": FAST_NET_PARAMETERS
    | {"hidden_sizes": (16,), "max_epochs": 25, "validation_fraction": 0},
    "TARNNClassifier": FAST_NET_PARAMETERS | {"hidden_sizes": (8,), "width": 8},
    "OvOClassifier": FAST_NET_PARAMETERS | {"width": 8},
    "BEHRTClassifier": FAST_NET_PARAMETERS
    | {"width": 16, "n_layers": 1, "pretrain_epochs": 1, "learning_rate": 0.02, "max_epochs": 8},
    "LSTMAutoencoder": {"n_components": 4, "max_epochs": 1, "random_state": 0},
    "CAATEmbedder": {"max_epochs": 1, "random_state": 0},
    "CAATClassifier": FAST_PREDICTOR_PARAMETERS,
    "CAATRegressor": FAST_PREDICTOR_PARAMETERS,
    "CAATSurvival": FAST_PREDICTOR_PARAMETERS,
}
MAX_PACKAGE_ANCESTORS = 4
MODULES = {name: module for module in (caat, baselines) for name in module.__all__}

# The checks that must fail, each with a part of its error message and the reason.
FLAT_TABLE_FAILURE = (
    "flat table",
    "The rows of a flat DataFrame could be visits or patients, so it is rejected.",
)
SINGLE_STEP_FAILURE = (
    "nothing to forecast",
    "One column is a single step, which leaves nothing to forecast.",
)
REPEATED_ROWS_FAILURE = (
    "not equivalent",
    "Folds are split by patient, and a repeated row is another patient.",
)


class UncensoredSurvival(caat.CAATSurvival):
    """Converts the checks' numeric ``y`` to uncensored event times."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(X, y if y is None else to_survival_target(y), sample_weight)

    def score(self, X, y):
        return super().score(X, to_survival_target(y))


def to_survival_target(y):
    duration = np.abs(np.asarray(y).ravel().astype(float))
    return np.rec.fromarrays([np.ones(len(duration), dtype=bool), duration])


def get_expected_failures(name):
    failures = {"check_fit2d_1feature": SINGLE_STEP_FAILURE} if name == "CAATEmbedder" else {}
    for suffix in "Classifier", "Regressor":
        if name.endswith(suffix):
            failures[f"check_{suffix.lower()}_data_not_an_array"] = FLAT_TABLE_FAILURE
    if PARAMETERS[name] is FAST_PREDICTOR_PARAMETERS:
        failures["check_sample_weight_equivalence_on_dense_data"] = REPEATED_ROWS_FAILURE
        failures["check_sample_weights_pandas_series"] = (
            "pandas.Series",
            FLAT_TABLE_FAILURE[1],
        )  # its X is one
    return failures


@pytest.mark.parametrize("name", PARAMETERS)
def test_estimator_passes_the_checks(name):
    expected = get_expected_failures(name)
    estimator_class = UncensoredSurvival if name == "CAATSurvival" else getattr(MODULES[name], name)
    results = check_estimator(
        estimator_class(**PARAMETERS[name]),
        expected_failed_checks={check: reason for check, (_, reason) in expected.items()},
        on_skip=None,
    )
    assert sum(result["status"] == "passed" for result in results) >= 40
    failed = {
        result["check_name"]: str(result["exception"])
        for result in results
        if result["status"] == "xfail"
    }
    assert failed.keys() == expected.keys()
    assert all(message in failed[check] for check, (message, _) in expected.items())


def test_every_public_estimator_is_checked():
    classes = {name: getattr(module, name) for name, module in MODULES.items() if name[0].isupper()}
    assert PARAMETERS.keys() == {
        name for name in classes if issubclass(classes[name], BaseEstimator)
    }


@pytest.mark.parametrize("name", PARAMETERS)
def test_estimator_inherits_from_at_most_four_package_classes(name):
    _, *ancestors = getattr(MODULES[name], name).__mro__
    package_ancestors = [cls for cls in ancestors if cls.__module__.startswith("sklearn_caat.")]
    assert 0 < len(package_ancestors) <= MAX_PACKAGE_ANCESTORS
