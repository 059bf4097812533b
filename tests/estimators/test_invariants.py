"""The embedder's invariants, each on several seeded random cohorts."""

import pickle
import random
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_info

import sklearn_caat
from sklearn_caat import Cohort, SequenceAggregator
from sklearn_caat._model_selection import split_holdout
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

# With few visits each is a step; many visits are binned into steps.
VISIT_COUNT_RANGES = [(1, 6), (15, 45), (1, 30)]
parametrize_seed = pytest.mark.parametrize("seed", range(len(VISIT_COUNT_RANGES)))
parametrize_recipe = pytest.mark.parametrize("recipe", ["default", "paper"])


@cache
def get_fitted_case(seed, recipe="default"):
    events, static = simulate_tables(16, VISIT_COUNT_RANGES[seed], seed)
    X = make_long_cohort(events, static=static)
    return make_fast_embedder(recipe).fit(X), X, events, static


@parametrize_seed
def test_embedding_is_causal(seed):
    model, X, events, static = get_fitted_case(seed)
    full_embeddings = model.transform(X).to_frame()
    step_time = full_embeddings.index.to_frame(index=False).set_axis(["id", "t"], axis=1)
    end = step_time.groupby("id").sample(1, random_state=seed).set_index("id")["t"]
    is_past = events["t"] <= events["id"].map(end)
    altered = events.copy()
    altered.loc[~is_past & (events["name"] == "hr"), "value"] = 250.0
    altered.loc[~is_past & (events["name"] == "note"), "value"] = "short of breath, new fever"
    past = full_embeddings[(step_time["t"] <= step_time["id"].map(end)).to_numpy()]
    assert 0 < len(past) < len(full_embeddings)
    for table in (events[is_past], altered):
        new_embeddings = model.transform(make_long_cohort(table, static=static)).to_frame()
        assert_allclose(new_embeddings.loc[past.index], past, atol=1e-4)
    assert np.abs(new_embeddings - full_embeddings).max(axis=None) > 0.01


@parametrize_seed
@parametrize_recipe
def test_embedding_is_independent_of_batching(seed, recipe):
    model, X, _, _ = get_fitted_case(seed, recipe)
    full_embeddings = model.transform(X)
    sample_indices = np.random.default_rng(seed).permutation(len(X))[:5]
    assert_embeddings_close(model.transform(X[sample_indices]), full_embeddings[sample_indices])
    for batch_size in (1, 5):
        assert_embeddings_close(
            pickle.loads(pickle.dumps(model)).set_params(batch_size=batch_size).transform(X),
            full_embeddings,
        )


@parametrize_seed
@parametrize_recipe
def test_embedding_is_invariant_to_row_and_column_order(seed, recipe):
    model, X, events, static = get_fitted_case(seed, recipe)
    shuffled = make_long_cohort(
        events.sample(frac=1, random_state=seed), static=static.iloc[::-1, ::-1]
    )
    shuffled = shuffled[shuffled.subjects.get_indexer(X.subjects)]
    assert_embeddings_close(model.transform(shuffled), model.transform(X))


@parametrize_seed
@parametrize_recipe
def test_embedding_is_invariant_to_time_shift(seed, recipe):
    model, X, events, static = get_fitted_case(seed, recipe)
    offsets = pd.Series(np.random.default_rng(seed).integers(-(10**6), 10**6, len(X)), X.subjects)
    shifted_events = events.assign(t=events["t"] + events["id"].map(offsets))
    assert_embeddings_close(
        model.transform(make_long_cohort(shifted_events, static=static)), model.transform(X)
    )


@parametrize_seed
@parametrize_recipe
def test_embedding_is_equal_in_single_subject_cohort(seed, recipe):
    model, X, events, static = get_fitted_case(seed, recipe)
    full_embeddings = model.transform(X)
    for i, subject in enumerate(X.subjects[:6]):
        alone = make_long_cohort(events[events["id"] == subject], static=static.loc[[subject]])
        assert_embeddings_close(model.transform(alone), full_embeddings[[i]])


@parametrize_recipe
def test_transform_uses_fitted_modalities(recipe):
    events, static = simulate_tables()
    cohort_with_modalities = make_long_cohort(
        events, static=static, modalities={"heart": ["hr", "I10"], "rest": ["sbp"]}
    )
    model = make_fast_embedder(recipe).fit(cohort_with_modalities)
    assert_embeddings_close(
        model.transform(make_long_cohort(events, static=static)),
        model.transform(cohort_with_modalities),
    )


@parametrize_recipe
def test_numeric_duration_and_date_times_give_equal_embeddings(recipe):
    events, _ = simulate_tables(12, (15, 45))
    hours = pd.to_timedelta(events["t"], unit="h")
    X = make_long_cohort(events, time_unit="h")
    model = make_fast_embedder(recipe).fit(X)
    dates = pd.Timestamp("2031-03-01") + hours
    for times in (hours, dates, dates.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")):
        assert_embeddings_close(
            model.transform(make_long_cohort(events.assign(t=times))), model.transform(X)
        )


def test_empty_steps_are_skipped_but_their_time_counts():
    model = make_fast_embedder(step=1).fit(simulate_cohort())
    near, far = (
        model.transform(make_long_cohort([(1, 0, "hr", 70), (1, t, "hr", 90)])) for t in (1, 500)
    )
    assert near.lengths.tolist() == far.lengths.tolist() == [2]
    assert compute_last_step_distances(near, far) > 0.01


@parametrize_seed
@parametrize_recipe
def test_reordering_in_time_changes_the_embedding(seed, recipe):
    model = get_fitted_case(seed, recipe)[0]
    # The first and last values, the times and every summary of the values stay as they were.
    orders = [80, 60, 65, 100, 105, 80], [80, 105, 100, 65, 60, 80]
    first_cohort, second_cohort = (
        make_long_cohort([(1, 20 * t, "hr", value) for t, value in enumerate(order)])
        for order in orders
    )
    assert (
        compute_last_step_distances(model.transform(first_cohort), model.transform(second_cohort))
        > 1e-3
    )


@parametrize_seed
def test_missing_value_differs_from_zero_and_median(seed):
    model, _, events, _ = get_fitted_case(seed)
    base = [(1, 0, "hr", 80)]
    missing = model.transform(make_long_cohort(base))
    typical = events.loc[events["name"] == "sbp", "value"].median()
    for value in (0, typical):
        assert (
            compute_last_step_distances(
                missing, model.transform(make_long_cohort([*base, (1, 0, "sbp", value)]))
            )
            > 0.01
        )
    assert_embeddings_close(
        missing, model.transform(make_long_cohort([*base, (1, 0, "sbp", None)]))
    )

    unusual_events = [
        ("new", 0, "eyes", "unheard of"),
        ("words", 3, "note", "zebra quagga"),
        ("once", 1, "hr", 1),
    ]
    static_covariates = pd.DataFrame(
        {"age": [50, 60, None], "sex": ["f", "x", None]}, ["once", "never", "blank"]
    )
    X = make_long_cohort(unusual_events, static=static_covariates)
    assert X.lengths.tolist() == [1, 1, 1, 0, 0]
    assert_finite(model.transform(X))


def test_first_event_of_long_record_affects_last_step():
    model = get_fitted_case(0)[0]
    rows = [(1, 3 * t, "hr", 80) for t in range(700)]
    base_embeddings, changed_embeddings = (
        model.transform(make_long_cohort(rows + extra_rows))
        for extra_rows in ([], [(1, 0, "sbp", 170)])
    )
    assert base_embeddings.lengths.tolist() == [700]
    assert compute_last_step_distances(base_embeddings, changed_embeddings) > 0.01


def test_attention_cost_is_linear_in_length(monkeypatch):
    model = get_fitted_case(0)[0]
    attention = torch.nn.functional.scaled_dot_product_attention
    pair_counts = []

    def count_attention_pairs(query, key, *arguments, **options):
        pair_counts[-1] += query.shape[:-1].numel() * key.shape[-2]
        return attention(query, key, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", count_attention_pairs)
    for step_count in (500, 2000):
        pair_counts.append(0)
        model.transform(make_long_cohort([(1, t, "hr", 80) for t in range(step_count)]))
    assert (
        0 < pair_counts[1] < 6 * pair_counts[0]
    )  # attention over the whole record would take 16 times


def test_unknown_variables_are_named_in_warning_and_error():
    model = get_fitted_case(0)[0]
    with pytest.warns(UserWarning, match="'lactate'"):
        embedded = model.transform(make_long_cohort([(1, 0, "hr", 80), (1, 9, "lactate", 2)]))
    assert_embeddings_close(embedded, model.transform(make_long_cohort([(1, 0, "hr", 80)])))
    with pytest.raises(ValueError, match=r"knows none.*'lactate'"):
        model.transform(make_long_cohort([(1, 0, "lactate", 2)]))


def test_paper_recipe_warns_when_truncating_to_200_steps():
    with pytest.warns(UserWarning, match="latest 200 steps"):
        embedded = get_fitted_case(0, "paper")[0].transform(
            make_long_cohort([(1, t, "hr", 80) for t in range(210)])
        )
    assert embedded.to_frame().index.get_level_values(-1).tolist() == list(range(10, 210))


def get_global_state():
    numpy_state = np.random.get_state()  # noqa: NPY002
    generators = (
        random.getstate(),
        numpy_state[1].tolist(),
        numpy_state[2:],
        torch.get_rng_state().tolist(),
    )
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
    return generators, pools, torch.get_num_threads(), torch.is_grad_enabled()


@parametrize_recipe
def test_fit_is_deterministic_and_preserves_global_state(recipe):
    X = simulate_cohort()
    results = []
    for global_seed, seed in enumerate([0, 0, 1, None]):
        random.seed(global_seed)
        np.random.seed(global_seed)  # noqa: NPY002
        torch.manual_seed(global_seed)
        initial_state = get_global_state()
        model = make_fast_embedder(recipe, random_state=seed, batch_size=8).fit(X)
        results.append(compute_embeddings(pickle.loads(pickle.dumps(model)), X))
        assert get_global_state() == initial_state
    assert_array_equal(results[0], results[1])
    assert np.nanmax(np.abs(results[0] - results[2])) > 0.01


@parametrize_recipe
@pytest.mark.parametrize("patient_count", [1, 4])
def test_stored_model_holds_no_id_note_or_rare_token(recipe, patient_count, tmp_path):
    events, static = simulate_tables()
    # Each patient has two stays, so counting stays rather than patients would fail.
    static["patient"] = [f"person{i // 2}" for i in range(len(static))]
    rare_subjects = static.index[: 2 * patient_count]
    rare_values = {
        "eyes": "glassy",
        "Q99rare": None,
        "note": "Seen by doctor Quillfeather at home today.",
    }
    rows = [(subject, 1, *pair) for subject in rare_subjects for pair in rare_values.items()]
    events = pd.concat([events, pd.DataFrame(rows, columns=events.columns)])
    static.loc[rare_subjects, "sex"] = "undisclosed"
    X = make_long_cohort(events, static=static.drop(columns="patient"), groups=static["patient"])
    model = make_fast_embedder(recipe).fit(X[::-1][:-1], np.zeros(len(X) - 1))
    model.save(tmp_path / "model")
    for stored in (pickle.dumps(model).lower(), (tmp_path / "model").read_bytes().lower()):
        assert b"to pain" in stored  # the search does find a common category
        private_strings = [
            "mrn70",
            "person",
            "quillfeather",
            "glassy",
            "q99rare",
            "undisclosed",
            "at night",
        ]
        for private_string in private_strings:
            assert private_string.encode() not in stored
            assert private_string.encode("utf-32-le") not in stored


ESTIMATOR_NAMES = [name for name in sklearn_caat.__all__ if name[0].isupper() and name != "Cohort"]
ESTIMATOR_NAMES += ["BEHRTClassifier", "LSTMAutoencoder", "OvOClassifier"]


def make_estimator(name):
    module = sklearn_caat if name in sklearn_caat.__all__ else sklearn_caat.baselines
    return getattr(module, name)()


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_fit_rejects_misordered_labels_and_outcome_columns(name):
    X = get_fitted_case(0)[1]
    y = pd.Series(np.arange(len(X)) % 2, X.subjects)
    for misordered_labels in (y[::-1], y.reset_index(drop=True)):
        with pytest.raises(ValueError, match=r"X\.align"):
            make_estimator(name).fit(X, misordered_labels)
    visits = pd.DataFrame({"id": np.repeat(range(8), 3), "t": range(24), "hr": range(24)})
    X = Cohort.from_wide(visits.assign(died=visits["id"] % 2), subject="id", time="t")
    with pytest.raises(ValueError, match=r"'died'.*static=.*drop="):
        make_estimator(name).fit(X, np.arange(8) % 2)


@parametrize_seed
def test_validation_split_is_grouped_by_patient(seed):
    groups = np.random.default_rng(seed).integers(30, size=100)
    training, validation = split_holdout(groups, None, 0.3, seed)
    assert sorted([*training, *validation]) == list(range(100))
    assert len(validation)
    assert not set(groups[training]) & set(groups[validation])


def test_split_that_divides_a_patient_is_rejected():
    X = simulate_cohort(12)
    X = X.at(np.tile(X.subjects, 2), np.repeat([5, 10], 12))
    y = np.arange(24) % 2
    model = make_pipeline(
        make_fast_embedder(max_epochs=0), SequenceAggregator(), LogisticRegression()
    )
    with pytest.raises(ValueError, match=r"both sides.*X\.folds"):
        cross_val_score(model, X, y, cv=KFold(2), error_score="raise")
    assert np.isfinite(cross_val_score(model, X, y, cv=X.folds(y, 2), error_score="raise")).all()
