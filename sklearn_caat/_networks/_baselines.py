"""The recurrent networks: those of the LSTM and TA-RNN heads, of OvO and of the autoencoder.

Each takes ``steps``, ``(batch, steps, features)``, and ``lengths``, ``(batch,)``, none of which is
zero. Recurrence runs forward only, so padding cannot affect a result.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from sklearn_caat._networks._batches import gather_steps, make_padding_mask
from sklearn_caat._networks._layers import build_mlp, encode_positions
from sklearn_caat._networks._modules import Dropout, StoredModule
from sklearn_caat._persistence import register_storable


class RecurrentStack(nn.Module):
    """LSTM or GRU layers, each followed by dropout. ``widths`` starts with the input's."""

    def __init__(self, widths: list[int], dropout: float = 0.0, cell: str = "lstm") -> None:
        super().__init__()
        layer_class = nn.LSTM if cell == "lstm" else nn.GRU
        self.layers = nn.ModuleList(
            layer_class(input_width, output_width, batch_first=True)
            for input_width, output_width in pairwise(widths)
        )
        self.dropout = Dropout(dropout)
        for layer, width in zip(self.layers, widths[1:], strict=True):
            # A bias of 1 on the LSTM's forget gate, or the GRU's update gate, preserves the state.
            nn.init.ones_(layer.get_parameter("bias_hh_l0")[width : 2 * width])

    def forward(self, steps: Tensor) -> Tensor:
        # (batch, steps, widths[0]) -> (batch, steps, widths[-1])
        for layer in self.layers:
            states, _ = layer(steps)
            steps = drop_features(states, self.dropout)
        return steps


def drop_features(steps: Tensor, dropout: Dropout) -> Tensor:
    """Apply one dropout mask to all steps, since a value dropped at one is repeated at the next."""
    return steps * dropout(torch.ones_like(steps[:, :1]))


@register_storable("lstm")
class LSTMNetwork(StoredModule):
    """LSTM layers, then an MLP with the layer widths ``dense`` on the last step's state."""

    def __init__(self, widths: list[int], dense: list[int], dropout: float) -> None:
        super().__init__(widths=widths, dense=dense, dropout=dropout)
        self.dropout = Dropout(dropout)
        self.recurrent = RecurrentStack(widths, dropout)
        self.head = build_mlp([widths[-1], *dense])

    def forward(self, steps: Tensor, lengths: Tensor) -> Tensor:
        """Return ``(batch, dense[-1])``."""
        states = self.recurrent(drop_features(steps, self.dropout))
        return self.head(gather_steps(states, lengths - 1))


@register_storable("ta-rnn")
class TARNNNetwork(StoredModule):
    """A time-aware RNN with attention over visits and over features.

    A step's last feature is the time since the previous step. ``base`` is that of its encoding.
    """

    def __init__(
        self, widths: list[int], dense: list[int], dropout: float, cell: str, base: float
    ) -> None:
        super().__init__(widths=widths, dense=dense, dropout=dropout, cell=cell, base=base)
        self.width = widths[1]
        self.base = base
        self.dropout = Dropout(dropout)
        self.embed = nn.Linear(widths[0], self.width)
        self.recurrent = RecurrentStack(widths[1:], dropout, cell)
        self.visit_score = nn.Linear(widths[-1], 1)
        self.feature_score = nn.Linear(widths[-1], self.width)
        self.head = build_mlp([self.width, *dense])
        with torch.no_grad():  # `forward` multiplies by this factor, which would saturate the gates
            for parameter in self.embed.parameters():
                parameter.div_(self.width**0.5)

    def forward(self, steps: Tensor, lengths: Tensor) -> Tensor:
        """Return ``(batch, dense[-1])``."""
        embedded = self.embed(drop_features(steps[..., :-1], self.dropout))
        time_encoding = encode_positions(steps[..., -1], self.width, self.base)
        visits = self.width**0.5 * embedded + time_encoding
        states = self.recurrent(visits)
        is_padding = ~make_padding_mask(steps, lengths)[..., None]
        visit_weights = self.visit_score(states).masked_fill(is_padding, -torch.inf).softmax(dim=1)
        feature_weights = self.feature_score(states).tanh().softmax(dim=-1)
        context = (visit_weights * feature_weights * visits).sum(dim=1)
        # Feature weights average 1 / width. Undoing that only rescales the head's first layer.
        return self.head(context * self.width)


@register_storable("ovo")
class OvONetwork(StoredModule):
    """An LSTM for each modality, then one-versus-others attention.

    ``modalities`` lists the feature count of each, in the order in which a step concatenates them.
    """

    def __init__(
        self, modalities: list[int], width: int, n_heads: int, n_outputs: int, dropout: float
    ) -> None:
        super().__init__(
            modalities=modalities,
            width=width,
            n_heads=n_heads,
            n_outputs=n_outputs,
            dropout=dropout,
        )
        self.modality_sizes = modalities
        self.head_count = n_heads
        self.encoders = nn.ModuleList(
            LSTMNetwork([size, width], [width], dropout) for size in modalities
        )
        head_size = width // n_heads
        self.bilinear = nn.Parameter(torch.empty(head_size, head_size))
        nn.init.uniform_(self.bilinear, -0.1, 0.1)
        self.head = nn.Linear(len(modalities) * width, n_outputs)

    def forward(self, steps: Tensor, lengths: Tensor) -> Tensor:
        """Return ``(batch, n_outputs)``."""
        modality_steps = zip(self.encoders, steps.split(self.modality_sizes, dim=-1), strict=True)
        states = torch.stack([encoder(part, lengths) for encoder, part in modality_steps], dim=1)
        states = states.unflatten(-1, (self.head_count, -1))  # (batch, modalities, heads, size)
        other_count = len(self.modality_sizes) - 1
        others = (states.sum(dim=1, keepdim=True) - states) / other_count if other_count else states
        attention_weights = (others @ self.bilinear @ states.mT).softmax(dim=-1)
        return self.head((attention_weights @ states).flatten(1))


@register_storable("lstm-autoencoder")
class AutoencoderNetwork(StoredModule):
    """An LSTM encoder, from whose last state an LSTM decoder reconstructs the whole sequence."""

    def __init__(self, n_features: int, width: int) -> None:
        super().__init__(n_features=n_features, width=width)
        self.encoder = RecurrentStack([n_features, width])
        self.decoder = RecurrentStack([width, width])
        self.output_projection = nn.Linear(width, n_features)

    def forward(self, steps: Tensor, lengths: Tensor) -> Tensor:
        """Return the mean squared error of each step that is not padding, as a vector."""
        latent = gather_steps(self.encoder(steps), lengths - 1)
        states = self.decoder(latent[:, None].expand(-1, steps.shape[1], -1))
        errors = (self.output_projection(states) - steps).square().mean(dim=-1)
        return errors[make_padding_mask(steps, lengths)]
