"""Records become BEHRT's token sequences: ``CLS static... visit... SEP visit... SEP``."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from sklearn_caat._features import ColumnMap, PreprocessedCohort, StepTable
from sklearn_caat._networks import AGE_BUCKET_COUNT, CLS, SEP, SPECIAL_TOKEN_COUNT, SequenceDataset
from sklearn_caat._ragged import compute_offsets, compute_run_positions, find_run_starts

_BIN_COUNT = 10  # quantile bins, and so tokens, of a numeric column
_BIN_TOLERANCE = 1e-3  # so that rounding cannot move a value on a bin's edge into the bin below
_MAX_COMPONENTS = 5  # tokenised, of each reduction of notes, rare codes or a wide modality
_AGE_SCALE = 16  # age buckets are one step wide at first, and twice that after this many steps
_CHUNK_SIZE = 2**16


@dataclass(frozen=True)
class _Tokens:
    """Token ids, each with the index of its visit among all visits of a chunk of samples."""

    ids: NDArray[np.integer]
    visit_indices: NDArray[np.integer]

    def select(self, selection: NDArray[np.integer] | NDArray[np.bool_]) -> "_Tokens":
        return _Tokens(self.ids[selection], self.visit_indices[selection])


@dataclass(frozen=True)
class _TokenizedChunk:
    rows: NDArray[np.integer]  # (tokens, 3): token id, age bucket and visit position
    lengths: NDArray[np.integer]  # rows per sample
    dropped_counts: NDArray[np.integer]  # tokens per sample that exceeded ``max_tokens``


def compute_vocabulary_size(columns: ColumnMap) -> int:
    """Return the number of token ids, special tokens included."""
    return SPECIAL_TOKEN_COUNT + int(_count_tokens_per_column(columns).sum())


def tokenize_records(preprocessed: PreprocessedCohort, max_tokens: int) -> SequenceDataset:
    """Return rows of (token id, age bucket, visit position), without the oldest excess visits."""
    columns = preprocessed.columns
    token_counts = _count_tokens_per_column(columns)
    tables = map(preprocessed.build_step_table, preprocessed.split_samples(_CHUNK_SIZE))
    chunks = [_tokenize_chunk(table, token_counts, columns.static, max_tokens) for table in tables]
    rows = np.concatenate([chunk.rows for chunk in chunks])
    lengths = np.concatenate([chunk.lengths for chunk in chunks])
    dropped_counts = np.concatenate([chunk.dropped_counts for chunk in chunks])
    if dropped_counts.any():
        dropped_fraction = dropped_counts.sum() / (dropped_counts.sum() + len(rows))
        warnings.warn(
            f"{np.count_nonzero(dropped_counts)} record(s) lose their oldest visits to max_tokens="
            f"{max_tokens}: {dropped_fraction:.1%} of all tokens. Raise max_tokens, or use a "
            "longer step.",
            stacklevel=2,
        )
    return SequenceDataset.from_lengths(rows, lengths)


def _count_tokens_per_column(columns: ColumnMap) -> NDArray[np.integer]:
    """Return 1 for a category level, 0 for a minor component, and otherwise the number of bins."""
    token_counts = np.where(columns.role == "level", 1, _BIN_COUNT)
    component_mask = ~np.isin(columns.role, ["number", "level"])
    reductions = zip(columns.role[component_mask], columns.modality[component_mask], strict=True)
    for role, modality in set(reductions):
        token_counts[columns.find_columns(role, modality)[_MAX_COMPONENTS:]] = 0
    return token_counts


def _tokenize_chunk(
    table: StepTable,
    token_counts: NDArray[np.integer],
    static_column_mask: NDArray[np.bool_],
    max_tokens: int,
) -> _TokenizedChunk:
    visit_counts = table.steps.lengths
    sample_count = len(visit_counts)
    visit_samples = np.repeat(np.arange(sample_count), visit_counts)  # each visit's sample index

    tokens, column_indices = _tokenize_observations(table, token_counts)
    is_static = static_column_mask[column_indices]
    static_tokens = tokens.select(is_static)
    timed_tokens = _append_separators(tokens.select(~is_static), len(visit_samples))

    token_samples = visit_samples[timed_tokens.visit_indices]
    retained_mask, first_visits = _select_latest_visits(
        timed_tokens.visit_indices, visit_samples, visit_counts, max_tokens
    )
    timed_tokens = timed_tokens.select(retained_mask)

    # CLS and the static covariates take the age and position of the first retained visit.
    static_visits = first_visits[visit_samples[static_tokens.visit_indices]]
    visit_indices = np.concatenate([first_visits, static_visits, timed_tokens.visit_indices])
    token_ids = np.concatenate([np.full(sample_count, CLS), static_tokens.ids, timed_tokens.ids])
    sample_indices = visit_samples[visit_indices]
    age_buckets = _compute_age_buckets(table.steps.elapsed[visit_indices])
    visit_positions = visit_indices - first_visits[sample_indices]
    rows = np.column_stack([token_ids, age_buckets, visit_positions])
    return _TokenizedChunk(
        rows=rows[np.argsort(sample_indices, kind="stable")],
        lengths=np.bincount(sample_indices, minlength=sample_count),
        dropped_counts=np.bincount(token_samples[~retained_mask], minlength=sample_count),
    )


def _tokenize_observations(
    table: StepTable, token_counts: NDArray[np.integer]
) -> tuple[_Tokens, NDArray[np.integer]]:
    """Return a token for each column's last value in each visit, and each token's column index."""
    latest_indices = table.find_last_observations()  # -1 where a visit did not record a column
    visit_indices, column_indices = np.nonzero((latest_indices >= 0) & (token_counts > 0))
    values = table.value[latest_indices[visit_indices, column_indices]]
    bin_counts = token_counts[column_indices]
    # Numeric values are normal scores, so equal intervals of their CDF are quantile bins.
    bin_indices = (ndtr(values) * _BIN_COUNT + _BIN_TOLERANCE).astype(int).clip(max=bin_counts - 1)
    token_ids = SPECIAL_TOKEN_COUNT + compute_offsets(token_counts)[column_indices] + bin_indices
    is_present = (bin_counts > 1) | (values > 0.5)  # a one-hot column of 0 has no token
    return _Tokens(token_ids, visit_indices).select(is_present), column_indices[is_present]


def _append_separators(tokens: _Tokens, visit_count: int) -> _Tokens:
    """Sort ``tokens`` by visit, and end every visit with ``SEP``."""
    token_ids = np.append(tokens.ids, np.full(visit_count, SEP))
    visit_indices = np.append(tokens.visit_indices, np.arange(visit_count))
    return _Tokens(token_ids, visit_indices).select(np.argsort(visit_indices, kind="stable"))


def _select_latest_visits(
    token_visits: NDArray[np.integer],
    visit_samples: NDArray[np.integer],
    visit_counts: NDArray[np.integer],
    max_tokens: int,
) -> tuple[NDArray[np.bool_], NDArray[np.integer]]:
    """Select each sample's latest whole visits that have at most ``max_tokens`` tokens in all.

    Return a mask of the retained tokens, and the index of each sample's first retained visit.
    """
    sample_count = len(visit_counts)
    lengths = np.bincount(visit_samples[token_visits], minlength=sample_count)
    remaining_counts = np.repeat(lengths, lengths) - compute_run_positions(lengths)
    last_visits = np.cumsum(visit_counts) - 1
    visit_mask = remaining_counts[find_run_starts(token_visits)] <= max_tokens
    visit_mask[last_visits] = True  # if the last visit alone is too long, its end is retained
    token_mask = visit_mask[token_visits] & (remaining_counts <= max_tokens)
    retained_counts = np.bincount(visit_samples[visit_mask], minlength=sample_count)
    return token_mask, last_visits + 1 - retained_counts


def _compute_age_buckets(elapsed_steps: NDArray[np.floating]) -> NDArray[np.integer]:
    """Bucket ages on a logarithmic scale, so that years of steps fit in the embedding table."""
    buckets = np.rint(_AGE_SCALE * np.log1p(elapsed_steps / _AGE_SCALE)).astype(int)
    return buckets.clip(max=AGE_BUCKET_COUNT - 1)
