"""Explain predictions by occlusion, detect data drift, and plot models and results."""

from sklearn_caat.inspection._attribution import attribute
from sklearn_caat.inspection._displays import ComparisonDisplay, EmbeddingDisplay, TrainingDisplay
from sklearn_caat.inspection._drift import drift
from sklearn_caat.inspection._feature_groups import OTHER_VARIABLES as OTHER_VARIABLES
from sklearn_caat.inspection._timeline import TimelineDisplay

__all__ = [
    "ComparisonDisplay",
    "EmbeddingDisplay",
    "TimelineDisplay",
    "TrainingDisplay",
    "attribute",
    "drift",
]
