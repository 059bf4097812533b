"""Summary statistics of every variable: the baseline that embeddings have to beat."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_is_fitted

from sklearn_caat._features import (
    WORD_NAME_PATTERN,
    ColumnMap,
    PreprocessedCohort,
    Preprocessor,
    TextEncoder,
    VariableKind,
)
from sklearn_caat._validation import Constraint, require_integer
from sklearn_caat.estimators._base import CohortEstimator, rollback_on_error
from sklearn_caat.estimators._output import FeatureTable, TableTransformerMixin
from sklearn_caat.estimators._persistence import register_estimator
from sklearn_caat.estimators._summary_statistics import (
    RECORD_FEATURE_NAMES,
    STATISTIC_NAMES,
    iter_summary_chunks,
)
from sklearn_caat.estimators._types import CohortLike

_MAX_FULLY_SUMMARIZED_CATEGORIES = 10  # a variable with more gets only a total per category


@register_estimator
@dataclass(eq=False, repr=False, kw_only=True)
class SummaryFeatures(TableTransformerMixin, CohortEstimator):
    """Summarise each variable by its mean, min, max, std, first and last value, and count.

    Statistics cover every event, in the original units, and static covariates appear once. A code
    has only its count. Categories are one-hot encoded; if a variable has more than ten, each has
    only its total. Rare codes, and the output of a ``text_encoder``, are reduced to 30 means. Then
    come the size and length of the record and, by default, the TF-IDF of the words in its notes.

    A variable that a sample never has is NaN, with a count of 0, so follow this with a model that
    takes NaN, such as ``HistGradientBoostingClassifier``, or with an imputer. A variable that has
    no value in any training sample is left out.

    Parameters
    ----------
    modalities : list of str, optional
        The modalities to keep. Static covariates are always kept.
    text_encoder : scikit-learn transformer, optional
        Turns a list of notes into vectors, in place of TF-IDF.
    max_columns : int, default=1024
        The maximum number of numeric variables, and of words, that have columns. Half as many
        categories and codes do; the rest are treated as rare.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn_caat import Cohort
    >>> visits = pd.DataFrame({"id": ["a", "a", "b"], "day": [0, 9, 4], "hr": [70, 90, 64]})
    >>> X = Cohort.from_wide(visits, subject="id", time="day")
    >>> SummaryFeatures().set_output(transform="pandas").fit_transform(X).filter(like="hr")
        hr_mean  hr_min  hr_max  hr_std  hr_first  hr_last  hr_count
    id
    a      80.0    70.0    90.0    10.0      70.0     90.0       2.0
    b      64.0    64.0    64.0     0.0      64.0     64.0       1.0
    """

    _constraints: ClassVar[dict[str, Constraint]] = {"max_columns": require_integer(2)}

    modalities: list[str] | None = None
    text_encoder: TextEncoder | None = None
    max_columns: int = 1024

    def fit(self, X: CohortLike, y: ArrayLike | None = None) -> Self:
        """Learn the variables and their categories. ``y`` is only validated."""
        self._fit_and_preprocess(X, y)
        return self

    @rollback_on_error
    def _fit_and_preprocess(self, X: CohortLike, y: ArrayLike | None = None) -> PreprocessedCohort:
        """Fit, and return ``X``, preprocessed."""
        cohort = self._validate_fit_input(X, y)
        preprocessed = Preprocessor.fit_for_table(
            cohort,
            modalities=self.modalities,
            text_encoder=self.text_encoder,
            max_columns=self.max_columns,
        )
        self.input_ = preprocessed.preprocessor
        self.statistic_names_ = list(STATISTIC_NAMES)  # ``feature_indices_`` depends on the order
        self.feature_indices_ = self._select_features(preprocessed)
        self.disambiguate_names_ = True  # stored pipelines of formats 1 and 2 expect the old names
        return preprocessed.expand_to_samples(cohort)

    def _select_features(self, preprocessed: PreprocessedCohort) -> NDArray[np.integer]:
        """Return the indices of the output's columns among those of `iter_summary_chunks`."""
        columns = preprocessed.columns
        statistic_count = len(self.statistic_names_)
        observed_mask = _find_observed_columns(preprocessed)  # boosting fails on an empty column
        informative_mask = _find_informative_statistics(columns, self.statistic_names_)
        timed_indices = np.flatnonzero(
            informative_mask & (observed_mask & ~columns.static)[:, None]
        )
        static_columns = np.flatnonzero(observed_mask & columns.static)
        static_indices = static_columns * statistic_count + self.statistic_names_.index("last")
        word_count = min(len(_get_word_keys(columns)), self.max_columns)
        record_offset = len(columns.name) * statistic_count
        record_and_word_indices = record_offset + np.arange(len(RECORD_FEATURE_NAMES) + word_count)
        return np.concatenate([timed_indices, static_indices, record_and_word_indices])

    def transform(self, X: CohortLike) -> FeatureTable:
        """Return a float32 array of shape ``(samples, features)``."""
        cohort = self._validate_predict_input(X)
        return self._wrap_output(
            self._transform_preprocessed(self.input_.transform(cohort)), cohort.index
        )

    def _transform_preprocessed(self, preprocessed: PreprocessedCohort) -> NDArray[np.float32]:
        """Return the ``(samples, features)`` of a cohort that ``input_`` has preprocessed."""
        record_offset = len(self.input_.columns.name) * len(self.statistic_names_)
        word_offset = record_offset + len(RECORD_FEATURE_NAMES)
        word_count = int(np.sum(self.feature_indices_ >= word_offset))
        table = np.empty((len(preprocessed.X), len(self.feature_indices_)), dtype=np.float32)
        chunks = iter_summary_chunks(preprocessed, self.statistic_names_, word_count)
        for sample_indices, features in chunks:
            table[sample_indices] = features.take(self.feature_indices_, axis=1)
        return table

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return unique column names, such as ``hr_mean``. A word is named by its hash.

        A static covariate whose name could be that of a statistic gets the suffix ``" (static)"``.
        """
        check_is_fitted(self)
        columns = self.input_.columns
        column_names = pd.Series(columns.name, dtype=object)
        if self.disambiguate_names_:
            column_names = _disambiguate_names(column_names, columns.static, self.statistic_names_)
        timed_suffixes = [f"_{name}" for name in self.statistic_names_]
        suffixes = np.where(columns.static[:, None], "", timed_suffixes).astype(object)
        summary_names = column_names.to_numpy()[:, None] + suffixes
        word_names = [f"word#{key:016x}" for key in _get_word_keys(columns)]
        names = np.array([*summary_names.ravel(), *RECORD_FEATURE_NAMES, *word_names], dtype=object)
        return names[self.feature_indices_]

    def _get_preprocessor(self) -> Preprocessor:
        return self.input_


def _find_observed_columns(preprocessed: PreprocessedCohort) -> NDArray[np.bool_]:
    """Return a mask of the columns that have a value in any sample."""
    observed_mask = np.zeros(len(preprocessed.columns.name), dtype=bool)
    for sample_indices in preprocessed.split_samples():
        observed_mask[preprocessed.read_observations(sample_indices).column] = True
        if observed_mask.all():
            break
    return observed_mask


def _find_informative_statistics(
    columns: ColumnMap, statistic_names: list[str]
) -> NDArray[np.bool_]:
    """Return a ``(columns, statistics)`` mask that excludes redundant statistics."""
    names = np.array(statistic_names)
    variable_indices = columns.variable_indices
    informative_mask = np.tile(names != "total", (len(columns.name), 1))
    informative_mask[np.isin(columns.role, ["rare", "notes"])] = names == "mean"
    if len(_get_word_keys(columns)):  # beside the TF-IDF of words, its SVD adds only noise
        informative_mask[columns.role == "notes"] = False
    category_counts = columns.column_counts[variable_indices]
    many_category_indices = np.flatnonzero(category_counts > _MAX_FULLY_SUMMARIZED_CATEGORIES)
    informative_mask[many_category_indices] = names == "total"
    code_indices = np.flatnonzero(columns.variables.kind[variable_indices] == VariableKind.CODE)
    informative_mask[code_indices] = names == "count"
    return informative_mask


def _get_word_keys(columns: ColumnMap) -> NDArray[np.generic]:
    """Return the hashes of the TF-IDF vocabulary, which is empty with a custom text encoder."""
    encoder = columns.note_encoder
    if encoder is None or encoder.lsa is None:
        return np.empty(0)
    return encoder.lsa.keys


def _disambiguate_names(
    names: pd.Series, static_mask: NDArray[np.bool_], statistic_names: list[str]
) -> pd.Series:
    """Add suffixes to the column ``names`` that would otherwise produce equal feature names."""
    statistic_pattern = f"(?s).*_(?:{'|'.join(statistic_names)})"
    reserved_pattern = "|".join([statistic_pattern, *RECORD_FEATURE_NAMES, WORD_NAME_PATTERN])
    names = names.mask(static_mask & names.str.fullmatch(reserved_pattern), names + " (static)")
    # The category "b" of the variable "a" collides with a variable that is named "a=b".
    repeat_counts = names.groupby([names, static_mask]).cumcount()
    return names.mask(repeat_counts > 0, names + (repeat_counts + 1).map(" ({})".format))
