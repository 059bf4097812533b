"""The values of ``width="auto"`` and ``max_epochs="auto"``."""

import numpy as np

from sklearn_caat._features import PreprocessedCohort

_PAPER_WIDTH = 64
_WIDTH_BY_MODALITY_COUNT = {1: 96, 2: 64, 3: 64}
_MIN_WIDTH = 48  # for more modalities
_EPOCH_COUNT_FACTOR = 2400  # divided by the square root of the cohort's step count
_MAX_EPOCH_COUNT = 30


def select_width(preprocessed: PreprocessedCohort) -> int:
    """Return a modality's width: larger for few, since the embedding concatenates them."""
    channels = preprocessed.channels
    if channels.recipe == "paper":
        return _PAPER_WIDTH
    return _WIDTH_BY_MODALITY_COUNT.get(len(channels.modalities), _MIN_WIDTH)


def select_epoch_count(preprocessed: PreprocessedCohort) -> int:
    """Return the number of epochs: larger for a small cohort, whose epochs have few updates."""
    row_counts = preprocessed.row_counts
    if preprocessed.prefix_groups is not None:  # count each record once
        row_counts = row_counts[preprocessed.prefix_groups.longest_indices]
    step_count = preprocessed.channels.steps_per_row * row_counts.sum()
    return int(np.clip(round(_EPOCH_COUNT_FACTOR / np.sqrt(step_count)), 1, _MAX_EPOCH_COUNT))
