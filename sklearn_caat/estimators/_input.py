"""Every accepted form of ``X`` is converted to a `Cohort`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_array

from sklearn_caat._io import CohortBuilder, TableBatch, make_dense_sequences, make_feature_table
from sklearn_caat._ragged import compute_run_positions
from sklearn_caat._records import DenseSequences, Layout, Schema, format_names, make_empty_events
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._types import CohortLike

_MODALITY = "x"  # the name of the only modality of an array or a dense DataFrame


def to_cohort(X: CohortLike, as_sequences: bool = False) -> tuple[Cohort, int | None]:
    """Convert ``X`` to a cohort, and return the number of features too if it was an array.

    A DataFrame indexed by (subject, time) is read as a wide table or, if it is numeric and
    ``as_sequences`` is true, as dense sequences.
    """
    if isinstance(X, Cohort):
        if not len(X):
            raise ValueError("The cohort is empty. Check the selection or mask that made it.")
        return X, None
    if isinstance(X, pd.DataFrame) and X.index.nlevels == 2:
        return _convert_indexed_frame(X, as_sequences), None
    if hasattr(X, "columns"):  # a DataFrame of any library
        raise ValueError(
            "X is a flat table, whose rows could be visits or patients. Build a cohort first: "
            "Cohort.from_wide(table, subject=..., time=...) for a row per visit, or "
            "Cohort.from_long(table, subject=..., time=..., variable=..., value=...) for a row "
            "per measurement."
        )
    if isinstance(X, list | tuple) and len(X) and all(np.ndim(item) == 2 for item in X):
        return _convert_ragged_arrays(X)
    return _convert_padded_array(X)


def _convert_indexed_frame(frame: pd.DataFrame, as_sequences: bool) -> Cohort:
    subject_name = frame.index.names[0] or "subject"
    time_name = frame.index.names[1] or "time"
    frame = frame.rename_axis([subject_name, time_name])
    if not as_sequences or any(dtype.kind not in "biuf" for dtype in frame.dtypes):
        return Cohort.from_wide(frame, subject=subject_name, time=time_name)

    index_columns = frame.index.to_frame(index=False)
    subject_ids = index_columns.iloc[:, 0]
    times = index_columns.iloc[:, 1]
    # A sample without history has a single step, whose time is missing.
    no_history_mask = times.isna() & ~subject_ids.duplicated(keep=False)
    times = times.mask(no_history_mask, times.min())
    builder = CohortBuilder({}, layout=Layout.ARRAYS, subject=subject_name)
    batch = TableBatch(subject_ids, times, [], dense={_MODALITY: frame})
    return Cohort.from_data(builder.build_from_batches(lambda: [batch]))


def _convert_ragged_arrays(arrays: Sequence[NDArray[np.number]]) -> tuple[Cohort, int]:
    """Convert one ``(steps, features)`` array per sample."""
    if len({np.shape(array)[1] for array in arrays}) > 1:
        raise ValueError("The arrays differ in width. Pass each as (steps, features).")
    lengths = np.array([len(array) for array in arrays])
    rows = _to_float_array(np.concatenate(arrays))
    return _make_unnamed_cohort(rows, lengths), rows.shape[1]


def _convert_padded_array(X: ArrayLike) -> tuple[Cohort, int]:
    """Convert a ``(samples, steps)`` or ``(samples, steps, features)`` array."""
    array = _to_float_array(X)
    if array.ndim > 3 or 0 in array.shape:
        raise ValueError(f"X has shape {array.shape}. Pass it as (subjects, steps, features).")
    lengths = np.full(len(array), array.shape[1])
    rows = array.reshape(lengths.sum(), -1)
    return _make_unnamed_cohort(rows, lengths), array.shape[-1]


def _to_float_array(X: ArrayLike) -> NDArray[np.floating]:
    dtypes = [np.float32, np.float64]
    return check_array(
        X, dtype=dtypes, allow_nd=True, ensure_all_finite="allow-nan", input_name="X"
    )


def _make_unnamed_cohort(rows: NDArray[np.floating], lengths: NDArray[np.integer]) -> Cohort:
    """Build a cohort whose ids are sample indices and whose times are step indices."""
    sample_count = len(lengths)
    sample_indices = np.repeat(np.arange(sample_count), lengths)
    times = compute_run_positions(lengths).astype(float)
    features = make_feature_table(rows, _MODALITY)
    sequences = make_dense_sequences(features, sample_indices, times, sample_count, _MODALITY)
    return Cohort(
        events=make_empty_events(sample_count),
        blocks={_MODALITY: sequences},
        subjects=pd.RangeIndex(sample_count),
        groups=np.arange(sample_count),
        schema=Schema(layout=Layout.BARE),
    )


def align_sequence_features(
    X: Cohort,
    fitted_names: NDArray[np.object_],
    *,
    match_by_position: bool,
    contiguous: bool = True,
) -> DenseSequences:
    """Return the sequences of ``X`` with their features in the order of ``fitted_names``.

    Set ``match_by_position`` if fit saw an array, which has no feature names. With
    ``contiguous=False``, samples may share rows or skip some, which can save a copy.
    """
    if not contiguous and X.is_sequences and len(X.blocks) == 1:
        [sequences] = X.blocks.values()
    else:
        sequences = X.to_dense_sequences()
    names = sequences.names
    if len(names) != len(fitted_names):
        raise ValueError(
            f"The steps have {len(names)} features, but fit saw {len(fitted_names)}. Pass them "
            "through the same fitted transformer as the training data."
        )
    if match_by_position or X.schema.layout == Layout.BARE or np.array_equal(names, fitted_names):
        return sequences
    name_index = pd.Index(names)
    if name_index.has_duplicates or not pd.Index(fitted_names).isin(name_index).all():
        raise ValueError(
            "The steps' features differ from the fitted ones in "
            f"{format_names(np.setxor1d(fitted_names, names))}. Pass the same features as in fit."
        )
    column_indices = name_index.get_indexer(fitted_names)
    return replace(sequences, values=sequences.values[:, column_indices], names=fitted_names)
