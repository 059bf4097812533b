"""Occlusion: remove a group of features from each record, and keep the rest in the same steps."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from sklearn_caat._features import PreprocessedCohort, is_wide_block
from sklearn_caat._ragged import concatenate_ranges
from sklearn_caat._records import (
    DenseSequences,
    Events,
    SharedPrefixSequences,
    find_first_times,
    find_last_times,
)
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import CohortEstimator, get_first_embedder, get_first_estimator
from sklearn_caat.inspection._model_output import ExplainedOutput

NO_GROUP = -1  # the group index of values that are never occluded
_BIN_TOLERANCE = 1e-6  # in bins: a time that is rounded to just below an edge counts as on it


@dataclass
class FeatureGroups:
    """The group, as an index into ``labels``, of each value in a cohort."""

    labels: list[Hashable]
    event_groups: NDArray[np.integer]  # per stored row
    # By modality: (rows, 1) to occlude whole rows, or (features,) to occlude columns.
    block_groups: dict[str, NDArray[np.integer]]

    def find_samples_with_group(self, X: Cohort, group_index: int) -> NDArray[np.integer]:
        """Return the indices of the samples that have a value in the group."""
        sample_mask = X.events.filter_rows(self.event_groups == group_index).sizes > 0
        for modality, block in X.blocks.items():
            group_mask = self.block_groups[modality] == group_index
            if group_mask.any():
                is_by_row = group_mask.ndim == 2
                row_mask = group_mask[:, 0] if is_by_row else _find_observed_rows(block, group_mask)
                sample_mask |= block.filter_rows(row_mask).sizes > 0
        return np.flatnonzero(sample_mask)


@dataclass
class OcclusionInput:
    """A cohort reduced to the values that a model reads, with that model's time bins."""

    X: Cohort
    bin_width: float | None
    start_times: NDArray[np.float64]

    @classmethod
    def from_model(cls, model: BaseEstimator, X: Cohort) -> Self:
        X = _compact_rows(X)
        embedder = get_first_embedder(model)
        preprocessor = (
            embedder._get_preprocessor() if isinstance(embedder, CohortEstimator) else None
        )
        if not preprocessor:
            return cls(X, None, _find_start_times(X))
        # A stacked ensemble has a second preprocessor, for its summary features.
        estimators = dict.fromkeys([embedder, get_first_estimator(model)])
        views = [item._get_preprocessor().transform(X, check=False) for item in estimators]
        X = _drop_unread_values(X, views)
        return cls(X, preprocessor.bin_width, _find_start_times(X))

    def materialize_rows(self) -> Self:
        """Copy rows so that no two samples share one."""
        blocks = {modality: block.materialize_rows() for modality, block in self.X.blocks.items()}
        events = self.X.events.materialize_rows()
        return replace(self, X=replace(self.X, events=events, blocks=blocks))

    def occlude_group(self, groups: FeatureGroups, group_index: int) -> Cohort:
        """Return the cohort without the values of one group."""
        blocks = {}
        for modality, block in self.X.blocks.items():
            group_mask = groups.block_groups[modality] == group_index
            if group_mask.ndim == 2:
                blocks[modality] = block.filter_rows(~group_mask[:, 0])
            else:
                blocks[modality] = _set_features_missing(block, group_mask)
        events = self.X.events.filter_rows(groups.event_groups != group_index)
        X = replace(self.X, events=events, blocks=blocks)
        if self.bin_width is None:
            return X
        # Bins start at the first event. If that is occluded, move the next one back to the start
        # of its bin, so that every remaining event stays in the same bin.
        first_times = _find_start_times(X)
        bin_offsets = np.floor((first_times - self.start_times) / self.bin_width + _BIN_TOLERANCE)
        bin_starts = np.fmin(first_times, self.start_times + bin_offsets * self.bin_width)
        blocks = {
            modality: _move_first_rows(block, first_times, bin_starts)
            for modality, block in blocks.items()
        }
        return replace(X, events=_move_first_rows(events, first_times, bin_starts), blocks=blocks)


def compute_occlusion_effects(
    output: ExplainedOutput, occlusion_input: OcclusionInput, groups: FeatureGroups
) -> NDArray[np.float64]:
    """Return the ``(samples, groups)`` decrease in ``output``; NaN if a sample lacks a group."""
    effects = np.full((len(output.X), len(groups.labels)), np.nan)
    for group_index in range(len(groups.labels)):
        indices = groups.find_samples_with_group(occlusion_input.X, group_index)
        if not len(indices):
            continue
        occluded = occlusion_input.occlude_group(groups, group_index).take(indices)
        with warnings.catch_warnings(action="ignore"):  # predicting on all of X has already warned
            occluded_values = output.compute_values(occluded, indices)
            effects[indices, group_index] = output.values[indices] - occluded_values
    return effects


def compute_period_edges(X: Cohort, period_count: int) -> NDArray[np.float64]:
    """Divide each record evenly, up to its cut-off or last event: ``(samples, periods + 1)``."""
    start_times = _find_start_times(X)
    end_times = find_last_times(X.events, list(X.blocks.values()))
    if X.cutoffs is not None:
        end_times = np.fmax(end_times, X.cutoffs)
    fractions = np.linspace(0, 1, period_count + 1)
    return start_times[:, None] + (end_times - start_times)[:, None] * fractions


def _drop_unread_values(X: Cohort, views: list[PreprocessedCohort]) -> Cohort:
    """Remove the values that no preprocessor reads. ``views`` holds ``X`` as each one maps it."""
    all_rows = replace(X.events, start=np.zeros(1, dtype=int), stop=np.array([len(X.events.time)]))
    event_mask = np.any([view.find_read_events(all_rows) for view in views], axis=0)
    blocks = {modality: X.blocks[modality] for modality in views[0].projected_modalities}
    feature_masks = [view.find_read_features() for view in views]
    for modality in feature_masks[0]:
        is_read = np.any([masks[modality] for masks in feature_masks], axis=0)
        if is_read.any():
            blocks[modality] = _set_features_missing(X.blocks[modality], ~is_read)
    return replace(X, events=X.events.filter_rows(event_mask), blocks=blocks)


def _compact_rows(X: Cohort) -> Cohort:
    """Store only the rows that belong to a sample, with each sample's rows contiguous."""
    blocks: dict[str, DenseSequences] = {}
    for modality, block in X.blocks.items():
        is_shared = isinstance(block, SharedPrefixSequences)
        blocks[modality] = block.materialize_rows() if is_shared else block.compact()
    return replace(X, events=X.events.compact(), blocks=blocks)


def _find_start_times(X: Cohort) -> NDArray[np.float64]:
    """Return the time of each sample's first observed value, or NaN if it has none."""
    blocks = _compact_rows(X).blocks.values() if X.blocks else []
    observed_blocks = [
        block
        if is_wide_block(block)
        else block.filter_rows(_find_observed_rows(block, slice(None)))
        for block in blocks
    ]
    return find_first_times(X.events, observed_blocks)


def _find_observed_rows(
    block: DenseSequences, features: NDArray[np.bool_] | slice
) -> NDArray[np.bool_]:
    """Mark the rows in which any of ``features`` is observed."""
    return ~np.isnan(block.values[:, features]).all(axis=1)


def _set_features_missing(block: DenseSequences, feature_mask: NDArray[np.bool_]) -> DenseSequences:
    if not feature_mask.any():
        return block
    return replace(block, values=np.where(feature_mask, np.float32(np.nan), block.values))


def _move_first_rows[Rows: (Events, DenseSequences)](
    rows: Rows, first_times: NDArray[np.float64], new_times: NDArray[np.float64]
) -> Rows:
    """Move each sample's rows at ``first_times`` back to ``new_times``."""
    start_indices = rows.find_rows_after(new_times)
    stop_indices = rows.find_rows_after(first_times)
    row_counts = np.where(new_times < first_times, stop_indices - start_indices, 0)
    if not row_counts.any():
        return rows
    times = rows.time.copy()
    times[concatenate_ranges(start_indices, row_counts)] = np.repeat(new_times, row_counts)
    return replace(rows, time=times)
