"""Label encoding and prediction methods, shared by all classifiers and regressors.

List a mixin before the estimator's base class. That class trains a model with
`_get_output_count` outputs on the result of `_encode_labels`, and implements `_Predictor`.
"""

import warnings
from typing import Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from sklearn_caat._targets import is_survival_target
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._input import to_cohort
from sklearn_caat.estimators._types import CohortLike

_MIN_EVENT_COUNT = 10
# A single outlier lies beyond the other labels by this many times their range. Several could be a
# real subgroup, so the required distance grows with their number, up to a maximum.
_OUTLIER_DISTANCE = 3
_MAX_OUTLIER_DISTANCE = 30
_MAX_OUTLIER_FRACTION = 0.1
_MIN_RANGE_SAMPLES = 10  # the range is estimated from at least this many labels above the minimum


class _Predictor(Protocol):
    """What the mixins require of the estimator's base class."""

    def _compute_outputs(self, X: CohortLike) -> NDArray[np.float32]:
        """Return the model's raw ``(samples, outputs)``: logits or standardised targets."""


class _ScaledPredictor(_Predictor, Protocol):
    target_mean_: float
    target_scale_: float


class LogitClassifierMixin(ClassifierMixin):
    """A classifier whose model outputs one logit per class, two for a binary label."""

    def _encode_labels(self, y: ArrayLike, groups: NDArray[np.generic]) -> NDArray[np.integer]:
        """Set ``classes_``, and return each label's index in it."""
        labels = _validate_complete_labels(y)
        check_classification_targets(labels)
        classes, class_indices = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y holds only one class. Pass samples of at least two.")
        self.classes_ = classes
        patient_counts = pd.Series(groups).groupby(class_indices).nunique()
        rarest_class = classes[patient_counts.argmin()]
        warn_if_few_events(patient_counts.min(), f"the class {str(rarest_class)!r}")
        return class_indices.astype(np.int64)

    def _get_output_count(self) -> int:
        return len(self.classes_)

    def predict_proba(self: _Predictor, X: CohortLike) -> NDArray[np.float32]:
        """Return each sample's probability of each class in ``classes_``."""
        return softmax(self._compute_outputs(X), axis=1)

    def predict(self, X: CohortLike) -> NDArray[np.generic]:
        """Return each sample's most probable class."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def score(self, X: CohortLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy on the labelled samples, after checking the order of ``y``."""
        return super().score(*_prepare_score_arguments(X, y, sample_weight))


class ScaledRegressorMixin(RegressorMixin):
    """A regressor whose model outputs one standardised target."""

    def _encode_labels(self, y: ArrayLike, groups: NDArray[np.generic]) -> NDArray[np.float32]:
        """Set ``target_mean_`` and ``target_scale_``, and return the standardised labels."""
        labels = _validate_complete_labels(y)
        values = _clip_outliers(check_array(labels, dtype=float, ensure_2d=False, input_name="y"))
        self.target_mean_ = float(values.mean())
        self.target_scale_ = float(values.std())
        return ((values - self.target_mean_) / (self.target_scale_ or 1)).astype(np.float32)

    def _get_output_count(self) -> int:
        return 1

    def predict(self: _ScaledPredictor, X: CohortLike) -> NDArray[np.float64]:
        """Return each sample's predicted target, in the units of ``y``."""
        return self._compute_outputs(X)[:, 0].astype(float) * self.target_scale_ + self.target_mean_

    def score(self, X: CohortLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R² on the labelled samples, after checking the order of ``y``."""
        return super().score(*_prepare_score_arguments(X, y, sample_weight))


def _prepare_score_arguments(
    X: CohortLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[CohortLike, ArrayLike, ArrayLike | None]:
    """Check the order of ``y``, and drop unlabelled samples, which only pre-training can use."""
    if isinstance(X, Cohort):
        X.check_label_order(y)
    missing_mask = pd.isna(_to_label_array(y))
    if not missing_mask.any():
        return X, y, sample_weight
    sample_indices, labels = select_labeled_samples(y, ~missing_mask)
    cohort, _ = to_cohort(X)
    if sample_weight is not None:
        sample_weight = np.asarray(sample_weight)[sample_indices]
    return cohort[sample_indices], labels, sample_weight


def warn_if_few_events(patient_count: int, outcome_description: str) -> None:
    if patient_count < _MIN_EVENT_COUNT:
        warnings.warn(
            f"Only {patient_count} labelled patient(s) have {outcome_description}. With fewer than "
            f"{_MIN_EVENT_COUNT}, its predicted risks are unreliable: provide more labels.",
            stacklevel=2,
        )


def _clip_outliers(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Winsorise a few isolated labels, each of which would dominate the squared error.

    The tail of a skewed outcome has no such isolated values, so its mean is preserved.
    """
    lower_bound = float(values.min())
    for _ in range(2):  # outliers at one end inflate the range, which masks those at the other
        upper_bound = _find_largest_inlier(values.clip(min=lower_bound))
        lower_bound = -_find_largest_inlier(-values.clip(max=upper_bound))
    clipped = values.clip(lower_bound, upper_bound)
    outlier_mask = clipped != values
    if outlier_mask.any():
        warnings.warn(
            f"{outlier_mask.sum()} label(s), such as {values[outlier_mask][0]:g}, lie far outside "
            f"the range of the others, and are clipped to it: {lower_bound:g} to {upper_bound:g}. "
            "Correct entry errors, and replace missing-value codes with NaN.",
            stacklevel=2,
        )
    return clipped


def _find_largest_inlier(values: NDArray[np.float64]) -> float:
    """Return the largest of ``values`` that is not an outlier."""
    sorted_values = np.sort(values)
    candidates = sorted_values[:-1]
    outlier_counts = np.arange(len(candidates), 0, -1)  # the number of values above each candidate
    ranges = candidates - sorted_values[0]
    min_distances = ranges * np.minimum(_OUTLIER_DISTANCE * outlier_counts, _MAX_OUTLIER_DISTANCE)
    has_range = np.cumsum(ranges > 0) >= _MIN_RANGE_SAMPLES
    has_few_outliers = outlier_counts <= _MAX_OUTLIER_FRACTION * len(sorted_values)
    is_far_below_next = np.diff(sorted_values) > min_distances
    bounds = candidates[has_range & has_few_outliers & is_far_below_next]
    return float(bounds.min(initial=sorted_values[-1]))


def select_labeled_samples(
    y: ArrayLike, candidate_mask: NDArray[np.bool_]
) -> tuple[NDArray[np.integer], NDArray[np.generic]]:
    """Return the indices and the labels of the samples in ``candidate_mask`` that have a label."""
    labels = _to_label_array(y)
    sample_indices = np.flatnonzero(pd.notna(labels) & candidate_mask)
    if not len(sample_indices):
        raise ValueError("Input y contains NaN for every sample with a weight. Pass some labels.")
    selected_labels = labels[sample_indices]
    if len(sample_indices) < len(labels) and labels.dtype == object:
        # Missing values may be all that kept numbers or booleans from their own dtype.
        selected_labels = pd.Series(selected_labels).infer_objects().to_numpy()
    return sample_indices, selected_labels


def _to_label_array(y: ArrayLike | None) -> NDArray[np.generic]:
    """Convert ``y`` to one dimension, keeping missing values."""
    if is_survival_target(y):
        raise ValueError("y is a time to event. Use CAATSurvival, or pass one of its columns.")
    dtype = getattr(y, "dtype", None)
    if getattr(dtype, "kind", None) in ("m", "M"):
        raise ValueError("y holds dates or durations. Pass numbers, as in y / pd.Timedelta('1D').")
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    # In a list of strings, NumPy would convert NaN to the string "nan".
    is_list_with_missing = isinstance(y, list) and pd.isna(y).any()
    return column_or_1d(np.asarray(y, dtype=object if is_list_with_missing else None), warn=True)


def _validate_complete_labels(y: ArrayLike) -> NDArray[np.generic]:
    """Convert ``y`` to one dimension, and raise if a label is missing or infinite."""
    labels = _to_label_array(y)
    missing_count = np.count_nonzero(pd.isna(labels))
    if missing_count:
        raise ValueError(
            f"Input y contains NaN: {missing_count} label(s) are missing. Keep the labelled "
            "samples, with X[y.notna()] and y.dropna()."
        )
    return check_array(labels, dtype=None, ensure_2d=False, input_name="y")
