"""Read delimited text, detecting its separator and skipping title rows."""

import csv
import io
import re
from collections.abc import Hashable, Sequence

import pandas as pd
import pyarrow as pa
from pyarrow.csv import ConvertOptions, InvalidRow, ParseOptions, ReadOptions, read_csv

from sklearn_caat._io._headers import Row, apply_header, find_header
from sklearn_caat._records import Schema, to_dataframe

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_CHARACTERS = 2**22
_BLOCK_BYTES = 2**26  # a row, including its longest note, must fit in one block
_QUOTED_FIELD_PATTERN = r'"[^"]*+(?:""[^"]*+)*+"'
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


def read_delimited(
    content: bytes, required_columns: Sequence[Hashable], schema: Schema
) -> pd.DataFrame:
    """Read all cells as text. The detected separator is in the table's ``attrs["separator"]``."""
    text = content.decode(schema.encoding or "utf-8").removeprefix(_BYTE_ORDER_MARK)
    separator, header, body_start = _detect_separator_and_header(text, required_columns)
    body = text[body_start:] + "\n"
    header_line = text[:body_start].splitlines()[-1]
    if f"{separator} " in header_line:
        body = _strip_spaces_around_quotes(body, separator)
    _check_quotes_closed(body, separator)
    cells = _parse_body(body, separator, column_count=len(header))
    table = apply_header(to_dataframe(cells), header, required_columns, schema)
    table.attrs["separator"] = separator
    return table


def _detect_separator_and_header(
    text: str, required_columns: Sequence[Hashable]
) -> tuple[str, Row, int]:
    """Return the separator, the header row, and the offset in ``text`` of the first data row."""
    head = text[:_HEADER_SEARCH_CHARACTERS]
    streams = {separator: io.StringIO(head, newline="") for separator in _SEPARATORS}
    readers = {
        separator: csv.reader(stream, delimiter=separator, skipinitialspace=True)
        for separator, stream in streams.items()
    }
    separator, header = find_header(readers, required_columns)
    return separator, header, streams[separator].tell()


def _make_field_character_pattern(separator: str) -> str:
    return rf"[^{separator}\r\n]"


def _strip_spaces_around_quotes(body: str, separator: str) -> str:
    """Remove the padding around quoted fields, which Arrow does not accept."""
    character = _make_field_character_pattern(separator)
    return re.sub(rf"(?<!{character}) *({_QUOTED_FIELD_PATTERN}) *(?!{character})", r"\1", body)


def _check_quotes_closed(body: str, separator: str) -> None:
    """Raise on an unclosed quote, after which Arrow would silently merge rows into one field."""
    character = _make_field_character_pattern(separator)
    literal_quote = f'(?<={character})"'  # inside an unquoted field, as in 5'11"
    quoted_field = f"{_QUOTED_FIELD_PATTERN}(?!{character})"
    valid_prefix = re.match(f'(?:[^"]++|{literal_quote}|{quoted_field})*+', body)
    if valid_prefix and valid_prefix.end() < len(body):
        row_number = len(body[: valid_prefix.end() + 1].splitlines())
        raise ValueError(
            f'A quote in or before data row {row_number} is unclosed. Escape it as "".'
        )


def _parse_body(body: str, separator: str, column_count: int) -> pa.Table:
    """Parse rows into string columns. Blank rows are skipped; other ragged rows raise."""
    ragged_rows: list[InvalidRow] = []

    def skip_invalid_row(row: InvalidRow) -> str:
        if row.text.strip(f"{separator} \t\r\n{_DOS_END_OF_FILE}"):
            ragged_rows.append(row)
        return "skip"

    column_names = [str(index) for index in range(column_count)]
    column_types = dict.fromkeys(column_names, pa.large_string())
    table = read_csv(
        pa.py_buffer(body.encode()),
        ReadOptions(column_names=column_names, block_size=_BLOCK_BYTES, use_threads=False),
        ParseOptions(
            delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_invalid_row
        ),
        ConvertOptions(column_types=column_types, null_values=["", " "], strings_can_be_null=True),
    )
    if ragged_rows:
        row = ragged_rows[0]
        raise ValueError(
            f"Data row {row.number} has {row.actual_columns} field(s), but the header has "
            f"{column_count}. Quote cells that contain {separator!r}, and remove any footer."
        )
    return table
