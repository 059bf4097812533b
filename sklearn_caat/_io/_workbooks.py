"""Read one sheet of an Excel or OpenDocument workbook."""

import io
import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice
from zipfile import ZipFile

import pandas as pd

from sklearn_caat._io._headers import (
    HEADER_SEARCH_ROWS,
    Row,
    apply_header,
    count_matching_names,
    find_header,
    has_several_cells,
)
from sklearn_caat._records import Schema, to_dataframe

# Non-empty cells by column index. pandas would allocate every cell up to the most distant one.
_SparseRow = dict[int, object]
_FORMULA_WITHOUT_RESULT_PATTERN = (
    rb'<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>'
)
_PLACEHOLDER_RESULT_PATTERN = rb'(?s)fullCalcOnLoad="1".*</f><v>0</v>'  # written by XlsxWriter
_MIN_ROUNDED_NUMBER = 1e15  # Excel keeps 15 significant digits


def read_workbook(
    content: bytes, required_columns: Sequence[Hashable], schema: Schema
) -> pd.DataFrame:
    """Read the one sheet that has ``required_columns``, and only the first rows of the others."""
    workbook = pd.ExcelFile(io.BytesIO(content))
    if schema.sheet not in (None, *workbook.sheet_names):
        raise ValueError(f"It has no sheet {schema.sheet!r}, but {workbook.sheet_names}.")
    sheet_names = workbook.sheet_names if schema.sheet is None else [schema.sheet]
    rows_by_sheet = {name: _iter_sheet_rows(workbook, name) for name in sheet_names}
    sheet, header = find_header(rows_by_sheet, required_columns)
    rows = [_to_sparse_row(row) for row in chain([header], rows_by_sheet[sheet])]

    data_sheets = [
        name
        for name in sheet_names
        if name == sheet
        or _is_continuation(_iter_sheet_rows(workbook, name), rows, required_columns)
    ]
    if len(data_sheets) > 1:
        raise ValueError(
            f"Several of its sheets {data_sheets} hold rows. Merge them or pass sheet=."
        )
    if workbook.engine == "openpyxl" and _has_uncomputed_formula(content, sheet):
        raise ValueError(f"Formulas in sheet {sheet!r} have no values. Open and save it in Excel.")

    sparse_header = rows[0]
    column_indices = sorted(set(chain.from_iterable(rows)))
    table = pd.DataFrame(rows[1:], columns=column_indices, dtype=object)
    _check_rounded_numbers(table, sparse_header, required_columns)
    names = [sparse_header.get(index, "") for index in table.columns]
    return apply_header(to_dataframe(table).infer_objects(), names, required_columns, schema)


def _iter_sheet_rows(workbook: pd.ExcelFile, sheet: str) -> Iterator[Row]:
    """Yield the non-empty rows, with text stripped and empty cells as ""."""
    if workbook.engine == "openpyxl":
        workbook.book[sheet].reset_dimensions()  # the stored dimensions can omit rows
        rows = workbook.book[sheet].values
    else:
        rows = workbook.parse(sheet, header=None, dtype=object, na_filter=False).to_numpy()
    for row in rows:
        if any(cell not in (None, "") for cell in row):
            cells = ("" if cell is None else cell for cell in row)
            yield [cell.strip() if isinstance(cell, str) else cell for cell in cells]


def _to_sparse_row(row: Row) -> _SparseRow:
    return {index: cell for index, cell in enumerate(row) if cell != ""}


def _is_continuation(
    other_rows: Iterator[Row], rows: list[_SparseRow], required_columns: Sequence[Hashable]
) -> bool:
    """Return whether another sheet continues the table whose header and data are ``rows``."""
    header = rows[0]
    first_rows = [row for row in islice(other_rows, HEADER_SEARCH_ROWS) if has_several_cells(row)]
    min_shared_name_count = max(len(header) - 1, 2)
    for row in first_rows:
        if count_matching_names(row, required_columns) >= len(required_columns):
            return True
        if count_matching_names(row, header.values()) >= min_shared_name_count:
            return True

    # A continuation without a header has digits in the same id and time cells as the last row.
    key_indices = [
        index
        for index, name in header.items()
        if count_matching_names([name], required_columns[:2])
    ]
    other_row = dict(enumerate(first_rows[0])) if first_rows else {}
    other_digits = [_has_digit(other_row.get(index)) for index in key_indices]
    last_digits = [_has_digit(rows[-1].get(index)) for index in key_indices]
    return any(other_digits) and other_digits == last_digits


def _has_digit(cell: object) -> bool:
    return bool(re.search(r"\d", str(cell)))


def _has_uncomputed_formula(content: bytes, sheet: str) -> bool:
    # openpyxl returns either values or formulas. A second pass is slow, so search the XML first.
    archive = ZipFile(io.BytesIO(content))
    xml = b"".join(map(archive.read, sorted(archive.namelist())))
    patterns = (_FORMULA_WITHOUT_RESULT_PATTERN, _PLACEHOLDER_RESULT_PATTERN)
    if not any(re.search(pattern, xml) for pattern in patterns):
        return False
    workbook = pd.ExcelFile(io.BytesIO(content), engine_kwargs={"data_only": False})
    cells = chain.from_iterable(_iter_sheet_rows(workbook, sheet))
    return any(str(cell).startswith("=") for cell in cells)


def _check_rounded_numbers(
    table: pd.DataFrame, header: _SparseRow, required_columns: Sequence[Hashable]
) -> None:
    """Raise if a required column has numbers so long that Excel has zeroed their last digits."""
    for index, name in header.items():
        if not count_matching_names([name], required_columns):
            continue
        cells = table[index].unique()
        if any(isinstance(cell, int | float) and cell >= _MIN_ROUNDED_NUMBER for cell in cells):
            raise ValueError(f"Excel has rounded {name!r}, of over 15 digits. Export it as text.")
