"""Parsing of table values. Each becomes a number and, if that loses information, also a string."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from datetime import date, time, timedelta
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sklearn_caat._parsing._decimal_mark import (
    convert_digits_to_ascii,
    normalize_number_format,
    select_evidence_rows,
)
from sklearn_caat._parsing._number_parser import COMPARATOR_PATTERN, parse_numbers, parse_quantities
from sklearn_caat._parsing._text import (
    NULL_PATTERN,
    factorize_column,
    match_missing_words,
    match_pattern,
    strip_strings,
)
from sklearn_caat._ragged import Floats, Mask
from sklearn_caat._records import USER_MISSING_CODE, Schema, append_sentinels, format_names

MAX_NOTE_CHARACTERS = 1_000_000
_MAX_EXACT_INTEGER = 2**53  # in a float64
_TIME_TYPES = date, time, timedelta, np.datetime64, np.timedelta64
# Spellings that distinguish codes and that a float loses: 038, 250.10, 1E5, long digit runs.
_CODE_SPELLING_PATTERN = r"0\d.*|\d+\.\d+0|.*[eE].*|\d{16,}"
# The code 250.0 is not the code 250. Its text is kept too, but is used only for categories.
POINT_ZERO_PATTERN = r"(?:0|[1-9]\d*)\.0"
_BOOLEAN_PATTERNS = {0: "(?i:false)", 1: "(?i:true)"}


@dataclass
class RawValues:
    """The unparsed values of one column. Text and other objects are dictionary-encoded."""

    row: np.ndarray | slice  # the table rows of the values
    variable: np.ndarray  # index into `names`
    names: list[Hashable]
    content: np.ndarray  # numbers if `distinct` is None; otherwise indices into it, or -1 for null
    unique_values: Any  # an array of the unique objects, or None for a numeric column
    static: bool | np.ndarray = False  # for all names, or for each
    keep_blank_rows: bool = False  # as in a long table, where a row without a value may be an event
    is_categorical: bool = False  # the column had pandas' categorical dtype

    @classmethod
    def from_column(
        cls,
        column: pd.Series,
        row: np.ndarray | slice = slice(None),
        variable: np.ndarray | int = 0,
        names: Iterable[Hashable] | None = None,
        *,
        static: bool | np.ndarray = False,
        keep_blank_rows: bool = False,
        is_categorical: bool = False,
    ) -> Self:
        """Encode a column that is one variable, or that holds the values of several ``names``."""
        if column.dtype.kind in "mM":
            raise_date_variable_error([column.name])
        content, unique_values = _encode_column(column)
        return cls(
            row=row,
            variable=np.broadcast_to(variable, len(column)),
            names=[column.name] if names is None else list(names),
            content=content,
            unique_values=unique_values,
            static=static,
            keep_blank_rows=keep_blank_rows,
            is_categorical=is_categorical,
        )

    def collect_number_strings(self, schema: Schema) -> set[tuple[str, str]]:
        """Return the (variable name, string) pairs from which to infer the decimal mark."""
        strings = [item if type(item) is str else "" for item in self.unique_values]
        text = convert_digits_to_ascii(strip_strings(strings))
        rows = select_evidence_rows(text, self.content)
        name_count = max(len(self.names), 1)
        pair_keys = pd.unique(self.content[rows] * name_count + self.variable[rows])
        string_indices, variable_indices = np.divmod(pair_keys, name_count)
        is_declared_text = schema.match_names(self.names, [*schema.text, *schema.categorical])
        may_be_numeric = ~is_declared_text[variable_indices]
        names = (str(self.names[index]) for index in variable_indices[may_be_numeric])
        return set(zip(names, text.take(string_indices[may_be_numeric]).to_pylist(), strict=True))

    def read(
        self, schema: Schema, decimal_mark: str | None
    ) -> tuple[Floats, np.ndarray, np.ndarray]:
        """Parse to (numbers, string indices, strings). A value without a string has index -1."""
        if self.unique_values is None:
            string_indices = np.full(len(self.content), -1, np.int8)
            strings = np.empty(0, object)
            masked = mask_missing_values(self.content, string_indices, strings, schema.missing)
            return *masked, strings
        numbers, string_indices, strings = self._parse_unique_values(decimal_mark)
        numbers, string_indices = mask_missing_values(
            numbers, string_indices, strings, schema.missing
        )
        return numbers[self.content], string_indices[self.content], strings

    def _parse_unique_values(
        self, decimal_mark: str | None
    ) -> tuple[Floats, np.ndarray, np.ndarray]:
        """Parse `distinct`. The numbers and indices have one more entry, for the null code -1."""
        # Long integers are codes, whose last digits a float would lose.
        is_text = np.array(
            [isinstance(item, str | int | pd.Interval) for item in self.unique_values], dtype=bool
        )
        text_indices = np.flatnonzero(is_text)
        other_indices = np.flatnonzero(~is_text)
        numbers = np.full(len(is_text) + 1, np.nan)
        numbers[other_indices] = self._convert_to_floats(other_indices)
        text = normalize_number_format(self._convert_to_text(text_indices), decimal_mark)
        numbers[text_indices], keep_text_mask = _parse_text(text, decimal_mark)
        string_indices = np.full(len(is_text) + 1, -1)
        string_indices[text_indices[keep_text_mask]] = np.arange(keep_text_mask.sum())
        return numbers, string_indices, np.asarray(text.filter(keep_text_mask), dtype=object)

    def _convert_to_floats(self, codes: np.ndarray) -> Floats:
        if len(codes) and isinstance(self.unique_values[codes[0]], _TIME_TYPES):
            raise_date_variable_error([self._find_variable_name(codes[0])])
        try:
            return self.unique_values[codes].astype(float)
        except (TypeError, ValueError):
            raise ValueError(
                f"{self._find_variable_name(codes[0])!r} holds values that are neither numbers nor "
                "text. Convert them, or leave it out with drop=."
            ) from None

    def _convert_to_text(self, codes: np.ndarray) -> pa.Array:
        text = strip_strings([str(item) for item in self.unique_values[codes]])
        is_too_long = np.asarray(pc.utf8_length(text)) > MAX_NOTE_CHARACTERS
        if is_too_long.any():
            raise ValueError(
                f"{self._find_variable_name(codes[is_too_long][0])!r} holds a text that is too "
                f"long; the limit is {MAX_NOTE_CHARACTERS:,} characters. Split it into several."
            )
        return text

    def _find_variable_name(self, code: int) -> Hashable:
        """Return the variable of the first row whose value is ``distinct[code]``."""
        return self.names[self.variable[np.argmax(self.content == code)]]


def _encode_column(column: pd.Series) -> tuple[np.ndarray, np.ndarray | None]:
    """Return (floats, None) if floats hold ``column`` exactly, or else (codes, unique values)."""
    if column.dtype.kind in "biuf":
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
        if column.dtype.kind == "f" or not (np.abs(numbers) >= _MAX_EXACT_INTEGER).any():
            return numbers, None
    codes, unique_values = factorize_column(column)
    return codes, np.asarray(unique_values, dtype=object)


def _parse_text(text: pa.Array, decimal_mark: str | None) -> tuple[Floats, Mask]:
    """Return each string's number, and a mask of the strings that it does not fully represent."""
    numbers = parse_numbers(text)
    is_plain_number = ~np.isnan(numbers)
    lossy_pattern = f"(?s:{COMPARATOR_PATTERN}.*)|{_CODE_SPELLING_PATTERN}|{POINT_ZERO_PATTERN}"
    if not decimal_mark:
        # Keep the text of 1.234, so that a model with a known decimal mark can parse it again.
        lossy_pattern += r"|[+-]?[1-9]\d?\d?\.\d{3}"
    keep_text_mask = np.where(
        is_plain_number, match_pattern(text, lossy_pattern), ~match_pattern(text, NULL_PATTERN)
    )
    numbers[~is_plain_number] = parse_quantities(text.filter(~is_plain_number))[0]
    for number, pattern in _BOOLEAN_PATTERNS.items():
        is_match = match_pattern(text, pattern)
        numbers[is_match] = number
        keep_text_mask[is_match] = False
    return numbers, keep_text_mask


def raise_date_variable_error(names: Iterable[Hashable]) -> NoReturn:
    raise ValueError(
        f"{format_names(names, max_count=30)} holds dates or durations, which are not measurements "
        "and may reveal the future. Leave out with drop=, or convert to a number such as an age. "
        "If they are codes, name it in categorical=."
    )


def raise_infinite_value_error(names: Iterable[Hashable], count: int) -> NoReturn:
    raise ValueError(
        f"{format_names(names)} holds {count} infinite value(s), or ones above 3e38. Replace them "
        "with NaN, or declare them missing values, as in missing=['inf', '-inf']."
    )


def compute_value_keys(
    numbers: Floats, string_indices: np.ndarray, strings: np.ndarray
) -> NDArray[np.complex128]:
    """Return keys that are equal where values are: as numbers, or as text in any letter case.

    A number is the real part and a text's code the imaginary part, so one comparison covers both.
    """
    is_text = np.isnan(numbers) & (string_indices >= 0)
    keys = np.nan_to_num(numbers).astype(complex)
    if is_text.any():
        codes, used_indices = pd.factorize(string_indices[is_text])
        lowercase = pc.utf8_lower(strip_strings(strings[used_indices]))
        text_codes = np.asarray(pc.dictionary_encode(lowercase).indices)
        keys[is_text] = 1j * (1 + text_codes[codes])
    return keys


def find_informative_strings(strings: np.ndarray) -> Mask:
    """Return a mask, by string index, of the strings other than numbers of the form 250.0."""
    is_point_zero = match_pattern(strip_strings(strings), POINT_ZERO_PATTERN)
    return append_sentinels(~is_point_zero, if_user_missing=False, if_no_text=False)


def mask_missing_values(
    numbers: Floats, string_indices: np.ndarray, strings: np.ndarray, missing: tuple
) -> tuple[Floats, np.ndarray]:
    """Replace the values that ``missing`` lists, as numbers or as text, by `USER_MISSING_CODE`."""
    if not missing:
        return numbers, string_indices
    is_missing_word = match_missing_words(strip_strings(strings), missing)
    is_missing_word = append_sentinels(is_missing_word, if_user_missing=True, if_no_text=False)
    is_missing = np.isin(numbers, get_missing_numbers(missing)) | is_missing_word[string_indices]
    return (
        np.where(is_missing, np.nan, numbers),
        np.where(is_missing, USER_MISSING_CODE, string_indices),
    )


def get_missing_numbers(missing: tuple) -> Floats:
    """Return the numbers in ``missing``, both exactly and rounded to float32."""
    numbers = pd.to_numeric(pd.Series(missing, dtype=object), errors="coerce").to_numpy(float)
    with np.errstate(over="ignore"):
        return np.append(numbers, numbers.astype(np.float32))
