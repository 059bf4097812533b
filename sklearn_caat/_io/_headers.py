"""Locate and apply the header row of delimited text and of workbook sheets."""

import csv
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd

from sklearn_caat._parsing import factorize_ids
from sklearn_caat._records import (
    Schema,
    format_names,
    match_columns,
    normalize_column_name,
    require_columns,
)

Row = Sequence[object]  # an empty cell is ""
HEADER_SEARCH_ROWS = 51  # up to 50 title rows may precede the header


def count_matching_names(cells: Iterable[object], names: Iterable[object]) -> int:
    """Count the column ``names`` that occur among ``cells``, ignoring case and spacing."""
    return len(set(map(normalize_column_name, cells)) & set(map(normalize_column_name, names)))


def has_several_cells(row: Row) -> bool:
    """Return whether more than one cell is non-empty, which a title row usually is not."""
    return len(row) - row.count("") > 1


def find_header(
    row_sources: Mapping[str, Iterator[Row]], required_columns: Sequence[Hashable]
) -> tuple[str, Row]:
    """Return the key of the first source with a row that has ``required_columns``, and that row.

    Keys are sheet names or separators. The source is left positioned after its header.
    """
    closest_row: Row = []
    closest_match_count = 0
    widest_row: Row = []
    for key, rows in row_sources.items():
        with suppress(csv.Error):  # a cell above the csv module's size limit is not a column name
            for row in islice(rows, HEADER_SEARCH_ROWS):
                match_count = count_matching_names(row, required_columns)
                if match_count == len(required_columns) and has_several_cells(row):
                    return key, row
                if match_count > closest_match_count:
                    closest_row = row
                    closest_match_count = match_count
                widest_row = max(widest_row, row, key=len)
    if closest_row:
        require_columns(match_columns(closest_row, required_columns), required_columns)
    message = (
        f"No header has {list(required_columns)}. Check encoding=, subject= or static_subject=."
    )
    # A row with digits may be patient data, which must stay out of error messages.
    has_only_words = all(re.fullmatch(r"[^\W\d]*", str(cell)) for cell in widest_row)
    if len(widest_row) > 1 and has_only_words:
        message += f" The columns seem to be {format_names(widest_row)}."
    raise ValueError(message)


def apply_header(
    table: pd.DataFrame, header: Row, required_columns: Sequence[Hashable], schema: Schema
) -> pd.DataFrame:
    """Name the columns, drop empty rows and saved row numbers, and parse all-integer ids."""
    names = [str(name).strip() for name in header]
    keep_mask = np.array(names) != ""
    for index in np.flatnonzero(~keep_mask):
        cells = table.iloc[:, index].dropna().astype("string")
        is_row_number = index == 0 and cells.is_unique and cells.str.isdigit().all()
        keep_mask[index] = len(cells) > 0 and not is_row_number
        names[index] = f"column {index + 1}"
    columns = match_columns(names, [*required_columns, schema.groups])
    table = table.set_axis(columns, axis=1).loc[:, keep_mask]
    if table.iloc[:, 0].hasnans:
        table = table.dropna(how="all", ignore_index=True)

    id_columns = {required_columns[0], schema.groups}
    unique_columns = set(table.columns.drop_duplicates(keep=False))
    for name in id_columns & unique_columns:
        if table[name].notna().all():
            id_indices, ids = factorize_ids(table[name], from_text=True)
            table[name] = ids.take(id_indices)
    return table
