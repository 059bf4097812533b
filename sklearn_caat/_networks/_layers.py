"""Transformer layers that the networks share. Equation numbers are those of the CAAT-EHR paper.

Activations are ``(modalities, batch, steps, width)``. Each modality has separate weights, and one
batched matrix product applies them all. An ``attention_mask`` is boolean, has the shape
``(batch or 1, queries or 1, keys)``, and is True where a query may attend to a key.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

type Sublayer = Callable[[Tensor], Tensor]

_MAX_JOINT_ATTENTION_LENGTH = 96  # modalities times steps


def encode_positions(positions: Tensor, width: int, base: float = 10_000.0) -> Tensor:
    """Return the ``(..., width)`` sinusoidal encoding of Vaswani et al., sines at even indices."""
    channel = torch.arange(width, dtype=torch.float32, device=positions.device)
    angle = positions[..., None] * base ** (-(channel - channel % 2) / width)
    return torch.where(channel % 2 == 0, angle.sin(), angle.cos())


def make_causal_mask(step_count: int, window: int, device: torch.device) -> Tensor:
    """Return the ``(1, steps, steps)`` mask of each step and the ``window - 1`` before it."""
    positions = torch.arange(step_count, device=device)
    distance = positions[:, None] - positions
    return ((distance >= 0) & (distance < window))[None]


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, head_count: int
) -> Tensor:
    """Apply scaled dot-product attention (equation 1) in each head, and concatenate the heads.

    ``query`` and the result are ``(modalities, batch, queries, heads * head size)``. ``key`` and
    ``value`` are ``(modalities, batch, keys, heads * head size)``.
    """
    if query.dtype != torch.float32:
        # In bfloat16, a GPU may select cuDNN's kernel, which plans again for each shape and has
        # returned NaN. Float32 selects the efficient kernel without setting a process-wide flag.
        with torch.autocast(query.device.type, enabled=False):
            return compute_attention(
                query.float(), key.float(), value.float(), attention_mask, head_count
            )
    modality_count, batch_size = query.shape[:2]
    if len(attention_mask) != 1:
        attention_mask = attention_mask.repeat(modality_count, 1, 1)
    heads = F.scaled_dot_product_attention(
        _split_heads(query, head_count),
        _split_heads(key, head_count),
        _split_heads(value, head_count),
        attn_mask=attention_mask[:, None],
    )
    return heads.transpose(1, 2).flatten(2).unflatten(0, (modality_count, batch_size))


def _split_heads(x: Tensor, head_count: int) -> Tensor:
    """Reshape activations to ``(modalities * batch, heads, steps, head size)``."""
    return x.flatten(0, 1).unflatten(-1, (head_count, -1)).transpose(1, 2)


class GroupedLinear(nn.Module):
    """A separate linear layer for each modality."""

    def __init__(self, modality_count: int, input_width: int, output_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(modality_count, input_width, output_width))
        nn.init.uniform_(self.weight, -(input_width**-0.5), input_width**-0.5)
        self.bias = nn.Parameter(torch.zeros(modality_count, 1, output_width))

    def forward(self, x: Tensor) -> Tensor:
        # (modalities, batch, steps, input width) -> (modalities, batch, steps, output width)
        return torch.baddbmm(self.bias, x.flatten(1, 2), self.weight).unflatten(1, x.shape[1:3])


class SelfAttention(nn.Module):
    """Multi-head attention of each modality over its steps. The output has the input's shape."""

    def __init__(self, modality_count: int, width: int, head_count: int, head_size: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv_projection = GroupedLinear(modality_count, width, 3 * head_count * head_size)
        self.output_projection = GroupedLinear(modality_count, head_count * head_size, width)

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        query, key, value = self.qkv_projection(x).chunk(3, dim=-1)  # equation 3
        heads = compute_attention(query, key, value, attention_mask, self.head_count)  # equation 1
        return self.output_projection(heads)  # equation 2


class CrossAttention(SelfAttention):
    """Multi-head attention of each modality over each other one, summed over those others.

    A modality's queries, keys and values are projected once, and serve all of its pairs.
    """

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        modality_count, _, step_count, _ = x.shape
        projected = self.qkv_projection(x)
        is_short = modality_count * step_count <= _MAX_JOINT_ATTENTION_LENGTH
        if self.head_count == 1 and modality_count > 2 and is_short:
            return self.output_projection(_attend_jointly(projected, attention_mask))
        return self.output_projection(_attend_pairwise(projected, attention_mask, self.head_count))


def _attend_pairwise(projected: Tensor, attention_mask: Tensor, head_count: int) -> Tensor:
    """Sum the attention of each modality ``i`` over modality ``i - shift``, for every shift."""
    query, key_value = projected.tensor_split([projected.shape[-1] // 3], dim=-1)
    outputs = []
    for shift in range(1, len(projected)):
        key, value = key_value.roll(shift, 0).chunk(2, dim=-1)
        outputs.append(compute_attention(query, key, value, attention_mask, head_count))
    return sum(outputs[1:], outputs[0])


def _attend_jointly(projected: Tensor, attention_mask: Tensor) -> Tensor:
    """Compute `_attend_pairwise` for one head in one product: twice as fast on short records."""
    modality_count, batch_size, step_count, _ = projected.shape
    # Each is (batch, modalities * steps, head size).
    query, key, value = projected.transpose(0, 1).flatten(1, 2).chunk(3, dim=-1)
    # Scores are (batch, keys, queries), since a softmax is slow along a short last axis.
    additive_mask = query.new_zeros(attention_mask.shape).masked_fill_(~attention_mask, -torch.inf)
    additive_mask = additive_mask.mT.repeat(1, modality_count, modality_count)
    scores = torch.baddbmm(additive_mask, key, query.mT, alpha=query.shape[-1] ** -0.5)
    is_other_modality = query.new_ones(modality_count, modality_count).fill_diagonal_(0)
    is_other_modality = is_other_modality.repeat_interleave(step_count, dim=1)[:, None]
    weights = scores.unflatten(1, (modality_count, step_count)).softmax(dim=2) * is_other_modality
    output = weights.flatten(1, 2).mT @ value
    return output.view(batch_size, modality_count, step_count, -1).transpose(0, 1)


class FeedForward(nn.Module):
    """Two linear layers with a ReLU between them. The output has the input's shape."""

    def __init__(self, modality_count: int, width: int, hidden_width: int) -> None:
        super().__init__()
        self.up_projection = GroupedLinear(modality_count, width, hidden_width)
        self.down_projection = GroupedLinear(modality_count, hidden_width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_projection(self.up_projection(x).relu())


def build_mlp(widths: list[int]) -> nn.Sequential:
    """Stack linear layers with GELU between them, since units of a narrow ReLU layer can die."""
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width), nn.GELU()]
    return nn.Sequential(*layers[:-1])
