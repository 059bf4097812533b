"""Reusable embeddings of irregular, multimodal health records, for scikit-learn."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sklearn_caat import baselines, datasets, evaluation, inspection
    from sklearn_caat.cohort import Cohort
    from sklearn_caat.estimators.aggregator import SequenceAggregator
    from sklearn_caat.estimators.embedder import CAATEmbedder
    from sklearn_caat.estimators.finetune import CAATClassifier, CAATRegressor
    from sklearn_caat.estimators.heads import LSTMClassifier, LSTMRegressor, TARNNClassifier
    from sklearn_caat.estimators.loading import load
    from sklearn_caat.estimators.summary import SummaryFeatures
    from sklearn_caat.estimators.survival import CAATSurvival
    from sklearn_caat.estimators.vectorizer import StepVectorizer

__version__ = "0.1.0"
__all__ = [
    "CAATClassifier",
    "CAATEmbedder",
    "CAATRegressor",
    "CAATSurvival",
    "Cohort",
    "LSTMClassifier",
    "LSTMRegressor",
    "SequenceAggregator",
    "StepVectorizer",
    "SummaryFeatures",
    "TARNNClassifier",
    "baselines",
    "datasets",
    "evaluation",
    "inspection",
    "load",
]

# Names load on first use, so that reading a table or asking for help never waits for torch.
_LAZY_IMPORTS = {
    "cohort": ["Cohort"],
    "estimators.loading": ["load"],
    "estimators.aggregator": ["SequenceAggregator"],
    "estimators.embedder": ["CAATEmbedder"],
    "estimators.finetune": ["CAATClassifier", "CAATRegressor"],
    "estimators.heads": ["LSTMClassifier", "LSTMRegressor", "TARNNClassifier"],
    "estimators.summary": ["SummaryFeatures"],
    "estimators.survival": ["CAATSurvival"],
    "estimators.vectorizer": ["StepVectorizer"],
}


def __getattr__(name: str) -> Any:
    for module_name, names in _LAZY_IMPORTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module_name}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
