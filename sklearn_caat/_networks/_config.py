"""The stored configuration of a CAAT network."""

from dataclasses import dataclass, field

from sklearn_caat._persistence import register_storable

DEFAULT_SEGMENT_LENGTH = 256
_MIN_NORMALIZED_WIDTH = 3  # layer normalisation of fewer features discards nearly all information


@register_storable("config")
@dataclass
class EncoderConfig:
    """The sizes and constants that, with its weights, determine a network's output."""

    modality_sizes: list[int]  # the column count of each modality
    column_group_indices: list[int]  # for each column, the first column of the same variable
    channel_count: int  # input features per column
    context_size: int  # input features that all modalities receive: time and static covariates
    static_count: int  # the context ends with this many values, then as many "is observed" flags
    horizon_count: int  # forecast targets per column; the first two are the next two steps
    width: int
    cross_attention: bool
    objective: str  # "forecast" or "reconstruct"
    paper: bool  # selects the network of `_paper`, and otherwise that of `_causal`

    # Used by the causal network only.
    vocabulary_sizes: list[int] = field(default_factory=list)
    vocabulary_modality_indices: list[int] = field(default_factory=list)
    reconstructed_channel_indices: list[int] = field(default_factory=list)
    reconstructed_context_indices: list[int] = field(default_factory=list)  # static values last
    reconstruction_weight: float = 0.0
    attention_window: int = 32  # steps that one layer attends to, including the current one
    token_embedding_scale: float = 8.0  # brings token embeddings to the size of the other inputs
    decayed_sum_scale: float = 1.5  # a decayed sum has about two thirds of the full sum's norm

    # Longer records are split into overlapping segments, so that cost is linear in their length.
    # A `PredictionNetwork` pools the last segment only.
    segment_length: int = DEFAULT_SEGMENT_LENGTH
    # Scales the inputs of a `PredictionNetwork`'s head, so that it learns slower than the encoder.
    head_input_scale: float = 0.3

    @property
    def column_count(self) -> int:
        return sum(self.modality_sizes)

    @property
    def modality_widths(self) -> list[int]:
        """The width of each modality's activations."""
        if not self.paper:
            return [self.width] * len(self.modality_sizes)
        input_widths = [size + self.context_size for size in self.modality_sizes]
        return [max(width, _MIN_NORMALIZED_WIDTH) for width in input_widths]

    @property
    def n_outputs(self) -> int:
        """The width of the embedding."""
        return sum(self.modality_widths)

    @property
    def head_count(self) -> int:
        return 2 if self.paper else 1  # on a dozen steps, a second head costs more than it gains

    @property
    def head_size(self) -> int:
        return self.width // (2 * self.head_count)

    @property
    def uses_cross_attention(self) -> bool:
        return self.cross_attention and len(self.modality_sizes) > 1

    @property
    def receptive_field(self) -> int:
        """The number of earlier steps that reach a step through two causal attention layers."""
        return 2 * (self.attention_window - 1)

    @property
    def decoder_target_offset(self) -> int:
        """The number of final steps that serve only as the decoder's targets."""
        return 2 if self.objective == "forecast" else 0
