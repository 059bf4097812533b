"""A fitted network is applied to a cohort one chunk of samples at a time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from sklearn_caat._features import PrefixGroups, PreprocessedCohort, StepArrays
from sklearn_caat._networks import Sequences, reset_torch_modes
from sklearn_caat._training._chunks import CHUNK_SIZE, map_step_arrays, to_sequences


def map_chunks[T](
    function: Callable[[Sequences], T],
    preprocessed: PreprocessedCohort,
    device: torch.device,
    prefix_chunks: Sequence[PrefixGroups] = (),
) -> Iterator[T]:
    """Call ``function`` on the inputs of each chunk of samples, and yield the results in order.

    If ``prefix_chunks``, from `split_prefix_chunks`, is not empty, those are the chunks.
    """
    # Threads build inputs concurrently, but use a GPU one at a time: MPS is not thread-safe.
    device_lock = nullcontext() if device.type == "cpu" else threading.Lock()

    def apply_on_device(arrays: StepArrays) -> T:
        with device_lock, reset_torch_modes(device):
            return function(to_sequences([arrays], device))

    chunks = prefix_chunks or preprocessed.split_samples(CHUNK_SIZE)
    return map_step_arrays(apply_on_device, preprocessed, chunks)


def split_prefix_chunks(
    preprocessed: PreprocessedCohort,
) -> tuple[list[PrefixGroups], NDArray[np.integer] | slice]:
    """Return chunks of samples grouped by record, and the index that restores the samples' order.

    The list is empty unless samples are prefixes of shared records, and attention is causal.
    """
    chunks = preprocessed.split_prefix_groups(CHUNK_SIZE)
    if not chunks:
        return chunks, slice(None)
    return chunks, np.argsort(np.concatenate([chunk.sample_indices for chunk in chunks]))
