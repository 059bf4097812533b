"""L-BFGS, run to convergence."""

import warnings
from collections.abc import Callable

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

MAX_ITERATIONS = 2000
# Callers scale parameters to a curvature near 1, so a gradient is an error in standard errors.
_TARGET_GRADIENT = 5e-4
_MAX_GRADIENT = 0.1  # rounding can end the line search between the two


def minimize_objective(parameters: list[Tensor], compute_objective: Callable[[], Tensor]) -> None:
    """Minimise a smooth objective in place, and warn if that does not converge."""
    optimizer = torch.optim.LBFGS(
        parameters,
        max_iter=MAX_ITERATIONS,
        tolerance_grad=_TARGET_GRADIENT,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def evaluate_objective() -> Tensor:
        optimizer.zero_grad()
        objective = compute_objective()
        objective.backward()
        return objective.detach()

    optimizer.step(evaluate_objective)
    evaluate_objective()  # the last evaluation may have been of a rejected step
    gradients = [parameter.grad.flatten() for parameter in parameters if parameter.grad is not None]
    max_gradient = float(torch.cat(gradients).abs().max())
    if not max_gradient <= _MAX_GRADIENT:
        warnings.warn(
            f"L-BFGS did not converge: the largest gradient is {max_gradient:.2g}. Predicted risks "
            "may be miscalibrated; check them with evaluation.report on held-out patients.",
            ConvergenceWarning,
            stacklevel=2,
        )
