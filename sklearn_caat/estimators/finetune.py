"""`CAATClassifier` and `CAATRegressor`. Stored models name this module."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import log_softmax
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.utils import Tags

from sklearn_caat._networks import CrossEntropyLoss, SquaredErrorLoss
from sklearn_caat._targets import compute_quantile_bins, find_positive_class
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._labels import (
    LogitClassifierMixin,
    ScaledRegressorMixin,
    select_labeled_samples,
)
from sklearn_caat.estimators._persistence import register_estimator
from sklearn_caat.estimators._stacking import BaseStackingPredictor, Targets


@register_estimator
@dataclass(eq=False, repr=False, kw_only=True)
class CAATClassifier(LogitClassifierMixin, BaseStackingPredictor):
    """Classify records with a stacked ensemble of the network, boosting and a linear model.

    It has four base learners: a linear head on the frozen embeddings, fine-tuned copies of the
    embedder, and gradient boosting and a linear model on `SummaryFeatures`. Cross-validation by
    patient selects each one's regularisation and weight, which also calibrates the probabilities.

    Parameters
    ----------
    embedder : CAATEmbedder or FrozenEstimator, optional
        A fitted embedder inside ``FrozenEstimator``, which is left unchanged; or an unfitted one,
        which is first pre-trained on all samples, labelled or not. By default ``CAATEmbedder()``.
        If it has ``distributed=True``, processes share the fine-tuning too.
    n_copies : int, default=4
        The number of folds. One copy of the embedder is fine-tuned without each.
    max_epochs : int or "auto", default="auto"
        For each copy. ``"auto"`` is a third of what pre-training would take; 0 leaves copies out.
    learning_rate : float, default=4e-3
        For the copies.
    device, verbose, random_state
        As for `CAATEmbedder`.
    pos_label : label, optional
        Which of two classes is the outcome, for reports and the command line. It is evident for
        0 and 1, false and true, or no and yes. ``predict_proba`` always follows ``classes_``.

    Attributes
    ----------
    classes_ : numpy.ndarray
    pos_label_ : label or None
        The outcome class, or None if it is neither stated nor evident.
    members_ : DataFrame
        Each base learner's out-of-fold ``auroc``, and its ``weight``: its relative contribution to
        the variation of the output. Those folds also tuned it, so report scores on other patients.
    embedder_ : CAATEmbedder
        The pre-trained embedder.

    Examples
    --------
    >>> from sklearn_caat import CAATEmbedder, datasets
    >>> icu = datasets.make_cohort(40, random_state=0)
    >>> model = CAATClassifier(CAATEmbedder(max_epochs=1), max_epochs=1, random_state=0)
    >>> model.fit(icu.data, icu.outcomes["died"]).predict_proba(icu.data).shape
    (40, 2)
    >>> model.members_.index.tolist()
    ['frozen network', 'fine-tuned network', 'boosting', 'linear']
    """

    _score_name = "auroc"

    pos_label: Hashable = None

    @property
    def pos_label_(self) -> Hashable:
        return find_positive_class(self.classes_, self.pos_label)

    def _encode_targets(
        self, y: ArrayLike, sample_mask: NDArray[np.bool_], groups: NDArray
    ) -> Targets:
        sample_indices, labels = select_labeled_samples(y, sample_mask)
        codes = self._encode_labels(labels, groups[sample_indices])
        # scikit-learn's meta-estimators replace the labels by codes, which pos_label is not among.
        if not np.array_equal(codes, labels):
            find_positive_class(self.classes_, self.pos_label)  # raises before any training
        output_count = 1 if len(self.classes_) == 2 else len(self.classes_)
        loss = CrossEntropyLoss(torch.from_numpy(codes), output_count)
        return Targets(sample_indices, strata=codes, loss=loss, stacking_loss=loss)

    def _score_outputs(self, outputs: NDArray, labels: NDArray, sample_weight: NDArray) -> float:
        one_hot_labels = labels[:, None] == np.arange(len(self.classes_))
        log_probabilities = log_softmax(_expand_binary_logits(outputs), axis=1)
        return roc_auc_score(one_hot_labels, log_probabilities, sample_weight=sample_weight)

    def _compute_outputs(self, X: Cohort | ArrayLike) -> np.ndarray:
        return _expand_binary_logits(super()._compute_outputs(X))


def _expand_binary_logits(outputs: NDArray) -> NDArray:
    """Return a logit per class. Two classes have one output, so the first class gets 0."""
    return np.pad(outputs, ((0, 0), (1, 0))) if outputs.shape[1] == 1 else outputs


@register_estimator
class CAATRegressor(ScaledRegressorMixin, BaseStackingPredictor):
    """Predict a number with a stacked ensemble of the network, boosting and a linear model.

    Parameters
    ----------
    embedder, n_copies, max_epochs, learning_rate, device, verbose, random_state
        As for `CAATClassifier`.

    Attributes
    ----------
    members_ : DataFrame
        Each base learner's ``r2`` out of fold, and its ``weight``.
    embedder_ : CAATEmbedder

    Examples
    --------
    >>> from sklearn_caat import CAATEmbedder, datasets
    >>> icu = datasets.make_cohort(40, random_state=0)
    >>> model = CAATRegressor(CAATEmbedder(max_epochs=1), max_epochs=1, random_state=0)
    >>> model.fit(icu.data, icu.outcomes["length_of_stay"]).predict(icu.data).shape
    (40,)
    """

    _score_name = "r2"

    def _encode_targets(
        self, y: ArrayLike, sample_mask: NDArray[np.bool_], groups: NDArray
    ) -> Targets:
        sample_indices, labels = select_labeled_samples(y, sample_mask)
        values = self._encode_labels(labels, groups[sample_indices])
        loss = SquaredErrorLoss(torch.from_numpy(values))
        return Targets(sample_indices, compute_quantile_bins(values), loss=loss, stacking_loss=loss)

    def _score_outputs(self, outputs: NDArray, labels: NDArray, sample_weight: NDArray) -> float:
        return r2_score(labels, outputs[:, 0], sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # The reference data set is a table, whose columns make no sense as steps in time.
        tags.regressor_tags.poor_score = True
        return tags
