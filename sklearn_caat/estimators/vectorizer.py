"""The paper's "raw" input: a plain feature vector for each step."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sklearn_caat._features import ColumnMap, PreprocessedCohort, Preprocessor, Step, TextEncoder
from sklearn_caat._ragged import concatenate_ranges
from sklearn_caat._records import DenseSequences
from sklearn_caat._validation import Constraint, require_any, require_integer, require_one_of
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._base import CohortEstimator, rollback_on_error
from sklearn_caat.estimators._output import SequenceTransformerMixin
from sklearn_caat.estimators._types import CohortLike


@dataclass(eq=False, repr=False)
class StepVectorizer(SequenceTransformerMixin, CohortEstimator):
    """Turn records into sequences of plain vectors, with no network.

    Numbers become z-scores, categories one-hot columns and notes 30 values. Each is carried
    forward until it is next recorded, and is 0 (for a number, the training mean) before the
    first time. Static covariates repeat at every step. A sample with no history has one step.

    Parameters
    ----------
    step : None, "auto", number or duration, default=None
        The length of a step, which holds each variable's last value. None keeps every time point.
    max_steps : int or None, default=200
        Longer records keep their latest steps, with a warning.
    modalities : list of str, optional
        The modalities to keep. Static covariates are always kept.
    text_encoder : scikit-learn transformer, optional
        Turns a list of notes into vectors, in place of TF-IDF.

    Examples
    --------
    >>> import pandas as pd
    >>> visits = pd.DataFrame({"id": 1, "day": [0, 2, 9], "hr": [70, None, 90]})
    >>> visits["sbp"] = [None, 1, 3]
    >>> X = Cohort.from_wide(visits, subject="id", time="day")
    >>> StepVectorizer().fit_transform(X).to_frame().sort_index(axis=1)
                   hr  sbp
    id step_time
    1  0.0       -1.0  0.0
       2.0       -1.0 -1.0
       9.0        1.0  1.0
    """

    _constraints: ClassVar[dict[str, Constraint]] = {
        "max_steps": require_any(require_one_of(None), require_integer(1))
    }

    step: Step = None
    max_steps: int | None = 200
    _: KW_ONLY
    modalities: list[str] | None = None
    text_encoder: TextEncoder | None = None

    @rollback_on_error
    def fit(self, X: CohortLike, y: ArrayLike | None = None) -> Self:
        """Learn the columns, with their means and standard deviations. ``y`` is only validated."""
        preprocessed = Preprocessor.fit_for_steps(
            self._validate_fit_input(X, y),
            modalities=self.modalities,
            text_encoder=self.text_encoder,
            scaling="z",
            step=self.step,
        )
        self.input_ = preprocessed.preprocessor
        return self

    def transform(self, X: CohortLike) -> Cohort:
        """Return a `Cohort` of float32 steps, which keeps the modalities and the steps' times."""
        cohort = self._validate_predict_input(X)
        lengths, times, values = self._vectorize_steps(self.input_.transform(cohort))
        columns = self.input_.columns
        names = _make_unique_column_names(columns)
        blocks = {}
        for modality in np.unique(columns.modality):
            column_mask = columns.modality == modality
            blocks[modality] = DenseSequences.from_lengths(
                lengths, times, values.compress(column_mask, axis=1), names[column_mask]
            )
        return cohort.with_steps(blocks)

    def _vectorize_steps(
        self, preprocessed: PreprocessedCohort
    ) -> tuple[NDArray[np.integer], NDArray[np.float64], NDArray[np.float32]]:
        """Return the lengths, times and forward-filled values of the latest ``max_steps`` steps."""
        length_chunks = []
        time_chunks = []
        value_chunks = []
        truncated_count = 0
        for sample_indices in preprocessed.split_samples():
            table = preprocessed.build_step_table(sample_indices)
            full_lengths = table.steps.lengths
            lengths = np.minimum(full_lengths, self.max_steps or full_lengths)
            row_indices = concatenate_ranges(np.cumsum(full_lengths) - lengths, lengths)
            length_chunks.append(lengths)
            time_chunks.append(table.steps.time[row_indices])
            value_chunks.append(table.forward_fill()[row_indices])
            truncated_count += int((lengths < full_lengths).sum())
        if truncated_count:
            warnings.warn(
                f"{truncated_count} record(s) are cut to their latest {self.max_steps} steps. To "
                "keep everything, use StepVectorizer(step='auto') or "
                "StepVectorizer(max_steps=None).",
                stacklevel=3,
            )
        return (
            np.concatenate(length_chunks),
            np.concatenate(time_chunks),
            np.concatenate(value_chunks),
        )

    def _get_preprocessor(self) -> Preprocessor:
        return self.input_


def _make_unique_column_names(columns: ColumnMap) -> NDArray[np.object_]:
    """Prefix each static covariate that is also a timed variable, as weight can be."""
    is_duplicate = columns.static & np.isin(columns.name, columns.name[~columns.static])
    return np.where(is_duplicate, "static_" + columns.name, columns.name)
