"""Values are put on a common scale: normal scores of their training ranks, or z-scores."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from sklearn_caat._features._array_types import (
    Float32Array,
    Float64Array,
    FloatArray,
    IndexArray,
)
from sklearn_caat._features._column_map import ColumnMap
from sklearn_caat._features._observations import SparseObservations
from sklearn_caat._persistence import register_storable

type Scaling = Literal["rank", "z"]

_KNOTS_PER_SIDE = 128  # of the median
_MIN_TAIL_PROBABILITY = 0.002  # which bounds the normal scores
_MAX_Z_SCORE = 1e4
_MAX_VECTOR_SCORE = 5
_MIN_SCALE = 1e-30
_VECTOR_ROLES = ["notes", "rare"]
# Pickles of `make_linear` hold a `ColumnScaler` directly, so no migration sees its fields.
_FORMAT2_FIELD_NAMES = {"centre": "center", "spread": "scale", "table": "knot_scores"}


@dataclass(frozen=True)
class Moments:
    """The mean, standard deviation and extremes of each variable. A constant has ``std`` 0."""

    mean: Float64Array
    std: Float64Array
    minimum: Float64Array
    maximum: Float64Array

    @classmethod
    def from_batches(
        cls, batches: Iterable[tuple[IndexArray, FloatArray]], variable_count: int
    ) -> Self:
        """Compute the moments in one pass over (variable indices, values) batches."""
        counts, sums, square_sums = np.zeros((3, variable_count))
        minimum = np.full(variable_count, np.inf)
        maximum = np.full(variable_count, -np.inf)
        for variables, values in batches:
            variables = variables.astype(np.intp)
            values = values.astype(float, copy=False)
            counts += np.bincount(variables, minlength=variable_count)
            sums += np.bincount(variables, values, minlength=variable_count)
            square_sums += np.bincount(variables, values * values, minlength=variable_count)
            np.minimum.at(minimum, variables, values)
            np.maximum.at(maximum, variables, values)
        counts = np.maximum(counts, 1)
        mean = sums / counts
        std = np.sqrt(np.maximum(square_sums / counts - mean**2, 0))
        exceeds_rounding_error = std > 1e-6 * np.abs(mean)
        return cls(mean, np.where(exceeds_rounding_error, std, 0), minimum, maximum)


@register_storable("scale")
@dataclass(frozen=True, eq=False)
class ColumnScaler:
    """Per column, ``z = (value - center) / scale``, then interpolation in ``knot_scores``, if any.

    The knots are evenly spaced in ``z / (1 + |z|)``, so that finding one needs no search. One-hot
    levels keep their 0 and 1, and the components of notes or rare codes are not ranked.
    """

    center: Float32Array
    scale: Float32Array
    knot_scores: Float32Array | None  # (columns, knots); None for z-scores

    def __setstate__(self, state: dict[str, object]) -> None:
        for name, value in state.items():
            vars(self)[_FORMAT2_FIELD_NAMES.get(name, name)] = value

    @classmethod
    def fit(
        cls, batches: Iterable[SparseObservations], columns: ColumnMap, scaling: Scaling
    ) -> Self:
        column_count = len(columns.name)
        center = np.zeros(column_count, dtype=np.float32)
        scale = np.ones(column_count, dtype=np.float32)
        knots = _make_knots()
        knot_scores = np.tile(knots.clip(-1, 1), (column_count, 1)).astype(np.float32)
        split_batches = [_split_values_by_column(batch, columns) for batch in batches]
        column_values = [np.concatenate(parts) for parts in zip(*split_batches, strict=True)]

        is_vector = np.isin(columns.role, _VECTOR_ROLES) & (scaling == "rank")
        vectors = zip(columns.role[is_vector], columns.modality[is_vector], strict=True)
        for role, modality in set(vectors):
            indices = columns.find_columns(role, modality)
            if len(column_values[indices[0]]):
                components = np.array([column_values[index] for index in indices])
                center[indices], scale[indices] = _fit_joint_scale(components)
            knot_scores[indices] = knots.clip(-_MAX_VECTOR_SCORE, _MAX_VECTOR_SCORE)

        for column, values in enumerate(column_values):
            if is_vector[column] or not len(values):
                continue
            if values.min() == values.max():
                center[column] = values[0]
                scale[column] = abs(values[0]) or 1
            elif scaling == "rank":
                center[column], scale[column], knot_scores[column] = _fit_normal_scores(values)
            else:
                center[column] = values.mean(dtype=float)
                scale[column] = values.std(dtype=float)
        scale = np.maximum(scale, _MIN_SCALE)
        return cls(center, scale, knot_scores if scaling == "rank" else None)

    @classmethod
    def from_ranks(cls, column_values: list[FloatArray]) -> Self:
        """Fit normal scores to columns that each have at least two distinct values."""
        fits = [_fit_normal_scores(values) for values in column_values]
        center = np.array([fit.center for fit in fits], dtype=np.float32)
        scale = np.array([fit.scale for fit in fits], dtype=np.float32)
        knot_scores = np.array([fit.knot_scores for fit in fits], dtype=np.float32)
        knot_scores = knot_scores.reshape(len(fits), len(_make_knots()))
        return cls(center, np.maximum(scale, _MIN_SCALE), knot_scores)

    def transform(self, column_index: IndexArray, values: Float32Array) -> Float32Array:
        """Scale ``values``, each as its column in ``column_index``."""
        with np.errstate(over="ignore"):
            scores = (values - self.center.take(column_index)) / self.scale.take(column_index)
            scores = scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        if self.knot_scores is None:
            return scores
        scores *= _KNOTS_PER_SIDE / (1 + np.abs(scores))  # now in knots from the median
        lower_knots = np.floor(scores)
        row_starts = column_index * self.knot_scores.shape[1]
        flat_index = lower_knots.astype(np.intp) + row_starts + _KNOTS_PER_SIDE
        lower_scores = self.knot_scores.take(flat_index)
        upper_scores = self.knot_scores.take(flat_index + 1)
        return lower_scores + (upper_scores - lower_scores) * (scores - lower_knots)

    def inverse_transform(self, scores: FloatArray, column_indices: IndexArray) -> Float64Array:
        """Convert ``(rows, columns)`` of scaled values to their original units."""
        z_scores = scores.astype(float)
        if self.knot_scores is not None:
            knots = _make_knots()
            for index, knot_scores in enumerate(self.knot_scores[column_indices]):
                # Beyond the training range the scores are constant, and so have no inverse.
                first = np.sum(knot_scores == knot_scores[0]) - 1
                last = len(knot_scores) - np.sum(knot_scores == knot_scores[-1])
                invertible = slice(first, last + 1)
                z_scores[:, index] = np.interp(
                    z_scores[:, index], knot_scores[invertible], knots[invertible]
                )
        return self.center[column_indices] + self.scale[column_indices] * z_scores


class _NormalScores(NamedTuple):
    center: float  # the median
    scale: float  # half the range from the 10th to the 90th percentile
    knot_scores: Float64Array


def _fit_normal_scores(values: FloatArray) -> _NormalScores:
    distinct_values, counts = np.unique(values.astype(float), return_counts=True)
    midranks = (np.cumsum(counts) - counts / 2) / len(values)
    low, median, high = np.interp([0.1, 0.5, 0.9], midranks, distinct_values)
    scale = np.float32((high - low) / 2)
    scores = ndtri(midranks.clip(_MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY))
    knot_scores = np.interp(median + scale * _make_knots(), distinct_values, scores)
    return _NormalScores(median, float(scale), knot_scores)


def _split_values_by_column(
    observations: SparseObservations, columns: ColumnMap
) -> list[Float32Array]:
    """Return each column's values. One-hot levels need no scaling, so theirs are omitted."""
    scaled_indices = np.flatnonzero((columns.role != "level").take(observations.column))
    column_index = observations.column[scaled_indices]
    # NumPy's stable sort of 16-bit integers is a radix sort.
    order = scaled_indices[np.argsort(column_index.astype(np.int16), kind="stable")]
    edges = np.cumsum(np.bincount(column_index, minlength=len(columns.name)))
    return np.split(observations.value[order], edges[:-1])


def _fit_joint_scale(components: Float32Array) -> tuple[Float64Array, float]:
    """Return the mean of each row of ``(components, observations)``, and one scale for all.

    Separate scales would amplify the weakest components to the size of the informative ones.
    """
    variance = components.var(axis=1, dtype=float).mean()
    mean_square = np.square(components, dtype=float).mean()
    scale = np.sqrt(max(variance, 1e-4 * mean_square)) or 1
    return components.mean(axis=1, dtype=float), scale


def _make_knots() -> Float64Array:
    """Return the z-scores at which ``z / (1 + |z|)`` is evenly spaced."""
    compressed = np.linspace(-1, 1, 2 * _KNOTS_PER_SIDE + 1)
    return compressed / np.maximum(1 - np.abs(compressed), 1e-4)
