"""The fitted map from variables to numeric feature columns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sklearn_caat._features._array_types import (
    FloatArray,
    IndexArray,
    KeyArray,
    MaskArray,
    StringArray,
)
from sklearn_caat._features._decomposition import LsaEmbedding, Projection
from sklearn_caat._features._hashing import combine_keys, find_key_indices
from sklearn_caat._features._notes import NoteEncoder
from sklearn_caat._features._observations import BlankColumns, ColumnValues, EventRows
from sklearn_caat._features._variable_table import VariableKind, VariableStatistics, VariableTable
from sklearn_caat._features._vocabulary import Vocabulary
from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import compute_offsets, concatenate_ranges, find_run_starts

SMALL_VOCABULARY_SIZE = 64  # variables
_MAX_RARE_Z_SCORE = 3


class RareEvents(NamedTuple):
    """Events without a feature column."""

    categories: EventRows  # of categorical variables and codes
    category_keys: KeyArray
    numbers: EventRows
    z_scores: FloatArray  # of the numbers; NaN for an event without a value


class RareCounts(NamedTuple):
    """The rare events of one modality, as a matrix for `LsaEmbedding`."""

    timestamp_indices: IndexArray
    counts: sparse.csr_array  # (timestamps, tokens)
    keys: KeyArray  # per token


@register_storable("columns")
@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnMap:
    """The feature columns, and everything needed to compute them from a cohort's values.

    ``role`` says what a column holds. Numbers and levels come first, in order of variable.

    ========  ===========================================================================
    number    A common numeric variable.
    level     The indicator of a common category or code.
    terms     The number of a modality's tokens: rare events, codes and words, which the
              default network embeds itself.
    rare      For other models, an LSA component of a modality's rare events.
    notes     A component of a modality's note vectors.
    wide      A principal component of a wide block.
    ========  ===========================================================================
    """

    variables: VariableTable
    statistics: VariableStatistics
    column_counts: IndexArray  # per variable: its numbers or levels; 0 if it is rare
    expected_names: Sequence[str]  # of common variables, to report absent ones

    # One entry per column.
    name: StringArray
    modality: StringArray
    role: StringArray
    level_keys: KeyArray  # 0 unless it is a level

    # By modality.
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    rare_embeddings: dict[str, LsaEmbedding | None] = field(default_factory=dict)  # None: tokens
    projections: dict[str, Projection | None]  # None for a wide block that is excluded

    note_encoder: NoteEncoder | None
    in_seconds: bool  # whether the training times were dates or durations
    has_nullable_variables: bool  # blanks were missing values in fit, so later ones are expected
    z_score_bin_edges: Sequence[float] = (-1.5, -0.5, 0.5, 1.5)  # to tokenize rare numbers

    @property
    def static(self) -> MaskArray:
        """Whether each column belongs to a static covariate."""
        return self.modality == "static"

    @property
    def variable_indices(self) -> IndexArray:
        """The variable of each number and level column."""
        return np.repeat(np.arange(len(self.variables)), self.column_counts)

    @property
    def has_large_vocabulary(self) -> bool:
        """Whether there are so many variables or codes that new ones are to be expected."""
        kind = self.variables.kind
        is_rare = np.isin(kind[self.column_counts == 0], [VariableKind.NUMERIC, VariableKind.CODE])
        return bool(is_rare.any() or np.sum(kind == VariableKind.CODE) > SMALL_VOCABULARY_SIZE)

    @property
    def has_word_tokens(self) -> bool:
        """Whether notes are read as tokens rather than as vectors."""
        return self.note_encoder is not None and self.note_encoder.emits_tokens

    def compute_group_ids(self) -> IndexArray:
        """Return an id per column, shared by a variable's levels and by a vector's components."""
        variable_indices = self.variable_indices
        vector_columns = slice(len(variable_indices), None)
        starts_vector = find_run_starts(self.role[vector_columns], self.modality[vector_columns])
        return np.append(variable_indices, len(self.variables) + np.cumsum(starts_vector))

    def find_columns(self, role: str, modality: str) -> IndexArray:
        """Return the indices of the columns with this ``role`` and ``modality``."""
        return np.flatnonzero((self.role == role) & (self.modality == modality))

    def get_variable_names(self) -> StringArray:
        """Return each variable's name, or None if only its hash is stored."""
        stored_names = np.array([*self.expected_names, *self.name], dtype=object)
        names = np.full(len(self.variables) + 1, None)  # the last absorbs index -1
        for is_static in (False, True):
            keys = self.variables.compute_keys(stored_names, is_static)
            names[find_key_indices(self.variables.keys, keys)] = stored_names
        return names[:-1]

    def select_unknown_categories(self, rows: EventRows, strings: StringArray) -> EventRows:
        """Select the events whose category has no column and is in no vocabulary."""
        rows = self.variables.select_kinds(rows, VariableKind.CATEGORICAL)
        fitted_keys = [self.level_keys]
        fitted_keys += [lsa.keys for lsa in self.rare_embeddings.values() if lsa is not None]
        fitted_keys += [vocabulary.keys for vocabulary in self.vocabularies.values()]
        keys = self.variables.compute_level_keys(rows, strings)
        return rows[~np.isin(keys, np.concatenate(fitted_keys))]

    def encode_numbers(self, rows: EventRows) -> ColumnValues:
        """Return the values of the number columns."""
        is_number = (self.variables.kind == VariableKind.NUMERIC) & (self.column_counts > 0)
        rows = rows[is_number.take(rows.variable)]
        column = compute_offsets(self.column_counts).take(rows.variable)
        return ColumnValues(rows.timestamp_index, column, rows.value)

    def encode_levels(self, rows: EventRows, strings: StringArray) -> list[ColumnValues]:
        """Multi-hot encode each variable at each of its timestamps. Return [] without levels."""
        level_columns = np.flatnonzero(self.role == "level")
        if not len(level_columns):
            return []
        has_levels = (self.variables.kind != VariableKind.NUMERIC) & (self.column_counts > 0)
        rows = rows[has_levels.take(rows.variable)]
        # A group is the events of one variable at one timestamp. It sets all the variable's levels.
        starts_group = find_run_starts(rows.timestamp_index, rows.variable)
        group_variables = rows.variable[starts_group]
        first_columns = compute_offsets(self.column_counts)[group_variables]
        level_counts = self.column_counts[group_variables]

        keys = self.variables.compute_level_keys(rows, strings)
        level_index = find_key_indices(self.level_keys[level_columns], keys)
        group_offsets = compute_offsets(level_counts) - first_columns
        value_index = group_offsets[np.cumsum(starts_group) - 1] + level_columns[level_index]
        value = np.zeros(level_counts.sum(), dtype=np.float32)
        value[value_index[level_index >= 0]] = 1
        timestamp_index = np.repeat(rows.timestamp_index[starts_group], level_counts)
        column = concatenate_ranges(first_columns, level_counts)
        return [ColumnValues(timestamp_index, column, value)]

    def find_blank_columns(self, blanks: EventRows) -> BlankColumns:
        """Expand each event in `EventBatch.blanks` to all the columns of its variable."""
        column_counts = self.column_counts[blanks.variable]
        first_columns = compute_offsets(self.column_counts)[blanks.variable]
        column = concatenate_ranges(first_columns, column_counts)
        return BlankColumns(blanks.timestamp_index.repeat(column_counts), column)

    def select_rare_numbers(self, rows: EventRows) -> EventRows:
        """Select the events of numeric variables that have no column."""
        is_rare = (self.variables.kind == VariableKind.NUMERIC) & (self.column_counts == 0)
        return rows[is_rare[rows.variable]]

    def select_rare_events(
        self, rows: EventRows, strings: StringArray, include_common_codes: bool
    ) -> RareEvents:
        """Select the categories, codes and numbers that have no column."""
        variables = self.variables
        categories = variables.select_kinds(rows, VariableKind.CATEGORICAL, VariableKind.CODE)
        keys = variables.compute_level_keys(categories, strings)
        variable_indices = self.variable_indices
        common_keys = self.level_keys[: len(variable_indices)]
        if include_common_codes:
            common_keys = common_keys[variables.kind[variable_indices] != VariableKind.CODE]
        is_rare = ~np.isin(keys, common_keys)

        numbers = self.select_rare_numbers(rows)
        std = np.where(self.statistics.std > 0, self.statistics.std, 1)
        deviations = numbers.value - self.statistics.mean[numbers.variable]
        z_scores = deviations / std[numbers.variable]
        return RareEvents(categories[is_rare], keys[is_rare], numbers, z_scores)

    def count_rare_events(
        self, rows: EventRows, strings: StringArray, modalities: Collection[str]
    ) -> dict[str, RareCounts]:
        """Tabulate the events that have no column, for each of the ``modalities``."""
        if not modalities:
            return {}
        categories, category_keys, numbers, z_scores = self.select_rare_events(
            rows, strings, include_common_codes=False
        )
        # A rare number is two tokens: its presence, with weight 1, and its z-score.
        number_keys = self.variables.keys[numbers.variable]
        presence_keys = combine_keys(number_keys, 0)
        keys = np.concatenate([category_keys, presence_keys, combine_keys(number_keys, 1)])
        score_weights = np.nan_to_num(z_scores).clip(-_MAX_RARE_Z_SCORE, _MAX_RARE_Z_SCORE)
        weights = np.concatenate([np.ones(len(categories) + len(numbers)), score_weights])
        parts = categories, numbers, numbers
        timestamp_index = np.concatenate([part.timestamp_index for part in parts])
        variable = np.concatenate([part.variable for part in parts])

        tables = {}
        for modality in modalities:
            is_selected = self.variables.is_in_modality(variable, modality)
            row, timestamp_indices = pd.factorize(timestamp_index[is_selected], sort=True)
            token, token_keys = pd.factorize(keys[is_selected])
            shape = len(timestamp_indices), len(token_keys)
            counts = sparse.csr_array((weights[is_selected], (row, token)), shape=shape)
            is_category = np.isin(token_keys, category_keys)
            counts.data[is_category[counts.indices]] = 1  # a repeated code counts once
            tables[modality] = RareCounts(timestamp_indices, counts, token_keys)
        return tables
