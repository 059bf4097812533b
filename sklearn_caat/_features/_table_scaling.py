"""A table of summary statistics is scaled so that one regularization penalty suits every column."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from sklearn_caat._features._array_types import Float32Array, IndexArray, MaskArray
from sklearn_caat._features._scaling import ColumnScaler
from sklearn_caat._persistence import register_storable

WORD_NAME_PATTERN = "word#[0-9a-f]{16}"
_MAX_FIT_ROWS = 20_000
_MAX_CHUNK_CELLS = 2**17
_WORD_WEIGHT = 3
_MAX_NORMAL_SCORE = 2.33  # the 99th percentile


@register_storable("table-scale")
@dataclass(frozen=True, eq=False)
class TableScaler:
    """Log-transforms counts and keeps words as TF-IDF, so that rare tokens stay small.

    Other columns become half their normal scores. A missing value becomes 0, as the median does.
    """

    # Pickles of `make_linear` hold these field names.
    is_word: MaskArray  # per column
    ranked: IndexArray  # the columns that become normal scores
    scale: ColumnScaler  # of those columns

    @classmethod
    def fit(cls, table: Float32Array, column_names: Iterable[str]) -> Self:
        """Fit on the output of `SummaryFeatures`, whose name suffixes identify the statistics."""
        names = pd.Index(column_names)
        subsample = table[:: len(table) // _MAX_FIT_ROWS + 1]
        is_word = np.asarray(names.str.fullmatch(WORD_NAME_PATTERN))
        is_count = names.str.endswith(("_count", "_total")) & ~np.isnan(subsample).any(axis=0)
        # A static covariate that is 1 or missing would have a single rank.
        is_varying = np.fmin.reduce(subsample, axis=0) < np.fmax.reduce(subsample, axis=0)
        ranked_columns = np.flatnonzero(~is_word & ~is_count & is_varying)
        column_values = [values[~np.isnan(values)] for values in subsample.T[ranked_columns]]
        return cls(is_word, ranked_columns, ColumnScaler.from_ranks(column_values))

    def __call__(self, table: Float32Array) -> Float32Array:
        """Return a scaled copy of ``table``, without missing values."""
        scaled = np.empty(table.shape, dtype=np.float32)
        chunk_size = _MAX_CHUNK_CELLS // table.shape[1] + 1
        for start in range(0, len(table), chunk_size):
            rows = slice(start, start + chunk_size)
            scaled[rows] = self._scale_rows(table[rows])
        return scaled

    def _scale_rows(self, rows: Float32Array) -> Float32Array:
        signed_logs = np.sign(rows) * np.log1p(abs(rows))
        scaled = np.where(self.is_word, _WORD_WEIGHT * rows, signed_logs)
        values = rows[:, self.ranked]
        scores = self.scale.transform(np.arange(len(self.ranked)), np.nan_to_num(values))
        scores = scores.clip(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE) / 2
        scaled[:, self.ranked] = np.where(np.isnan(values), 0, scores)
        return np.nan_to_num(scaled)
