"""A `ColumnMap` is fitted on a random subset of a training cohort."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from sklearn_caat._features._array_types import IndexArray, MaskArray, StringArray
from sklearn_caat._features._classified_values import ClassifiedValues, is_wide_block
from sklearn_caat._features._column_map import ColumnMap
from sklearn_caat._features._common_columns import select_common_columns
from sklearn_caat._features._decomposition import (
    LSA_WIDTH,
    LsaEmbedding,
    Projection,
    make_incidence_matrix,
)
from sklearn_caat._features._notes import NoteEncoder, TextEncoder
from sklearn_caat._features._reader import ObservationReader
from sklearn_caat._features._variable_fitting import (
    SCAN_CHUNK_ROWS,
    FitSubset,
    build_variable_table,
    compute_variable_statistics,
    list_training_variables,
)
from sklearn_caat._features._variable_mapping import VariableMapping
from sklearn_caat._features._variable_table import VariableKind, VariableTable
from sklearn_caat._features._vocabulary import Vocabulary
from sklearn_caat._ragged import compute_offsets, draw_sample_indices, split_into_chunks
from sklearn_caat._records import format_names, to_list
from sklearn_caat.cohort import Cohort

MAX_FIT_ROWS = 2**23  # if all rows are common numbers
_NON_NUMBER_ROW_COST = 8  # the memory that any other row needs, relative to a number
_CHARACTERS_PER_WORD = 8
_NOTE_LENGTH_SAMPLE_SIZE = 1000
_MIN_OCCURRENCES = 100  # of a variable in the subset, if the cohort has as many


class _Vector(NamedTuple):
    """Adjacent columns with one role and modality."""

    role: str
    modality: str
    width: int


def fit_column_map(
    X: Cohort,
    modalities: str | Iterable[str] | None,
    text_encoder: TextEncoder | None,
    max_columns: int,
    use_tokens: bool,
) -> tuple[ObservationReader, FitSubset]:
    """Return a reader of ``X`` through the fitted columns, and the subset they were fitted on.

    Up to ``max_columns`` numeric variables get a column each, and half as many categories and
    codes; static covariates have the same budget again. The rest are rare. With ``use_tokens``,
    rare events, codes and notes become tokens for the network; otherwise they become vectors.
    """
    selected_modalities = _resolve_modalities(X, modalities)
    projections = _fit_projections(X, selected_modalities)
    values = ClassifiedValues(X, X.schema, wide_modalities=projections)
    listing = list_training_variables(X, values, selected_modalities)
    projected_modalities = [name for name, projection in projections.items() if projection]
    mapping = VariableMapping.from_keys(values, listing.keys, listing.kind, projected_modalities)

    sample_indices = _sample_fit_subset(listing.kind, mapping, max_columns, use_tokens)
    events = mapping.gather_events(sample_indices)
    patient_index = pd.factorize(X.groups[sample_indices])[0][events.sample_index]
    subset = FitSubset(sample_indices, events, patient_index)

    variables = build_variable_table(X, listing, subset)
    statistics = compute_variable_statistics(variables, listing.unit, mapping, subset)
    common = select_common_columns(variables, statistics, mapping, subset, max_columns)
    note_encoder, encoded_notes = _fit_note_encoder(
        variables, subset, X.strings, text_encoder, use_tokens
    )
    columns = ColumnMap(
        variables=variables,
        statistics=statistics,
        column_counts=common.column_counts,
        expected_names=common.expected_names,
        name=common.name,
        modality=common.modality,
        role=common.role,
        level_keys=common.level_keys,
        projections=projections,
        note_encoder=note_encoder,
        in_seconds=X.clock.in_seconds,
        has_nullable_variables=listing.has_nullable_variables,
    )

    # What is rare depends on the common columns, so the vector columns are fitted through them.
    rare_modalities = variables.list_modalities(common.has_rare_events)
    if use_tokens:
        reader = ObservationReader(columns, mapping, encoded_notes)
        encoded_notes = reader.encoded_notes
        vocabularies = _fit_vocabularies(reader, subset, common.has_rare_events)
        columns = _append_vector_columns(columns, vocabularies, dict.fromkeys(rare_modalities))
    else:
        rare_embeddings = _fit_rare_embeddings(columns, subset, X.strings, rare_modalities)
        columns = _append_vector_columns(columns, {}, rare_embeddings)
    if not len(columns.name):
        raise ValueError("The cohort holds no values. Check its value columns and any cut-off.")
    return ObservationReader(columns, mapping, encoded_notes), subset


def _resolve_modalities(X: Cohort, modalities: str | Iterable[str] | None) -> list[str]:
    names = list(X.modalities) if modalities is None else to_list(modalities)
    unknown_names = [name for name in names if name not in X.modalities]
    if unknown_names:
        raise ValueError(
            f"modalities names {format_names(unknown_names)}, but the cohort has "
            f"{format_names(X.modalities)}. Choose from those."
        )
    return names


def _fit_projections(X: Cohort, selected_modalities: list[str]) -> dict[str, Projection | None]:
    """Return a projection for each wide block, or None if it is not selected or is empty."""
    return {
        name: Projection.fit(block) if name in selected_modalities and block.sizes.any() else None
        for name, block in X.blocks.items()
        if is_wide_block(block)
    }


def _sample_fit_subset(
    kinds: IndexArray, mapping: VariableMapping, max_columns: int, use_tokens: bool
) -> IndexArray:
    """Draw samples up to a memory budget, then add some with the underrepresented variables."""
    values = mapping.values
    total_counts = mapping.sum_by_fitted_variable(values.counts)
    row_costs = _estimate_row_costs(kinds, values.strings, max_columns, use_tokens)
    max_rows = MAX_FIT_ROWS * (total_counts.sum() + 1) / (row_costs @ total_counts + 1)
    sample_indices = draw_sample_indices(values.row_counts, max_rows)
    if len(sample_indices) == len(values.X):
        return sample_indices
    subset_counts = values.count_value_types(values.X[sample_indices])
    required_counts = np.minimum(total_counts, _MIN_OCCURRENCES)
    is_underrepresented = mapping.sum_by_fitted_variable(subset_counts) < required_counts
    too_rare_for_a_column = np.argsort(-total_counts, kind="stable")[2 * max_columns :]
    is_underrepresented[too_rare_for_a_column] = False
    if not is_underrepresented.any():
        return sample_indices
    extra_indices = _draw_samples_with_variables(mapping, is_underrepresented)
    is_within_budget = compute_offsets(values.row_counts[extra_indices]) < max_rows / 2
    return np.union1d(sample_indices, extra_indices[is_within_budget])


def _estimate_row_costs(
    kinds: IndexArray, strings: StringArray, max_columns: int, use_tokens: bool
) -> IndexArray:
    """Estimate the memory that a row of each variable needs, relative to a common number."""
    is_numeric = kinds == VariableKind.NUMERIC
    costs = np.where(is_numeric & (is_numeric.sum() <= max_columns), 1, _NON_NUMBER_ROW_COST)
    is_note = kinds == VariableKind.TEXT
    if use_tokens and is_note.any():  # each word becomes a row
        texts = strings[:: len(strings) // _NOTE_LENGTH_SAMPLE_SIZE + 1]
        costs[is_note] += sum(map(len, texts)) // (_CHARACTERS_PER_WORD * len(texts))
    return costs


def _draw_samples_with_variables(mapping: VariableMapping, variable_mask: MaskArray) -> IndexArray:
    """Draw up to `_MIN_OCCURRENCES` samples with each marked variable, in round-robin order."""
    variable_count = len(variable_mask)
    pair_ids = []  # of distinct (sample, variable) pairs
    for chunk in split_into_chunks(mapping.values.row_counts, SCAN_CHUNK_ROWS):
        events = mapping.gather_events(chunk)
        rows = events.rows[variable_mask[events.rows.variable]]
        sample_index = chunk[events.sample_index[rows.timestamp_index]]
        pair_ids.append(pd.unique(sample_index * variable_count + rows.variable))
    shuffled_ids = np.random.default_rng(0).permutation(np.concatenate(pair_ids))
    sample_index, variable = np.divmod(shuffled_ids, variable_count)
    ranks = pd.Series(sample_index).groupby(variable).cumcount().to_numpy()
    selected_pairs = np.argsort(ranks, kind="stable")[: np.sum(ranks < _MIN_OCCURRENCES)]
    return pd.unique(sample_index[selected_pairs])


def _fit_note_encoder(
    variables: VariableTable,
    subset: FitSubset,
    strings: StringArray,
    text_encoder: TextEncoder | None,
    use_tokens: bool,
) -> tuple[NoteEncoder, pd.DataFrame] | tuple[None, None]:
    """Return the encoder and the subset's encoded notes, if it has any."""
    rows = variables.select_kinds(subset.events.rows, VariableKind.TEXT)
    if not len(rows):
        return None, None
    note_index, string_indices = pd.factorize(rows.string_index, sort=True)
    patient_index = subset.patient_index[rows.timestamp_index]
    note_incidence = make_incidence_matrix(patient_index, note_index, len(string_indices))
    notes = pd.Series(strings[string_indices], index=string_indices, dtype=object)
    return NoteEncoder.fit_encode(notes, note_incidence, text_encoder, use_tokens)


def _fit_vocabularies(
    reader: ObservationReader, subset: FitSubset, has_rare_events: MaskArray
) -> dict[str, Vocabulary]:
    variables = reader.columns.variables
    has_tokens = has_rare_events | (variables.kind == VariableKind.CODE)
    if reader.columns.has_word_tokens:
        has_tokens |= variables.kind == VariableKind.TEXT
    tokens = reader.list_tokens(subset.events.rows, variables.list_modalities(has_tokens))
    return {
        modality: Vocabulary.fit(keys, subset.patient_index[timestamp_index], subset.patient_count)
        for modality, (timestamp_index, keys) in tokens.items()
    }


def _fit_rare_embeddings(
    columns: ColumnMap, subset: FitSubset, strings: StringArray, modalities: list[str]
) -> dict[str, LsaEmbedding | None]:
    """Fit with one document per patient, so that codes of the same patients get similar vectors."""
    embeddings: dict[str, LsaEmbedding | None] = {}
    tables = columns.count_rare_events(subset.events.rows, strings, modalities)
    for modality, (timestamp_indices, timestamp_counts, keys) in tables.items():
        row_count = len(timestamp_indices)
        patient_index = subset.patient_index[timestamp_indices]
        incidence = make_incidence_matrix(patient_index, np.arange(row_count), row_count)
        counts = incidence @ timestamp_counts
        has_several_patients = np.bincount(counts.indices, minlength=len(keys)) > 1
        embeddings[modality] = LsaEmbedding.fit(counts, keys, has_several_patients, square_idf=True)
    return embeddings


def _append_vector_columns(
    columns: ColumnMap,
    vocabularies: dict[str, Vocabulary],
    rare_embeddings: dict[str, LsaEmbedding | None],
) -> ColumnMap:
    """Add the columns of token counts, rare events, notes and wide blocks, in that order."""
    vectors = [_Vector("terms", modality, 1) for modality in vocabularies]
    for modality, embedding in rare_embeddings.items():
        if embedding is not None:
            vectors.append(_Vector("rare", modality, LSA_WIDTH))
    if columns.note_encoder is not None and not columns.has_word_tokens:
        variables = columns.variables
        for modality in variables.list_modalities(variables.kind == VariableKind.TEXT):
            vectors.append(_Vector("notes", modality, LSA_WIDTH))
    for modality, projection in columns.projections.items():
        if projection is not None:
            vectors.append(_Vector("wide", modality, projection.components.shape[1]))

    names = list(columns.name)
    modalities = list(columns.modality)
    roles = list(columns.role)
    for role, modality, width in vectors:
        names += [f"{modality}_{role}_{index}" for index in range(width)]
        modalities += [modality] * width
        roles += [role] * width
    return replace(
        columns,
        name=np.array(names, dtype=object),
        modality=np.array(modalities, dtype=object),
        role=np.array(roles, dtype=object),
        level_keys=np.pad(columns.level_keys, (0, len(names) - len(columns.name))),
        vocabularies=vocabularies,
        rare_embeddings=rare_embeddings,
    )
