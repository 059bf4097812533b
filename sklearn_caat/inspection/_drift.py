"""`drift`: how a new cohort differs from the one that an embedder was fitted on."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats
from sklearn.base import BaseEstimator

from sklearn_caat._features import (
    MAX_FIT_ROWS,
    ColumnMap,
    InputProfile,
    PreprocessedCohort,
    VariableKind,
    factorize_categories,
)
from sklearn_caat._ragged import draw_sample_indices
from sklearn_caat._records import TEXT_DTYPE, disambiguate_names, format_names, normalize_name
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import get_first_embedder, to_cohort
from sklearn_caat.estimators.embedder import CAATEmbedder

_FAMILYWISE_ERROR_RATE = 0.01  # the probability of any flag on a cohort without drift
_MIN_KS_DISTANCE = 0.25
_MIN_COHENS_H = 0.5  # a proportion that falls from 50% to 26%, or from 6% to 0
_MAX_PROFILED_ROWS = MAX_FIT_ROWS / 4
_MAX_LISTED_CATEGORIES = 3
_RESULT_COLUMNS = [
    *("flagged", "reason", "modality", "shift", "train_median", "median"),
    *("train_coverage", "coverage", "unseen_categories"),
]


def drift(embedder: BaseEstimator, X: Cohort) -> pd.DataFrame:
    """Compare each variable's values and coverage in ``X`` with the embedder's training data.

    A difference is flagged if it is both large and statistically significant for this many
    patients, after Bonferroni correction. Each sample counts once, with its mean. Notes, codes and
    rare variables are compared by coverage alone, and very wide modalities not at all.

    Parameters
    ----------
    embedder : fitted CAATEmbedder, or a pipeline or search that starts with one
    X : Cohort

    Returns
    -------
    DataFrame
        A row per variable, flagged ones first, with ``flagged`` and its ``reason``. ``shift`` is
        the Kolmogorov-Smirnov distance between the two distributions, from 0 to 1.
        ``train_median`` and ``median`` are in the variable's units. ``train_coverage`` and
        ``coverage`` are fractions of samples. ``unseen_categories`` names a few, if there are any.

    Examples
    --------
    >>> from sklearn_caat import Cohort
    >>> rng = np.random.default_rng(0)
    >>> labs = pd.DataFrame({"id": np.arange(200) // 2, "day": [0, 1] * 100})
    >>> labs["creatinine"], labs["sodium"] = rng.lognormal(0, 0.3, 200), rng.normal(140, 3, 200)
    >>> embedder = CAATEmbedder(max_epochs=0).fit(Cohort.from_wide(labs, subject="id", time="day"))
    >>> labs["creatinine"] *= 88.4
    >>> drift(embedder, Cohort.from_wide(labs, subject="id", time="day"))[["flagged", "reason"]]
                flagged  reason
    variable
    creatinine     True  values
    sodium        False
    """
    fitted = get_first_embedder(embedder)
    if not (isinstance(fitted, CAATEmbedder) and fitted.__sklearn_is_fitted__()):
        raise ValueError("drift needs a fitted CAATEmbedder, or a pipeline that starts with one.")
    preprocessed = fitted.input_.transform(to_cohort(X)[0], check=False)
    columns = preprocessed.columns
    sample_indices = draw_sample_indices(preprocessed.row_counts, _MAX_PROFILED_ROWS)
    tests = _DriftTests(
        columns,
        training=fitted.profile_,
        new=preprocessed.compute_profile(sample_indices, reference=fitted.profile_),
    )
    fitted_variables = _compare_fitted_variables(preprocessed, sample_indices, tests)
    table = pd.concat([fitted_variables, _tabulate_unseen_variables(preprocessed, tests)])
    table.index = disambiguate_names(table["name"].to_numpy(), table["modality"].to_numpy())
    return table[_RESULT_COLUMNS].sort_values(["flagged", "shift"], ascending=False)


class _DriftTests:
    """Two-sample tests between the profiles of the training data and the new data."""

    def __init__(self, columns: ColumnMap, training: InputProfile, new: InputProfile) -> None:
        self.columns = columns
        self.training = training
        self.new = new
        # Bonferroni: two proportions per variable, and one distribution per column.
        test_count = 2 * len(columns.variables.keys) + len(columns.name)
        self.significance_level = _FAMILYWISE_ERROR_RATE / test_count

    def compare_distributions(self) -> pd.DataFrame:
        """Return each variable's largest Kolmogorov-Smirnov distance over columns, and medians."""
        distance = np.abs(self.training.cdf - self.new.cdf).max(axis=(1, 2)).astype(float)
        training_size = _count_patients_by_column(self.training)
        new_size = _count_patients_by_column(self.new)
        # The asymptotic tail probability. Comparing at a few quantiles makes it conservative.
        exponent = -2 * distance**2 * training_size * new_size / (training_size + new_size)
        is_significant = 2 * np.exp(exponent) < self.significance_level
        by_column = pd.DataFrame(
            {
                "shift": distance,
                "is_shifted": (distance >= _MIN_KS_DISTANCE) & is_significant,
                "train_median": self._get_medians(self.training),
                "median": self._get_medians(self.new),
            }
        )
        variable_indices = self.columns.variable_indices
        table = (
            by_column.iloc[: len(variable_indices)].astype(float).groupby(variable_indices).max()
        )
        table = table.reindex(range(len(self.columns.variables.keys)))
        return table.assign(is_shifted=table["is_shifted"] > 0)

    def find_changed_proportions(
        self, training_proportions: NDArray, new_proportions: NDArray
    ) -> NDArray[np.bool_]:
        """Mark large changes that are significant in Fisher's exact test, counting patients."""
        training_angles = np.arcsin(np.sqrt(training_proportions))
        cohens_h = 2 * np.abs(training_angles - np.arcsin(np.sqrt(new_proportions)))
        is_large = cohens_h >= _MIN_COHENS_H
        training_counts = np.round(training_proportions[is_large] * self.training.patient_count)
        new_counts = np.round(new_proportions[is_large] * self.new.patient_count)
        patient_count = self.training.patient_count + self.new.patient_count
        null = stats.hypergeom(patient_count, training_counts + new_counts, self.new.patient_count)
        p_values = 2 * np.minimum(null.cdf(new_counts), null.sf(new_counts - 1))
        is_changed = is_large.copy()
        is_changed[is_large] = p_values < self.significance_level
        return is_changed

    def find_excess_unseen(
        self, training_proportions: NDArray, new_proportions: NDArray
    ) -> NDArray[np.bool_]:
        """Mark where unseen values count as drift, given the proportions of samples with one."""
        # With a vocabulary that has rare codes, every new cohort brings some unseen ones.
        expects_unseen = bool(self.columns.rare_embeddings)
        is_changed = self.find_changed_proportions(training_proportions, new_proportions)
        return is_changed | (not expects_unseen)

    def _get_medians(self, profile: InputProfile) -> NDArray:
        medians = profile.quantiles[:, profile.quantiles.shape[1] // 2]
        return np.where(self.columns.role == "number", medians, np.nan)


def _count_patients_by_column(profile: InputProfile) -> NDArray:
    """Estimate how many patients have a value in each column; at least 1."""
    patient_counts = profile.column_sample_counts * profile.patient_count / profile.sample_count
    return np.maximum(patient_counts, 1)


def _compare_fitted_variables(
    preprocessed: PreprocessedCohort, sample_indices: NDArray[np.integer], tests: _DriftTests
) -> pd.DataFrame:
    """Return a row per variable that the embedder was fitted on."""
    columns = preprocessed.columns
    training = tests.training
    new = tests.new
    input_names = pd.Series(preprocessed.get_variable_names())
    table = tests.compare_distributions().assign(
        name=input_names.fillna(pd.Series(columns.get_variable_names())),
        modality=columns.variables.modality,
        train_coverage=training.coverage,
        coverage=new.coverage,
        unseen_categories=_list_unseen_categories(preprocessed, sample_indices),
    )
    is_coverage_changed = tests.find_changed_proportions(training.coverage, new.coverage)
    has_excess_unseen = tests.find_excess_unseen(training.unknown_fraction, new.unknown_fraction)
    reason_masks = {
        "values": table.pop("is_shifted").to_numpy(),
        "coverage": is_coverage_changed,
        "unseen categories": has_excess_unseen & (new.unknown_fraction > training.unknown_fraction),
    }
    reasons = pd.Series("", index=table.index)
    for reason, variable_mask in reason_masks.items():
        reasons[variable_mask] += f"{reason}, "
    table["reason"] = reasons.str.removesuffix(", ")
    table["flagged"] = table["reason"] != ""

    # A variable that is stored only as a hash, and absent from X, is listed only if that matters.
    is_listed = table["name"].notna() | is_coverage_changed
    table["name"] = table["name"].fillna(pd.Series(columns.variables.keys).map("#{:016x}".format))
    return table[is_listed & (columns.variables.kind != VariableKind.IGNORED)]


def _list_unseen_categories(
    preprocessed: PreprocessedCohort, sample_indices: NDArray[np.integer]
) -> pd.Series:
    """Return the most frequent unseen categories as text, indexed by fitted variable."""
    columns = preprocessed.columns
    if VariableKind.CATEGORICAL not in columns.variables.kind:
        return pd.Series([], dtype=TEXT_DTYPE)
    strings = preprocessed.strings
    rows = columns.select_unknown_categories(
        preprocessed.gather_events(sample_indices).rows, strings
    )
    category_indices, categories = factorize_categories(rows.value, rows.string_index, strings)
    counts = pd.DataFrame({"variable": rows.variable, "category": category_indices}).value_counts()

    def format_categories(indices: pd.Series) -> str:
        names = dict.fromkeys(normalize_name(categories[index]) for index in indices)
        return format_names(names, _MAX_LISTED_CATEGORIES)

    return counts.index.to_frame(index=False).groupby("variable")["category"].agg(format_categories)


def _tabulate_unseen_variables(
    preprocessed: PreprocessedCohort, tests: _DriftTests
) -> pd.DataFrame:
    """Return a row per variable of the new cohort that the embedder was not fitted on."""
    table = preprocessed.X.describe().reset_index(names="name")
    variables = preprocessed.input_variables
    keys = pd.MultiIndex.from_arrays([variables.name, variables.modality])
    unseen_keys = keys[preprocessed.unknown_variable_mask]
    is_unseen = pd.MultiIndex.from_frame(table[["name", "modality"]]).isin(unseen_keys)
    table = table.loc[is_unseen & (table["count"] > 0), ["name", "modality", "coverage"]]
    coverage = table["coverage"].to_numpy()
    is_flagged = tests.find_excess_unseen(np.zeros_like(coverage), coverage)
    return table.assign(train_coverage=0.0, reason="unseen variable", flagged=is_flagged)
