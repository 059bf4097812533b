"""Cross-validation as a ``(folds + 1, samples)`` matrix of weights. Its last row has no fold."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sklearn_caat._model_selection import make_folds
from sklearn_caat._networks import Loss

_MIN_WEIGHT = 1e-30  # zero marks a held-out sample, so no weight may round to it


def make_fold_weights(
    groups: np.ndarray, strata: np.ndarray, sample_weight: np.ndarray, fold_count: int, seed: int
) -> Tensor:
    """Return the samples' weights without each fold of patients, and then with all.

    They add up to the number of patients, so that more samples of each do not weaken a penalty.
    """
    patient_count = len(pd.unique(groups))
    if patient_count < 2:
        raise ValueError("Fitting needs two labelled patients, but X has 1 sample or patient.")
    folds = make_folds(groups, strata, min(fold_count, patient_count), seed)
    scaled_weight = sample_weight * patient_count / sample_weight.sum()
    fold_weights = np.tile(scaled_weight.clip(_MIN_WEIGHT), (len(folds) + 1, 1))
    for fold_index, (_, test_indices) in enumerate(folds):
        fold_weights[fold_index, test_indices] = 0
    return torch.from_numpy(fold_weights.astype(np.float32))


def compute_out_of_fold_loss(loss: Loss, outputs: Tensor, fold_weights: Tensor) -> Tensor:
    """Sum the loss of each fold model on the fold that it lacked."""
    test_weights = fold_weights[-1] - fold_weights[:-1]
    return loss.compute_total(outputs[: len(test_weights)], test_weights).sum()


def gather_out_of_fold(outputs: Tensor, fold_weights: Tensor) -> Tensor:
    """Return ``(outputs, samples)``, each from the model that did not train on that sample."""
    test_mask = fold_weights[:-1, None] == 0
    return (outputs[:-1] * test_mask).sum(dim=0)
