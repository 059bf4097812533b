"""Ridge-penalised linear models for any `Loss`.

scikit-learn's solvers reach the same optimum, but lack Cox's loss and fit one fold at a time. Here
all folds share each matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sklearn_caat._ensemble._folds import compute_out_of_fold_loss, gather_out_of_fold
from sklearn_caat._ensemble._solver import minimize_objective
from sklearn_caat._networks import Loss
from sklearn_caat._persistence import register_storable

_PRECONDITIONER_RANK = 48
_PRECONDITIONER_SAMPLES = 2048


@register_storable("linear")
@dataclass(frozen=True, eq=False)
class Linear:
    weight: np.ndarray  # (outputs, features)
    bias: np.ndarray

    def __call__(self, table: np.ndarray) -> np.ndarray:
        """Map ``(samples, features)`` to ``(samples, outputs)``, alike in any batch."""
        return np.einsum("sf,of->so", table, self.weight, dtype=float) + self.bias


def fit_linear(
    table: Tensor, loss: Loss, fold_weights: Tensor, penalties: Sequence[float]
) -> tuple[list[Linear], Tensor]:
    """Return the models with the best out-of-fold penalty, and their out-of-fold outputs.

    Penalties are tried from the strongest, each from the last solution, until the loss rises.
    """
    path = _RidgePath(table, loss, fold_weights)
    min_loss = np.inf
    for penalty in sorted(penalties, reverse=True):
        outputs = path.solve(penalty)
        out_of_fold_loss = float(compute_out_of_fold_loss(loss, outputs, fold_weights))
        if out_of_fold_loss >= min_loss:
            break
        min_loss = out_of_fold_loss
        models = path.export_models()
        out_of_fold = gather_out_of_fold(outputs, fold_weights).float()
    return models, out_of_fold


class _RidgePath:
    """One model for each row of ``fold_weights``, which starts as the intercept-only model."""

    def __init__(self, table: Tensor, loss: Loss, fold_weights: Tensor) -> None:
        self.fold_weights = fold_weights.double()
        self.loss = loss.smooth_labels(self.fold_weights)
        self.feature_means = table @ (fold_weights[-1] / fold_weights[-1].sum())
        self.table = table - self.feature_means[:, None]
        self.intercepts = self.loss.fit_intercepts(self.fold_weights)  # (models, outputs, 1)
        self.coefficients = table.new_zeros(len(fold_weights), loss.n_outputs, len(table))
        self.curvature = self.loss.compute_intercept_curvature(self.fold_weights)
        self.directions, self.variances = _compute_principal_components(self.table)

    def solve(self, penalty: float) -> Tensor:
        """Move to the optimum for ``penalty``, and return ``(models, outputs, samples)``."""
        # Correlated features would take L-BFGS hundreds of iterations. In these coordinates the
        # Hessian of the intercept-only model is near the identity.
        scales = (self.curvature * self.variances + penalty).rsqrt().float()
        residual_scale = scales[..., -1:]
        coefficient_step = torch.zeros_like(self.coefficients, requires_grad=True)
        intercept_step = torch.zeros_like(self.coefficients[..., :1], requires_grad=True)

        def compute_parameters() -> tuple[Tensor, Tensor]:
            principal_step = (coefficient_step @ self.directions) * (scales - residual_scale)
            step = residual_scale * coefficient_step + principal_step @ self.directions.T
            intercepts = self.intercepts + intercept_step * self.curvature.rsqrt()
            return self.coefficients + step, intercepts

        def compute_objective() -> Tensor:
            coefficients, intercepts = compute_parameters()
            outputs = coefficients @ self.table + intercepts
            ridge_penalty = penalty * coefficients.double().square().sum() / 2
            return self.loss.compute_total(outputs, self.fold_weights).sum() + ridge_penalty

        minimize_objective([coefficient_step, intercept_step], compute_objective)
        with torch.no_grad():
            self.coefficients, self.intercepts = compute_parameters()
        return self.coefficients @ self.table + self.intercepts

    def export_models(self) -> list[Linear]:
        biases = self.intercepts[..., 0].float() - self.coefficients @ self.feature_means
        pairs = zip(self.coefficients.numpy(), biases.numpy(), strict=True)
        return [Linear(weight.copy(), bias.copy()) for weight, bias in pairs]


def _compute_principal_components(table: Tensor) -> tuple[Tensor, Tensor]:
    """Approximate a centered table's leading ``(features, rank)`` directions and their variances.

    They affect only the speed of convergence. `torch.svd_lowrank` draws from the global generator.
    """
    subsample = table[:, :: table.shape[1] // _PRECONDITIONER_SAMPLES + 1].contiguous()
    generator = torch.Generator().manual_seed(0)
    shape = len(table), _PRECONDITIONER_RANK
    basis = torch.randn(shape, generator=generator, dtype=table.dtype)
    for _ in range(2):
        basis = torch.linalg.qr(subsample @ (subsample.T @ basis)).Q
    rotation, singular_values, _ = torch.linalg.svd(basis.T @ subsample, full_matrices=False)
    return basis @ rotation, singular_values.square() / subsample.shape[1]
