"""`load`, which reads the model file of any estimator."""

import os

from sklearn.base import BaseEstimator

from sklearn_caat._persistence import read_model
from sklearn_caat.estimators import finetune, survival  # noqa: F401  (they register their classes)
from sklearn_caat.estimators._persistence import deserialize_estimator


def load(path: str | os.PathLike[str]) -> BaseEstimator:
    """Read a file that the ``save`` of an embedder or a predictor wrote. It runs no stored code.

    Examples
    --------
    >>> import tempfile
    >>> from sklearn_caat import CAATEmbedder, Cohort
    >>> X = Cohort.from_arrays({"hr": [[[71.0], [88.0]]]})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     CAATEmbedder(max_epochs=1).fit(X).save(f"{directory}/icu.caat")
    ...     load(f"{directory}/icu.caat")
    CAATEmbedder(max_epochs=1)
    """
    return deserialize_estimator(read_model(path))
