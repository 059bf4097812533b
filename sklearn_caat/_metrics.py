"""The performance metrics, as functions of labels and predictions.

`compare` needs one value per split, and takes it from scikit-learn where that has the metric. The
bootstrap needs hundreds at once, so functions with a ``weights`` parameter take an array of shape
``(resamples, samples)`` and return one value per resample.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn import metrics

from sklearn_caat._targets import parse_survival_target

type MetricArrays = dict[str, NDArray[np.float64]]  # by metric name, one value per resample


class Ratio(NamedTuple):
    """The terms of a statistic of the form ``sum(numerators) / sum(denominators)``."""

    numerators: NDArray[np.float64]
    denominators: NDArray[np.float64]


# Classification


def compute_classification_metrics(
    y: NDArray,
    predicted_labels: ArrayLike,
    class_scores: NDArray[np.float64] | None,
    classes: NDArray,
    *,
    precision_classes: dict[str, Hashable] | None,
    has_probabilities: bool,
) -> dict[str, float]:
    """Compute the classification metrics of `compare`, AUROC first. Undefined ones are NaN.

    ``class_scores`` has a column for each of ``classes``. One-vs-rest metrics are macro-averaged
    over the classes present in ``y``. If ``precision_classes`` maps result names to classes, their
    average precisions replace the macro average.
    """
    one_hot = y[:, None] == classes
    present_mask = one_hot.any(axis=0)
    aurocs = np.full(len(classes), np.nan)
    precisions = np.full(len(classes), np.nan)
    if class_scores is not None and present_mask.sum() > 1:
        for index in np.flatnonzero(present_mask):
            is_positive = one_hot[:, index]
            aurocs[index] = metrics.roc_auc_score(is_positive, class_scores[:, index])
            precisions[index] = metrics.average_precision_score(is_positive, class_scores[:, index])

    result = {"auroc": aurocs[present_mask].mean()}
    if precision_classes is None:
        result["average_precision"] = precisions[present_mask].mean()
    else:
        for name, label in precision_classes.items():
            result[name] = precisions[classes.tolist().index(label)]
    result["balanced_accuracy"] = metrics.recall_score(
        y, predicted_labels, labels=classes[present_mask], average="macro"
    )
    result["macro_f1"] = metrics.f1_score(y, predicted_labels, average="macro")
    result["brier"] = np.nan
    if has_probabilities and class_scores is not None:
        squared_error = ((class_scores - one_hot) ** 2).sum(axis=1).mean()
        # The binary Brier score counts the error of only one of the two complementary columns.
        result["brier"] = squared_error / 2 if len(classes) == 2 else squared_error
    return result


def compute_binary_metrics(
    is_case: NDArray[np.bool_],
    risk: NDArray[np.float64],
    weights: NDArray[np.float64],
    censoring_weights: NDArray[np.float64] | None = None,
) -> MetricArrays:
    """Compute AUROC, average precision, the Brier score and the observed/expected ratio.

    ``censoring_weights`` are inverse probability of censoring weights (IPCW). They apply wherever
    the outcome is needed, so not to the expected risk.
    """
    outcome_weights = weights if censoring_weights is None else weights * censoring_weights
    observed_risk = _compute_weighted_mean(is_case, outcome_weights)
    expected_risk = _compute_weighted_mean(risk, weights)
    return _compute_ranking_metrics(is_case, risk, outcome_weights) | {
        "brier": _compute_weighted_mean((risk - is_case) ** 2, outcome_weights),
        "observed_over_expected": observed_risk / expected_risk,
    }


def _compute_ranking_metrics(
    is_case: NDArray[np.bool_], risk: NDArray[np.float64], weights: NDArray[np.float64]
) -> MetricArrays:
    """Compute AUROC and average precision, with each distinct risk as a threshold."""
    thresholds, threshold_indices = np.unique(-risk, return_inverse=True)  # highest risk first

    def sum_by_threshold(sample_mask: NDArray[np.bool_]) -> NDArray[np.float64]:
        coordinates = np.arange(len(risk)), threshold_indices
        shape = len(risk), len(thresholds)
        return weights @ sparse.csr_array((sample_mask.astype(float), coordinates), shape=shape)

    cases = sum_by_threshold(is_case)  # (resamples, thresholds)
    controls = sum_by_threshold(~is_case)
    true_positives = cases.cumsum(axis=1)
    false_positives = controls.cumsum(axis=1)
    case_total = true_positives[:, -1]
    control_total = false_positives[:, -1]
    precision = np.nan_to_num(true_positives / (true_positives + false_positives))
    concordant_pairs = (controls * (true_positives - cases / 2)).sum(axis=1)  # a tie counts 1/2
    return {
        "auroc": concordant_pairs / (case_total * control_total),
        "average_precision": (cases * precision).sum(axis=1) / case_total,
    }


def _compute_weighted_mean(values: NDArray, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    return weights @ values / weights.sum(axis=1)


# Regression


def compute_regression_metrics(y: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Compute the regression metrics of `compare`, R² first."""
    return {
        "r2": metrics.r2_score(y, predicted),
        "mae": metrics.mean_absolute_error(y, predicted),
        "rmse": metrics.root_mean_squared_error(y, predicted),
    }


def compute_regression_ratios(
    observed: NDArray[np.float64], predicted: NDArray[np.float64]
) -> dict[str, Ratio]:
    """Express each regression metric as a ratio of totals, for the bootstrap-t interval.

    The ratio of ``r2`` is 1 - R², and that of ``rmse`` is the mean squared error.
    """
    error = predicted - observed
    centered_observed = _subtract_mean(observed)
    centered_predicted = _subtract_mean(predicted)
    ones = np.ones(len(error))
    return {
        "r2": Ratio(error**2, centered_observed**2),
        "mae": Ratio(np.abs(error), ones),
        "rmse": Ratio(error**2, ones),
        "mean_error": Ratio(error, ones),
        "calibration_slope": Ratio(centered_predicted * centered_observed, centered_predicted**2),
    }


def _subtract_mean(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Center ``values``. The first shift makes a constant exactly zero, without rounding error."""
    shifted = values - values[0]
    return shifted - shifted.mean()


# Right-censored times


def score_concordance(y: object, risk: NDArray, sample_weight: ArrayLike | None = None) -> float:
    """Compute Harrell's C for a survival target. A weight of ``k`` counts as ``k`` copies."""
    event, duration = parse_survival_target(y)
    weights = np.ones(len(event)) if sample_weight is None else np.asarray(sample_weight, float)
    if weights.shape != event.shape or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"sample_weight must hold {len(event)} finite, non-negative numbers.")
    is_labeled = ~np.isnan(duration)
    with np.errstate(invalid="ignore"):
        [concordance] = compute_concordance(
            event[is_labeled], duration[is_labeled], risk[is_labeled], weights[None, is_labeled]
        )
    if np.isnan(concordance):
        raise ValueError(
            "No event in y precedes another sample's time, so no pair is comparable and "
            "concordance is undefined. Score more patients."
        )
    return float(concordance)


def compute_concordance(
    event: NDArray[np.bool_], duration: NDArray, risk: NDArray, weights: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Compute Harrell's C in O(n log² n). A censoring tied with an event counts as later."""
    # Latest first, so that the samples comparable with an event are a prefix of the order.
    order = np.lexsort((event, -duration))
    event = event[order]
    weights = weights[:, order]
    sample_count = len(order)
    _, ranks = np.unique(risk[order], return_inverse=True)
    event_indices = np.flatnonzero(event)
    event_ranks = ranks[event_indices]
    event_times = -duration[order][event_indices]
    prefix_lengths = event_indices[event_times.searchsorted(event_times)]  # excludes tied events

    # As in a Fenwick tree, a prefix is the union of one block for each set bit of its length.
    concordant = np.zeros((len(weights), len(event_indices)))
    for bit in range(sample_count.bit_length()):
        keys = (np.arange(sample_count) >> bit) * sample_count + ranks  # by block, then by rank
        key_order = np.argsort(keys)
        sorted_keys = keys[key_order]
        cumulative = compute_prefix_sums(weights[:, key_order])
        has_bit = (prefix_lengths >> bit) % 2 == 1
        block_indices = (prefix_lengths[has_bit] >> bit) - 1
        event_keys = block_indices * sample_count + event_ranks[has_bit]
        without_ties = cumulative[:, sorted_keys.searchsorted(event_keys)]
        with_ties = cumulative[:, sorted_keys.searchsorted(event_keys + 1)]
        earlier_blocks = cumulative[:, block_indices << bit]
        concordant[:, has_bit] += (without_ties + with_ties) / 2 - earlier_blocks
    comparable = compute_prefix_sums(weights)[:, prefix_lengths]
    event_weights = weights[:, event]
    return (event_weights * concordant).sum(axis=1) / (event_weights * comparable).sum(axis=1)


def compute_prefix_sums(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return ``sums`` such that ``sums[:, i]`` is the total of ``values[:, :i]``."""
    sums = np.zeros((len(values), values.shape[1] + 1))
    np.cumsum(values, axis=1, out=sums[:, 1:])
    return sums


def make_cox_labels(event: NDArray[np.bool_], duration: NDArray) -> NDArray[np.integer]:
    """Return the labels of `CoxLoss`. Ranks separate durations that would tie in float32."""
    _, duration_ranks = np.unique(duration, return_inverse=True)
    return np.column_stack([event, duration_ranks])
