"""Predictions as a table, which `compare` returns, `report` reads and the command line writes."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from sklearn_caat._targets import TargetType, is_true_class
from sklearn_caat.estimators import find_outcome_class

RISK_PREFIX = "risk_"


def make_prediction_table(
    model: BaseEstimator,
    X: object,
    kind: TargetType,
    index: pd.Index | None = None,
    pos_label: Hashable = None,
) -> pd.DataFrame:
    """Return the predictions of ``model`` in columns named by their meaning.

    Two classes give the ``risk`` of the outcome class (see `find_outcome_class`), and ``outcome``
    names that class unless it is simply 1 or true. Without an outcome class, each class has a
    column ``risk_<class>``, after ``prediction`` if there are more than two. A survival model gives
    its score as ``risk``. Any other model gives ``prediction``.
    """
    if kind != "classes" or not hasattr(model, "predict_proba"):
        column = "risk" if kind == "survival" else "prediction"
        return pd.DataFrame({column: np.ravel(model.predict(X))}, index)
    outcome_class = find_outcome_class(model, pos_label)
    probabilities = np.asarray(model.predict_proba(X))
    classes = np.asarray(model.classes_)
    if outcome_class is None:
        table = pd.DataFrame(probabilities, index, make_risk_column_names(classes))
        if len(classes) > 2:
            table.insert(0, "prediction", classes[probabilities.argmax(axis=1)])
        return table
    table = pd.DataFrame({"risk": probabilities[:, classes.tolist().index(outcome_class)]}, index)
    if not is_true_class(outcome_class, classes):
        table["outcome"] = str(normalize_class_label(outcome_class))
    return table


def make_risk_column_names(classes: Iterable[Hashable]) -> list[str]:
    return [f"{RISK_PREFIX}{normalize_class_label(label)}" for label in classes]


def normalize_class_label(label: Hashable) -> Hashable:
    """Convert a whole float to int: missing labels turn a column of integers into floats."""
    return int(label) if isinstance(label, float) and label % 1 == 0 else label
