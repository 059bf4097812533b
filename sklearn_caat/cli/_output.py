"""Output paths are checked before any work, and tables are written atomically."""

import os
from argparse import Namespace
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

from sklearn_caat._io import is_file_path, is_parquet
from sklearn_caat._persistence import write_atomically
from sklearn_caat._records import TEXT_DTYPE

_INPUT_PATH_OPTIONS = "tables", "model", "labels", "at", "recode"
_FORMULA_PATTERN = r"\s*[=+@-]"


def get_verbosity(args: Namespace) -> bool | str:
    """Return an estimator's ``verbose``: progress bars only on a terminal, and never with -q."""
    return False if args.quiet else "auto"


def check_output_paths(args: Namespace, is_table: bool = True) -> None:
    """Raise if -o or --report cannot be written, or would overwrite an input."""
    input_paths = _list_input_paths(args)
    if args.output:
        _check_writable(args.output, input_paths)
        if is_table and not (is_parquet(args.output) or args.output.suffix.lower() == ".csv"):
            raise ValueError(f"-o must end in .csv or .parquet, unlike {args.output.name}.")
    report_path = vars(args).get("report")
    if report_path:
        if report_path.resolve() == args.output.resolve():
            raise ValueError("--report and -o are the same file. Choose a different path for each.")
        _check_writable(report_path, input_paths)


def _list_input_paths(args: Namespace) -> list[Path]:
    paths = [vars(args).get(name) for name in _INPUT_PATH_OPTIONS]
    paths += [file.path for file in args.files]
    if is_file_path(args.static):
        paths.append(args.static)
    return [Path(path) for path in paths if path]


def _check_writable(path: Path, input_paths: Iterable[Path]) -> None:
    target = path.resolve()
    for source in filter(Path.exists, input_paths):
        if target.exists() and (target.samefile(source) or source.resolve() in target.parents):
            raise ValueError(f"{path} is an input. Choose another file to write.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a file. Pass the name of a file to write.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: its directory does not exist or is read-only.")
    if target.exists() and not os.access(target, os.W_OK):
        raise ValueError(f"Cannot write {path}: it is read-only.")


def write_table(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    """Write frames with the same columns to one CSV or Parquet file, with their index first."""
    is_csv = not is_parquet(path)
    tables = (_convert_to_arrow(chunk.reset_index(), is_csv) for chunk in chunks)
    first_table = next(tables)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if is_csv:
            writer = csv.CSVWriter(file, first_table.schema)
        else:
            writer = parquet.ParquetWriter(file, first_table.schema, use_dictionary=False)
        with writer:
            for table in chain([first_table], tables):
                writer.write_table(table)


def _convert_to_arrow(frame: pd.DataFrame, is_csv: bool) -> pa.Table:
    for name, dtype in frame.dtypes.items():
        if dtype.kind == "O":
            text = frame[name].astype(TEXT_DTYPE)
            frame[name] = _escape_formulas(text) if is_csv else text
        elif dtype.kind == "m" and is_csv:  # Arrow would write a count of microseconds
            frame[name] = frame[name].astype(TEXT_DTYPE)
    if is_csv:
        frame.columns = _escape_formulas(pd.Series(frame.columns, dtype=TEXT_DTYPE))
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()


def _escape_formulas(text: pd.Series) -> pd.Series:
    """Prefix an apostrophe to text that a spreadsheet would evaluate (CSV injection)."""
    return text.mask(text.str.match(_FORMULA_PATTERN), "'" + text)
