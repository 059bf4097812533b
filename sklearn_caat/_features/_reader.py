"""A cohort's samples are read through a `ColumnMap` into sparse observations."""

import copy
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._features._array_types import IndexArray
from sklearn_caat._features._classified_values import ClassifiedValues, ValueType
from sklearn_caat._features._column_map import ColumnMap
from sklearn_caat._features._decomposition import LSA_WIDTH
from sklearn_caat._features._hashing import combine_keys
from sklearn_caat._features._observations import (
    ColumnValues,
    EventBatch,
    EventRows,
    SparseObservations,
    TokenOccurrences,
)
from sklearn_caat._features._prefixes import PrefixGroups
from sklearn_caat._features._variable_mapping import VariableMapping
from sklearn_caat._features._variable_table import VariableKind
from sklearn_caat._ragged import (
    concatenate_arrays,
    find_distinct_pairs,
    find_run_starts,
    split_into_chunks,
)

_NOTE_BATCH_SIZE = 20_000
_NOTE_LENGTH_SAMPLE_SIZE = 1000


class ObservationReader:
    """Reads any samples of a cohort. Constructing it encodes each distinct note once.

    ``encoded_notes``, indexed by string index, holds notes that need no second encoding.
    """

    def __init__(
        self,
        columns: ColumnMap,
        mapping: VariableMapping,
        encoded_notes: pd.DataFrame | None = None,
    ) -> None:
        self.columns = columns
        self.mapping = mapping
        blocks = mapping.values.X.blocks
        self._projections = {
            modality: projection.align_features(blocks[modality], modality)
            for modality, projection in columns.projections.items()
            if projection is not None and modality in blocks
        }
        self.encoded_notes = _encode_notes(columns, mapping, encoded_notes)

    @property
    def values(self) -> ClassifiedValues:
        return self.mapping.values

    def take(self, sample_indices: IndexArray) -> Self:
        """Select samples, at a cost that does not depend on the size of the cohort."""
        subset = copy.copy(self)
        subset.mapping = replace(self.mapping, values=self.values.take(sample_indices))
        return subset

    def split_samples(self, max_size: int, min_size_per_row: float = 1) -> list[IndexArray]:
        """Split the samples into chunks of about ``max_size`` observations."""
        max_rows = self._estimate_max_rows(max_size, min_size_per_row)
        return split_into_chunks(self.values.row_counts, max_rows)

    def split_prefix_groups(self, max_size: int, min_size_per_row: float = 1) -> list[PrefixGroups]:
        """Split likewise, by whole records. Return [] unless samples share a record."""
        groups = self.values.prefix_groups
        if groups is None:
            return []
        max_rows = self._estimate_max_rows(max_size, min_size_per_row)
        # The last step of each prefix costs as much as one observation of every column.
        last_step_costs = groups.sizes * (len(self.columns.name) * max_rows / max_size)
        record_costs = self.values.row_counts[groups.longest_indices] + last_step_costs.astype(int)
        return groups.split_records(record_costs, max_rows)

    def _estimate_max_rows(self, max_size: int, min_size_per_row: float) -> int:
        """Estimate how many input rows yield ``max_size`` observations."""
        columns = self.columns
        # A row that becomes a vector usually shares it with other rows.
        sizes = np.where(columns.column_counts > 0, columns.column_counts, LSA_WIDTH // 4)
        if self.encoded_notes is not None and columns.has_word_tokens:
            stride = len(self.encoded_notes) // _NOTE_LENGTH_SAMPLE_SIZE + 1
            mean_word_count = int(self.encoded_notes[0].iloc[::stride].map(len).mean())
            sizes[columns.variables.kind == VariableKind.TEXT] += mean_word_count
        row_counts = self.mapping.sum_by_fitted_variable(self.values.counts)
        mean_size = sizes @ row_counts / max(row_counts.sum(), 1)
        return max(1, int(max_size / max(mean_size, min_size_per_row, 1)))

    def read_observations(
        self, sample_indices: IndexArray, events: EventBatch | None = None
    ) -> SparseObservations:
        """Compute the samples' feature values. Pass their ``events`` if already gathered."""
        columns = self.columns
        if events is None:
            events = self.mapping.gather_events(sample_indices)
        rows = events.rows
        parts = [
            columns.encode_numbers(rows),
            *columns.encode_levels(rows, self.values.strings),
            *self._iter_timestamp_note_means(rows),
        ]
        if len(events.blanks):  # a rare variable's presence is a token, even without a value
            rows = EventRows.concatenate([rows, columns.select_rare_numbers(events.blanks)])
        tokens = self.list_tokens(rows, columns.vocabularies)
        for modality, occurrences in tokens.items():
            timestamp_indices, counts = np.unique(occurrences.timestamp_index, return_counts=True)
            parts.append(self._flatten_vectors(timestamp_indices, counts, "terms", modality))
        parts += self._iter_rare_embeddings(rows)
        for modality, timestamp_indices in events.projected_timestamps.items():
            block = self.values.X.blocks[modality].take(sample_indices)
            vectors = self._projections[modality].embed(block)
            parts.append(self._flatten_vectors(timestamp_indices, vectors, "wide", modality))
        timestamp_index, column, value = map(concatenate_arrays, zip(*parts, strict=True))
        return SparseObservations(
            sample_count=len(sample_indices),
            sample_index=events.sample_index,
            time=events.time,
            timestamp_index=timestamp_index,
            column=column,
            value=value.astype(np.float32),
            tokens=tokens,
            blanks=columns.find_blank_columns(events.blanks),
        )

    def list_tokens(
        self, rows: EventRows, modalities: Collection[str]
    ) -> dict[str, TokenOccurrences]:
        """List each modality's codes and words, and its categories and numbers without a column."""
        if not modalities:
            return {}
        columns = self.columns
        categories, category_keys, numbers, z_scores = columns.select_rare_events(
            rows, self.values.strings, include_common_codes=True
        )
        # A rare number is two tokens: its presence, and the bin of its z-score.
        number_keys = columns.variables.keys[numbers.variable]
        bins = np.where(np.isnan(z_scores), 0, 1 + np.digitize(z_scores, columns.z_score_bin_edges))
        parts = [
            (categories.timestamp_index, categories.variable, category_keys),
            (numbers.timestamp_index, numbers.variable, combine_keys(number_keys, 0)),
            (numbers.timestamp_index, numbers.variable, combine_keys(number_keys, bins)),
        ]
        notes = columns.variables.select_kinds(rows, VariableKind.TEXT)
        if self.encoded_notes is not None and columns.has_word_tokens and len(notes):
            note_indices = self.encoded_notes.index.searchsorted(notes.string_index)
            word_keys = self.encoded_notes[0].take(note_indices).tolist()
            word_counts = list(map(len, word_keys))
            word_timestamps = notes.timestamp_index.repeat(word_counts)
            word_variables = notes.variable.repeat(word_counts)
            parts.append((word_timestamps, word_variables, np.concatenate(word_keys)))
        timestamp_index, variable, keys = map(np.concatenate, zip(*parts, strict=True))

        tokens = {}
        for modality in modalities:
            selected_indices = np.flatnonzero(columns.variables.is_in_modality(variable, modality))
            key_index, distinct_keys = pd.factorize(keys[selected_indices], sort=True)
            token_timestamps, key_index = find_distinct_pairs(
                timestamp_index[selected_indices], key_index, len(distinct_keys)
            )
            tokens[modality] = TokenOccurrences(token_timestamps, distinct_keys[key_index])
        return tokens

    def _iter_rare_embeddings(self, rows: EventRows) -> Iterator[ColumnValues]:
        """Embed the rare events that each modality has at each timestamp."""
        embeddings = {
            modality: embedding
            for modality, embedding in self.columns.rare_embeddings.items()
            if embedding is not None
        }
        tables = self.columns.count_rare_events(rows, self.values.strings, embeddings)
        for modality, (timestamp_indices, counts, keys) in tables.items():
            vectors = embeddings[modality].embed(counts, keys)
            yield self._flatten_vectors(timestamp_indices, vectors, "rare", modality)

    def _iter_timestamp_note_means(self, rows: EventRows) -> Iterator[ColumnValues]:
        """Average the note vectors that each modality has at each timestamp."""
        if self.encoded_notes is None or self.columns.has_word_tokens:
            return
        variables = self.columns.variables
        rows = variables.select_kinds(rows, VariableKind.TEXT)
        row_modalities = variables.modality_indices[rows.variable]
        for modality_index in np.unique(row_modalities):
            notes = rows[row_modalities == modality_index]
            note_indices = self.encoded_notes.index.searchsorted(notes.string_index)
            vectors = self.encoded_notes.take(note_indices).to_numpy(float)
            starts = np.flatnonzero(find_run_starts(notes.timestamp_index))
            note_counts = np.diff(starts, append=len(vectors))
            means = np.add.reduceat(vectors, starts) / note_counts[:, None]
            modality = variables.modality_names[modality_index]
            yield self._flatten_vectors(notes.timestamp_index[starts], means, "notes", modality)

    def _flatten_vectors(
        self, timestamp_indices: IndexArray, vectors: NDArray[np.number], role: str, modality: str
    ) -> ColumnValues:
        """Convert one vector per timestamp to values of the columns with this role and modality."""
        column_indices = self.columns.find_columns(role, modality)
        return ColumnValues(
            timestamp_index=np.repeat(timestamp_indices, len(column_indices)),
            column=np.tile(column_indices, len(timestamp_indices)),
            value=vectors.ravel(),
        )


def _encode_notes(
    columns: ColumnMap, mapping: VariableMapping, encoded_notes: pd.DataFrame | None
) -> pd.DataFrame | None:
    """Encode the distinct notes that are visible to a sample and not yet in ``encoded_notes``."""
    values = mapping.values
    is_text_variable = np.append(columns.variables.kind == VariableKind.TEXT, False)
    is_note = is_text_variable[mapping.target_indices]
    is_note[:, ValueType.BLANK] = False
    if columns.note_encoder is None or not values.counts[is_note].any():
        return None
    is_pending = np.zeros(len(values.strings), dtype=bool)
    for events in values.records.events.iter_chunks():
        flat_index, _, string_index = values.classify_events(events)
        is_pending[string_index[is_note.take(flat_index)]] = True
    parts = []
    if encoded_notes is not None:
        parts.append(encoded_notes)
        is_pending[encoded_notes.index] = False
    pending_indices = np.flatnonzero(is_pending)
    if not len(pending_indices):
        return encoded_notes
    for start in range(0, len(pending_indices), _NOTE_BATCH_SIZE):
        string_indices = pending_indices[start : start + _NOTE_BATCH_SIZE]
        notes = pd.Series(values.strings[string_indices], index=string_indices, dtype=object)
        parts.append(columns.note_encoder.encode(notes))
    return pd.concat(parts).sort_index()
