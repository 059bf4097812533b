"""New records are limited to the observation window of a model's labelled training records."""

import warnings
from dataclasses import replace

import numpy as np

from sklearn_caat._records import Schema
from sklearn_caat.cohort import Cohort, apply_window, format_window
from sklearn_caat.estimators._types import Window


def truncate_to_window(X: Cohort, fitted_schema: Schema, window: Window) -> Cohort:
    """Truncate raw records to ``window``, and warn of those that are longer or shorter."""
    result = apply_window(X, replace(fitted_schema, window=window))
    if result.length_comparisons is None:
        return result.cohort
    if "longer" in result.length_comparisons:
        warnings.warn(
            "Some records are longer than the model's window, so they were cut with "
            f"{format_window(X, window)}, as in fit. Later events have no effect on the output.",
            stacklevel=2,
        )
    if "shorter" in result.length_comparisons and _is_truncated_before_window_end(X, window):
        warnings.warn(
            f"Some samples end before the model's window, {format_window(X, window)}, does. "
            "Their risks may be miscalibrated; fit with X.every to predict at any time.",
            stacklevel=2,
        )
    return result.cohort


def check_sequences_within_window(X: Cohort, window: Window) -> None:
    """Raise if sequences extend past ``window``. Steps summarise events, so cannot be truncated."""
    if not X.is_sequences or not format_window(X, window):
        return
    marks = apply_window(X, replace(X.schema, window=window)).length_comparisons
    if marks is not None and "longer" in marks:
        raise ValueError(
            f"The model was fitted on records cut with {format_window(X, window)}, but some of "
            "these are longer. Cut the records in the same way first."
        )


def _is_truncated_before_window_end(X: Cohort, window: Window) -> bool:
    """Return whether the caller's truncation, rather than a lack of events, can end a record."""
    for method_name, length in X.schema.window.items():
        if method_name == "at":
            return True
        fitted_length = window.get(method_name) or -np.inf
        if length is not None and length < fitted_length:
            return True
    return False
