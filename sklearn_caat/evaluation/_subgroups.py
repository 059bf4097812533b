"""Subgroups of samples, defined by a static covariate."""

from collections.abc import Hashable
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._features import factorize_categories
from sklearn_caat._parsing import find_informative_strings
from sklearn_caat._records import STATIC_TIME, TEXT_DTYPE, format_names, normalize_name
from sklearn_caat.cohort import Cohort

_MAX_DISCRETE_VALUES = 10  # a numeric covariate with more is split at its quartiles
_MAX_SUBGROUPS = 30
_ALWAYS_ALLOWED_SUBGROUPS = 4
_MIN_PATIENTS_PER_SUBGROUP = 3  # on average
_MISSING_LABEL = "(unknown)"
_MIN_DIGITS = 3
_MAX_DIGITS = 17  # enough for any float64


def find_subgroups(X: Cohort, covariate: Hashable) -> dict[str, NDArray[np.integer]]:
    """Return the sample indices of each level of ``covariate``, or of each of its quartiles."""
    variables = X.variables
    variable_mask = variables.static & X.schema.match_names(variables.name, [covariate])
    if not variable_mask.any():
        raise ValueError(
            f"{covariate!r} is not a static covariate. Build the cohort with it in static=, or "
            f"choose from {format_names(variables.name[variables.static]) or 'none'}."
        )
    static_events = X.events.until(np.full(len(X), STATIC_TIME))
    row_indices = static_events.get_row_indices()
    is_missing = static_events.find_missing_rows(row_indices, np.zeros_like(variable_mask))
    row_mask = variable_mask[static_events.variable[row_indices]] & ~is_missing
    sample_indices = static_events.get_sample_indices()[row_mask]
    values = static_events.value[row_indices][row_mask]
    string_indices = static_events.token[row_indices][row_mask]

    kind = variables.kind[variable_mask][0]
    is_number = ~np.isnan(values)
    if kind == "numeric" and len(np.unique(values[is_number])) > _MAX_DISCRETE_VALUES:
        sample_indices = sample_indices[is_number]
        labels, level_indices = _split_at_quartiles(values[is_number])
    elif kind == "code":
        labels = ["present"]
        level_indices = np.zeros_like(sample_indices)
    else:
        if kind == "numeric":  # "1" and "1.0" are one number
            is_word = find_informative_strings(X.strings)[string_indices]
            string_indices = np.where(is_word, string_indices, -1)
        labels, level_indices = _split_by_category(X, values, string_indices)

    # A covariate with many levels may be an identifier or free text, which a report must not show.
    patient_count = len(pd.unique(X.groups))
    supported_count = max(_ALWAYS_ALLOWED_SUBGROUPS, patient_count / _MIN_PATIENTS_PER_SUBGROUP)
    if kind == "text" or len(labels) > min(_MAX_SUBGROUPS, supported_count):
        raise ValueError(
            f"{covariate!r} is free text, or has too many values to define subgroups. Merge its "
            "values."
        )
    subgroups = {
        label: np.unique(sample_indices[level_indices == index])
        for index, label in enumerate(labels)
    }
    remainder_label = "absent" if kind == "code" else _MISSING_LABEL
    subgroups[remainder_label] = np.setdiff1d(np.arange(len(X)), sample_indices)
    return {label: indices for label, indices in subgroups.items() if len(indices)}


def _split_at_quartiles(numbers: NDArray) -> tuple[list[str], NDArray[np.integer]]:
    """Return the labels of the intervals between quartiles, and each number's interval."""
    limits = _format_quartiles(numbers)
    inner_labels = [f"> {lower}, ≤ {upper}" for lower, upper in pairwise(limits)]
    edges = np.array(limits, dtype=numbers.dtype)
    return [f"≤ {limits[0]}", *inner_labels, f"> {limits[-1]}"], edges.searchsorted(numbers)


def _split_by_category(
    X: Cohort, values: NDArray, string_indices: NDArray
) -> tuple[list[str], NDArray[np.integer]]:
    """Return the labels of the categories in sorted order, and each value's category."""
    spelling_indices, spellings = factorize_categories(values, string_indices, X.strings)
    spelling_keys = pd.Series(
        [normalize_name(spelling, X.schema.case_sensitive) for spelling in spellings],
        dtype=TEXT_DTYPE,
    )
    if (string_indices < 0).all():  # numbers sort by value, not as text
        keys = spelling_keys[np.argsort(spellings, kind="stable")].unique().tolist()
    else:
        keys = sorted(set(spelling_keys))
    # Spellings that the model treats as one category are labeled with the most frequent one.
    labels = list(keys)
    if len(keys) <= _MAX_SUBGROUPS:
        for index in np.argsort(np.bincount(spelling_indices), kind="stable"):
            if isinstance(spellings[index], str):
                labels[keys.index(spelling_keys[index])] = str(spellings[index]).strip()
    return labels, pd.Index(keys).get_indexer(spelling_keys)[spelling_indices]


def _format_quartiles(numbers: NDArray) -> list[str]:
    """Format each distinct quartile with the fewest digits that divide ``numbers`` as it does."""
    labels = []
    for quartile in np.unique(np.quantile(numbers, [0.25, 0.5, 0.75], method="lower")):
        next_number = numbers[numbers > quartile].min(initial=np.inf)
        integer_digits = len(f"{abs(quartile):.0f}")
        for digits in range(min(max(_MIN_DIGITS, integer_digits), _MAX_DIGITS), _MAX_DIGITS + 1):
            label = f"{quartile:.{digits}g}"
            if quartile <= numbers.dtype.type(label) < quartile / 2 + next_number / 2:
                break
        labels.append(label)
    return labels
