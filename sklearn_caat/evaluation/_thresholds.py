"""The threshold table: sensitivity, specificity, predictive values and alert rates."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._metrics import Ratio
from sklearn_caat.evaluation._intervals import (
    COLUMN_SUFFIXES,
    LIMIT_COLUMNS,
    MIN_PATIENTS_FOR_VARIANCE,
    estimate_proportions,
    estimate_ratios,
)
from sklearn_caat.evaluation._prediction_sets import BinaryPredictions, PredictionSet

_DEFAULT_SENSITIVITIES = [0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.3, 0.1]
_SAMPLE_RATES = ["sensitivity", "specificity", "ppv", "npv", "alerts_per_100"]
_PATIENT_RATES = ["alerts_per_patient", "patients_alerted", "patient_sensitivity"]


@dataclass
class _AlertCounts:
    """Weighted ``(patients, thresholds)`` counts of samples on either side of each threshold."""

    below: NDArray[np.float64]
    alerted: NDArray[np.float64]

    @property
    def total(self) -> NDArray[np.float64]:
        return self.below + self.alerted


@np.errstate(all="ignore")  # an undefined rate is NaN
def make_threshold_table(
    predictions: PredictionSet, thresholds: list[float], seed: int | None
) -> pd.DataFrame:
    """Return a row per threshold. If none is given, they span a range of sensitivities."""
    if not isinstance(predictions, BinaryPredictions) or predictions.is_too_small:
        return pd.DataFrame(columns=_SAMPLE_RATES + _PATIENT_RATES).rename_axis("threshold")
    sorted_thresholds = np.unique(thresholds or _select_default_thresholds(predictions))
    columns: dict[str, pd.Series] = {}
    for name, ratio in _compute_rate_ratios(predictions, sorted_thresholds).items():
        if name == "alerts_per_patient":  # a mean count, not a proportion
            table = estimate_ratios(ratio.numerators, ratio.denominators, seed).clip(lower=0)
            alerted_counts = np.count_nonzero(ratio.numerators, axis=0)
            table.loc[alerted_counts < MIN_PATIENTS_FOR_VARIANCE, LIMIT_COLUMNS] = np.nan
        else:
            table = estimate_proportions(ratio.numerators, ratio.denominators)
        if name == "alerts_per_100":
            table *= 100
        columns |= {f"{name}{suffix}": table[column] for column, suffix in COLUMN_SUFFIXES.items()}
    return pd.DataFrame(columns).set_axis(pd.Index(sorted_thresholds, name="threshold"))


def _select_default_thresholds(predictions: BinaryPredictions) -> list[float]:
    case_risks = predictions.predicted[predictions.observed]
    quantiles = np.quantile(case_risks, 1 - np.array(_DEFAULT_SENSITIVITIES))
    return [float(f"{quantile:.2g}") for quantile in quantiles]


def _compute_rate_ratios(
    predictions: BinaryPredictions, thresholds: NDArray[np.float64]
) -> dict[str, Ratio]:
    """Return each rate's ``(patients, thresholds)`` numerators and denominators."""
    # In float32, so that a risk that was stored in float32 still equals its threshold.
    risks = predictions.predicted.astype(np.float32)
    bin_indices = thresholds.astype(np.float32).searchsorted(risks, side="right")

    def count_alerts(sample_weights: NDArray) -> _AlertCounts:
        sums = predictions.sum_by_patient_and_bin(sample_weights, bin_indices, len(thresholds) + 1)
        cumulative = sums.cumsum(axis=1)
        below = cumulative[:, :-1]
        return _AlertCounts(below=below, alerted=cumulative[:, -1:] - below)

    is_case = predictions.observed
    weights = predictions.censoring_weights
    all_mask = np.ones(predictions.sample_count, dtype=bool)
    cases = count_alerts(is_case * weights)
    controls = count_alerts(~is_case * weights)
    samples = count_alerts(all_mask)
    ratios = {
        "sensitivity": Ratio(cases.alerted, cases.total),
        "specificity": Ratio(controls.below, controls.total),
        "ppv": Ratio(cases.alerted, cases.alerted + controls.alerted),
        "npv": Ratio(controls.below, cases.below + controls.below),
        "alerts_per_100": Ratio(samples.alerted, samples.total),
    }
    if predictions.sample_count > predictions.patient_count:
        # A patient has an alert if, and only if, the sample with the highest risk has one.
        patients = count_alerts(_mark_highest_risk_per_patient(predictions, all_mask))
        case_patients = count_alerts(_mark_highest_risk_per_patient(predictions, is_case) * weights)
        ratios["alerts_per_patient"] = Ratio(samples.alerted, patients.total)
        ratios["patients_alerted"] = Ratio(patients.alerted, patients.total)
        ratios["patient_sensitivity"] = Ratio(case_patients.alerted, case_patients.total)
    return ratios


def _mark_highest_risk_per_patient(
    predictions: BinaryPredictions, candidate_mask: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    risks = pd.Series(predictions.predicted)[candidate_mask]
    highest_indices = risks.groupby(predictions.patient_indices[candidate_mask]).idxmax()
    return np.isin(np.arange(predictions.sample_count), highest_indices)
