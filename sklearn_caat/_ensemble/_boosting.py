"""Gradient boosting of oblivious trees for any `Loss`, stored as three plain arrays.

scikit-learn's fast boosting has no Cox loss, and shows its trees only as private attributes; other
libraries bring a second OpenMP runtime. Each level of an oblivious tree applies one split to all
samples, the best of some random candidates, so a level is one matrix product for all folds.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sklearn_caat._ensemble._folds import compute_out_of_fold_loss, gather_out_of_fold
from sklearn_caat._networks import Loss
from sklearn_caat._persistence import register_storable

_DEPTH = 4
_CANDIDATE_SPLIT_COUNT = 160
_LEARNING_RATE = 0.04
_LEAF_PENALTY = 5.0
_MAX_TREES = 600
# The subsample that selects one tree's splits.
_ROW_FRACTION = 0.6
_MAX_ROWS = 2**13
# Added to each threshold, so that float32 rounding of an equal value cannot change the split.
_THRESHOLD_MARGIN = 1e-4
# Early stopping scores every few trees, and ends at this linear function of the best count.
_EVALUATION_INTERVAL = 10
_STOPPING_FACTOR = 1.3
_STOPPING_MARGIN = 60
_PREDICTION_CHUNK_SIZE = 512


@register_storable("trees")
@dataclass(frozen=True, eq=False)
class Trees:
    feature: NDArray[np.integer]  # (trees, depth)
    threshold: NDArray[np.float32]  # (trees, depth)
    leaves: NDArray[np.float32]  # (trees, 2 ** depth, outputs); the first split is the highest bit

    def __call__(self, table: NDArray[np.float32]) -> NDArray[np.float64]:
        """Map ``(samples, features)`` to ``(samples, outputs)``."""
        tree_count, leaf_count, output_count = self.leaves.shape
        leaf_values = self.leaves.reshape(-1, output_count)
        tree_offsets = leaf_count * np.arange(tree_count)[:, None]
        outputs = np.empty((len(table), output_count))
        for start in range(0, len(table), _PREDICTION_CHUNK_SIZE):
            chunk = slice(start, start + _PREDICTION_CHUNK_SIZE)
            features = np.ascontiguousarray(table[chunk].T)
            leaf_indices = np.zeros((tree_count, features.shape[1]), dtype=np.uint8)
            for feature_indices, thresholds in zip(self.feature.T, self.threshold.T, strict=True):
                goes_right = features[feature_indices] > thresholds[:, None]
                leaf_indices += leaf_indices + goes_right
            tree_outputs = leaf_values.take(leaf_indices + tree_offsets, axis=0)
            outputs[chunk] = tree_outputs.sum(axis=0, dtype=float)
        return outputs


@torch.no_grad()
def fit_trees(
    table: Tensor, loss: Loss, fold_weights: Tensor, seed: int, n_trees: int = _MAX_TREES
) -> tuple[Trees, Tensor]:
    """Boost a model for each row of ``fold_weights``, until the out-of-fold loss stops falling.

    Return the last model and the out-of-fold outputs. With one row, all ``n_trees`` are kept.
    """
    training_loss = loss.smooth_labels(fold_weights)
    intercepts = training_loss.fit_intercepts(fold_weights)
    outputs = intercepts.repeat(1, 1, table.shape[1])
    rng = np.random.default_rng(seed)
    trees: list[tuple[Tensor, Tensor, Tensor]] = []
    min_loss = np.inf
    best_tree_count = 0
    best_outputs = outputs
    while len(trees) < min(n_trees, _STOPPING_FACTOR * best_tree_count + _STOPPING_MARGIN):
        derivatives = torch.cat(
            training_loss.compute_gradient_and_hessian(outputs, fold_weights), 1
        )
        feature_indices, thresholds = _select_splits(table, derivatives, rng)
        goes_right = table[feature_indices] > thresholds[..., None]
        bit_positions = torch.arange(_DEPTH - 1, -1, -1)[:, None]
        leaf_indices = (goes_right << bit_positions).sum(dim=1, keepdim=True)
        leaf_values = _compute_leaf_values(derivatives, leaf_indices)
        outputs = outputs + leaf_values.gather(2, leaf_indices.expand_as(outputs))
        trees.append((feature_indices[-1], thresholds[-1], leaf_values[-1].T))
        if len(trees) % _EVALUATION_INTERVAL:
            continue
        out_of_fold_loss = float(compute_out_of_fold_loss(loss, outputs, fold_weights))
        if out_of_fold_loss <= min_loss:
            min_loss = out_of_fold_loss
            best_tree_count = len(trees)
            best_outputs = outputs
    columns = zip(*trees[:best_tree_count], strict=True)
    model = Trees(*(torch.stack(column).numpy() for column in columns))
    model.leaves[0] += intercepts[-1, :, 0].numpy()
    return model, gather_out_of_fold(best_outputs, fold_weights)


def _compute_leaf_values(derivatives: Tensor, leaf_indices: Tensor) -> Tensor:
    """Return a shrunken Newton step for each ``(model, output, leaf)``."""
    totals = derivatives.new_zeros(*derivatives.shape[:2], 2**_DEPTH)
    totals.scatter_add_(2, leaf_indices.expand_as(derivatives), derivatives)
    gradients, hessians = totals.chunk(2, dim=1)
    return -_LEARNING_RATE * gradients / (hessians + _LEAF_PENALTY)


def _select_splits(
    table: Tensor, derivatives: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return each model's ``(models, depth)`` feature indices and thresholds.

    ``derivatives`` is ``(models, 2 * outputs, samples)``: the gradients, then the Hessians.
    """
    feature_count, sample_count = table.shape
    row_count = min(int(np.ceil(_ROW_FRACTION * sample_count)), _MAX_ROWS)
    row_indices = torch.from_numpy(np.sort(rng.choice(sample_count, row_count, replace=False)))
    feature_indices = torch.from_numpy(rng.integers(feature_count, size=_CANDIDATE_SPLIT_COUNT))
    threshold_rows = torch.from_numpy(rng.integers(sample_count, size=_CANDIDATE_SPLIT_COUNT))
    thresholds = table[feature_indices, threshold_rows] + _THRESHOLD_MARGIN
    candidate_values = table.take(sample_count * feature_indices[:, None] + row_indices)
    goes_right = candidate_values.gt_(thresholds[:, None])  # (candidates, rows), as floats
    derivatives = derivatives[:, :, None, row_indices] * (sample_count / row_count)

    node_indices = row_indices.new_zeros(len(derivatives), 1, 1, row_count)
    level_candidates = []
    for level in range(_DEPTH):
        by_node = derivatives.new_zeros(*derivatives.shape[:2], 2**level, row_count)
        by_node.scatter_(2, node_indices.expand_as(derivatives), derivatives)
        right_totals = by_node @ goes_right.T
        left_totals = by_node.sum(dim=3, keepdim=True) - right_totals
        gradients, hessians = torch.cat([right_totals, left_totals], dim=2).chunk(2, dim=1)
        gains = (gradients.square() / (hessians + _LEAF_PENALTY)).sum(dim=(1, 2))
        best_candidates = gains.argmax(dim=1)
        level_candidates.append(best_candidates)
        node_indices = 2 * node_indices + goes_right[best_candidates].long()[:, None, None]
    selected_candidates = torch.stack(level_candidates, dim=1)
    return feature_indices[selected_candidates], thresholds[selected_candidates]
