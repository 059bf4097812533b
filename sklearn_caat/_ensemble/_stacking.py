"""The base learners' outputs are combined with weights that are fitted out of fold."""

import math

import torch
from torch import Tensor

from sklearn_caat._ensemble._folds import compute_out_of_fold_loss
from sklearn_caat._ensemble._solver import minimize_objective
from sklearn_caat._networks import Loss

# The strengths of the priors that draw the weights to equal fractions, and their sum to 1.
_EQUAL_WEIGHT_PRIOR = 30.0
_UNIT_SUM_PRIOR = 2.0


def fit_stacking_weights(
    outputs: Tensor, loss: Loss, fold_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """From out-of-fold ``(learners, outputs, samples)``, fit positive weights and intercepts.

    The weights' sum is free and the intercepts have no penalty, so this calibrates the ensemble.
    """
    fold_weights = fold_weights.double()
    outputs = outputs.double()
    equal_weight = 1 / len(outputs)
    output_means = outputs @ (fold_weights[-1] / fold_weights[-1].sum())
    centred_outputs = outputs - output_means[..., None]
    initial_intercepts = loss.fit_intercepts(fold_weights[-1:])[0]
    intercept_scale = loss.compute_intercept_curvature(fold_weights[-1:])[0].rsqrt()
    weight_scale = intercept_scale.min().clamp(max=1)
    weight_step = outputs.new_zeros(len(outputs), requires_grad=True)
    intercept_step = torch.zeros_like(initial_intercepts, requires_grad=True)

    def compute_parameters() -> tuple[Tensor, Tensor]:
        learner_weights = torch.exp(math.log(equal_weight) + weight_scale * weight_step)
        return learner_weights, initial_intercepts + intercept_scale * intercept_step

    def compute_objective() -> Tensor:
        learner_weights, intercepts = compute_parameters()
        stacked = torch.tensordot(learner_weights, centred_outputs, dims=1) + intercepts
        weight_sum = learner_weights.sum()
        prior = _EQUAL_WEIGHT_PRIOR * (learner_weights / weight_sum - equal_weight).square().sum()
        prior += _UNIT_SUM_PRIOR * (weight_sum - 1).square()
        return _compute_stacked_loss(stacked, loss, fold_weights) + prior

    minimize_objective([weight_step, intercept_step], compute_objective)
    with torch.no_grad():
        learner_weights, intercepts = compute_parameters()
        offsets = intercepts[:, 0] - learner_weights @ output_means
    return learner_weights.float(), offsets.float()


def fit_offsets(outputs: Tensor, loss: Loss) -> Tensor:
    """Return the constants that make ``(outputs, samples)`` match the labels' mean."""
    weights = outputs.new_ones(1, outputs.shape[1], dtype=torch.float64)
    scale = loss.compute_intercept_curvature(weights).rsqrt()
    initial_offsets = loss.fit_intercepts(weights) - outputs.mean(dim=1, keepdim=True)
    step = torch.zeros_like(initial_offsets, requires_grad=True)
    minimize_objective(
        [step], lambda: loss.compute_total(outputs + initial_offsets + scale * step, weights)
    )
    return (initial_offsets + scale * step.detach()).flatten().float()


def compute_gain(stacked: Tensor, loss: Loss, fold_weights: Tensor) -> float:
    """Return how far out-of-fold ``(outputs, samples)`` lower a constant's loss, in nats."""
    fold_weights = fold_weights.double()
    constant = loss.fit_intercepts(fold_weights[-1:])[0].expand_as(stacked)
    constant_loss = _compute_stacked_loss(constant, loss, fold_weights)
    return float(constant_loss - _compute_stacked_loss(stacked.double(), loss, fold_weights))


def _compute_stacked_loss(stacked: Tensor, loss: Loss, fold_weights: Tensor) -> Tensor:
    # Cox's risk sets must not mix folds, whose models differ by an arbitrary constant.
    return compute_out_of_fold_loss(loss, stacked.expand(len(fold_weights), -1, -1), fold_weights)
