"""The input of the recurrent networks: aligned, standardised and imputed sequences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._features import Moments, find_shifted_variables
from sklearn_caat._persistence import register_storable
from sklearn_caat._records import DenseSequences, Layout, format_names
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._input import align_sequence_features
from sklearn_caat.estimators.vectorizer import StepVectorizer

_MAX_Z_SCORE = 5.0  # so that one entry error cannot saturate the gates
_CHUNK_ROWS = 2**12
_EMBEDDING_MODALITIES = {"caat", "embedding"}  # the outputs of this package's embedders


@register_storable("step-input")
@dataclass
class SequencePreprocessor:
    """The fitted features of sequences. Raw records pass through ``vectorizer`` first."""

    vectorizer: StepVectorizer | None
    feature_names: NDArray[np.object_]
    match_by_position: bool  # whether fit saw an array, which has no feature names
    modality_widths: list[int]
    mean: NDArray[np.float32]
    scale: NDArray[np.float32]
    has_time_unit: bool | None  # None if unknown, in a model of format 1

    @classmethod
    def fit_transform(cls, X: Cohort) -> tuple[Self, DenseSequences]:
        """Return a preprocessor fitted on ``X``, and the standardised sequences of ``X``."""
        vectorizer = None
        if not X.is_sequences:
            vectorizer = StepVectorizer()
            X = vectorizer.fit_transform(X)
        sequences = X.to_dense_sequences()
        moments = Moments.from_batches(_iter_observed_values(sequences), len(sequences.names))
        preprocessor = cls(
            vectorizer=vectorizer,
            feature_names=sequences.names,
            match_by_position=X.schema.layout == Layout.BARE,
            modality_widths=[len(block.names) for block in X.blocks.values()],
            mean=moments.mean.astype(np.float32),
            scale=np.where(moments.std > 0, moments.std, 1).astype(np.float32),
            has_time_unit=X.clock.in_seconds,
        )
        return preprocessor, preprocessor._standardize(sequences)

    def transform(self, X: Cohort) -> DenseSequences:
        """Return the standardised sequences of ``X``, with the fitted order of features."""
        if self.vectorizer is not None:
            X = self.vectorizer.transform(X)
        sequences = align_sequence_features(
            X, self.feature_names, match_by_position=self.match_by_position
        )
        standardized = self._standardize(sequences)
        # A vectorizer or an embedder has already checked the raw records, in their units.
        is_checked = self.vectorizer is not None or X.blocks.keys() <= _EMBEDDING_MODALITIES
        if not is_checked:
            _check_feature_ranges(sequences, standardized, X.groups)
        return standardized

    def _standardize(self, sequences: DenseSequences) -> DenseSequences:
        """Return clipped z-scores, with 0 (the training mean) for missing values."""
        values = sequences.values - self.mean
        values /= self.scale
        values[np.isnan(values)] = 0
        values.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE, out=values)
        return replace(sequences, values=values)


def _iter_observed_values(
    sequences: DenseSequences,
) -> Iterator[tuple[NDArray[np.integer], NDArray[np.float32]]]:
    """Yield the feature indices and the values of the non-missing entries, in chunks."""
    for chunk in sequences.iter_chunks(_CHUNK_ROWS):
        values = chunk.values[chunk.get_row_indices()]
        observed_mask = ~np.isnan(values)
        _, feature_indices = np.nonzero(observed_mask)
        yield feature_indices, values[observed_mask]


def _check_feature_ranges(
    sequences: DenseSequences, standardized: DenseSequences, groups: NDArray[np.generic]
) -> None:
    """Raise if clipping would make a feature constant for many patients."""
    row_indices = sequences.get_row_indices()
    values = sequences.values[row_indices]
    clipped_mask = np.abs(standardized.values[row_indices]) == _MAX_Z_SCORE
    clipped_mask &= (values != 0) & (values != 1)  # a rare flag may be set in a whole subgroup
    clipped_rows, clipped_features = np.nonzero(clipped_mask)
    clipped_groups = groups[sequences.get_sample_indices()[clipped_rows]]
    value_counts = np.sum(~np.isnan(values), axis=0)
    shifted_mask = find_shifted_variables(clipped_features, clipped_groups, value_counts)
    if shifted_mask.any():
        raise ValueError(
            f"Nearly all values of {format_names(sequences.names[shifted_mask])} are outside the "
            "training range, as in another unit. Convert them, or fit a new model."
        )
