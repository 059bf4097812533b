"""`CAATEmbedder` continues training from a warm start or a checkpoint."""

import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError

from sklearn_caat._features._channels import Channels
from sklearn_caat._training._trainer import Trainer
from tests.support.cohorts import (
    compute_embeddings,
    compute_last_step_distances,
    make_fast_embedder,
    make_long_cohort,
    simulate_cohort,
    simulate_tables,
)


@pytest.fixture(scope="module")
def X():
    return simulate_cohort()


def test_warm_start_continues_and_keeps_the_variables(X):
    model = make_fast_embedder(max_epochs=2).fit(X)
    initial_embeddings = model.transform(X)
    modalities = model.modalities_
    events, static = simulate_tables(seed=1)
    new_site = make_long_cohort(events.replace({"name": {"sbp": "map"}}), static=static)
    with pytest.warns(UserWarning, match="'map'"):
        model.set_params(warm_start=True, learning_rate=1e-4, random_state=1).fit(new_site)
    assert model.modalities_ == modalities
    warm_start_distances = compute_last_step_distances(initial_embeddings, model.transform(X))
    new_fit_distances = compute_last_step_distances(
        initial_embeddings, make_fast_embedder(max_epochs=2, random_state=1).fit_transform(X)
    )
    assert 1e-5 < warm_start_distances.max() < 0.1 * new_fit_distances.min()


def interrupt_after_epochs(monkeypatch, epoch_count):
    """Raise ``KeyboardInterrupt`` at the first update after ``epoch_count`` epochs."""
    step = Trainer._train_batch

    def step_or_interrupt(trainer, *arguments):
        if len(trainer.epochs.losses) == epoch_count:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_train_batch", step_or_interrupt)


def test_interrupted_fit_resumes_to_identical_weights(X, tmp_path, monkeypatch):
    path = tmp_path / "run"
    settings = {"max_epochs": 3, "batch_size": 8, "validation_fraction": 0.2}
    uninterrupted = make_fast_embedder(**settings).fit(X)
    model = make_fast_embedder(checkpoint=path, **settings)
    with monkeypatch.context() as patch:
        interrupt_after_epochs(patch, 2)
        with pytest.raises(KeyboardInterrupt):
            model.fit(X)
    with pytest.raises(NotFittedError):
        model.transform(X)
    with pytest.raises(ValueError, match="not a checkpoint of this data"):
        model.fit(simulate_cohort(seed=1))
    interrupt_after_epochs(monkeypatch, 0)  # starting again from the first epoch would now fail
    assert_array_equal(compute_embeddings(model.fit(X), X), compute_embeddings(uninterrupted, X))
    pd.testing.assert_frame_equal(model.history_, uninterrupted.history_)
    assert not list(tmp_path.iterdir())


def test_interrupted_fit_resumes_with_random_state_instance(X, tmp_path, monkeypatch):
    uninterrupted = make_fast_embedder(max_epochs=2, random_state=np.random.RandomState(0)).fit(X)
    states = np.random.RandomState(0), np.random.RandomState(5)
    interrupted_model, resumed_model = (
        make_fast_embedder(max_epochs=2, checkpoint=tmp_path / "c", random_state=s) for s in states
    )
    with monkeypatch.context() as patch:
        interrupt_after_epochs(patch, 1)
        with pytest.raises(KeyboardInterrupt):
            interrupted_model.fit(X)
    assert_array_equal(
        compute_embeddings(resumed_model.fit(X), X), compute_embeddings(uninterrupted, X)
    )


@pytest.mark.parametrize("name", ["typo/file", "."])
def test_invalid_checkpoint_path_raises_before_preprocessing(X, tmp_path, monkeypatch, name):
    monkeypatch.setattr(Channels, "fit", lambda *_, **__: pytest.fail("Preprocessing started."))
    with pytest.raises(OSError, match=r"Pass .*as checkpoint=") as error_info:
        make_fast_embedder(checkpoint=tmp_path / name).fit(X)
    assert str(tmp_path / name) in str(error_info.value)


def test_full_disk_error_names_checkpoint_and_preserves_it(X, tmp_path, monkeypatch):
    model = make_fast_embedder(max_epochs=3, checkpoint=tmp_path / "c")
    write = Path.write_bytes

    def write_until_disk_full(path, data):
        if not (tmp_path / "c").exists():
            return write(path, data)
        write(path, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_disk_full)
        with pytest.raises(OSError, match="No space left") as error_info:
            model.fit(X)
    assert (error_info.value.errno, error_info.value.filename) == (
        errno.ENOSPC,
        str(tmp_path / "c"),
    )
    assert list(tmp_path.iterdir()) == [tmp_path / "c"]
    interrupt_after_epochs(monkeypatch, 0)
    assert len(model.fit(X).history_) == 3


def test_non_checkpoint_file_is_not_overwritten(X, tmp_path):
    (tmp_path / "thesis").write_text("hard work\n")
    with pytest.raises(ValueError, match="not a checkpoint"):
        make_fast_embedder(checkpoint=tmp_path / "thesis").fit(X)
    assert (tmp_path / "thesis").read_text() == "hard work\n"


@pytest.mark.parametrize(
    "changed_parameters",
    [
        {"width": 8},
        {"cross_attention": False},
        {"objective": "reconstruct"},
        {"recipe": "paper"},
        {"step": 3},
        {"modalities": ["numeric"]},
    ],
)
def test_warm_start_rejects_changed_architecture(changed_parameters):
    X = simulate_cohort(6)
    model = make_fast_embedder(max_epochs=0, warm_start=True).fit(X)
    [name] = changed_parameters
    with pytest.raises(ValueError, match=f"warm_start continues a network with {name}="):
        model.set_params(**changed_parameters).fit(X)


def test_warm_start_rejects_array_of_different_width():
    X = np.random.default_rng(0).normal(size=(8, 3, 3))
    model = make_fast_embedder(warm_start=True).fit(X)
    with pytest.raises(ValueError, match="expecting 3"):
        model.fit(X[..., 1:])
    assert model.fit(X).n_features_in_ == 3
