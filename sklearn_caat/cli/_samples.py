"""Tables with a row per sample (--labels and --at): reading them, and matching them to records."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._io import read_table
from sklearn_caat._parsing import classify_written_times, find_id_indices, parse_times
from sklearn_caat._records import (
    Layout,
    Schema,
    format_names,
    match_columns,
    normalize_name,
    require_columns,
)
from sklearn_caat._targets import SURVIVAL_COLUMNS
from sklearn_caat.cohort import Cohort

PREDICTION_TIME = "prediction_time"


def read_sample_table(
    path: Path, args: Namespace, column_names: Sequence[str | None], missing: Sequence[str] = ()
) -> tuple[pd.DataFrame, Schema]:
    """Read a table that must have ``column_names``, of which the first is the subject column.

    Its column of prediction times, if it has one, is renamed to `PREDICTION_TIME`.
    """
    time_name = args.prediction_time or PREDICTION_TIME
    duration_name = vars(args).get("duration") or "duration"
    required_names = [name for name in (*column_names, args.prediction_time) if name]
    schema = Schema(
        layout=Layout.WIDE,
        missing=tuple(missing),
        numeric=(time_name, duration_name),  # ignore their Stata or SPSS value labels
        case_sensitive=bool(args.case_sensitive),
        encoding=args.encoding or None,
        decimal=args.decimal or None,
        time_format=args.time_format or None,
    )
    table, schema = read_table(path, required_names, schema)
    table = table.reset_index(drop=table.index.names == [None])
    table.columns = match_columns(table.columns, [*required_names, time_name, *SURVIVAL_COLUMNS])
    require_columns(table.columns, required_names)
    if table.columns.has_duplicates:
        duplicates = format_names(table.columns[table.columns.duplicated()])
        raise ValueError(f"{path} has more than one column {duplicates}. Make the names unique.")
    if time_name in table and args.time_format:
        table[time_name] = _parse_prediction_times(table[time_name], schema)
    if time_name != PREDICTION_TIME:
        table[PREDICTION_TIME] = table.pop(time_name)
    return table, schema


def _parse_prediction_times(column: pd.Series, schema: Schema) -> pd.Series:
    """Apply --time-format. Text with a time of day becomes ISO 8601 text, so 00:00 is no date."""
    times = parse_times(column, schema)[0]
    _, has_time_of_day = classify_written_times(column.dropna())
    if times.dtype.kind == "M" and has_time_of_day.any():
        return times.map(pd.Timestamp.isoformat, na_action="ignore")
    return times


def apply_at_option(X: Cohort, args: Namespace) -> Cohort:
    """Return a sample for each row of the file in --at."""
    subject_name = args.subject or str(X.subjects.name)
    table, _ = read_sample_table(args.at, args, [subject_name])
    time_name = PREDICTION_TIME
    if time_name not in table:
        other_names = table.columns.difference([subject_name])
        accepted_names = "time", normalize_name(X.schema.time)
        if len(other_names) != 1 or normalize_name(other_names[0]) not in accepted_names:
            raise ValueError(
                f"{args.at} has no column {PREDICTION_TIME!r}. Name its column of times with "
                "--prediction-time."
            )
        time_name = other_names[0]
    record_indices, has_record = match_rows_to_records(X, table[subject_name], "prediction time")
    return make_samples_at_times(X, record_indices, table[time_name][has_record])


def match_rows_to_records(
    X: Cohort, subject_ids: pd.Series, row_noun: str
) -> tuple[NDArray[np.integer], NDArray[np.bool_]]:
    """Return the index in ``X`` of each id that has a record, and a mask of those ids.

    ``row_noun`` names a row in messages, such as ``"label"``.
    """
    record_indices = find_id_indices(X.subjects, subject_ids, f"the {row_noun}s")
    has_record = record_indices >= 0
    if not has_record.any():
        raise ValueError(
            f"The {row_noun}s share no id in column {subject_ids.name!r} with the records."
        )
    unmatched_count = np.count_nonzero(~has_record)
    if unmatched_count:
        message = f"{unmatched_count} {row_noun}(s) without a record are excluded."
        warnings.warn(message, stacklevel=2)
    return record_indices[has_record], has_record


def make_samples_at_times(
    X: Cohort, record_indices: NDArray[np.integer], times: pd.Series, include_others: bool = False
) -> Cohort:
    """Call `Cohort.at` for the subjects at ``record_indices``, each with its entry of ``times``."""
    # Validate first, so that an error names the file's column and not a parameter of `at`.
    X.clock.encode_times(times, PREDICTION_TIME, X.schema)
    subject_ids = X.subjects[record_indices]
    return X.at(subject_ids, times.set_axis(subject_ids), include_others=include_others)
