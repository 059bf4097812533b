"""The network of `CAATEmbedder.from_paper`: its encoder, its decoder and its loss.

Section and equation numbers are those of the CAAT-EHR paper.

    (1)  Attention(Q, K, V) = softmax(Q K' / sqrt(d_k)) V           `compute_attention`
    (2)  MultiHead(Q, K, V) = concat(head_1, ..., head_h) W^O       each ``output_projection``
    (3)  head_j = Attention(Q W_j^Q, K W_j^K, V W_j^V)              each input projection
    (4)  MSE = mean((z - z_hat)^2)                                  `compute_masked_mse`

    steps 1 .. T-2 --> PaperEncoder --> embeddings --> Decoder --> z_hat --> MSE
    steps T-1, T: z ---------------- shifted right -----^                    ^-- z

The paper's h is ``config.head_count``, its d_k and d_v are ``config.head_size``, and its d_m is
``config.modality_widths[m]``. Activations are ``(modalities, batch, steps, width)``, in which each
modality is padded with zeros to the largest d_m. ``context`` holds the static covariates.

Beyond the paper, the decoder starts from a learned vector, is teacher-forced with a mask of the
observed values, and has a feed-forward sublayer. Equation 4 averages over observed values only.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sklearn_caat._networks._batches import gather_steps
from sklearn_caat._networks._config import EncoderConfig
from sklearn_caat._networks._interfaces import Encoder, PretrainingTask, TrainingOptions
from sklearn_caat._networks._layers import (
    CrossAttention,
    FeedForward,
    GroupedLinear,
    SelfAttention,
    Sublayer,
    compute_attention,
    encode_positions,
    make_causal_mask,
)
from sklearn_caat._networks._modules import Dropout
from sklearn_caat._networks._sequences import Batch, Sequences

DECODED_STEP_COUNT = 2
_ENCODER_DROPOUT = 0.1
_LAYER_NORM_EPSILON = 1e-5


class PaperEncoder(Encoder):
    """Section 2.2.1. Attention is bidirectional, so a step's embedding depends on later steps."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.modality_widths
        attention_sizes = len(widths), max(widths), config.head_count, config.head_size
        self.self_attention = SelfAttention(*attention_sizes)
        self.feed_forward = FeedForward(len(widths), max(widths), 2 * config.width)
        if config.uses_cross_attention:
            self.cross_attention = CrossAttention(*attention_sizes)
        self.self_attention_residual = PostNormResidual(widths, _ENCODER_DROPOUT)
        self.feed_forward_residual = PostNormResidual(widths, _ENCODER_DROPOUT)
        if config.uses_cross_attention:
            self.cross_attention_residual = PostNormResidual(widths, _ENCODER_DROPOUT)

    def forward(self, inputs: Tensor, context: Tensor, lengths: Tensor) -> Tensor:
        """Return ``(batch, steps, sum of d_m)``, attending to the first ``lengths`` steps only.

        ``inputs`` is ``(batch, steps, 1, columns)``, ``context`` is ``(batch, steps, features)``
        and ``lengths`` is ``(batch,)``.
        """
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        mask = positions < lengths[:, None, None]  # (batch, 1, keys), False on padding

        # M_m plus the positional encoding.
        x = self._add_positional_encoding(inputs, context, positions)
        # M_m^SA: equations 1 to 3 with Q = K = V = M_m, then the feed-forward sublayer.
        x = self.self_attention_residual(x, partial(self.self_attention, attention_mask=mask))
        x = self.feed_forward_residual(x, self.feed_forward)
        # M_i^CA: equations 1 to 3 with Q = M_i^SA and K = V = M_j^SA, summed over j != i.
        if self.config.uses_cross_attention:
            x = self.cross_attention_residual(x, partial(self.cross_attention, attention_mask=mask))
        # The embedding: M_1^CA, M_2^CA, ... concatenated without their padding features.
        modalities = zip(x, self.config.modality_widths, strict=True)
        return torch.cat([modality[..., :width] for modality, width in modalities], dim=-1)

    def encode_batch(self, data: Sequences, batch: Batch) -> Tensor:
        return self(batch.gather(data.inputs), batch.gather(data.context), batch.lengths)

    def _add_positional_encoding(
        self, inputs: Tensor, context: Tensor, positions: Tensor
    ) -> Tensor:
        """Split ``inputs`` by modality, and add the encoding without projecting the features."""
        widths = self.config.modality_widths
        modality_inputs = inputs.split(self.config.modality_sizes, dim=-1)
        modalities = []
        for modality_input, width in zip(modality_inputs, widths, strict=True):
            x = torch.cat([modality_input.flatten(2), context], dim=-1)
            x = F.pad(x, (0, width - x.shape[-1])) + encode_positions(positions, width)
            modalities.append(F.pad(x, (0, max(widths) - width)))
        return torch.stack(modalities)


class PostNormResidual(nn.Module):
    """``LayerNorm(x + Dropout(sublayer(x)))``, over the first ``widths[m]`` features of modality m.

    The other features are padding. They are excluded from the statistics, and returned as zeros.
    """

    feature_mask: Tensor  # (modalities, 1, 1, width), 0 on padding

    def __init__(self, widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        feature_mask = (torch.arange(max(widths)) < torch.tensor(widths)[:, None])[:, None, None]
        self.register_buffer("feature_mask", feature_mask.float(), persistent=False)
        self.gain = nn.Parameter(torch.ones(feature_mask.shape))
        self.shift = nn.Parameter(torch.zeros(feature_mask.shape))

    def forward(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        x = x + self.dropout(sublayer(x))
        mean_weights = self.feature_mask / self.feature_mask.sum(-1, keepdim=True)
        x = x - (x * mean_weights).sum(-1, keepdim=True)
        variance = (x * x * mean_weights).sum(-1, keepdim=True)
        x = x * torch.rsqrt(variance + _LAYER_NORM_EPSILON)
        return torch.addcmul(self.shift * self.feature_mask, x, self.gain * self.feature_mask)


class Decoder(nn.Module):
    """Section 2.2.2. Predicts two steps, each from the steps before it and from the embeddings.

    ``make_residual`` builds the connection around each sublayer. The activations are those of a
    single modality.
    """

    def __init__(self, config: EncoderConfig, make_residual: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.input_projection = nn.Linear(2 * config.column_count, config.width)
        self.self_attention = SelfAttention(1, config.width, config.head_count, config.head_size)
        self.cross_attention = EncoderDecoderAttention(config)
        self.feed_forward = FeedForward(1, config.width, 2 * config.width)
        self.self_attention_residual = make_residual()
        self.cross_attention_residual = make_residual()
        self.feed_forward_residual = make_residual()
        self.output_projection = nn.Linear(config.width, config.column_count)

    def forward(self, targets: Tensor, encoded: Tensor, encoded_mask: Tensor) -> Tensor:
        """Return z_hat, ``(batch, 2, columns)``.

        ``targets`` is z, with the same shape and NaN for missing values. ``encoded`` is ``(batch,
        steps, features)``. ``encoded_mask`` is ``(batch, steps)``, True where it may be read.
        """
        filled = targets.masked_fill(targets.isnan(), 0)
        features = torch.cat([filled, make_observed_mask(targets)], dim=-1)
        # Shift right: the first position holds no target, so neither step can read itself.
        x = self.input_projection(F.pad(features[:, :-1], (0, 0, 1, 0)))
        _, step_count, width = x.shape
        x = (x + encode_positions(torch.arange(step_count, device=x.device), width))[None]

        # Masked self-attention: equations 1 to 3 over the earlier decoder positions.
        mask = make_causal_mask(step_count, window=step_count, device=x.device)
        x = self.self_attention_residual(x, partial(self.self_attention, attention_mask=mask))
        # Cross-attention: Q from the decoder, K and V from the embeddings.
        attend = partial(self.cross_attention, encoded=encoded, encoded_mask=encoded_mask)
        x = self.cross_attention_residual(x, attend)
        x = self.feed_forward_residual(x, self.feed_forward)
        return self.output_projection(x[0])


class EncoderDecoderAttention(nn.Module):
    """Multi-head attention of the decoder's positions over the embeddings."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.head_count = config.head_count
        heads_width = config.head_count * config.head_size
        self.query_projection = GroupedLinear(1, config.width, heads_width)
        self.output_projection = GroupedLinear(1, heads_width, config.width)
        self.key_value_projection = GroupedLinear(1, config.n_outputs, 2 * heads_width)

    def forward(self, x: Tensor, encoded: Tensor, encoded_mask: Tensor) -> Tensor:
        # x and the result: (1, batch, 2, width); the others as in `Decoder.forward`
        key, value = self.key_value_projection(encoded[None]).chunk(2, dim=-1)  # equation 3
        query = self.query_projection(x)
        heads = compute_attention(query, key, value, encoded_mask[:, None], self.head_count)
        return self.output_projection(heads)  # equation 2


class PaperTask(PretrainingTask):
    """The pre-training loss: predict the last two steps of each record from the others."""

    training_options = TrainingOptions(limit_padding=False, subsample_loss=False, use_threads=False)

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.decoder = Decoder(config, partial(PostNormResidual, [config.width], dropout=0.0))

    def forward(self, encoder: PaperEncoder, data: Sequences, batch: Batch) -> Tensor:
        # The anchor is the last step that the encoder and the decoder may read.
        anchor_positions = (batch.lengths - 1 - self.config.decoder_target_offset).clamp(min=0)
        inputs = batch.gather(data.inputs)
        encoded = encoder(inputs, batch.gather(data.context), anchor_positions + 1)
        targets = gather_decoder_targets(data, batch, anchor_positions)
        predictions = self.decode(targets, encoded, anchor_positions)
        return compute_masked_mse(predictions, targets, make_observed_mask(targets))  # equation 4

    def decode(self, targets: Tensor, encoded: Tensor, anchor_positions: Tensor) -> Tensor:
        positions = torch.arange(encoded.shape[1], device=encoded.device)
        return self.decoder(targets, encoded, positions <= anchor_positions[:, None])


def gather_decoder_targets(data: Sequences, batch: Batch, anchor_positions: Tensor) -> Tensor:
    """Return z, ``(batch, 2, columns)``: the first two targets of each anchor step."""
    return data.targets[gather_steps(batch.rows, anchor_positions), :DECODED_STEP_COUNT]


def compute_masked_mse(predictions: Tensor, targets: Tensor, observed_mask: Tensor) -> Tensor:
    """Equation 4, averaged where ``observed_mask`` is 1. It must be 0 where a target is NaN."""
    errors = F.mse_loss(predictions, targets.nan_to_num(), reduction="none")
    return errors.flatten().dot(observed_mask.flatten()) / observed_mask.sum().clamp(min=1e-6)


def make_observed_mask(targets: Tensor) -> Tensor:
    """Return 0 where ``targets`` is NaN and 1 elsewhere, in its dtype."""
    return targets.isnan().logical_not_().to(targets.dtype)
