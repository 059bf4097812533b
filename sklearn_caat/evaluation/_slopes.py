"""Calibration slopes by maximum likelihood, for many bootstrap resamples at once.

A solver maps ``(resamples, samples)`` weights to slopes. A slope is NaN where the likelihood has no
maximum, as when the predictions are constant or separate the outcomes completely.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from sklearn_caat._metrics import compute_prefix_sums

_MAX_ITERATIONS = 100
_MAX_PROBABILITY_ERROR = 1e-7  # clips 0 and 1, whose log odds are infinite
_STEP_TOLERANCE = 1e-3  # the last step is applied, which leaves an error near its square
_LOSS_TOLERANCE = 1e-10  # relative; a smaller increase is rounding error
_MIN_INFORMATION = 1e-8  # for a standardised predictor; less means a flat likelihood


class _NewtonStep(NamedTuple):
    loss: NDArray[np.float64]  # (resamples,): the negative log-likelihood
    step: NDArray[np.float64]  # (resamples, parameters), with the slope last
    information: NDArray[np.float64]  # (resamples,): Fisher information of the slope


type SlopeSolver = Callable[[NDArray[np.float64]], NDArray[np.float64]]
type _StepFunction = Callable[[NDArray[np.float64], NDArray[np.float64]], _NewtonStep]


def make_logistic_solver(is_case: NDArray[np.bool_], risk: NDArray[np.float64]) -> SlopeSolver:
    """Regress the outcome on the predicted log odds."""
    log_odds = special.logit(risk.clip(_MAX_PROBABILITY_ERROR, 1 - _MAX_PROBABILITY_ERROR))
    if np.ptp(log_odds) == 0:
        return _make_undefined_slopes
    predictor = (log_odds - log_odds.mean()) / log_odds.std()
    design = np.stack([np.ones_like(predictor), predictor])

    def compute_step(parameters: NDArray[np.float64], weights: NDArray[np.float64]) -> _NewtonStep:
        linear_predictor = parameters @ design
        softplus = np.maximum(linear_predictor, 0) + np.log1p(np.exp(-np.abs(linear_predictor)))
        loss = np.einsum("rs,rs->r", weights, softplus - is_case * linear_predictor)
        probability = np.exp(linear_predictor - softplus)
        residual = weights * (probability - is_case)
        variance = weights * probability * (1 - probability)
        center = variance @ predictor / variance.sum(axis=1)
        information = variance @ predictor**2 - variance @ predictor * center
        slope_step = (residual @ predictor - residual.sum(axis=1) * center) / information
        intercept_step = residual.sum(axis=1) / variance.sum(axis=1) - slope_step * center
        return _NewtonStep(loss, np.column_stack([intercept_step, slope_step]), information)

    intercept_only = np.array([[special.logit(is_case.mean()), 0.0]])
    return _make_solver(compute_step, intercept_only, len(predictor), log_odds.std())


def make_cox_solver(
    event: NDArray[np.bool_], duration: NDArray[np.float64], log_hazard_ratio: NDArray[np.float64]
) -> SlopeSolver:
    """Regress the hazard on the predicted log hazard ratio, with Efron's method for ties."""
    if np.ptp(log_hazard_ratio) == 0 or not event.any():
        return _make_undefined_slopes
    # Latest first, and events after tied censorings: each risk set is a prefix.
    order = np.lexsort((event, -duration))
    predictor = (log_hazard_ratio[order] - log_hazard_ratio.mean()) / log_hazard_ratio.std()
    event_indices = np.flatnonzero(event[order])
    event_times = -duration[order][event_indices]
    tie_start = event_times.searchsorted(event_times, "left")
    tie_stop = event_times.searchsorted(event_times, "right")
    risk_set_start = event_indices[tie_start]
    risk_set_stop = event_indices[tie_stop - 1] + 1
    has_ties = (tie_stop - tie_start > 1).any()

    def compute_step(parameters: NDArray[np.float64], weights: NDArray[np.float64]) -> _NewtonStep:
        event_weights = weights.take(event_indices, axis=1)
        if has_ties:
            # Efron: the k-th of d tied events removes k / d of the tied hazard from its risk set.
            cumulative = compute_prefix_sums(event_weights)
            before_ties = cumulative.take(tie_start, axis=1)
            tie_weights = cumulative.take(tie_stop, axis=1) - before_ties
            removed_fraction = (cumulative[:, :-1] - before_ties) / np.maximum(tie_weights, 1)

        def sum_risk_sets(values: NDArray[np.float64]) -> NDArray[np.float64]:
            sums = compute_prefix_sums(values)
            totals = sums.take(risk_set_stop, axis=1)
            if has_ties:
                totals -= removed_fraction * (totals - sums.take(risk_set_start, axis=1))
            return totals

        linear_predictor = parameters * predictor
        linear_predictor -= linear_predictor.max(axis=1, keepdims=True)
        hazard = weights * np.exp(linear_predictor)
        total = np.where(event_weights > 0, sum_risk_sets(hazard), 1)
        center = sum_risk_sets(hazard * predictor) / total
        variance = sum_risk_sets(hazard * predictor**2) / total - center**2
        loss = np.einsum(
            "rs,rs->r", event_weights, np.log(total) - linear_predictor.take(event_indices, axis=1)
        )
        gradient = np.einsum("rs,rs->r", event_weights, center - predictor[event_indices])
        information = np.einsum("rs,rs->r", event_weights, variance)
        return _NewtonStep(loss, (gradient / information)[:, None], information)

    solve = _make_solver(compute_step, np.zeros((1, 1)), len(predictor), log_hazard_ratio.std())
    return lambda weights: solve(weights.take(order, axis=1))


def _make_undefined_slopes(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.full(len(weights), np.nan)


def _make_solver(
    compute_step: _StepFunction, start: NDArray[np.float64], sample_count: int, scale: float
) -> SlopeSolver:
    """Start every resample from the unweighted fit, which saves most iterations."""
    unweighted = _minimize_loss(compute_step, start, np.ones((1, sample_count)))
    if np.isnan(unweighted).any():  # if the samples are separated, so is each resample
        return _make_undefined_slopes
    return lambda weights: _minimize_loss(compute_step, unweighted, weights)[:, -1] / scale


@np.errstate(all="ignore")  # a step that overflows is halved
def _minimize_loss(
    compute_step: _StepFunction, start: NDArray[np.float64], weights: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Run Newton's method, halving each step that increases the loss or ends where it is flat."""
    solution = np.full((len(weights), start.shape[1]), np.nan)
    parameters = np.repeat(start, len(weights), axis=0)
    step = np.zeros_like(parameters)
    loss = np.full(len(weights), np.inf)
    active_indices = np.arange(len(weights))
    for _ in range(_MAX_ITERATIONS):
        candidate = parameters[active_indices] - step[active_indices]
        result = compute_step(candidate, weights[active_indices])
        is_improved = np.isfinite(result.loss) & (
            result.loss <= loss[active_indices] * (1 + _LOSS_TOLERANCE)
        )
        is_improved &= result.information > _MIN_INFORMATION
        step[active_indices[~is_improved]] /= 2
        parameters[active_indices[is_improved]] = candidate[is_improved]
        step[active_indices[is_improved]] = result.step[is_improved]
        loss[active_indices[is_improved]] = result.loss[is_improved]

        is_converged = is_improved & (np.abs(result.step).max(axis=1) < _STEP_TOLERANCE)
        solution[active_indices[is_converged]] = (candidate - result.step)[is_converged]
        active_indices = active_indices[~is_converged]
        if not len(active_indices):
            break
    return solution
