"""Detect footers, such as totals or "(120 rows affected)", that would be read as subjects."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sklearn_caat._parsing import NULL_PATTERN, find_null_markers, match_pattern, strip_strings
from sklearn_caat._ragged import Mask
from sklearn_caat._records import TEXT_DTYPE

_MAX_FOOTER_ROWS = 20
_TOTAL_PATTERN = re.compile(
    r"(?i)(?:(?:grand|sub)?[ _-]?totals?|sum|average|mean|median|count) ?:?"
)
_PHRASE_PATTERN = r".*\s.*"
_LETTERS = r"A-Za-z\x{c0}-\x{10ffff}"  # \pL takes milliseconds to compile
# Whether an id has a letter, a digit, a space or a symbol.
_ID_FEATURE_PATTERNS = [
    f".*[{_LETTERS}].*",
    r".*\d.*",
    _PHRASE_PATTERN,
    rf".*[^{_LETTERS}\d\s._-].*",
]


def check_footer(ids: pd.Series, table: pd.DataFrame, time_column: object = None) -> None:
    """Raise if one of the last rows holds totals, or has an atypical id and no time or no value.

    A row with an ordinary id and nothing else is a subject without events.
    """
    if ids.dtype.kind not in "OU" or len(ids) < 2:
        return
    start = max(len(ids) - _MAX_FOOTER_ROWS, 1)  # the first row is never a footer
    tail_ids = [str(item).strip() for item in ids.iloc[start:].tolist()]
    is_footer = np.array(
        [bool(_TOTAL_PATTERN.fullmatch(item)) and tail_ids.count(item) == 1 for item in tail_ids]
    )
    text = strip_strings(tail_ids)
    # Most tables pass this test, which reads no other row and no other column.
    is_candidate = _find_atypical_ids(text, strip_strings([str(ids.iloc[0])]))
    if is_candidate.any():
        is_candidate &= _find_incomplete_rows(table.iloc[start:], ids.name, time_column)
    if is_candidate.any():
        is_reference = np.append(np.ones(start, dtype=bool), ~is_candidate & ~is_footer)
        reference = strip_strings(ids[is_reference].dropna().astype(TEXT_DTYPE).unique())
        # A number is an id, and `factorize_ids` reports null ids.
        is_text_id = ~match_pattern(text, r"\d+") & ~find_null_markers(text)
        is_footer |= is_candidate & is_text_id & _find_atypical_ids(text, reference)
    if is_footer.any():
        raise ValueError(
            f"Column {ids.name!r} has a footer or totals in data row "
            f"{start + is_footer.argmax() + 1}, which would be read as a subject. Remove it."
        )


def _find_atypical_ids(ids: pa.Array, reference: pa.Array) -> Mask:
    """Mask the ``ids`` that differ from all of ``reference`` in a feature, or are long phrases."""
    max_length = pc.max(pc.utf8_length(reference)).as_py() or 0
    is_atypical = match_pattern(ids, _PHRASE_PATTERN) & (
        np.asarray(pc.utf8_length(ids)) > 2 * max_length
    )
    for pattern in _ID_FEATURE_PATTERNS:
        is_atypical |= ~np.isin(match_pattern(ids, pattern), match_pattern(reference, pattern))
    return is_atypical


def _find_incomplete_rows(table: pd.DataFrame, id_column: object, time_column: object) -> Mask:
    """Mask the rows that have no time, or no value."""
    cells = table.to_numpy(dtype=object)
    text = pd.Series(cells.ravel(), dtype=object).astype(TEXT_DTYPE).fillna("")
    is_null = match_pattern(strip_strings(text), NULL_PATTERN).reshape(cells.shape)
    is_time = table.columns.isin([time_column])
    is_value = ~is_time & ~table.columns.isin([id_column])
    return is_null[:, is_time].any(axis=1) | is_null[:, is_value].all(axis=1)
