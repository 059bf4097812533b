"""Saving and loading a model: round trips, invalid files, atomic writes and metadata."""

import io
import pickle
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer

from sklearn_caat import CAATEmbedder
from sklearn_caat._persistence import _registry
from tests.support.cohorts import (
    compute_embeddings,
    make_fast_embedder,
    make_long_cohort,
    simulate_cohort,
    simulate_tables,
)


@pytest.fixture(scope="module")
def X():
    """Return every type of variable, with rare codes, a wide modality and time-zone-aware dates."""
    events, static = simulate_tables()
    heart_rates = events[events["name"] == "hr"]
    rare_codes = heart_rates.assign(name="C" + heart_rates.index.astype(str), value=None)
    events = pd.concat([events, rare_codes])
    start = pd.Timestamp("2030-01-01", tz="Europe/Paris")
    events["t"] = start + pd.to_timedelta(events["t"], unit="h")
    X = make_long_cohort(events, static=static)
    omics = np.random.default_rng(0).normal(size=(len(X), 300))
    return X.with_modality("omics", omics, subjects=X.subjects, times=[start] * len(X))


@pytest.fixture(scope="module")
def model(X):
    return make_fast_embedder().fit(X)


@pytest.fixture
def model_path(model, tmp_path):
    model.save(tmp_path / "icu.caat")
    return tmp_path / "icu.caat"


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"recipe": "paper"},
        {"step": pd.Timedelta("3h"), "modalities": ("numeric",), "width": np.int64(8)},
        {"random_state": np.random.RandomState(0), "max_epochs": 0},
    ],
)
def test_loaded_model_matches_the_saved_model(X, parameters, tmp_path):
    model = make_fast_embedder(**parameters).fit(X)
    model.save(tmp_path / "model", metadata={"site": "north"})
    loaded = CAATEmbedder.load(tmp_path / "model")
    assert_array_equal(compute_embeddings(loaded, X), compute_embeddings(model, X))
    pd.testing.assert_frame_equal(loaded.forecast(X), model.forecast(X))
    pd.testing.assert_frame_equal(loaded.history_, model.history_)
    assert (loaded.step_, loaded.modalities_) == (model.step_, model.modalities_)
    assert loaded.metadata_ == {"site": "north"}
    assert len(loaded.set_params(warm_start=True, max_epochs=1).fit(X).history_)


@pytest.mark.parametrize("end_offset", [0, 5, 200, -1])
def test_load_rejects_a_truncated_file(model_path, end_offset):
    model_path.write_bytes(model_path.read_bytes()[:end_offset])
    with pytest.raises(ValueError, match=r"icu\.caat is truncated"):
        CAATEmbedder.load(model_path)


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b"to pain", b"to rain"),
        lambda content: content.replace(b'"F32"', b'"I32"', 1),
        lambda content: content.replace(b'"00000":{', b'"0000 ":{'),
    ],
    ids=["tensor_data", "text", "dtype", "tensor_name"],
)
def test_load_rejects_a_corrupted_file(model_path, corrupt_content):
    model_path.write_bytes(corrupt_content(model_path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        CAATEmbedder.load(model_path)


def test_load_rejects_other_formats_and_a_missing_file(model, model_path):
    model_path.write_bytes(pickle.dumps(model))
    with pytest.raises(ValueError, match=r"joblib\.load"):
        CAATEmbedder.load(model_path)
    safetensors.numpy.save_file({"weight": np.ones(3)}, model_path)
    with pytest.raises(ValueError, match="not an sklearn-caat model"):
        CAATEmbedder.load(model_path)
    with pytest.raises(FileNotFoundError, match="Check the path"):
        CAATEmbedder.load(model_path.with_name("absent"))


def test_load_rejects_a_newer_format_version(model, model_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_registry, "FORMAT_VERSION", _registry.FORMAT_VERSION + 1)
        model.save(model_path)
        pickled = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        CAATEmbedder.load(model_path)
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        pickle.loads(pickled)


def test_save_rejects_a_custom_text_encoder_and_suggests_joblib(model_path):
    X = simulate_cohort()
    original_content = model_path.read_bytes()
    model = make_fast_embedder(text_encoder=TfidfVectorizer()).fit(X)
    with pytest.raises(ValueError, match=r"text_encoder.*joblib\.dump"):
        model.save(model_path)
    assert model_path.read_bytes() == original_content
    unpickled = pickle.loads(pickle.dumps(model))
    assert_array_equal(compute_embeddings(unpickled, X), compute_embeddings(model, X))


def test_failed_save_leaves_the_existing_file_unchanged(model, model_path, monkeypatch):
    def write_to_full_disk(self, content):
        self.write_text("half")
        raise OSError("No space left on device")

    original_content = model_path.read_bytes()
    with pytest.raises(ValueError, match="plain data"):
        model.save(model_path, metadata={"table": pd.DataFrame()})
    monkeypatch.setattr(type(model_path), "write_bytes", write_to_full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(model_path)
    assert model_path.read_bytes() == original_content
    assert list(model_path.parent.iterdir()) == [model_path]


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_pickle_references_only_numpy_and_the_embedder(X, recipe):
    referenced_globals = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            referenced_globals.add((module.split(".")[0], name))
            return super().find_class(module, name)

    pickled = pickle.dumps(make_fast_embedder(recipe).fit(X))
    RecordingUnpickler(io.BytesIO(pickled)).load()
    non_numpy_globals = {
        (package, name) for package, name in referenced_globals if package != "numpy"
    }
    assert non_numpy_globals == {("sklearn_caat", "CAATEmbedder")}


def test_metadata_loads_unchanged(model, model_path):
    metadata = {"sites": ("north", ["south", (1, None)]), "scores": {"auroc": 0.5}}
    model.save(model_path, metadata | {"mask": np.array(True)})
    loaded = CAATEmbedder.load(model_path).metadata_
    assert loaded.pop("mask").shape == ()
    assert loaded == metadata


@pytest.mark.parametrize(
    "metadata",
    [
        {"nested": [{"__tensor__": "00000"}]},
        {"__class__": "schema"},
        {2024: "year"},
        {"window": pd.Timedelta("1D")},
        {"days": np.array(["2020-01-01"], "datetime64[D]")},
        {"names": np.array([b"hr"])},
    ],
)
def test_save_rejects_metadata_that_would_not_round_trip(model, model_path, metadata):
    with pytest.raises(ValueError, match="plain data"):
        model.save(model_path, metadata)


def test_sigterm_removes_nested_temporary_files(tmp_path):
    script = """
import signal
from sklearn_caat._persistence import write_atomically
with write_atomically("outer") as outer, write_atomically("inner") as inner:
    outer.touch()
    inner.touch()
    signal.raise_signal(signal.SIGTERM)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False)
    assert result.returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())
