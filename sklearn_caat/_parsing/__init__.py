"""Parsing of the numbers, times, durations and subject ids in tables."""

from sklearn_caat._parsing._date_formats import (
    extract_day_strings,
    infer_date_order,
    is_packed_date,
    match_date_strings,
)
from sklearn_caat._parsing._date_only import (
    DAY_SECONDS,
    TimeOfDayCounter,
    classify_written_times,
    find_midnights,
    find_period_starts,
    find_stored_dates,
    find_written_dates,
    get_format_precision,
    infer_dates,
    move_to_period_end,
    restore_dates,
)
from sklearn_caat._parsing._datetime_parser import parse_standalone_times, parse_times
from sklearn_caat._parsing._decimal_mark import infer_decimal_mark, normalize_number_format
from sklearn_caat._parsing._id_alignment import (
    align_by_subject,
    align_by_subject_and_time,
    index_by_subject,
)
from sklearn_caat._parsing._null_times import check_placeholder_dates
from sklearn_caat._parsing._number_parser import COMPARATOR_PATTERN, parse_numbers, parse_quantities
from sklearn_caat._parsing._subject_ids import (
    check_float_precision,
    factorize_ids,
    find_id_indices,
    resolve_patient_ids,
)
from sklearn_caat._parsing._text import (
    NULL_PATTERN,
    factorize_column,
    find_null_markers,
    match_pattern,
    strip_strings,
)
from sklearn_caat._parsing._time_axis import TimeAxis, read_times
from sklearn_caat._parsing._value_parser import (
    POINT_ZERO_PATTERN,
    RawValues,
    compute_value_keys,
    find_informative_strings,
    get_missing_numbers,
    mask_missing_values,
    raise_date_variable_error,
    raise_infinite_value_error,
)

__all__ = [
    "COMPARATOR_PATTERN",
    "DAY_SECONDS",
    "NULL_PATTERN",
    "POINT_ZERO_PATTERN",
    "RawValues",
    "TimeAxis",
    "TimeOfDayCounter",
    "align_by_subject",
    "align_by_subject_and_time",
    "check_float_precision",
    "check_placeholder_dates",
    "classify_written_times",
    "compute_value_keys",
    "extract_day_strings",
    "factorize_column",
    "factorize_ids",
    "find_id_indices",
    "find_informative_strings",
    "find_midnights",
    "find_null_markers",
    "find_period_starts",
    "find_stored_dates",
    "find_written_dates",
    "get_format_precision",
    "get_missing_numbers",
    "index_by_subject",
    "infer_date_order",
    "infer_dates",
    "infer_decimal_mark",
    "is_packed_date",
    "mask_missing_values",
    "match_date_strings",
    "match_pattern",
    "move_to_period_end",
    "normalize_number_format",
    "parse_numbers",
    "parse_quantities",
    "parse_standalone_times",
    "parse_times",
    "raise_date_variable_error",
    "raise_infinite_value_error",
    "read_times",
    "resolve_patient_ids",
    "restore_dates",
    "strip_strings",
]
