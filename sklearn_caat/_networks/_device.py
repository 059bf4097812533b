"""Devices, thread pools and torch's thread-local modes. Nothing here changes global state."""

import copy
import functools
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
from threadpoolctl import ThreadpoolController
from torch import nn

CPU = torch.device("cpu")


def select_device(
    name: str | torch.device, fall_back: bool = False, distributed: bool = False
) -> torch.device:
    """Resolve ``name`` to one device. If it is unavailable, raise or, with ``fall_back``, use CPU.

    A GPU is always returned with its index, because the current GPU differs between threads.
    """
    if name == "auto":
        gpu_types = ["cuda"] if distributed else ["cuda", "mps"]  # no process group supports MPS
        name = next((gpu_type for gpu_type in gpu_types if list_usable_devices(gpu_type)), "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'mps', not {name!r}.") from None
    if device.type == "cpu":
        return CPU
    if distributed and device.type == "mps":
        raise ValueError("distributed=True cannot train on device='mps'. Use device='cpu'.")
    usable_indices = list_usable_devices(device.type)
    if device.index in usable_indices:
        return device
    if usable_indices and device.index is None:
        return torch.device(device.type, _select_device_index(device.type, usable_indices))
    if fall_back:
        return CPU
    raise ValueError(
        f"device={name!r} is not available here, or this build of torch has no kernels for it. "
        "Use device='auto' or 'cpu'."
    )


def _select_device_index(device_type: str, usable_indices: list[int]) -> int:
    if "LOCAL_RANK" in os.environ:  # torchrun's processes are distributed over the GPUs
        return usable_indices[int(os.environ["LOCAL_RANK"]) % len(usable_indices)]
    current_index = torch.cuda.current_device() if device_type == "cuda" else 0
    return current_index if current_index in usable_indices else usable_indices[0]


def list_usable_devices(device_type: str) -> list[int]:
    """List the indices of the GPUs of ``device_type`` on which torch can compute."""
    if device_type == "mps":
        return [0] if torch.backends.mps.is_available() else []
    try:
        backend = torch.get_device_module(device_type)
    except RuntimeError:  # this build of torch has no module for the type
        return []
    if not backend.is_available():
        return []
    indices = range(backend.device_count())
    return [index for index in indices if device_type != "cuda" or _has_cuda_kernels(index)]


def _has_cuda_kernels(device_index: int) -> bool:
    """Return whether torch was compiled for the compute capability of this GPU.

    Code for ``sm_80`` runs on capabilities 8.x, and code for ``compute_80`` on all later ones too.
    """
    capability = torch.cuda.get_device_capability(device_index)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # ROCm builds name their targets differently
        return True
    return any(
        (int(major), int(minor)) <= capability and (prefix != "sm" or int(major) == capability[0])
        for prefix, major, minor in targets
    )


def make_thread_pool(worker_count: int, cores_per_worker: int = 1) -> ThreadPoolExecutor:
    """Return a pool in each of whose workers torch uses at most ``cores_per_worker`` threads."""
    return ThreadPoolExecutor(
        worker_count, initializer=_limit_openmp_threads, initargs=(cores_per_worker,)
    )


def _limit_openmp_threads(thread_count: int) -> None:
    torch.get_num_threads()  # torch sets a thread's count on first use, which would undo the limit
    _find_openmp_libraries().limit(limits=thread_count)


@functools.cache
def _find_openmp_libraries() -> ThreadpoolController:
    """Find the OpenMP libraries whose limit applies to the calling thread only."""
    return ThreadpoolController().select(prefix=["libgomp", "libiomp", "libomp"])


def copy_to_device[Network: nn.Module](network: Network, device: torch.device) -> Network:
    """Return a copy of ``network`` on ``device``; for the CPU, return ``network`` itself."""
    return network if device.type == "cpu" else copy.deepcopy(network).to(device)


@contextmanager
def reset_torch_modes(device: torch.device = CPU) -> Iterator[None]:
    """Suspend the caller's torch modes, and make ``device`` current, in this thread only."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # which also enables gradients
        for device_type in {"cpu", device.type}:
            has_autocast = torch.amp.is_autocast_available(device_type)
            if has_autocast and torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.empty(0).device != CPU:  # only if needed: a device mode slows every operation
            stack.enter_context(torch.device("cpu"))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield
