"""Normalisation, matching and formatting of the names of columns, variables and categories."""

import difflib
import re
import unicodedata
from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._records._tables import TEXT_DTYPE

_FLOAT_SUFFIX_PATTERN = re.compile(r"^(\d+)\.0$")
_MAX_DISPLAYED_NAME_LENGTH = 80
_MAX_SUGGESTION_CANDIDATES = 5000  # fuzzy matching is slow on very wide tables


def to_list(names: Any) -> list[Any]:
    """Convert an option that accepts None, one value or a list-like to a list."""
    if names is None:
        return []
    return list(names) if pd.api.types.is_list_like(names) else [names]


def normalize_name(name: object, keep_case: bool = False) -> str:
    """Normalise the Unicode form, whitespace and letter case of a name or category."""
    text = " ".join(unicodedata.normalize("NFKC", format_code(name)).split())
    return text if keep_case else text.casefold()


def normalize_column_name(name: object) -> str:
    """Normalise a name as `normalize_name` does, and remove spaces, underscores and hyphens."""
    return re.sub("[ _-]", "", normalize_name(name))


def format_code(code: object) -> str:
    """Return a name or category as text. The number 250.0 is "250"; the text "250.0" is kept."""
    if isinstance(code, str):
        return code
    if isinstance(code, Decimal):
        text = f"{code:f}"
        return text.rstrip("0").rstrip(".") if "." in text else text
    return _FLOAT_SUFFIX_PATTERN.sub(r"\1", str(code))


def format_names(names: Iterable[object], max_count: int = 10) -> str:
    """Quote the first ``max_count`` names for a message, and count the others."""
    names = list(names)
    text = ", ".join(repr(str(name)[:_MAX_DISPLAYED_NAME_LENGTH]) for name in names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def disambiguate_names(names: NDArray[np.object_], modalities: NDArray[np.object_]) -> pd.Index:
    """Append " (static)" to each static covariate that has the name of a timed variable."""
    index = pd.Index(names, dtype=TEXT_DTYPE, name="variable")
    is_ambiguous = index.duplicated(keep=False) & (modalities == "static")
    return index.mask(is_ambiguous, index + " (static)") if is_ambiguous.any() else index


def match_columns(
    columns: Iterable[Hashable], expected_names: Iterable[Hashable]
) -> list[Hashable]:
    """Return ``columns``, with each that normalises to an expected name replaced by that name."""
    columns = list(columns)
    expected_names = set(expected_names) - {None}
    unmatched_names = {
        normalize_column_name(name): name for name in expected_names.difference(columns)
    }
    if not unmatched_names:
        return columns
    return [
        column
        if column in expected_names
        else unmatched_names.get(normalize_column_name(column), column)
        for column in columns
    ]


def require_columns(columns: Iterable[Hashable], required_names: Iterable[Hashable]) -> None:
    """Raise if a required name is not among ``columns``, and suggest the closest one."""
    columns = list(columns)
    column_set = set(columns)
    for name in required_names:
        if name in column_set:
            continue
        candidates = [str(column) for column in columns[:_MAX_SUGGESTION_CANDIDATES]]
        close_matches = difflib.get_close_matches(str(name), candidates, n=1)
        if close_matches:
            hint = f"Did you mean {close_matches[0]!r}?"
        else:
            hint = f"Choose from {format_names(columns, max_count=20)}."
        raise ValueError(f"There is no column {name!r}. {hint}")
