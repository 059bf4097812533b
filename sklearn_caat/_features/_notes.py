"""Free-text notes are encoded as dense vectors or as hashed words."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer

from sklearn_caat._features._array_types import Float32Array, KeyArray, StringArray
from sklearn_caat._features._decomposition import (
    LSA_WIDTH,
    LsaEmbedding,
    Matrix,
    apply_tf_idf,
    compute_svd_components,
)
from sklearn_caat._features._hashing import MIN_PATIENTS, find_key_indices, hash_names
from sklearn_caat._persistence import register_storable

# In scripts without spaces each character is a word. So is a note of punctuation alone, so that no
# vocabulary is empty.
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = rf"[{_UNSPACED_SCRIPTS}]|[^\W{_UNSPACED_SCRIPTS}]+|^\W+$"


class TextEncoder(Protocol):
    """A scikit-learn transformer from a list of notes to a dense or sparse matrix."""

    def fit_transform(self, notes: list[str], /) -> Matrix: ...

    def transform(self, notes: list[str], /) -> Matrix: ...


@register_storable("notes")
@dataclass
class NoteEncoder:
    """Encodes notes by ``lsa``, or by a fitted ``transformer`` and its SVD ``components``.

    With neither, a note becomes the hashes of its words, which the network reads as tokens.
    """

    lsa: LsaEmbedding | None = None
    transformer: TextEncoder | None = None
    components: Float32Array | None = None
    word_pattern: str = _WORD_PATTERN

    @property
    def emits_tokens(self) -> bool:
        return self.lsa is None and self.transformer is None

    @classmethod
    def fit_encode(
        cls,
        notes: pd.Series,
        note_incidence: sparse.csr_array,
        transformer: TextEncoder | None,
        use_tokens: bool,
    ) -> tuple[Self, pd.DataFrame]:
        """Fit on distinct notes and encode them. ``note_incidence`` is ``(patients, notes)``."""
        if transformer is not None:
            transformer = clone(transformer)
            matrix = _validate_encoder_output(transformer.fit_transform(notes.tolist()), len(notes))
            components = compute_svd_components(lambda: [matrix], matrix.shape[1], LSA_WIDTH)
            vectors = pd.DataFrame(matrix @ components, index=notes.index)
            return cls(transformer=transformer, components=components), vectors
        if use_tokens:
            encoder = cls()
            return encoder, encoder.encode(notes)
        counts, keys = _count_words(notes, _WORD_PATTERN)
        patient_counts = np.bincount((note_incidence @ counts).indices, minlength=len(keys))
        lsa = LsaEmbedding.fit(counts, keys, eligible_mask=patient_counts >= MIN_PATIENTS)
        return cls(lsa=lsa), pd.DataFrame(lsa.embed(counts, keys), index=notes.index)

    def encode(self, notes: pd.Series) -> pd.DataFrame:
        """Return a row per note: its vector, or one cell with the array of its word hashes."""
        if self.transformer is not None:
            assert self.components is not None
            output = self.transformer.transform(notes.tolist())
            matrix = _validate_encoder_output(output, len(notes))
            return pd.DataFrame(matrix @ self.components, index=notes.index)
        counts, keys = _count_words(notes, self.word_pattern)
        if self.lsa is not None:
            return pd.DataFrame(self.lsa.embed(counts, keys), index=notes.index)
        # Truncated to 32 bits, the hashes take less memory than the text.
        word_keys = np.split(keys.astype(np.uint32)[counts.indices], counts.indptr[1:-1])
        return pd.Series(word_keys, index=notes.index, dtype=object).to_frame()

    def compute_tf_idf(
        self, notes: StringArray, note_incidence: sparse.csr_array
    ) -> sparse.csr_array:
        """Return each sample's TF-IDF of the words in ``lsa``, most frequent word first.

        ``note_incidence`` is ``(samples, notes)``.
        """
        assert self.lsa is not None
        counts, keys = _count_words(notes, self.word_pattern)
        column_indices = find_key_indices(keys, self.lsa.keys)
        counts.resize(len(notes), len(keys) + 1)  # absent words index this empty column with -1
        return apply_tf_idf(note_incidence @ counts[:, column_indices], self.lsa.idf.astype(float))


def _count_words(notes: Iterable[str], word_pattern: str) -> tuple[sparse.csr_array, KeyArray]:
    """Return the ``(notes, words)`` counts and the key of each word."""
    vectorizer = CountVectorizer(token_pattern=word_pattern, dtype=np.float32)
    counts = sparse.csr_array(vectorizer.fit_transform(notes))
    return counts, hash_names(vectorizer.get_feature_names_out())


def _validate_encoder_output(output: Matrix, note_count: int) -> Matrix:
    """Return the output of a ``text_encoder`` as a float32 matrix with a row per note."""
    matrix = sparse.csr_array(output) if sparse.issparse(output) else np.asarray(output)
    # The dtype is checked first, since the error of a failed conversion would quote a note.
    is_numeric = matrix.dtype.kind in "biuf"
    has_row_per_note = matrix.ndim == 2 and matrix.shape[0] == note_count
    if not (is_numeric and has_row_per_note and np.isfinite(matrix.sum(dtype=float))):
        raise ValueError(
            f"text_encoder returned shape {matrix.shape} for {note_count} notes. It must transform "
            "a list of strings into a row of finite numbers for each."
        )
    return matrix.astype(np.float32)
