"""Measure by simulation how often the 95% intervals of `report` contain the true value.

    python benchmarks/interval_coverage.py [--repeats 400] [SCENARIO ...]

The true values are those of 200,000 uncensored patients, or for a regression of two million. For
each metric, the table has the percentage of repeats that report an interval, the percentage of
those intervals that cover, and the percentage of all repeats that report one that does not.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from sklearn_caat.evaluation._calibration import make_calibration_table
from sklearn_caat.evaluation._ipcw import assign_quantile_bins
from sklearn_caat.evaluation._prediction_sets import (
    BinaryPredictions,
    HorizonPredictions,
    RegressionPredictions,
    SurvivalPredictions,
)
from sklearn_caat.evaluation._thresholds import make_threshold_table

HORIZON = 0.7
POPULATION_SIZE = 200_000
REGRESSION_POPULATION_SIZE = 2_000_000


class SimulatedHorizonPredictions(HorizonPredictions):
    """Also holds the uncensored event times, from which the true values are computed."""

    def __init__(self, survival, predicted, event_time):
        super().__init__(survival, predicted, HORIZON)
        self.event_time = event_time

    def remove_censoring(self):
        event = np.ones(self.sample_count, dtype=bool)
        risk_score = self.survival.risk_score
        survival = SurvivalPredictions(self.patient_indices, event, self.event_time, risk_score)
        return HorizonPredictions(survival, self.predicted, HORIZON)


def draw_patient_indices(rng, patient_count, mean_samples):
    """Return each sample's patient. The number of samples per patient is geometric."""
    return np.arange(patient_count).repeat(rng.geometric(1 / mean_samples, patient_count))


def simulate_binary(rng, patient_count, intercept, std=1.2, mean_samples=1):
    """The samples of a patient share a random intercept, and the noise in their labels."""
    groups = draw_patient_indices(rng, patient_count, mean_samples)
    log_odds = rng.normal(intercept, std, patient_count)[groups]
    log_odds += rng.normal(0, 0.4, len(groups))
    is_case = log_odds > rng.logistic(size=patient_count)[groups]
    return BinaryPredictions(groups, is_case, special.expit(log_odds))


def simulate_regression(rng, patient_count, sigma=0.0, mean_samples=1):
    """The outcome is normal or, with ``sigma``, log-normal like a cost."""
    groups = draw_patient_indices(rng, patient_count, mean_samples)

    def draw_clustered_normal():
        return 0.8 * rng.normal(size=patient_count)[groups] + 0.6 * rng.normal(size=len(groups))

    signal = draw_clustered_normal()
    noise = draw_clustered_normal()
    observed = np.exp(signal / 2 + sigma * noise) if sigma else signal + noise
    predicted = np.exp(signal / 2 + sigma**2 / 2) if sigma else signal
    return RegressionPredictions(groups, observed, predicted)


def simulate_survival(rng, patient_count, dependence=0.0, mean_samples=1):
    """With ``dependence``, patients at higher risk are censored earlier."""
    groups = draw_patient_indices(rng, patient_count, mean_samples)
    score = rng.normal(size=patient_count)[groups] + rng.normal(0, 0.3, len(groups))
    event_time = rng.exponential(size=patient_count)[groups] / np.exp(score)
    censoring_time = rng.exponential(2, patient_count)[groups] / np.exp(dependence * score)
    duration = np.minimum(event_time, censoring_time)
    survival = SurvivalPredictions(groups, event_time <= censoring_time, duration, score)
    return SimulatedHorizonPredictions(survival, -np.expm1(-HORIZON * np.exp(score)), event_time)


# The number of patients, and the simulator.
SCENARIOS = {
    "binary-40": (40, partial(simulate_binary, intercept=-1)),
    "binary-200": (200, partial(simulate_binary, intercept=-1)),
    "binary-rare": (300, partial(simulate_binary, intercept=-4.2)),
    "binary-strong": (200, partial(simulate_binary, intercept=-4.2, std=2.5)),
    "binary-clustered": (100, partial(simulate_binary, intercept=-1, mean_samples=10)),
    "binary-clustered-rare": (200, partial(simulate_binary, intercept=-3.3, mean_samples=10)),
    "normal-30": (30, partial(simulate_regression)),
    "normal-200": (200, partial(simulate_regression)),
    "normal-clustered": (200, partial(simulate_regression, mean_samples=10)),
    "skewed-30": (30, partial(simulate_regression, sigma=1.3)),
    "skewed-200": (200, partial(simulate_regression, sigma=1.3)),
    "skewed-2000": (2000, partial(simulate_regression, sigma=1.3)),
    "skewed-mild": (500, partial(simulate_regression, sigma=0.4)),
    "skewed-clustered": (200, partial(simulate_regression, sigma=1.0, mean_samples=10)),
    "survival-50": (50, partial(simulate_survival)),
    "survival-200": (200, partial(simulate_survival)),
    "survival-dependent": (400, partial(simulate_survival, dependence=0.7)),
    "survival-clustered": (100, partial(simulate_survival, mean_samples=4)),
}


def compute_true_metrics(population):
    """Harrell's C depends on the censoring by definition, so only it is computed with that."""
    if isinstance(population, RegressionPredictions):
        error = population.predicted - population.observed
        metrics = {
            "r2": 1 - np.mean(error**2) / population.observed.var(),
            "mae": np.abs(error).mean(),
            "rmse": np.sqrt(np.mean(error**2)),
            "mean_error": 0.0,
            "calibration_slope": 1.0,
        }
        return pd.Series(metrics)
    weights = np.ones((1, population.sample_count))
    if isinstance(population, SimulatedHorizonPredictions):
        metrics = population.remove_censoring().compute_metrics(weights, with_slope=True)
        metrics |= population.survival.compute_metrics(weights, with_slope=False)
    else:
        metrics = population.compute_metrics(weights, with_slope=True)
    return pd.DataFrame(metrics).iloc[0]


class TrueValues:
    """The estimands, computed on a large population.

    Each method yields ``(name, true_value, low, high)`` for the intervals of one simulated study.
    """

    def __init__(self, population):
        self.metrics = compute_true_metrics(population)
        if isinstance(population, SimulatedHorizonPredictions):
            population = population.remove_censoring()
        self.thresholds = np.quantile(population.predicted, [0.5, 0.9]).tolist()
        self.rates = make_threshold_table(population, self.thresholds, seed=0)
        order = np.argsort(population.predicted)
        self.sorted_predictions = population.predicted[order]
        self.cumulative_outcomes = np.append(0, population.observed[order].cumsum())

    def iter_metric_intervals(self, predictions, seed):
        for name, row in predictions.estimate_metrics(seed).iterrows():
            yield name, self.metrics[name], row["low"], row["high"]

    def iter_decile_intervals(self, predictions, seed):
        # The estimand is the population's mean outcome between this study's bin edges.
        bin_indices = assign_quantile_bins(predictions.predicted, predictions.patient_count)
        edges = pd.Series(predictions.predicted).groupby(bin_indices).max().to_numpy()[:-1]
        population_size = len(self.sorted_predictions)
        offsets = np.r_[0, self.sorted_predictions.searchsorted(edges), population_size]
        true_means = np.diff(self.cumulative_outcomes[offsets]) / np.diff(offsets)
        calibration = make_calibration_table(predictions, seed)
        for values in zip(true_means, calibration["low"], calibration["high"], strict=True):
            yield "decile", *values

    def iter_threshold_intervals(self, predictions, seed):
        rates = make_threshold_table(predictions, self.thresholds, seed)
        rate_names = [name for name in self.rates if not name.endswith(("_low", "_high"))]
        for name in rate_names:
            columns = self.rates[name], rates[f"{name}_low"], rates[f"{name}_high"]
            for values in zip(*columns, strict=True):
                yield name, *values


def summarize_coverage(intervals):
    """Return each metric's percentages of reported, covering and non-covering intervals."""
    table = pd.DataFrame(intervals, columns=["Metric", "true", "low", "high"])
    table["Reported"] = table["low"].notna()
    table["Not covering"] = (table["true"] < table["low"]) | (table["true"] > table["high"])
    fractions = table.groupby("Metric", sort=False)[["Reported", "Not covering"]].mean()
    fractions.insert(1, "Coverage", 1 - fractions["Not covering"] / fractions["Reported"])
    return 100 * fractions


def measure_coverage(patient_count, simulate, repeat_count):
    rng = np.random.default_rng(0)
    is_regression = simulate.func is simulate_regression
    population_size = REGRESSION_POPULATION_SIZE if is_regression else POPULATION_SIZE
    true_values = TrueValues(simulate(rng, population_size))
    intervals = []
    for seed in range(repeat_count):
        predictions = simulate(rng, patient_count)
        if predictions.is_too_small:
            continue
        intervals += true_values.iter_metric_intervals(predictions, seed)
        intervals += true_values.iter_decile_intervals(predictions, seed)
        if not is_regression:
            intervals += true_values.iter_threshold_intervals(predictions, seed)
    return summarize_coverage(intervals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--repeats", type=int, default=400)
    arguments = parser.parse_args()
    for name in arguments.scenarios:
        table = measure_coverage(*SCENARIOS[name], arguments.repeats)
        print(f"{name}\n{table.to_string(float_format='{:.1f}'.format)}\n", flush=True)


if __name__ == "__main__":
    main()
