"""Outer-join the cohorts of several tables on subject id."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from sklearn_caat._io._cohort_data import CohortData
from sklearn_caat._io._combine_schemas import combine_schemas, combine_time_axes, has_timed_data
from sklearn_caat._io._event_store import UnsortedEvents
from sklearn_caat._io._leak_detection import find_constant_variables, select_leak_candidates
from sklearn_caat._io._meds_splits import HELD_OUT_SPLIT
from sklearn_caat._io._variable_merging import merge_variables
from sklearn_caat._parsing import (
    check_placeholder_dates,
    factorize_ids,
    find_id_indices,
    resolve_patient_ids,
)
from sklearn_caat._ragged import Mask
from sklearn_caat._records import (
    USER_MISSING_CODE,
    DenseSequences,
    Events,
    Layout,
    Schema,
    StaticTimes,
    Variables,
    append_sentinels,
    check_known_at_start,
    find_first_times,
    format_names,
    hash_variable_names,
    list_static_times,
    merge_static_times,
)

# Cohorts that share no variable, and at most this fraction of their ids, cause a warning.
_LOW_OVERLAP_FRACTION = 0.1


class _Source(NamedTuple):
    """An input cohort, located in the result."""

    name: str  # its key, or its position from 1
    data: CohortData
    sample_indices: NDArray[np.integer]  # of each of its subjects in the result


def combine_cohort_data(cohorts: object) -> CohortData:
    """Combine a list of cohorts, or a dict whose keys become modalities. See `Cohort.combine`."""
    named_cohorts = _validate_cohorts(cohorts)
    subjects = _unite_subjects(named_cohorts)
    sources = [
        _Source(name, data, find_id_indices(subjects, data.subjects, "the cohorts", check=False))
        for name, data in named_cohorts.items()
    ]
    _check_whole_cohorts(sources, len(subjects))
    _check_overlap(sources)

    inputs = list(named_cohorts.values())
    schema = combine_schemas(inputs)
    events, variables, strings = _combine_events(sources, len(subjects), schema)
    blocks = _combine_blocks(sources, len(subjects))
    time_axis = combine_time_axes(named_cohorts)
    if time_axis.kind == "date" and all(data.schema.layout != Layout.MEDS for data in inputs):
        check_placeholder_dates([events, *blocks.values()], "time")
    static_times = _combine_static_times(sources, len(subjects))
    if static_times is not None:
        first_times = find_first_times(events, list(blocks.values()))
        check_known_at_start(static_times, first_times, variables, schema)

    # A leak may be detectable in its own table, or only in the union of the visits.
    constant_names = find_constant_variables(events, variables, strings, schema)
    constant_names += _list_constant_variables(inputs)
    constant_names = list(dict.fromkeys(constant_names))
    schema = replace(
        schema,
        dropped_hashes=_combine_dropped_hashes(inputs, variables, blocks.values(), schema),
        constant=select_leak_candidates(constant_names, variables, blocks.values(), schema),
    )
    return CohortData(
        subjects=subjects,
        groups=_combine_groups(sources, subjects),
        splits=_combine_splits(sources, len(subjects)),
        held_out_selected=_is_held_out_selected(inputs),
        events=events,
        variables=variables,
        strings=strings,
        blocks=blocks,
        clock=time_axis,
        static_times=static_times,
        schema=schema,
        left_out=dict(sum((Counter(data.left_out) for data in inputs), Counter[str]())),
    )


def _validate_cohorts(cohorts: object) -> dict[str, CohortData]:
    """Return the cohorts by name. Those of a dict are assigned to the modality of their key."""
    named_cohorts = {}
    if isinstance(cohorts, Mapping):
        named_cohorts = {str(key): data for key, data in cohorts.items()}
    elif isinstance(cohorts, list | tuple):
        named_cohorts = {str(number): data for number, data in enumerate(cohorts, start=1)}
    inputs = named_cohorts.values()
    if not inputs or not all(isinstance(data, CohortData) for data in inputs):
        raise TypeError("Pass a list or a dict of cohorts. Build one from each table first.")
    if not all(map(_is_combinable, inputs)):
        raise ValueError("Combine cohorts before any cut, split or repetition, and do that after.")
    if isinstance(cohorts, Mapping):
        return {name: _assign_modality(data, name) for name, data in named_cohorts.items()}
    return named_cohorts


def _is_combinable(data: CohortData) -> bool:
    is_grouped_selection = data.selection is not None and data.selection.is_grouped
    return data.cutoffs is None and data.subjects.is_unique and not is_grouped_selection


def _assign_modality(data: CohortData, modality: str) -> CohortData:
    """Move the timed variables and the dense blocks of ``data`` to ``modality``."""
    if modality == "static" and has_timed_data(data):
        raise ValueError("The modality 'static' is reserved. Use another name for that cohort.")
    modalities = np.where(data.variables.static, "static", modality).astype(object)
    if len(data.blocks) > 1:
        blocks = {f"{modality}/{name}": block for name, block in data.blocks.items()}
    else:
        blocks = dict(zip([modality], data.blocks.values(), strict=False))  # one block or none
    return replace(data, variables=replace(data.variables, modality=modalities), blocks=blocks)


def _unite_subjects(named_cohorts: dict[str, CohortData]) -> pd.Index:
    """Return all subject ids, in order of first appearance."""
    subjects = next(iter(named_cohorts.values())).subjects
    for name, data in named_cohorts.items():
        is_new = find_id_indices(subjects, data.subjects, f"cohort {name}") < 0
        if is_new.any():
            all_ids = pd.Series([*subjects, *data.subjects[is_new]], name=subjects.name)
            _, distinct_ids = factorize_ids(all_ids)
            subjects = distinct_ids.rename(subjects.name)
    return subjects


def _check_whole_cohorts(sources: list[_Source], subject_count: int) -> None:
    """Raise if a cohort lacks some subjects, and either has no real ids or is a selection."""
    for name, data, _ in sources:
        ids = data.subjects
        if len(ids) >= subject_count:
            continue
        if ids.name is None and ids.equals(pd.RangeIndex(len(ids))):
            raise ValueError(f"Cohort {name} has row numbers for ids. Build it with subjects=.")
        if data.events.sizes.sum() < len(data.events.time):
            raise ValueError(
                f"Cohort {name} is a selection, which the others would undo. Combine whole "
                "cohorts before any selection, and select from the result."
            )


def _check_overlap(sources: list[_Source]) -> None:
    """Raise or warn if shared ids or variables do not connect all cohorts.

    Tables with a common variable may describe different subjects. Other tables should overlap.
    """
    variable_names = [set(source.data.variables.name) for source in sources]
    overlap = np.eye(len(sources))
    for first, second in combinations(range(len(sources)), 2):
        if variable_names[first] & variable_names[second]:
            overlap[first, second] = 1
            continue
        first_indices = sources[first].sample_indices
        second_indices = sources[second].sample_indices
        smaller_size = max(min(len(first_indices), len(second_indices)), 1)
        overlap[first, second] = np.isin(first_indices, second_indices).sum() / smaller_size

    hint = "Build all with the same kind of id in subject=, such as the patient's."
    names = _find_disconnected_names(sources, overlap > 0)
    if names:
        raise ValueError(
            f"Cohort {format_names(names)} shares no id and no variable with the rest. {hint}"
        )
    names = _find_disconnected_names(sources, overlap > _LOW_OVERLAP_FRACTION)
    if names:
        message = f"Cohort {format_names(names)} shares few ids with the rest. {hint}"
        warnings.warn(message, stacklevel=2)


def _find_disconnected_names(sources: list[_Source], adjacency: Mask) -> list[str]:
    """Return the names of the cohorts outside the first cohort's connected component."""
    _, components = connected_components(adjacency, directed=False)
    return [sources[index].name for index in np.flatnonzero(components)]


def _combine_events(
    sources: list[_Source], subject_count: int, schema: Schema
) -> tuple[Events, Variables, NDArray[np.object_]]:
    """Return the merged events, their variable table and their string table."""
    all_strings = np.concatenate([source.data.strings for source in sources])
    string_map, distinct_strings = pd.factorize(all_strings, sort=True)
    parts = []
    variable_offset = 0
    string_offset = 0
    for _, data, sample_indices in sources:
        source_string_map = string_map[string_offset : string_offset + len(data.strings)]
        token_map = append_sentinels(source_string_map.astype(np.int32), USER_MISSING_CODE, -1)
        rows = UnsortedEvents.from_events(data.events)
        rows = rows._replace(
            sample=sample_indices[rows.sample],
            variable=rows.variable + variable_offset,
            token=token_map[rows.token],
        )
        parts.append(rows)
        variable_offset += len(data.variables.name)
        string_offset += len(data.strings)
    events = UnsortedEvents.from_parts(parts).sort_and_deduplicate().to_events(subject_count)
    variables = Variables.concatenate([source.data.variables for source in sources])
    strings = np.asarray(distinct_strings, dtype=object)
    events, variables = merge_variables(events, variables, strings, schema)
    return events, variables, strings


def _combine_blocks(sources: list[_Source], subject_count: int) -> dict[str, DenseSequences]:
    modality_counts = Counter(modality for source in sources for modality in source.data.blocks)
    duplicates = [modality for modality, count in modality_counts.items() if count > 1]
    if duplicates:
        raise ValueError(
            f"Two cohorts have the dense modality {format_names(duplicates)}. Rename one."
        )
    return {
        modality: _reindex_block(block, source.sample_indices, subject_count)
        for source in sources
        for modality, block in source.data.blocks.items()
    }


def _reindex_block(
    block: DenseSequences, sample_indices: NDArray[np.integer], subject_count: int
) -> DenseSequences:
    """Move the samples of ``block`` to ``sample_indices``. All other samples are empty."""
    block = block.materialize_rows()
    start = np.zeros(subject_count, dtype=int)
    stop = np.zeros(subject_count, dtype=int)
    start[sample_indices] = block.start
    stop[sample_indices] = block.stop
    return replace(block, start=start, stop=stop).materialize_rows()


def _combine_static_times(sources: list[_Source], subject_count: int) -> StaticTimes | None:
    if all(source.data.static_times is None for source in sources):
        return None
    tables = []
    for _, data, sample_indices in sources:
        table = list_static_times(data.events, data.variables, data.static_times, data.schema)
        tables.append(table.assign(sample=sample_indices[table["sample"]]))
    return merge_static_times(tables, subject_count)


def _list_constant_variables(cohorts: list[CohortData]) -> list[str]:
    """Return the variables that are subject-constant within any single cohort."""
    names: list[str] = []
    for data in cohorts:
        names += map(str, data.schema.constant)
        names += find_constant_variables(data.events, data.variables, data.strings, data.schema)
    return names


def _combine_dropped_hashes(
    cohorts: list[CohortData],
    variables: Variables,
    blocks: Iterable[DenseSequences],
    schema: Schema,
) -> tuple[int, ...]:
    """Return the hashes of the names that a cohort dropped and no other cohort provides."""
    hashes = {name_hash for data in cohorts for name_hash in data.schema.dropped_hashes}
    if hashes:
        names = chain(variables.name, *(block.names for block in blocks))
        hashes -= set(hash_variable_names(names, schema).tolist())
    return tuple(sorted(hashes))


def _combine_groups(sources: list[_Source], subjects: pd.Index) -> np.ndarray:
    """Return each subject's patient id, from the cohorts that were built with groups=."""
    patient_id_parts = [
        pd.Series(data.groups, index=sample_indices, name="groups")
        for _, data, sample_indices in sources
        if data.schema.groups is not None or not np.array_equal(data.groups, data.subjects)
    ]
    if not patient_id_parts:
        return np.array(subjects)
    return resolve_patient_ids(pd.concat(patient_id_parts), len(subjects))


def _combine_splits(sources: list[_Source], subject_count: int) -> NDArray[np.object_] | None:
    """Return each subject's split. One that any cohort holds out stays held out."""
    if all(source.data.splits is None for source in sources):
        return None
    splits = np.full(subject_count, "", dtype=object)
    for _, data, sample_indices in sources:
        if data.splits is not None:
            is_updated = (splits[sample_indices] == "") | (data.splits == HELD_OUT_SPLIT)
            splits[sample_indices[is_updated]] = data.splits[is_updated]
    return splits


def _is_held_out_selected(cohorts: list[CohortData]) -> bool:
    """Return whether there are held-out subjects, and every cohort selected them explicitly."""
    flags = [
        data.held_out_selected
        for data in cohorts
        if data.splits is not None and HELD_OUT_SPLIT in data.splits
    ]
    return bool(flags) and all(flags)
