"""Labels and other values per sample are matched to a cohort by id, never by position."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sklearn_caat._io import CohortData
from sklearn_caat._model_selection import make_folds
from sklearn_caat._parsing import align_by_subject, align_by_subject_and_time, index_by_subject
from sklearn_caat._ragged import Indices
from sklearn_caat._records import Layout, match_columns
from sklearn_caat._targets import compute_strata, is_survival_target

type Column = Sequence[Any] | np.ndarray | pd.Series | pd.Index


def make_sample_index(X: CohortData) -> pd.Index:
    """Return the subject of each sample or, with prediction times, its (subject, time) pair."""
    if X.moments is None:
        return X.subjects
    times = X.clock.decode_times(X.moments).rename("time")
    return pd.MultiIndex.from_arrays([X.subjects, times])


def align_to_samples(
    X: CohortData, values: pd.Series | pd.DataFrame, name: str, one_column: bool = False
) -> pd.Series | pd.DataFrame:
    """Return the row of ``values`` for each sample. ``name`` is the parameter, for messages."""
    is_pandas = isinstance(values, pd.Series | pd.DataFrame)
    is_indexed_by_pairs = (
        is_pandas and isinstance(values.index, pd.MultiIndex) and values.index.nlevels == 2
    )
    if X.moments is None or not is_indexed_by_pairs:
        return align_by_subject(values, X.subjects, name, one_column)
    if X.subjects.name is not None and values.index.names[1] == X.subjects.name:
        values = values.swaplevel()
    if values.index.equals(make_sample_index(X)):
        return values
    times = X.clock.encode_times(values.index.get_level_values(1), name, X.schema)
    return align_by_subject_and_time(values, times, X.subjects, X.moments)


def check_label_order(X: CohortData, y: Any, name: str) -> None:
    """Raise if the index or the length of ``y`` shows that it is not in the order of ``X``."""
    has_ids = isinstance(y, pd.Series | pd.DataFrame) and X.schema.layout != Layout.BARE
    if has_ids and len(y) == len(X):
        columns = y.columns if isinstance(y, pd.DataFrame) else []
        if X.subjects.name in match_columns(columns, [X.subjects.name]):
            y = index_by_subject(y, X.subjects, name)
        expected_index = make_sample_index(X) if y.index.nlevels > 1 else X.subjects
        if not y.index.equals(expected_index):
            key = "subject id" if X.moments is None else "(subject, time)"
            raise ValueError(
                f"The index of {name} is not the cohort's, so labels could be paired with the "
                f"wrong subjects. Index {name} by {key} and pass X.align({name})."
            )
    if isinstance(y, Sized) and len(y) != len(X):
        raise ValueError(
            f"y has {len(y)} labels, but X has {len(X)} samples (inconsistent numbers of "
            "samples). Give one label per sample: index them by subject and pass X.align(y)."
        )


def make_patient_folds(
    X: CohortData, y: ArrayLike | None, fold_count: int, seed: int | None
) -> list[tuple[Indices, Indices]]:
    """Return (train, test) indices that are grouped by patient and stratified by ``y``."""
    if y is None:
        return make_folds(X.groups, None, fold_count, seed)
    check_label_order(X, y, "y")
    if np.ndim(y) > 1 and np.shape(y)[1] > 1 and not is_survival_target(y):
        raise ValueError("Stratify by one label: give y as one column, or as event and duration.")
    return make_folds(X.groups, compute_strata(y), fold_count, seed)
