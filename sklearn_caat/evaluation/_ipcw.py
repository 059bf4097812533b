"""Inverse probability of censoring weights (IPCW) where censoring may depend on the risk."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_MAX_BINS = 10
_MIN_PATIENTS_PER_BIN = 10
_CRITICAL_Z = 1.96
_MIN_PROBABILITY = 1e-12  # avoids division by zero after the end of follow-up


def assign_quantile_bins(
    predicted: NDArray[np.float64], patient_count: int, max_bins: int = _MAX_BINS
) -> NDArray[np.integer]:
    """Return each sample's decile of ``predicted``, or a coarser bin for few patients or ties."""
    bin_count = max(1, min(max_bins, patient_count // _MIN_PATIENTS_PER_BIN))
    edges = np.quantile(predicted, np.arange(1, bin_count) / bin_count)
    return pd.factorize(edges.searchsorted(predicted), sort=True)[0]


def compute_ipcw(
    event: NDArray[np.bool_],
    duration: NDArray[np.float64],
    horizon: float,
    risk: NDArray[np.float64],
    patient_indices: NDArray[np.integer],
) -> NDArray[np.float64]:
    """Return marginal weights or, if censoring depends on ``risk``, weights stratified by it."""
    if _is_censoring_dependent(event, duration, horizon, risk, patient_indices):
        for max_bins in range(_MAX_BINS, 1, -1):
            bin_indices = assign_quantile_bins(risk, int(patient_indices.max()) + 1, max_bins)
            weights = compute_stratified_ipcw(event, duration, horizon, bin_indices)
            if not np.isnan(weights).any():
                return weights
    return _compute_marginal_ipcw(event, duration, horizon)


def compute_stratified_ipcw(
    event: NDArray[np.bool_],
    duration: NDArray[np.float64],
    horizon: float,
    bin_indices: NDArray[np.integer],
) -> NDArray[np.float64]:
    """Estimate censoring within each bin, so that its weighted event rate is Kaplan-Meier's.

    The weights are NaN in a bin whose follow-up ends with a censoring before ``horizon``.
    """
    weights = np.empty(len(bin_indices))
    for index in range(bin_indices.max() + 1):
        bin_mask = bin_indices == index
        bin_weights = _compute_marginal_ipcw(event[bin_mask], duration[bin_mask], horizon)
        weights[bin_mask] = bin_weights if np.isclose(bin_weights.mean(), 1) else np.nan
    return weights


def _compute_marginal_ipcw(
    event: NDArray[np.bool_], duration: NDArray[np.float64], horizon: float
) -> NDArray[np.float64]:
    """Return the inverse Kaplan-Meier probability of being uncensored, or 0 if censored early.

    A sample that is censored exactly at ``horizon`` counts as event-free through it.
    """
    times, time_indices = np.unique(duration, return_inverse=True)
    censored_counts = np.bincount(time_indices, weights=~event)
    later_counts = len(time_indices) - np.cumsum(np.bincount(time_indices))
    censoring_hazard = censored_counts / np.maximum(censored_counts + later_counts, 1)
    uncensored_before = np.append(1, np.cumprod(1 - censoring_hazard))  # left limit at each time
    is_case = event & (duration <= horizon)
    is_outcome_known = is_case | (duration >= horizon)
    probability = uncensored_before[np.where(is_case, time_indices, times.searchsorted(horizon))]
    return is_outcome_known / np.maximum(probability, _MIN_PROBABILITY)


def _is_censoring_dependent(
    event: NDArray[np.bool_],
    duration: NDArray[np.float64],
    horizon: float,
    risk: NDArray[np.float64],
    patient_indices: NDArray[np.integer],
) -> bool:
    """Run a log-rank test for a trend in censoring over the rank of ``risk``."""
    is_censored = ~event & (duration < horizon)
    _, time_indices = np.unique(duration, return_inverse=True)
    ranks = pd.Series(risk).rank().to_numpy()

    def sum_at_risk(values: NDArray[np.float64]) -> NDArray:
        """Total the samples at risk of censoring at each time. Events precede tied censorings."""
        tail_sums = np.bincount(time_indices, values)[::-1].cumsum()[::-1]
        return tail_sums - np.bincount(time_indices, values * event)

    mean_ranks = sum_at_risk(ranks) / np.maximum(sum_at_risk(np.ones(len(ranks))), 1)
    residuals = np.bincount(patient_indices, is_censored * (ranks - mean_ranks[time_indices]))
    return bool(abs(residuals.sum()) > _CRITICAL_Z * np.linalg.norm(residuals))
