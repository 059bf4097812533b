"""A second fit that raises leaves the first model as it was."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sklearn_caat import CAATClassifier, CAATEmbedder, Cohort, StepVectorizer, SummaryFeatures
from sklearn_caat._features import Preprocessor

MODELS = [
    StepVectorizer(),
    SummaryFeatures(),
    CAATEmbedder(max_epochs=0),
    CAATClassifier(CAATEmbedder(max_epochs=0), n_copies=2, max_epochs=0),
]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_interrupted_refit_preserves_output_and_split_check(model, monkeypatch):
    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    values = np.random.default_rng(0).normal(size=(40, 3, 2))
    y = np.arange(20) % 2
    X = Cohort.from_arrays({"x": values}, groups=np.arange(40) % 20)
    model.fit(X[:20], y)
    apply_model = model.predict if hasattr(model, "predict") else model.transform
    expected = np.asarray(apply_model(X[:20]))
    for method_name in "fit_for_table", "fit_for_steps", "fit_for_encoder":
        monkeypatch.setattr(Preprocessor, method_name, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(Cohort.from_arrays({"x": values[:20]}), y + 5)
    assert_array_equal(np.asarray(apply_model(X[:20])), expected)
    with pytest.raises(ValueError, match="both sides"):
        apply_model(X[20:])
