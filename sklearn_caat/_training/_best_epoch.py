"""The loss history of a fit, and the weights of its best epoch."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from sklearn_caat._networks import set_generator


@dataclass
class BestEpochTracker:
    """Each finished epoch's training and validation loss, and the weights with the lowest."""

    losses: list[tuple[float, float]] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    epochs_since_best: int = 0  # epochs

    def add(self, model: nn.Module, train_loss: float, validation_loss: float) -> None:
        """Record an epoch. Without validation, ``validation_loss`` is NaN and no epoch is best."""
        if not math.isfinite(train_loss):
            raise ValueError("Training diverged: the loss is not finite. Lower learning_rate.")
        if validation_loss < min((loss for _, loss in self.losses), default=math.inf):
            self.best_weights = {key: tensor.clone() for key, tensor in model.state_dict().items()}
            self.epochs_since_best = 0
        elif self.best_weights:
            self.epochs_since_best += 1
        self.losses.append((train_loss, validation_loss))

    def restore_best_weights(self, model: nn.Module) -> NDArray[np.float64]:
        """Restore the best weights, set evaluation mode, and return ``(epochs, 2)`` losses."""
        if self.best_weights:
            model.load_state_dict(self.best_weights)
        set_generator(model, None)
        model.eval().zero_grad()
        return np.reshape(self.losses, (-1, 2))
