"""Training data are streamed in shards that fit in memory."""

import math
from collections.abc import Iterator

import joblib
import numpy as np
from numpy.typing import NDArray

from sklearn_caat._features import PreprocessedCohort
from sklearn_caat._model_selection import split_holdout
from sklearn_caat._networks import Sequences
from sklearn_caat._training._chunks import CHUNK_SIZE, map_step_arrays, to_sequences
from sklearn_caat._training._distributed import DistributedContext

_SHARD_SIZE = 2**22  # observations that are held in memory, and shuffled, together


class ShardLoader:
    """The inputs and targets of some samples, in shards. Every process has as many shards."""

    def __init__(
        self,
        preprocessed: PreprocessedCohort,
        sample_indices: NDArray[np.integer],
        objective: str,
        process: DistributedContext,
    ) -> None:
        self.preprocessed = preprocessed
        self.sample_indices = sample_indices
        self.objective = objective
        self.device = process.device
        row_fraction = preprocessed.row_counts[sample_indices].sum() / preprocessed.row_counts.sum()
        local_shard_count = math.ceil(row_fraction * len(preprocessed.split_samples(_SHARD_SIZE)))
        self.shard_count = max(process.all_gather(local_shard_count))
        chunk_count = row_fraction * len(preprocessed.split_samples(CHUNK_SIZE))
        self.chunks_per_shard = math.ceil(chunk_count / self.shard_count)
        # A single shard is built once, and cached.
        self.cached_shard = self._build_shard(sample_indices) if self.shard_count == 1 else None

    def __call__(self, rng: np.random.Generator) -> Iterator[Sequences]:
        """Yield the shards of one epoch, assigning samples to them at random."""
        if self.cached_shard is not None:
            yield self.cached_shard
            return
        # Samples are repeated if there are fewer than shards.
        sample_count = max(len(self.sample_indices), self.shard_count)
        shuffled_indices = np.resize(rng.permutation(self.sample_indices), sample_count)
        for shard_indices in np.array_split(shuffled_indices, self.shard_count):
            yield self._build_shard(np.sort(shard_indices))

    def has_targets(self) -> bool:
        """Return whether any target is observed. With several shards, that is assumed."""
        return self.cached_shard is None or not self.cached_shard.targets.isnan().all()

    def _build_shard(self, sample_indices: NDArray[np.integer]) -> Sequences:
        chunks = np.array_split(sample_indices, min(self.chunks_per_shard, len(sample_indices)))
        arrays = map_step_arrays(lambda chunk: chunk, self.preprocessed, chunks, self.objective)
        shard = to_sequences(list(arrays), self.device)
        shard.sample_indices = sample_indices
        return shard


def make_data_loaders(
    preprocessed: PreprocessedCohort,
    objective: str,
    validation_fraction: float,
    seed: int,
    process: DistributedContext,
) -> tuple[ShardLoader, ShardLoader | None]:
    """Split by patient into training and validation loaders; the latter is None without targets."""
    train_indices, validation_indices = split_holdout(
        preprocessed.X.groups, None, validation_fraction, seed
    )
    if is_same_cohort(preprocessed, process):
        train_indices = process.select_shard(train_indices)
        validation_indices = process.select_shard(validation_indices)
    training = ShardLoader(preprocessed, train_indices, objective, process)
    if not any(process.all_gather(training.has_targets())):
        raise ValueError(
            "There is nothing to forecast: no record has a second step. Pass several visits per "
            "subject, a shorter step=, or objective='reconstruct'."
        )
    if not all(process.all_gather(len(validation_indices))):
        return training, None
    validation = ShardLoader(preprocessed, validation_indices, objective, process)
    if not all(process.all_gather(validation.has_targets())):
        return training, None
    return training, validation


def is_same_cohort(preprocessed: PreprocessedCohort, process: DistributedContext) -> bool:
    """Return whether every process has the same observations of the same patients."""
    if process.world_size == 1:
        return True
    chunk_hashes = [
        joblib.hash(preprocessed.read_observations(sample_indices))
        for sample_indices in preprocessed.split_samples()
    ]
    cohort_hash = joblib.hash((preprocessed.X.groups, chunk_hashes))
    return len(set(process.all_gather(cohort_hash))) == 1
