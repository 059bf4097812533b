"""An encoder with a linear head, for fine-tuning and for prediction."""

import copy
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sklearn_caat._networks._batches import gather_steps
from sklearn_caat._networks._caat import CAAT, build_encoder
from sklearn_caat._networks._config import EncoderConfig
from sklearn_caat._networks._interfaces import TrainableNetwork
from sklearn_caat._networks._losses import Loss
from sklearn_caat._networks._modules import StoredModule
from sklearn_caat._networks._prefix_batches import iter_prefix_batches
from sklearn_caat._networks._sequences import Batch, Sequences
from sklearn_caat._persistence import register_storable

_AUXILIARY_LOSS_WEIGHT = 0.3  # at 1, it would dominate the supervised loss
_MIN_FEATURE_STD = 1e-3


@register_storable("predictor")
class PredictionNetwork(StoredModule):
    """Maps a sample's pooled embedding (its last and its mean step) to the outputs of a `Loss`."""

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, config: EncoderConfig, n_outputs: int) -> None:
        super().__init__(config=config, n_outputs=n_outputs)
        self.config = config
        feature_count = 2 * config.n_outputs
        self.encoder = build_encoder(config)
        self.head = nn.Linear(feature_count, n_outputs)
        self.register_buffer("feature_mean", torch.zeros(feature_count))
        self.register_buffer("feature_std", torch.ones(feature_count))

    def forward(self, pooled: Tensor) -> Tensor:
        # (samples, features) -> (samples, n_outputs)
        features = (pooled - self.feature_mean) / self.feature_std * self.config.head_input_scale
        # Unlike a matrix product's, this rounding does not depend on a row's index in the batch.
        return (features[:, None] * self.head.weight).sum(dim=-1) + self.head.bias

    @torch.no_grad()
    def compute_pooled_embeddings(self, data: Sequences, batch_size: int) -> Tensor:
        """Return ``(samples, features)``: for the prefixes of ``data``, or else for its records."""
        if len(data.prefix_ends):
            return self._pool_prefixes(data, batch_size)
        batches = data.make_batches(batch_size, None, segment_length=self.config.segment_length)
        pooled = [pool_steps(self.encoder.encode_batch(data, batch), batch) for batch in batches]
        sample_indices = torch.cat([batch.sample_indices for batch in batches])
        return torch.cat(pooled)[sample_indices.argsort()]

    def _pool_prefixes(self, data: Sequences, batch_size: int) -> Tensor:
        prefix_count = len(data.prefix_ends)
        discard_row = prefix_count  # receives the outputs of padding and of shared steps
        pooled = data.inputs.new_empty(prefix_count + 1, len(self.feature_mean))
        for batch in iter_prefix_batches(
            data, np.arange(prefix_count), batch_size, None, self.config.segment_length
        ):
            assert batch.step_order is not None
            encoded = self.encoder.encode_batch(data, batch)
            causal_mask = batch.step_order.causal_mask.float()
            means = causal_mask @ encoded / causal_mask.sum(-1, keepdim=True)
            features = torch.cat([encoded, means], dim=-1)
            rows = (batch.rows - data.record_step_count).where(batch.valid_mask, discard_row)
            pooled.index_copy_(0, rows.flatten(), features.flatten(0, 1))
        return pooled[:discard_row]

    def fit_standardization(self, pooled: Tensor) -> Tensor:
        """Learn the mean and standard deviation of ``pooled``, and return it standardised."""
        self.feature_mean = pooled.mean(0)
        self.feature_std = pooled.std(0, correction=0).clamp(min=_MIN_FEATURE_STD)
        return (pooled - self.feature_mean) / self.feature_std

    @torch.no_grad()
    def set_head(self, weight: NDArray[np.floating], bias: NDArray[np.floating]) -> None:
        """Make the head equal to a linear model of the standardised features."""
        self.head.weight.copy_(torch.from_numpy(weight) / self.config.head_input_scale)
        self.head.bias.copy_(torch.from_numpy(bias))


class FineTuningObjective(TrainableNetwork):
    """A predictor's supervised loss, regularised by the loss of the pre-training heads, if any.

    ``weight`` has an entry for each sample of the cohort, as have the labels of ``loss``.
    """

    labels: Tensor
    sample_weights: Tensor

    def __init__(
        self, predictor: PredictionNetwork, pretrained: CAAT, loss: Loss, weight: Tensor
    ) -> None:
        super().__init__()
        self.config = predictor.config
        self.training_options = pretrained.training_options
        self.overlap = None
        self.predictor = predictor
        self.auxiliary_loss = copy.deepcopy(pretrained.task.get_auxiliary_loss())
        self.make_loss = partial(type(loss), n_outputs=loss.n_outputs)
        self.register_buffer("labels", loss.labels)
        self.register_buffer("sample_weights", weight / weight[weight > 0].mean())

    def forward(self, data: Sequences, batch: Batch) -> Tensor:
        encoded = self.predictor.encoder.encode_batch(data, batch)
        outputs = self.predictor(pool_steps(encoded, batch)).float()
        weights = self.sample_weights[batch.sample_indices]
        batch_loss = self.make_loss(self.labels[batch.sample_indices])
        loss = batch_loss.compute_total(outputs.T[None], weights[None] / len(weights))[0]
        if self.auxiliary_loss is None:
            return loss
        return loss + _AUXILIARY_LOSS_WEIGHT * self.auxiliary_loss(encoded, data, batch)


def pool_steps(encoded: Tensor, batch: Batch) -> Tensor:
    """Map ``(batch, steps, width)`` to ``(batch, 2 * width)``: the last step, then the mean."""
    mean = (encoded * batch.valid_mask[..., None]).sum(dim=1) / batch.lengths[:, None]
    return torch.cat([gather_steps(encoded, batch.lengths - 1), mean], dim=-1)
