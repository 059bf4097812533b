"""Splits that are grouped by patient, and detection of patients who are on both sides of one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import Floats, Indices, make_pair_keys

type Seed = int | np.random.Generator | None

# Only this many evenly spaced values of a column are hashed, so that a cohort on disk is not read.
_DIGEST_VALUE_COUNT = 1024


def rank_groups_stratified(groups: np.ndarray, labels: ArrayLike | None, seed: Seed) -> Indices:
    """Return for each sample its patient's rank in a random order that is sorted by label.

    Every n-th patient in that order forms a stratified subset. A patient with several labels is
    sorted by the rarest, so that rare classes are spread evenly.
    """
    patient_indices, patients = pd.factorize(groups)
    rng = np.random.default_rng(seed)
    if labels is None:
        return rng.permutation(len(patients))[patient_indices]
    label_codes = pd.factorize(np.ravel(labels), sort=True, use_na_sentinel=False)[0]
    label_frequencies = np.bincount(label_codes)[label_codes]
    rarest_first = np.lexsort((label_codes, label_frequencies))
    _, first_occurrences = np.unique(patient_indices[rarest_first], return_index=True)
    patient_labels = label_codes[rarest_first][first_occurrences]
    patient_order = np.lexsort((rng.random(len(patient_labels)), patient_labels))
    return np.argsort(patient_order)[patient_indices]


def make_folds(
    groups: np.ndarray, labels: ArrayLike | None, fold_count: int, seed: Seed
) -> list[tuple[Indices, Indices]]:
    """Assign patients to ``fold_count`` stratified folds. Return their (train, test) indices."""
    ranks = rank_groups_stratified(groups, labels, seed)
    patient_count = ranks.max(initial=-1) + 1
    if not 2 <= fold_count <= patient_count:
        raise ValueError(
            f"{patient_count} patient(s) cannot make {fold_count} folds. The number of folds must "
            "be between 2 and the number of patients."
        )
    fold_indices = ranks % fold_count
    return [
        (np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold))
        for fold in range(fold_count)
    ]


def split_holdout(
    groups: np.ndarray, labels: ArrayLike | None, fraction: float, seed: Seed
) -> tuple[Indices, Indices]:
    """Return (train, held-out) sample indices, holding out ``fraction`` of the patients."""
    rng = np.random.default_rng(seed)
    ranks = rank_groups_stratified(groups, labels, rng)
    if labels is None:
        is_held_out = ranks < int(fraction * (ranks.max(initial=0) + 1))
    else:  # systematic sampling: evenly spaced ranks, from a random offset
        offset = rng.random()
        is_held_out = np.floor((ranks + 1) * fraction + offset) > np.floor(
            ranks * fraction + offset
        )
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


@register_storable("selection")
@dataclass(frozen=True, eq=False)
class SplitProvenance:
    """The indices of samples in the source cohort that they were selected from.

    They are indices and not ids, so a fitted model may store those of its training samples.
    """

    origin: str  # a digest of the source's ids; empty if patients may be on both sides of a split
    pool: str  # a digest of the call of `Cohort.at` that made the samples, or empty
    # One entry per sample.
    patient: Indices
    subject: Indices
    sample: Indices  # the index in the result of that call of `at`, or else in the source
    copy: Indices  # above 0 if the sample was selected more than once, as by oversampling
    n_rows: Indices  # the number of its subject's rows that `at` left in the sample
    content: str = ""  # a digest of the source's values, since other records can have the same ids

    @classmethod
    def from_groups(cls, groups: np.ndarray, columns: Iterable[np.ndarray] = ()) -> Self:
        """Select every sample of the cohort that has these ``groups`` and stored ``columns``."""
        indices = np.arange(len(groups))
        zeros = np.zeros_like(indices)
        subsamples = (column.flat[:: column.size // _DIGEST_VALUE_COUNT + 1] for column in columns)
        return cls(
            origin=_compute_digest(groups),
            pool="",
            patient=pd.factorize(groups)[0],
            subject=indices,
            sample=indices,
            copy=zeros,
            n_rows=zeros,
            content=_compute_digest(np.concatenate([np.empty(0), *subsamples])),
        )

    @property
    def is_grouped(self) -> bool:
        """Whether the source had patients with several subjects."""
        return not np.array_equal(self.patient, self.subject)

    def has_same_source(self, other: "SplitProvenance") -> bool:
        """Return whether patient indices are comparable, and their overlap was not allowed."""
        # Formats 1 and 2 stored no digest of the content.
        contents = {self.content, other.content} - {""}
        return bool(self.origin) and self.origin == other.origin and len(contents) <= 1

    def take(self, indices: NDArray[np.integer]) -> Self:
        """Select samples, and number the copies of those that ``indices`` repeats."""
        copy_numbers = self.copy[indices]
        if len(pd.unique(indices)) < len(indices):
            copy_numbers += pd.Series(indices).groupby(indices).cumcount().to_numpy()
        return replace(
            self,
            patient=self.patient[indices],
            subject=self.subject[indices],
            sample=self.sample[indices],
            copy=copy_numbers,
            n_rows=self.n_rows[indices],
        )

    def mark_landmarks(self, prediction_times: Floats, row_counts: Indices) -> Self:
        """Record that `Cohort.at` made these samples, so that each is distinct from the others."""
        indices = np.arange(len(prediction_times))
        pool = _compute_digest(prediction_times) + _compute_digest(self.subject)
        copy_numbers = np.zeros_like(indices)
        return replace(self, pool=pool, sample=indices, copy=copy_numbers, n_rows=row_counts)

    def count_shared_patients(self, train: "SplitProvenance") -> int:
        """Count the patients of ``train`` who have other samples here.

        Return 0 if all of ``train`` is here, as when a model transforms the whole cohort.
        """
        if not self.origin or self.origin != train.origin:
            return 0
        keys: np.ndarray
        train_keys: np.ndarray
        if self.pool == train.pool:
            keys = make_pair_keys(self.sample, self.copy)
            train_keys = make_pair_keys(train.sample, train.copy)
            # A copy whose original is here too was made after the split.
            is_exempt = (self.copy > 0) & np.isin(self.sample, keys)
        else:
            keys = self.subject
            train_keys = train.subject
            if self.pool and train.pool:
                keys = make_pair_keys(self.subject, self.n_rows)
                train_keys = make_pair_keys(train.subject, train.n_rows)
            # Predicting for a training subject at a later time is normal use of a model.
            train_row_counts = pd.Series(train.n_rows).groupby(train.subject).max()
            is_exempt = self.n_rows > train_row_counts.reindex(self.subject).to_numpy()
        if np.isin(train_keys, keys).all():
            return 0
        is_new_sample = ~is_exempt & ~np.isin(keys, train_keys)
        return len(np.intersect1d(self.patient[is_new_sample], train.patient))


def _compute_digest(values: np.ndarray) -> str:
    return blake2b(pd.util.hash_array(values).tobytes(), digest_size=16).hexdigest()
