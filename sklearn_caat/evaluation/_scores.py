"""A fitted system's predictions on one test set, and their metrics from `sklearn_caat._metrics`."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from sklearn_caat._metrics import (
    compute_classification_metrics,
    compute_regression_metrics,
    score_concordance,
)
from sklearn_caat.evaluation._predictions import (
    make_prediction_table,
    make_risk_column_names,
    normalize_class_label,
)
from sklearn_caat.evaluation._risk_scores import predict_risk_score
from sklearn_caat.evaluation._systems import ModelInput
from sklearn_caat.evaluation._tasks import Task


def compute_scores(model: BaseEstimator, X: ModelInput, y: NDArray, task: Task) -> dict[str, float]:
    """Compute the task's metrics, the primary one first. Those that ``model`` lacks are NaN."""
    if task.target_type == "survival":
        risk_score, _ = predict_risk_score(model, X, y)
        return {"concordance": score_concordance(y, risk_score)}
    predicted = model.predict(X)
    if task.target_type == "number":
        return compute_regression_metrics(y, predicted)
    classes = np.unique(task.labels)
    precision_classes: dict[str, Hashable] | None = None
    if task.pos_label is not None:
        precision_classes = {"average_precision": task.pos_label}
    elif len(classes) == 2:
        precision_classes = {
            f"average_precision_{normalize_class_label(label)}": label for label in classes
        }
    return compute_classification_metrics(
        y,
        predicted,
        _predict_class_scores(model, X, classes),
        classes,
        precision_classes=precision_classes,
        has_probabilities=hasattr(model, "predict_proba"),
    )


def compute_tuning_score(model: BaseEstimator, X: ModelInput, y: NDArray, task: Task) -> float:
    """Return the primary metric or, where AUROC is undefined, balanced accuracy."""
    scores = compute_scores(model, X, y, task)
    primary_score = next(iter(scores.values()))
    return scores["balanced_accuracy"] if np.isnan(primary_score) else primary_score


def make_task_prediction_table(
    model: BaseEstimator, X: ModelInput, y: NDArray, task: Task
) -> pd.DataFrame:
    """Tabulate predictions in the same columns and direction for every system and split."""
    if task.target_type == "survival":
        risk_score, _ = predict_risk_score(model, X, y)
        return pd.DataFrame({"risk": risk_score})
    classes = np.unique(task.labels)
    if task.target_type == "number" or len(classes) == 2 or not hasattr(model, "predict_proba"):
        table = make_prediction_table(model, X, task.target_type, pos_label=task.pos_label)
        return table.drop(columns="outcome", errors="ignore")  # the run's keys have it
    probabilities = _predict_class_scores(model, X, classes)
    table = pd.DataFrame(probabilities, columns=make_risk_column_names(classes))
    table.insert(0, "prediction", classes[table.to_numpy().argmax(axis=1)])
    return table


def _predict_class_scores(
    model: BaseEstimator, X: ModelInput, classes: NDArray
) -> NDArray[np.float64] | None:
    """Return probabilities, or else decision values, with a column for each of ``classes``.

    A class that the training set lacked gets zeros.
    """
    if hasattr(model, "predict_proba"):
        output = np.asarray(model.predict_proba(X))
    elif hasattr(model, "decision_function"):
        output = np.asarray(model.decision_function(X))
    else:
        return None
    if output.ndim == 1:
        output = np.column_stack([-output, output])
    table = pd.DataFrame(output, columns=model.classes_)
    return table.reindex(columns=classes, fill_value=0).to_numpy(float)
