"""Batches that encode the last steps of many prefixes of a record in one pass.

`sklearn_caat._features._prefixes` describes how prefixes share a record's steps. Here, a segment
holds shared steps once, followed by the last step of each of its prefixes. For prefixes ``a`` and
``b``, which share one step and three steps:

    index in the segment      0     1     2     3     4
    step                      r0    r1    r2    a     b
    position in time          0     1     2     1     3
    a attends to              x                 x
    b attends to              x     x     x           x
    valid_mask                                  x     x
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from sklearn_caat._networks._batches import make_padded_rows, split_into_batches
from sklearn_caat._networks._sequences import (
    MAX_BATCH_STEPS,
    MIN_BATCH_STEPS,
    Batch,
    Sequences,
    StepOrder,
)
from sklearn_caat._networks._token_batches import SegmentedTokens
from sklearn_caat._ragged import compute_offsets

_MAX_PREFIXES_PER_SEGMENT = 64


@dataclass
class _PrefixSegments:
    """Segments of shared steps, each followed by the last steps of consecutive prefixes."""

    # One entry for each segment.
    record_indices: NDArray[np.integer]
    starts: NDArray[np.integer]  # the row of the first shared step
    shared_lengths: NDArray[np.integer]
    lengths: NDArray[np.integer]  # shared steps plus last steps
    first_prefixes: NDArray[np.integer]  # an index into the next two arrays
    # One entry for each prefix.
    last_step_rows: NDArray[np.integer]
    last_step_positions: NDArray[np.integer]  # in time, from the start of the segment


def iter_prefix_batches(
    data: Sequences,
    prefix_indices: NDArray[np.integer],
    batch_size: int,
    overlap: int | None,
    segment_length: int,
) -> Iterator[Batch]:
    """Yield batches whose valid steps are the last steps of the prefixes ``prefix_indices``.

    As in `Sequences.batches`, a last step follows at least ``overlap`` steps, where its prefix has
    that many. With ``overlap=None`` it sees its prefix's last ``segment_length`` steps.
    """
    if not len(prefix_indices):
        return
    segments = _pack_prefixes(data, prefix_indices, overlap, segment_length)
    record_starts = compute_offsets(data.lengths)[segments.record_indices]
    tokens = [SegmentedTokens(item, record_starts, segments.starts) for item in data.tokens]
    order = np.argsort(segments.lengths)
    for segment_indices in split_into_batches(
        order, segments.lengths, batch_size, MAX_BATCH_STEPS // 2, limit_padding=True
    ):
        yield _make_prefix_batch(segments, segment_indices, tokens, data.inputs.device)


def _pack_prefixes(
    data: Sequences, prefix_indices: NDArray[np.integer], overlap: int | None, segment_length: int
) -> _PrefixSegments:
    """Put prefixes whose context starts at the same step into one segment, up to a limit."""
    ends = data.prefix_ends.take(prefix_indices)
    if overlap is None:
        context_offsets = ends.shared_step_count + 1 - segment_length
    else:
        # Rounding down gives neighbouring prefixes the same start.
        block_indices = ends.shared_step_count // _MAX_PREFIXES_PER_SEGMENT
        context_offsets = block_indices * _MAX_PREFIXES_PER_SEGMENT - overlap
    context_offsets = context_offsets.clip(0)
    starts = compute_offsets(data.lengths)[ends.record_index] + context_offsets  # sorted
    rank_within_start = np.arange(len(starts)) - starts.searchsorted(starts)
    first_prefixes = np.flatnonzero(rank_within_start % _MAX_PREFIXES_PER_SEGMENT == 0)
    prefix_counts = np.diff(first_prefixes, append=len(starts))
    last_step_positions = ends.shared_step_count - context_offsets
    shared_lengths = last_step_positions[first_prefixes + prefix_counts - 1]  # the longest prefix's
    return _PrefixSegments(
        record_indices=ends.record_index[first_prefixes],
        starts=starts[first_prefixes],
        shared_lengths=shared_lengths,
        lengths=shared_lengths + prefix_counts,
        first_prefixes=first_prefixes,
        last_step_rows=data.record_step_count + prefix_indices,
        last_step_positions=last_step_positions,
    )


def _make_prefix_batch(
    segments: _PrefixSegments,
    segment_indices: NDArray[np.integer],
    tokens: list[SegmentedTokens],
    device: torch.device,
) -> Batch:
    lengths = segments.lengths[segment_indices]
    shared_lengths = segments.shared_lengths[segment_indices]
    indices = np.arange(max(lengths.max(), MIN_BATCH_STEPS))
    shared_mask = indices < shared_lengths[:, None]
    real_mask = indices < lengths[:, None]
    # (batch, steps): the prefix that ends at each index; arbitrary where `shared_mask` is True.
    prefix_offsets = segments.first_prefixes[segment_indices] - shared_lengths
    prefixes = make_padded_rows(prefix_offsets, lengths, indices).clip(0)
    shared_rows = segments.starts[segment_indices, None] + indices
    rows = np.where(shared_mask, shared_rows, segments.last_step_rows[prefixes])
    positions = np.where(shared_mask, indices, segments.last_step_positions[prefixes])
    step_order = _make_step_order(positions, shared_mask, device)
    return Batch(
        rows=torch.from_numpy(rows).to(device),
        lengths=torch.from_numpy(lengths).to(device),
        valid_mask=torch.from_numpy(real_mask & ~shared_mask).to(device),
        sample_indices=torch.from_numpy(segments.record_indices[segment_indices]).to(device),
        tokens=[
            item.make_batch(segment_indices, rows, real_mask, device, step_order.causal_mask)
            for item in tokens
        ],
        step_order=step_order,
    )


def _make_step_order(
    positions: NDArray[np.integer], shared_mask: NDArray[np.bool_], device: torch.device
) -> StepOrder:
    """Let each step attend to itself and to earlier shared steps. Both arrays are per step."""
    time_positions = torch.from_numpy(positions.astype(np.int16))
    relative_position = time_positions[:, :, None] - time_positions[:, None]
    is_earlier_shared_step = (relative_position > 0) & torch.from_numpy(shared_mask)[:, None]
    causal_mask = is_earlier_shared_step | torch.eye(positions.shape[1], dtype=torch.bool)
    return StepOrder(causal_mask.to(device), relative_position.to(device))
