"""95% confidence intervals that treat each patient's samples as a cluster.

Each ``estimate_`` function returns the columns ``estimate``, ``low`` and ``high``. The limits are
NaN where coverage would be below nominal; ``benchmarks/interval_coverage.py`` measures coverage.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from sklearn_caat._metrics import MetricArrays

LIMIT_COLUMNS = ["low", "high"]
COLUMN_SUFFIXES = {"estimate": "", "low": "_low", "high": "_high"}  # in tables of many statistics
MIN_PATIENTS_FOR_VARIANCE = 10  # in each of the two classes of a proportion
_TAIL_PROBABILITY = 0.025
_MAX_RESAMPLES = 1000
_MIN_RESAMPLES = 200
_MAX_TOTAL_CELLS = 20 * 2**20  # resamples times samples, above which fewer resamples are drawn
_MAX_BATCH_CELLS = 2**20  # of the weights that are in memory together
_MAX_FAILED_FRACTION = 0.01  # failed resamples are the extreme ones, so the rest would be biased
_DEGENERATE_TOLERANCE = 1e-9  # relative; resamples within it equal the estimate
_BIAS_FRACTION_RANGE = 0.2, 0.8  # bounds the bias correction
_PATIENTS_PER_SQUARED_SKEWNESS = 25  # Cochran's rule
_MIN_PATIENTS_FOR_KURTOSIS = 40
_UNIT_INTERVAL_METRICS = ["auroc", "average_precision", "brier", "concordance"]


def estimate_by_bootstrap(
    compute_metrics: Callable[[NDArray[np.float64]], MetricArrays],
    patient_indices: NDArray[np.integer],
    seed: int | None,
    effective_sample_size: float,
) -> pd.DataFrame:
    """Return a row per metric, with a cluster bootstrap confidence interval.

    It is the union of the bias-corrected (BC) percentile interval and the normal interval, since
    each alone is too narrow. Both take their critical value from Student's t, for the
    ``effective_sample_size`` of the rarer outcome.
    """
    sample_count = len(patient_indices)
    estimates = compute_metrics(np.ones((1, sample_count)))
    batches = [
        compute_metrics(counts.take(patient_indices, axis=1))
        for counts in _draw_resample_counts(int(patient_indices.max()) + 1, sample_count, seed)
    ]
    size = max(effective_sample_size, 2)
    critical_value = special.stdtrit(size - 1, 1 - _TAIL_PROBABILITY)
    critical_value *= np.sqrt(size / (size - 1))
    rows = {}
    for name, [estimate] in estimates.items():
        replicates = np.concatenate([batch[name] for batch in batches])
        low, high = _compute_bootstrap_limits(name, estimate, replicates, critical_value)
        rows[name] = estimate, low, high
    return pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", *LIMIT_COLUMNS])


def _compute_bootstrap_limits(
    metric_name: str, estimate: float, replicates: NDArray[np.float64], critical_value: float
) -> tuple[float, float]:
    finite = replicates[np.isfinite(replicates)]
    failed_fraction = 1 - len(finite) / len(replicates)
    if failed_fraction > _MAX_FAILED_FRACTION:
        return np.nan, np.nan
    # A degenerate bootstrap distribution, as under complete separation, is no sign of precision.
    if np.allclose(finite, estimate, rtol=_DEGENERATE_TOLERANCE, atol=0):
        return np.nan, np.nan
    fraction_below = np.mean(finite < estimate) + np.mean(finite == estimate) / 2
    bias = special.ndtri(np.clip(fraction_below, *_BIAS_FRACTION_RANGE))
    critical_values = np.array([-critical_value, critical_value])
    percentile_limits = np.quantile(finite, special.ndtr(2 * bias + critical_values))
    normal_limits = _compute_normal_limits(metric_name, estimate, critical_values * finite.std())
    return min(percentile_limits[0], normal_limits[0]), max(percentile_limits[1], normal_limits[1])


def _compute_normal_limits(
    metric_name: str, estimate: float, margins: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Apply the delta method on the scale (logit, log or identity) where a metric is unbounded."""
    if metric_name in _UNIT_INTERVAL_METRICS:
        return special.expit(special.logit(estimate) + margins / (estimate * (1 - estimate)))
    if metric_name == "observed_over_expected":
        return estimate * np.exp(margins / estimate)
    return estimate + margins


def estimate_proportions(
    successes: NDArray[np.float64], trials: NDArray[np.float64]
) -> pd.DataFrame:
    """Compute Clopper-Pearson intervals at the effective sample size (Korn and Graubard).

    Both arguments are ``(patients, proportions)``, and hold weighted counts of samples.
    """
    estimate = np.clip(successes.sum(axis=0) / trials.sum(axis=0), 0, 1)
    size = _compute_effective_sample_sizes(successes, trials, estimate)
    success_count = size * estimate
    failure_count = size * (1 - estimate)
    low = special.betaincinv(success_count, failure_count + 1, _TAIL_PROBABILITY)
    high = special.betaincinv(success_count + 1, failure_count, 1 - _TAIL_PROBABILITY)
    low = np.where(estimate == 0, 0, low)
    high = np.where(estimate == 1, 1, high)
    return pd.DataFrame({"estimate": estimate, "low": low, "high": high})


def _compute_effective_sample_sizes(
    successes: NDArray[np.float64], trials: NDArray[np.float64], estimate: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the number of independent trials that would give each proportion its variance."""
    total: NDArray[np.float64] = trials.sum(axis=0)
    squares = (successes - estimate * trials) ** 2
    size: NDArray[np.float64] = estimate * (1 - estimate) * total**2 / squares.sum(axis=0)
    if (trials > 1).any():
        # The design effect is estimated, with Satterthwaite's degrees of freedom.
        degrees_of_freedom = 2 * squares.sum(axis=0) ** 2 / (squares**2).sum(axis=0)
        t_quantile = special.stdtrit(degrees_of_freedom, _TAIL_PROBABILITY)
        size *= (special.ndtri(_TAIL_PROBABILITY) / t_quantile) ** 2
    size = np.fmin(size, total)
    # With too few patients to estimate the intraclass correlation, assume that it is 1.
    minority_count = np.minimum((successes > 0).sum(axis=0), (successes < trials).sum(axis=0))
    kish_size: NDArray[np.float64] = total**2 / (trials**2).sum(axis=0)
    conservative_size = np.fmin(size, kish_size)  # nested in np.where, this call stalls mypy
    return np.where(minority_count < MIN_PATIENTS_FOR_VARIANCE, conservative_size, size)


def estimate_ratios(
    numerators: NDArray[np.float64], denominators: NDArray[np.float64], seed: int | None
) -> pd.DataFrame:
    """Estimate ratios of totals, with the union of two bootstrap-t confidence intervals.

    These are the equal-tailed and the symmetric one. Both arrays are ``(patients, ratios)``. The
    caller must exclude heavy tails.
    """
    total = denominators.sum(axis=0)
    estimate = numerators.sum(axis=0) / total
    residuals = numerators - estimate * denominators
    standard_error = np.sqrt((residuals**2).sum(axis=0)) / total
    t_values = _resample_t_statistics(residuals, denominators, seed)
    tails = [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY]
    t_low, t_high = pd.DataFrame(t_values).quantile(tails).to_numpy()
    t_symmetric = pd.DataFrame(np.abs(t_values)).quantile(1 - 2 * _TAIL_PROBABILITY).to_numpy()

    is_valid = np.isnan(t_values).mean(axis=0) <= _MAX_FAILED_FRACTION
    standard_error = np.where(is_valid, standard_error, np.nan)
    low = estimate - np.maximum(t_high, t_symmetric) * standard_error
    high = estimate - np.minimum(t_low, -t_symmetric) * standard_error
    return pd.DataFrame({"estimate": estimate, "low": low, "high": high})


def _resample_t_statistics(
    residuals: NDArray[np.float64], denominators: NDArray[np.float64], seed: int | None
) -> NDArray[np.float64]:
    """Return the ``(resamples, ratios)`` studentized statistics, NaN where undefined."""
    summands = [residuals, denominators, residuals**2, residuals * denominators, denominators**2]
    stacked = np.hstack(summands)
    batches = _draw_resample_counts(len(stacked), len(stacked), seed)
    sums = np.vstack([counts @ stacked for counts in batches])
    residual, denominator, squares, products, denominator_squares = np.hsplit(sums, len(summands))
    shift = residual / denominator  # a resample's ratio minus the estimate
    t_values = residual / np.sqrt(squares - 2 * shift * products + shift**2 * denominator_squares)
    return np.where(np.isfinite(t_values), t_values, np.nan)


def is_heavy_tailed(squares: NDArray[np.float64], patients_per_squared_kurtosis: float) -> bool:
    """Test whether patients are too few for the kurtosis of a quantity, given its ``squares``.

    No bootstrap interval has nominal coverage then: most data sets lack the dominating values.
    """
    kurtosis = np.mean(squares**2) / np.mean(squares) ** 2
    required_count = float(patients_per_squared_kurtosis * kurtosis**2)
    return len(squares) < max(required_count, _MIN_PATIENTS_FOR_KURTOSIS)


def find_skewed_bins(
    residuals: NDArray[np.float64], patient_counts: NDArray[np.integer]
) -> NDArray[np.bool_]:
    """Mark the bins that fail Cochran's rule, with the pooled skewness of ``residuals``.

    A per-bin skewness would pass exactly those bins whose sample lacks the tail.
    """
    squared_skewness = np.mean(residuals**3) ** 2 / np.mean(residuals**2) ** 3
    return patient_counts < _PATIENTS_PER_SQUARED_SKEWNESS * squared_skewness


def _draw_resample_counts(
    patient_count: int, sample_count: int, seed: int | None
) -> Iterator[NDArray[np.float64]]:
    """Yield ``(resamples, patients)`` batches of how often each patient is drawn."""
    rng = np.random.default_rng(seed)
    resample_count = int(np.clip(_MAX_TOTAL_CELLS / sample_count, _MIN_RESAMPLES, _MAX_RESAMPLES))
    batch_size = max(1, _MAX_BATCH_CELLS // sample_count)
    for start in range(0, resample_count, batch_size):
        row_count = min(batch_size, resample_count - start)
        flat_indices = rng.integers(patient_count, size=(row_count, patient_count))
        flat_indices += patient_count * np.arange(row_count)[:, None]
        counts = np.bincount(flat_indices.ravel(), minlength=flat_indices.size)
        yield counts.reshape(flat_indices.shape).astype(float)
