"""A static covariate that alone separates the outcome almost perfectly is rejected as a leak."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import xlogy
from scipy.stats import rankdata

from sklearn_caat._records import STATIC_TIME, USER_MISSING_CODE, format_names
from sklearn_caat._targets import infer_target_type, is_survival_target, parse_survival_target
from sklearn_caat.cohort import Cohort

_MIN_BALANCED_ACCURACY = 0.97
# Also a leak: nearly all of the smaller class, and almost no one else, as with a date of death.
_MIN_RECALL = 0.9
_MIN_PRECISION = 0.99
_MIN_RANK_CORRELATION = 0.99
# The log likelihood ratio that one covariate needs, so that a match in a few patients passes.
_MIN_EVIDENCE = 9.0
_MAX_LEVELS = 30  # the commonest values of a covariate, or classes, are tested one by one
_MIN_LEVEL_SIZE = 3  # rarer values are pooled, or an id would separate any outcome


@dataclass(frozen=True)
class _Covariate:
    """A static covariate, or one word of a static note, for the subjects who have it."""

    name: str
    subject_indices: NDArray[np.integer]
    numbers: NDArray[np.float64]  # NaN unless the value is a number
    keys: NDArray[np.integer]  # equal for equal values


def check_static_covariates(X: Cohort, labels: pd.DataFrame) -> None:
    """Raise if an undeclared static covariate reveals the result of `tabulate_labels`."""
    static_names = X.variables.name[X.variables.static]
    candidate_mask = X.variables.static.copy()
    candidate_mask[X.variables.static] = ~X.schema.match_names(static_names, X.schema.separating)
    if labels.empty or not candidate_mask.any():
        return
    # Static covariates belong to a subject, whose samples are no further evidence.
    subject_indices = pd.factorize(X.subjects)[0][labels.index]
    _, first_indices = np.unique(subject_indices, return_index=True)
    sample_indices = labels.index[first_indices]
    covariates = list(_iter_covariates(X.take(sample_indices), candidate_mask))
    min_evidence = _MIN_EVIDENCE + np.log(max(len(covariates), 1))  # Bonferroni correction
    test = _SeparationTest(labels.groupby(subject_indices).max(), min_evidence)
    leaked_names = [covariate.name for covariate in covariates if test.is_leak(covariate)]
    leaked_names = list(dict.fromkeys(leaked_names))  # the words of a note repeat its name
    if leaked_names:
        raise ValueError(
            f"The static covariate {format_names(leaked_names)} alone separates the outcome almost "
            "perfectly, by its value or by being missing, which suggests a leak. If it is recorded "
            "after the prediction time, leave it out with drop= when building the cohort. If it is "
            f"known by then, declare that with X.allow_separation({leaked_names[0]!r})."
        )


def tabulate_labels(y: ArrayLike, is_categorical: bool) -> pd.DataFrame:
    """Return a boolean column per class and any ``number`` column, by labelled sample index."""
    if is_survival_target(y):
        event, duration = parse_survival_target(y)
        labels = pd.DataFrame({"event": event, "number": np.where(event, duration, np.nan)})
        return labels[~np.isnan(duration)]
    column = np.asarray(y, dtype=object if isinstance(y, list) else None)
    if column.ndim == 0 or column.size != len(column):  # not one label per sample
        return pd.DataFrame(index=range(len(column) if column.ndim else 0))
    values = pd.Series(column.ravel()).dropna().infer_objects()
    if not is_categorical and infer_target_type(values) == "number":
        return values.astype(float).to_frame("number")
    codes, _ = pd.factorize(values)
    common_codes = np.argsort(-np.bincount(codes), kind="stable")[:_MAX_LEVELS]
    return pd.DataFrame(codes[:, None] == common_codes, values.index)


def _iter_covariates(X: Cohort, candidate_mask: NDArray[np.bool_]) -> Iterator[_Covariate]:
    events = X.events.until(np.full(len(X), STATIC_TIME))
    row_indices = events.get_row_indices()
    static_events = pd.DataFrame(
        {
            "variable": events.variable[row_indices],
            "value": events.value[row_indices],
            "string_index": events.token[row_indices],
            "subject": events.get_sample_indices(),
        }
    )
    is_missing = static_events["string_index"] == USER_MISSING_CODE
    static_events = static_events[candidate_mask[static_events["variable"]] & ~is_missing]
    # Codes that only one subject has can be many, and are never enough evidence.
    event_counts = static_events.groupby("variable")["subject"].transform("size")
    static_events = static_events[event_counts >= 2]
    static_events["key"] = static_events.groupby(["value", "string_index"], dropna=False).ngroup()
    columns = {name: static_events[name].to_numpy() for name in static_events}
    for variable_index, indices in static_events.groupby("variable").indices.items():
        name = str(X.variables.name[variable_index])
        subject_indices = columns["subject"][indices]
        yield _Covariate(name, subject_indices, columns["value"][indices], columns["key"][indices])
        if X.variables.kind[variable_index] == "text":
            string_indices = columns["string_index"][indices]
            notes = pd.Series(X.strings[string_indices], subject_indices)[string_indices >= 0]
            yield from _iter_words(name, notes)


def _iter_words(name: str, notes: pd.Series) -> Iterator[_Covariate]:
    words = notes.str.lower().str.findall(r"\w+").explode().dropna()
    for subject_index in words.groupby(words.to_numpy()).groups.values():
        if len(subject_index) >= _MIN_LEVEL_SIZE:
            subject_indices = np.unique(subject_index)
            numbers = np.full(len(subject_indices), np.nan)
            yield _Covariate(name, subject_indices, numbers, np.zeros_like(subject_indices))


class _SeparationTest:
    """Tests covariates against the labels of `tabulate_labels`, with one row per subject."""

    def __init__(self, labels: pd.DataFrame, min_evidence: float) -> None:
        class_masks = labels.select_dtypes(bool).to_numpy(bool).T
        self.class_masks = class_masks[class_masks.any(axis=1) & ~class_masks.all(axis=1)]
        self.class_sizes = self.class_masks.sum(axis=1)
        self.targets = labels.reindex(columns=["number"])["number"].to_numpy()
        self.target_count = np.count_nonzero(~np.isnan(self.targets))
        self.min_evidence = min_evidence

    def is_leak(self, covariate: _Covariate) -> bool:
        # Counts rule out most codes and words, at a cost that follows their frequency.
        subject_indices = covariate.subject_indices
        case_counts = self.class_masks[:, subject_indices].sum(axis=1)
        control_counts = len(subject_indices) - case_counts
        covers_cases = case_counts >= _MIN_RECALL * self.class_sizes
        covers_controls = control_counts >= _MIN_RECALL * (len(self.targets) - self.class_sizes)
        covers_side = covers_cases | covers_controls
        covers_targets = 0 < self.target_count <= 2 * len(subject_indices)
        if not covers_side.any() and not covers_targets:
            return False
        numbers = np.full(len(self.targets), np.nan)
        numbers[subject_indices] = covariate.numbers
        levels = np.zeros(len(self.targets), dtype=int)  # 0 is missing, and 1 is any rare value
        levels[subject_indices] = _assign_levels(covariate.keys)
        if covers_targets and self._is_target_determined(numbers, levels):
            return True
        return any(
            self._is_class_separated(numbers, levels, mask)
            for mask in self.class_masks[covers_side]
        )

    def _is_class_separated(
        self,
        numbers: NDArray[np.float64],
        levels: NDArray[np.integer],
        class_mask: NDArray[np.bool_],
    ) -> bool:
        """Test the best split of the levels, and of the numbers at a threshold."""
        level_rates = _compute_level_means(levels, class_mask)
        # Each level is assigned to a side by its labels, which doubles the probability of a match.
        level_evidence = self.min_evidence + (len(np.unique(levels)) - 1) * np.log(2)
        if _has_separating_threshold(level_rates, class_mask, level_evidence):
            return True
        # A date of death is missing for survivors, so try missing values at either end.
        orderings = (np.where(np.isnan(numbers), fill, numbers) for fill in (np.inf, -np.inf))
        return any(
            _has_separating_threshold(scores, class_mask, self.min_evidence) for scores in orderings
        )

    def _is_target_determined(
        self, numbers: NDArray[np.float64], levels: NDArray[np.integer]
    ) -> bool:
        """Test the rank correlation with the numbers, and with the levels' mean ranks."""
        paired_mask = ~np.isnan(self.targets) & (levels > 0)
        if paired_mask.sum() < max(3, self.target_count / 2):
            return False
        target_ranks = rankdata(self.targets[paired_mask])
        # Unrelated columns agree with a probability that the labels' entropy bounds.
        tie_counts = np.unique(target_ranks, return_counts=True)[1]
        entropy = -xlogy(tie_counts, tie_counts / paired_mask.sum()).sum()
        if entropy <= 2 * self.min_evidence:
            return False
        number_ranks = rankdata(np.nan_to_num(numbers[paired_mask]))
        level_ranks = _compute_level_means(levels[paired_mask], target_ranks)
        for scores in (number_ranks, level_ranks):
            is_constant = np.allclose(scores, scores[0])
            correlation = 0 if is_constant else np.corrcoef(scores, target_ranks)[0, 1]
            if abs(correlation) >= _MIN_RANK_CORRELATION:
                return True
        return False


def _assign_levels(keys: NDArray[np.integer]) -> NDArray[np.integer]:
    """Return level indices from 2 for the most frequent values, and 1 for all others."""
    codes = pd.factorize(keys)[0]
    counts = np.bincount(codes)
    frequency_ranks = np.argsort(np.argsort(-counts, kind="stable"))
    common_mask = (frequency_ranks < _MAX_LEVELS) & (counts >= _MIN_LEVEL_SIZE)
    return np.where(common_mask, frequency_ranks + 2, 1)[codes]


def _compute_level_means(levels: NDArray[np.integer], values: np.ndarray) -> NDArray[np.float64]:
    """Replace each of ``values`` by the mean over its level."""
    return np.bincount(levels, values)[levels] / np.bincount(levels)[levels]


def _has_separating_threshold(
    scores: NDArray[np.float64], class_mask: NDArray[np.bool_], min_evidence: float
) -> bool:
    """Return whether a threshold on ``scores`` separates the class, by a likelihood ratio test."""
    ranks = np.unique(scores, return_inverse=True)[1]
    counts = np.array([np.bincount(ranks, ~class_mask), np.bincount(ranks, class_mask)])
    counts_below = counts.cumsum(axis=1)
    class_sizes = counts_below[:, -1]
    youden_indices = np.abs(counts_below[1] / class_sizes[1] - counts_below[0] / class_sizes[0])
    best_index = youden_indices.argmax()
    # The contingency table: (below or above the threshold, control or case).
    observed = np.array([counts_below[:, best_index], class_sizes - counts_below[:, best_index]])
    minority = class_sizes.argmin()
    minority_side = observed[observed[:, minority].argmax()]
    is_balanced = (1 + youden_indices[best_index]) / 2 >= _MIN_BALANCED_ACCURACY
    is_precise = minority_side[minority] >= max(
        _MIN_RECALL * class_sizes[minority], _MIN_PRECISION * minority_side.sum()
    )
    if not is_balanced and not is_precise:
        return False
    expected = np.outer(observed.sum(axis=1), class_sizes) / len(scores)
    return bool(xlogy(observed, observed / expected).sum() > min_evidence)
