"""Parsing of numbers written as text, with optional comparators and units."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sklearn_caat._parsing._text import join_strings, match_pattern
from sklearn_caat._ragged import Floats

COMPARATOR_PATTERN = r"(?:[<>]=?|[≤≥])\s*"
UNIT_PATTERN = (
    r" ?(?:[%‰]|[°º] ?[A-Za-z]?|(?i:deg(?:rees?)?\.? ?[CF]|celsius|fahrenheit)"  # 98%, 37 °C
    r"|[][{}\wµμ^*#]*(?: ?/ ?| per )[A-Za-zµμ][\wµμ.^*/²]*(?: ?m[2²]| FEU)?|\{\w+\}"  # 5.4 mmol/L
    r"|(?i:(?:year|month|week|hour|minute|second|unit|pound|ounce|degree|tablet|point)s?|inches"
    r"|percent|[a-z]{0,5}(?:gram|met[er]{2}|lit[er]{2})s?|[cm]m ?\[?(?:Hg|H2O)\]?)"
    r"|[A-Za-zµμ]{2,4}\.?|[gmLhCF])| [A-Za-z]"  # 70 kg, 70kg; but 3a is a stage
)
_NUMBER_PATTERN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?"
_QUANTITY_PATTERN = (
    rf"^(?:{COMPARATOR_PATTERN}|[~≈$€£] ?)?(?P<first>{_NUMBER_PATTERN})"
    r"(?: ?/ ?(?P<second>\d{1,3}(?:\.\d+)?))?"  # 120/80
    rf"(?P<unit>{UNIT_PATTERN})?"
    r"(?: ?[*!↑↓]+| ?\(\d\d\d?\))?$"  # an abnormality flag, or a mean pressure in parentheses
)
_QUANTITY_CANDIDATE_PATTERN = r".{0,4}\d.{0,40}"  # a cheap filter before the pattern above
# Categories that start with a digit, such as 1st, "1 None", "4 Obey", 0038A and 3B.
_CATEGORY_PATTERN = (
    r"(?i:\d+(?:st|nd|rd|th)|\d+ none)|\d+ [A-Z][a-z]{2,3}|(?:\d{4,}|0\d+)[A-Z]+|\d[A-F]"
)
_CAPITALIZED_UNIT_PATTERN = r".* (?:Lbs|Kgs|Mcg|Bpm|Sec|Mins?|Hrs|Yrs|Days?|Week|Year|Hour|Unit)"
# What spellings of one unit differ in: punctuation, "degrees", and a plural s.
_UNIT_VARIATION_PATTERN = r"[][ °º.]|deg(?:rees?)?|elsius|ahrenheit|(\w\w)s\.?$"


def parse_numbers(text: pa.Array) -> Floats:
    """Parse plain numbers and bounds, such as ``>60``. Anything else is NaN."""
    numbers = np.full(len(text), np.nan)
    is_number = match_pattern(text, f"(?:{COMPARATOR_PATTERN})?{_NUMBER_PATTERN}")
    if is_number.any():
        without_comparators = pc.utf8_ltrim(text.filter(is_number), "<>=≤≥ \t\n\f\r")
        numbers[is_number] = without_comparators.cast(pa.float64())
    return numbers


def parse_quantities(text: pa.Array) -> tuple[Floats, Floats, np.ndarray]:
    """Parse ``70 kg`` or ``120/80`` to (first numbers, second numbers, normalised units).

    An absent number is NaN, and an absent unit is "".
    """
    first_numbers, second_numbers = np.full((2, len(text)), np.nan)
    units = np.full(len(text), "", dtype=object)
    is_candidate = match_pattern(text, _QUANTITY_CANDIDATE_PATTERN)
    if is_candidate.any():
        candidates = text.filter(is_candidate)
        is_category = match_pattern(candidates, _CATEGORY_PATTERN)
        is_category &= ~match_pattern(candidates, _CAPITALIZED_UNIT_PATTERN)
        parts = pc.extract_regex(pc.if_else(is_category, "", candidates), _QUANTITY_PATTERN)
        first_numbers[is_candidate] = parse_numbers(parts.field("first"))
        second_numbers[is_candidate] = parse_numbers(parts.field("second"))
        currencies = pc.replace_substring_regex(candidates, r"^([$€£]?).*", r"\1")
        suffixes = _normalize_units(parts.field("unit"))
        units[is_candidate] = join_strings(currencies, suffixes).to_pylist()
        units[np.isnan(first_numbers)] = ""
    return first_numbers, second_numbers, units


def _normalize_units(units: pa.Array) -> pa.Array:
    units = pc.replace_substring_regex(pc.utf8_lower(units), "[µμ]", "u")
    return pc.replace_substring_regex(units, _UNIT_VARIATION_PATTERN, r"\1")
