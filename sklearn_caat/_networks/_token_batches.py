"""Sparse token counts at each step, and their cumulative sums over the segments of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from sklearn_caat._ragged import compute_offsets, concatenate_ranges

# Two rows precede a segment's steps: the sum of the record's earlier steps, and their decayed sum.
HISTORY_ROW_COUNT = 2


@dataclass
class TokenBatch:
    """One vocabulary's tokens in a batch, as the inputs of ``embedding_bag``.

    Each segment has `HISTORY_ROW_COUNT` rows and then a row per step. Padding rows are empty.
    """

    token_ids: Tensor  # (entries,), sorted by row
    per_sample_weights: Tensor  # (entries,)
    row_indices: Tensor  # (entries,)
    offsets: Tensor  # (batch * (2 + steps),): each row's first entry
    inverse_norm: Tensor  # (batch, steps), as in `TokenSequences`
    scaled_time: Tensor  # (batch, steps), since the segment's first step
    causal_mask: Tensor | None = None  # as in `StepOrder`; by default, index order is time order

    def accumulate_rows(
        self, rows: Tensor, positions: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Sum ``(batch, 2 + steps, width)`` up to each of ``positions``, without and with decay."""
        causal_mask = self.causal_mask
        if causal_mask is None:
            all_positions = torch.arange(rows.shape[1] - HISTORY_ROW_COUNT, device=rows.device)
            causal_mask = all_positions[positions, None] >= all_positions
        # The decayed history row has the time of the segment's first step, which is 0.
        row_times = F.pad(self.scaled_time, (1, 0))
        decay = (row_times[:, None] - self.scaled_time[:, positions, None]).clamp_(max=0).exp_()
        decay[..., 1:] *= causal_mask
        total = rows[:, :1] + causal_mask.to(rows.dtype) @ rows[:, HISTORY_ROW_COUNT:]
        return total, decay @ rows[:, 1:]

    def to_dense(self, token_ids: Tensor, vocabulary_size: int) -> Tensor:
        """Return the weights of ``token_ids`` as ``(batch, 2 + steps, len(token_ids))``."""
        # All other tokens are written to an extra last column, which is dropped.
        column_indices = token_ids.new_full((vocabulary_size,), len(token_ids))
        column_indices[token_ids] = torch.arange(len(token_ids), device=token_ids.device)
        table = self.per_sample_weights.new_zeros(len(self.offsets), len(token_ids) + 1)
        table[self.row_indices, column_indices[self.token_ids]] = self.per_sample_weights
        return table[:, :-1].unflatten(0, (len(self.inverse_norm), -1))


@dataclass
class TokenSequences:
    """One vocabulary's tokens at each step of some concatenated records."""

    increments: sparse.csr_array  # (steps, vocabulary): what a step adds to each log count
    inverse_norm: NDArray[np.floating]  # (steps,): 1 / L2 norm of the record's tokens so far
    scaled_time: NDArray[np.floating]  # (steps,): elapsed time, in time constants of the decay

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            sparse.vstack([part.increments for part in parts], "csr"),
            np.concatenate([part.inverse_norm for part in parts]),
            np.concatenate([part.scaled_time for part in parts]),
        )

    def sum_records(self, lengths: NDArray[np.integer]) -> sparse.csr_array:
        """Return ``(records, vocabulary)``: each record's normalised log counts."""
        starts = compute_offsets(lengths)
        stops = starts + lengths
        no_time = np.zeros(len(self.inverse_norm))
        totals = _sum_decayed_ranges(self.increments, starts, stops, no_time, no_time[stops - 1])
        return sparse.csr_array(totals * self.inverse_norm[stops - 1, None])


class SegmentedTokens:
    """`TokenSequences` with each segment's history rows, from which batches are gathered.

    Segment ``i`` starts at step ``segment_starts[i]``, which must be sorted, and its record at step
    ``record_starts[i]``.
    """

    def __init__(
        self,
        tokens: TokenSequences,
        record_starts: NDArray[np.integer],
        segment_starts: NDArray[np.integer],
    ) -> None:
        self.tokens = tokens
        self.segment_count = len(segment_starts)
        # Sum the steps between consecutive segments once, then accumulate those partial sums.
        previous_starts = np.maximum(np.append(0, segment_starts[:-1]), record_starts)
        first_segments = segment_starts.searchsorted(record_starts)
        stop_segments = np.arange(self.segment_count) + 1
        histories = []
        for step_times in np.zeros_like(tokens.scaled_time), tokens.scaled_time:
            times = step_times[segment_starts]
            partial_sums = _sum_decayed_ranges(
                tokens.increments, previous_starts, segment_starts, step_times, times
            )
            histories.append(
                _sum_decayed_ranges(partial_sums, first_segments, stop_segments, times, times)
            )
        padding_row = sparse.csr_array((1, tokens.increments.shape[1]), dtype=np.float32)
        # Rows: the steps, each segment's history, each segment's decayed history, padding.
        self.table = sparse.vstack([tokens.increments, *histories, padding_row], "csr")

    def make_batch(
        self,
        segment_indices: NDArray[np.integer],
        rows: NDArray[np.integer],
        real_mask: NDArray[np.bool_],
        device: torch.device,
        causal_mask: Tensor | None = None,
    ) -> TokenBatch:
        """Gather the steps ``rows``, ``(batch, steps)``. ``real_mask`` is False on padding."""
        history_starts = self.tokens.increments.shape[0] + np.array([0, self.segment_count])
        history_rows = segment_indices[:, None] + history_starts
        table = self.table[np.hstack([history_rows, np.where(real_mask, rows, -1)]).ravel()]
        row_indices = np.repeat(np.arange(table.shape[0]), np.diff(table.indptr))
        times = self.tokens.scaled_time[rows]
        return TokenBatch(
            token_ids=torch.from_numpy(table.indices.astype(np.int64)).to(device),
            per_sample_weights=torch.from_numpy(table.data).to(device),
            row_indices=torch.from_numpy(row_indices).to(device),
            offsets=torch.from_numpy(table.indptr[:-1].astype(np.int64)).to(device),
            inverse_norm=torch.from_numpy(self.tokens.inverse_norm[rows]).to(device),
            scaled_time=torch.from_numpy((times - times[:, :1]).astype(np.float32)).to(device),
            causal_mask=causal_mask,
        )


def _sum_decayed_ranges(
    table: sparse.csr_array,
    starts: NDArray[np.integer],
    stops: NDArray[np.integer],
    row_times: NDArray[np.floating],
    range_times: NDArray[np.floating],
) -> sparse.csr_array:
    """Sum each range of ``table``'s rows, with the weights ``exp(row time - range time)``."""
    sizes = stops - starts
    rows = concatenate_ranges(starts, sizes)
    decay = np.exp(row_times[rows] - np.repeat(range_times, sizes)).astype(np.float32)
    row_pointers = np.append(0, np.cumsum(sizes))
    weights = sparse.csr_array((decay, rows, row_pointers), shape=(len(starts), table.shape[0]))
    return weights @ table
