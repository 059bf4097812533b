"""Convert padded ``(subjects, steps, features)`` arrays to batches."""

from collections.abc import Iterator, Mapping, Sized
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sklearn_caat._io._dense import NUMERIC_DTYPE_KINDS, make_feature_table
from sklearn_caat._io._table_batches import TableBatch
from sklearn_caat._parsing import RawValues, align_by_subject
from sklearn_caat._ragged import Mask
from sklearn_caat._records import Schema

# One array for all modalities, or one for each.
type _PerModality = ArrayLike | Mapping[str, ArrayLike] | None


def make_array_batches(
    arrays: Mapping[str, ArrayLike], times: _PerModality, lengths: _PerModality, schema: Schema
) -> Iterator[TableBatch]:
    """Yield one batch for each modality in ``arrays``. See `Cohort.from_arrays`."""
    if not isinstance(arrays, Mapping) or not arrays:
        raise ValueError("Pass the arrays as a dict by modality, such as {'vitals': array}.")
    subject_counts = {modality: len(cast(Sized, array)) for modality, array in arrays.items()}
    if len(set(subject_counts.values())) > 1:
        raise ValueError(
            f"The numbers of subjects differ: {subject_counts}. Every array needs a row for each."
        )
    if schema.modalities or schema.text:
        raise ValueError("Each array is one modality of numbers. Leave out modalities= and text=.")
    for modality, array_like in arrays.items():
        array = _to_numeric_array(array_like, modality)
        subject_count, step_count, _ = array.shape
        modality_lengths = _select_modality(lengths, modality)
        valid_mask = _make_valid_mask(modality_lengths, subject_count, step_count)
        step_times = _broadcast_times(_select_modality(times, modality), valid_mask.shape, modality)
        yield _make_array_batch(array, step_times, valid_mask, modality, schema)


def _make_array_batch(
    array: np.ndarray,
    step_times: np.ndarray,
    valid_mask: Mask,
    modality: str,
    schema: Schema,
) -> TableBatch:
    """Flatten an array. Static and categorical features become events; the rest is dense."""
    subject_count, step_count, feature_count = array.shape
    table = make_feature_table(array.reshape(-1, feature_count), modality)
    is_valid_row = valid_mask.ravel()
    batch = TableBatch(
        ids=pd.Series(np.repeat(np.arange(subject_count), step_count)),
        times=pd.Series(step_times.ravel(), name="times").where(is_valid_row),
        raw_values=[],
        columns=list(table.columns),
        dense_row_mask=is_valid_row,
    )
    valid_rows = np.flatnonzero(is_valid_row)
    static_features = schema.static or ()
    event_features = [*static_features, *schema.categorical]
    for feature in table.columns.intersection(event_features):
        is_static = feature in static_features
        raw_values = RawValues.from_column(table[feature][valid_rows], valid_rows, static=is_static)
        batch.raw_values.append(raw_values)
    non_dense_features = table.columns.intersection([*event_features, *schema.drop])
    if len(non_dense_features):
        table = table.drop(columns=non_dense_features)
    if table.size:
        batch.dense[str(modality)] = table
    return batch


def _to_numeric_array(array_like: ArrayLike, modality: str) -> np.ndarray:
    """Return a 3-D numeric array, with NaN for the masked entries of a masked array."""
    if np.ma.is_masked(array_like):
        array_like = np.ma.filled(np.ma.asanyarray(array_like) * 1.0, np.nan)
    array = np.asarray(array_like)
    if array.ndim != 3 or 0 in array.shape or array.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise ValueError(
            f"Array {modality!r} has shape {array.shape} and type {array.dtype}. Pass numbers "
            "shaped (subjects, steps, features), with at least one of each."
        )
    return array


def _select_modality(option: _PerModality, modality: str) -> ArrayLike | None:
    if not isinstance(option, Mapping):
        return option
    if modality not in option:
        raise ValueError(f"times and lengths, if dicts, need an entry for modality {modality!r}.")
    return option[modality]


def _make_valid_mask(lengths: ArrayLike | None, subject_count: int, step_count: int) -> Mask:
    """Return a ``(subjects, steps)`` mask that is False on padding."""
    if isinstance(lengths, pd.Series):
        lengths = align_by_subject(lengths, pd.RangeIndex(subject_count), "lengths")
    lengths = np.full(subject_count, step_count) if lengths is None else np.asarray(lengths)
    if lengths.shape != (subject_count,) or not np.isin(lengths, np.arange(step_count + 1)).all():
        raise ValueError(
            f"lengths must hold {subject_count} whole numbers from 0 to {step_count}, one per "
            "subject."
        )
    return np.arange(step_count) < lengths[:, None]


def _broadcast_times(times: ArrayLike | None, shape: tuple[int, ...], modality: str) -> np.ndarray:
    """Return the time of each step, with ``shape`` (subjects, steps). The default is 0, 1, ..."""
    times = np.arange(shape[1]) if times is None else np.asarray(times)
    if times.shape not in (shape, shape[1:]):
        raise ValueError(
            f"times has shape {times.shape}, but {modality!r} needs {shape} or {shape[1:]}. "
            "For modalities with their own steps, pass a dict of times by modality."
        )
    return np.broadcast_to(times, shape)
