"""Pair labels with the predictions of a model or a table, for each outcome that is evaluated."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier, is_regressor

from sklearn_caat._records import format_names, normalize_name
from sklearn_caat._targets import find_positive_class, infer_target_type
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import find_outcome_class
from sklearn_caat.evaluation._prediction_sets import (
    MIN_PATIENTS_PER_OUTCOME,
    BinaryPredictions,
    HorizonPredictions,
    PredictionSet,
    RegressionPredictions,
    SurvivalPredictions,
)
from sklearn_caat.evaluation._predictions import (
    RISK_PREFIX,
    make_risk_column_names,
    normalize_class_label,
)
from sklearn_caat.evaluation._risk_scores import predict_risk_score
from sklearn_caat.evaluation._systems import ModelInput


@dataclass
class Outcomes:
    """The prediction set of each evaluated class, and the report's notes about them."""

    prediction_sets: dict[Hashable, PredictionSet]  # under None for regression and survival
    notes: list[str]


@dataclass
class SurvivalLabels:
    event: NDArray[np.bool_]
    duration: NDArray[np.float64]


def align_predictions(predictions: pd.DataFrame, X: Cohort) -> tuple[pd.DataFrame, Hashable]:
    """Average each sample's predictions over runs and splits. Also return the class of ``risk``."""
    predictions = predictions.dropna(axis=1, how="all")  # the columns of other tasks
    for column in predictions.columns.intersection(["task", "system", "outcome"]):
        distinct = predictions[column].unique()
        if len(distinct) > 1:
            raise ValueError(
                f"The predictions are of several {column}s: {format_names(distinct)}. Select one, "
                f"as in predictions[predictions[{column!r}] == {distinct[0]!r}]."
            )
    numeric = predictions.filter(regex=r"^(risk(_|$)|prediction$)").select_dtypes("number")
    means = numeric.groupby(level=list(range(numeric.index.nlevels))).mean()
    if numeric.empty or not means.index.isin(X.index).all():
        raise ValueError(
            "Predictions need a column 'risk' or 'prediction', and an index of labels in X.index. "
            "Pass the cohort that they were made for."
        )
    risk_class = predictions["outcome"].iloc[0] if "outcome" in predictions else None
    return means.reindex(X.index), risk_class


def pair_with_model(
    model: BaseEstimator, X: ModelInput, y: NDArray, groups: NDArray, pos_label: Hashable
) -> Outcomes:
    """Pair class labels or continuous labels with the predictions of ``model`` for ``X``."""
    if is_regressor(model):
        return _pair_continuous(np.ravel(model.predict(X)), y, groups, pos_label)
    if not (is_classifier(model) and hasattr(model, "predict_proba")):
        raise ValueError(
            "These labels need a regressor, or a classifier with predict_proba, such as one "
            "inside CalibratedClassifierCV. For a time to event, y needs event and duration."
        )
    outcome_class = find_outcome_class(model, pos_label)
    classes = np.asarray(model.classes_).tolist()
    probabilities = dict(zip(classes, np.asarray(model.predict_proba(X), float).T, strict=True))
    return _pair_classes(probabilities, y, groups, outcome_class)


def pair_with_table(
    table: pd.DataFrame, y: NDArray, groups: NDArray, pos_label: Hashable, risk_class: Hashable
) -> Outcomes:
    """Pair class labels or continuous labels with the result of `align_predictions`."""
    if table.columns.tolist() == ["prediction"]:
        if infer_target_type(y) == "classes" and table["prediction"].isin(y).all():
            raise ValueError(
                "The predictions are class labels. Select a system that predicts probabilities."
            )
        return _pair_continuous(table["prediction"].to_numpy(), y, groups, pos_label)
    classes = pd.Series(y).drop_duplicates().tolist()
    class_by_column = dict(zip(make_risk_column_names(classes), classes, strict=True))
    if "risk" not in table:
        probabilities = {
            class_by_column.get(name, name.removeprefix(RISK_PREFIX)): column.to_numpy(float)
            for name, column in table.filter(like=RISK_PREFIX).items()
        }
        outcome_class = find_positive_class(probabilities, pos_label)
        return _pair_classes(probabilities, y, groups, outcome_class)

    if risk_class is not None:  # a CSV file holds the class as text
        [column] = make_risk_column_names([risk_class])
        risk_class = class_by_column.get(column, risk_class)
    elif pos_label is not None:
        risk_class = pos_label
    else:
        risk_class = 1 if classes in ([0], [1]) else find_positive_class(classes)
    if risk_class is None or (len(classes) > 1 and risk_class not in classes):
        raise ValueError(
            "The column 'risk' must be the probability of one class of y: "
            f"{format_names(classes)}. Name that class with pos_label=."
        )
    risk = table["risk"].to_numpy(float)
    if pos_label is None or pos_label == risk_class:
        return _pair_one_class(risk, y, groups, risk_class)
    return _pair_one_class(1 - risk, y, groups, find_positive_class(classes, pos_label))


def _pair_continuous(
    predicted: NDArray, y: NDArray, groups: NDArray, pos_label: Hashable
) -> Outcomes:
    if pos_label is not None:
        raise ValueError("pos_label names a class, but the predictions are continuous. Omit it.")
    predictions = RegressionPredictions(groups, y.astype(float), predicted.astype(float))
    return Outcomes({None: predictions}, [])


def _pair_one_class(
    risk: NDArray[np.float64], y: NDArray, groups: NDArray, outcome_class: Hashable
) -> Outcomes:
    if not ((risk >= 0) & (risk <= 1)).all():
        raise ValueError("A risk must be a probability, from 0 to 1. Pass predict_proba's output.")
    is_case = pd.Series(y).isin([outcome_class]).to_numpy()
    label = normalize_class_label(outcome_class)
    note = f"The outcome (positive class) is {format_names([label])}."
    return Outcomes({label: BinaryPredictions(groups, is_case, risk)}, [note])


def _pair_classes(
    probabilities: dict[Hashable, NDArray[np.float64]],
    y: NDArray,
    groups: NDArray,
    outcome_class: Hashable,
) -> Outcomes:
    """Evaluate ``outcome_class`` or, if that is None, each class against the rest."""
    unseen_class_notes = _describe_unseen_classes(list(probabilities), y, groups)
    if outcome_class is not None:
        outcomes = _pair_one_class(probabilities[outcome_class], y, groups, outcome_class)
    else:
        outcomes = Outcomes({}, ["Each class is evaluated against all others (one-vs-rest)."])
        for label, risk in probabilities.items():
            outcomes.prediction_sets |= _pair_one_class(risk, y, groups, label).prediction_sets
        if len(outcomes.prediction_sets) == 2:
            outcomes.notes.append("To evaluate only the positive class, name it with pos_label=.")
    outcomes.notes += unseen_class_notes
    return outcomes


def _describe_unseen_classes(classes: list[Hashable], y: NDArray, groups: NDArray) -> list[str]:
    """Name the classes of ``y`` that training lacked. Raise if ``y`` is only coded differently."""
    unseen_mask = ~pd.Series(y).isin(classes).to_numpy()
    if not unseen_mask.any():
        return []
    unseen_classes = list(map(normalize_class_label, pd.Series(y[unseen_mask]).drop_duplicates()))
    patient_count = len(pd.unique(groups[unseen_mask]))
    unseen_keys = set(map(normalize_name, unseen_classes))
    is_respelled = not unseen_keys.isdisjoint(map(normalize_name, classes))
    lacks_fitted_class = len(pd.unique(y[~unseen_mask])) < len(classes)
    is_recoded = lacks_fitted_class and patient_count >= MIN_PATIENTS_PER_OUTCOME
    if unseen_mask.all() or is_respelled or is_recoded:
        raise ValueError(
            f"y holds {format_names(unseen_classes)}, but the predicted classes are "
            f"{format_names(map(normalize_class_label, classes))}. Code the labels as in fit."
        )
    return [
        f"The training data lacked the class {format_names(unseen_classes)}. Its "
        f"{unseen_mask.sum():,} sample(s) from {patient_count:,} patient(s) count as negative for "
        "every predicted class."
    ]


def pair_survival_with_table(
    table: pd.DataFrame, labels: SurvivalLabels, groups: NDArray, horizon: float | None
) -> Outcomes:
    """Pair times to an event with the result of `align_predictions`."""
    if "risk" not in table:
        raise ValueError(
            f"The column {format_names(table)} could be a risk score or a time, which rank in "
            "opposite directions. Pass a column 'risk' that is higher for an earlier event: rename "
            "a risk score, or use -np.log(predicted_time)."
        )
    risk_score = table["risk"].to_numpy(float)
    survival = SurvivalPredictions(groups, labels.event, labels.duration, risk_score)
    return _pair_without_horizon(survival, horizon)


def pair_survival_with_model(
    model: BaseEstimator,
    X: ModelInput,
    y: object,
    labels: SurvivalLabels,
    groups: NDArray,
    horizon: float | None,
) -> Outcomes:
    """Pair times to an event with the predictions of ``model``. ``y`` is ``labels``, unparsed."""
    if is_classifier(model) or is_regressor(model):
        raise ValueError(
            "y is a time to event, but the model is a classifier or regressor. Pass the label "
            "that it predicts."
        )
    risk_score, predicts_time = predict_risk_score(model, X, y)
    survival = SurvivalPredictions(groups, labels.event, labels.duration, risk_score)
    if not hasattr(model, "predict_survival"):
        survival.has_slope = not predicts_time
        return _pair_without_horizon(survival, horizon)
    if horizon is None and not labels.event.any():
        return Outcomes({None: survival}, [])
    horizon = horizon or min(np.median(labels.duration[labels.event]), model.times_[-1])
    risk = 1 - model.predict_survival(X, [horizon]).to_numpy(float)[:, 0]
    note = (
        f"The outcome is an event by the time {horizon:g} (the horizon). Censoring before it is "
        "handled by inverse probability of censoring weights (IPCW), so the AUROC is the "
        "time-dependent (cumulative/dynamic) one. Concordance (Harrell's C) and the calibration "
        "slope (a Cox regression coefficient) use all follow-up."
    )
    return Outcomes({None: HorizonPredictions(survival, risk, horizon)}, [note])


def _pair_without_horizon(survival: SurvivalPredictions, horizon: float | None) -> Outcomes:
    if horizon:
        raise ValueError("horizon needs a model with predict_survival, such as CAATSurvival.")
    if survival.has_slope:
        note = (
            "The calibration slope is the coefficient of the risk score in a Cox regression. Its "
            "ideal value is 1 if the score is a log hazard ratio."
        )
    else:
        note = "The model predicts survival times, so a lower prediction counts as a higher risk."
    return Outcomes({None: survival}, [note])
