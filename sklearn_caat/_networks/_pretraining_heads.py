"""Linear heads that pre-train the causal encoder at every step."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from sklearn_caat._networks._config import EncoderConfig
from sklearn_caat._networks._paper import compute_masked_mse, make_observed_mask
from sklearn_caat._networks._sequences import Batch, Sequences
from sklearn_caat._networks._tokens import TokenHead

_PRESENCE_LOSS_WEIGHT = 6.0  # relative to the squared error of the forecast
_TOKEN_LOSS_WEIGHT = 3.0  # relative to the reconstruction loss


class PretrainingHeads(nn.Module):
    """From each step's embedding, forecast later values and reconstruct the step's inputs."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        target_count = config.horizon_count * config.column_count
        self.value_head = nn.Linear(config.n_outputs, target_count)
        self.presence_head = nn.Linear(config.n_outputs, target_count)
        if config.reconstructed_channel_indices:
            output_count = len(config.reconstructed_channel_indices) * config.column_count
            output_count += len(config.reconstructed_context_indices)
            self.reconstruction_head = nn.Linear(config.n_outputs, output_count)
        self.token_heads = nn.ModuleList(
            TokenHead(size, config.width, use_forecast_targets=config.objective == "forecast")
            for size in config.vocabulary_sizes
        )

    def forward(self, encoded: Tensor, data: Sequences, batch: Batch) -> Tensor:
        """Return the loss of ``encoded``, ``(batch, steps, features)``, at the loss positions."""
        encoded = encoded[:, batch.loss_positions]
        valid_mask = batch.valid_mask[:, batch.loss_positions]
        targets = batch.gather_at_loss_positions(data.targets)
        forecast_loss = self._compute_forecast_loss(encoded, targets, valid_mask)
        if not self.config.reconstructed_channel_indices:
            return forecast_loss
        auxiliary_loss = self._compute_reconstruction_loss(encoded, data, batch, valid_mask)
        for head, features, tokens in zip(
            self.token_heads, self._select_vocabulary_features(encoded), batch.tokens, strict=True
        ):
            auxiliary_loss = auxiliary_loss + _TOKEN_LOSS_WEIGHT * head(features, tokens, batch)
        return forecast_loss + self.config.reconstruction_weight * auxiliary_loss

    def predict_values(self, encoded: Tensor) -> Tensor:
        """Map ``(..., features)`` to ``(..., horizons, columns)``."""
        shape = self.config.horizon_count, self.config.column_count
        return self.value_head(encoded).unflatten(-1, shape)

    def predict_token_probabilities(
        self, encoded: Tensor, token_ids: Sequence[NDArray[np.integer]]
    ) -> list[Tensor]:
        """Map ``(batch, features)`` to ``(batch, 2, tokens)`` for each vocabulary."""
        vocabulary_features = self._select_vocabulary_features(encoded)
        return [
            cast(TokenHead, head).predict_probabilities(features, ids)
            for head, features, ids in zip(
                self.token_heads, vocabulary_features, token_ids, strict=True
            )
        ]

    def _select_vocabulary_features(self, encoded: Tensor) -> list[Tensor]:
        """Return each vocabulary's modality, so that its loss cannot dominate the others."""
        modalities = encoded.split(self.config.width, dim=-1)
        return [modalities[index] for index in self.config.vocabulary_modality_indices]

    def _compute_forecast_loss(
        self, encoded: Tensor, targets: Tensor, valid_mask: Tensor
    ) -> Tensor:
        """Add the errors of each horizon's values and of whether they will be measured."""
        # targets: (batch, steps, horizons, columns); valid_mask: (batch, steps)
        observed_mask = make_observed_mask(targets) * valid_mask[..., None, None]
        # A horizon without any measurement may lie past the record's end, so it is excluded.
        horizon_mask = observed_mask.amax(dim=-1, keepdim=True)
        logits = self.presence_head(encoded).view_as(observed_mask)
        cross_entropy = F.softplus(logits) - logits * observed_mask
        target_count = (horizon_mask.sum() * observed_mask.shape[-1]).clamp(min=1)
        presence_loss = (cross_entropy * horizon_mask).sum() / target_count
        value_loss = compute_masked_mse(self.predict_values(encoded), targets, observed_mask)
        return value_loss + _PRESENCE_LOSS_WEIGHT * presence_loss

    def _compute_reconstruction_loss(
        self, encoded: Tensor, data: Sequences, batch: Batch, valid_mask: Tensor
    ) -> Tensor:
        """Return the squared error of some of the inputs, including the masked ones."""
        config = self.config
        channels = batch.gather_at_loss_positions(data.inputs)
        channels = channels[:, :, config.reconstructed_channel_indices].flatten(2)
        context = batch.gather_at_loss_positions(data.context)
        context = context[..., config.reconstructed_context_indices]
        targets = torch.cat([channels, context], dim=-1)
        errors = F.mse_loss(self.reconstruction_head(encoded), targets, reduction="none")
        error_sums = valid_mask.flatten().to(errors.dtype) @ errors.flatten(0, 1)
        feature_errors = error_sums / valid_mask.sum().clamp(min=1)
        # Three groups have equal weight: the channels, the time features, the static covariates.
        static_start = len(feature_errors) - config.static_count
        groups = feature_errors.tensor_split([channels.shape[-1], static_start])
        return torch.stack([group.mean() for group in groups if len(group)]).sum()
