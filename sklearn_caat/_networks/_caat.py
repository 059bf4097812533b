"""The stored CAAT network: an encoder with its pre-training task, and inference with both.

The layers and losses are in `_paper` for the published recipe, and in `_causal` for the default.
"""

from collections.abc import Sequence
from itertools import chain
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sklearn_caat._networks._batches import gather_steps
from sklearn_caat._networks._causal import CausalEncoder, CausalTask
from sklearn_caat._networks._config import EncoderConfig
from sklearn_caat._networks._interfaces import Encoder, PretrainingTask, TrainableNetwork
from sklearn_caat._networks._modules import StoredModule
from sklearn_caat._networks._paper import DECODED_STEP_COUNT, PaperEncoder, PaperTask
from sklearn_caat._networks._prefix_batches import iter_prefix_batches
from sklearn_caat._networks._sequences import Batch, Sequences
from sklearn_caat._networks._tokens import TokenEmbedding, TokenHead
from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import compute_offsets


def build_encoder(config: EncoderConfig) -> Encoder:
    """Return a newly initialised encoder for the recipe of ``config``."""
    return PaperEncoder(config) if config.paper else CausalEncoder(config)


@register_storable("caat")
class CAAT(StoredModule, TrainableNetwork):
    """An encoder and its pre-training task. Calling it returns the loss of a batch."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config=config)
        self.config = config
        self.encoder = build_encoder(config)
        self.task: PretrainingTask = PaperTask(config) if config.paper else CausalTask(config)
        self.training_options = self.task.training_options
        self.overlap = config.receptive_field

    def forward(self, data: Sequences, batch: Batch) -> Tensor:
        return self.task(self.encoder, data, batch)

    def get_token_embedding(self, vocabulary_index: int) -> TokenEmbedding:
        return cast(
            TokenEmbedding, self.get_submodule(f"encoder.token_embeddings.{vocabulary_index}")
        )

    def get_token_head(self, vocabulary_index: int) -> TokenHead:
        return cast(TokenHead, self.get_submodule(f"task.heads.token_heads.{vocabulary_index}"))

    @torch.inference_mode()
    def embed(self, data: Sequences, batch_size: int) -> NDArray[np.float32]:
        """Return ``(steps, config.n_outputs)``: the embedding of each row of ``data``."""
        ends = data.prefix_ends
        segment_length = self.config.segment_length
        record_batches = data.make_batches(batch_size, self.overlap, segment_length=segment_length)
        prefix_batches = iter_prefix_batches(
            data, np.flatnonzero(~ends.ends_on_step), batch_size, self.overlap, segment_length
        )
        discard_row = len(data.inputs)  # receives the outputs of padding and of context
        buffer = data.inputs.new_empty(discard_row + 1, self.config.n_outputs)
        for batch in chain(record_batches, prefix_batches):
            rows = batch.rows.where(batch.valid_mask, discard_row).flatten()
            buffer.index_copy_(0, rows, self.encoder.encode_batch(data, batch).flatten(0, 1))
        embeddings = buffer[:discard_row].cpu().numpy()

        # A prefix that ends on one of its record's steps reuses that step's embedding.
        prefix_indices = np.flatnonzero(ends.ends_on_step)
        record_rows = compute_offsets(data.lengths)[ends.record_index] + ends.shared_step_count
        prefix_rows = data.record_step_count + prefix_indices
        embeddings[prefix_rows] = embeddings[record_rows[prefix_indices]]
        return embeddings

    @torch.inference_mode()
    def forecast(
        self, data: Sequences, batch_size: int, token_ids: Sequence[NDArray[np.integer]]
    ) -> NDArray[np.float32]:
        """Predict the two steps after each record, as ``(records, 2, columns + tokens)``.

        ``token_ids`` lists, for each vocabulary, the tokens whose probability to predict.
        """
        column_count = self.config.column_count
        output_count = column_count + sum(map(len, token_ids))
        forecasts = data.inputs.new_zeros(len(data.lengths), DECODED_STEP_COUNT, output_count)
        for batch in data.make_batches(batch_size, None, segment_length=self.config.segment_length):
            encoded = self.encoder.encode_batch(data, batch)
            last_positions = batch.lengths - 1
            # Autoregressive decoding: each pass fixes one more step, which the next pass reads.
            values = forecasts.new_zeros(len(encoded), DECODED_STEP_COUNT, column_count)
            for _ in range(DECODED_STEP_COUNT):
                values = self.task.decode(values, encoded, last_positions)
            last_steps = gather_steps(encoded, last_positions)
            probabilities = self.task.predict_token_probabilities(last_steps, token_ids)
            forecasts[batch.sample_indices] = torch.cat([values, *probabilities], dim=-1)
        return forecasts.cpu().numpy()
