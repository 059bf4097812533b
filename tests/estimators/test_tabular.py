"""The aggregator, summary features and step vectors, against slow pandas references."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from sklearn_caat import Cohort, SequenceAggregator, StepVectorizer, SummaryFeatures
from sklearn_caat._features._decomposition import hash_names
from sklearn_caat.datasets import make_cohort
from sklearn_caat.estimators import summary
from sklearn_caat.evaluation import make_boosting

NUMERIC = ["heart_rate", "systolic_bp", "temperature", "creatinine"]


@pytest.fixture(scope="module")
def simulated():
    return make_cohort(30, random_state=0)


@pytest.fixture
def incomplete_sequences():
    """Sequences of 0 to 9 steps with half their values missing, as a cohort and as a table."""
    rng = np.random.default_rng(0)
    values = rng.normal(100, 3, (40, 9, 5)).astype(np.float32)
    values[rng.random(values.shape) < 0.5] = np.nan
    X = Cohort.from_arrays({"v": values}, lengths=np.arange(40) % 10)
    return X, X.to_frame()


@pytest.mark.parametrize("pooling", ["last", "mean", "max", "min", "std"])
@pytest.mark.parametrize("is_complete", [False, True])
def test_pooling_equals_pandas(incomplete_sequences, pooling, is_complete):
    X, table = incomplete_sequences
    if is_complete:
        X = Cohort.from_arrays({"v": np.nan_to_num(np.asarray(X))}, lengths=X.lengths)
        table = X.to_frame()
    by_sample = table.groupby(level=0)
    expected = by_sample.std(ddof=0) if pooling == "std" else by_sample.agg(pooling)
    order = np.random.default_rng(0).permutation(40)
    pooled = SequenceAggregator(pooling).fit_transform(X[order])
    assert pooled.dtype == np.float32
    assert_allclose(pooled, expected.reindex(order), atol=1e-4)


def test_flatten_keeps_a_fixed_number_of_latest_steps():
    sequences = [np.arange(1.0, n + 1)[:, None] for n in (2, 3, 5)]
    aggregator = SequenceAggregator(("flatten", "max")).fit(sequences)
    assert_array_equal(aggregator.transform(sequences), [[1, 1, 2, 2], [1, 2, 3, 3], [3, 4, 5, 5]])
    assert_array_equal(aggregator.transform(sequences[2:]), [[3, 4, 5, 5]])
    names = aggregator.get_feature_names_out().tolist()
    assert names == ["x_0_lag2", "x_0_lag1", "x_0_lag0", "x_0_max"]


@pytest.mark.parametrize("pooling", ["median", (), ("last", "last"), ("last", "sum"), None])
def test_invalid_pooling_is_rejected(pooling):
    with pytest.raises(ValueError, match="'pooling' parameter"):
        SequenceAggregator(pooling).fit(np.ones((2, 2, 2)))


def test_aggregator_rejects_raw_records_and_accepts_step_table(simulated, incomplete_sequences):
    with pytest.raises(ValueError, match="CAATEmbedder"):
        SequenceAggregator().fit(simulated.data)
    X, table = incomplete_sequences
    pooled = SequenceAggregator().set_output(transform="pandas").fit_transform(table)
    assert_allclose(pooled, SequenceAggregator().fit_transform(X[pooled.index.to_numpy()]))


def test_modalities_are_matched_by_name_and_joined_by_time():
    a, b = np.random.default_rng(0).normal(size=(2, 4, 3, 2))
    b[0, 1] = np.nan  # joined by position, this subject's last row of b would move up
    aggregator = SequenceAggregator("flatten").fit(Cohort.from_arrays({"a": a, "b": b}))
    pooled = aggregator.transform(Cohort.from_arrays({"b": b, "a": a}))
    assert_allclose(pooled, np.dstack([a, b]).reshape(4, -1), atol=1e-6)
    with pytest.raises(ValueError, match="c_0"):
        aggregator.transform(Cohort.from_arrays({"a": a, "c": b}))
    with pytest.raises(ValueError, match="2 features, but fit saw 4"):
        aggregator.transform(Cohort.from_arrays({"a": a}))


@pytest.mark.parametrize(
    "model", [SummaryFeatures(), make_pipeline(StepVectorizer(), SequenceAggregator())]
)
def test_pandas_output_is_indexed_by_sample(simulated, model):
    X = simulated.data
    for cohort in X[::-1], X.at(X.subjects[[3, 3, 1]], [10, 20, 10]):
        array_output = clone(model).fit_transform(cohort)
        fitted = clone(model).set_output(transform="pandas")
        with config_context(transform_output="pandas"):
            configured_output = clone(model).fit_transform(cohort)
        for table in fitted.fit_transform(cohort), fitted.transform(cohort), configured_output:
            assert table.index.equals(cohort.index)
            assert table.columns.is_unique
            assert_array_equal(table, array_output, strict=True)


def test_summaries_equal_pandas(simulated):
    X = simulated.data.until(30)
    events = simulated.events.query("hour <= 30")
    table = SummaryFeatures().set_output(transform="pandas").fit_transform(X)
    numbers = {name: events[events["variable"] == name]["value"].astype(float) for name in NUMERIC}
    ventilation = events[events["variable"] == "ventilation"]["value"]
    numbers["ventilation=ventilator"] = (ventilation == "ventilator").astype(float)
    for name, values in numbers.items():
        by_subject = values.groupby(events["subject"])
        expected = by_subject.agg(["mean", "min", "max", "first", "last", "count"])
        expected["std"] = by_subject.std(ddof=0)
        expected = expected.add_prefix(f"{name}_")
        assert_allclose(table[expected.columns], expected.loc[table.index], atol=1e-4)
    assert_array_equal(table["age"], simulated.static["age"])
    assert "age_mean" not in table


@pytest.fixture
def sparse_cohort():
    visits = pd.DataFrame({"id": ["a", "a", "b"], "day": [0, 1, 0], "hr": [70, 90, None]})
    visits["weight"] = [None, 60, 80]
    static = pd.DataFrame({"weight": [61.0, 81.0, 71.0]}, index=["a", "b", "never seen"])
    return Cohort.from_wide(visits, subject="id", time="day", static=static)


def test_unobserved_variable_is_nan_with_zero_count(sparse_cohort):
    table = SummaryFeatures().set_output(transform="pandas").fit_transform(sparse_cohort)
    assert table["hr_count"].tolist() == [2, 0, 0]
    assert table.filter(like="hr_").drop(columns="hr_count").iloc[1:].isna().all(axis=None)
    assert table["weight"].tolist() == [61, 81, 71]


def test_summaries_keep_columns_for_hundreds_of_variables():
    visits = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 200))).add_prefix("v")
    X = Cohort.from_wide(
        visits.assign(id=np.arange(20) // 2, t=[0, 1] * 10), subject="id", time="t"
    )
    table = SummaryFeatures().set_output(transform="pandas").fit_transform(X)
    assert_allclose(table[visits.columns + "_last"], visits[1::2], atol=1e-6)


def test_step_vectors_equal_forward_filled_z_scores(simulated):
    steps = StepVectorizer().fit_transform(simulated.data)
    assert sorted(steps.modalities) == ["categorical", "numeric", "static", "text"]
    assert len(steps.blocks["text"].names) == 30
    table = steps.to_frame()
    wide = simulated.events.pivot(index=["subject", "hour"], columns="variable", values="value")
    numbers = wide[NUMERIC].astype(float)
    expected = ((numbers - numbers.mean()) / numbers.std(ddof=0)).groupby("subject").ffill()
    assert_allclose(table[NUMERIC], expected, atol=1e-4)
    assert_allclose(table.index.get_level_values(1), wide.index.get_level_values(1))
    drowsy = wide["consciousness"].groupby("subject").ffill() == "drowsy"
    assert_array_equal(table["consciousness=drowsy"], drowsy)
    assert (table["age"].groupby("subject").nunique() == 1).all()


def test_subject_without_history_has_one_step_of_static_covariates(sparse_cohort):
    steps = StepVectorizer().fit_transform(sparse_cohort)
    assert steps.lengths.tolist() == [2, 1, 1]
    table = steps.to_frame()
    assert sorted(table.columns) == ["hr", "static_weight", "weight"]
    assert np.isfinite(table).all(axis=None)


def test_truncation_keeps_latest_steps_and_warns(simulated):
    untruncated = StepVectorizer(max_steps=None).fit_transform(simulated.data).to_frame()
    with pytest.warns(UserWarning, match="30 record.* latest 5 steps"):
        truncated = StepVectorizer(max_steps=5).fit_transform(simulated.data).to_frame()
    pd.testing.assert_frame_equal(truncated, untruncated.groupby("subject").tail(5))


def test_variable_without_numeric_training_value_is_dropped():
    visits = pd.DataFrame({"id": range(8), "day": 0, "hr": range(70, 78)})
    visits["ketones"] = ["see note", None, None, None, None, None, "1.5", "2.5"]
    X = Cohort.from_wide(visits, subject="id", time="day")
    model = make_boosting(0).set_params(histgradientboostingclassifier__max_iter=2)
    assert model.fit(X[:6], [0, 1] * 3).predict(X).shape == (8,)
    assert "ketones_mean" not in model[0].get_feature_names_out()


def summarize_rows(rows, cutoff=None, **options):
    table = pd.DataFrame(rows, columns=["id", "t", "name", "value"])
    X = Cohort.from_long(table, subject="id", time="t", variable="name", value="value", **options)
    X = X if cutoff is None else X.until(cutoff)
    return SummaryFeatures().set_output(transform="pandas").fit_transform(X)


def test_codes_have_a_count_and_many_categories_a_total():
    rng = np.random.default_rng(0)
    rows = [(i // 9, i % 9, "dx", f"k{rng.integers(12)}x") for i in range(360)]
    table = summarize_rows(rows + [(i % 7, i, "I10", None) for i in range(10)])
    counts = pd.crosstab([row[0] for row in rows], [row[3] for row in rows])
    assert_array_equal(table[[f"dx={name}_total" for name in counts]], counts)
    assert table["I10_count"].tolist() == [2, 2, 2, 1, 1, 1, 1] + [0] * 33
    assert table.shape[1] == 12 + 1 + 4


def test_record_features_are_in_days_and_end_at_cutoff():
    rows = [(1, 0, "hr", 70), (1, 0, "I10", None), (1, 12, "hr", 80), (2, 60, "hr", 90)]
    untruncated, truncated = (
        summarize_rows(rows, cutoff, time_unit="h").filter(like="record_") for cutoff in (None, 48)
    )
    assert untruncated.to_numpy().tolist() == [[3, 2, 0.5, 0], [1, 1, 0, 0]]
    assert truncated.to_numpy().tolist() == [[3, 2, 2, 1.5], [0, 0, 0, 0]]


def test_word_features_equal_tf_idf_of_visible_notes():
    rng = np.random.default_rng(0)
    words = [f"w{i}" for i in range(15)]
    rows = [(i // 3, i % 3, "note", " ".join(rng.choice(words, 8))) for i in range(60)]
    table = summarize_rows([*rows, (20, 0, "hr", 70)], cutoff=1).filter(like="word#")
    notes = pd.DataFrame([row for row in rows if row[1] <= 1])
    counts = pd.DataFrame({word: notes[3].str.count(rf"\b{word}\b") for word in words})
    idf = 1 + np.log((1 + len(counts)) / (1 + (counts > 0).sum()))
    expected = np.log1p(counts.groupby(notes[0]).sum()) * idf
    expected = expected.div(np.linalg.norm(expected, axis=1), axis=0)
    names = [f"word#{key:016x}" for key in hash_names(words)]
    assert_allclose(table[names], [*expected.to_numpy(), np.zeros(15)], atol=1e-6)


def test_stored_summaries_are_independent_of_default_statistic_order(simulated, monkeypatch):
    model = SummaryFeatures().set_output(transform="pandas")
    expected = model.fit_transform(simulated.data)
    stored = pickle.dumps(model)
    monkeypatch.setattr(summary, "STATISTIC_NAMES", summary.STATISTIC_NAMES[::-1])
    pd.testing.assert_frame_equal(pickle.loads(stored).transform(simulated.data), expected)
    reordered = model.fit_transform(simulated.data)
    assert not reordered.columns.equals(expected.columns)
    pd.testing.assert_frame_equal(reordered[expected.columns], expected)
