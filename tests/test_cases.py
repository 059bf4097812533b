"""Regression tests for bugs that users have reported in similar libraries."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from sklearn_caat import Cohort, LSTMClassifier, SequenceAggregator
from sklearn_caat._training._data_loader import ShardLoader
from sklearn_caat._training._distributed import DistributedContext
from sklearn_caat._training._trainer import Trainer
from tests.support.cohorts import (
    assert_embeddings_close,
    assert_finite,
    compute_embeddings,
    compute_last_step_distances,
    make_fast_embedder,
    make_long_cohort,
    simulate_cohort,
    simulate_tables,
)


@pytest.fixture(scope="module")
def model():
    return make_fast_embedder().fit(simulate_cohort())


@pytest.fixture
def visits():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat(range(40), 5), "t": np.tile(range(5), 40)})
    return table.assign(hr=rng.integers(50, 120, 200), sbp=rng.normal(120, 15, 200).round())


def make_wide_cohort(table, **options):
    return Cohort.from_wide(table, subject="id", time="t", **options)


def make_categorical_cohort(values):
    return make_long_cohort(
        [(i, t, "dx", values[(i + t) % len(values)]) for i in range(12) for t in range(3)]
    )


def test_train_test_split_preserves_embeddings(model):
    X = simulate_cohort(20)
    assert len(X) == 20
    train, test = train_test_split(X, random_state=0)
    assert sorted([*train.subjects, *test.subjects]) == sorted(X.subjects)
    for part in (train, test):
        assert_embeddings_close(
            model.transform(part), model.transform(X)[X.subjects.get_indexer(part.subjects)]
        )


def test_flat_table_raises(visits):
    with pytest.raises(ValueError, match=r"Cohort\.from_wide.*Cohort\.from_long"):
        make_fast_embedder().fit(visits)


def test_labels_in_another_order_raise_until_aligned():
    X = make_long_cohort(
        [(name, t, "hr", 70 + t) for name in ("p2", "p11", "p1") for t in range(3)]
    )
    y = pd.Series({"p1": 0, "p11": 0, "p2": 1})
    pipeline = make_pipeline(make_fast_embedder(), SequenceAggregator(), SVC())
    with pytest.raises(ValueError, match=r"X\.align"):
        pipeline.fit(X, y)
    assert pipeline.fit(X, X.align(y)).classes_.tolist() == [0, 1]


def test_outcome_column_raises_until_dropped(data_home):
    path = data_home / "visits" / "pbcseq.csv"
    roles = {"subject": "id", "time": "day"}
    with pytest.raises(ValueError, match=r"'status'.*static=.*drop="):
        make_fast_embedder().fit(Cohort.read(path, **roles))
    X = Cohort.read(path, **roles, static=["age", "sex", "trt"], drop=["futime", "status"])
    assert_finite(make_fast_embedder().fit_transform(X))


def test_numeric_looking_code_stays_a_category():
    model = make_fast_embedder().fit(make_categorical_cohort(["250", "V10"]))
    together = model.transform(
        make_long_cohort([(1, 0, "dx", "250"), (2, 0, "dx", "V10"), (3, 0, "dx", "251")])
    )
    for spelling in ("250", 250, 250.0):
        assert_embeddings_close(
            model.transform(make_long_cohort([(1, 0, "dx", spelling)])), together[[0]]
        )
    assert compute_last_step_distances(together[[0, 0]], together[[1, 2]]).min() > 0.01


@pytest.mark.parametrize(
    "names", [np.int32([3, 5, 9]), np.array([False, True]), np.array([*"abc"])]
)
def test_nullable_input_and_label_dtypes_are_supported(visits, names):
    visits = visits.assign(sbp=visits["sbp"].mask(visits["t"] == 2))
    X = make_wide_cohort(visits.astype(float))
    nullable = make_wide_cohort(visits.convert_dtypes())
    y = np.resize(names, 40)
    pipeline = make_pipeline(make_fast_embedder(), LSTMClassifier(max_epochs=1)).fit(nullable, y)
    assert compute_embeddings(pipeline[0], X).dtype == np.float32
    assert_embeddings_close(pipeline[0].transform(X), pipeline[0].transform(nullable))
    assert pipeline.predict(X).dtype == names.dtype
    assert_array_equal(pipeline.classes_, names)


def test_gpu_model_loads_without_a_gpu(monkeypatch, tmp_path):
    X = simulate_cohort()
    model = make_fast_embedder().fit(X)
    expected = compute_embeddings(model, X)
    model.set_params(device="cuda").save(tmp_path / "model")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for loaded in (pickle.loads(pickle.dumps(model)), type(model).load(tmp_path / "model")):
        assert_array_equal(compute_embeddings(loaded, X), expected)


def test_records_longer_than_in_training_are_embedded():
    def make_cohort_with_lengths(*lengths):
        return make_long_cohort(
            [(n, t, "hr", 70 + (t * 7) % 30) for n in lengths for t in range(n)]
        )

    embedded = (
        make_fast_embedder()
        .fit(make_cohort_with_lengths(1, 3, 7))
        .transform(make_cohort_with_lengths(1, 20, 5000))
    )
    assert embedded.lengths.tolist() == [1, 20, 5000]
    assert_finite(embedded)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_missing_values_give_finite_losses_and_embeddings(visits, recipe):
    missing_mask = np.random.default_rng(0).random((200, 2)) < 0.5
    visits[["hr", "sbp"]] = visits[["hr", "sbp"]].mask(missing_mask)
    X = make_wide_cohort(visits.assign(constant=7.0, empty=np.nan))
    model = make_fast_embedder(recipe, max_epochs=2, validation_fraction=0.2).fit(X)
    assert np.isfinite(model.history_).all(axis=None)
    assert_finite(model.transform(X))


def test_fill_value_of_masked_targets_does_not_affect_the_loss(monkeypatch, model):
    """Targets are NaN where nothing was measured, and are filled only inside the loss."""
    X = simulate_cohort()
    network = model.network_
    nan_to_num = torch.Tensor.nan_to_num
    data = ShardLoader(
        model.input_.transform(X), np.arange(len(X)), "forecast", DistributedContext()
    ).cached_shard
    [batch] = data.make_batches(len(X), network.overlap)
    assert data.targets.isnan().any()
    loss = network(data, batch)
    monkeypatch.setattr(torch.Tensor, "nan_to_num", lambda self: nan_to_num(self, 1e3))
    assert network(data, batch) == loss > 0


def test_best_epoch_weights_are_restored(monkeypatch):
    losses = iter([3.0, 1.0, 2.0, 4.0])
    weights = []

    def return_next_loss(trainer, validation):
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach())
        return next(losses)

    monkeypatch.setattr(Trainer, "_compute_validation_loss", return_next_loss)
    model = make_fast_embedder(max_epochs=4, validation_fraction=0.25).fit(simulate_cohort())
    final_weights = torch.nn.utils.parameters_to_vector(model.network_.parameters())
    assert model.history_["validation_loss"].tolist() == [3, 1, 2, 4]
    assert [torch.equal(final_weights, epoch) for epoch in weights] == [False, True, False, False]


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_padding_affects_neither_gradients_nor_outputs(recipe, monkeypatch):
    events, _ = simulate_tables()
    rows = [("short", t, "hr", 70 + t) for t in (0, 1)] + [("silent", 0, "hr", 60)]
    rows += [("long", t, "hr", 60 + t) for t in range(30)]
    rows += [(name, 1, "note", "new fever with a dry cough") for name in ("short", "long")]
    X = make_long_cohort([*rows, *events.itertuples(index=False)])
    finite = []
    step = torch.optim.AdamW.step

    def check_gradients_and_step(self, *arguments):
        gradients = [p.grad for group in self.param_groups for p in group["params"]]
        finite.append(all(g.isfinite().all() for g in gradients if g is not None))
        return step(self, *arguments)

    monkeypatch.setattr(torch.optim.AdamW, "step", check_gradients_and_step)
    pipeline = make_pipeline(
        make_fast_embedder(recipe), LSTMClassifier(max_epochs=1, random_state=0)
    )
    pipeline.fit(X, np.arange(len(X)) % 2)
    assert set(finite) == {True}
    assert_embeddings_close(pipeline[0].transform(X[:1]), pipeline[0].transform(X[:3])[:1])
    assert_allclose(pipeline.predict_proba(X[:1]), pipeline.predict_proba(X[:3])[:1], atol=1e-4)


def test_unseen_category_has_a_distinct_embedding():
    model = make_fast_embedder().fit(make_categorical_cohort("AB"))
    embedded = model.transform(make_long_cohort([(value, 0, "dx", value) for value in "ABC"]))
    assert_finite(embedded)
    assert compute_last_step_distances(embedded[[2, 2]], embedded[[0, 1]]).min() > 0.01


def test_columns_are_matched_by_name(visits):
    model = make_fast_embedder().fit(make_wide_cohort(visits))
    swapped = make_wide_cohort(visits[["sbp", "t", "hr", "id"]])
    assert_embeddings_close(model.transform(swapped), model.transform(make_wide_cohort(visits)))
    with pytest.warns(UserWarning, match="'sbp'"):
        model.transform(make_wide_cohort(visits.drop(columns="sbp")))


def test_category_spellings_are_normalized():
    model = make_fast_embedder().fit(make_categorical_cohort(["To Pain", "to pain ", "None"]))
    columns = [name for names in model.modalities_.values() for name in names]
    assert sorted(columns) == ["dx=none", "dx=to pain"]
    values = ["To Pain", "to pain ", "None", None]
    embedded = model.transform(
        make_long_cohort([(i, 0, "dx", value) for i, value in enumerate(values)])
    )
    assert_embeddings_close(embedded[[0]], embedded[[1]])
    assert compute_last_step_distances(embedded[[2, 2]], embedded[[0, 3]]).min() > 0.01


def test_duplicate_rows_are_ignored_and_distinct_values_are_not(model):
    low = (1, 0, "hr", 80)
    high = (1, 0, "hr", 100)
    later = (1, 4, "hr", 90)
    assert_embeddings_close(
        model.transform(make_long_cohort([low, low, later])),
        model.transform(make_long_cohort([low, later])),
    )
    both = model.transform(make_long_cohort([low, high, later]))
    assert_embeddings_close(both, model.transform(make_long_cohort([later, high, low])))
    for one in (low, high):
        assert (
            compute_last_step_distances(both, model.transform(make_long_cohort([one, later])))
            > 1e-3
        )


def test_censored_values_are_embedded_as_their_bounds(model):
    bounds = make_long_cohort([(1, 0, "hr", ">60"), (1, 2, "sbp", "<0.01"), (1, 3, "hr", "75")])
    assert bounds.describe().loc["hr", ["kind", "censored"]].tolist() == ["numeric", 1]
    plain = make_long_cohort([(1, 0, "hr", 60), (1, 2, "sbp", 0.01), (1, 3, "hr", 75)])
    assert_embeddings_close(model.transform(bounds), model.transform(plain))


@pytest.mark.parametrize("word", ["ERROR", "see note"])
def test_text_in_numeric_variable_is_ignored_with_a_warning(model, word):
    rows = [(i // 10, i % 10, "hr", 60 + i % 37) for i in range(1000)]
    with pytest.warns(UserWarning, match="'hr' has values of a type"):
        embedded = model.transform(make_long_cohort([*rows, (0, 99, "hr", word)]))
    assert_embeddings_close(embedded, model.transform(make_long_cohort(rows)))
    # Alone, the word looks like a category until the model applies its own kinds.
    with pytest.warns(UserWarning, match="'hr' has values of a type"):
        assert_finite(model.transform(make_long_cohort([(0, 0, "hr", word)])))


@pytest.mark.parametrize("column", ["id", "t"])
def test_missing_time_or_subject_raises(column):
    events, _ = simulate_tables()
    events[column] = events[column].mask(events.index < 3)
    with pytest.raises(ValueError, match=rf"'{column}'.* 3 "):
        make_long_cohort(events)


def test_events_after_the_cutoff_have_no_effect(model):
    static = pd.DataFrame({"age": [50, 50]}, index=["seen", "never"])
    past = [("seen", 1, "hr", 70), ("seen", 5, "hr", 90)]
    futures = [], [("seen", 9, "hr", 200)], [("seen", 9, "note", "new fever with a dry cough")]
    first, *others = (make_long_cohort(past + future, static=static) for future in futures)
    for X in others:
        assert_embeddings_close(model.transform(X.until(5)), model.transform(first.until(5)))
        assert_embeddings_close(model.transform(X.until(0)[:1]), model.transform(X[1:]))
    assert (
        compute_last_step_distances(*(model.transform(first.until(t)[:1]) for t in (5, 300))) > 0.01
    )


def test_transform_respects_batch_size():
    X = simulate_cohort(100)
    sizes = []
    results = []
    model = make_fast_embedder().fit(X)
    model.network_.encoder.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    for batch_size in (1, 7, 100):
        sizes.clear()
        results.append(model.set_params(batch_size=batch_size).transform(X))
        assert max(sizes) <= batch_size
        assert sum(sizes) == 100
        assert_embeddings_close(results[0], results[-1])
