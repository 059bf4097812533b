"""Survival predictions as risk scores. Some libraries' models predict a time instead."""

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from sklearn_caat._targets import SURVIVAL_COLUMNS
from sklearn_caat.evaluation._systems import ModelInput, select_rows


def predict_risk_score(
    model: BaseEstimator, X: ModelInput, y: object
) -> tuple[NDArray[np.float64], bool]:
    """Return scores that are higher for an earlier event, and whether ``predict`` was negated.

    scikit-survival has no public attribute for the direction, but ``score`` applies it. So two
    samples are scored against synthetic labels. Of ``y``, only the field names are used.
    """
    if isinstance(model, FrozenEstimator):
        return predict_risk_score(model.estimator, X, y)
    if isinstance(model, Pipeline):
        inputs = model[:-1].transform(X) if len(model) > 1 else X
        return predict_risk_score(model[-1], inputs, y)
    # Searches and scikit-survival's scorer classes replace ``score`` with another metric.
    if hasattr(model, "best_estimator_"):
        return predict_risk_score(model.best_estimator_, X, y)
    if type(model).__module__ == "sksurv.metrics":
        return predict_risk_score(model.estimator_, X, y)

    predicted = np.ravel(model.predict(X)).astype(float)
    if not np.isfinite(predicted).all():
        raise ValueError(f"{type(model).__name__}.predict returned NaN or infinity. Refit it.")
    if not hasattr(model, "score") or np.ptp(predicted) == 0:
        return predicted, False
    field_names = y.dtype.names if isinstance(y, np.ndarray) else None
    event_field, duration_field = field_names or SURVIVAL_COLUMNS
    labels = np.array([(True, 1), (True, 2)], dtype=[(event_field, bool), (duration_field, float)])
    highest_then_lowest = select_rows(X, np.array([predicted.argmax(), predicted.argmin()]))
    predicts_time = bool(model.score(highest_then_lowest, labels) == 0)
    return (-predicted if predicts_time else predicted), predicts_time
