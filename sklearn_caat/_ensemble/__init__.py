"""The predictors' stacked ensemble: its base learners, and the weights that combine them.

A table is ``(features, samples)``. Each row of ``fold_weights`` trains one model: the last has
every sample, and each other gives one fold zero weight.
"""

from sklearn_caat._ensemble._base_learners import (
    BaseLearner,
    LearnerInputs,
    fit_base_learners,
)
from sklearn_caat._ensemble._boosting import Trees, fit_trees
from sklearn_caat._ensemble._fine_tuning import compute_network_outputs
from sklearn_caat._ensemble._folds import make_fold_weights
from sklearn_caat._ensemble._linear import Linear, fit_linear
from sklearn_caat._ensemble._stacking import compute_gain, fit_offsets, fit_stacking_weights
from sklearn_caat._ensemble._training_data import FineTuningSettings, TrainingData

__all__ = [
    "BaseLearner",
    "FineTuningSettings",
    "LearnerInputs",
    "Linear",
    "TrainingData",
    "Trees",
    "compute_gain",
    "compute_network_outputs",
    "fit_base_learners",
    "fit_linear",
    "fit_offsets",
    "fit_stacking_weights",
    "fit_trees",
    "make_fold_weights",
]
