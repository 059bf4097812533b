"""Read a table from a file, whose suffix selects the reader.

To add a file type, write a `FileReader` and list it in `_READERS_BY_SUFFIX`.
"""

import os
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import pandas as pd

from sklearn_caat._io._compression import COMPRESSED_SUFFIXES, read_decompressed
from sklearn_caat._io._delimited import read_delimited
from sklearn_caat._io._parquet import read_directory, read_parquet
from sklearn_caat._io._statistical_files import read_sas, read_sas_transport, read_spss, read_stata
from sklearn_caat._io._workbooks import read_workbook
from sklearn_caat._records import Schema

# (decompressed content, required columns with the subject column first, schema) -> table
FileReader = Callable[[bytes, Sequence[Hashable], Schema], pd.DataFrame]

_READERS_BY_SUFFIX: dict[str, FileReader] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".psv": read_delimited,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".xls": read_workbook,
    ".ods": read_workbook,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".sav": read_spss,
    ".zsav": read_spss,
    ".dta": read_stata,
    ".xpt": read_sas_transport,
    ".sas7bdat": read_sas,
}
# Recognised as paths, so that the error says "unknown type" and not "no such column".
_UNSUPPORTED_SUFFIXES = (".rds",)
# What the underlying libraries raise for malformed content.
_PARSE_ERRORS = (ValueError, OSError, LookupError, EOFError, SyntaxError, RuntimeError, zlib.error)


def is_parquet(path: Path) -> bool:
    """Return whether ``path`` has a Parquet suffix."""
    return _READERS_BY_SUFFIX.get(path.suffix.lower()) is read_parquet


def is_file_path(item: object) -> bool:
    """Return whether ``item`` is a path rather than a column name, by its type or its suffix."""
    if isinstance(item, os.PathLike):
        return True
    suffixes = (*_READERS_BY_SUFFIX, *COMPRESSED_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
    return type(item) is str and item.lower().endswith(suffixes)


def read_table(
    path: Path, required_columns: Sequence[Hashable], schema: Schema
) -> tuple[pd.DataFrame, Schema]:
    """Read a file or a Parquet directory. Return it, and ``schema`` with the detected separator.

    ``required_columns`` start with the subject column. They locate the header row and the sheet.
    A file with an unknown suffix is read as delimited text.
    """
    if not path.is_file():
        return read_directory(path), schema
    suffix = ""
    try:
        content, suffix = read_decompressed(path)
        reader = _READERS_BY_SUFFIX.get(suffix, read_delimited)
        table = reader(content, required_columns, schema)
    except ImportError as error:
        raise ImportError(f"Install the missing package to read {path}. {error}") from None
    except BadZipFile:
        raise ValueError(f"Cannot read {path}. Save the workbook or zip again, unlocked.") from None
    except _PARSE_ERRORS as error:
        raise ValueError(f"Cannot read {path}. {_format_parse_error(error, suffix)}") from None
    separator = table.attrs.pop("separator", None)
    return table, replace(schema, separator=separator)


def _format_parse_error(error: Exception, suffix: str) -> str:
    message = str(error)
    if isinstance(error, UnicodeError):
        message = "Its text has another encoding. Pass encoding='cp1252', 'utf-16' or similar."
    if suffix and suffix not in _READERS_BY_SUFFIX:
        supported_suffixes = ", ".join(_READERS_BY_SUFFIX)
        return f"Its type, {suffix}, is unknown. Use {supported_suffixes}. As CSV: {message}"
    return message
