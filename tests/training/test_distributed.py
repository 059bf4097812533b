"""Two CPU processes under torchrun, on loopback. Run as a script, this file is their program."""

import atexit
import os
import socket
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import joblib
import numpy as np
import pytest
import torch.distributed as dist
from numpy.testing import assert_array_equal

from sklearn_caat import CAATClassifier
from sklearn_caat._training import ShardLoader, Trainer, _data_loader
from tests.support.cohorts import compute_embeddings, make_fast_embedder, simulate_cohort

LABELS = np.arange(20) % 2


def make_array(seed):
    return np.random.default_rng(seed).normal(size=(20, 4, 3))


def fit_independently(rank):
    """Return the outputs of an embedder and a classifier that have distributed=False."""
    X = make_array(rank)
    embeddings = compute_embeddings(make_fast_embedder().fit(X), X)
    classifier = CAATClassifier(
        make_fast_embedder(), n_copies=2, max_epochs=1, device="cpu", random_state=0
    )
    return embeddings, classifier.fit(X, LABELS).predict_proba(X)


def fit_distributed(X, X_test, shard_size):
    """Return a distributed fit's results, and the samples that this process loaded."""
    loaded_indices = set()
    build_shard = ShardLoader._build_shard

    def record_indices(loader, sample_indices):
        loaded_indices.update(sample_indices)
        return build_shard(loader, sample_indices)

    # Without a seed, the processes have different initial weights unless they synchronise.
    model = make_fast_embedder(
        max_epochs=2, batch_size=4, validation_fraction=0.2, random_state=None, distributed=True
    )
    with (
        patch.object(_data_loader, "_SHARD_SIZE", shard_size),
        patch.object(ShardLoader, "_build_shard", record_indices),
    ):
        model.fit(X)
    return {
        "weights": {key: tensor.numpy() for key, tensor in model.network_.state_dict().items()},
        "embeddings": compute_embeddings(model, X_test),
        "history": model.history_.to_numpy(),
        "loaded_indices": loaded_indices,
    }


def interrupt_and_resume(X, checkpoint_directory):
    """Return the embeddings of a resumed fit, and those of an uninterrupted one."""
    uninterrupted = make_fast_embedder(max_epochs=2, distributed=True).fit(X)
    checkpoint = checkpoint_directory / "fit"
    model = make_fast_embedder(max_epochs=2, distributed=True, checkpoint=checkpoint)
    train_batch = Trainer._train_batch
    for interrupted_epoch in 1, 0:  # the second fit is interrupted only if it fails to resume

        def train_or_interrupt(trainer, *arguments, interrupted_epoch=interrupted_epoch):
            if len(trainer.epochs.losses) == interrupted_epoch:
                raise KeyboardInterrupt
            return train_batch(trainer, *arguments)

        with patch.object(Trainer, "_train_batch", train_or_interrupt), suppress(KeyboardInterrupt):
            model.fit(X)
    return compute_embeddings(model, X), compute_embeddings(uninterrupted, X)


def run_worker(output_directory):
    rank = int(os.environ["RANK"])
    results = {}
    warnings.simplefilter("error", FutureWarning)

    @atexit.register  # registered first, so that it runs last
    def write_results():
        results["has_group_at_exit"] = dist.is_initialized()
        joblib.dump(results, output_directory / str(rank))

    results["independent"] = [fit_independently(rank)]
    results["has_group_after_independent_fit"] = dist.is_initialized()

    local_cohort = simulate_cohort(40, (4, 6), seed=1) if rank else simulate_cohort(9, seed=2)
    test_cohort = simulate_cohort(5)
    results["same_cohort"] = fit_distributed(simulate_cohort(25), test_cohort, 2**22)
    results["same_shape"] = fit_distributed(make_array(rank), make_array(2), 2**22)
    results["unequal_sizes"] = fit_distributed(local_cohort, test_cohort, 2**22)
    results["several_shards"] = fit_distributed(local_cohort, test_cohort, 2000)

    results["independent"].append(fit_independently(rank))  # now that a process group exists
    # Only rank 0 can reach the checkpoint.
    checkpoint_directory = output_directory / "absent" if rank else output_directory
    results["resumed"] = interrupt_and_resume(local_cohort, checkpoint_directory)

    classifier = CAATClassifier(
        make_fast_embedder(distributed=True), n_copies=2, max_epochs=1, device="cpu"
    )
    results["fine_tuned"] = classifier.fit(make_array(0), LABELS).predict_proba(make_array(2))
    for X, y in (make_array(rank), LABELS), (make_array(0), np.roll(LABELS, rank)):
        with pytest.raises(ValueError, match="same X and y"):
            classifier.fit(X, y)


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    with socket.socket() as port_finder:
        port_finder.bind(("127.0.0.1", 0))
        port = port_finder.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", __name__, directory]
    with subprocess.Popen(command, env=os.environ | loopback) as launcher:
        try:
            assert launcher.wait(timeout=240) == 0
        finally:
            launcher.terminate()  # torchrun then stops its workers
    return [joblib.load(directory / rank) for rank in "01"]


@pytest.mark.parametrize("case", ["same_cohort", "same_shape", "unequal_sizes", "several_shards"])
def test_processes_end_with_same_model(results_by_rank, case):
    first, second = (results[case] for results in results_by_rank)
    np.testing.assert_equal(first["weights"], second["weights"])
    assert_array_equal(first["embeddings"], second["embeddings"])
    assert_array_equal(first["history"], second["history"])
    assert np.isfinite(first["history"][:, :2]).all()


def test_same_cohort_is_partitioned_between_processes(results_by_rank):
    first, second = (results["same_cohort"]["loaded_indices"] for results in results_by_rank)
    assert not first & second
    assert first | second == set(range(25))


@pytest.mark.parametrize(
    ("case", "expected_counts"),
    [("unequal_sizes", [9, 40]), ("several_shards", [9, 40]), ("same_shape", [20, 20])],
)
def test_different_cohorts_are_each_used_whole(results_by_rank, case, expected_counts):
    assert [len(results[case]["loaded_indices"]) for results in results_by_rank] == expected_counts


def test_processes_fit_independently_by_default(results_by_rank):
    for rank, results in enumerate(results_by_rank):
        assert not results["has_group_after_independent_fit"]
        for outputs in results["independent"]:
            for actual, expected in zip(outputs, fit_independently(rank), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_fine_tuning_is_distributed_if_embedder_is(results_by_rank):
    assert_array_equal(*(results["fine_tuned"] for results in results_by_rank))


def test_all_processes_resume_from_checkpoint_of_rank_zero(results_by_rank):
    for results in results_by_rank:
        assert_array_equal(*results["resumed"])


def test_process_group_is_destroyed_at_exit(results_by_rank):
    assert [results["has_group_at_exit"] for results in results_by_rank] == [False, False]


if __name__ == "__main__":
    run_worker(Path(sys.argv[1]))
