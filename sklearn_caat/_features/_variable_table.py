"""What a model stores about each variable: its identity, and its training statistics."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._features._array_types import (
    Float32Array,
    Float64Array,
    IndexArray,
    KeyArray,
    MaskArray,
    StringArray,
)
from sklearn_caat._features._codes import strip_name_suffixes, strip_point_zero
from sklearn_caat._features._hashing import combine_keys, find_key_indices, hash_names
from sklearn_caat._features._observations import EventRows, factorize_categories
from sklearn_caat._persistence import register_storable

# The columns of `VariableStatistics.bounds`, and their values if the range is unknown.
FAR_LOW, LOW, HIGH, FAR_HIGH = range(4)
INFINITE_BOUNDS = np.array([-np.inf, -np.inf, np.inf, np.inf])


class VariableKind(IntEnum):
    IGNORED = 0
    NUMERIC = 1
    CATEGORICAL = 2
    CODE = 3  # events without values, such as diagnoses
    TEXT = 4


@register_storable("variable-table")
@dataclass(frozen=True, eq=False, kw_only=True)
class VariableTable:
    """The fitted variables, with one entry per variable in each array.

    A variable's key is the hash of its name, plus 1 if it is a static covariate.
    """

    keys: KeyArray
    kind: NDArray[np.int8]  # a `VariableKind`
    modality_indices: IndexArray  # into `modality_names`
    modality_names: list[str]
    case_sensitive: bool
    exact_names: bool  # whether the name "250.0" differs from "250"
    exact_categories: MaskArray  # the same for the variable's categories
    # Whether it had no blank in fit, so that a later blank is an event. None if blanks are ignored.
    blank_is_event: MaskArray | None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def modality(self) -> StringArray:
        """The modality name of each variable."""
        return np.array(self.modality_names, dtype=object)[self.modality_indices]

    def list_modalities(self, variable_mask: MaskArray) -> list[str]:
        """Return the sorted, distinct modalities of the selected variables."""
        return sorted(set(self.modality[variable_mask]))

    def is_in_modality(self, variable_indices: IndexArray, modality: str) -> MaskArray:
        return (self.modality_indices == self.modality_names.index(modality))[variable_indices]

    def compute_keys(self, names: StringArray, is_static: MaskArray | bool) -> KeyArray:
        """Return the key under which this model would know each variable."""
        offset = np.asarray(is_static, dtype=np.uint64)
        keys = hash_names(names, self.case_sensitive) + offset
        if self.exact_names:
            return keys
        stripped_keys = hash_names(map(strip_name_suffixes, names), self.case_sensitive) + offset
        return np.where(find_key_indices(self.keys, keys) >= 0, keys, stripped_keys)

    def select_kinds(self, rows: EventRows, *kinds: VariableKind) -> EventRows:
        """Select the events whose variable has one of the ``kinds``."""
        return rows[np.isin(self.kind, kinds).take(rows.variable)]

    def compute_level_keys(self, rows: EventRows, strings: StringArray) -> KeyArray:
        """Hash each categorical event's variable and category, and each code event's variable."""
        is_categorical = self.kind[rows.variable] == VariableKind.CATEGORICAL
        label_indices, labels = factorize_categories(
            rows.value[is_categorical], rows.string_index[is_categorical], strings
        )
        label_keys = hash_names(labels, self.case_sensitive)[label_indices]
        if any(isinstance(label, str) and label.endswith(".0") for label in labels):
            stripped_keys = hash_names(map(strip_point_zero, labels), self.case_sensitive)
            is_exact = self.exact_categories[rows.variable[is_categorical]]
            label_keys = np.where(is_exact, label_keys, stripped_keys[label_indices])
        category_keys = np.zeros(len(rows), dtype=np.uint64)
        category_keys[is_categorical] = label_keys
        return combine_keys(self.keys[rows.variable], category_keys)


@register_storable("variable-statistics")
@dataclass(frozen=True, eq=False, kw_only=True)
class VariableStatistics:
    """The training values of each variable in a `VariableTable`."""

    coverage: Float64Array  # the fraction of patients that have it
    mean: Float32Array
    std: Float32Array  # 0 if it is constant
    bounds: Float64Array  # (variables, 4): the usual range, LOW to HIGH, within a far wider one
    unit: StringArray  # "" if unknown, or if too few patients have the variable
