"""The scalar model output that occlusion explains, for any kind of scikit-learn predictor."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_clusterer, is_regressor

from sklearn_caat._records import format_names
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import CohortEstimator, find_outcome_class, get_first_estimator


class ExplainedOutput:
    """One number per sample: a class's probability, decision value or indicator, or a prediction.

    Attributes
    ----------
    X : Cohort
        The input, truncated to the model's window.
    method_name : str
        The method of the model that is called.
    classes : list
        The classes, clusters or mixture components. Empty for a continuous output.
    target : label or None
        The class that is explained for all samples, if there is one.
    column_indices : array
        The index in ``classes`` that is explained for each sample.
    values : array
        The output for ``X``, without occlusion.
    """

    def __init__(self, model: BaseEstimator, X: Cohort, target: Hashable) -> None:
        first_estimator = get_first_estimator(model)
        if isinstance(first_estimator, CohortEstimator):
            # Otherwise occluding a record's first event would move later ones into the window.
            X = first_estimator._truncate_to_window(X)
        self.X = X
        self.method_name = _select_method_name(model)
        self._predict = getattr(model, self.method_name)
        output = np.asarray(self._predict(X))
        fitted_classes = list(getattr(model, "classes_", []))
        self.is_binary_classifier = len(fitted_classes) == 2
        self.classes = fitted_classes or _infer_classes(model, self.method_name, output)
        table = self._convert_to_class_columns(output)
        if table.shape != (len(X), len(self.classes) or 1):
            raise ValueError("attribute explains one outcome at a time; this model has several.")
        if target is not None and target not in fitted_classes:
            hint = "this model has none"
            if fitted_classes:
                hint = f"choose from {format_names(fitted_classes)}"
            raise ValueError(f"target={target!r} is not a class: {hint}.")
        self.target = find_outcome_class(model) if target is None and fitted_classes else target
        if self.target is None:
            self.column_indices = table.argmax(axis=1)
        else:
            self.column_indices = np.full(len(X), fitted_classes.index(self.target))
        self.values = table[np.arange(len(X)), self.column_indices]

    @property
    def has_common_target(self) -> bool:
        """Whether all samples explain the same output, rather than their predicted classes."""
        return self.target is not None or not self.classes

    def compute_values(self, occluded: Cohort, sample_indices: NDArray[np.integer]) -> NDArray:
        """Return the output for ``occluded``, which holds altered copies of those samples."""
        table = self._convert_to_class_columns(np.asarray(self._predict(occluded)))
        return table[np.arange(len(sample_indices)), self.column_indices[sample_indices]]

    def _convert_to_class_columns(self, output: NDArray) -> NDArray:
        table = output.reshape(len(output), -1)
        if not self.classes:
            return table.astype(float)
        if self.method_name == "predict":
            return np.hstack([table == label for label in self.classes]).astype(float)
        return np.column_stack([-output, output]) if output.ndim == 1 else table


def _select_method_name(model: BaseEstimator) -> str:
    method_names = ["predict_proba", "decision_function", "predict"]
    parameters = model.get_params() if hasattr(model, "get_params") else {}
    shapes = [value for name, value in parameters.items() if "decision_function_shape" in name]
    if "ovo" in shapes and len(getattr(model, "classes_", ())) > 2:
        method_names.remove("decision_function")  # its columns are pairs of classes
    for name in method_names:
        if hasattr(model, name):
            return name
    raise TypeError("attribute needs a fitted model that predicts. End the pipeline with a head.")


def _infer_classes(model: BaseEstimator, method_name: str, output: NDArray) -> list[Hashable]:
    """Return the components or labels of a model without ``classes_``; none for a regressor."""
    if method_name == "predict_proba" and output.ndim == 2:
        return list(range(output.shape[1]))  # the components of a mixture
    if method_name == "predict" and _is_categorical_output(model, output):
        return list(pd.unique(output.ravel()))
    return []


def _is_categorical_output(model: BaseEstimator, output: NDArray) -> bool:
    """Test for labels or cluster numbers, whose differences are meaningless."""
    if not hasattr(model, "__sklearn_tags__"):
        return output.dtype.kind != "f"
    return is_clusterer(model) or (output.dtype.kind != "f" and not is_regressor(model))
