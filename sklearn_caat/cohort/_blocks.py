"""Functions that add or replace the dense blocks of a cohort."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from sklearn_caat._io import (
    CohortData,
    find_constant_features,
    make_dense_sequences,
    make_feature_table,
)
from sklearn_caat._parsing import (
    TimeAxis,
    check_placeholder_dates,
    find_id_indices,
    find_midnights,
    find_stored_dates,
    find_written_dates,
    move_to_period_end,
)
from sklearn_caat._ragged import Floats, Mask
from sklearn_caat._records import (
    DenseSequences,
    Layout,
    Variables,
    check_known_at_start,
    find_first_times,
    make_empty_events,
    to_list,
)
from sklearn_caat.cohort._alignment import Column


def list_modalities(X: CohortData) -> list[str]:
    """Return the modalities of the events in sorted order, then those of the dense blocks."""
    return list(dict.fromkeys([*sorted(set(X.variables.modality)), *X.blocks]))


def add_dense_modality[C: CohortData](
    X: C,
    name: str,
    values: np.ndarray | pd.DataFrame,
    subjects: Column,
    times: Column,
    numeric: Sequence[str] | None,
) -> C:
    """Add ``values`` as the block ``name``. Implements `Cohort.with_modality`."""
    has_whole_records = X.cutoffs is None and X.subjects.is_unique
    if name in [*list_modalities(X), "static"] or not has_whole_records:
        raise ValueError("Add a modality under a new name, before any cutoff or repetition.")
    if np.ndim(values) != 2 or not len(values) == len(subjects) == len(times):
        raise ValueError("values must be 2-D, with a row for each entry of subjects and times.")
    if not isinstance(values, pd.DataFrame):
        values = make_feature_table(np.asarray(values), name)
    sample_indices = find_id_indices(X.subjects, subjects, "subjects")
    is_in_cohort = sample_indices >= 0
    if not is_in_cohort.any():
        raise ValueError("subjects shares no id with the cohort. Use the same ids in both.")

    block_schema = replace(X.schema, numeric=tuple(to_list(numeric)))
    row_times, time_axis = _encode_row_times(X, times, is_in_cohort)
    block = make_dense_sequences(values, sample_indices, row_times, len(X), name, block_schema)
    blocks = X.blocks | {name: block}
    if time_axis.kind == "date" and X.schema.layout != Layout.MEDS:
        check_placeholder_dates([X.events, *blocks.values()], "times")
    if X.static_times is not None:
        first_times = find_first_times(X.events, list(blocks.values()))
        check_known_at_start(X.static_times, first_times, X.variables, block_schema)
    constant_names = find_constant_features(block, [block], block_schema)
    schema = replace(X.schema, constant=(*X.schema.constant, *constant_names))
    return replace(X, blocks=blocks, clock=time_axis, schema=schema)


def _encode_row_times(
    X: CohortData, raw_times: Column, is_in_cohort: Mask
) -> tuple[Floats, TimeAxis]:
    """Encode times, with dates at the end of their day, and return the updated time axis."""
    time_axis = X.clock
    times = time_axis.encode_times(raw_times, "times", X.schema)
    if time_axis.kind != "date":
        return times, time_axis
    is_midnight = find_midnights(times, time_axis.zone)
    is_date = find_written_dates(pd.Series(raw_times), is_midnight)
    is_date |= find_stored_dates(np.where(is_in_cohort, times, np.nan), time_axis.zone)
    times = move_to_period_end(times, is_date, time_axis.zone)
    if not is_midnight[is_in_cohort].all():
        time_axis = replace(time_axis, precision=None)
    return times, time_axis


def replace_contents[C: CohortData](X: C, blocks: dict[str, DenseSequences]) -> C:
    """Return the same samples with ``blocks`` in place of all their events and blocks."""
    layout = Layout.BARE if X.schema.layout == Layout.BARE else Layout.ARRAYS
    return replace(
        X,
        schema=replace(X.schema.remove_variable_names(), layout=layout, missing=()),
        events=make_empty_events(len(X)),
        variables=Variables.make_empty(),
        strings=np.empty(0, dtype=object),
        blocks=blocks,
        left_out={},
        static_times=None,
        before_first=None,
    )
