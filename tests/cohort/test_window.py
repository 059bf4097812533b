"""A model's window is applied to new records as in fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sklearn_caat import CAATClassifier, CAATEmbedder, Cohort, SummaryFeatures
from sklearn_caat.cohort import apply_window

ROLES = {"subject": "id", "time": "hour", "variable": "name", "value": "value"}
OPTIONS = {"missing": [-999, "unknown"], "drop": ["booked"]}
EVENTS = pd.DataFrame(
    [
        *[(1, -30, "Booked", None), (1, 0, "hr", 70), (1, 20, "hr", 71), (1, 30, "hr", 72)],
        *[(2, -30, "hr", -999), (2, -20, "hr", "unknown"), (2, 0, "hr", 60), (2, 24, "hr", 61)],
        *[(3, 5, "hr", 80), (3, 9, "hr", 81), (3, 90, "booked", None)],
        (4, 0, "hr", -999),
    ],
    columns=list(ROLES.values()),
)


def make_cohort(**options):
    return Cohort.from_long(EVENTS, **ROLES, **options)


pytestmark = pytest.mark.filterwarnings("ignore:Variables whose names differ")


@pytest.fixture(scope="module")
def training():
    return make_cohort(**OPTIONS).first(24)


@pytest.mark.parametrize(
    "truncate",
    [
        lambda X: X,
        lambda X: X.first(24),
        lambda X: X.first(48).first(24)[::-1][::-1],
        lambda X: apply_window(X.first(24), make_cohort(**OPTIONS).first(24).schema).cohort,
    ],
)
def test_window_ignores_events_that_the_model_removes(training, truncate):
    X = apply_window(truncate(make_cohort()), training.schema.remove_variable_names()).cohort
    assert_array_equal(X.cutoffs, training.cutoffs)
    assert X[:1].to_events()["value"].dropna().tolist() == [70, 71]


def test_repeated_first_keeps_the_prediction_times(training):
    X = make_cohort().first(24).at([1, 1], [10, 100])
    assert apply_window(X, training.schema).cohort.cutoffs.tolist() == [10, 24]


def test_first_that_cannot_be_repeated_raises(training):
    X = pickle.loads(pickle.dumps(make_cohort().first(24)))
    for cohort in X, X.first(24):
        with pytest.raises(ValueError, match="same missing= and drop="):
            apply_window(cohort, training.schema)
    restored = pickle.loads(pickle.dumps(training))
    assert_array_equal(apply_window(restored, training.schema).cohort.cutoffs, training.cutoffs)


def test_window_ignores_missing_steps_of_a_dense_modality():
    arrays = {"x": np.array([[[-999.0], [1], [2], [3]]])}
    schema = Cohort.from_arrays(arrays, missing=-999).first(1).schema
    assert apply_window(Cohort.from_arrays(arrays).first(1), schema).cohort.cutoffs.tolist() == [2]


def test_apply_window_compares_the_end_of_each_record_with_the_window(training):
    X = make_cohort()
    expected = ["longer", "equal", "shorter", "shorter"]
    assert apply_window(X, training.schema).length_comparisons.tolist() == expected
    samples = X.at([3, 3, 3], [9, 29, 720])
    assert apply_window(samples, training.schema).length_comparisons.tolist() == [
        "shorter",
        "equal",
        "longer",
    ]
    assert (
        apply_window(X, make_cohort(**OPTIONS).until(24).schema).length_comparisons.tolist()
        == expected
    )
    assert apply_window(X, X.schema).length_comparisons is None


def test_window_from_an_origin_is_not_applied_to_dates():
    dated = Cohort.from_long(EVENTS.assign(hour="2024-03-01"), **ROLES)
    with pytest.raises(ValueError, match="these times are dates"):
        apply_window(dated, make_cohort().until(24).schema)


def test_estimator_fitted_with_labels_truncates_longer_records(training):
    summary = SummaryFeatures().fit(training, [0, 1, 0, 1])
    with pytest.warns(UserWarning, match=r"cut with first\(24\)"):
        actual = summary.transform(make_cohort(**OPTIONS))
    assert_array_equal(actual, summary.transform(training))


@pytest.mark.filterwarnings("ignore:Variables that fit did not see")
def test_estimator_fitted_without_labels_corrects_first_but_does_not_truncate(training):
    summary = SummaryFeatures().set_output(transform="pandas").fit(training)
    assert_array_equal(summary.transform(make_cohort().first(24)), summary.transform(training))
    assert summary.transform(make_cohort(**OPTIONS))["hr_max"].iloc[0] == 72


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_predictor_reproduces_training_risks_on_untruncated_records(training):
    model = CAATClassifier(CAATEmbedder(max_epochs=0), n_copies=2, max_epochs=0, random_state=0)
    expected = model.fit(training, [0, 1, 0, 1]).predict_proba(training)
    assert_allclose(model.predict_proba(make_cohort()), expected, atol=1e-6)


def test_schema_of_a_model_has_no_dropped_name(training):
    assert "booked" not in repr(training.schema.remove_variable_names()).lower()
