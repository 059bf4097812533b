"""Model files and input descriptions, for the embedder and the predictors."""

import os
from abc import abstractmethod
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from sklearn_caat._features import InputProfile, Preprocessor
from sklearn_caat._persistence import encode_metadata, read_model, write_model
from sklearn_caat._records import Schema, to_list
from sklearn_caat.estimators._base import CohortEstimator

_ESTIMATOR_CLASSES: dict[str, type[CohortEstimator]] = {}  # those that a model file may name
# Stored in place of a frozen ``embedder``, which equals ``embedder_``. Files hold this exact text.
_FROZEN_EMBEDDER_MARKER = "the fitted embedder, frozen"


def register_estimator[EstimatorClass: type[CohortEstimator]](
    cls: EstimatorClass,
) -> EstimatorClass:
    """Allow model files to hold instances of ``cls``, under its name."""
    _ESTIMATOR_CLASSES[cls.__name__] = cls
    return cls


class PersistenceMixin:
    """`save`, `load` and `describe_inputs`, for a `CohortEstimator` that reads raw records."""

    profile_: InputProfile

    @abstractmethod
    def _get_preprocessor(self) -> Preprocessor | None:
        """Return the preprocessor that ``schema_`` and `describe_inputs` describe."""

    def save(self, path: str | os.PathLike[str], metadata: dict[str, Any] | None = None) -> None:
        """Write one file of safetensors and JSON, atomically. Loading runs no code from it.

        Parameters
        ----------
        path : path
        metadata : dict, optional
            Plain data to store with the model, available as ``metadata_`` after loading.

        Examples
        --------
        >>> import tempfile
        >>> from sklearn_caat import CAATEmbedder, Cohort
        >>> X = Cohort.from_arrays({"hr": [[[71.0], [88.0]]]})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     CAATEmbedder(max_epochs=1).fit(X).save(f"{directory}/icu.caat")
        ...     CAATEmbedder.load(f"{directory}/icu.caat").transform(X).lengths
        array([2])
        """
        check_is_fitted(self)
        state = serialize_estimator(cast(CohortEstimator, self))
        if metadata is None:
            metadata = vars(self).get("metadata_", {})  # only a loaded model has any
        state["attributes"]["metadata_"] = encode_metadata(metadata)
        write_model(state, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that this class's `save` wrote. `sklearn_caat.load` reads any model file."""
        state = read_model(path)
        stored_name = state["estimator"]
        if stored_name != _get_registered_name(cls):
            raise ValueError(f"{path} holds a {stored_name}. Open it with sklearn_caat.load.")
        return deserialize_estimator(state, cls)

    @property
    def schema_(self) -> Schema:
        return self._get_fitted_preprocessor().schema

    def describe_inputs(self) -> pd.DataFrame:
        """Describe the variables that the model reads, and their distribution in training.

        Returns
        -------
        DataFrame
            A row per variable, with its ``kind``, ``modality``, ``unit`` (if its values named one)
            and ``coverage``: the fraction of patients who had it. For a numeric variable, ``low``,
            ``median`` and ``high`` are the 5th, 50th and 95th percentiles of the samples' means. A
            categorical variable lists its common ``categories``. A rare code's name is not stored,
            so it appears as a hash, but the model still reads it.

        Examples
        --------
        >>> from sklearn_caat import CAATEmbedder, Cohort
        >>> visits = pd.DataFrame({"id": [1, 2, 3], "day": 0, "hr": [60, 70, 80]})
        >>> X = Cohort.from_wide(visits, subject="id", time="day")
        >>> CAATEmbedder(max_epochs=0).fit(X).describe_inputs()[["kind", "coverage", "median"]]
                     kind  coverage  median
        variable
        hr        numeric       1.0    70.0
        """
        columns = self._get_fitted_preprocessor().columns
        return self.profile_.describe(columns)

    def _get_fitted_preprocessor(self) -> Preprocessor:
        check_is_fitted(self)
        preprocessor = self._get_preprocessor()
        assert preprocessor is not None
        return preprocessor


def _get_registered_name(cls: type) -> str:
    """Return the name of ``cls`` or, for a user's subclass, of its nearest registered base."""
    return next(base.__name__ for base in cls.__mro__ if base in _ESTIMATOR_CLASSES.values())


def serialize_estimator(estimator: CohortEstimator) -> dict[str, Any]:
    """Return the state of ``estimator`` as plain data, for `write_model`."""
    _check_no_custom_text_encoder(estimator)
    state = estimator.__getstate__()
    state["attributes"] = {
        name: _serialize_attribute(name, value)
        for name, value in state["attributes"].items()
        if name != "_metadata_request"  # scikit-learn's metadata routing
    }
    return state | {"estimator": _get_registered_name(type(estimator))}


def _serialize_attribute(name: str, value: object) -> object:
    """Convert nested estimators to plain data, and reset parameters that cannot be stored."""
    if isinstance(value, CohortEstimator):
        return serialize_estimator(value)
    if isinstance(value, FrozenEstimator):
        return _FROZEN_EMBEDDER_MARKER
    if name in ("text_encoder", "checkpoint") or isinstance(value, np.random.RandomState):
        return None
    if name == "device" and value is not None:
        return str(value)
    if name == "modalities" and value is not None:
        return to_list(value)
    return value


def _check_no_custom_text_encoder(estimator: CohortEstimator) -> None:
    if "input_" not in vars(estimator):  # unfitted, or a predictor, whose parts are checked in turn
        return
    note_encoder = estimator.input_.columns.note_encoder
    if note_encoder is not None and note_encoder.transformer:
        raise ValueError(
            "A custom text_encoder is code, which a model file cannot hold. Store the model with "
            "joblib.dump, or fit it with the default text encoder."
        )


def deserialize_estimator(state: dict[str, Any], cls: type | None = None) -> CohortEstimator:
    """Invert `serialize_estimator`. Pass ``cls`` to create a subclass of the registered class."""
    estimator = (cls or _ESTIMATOR_CLASSES[state["estimator"]])()
    attributes = state["attributes"]
    # Nested estimators have a format version each, so they skip this estimator's migration.
    nested_names = [name for name in attributes if _is_estimator_state(name, attributes[name])]
    nested_estimators = {name: deserialize_estimator(attributes.pop(name)) for name in nested_names}
    estimator.__setstate__(state)
    estimator.__dict__.update(nested_estimators)
    if vars(estimator).get("embedder") == _FROZEN_EMBEDDER_MARKER:
        estimator.embedder = FrozenEstimator(estimator.embedder_)
    return estimator


def _is_estimator_state(name: str, value: object) -> bool:
    """Return whether an attribute holds a result of `serialize_estimator`."""
    is_user_data = name == "metadata_"
    return (
        not is_user_data and isinstance(value, dict) and {"estimator", "attributes"} <= set(value)
    )
