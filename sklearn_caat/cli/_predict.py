"""``sklearn-caat predict``: write risks, with the outcome that they refer to."""

import warnings
from argparse import Namespace

import pandas as pd

from sklearn_caat import CAATClassifier, CAATRegressor, CAATSurvival, load
from sklearn_caat._records import STATIC_TIME
from sklearn_caat.cli._inference import read_samples, write_sample_table
from sklearn_caat.cli._model import CLASS_NAMES_KEY, EVENT_KEY, LABEL_KEY
from sklearn_caat.cli._outcomes import find_class, format_outcome, needs_outcome_column
from sklearn_caat.cli._output import check_output_paths
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import find_outcome_class
from sklearn_caat.evaluation import make_prediction_table


def run_command(args: Namespace) -> None:
    check_output_paths(args)
    model = load(args.model).set_params(device=args.device)
    if not isinstance(model, CAATClassifier | CAATRegressor | CAATSurvival):
        raise ValueError(f"{args.model} is an embedder. Use embed, or make a predictor with train.")
    if args.horizon is not None and not isinstance(model, CAATSurvival):
        raise ValueError("--horizon is for a survival model. Omit it.")
    is_binary = isinstance(model, CAATClassifier) and len(model.classes_) == 2
    if args.positive and not is_binary:
        raise ValueError("--positive is for a model of two classes. Omit it.")

    X, window_status = read_samples(args, model)
    X = X.allow_shared_patients()  # nothing is scored here
    _warn_of_empty_samples(X)
    if isinstance(model, CAATSurvival):
        table = _predict_survival(model, X, args.horizon)
    elif isinstance(model, CAATClassifier):
        table = _predict_classes(model, X, args.positive)
    else:
        table = make_prediction_table(model, X, "number", X.index)
    if window_status is not None:
        table["window"] = window_status
    write_sample_table([table], args)


def _predict_classes(model: CAATClassifier, X: Cohort, positive: str | None) -> pd.DataFrame:
    classes = model.classes_.tolist()
    class_names = model.metadata_.get(CLASS_NAMES_KEY) or classes
    pos_label = find_outcome_class(model)
    if positive:
        pos_label = classes[class_names.index(find_class(class_names, positive))]
    table = make_prediction_table(model, X, "classes", X.index, pos_label)
    if pos_label is None:
        return table
    outcome = class_names[classes.index(pos_label)]
    label_name = model.metadata_.get(LABEL_KEY, model.label_name_)
    if "outcome" in table or needs_outcome_column(label_name, outcome, class_names):
        table["outcome"] = format_outcome(label_name, outcome)
    return table


def _predict_survival(model: CAATSurvival, X: Cohort, horizon: float | None) -> pd.DataFrame:
    table = make_prediction_table(model, X, "survival", X.index)
    if horizon is not None:
        table[f"risk_by_{horizon:g}"] = 1 - model.predict_survival(X, [horizon]).to_numpy()
    label_name = model.metadata_.get(LABEL_KEY, "event")
    table["outcome"] = format_outcome(label_name, model.metadata_.get(EVENT_KEY, 1))
    table["scale"] = "risk is a log hazard ratio"
    return table


def _warn_of_empty_samples(X: Cohort) -> None:
    """Warn of samples without input, whose risks the output does not distinguish."""
    static_counts = X.events.find_rows_after(STATIC_TIME) - X.events.start
    masks = {
        "no event in their window": X.lengths == 0,
        "no static covariate": (static_counts == 0) & X.variables.static.any(),
    }
    for problem, mask in masks.items():
        if mask.any():
            warnings.warn(f"{mask.sum():,} of {len(X):,} samples have {problem}.", stacklevel=2)
