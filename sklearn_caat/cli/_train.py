"""``sklearn-caat train``: fit a predictor, and evaluate it on held-out patients."""

import copy
import math
import warnings
from argparse import Namespace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import sklearn_caat
from sklearn_caat._model_selection import split_holdout
from sklearn_caat._targets import compute_strata
from sklearn_caat.cli._dataset import Dataset, read_dataset, remove_held_out_split
from sklearn_caat.cli._messages import print_status
from sklearn_caat.cli._model import (
    CLASS_NAMES_KEY,
    EVENT_KEY,
    LABEL_KEY,
    PREDICTION_TIME_KEY,
    Predictor,
)
from sklearn_caat.cli._output import check_output_paths, get_verbosity

_DEFAULT_TEST_SIZE = 0.2
_PRETRAINING_EPOCHS_PER_FINETUNING_EPOCH = 3


def run_command(args: Namespace) -> None:
    check_output_paths(args, is_table=False)
    _check_test_size(args)
    training_set, test_set = _split_dataset(read_dataset(args), args)
    _check_report_options(training_set, test_set, args)

    model = _fit_predictor(training_set, args)
    labels = training_set.labels
    labelled_count = training_set.has_label.sum()
    print_status(
        args, f"Trained on {labelled_count:,} labelled samples. {labels.describe_target()}"
    )
    if len(test_set.X):
        _report_test_scores(model, training_set, test_set, args)

    metadata = training_set.metadata | {
        PREDICTION_TIME_KEY: args.prediction_time,
        LABEL_KEY: labels.column_name,
        CLASS_NAMES_KEY: training_set.list_class_names(),
        EVENT_KEY: labels.outcome if labels.kind == "survival" else None,
    }
    model.save(args.output, metadata)
    output_paths = [str(path) for path in (args.output, args.report) if path]
    print_status(args, f"Wrote {' and '.join(output_paths)}")


def _check_test_size(args: Namespace) -> None:
    report_options = args.by, args.threshold, args.horizon
    needs_test_set = args.report or any(option is not None for option in report_options)
    if not 0 <= (args.test_size or 0) < 1 or (args.test_size == 0 and needs_test_set):
        raise ValueError(
            "--test-size must be a fraction below 1, and above 0 for a report and its options."
        )


def _check_report_options(training_set: Dataset, test_set: Dataset, args: Namespace) -> None:
    """Raise before training if the report would fail after it."""
    kind = training_set.labels.kind
    if args.report and not len(test_set.X):
        raise ValueError("No held-out patient has a label to report on. Pass --test-size 0.3.")
    if kind == "survival":
        max_duration = training_set.y["duration"].max()
        if (args.horizon or 0) > max_duration:
            raise ValueError(
                f"--horizon is past the longest duration in training, {max_duration:g}."
            )
    if len(test_set.X):
        sklearn_caat.evaluation.check_options(
            test_set.X, kind, by=args.by, threshold=args.threshold, horizon=args.horizon
        )


def _split_dataset(dataset: Dataset, args: Namespace) -> tuple[Dataset, Dataset]:
    """Return the training samples, and the labelled samples of the test patients."""
    if dataset.held_out_mask.any() and args.test_size is None:
        print_status(args, "Testing on the split held_out")
        test_mask = dataset.held_out_mask
    else:
        dataset = remove_held_out_split(dataset, args)
        test_size = _DEFAULT_TEST_SIZE if args.test_size is None else args.test_size
        test_mask = _draw_test_mask(dataset, test_size, args.seed)
    return dataset.select_samples(~test_mask), dataset.select_samples(test_mask & dataset.has_label)


def _draw_test_mask(dataset: Dataset, test_size: float, seed: int) -> NDArray[np.bool_]:
    """Mark all samples of a stratified random fraction of the labelled patients."""
    y = dataset.y
    patients = pd.Index(dataset.X.groups)
    labelled_indices = np.flatnonzero(dataset.has_label)
    strata = compute_strata(y.iloc[labelled_indices])
    _, test_indices = split_holdout(dataset.X.groups[labelled_indices], strata, test_size, seed)
    test_mask = patients.isin(patients[labelled_indices[test_indices]])
    if dataset.labels.kind == "classes":  # the model must learn every class, however rare
        has_test_only_class = (y.notna() & ~y.isin(y[~test_mask])).to_numpy()
        test_mask &= ~patients.isin(patients[has_test_only_class])
    return test_mask


def _fit_predictor(training_set: Dataset, args: Namespace) -> Predictor:
    predictor_classes: dict[str, type[Predictor]] = {
        "classes": sklearn_caat.CAATClassifier,
        "number": sklearn_caat.CAATRegressor,
        "survival": sklearn_caat.CAATSurvival,
    }
    parameters = {"device": args.device, "verbose": get_verbosity(args), "random_state": args.seed}
    model = predictor_classes[training_set.labels.kind](**parameters)
    if args.epochs is not None:
        model.embedder = sklearn_caat.CAATEmbedder(max_epochs=args.epochs, **parameters)
        model.max_epochs = math.ceil(args.epochs / _PRETRAINING_EPOCHS_PER_FINETUNING_EPOCH)
    return model.fit(training_set.X, training_set.encode_labels())


def _report_test_scores(
    model: Predictor, training_set: Dataset, test_set: Dataset, args: Namespace
) -> None:
    """Print the evaluation report, and write it to --report."""
    report = sklearn_caat.evaluation.report(
        _copy_with_class_names(model, training_set),
        test_set.X,
        test_set.y,
        by=args.by,
        threshold=args.threshold,
        horizon=args.horizon,
        random_state=args.seed,
    )
    report.notes.insert(0, "These patients were held out of all training.")
    report.notes.insert(2, training_set.labels.describe_target())
    print(report)
    if args.report:
        report.to_html(args.report)
    if report.metrics.isna().all(axis=None):
        message = "The model could not be evaluated. Hold out more, as in --test-size 0.5."
        warnings.warn(message, stacklevel=2)


def _copy_with_class_names(model: Predictor, training_set: Dataset) -> Predictor:
    """Return a shallow copy of a binary ``model`` with class names, so that `report` shows them.

    The copy must not be saved: scikit-learn's scorers require sorted ``classes_``.
    """
    class_names = training_set.list_class_names()
    if class_names is None:
        return model
    named_model = copy.copy(model)
    named_model.classes_ = np.array(class_names, dtype=training_set.y.dtype)
    named_model.pos_label = training_set.labels.outcome
    return named_model
