"""Infer each variable's kind (numeric, categorical, text or valueless code), unit and modality."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._io._units import (
    UNIT_SEPARATOR,
    has_several_units,
    resolve_unit,
    select_known_units,
)
from sklearn_caat._io._value_statistics import ValueStatistics, compute_value_statistics
from sklearn_caat._parsing import raise_date_variable_error, raise_infinite_value_error
from sklearn_caat._ragged import Mask
from sklearn_caat._records import Events, Layout, Schema, Variables, format_names, to_list

# A variable with this many distinct numbers is numeric despite its non-numeric values, unless
# those are over 20 times as diverse.
_MIN_DISTINCT_NUMBERS = 10
_MAX_NON_NUMERIC_DIVERSITY_RATIO = 20
# Above this fraction of values like V10 or 038, the variable's plain numbers are codes too.
_MIN_CODE_FRACTION = 0.01
# The mean word count of free text, for mostly distinct values and for mostly repeated ones.
_MIN_WORDS_IN_DISTINCT_TEXT = 3
_MIN_WORDS_IN_REPEATED_TEXT = 6
# Up to this fraction of values may end in a remark, such as "hem" or "rpt", that is not a unit.
_MAX_REMARK_FRACTION = 0.02


@dataclass(frozen=True)
class UntypedVariables:
    """What is known about each variable before its values are inspected."""

    names: NDArray[np.object_]
    is_static: Mask
    has_categorical_dtype: Mask  # in the source table
    input_counts: NDArray[np.integer]
    null_counts: NDArray[np.integer]


def infer_variable_types(
    events: Events, strings: NDArray[np.object_], variables: UntypedVariables, schema: Schema
) -> Variables:
    """Return the variable table. Kinds and modalities that ``schema`` declares take precedence.

    Raises ValueError for variables that hold dates, infinities, rounded codes or several units.
    """
    names = variables.names
    statistics = compute_value_statistics(events, strings, len(names), schema.time_format)
    kinds = _infer_kinds(statistics, variables.has_categorical_dtype)
    kinds[schema.match_names(names, schema.categorical)] = "categorical"
    kinds[schema.match_names(names, schema.text)] = "text"
    kinds[schema.match_names(names, schema.numeric)] = "numeric"
    is_inferred = ~schema.match_names(names, [*schema.categorical, *schema.text, *schema.numeric])
    suffixes = _select_unit_suffixes(statistics, kinds)

    # Any valid MEDS data set must be readable without options, so its values never raise.
    is_meds = schema.layout == Layout.MEDS
    if is_meds:
        kinds[_find_mixed_unit_variables(suffixes, kinds) & is_inferred] = "categorical"
    units = _resolve_units(suffixes, names, kinds)
    if not is_meds:
        _check_no_dates(statistics, names, is_inferred)
        _check_no_infinities(statistics, names, kinds)
        _check_no_rounded_codes(statistics, names, kinds)
    may_be_numeric = ~variables.has_categorical_dtype & (is_inferred | (kinds == "numeric"))
    _warn_about_unparsed_numbers(statistics, names, may_be_numeric)

    modalities = _assign_modalities(variables, kinds, schema)
    duplicate_counts = variables.input_counts - variables.null_counts - statistics.rows.astype(int)
    return Variables(
        name=names,
        kind=kinds,
        modality=modalities,
        unit=units,
        given=variables.input_counts,
        repeated=duplicate_counts,
        empty=variables.null_counts,
    )


def _infer_kinds(statistics: ValueStatistics, has_categorical_dtype: Mask) -> NDArray[np.object_]:
    """Return each variable's kind. Later rules override earlier ones."""
    min_distinct_numbers = np.maximum(
        _MIN_DISTINCT_NUMBERS, statistics.distinct_non_numeric / _MAX_NON_NUMERIC_DIVERSITY_RATIO
    )
    has_few_numbers = statistics.distinct_numbers < min_distinct_numbers
    is_mostly_non_numeric = statistics.non_numeric > statistics.numbers
    has_codes = statistics.codes > _MIN_CODE_FRACTION * statistics.values

    kinds = np.where(statistics.numbers > 0, "numeric", "code").astype(object)
    kinds[has_few_numbers & (is_mostly_non_numeric | has_codes)] = "categorical"
    kinds[_find_coded_variables(statistics)] = "categorical"
    kinds[has_few_numbers & is_mostly_non_numeric & _find_wordy_variables(statistics)] = "text"
    kinds[has_categorical_dtype & (kinds != "text")] = "categorical"
    return kinds


def _find_coded_variables(statistics: ValueStatistics) -> Mask:
    """Mask the variables whose values are codes, however many of them parse as numbers."""
    has_clinical_codes = statistics.clinical_codes > _MIN_CODE_FRACTION * statistics.values
    has_clinical_codes &= statistics.distinct_clinical_codes > 1
    # Zero-padded measurements have one width. ICD-9 codes such as 042, 0389 and 008.45 have
    # several, and every one below 100 is padded.
    has_several_widths = np.minimum(statistics.odd_padded, statistics.even_padded) > 0
    has_code_padding = has_several_widths & (statistics.small_numbers == statistics.small_padded)
    has_mostly_long_codes = statistics.long_codes > statistics.values / 2
    return has_clinical_codes | has_code_padding | has_mostly_long_codes


def _find_wordy_variables(statistics: ValueStatistics) -> Mask:
    """Mask the variables whose non-numeric values have enough words to be free text."""
    is_mostly_distinct = statistics.distinct_non_numeric > statistics.non_numeric / 2
    min_mean_words = np.where(
        is_mostly_distinct, _MIN_WORDS_IN_DISTINCT_TEXT, _MIN_WORDS_IN_REPEATED_TEXT
    )
    return statistics.total_words >= min_mean_words * statistics.non_numeric


def _select_unit_suffixes(
    statistics: ValueStatistics, kinds: NDArray[np.object_]
) -> dict[int, set[str]]:
    """Return the suffixes that count as units, by variable index.

    In a numeric variable whose values often have a suffix, all do. Otherwise only known units do.
    """
    has_frequent_suffixes = statistics.suffixed_numbers > _MAX_REMARK_FRACTION * statistics.values
    units_by_variable = {}
    for index, suffixes in statistics.suffixes.items():
        if kinds[index] == "numeric" and has_frequent_suffixes[index]:
            units_by_variable[index] = suffixes
        else:
            units_by_variable[index] = select_known_units(suffixes)
    return units_by_variable


def _find_mixed_unit_variables(suffixes: dict[int, set[str]], kinds: NDArray[np.object_]) -> Mask:
    """Mask the numeric variables that have several units."""
    is_mixed = np.zeros(len(kinds), dtype=bool)
    for index, units in suffixes.items():
        is_mixed[index] = kinds[index] == "numeric" and has_several_units(units)
    return is_mixed


def _resolve_units(
    suffixes: dict[int, set[str]], names: NDArray[np.object_], kinds: NDArray[np.object_]
) -> NDArray[np.object_]:
    """Return the one unit of each numeric variable, and the list of units of each other one."""
    units = np.full(len(names), "", dtype=object)
    for index, variable_units in suffixes.items():
        if kinds[index] == "numeric":
            units[index] = resolve_unit(names[index], variable_units)
        else:  # a fitted model that reads it as numeric must still detect another unit
            units[index] = UNIT_SEPARATOR.join(sorted(variable_units))
    return units


def _check_no_dates(
    statistics: ValueStatistics, names: NDArray[np.object_], is_inferred: Mask
) -> None:
    """Raise if a variable without a declared kind holds dates, which may reveal the future."""
    values_with_digits = statistics.numbers + statistics.non_numeric_with_digits
    is_date = statistics.dates > np.maximum(values_with_digits / 2, statistics.values / 10)
    # A placeholder for "never" may fill most rows, but is only one of the distinct values.
    is_date |= statistics.distinct_dates > np.maximum(2, statistics.distinct_date_candidates / 2)
    is_date &= is_inferred
    if is_date.any():
        raise_date_variable_error(names[is_date])


def _check_no_infinities(
    statistics: ValueStatistics, names: NDArray[np.object_], kinds: NDArray[np.object_]
) -> None:
    is_invalid = (kinds == "numeric") & (statistics.infinities > 0)
    if is_invalid.any():
        raise_infinite_value_error(names[is_invalid], int(statistics.infinities[is_invalid].sum()))


def _check_no_rounded_codes(
    statistics: ValueStatistics, names: NDArray[np.object_], kinds: NDArray[np.object_]
) -> None:
    is_invalid = (kinds == "categorical") & (statistics.rounded_codes > 0)
    if is_invalid.any():
        raise ValueError(
            f"{format_names(names[is_invalid])} holds long codes as floats, which have lost "
            "digits. Load them as integers or text or, if they are amounts, name it in numeric=."
        )


def _warn_about_unparsed_numbers(
    statistics: ValueStatistics, names: NDArray[np.object_], may_be_numeric: Mask
) -> None:
    """Warn if many values are a number followed by an annotation that is not understood."""
    threshold = np.maximum(_MIN_DISTINCT_NUMBERS, statistics.distinct_non_numeric / 2)
    is_suspicious = may_be_numeric & (statistics.distinct_annotated_numbers >= threshold)
    if is_suspicious.any():
        warnings.warn(
            f"Values of {format_names(names[is_suspicious])} look like numbers with a mark that "
            "cannot be read, so they are categories. Leave one number in each cell, or name them "
            "in categorical=.",
            stacklevel=2,
        )


def _assign_modalities(
    variables: UntypedVariables, kinds: NDArray[np.object_], schema: Schema
) -> NDArray[np.object_]:
    """Return each variable's modality: "static", the one in modalities=, or else its kind."""
    modalities = np.where(kinds == "code", "categorical", kinds).astype(object)
    member_masks = {
        str(modality): schema.match_names(variables.names, to_list(members))
        for modality, members in schema.modalities.items()
    }
    membership_counts = np.zeros(len(kinds), dtype=int)
    for modality, is_member in member_masks.items():
        modalities[is_member] = modality
        membership_counts += is_member
    is_ambiguous = membership_counts > 1
    if is_ambiguous.any():
        raise ValueError(
            f"{format_names(variables.names[is_ambiguous])} is in more than one modality. Name "
            "each once."
        )
    modalities[variables.is_static] = "static"
    return modalities
