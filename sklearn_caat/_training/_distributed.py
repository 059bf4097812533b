"""Several processes can share one fit, through `torch.distributed`."""

import atexit
import os
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from sklearn_caat._networks import CPU, list_usable_devices, reset_torch_modes, select_device


@dataclass(frozen=True)
class DistributedContext:
    """This process's device, its rank and the world size. The default is a single CPU process."""

    device: torch.device = CPU
    rank: int = 0
    world_size: int = 1

    @classmethod
    def start(cls, device_name: str | torch.device, distributed: bool) -> Self:
        """Select a device. If ``distributed``, join the caller's process group or torchrun's."""
        is_under_torchrun = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ
        has_peers = dist.is_available() and (is_under_torchrun or dist.is_initialized())
        if not (distributed and has_peers):
            return cls(select_device(device_name))
        device = select_device(device_name, distributed=True)
        if not dist.is_initialized():
            dist.init_process_group(_select_backend(device))
            # Later fits reuse the group: torch cannot safely initialise it a second time.
            atexit.register(_destroy_process_group)
        return cls(device, dist.get_rank(), dist.get_world_size())

    def all_gather[T](self, item: T) -> list[T]:
        """List every process's ``item``, in order of rank."""
        items = [item] * self.world_size
        if self.world_size > 1:
            with reset_torch_modes(self.device):  # NCCL sends from the current GPU
                dist.all_gather_object(items, item)
        return items

    def select_shard(self, sample_indices: NDArray[np.integer]) -> NDArray[np.integer]:
        """Return this process's part of ``sample_indices``, or all if some part would be empty."""
        if len(sample_indices) < self.world_size:
            return sample_indices
        return sample_indices[self.rank :: self.world_size]


def _select_backend(device: torch.device) -> str:
    """Use NCCL if each local process has a GPU to itself, as NCCL requires, and otherwise Gloo."""
    local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device.type != "cuda" or local_process_count > len(list_usable_devices("cuda")):
        return "gloo"
    return "cpu:gloo,cuda:nccl" if dist.is_nccl_available() else "gloo"  # Windows builds lack it


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
