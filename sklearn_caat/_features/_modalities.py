"""The columns that each of the encoder's modalities reads."""

import numpy as np
from numpy.typing import NDArray
from scipy.cluster import hierarchy

from sklearn_caat._features._array_types import Float32Array, Float64Array, IndexArray, MaskArray
from sklearn_caat._features._column_map import ColumnMap
from sklearn_caat._records import format_names

MIN_MODALITIES = 3
MAX_MODALITIES = 8
_MAX_UNSPLIT_VARIABLES = 16
_LOG_COUNT_WEIGHT = 2  # log counts vary about half as much as means do


def group_columns_by_modality(columns: ColumnMap, is_input: MaskArray) -> dict[str, IndexArray]:
    """Return the input columns of each of the cohort's time-varying modalities."""
    names = sorted(set(columns.modality) - {"static"})
    if not names:
        raise ValueError(
            "The cohort has only static covariates, so there is nothing to forecast. Add "
            "measurements with times, or check any cut-off and modalities=."
        )
    if len(names) > MAX_MODALITIES:
        raise ValueError(
            f"There are {len(names)} modalities ({format_names(names)}); the limit is "
            f"{MAX_MODALITIES}, since every pair has its own cross-attention. Merge some with "
            "modalities=."
        )
    return {name: np.flatnonzero((columns.modality == name) & is_input) for name in names}


def has_many_variables(modalities: dict[str, IndexArray], group_ids: IndexArray) -> bool:
    """Return whether the modalities have enough variables to be split."""
    timed_columns = np.concatenate(list(modalities.values()))
    return len(set(group_ids[timed_columns])) > _MAX_UNSPLIT_VARIABLES


def split_modalities(
    modalities: dict[str, IndexArray],
    means: Float32Array,
    log_counts: Float32Array,
    observed_mask: MaskArray,
) -> dict[str, IndexArray]:
    """Split the modalities of a cohort with many variables. The arrays are ``(steps, columns)``.

    The lead column becomes its own modality, whose spare width can represent its interactions with
    the others. If that makes only two modalities, the remaining columns are split in two.
    """
    lead_column = _select_lead_column(modalities, means, log_counts)
    name = next(name for name, members in modalities.items() if lead_column in members)
    other_columns = modalities[name][modalities[name] != lead_column]
    result = modalities | {name: other_columns, f"{name}/lead": np.array([lead_column])}
    if len(result) < MIN_MODALITIES:
        clusters = _cluster_by_observation_times(observed_mask[:, other_columns])
        del result[name]
        result[f"{name}/1"] = other_columns[clusters == 0]
        result[f"{name}/2"] = other_columns[clusters == 1]
    return result


def _select_lead_column(
    modalities: dict[str, IndexArray], means: Float32Array, log_counts: Float32Array
) -> int:
    """Return the column whose running mean explains the most variance of all means and counts."""
    timed_columns = np.concatenate(list(modalities.values()))
    candidates = np.concatenate([members for members in modalities.values() if len(members) > 1])
    weighted_counts = _LOG_COUNT_WEIGHT * log_counts[:, timed_columns]
    responses = _center_columns(np.hstack([means[:, timed_columns], weighted_counts]))
    predictors = _center_columns(means[:, candidates])
    squared_covariances = np.square(responses.T @ predictors).sum(axis=0)
    explained_variance = squared_covariances / (np.square(predictors) + 1e-3).sum(axis=0)
    return int(candidates[explained_variance.argmax()])


def _cluster_by_observation_times(observed_mask: MaskArray) -> IndexArray:
    """Label each column 0 or 1, by Ward clustering of the correlations of ``observed_mask``."""
    patterns = _center_columns(observed_mask)
    patterns /= np.maximum(np.linalg.norm(patterns, axis=0), 1e-9)
    # Ties break by position, so that columns always observed together split near the middle.
    tie_breaker = 1e-6 * np.arange(patterns.shape[1])[:, None]
    correlations = patterns.T @ patterns + tie_breaker
    return hierarchy.cut_tree(hierarchy.linkage(correlations, "ward"), n_clusters=2)[:, 0]


def _center_columns(table: NDArray[np.float32] | MaskArray) -> Float64Array:
    return table - table.mean(axis=0, dtype=float)
