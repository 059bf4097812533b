"""The table of `Cohort.describe`, which accounts for every row of the input."""

import numpy as np
import pandas as pd

from sklearn_caat._io import CohortData, infer_nullable_variables
from sklearn_caat._parsing import COMPARATOR_PATTERN, match_pattern, strip_strings
from sklearn_caat._ragged import count_distinct, find_run_starts
from sklearn_caat._records import (
    CHUNK_ROW_COUNT,
    TEXT_DTYPE,
    DenseSequences,
    Events,
    SharedPrefixSequences,
    append_sentinels,
)

_COUNT_COLUMNS = ["count", "censored", "repeated", "empty", "left_out"]


def describe_variables(X: CohortData) -> pd.DataFrame:
    """Return a row per variable, per dense feature, and per reason for excluding input rows."""
    tables = []
    if len(X.variables.name) or not X.blocks:
        tables.append(_describe_events(X))
    tables += [_describe_block(modality, block) for modality, block in X.blocks.items()]
    if X.left_out:
        tables.append(_describe_excluded_rows(X.left_out))
    return pd.concat(tables)


def _describe_events(X: CohortData) -> pd.DataFrame:
    variables = X.variables
    variable_count = len(variables.name)
    sample_counts, value_counts, censored_counts, null_counts = np.zeros((4, variable_count), int)
    has_comparator = match_pattern(strip_strings(X.strings), rf"(?s:{COMPARATOR_PATTERN}.*)")
    has_comparator = append_sentinels(has_comparator, False, False)
    is_nullable = infer_nullable_variables(X.events, variables, X.schema)
    for chunk in X.events.iter_chunks():
        rows = chunk.get_row_indices()
        is_observed = ~chunk.find_missing_rows(rows, is_nullable)
        variable_indices = chunk.variable[rows][is_observed]
        sample_indices = chunk.get_sample_indices()[is_observed]
        is_censored = has_comparator[chunk.token[rows][is_observed]]
        sample_counts += count_distinct(variable_indices, sample_indices, variable_count)
        value_counts += np.bincount(variable_indices, minlength=variable_count)
        null_counts += np.bincount(chunk.variable[rows][~is_observed], minlength=variable_count)
        censored_counts += np.bincount(variable_indices[is_censored], minlength=variable_count)
    stored_counts = variables.given - variables.repeated - variables.empty
    excluded_counts = stored_counts - _count_visible_rows(X.events, variable_count)
    return _make_table(
        variables.name,
        kind=np.where(variables.kind == "code", "categorical", variables.kind),
        modality=variables.modality,
        coverage=sample_counts / max(len(X.events.start), 1),
        count=value_counts,
        censored=np.where(variables.kind == "numeric", censored_counts, 0),
        repeated=variables.repeated,
        empty=variables.empty + null_counts,
        left_out=excluded_counts.clip(0),
    )


def _count_visible_rows(events: Events, variable_count: int) -> np.ndarray:
    """Count each variable's stored rows that at least one sample refers to."""
    counts = np.zeros(variable_count, dtype=int)
    for chunk in events.remove_overlap().iter_chunks():
        counts += np.bincount(chunk.variable[chunk.get_row_indices()], minlength=variable_count)
    return counts


def _describe_block(modality: str, block: DenseSequences) -> pd.DataFrame:
    sample_counts, value_counts = np.zeros((2, len(block.names)), dtype=int)
    for chunk in block.iter_chunks(1 + CHUNK_ROW_COUNT // len(block.names)):
        is_observed = ~np.isnan(chunk.values[chunk.get_row_indices()])
        value_counts += is_observed.sum(axis=0)
        sample_starts = np.flatnonzero(find_run_starts(chunk.get_sample_indices()))
        sample_counts += np.logical_or.reduceat(is_observed, sample_starts).sum(axis=0)
    if isinstance(block, SharedPrefixSequences):
        excluded_count = 0  # its unreferenced rows were computed, and never part of the input
    else:
        excluded_count = len(block.time) - len(block.compact().time)
    return _make_table(
        block.names,
        kind="numeric",
        modality=modality,
        coverage=sample_counts / max(len(block.start), 1),
        count=value_counts,
        empty=block.sizes.sum() - value_counts,
        left_out=excluded_count,
    )


def _describe_excluded_rows(counts_by_reason: dict[str, int]) -> pd.DataFrame:
    names = [f"({reason})" for reason in counts_by_reason]
    counts = list(counts_by_reason.values())
    return _make_table(names, kind="", modality="", coverage=0.0, left_out=counts)


def _make_table(names: np.ndarray | list[str], **columns: object) -> pd.DataFrame:
    """Return the ``columns`` in their documented order, with 0 for each omitted count."""
    index = pd.Index(names, name="variable", dtype=TEXT_DTYPE)
    table = pd.DataFrame(dict.fromkeys(_COUNT_COLUMNS, 0) | columns, index)
    return table[["kind", "modality", "coverage", *_COUNT_COLUMNS]]
