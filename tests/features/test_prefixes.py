"""Prefix sharing yields the same output as encoding each truncated record separately."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sklearn_caat import CAATClassifier, Cohort, SequenceAggregator, SummaryFeatures
from sklearn_caat._features import PrefixGroups, Preprocessor
from sklearn_caat._records import SharedPrefixSequences
from sklearn_caat._training import _inference
from sklearn_caat.baselines import BEHRTClassifier
from sklearn_caat.evaluation import make_probe
from sklearn_caat.inspection import attribute, drift
from tests.support.cohorts import (
    assert_embeddings_close,
    make_fast_embedder,
    make_long_cohort,
    simulate_cohort,
)


def make_array_cohort():
    values = np.random.default_rng(0).normal(size=(6, 9, 300))
    values[np.random.default_rng(1).random(values.shape) < 0.3] = np.nan
    return Cohort.from_arrays({"narrow": values[..., :3], "wide": values})


RECORD_CASES = {
    "visits": (lambda: simulate_cohort(12), None),
    "binned": (lambda: simulate_cohort(12, visits=(1, 30)), 7),
    "long": (lambda: simulate_cohort(5, visits=(280, 400)), None),
    "arrays": (make_array_cohort, 2),
}


@pytest.fixture(scope="module", params=RECORD_CASES)
def prefix_case(request):
    """Return records, a step, and shuffled prefixes that end before, on and after events."""
    make_records, step = RECORD_CASES[request.param]
    X = make_records()
    rng = np.random.default_rng(0)
    subjects = rng.integers(len(X) - 1, size=150)
    max_time = max(table.time.max(initial=0) for table in (X.events, *X.blocks.values()))
    times = rng.integers(-2, 2.4 * max_time, size=150) / 2
    subjects[:70] = 0
    times[:4] = [-1, 0, 0.5, -1]
    return X, step, X.at(X.subjects[subjects], times)


def call_without_sharing(function, X, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(PrefixGroups, "from_cohort", lambda X: None)
        return function(X)


@pytest.mark.parametrize("chunk_size", [64, 2**17])
def test_sharing_preserves_embeddings_and_their_pooling(prefix_case, chunk_size, monkeypatch):
    X, step, prefixes = prefix_case
    embedder = make_fast_embedder(step=step).fit(X)
    monkeypatch.setattr(_inference, "CHUNK_SIZE", chunk_size)
    shared = embedder.transform(prefixes)
    unshared = call_without_sharing(embedder.transform, prefixes, monkeypatch)
    assert isinstance(shared.blocks["caat"], SharedPrefixSequences)
    assert not isinstance(unshared.blocks["caat"], SharedPrefixSequences)
    assert_embeddings_close(shared, unshared)
    assert shared.to_frame().index.equals(unshared.to_frame().index)
    assert_embeddings_close(shared[[75]], embedder.transform(prefixes[[75]]))
    assert_embeddings_close(pickle.loads(pickle.dumps(shared[::7])), unshared[::7])
    assert_array_equal(shared.until(4).lengths, unshared.until(4).lengths)
    for pooling in ("last", "mean"), ("max", "flatten", "std", "last"):
        aggregator = SequenceAggregator(pooling, n_steps=2).fit(unshared)
        assert_allclose(aggregator.transform(shared), aggregator.transform(unshared), atol=1e-4)


def test_prefix_ends_match_the_documented_diagram():
    times = {0: [0, 1, 2, 3, 5, 7], 1: [0, 3]}
    X = make_long_cohort([(i, t, "hr", 60 + t) for i in times for t in times[i]])
    preprocessor = Preprocessor.fit_for_encoder(X, recipe="default", step=2).preprocessor
    preprocessed = preprocessor.transform(X.at([0, 0, 0, 1, 1], [2, 5, 7, 0.5, 3]))
    arrays = preprocessed.build_step_arrays(preprocessed.prefix_groups)
    assert arrays.lengths.tolist() == [4, 2]
    assert len(arrays.time) == 4 + 2 + 5
    assert arrays.prefix_ends.record_index.tolist() == [0, 0, 0, 1, 1]
    assert arrays.prefix_ends.shared_step_count.tolist() == [1, 2, 3, 0, 1]
    assert arrays.prefix_ends.ends_on_step.tolist() == [False, True, True, False, True]


def test_sharing_preserves_summaries(prefix_case, monkeypatch):
    X, _, prefixes = prefix_case
    transform = SummaryFeatures().fit(X).transform
    assert_allclose(
        transform(prefixes),
        call_without_sharing(transform, prefixes, monkeypatch),
        rtol=1e-5,
        atol=1e-5,
    )


def test_sharing_preserves_predictions(prefix_case, monkeypatch):
    _, step, prefixes = prefix_case
    model = CAATClassifier(make_fast_embedder(step=step), max_epochs=1, n_copies=2, random_state=0)
    predict = model.fit(prefixes, prefixes.moments > np.median(prefixes.moments)).predict_proba
    assert_allclose(
        predict(prefixes), call_without_sharing(predict, prefixes, monkeypatch), atol=1e-4
    )


def test_sharing_preserves_attributions(monkeypatch):
    X = simulate_cohort(8).every(2)
    model = CAATClassifier(make_fast_embedder(step=5), max_epochs=0, random_state=0).fit(
        X, X.moments > 6
    )
    for by in "variable", "time":
        unshared = pd.concat(attribute(model, X[[i]], by) for i in range(0, len(X), 5))
        shared = attribute(model, X, by)[::5]
        assert_allclose(shared, unshared.reindex_like(shared).fillna(0), atol=1e-4)


def test_occluding_a_variable_keeps_prefixes_shared():
    visits = [(0, "a"), (2, "b"), (5, "b"), (9, "b")]  # without a, the first prefixes are empty
    X = make_long_cohort([(i, t, name, i + t) for i in range(4) for t, name in visits]).every(1)
    model = make_probe(make_fast_embedder(step=4)).fit(X, X.moments > 6)
    transform = model[0].transform
    has_prefix_groups = []

    def record_and_transform(X):
        has_prefix_groups.append(PrefixGroups.from_cohort(X) is not None)
        return transform(X)

    model[0].transform = record_and_transform
    attribute(model, X)
    assert has_prefix_groups == [True] * 3


def test_sample_emptied_by_occlusion_is_not_grouped_with_the_next():
    X = make_long_cohort([(i, t, "hr", 60 + 9 * i * t) for i in range(4) for t in (0, 5)])
    model = make_probe(make_fast_embedder()).fit(X, [1, 0, 0, 1])
    shared, unshared = (attribute(model, X.at([1] * len(t), t), "time") for t in ([100, 6], [6]))
    assert_allclose(shared.iloc[1], unshared.iloc[0], atol=1e-4)


def test_training_prefixes_show_no_drift():
    X = simulate_cohort(150, (6, 10))
    prefixes = X.at(np.repeat(X.subjects, 4), np.tile([5, 6, 7, 30], 150))
    assert not drift(make_fast_embedder(max_epochs=0).fit(prefixes), prefixes)["flagged"].any()


def test_behrt_predicts_one_label_per_prefix():
    prefixes = simulate_cohort(12, (4, 6)).every(3)
    model = BEHRTClassifier(width=16, n_layers=1, max_epochs=1, pretrain_epochs=1, random_state=0)
    assert len(model.fit(prefixes, prefixes.moments > 8).predict(prefixes)) == len(prefixes)


def test_fit_uses_each_record_once_up_to_its_latest_cutoff():
    X = simulate_cohort(12)
    prefixes = X.at(np.tile(X.subjects, 3), np.repeat([4, 9, 6], 12))
    assert_embeddings_close(
        make_fast_embedder().fit_transform(prefixes),
        make_fast_embedder().fit(X.until(9)).transform(prefixes),
    )


def test_embeddings_store_each_shared_step_once():
    X = simulate_cohort(5, visits=(100, 100))
    prefixes = X.every(1)
    embedded = make_fast_embedder(max_epochs=0, step=None).fit(X).transform(prefixes)
    assert len(embedded.blocks["caat"].values) == len(prefixes) + 500


def test_every_includes_events_that_lie_on_its_grid():
    visits = pd.DataFrame(
        {"id": [1] * 8 + [2], "t": [*np.arange(1, 9) / 10, 5], "hr": np.arange(9)}
    )
    X = Cohort.from_wide(visits, subject="id", time="t")
    assert X.every(0.1).lengths.tolist() == [*range(1, 9), 1]
    negative_times = Cohort.from_wide(
        visits[:8].assign(t=np.round(np.arange(-6, 2) * 0.3, 1)), subject="id", time="t"
    )
    assert negative_times.every(0.3).until(100).lengths.tolist() == [*range(1, 9)]
    with pytest.raises(ValueError, match="the limit is"):
        X.every(1e-12)
