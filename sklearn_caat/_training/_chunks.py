"""The network's inputs are built in chunks of samples, on several threads."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from sklearn_caat._features import PAPER_MAX_STEPS, PrefixGroups, PreprocessedCohort, StepArrays
from sklearn_caat._networks import Sequences, TokenSequences, make_thread_pool
from sklearn_caat._ragged import concatenate_arrays

type Chunk = NDArray[np.integer] | PrefixGroups  # sample indices, or samples grouped by record

CHUNK_SIZE = 2**17  # observations; the arrays of so many fit in the processor's cache


def map_step_arrays[T](
    function: Callable[[StepArrays], T],
    preprocessed: PreprocessedCohort,
    chunks: Sequence[Chunk],
    objective: str = "",
) -> Iterator[T]:
    """Yield ``function`` of each chunk's arrays, in order, on as many threads as torch may use.

    The arrays have targets only if there is an ``objective``.
    """

    def process_chunk(chunk: Chunk) -> tuple[T, int]:
        arrays = preprocessed.build_step_arrays(chunk, objective)
        return function(arrays), arrays.truncated_count

    thread_count = min(len(chunks), torch.get_num_threads())
    truncated_count = 0
    with make_thread_pool(thread_count) as pool:
        map_function = pool.map if thread_count > 1 else map
        for result, chunk_truncated_count in map_function(process_chunk, chunks):
            truncated_count += chunk_truncated_count
            yield result
    if truncated_count:
        warnings.warn(
            f"{truncated_count} record(s) were truncated to their latest {PAPER_MAX_STEPS} steps, "
            "as in the paper. CAATEmbedder() with its default settings keeps every step.",
            stacklevel=2,
        )


def to_sequences(chunks: Sequence[StepArrays], device: torch.device) -> Sequences:
    """Concatenate the arrays of ``chunks`` on ``device``. Only a single chunk may have prefixes."""

    def concatenate_on_device(arrays: list[NDArray[np.float32]]) -> torch.Tensor:
        return torch.from_numpy(concatenate_arrays(arrays)).to(device)

    tokens_by_vocabulary = zip(*(chunk.tokens for chunk in chunks), strict=True)
    return Sequences(
        lengths=concatenate_arrays([chunk.lengths for chunk in chunks]),
        time=concatenate_arrays([chunk.time for chunk in chunks]),
        inputs=concatenate_on_device([chunk.inputs for chunk in chunks]),
        context=concatenate_on_device([chunk.context for chunk in chunks]),
        targets=concatenate_on_device([chunk.targets for chunk in chunks]),
        tokens=[
            TokenSequences.concatenate([TokenSequences(*part) for part in parts])
            for parts in tokens_by_vocabulary
        ],
        prefix_ends=chunks[0].prefix_ends,
    )
