"""Losses for classification, regression and censored times, with their derivatives.

Several models are handled at once. ``outputs`` is ``(models, n_outputs, samples)`` and ``weights``
is ``(models, samples)``; a weight of zero excludes a sample from a model.
"""

import copy
import warnings
from abc import ABC, abstractmethod
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LOG_HAZARD_RATIO = 40  # so that sums of hazard ratios stay within float32
_ABSENT_CLASS_COUNT = 0.5  # in samples
_MIN_CURVATURE = 1e-8
_MIN_SURVIVOR_FRACTION = 1e-12  # keeps the hazard finite where everyone at risk has the event
_MAX_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-10  # relative


class Loss(ABC):
    """A loss function with the labels of all samples."""

    def __init__(self, labels: Tensor, n_outputs: int = 1) -> None:
        self.labels = labels
        self.n_outputs = n_outputs

    @abstractmethod
    def compute_total(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """Return each model's weighted sum of losses, ``(models,)``."""

    @abstractmethod
    def compute_gradient_and_hessian(
        self, outputs: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient with respect to ``outputs``, and a bound on the diagonal Hessian."""

    @abstractmethod
    def fit_intercepts(self, weights: Tensor) -> Tensor:
        """Return the ``(models, n_outputs, 1)`` outputs of the intercept-only models."""

    def compute_intercept_curvature(self, weights: Tensor) -> Tensor:
        """Return the ``(models, n_outputs, 1)`` second derivatives of those models."""
        outputs = self.fit_intercepts(weights).expand(-1, -1, weights.shape[1])
        _, hessian = self.compute_gradient_and_hessian(outputs, weights)
        return hessian.sum(dim=2, keepdim=True).clamp(min=_MIN_CURVATURE)

    def smooth_labels(self, weights: Tensor) -> Self:
        """Return a loss whose optimum is finite for every row of ``weights``."""
        return self


class CrossEntropyLoss(Loss):
    """Cross-entropy. Two classes have one output: the log odds of the second."""

    def __init__(self, labels: Tensor, n_outputs: int = 1) -> None:
        super().__init__(labels, n_outputs)
        classes = torch.arange(max(n_outputs, 2), device=labels.device)
        self.targets = (labels == classes[:, None]).float()  # (classes, samples)

    def compute_total(self, outputs: Tensor, weights: Tensor) -> Tensor:
        normalizer = F.softplus(outputs[:, 0]) if self.n_outputs == 1 else outputs.logsumexp(dim=1)
        target_logits = (outputs * self._get_output_targets()).sum(dim=1)
        return ((normalizer - target_logits) * weights).sum(dim=1)

    def compute_gradient_and_hessian(
        self, outputs: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        probabilities = outputs.sigmoid() if self.n_outputs == 1 else outputs.softmax(dim=1)
        gradient = (probabilities - self._get_output_targets()) * weights[:, None]
        return gradient, probabilities * (1 - probabilities) * weights[:, None]

    def fit_intercepts(self, weights: Tensor) -> Tensor:
        log_counts = self._count_classes(weights).log()
        if self.n_outputs == 1:
            return log_counts[:, 1:] - log_counts[:, :1]
        return log_counts - log_counts.mean(dim=1, keepdim=True)

    def smooth_labels(self, weights: Tensor) -> Self:
        """Spread half a sample over the labels for each class that is absent for a model.

        Its intercept, which has no penalty, would otherwise go to minus infinity.
        """
        absent_mask = self._count_classes(weights) == 0
        if not absent_mask.any():
            return self
        sample_counts = (weights > 0).sum(dim=1)[:, None, None]
        targets = self.targets + absent_mask * _ABSENT_CLASS_COUNT / sample_counts
        smoothed = copy.copy(self)
        smoothed.targets = (targets / targets.sum(dim=1, keepdim=True)).float()
        return smoothed

    def _count_classes(self, weights: Tensor) -> Tensor:
        return (self.targets * weights[:, None]).sum(dim=2, keepdim=True)

    def _get_output_targets(self) -> Tensor:
        return self.targets[..., -self.n_outputs :, :]


class SquaredErrorLoss(Loss):
    """Half the squared error."""

    def compute_total(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return ((outputs[:, 0] - self.labels).square() * weights).sum(dim=1) / 2

    def compute_gradient_and_hessian(
        self, outputs: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return (outputs - self.labels) * weights[:, None], weights[:, None]

    def fit_intercepts(self, weights: Tensor) -> Tensor:
        means = (self.labels * weights).sum(dim=1) / weights.sum(dim=1)
        return means[:, None, None]


class CoxLoss(Loss):
    """Cox's partial likelihood, with Breslow's ties. A label is (event, rank of the duration)."""

    def __init__(self, labels: Tensor, n_outputs: int = 1) -> None:
        super().__init__(labels, n_outputs)
        self.event = labels[:, 0]
        time = labels[:, 1].contiguous()
        sorted_time, self.time_order = time.sort(stable=True)
        # For each sample, the range of `time_order` that has the same time.
        self.first_tie_indices = torch.searchsorted(sorted_time, time)
        self.last_tie_indices = torch.searchsorted(sorted_time, time, right=True) - 1

    def compute_total(self, outputs: Tensor, weights: Tensor) -> Tensor:
        log_risk_sums = self._sum_risk_sets(outputs, weights).log()
        return ((log_risk_sums - _clip_log_ratios(outputs)) * self.event * weights).sum(dim=1)

    def compute_gradient_and_hessian(
        self, outputs: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        jumps = self.event * weights / self._sum_risk_sets(outputs, weights)
        cumulative_hazard = jumps.index_select(1, self.time_order).cumsum(dim=1)
        cumulative_hazard = cumulative_hazard.index_select(1, self.last_tie_indices)
        expected_events = _clip_log_ratios(outputs).exp() * weights * cumulative_hazard
        return (expected_events - self.event * weights)[:, None], expected_events[:, None]

    def fit_intercepts(self, weights: Tensor) -> Tensor:
        return weights.new_zeros(len(weights), 1, 1)  # the baseline hazard absorbs any constant

    def _sum_risk_sets(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """Sum the weighted hazard ratios of the samples at risk at each sample's time."""
        risks = _clip_log_ratios(outputs).exp() * weights
        latest_first_sums = risks.index_select(1, self.time_order.flip(0)).cumsum(dim=1)
        reversed_indices = len(self.time_order) - 1 - self.first_tie_indices
        return latest_first_sums.index_select(1, reversed_indices).clamp(min=1e-20)


class GroupedTimeLoss(CoxLoss):
    """The proportional hazards likelihood for grouped times, at its optimal baseline hazard.

    Unlike Breslow's approximation it is exact with ties, but each call solves for that baseline
    (Kalbfleisch and Prentice's estimator), so it serves for calibration only. It needs float64.
    """

    def __init__(self, labels: Tensor, n_outputs: int = 1) -> None:
        super().__init__(labels, n_outputs)
        self.time_indices = labels[:, 1].long()
        self.time_count = int(self.time_indices.max()) + 1
        self.event_indices = self.event.nonzero()[:, 0]
        self.event_time_indices = self.time_indices[self.event_indices]

    def compute_total(self, outputs: Tensor, weights: Tensor) -> Tensor:
        # At the optimum, the gradient through the baseline hazard is zero.
        jumps = self.fit_hazard_jumps(outputs.detach(), weights)
        hazard_ratios = _clip_log_ratios(outputs).exp()
        event_hazards = hazard_ratios[:, self.event_indices] * jumps[:, self.event_time_indices]
        event_probabilities = -torch.expm1(-event_hazards.clamp(min=1e-100))
        event_loss = -(weights[:, self.event_indices] * event_probabilities.log()).sum(dim=1)
        survivor_loss = (jumps * self._sum_survivors(hazard_ratios * weights)).sum(dim=1)
        return event_loss + survivor_loss

    def fit_hazard_jumps(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """Return ``(models, times)`` increments of the cumulative hazard for an output of 0.

        With constant outputs they give the Kaplan-Meier curve.
        """
        hazard_ratios = _clip_log_ratios(outputs).exp()
        event_ratios = hazard_ratios[:, self.event_indices]
        event_weights = weights[:, self.event_indices]
        event_risks = event_weights * event_ratios
        event_counts = self._sum_events(event_weights)
        failed = self._sum_events(event_risks)
        survivors = self._sum_survivors(hazard_ratios * weights) + _MIN_SURVIVOR_FRACTION * failed
        event_mask = event_counts > 0
        # Each jump h solves sum(w r / expm1(h r)) = survivors, over the events at its time. The
        # logarithm of that sum is convex, so Newton's method rises to the root from this bound.
        jumps = (event_counts / (survivors + failed / 2)).where(event_mask, 1)
        for _ in range(_MAX_NEWTON_STEPS):
            odds = 1 / torch.expm1(event_ratios * jumps[:, self.event_time_indices])
            value = self._sum_events(event_risks * odds)
            derivative = self._sum_events(event_risks * event_ratios * odds * (1 + odds))
            step = (torch.log(value / survivors) * value / derivative).where(event_mask, 0)
            jumps = jumps + step
            if (step <= _NEWTON_TOLERANCE * jumps).all():
                break
        else:
            warnings.warn("The baseline hazard did not converge.", RuntimeWarning, stacklevel=2)
        return jumps * event_mask

    def _sum_events(self, event_values: Tensor) -> Tensor:
        totals = event_values.new_zeros(len(event_values), self.time_count)
        return totals.index_add(1, self.event_time_indices, event_values)

    def _sum_survivors(self, values: Tensor) -> Tensor:
        """Sum ``values`` over the samples that are event-free through each time."""
        totals = values.new_zeros(len(values), self.time_count + 1)
        totals = totals.index_add(1, self.time_indices + 1 - self.event.long(), values)
        return totals.flip(1).cumsum(dim=1).flip(1)[:, 1:]


def _clip_log_ratios(outputs: Tensor) -> Tensor:
    """Return the ``(models, samples)`` log hazard ratios, within `MAX_LOG_HAZARD_RATIO`."""
    return outputs[:, 0].clamp(-MAX_LOG_HAZARD_RATIO, MAX_LOG_HAZARD_RATIO)
