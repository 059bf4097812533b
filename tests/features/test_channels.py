"""The network's inputs and targets against a slow reference, and the splitting of modalities."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sklearn_caat import CAATEmbedder, Cohort
from sklearn_caat._features import Preprocessor
from sklearn_caat._features._running_statistics import DecayRates
from sklearn_caat._persistence import pack_state, unpack_state
from sklearn_caat.datasets import make_cohort

STEP = 3


def compute_reference_inputs(past_events, current_time, span):
    """Return the nine channels of one column at one step."""
    if past_events.empty:
        return [0, 0, 0, 0, 0, 0, -1, 0, 0]
    values = past_events["x"].to_numpy()
    ages = current_time - past_events["step_end"].to_numpy()

    def compute_ema(weights):
        return (values @ weights + 1e-3 * values[-1]) / (weights.sum() + 1e-3)

    recent = compute_ema(0.65 ** (ages / STEP))
    extremity = abs(recent) - 0.6
    recency = np.exp(-ages.min() / STEP / 2)
    count = np.log1p(len(values)) / 2
    trend = 4 * (compute_ema(np.exp(-ages / (span / 2))) - values.mean())
    summaries = values.mean(), values.min(), values.max()
    return [values[-1], recent, extremity, *summaries, recency, count, trend]


def compute_reference_targets(events, step, horizon_end):
    """Return one column's mean in each of the next two steps, and up to ``horizon_end``."""
    steps_ahead = events["step"] - step
    is_in_horizon = (steps_ahead == 1) | (steps_ahead > 0) & (events["step_end"] <= horizon_end)
    masks = steps_ahead == 1, steps_ahead == 2, is_in_horizon
    return [events["x"][mask].mean() for mask in masks]


def test_inputs_and_targets_equal_a_loop_over_steps():
    rng = np.random.default_rng(0)
    event_count = 400
    events = pd.DataFrame(
        {
            "id": rng.integers(0, 6, event_count),
            "t": rng.integers(0, 90, event_count),
            "name": rng.choice(list("abc"), event_count, p=[0.7, 0.25, 0.05]),
            "x": rng.normal(size=event_count),
        }
    )
    X = Cohort.from_long(events, subject="id", time="t", variable="name", value="x")
    preprocessor = CAATEmbedder(step=STEP, max_epochs=0).fit(X).input_
    arrays = preprocessor.transform(X).build_step_arrays(np.arange(len(X)), "forecast")
    events["column"] = pd.Index(preprocessor.columns.name).get_indexer(events["name"])
    events["x"] = preprocessor.scaler.transform(events["column"].to_numpy(), events["x"].to_numpy())

    expected_inputs = []
    expected_targets = []
    span = events.groupby("id")["t"].agg(np.ptp).median()
    for subject in X.subjects:
        record = events[events["id"] == subject].sort_values(["t", "x"])
        record["step"] = pd.factorize((record["t"] - record["t"].min()) // STEP)[0]
        record["step_end"] = record.groupby("step")["t"].transform("max")
        for step, time in record.groupby("step")["t"].max().items():
            for column in preprocessor.channels.timed_columns:
                column_events = record[record["column"] == column]
                past_events = column_events[column_events["step"] <= step]
                expected_inputs.append(compute_reference_inputs(past_events, time, span))
                targets = compute_reference_targets(column_events, step, time + span / 2)
                expected_targets.append(targets)
    assert_allclose(arrays.inputs.swapaxes(1, 2).reshape(-1, 9), expected_inputs, atol=1e-4)
    assert_allclose(arrays.targets.swapaxes(1, 2).reshape(-1, 3), expected_targets, atol=1e-4)


def test_stored_decay_rate_determines_its_channel():
    X = make_cohort(10, random_state=0).data
    original = Preprocessor.fit_for_encoder(X, recipe="default").preprocessor
    channels = replace(original.channels, decay_rates=DecayRates(trend_rate=9.0))
    state = pack_state({"input_": replace(original, encoder_channels=channels)})
    restored = unpack_state(state)["input_"]
    original_inputs, restored_inputs = (
        preprocessor.transform(X).build_step_arrays(np.arange(len(X))).inputs
        for preprocessor in (original, restored)
    )
    is_changed = (original_inputs != restored_inputs).any(axis=(0, 2))
    assert np.array(channels.names)[is_changed].tolist() == ["trend"]


def test_single_modality_is_split_by_lead_variable_and_observation_times():
    rng = np.random.default_rng(0)
    shape = 200, 10
    latent_factor = rng.normal(size=(200, 1))
    values = latent_factor[..., None] + rng.normal(size=(200, 1, 17)) * (np.arange(17) > 0)
    values = values + 0.1 * rng.normal(size=(*shape, 17))
    values[rng.random(shape) < 0.5, 1:9] = np.nan
    values[rng.random(shape) < 0.5, 9:] = np.nan
    modalities = CAATEmbedder(max_epochs=0).fit(Cohort.from_arrays({"x": values})).modalities_
    assert modalities.pop("x/lead") == ["x_0"]
    halves = [{f"x_{i}" for i in range(first, first + 8)} for first in (1, 9)]
    assert list(map(set, modalities.values())) in (halves, halves[::-1])


def test_explicit_modalities_lose_only_the_lead_variable():
    rng = np.random.default_rng(0)
    latent_factor = rng.normal(size=(200, 1, 1))
    values = latent_factor + rng.normal(size=(200, 1, 18)) * (np.arange(18) != 7)
    values = values + 0.1 * rng.normal(size=(200, 10, 18))
    X = Cohort.from_arrays(dict(zip("abc", np.split(values, 3, axis=2), strict=True)))
    embedder = CAATEmbedder(max_epochs=0).fit(X)
    assert embedder.modalities_["b/lead"] == ["b_1"]
    assert list(map(len, embedder.modalities_.values())) == [6, 5, 6, 1]
    assert len(embedder.get_feature_names_out()) == 192


@pytest.mark.parametrize("variable_count", [1, 2, 16, 17])
def test_every_variable_is_in_exactly_one_modality(variable_count):
    X = Cohort.from_arrays({"x": np.random.default_rng(0).normal(size=(8, 4, variable_count))})
    modalities = CAATEmbedder(max_epochs=0).fit(X).modalities_
    assert len(modalities) == (3 if variable_count > 16 else 1)
    variable_names = [name for names in modalities.values() for name in names]
    assert sorted(variable_names) == sorted(X.describe().index)


def test_columns_of_one_variable_form_one_masking_group():
    embedder = CAATEmbedder(max_epochs=0).fit(make_cohort(30, random_state=0).data)
    names = embedder.input_.columns.name[embedder.input_.channels.timed_columns]
    variables = np.array([name.split("=")[0].rstrip("0123456789") for name in names])
    groups = np.array(embedder.network_.config.column_group_indices)
    assert_array_equal(groups[:, None] == groups, variables[:, None] == variables)
