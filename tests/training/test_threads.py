"""Training on several threads: reproducible, resumable, and as accurate as on one."""

import threading

import pytest
import torch
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from sklearn_caat import CAATClassifier
from sklearn_caat._networks import CAAT
from sklearn_caat._training import Trainer
from tests.support.cohorts import compute_embeddings, make_fast_embedder, simulate_cohort


@pytest.fixture(autouse=True)
def _use_two_threads():
    torch.get_num_threads()  # torch sets its count on first use
    with threadpool_limits(2, "openmp"):
        assert torch.get_num_threads() == 2
        yield


def test_result_does_not_depend_on_thread_timing(monkeypatch):
    X = simulate_cohort(60)
    expected = compute_embeddings(make_fast_embedder(batch_size=4, max_epochs=2).fit(X), X)
    thread_names = set()
    original_forward = CAAT.forward

    def forward_with_delay(self, data, batch):
        thread_names.add(threading.current_thread().name)
        threading.Event().wait(0.02 * (int(batch.sample_indices[0]) % 2))
        return original_forward(self, data, batch)

    monkeypatch.setattr(CAAT, "forward", forward_with_delay)
    actual = compute_embeddings(make_fast_embedder(batch_size=4, max_epochs=2).fit(X), X)
    assert_array_equal(actual, expected)
    assert len(thread_names - {threading.current_thread().name}) >= 2


def test_two_threads_reach_similar_loss_as_one():
    X = simulate_cohort(300)
    embedder = make_fast_embedder(batch_size=16, max_epochs=4, validation_fraction=0.3)
    first_epoch_loss, *_, two_thread_loss = embedder.fit(X).history_["validation_loss"]
    with threadpool_limits(1, "openmp"):
        one_thread_loss = embedder.fit(X).history_["validation_loss"].iloc[-1]
    assert two_thread_loss != one_thread_loss
    assert abs(two_thread_loss - one_thread_loss) < 0.25 * (first_epoch_loss - one_thread_loss)


def test_error_in_worker_thread_stops_fit_which_can_resume(monkeypatch, tmp_path):
    X = simulate_cohort(40)
    embedder = make_fast_embedder(batch_size=4, max_epochs=3, checkpoint=tmp_path / "fit")
    expected = compute_embeddings(embedder.fit(X), X)
    thread_count = threading.active_count()
    apply_gradients = Trainer._apply_gradients

    def fail_halfway(trainer, progress):
        if progress >= 0.5:
            raise ZeroDivisionError
        apply_gradients(trainer, progress)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_apply_gradients", fail_halfway)
        with pytest.raises(ZeroDivisionError):
            embedder.fit(X)
    assert threading.active_count() == thread_count
    assert (tmp_path / "fit").exists()
    assert_array_equal(compute_embeddings(embedder.fit(X), X), expected)


def test_fine_tuning_is_reproducible():
    X = simulate_cohort(40)
    y = [0, 1] * 20
    embedder = make_fast_embedder(batch_size=4)
    model = CAATClassifier(embedder, max_epochs=2, device="cpu", random_state=0)
    expected = model.fit(X, y).predict_proba(X)
    assert_array_equal(model.fit(X, y).predict_proba(X), expected)
