"""The survival head of the default systems, which scikit-learn lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from sklearn_caat._ensemble import fit_linear, fit_trees
from sklearn_caat._metrics import make_cox_labels
from sklearn_caat._networks import CoxLoss, reset_torch_modes
from sklearn_caat._targets import parse_survival_target

_TREE_COUNT = 300


@dataclass(eq=False, repr=False)
class CoxHead(BaseEstimator):
    """A Cox model for a table without missing values.

    It is linear with the L2 ``penalty`` or, if that is None, gradient-boosted.
    """

    penalty: float | None = None
    random_state: int = 0

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        event, duration = parse_survival_target(y)
        labels = make_cox_labels(event, duration).astype(np.float32)
        with reset_torch_modes():
            table = torch.tensor(np.asarray(X), dtype=torch.float32).T.contiguous()
            loss = CoxLoss(torch.from_numpy(labels))
            weights = table.new_ones(1, table.shape[1])  # one fit, on every sample
            self.head_: Callable[[NDArray[np.float32]], NDArray]
            if self.penalty is None:
                self.head_, _ = fit_trees(
                    table, loss, weights, self.random_state, n_trees=_TREE_COUNT
                )
            else:
                [self.head_], _ = fit_linear(table, loss, weights, [self.penalty])
        return self

    def predict(self, X: ArrayLike) -> NDArray:
        return self.head_(np.asarray(X, dtype=np.float32))[:, 0]
