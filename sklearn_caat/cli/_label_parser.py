"""The strict parser of a label column: classes stay as written, and numbers have one unit.

Measurements are parsed leniently, so that ``<30`` and ``30 days`` are both 30. Labels are not.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from sklearn_caat._io import TableBatch, infer_format
from sklearn_caat._parsing import (
    NULL_PATTERN,
    RawValues,
    get_missing_numbers,
    normalize_number_format,
    strip_strings,
)
from sklearn_caat._records import TEXT_DTYPE, Schema, format_names, normalize_name
from sklearn_caat._targets import MAX_NUMERIC_CLASSES, find_positive_class, infer_target_type

ColumnKind = Literal["classes", "number"]
_BOOLEAN_CODES = {"false": "0", "true": "1"}
_QUANTITY_PATTERN = (
    r"^(?P<comparator>[<>≤≥~≈]=? ?)?(?P<currency>[$€£])? ?"
    r"(?P<number>[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?)"
    r" ?(?P<unit>[%°‰µμ$€£A-Za-z].{0,15})?$"
)
_CODE_PATTERN = r"0[0-9].*|[0-9]{16,}"  # a float would lose a leading zero or the last digits


@dataclass
class LabelParser:
    """Parse a column of labels to floats or strings, with NaN for a missing label.

    The private methods take ``levels``, a table with a row per distinct value: its ``text``, its
    ``number`` and ``unit`` if it has them, and whether it ``has_comparator``, as ``<30`` does.
    """

    schema: Schema
    label_missing: Sequence[str] | None  # None if --label-missing is not set
    measurement_missing: Sequence[str]

    def parse_column(
        self, column: pd.Series, kind: ColumnKind | None, keep_text: bool = False
    ) -> tuple[pd.Series, ColumnKind]:
        """Return the labels and their kind, which is inferred if ``kind`` is None.

        With ``keep_text``, classes are strings even if they look like numbers or null markers.
        """
        name = str(column.name)
        if column.dtype.kind in "mM":
            raise ValueError(
                f"{name!r} holds dates or durations. Convert it to numbers in one unit, as in "
                "(end - start).dt.days."
            )
        try:
            codes, distinct = pd.factorize(column)
        except (TypeError, NotImplementedError):
            raise ValueError(f"{name!r} holds lists. Give each row one label.") from None
        levels = self._tabulate_levels(pd.Series(distinct, name=name), kind)
        levels = levels[levels["text"].ne("")]
        if not keep_text:
            levels = levels[~levels["text"].str.match(f"(?:{NULL_PATTERN})$")]
        levels = self._remove_missing_codes(levels, name)
        if levels.empty:
            raise ValueError(f"{name!r} holds no label. Name another column with --label.")
        kind = kind or _infer_kind(levels, name)
        if kind == "number":
            _check_numbers(levels, name)
            labels = levels["number"]
        else:
            labels = _parse_classes(levels, name, keep_text, self.schema.case_sensitive)
        return labels.reindex(codes).set_axis(column.index).rename(name), kind

    def _tabulate_levels(self, distinct: pd.Series, kind: ColumnKind | None) -> pd.DataFrame:
        text = distinct.astype(TEXT_DTYPE).str.strip()
        if distinct.dtype.kind in "iuf":
            numbers = distinct.to_numpy(float)
            return pd.DataFrame(
                {"text": text, "number": numbers, "unit": "", "has_comparator": False}
            )
        standardized = text
        if kind != "classes":
            batch = TableBatch(distinct, None, [RawValues.from_column(distinct)])
            decimal_mark = infer_format([batch], self.schema).decimal_mark
            # A workbook's numeric cells have a decimal point whatever mark its text cells have.
            is_string = distinct.astype(object).map(type).eq(str)
            normalized = normalize_number_format(strip_strings(text), decimal_mark).to_pandas()
            standardized = text.mask(is_string, normalized)
        parts = standardized.str.extract(_QUANTITY_PATTERN).fillna("")
        unit = (parts["currency"] + parts["unit"]).str.lower()
        return pd.DataFrame(
            {
                "text": text,
                "number": parts["number"].replace("", np.nan).astype(float),
                "unit": unit.str.replace(r"(\w\w)s$", r"\1", regex=True),  # "1 day", "2 days"
                "has_comparator": parts["comparator"].ne(""),
            }
        )

    def _remove_missing_codes(self, levels: pd.DataFrame, name: str) -> pd.DataFrame:
        """Remove the --label-missing codes, and any --missing code that cannot be a label."""
        levels = levels[~_match_missing_codes(levels, self.label_missing or ())]
        is_listed = _match_missing_codes(levels, self.measurement_missing)
        # With two classes, removing one would leave nothing to predict.
        if not is_listed.any() or len(levels) <= 2:
            return levels
        problem = f"{name!r} holds {format_names(levels['text'][is_listed])}, which --missing lists"
        if self.label_missing is not None:
            warnings.warn(f"{problem}. These labels are kept.", stacklevel=2)
            return levels
        if not _are_numeric_codes_beside_binary_text(levels[is_listed], levels[~is_listed]):
            raise ValueError(
                f"{problem} for measurements. List the codes for a missing label in "
                "--label-missing, or pass --label-missing '' if there are none."
            )
        warnings.warn(f"{problem}. These are read as missing labels.", stacklevel=2)
        return levels[~is_listed]


def normalize_class(label: str | float) -> str:
    """Return a key that ignores letter case, and equates true with 1 and 1.0."""
    key = re.sub(r"^([0-9]+)\.0+$", r"\1", normalize_name(label))
    return _BOOLEAN_CODES.get(key, key)


def _is_plain_number(levels: pd.DataFrame) -> pd.Series:
    return levels["number"].notna() & levels["unit"].eq("") & ~levels["has_comparator"]


def _match_missing_codes(levels: pd.DataFrame, codes: Sequence[str]) -> pd.Series:
    matches_text = levels["text"].str.lower().isin([code.lower() for code in codes])
    matches_number = levels["number"].isin(get_missing_numbers(tuple(codes)))
    return matches_text | (matches_number & _is_plain_number(levels))


def _are_numeric_codes_beside_binary_text(listed: pd.DataFrame, others: pd.DataFrame) -> bool:
    """Return whether ``listed`` are numeric codes beside two words such as yes and no."""
    is_yes_or_no = others["number"].isna().all() and _is_binary_coding(others["text"])
    return bool(is_yes_or_no and _is_plain_number(listed).all())


def _is_binary_coding(text: pd.Series) -> bool:
    return find_positive_class(text.map(normalize_name).unique()) is not None


def _is_identifier_like(levels: pd.DataFrame) -> pd.Series:
    return levels["text"].str.match(f"(?:{_CODE_PATTERN})$")


def _infer_kind(levels: pd.DataFrame, name: str) -> ColumnKind:
    if levels["number"].count() > MAX_NUMERIC_CLASSES:
        if _is_identifier_like(levels).any():
            raise ValueError(
                f"{name!r} has numbers with leading zeros or over 15 digits, as codes do. Specify "
                "its type with --kind classes or --kind number."
            )
        return "number"
    if _are_distinct_numbers(levels) and infer_target_type(levels["number"]) == "number":
        return "number"
    return "classes"


def _are_distinct_numbers(levels: pd.DataFrame) -> bool:
    """Return whether converting to floats keeps every level, unlike for 250 and 250.0."""
    is_number = _is_plain_number(levels) & ~_is_identifier_like(levels)
    return bool(is_number.all()) and levels["number"].is_unique


def _check_numbers(levels: pd.DataFrame, name: str) -> None:
    is_invalid = ~np.isfinite(levels["number"]) | levels["has_comparator"]
    if is_invalid.any():
        invalid_names = format_names(levels["text"][is_invalid], 3)
        raise ValueError(
            f"{name!r} holds {invalid_names} among numbers. Replace them with numbers, or list "
            "codes for a missing label in --label-missing. For a --label of classes, pass --kind "
            "classes."
        )
    examples = levels.drop_duplicates("unit")["text"]
    if len(examples) > 1:
        raise ValueError(
            f"{name!r} has more than one unit: {format_names(examples, 3)}. Convert it to one. "
            "For a --label of classes, pass --kind classes."
        )


def _parse_classes(
    levels: pd.DataFrame, name: str, keep_text: bool, case_sensitive: bool
) -> pd.Series:
    text = levels["text"]
    keys = text.map(normalize_class)
    if not keep_text:
        if keys.isin(["0", "1"]).all():
            return keys.astype(float)
        if _are_distinct_numbers(levels) and not (levels["number"] % 1).any():
            return levels["number"]
        if _is_binary_coding(text):  # "Yes" and "yes" are one class
            return text.groupby(keys).transform("first").astype(object)
    variants = text[text.groupby(keys).transform("nunique") > 1]
    if len(variants) and not case_sensitive:
        variant_names = format_names(sorted(set(variants), key=normalize_name))
        warnings.warn(
            f"{name!r} has the classes {variant_names}, which stay distinct although they differ "
            "only in spelling.",
            stacklevel=2,
        )
    return text.astype(object)
