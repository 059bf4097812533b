"""The calibration table: mean predicted and observed outcome in deciles of the prediction."""

import numpy as np
import pandas as pd

from sklearn_caat.evaluation._intervals import (
    LIMIT_COLUMNS,
    estimate_proportions,
    estimate_ratios,
    find_skewed_bins,
)
from sklearn_caat.evaluation._ipcw import assign_quantile_bins, compute_stratified_ipcw
from sklearn_caat.evaluation._prediction_sets import (
    BinaryPredictions,
    HorizonPredictions,
    PredictionSet,
    RegressionPredictions,
)


@np.errstate(all="ignore")  # an undefined mean is NaN
def make_calibration_table(predictions: PredictionSet, seed: int | None) -> pd.DataFrame:
    """Return a row per quantile bin. It is empty for risk scores and for too few patients."""
    if (
        not isinstance(predictions, BinaryPredictions | RegressionPredictions)
        or predictions.is_too_small
    ):
        columns = ["patients", "samples", "predicted", "observed", *LIMIT_COLUMNS]
        return pd.DataFrame(columns=columns).rename_axis("band")

    bin_indices = assign_quantile_bins(predictions.predicted, predictions.patient_count)
    bin_sizes = np.bincount(bin_indices)
    bin_count = len(bin_sizes)
    weights = np.ones(predictions.sample_count)
    if isinstance(predictions, HorizonPredictions):
        survival = predictions.survival
        weights = compute_stratified_ipcw(
            survival.event, survival.duration, predictions.horizon, bin_indices
        )
    weighted_outcomes = weights * predictions.observed
    outcome_sums = predictions.sum_by_patient_and_bin(weighted_outcomes, bin_indices, bin_count)
    weight_sums = predictions.sum_by_patient_and_bin(weights, bin_indices, bin_count)

    if isinstance(predictions, BinaryPredictions):
        table = estimate_proportions(outcome_sums, weight_sums)
    else:
        table = estimate_ratios(outcome_sums, weight_sums, seed)
        is_in_bin = weight_sums > 0
        residuals = (outcome_sums - table["estimate"].to_numpy() * weight_sums)[is_in_bin]
        table.loc[find_skewed_bins(residuals, is_in_bin.sum(axis=0)), LIMIT_COLUMNS] = np.nan

    patient_counts = pd.Series(predictions.patient_indices).groupby(bin_indices).nunique()
    table = table.rename(columns={"estimate": "observed"})
    table.insert(0, "patients", patient_counts)
    table.insert(1, "samples", bin_sizes)
    table.insert(2, "predicted", np.bincount(bin_indices, predictions.predicted) / bin_sizes)
    return table.set_axis(pd.RangeIndex(1, bin_count + 1, name="band"))
