"""Per-variable counts of the forms that values take, from which variable types are inferred."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sklearn_caat._parsing import (
    find_informative_strings,
    is_packed_date,
    match_date_strings,
    match_pattern,
    parse_quantities,
    strip_strings,
)
from sklearn_caat._ragged import Floats, Mask, make_pair_keys
from sklearn_caat._records import Events

_CODE_PATTERN = r"[A-Za-z]\d[\w.]*|0\d{2,}(?:\.\d+)?"  # E5, 038
_CLINICAL_CODE_PATTERN = r"V\d\d[\d.]*|[A-Z]\d{3}[\d.]*|[A-Z]\d\d\.\d+"  # ICD-9, HCPCS
# Zero-padded numbers with an odd or an even number of characters, and those below 100.
_ODD_PADDED_PATTERN = r"0\d\d(?:[\d.]{2})*"
_EVEN_PADDED_PATTERN = r"0\d\d[\d.](?:[\d.]{2})*"
_SMALL_PADDED_PATTERN = r"0+\d\d(?:\.\d*)?"
_ROUNDED_PATTERN = r"\d\.\d+E\+1[6-9]"  # a long code after a spreadsheet has rounded it
_INFINITE_PATTERN = r"(?i:[+-]?(?:inf(?:inity)?|[\d.]+e\+?(?:39|[4-9]\d|[1-9]\d\d)))"  # in float32
_DIGIT_PATTERN = r"(?s:.*\d.*)"
_ANNOTATED_NUMBER_PATTERN = r"\W{0,2}\d[\d.,]*\D{0,15}"
# Scripts that put no spaces between words.
_UNSPACED_CHARACTER_PATTERN = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
)
_UNSPACED_CHARACTERS_PER_WORD = 2
_SMALL_NUMBER_LIMIT = 100
MIN_LARGE_NUMBER = 1e7  # from eight digits, an integer may be a date (YYYYMMDD) or a code
_MAX_EXACT_INTEGER = 2**53  # in float64
_ROUND_NUMBER_DIVISOR = 100_000  # cell counts are usually multiples of it, and codes are not


class ValueStatistics:
    """Counts for each variable: of rows or, where the name starts with ``distinct``, of values.

    A *non-numeric* value is a string that does not parse as a number or a quantity.
    """

    def __init__(self, variable_count: int) -> None:
        self.variable_count = variable_count
        self.rows = np.zeros(variable_count)
        self.numbers = np.zeros(variable_count)
        self.small_numbers = np.zeros(variable_count)  # only in chunks that have strings
        self.long_codes = np.zeros(variable_count)  # large integers that are not round
        self.rounded_codes = np.zeros(variable_count)  # so long that they have lost digits
        self.infinities = np.zeros(variable_count)
        self.dates = np.zeros(variable_count)
        self.non_numeric = np.zeros(variable_count)
        self.non_numeric_with_digits = np.zeros(variable_count)
        self.total_words = np.zeros(variable_count)  # in the non-numeric values
        self.codes = np.zeros(variable_count)
        self.clinical_codes = np.zeros(variable_count)
        self.odd_padded = np.zeros(variable_count)
        self.even_padded = np.zeros(variable_count)
        self.small_padded = np.zeros(variable_count)
        self.suffixed_numbers = np.zeros(variable_count)  # followed by a unit or a remark
        # Of variables that also have strings; the maximum over the chunks, so a lower bound.
        self.distinct_numbers = np.zeros(variable_count)
        self.distinct_non_numeric = np.zeros(variable_count)
        self.distinct_annotated_numbers = np.zeros(variable_count)  # unparseable, such as "12+?"
        self.distinct_clinical_codes = np.zeros(variable_count)
        self.distinct_dates = np.zeros(variable_count)
        # Large numbers and non-numeric values with digits: those that could have been dates.
        self.distinct_date_candidates = np.zeros(variable_count)
        self.suffixes: defaultdict[int, set[str]] = defaultdict(set)  # by variable index

    @property
    def values(self) -> Floats:
        """The number of rows that have a value."""
        return self.numbers + self.non_numeric

    def sum_by_variable(
        self, variable_indices: NDArray[np.integer], weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Sum ``weights``, by default 1, over the entries of each variable."""
        return np.bincount(variable_indices, weights=weights, minlength=self.variable_count)


def compute_value_statistics(
    events: Events, strings: NDArray[np.object_], variable_count: int, time_format: str | None
) -> ValueStatistics:
    """Count the values of ``events`` in chunks. Each distinct string is classified once."""
    statistics = ValueStatistics(variable_count)
    is_spelled_token = find_informative_strings(strings)
    occurrence_parts = []
    for chunk in events.iter_chunks():
        rows = chunk.get_row_indices()
        variables = chunk.variable[rows]
        tokens = chunk.token[rows]
        has_string = is_spelled_token[tokens]
        _count_numbers(statistics, variables, chunk.value[rows], has_string)
        occurrence_parts.append(
            _count_occurrences(tokens[has_string], variables[has_string], variable_count)
        )
    occurrences = np.hstack(occurrence_parts)
    if occurrences.size:
        _count_strings(statistics, occurrences, strip_strings(strings), time_format)
    return statistics


def _count_numbers(
    statistics: ValueStatistics,
    variables: NDArray[np.integer],
    values: Floats,
    has_string: Mask,
) -> None:
    """Add the numeric values of one chunk of rows to ``statistics``."""
    sum_by_variable = statistics.sum_by_variable
    is_number = ~np.isnan(values)
    statistics.rows += sum_by_variable(variables)
    statistics.numbers += sum_by_variable(variables, is_number)
    large_rows = np.flatnonzero(values >= MIN_LARGE_NUMBER)
    if len(large_rows):
        _count_large_numbers(statistics, variables[large_rows], values[large_rows])
        is_rounded = (values > _MAX_EXACT_INTEGER) & ~has_string
        statistics.rounded_codes += sum_by_variable(variables, is_rounded)
    if has_string.any():
        statistics.small_numbers += sum_by_variable(variables, values < _SMALL_NUMBER_LIMIT)
        variable_has_strings = sum_by_variable(variables, has_string) > 0
        is_counted = is_number & variable_has_strings[variables]
        distinct_pairs = pd.unique(make_pair_keys(variables[is_counted], values[is_counted]))
        distinct_counts = sum_by_variable(distinct_pairs.real.astype(int))
        statistics.distinct_numbers = np.fmax(statistics.distinct_numbers, distinct_counts)


def _count_large_numbers(
    statistics: ValueStatistics, variables: NDArray[np.integer], values: Floats
) -> None:
    """Add the numbers that may be dates or codes to ``statistics``."""
    sum_by_variable = statistics.sum_by_variable
    value_indices, distinct_values = pd.factorize(values)
    is_date = is_packed_date(distinct_values)
    is_long_code = (distinct_values % 1 == 0) & (distinct_values % _ROUND_NUMBER_DIVISOR > 0)
    is_long_code |= distinct_values > _MAX_EXACT_INTEGER
    statistics.long_codes += sum_by_variable(variables, is_long_code[value_indices])
    statistics.dates += sum_by_variable(variables, is_date[value_indices])

    value_indices, variables = _drop_duplicate_pairs(
        value_indices, variables, statistics.variable_count
    )
    statistics.distinct_dates += sum_by_variable(variables, is_date[value_indices])
    statistics.distinct_date_candidates += sum_by_variable(variables)


def _count_occurrences(
    tokens: NDArray[np.integer], variables: NDArray[np.integer], variable_count: int
) -> NDArray[np.integer]:
    """Return three rows: the token, the variable and the row count of each distinct pair."""
    pairs, row_counts = np.unique(tokens * np.int64(variable_count) + variables, return_counts=True)
    pair_tokens, pair_variables = np.divmod(pairs, max(variable_count, 1))
    return np.array([pair_tokens, pair_variables, row_counts])


def _count_strings(
    statistics: ValueStatistics,
    occurrences: NDArray[np.integer],
    strings: pa.Array,
    time_format: str | None,
) -> None:
    """Classify the string table, and add the output of `_count_occurrences` to ``statistics``."""
    tokens, variables, row_counts = occurrences
    distinct_tokens, distinct_variables = _drop_duplicate_pairs(
        tokens, variables, statistics.variable_count
    )

    def count_rows(string_weights: np.ndarray) -> Floats:
        return statistics.sum_by_variable(variables, string_weights[tokens] * row_counts)

    def count_distinct(string_mask: Mask) -> Floats:
        return statistics.sum_by_variable(distinct_variables, string_mask[distinct_tokens])

    numbers, _, suffixes = parse_quantities(strings)
    is_non_numeric = np.isnan(numbers)
    has_suffix = suffixes != ""
    has_digit = is_non_numeric & match_pattern(strings, _DIGIT_PATTERN)
    is_annotated_number = is_non_numeric & match_pattern(strings, _ANNOTATED_NUMBER_PATTERN)
    is_clinical_code = match_pattern(strings, _CLINICAL_CODE_PATTERN)
    is_date = match_date_strings(strings, time_format)

    statistics.non_numeric += count_rows(is_non_numeric)
    statistics.non_numeric_with_digits += count_rows(has_digit)
    statistics.total_words += count_rows(np.where(is_non_numeric, _count_words(strings), 0.0))
    statistics.suffixed_numbers += count_rows(has_suffix)
    statistics.dates += count_rows(is_date)
    statistics.clinical_codes += count_rows(is_clinical_code)
    statistics.codes += count_rows(match_pattern(strings, _CODE_PATTERN))
    statistics.odd_padded += count_rows(match_pattern(strings, _ODD_PADDED_PATTERN))
    statistics.even_padded += count_rows(match_pattern(strings, _EVEN_PADDED_PATTERN))
    statistics.small_padded += count_rows(match_pattern(strings, _SMALL_PADDED_PATTERN))
    statistics.rounded_codes += count_rows(match_pattern(strings, _ROUNDED_PATTERN))
    statistics.infinities += count_rows(match_pattern(strings, _INFINITE_PATTERN))

    statistics.distinct_non_numeric += count_distinct(is_non_numeric)
    statistics.distinct_annotated_numbers += count_distinct(is_annotated_number)
    statistics.distinct_clinical_codes += count_distinct(is_clinical_code)
    statistics.distinct_dates += count_distinct(is_date)
    statistics.distinct_date_candidates += count_distinct(has_digit)

    is_suffixed_pair = has_suffix[distinct_tokens]
    pair_variables = distinct_variables[is_suffixed_pair]
    pair_suffixes = suffixes[distinct_tokens[is_suffixed_pair]]
    for variable_index, suffix in set(zip(pair_variables, pair_suffixes, strict=True)):
        statistics.suffixes[variable_index].add(suffix)


def _count_words(strings: pa.Array) -> Floats:
    """Estimate the number of words in each string, also in scripts without spaces."""
    spaced_word_counts = np.asarray(pc.count_substring_regex(strings, r"\S+"))
    character_counts = np.asarray(pc.count_substring_regex(strings, _UNSPACED_CHARACTER_PATTERN))
    return np.maximum(spaced_word_counts, character_counts / _UNSPACED_CHARACTERS_PER_WORD)


def _drop_duplicate_pairs(
    value_indices: NDArray[np.integer], variables: NDArray[np.integer], variable_count: int
) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    return np.divmod(pd.unique(value_indices * variable_count + variables), variable_count)
