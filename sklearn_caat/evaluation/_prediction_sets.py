"""Predictions paired with the observed outcome, with a class for each type of outcome."""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import override

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._metrics import (
    MetricArrays,
    compute_binary_metrics,
    compute_concordance,
    compute_regression_ratios,
)
from sklearn_caat.evaluation._intervals import (
    LIMIT_COLUMNS,
    estimate_by_bootstrap,
    estimate_ratios,
    is_heavy_tailed,
)
from sklearn_caat.evaluation._ipcw import compute_ipcw
from sklearn_caat.evaluation._slopes import SlopeSolver, make_cox_solver, make_logistic_solver

MIN_PATIENTS = 20
MIN_PATIENTS_PER_OUTCOME = 5
_TOO_FEW_PATIENTS = "Too few patients for estimation"
# The patients that an interval needs, as multiples of the squared kurtosis. Set by simulation.
_TAIL_FACTOR_FOR_MEANS = 4
_TAIL_FACTOR_FOR_SQUARES = 10


class PredictionSet(ABC):
    """The samples on which one outcome is evaluated. ``groups`` holds each sample's patient."""

    def __init__(self, groups: NDArray) -> None:
        self.patient_indices: NDArray[np.integer] = pd.factorize(groups)[0]
        self.patient_count = int(self.patient_indices.max()) + 1
        self.sample_count = len(groups)

    @abstractmethod
    def select_samples(self, indices: NDArray[np.integer]) -> "PredictionSet":
        """Return the predictions of a subgroup."""

    @abstractmethod
    def _estimate_metrics(self, seed: int | None, with_slope: bool) -> pd.DataFrame:
        """Return a row per metric, whatever the sample size."""

    def _get_outcome_masks(self) -> dict[str, NDArray[np.bool_]]:
        """Return masks of the samples "with" and "without" the outcome, if metrics need them."""
        return {}

    @np.errstate(all="ignore")  # an undefined metric is NaN
    def estimate_metrics(self, seed: int | None, with_slope: bool = True) -> pd.DataFrame:
        """Return each metric with its confidence interval, or NaN if patients are too few."""
        table = self._estimate_metrics(seed, with_slope).rename_axis("metric")
        return table * np.nan if self.is_too_small else table

    def count_patients_and_samples(self) -> dict[str, int]:
        """Count patients and samples, overall and with the outcome."""
        counts = {"patients": self.patient_count, "samples": self.sample_count}
        is_case = self._get_outcome_masks().get("with")
        if is_case is not None:
            counts["patients_with_outcome"] = len(pd.unique(self.patient_indices[is_case]))
            counts["samples_with_outcome"] = int(is_case.sum())
        return counts

    @property
    def is_too_small(self) -> bool:
        return bool(self.describe_small_sample())

    def describe_small_sample(self) -> str:
        """Return the minimum sample size that is not met, as a sentence, or an empty string."""
        if self.patient_count < MIN_PATIENTS:
            return f"{_TOO_FEW_PATIENTS}: fewer than {MIN_PATIENTS}"
        scope = " at the horizon" if isinstance(self, HorizonPredictions) else ""
        for preposition, sample_mask in self._get_outcome_masks().items():
            patient_count = np.count_nonzero(np.bincount(self.patient_indices, sample_mask))
            if patient_count < MIN_PATIENTS_PER_OUTCOME:
                reason = f"fewer than {MIN_PATIENTS_PER_OUTCOME} {preposition} the outcome"
                return f"{_TOO_FEW_PATIENTS}{scope}: {reason}"
        return ""

    def sum_by_patient_and_bin(
        self, values: NDArray, bin_indices: NDArray[np.integer], bin_count: int
    ) -> NDArray:
        """Return the ``(patients, bins)`` totals of ``values``."""
        flat_indices = self.patient_indices * bin_count + bin_indices
        totals = np.bincount(flat_indices, values, minlength=self.patient_count * bin_count)
        return totals.reshape(-1, bin_count)


class RegressionPredictions(PredictionSet):
    """Predictions of a continuous outcome."""

    def __init__(
        self, groups: NDArray, observed: NDArray[np.float64], predicted: NDArray[np.float64]
    ) -> None:
        super().__init__(groups)
        self.observed = observed
        self.predicted = predicted

    @override
    def select_samples(self, indices: NDArray[np.integer]) -> "RegressionPredictions":
        groups = self.patient_indices[indices]
        return RegressionPredictions(groups, self.observed[indices], self.predicted[indices])

    @override
    def _estimate_metrics(self, seed: int | None, with_slope: bool) -> pd.DataFrame:
        ratios = compute_regression_ratios(self.observed, self.predicted)
        numerators = pd.DataFrame()
        denominators = pd.DataFrame()
        for name, ratio in ratios.items():
            numerators[name] = np.bincount(self.patient_indices, ratio.numerators)
            denominators[name] = np.bincount(self.patient_indices, ratio.denominators)
        table = estimate_ratios(numerators.to_numpy(), denominators.to_numpy(), seed)
        table = table.set_axis(list(ratios)).replace([np.inf, -np.inf], np.nan)

        squared_errors = numerators["rmse"]
        tail_checks = [
            (list(ratios), squared_errors, _TAIL_FACTOR_FOR_MEANS),
            (["calibration_slope"], denominators["calibration_slope"], _TAIL_FACTOR_FOR_MEANS),
            (["r2", "rmse"], squared_errors, _TAIL_FACTOR_FOR_SQUARES),
            (["r2"], denominators["r2"], _TAIL_FACTOR_FOR_SQUARES),
        ]
        for names, squares, tail_factor in tail_checks:
            if is_heavy_tailed(squares.to_numpy(), tail_factor):
                table.loc[names, LIMIT_COLUMNS] = np.nan

        # R² and RMSE are monotonic functions of their ratios, so the limits transform too.
        table.loc[["r2", "mae", "rmse"]] = table.loc[["r2", "mae", "rmse"]].clip(lower=0)
        table.loc["r2"] = 1 - table.loc["r2", ["estimate", "high", "low"]].to_numpy()
        table.loc["rmse"] = np.sqrt(table.loc["rmse"])
        return table if with_slope else table.drop("calibration_slope")


class _ReweightedPredictionSet(PredictionSet):
    """A set whose metrics are recomputed with the sample weights of each bootstrap resample."""

    @abstractmethod
    def compute_metrics(self, weights: NDArray[np.float64], with_slope: bool) -> MetricArrays:
        """Compute each metric for each row of the ``(resamples, samples)`` array ``weights``."""

    @override
    def _estimate_metrics(self, seed: int | None, with_slope: bool) -> pd.DataFrame:
        # Kish's effective number of patients, which is lower if a few have most of the samples.
        effective_sample_sizes = []
        for sample_mask in self._get_outcome_masks().values():
            counts = np.bincount(self.patient_indices, sample_mask)
            effective_sample_sizes.append(counts.sum() ** 2 / max(float(counts @ counts), 1))
        compute_metrics = partial(self.compute_metrics, with_slope=with_slope)
        return estimate_by_bootstrap(
            compute_metrics, self.patient_indices, seed, min(effective_sample_sizes)
        )


class BinaryPredictions(_ReweightedPredictionSet):
    """Predicted probabilities of a binary outcome."""

    def __init__(
        self, groups: NDArray, observed: NDArray[np.bool_], predicted: NDArray[np.float64]
    ) -> None:
        super().__init__(groups)
        self.observed = observed
        self.predicted = predicted
        self.censoring_weights = np.ones(len(observed))

    @override
    def select_samples(self, indices: NDArray[np.integer]) -> "BinaryPredictions":
        groups = self.patient_indices[indices]
        return BinaryPredictions(groups, self.observed[indices], self.predicted[indices])

    @override
    def compute_metrics(self, weights: NDArray[np.float64], with_slope: bool) -> MetricArrays:
        metrics = compute_binary_metrics(self.observed, self.predicted, weights)
        if with_slope:
            metrics["calibration_slope"] = self._slope_solver(weights)
        return metrics

    @cached_property
    def _slope_solver(self) -> SlopeSolver:
        return make_logistic_solver(self.observed, self.predicted)

    @override
    def _get_outcome_masks(self) -> dict[str, NDArray[np.bool_]]:
        return {"with": self.observed, "without": ~self.observed & (self.censoring_weights > 0)}


class SurvivalPredictions(_ReweightedPredictionSet):
    """Risk scores, higher for an earlier event, for a right-censored time.

    ``has_slope`` is false if the score is known not to be a log hazard ratio.
    """

    def __init__(
        self,
        groups: NDArray,
        event: NDArray[np.bool_],
        duration: NDArray[np.float64],
        risk_score: NDArray[np.float64],
        has_slope: bool = True,
    ) -> None:
        super().__init__(groups)
        self.event = event
        self.duration = duration
        self.risk_score = risk_score
        self.has_slope = has_slope

    @override
    def select_samples(self, indices: NDArray[np.integer]) -> "SurvivalPredictions":
        return SurvivalPredictions(
            self.patient_indices[indices],
            self.event[indices],
            self.duration[indices],
            self.risk_score[indices],
            self.has_slope,
        )

    @override
    def compute_metrics(self, weights: NDArray[np.float64], with_slope: bool) -> MetricArrays:
        concordance = compute_concordance(self.event, self.duration, self.risk_score, weights)
        metrics = {"concordance": concordance}
        if with_slope and self.has_slope:
            metrics["calibration_slope"] = self.slope_solver(weights)
        return metrics

    @cached_property
    def slope_solver(self) -> SlopeSolver:
        return make_cox_solver(self.event, self.duration, self.risk_score)

    @override
    def _get_outcome_masks(self) -> dict[str, NDArray[np.bool_]]:
        return {"with": self.event}


class HorizonPredictions(BinaryPredictions):
    """Predicted probabilities of an event by ``horizon``, evaluated with IPCW.

    Concordance and the calibration slope are those of ``survival``, which uses all follow-up.
    """

    def __init__(
        self, survival: SurvivalPredictions, predicted: NDArray[np.float64], horizon: float
    ) -> None:
        is_case = survival.event & (survival.duration <= horizon)
        super().__init__(survival.patient_indices, is_case, predicted)
        self.survival = survival
        self.horizon = horizon
        self.censoring_weights = compute_ipcw(
            survival.event, survival.duration, horizon, predicted, self.patient_indices
        )

    @override
    def select_samples(self, indices: NDArray[np.integer]) -> "HorizonPredictions":
        """Return the predictions of a subgroup, whose censoring distribution is estimated anew."""
        survival = self.survival.select_samples(indices)
        return HorizonPredictions(survival, self.predicted[indices], self.horizon)

    @override
    def compute_metrics(self, weights: NDArray[np.float64], with_slope: bool) -> MetricArrays:
        metrics = self.survival.compute_metrics(weights, with_slope=False)
        metrics |= compute_binary_metrics(
            self.observed, self.predicted, weights, self.censoring_weights
        )
        if with_slope:
            metrics["calibration_slope"] = self.survival.slope_solver(weights)
        return metrics

    @override
    def estimate_metrics(self, seed: int | None, with_slope: bool = True) -> pd.DataFrame:
        table = super().estimate_metrics(seed, with_slope)
        if self.is_too_small:  # the metrics that need no horizon may still be estimable
            return self.survival.estimate_metrics(seed, with_slope).reindex(table.index)
        return table
