"""The base learners of the stacked ensemble. To add one, write its class and list it below."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sklearn_caat._ensemble._boosting import Trees, fit_trees
from sklearn_caat._ensemble._fine_tuning import FrozenEncoder, fine_tune_fold_models
from sklearn_caat._ensemble._linear import Linear, fit_linear
from sklearn_caat._ensemble._training_data import TrainingData
from sklearn_caat._networks import PredictionNetwork
from sklearn_caat._persistence import register_storable

_EMBEDDING_PENALTIES = [3, 10, 30, 100, 300, 1000, 3000]
_SUMMARY_PENALTIES = [1, 3, 10, 30, 100, 300, 1000]


@dataclass(frozen=True)
class LearnerInputs:
    """A chunk of samples to predict. Each array has a row per sample."""

    summaries: NDArray[np.float32]
    network_outputs: Mapping[PredictionNetwork, NDArray[np.float32]]


class BaseLearner(Protocol):
    """A fitted model whose outputs are on the scale of the loss, such as log odds."""

    name: ClassVar[str]  # in ``members_``

    @classmethod
    def fit_out_of_fold(cls, data: TrainingData, encoder: FrozenEncoder) -> tuple[Self, Tensor]:
        """Return the fitted learner, and out-of-fold ``(outputs, samples)``."""
        ...

    def get_networks(self) -> Sequence[PredictionNetwork]:
        """Return the networks whose outputs `predict` needs. All learners' run in one pass."""
        return ()

    def predict(self, inputs: LearnerInputs) -> NDArray[np.floating]:
        """Return ``(samples, outputs)``."""
        ...


@register_storable("frozen-network-learner")
@dataclass(frozen=True, eq=False)
class FrozenNetworkLearner(BaseLearner):
    """A ridge-penalised linear head on the pre-trained embeddings."""

    name: ClassVar[str] = "frozen network"
    network: PredictionNetwork

    @classmethod
    def fit_out_of_fold(cls, data: TrainingData, encoder: FrozenEncoder) -> tuple[Self, Tensor]:
        heads, out_of_fold = fit_linear(
            encoder.embedding_table, data.loss, data.fold_weights, _EMBEDDING_PENALTIES
        )
        return cls(encoder.attach_head(heads[-1])), out_of_fold

    def get_networks(self) -> Sequence[PredictionNetwork]:
        return [self.network]

    def predict(self, inputs: LearnerInputs) -> NDArray[np.floating]:
        return inputs.network_outputs[self.network]


@register_storable("fine-tuned-network-learner")
@dataclass(frozen=True, eq=False)
class FineTunedNetworkLearner(BaseLearner):
    """The mean of the fold models, each a fine-tuned copy of the encoder."""

    name: ClassVar[str] = "fine-tuned network"
    networks: list[PredictionNetwork]

    @classmethod
    def fit_out_of_fold(cls, data: TrainingData, encoder: FrozenEncoder) -> tuple[Self, Tensor]:
        networks, out_of_fold = fine_tune_fold_models(encoder, data)
        return cls(networks), out_of_fold

    def get_networks(self) -> Sequence[PredictionNetwork]:
        return self.networks

    def predict(self, inputs: LearnerInputs) -> NDArray[np.floating]:
        fold_outputs = [inputs.network_outputs[network] for network in self.networks]
        return np.mean(fold_outputs, axis=0, dtype=float)


@register_storable("boosting-learner")
@dataclass(frozen=True, eq=False)
class SummaryBoostingLearner(BaseLearner):
    """Gradient-boosted oblivious trees on the summary features."""

    name: ClassVar[str] = "boosting"
    trees: Trees

    @classmethod
    def fit_out_of_fold(cls, data: TrainingData, encoder: FrozenEncoder) -> tuple[Self, Tensor]:
        trees, out_of_fold = fit_trees(data.summary_table, data.loss, data.fold_weights, data.seed)
        return cls(trees), out_of_fold

    def predict(self, inputs: LearnerInputs) -> NDArray[np.floating]:
        return self.trees(inputs.summaries)


@register_storable("linear-learner")
@dataclass(frozen=True, eq=False)
class SummaryLinearLearner(BaseLearner):
    """A ridge-penalised linear model of the summary features."""

    name: ClassVar[str] = "linear"
    model: Linear

    @classmethod
    def fit_out_of_fold(cls, data: TrainingData, encoder: FrozenEncoder) -> tuple[Self, Tensor]:
        models, out_of_fold = fit_linear(
            data.summary_table, data.loss, data.fold_weights, _SUMMARY_PENALTIES
        )
        return cls(models[-1]), out_of_fold

    def predict(self, inputs: LearnerInputs) -> NDArray[np.floating]:
        return self.model(inputs.summaries)


_LEARNER_TYPES: list[type[BaseLearner]] = [
    FrozenNetworkLearner,
    FineTunedNetworkLearner,
    SummaryBoostingLearner,
    SummaryLinearLearner,
]


def fit_base_learners(data: TrainingData) -> tuple[list[BaseLearner], Tensor]:
    """Return the fitted learners, and their out-of-fold ``(learners, outputs, samples)``."""
    encoder = FrozenEncoder.from_training_data(data)
    learners = []
    out_of_fold_outputs = []
    for learner_type in _LEARNER_TYPES:
        if learner_type is FineTunedNetworkLearner and not data.fine_tuning.epoch_count:
            continue
        learner, out_of_fold = learner_type.fit_out_of_fold(data, encoder)
        learners.append(learner)
        out_of_fold_outputs.append(out_of_fold)
    return learners, torch.stack(out_of_fold_outputs)
