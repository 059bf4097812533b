"""A fitted network embeds a preprocessed cohort, chunk by chunk."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from sklearn_caat._features import PreprocessedCohort
from sklearn_caat._networks import CAAT, Sequences, copy_to_device
from sklearn_caat._ragged import compute_offsets
from sklearn_caat._records import DenseSequences, PrefixEnds, SharedPrefixSequences
from sklearn_caat._training import map_chunks, split_prefix_chunks


@dataclass(frozen=True)
class _ChunkLayout:
    """The rows of a chunk's embeddings: its records' steps, then each prefix's last step."""

    lengths: NDArray[np.integer]  # steps per record
    times: NDArray[np.floating]  # per row
    prefix_ends: PrefixEnds


def compute_embeddings(
    network: CAAT,
    preprocessed: PreprocessedCohort,
    feature_names: NDArray[np.object_],
    device: torch.device,
    batch_size: int,
) -> DenseSequences:
    """Embed every step. Samples that are prefixes of one record share their common rows."""
    network = copy_to_device(network, device)
    prefix_chunks, sample_order = split_prefix_chunks(preprocessed)

    def embed_chunk(chunk: Sequences) -> tuple[NDArray[np.float32], _ChunkLayout]:
        layout = _ChunkLayout(chunk.lengths, chunk.time, chunk.prefix_ends)
        return network.embed(chunk, batch_size), layout

    buffer = bytearray()  # grows in place; concatenating a list would hold all embeddings twice
    layouts = []
    for chunk_values, layout in map_chunks(embed_chunk, preprocessed, device, prefix_chunks):
        buffer += chunk_values.data
        layouts.append(layout)
    values = np.frombuffer(buffer, np.float32).reshape(-1, len(feature_names))
    times = np.concatenate([layout.times for layout in layouts])
    if prefix_chunks:
        return _make_prefix_sequences(layouts, times, values, feature_names).take(
            np.asarray(sample_order)
        )
    lengths = np.concatenate([layout.lengths for layout in layouts])
    return DenseSequences.from_lengths(lengths, times, values, feature_names)


def _make_prefix_sequences(
    layouts: list[_ChunkLayout],
    times: NDArray[np.float64],
    values: NDArray[np.float32],
    feature_names: NDArray[np.object_],
) -> SharedPrefixSequences:
    """Locate each prefix's rows in the concatenated chunks; see `_features._prefixes`."""
    start_chunks = []
    last_row_chunks = []
    chunk_offset = 0
    for layout in layouts:
        ends = layout.prefix_ends
        last_rows = chunk_offset + layout.lengths.sum() + np.arange(len(ends))
        record_starts = chunk_offset + compute_offsets(layout.lengths)[ends.record_index]
        start_chunks.append(np.where(ends.shared_step_count > 0, record_starts, last_rows))
        last_row_chunks.append(last_rows)
        chunk_offset = int(last_rows[-1]) + 1
    starts = np.concatenate(start_chunks)
    shared_counts = np.concatenate([layout.prefix_ends.shared_step_count for layout in layouts])
    stops = starts + shared_counts + 1
    last_rows = np.concatenate(last_row_chunks)
    return SharedPrefixSequences(starts, stops, times, values, feature_names, last_rows)
