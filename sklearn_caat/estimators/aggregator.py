"""Sequences of steps are pooled into one row per sample."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_is_fitted

from sklearn_caat._ragged import split_into_chunks
from sklearn_caat._records import DenseSequences, SharedPrefixSequences
from sklearn_caat._validation import Constraint, require_any, require_integer, require_one_of
from sklearn_caat.estimators._base import CohortEstimator, rollback_on_error
from sklearn_caat.estimators._input import align_sequence_features
from sklearn_caat.estimators._output import FeatureTable, TableTransformerMixin
from sklearn_caat.estimators._types import CohortLike

_POOLINGS = ("last", "mean", "max", "min", "std", "flatten")
_SHARED_PREFIX_POOLINGS = {"last", "mean"}  # those that `_pool_shared_prefixes` implements
_SHARED_PREFIX_CHUNK_SAMPLES = 4096
_BATCH_VALUE_COUNT = 2**17  # so that a batch fits in the processor's cache


def _is_valid_pooling(value: object) -> bool:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not names:
        return False
    distinct_valid_count = sum(pooling in names for pooling in _POOLINGS)
    return distinct_valid_count == len(names)


@dataclass(eq=False, repr=False)
class SequenceAggregator(TableTransformerMixin, CohortEstimator):
    """Pool each sample's steps into one row, for any scikit-learn model.

    Missing values are skipped; a feature that a sample never has stays NaN.

    Parameters
    ----------
    pooling : str or tuple of str, default=("last", "mean")
        Any of ``"last"``, ``"mean"``, ``"max"``, ``"min"``, ``"std"`` (0 for a single step) and
        ``"flatten"``, which concatenates the latest ``n_steps`` steps and repeats the first
        step of a shorter record.
    n_steps : int, optional
        The number of steps that ``"flatten"`` keeps. By default, the median length in ``fit``.

    Attributes
    ----------
    n_steps_ : int
    step_features_ : numpy.ndarray
        The names of each step's features.

    Examples
    --------
    >>> from sklearn_caat import Cohort
    >>> X = Cohort.from_arrays({"hr": [[[70.0], [90.0]], [[60.0], [np.nan]]]})
    >>> SequenceAggregator().set_output(transform="pandas").fit_transform(X)
       hr_0_last  hr_0_mean
    0       90.0       80.0
    1       60.0       60.0
    """

    _constraints: ClassVar[dict[str, Constraint]] = {
        "pooling": Constraint(_is_valid_pooling, f"one or more of {_POOLINGS}, each at most once"),
        "n_steps": require_any(require_one_of(None), require_integer(1)),
    }
    _accepts_sequences: ClassVar[bool] = True
    _learns_from_values: ClassVar[bool] = False

    pooling: str | Sequence[str] = ("last", "mean")
    _: KW_ONLY
    n_steps: int | None = None

    @rollback_on_error
    def fit(self, X: CohortLike, y: ArrayLike | None = None) -> Self:
        """Learn the feature names and the median sequence length. ``y`` is only validated."""
        cohort = self._validate_fit_input(X, y)
        self.step_features_ = cohort[:1].to_dense_sequences().names
        self.n_steps_ = self.n_steps or max(1, int(np.ceil(np.median(cohort.lengths))))
        return self

    def transform(self, X: CohortLike) -> FeatureTable:
        """Return a float32 array of shape ``(samples, pooled features)``."""
        cohort = self._validate_predict_input(X)
        sequences = align_sequence_features(
            cohort,
            self.step_features_,
            match_by_position=self._is_fitted_on_array(),
            contiguous=False,
        )
        return self._wrap_output(self._pool_sequences(sequences), cohort.index)

    def _pool_sequences(self, sequences: DenseSequences) -> NDArray[np.float32]:
        poolings = self._get_poolings()
        sample_count = len(sequences.sizes)
        column_count = len(self._get_column_suffixes()) * len(sequences.names)
        table = np.empty((sample_count, column_count), dtype=np.float32)
        table[sequences.sizes == 0] = np.nan
        if (
            isinstance(sequences, SharedPrefixSequences)
            and set(poolings) <= _SHARED_PREFIX_POOLINGS
        ):
            unit_sizes = np.ones(sample_count, dtype=int)
            for sample_indices in split_into_chunks(unit_sizes, _SHARED_PREFIX_CHUNK_SAMPLES):
                chunk = sequences.take(sample_indices).compact()
                table[sample_indices] = _pool_shared_prefixes(chunk, poolings)
        else:
            for sample_indices, batch in _iter_equal_length_batches(sequences):
                pooled = [_pool_batch(batch, pooling, self.n_steps_) for pooling in poolings]
                table[sample_indices] = np.hstack(pooled)
        return table

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return column names such as ``hr_mean``; ``hr_lag2`` is two steps before the last."""
        check_is_fitted(self)
        suffixes = self._get_column_suffixes()
        names = [f"{name}_{suffix}" for suffix in suffixes for name in self.step_features_]
        return np.array(names, dtype=object)

    def _get_poolings(self) -> Sequence[str]:
        return [self.pooling] if isinstance(self.pooling, str) else self.pooling

    def _get_column_suffixes(self) -> list[str]:
        suffixes = []
        for pooling in self._get_poolings():
            if pooling == "flatten":
                suffixes += [f"lag{lag}" for lag in reversed(range(self.n_steps_))]
            else:
                suffixes.append(pooling)
        return suffixes


def _iter_equal_length_batches(
    sequences: DenseSequences,
) -> Iterator[tuple[NDArray[np.integer], NDArray[np.float32]]]:
    """Yield the indices of non-empty samples of one length, and ``(samples, steps, features)``."""
    sizes = sequences.sizes
    order = np.argsort(sizes, kind="stable")
    lengths, group_starts = np.unique(sizes[order], return_index=True)
    for length, sample_indices in zip(lengths, np.split(order, group_starts[1:]), strict=True):
        if length == 0:
            continue
        row_indices = sequences.start[sample_indices, None] + np.arange(length)
        row_indices[:, -1] = sequences.get_last_row_indices()[sample_indices]
        batch_size = max(1, _BATCH_VALUE_COUNT // (int(length) * len(sequences.names)))
        for start in range(0, len(sample_indices), batch_size):
            batch = slice(start, start + batch_size)
            yield sample_indices[batch], sequences.values.take(row_indices[batch], axis=0)


def _pool_shared_prefixes(
    sequences: SharedPrefixSequences, poolings: Sequence[str]
) -> NDArray[np.float32]:
    """Pool embeddings, which have no missing values, summing each shared step only once."""
    last = sequences.values[sequences.get_last_row_indices()]
    cumulative_sums = np.pad(sequences.values, ((1, 0), (0, 0))).cumsum(axis=0, dtype=float)
    shared_sums = cumulative_sums[sequences.stop - 1] - cumulative_sums[sequences.start]
    pooled = {"last": last, "mean": (shared_sums + last) / sequences.sizes[:, None]}
    return np.hstack([pooled[pooling] for pooling in poolings], dtype=np.float32)


def _pool_batch(batch: NDArray[np.float32], pooling: str, lag_count: int) -> NDArray[np.float32]:
    """Pool ``(samples, steps, features)`` over steps. Only "flatten" uses ``lag_count``."""
    if pooling == "last":
        return _get_last_observed(batch)
    if pooling == "mean":
        return _compute_nanmean(batch)
    if pooling == "std":
        deviations = batch - _compute_nanmean(batch)[:, None]
        return np.sqrt(_compute_nanmean(np.square(deviations)))
    if pooling == "flatten":
        step_indices = (np.arange(-lag_count, 0) + batch.shape[1]).clip(0)
        return batch[:, step_indices].reshape(len(batch), -1)
    if pooling == "max":
        return np.fmax.reduce(batch, axis=1)
    return np.fmin.reduce(batch, axis=1)


def _get_last_observed(batch: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each feature's last value that is not NaN, or NaN if it has none."""
    if not np.isnan(batch[:, -1]).any():
        return batch[:, -1]
    step_indices = -1 - np.isnan(batch[:, ::-1]).argmin(axis=1, keepdims=True)
    return np.take_along_axis(batch, step_indices, axis=1)[:, 0]


def _compute_nanmean(batch: NDArray[np.float32]) -> NDArray[np.float32]:
    """Average over steps, skipping NaN."""
    # A product with ones is several times faster than a sum over the middle axis.
    ones = np.ones(batch.shape[1], dtype=np.float32)
    sums = ones @ batch
    if not np.isnan(sums).any():
        return sums / len(ones)
    observed_mask = ~np.isnan(batch)
    with np.errstate(invalid="ignore"):
        return (ones @ np.where(observed_mask, batch, 0)) / (ones @ observed_mask)
