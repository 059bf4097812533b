"""What both recipes implement, in `_paper` and in `_causal`, and what the trainer needs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from sklearn_caat._networks._config import EncoderConfig
from sklearn_caat._networks._modules import StochasticModule
from sklearn_caat._networks._sequences import Batch, Sequences


@dataclass(frozen=True)
class TrainingOptions:
    """The approximations that a recipe accepts in exchange for faster training."""

    limit_padding: bool  # end a batch early where more samples would add much padding
    subsample_loss: bool  # compute the loss at some positions, and run the decoder on some batches
    use_threads: bool  # on the CPU, train on two threads with delayed updates


class TrainableNetwork(nn.Module, ABC):
    """A module whose ``forward`` returns the loss that a `Trainer` minimises."""

    config: EncoderConfig
    training_options: TrainingOptions
    overlap: int | None  # as in `Sequences.batches`

    @abstractmethod
    def forward(self, data: Sequences, batch: Batch) -> Tensor:
        """Return the scalar loss of ``batch``."""


class Encoder(StochasticModule, ABC):
    """Maps the steps of a batch to their embeddings."""

    @abstractmethod
    def encode_batch(self, data: Sequences, batch: Batch) -> Tensor:
        """Return ``(batch, steps, config.n_outputs)``. Values on padding are arbitrary."""


class PretrainingTask(StochasticModule, ABC):
    """The self-supervised loss of an encoder, with the layers that only this loss trains."""

    training_options: ClassVar[TrainingOptions]

    @abstractmethod
    def decode(self, targets: Tensor, encoded: Tensor, anchor_positions: Tensor) -> Tensor:
        """Predict ``(batch, 2, columns)``: the two steps after ``anchor_positions``, ``(batch,)``.

        ``targets`` holds those two steps, of which only the first is read, to predict the second.
        Steps of ``encoded`` that follow the anchor are not read.
        """

    def predict_token_probabilities(
        self, encoded: Tensor, token_ids: Sequence[NDArray[np.integer]]
    ) -> list[Tensor]:
        """Map ``(batch, config.n_outputs)`` to ``(batch, 2, tokens)`` for each vocabulary."""
        return []

    def get_auxiliary_loss(self) -> nn.Module | None:
        """Return a module that maps ``(encoded, data, batch)`` to a regulariser for fine-tuning."""
        return None
