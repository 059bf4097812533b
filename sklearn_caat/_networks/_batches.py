"""Padded batches of variable-length sequences, grouped by length.

`SequenceDataset` feeds the skorch networks. The CAAT network's batches, in `_sequences` and
`_prefix_batches`, are built with the same functions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from sklearn_caat._ragged import compute_offsets

type SkorchBatch = tuple[dict[str, Tensor], Tensor]  # a network's arguments, and the targets

_MAX_DATASET_BATCH_STEPS = 2**15  # including padding
# With `limit_padding`, a batch's padding is at most this fraction of its real steps, plus a slack.
_MAX_PADDING_FRACTION = 0.25
_PADDING_SLACK_STEPS = 2**9


@dataclass
class SequenceDataset(Dataset[SkorchBatch]):
    """Sample ``i`` is the ``lengths[i]`` rows from ``start[i]``. No length is zero."""

    rows: Tensor  # (rows, features)
    start: NDArray[np.integer]
    lengths: NDArray[np.integer]
    targets: NDArray[np.number]

    @classmethod
    def from_lengths(cls, rows: NDArray[np.number], lengths: NDArray[np.integer]) -> Self:
        """Wrap concatenated sequences. An empty sequence becomes one row of zeros."""
        starts = np.where(lengths > 0, compute_offsets(lengths), len(rows))
        if not lengths.all():
            rows = np.vstack([rows, np.zeros((1, rows.shape[1]), dtype=rows.dtype)])
        targets = np.zeros(len(lengths), np.float32)
        return cls(torch.tensor(rows, device="cpu"), starts, np.maximum(lengths, 1), targets)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sample_indices: NDArray[np.integer]) -> SkorchBatch:
        """Gather a whole padded batch."""
        lengths = self.lengths[sample_indices]
        rows = make_padded_rows(self.start[sample_indices], lengths, np.arange(lengths.max()))
        steps = gather_rows(self.rows, torch.from_numpy(rows))
        inputs = {"steps": steps, "lengths": torch.from_numpy(lengths)}
        return inputs, torch.from_numpy(self.targets[sample_indices])

    def take(self, sample_indices: NDArray[np.integer]) -> Self:
        """Select samples without copying their rows."""
        return replace(
            self,
            start=self.start[sample_indices],
            lengths=self.lengths[sample_indices],
            targets=self.targets[sample_indices],
        )

    def make_batches(
        self, batch_size: int, generator: torch.Generator | None
    ) -> list[NDArray[np.integer]]:
        """Group the indices of samples of similar length; with a ``generator``, randomly."""
        sort_key: NDArray[np.number] = self.lengths
        if generator is not None:
            # Length often predicts the label, so batches of equal lengths would be imbalanced.
            noise = torch.rand(len(self), generator=generator, dtype=torch.float32).numpy()
            sort_key = self.lengths * (1 + noise / 2)
        order = np.argsort(sort_key, kind="stable")
        batches = list(
            split_into_batches(order, self.lengths, batch_size, _MAX_DATASET_BATCH_STEPS)
        )
        if generator is None:
            return batches
        return [batches[i] for i in torch.randperm(len(batches), generator=generator)]

    def iter_batches(
        self, batch_size: int, generator: torch.Generator | None = None
    ) -> Iterator[SkorchBatch]:
        """Yield the padded batches of one epoch."""
        return (self[sample_indices] for sample_indices in self.make_batches(batch_size, generator))


def split_into_batches(
    order: NDArray[np.integer],
    lengths: NDArray[np.integer],
    batch_size: int,
    max_steps: int,
    limit_padding: bool = False,
) -> Iterator[NDArray[np.integer]]:
    """Split ``order`` into batches of at most ``max_steps`` padded steps, or of one sequence."""
    while len(order):
        # Entry i of these arrays describes a batch of the next i + 1 sequences.
        candidate_lengths = lengths[order[:batch_size]]
        real_steps = candidate_lengths.cumsum()
        padded_steps = np.maximum.accumulate(candidate_lengths) * np.arange(1, len(real_steps) + 1)
        is_allowed = padded_steps <= max_steps
        if limit_padding:
            max_padding = real_steps * _MAX_PADDING_FRACTION + _PADDING_SLACK_STEPS
            is_allowed &= padded_steps - real_steps <= max_padding
        sequence_count = max(int(np.logical_and.accumulate(is_allowed).sum()), 1)
        yield order[:sequence_count]
        order = order[sequence_count:]


def make_padded_rows(
    starts: NDArray[np.integer], lengths: NDArray[np.integer], positions: NDArray[np.integer]
) -> NDArray[np.integer]:
    """Return ``(batch, positions)`` row indices. Padding repeats each sequence's last row."""
    return starts[:, None] + np.minimum(positions, lengths[:, None] - 1)


def make_padding_mask(steps: Tensor, lengths: Tensor) -> Tensor:
    """Return a ``(batch, steps)`` mask that is False on padding."""
    return torch.arange(steps.shape[1], device=steps.device) < lengths[:, None]


def gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return ``table[rows]``, with a faster kernel."""
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def gather_steps(sequences: Tensor, positions: Tensor) -> Tensor:
    """Select from ``(batch, steps, ...)`` at ``(batch,)`` or ``(batch, n)`` positions."""
    starts = torch.arange(len(sequences), device=sequences.device) * sequences.shape[1]
    rows = starts[:, None] + positions.view(len(sequences), -1)
    return gather_rows(sequences.flatten(0, 1), rows.view_as(positions))
