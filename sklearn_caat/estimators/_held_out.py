"""A check that a model is evaluated on patients whose labels it has not learned."""

import numpy as np
from sklearn.base import BaseEstimator

from sklearn_caat._model_selection import SplitProvenance
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._meta_estimators import get_ensemble_members, iter_steps


def check_held_out(model: BaseEstimator, X: Cohort) -> None:
    """Raise if ``model`` learned the labels of patients in ``X``.

    A model stores no ids, so an overlap is detected only between subsets of one cohort.
    """
    provenance = X.get_split_provenance()
    for step in iter_steps(model):
        for member in get_ensemble_members(step):
            check_held_out(member, X)
        shared_count = _count_training_patients(step, provenance)
        if shared_count:
            raise ValueError(
                f"The model was fitted on {shared_count} of the patients in X, so its scores would "
                "be optimistic. Pass held-out patients, as from X.folds(y). To score training "
                "patients on purpose, pass X.allow_shared_patients()."
            )


def _count_training_patients(estimator: BaseEstimator, provenance: SplitProvenance) -> int:
    """Count the patients in ``provenance`` whose labels ``estimator`` learned."""
    # Unfitted estimators and those of other libraries lack the attribute.
    training_provenance = getattr(estimator, "selection_", None)
    if training_provenance is None or not provenance.has_same_source(training_provenance):
        return 0
    return len(np.intersect1d(provenance.patient, estimator.training_patients_))
