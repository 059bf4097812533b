"""The default network: a causal encoder, pre-trained at every step.

It differs from the network in `_paper` in four ways. Inputs are projected to a common width, and
tokens are embedded. Attention reads a sliding window of earlier steps. Normalisation precedes each
sublayer. Linear heads at every step supply most of the loss, and the decoder only refines them.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from sklearn_caat._networks._batches import gather_steps
from sklearn_caat._networks._config import EncoderConfig
from sklearn_caat._networks._interfaces import Encoder, PretrainingTask, TrainingOptions
from sklearn_caat._networks._layers import (
    CrossAttention,
    FeedForward,
    SelfAttention,
    Sublayer,
    make_causal_mask,
)
from sklearn_caat._networks._paper import (
    DECODED_STEP_COUNT,
    Decoder,
    compute_masked_mse,
    gather_decoder_targets,
    make_observed_mask,
)
from sklearn_caat._networks._pretraining_heads import PretrainingHeads
from sklearn_caat._networks._sequences import Batch, Sequences
from sklearn_caat._networks._token_batches import TokenBatch
from sklearn_caat._networks._tokens import TokenEmbedding

_MASK_PROBABILITY = 0.2
_STATIC_MASK_PROBABILITY = 0.1
_DECODER_LOSS_WEIGHT = 0.05  # the decoder learns from one step of a record, the heads from many
_DECODER_WINDOW = 2  # the number of latest embeddings that the decoder attends to


class CausalEncoder(Encoder):
    """Self-attention within each modality, then cross-attention between them, over past steps."""

    column_group_indices: Tensor

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        group_indices = torch.tensor(config.column_group_indices)
        self.register_buffer("column_group_indices", group_indices, persistent=False)
        modality_count = len(config.modality_sizes)
        self.input_projections = nn.ModuleList(
            nn.Linear(size * config.channel_count, config.width, bias=False)
            for size in config.modality_sizes
        )
        self.context_projection = nn.Linear(config.context_size, modality_count * config.width)
        self.token_embeddings = nn.ModuleList(
            TokenEmbedding(size, config) for size in config.vocabulary_sizes
        )
        attention_sizes = modality_count, config.width, config.head_count, config.head_size
        self.self_attention = SelfAttention(*attention_sizes)
        self.feed_forward = FeedForward(modality_count, config.width, 2 * config.width)
        if config.uses_cross_attention:
            self.cross_attention = CrossAttention(*attention_sizes)
        self.residual = PreNormResidual()

    def forward(
        self,
        inputs: Tensor,
        context: Tensor,
        tokens: Sequence[TokenBatch] = (),
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Return ``(batch, steps, modalities * width)``.

        ``inputs`` is ``(batch, steps, channels, columns)``, ``context`` is ``(batch, steps,
        features)``, and ``tokens`` has an item for each vocabulary. ``attention_mask`` is ``(batch,
        queries, keys)``, True where attention is allowed. It defaults to the sliding window, which
        also excludes padding, since that follows the real steps.
        """
        if attention_mask is None:
            window = self.config.attention_window
            attention_mask = make_causal_mask(inputs.shape[1], window, inputs.device)
        x = self._embed_inputs(inputs, context, tokens)
        x = self.residual(x, partial(self.self_attention, attention_mask=attention_mask))
        x = self.residual(x, self.feed_forward)
        if self.config.uses_cross_attention:
            x = self.residual(x, partial(self.cross_attention, attention_mask=attention_mask))
        return F.layer_norm(x, x.shape[-1:]).movedim(0, 2).flatten(2)

    def encode_batch(self, data: Sequences, batch: Batch) -> Tensor:
        inputs = batch.gather(data.inputs)
        context = batch.gather(data.context)
        if self.training:
            self._mask_inputs_in_place(inputs, context)
        attention_mask = None
        if batch.step_order is not None:
            is_in_window = batch.step_order.relative_position < self.config.attention_window
            attention_mask = is_in_window & batch.step_order.causal_mask
        return self(inputs, context, batch.tokens, attention_mask)

    def _embed_inputs(
        self, inputs: Tensor, context: Tensor, tokens: Sequence[TokenBatch]
    ) -> Tensor:
        """Return ``(modalities, batch, steps, width)``: projected inputs, tokens and context."""
        modality_inputs = inputs.split(self.config.modality_sizes, dim=-1)
        modalities = [
            projection(values.flatten(2))
            for projection, values in zip(self.input_projections, modality_inputs, strict=True)
        ]
        for index, embedding, token_batch in zip(
            self.config.vocabulary_modality_indices, self.token_embeddings, tokens, strict=True
        ):
            modalities[index] = modalities[index] + embedding(token_batch)
        x = torch.stack(modalities)
        return x + self.context_projection(context).unflatten(-1, (len(x), -1)).movedim(2, 0)

    def _mask_inputs_in_place(self, inputs: Tensor, context: Tensor) -> None:
        """Zero random variables and static covariates, each at all steps of a segment."""
        # A masked variable has to be forecast from the other variables.
        keep_mask = self.draw_uniform(inputs[:, :1, :1]).ge_(_MASK_PROBABILITY)
        inputs *= keep_mask[..., self.column_group_indices]
        # Otherwise a covariate that is never missing in training would be an outlier when it is.
        static = context[..., context.shape[-1] - 2 * self.config.static_count :]
        static_keep_mask = self.draw_uniform(static[:, :1, ::2]).ge_(_STATIC_MASK_PROBABILITY)
        static *= static_keep_mask.repeat(1, 1, 2)  # the values, then their flags


class PreNormResidual(nn.Module):
    """``x + sublayer(LayerNorm(x))``. A gain and a shift are redundant before a linear layer."""

    def forward(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        return x + sublayer(F.layer_norm(x, x.shape[-1:]))


class CausalTask(PretrainingTask):
    """The pre-training loss: that of the heads at every step, plus the decoder's at one step."""

    training_options = TrainingOptions(limit_padding=True, subsample_loss=True, use_threads=True)

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.decoder = Decoder(config, PreNormResidual)
        # The decoder predicts a correction to the heads' forecast, which starts at zero.
        nn.init.zeros_(self.decoder.output_projection.weight)
        nn.init.zeros_(self.decoder.output_projection.bias)
        self.heads = PretrainingHeads(config)

    def forward(self, encoder: CausalEncoder, data: Sequences, batch: Batch) -> Tensor:
        if not batch.use_decoder:
            return self.heads(encoder.encode_batch(data, batch), data, batch)
        # The anchor is the last step that the decoder may read. In training it is random.
        anchor_positions = (batch.lengths - 1 - self.config.decoder_target_offset).clamp(min=0)
        if self.training:
            fractions = self.draw_uniform(anchor_positions.float())
            anchor_positions = (fractions * (anchor_positions + 1)).long()
        encoded = encoder.encode_batch(data, batch)
        targets = gather_decoder_targets(data, batch, anchor_positions)
        predictions = self.decode(targets, encoded, anchor_positions)
        decoder_loss = compute_masked_mse(predictions, targets, make_observed_mask(targets))
        return _DECODER_LOSS_WEIGHT * decoder_loss + self.heads(encoded, data, batch)

    def decode(self, targets: Tensor, encoded: Tensor, anchor_positions: Tensor) -> Tensor:
        lags = torch.arange(_DECODER_WINDOW, device=encoded.device)
        positions = anchor_positions[:, None] - lags
        latest = gather_steps(encoded, positions.clamp(min=0))  # the anchor comes first
        forecast = self.heads.predict_values(latest[:, 0])[:, :DECODED_STEP_COUNT]
        return forecast + self.decoder(targets, latest, positions >= 0)

    def predict_token_probabilities(
        self, encoded: Tensor, token_ids: Sequence[NDArray[np.integer]]
    ) -> list[Tensor]:
        return self.heads.predict_token_probabilities(encoded, token_ids)

    def get_auxiliary_loss(self) -> PretrainingHeads:
        return self.heads
