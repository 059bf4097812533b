"""The GPU path, with mocks of CUDA and on torch's meta device.

The meta device holds no values, so it raises for a tensor left on the CPU and for any read that
would synchronise a GPU. Like MPS, it has no kernels for lists of tensors.
"""

import atexit
import copy
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed as dist

from sklearn_caat._networks import (
    CoxLoss,
    CrossEntropyLoss,
    FineTuningObjective,
    PredictionNetwork,
    reset_torch_modes,
    select_device,
)
from sklearn_caat._networks._layers import compute_attention
from sklearn_caat._training import DistributedContext, ShardLoader, Trainer, _inference, map_chunks
from sklearn_caat._training._trainer import make_autocast_context
from tests.support.cohorts import compute_embeddings, make_fast_embedder, simulate_cohort

META = torch.device("meta")
# Compute capabilities.
P100 = (6, 0)
V100 = (7, 0)
A10 = (8, 6)
H100 = (9, 0)


@pytest.fixture
def mock_hardware(monkeypatch):
    """Return a function that mocks GPUs and, with ``rank``, one of two processes of torchrun.

    That function returns a list, which records the backend of each new process group.
    """
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)

    def mock(*gpus, mps=False, rank=None, architectures=("sm_75", "sm_80", "sm_90a")):
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))
        backends = []
        if rank is not None:
            for name in "RANK", "WORLD_SIZE":
                for prefix in "", "LOCAL_":
                    monkeypatch.setenv(prefix + name, str(rank if name == "RANK" else 2))
            monkeypatch.setattr(dist, "init_process_group", backends.append)
            monkeypatch.setattr(dist, "get_rank", lambda: rank)
            monkeypatch.setattr(dist, "get_world_size", lambda: 2)
            monkeypatch.setattr(atexit, "register", lambda function: None)
        return backends

    return mock


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        ([A10], {}, "cuda:0"),
        ([V100, P100], {}, "cpu"),
        ([V100, H100], {}, "cuda:1"),
        ([V100], {"architectures": ["sm_70"]}, "cuda:0"),
        ([(12, 0)], {}, "cpu"),
        ([(12, 0)], {"architectures": ["sm_90", "compute_90"]}, "cuda:0"),
        ([(10, 3)], {"architectures": ["sm_100"]}, "cuda:0"),
        ([(9, 4)], {"architectures": ["gfx942"]}, "cuda:0"),
        ([], {"mps": True}, "mps:0"),
        ([H100, H100], {"rank": 1}, "cuda:1"),
        ([H100], {"rank": 1}, "cuda:0"),
    ],
)
def test_auto_selects_gpu_with_kernels(mock_hardware, gpus, options, expected):
    backends = mock_hardware(*gpus, **options)
    process = DistributedContext.start("auto", distributed=False)
    assert process == DistributedContext(torch.device(expected))
    assert not backends


@pytest.mark.parametrize(
    ("gpus", "device", "backend"),
    [([H100] * 2, "cuda:1", "cpu:gloo,cuda:nccl"), ([H100], "cuda:0", "gloo"), ([], "cpu", "gloo")],
)
def test_distributed_backend_supports_device(mock_hardware, gpus, device, backend):
    backends = mock_hardware(*gpus, mps=True, rank=1)
    process = DistributedContext.start("auto", distributed=True)
    assert process == DistributedContext(torch.device(device), 1, 2)
    assert backends == [backend]


def test_distributed_fit_uses_gloo_where_torch_lacks_nccl(mock_hardware, monkeypatch):
    backends = mock_hardware(H100, H100, rank=1)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    DistributedContext.start("auto", distributed=True)
    assert backends == ["gloo"]
    with pytest.raises(ValueError, match="Use device='cpu'"):
        DistributedContext.start("mps", distributed=True)


@pytest.mark.parametrize("name", ["xpu", "cuda:3", "cuda:1", "mps", "hpu"])
def test_unavailable_device_raises_in_fit_but_not_in_transform(mock_hardware, name):
    X = simulate_cohort(6)
    model = make_fast_embedder().fit(X)
    expected = compute_embeddings(model, X)
    mock_hardware(H100, V100)
    np.testing.assert_array_equal(compute_embeddings(model.set_params(device=name), X), expected)
    with pytest.raises(ValueError, match="not available here"):
        model.fit(X)


def test_every_thread_uses_selected_gpu(mock_hardware, monkeypatch):
    X = simulate_cohort(6)
    preprocessed = make_fast_embedder(max_epochs=0).fit(X).input_.transform(X)
    current = threading.local()

    @contextmanager
    def set_current_device(device):
        current.index = device.index
        yield
        del current.index

    mock_hardware(H100, H100)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)  # only in the calling thread
    monkeypatch.setattr(torch.cuda, "device", set_current_device)
    monkeypatch.setattr(_inference, "CHUNK_SIZE", 16)
    monkeypatch.setattr(_inference, "to_sequences", lambda chunks, device: device)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)

    def get_device_indices(data_device):
        return data_device.index, current.index

    device_indices = list(map_chunks(get_device_indices, preprocessed, select_device("cuda")))
    assert len(device_indices) > 1
    assert set(device_indices) == {(1, 1)}
    with reset_torch_modes(select_device("cuda:0")):
        assert current.index == 0


def test_attention_uses_float32_and_sets_no_global_flag(monkeypatch):
    attention = torch.nn.functional.scaled_dot_product_attention
    calls = []

    def record_call(*heads, **options):
        output = attention(*heads, **options)
        calls.append((output.dtype, torch.backends.cuda.cudnn_sdp_enabled()))
        return output

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_call)
    x = torch.ones(1, 2, 3, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        compute_attention(x, x, x, torch.ones(1, 3, 3, dtype=torch.bool), 1)
    assert calls == [(torch.float32, True)]


def test_autocast_does_not_cache_weights():
    with torch.autocast("cpu"), make_autocast_context(torch.device("cpu")):
        assert not torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize(
    "supervised_loss", [None, CrossEntropyLoss(torch.arange(6) % 2), CoxLoss(torch.ones(6, 2))]
)
def test_training_step_stays_on_device(recipe, supervised_loss):
    X = simulate_cohort(6)
    embedder = make_fast_embedder(recipe, max_epochs=0).fit(X)
    model = copy.deepcopy(embedder.network_)
    if supervised_loss:
        predictor = PredictionNetwork(model.config, 1)
        model = FineTuningObjective(predictor, model, supervised_loss, torch.ones(6))
    process = DistributedContext(META)
    data = ShardLoader(embedder.input_.transform(X), np.arange(6), "forecast", process).cached_shard
    trainer = Trainer(model.train(), 1, 8, 0.01, 0, process)
    trainer.optimizer = torch.optim.SGD(model.parameters())  # meta has no fused AdamW
    assert trainer._train_batch(data, data.make_batches(8, model.overlap)[0], 0.5).device == META
    assert all(parameter.grad.device == META for parameter in model.parameters())


def test_threads_use_gpu_one_at_a_time(monkeypatch):
    X = simulate_cohort(6)
    embedder = make_fast_embedder(max_epochs=0).fit(X)
    monkeypatch.setattr(_inference, "CHUNK_SIZE", 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    barrier = threading.Barrier(2, timeout=0.3)

    def is_concurrent(data):
        try:
            barrier.wait()
        except threading.BrokenBarrierError:
            return False
        return True

    concurrent_flags = list(map_chunks(is_concurrent, embedder.input_.transform(X), META))
    assert len(concurrent_flags) > 1
    assert not any(concurrent_flags)
