"""The base class of all estimators: validation of parameters and input, and stored state."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Concatenate

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from sklearn_caat._features import Preprocessor
from sklearn_caat._model_selection import SplitProvenance
from sklearn_caat._persistence import pack_state, unpack_state
from sklearn_caat._records import format_names
from sklearn_caat._validation import Constraint
from sklearn_caat.cohort import Cohort, check_held_out
from sklearn_caat.estimators._input import to_cohort
from sklearn_caat.estimators._leaks import check_static_covariates, tabulate_labels
from sklearn_caat.estimators._types import CohortLike, RandomStateLike, Window
from sklearn_caat.estimators._window import check_sequences_within_window, truncate_to_window

_MAX_SEED = 2**31 - 1
_MAX_LISTED_VARIABLES = 30


def rollback_on_error[Estimator, **Parameters, Result](
    fit: Callable[Concatenate[Estimator, Parameters], Result],
) -> Callable[Concatenate[Estimator, Parameters], Result]:
    """Restore the estimator's attributes if ``fit`` raises, so that an earlier model survives."""

    @functools.wraps(fit)
    def wrapper(self: Estimator, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        previous_attributes = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = previous_attributes
            raise

    return wrapper


class CohortEstimator(BaseEstimator):
    """The base class of every estimator that takes a `Cohort`.

    A subclass is a dataclass, with ``eq=False`` and ``repr=False`` to keep scikit-learn's
    behaviour, and declares the constraints on its parameters in ``_constraints``. Its ``fit`` is
    decorated with `rollback_on_error` and calls `_validate_fit_input` first. Its ``transform`` or
    ``predict`` calls `_validate_predict_input` first.
    """

    _constraints: ClassVar[dict[str, Constraint]] = {}
    _accepts_sequences: ClassVar[bool] = False  # see ``as_sequences`` of `to_cohort`
    _learns_from_values: ClassVar[bool] = True  # False if fit reads only names and lengths

    random_state: RandomStateLike  # a parameter of the subclasses that call `_draw_seed`

    # A fit with labels sets these to describe its training samples; otherwise they are empty.
    selection_: SplitProvenance | None
    training_patients_: NDArray[np.integer]
    window_: Window

    def _validate_fit_input(self, X: CohortLike, y: ArrayLike | None = None) -> Cohort:
        """Validate the parameters, ``X`` and ``y``, record their provenance, and convert ``X``."""
        self._check_parameters()
        cohort, feature_count = to_cohort(X, self._accepts_sequences)
        if y is not None:
            cohort.check_label_order(y)
        if y is not None or self._learns_from_values:
            check_held_out(cohort)
        _check_no_subject_constant_variables(cohort)

        self.__dict__.pop("n_features_in_", None)
        if feature_count is not None:
            self.n_features_in_ = feature_count
        cohort = _attach_provenance(cohort)
        if y is None:
            self.selection_ = None
            self.window_ = {}
            self.training_patients_ = np.empty(0, dtype=int)
        else:
            labels = tabulate_labels(y, is_categorical=is_classifier(self))
            check_static_covariates(cohort, labels)
            self.selection_ = cohort.selection
            self.window_ = cohort.schema.window
            self._record_training_patients(cohort, labels.index.to_numpy())
        return cohort

    def _validate_predict_input(self, X: CohortLike) -> Cohort:
        """Validate, convert and truncate the input of ``transform`` or ``predict``."""
        return self._truncate_to_window(self._convert_predict_input(X))

    def _convert_predict_input(self, X: CohortLike) -> Cohort:
        """Validate ``X`` against the fitted estimator, and convert it."""
        check_is_fitted(self)
        cohort, feature_count = to_cohort(X, self._accepts_sequences)
        self._check_feature_count(feature_count)
        cohort = _attach_provenance(cohort)
        self._check_patient_split(cohort)
        return cohort

    def _check_parameters(self) -> None:
        for name, constraint in self._constraints.items():
            value = getattr(self, name)
            if not constraint.is_valid(value):
                raise ValueError(
                    f"The {name!r} parameter of {type(self).__name__} must be "
                    f"{constraint.description}. Got {value!r} instead."
                )

    def _check_feature_count(self, feature_count: int | None) -> None:
        """Raise if an array, whose features have no names, differs in width from that of fit."""
        if feature_count is None or not self._is_fitted_on_array():
            return
        if feature_count != self.n_features_in_:
            raise ValueError(
                f"X has {feature_count} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )

    def _is_fitted_on_array(self) -> bool:
        return "n_features_in_" in vars(self)

    def _check_patient_split(self, X: Cohort) -> None:
        """Raise if ``X`` and the labelled training set hold different samples of one patient."""
        if self.selection_ is None:
            return
        shared_count = X.get_split_provenance().count_shared_patients(self.selection_)
        if shared_count:
            raise ValueError(
                f"{shared_count} patient(s) have samples on both sides of this split, so its "
                "scores would be optimistic. Split by patient: pass cv=X.folds(y), or a grouped "
                "splitter with groups=X.groups. For a split by time, use X.allow_shared_patients()."
            )

    def _record_training_patients(self, X: Cohort, sample_indices: NDArray[np.integer]) -> None:
        """Store the indices of the patients whose labels are learned, for `check_held_out`."""
        self.training_patients_ = np.unique(X.get_split_provenance().patient[sample_indices])

    def _truncate_to_window(self, X: Cohort) -> Cohort:
        """Truncate raw records to the window of the labelled training records."""
        check_is_fitted(self)
        preprocessor = self._get_preprocessor()
        if preprocessor is None:
            check_sequences_within_window(X, self._get_window())
            return X
        return truncate_to_window(X, preprocessor.schema, self._get_window())

    def _get_window(self) -> Window:
        return self.window_

    def _get_preprocessor(self) -> Preprocessor | None:
        """Return the fitted preprocessor of raw records, or None if the input is sequences."""
        return None

    def _draw_seed(self) -> int:
        """Draw one seed. With ``random_state=None``, NumPy's global generator is not used."""
        if self.random_state is None:
            generator = np.random.RandomState()
        else:
            generator = check_random_state(self.random_state)
        return int(generator.randint(_MAX_SEED))

    def __getstate__(self) -> dict[str, Any]:
        return pack_state(dict(vars(self)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(unpack_state(state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        return tags


def _attach_provenance(X: Cohort) -> Cohort:
    """Return ``X`` with an explicit `SplitProvenance`, which a transformer's output inherits."""
    return replace(X, selection=X.get_split_provenance())


def _check_no_subject_constant_variables(X: Cohort) -> None:
    """Raise if reading the records flagged variables as possible copies of a label."""
    names = X.schema.constant
    if names:
        raise ValueError(
            f"{format_names(names, _MAX_LISTED_VARIABLES)} differ between subjects but repeat over "
            "each one's visits, as outcomes do. When building the cohort, name each in static= if "
            "it was known at the start, in drop= if it is an outcome or an id, or in numeric= if "
            "it is a measurement. Categories that change for a few subjects go in categorical=."
        )
