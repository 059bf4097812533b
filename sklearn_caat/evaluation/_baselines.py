"""The default systems of `compare`: the linear probe and two baselines.

Pickles of `make_linear` name this module and `SummaryScaler`, so neither may move.
"""

from typing import Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from sklearn_caat._features import TableScaler
from sklearn_caat._targets import TargetType
from sklearn_caat.estimators.aggregator import SequenceAggregator
from sklearn_caat.estimators.embedder import CAATEmbedder
from sklearn_caat.estimators.summary import SummaryFeatures
from sklearn_caat.evaluation._cox import CoxHead
from sklearn_caat.evaluation._svm import RareClassCalibratedClassifier

BASELINE_NAME = "summary + boosting"
_BOOSTING_PARAMETERS = {
    "max_iter": 300,
    "learning_rate": 0.03,
    "max_depth": 4,
    "max_features": 0.2,
    "l2_regularization": 5,
    "early_stopping": False,
}
# L2 penalties: for the logistic and Cox models, then for ridge regression.
_PROBE_PENALTY = 100
_SUMMARY_PENALTY = 20
_PROBE_RIDGE_PENALTY = 500
_SUMMARY_RIDGE_PENALTY = 100


def make_logistic_regression(penalty: float, **options: object) -> LogisticRegression:
    """Return a model with the L2 ``penalty``: ``alpha`` in scikit-learn 1.10, before ``1 / C``."""
    model = LogisticRegression(max_iter=1000, **options)
    if "alpha" in model.get_params():
        return model.set_params(alpha=penalty)
    return model.set_params(C=1 / penalty)


def make_probe(embedder: BaseEstimator) -> Pipeline:
    """Append a linear probe to an embedder: last and mean pooling, scaling, logistic regression.

    Examples
    --------
    >>> list(make_probe(CAATEmbedder()).named_steps)
    ['caatembedder', 'sequenceaggregator', 'standardscaler', 'logisticregression']
    """
    return _make_pooled_pipeline(embedder, make_logistic_regression(_PROBE_PENALTY))


def make_boosting(random_state: int | None = None) -> Pipeline:
    """Make the reference baseline: summary features with gradient boosting.

    Examples
    --------
    >>> list(make_boosting().named_steps)
    ['summaryfeatures', 'histgradientboostingclassifier']
    """
    boosting = HistGradientBoostingClassifier(**_BOOSTING_PARAMETERS, random_state=random_state)
    return make_pipeline(SummaryFeatures(), boosting)


def make_linear() -> Pipeline:
    """Make the baseline that is stronger on codes and notes: summaries with a linear model.

    Counts are log-transformed, words keep their TF-IDF, and the rest become normal scores.

    Examples
    --------
    >>> list(make_linear().named_steps)
    ['summaryfeatures', 'summaryscaler', 'logisticregression']
    """
    head = make_logistic_regression(_SUMMARY_PENALTY)
    return make_pipeline(SummaryFeatures().set_output(transform="pandas"), SummaryScaler(), head)


class SummaryScaler(TransformerMixin, BaseEstimator):
    """Scale a DataFrame of summaries so that one penalty suits all. Rare tokens stay small."""

    def fit(self, X: pd.DataFrame, y: object = None) -> Self:
        self.scale_ = TableScaler.fit(X.to_numpy(np.float32), X.columns)
        return self

    def transform(self, X: pd.DataFrame) -> NDArray[np.float64]:
        return self.scale_(X.to_numpy(np.float32)).astype(float)


def make_default_systems(
    kind: TargetType, max_epochs: int | Literal["auto"] = "auto"
) -> dict[str, Pipeline]:
    """Make the default systems of `compare` for the target type ``kind``."""
    trained = CAATEmbedder(max_epochs=max_epochs, verbose=False)
    untrained = CAATEmbedder(max_epochs=0, verbose=False)
    scaled_summaries = make_linear()[:-1]
    if kind == "number":
        probe = Ridge(alpha=_PROBE_RIDGE_PENALTY)
        linear = make_pipeline(*scaled_summaries, Ridge(alpha=_SUMMARY_RIDGE_PENALTY))
        regressor = HistGradientBoostingRegressor(**_BOOSTING_PARAMETERS)
        boosting = make_pipeline(SummaryFeatures(), regressor)
    elif kind == "survival":
        probe = CoxHead(penalty=_PROBE_PENALTY)
        linear = make_pipeline(*scaled_summaries, CoxHead(penalty=_SUMMARY_PENALTY))
        boosting = make_pipeline(*scaled_summaries, CoxHead())
    else:
        probe = make_logistic_regression(_PROBE_PENALTY)
        linear = make_linear()
        boosting = make_boosting()

    systems = {"embeddings + linear": _make_pooled_pipeline(trained, probe)}
    if kind == "classes":
        # Two folds are enough for Platt scaling, and cost half as much as the SVM itself.
        calibrated_svm = RareClassCalibratedClassifier(SVC(), cv=2, ensemble=False)
        systems["embeddings + SVM"] = _make_pooled_pipeline(trained, calibrated_svm)
    systems["untrained + linear"] = _make_pooled_pipeline(untrained, probe)
    systems["summary + linear"] = linear
    systems[BASELINE_NAME] = boosting
    return systems


def _make_pooled_pipeline(embedder: BaseEstimator, head: BaseEstimator) -> Pipeline:
    return make_pipeline(embedder, SequenceAggregator(("last", "mean")), StandardScaler(), head)
