"""The CAAT network's inputs, and their padded batches.

A record longer than ``segment_length`` is split into segments. Each later segment begins with
``overlap`` steps of the previous one, which provide context and produce no output.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sklearn_caat._networks._batches import gather_rows, make_padded_rows, split_into_batches
from sklearn_caat._networks._config import DEFAULT_SEGMENT_LENGTH
from sklearn_caat._networks._token_batches import SegmentedTokens, TokenBatch, TokenSequences
from sklearn_caat._ragged import compute_offsets, compute_run_positions
from sklearn_caat._records import PrefixEnds

MAX_BATCH_STEPS = 2**13  # including padding
# Matrix kernels round differently on fewer rows, so an output would depend on its batch.
MIN_BATCH_STEPS = 4
_LENGTH_JITTER = 1.05  # in training, segments are sorted by length times a factor up to this

# Adjacent steps have similar gradients, and the decoder only refines the heads' forecast. So with
# `subsample_loss`, a batch's loss covers a few of its positions, and only sometimes the decoder.
_MIN_LOSS_POSITIONS = 3
_STEPS_PER_LOSS_POSITION = 4
_DECODER_PROBABILITY = 0.25


@dataclass
class StepOrder:
    """The temporal order of a batch's steps. Both tensors are ``(batch, queries, keys)``.

    A segment that packs the last steps of several prefixes needs it: index order is not time order.
    """

    causal_mask: Tensor  # True if the key is the query itself or is in the query's past
    relative_position: Tensor  # the number of steps from the key to the query


@dataclass
class Batch:
    """Segments, padded to one length by repeating their last step."""

    rows: Tensor  # (batch, steps): each step's row in the `Sequences`
    lengths: Tensor  # (batch,)
    valid_mask: Tensor  # (batch, steps): False on padding, and on steps that are only context
    sample_indices: Tensor  # (batch,): into the cohort
    tokens: list[TokenBatch]  # one for each vocabulary
    step_order: StepOrder | None = None  # None if index order is time order
    loss_positions: Tensor | slice = field(default_factory=lambda: slice(None))
    use_decoder: bool = True

    def gather(self, table: Tensor) -> Tensor:
        """Map ``(all steps, ...)`` to ``(batch, steps, ...)``."""
        return gather_rows(table, self.rows)

    def gather_at_loss_positions(self, table: Tensor) -> Tensor:
        """Map ``(all steps, ...)`` to ``(batch, loss positions, ...)``."""
        return gather_rows(table, self.rows[:, self.loss_positions])


@dataclass
class Segments:
    """Ranges of consecutive steps, with one entry for each range."""

    record_indices: NDArray[np.integer]
    starts: NDArray[np.integer]  # rows in the `Sequences`
    lengths: NDArray[np.integer]
    context_lengths: NDArray[np.integer]  # leading steps that belong to the previous segment


@dataclass
class Sequences:
    """The concatenated steps of some records, followed by the last step of each prefix."""

    lengths: NDArray[np.integer]  # (records,)
    time: NDArray[np.floating]  # (steps,)
    inputs: Tensor  # (steps, channels, columns)
    context: Tensor  # (steps, features): time and static covariates
    targets: Tensor  # (steps, horizons, columns); NaN where nothing was measured
    tokens: list[TokenSequences] = field(default_factory=list)  # one for each vocabulary
    sample_indices: NDArray[np.integer] | None = None  # into the cohort; by default 0, 1, 2, ...
    prefix_ends: PrefixEnds = field(default_factory=PrefixEnds.make_empty)

    @property
    def record_step_count(self) -> int:
        """The number of steps in records, which is also the row of the first prefix's last step."""
        return int(self.lengths.sum())

    def make_batches(
        self,
        batch_size: int,
        overlap: int | None,
        rng: np.random.Generator | None = None,
        *,
        segment_length: int = DEFAULT_SEGMENT_LENGTH,
        limit_padding: bool = True,
        subsample_loss: bool = False,
    ) -> list[Batch]:
        """Split the records into segments, and batch those of similar length.

        With ``overlap=None``, only each record's last segment is used. ``rng`` randomises the
        batches and their order. `TrainingOptions` describes the last two parameters, of which
        ``subsample_loss`` requires ``rng``.
        """
        segments = split_into_segments(self.lengths, segment_length, overlap)
        record_starts = compute_offsets(self.lengths)[segments.record_indices]
        tokens = [SegmentedTokens(item, record_starts, segments.starts) for item in self.tokens]
        lengths = segments.lengths
        if rng is None:
            order = np.argsort(lengths)
        else:
            order = np.argsort(lengths * rng.uniform(1, _LENGTH_JITTER, len(lengths)))
        batches = [
            self._make_batch(segments, indices, tokens)
            for indices in split_into_batches(
                order, lengths, batch_size, MAX_BATCH_STEPS, limit_padding
            )
        ]
        if rng is None:
            return batches
        if subsample_loss:
            for batch in batches:
                _subsample_loss(batch, rng)
        return [batches[i] for i in rng.permutation(len(batches))]

    def _make_batch(
        self,
        segments: Segments,
        segment_indices: NDArray[np.integer],
        tokens: list[SegmentedTokens],
    ) -> Batch:
        lengths = segments.lengths[segment_indices]
        positions = np.arange(max(lengths.max(), MIN_BATCH_STEPS // len(lengths)))
        rows = make_padded_rows(segments.starts[segment_indices], lengths, positions)
        real_mask = positions < lengths[:, None]
        valid_mask = real_mask & (positions >= segments.context_lengths[segment_indices, None])
        sample_indices = segments.record_indices[segment_indices]
        if self.sample_indices is not None:
            sample_indices = self.sample_indices[sample_indices]
        device = self.inputs.device
        return Batch(
            rows=torch.from_numpy(rows).to(device),
            lengths=torch.from_numpy(lengths).to(device),
            valid_mask=torch.from_numpy(valid_mask).to(device),
            sample_indices=torch.from_numpy(sample_indices).to(device),
            tokens=[item.make_batch(segment_indices, rows, real_mask, device) for item in tokens],
        )


def split_into_segments(
    record_lengths: NDArray[np.integer], segment_length: int, overlap: int | None
) -> Segments:
    """Cover each record with overlapping segments; with ``overlap=None``, take its last steps."""
    record_indices = np.arange(len(record_lengths))
    record_starts = compute_offsets(record_lengths)
    if overlap is None:
        lengths = np.minimum(record_lengths, segment_length)
        starts = record_starts + record_lengths - lengths
        return Segments(record_indices, starts, lengths, context_lengths=np.zeros_like(lengths))
    stride = segment_length - overlap
    segment_counts = np.maximum(1, (record_lengths - overlap + stride - 1) // stride)
    segment_records = np.repeat(record_indices, segment_counts)
    offsets = compute_run_positions(segment_counts) * stride
    return Segments(
        record_indices=segment_records,
        starts=record_starts[segment_records] + offsets,
        lengths=np.minimum(record_lengths[segment_records] - offsets, segment_length),
        context_lengths=np.where(offsets > 0, overlap, 0),
    )


def _subsample_loss(batch: Batch, rng: np.random.Generator) -> None:
    """Draw the ``loss_positions`` and ``use_decoder`` of ``batch``, in place."""
    step_count = batch.rows.shape[1]
    position_count = _MIN_LOSS_POSITIONS + step_count // _STEPS_PER_LOSS_POSITION
    positions = np.sort(rng.permutation(step_count)[:position_count])
    batch.loss_positions = torch.from_numpy(positions).to(batch.rows.device)
    batch.use_decoder = bool(rng.random() < _DECODER_PROBABILITY)
