"""Access to the estimators inside pipelines, searches and scikit-learn's other wrappers."""

from collections.abc import Hashable, Iterator

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from sklearn_caat._targets import find_positive_class
from sklearn_caat.estimators._base import CohortEstimator


def _unwrap(model: BaseEstimator) -> Iterator[BaseEstimator]:
    """Yield, in order, the steps inside pipelines, fitted searches and frozen estimators."""
    if isinstance(model, FrozenEstimator):
        yield from _unwrap(model.estimator)
    elif isinstance(model, Pipeline):
        for _, step in model.steps:
            yield from _unwrap(step)
    elif hasattr(model, "best_estimator_"):
        yield from _unwrap(model.best_estimator_)
    else:
        yield model


def iter_steps(model: BaseEstimator) -> Iterator[BaseEstimator]:
    """Yield the estimators that the input of ``model`` passes through, in order.

    Unlike `get_final_estimator`, this also enters wrappers that change the predictions of their
    ``estimator_``, such as ``FixedThresholdClassifier``.
    """
    for step in _unwrap(model):
        if step is None or isinstance(step, str):  # "passthrough"
            continue
        inner_estimator = getattr(step, "estimator_", None)
        if inner_estimator is None or isinstance(step, CohortEstimator):
            yield step
        else:
            yield from iter_steps(inner_estimator)


def get_first_estimator(model: BaseEstimator) -> BaseEstimator:
    """Return the estimator that receives the input of a pipeline, search or other wrapper."""
    return next(iter_steps(model), None)


def get_first_embedder(model: BaseEstimator) -> BaseEstimator:
    """Return the result of `get_first_estimator`, or its ``embedder_`` if it is a predictor."""
    first_estimator = get_first_estimator(model)
    return getattr(first_estimator, "embedder_", first_estimator)


def get_final_estimator(model: BaseEstimator) -> BaseEstimator:
    """Return the estimator that makes the predictions of a pipeline, search or frozen model."""
    return list(_unwrap(model))[-1]


def get_ensemble_members(model: BaseEstimator) -> list[BaseEstimator]:
    """Return the fitted members of scikit-learn's unions, ensembles and calibrated classifiers."""
    members = list(getattr(model, "named_estimators_", {}).values())
    members += [member.estimator for member in getattr(model, "calibrated_classifiers_", [])]
    members += [transformer for _, transformer in getattr(model, "transformer_list", [])]
    return members


def find_outcome_class(model: BaseEstimator, pos_label: Hashable = None) -> Hashable:
    """Return the positive class of a fitted classifier, or None if it cannot be determined.

    That is ``pos_label``, or else the final estimator's ``pos_label_``, or else the class that a
    standard coding such as no/yes implies.
    """
    if pos_label is None:
        pos_label = getattr(get_final_estimator(model), "pos_label_", None)
    return find_positive_class(np.asarray(model.classes_).tolist(), pos_label)
