"""The file in --labels, and the labelled samples that it makes of a cohort."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sklearn_caat._records import format_names, normalize_column_name, normalize_name
from sklearn_caat._targets import SURVIVAL_COLUMNS, TargetType, parse_survival_target
from sklearn_caat.cli._label_parser import ColumnKind, LabelParser
from sklearn_caat.cli._outcomes import Label, format_outcome, merge_other_classes, select_outcome
from sklearn_caat.cli._samples import (
    PREDICTION_TIME,
    make_samples_at_times,
    match_rows_to_records,
    read_sample_table,
)
from sklearn_caat.cohort import Cohort

type Target = pd.Series | pd.DataFrame  # a DataFrame has the columns event and duration

_MEDS_COLUMN_KINDS: dict[str, ColumnKind] = {
    "boolean_value": "classes",
    "integer_value": "number",
    "float_value": "number",
    "categorical_value": "classes",
}


@dataclass
class Labels:
    """The complete and distinct rows of a label file."""

    subject_ids: pd.Series
    prediction_times: pd.Series | None
    values: pd.DataFrame  # one column, or an event indicator and a duration
    kind: TargetType
    outcome: Label | None  # the positive class, or the code of the event

    @property
    def is_binary(self) -> bool:
        return self.kind == "classes" and self.outcome is not None

    @property
    def column_name(self) -> str:
        return str(self.values.columns[0])

    def describe_target(self) -> str:
        """Return a sentence that names what is predicted."""
        if self.outcome is None:
            return f"The label is {self.column_name!r}."
        return f"The outcome is {format_outcome(self.column_name, self.outcome)}."


def read_labels(args: Namespace, subject_name: str, missing_codes: Sequence[str] = ()) -> Labels:
    """Read --labels. ``missing_codes`` are those of the measurements."""
    column_names = [subject_name, args.label, args.duration]
    table, schema = read_sample_table(args.labels, args, column_names, args.label_missing or ())
    has_times = PREDICTION_TIME in table
    _check_window_choice(args, has_times)
    key_names = [subject_name, PREDICTION_TIME] if has_times else [subject_name]
    label_name, duration_name = _select_label_columns(table, key_names, args)

    column = table[label_name]
    if missing_codes and args.label_missing is None:
        masked_table, _ = read_sample_table(args.labels, args, column_names, missing_codes)
        column, value_labels = _find_missing_value_labels(column, masked_table[label_name])
        missing_codes = [*missing_codes, *value_labels]
    parser = LabelParser(schema, args.label_missing, missing_codes)
    labels, kind, outcome = _parse_label_column(column, parser, args, duration_name is not None)
    values = labels.to_frame()
    if duration_name is not None:
        _check_unit_column(table, duration_name)
        values[duration_name] = parser.parse_column(table[duration_name], "number")[0]
        survival_target = values.rename(columns={label_name: "the event"}).to_records(index=False)
        parse_survival_target(survival_target)  # raises if it is invalid

    is_duplicate = pd.concat([table[key_names], values], axis=1).duplicated()
    row_mask = values.notna().all(axis=1) & ~is_duplicate
    times = table[PREDICTION_TIME][row_mask] if has_times else None
    return Labels(table[subject_name][row_mask], times, values[row_mask], kind, outcome)


def _check_window_choice(args: Namespace, has_times: bool) -> None:
    """Require exactly one of prediction times, --first and --whole-record."""
    has_window_option = args.whole_record or args.first
    if not has_times and not has_window_option:
        raise ValueError(
            "A whole record often reveals the outcome. Choose a window: --first 24h, a column "
            "prediction_time in the labels, or --whole-record."
        )
    if has_times and has_window_option:
        raise ValueError(f"The labels have a column {PREDICTION_TIME!r}, so pass no other window.")


def _find_missing_value_labels(
    column: pd.Series, masked_column: pd.Series
) -> tuple[pd.Series, list[str]]:
    """Return the label column, and the Stata or SPSS value labels of the codes in --missing.

    --missing lists stored codes, but ``column`` has their value labels. ``masked_column`` is the
    same column read with those codes as missing, which shows the cells that hold them.
    """
    is_missing_code = masked_column.isna() & column.notna()
    if not is_missing_code.any():
        return column, []
    value_labels = column[is_missing_code].astype(str).unique().tolist()
    return masked_column.astype(object).mask(is_missing_code, column.astype(object)), value_labels


def _select_label_columns(
    table: pd.DataFrame, key_names: list[str], args: Namespace
) -> tuple[str, str | None]:
    """Return the names of the label column and, for a time to event, the duration column."""
    if args.label and args.label == args.duration:
        raise ValueError("--label and --duration are the same column. Name the event in --label.")
    if args.label:
        return args.label, args.duration
    filled_names = table.columns[table.notna().any()].difference(
        [*key_names, args.duration], sort=False
    )
    if set(filled_names) == set(SURVIVAL_COLUMNS) and not args.duration:
        return "event", "duration"
    candidates = [name for name in filled_names if name in _MEDS_COLUMN_KINDS] or list(filled_names)
    if args.duration and "event" in filled_names:
        candidates = ["event"]
    if len(candidates) != 1:
        raise ValueError(
            f"Specify which of {format_names(table.columns)} to predict, with --label COL."
        )
    return candidates[0], args.duration


def _parse_label_column(
    column: pd.Series, parser: LabelParser, args: Namespace, is_event: bool
) -> tuple[pd.Series, TargetType, Label | None]:
    """Return the labels, their kind and their outcome. An event becomes a flag of 1 or 0."""
    if args.kind and is_event:
        raise ValueError(f"The labels are a time to event, not --kind {args.kind}. Omit it.")
    if args.kind == "number" and args.positive:
        raise ValueError("--positive names a class, so it excludes --kind number. Pass only one.")
    stated_kind: ColumnKind | None = "classes" if is_event or args.positive else args.kind
    stated_kind = stated_kind or _MEDS_COLUMN_KINDS.get(str(column.name))
    keep_text = column.name == "categorical_value" and stated_kind == "classes"
    labels, kind = parser.parse_column(column, stated_kind, keep_text)
    outcome = None if kind == "number" else select_outcome(labels, args, is_event)
    if outcome is None:
        return labels, kind, None
    if is_event:
        return labels.eq(outcome).astype(float).where(labels.notna()), "survival", outcome
    labels, outcome = merge_other_classes(labels, outcome)
    return labels, kind, outcome


def _check_unit_column(table: pd.DataFrame, duration_name: str) -> None:
    """Reject durations whose units differ according to another column, such as CDISC's AVALU."""
    unit_keys = [normalize_column_name(duration_name) + suffix for suffix in ("u", "unit", "units")]
    unit_keys += ["unit", "units", "timeunit"]
    for name in table.columns:
        if normalize_column_name(name) in unit_keys:
            units = table[name][table[duration_name].notna()].dropna().unique()
            singular_units = {normalize_name(unit).removesuffix("s") for unit in units} - {""}
            if len(singular_units) > 1:
                raise ValueError(
                    f"{duration_name!r} has more than one unit, as {name!r} holds "
                    f"{format_names(units, 3)}. Convert it to one, and remove or update that "
                    "column."
                )


def make_labelled_samples(X: Cohort, labels: Labels) -> tuple[Cohort, Target]:
    """Return a sample for each label, then one for each unlabelled subject, whose label is NaN."""
    for name in labels.values:
        if X.schema.match_names(X.variables.name, [name]).any():
            raise ValueError(f"The label {name!r} is also a feature. Exclude it with --drop.")
    record_indices, has_record = match_rows_to_records(X, labels.subject_ids, "label")
    if labels.prediction_times is None:
        unlabelled_indices = np.setdiff1d(np.arange(len(X)), record_indices)
        samples = X.take(np.append(record_indices, unlabelled_indices))
    else:
        times = labels.prediction_times[has_record]
        samples = make_samples_at_times(X, record_indices, times, include_others=True)
    duplicate_count = samples.index.duplicated().sum()
    if duplicate_count:
        raise ValueError(
            f"The labels have {duplicate_count} row(s) that give a sample a second label."
        )
    y = labels.values[has_record].reset_index(drop=True)
    y = y.reindex(range(len(samples))).set_axis(samples.index)
    if labels.kind == "survival":
        return samples, y.set_axis(SURVIVAL_COLUMNS, axis=1)
    return samples, y.iloc[:, 0]
