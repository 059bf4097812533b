"""The networks of the BEHRT baseline: a BERT encoder, its pre-training head and its classifier.

Each takes ``steps``, ``(batch, tokens, 3)``, and ``lengths``, ``(batch,)``. The three features are
a token's id, its age bucket and the index of its visit.
"""

from typing import NamedTuple, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sklearn_caat._networks._batches import make_padding_mask
from sklearn_caat._networks._layers import build_mlp, compute_attention, encode_positions
from sklearn_caat._networks._modules import Dropout, StochasticModule, StoredModule
from sklearn_caat._persistence import register_storable

# The ids of the special tokens, which precede those of the vocabulary.
CLS = 0
SEP = 1
MASK = 2
SPECIAL_TOKEN_COUNT = 3
AGE_BUCKET_COUNT = 256

_AGE_ENCODING_BASE = 30.0
_SELECTED_FRACTION = 0.15
# A selected token becomes MASK below the first threshold, and a random token below the second.
_MASK_THRESHOLD = 0.8
_RANDOM_TOKEN_THRESHOLD = 0.9


class EncoderArguments(TypedDict):
    """The arguments of `BEHRTEncoder`."""

    n_tokens: int
    width: int
    n_layers: int
    n_heads: int
    dropout: float


class TransformerLayer(nn.Module):
    """Attention and a feed-forward sublayer, each followed by layer normalisation."""

    def __init__(self, width: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.dropout = Dropout(dropout)
        self.query_projection = nn.Linear(width, width)
        self.key_value_projection = nn.Linear(width, 2 * width)
        self.output_projection = nn.Linear(width, width)
        self.feed_forward = build_mlp([width, 2 * width, width])
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Tensor, context: Tensor, real_mask: Tensor) -> Tensor:
        """Update ``x``, ``(batch, queries, width)``, from ``context``, ``(batch, tokens, width)``.

        ``real_mask`` is ``(batch, tokens)``, and False on the padding of ``context``.
        """
        key, value = self.key_value_projection(context)[None].chunk(2, dim=-1)
        query = self.query_projection(x)[None]
        heads = compute_attention(query, key, value, real_mask[:, None], self.head_count)[0]
        x = self.norms[0](x + self.dropout(self.output_projection(heads)))
        return self.norms[1](x + self.dropout(self.feed_forward(x)))


class BEHRTEncoder(nn.Module):
    """Transformer layers over the sum of token, age, segment and position embeddings."""

    def __init__(
        self, n_tokens: int, width: int, n_layers: int, n_heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.width = width
        self.token_embedding = nn.Embedding(n_tokens, width)
        self.age_embedding = nn.Embedding(AGE_BUCKET_COUNT, width)
        self.segment_embedding = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(
            TransformerLayer(width, n_heads, dropout) for _ in range(n_layers)
        )
        # Tokens keep unit variance: at BERT's scale, the fixed position encoding would dominate.
        nn.init.normal_(self.segment_embedding.weight, std=0.1)
        with torch.no_grad():  # a small cohort cannot learn from scratch that near ages are similar
            age_encoding = encode_positions(
                torch.arange(AGE_BUCKET_COUNT), width, base=_AGE_ENCODING_BASE
            )
            self.age_embedding.weight.copy_(age_encoding)

    def forward(
        self, token_ids: Tensor, steps: Tensor, real_mask: Tensor, output_positions: Tensor
    ) -> Tensor:
        """Return ``(batch, n, width)``: the final states at ``output_positions``, ``(batch, n)``.

        ``token_ids`` replaces the ids in ``steps``. ``real_mask`` is False on padding. Both are
        ``(batch, tokens)``.
        """
        age_buckets = steps[..., 1]
        visit_indices = steps[..., 2]
        positions = encode_positions(torch.arange(steps.shape[1], device=steps.device), self.width)
        x = self.token_embedding(token_ids) + self.age_embedding(age_buckets)
        x = x + self.segment_embedding(visit_indices % 2)
        x = self.dropout(self.norm(x + F.embedding(visit_indices, positions)))
        *early_layers, last_layer = self.layers
        for layer in early_layers:
            x = layer(x, x, real_mask)
        queries = x.gather(1, output_positions[..., None].expand(-1, -1, self.width))
        return last_layer(queries, x, real_mask)


@register_storable("behrt-masked")
class MaskedTokenNetwork(StoredModule, StochasticModule):
    """The encoder with a masked language model head, tied to the token embedding."""

    def __init__(self, **encoder_arguments: Unpack[EncoderArguments]) -> None:
        super().__init__(**encoder_arguments)
        self.encoder = BEHRTEncoder(**encoder_arguments)
        token_count, width = self.encoder.token_embedding.weight.shape
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU())
        self.norm = nn.LayerNorm(width)
        self.bias = nn.Parameter(torch.zeros(token_count))

    def forward(self, steps: Tensor, lengths: Tensor) -> Tensor:
        """Mask some tokens, and return the cross-entropy of each, as a vector."""
        token_ids = steps[..., 0]
        real_mask = make_padding_mask(steps, lengths)
        embedding_table = self.encoder.token_embedding.weight
        generator = self.generator
        if not self.training:  # the same tokens are masked each time, so epochs are comparable
            generator = torch.Generator(steps.device).manual_seed(0)
        masked = mask_tokens(token_ids, real_mask, len(embedding_table), generator)
        states = self.encoder(masked.token_ids, steps, real_mask, masked.positions)
        states = self.norm(self.head(states[masked.valid_mask]))
        logits = F.linear(states / self.encoder.width**0.5, embedding_table, self.bias)
        targets = token_ids.gather(1, masked.positions)[masked.valid_mask]
        return F.cross_entropy(logits, targets, reduction="none")


class MaskedTokens(NamedTuple):
    """The result of `mask_tokens`."""

    token_ids: Tensor  # (batch, tokens), after corruption
    positions: Tensor  # (batch, n): the selected positions, padded to the largest count
    valid_mask: Tensor  # (batch, n): False on that padding


def mask_tokens(
    token_ids: Tensor, real_mask: Tensor, vocabulary_size: int, generator: torch.Generator | None
) -> MaskedTokens:
    """Select 15% of each sample's non-special tokens, and at least one, and corrupt them.

    Of those, 80% become MASK, 10% become a random token and 10% are unchanged.
    """
    draws = token_ids.new_empty((3, *token_ids.shape), dtype=torch.float32)
    selection_draw, corruption_draw, replacement_draw = draws.uniform_(generator=generator)
    is_eligible = real_mask & (token_ids >= SPECIAL_TOKEN_COUNT)
    eligible_counts = is_eligible.sum(dim=1, keepdim=True).float()
    selected_counts = (_SELECTED_FRACTION * eligible_counts).round().clamp(min=1)
    priority = selection_draw.masked_fill(~is_eligible, -1)
    positions = priority.topk(int(selected_counts.max()), dim=1).indices
    is_within_count = torch.arange(positions.shape[1], device=token_ids.device) < selected_counts
    valid_mask = is_eligible.gather(1, positions) & is_within_count
    selected_mask = torch.zeros_like(real_mask).scatter(1, positions, valid_mask)

    random_ids = (
        SPECIAL_TOKEN_COUNT + replacement_draw * (vocabulary_size - SPECIAL_TOKEN_COUNT)
    ).long()
    random_ids = random_ids.clamp(max=vocabulary_size - 1)
    corrupted_ids = torch.where(corruption_draw < _RANDOM_TOKEN_THRESHOLD, random_ids, token_ids)
    corrupted_ids = torch.where(corruption_draw < _MASK_THRESHOLD, MASK, corrupted_ids)
    return MaskedTokens(torch.where(selected_mask, corrupted_ids, token_ids), positions, valid_mask)


@register_storable("behrt")
class BEHRTNetwork(StoredModule):
    """The encoder with a classifier on the final state of CLS."""

    def __init__(self, n_outputs: int, **encoder_arguments: Unpack[EncoderArguments]) -> None:
        super().__init__(n_outputs=n_outputs, **encoder_arguments)
        self.encoder = BEHRTEncoder(**encoder_arguments)
        width = self.encoder.width
        self.head = nn.Sequential(
            nn.Linear(width, width),
            nn.Tanh(),
            Dropout(encoder_arguments["dropout"]),
            nn.Linear(width, n_outputs),
        )

    def forward(self, steps: Tensor, lengths: Tensor) -> Tensor:
        """Return ``(batch, n_outputs)``."""
        cls_positions = torch.zeros_like(lengths)[:, None]
        real_mask = make_padding_mask(steps, lengths)
        return self.head(self.encoder(steps[..., 0], steps, real_mask, cls_positions)[:, 0])
