"""Truncated SVDs that reduce words, rare codes and very wide modalities to a few dimensions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, sparse

from sklearn_caat._features._array_types import (
    Float32Array,
    FloatArray,
    IndexArray,
    KeyArray,
    MaskArray,
    StringArray,
)
from sklearn_caat._features._hashing import find_key_indices, hash_names
from sklearn_caat._persistence import register_storable
from sklearn_caat._records import DenseSequences, format_names

LSA_WIDTH = 30
PROJECTION_WIDTH = 64
MAX_VOCABULARY_SIZE = 20_000
_MAX_CHUNK_CELLS = 2**23
_SVD_OVERSAMPLING = 10
_SVD_RANK_TOLERANCE = 1e-4  # relative to the largest singular value
_LSA_PASS_COUNT = 8  # sparse counts have a flat spectrum, which needs more (but cheap) passes
_HASH_SIGNATURE_SCALE = np.float32(0.01)

type Matrix = FloatArray | sparse.csr_array


def make_incidence_matrix(
    row_indices: IndexArray, column_indices: IndexArray, column_count: int
) -> sparse.csr_array:
    """Count the occurrences of each (row, column) pair in a sparse matrix."""
    shape = row_indices.max(initial=0) + 1, column_count
    ones = np.ones(len(row_indices), dtype=np.float32)
    return sparse.csr_array((ones, (row_indices, column_indices)), shape=shape)


def compute_svd_components(
    make_chunks: Callable[[], Iterable[Matrix]],
    feature_count: int,
    component_count: int,
    pass_count: int = 3,
) -> Float32Array:
    """Return the leading right singular vectors of a matrix, by randomized subspace iteration.

    ``make_chunks()`` yields the matrix in chunks of rows, once per pass. The result has shape
    ``(feature_count, component_count)``, with zero columns beyond the matrix's rank.
    """
    basis_shape = feature_count, min(component_count + _SVD_OVERSAMPLING, feature_count)
    # A fixed seed makes the components a function of the data alone.
    basis = np.random.default_rng(0).standard_normal(basis_shape, dtype=np.float32)
    for _ in range(pass_count):
        product = sum(chunk.T @ (chunk @ basis) for chunk in make_chunks())
        basis = linalg.qr(product, mode="economic")[0]
    scores = np.vstack([chunk @ basis for chunk in make_chunks()])
    _, singular_values, rotation = linalg.svd(scores, full_matrices=False)
    is_within_rank = singular_values > _SVD_RANK_TOLERANCE * singular_values[0]
    rotation = rotation[is_within_rank][:component_count]
    components = np.zeros((feature_count, component_count), dtype=np.float32)
    components[:, : len(rotation)] = basis @ rotation.T
    return components


def apply_tf_idf(counts: sparse.csr_array, idf: FloatArray) -> sparse.csr_array:
    """Weight ``(documents, tokens)`` counts by sublinear TF-IDF, and give each row unit L2 norm."""
    weighted = counts.astype(idf.dtype)
    term_frequency = np.sign(weighted.data) * np.log1p(np.abs(weighted.data))
    weighted.data = term_frequency * idf[weighted.indices]
    norm = np.sqrt(weighted.power(2).sum(axis=1))
    weighted.data /= np.repeat(np.maximum(norm, 1e-12), np.diff(weighted.indptr))
    return weighted


@register_storable("lexicon")
@dataclass
class LsaEmbedding:
    """Latent semantic analysis of words or codes: TF-IDF followed by a truncated SVD."""

    keys: KeyArray  # per token, most frequent first
    idf: Float32Array
    vectors: Float32Array  # (tokens, components)

    @classmethod
    def fit(
        cls,
        counts: sparse.csr_array,
        keys: KeyArray,
        eligible_mask: MaskArray,
        square_idf: bool = False,
    ) -> Self:
        """Fit on ``(documents, tokens)`` counts, keeping only the tokens in ``eligible_mask``.

        ``square_idf`` prevents frequent tokens from taking every component.
        """
        document_counts = np.bincount(counts.indices, minlength=len(keys))
        vocabulary_size = min(int(eligible_mask.sum()), MAX_VOCABULARY_SIZE)
        selected_indices = np.lexsort((keys, -document_counts, ~eligible_mask))[:vocabulary_size]
        inverse_frequency = (1 + counts.shape[0]) / (1 + document_counts[selected_indices])
        idf = (1 + np.log(inverse_frequency)).astype(np.float32)
        if not vocabulary_size:
            return cls(keys[selected_indices], idf, np.empty((0, LSA_WIDTH), dtype=np.float32))
        if square_idf:
            idf *= idf / idf.mean()
        weighted = apply_tf_idf(counts[:, selected_indices], idf)
        vectors = compute_svd_components(
            lambda: [weighted], vocabulary_size, LSA_WIDTH, _LSA_PASS_COUNT
        )
        return cls(keys[selected_indices], idf, vectors)

    def embed(self, counts: sparse.csr_array, keys: KeyArray) -> Float32Array:
        """Embed each row of ``(documents, tokens)`` counts, whose tokens have these ``keys``."""
        # A small vector from the hash's bits lets an out-of-vocabulary token affect the result.
        bits = np.unpackbits(keys.astype("<u8").view(np.uint8).reshape(-1, 8), axis=1)
        vectors = (bits[:, : self.vectors.shape[1]] - np.float32(0.5)) * _HASH_SIGNATURE_SCALE
        fitted_indices = find_key_indices(self.keys, keys)
        is_fitted = fitted_indices >= 0
        vectors[is_fitted] += self.vectors[fitted_indices[is_fitted]]
        idf = np.ones(len(keys), dtype=np.float32)
        idf[is_fitted] = self.idf[fitted_indices[is_fitted]]
        # Sums in float64 do not depend on the order of tokens, which differs between cohorts.
        return (apply_tf_idf(counts, idf.astype(float)) @ vectors).astype(np.float32)


@register_storable("projection")
@dataclass
class Projection:
    """The leading principal components of a very wide modality, with mean imputation."""

    names: StringArray  # per feature
    mean: Float32Array
    components: Float32Array  # (features, components)
    bounds: Sequence[float]  # the minimum and maximum of all training values

    @classmethod
    def fit(cls, block: DenseSequences) -> Self:
        sums = np.zeros(len(block.names))
        counts = np.zeros(len(block.names))
        minimum = np.inf
        maximum = -np.inf
        for chunk in _iter_row_chunks(block):
            minimum = float(np.fmin.reduce(chunk, axis=None, initial=minimum))
            maximum = float(np.fmax.reduce(chunk, axis=None, initial=maximum))
            sums += np.nansum(chunk, axis=0, dtype=float)
            counts += (~np.isnan(chunk)).sum(axis=0)
        mean = (sums / np.maximum(counts, 1)).astype(np.float32)
        components = compute_svd_components(
            lambda: _iter_centered_chunks(block, mean), len(mean), PROJECTION_WIDTH
        )
        # A model file holds arrays in C order, and the order affects a product's rounding.
        components = np.ascontiguousarray(components[:, components.any(axis=0)])
        return cls(block.names, mean, components, (minimum, maximum))

    def align_features(self, block: DenseSequences, modality: str) -> Self:
        """Return this projection with its features in the order of ``block``."""
        if np.array_equal(self.names, block.names):
            return self
        order = find_key_indices(hash_names(self.names), hash_names(block.names))
        if len(order) != len(self.names) or (order < 0).any():
            differing_names = format_names(np.setxor1d(self.names, block.names))
            raise ValueError(
                f"Modality {modality!r} differs from the fitted one in {differing_names}. "
                "Pass the same features, with NaN where one was not measured."
            )
        return type(self)(block.names, self.mean[order], self.components[order], self.bounds)

    def embed(self, block: DenseSequences) -> FloatArray:
        """Return the ``(rows, components)`` scores of ``block``."""
        chunks = _iter_centered_chunks(block, self.mean)
        return np.vstack([chunk @ self.components for chunk in chunks])


def _iter_row_chunks(block: DenseSequences) -> Iterator[Float32Array]:
    """Yield copies of the rows of ``block``, in chunks of bounded size."""
    rows = block.get_row_indices()
    row_indices = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
    chunk_count = 1 + len(row_indices) * len(block.names) // _MAX_CHUNK_CELLS
    for chunk_indices in np.array_split(row_indices, chunk_count):
        yield block.values[chunk_indices]


def _iter_centered_chunks(block: DenseSequences, mean: Float32Array) -> Iterator[Float32Array]:
    for chunk in _iter_row_chunks(block):
        chunk -= mean
        chunk[np.isnan(chunk)] = 0
        yield chunk
