"""A cohort's values are parsed as a model requires, and classified and counted by type."""

import copy
from collections.abc import Collection
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._features._array_types import Float64Array, IndexArray, KeyArray, StringArray
from sklearn_caat._features._hashing import hash_names
from sklearn_caat._features._prefixes import PrefixGroups, select_longest_prefixes
from sklearn_caat._parsing import (
    find_informative_strings,
    get_missing_numbers,
    mask_missing_values,
    normalize_number_format,
    parse_quantities,
    strip_strings,
)
from sklearn_caat._records import (
    USER_MISSING_CODE,
    DenseSequences,
    Events,
    Schema,
    Variables,
    append_sentinels,
)
from sklearn_caat.cohort import Cohort

MAX_NARROW_WIDTH = 256  # a block with more features is wide, and is projected by an SVD
_BLOCK_CHUNK_ROWS = 2**14


class ValueType(IntEnum):
    """What an event's value is. `ClassifiedValues.classify_events` relies on the first four."""

    NUMBER = 0
    NUMBER_WITH_TEXT = 1  # such as ">60", whose text says more than its number
    BLANK = 2
    TEXT = 3
    SECOND_NUMBER = 4  # the 80 of "120/80", which is also a NUMBER_WITH_TEXT
    USER_MISSING = 5  # listed in missing=


VALUE_TYPE_COUNT = len(ValueType)


class ClassifiedEvents(NamedTuple):
    """One entry per event in each array."""

    flat_index: NDArray[np.integer]  # into an array of shape (variables, value types)
    value: Float64Array
    string_index: NDArray[np.integer]


def is_wide_block(block: DenseSequences) -> bool:
    return len(block.names) > MAX_NARROW_WIDTH


def list_variables(
    X: Cohort, wide_modalities: Collection[str]
) -> tuple[Variables, dict[str, slice]]:
    """List the events' variables, then the features of each block not in ``wide_modalities``.

    Also return the slice of that list which each of those blocks occupies.
    """
    parts = [X.variables]
    block_slices = {}
    start = len(X.variables.name)
    for modality, block in X.blocks.items():
        if modality not in wide_modalities:
            parts.append(Variables.from_numeric_names(block.names, modality))
            block_slices[modality] = slice(start, start + len(block.names))
            start += len(block.names)
    variables = Variables.concatenate(parts) if block_slices else X.variables
    return variables, block_slices


class ClassifiedValues:
    """A cohort's values, read with the decimal mark and missing values of a model's ``schema``."""

    def __init__(self, X: Cohort, schema: Schema, wide_modalities: Collection[str]) -> None:
        self._missing = tuple(item for item in schema.missing if item not in X.schema.missing)
        if self._missing:
            X = _mask_block_values(X, self._missing)
        self.X = X

        self._needs_reparse = schema.decimal_mark == "," and X.schema.decimal_mark is None
        self.strings: StringArray = X.strings
        if self._needs_reparse:
            normalized = normalize_number_format(strip_strings(X.strings), ",")
            self.strings = np.asarray(normalized, dtype=object)
        # These three arrays are indexed by an event's string index.
        self._first_numbers, self.second_numbers = _parse_number_pairs(self.strings)
        self._is_text = find_informative_strings(self.strings)
        self._has_point_zero = not self._is_text[: len(self.strings)].all()
        self.has_second_numbers = not np.isnan(self.second_numbers).all()

        self.variables, self.block_slices = list_variables(X, wide_modalities)
        self.prefix_groups = PrefixGroups.from_cohort(X)
        # Each record once, so that no event is counted twice.
        self.records = X if self.prefix_groups is None else select_longest_prefixes(X)
        self.counts = self.count_value_types(self.records)
        self.keys = self._hash_present_variables(schema.case_sensitive)
        self.row_counts: IndexArray = X.events.sizes + 1  # per sample: a measure of its cost
        for block in X.blocks.values():
            self.row_counts += block.sizes * min(len(block.names), MAX_NARROW_WIDTH)

    def _hash_present_variables(self, case_sensitive: bool) -> KeyArray:
        """Return each variable's key, or 0 if absent: hashing all would slow a small subset."""
        is_present = self.counts.sum(axis=1) > 0
        name_hashes = hash_names(self.variables.name[is_present], case_sensitive)
        keys = np.zeros(len(is_present), dtype=np.uint64)
        keys[is_present] = name_hashes + self.variables.static[is_present]
        return keys

    def take(self, sample_indices: IndexArray) -> Self:
        """Select samples. `counts` and `records` remain those of the whole cohort."""
        subset = copy.copy(self)
        subset.X = self.X[sample_indices]
        subset.row_counts = self.row_counts[sample_indices]
        subset.prefix_groups = PrefixGroups.from_cohort(subset.X)
        return subset

    def classify_events(self, events: Events) -> ClassifiedEvents:
        """Parse the rows of ``events``, and find the `ValueType` of each."""
        rows = events.get_row_indices()
        value = events.value[rows]
        string_index = events.token[rows]
        if self._needs_reparse:
            value = np.where(string_index >= 0, self._first_numbers[string_index], value)
        value, string_index = mask_missing_values(value, string_index, self.strings, self._missing)
        has_text = self._is_text.take(string_index) if self._has_point_zero else string_index >= 0
        # Two bits, "no number" and "has text", select among the first four value types.
        value_type = np.isnan(value).view(np.int8) * np.int8(2) + has_text
        value_type[string_index == USER_MISSING_CODE] = ValueType.USER_MISSING
        flat_index = events.variable[rows] * np.int32(VALUE_TYPE_COUNT) + value_type
        return ClassifiedEvents(flat_index, value, string_index)

    def count_value_types(self, X: Cohort) -> IndexArray:
        """Count the values in ``X``, a subset of this cohort, as ``(variables, value types)``."""
        counts = np.zeros((len(self.variables.name), VALUE_TYPE_COUNT), dtype=np.int64)
        for events in X.events.iter_chunks():
            flat_index, _, string_index = self.classify_events(events)
            counts += np.bincount(flat_index, minlength=counts.size).reshape(-1, VALUE_TYPE_COUNT)
            if self.has_second_numbers:
                has_second = ~np.isnan(self.second_numbers[string_index])
                variables = flat_index[has_second] // VALUE_TYPE_COUNT
                counts[:, ValueType.SECOND_NUMBER] += np.bincount(variables, minlength=len(counts))
        counts[:, ValueType.USER_MISSING] = 0
        for modality, features in self.block_slices.items():
            for block in X.blocks[modality].iter_chunks(_BLOCK_CHUNK_ROWS):
                observed_mask = ~np.isnan(block.values[block.get_row_indices()])
                counts[features, ValueType.NUMBER] += observed_mask.sum(axis=0)
        return counts


def _mask_block_values(X: Cohort, missing: tuple[object, ...]) -> Cohort:
    """Replace the numbers that ``missing`` lists by NaN in every dense block."""
    for modality, block in X.blocks.items():
        is_missing = np.isin(block.values, get_missing_numbers(missing))
        masked_block = replace(block, values=np.where(is_missing, np.nan, block.values))
        X = replace(X, blocks=X.blocks | {modality: masked_block})
    return X


def _parse_number_pairs(strings: StringArray) -> tuple[Float64Array, Float64Array]:
    """Return the first and second number of each string, or NaN, followed by the sentinels."""
    if len(strings):
        first, second = parse_quantities(strip_strings(strings))[:2]
    else:
        first, second = np.empty((2, 0))
    return append_sentinels(first, np.nan, np.nan), append_sentinels(second, np.nan, np.nan)
