"""Normalisation and matching of subject and patient ids, and detection of corrupted ids."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from sklearn_caat._parsing._text import (
    factorize_column,
    find_null_markers,
    match_pattern,
    strip_strings,
)
from sklearn_caat._ragged import Indices
from sklearn_caat._records import TEXT_DTYPE, convert_decimal

_INTEGER_PATTERN = r"0|-?[1-9]\d{0,18}"
# Integers that were exported as floats, which hold 15 digits, or as SQL decimals.
_EXPORTED_INTEGER_PATTERN = r"^(?:(\d{1,15})\.0|(\d+)\.0{4,})$"
_SPREADSHEET_ERROR_PATTERN = r"\d(?:[.,]\d+)?[eE]\+\d\d|#[A-Z/0]+!|#N/A"
_PRINTABLE_ASCII_PATTERN = "[ -~]*"
_FLOAT_DIGIT_COUNT = 15


def factorize_ids(column: pd.Series, from_text: bool = False) -> tuple[Indices, pd.Index]:
    """Return (codes, unique ids) in order of first appearance. 7, "7" and "7 " are one id.

    With ``from_text``, the column was read from a text file, so its ids may be integers.
    """
    codes, unique_values = factorize_column(column)
    check_float_precision(unique_values, column.name)
    ids = _normalize_ids(unique_values, column.name, from_text)
    if ids.dtype == TEXT_DTYPE:
        is_null = np.append(find_null_markers(strip_strings(ids)), True)
        codes = np.where(is_null[codes], -1, codes)
    null_count = np.count_nonzero(codes < 0)
    if null_count:
        raise ValueError(
            f"Column {column.name!r} is empty in {null_count} row(s), or has a null marker such as "
            "NULL there. Fill or remove those rows."
        )
    if ids.dtype == TEXT_DTYPE:
        # In a column of only strings, a single pair such as "007" and "7" may be two patients.
        has_only_strings = pd.api.types.infer_dtype(np.asarray(unique_values)) == "string"
        _check_lost_digits(ids, ids, repr(column.name), max_count=1 if has_only_strings else 0)
    if ids.is_unique:
        return codes, ids
    merged_codes, ids = pd.factorize(ids)
    return merged_codes[codes], ids


def check_float_precision(values: pd.Index | pd.Series, name: Hashable) -> None:
    """Raise if ids or codes are floats too large for their dtype to hold every digit."""
    if values.dtype.kind == "f" and len(values):
        dtype = getattr(values.dtype, "numpy_dtype", values.dtype)  # of a pandas extension dtype
        significand_bits = np.finfo(dtype).nmant + 1
        if np.abs(np.asarray(values, dtype=float)).max() > 2**significand_bits:
            raise ValueError(
                f"{name!r} holds long ids or codes as floats, which have lost digits and can merge "
                "them. Load the column as integers or text, or use Cohort.read."
            )


def _normalize_ids(ids: pd.Index, name: Hashable, from_text: bool = False) -> pd.Index:
    """Convert ids to one dtype. Text stays text, unless it is mixed with numbers or from a file."""
    if ids.dtype == np.int64 and isinstance(ids, pd.Index):
        return ids
    if ids.dtype != TEXT_DTYPE:
        ids = pd.Index(np.asarray(ids), tupleize_cols=False)
        if ids.dtype == object and ids.inferred_type != "string":
            ids = pd.Index([convert_decimal(item) for item in ids], object, tupleize_cols=False)
        ids = ids.infer_objects()
    if ids.dtype.kind in "iuf":
        is_integral = ids.dtype.kind != "f" or (ids % 1 == 0).all()
        return ids.astype(np.int64) if is_integral and not (ids >= 2**63).any() else ids
    if ids.inferred_type not in ("string", "mixed", "mixed-integer", "decimal", "integer"):
        return ids
    text = _normalize_id_strings(pd.Index(ids).astype(TEXT_DTYPE), name)
    may_be_integers = from_text or ids.inferred_type != "string"
    if may_be_integers and match_pattern(strip_strings(text), _INTEGER_PATTERN).all():
        numbers = pd.to_numeric(text)
        if numbers.dtype.kind == "i":
            return numbers
    return text


def _normalize_id_strings(text: pd.Index, name: Hashable) -> pd.Index:
    """Remove padding and a trailing ".0", and normalise the Unicode form."""
    text = text.str.strip("\0").str.strip()
    if not match_pattern(strip_strings(text), _PRINTABLE_ASCII_PATTERN).all():
        text = text.str.normalize("NFKC")
    if match_pattern(strip_strings(text), _SPREADSHEET_ERROR_PATTERN).any():
        raise ValueError(
            f"{name!r} holds ids that a spreadsheet has rounded or replaced by an error, which can "
            "merge subjects. Export the column again as text."
        )
    return text.str.replace(_EXPORTED_INTEGER_PATTERN, r"\1\2", regex=True)


def _check_lost_digits(
    ids: pd.Index, reference_ids: pd.Index, name: str, max_count: int = 0
) -> None:
    """Raise if over ``max_count`` ids are reference ids without leading zeros or last digits."""
    corrupted_forms = _list_corrupted_forms(reference_ids)
    count = ids.astype(TEXT_DTYPE).isin(corrupted_forms).sum() if corrupted_forms else 0
    if ids.dtype.kind == reference_ids.dtype.kind == "i":
        rounded_count = ids.isin(reference_ids.to_numpy(np.float32).astype(np.int64)).sum()
        if rounded_count > len(ids) / 2:  # a minority may equal a rounded id by coincidence
            count += rounded_count
    if count > max_count:
        raise ValueError(
            f"In {name}, {count} id(s) have lost leading zeros or last digits on one side, as "
            "'007' does when read as a number. Read the ids as text in both: with dtype=str in "
            "pandas, or as cells of text in a workbook."
        )


def _list_corrupted_forms(ids: pd.Index) -> set[str]:
    """Return what zero-padded and very long ``ids`` become when they are read as numbers."""
    if ids.dtype.kind == "i":
        ids = ids[ids >= 10**_FLOAT_DIGIT_COUNT]
    text = ids.astype(TEXT_DTYPE)
    text = text[match_pattern(strip_strings(text), r"0\d+|\d{16,}")]
    forms = set()
    for digits in text:
        forms.add(str(int(digits)))  # as an integer
        forms.add(digits[:_FLOAT_DIGIT_COUNT].ljust(len(digits), "0"))  # in a spreadsheet
        forms.add(f"{float(digits):.0f}")  # as a float
    return forms.difference(text)


def find_id_indices(
    unique_ids: pd.Index, query_ids: object, name: str, check: bool = True
) -> Indices:
    """Return the index in ``unique_ids`` of each of ``query_ids``, or -1.

    With ``check``, raise if unmatched ids differ only in lost digits or in letter case.
    """
    codes, queries = factorize_column(pd.Series(query_ids, name=name).infer_objects())
    check_float_precision(queries, name)
    queries = _normalize_ids(queries, name)
    if unique_ids.dtype.kind != "i":
        unique_ids = _normalize_ids(unique_ids, name)
    if TEXT_DTYPE in (unique_ids.dtype, queries.dtype):
        unique_ids = unique_ids.astype(TEXT_DTYPE)
        queries = queries.astype(TEXT_DTYPE)
    indices = unique_ids.get_indexer(queries)
    if check and (indices < 0).any():
        _check_unmatched_ids(queries[indices < 0], unique_ids.delete(indices[indices >= 0]), name)
    return np.append(indices, -1)[codes]


def _check_unmatched_ids(left_ids: pd.Index, right_ids: pd.Index, name: str) -> None:
    _check_lost_digits(left_ids, right_ids, name)
    _check_lost_digits(right_ids, left_ids, name)
    if right_ids.dtype == TEXT_DTYPE and left_ids.str.lower().isin(right_ids.str.lower()).any():
        raise ValueError(f"In {name}, ids have another letter case. Use the same on both sides.")


def resolve_patient_ids(patient_ids: pd.Series, subject_count: int) -> np.ndarray:
    """Return each subject's patient id. The index of ``patient_ids`` holds subject indices."""
    codes, ids = factorize_ids(patient_ids)
    subject_codes = np.full(subject_count, -1)
    subject_codes[patient_ids.index] = codes
    unassigned_count = np.count_nonzero(subject_codes < 0)
    if unassigned_count:
        raise ValueError(f"groups is empty for {unassigned_count} subject(s). Fill it in.")
    if (subject_codes[patient_ids.index] != codes).any():
        raise ValueError("groups gives a subject two patients. Give each subject one.")
    return np.array(ids.take(subject_codes))
