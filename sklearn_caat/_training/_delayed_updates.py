"""Training on two threads, which take alternate batches: one batch is too small to parallelise.

Each thread has a replica of the weights. Their optimiser steps run strictly in turn, so no result
depends on timing. Each gradient is therefore one step stale. To compensate, it is evaluated at
weights that are extrapolated by one more step.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sklearn_caat._networks import Batch, Sequences, make_thread_pool

REPLICA_COUNT = 2
_MAX_PENDING_BATCHES = 3  # few enough that an interrupt takes effect soon


class ScheduledBatch(NamedTuple):
    """A batch with its position in the learning rate schedule."""

    batch: Batch
    progress: float  # the fraction of training that is complete


def train_with_delayed_updates(
    model: nn.Module,
    replicas: Sequence[nn.Module],
    apply_gradients: Callable[[float], None],
    data: Sequences,
    schedule: Sequence[ScheduledBatch],
) -> Iterator[Tensor]:
    """Train ``model`` with the gradients of two ``replicas``, and yield each batch's loss.

    ``apply_gradients(progress)`` must take one optimiser step on ``model``.
    """
    parameter_pairs = [
        list(zip(model.parameters(), replica.parameters(), strict=True)) for replica in replicas
    ]

    def train_batch(
        replica_index: int, scheduled: ScheduledBatch, previous_batch: Future[Tensor] | None
    ) -> Tensor:
        replica = replicas[replica_index]
        replica.zero_grad()
        loss = replica(data, scheduled.batch)
        loss.backward()
        if previous_batch is not None:
            previous_batch.result()  # wait for the other thread's optimiser step
        for parameter, replica_parameter in parameter_pairs[replica_index]:
            parameter.grad = replica_parameter.grad
            replica_parameter.detach().copy_(parameter.detach())
        apply_gradients(scheduled.progress)
        for parameter, replica_parameter in parameter_pairs[replica_index]:
            replica_parameter.detach().lerp_(parameter.detach(), 2)  # old + 2 * (new - old)
        return loss.detach()

    core_count = torch.get_num_threads() // REPLICA_COUNT
    with make_thread_pool(1, core_count) as first, make_thread_pool(1, core_count) as second:
        executors = first, second
        pending: deque[Future[Tensor]] = deque()
        for batch_index, scheduled in enumerate(schedule):
            index = batch_index % REPLICA_COUNT
            previous_batch = pending[-1] if pending else None
            pending.append(executors[index].submit(train_batch, index, scheduled, previous_batch))
            if len(pending) > _MAX_PENDING_BATCHES:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
