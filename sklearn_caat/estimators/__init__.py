"""The scikit-learn estimators. Stored pickles name the modules without an underscore."""

from sklearn_caat.estimators._base import CohortEstimator
from sklearn_caat.estimators._held_out import check_held_out
from sklearn_caat.estimators._input import to_cohort
from sklearn_caat.estimators._leaks import check_static_covariates, tabulate_labels
from sklearn_caat.estimators._meta_estimators import (
    find_outcome_class,
    get_final_estimator,
    get_first_embedder,
    get_first_estimator,
)
from sklearn_caat.estimators._types import CohortLike

__all__ = [
    "CohortEstimator",
    "CohortLike",
    "check_held_out",
    "check_static_covariates",
    "find_outcome_class",
    "get_final_estimator",
    "get_first_embedder",
    "get_first_estimator",
    "tabulate_labels",
    "to_cohort",
]
