"""Alignment of a Series or DataFrame with subjects: by id, and never by position."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from sklearn_caat._parsing._subject_ids import factorize_ids, find_id_indices
from sklearn_caat._ragged import Floats, Indices
from sklearn_caat._records import is_table, match_columns, to_dataframe

_MIN_ROWS_TO_DETECT_ID_COLUMN = 10
_TIME_DECIMALS = 6  # times are matched to the microsecond


def index_by_subject(
    values: object, subjects: pd.Index, name: str, id_column: Hashable = None
) -> pd.Series | pd.DataFrame:
    """Index a Series or DataFrame by its id column, or check that its index already holds ids."""
    if is_table(values):
        values = to_dataframe(values)
    if not isinstance(values, pd.Series | pd.DataFrame):
        raise TypeError(
            f"{name} must be a pandas Series indexed by subject, not {type(values).__name__}, so "
            "that it is matched by id and never by position."
        )
    table: pd.Series | pd.DataFrame = values
    if id_column is None:
        id_column = subjects.name
    if table.ndim == 2:
        columns = match_columns(table.columns, [id_column])
        if id_column in columns:
            return table.set_axis(columns, axis=1).set_index(id_column)
    if _may_be_indexed_by_row_number(table, subjects, name):
        hint = "Or name its id column with static_subject=." if name == "static" else ""
        raise ValueError(
            f"{name} has an unnamed integer index, which may be row numbers. Index it by "
            "subject id with set_index, or by (subject, time) after at(); if the index holds "
            f"ids already, say so with rename_axis('id'). {hint}"
        )
    return table


def _may_be_indexed_by_row_number(
    values: pd.Series | pd.DataFrame, subjects: pd.Index, name: str
) -> bool:
    """Return whether ``values`` has an unnamed integer index that is not evidently of ids."""
    index = values.index
    if index.name is not None or index.dtype.kind not in "iu":
        return False
    rows = find_id_indices(index.unique(), subjects, name)
    if (rows < 0).any() or len(pd.unique(rows)) != index.nunique():
        return True
    if values.ndim == 1 or len(index) < _MIN_ROWS_TO_DETECT_ID_COLUMN:
        return False
    # The index has exactly the subjects' ids, but a column may hold them in another order.
    columns = values.select_dtypes("integer").to_numpy(float, na_value=np.nan).T
    is_id_column = (np.sort(columns) == np.sort(index)).all(axis=1)
    return bool((columns[is_id_column] != index.to_numpy()).any())


def align_by_subject(
    values: object, subjects: pd.Index, name: str, one_column: bool = False
) -> pd.Series | pd.DataFrame:
    """Return the row of ``values`` for each of ``subjects``; with ``one_column``, as a Series."""
    table = index_by_subject(values, subjects, name)
    if one_column and table.ndim == 2:
        if table.shape[1] != 1:
            raise ValueError(f"{name} must be a Series by subject, or have one column beside ids.")
        table = table.iloc[:, 0]
    if table.index.nlevels > 1:
        raise ValueError(
            f"{name} has {table.index.nlevels} index levels. Index it by subject id alone, or by "
            "(subject, time) for a cohort made with at()."
        )
    _, ids = factorize_ids(table.index.to_series(name=f"the ids of {name}"))
    _check_unique_keys(len(table), len(ids), name)
    return _take_matched_rows(table, find_id_indices(ids, subjects, name), name)


def align_by_subject_and_time(
    values: pd.Series | pd.DataFrame, times: Floats, subjects: pd.Index, prediction_times: Floats
) -> pd.Series | pd.DataFrame:
    """Return the row of ``values`` for each pair of ``subjects`` and ``prediction_times``.

    The first index level of ``values`` holds ids, and ``times`` is its second level, encoded.
    """
    codes, ids = factorize_ids(values.index.get_level_values(0).to_series())
    row_keys = pd.MultiIndex.from_arrays([codes, times.round(_TIME_DECIMALS)])
    subject_codes = find_id_indices(ids, subjects, "values")
    sample_keys = pd.MultiIndex.from_arrays([subject_codes, prediction_times.round(_TIME_DECIMALS)])
    _check_unique_keys(len(values), row_keys.nunique(), "values")
    return _take_matched_rows(values, row_keys.get_indexer(sample_keys), "values")


def _check_unique_keys(row_count: int, key_count: int, name: str) -> None:
    if row_count != key_count:
        raise ValueError(
            f"{name} has {row_count - key_count} repeated id(s). Keep one row for each subject or, "
            "after at(), index it by (subject, time) with set_index([subject, time])."
        )


def _take_matched_rows(
    values: pd.Series | pd.DataFrame, row_indices: Indices, name: str
) -> pd.Series | pd.DataFrame:
    """Select ``row_indices``, and raise if any is -1."""
    unmatched_count = np.count_nonzero(row_indices < 0)
    if unmatched_count:
        raise ValueError(
            f"{name} has no entry for {unmatched_count} of {len(row_indices)} samples. Add them, "
            "or keep only the subjects that it has: X[X.subjects.isin(ids)]."
        )
    return values.iloc[row_indices]
