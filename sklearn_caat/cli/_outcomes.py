"""Which class or code of a label is the outcome, and how outputs name it."""

import warnings
from argparse import Namespace

import pandas as pd

from sklearn_caat._records import format_names, normalize_name
from sklearn_caat._targets import find_positive_class, is_true_class, may_mean_no_event
from sklearn_caat.cli._label_parser import normalize_class

Label = str | float
# In CDISC ADaM: 0 for an event, and a positive integer for each reason for censoring.
_CDISC_CENSORING_COLUMN = "cnsr"


def format_class(label: Label) -> str:
    """Return a class as text, with the float 2.0 as ``2``."""
    return str(label) if isinstance(label, str) else str(label).removesuffix(".0")


def find_class(classes: list[Label], positive: str, case_sensitive: bool = False) -> Label:
    """Return the class that --positive names, in any letter case if that is unambiguous."""
    matches = [label for label in classes if normalize_class(label) == normalize_class(positive)]
    if len(matches) > 1 and (case_sensitive or len(classes) == 2):
        matches = [label for label in matches if label == positive]
    if not matches:
        raise ValueError(f"--positive must be one of the labels: {_format_classes(classes)}.")
    if len(matches) > 1:
        raise ValueError(
            f"--positive {positive!r} matches {_format_classes(matches)}. Spell them alike in the "
            "labels, or pass --case-sensitive to keep them distinct."
        )
    return matches[0]


def select_outcome(labels: pd.Series, args: Namespace, is_event: bool) -> Label | None:
    """Return the positive class, from --positive or inferred, or None if there is none."""
    name = str(labels.name)
    classes = sorted(labels.dropna().unique().tolist())
    if args.positive:
        stated_outcome = find_class(classes, args.positive, bool(args.case_sensitive))
        if len(classes) > 2:
            others = _format_classes([label for label in classes if label != stated_outcome])
            warnings.warn(f"These all count as no outcome: {others}.", stacklevel=2)
        return stated_outcome
    is_censoring_code = normalize_name(name) == _CDISC_CENSORING_COLUMN and labels.dtype.kind == "f"
    if is_event and is_censoring_code and classes[0] >= 0:
        return 0.0
    if not is_event and len(classes) != 2:
        return None
    if may_mean_no_event(name):
        raise ValueError(
            f"By its name, {name!r} may flag the subjects without the outcome. Specify which of "
            f"{_format_classes(classes)} is the outcome, with --positive."
        )
    outcome = find_positive_class(classes)
    if classes in ([0], [1]):
        return 1.0
    # compare can score each class as the outcome, and names it in the column of that score.
    if outcome is None and (is_event or args.command == "train"):
        raise ValueError(
            f"Specify which of {_format_classes(classes)} in {name!r} is the outcome, with "
            "--positive."
        )
    return outcome


def merge_other_classes(labels: pd.Series, outcome: Label) -> tuple[pd.Series, Label]:
    """Return labels of two classes, the ``outcome`` and the rest, with the outcome's new value."""
    if labels.nunique() <= 2:
        return labels, outcome
    name = format_class(outcome)
    merged = labels.eq(outcome).map({True: name, False: f"not {name}"})
    return merged.astype(object).where(labels.notna()), name


def format_outcome(column: str | None, outcome: Label) -> str:
    """Return a name such as ``status=2``. A model fitted in Python has no label ``column``."""
    return f"{column}={format_class(outcome)}" if column else format_class(outcome)


def needs_outcome_column(column: str | None, outcome: Label, classes: list[Label]) -> bool:
    """Return whether a risk needs a column that names it: all but a plain 1 or true do."""
    return not is_true_class(outcome, classes) or may_mean_no_event(column or "")


def _format_classes(classes: list[Label]) -> str:
    return format_names(map(format_class, classes))
