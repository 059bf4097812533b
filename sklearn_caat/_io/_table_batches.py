"""Split long, wide and static tables into batches of ids, times and unparsed values."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._io._dense import MAX_EVENT_COLUMNS, select_dense_modalities, stack_text_columns
from sklearn_caat._io._footers import check_footer
from sklearn_caat._parsing import RawValues, check_float_precision, factorize_column
from sklearn_caat._ragged import Mask
from sklearn_caat._records import (
    TEXT_DTYPE,
    Layout,
    Schema,
    format_names,
    match_columns,
    normalize_name,
    require_columns,
    to_list,
)

type RowSelection = slice | NDArray[np.integer]
_MAX_SEPARATE_TEXT_COLUMNS = 20  # more are parsed together, to save the overhead per column
_SAVED_INDEX_COLUMN = "Unnamed: 0"  # the row numbers that pandas writes to CSV
_NAME_SEPARATOR = "//"  # as in MEDS


@dataclass
class TableBatch:
    """Unparsed rows of a table. A batch without ``times`` holds static covariates."""

    ids: pd.Series
    times: pd.Series | None
    raw_values: list[RawValues]
    columns: list[Hashable] = field(default_factory=list)  # all of the table's, used or not
    groups: pd.Series | None = None
    dense: dict[str, pd.DataFrame] = field(default_factory=dict)  # by modality
    dense_row_mask: Mask | bool = True  # False on padding
    excluded_row_counts: Counter[str] = field(default_factory=Counter)  # by reason


def make_table_batch(table: pd.DataFrame, schema: Schema) -> TableBatch:
    """Split a long or wide table into a batch, by the column roles in ``schema``."""
    table = _match_schema_columns(table, schema.columns, schema)
    ids = table[schema.subject]
    if pd.isna(ids.array).any():
        table = table.dropna(how="all")
        ids = table[schema.subject]
    if schema.time is None:
        return _make_untimed_batch(table, ids, schema)

    check_footer(ids, table, schema.time)
    static_columns = [name for name in schema.static or () if name in table]
    batch = TableBatch(
        ids=ids,
        times=table[schema.time],
        raw_values=_extract_column_values(table, static_columns, is_static=True),
        columns=table.columns.tolist(),
        groups=None if schema.groups is None else table.get(schema.groups),
    )
    if schema.layout == Layout.WIDE:
        _add_wide_table(batch, table, static_columns, schema)
    else:
        _add_long_table(batch, table, static_columns, schema)
    return batch


def make_static_batch(table: pd.DataFrame, schema: Schema) -> TableBatch:
    """Convert a table of static covariates, indexed by subject id, to a batch."""
    ids = table.index.to_series(name=table.index.name or "the index of static")
    table = _match_schema_columns(table.reset_index(drop=True), [], schema)
    check_footer(ids, table)
    value_columns = _select_value_columns(table.columns, [], schema)
    return TableBatch(
        ids=ids,
        times=None,
        raw_values=_extract_column_values(table, value_columns, is_static=True),
        columns=list(table.columns),
        groups=table.get(schema.groups),
    )


def _make_untimed_batch(table: pd.DataFrame, ids: pd.Series, schema: Schema) -> TableBatch:
    """Convert a table without a time column, of which only the columns in static= are used."""
    if schema.static is None:
        raise ValueError(
            "Without time=, name the covariates in static=. Other columns may be outcomes."
        )
    require_columns(table.columns, schema.static)
    is_used = table.columns.isin([*schema.static, schema.groups])
    static_table = table.loc[:, is_used].set_axis(pd.Index(ids))
    return replace(make_static_batch(static_table, schema), columns=table.columns.tolist())


def _add_wide_table(
    batch: TableBatch, table: pd.DataFrame, static_columns: list[Hashable], schema: Schema
) -> None:
    """Add the timed columns of a wide table to ``batch``."""
    require_columns(batch.columns, schema.static or ())
    value_columns = _select_value_columns(batch.columns, [*schema.columns, *static_columns], schema)
    if len(value_columns) > MAX_EVENT_COLUMNS:
        batch.dense = select_dense_modalities(table[value_columns], schema)
        dense_columns = chain.from_iterable(part.columns for part in batch.dense.values())
        value_columns = _select_value_columns(value_columns, dense_columns, schema)
    batch.raw_values += _extract_column_values(table, value_columns, is_static=False)


def _add_long_table(
    batch: TableBatch, table: pd.DataFrame, static_columns: list[Hashable], schema: Schema
) -> None:
    """Add the variable and value columns of a long table to ``batch``."""
    names = _join_name_columns(table[to_list(schema.variable)])
    values = pd.Series(np.nan, table.index) if schema.value is None else table[schema.value]
    rows: RowSelection = slice(None)
    if static_columns and names.hasnans:  # an export may put static covariates in a separate row
        is_static_only = names.isna() & values.isna() & table[static_columns].notna().any(axis=1)
        rows = np.flatnonzero(~is_static_only)
        batch.excluded_row_counts["only static"] = len(table) - len(rows)
    add_long_values(batch, names, values, rows, schema)


def add_long_values(
    batch: TableBatch,
    names: pd.Series,
    values: pd.Series,
    rows: RowSelection,
    schema: Schema,
    is_static: bool = False,
) -> None:
    """Add ``rows`` of a variable column and a value column to ``batch``, except dropped ones."""
    name_indices, distinct_names = factorize_column(names.iloc[rows])
    check_float_precision(distinct_names, names.name)
    name_list = np.asarray(distinct_names, dtype=object).tolist()
    _check_no_empty_names(name_list, name_indices, names.name)
    is_dropped_name = schema.match_names(name_list, [*schema.drop, *schema.absent_or_dropped])
    if is_dropped_name.any():
        is_dropped_row = is_dropped_name[name_indices]
        batch.excluded_row_counts["dropped"] += int(is_dropped_row.sum())
        batch.columns += list(distinct_names[is_dropped_name])
        remaining_rows = np.arange(len(names))[rows][~is_dropped_row]
        add_long_values(batch, names, values, remaining_rows, schema, is_static)
        return
    is_static_name = is_static | schema.match_names(name_list, schema.static)
    raw_values = RawValues.from_column(
        values.iloc[rows],
        rows,
        name_indices,
        name_list,
        static=is_static_name,
        keep_blank_rows=True,
    )
    batch.raw_values.append(raw_values)


def _check_no_empty_names(
    names: list[object], name_indices: NDArray[np.integer], column: Hashable
) -> None:
    """Raise if a row's name is blank or null. A null has index -1."""
    is_blank_name = [not str(name).replace("\0", "").strip() for name in names]
    if not any(is_blank_name) and name_indices.min(initial=0) >= 0:
        return
    empty_row_count = np.array([*is_blank_name, True])[name_indices].sum()
    if empty_row_count:
        raise ValueError(
            f"Column {column!r} is empty in {empty_row_count} row(s). Fill or remove those rows."
        )


def _join_name_columns(name_columns: pd.DataFrame) -> pd.Series:
    """Join several columns into names such as ``50912//mg/dL``. Only the first must be filled."""
    if name_columns.shape[1] == 1:
        return name_columns.iloc[:, 0]
    indices_by_column = []
    texts_by_column = []
    for name, column in name_columns.items():
        indices, distinct_values = factorize_column(column)
        check_float_precision(distinct_values, name)
        texts = [normalize_name(value, keep_case=True) for value in distinct_values]
        indices_by_column.append(indices)
        texts_by_column.append(np.array([*texts, ""], dtype=object))  # a null has index -1

    # Join each distinct combination once.
    combination_indices, combinations = pd.MultiIndex.from_arrays(indices_by_column).factorize()
    parts_by_column = [
        column_texts[combinations.get_level_values(level)]
        for level, column_texts in enumerate(texts_by_column)
    ]
    names = np.array(
        [_join_name_parts(parts) for parts in zip(*parts_by_column, strict=True)], object
    )
    return pd.Series(names[combination_indices], name_columns.index, name=name_columns.columns[0])


def _join_name_parts(parts: Sequence[str]) -> str | None:
    if not parts[0]:
        return None
    return _NAME_SEPARATOR.join(parts).rstrip("/") or None


def _match_schema_columns(
    table: pd.DataFrame, required_columns: list[Hashable], schema: Schema
) -> pd.DataFrame:
    """Rename columns to their spelling in ``schema``, and move required index levels to columns."""
    schema_names = [*schema.drop, *schema.absent_or_dropped, *(schema.static or ()), schema.groups]
    schema_names += required_columns
    if schema.layout != Layout.LONG:
        schema_names += schema.declared_variables
    if any(table.index.names):
        matched_levels = match_columns(table.index.names, schema_names)
        required_levels = [
            level
            for level, matched_level in zip(table.index.names, matched_levels, strict=True)
            if matched_level in required_columns and level not in table
        ]
        table = table.reset_index(required_levels)

    source_columns = table.columns.tolist()
    columns = match_columns(source_columns, schema_names)
    if columns != source_columns:
        table = table.set_axis(columns, axis=1)
    duplicates = [name for name, count in Counter(columns).items() if count > 1]
    if duplicates:
        raise ValueError(
            f"Columns {format_names(duplicates)} have the same name. Rename or remove one."
        )
    require_columns(columns, required_columns)
    return table


def _select_value_columns(
    columns: Iterable[Hashable], used_columns: Iterable[Hashable], schema: Schema
) -> list[Hashable]:
    """Return the ``columns`` that are not used, dropped, the groups or saved row numbers."""
    dropped_columns = [*schema.drop, *schema.absent_or_dropped]
    excluded_columns = {*used_columns, *dropped_columns, schema.groups, _SAVED_INDEX_COLUMN}
    return [name for name in columns if name not in excluded_columns]


def _extract_column_values(
    table: pd.DataFrame, names: list[Hashable], is_static: bool
) -> list[RawValues]:
    """Return the values of the columns ``names``, each of which is one variable."""
    columns = [table[name] for name in names]
    text_columns = [column for column in columns if column.dtype == TEXT_DTYPE]
    parts = []
    if len(text_columns) > _MAX_SEPARATE_TEXT_COLUMNS:
        parts.append(stack_text_columns(text_columns, is_static))
        columns = [column for column in columns if column.dtype != TEXT_DTYPE]
    for column in columns:
        is_categorical = column.dtype == "category"
        parts.append(RawValues.from_column(column, static=is_static, is_categorical=is_categorical))
    return parts
