"""The training loop, for pre-training and fine-tuning, on any device and across processes."""

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sklearn_caat._networks import Batch, Sequences, TrainableNetwork, set_generator
from sklearn_caat._training._best_epoch import BestEpochTracker
from sklearn_caat._training._data_loader import ShardLoader
from sklearn_caat._training._delayed_updates import (
    REPLICA_COUNT,
    ScheduledBatch,
    train_with_delayed_updates,
)
from sklearn_caat._training._distributed import DistributedContext

type TrainerState = dict[str, Any]

_WEIGHT_DECAY = 0.15
_MAX_GRADIENT_NORM = 1.0
# The learning rate rises linearly from zero, and then falls linearly to zero.
_WARMUP_FRACTION = 0.15
_DECAY_FRACTION = 0.85
_VALIDATION_BATCH_FACTOR = 4  # without gradients, larger batches fit in memory


@dataclass
class Trainer:
    """Minimises ``model(data, batch)`` with AdamW and a one-cycle learning rate schedule."""

    model: TrainableNetwork
    n_epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    process: DistributedContext
    epochs: BestEpochTracker = field(default_factory=BestEpochTracker)

    def __post_init__(self) -> None:
        self.device = self.process.device
        self.parallel_model: nn.Module = self.model.to(self.device)
        self.optimizer: torch.optim.Optimizer = torch.optim.AdamW(
            self.model.parameters(), weight_decay=_WEIGHT_DECAY, fused=True
        )
        if self.process.world_size > 1:
            # Buffers never change, so they need no synchronisation.
            self.parallel_model = DistributedDataParallel(
                self.model, forward_sync_buffers=False, find_unused_parameters=True
            )

    def train(self, training: ShardLoader, validation: ShardLoader | None) -> Iterator[float]:
        """Train the remaining epochs. After each batch and each epoch, yield the epochs done."""
        for epoch in range(len(self.epochs.losses), self.n_epochs):
            # Seeding each epoch separately lets a resumed fit equal an uninterrupted one.
            rng = np.random.default_rng([self.seed, epoch, self.process.rank])
            self._set_training_mode(self.model, rng)
            # A running sum, since thousands of live scalar tensors would fragment memory.
            loss_sum: Tensor | float = 0.0
            batch_count = 0
            for loss, completed_epochs in self._train_epoch(epoch, training, rng):
                loss_sum = loss_sum + loss
                batch_count += 1
                yield completed_epochs
            train_loss = float(np.mean(self.process.all_gather(float(loss_sum) / batch_count)))
            validation_loss = (
                math.nan if validation is None else self._compute_validation_loss(validation)
            )
            self.epochs.add(self.model, train_loss, validation_loss)
            yield epoch + 1

    def _train_epoch(
        self, epoch: int, training: ShardLoader, rng: np.random.Generator
    ) -> Iterator[tuple[Tensor, float]]:
        """Yield each batch's loss, with the fractional number of epochs done."""
        shards = training(rng)
        for shard_index in range(training.shard_count):
            shard = next(shards)
            batches = self._make_batches(shard, self.batch_size, rng)
            # Every process must take as many steps, so those with fewer batches repeat some.
            batch_count = max(self.process.all_gather(len(batches)))
            shard_fractions = (np.arange(batch_count) + 0.5) / batch_count
            completed_epochs = epoch + (shard_index + shard_fractions) / training.shard_count
            progress = (completed_epochs / self.n_epochs).tolist()
            schedule = list(map(ScheduledBatch, itertools.cycle(batches), progress))
            losses = self._train_shard(shard, schedule, rng)
            yield from zip(losses, completed_epochs.tolist(), strict=True)
            del shard  # free it before the next one is built

    def _train_shard(
        self, shard: Sequences, schedule: list[ScheduledBatch], rng: np.random.Generator
    ) -> Iterator[Tensor]:
        """Yield each batch's loss, training on two threads where that is possible."""
        is_single_cpu_process = self.device.type == "cpu" and self.process.world_size == 1
        use_threads = self.model.training_options.use_threads and torch.get_num_threads() > 1
        if not (is_single_cpu_process and use_threads):
            return (self._train_batch(shard, batch, progress) for batch, progress in schedule)
        set_generator(self.model, None)
        replicas = [copy.deepcopy(self.model) for _ in range(REPLICA_COUNT)]
        for replica in replicas:
            self._set_training_mode(replica, rng)
        return train_with_delayed_updates(
            self.model, replicas, self._apply_gradients, shard, schedule
        )

    def _make_batches(
        self, shard: Sequences, batch_size: int, rng: np.random.Generator | None
    ) -> list[Batch]:
        """Return random training batches or, without ``rng``, fixed validation batches."""
        options = self.model.training_options
        return shard.make_batches(
            batch_size,
            self.model.overlap,
            rng,
            segment_length=self.model.config.segment_length,
            limit_padding=options.limit_padding,
            subsample_loss=options.subsample_loss and rng is not None,
        )

    def _set_training_mode(self, model: nn.Module, rng: np.random.Generator) -> None:
        """Enable dropout and masking, with a generator that is seeded from ``rng``."""
        set_generator(model, torch.Generator(self.device).manual_seed(int(rng.integers(2**31))))
        model.train()

    def _train_batch(self, data: Sequences, batch: Batch, progress: float) -> Tensor:
        """Train on one batch, and return its loss."""
        with make_autocast_context(self.device):
            loss = self.parallel_model(data, batch)
        self.optimizer.zero_grad()
        loss.backward()
        self._apply_gradients(progress)
        return loss.detach()

    def _apply_gradients(self, progress: float) -> None:
        """Take an optimiser step, with the learning rate at this fraction of training."""
        [group] = self.optimizer.param_groups
        rate_factor = min(progress / _WARMUP_FRACTION, (1 - progress) / _DECAY_FRACTION)
        group["lr"] = self.learning_rate * rate_factor
        nn.utils.clip_grad_norm_(group["params"], _MAX_GRADIENT_NORM)
        self.optimizer.step()

    @torch.no_grad()
    def _compute_validation_loss(self, validation: ShardLoader) -> float:
        """Return the validation loss, averaged over batches by size and then over processes."""
        self.model.eval()
        batch_size = _VALIDATION_BATCH_FACTOR * self.batch_size
        losses = []
        step_counts = []
        for shard in validation(np.random.default_rng(0)):
            for batch in self._make_batches(shard, batch_size, rng=None):
                with make_autocast_context(self.device):
                    losses.append(self.model(shard, batch))
                step_counts.append(batch.rows.numel())
        loss = np.average(torch.stack(losses).cpu().numpy(), weights=step_counts)
        return float(np.mean(self.process.all_gather(loss)))

    def state_dict(self) -> TrainerState:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "epochs": vars(self.epochs),
            "seed": self.seed,
        }

    def load_state_dict(self, state: TrainerState) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.epochs = BestEpochTracker(**state["epochs"])


def make_autocast_context(device: torch.device) -> torch.autocast:
    """Return a context that uses bfloat16 on GPUs that support it. On CPUs it would be slower."""
    use_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    # Inside a caller's autocast block, cached weights would be stale after an optimiser step.
    return torch.autocast(
        "cuda" if use_bfloat16 else "cpu", torch.bfloat16, enabled=use_bfloat16, cache_enabled=False
    )
