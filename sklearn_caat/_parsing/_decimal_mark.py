"""Inference of a table's decimal mark, and conversion of its numbers to a decimal point."""

from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sklearn_caat._parsing._number_parser import COMPARATOR_PATTERN, UNIT_PATTERN, parse_quantities
from sklearn_caat._parsing._text import NULL_PATTERN, join_strings, match_pattern, strip_strings
from sklearn_caat._ragged import Indices, Mask
from sklearn_caat._records import Schema

_THOUSANDS_MARKS = {".": ",", ",": "."}  # by decimal mark
_GROUPING_SPACE_PATTERN = "[ '\u2019\u00a0\u202f]"
_SIGN_PATTERN = f"(?:{COMPARATOR_PATTERN})?[+-]?"
# By mark: numbers such as 1,234, in which it may be the decimal or the thousands mark.
_AMBIGUOUS_PATTERNS = {
    mark: rf"{_SIGN_PATTERN}[1-9]\d{{0,2}}[{mark}]\d{{3}}(?:{UNIT_PATTERN})?" for mark in ".,"
}
# By decimal mark: numbers with digit grouping or a fraction that are valid under it.
_FORMATTED_NUMBER_PATTERNS = {
    mark: (
        rf"{_SIGN_PATTERN}(?:[1-9]\d{{0,2}}"
        rf"(?:(?:[{thousands_mark}]\d{{3}})+|(?:{_GROUPING_SPACE_PATTERN}\d{{3}})+)"
        rf"(?:[{mark}]\d+)?|\d*[{mark}]\d+(?:[eE][+-]?\d+)?)"
    )
    for mark, thousands_mark in _THOUSANDS_MARKS.items()
}
# A comma between digits, or points as thousands marks.
_LOCALIZED_PATTERN = r".{0,12}\d(?:,|\.\d{3}\.)\d.{0,30}"
_AMBIGUOUS_POINT_PATTERN = r".{0,4}\d\.\d{3}(\D.{0,20})?"
_DECIMAL_POINT_PATTERN = r"\D{0,2}(?:\d*\.(?:\d\d?|\d{4,})|(?:0|\d{4,})\.\d{3})(?:[^\d.].{0,20})?"
# Two increasing numbers of one length may be a list, as of teeth, so they are no evidence.
_INCREASING_PAIRS = pa.array(
    f"{low},{high}"
    for numbers in (range(1, 10), range(10, 100))
    for low, high in combinations(numbers, 2)
)

# Limits on the sample of a column that has no localized number.
_MAX_SAMPLED_STRINGS = 200
_MAX_SAMPLED_ROWS = 20_000
# The fraction of a variable's strings that must be numbers for them to be evidence of the mark,
# and for an ambiguous one among them to raise an error.
_MIN_EVIDENCE_FRACTION = 0.6
_MIN_AMBIGUITY_FRACTION = 0.3
_DOMINANCE_RATIO = 10  # a mark is inferred if it is this many times as frequent as the other
_MIN_COMMA_COUNT = 3  # fewer decimal commas are evidence only for their own variables


def select_evidence_rows(text: pa.Array, codes: Indices) -> Indices:
    """Return the rows that may show the decimal mark. ``codes`` index ``text``, or are -1."""
    if match_pattern(text, _LOCALIZED_PATTERN).any():
        is_relevant = match_pattern(text, ".{1,40}") & ~match_pattern(text, NULL_PATTERN)
        return np.flatnonzero(np.append(is_relevant, False)[codes])
    rows = []
    for pattern in _AMBIGUOUS_POINT_PATTERN, _DECIMAL_POINT_PATTERN:
        is_match = match_pattern(text, pattern)
        is_sampled = is_match & (np.cumsum(is_match) <= _MAX_SAMPLED_STRINGS)
        rows.append(np.flatnonzero(np.append(is_sampled, False)[codes])[:_MAX_SAMPLED_ROWS])
    return np.hstack(rows)


def convert_digits_to_ascii(text: pa.Array) -> pa.Array:
    """Convert full-width digits and the Unicode minus sign in numeric strings to ASCII."""
    replace_mask = match_pattern(text, ".{0,8}[\u2212\uff10-\uff19].{0,12}")
    if not replace_mask.any():
        return text
    converted = pc.utf8_normalize(text.filter(replace_mask), "NFKC")
    converted = pc.replace_substring(converted, "\u2212", "-")
    is_number = match_pattern(converted, rf"{_SIGN_PATTERN}[\d.,]+(?:{UNIT_PATTERN})?")
    replace_mask[replace_mask] = is_number
    return pc.replace_with_mask(text, replace_mask, converted.filter(is_number))


def normalize_number_format(text: pa.Array, decimal_mark: str | None) -> pa.Array:
    """Rewrite numbers with a decimal point and no grouping. ``decimal_mark`` resolves 1,234."""
    text = convert_digits_to_ascii(text)
    needs_rewrite = rf"{_LOCALIZED_PATTERN}|.?,\d+|.{{0,4}}\d{_GROUPING_SPACE_PATTERN}\d.*"
    if decimal_mark != "," and not match_pattern(text, needs_rewrite).any():
        return text
    for mark in ".,":
        replace_mask = _match_formatted_numbers(text, mark)
        if mark != decimal_mark and replace_mask.any():
            replace_mask &= ~_match_ambiguous_numbers(text) & ~_match_increasing_pairs(text)
        if replace_mask.any():
            rewritten = _convert_to_decimal_point(text.filter(replace_mask), mark)
            text = pc.replace_with_mask(text, replace_mask, rewritten)
    return text


def _convert_to_decimal_point(text: pa.Array, decimal_mark: str) -> pa.Array:
    pattern = f"^(?P<number>{_FORMATTED_NUMBER_PATTERNS[decimal_mark]})(?P<unit>{UNIT_PATTERN})?$"
    numbers, units = pc.extract_regex(text, pattern).flatten()
    grouping_pattern = f"{_GROUPING_SPACE_PATTERN}|[{_THOUSANDS_MARKS[decimal_mark]}]"
    numbers = pc.replace_substring_regex(numbers, grouping_pattern, "")
    return join_strings(pc.replace_substring(numbers, ",", "."), units)


def _match_formatted_numbers(text: pa.Array, decimal_mark: str) -> Mask:
    return match_pattern(text, f"{_FORMATTED_NUMBER_PATTERNS[decimal_mark]}(?:{UNIT_PATTERN})?")


def _match_ambiguous_numbers(text: pa.Array) -> Mask:
    return match_pattern(text, "|".join(_AMBIGUOUS_PATTERNS.values()))


def _match_increasing_pairs(text: pa.Array) -> Mask:
    return np.asarray(pc.is_in(text, _INCREASING_PAIRS))


class _MarkEvidence:
    """What the distinct (variable, string) pairs of a table show about its decimal mark."""

    def __init__(self, text: pa.Array, variable_indices: Indices, has_semicolons: bool) -> None:
        self.text = text
        self.variable_indices = variable_indices
        self.has_semicolons = has_semicolons  # the usual separator beside decimal commas
        self.is_valid = {mark: _match_formatted_numbers(text, mark) for mark in ".,"}
        # Only numeric variables count: not those of lists, codes or addresses.
        is_number = self.is_valid["."] | self.is_valid[","] | ~np.isnan(parse_quantities(text)[0])
        number_counts = np.bincount(variable_indices, weights=is_number)
        number_fraction = (number_counts / np.bincount(variable_indices))[variable_indices]
        self.is_ambiguous = _match_ambiguous_numbers(text)
        self.is_ambiguous &= number_fraction > _MIN_AMBIGUITY_FRACTION
        is_evidence = (number_fraction > _MIN_EVIDENCE_FRACTION) & ~self.is_ambiguous
        is_evidence &= match_pattern(text, ".*[.,].*")
        if not has_semicolons:
            is_evidence &= ~_match_increasing_pairs(text)
        self.supports = {mark: is_evidence & self.is_valid[mark] for mark in ".,"}

    def select_mark(self, schema: Schema) -> tuple[str | None, bool]:
        """Return the decimal mark, and whether it is certain enough to parse ambiguous numbers."""
        point_count = self.supports["."].sum()
        comma_count = self.supports[","].sum()
        has_evidence = bool(point_count or comma_count)
        if schema.decimal:
            return schema.decimal, bool(self.supports[schema.decimal].any()) or not has_evidence
        if not has_evidence:
            return schema.decimal_mark, bool(schema.decimal_mark) or self._can_assume_point()
        if point_count > _DOMINANCE_RATIO * comma_count:
            return ".", True
        if comma_count <= _DOMINANCE_RATIO * point_count:
            return None, False
        if comma_count >= _MIN_COMMA_COUNT or self.has_semicolons or schema.decimal_mark == ",":
            return ",", True
        # An isolated comma in one variable must not multiply another variable by 1000.
        affected_variables = self.variable_indices[self.is_ambiguous & self.is_valid["."]]
        comma_variables = self.variable_indices[self.supports[","]]
        return ",", bool(np.isin(affected_variables, comma_variables).all())

    def _can_assume_point(self) -> bool:
        if self.has_semicolons:
            return False
        ambiguous_numbers = self.text.filter(self.is_ambiguous)
        return not match_pattern(ambiguous_numbers, _AMBIGUOUS_PATTERNS[","]).any()


def infer_decimal_mark(number_strings: set[tuple[str, str]], schema: Schema) -> str | None:
    """Infer the decimal mark from `RawValues.collect_number_strings`; None without evidence.

    Raise if the table has a number such as 1,234 whose meaning remains ambiguous.
    """
    known_mark = schema.decimal or schema.decimal_mark
    if not number_strings:
        return known_mark
    names, strings = np.array(sorted(number_strings), dtype=object).T
    text = strip_strings(strings)
    has_semicolons = schema.separator == ";"
    if not (known_mark or has_semicolons or match_pattern(text, _LOCALIZED_PATTERN).any()):
        return "." if match_pattern(text, _DECIMAL_POINT_PATTERN).any() else None
    evidence = _MarkEvidence(text, pd.factorize(names)[0], has_semicolons)
    mark, is_certain = evidence.select_mark(schema)
    if evidence.is_ambiguous.any() and not is_certain:
        index = np.argmax(evidence.is_ambiguous)
        reason = "contradict the option" if schema.decimal else "do not show which"
        raise ValueError(
            f"{names[index]!r} has the ambiguous number {text[index]}: its mark may be decimal or "
            f"for thousands, and the other numbers {reason}. Name the decimal mark with "
            "decimal=',' or decimal='.'."
        )
    return mark
