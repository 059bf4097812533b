"""The caller's torch state changes no result, and no estimator changes or locks it."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import clone

from sklearn_caat import CAATClassifier, CAATRegressor, LSTMClassifier, TARNNClassifier
from sklearn_caat._networks._modules import Dropout
from sklearn_caat.baselines import BEHRTClassifier, LSTMAutoencoder, OvOClassifier
from tests.support.cohorts import make_fast_embedder, simulate_cohort

X = simulate_cohort(16)
Y = np.arange(16) % 2
FAST_OPTIONS = {"max_epochs": 1, "device": "cpu", "random_state": 0}
MODELS = {
    "embedder": make_fast_embedder(),
    "paper": make_fast_embedder("paper"),
    "classifier": CAATClassifier(make_fast_embedder(), n_copies=2, **FAST_OPTIONS),
    "regressor": CAATRegressor(make_fast_embedder("paper"), n_copies=2, **FAST_OPTIONS),
    "lstm": LSTMClassifier(validation_fraction=0.4, **FAST_OPTIONS),
    "ta-rnn": TARNNClassifier(**FAST_OPTIONS),
    "ovo": OvOClassifier(8, **FAST_OPTIONS),
    "autoencoder": LSTMAutoencoder(4, **FAST_OPTIONS),
    "behrt": BEHRTClassifier(width=8, pretrain_epochs=1, validation_fraction=0.4, **FAST_OPTIONS),
}
parametrize_models = pytest.mark.parametrize("name", MODELS)


def compute_outputs(name):
    """Fit, store and load a model, and return every output of both copies."""
    fitted = clone(MODELS[name]).fit(X, Y)
    return [
        np.asarray(getattr(model, method)(X))
        for model in (fitted, pickle.loads(pickle.dumps(fitted)))
        for method in ("transform", "forecast", "predict", "predict_proba")
        if hasattr(model, method)
    ]


compute_expected_outputs = cache(compute_outputs)


def assert_unchanged(name, outputs):
    for actual, expected in zip(outputs, compute_expected_outputs(name), strict=True):
        assert_array_equal(actual, expected, strict=True)


@contextmanager
def override_default(setter, value, original):
    setter(value)
    try:
        yield
    finally:
        setter(original)


def get_torch_state():
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    defaults = torch.get_default_dtype(), torch.empty(0).device, torch.get_num_threads()
    return modes, defaults, torch.is_autocast_enabled("cpu"), torch.get_rng_state().tolist()


STATES = {
    "float64": lambda: override_default(torch.set_default_dtype, torch.float64, torch.float32),
    "bfloat16": lambda: override_default(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "default device": lambda: override_default(torch.set_default_device, "meta", None),
    "device block": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}


@parametrize_models
@pytest.mark.parametrize("setting", STATES)
def test_caller_state_is_neither_used_nor_changed(name, setting):
    with STATES[setting]():
        before = get_torch_state()
        outputs = compute_outputs(name)
        assert get_torch_state() == before
    assert_unchanged(name, outputs)


@parametrize_models
def test_other_thread_can_draw_and_load_during_fit(name, monkeypatch):
    pickled_model = pickle.dumps(make_fast_embedder().fit(X))
    backward = torch.Tensor.backward
    draws = []
    compute_expected_outputs(name)

    def load_and_draw():
        pickle.loads(pickled_model)
        draws.append(torch.rand(1).item())

    def backward_after_other_thread(loss):
        thread = threading.Thread(target=load_and_draw, daemon=True)
        thread.start()
        thread.join(10)
        assert not thread.is_alive()
        backward(loss)

    monkeypatch.setattr(torch.Tensor, "backward", backward_after_other_thread)
    generator = torch.Generator().set_state(torch.get_rng_state())
    assert_unchanged(name, compute_outputs(name))
    assert draws
    assert draws == [torch.rand(1, generator=generator).item() for _ in draws]


def test_concurrent_fits_equal_sequential_fits():
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(compute_outputs, MODELS))
    for name, outputs in zip(MODELS, results, strict=True):
        assert_unchanged(name, outputs)


def test_dropout_equals_torch():
    x = torch.arange(200.0)
    dropout = Dropout(0.3)
    dropout.generator = torch.Generator().manual_seed(1)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        assert torch.equal(dropout(x), torch.nn.functional.dropout(x, 0.3))
    assert torch.equal(dropout.eval()(x), x)
