"""Applying a preprocessor: events without a value, warnings, cost and memory layout."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sklearn_caat import (
    CAATClassifier,
    CAATEmbedder,
    CAATRegressor,
    CAATSurvival,
    Cohort,
    SummaryFeatures,
)
from sklearn_caat._features import Preprocessor
from sklearn_caat._features._classified_values import ClassifiedValues
from sklearn_caat._persistence import pack_state

SUBJECT_COUNT = 40
NOTES = ["pain in the chest since the morning", "slept well and has no pain"]
RECORD = [(0, 0, "hr", 70.0), (0, 1, "heparin", 5.0), (0, 4, "hr", 75.0)]


def build_cohort(rows):
    table = pd.DataFrame(rows, columns=["id", "t", "name", "value"])
    return Cohort.from_long(table, subject="id", time="t", variable="name", value="value")


@pytest.fixture(scope="module")
def X():
    generator = np.random.default_rng(0)
    rows = []
    for subject in range(SUBJECT_COUNT):
        rows += [(subject, time, "hr", generator.normal(72, 9)) for time in (0, 2, 4)]
        rows += [(subject, time, "heparin", generator.normal(5, 1)) for time in (1, 3)]
        rows += [(subject, time, "rhythm", generator.choice(["a", "b"])) for time in (0, 3)]
        rows += [(subject, 2, "note", generator.choice(NOTES))]
        rows += [(subject, 3, f"C{generator.integers(9)}", None)]
    return build_cohort(rows)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["heparin", "rhythm"])
def test_event_without_a_value_changes_only_count_and_recency(X, name):
    preprocessor = Preprocessor.fit_for_encoder(X, recipe="default").preprocessor
    cohorts = build_cohort(RECORD), build_cohort([*RECORD, (0, 4, name, None)])
    before, after = (
        preprocessor.transform(cohort).build_step_arrays(np.arange(1)).inputs for cohort in cohorts
    )
    assert_array_equal(after[:-1], before[:-1])
    channels, columns = np.nonzero(after[-1] != before[-1])
    assert {preprocessor.channels.names[index] for index in channels} == {"count", "recency"}
    assert preprocessor.columns.name[preprocessor.channels.timed_columns[columns[0]]].startswith(
        name
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fit",
    [
        partial(Preprocessor.fit_for_steps, scaling="rank"),
        partial(Preprocessor.fit_for_encoder, recipe="default"),
    ],
    ids=["steps", "encoder"],
)
def test_rare_variable_without_a_value_is_a_token(X, fit):
    preprocessor = fit(X, max_columns=1).preprocessor
    [name] = {"hr", "heparin"} - set(preprocessor.columns.name)
    cohort = build_cohort([*RECORD, (0, 9, name, None), (0, 10, "note", None)])
    observations = preprocessor.transform(cohort).read_observations(np.arange(1))
    assert np.isfinite(observations.value).all()
    assert observations.time[observations.timestamp_index].max() == 9
    assert observations.time[-1] == 10


def test_event_without_a_value_is_unaffected_by_prefix_sharing(X):
    model = CAATEmbedder(max_epochs=0, random_state=0).fit(X)
    cohort = build_cohort([*RECORD, (0, 2, "heparin", None)])
    shared = model.transform(cohort.at([0, 0, 0], [1.5, 2, 5]))
    unshared = model.transform(cohort.until(2))
    assert_allclose(np.asarray(shared[[1]]), np.asarray(unshared), atol=1e-5)


def test_blank_of_a_melted_table_stays_null(X):
    preprocessor = Preprocessor.fit_for_table(X).preprocessor
    rows = [(0, time, name, 5.0) for time in range(3) for name in ("hr", "heparin")]
    rows[-1] = (0, 2, "heparin", None)
    preprocessed = preprocessor.transform(build_cohort(rows), check=False)
    assert not len(preprocessed.gather_events(np.arange(1)).blanks)


def test_blank_of_a_melted_table_stays_null_after_truncation(X):
    rows = [(0, 0, "hr", 70.0), (0, 0, "heparin", None), (0, 1, "hr", 71.0), (0, 1, "heparin", 5.0)]
    preprocessor = Preprocessor.fit_for_table(X).preprocessor
    preprocessed = preprocessor.transform(build_cohort(rows).until(0), check=False)
    assert not len(preprocessed.gather_events(np.arange(1)).blanks)


@pytest.mark.filterwarnings("error")
def test_event_without_a_value_is_counted_in_summaries(X):
    model = SummaryFeatures().set_output(transform="pandas").fit(X)
    cohorts = build_cohort(RECORD), build_cohort([*RECORD, (0, 2, "heparin", None)])
    before, after = (model.transform(cohort.at([0, 0], [1, 4])) for cohort in cohorts)
    assert_array_equal(after.iloc[0], before.iloc[0])
    change = (after - before).iloc[1].dropna()
    expected = {"heparin_count": 1, "record_events": 1, "record_times": 1}
    assert change[change != 0].to_dict() == expected


def test_predictor_warns_once(X):
    model = CAATClassifier(CAATEmbedder(max_epochs=0), max_epochs=0, random_state=0)
    model.fit(X, np.arange(SUBJECT_COUNT) % 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.predict_proba(build_cohort([*RECORD, (0, 2, "lactate", 2.0)]))
    assert len(caught) == 1


def test_selecting_samples_does_not_scan_the_cohort(X, monkeypatch):
    preprocessed = Preprocessor.fit_for_table(X)
    expected = preprocessed.read_observations(np.arange(3, 6)).value
    with monkeypatch.context() as patch:
        patch.delattr(ClassifiedValues, "classify_events")
        selected = preprocessed.take(np.arange(3, 6))
    assert_array_equal(selected.read_observations(np.arange(3)).value, expected)


def test_table_preprocessor_rejects_a_request_for_steps(X):
    preprocessed = Preprocessor.fit_for_table(X)
    assert preprocessed.preprocessor.bin_width is None
    with pytest.raises(RuntimeError, match="fit_for_steps"):
        preprocessed.build_step_table(np.arange(1))


def iter_arrays(item, path):
    if isinstance(item, np.ndarray):
        yield path, item
    elif isinstance(item, dict | list | tuple):
        for key, value in item.items() if isinstance(item, dict) else enumerate(item):
            yield from iter_arrays(value, f"{path}/{key}")
    elif hasattr(item, "get_params"):
        yield from iter_arrays(pack_state(vars(item)), path)


@pytest.mark.parametrize("predictor", [None, CAATClassifier, CAATRegressor, CAATSurvival])
def test_every_fitted_array_is_c_contiguous(X, predictor):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(SUBJECT_COUNT, 260))
    X = X.with_modality("omics", values, subjects=X.subjects, times=np.ones(SUBJECT_COUNT))
    event = np.arange(SUBJECT_COUNT) % 2
    duration = generator.uniform(1, 9, SUBJECT_COUNT)
    labels = {
        CAATClassifier: np.arange(SUBJECT_COUNT) % 3,
        CAATRegressor: duration,
        CAATSurvival: pd.DataFrame({"event": event == 1, "duration": duration}, X.index),
    }
    model = CAATEmbedder(max_epochs=1, random_state=0)
    if predictor is not None:
        model = predictor(model, n_copies=2, max_epochs=1, random_state=0)
    arrays = dict(iter_arrays(model.fit(X, labels.get(predictor)), ""))
    assert any(path.endswith("omics/fields/components") for path in arrays)
    assert [path for path, array in arrays.items() if not array.flags.c_contiguous] == []
