"""The containers of the estimators' outputs, and their support for ``set_output``."""

from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import TransformerMixin
from sklearn.utils import Tags

type FeatureTable = NDArray[np.float32] | pd.DataFrame


class SequenceTransformerMixin(TransformerMixin):
    """A transformer that returns a `Cohort` of sequences, whatever the ``set_output`` setting."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        # As a class keyword, this would have to be repeated by every subclass.
        super().__init_subclass__(auto_wrap_output_keys=None, **kwargs)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Do nothing, so that a pipeline's ``set_output`` reaches the steps that return tables.

        For a DataFrame of steps, call ``to_frame`` on the output.
        """
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags


class TableTransformerMixin(TransformerMixin):
    """A transformer that returns one float32 row per sample, through `_wrap_output`."""

    def _wrap_output(self, table: NDArray[np.float32], index: pd.Index) -> FeatureTable:
        """Return ``table`` in the container that ``set_output`` selects, with ``index`` if any."""
        return _OutputWrapper.transform(self, pd.DataFrame(index=index), table)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class _OutputWrapper(TransformerMixin):
    """Public access to the ``set_output`` decorator that scikit-learn puts on every ``transform``.

    That decorator copies the index only from a pandas ``X``, which a `Cohort` is not.
    """

    def transform(self, X: pd.DataFrame, table: NDArray[np.float32]) -> FeatureTable:
        return table


def make_history_table(losses: NDArray[np.float64]) -> pd.DataFrame:
    """Convert ``(epochs, 2)`` training and validation losses to the ``history_`` table."""
    history = pd.DataFrame(losses, columns=["train_loss", "validation_loss"])
    history.insert(0, "epoch", history.index + 1)
    return history
