"""Selection of whole samples, and the declarations that control the checks for leakage."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._io import HELD_OUT_SPLIT, CohortData, check_split_names
from sklearn_caat._model_selection import SplitProvenance
from sklearn_caat._ragged import Indices
from sklearn_caat._records import Layout, format_names, to_list
from sklearn_caat.cohort._alignment import align_to_samples, make_sample_index


def resolve_sample_indices(X: CohortData, key: Any) -> Indices:
    """Convert the ``key`` of ``X[key]`` to sample indices. A boolean Series is aligned by id."""
    if isinstance(key, tuple) and len(key) == 2 and key[1] is Ellipsis:
        key = key[0]  # scikit-learn's splitters index with X[indices, ...]
    is_labelled_mask = isinstance(key, pd.Series) and key.dtype.kind == "b"
    has_ids = X.schema.layout != Layout.BARE
    if is_labelled_mask and has_ids and not key.index.equals(make_sample_index(X)):
        key = align_to_samples(X, key, "values")
    if not isinstance(key, slice):
        key = np.atleast_1d(key) if np.size(key) else np.empty(0, dtype=int)
        if key.dtype.kind not in "biu" or key.ndim > 1:
            raise IndexError(
                "Index a Cohort by positions or a mask. For ids use X[X.subjects.isin(ids)]."
            )
    return np.arange(len(X))[key]


def take_samples[C: CohortData](X: C, indices: NDArray[np.integer]) -> C:
    """Select the samples at ``indices``, without copying rows."""
    return replace(
        X,
        selection=get_split_provenance(X).take(indices),
        subjects=X.subjects[indices],
        groups=X.groups[indices],
        events=X.events.take(indices),
        blocks={name: block.take(indices) for name, block in X.blocks.items()},
        cutoffs=None if X.cutoffs is None else X.cutoffs[indices],
        moments=None if X.moments is None else X.moments[indices],
        splits=None if X.splits is None else X.splits[indices],
        static_times=None if X.static_times is None else X.static_times.take(indices),
        before_first=None if X.before_first is None else X.before_first.take(indices),
    )


def get_split_provenance(X: CohortData) -> SplitProvenance:
    """Return the samples' indices in the cohort that they were selected from, or else in ``X``."""
    if X.selection is not None:
        return X.selection
    columns: list[np.ndarray] = [X.events.time, X.events.variable, X.events.value]
    columns += [block.values for block in X.blocks.values()]
    return SplitProvenance.from_groups(X.groups, columns)


def select_meds_splits[C: CohortData](X: C, split_names: list[str]) -> C:
    """Select the samples in the MEDS splits ``split_names``."""
    if X.splits is None:
        raise ValueError(
            "This cohort has no splits. They are read from metadata/subject_splits.parquet of "
            "a MEDS data set; if it has that file, convert it again."
        )
    check_split_names(split_names, X.splits)
    selected = take_samples(X, np.flatnonzero(pd.Series(X.splits).isin(split_names)))
    return replace(selected, held_out_selected=HELD_OUT_SPLIT in split_names)


def check_held_out(X: CohortData) -> None:
    """Raise if ``X`` has samples of the held-out MEDS split that were not selected by its name."""
    if X.splits is None or X.held_out_selected:
        return
    held_out_count = np.count_nonzero(X.splits == HELD_OUT_SPLIT)
    if held_out_count:
        raise ValueError(
            f"{held_out_count:,} of {len(X):,} samples are in the MEDS split {HELD_OUT_SPLIT!r}, "
            "which is reserved for the final evaluation. Fit on X.select_split('train'), with "
            f"the labels y[X.splits == 'train']. To fit on {HELD_OUT_SPLIT!r} too, name it in "
            "select_split or in read_meds(split=...)."
        )


def disable_patient_overlap_check[C: CohortData](X: C) -> C:
    """Give ``X`` a provenance without an origin, which is never compared with another."""
    return replace(X, selection=replace(SplitProvenance.from_groups(X.groups), origin=""))


def declare_separating_covariates[C: CohortData](X: C, names: str | list[str]) -> C:
    """Exempt the static covariates ``names`` from the check for perfect separation."""
    static_names = X.variables.name[X.variables.static]
    for name in to_list(names):
        if not X.schema.match_names(static_names, [name]).any():
            raise ValueError(
                f"{name!r} is not a static covariate, so its separation cannot be allowed. "
                f"The static covariates are: {format_names(static_names) or 'none'}."
            )
    separating = (*X.schema.separating, *to_list(names))
    return replace(X, schema=replace(X.schema, separating=separating))
