"""`CAATEmbedder`: input, parameters, output and forecasts."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from sklearn_caat import CAATEmbedder, Cohort
from sklearn_caat._features._decomposition import Projection
from sklearn_caat._records import TEXT_DTYPE
from sklearn_caat._training import _data_loader, _inference
from sklearn_caat.datasets import read_meds
from tests.support.cohorts import (
    ROLES,
    assert_embeddings_close,
    assert_finite,
    compute_embeddings,
    compute_last_step_distances,
    compute_probe_auroc,
    make_fast_embedder,
    make_long_cohort,
    simulate_cohort,
    simulate_tables,
)


@pytest.fixture(scope="module")
def X():
    return simulate_cohort()


@pytest.fixture(scope="module")
def model(X):
    return make_fast_embedder().fit(X)


def test_output_is_ragged_float32_padded_with_nan(model, X):
    embedded = model.transform(X)
    padded = np.asarray(embedded)
    assert embedded.subjects.equals(X.subjects)
    assert_array_equal(embedded.lengths, X.lengths)
    assert padded.shape == (len(X), X.lengths.max(), len(model.get_feature_names_out()))
    assert padded.dtype == np.float32
    assert_array_equal(
        np.isnan(padded).any(axis=2), np.arange(padded.shape[1]) >= X.lengths[:, None]
    )


def test_fit_transform_equals_fit_then_transform_and_ignores_labels(model, X):
    assert_embeddings_close(
        make_fast_embedder().fit_transform(X, np.arange(len(X))), model.transform(X)
    )


def test_input_formats_give_equal_embeddings():
    array = np.random.default_rng(0).normal(size=(6, 4, 2))
    array[0, 2:] = np.nan
    expected = make_fast_embedder().fit_transform(array)
    assert expected.lengths.tolist() == [2, 4, 4, 4, 4, 4]
    assert_embeddings_close(
        make_fast_embedder().fit_transform([array[0, :2], *array[1:]]), expected
    )
    index = pd.MultiIndex.from_product([range(6), range(4)])
    frame = pd.DataFrame(array.reshape(24, 2), index, ["a", "b"]).dropna()
    assert_embeddings_close(make_fast_embedder().fit_transform(frame), expected)
    assert_embeddings_close(
        make_fast_embedder().fit_transform(array[..., 0]),
        make_fast_embedder().fit_transform(array[..., :1]),
    )


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize(
    "options",
    [{"cross_attention": False}, {"objective": "reconstruct"}, {"max_epochs": 0}],
    ids=str,
)
def test_ablations_change_the_embedding(X, recipe, options):
    embedded = make_fast_embedder(recipe, **options).fit_transform(X)
    assert_finite(embedded)
    assert (
        compute_last_step_distances(embedded, make_fast_embedder(recipe).fit_transform(X)).max()
        > 1e-3
    )


def test_excluded_modalities_have_no_effect(X):
    events, static = simulate_tables()
    model = make_fast_embedder(modalities=["numeric"]).fit(X)
    numbers = make_long_cohort(events[events["name"].isin(["hr", "sbp"])], static=static)
    assert_embeddings_close(model.transform(X), model.transform(numbers))


def test_step_parameter_determines_sequence_lengths():
    events, _ = simulate_tables(16, (60, 70))
    dense = make_long_cohort(events, time_unit="h")
    model = make_fast_embedder(max_epochs=0).fit(dense)
    assert 10 <= np.median(model.transform(dense).lengths) <= 20
    assert_array_equal(
        make_fast_embedder(max_epochs=0, step=None).fit_transform(dense).lengths, dense.lengths
    )
    days = ((events["t"] - events.groupby("id")["t"].transform("min")) // 24).groupby(events["id"])
    assert_array_equal(
        make_fast_embedder(max_epochs=0, step="1D").fit_transform(dense).lengths, days.nunique()
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("step", 0),
        ("step", -1),
        ("step", "soon"),
        ("step", "4h"),
        ("step", [1, 2]),
        ("step", np.inf),
        ("width", 0),
        ("modalities", ["imaging"]),
        ("modalities", 3),
        ("modalities", []),
        ("cross_attention", "yes"),
        ("objective", "classify"),
        ("text_encoder", "bert"),
        ("max_epochs", -1),
        ("batch_size", 1.5),
        ("learning_rate", 0),
        ("validation_fraction", 1),
        ("device", "abacus"),
    ],
    ids=str,
)
def test_invalid_parameter_is_named_in_error(X, name, value):
    with pytest.raises(ValueError, match=name):
        make_fast_embedder(**{name: value}).fit(X)


def test_invalid_input_raises_actionable_error(model, X):
    with pytest.raises(ValueError, match=r"'when'.*'t'"):
        Cohort.from_long(simulate_tables()[0], **ROLES | {"time": "when"})
    with pytest.raises(ValueError, match=r"(?i)'hr'.*infinit|infinit.*'hr'"):
        make_long_cohort([(1, 0, "hr", 70), (1, 1, "hr", np.inf)])
    with pytest.raises(ValueError, match="infinity"):
        make_fast_embedder().fit(np.full((2, 3, 1), np.inf))
    for method in (make_fast_embedder().fit, model.transform):
        with pytest.raises(ValueError, match="empty"):
            method(X[:0])
    with pytest.raises(ValueError, match=r"nothing to forecast.*reconstruct"):
        make_fast_embedder().fit(simulate_cohort(visits=(1, 1)))
    with pytest.raises(ValueError, match=r"nothing to forecast.*cut-off"):
        make_fast_embedder().fit(X.until(-1))
    with pytest.raises(ValueError, match="3 labels, but X has 24"):
        make_fast_embedder().fit(X, [0, 1, 0])
    for method in (
        make_fast_embedder().transform,
        make_fast_embedder().forecast,
        make_fast_embedder().save,
    ):
        with pytest.raises(NotFittedError, match="Call 'fit'"):
            method(X)
    with pytest.raises(ValueError, match="time_unit"):
        model.transform(make_long_cohort([(1, pd.Timestamp("2030-01-01"), "hr", 70)]))


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_extreme_value_leaves_embeddings_finite(recipe):
    events, _ = simulate_tables()
    events.loc[0, "value"] = 1e30
    assert_finite(make_fast_embedder(recipe).fit_transform(make_long_cohort(events)))


def test_record_over_step_limit_is_rejected():
    with pytest.raises(ValueError, match=r"limit is 200,000.*step="):
        make_fast_embedder(step=None).fit(np.zeros((1, 200_001, 1)))


def test_at_excludes_future_events():
    events, static = simulate_tables(12, (20, 40))
    X = make_long_cohort(events, static=static)
    model = make_fast_embedder().fit(X)
    subjects = np.repeat(X.subjects[:3], 3)
    times = np.tile([0, 17, 40.5], 3)
    embedded = model.transform(X.at(subjects, times))
    for i, (subject, t) in enumerate(zip(subjects, times, strict=True)):
        past = events[(events["id"] != subject) | (events["t"] <= t)]
        alone = make_long_cohort(past, static=static).at([subject], [t])
        assert_embeddings_close(model.transform(alone), embedded[[i]])


@pytest.mark.filterwarnings("ignore:Values that are not numbers", "ignore:Variables that fit")
def test_at_excludes_future_events_of_real_records(data_home, tmp_path):
    root = data_home / "mimic4_demo_meds"
    columns = ["subject_id", "time", "code", "numeric_value", "text_value"]
    events = pd.read_parquet(root / "data" / "held_out", columns=columns)
    labels = pd.read_parquet(root / "tasks" / "ICU Mortality first 24h.parquet")
    labels = labels[labels["subject_id"].isin(events["subject_id"])].drop_duplicates("subject_id")
    prediction_times = labels.set_index("subject_id")["prediction_time"].reindex(
        events["subject_id"]
    )
    future_mask = events["time"] > prediction_times.to_numpy()
    altered = events.assign(numeric_value=events["numeric_value"].mask(future_mask, 999))
    assert len(labels) > 1
    assert future_mask.sum() > 1000
    cohorts = []
    for i, table in enumerate([events, events[~future_mask], altered]):
        (tmp_path / str(i) / "data").mkdir(parents=True)
        table.to_parquet(tmp_path / str(i) / "data" / "0.parquet")
        cohorts.append(read_meds(tmp_path / str(i), labels).data)
    model = make_fast_embedder().fit(cohorts[0])
    for other in cohorts[1:]:
        assert_embeddings_close(model.transform(other), model.transform(cohorts[0]))


def make_clinic_and_ward_cohort(surge):
    """Simulate five years of clinic visits, then 24 ward hours with ``surge`` added to ``hr``."""
    rng = np.random.default_rng(0)
    subject_count = len(surge)
    clinic_times = np.sort(rng.uniform(0, 5 * 365 * 24, (subject_count, 25)), axis=1)
    ward_times = clinic_times[:, -1:] + rng.uniform(1000, 3000, (subject_count, 1)) + np.arange(24)
    hr = (
        rng.normal(80, 5, (subject_count, 1))
        + rng.normal(0, 6, (subject_count, 49))
        + np.pad(surge, [(0, 0), (25, 0)])
    )
    visits = {
        "id": np.repeat(range(subject_count), 49),
        "t": np.hstack([clinic_times, ward_times]).ravel(),
    }
    visits |= {"hr": hr.ravel(), "sbp": rng.normal(120, 15, subject_count * 49)}
    return Cohort.from_wide(pd.DataFrame(visits), subject="id", time="t", time_unit="h")


@pytest.mark.parametrize("hour", [20, 18], ids=["lasting", "passed"])
def test_final_hours_of_long_record_are_resolved(hour):
    """All have a four-hour surge on the last day: cases from `hour`, the others from hour 4."""
    y = np.random.default_rng(1).integers(2, size=240)
    hours_since_onset = np.arange(24) - np.where(y, hour, 4)[:, None]
    X = make_clinic_and_ward_cohort(30 * ((hours_since_onset >= 0) & (hours_since_onset < 4)))
    assert make_fast_embedder(max_epochs=0).fit(X).step_ <= 3
    assert compute_probe_auroc(X, y) > 0.9


def test_streaming_in_shards_trains_on_every_sample_once(model, X, monkeypatch):
    expected = model.transform(X)
    shards = []
    build = _data_loader.ShardLoader._build_shard
    monkeypatch.setattr(_data_loader, "_SHARD_SIZE", 500)
    monkeypatch.setattr(_data_loader, "CHUNK_SIZE", 200)
    monkeypatch.setattr(_inference, "CHUNK_SIZE", 200)

    def record_shard(loader, sample_indices):
        shards.append(sample_indices)
        return build(loader, sample_indices)

    monkeypatch.setattr(_data_loader.ShardLoader, "_build_shard", record_shard)
    assert_embeddings_close(model.transform(X), expected)
    assert_finite(make_fast_embedder(validation_fraction=0).fit_transform(X))
    assert len(shards) > 3  # the first only initialises the token embeddings
    assert sorted(np.concatenate(shards[1:])) == list(range(len(X)))


def test_on_disk_cohort_gives_same_embeddings(tmp_path, monkeypatch):
    monkeypatch.setattr(_data_loader, "_SHARD_SIZE", 800)
    events, static = simulate_tables()
    events = events.astype({"value": TEXT_DTYPE})
    (tmp_path / "shards").mkdir()
    for i, part in enumerate([events[:100], events[100:]]):
        part.to_parquet(tmp_path / "shards" / f"{i}.parquet")
    Cohort.convert(tmp_path / "shards", tmp_path / "cohort", **ROLES, static=static)
    on_disk = Cohort.open(tmp_path / "cohort")
    in_memory = make_long_cohort(events, static=static)
    assert_embeddings_close(
        make_fast_embedder().fit_transform(on_disk), make_fast_embedder().fit_transform(in_memory)
    )


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_forecast_is_in_original_units(recipe):
    events, static = simulate_tables()
    X = make_long_cohort(events, static=static)
    is_hr = events["name"] == "hr"
    forecast = make_fast_embedder(recipe).fit(X).forecast(X)
    assert forecast.index.tolist() == [(s, ahead) for s in X.subjects for ahead in (1, 2)]
    assert forecast.index.names == ["id", "ahead"]
    assert forecast["hr"].between(40, 120).all()
    assert forecast["eyes=open"].between(0, 1).all()
    assert "age" not in forecast
    events.loc[is_hr, "value"] = events.loc[is_hr, "value"] * 64
    X = make_long_cohort(events, static=static)
    rescaled = make_fast_embedder(recipe).fit(X).forecast(X)
    assert_allclose(rescaled[["hr", "sbp"]], forecast[["hr", "sbp"]] * [64, 1], rtol=1e-3)


def test_forecast_requires_forecast_objective(X):
    with pytest.raises(ValueError, match="objective='forecast'"):
        make_fast_embedder(objective="reconstruct").fit(X).forecast(X)


@pytest.fixture(scope="module")
def omics():
    """90 measurements of 600 features, with 70 latent factors of decreasing variance."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(90, 70)) * 0.93 ** np.arange(70)
    return (5 + factors @ rng.normal(size=(70, 600))).astype(np.float32)


def test_wide_modality_projection_equals_numpy_svd(omics):
    block = Cohort.from_arrays({"omics": omics.reshape(30, 3, 600)}).blocks["omics"]
    scores = Projection.fit(block).embed(block)
    left_vectors, singular_values, _ = np.linalg.svd(
        omics - omics.mean(axis=0, dtype=float), full_matrices=False
    )
    expected = (left_vectors * singular_values)[:, :64]
    assert_allclose(scores * np.sign((scores * expected).sum(axis=0)), expected, atol=5e-3)


def test_wide_modality_is_aligned_by_time(omics):
    base = make_long_cohort([(i, t, "hr", 60 + i + t) for i in range(30) for t in (0, 10, 20)])
    row_keys = {"subjects": np.repeat(range(30), 3), "times": np.tile([10, 15, 20], 30)}
    table = pd.DataFrame(omics).add_prefix("site")
    X = base.with_modality("omics", table, **row_keys)
    model = make_fast_embedder().fit(X)
    embedded = model.transform(X)
    base_embeddings = compute_embeddings(model, base)
    assert embedded.to_frame().loc[0].index.tolist() == [0, 10, 15, 20]
    assert_allclose(np.asarray(embedded)[:, 0], base_embeddings[:, 0], atol=1e-4)
    assert np.abs(np.asarray(embedded)[:, 1] - base_embeddings[:, 1]).max(axis=1).min() > 0.01
    assert_embeddings_close(model.transform(X[[7]]), embedded[[7]])
    assert_embeddings_close(
        model.transform(base.with_modality("omics", table.iloc[:, ::-1], **row_keys)), embedded
    )
    with pytest.raises(ValueError, match="site599"):
        model.transform(base.with_modality("omics", table.iloc[:, :-1], **row_keys))


def test_save_converts_torch_device_and_modality_set(tmp_path):
    model = make_fast_embedder(
        max_epochs=0, device=torch.device("cpu"), modalities={"numeric"}
    ).fit(simulate_cohort(6))
    model.save(tmp_path / "model.caat")
    loaded = CAATEmbedder.load(tmp_path / "model.caat")
    assert (loaded.device, loaded.modalities) == ("cpu", ["numeric"])


def test_fit_trains_inside_no_grad():
    X = simulate_cohort(6)
    with torch.no_grad():
        model = make_fast_embedder().fit(X)
    assert_array_equal(
        compute_embeddings(model, X), compute_embeddings(make_fast_embedder().fit(X), X)
    )


def test_concurrent_fits_equal_serial_fit():
    X = simulate_cohort()
    initial_state = torch.get_rng_state()
    expected = compute_embeddings(make_fast_embedder(max_epochs=2, batch_size=4).fit(X), X)
    with ThreadPoolExecutor(3) as pool:
        models = list(
            pool.map(lambda _: make_fast_embedder(max_epochs=2, batch_size=4).fit(X), range(3))
        )
    for model in models:
        assert_allclose(compute_embeddings(model, X), expected, atol=1e-4)
    assert torch.equal(torch.get_rng_state(), initial_state)


def test_iter_transform_chunks_equal_transform(model, X):
    chunks = list(model.iter_transform(X, chunk_size=100))
    assert len(chunks) > 1
    actual = pd.concat([chunk.to_frame() for chunk in chunks])
    pd.testing.assert_frame_equal(actual, model.transform(X).to_frame(), atol=1e-4)
    with pytest.raises(ValueError, match="chunk_size"):
        next(model.iter_transform(X, chunk_size=0))


def test_iter_transform_truncates_to_fitted_window_unless_disabled(X):
    model = make_fast_embedder(max_epochs=0, step=None).fit(X.first(1), np.arange(len(X)) % 2)
    with pytest.warns(UserWarning, match="longer than the model's window"):
        [truncated] = model.iter_transform(X)
    assert_embeddings_close(truncated, model.transform(X.first(1)))
    [untruncated] = model.iter_transform(X, truncate=False)
    assert_array_equal(untruncated.lengths, X.lengths)
