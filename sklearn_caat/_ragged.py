"""Index arithmetic for ragged arrays: consecutive runs of rows, described by their sizes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

type Indices = NDArray[np.integer]
type Mask = NDArray[np.bool_]
type Floats = NDArray[np.float64]


def concatenate_ranges(start: NDArray[np.integer], sizes: NDArray[np.integer]) -> Indices:
    """Concatenate ``range(start[i], start[i] + sizes[i])`` for every ``i``."""
    shifts = np.repeat(start - compute_offsets(sizes), sizes)
    return shifts + np.arange(sizes.sum())


def compute_run_positions(sizes: NDArray[np.integer]) -> Indices:
    """Return the position of each row within its run, counting from 0."""
    return concatenate_ranges(np.zeros_like(sizes), sizes)


def group_rows_by_position(sizes: NDArray[np.integer]) -> list[Indices]:
    """Return the indices of every run's second row, then of every third row, and so on."""
    positions = compute_run_positions(sizes)
    order = np.argsort(positions, kind="stable")
    boundaries = np.cumsum(np.bincount(positions))[:-1]
    return [*np.split(order, boundaries)[1:]]


def compute_offsets(sizes: NDArray[np.integer]) -> Indices:
    """Return the index of each run's first row: the exclusive cumulative sum of ``sizes``."""
    return np.cumsum(sizes) - sizes


def concatenate_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate ``arrays``. If there is only one, return it without a copy."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def find_run_starts(*keys: np.ndarray) -> Mask:
    """Return a mask of the rows at which any key differs from the previous row."""
    is_start = np.zeros(len(keys[0]), dtype=bool)
    is_start[:1] = True
    for key in keys:
        is_start[1:] |= key[1:] != key[:-1]
    return is_start


def split_into_chunks(sizes: NDArray[np.integer], max_rows: int) -> list[Indices]:
    """Split the indices of ``sizes`` into consecutive chunks of about ``max_rows`` rows."""
    chunk_starts = np.flatnonzero(find_run_starts(compute_offsets(sizes) // max_rows))
    return np.split(np.arange(len(sizes)), chunk_starts[1:])


def draw_sample_indices(
    sizes: NDArray[np.integer], max_rows: float, most: int | None = None
) -> Indices:
    """Draw up to ``most`` samples with about ``max_rows`` rows in total, with a fixed seed."""
    order = np.random.default_rng(0).permutation(len(sizes))[:most]
    return np.sort(order[compute_offsets(sizes[order]) < max_rows])


def count_distinct(
    item_indices: NDArray[np.integer], group_indices: NDArray[np.integer], item_count: int
) -> Indices:
    """Count the distinct groups, such as samples, in which each item occurs."""
    pair_keys = pd.unique(group_indices.astype(np.int64) * item_count + item_indices)
    return np.bincount(pair_keys % max(item_count, 1), minlength=item_count)


def find_distinct_pairs(
    first: NDArray[np.integer], second: NDArray[np.integer], second_count: int
) -> tuple[Indices, Indices]:
    """Sort and deduplicate pairs of integers, where ``second`` is below ``second_count``."""
    pair_keys = np.sort(first * second_count + second)
    return np.divmod(pair_keys[find_run_starts(pair_keys)], max(second_count, 1))


def make_pair_keys(first: np.ndarray, second: np.ndarray) -> NDArray[np.complex128]:
    """Pack pairs of numbers as the real and imaginary parts of one array.

    NumPy orders complex numbers lexicographically, so `unique`, `isin` and `searchsorted` then
    work on pairs, faster than with a structured array or a MultiIndex.
    """
    return first + 1j * second
