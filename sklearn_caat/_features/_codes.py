"""Whether a model distinguishes the code "250.0" from "250", as ICD-9 does."""

import re

import numpy as np

from sklearn_caat._features._array_types import MaskArray, StringArray
from sklearn_caat._features._observations import EventRows
from sklearn_caat._parsing import POINT_ZERO_PATTERN, match_pattern, strip_strings
from sklearn_caat._records import append_sentinels, normalize_name

_INTEGER_WITH_POINT_ZERO = re.compile(r"^(\d+)\.0$")
_WORD_WITH_DIGIT_PATTERN = r"\S*\d\S*"


def strip_point_zero(code: object) -> str:
    """Normalize ``code``, and convert an integer such as "250.0" to "250"."""
    return _INTEGER_WITH_POINT_ZERO.sub(r"\1", normalize_name(code, keep_case=True))


def strip_name_suffixes(name: object) -> str:
    """Strip ".0" from each part of a name such as "250.0//mg", as formats 1 and 2 did."""
    return "//".join(map(strip_point_zero, str(name).split("//")))


def infer_exact_categories(rows: EventRows, strings: StringArray, variable_count: int) -> MaskArray:
    """Mark the variables whose categories in ``rows`` cannot come from one numeric column.

    Such a column is exported as 1 and 2, or as 1.0 and 2.0 if it has a null, and must yield the
    same categories either way. It never has both forms, or a code such as V10, 038 or 250.10.
    """
    texts = strip_strings(strings)

    def match_rows(pattern: str) -> MaskArray:
        return append_sentinels(match_pattern(texts, pattern), False, False)[rows.string_index]

    def mark_variables(row_mask: MaskArray) -> MaskArray:
        return np.bincount(rows.variable[row_mask], minlength=variable_count) > 0

    is_point_zero = match_rows(POINT_ZERO_PATTERN)
    is_code = match_rows(_WORD_WITH_DIGIT_PATTERN) & ~is_point_zero
    is_integer = (rows.string_index < 0) & (rows.value >= 0) & (rows.value % 1 == 0)
    has_both_forms = mark_variables(is_point_zero) & mark_variables(is_integer)
    return has_both_forms | mark_variables(is_code)
