"""Vectorised string matching with Arrow, and the markers that stand for null."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sklearn_caat._ragged import Indices, Mask

# "None" and "-" are absent on purpose: in a clinical chart they are valid values.
NULL_PATTERN = (
    r"|NA|N/A|n/a|NaN|nan|<NA>|NaT|(?i:null|\(null\)|\[null\]|<null>)|\\N|\.|[\x00\s]+"
    r"|#N/A|#(?:DIV/0|VALUE|NUM|REF|NULL)!"
)
# In a column of ids or times they are null too. SAS and Stata write .A to .Z.
_NULL_KEY_PATTERN = rf"{NULL_PATTERN}|(?i:none|n/a|nan|\.[a-z_])|[-?]+"


def factorize_column(column: pd.Series) -> tuple[Indices, pd.Index]:
    """Return the code of each row and the unique values. Nested values raise `ValueError`."""
    try:
        return pd.factorize(column)
    except (TypeError, NotImplementedError):
        raise ValueError(
            f"Column {column.name!r} holds lists, dicts or other containers. Give each item of a "
            "list its own row with DataFrame.explode, or select one field of a dict with "
            "column.str.get(key)."
        ) from None


def strip_strings(strings: object) -> pa.Array:
    """Convert an array-like of strings to Arrow, and trim whitespace.

    On a single record, Arrow's string functions take a tenth of the time of pandas'.
    """
    return pc.utf8_trim_whitespace(pa.array(np.asarray(strings, dtype=object), pa.large_string()))


def match_pattern(text: pa.Array, pattern: str) -> Mask:
    """Return a mask of the strings that match the regular expression ``pattern`` in full.

    `Series.str.fullmatch` is not used, because pandas 2 mishandles alternatives in a pattern.
    """
    if not len(text):
        return np.zeros(0, dtype=bool)
    return np.array(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def find_null_markers(text: pa.Array) -> Mask:
    """Return a mask of the trimmed ids or times that stand for null."""
    return match_pattern(text, _NULL_KEY_PATTERN)


def match_missing_words(text: pa.Array, missing: tuple) -> Mask:
    """Return a mask of the trimmed strings that ``missing`` lists, in any letter case."""
    missing_words = pc.utf8_lower(strip_strings([str(item) for item in missing]))
    return np.asarray(pc.is_in(pc.utf8_lower(text), missing_words))


def join_strings(prefixes: pa.Array, suffixes: pa.Array) -> pa.Array:
    """Concatenate two arrays of strings element by element."""
    return pc.binary_join_element_wise(prefixes, suffixes, pa.scalar("", prefixes.type))
