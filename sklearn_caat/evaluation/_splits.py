"""The pre-training, training and test sets of `compare`. A test patient is in neither other set."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._model_selection import make_folds, split_holdout
from sklearn_caat.cohort import Cohort
from sklearn_caat.evaluation._tasks import Task

type ExplicitSplits = Iterable[tuple[NDArray | list[int], NDArray | list[int]]]  # (train, test)

_MIN_COMMON_CLASS_SIZE = 5


class Split(NamedTuple):
    train_indices: NDArray[np.integer]
    test_indices: NDArray[np.integer]


@dataclass
class Stage:
    """A pre-training set, and the numbered splits that use it."""

    pretrain_indices: NDArray[np.integer]
    splits: dict[int, Split]


def plan_stages(
    X: Cohort,
    tasks: dict[Hashable, Task],
    cv: int | ExplicitSplits,
    test_size: float | None,
    pretrain_size: float | None,
    rng: np.random.Generator,
) -> list[Stage]:
    """Return one stage per split or, given ``pretrain_size``, one stage for all splits."""
    patient_indices = pd.factorize(X.groups)[0]
    labeled_indices, strata = _compute_joint_strata(tasks, len(X))
    unlabeled_indices = np.setdiff1d(np.arange(len(X)), labeled_indices)

    def draw_split(indices: NDArray[np.integer], test_fraction: float) -> Split:
        train, test = split_holdout(patient_indices[indices], strata[indices], test_fraction, rng)
        return Split(indices[train], indices[test])

    def exclude_patients(
        indices: NDArray[np.integer], excluded: NDArray[np.integer]
    ) -> NDArray[np.integer]:
        return indices[~np.isin(patient_indices[indices], patient_indices[excluded])]

    if isinstance(cv, int | Integral):
        if pretrain_size:
            labeled_indices = draw_split(labeled_indices, pretrain_size).train_indices
        if test_size is not None:
            splits = [draw_split(labeled_indices, test_size) for _ in range(cv)]
        else:
            folds = make_folds(X.groups[labeled_indices], strata[labeled_indices], int(cv), rng)
            splits = [Split(labeled_indices[train], labeled_indices[test]) for train, test in folds]
    else:
        if test_size is not None or pretrain_size:
            raise ValueError("Splits in cv cannot be combined with test_size or pretrain_size.")
        if X.selection and not X.selection.origin:  # after allow_shared_patients()
            patient_indices = np.arange(len(X))
        splits = _read_explicit_splits(cv, patient_indices)
        used_indices = np.concatenate([np.concatenate(split) for split in splits])
        labeled_indices = np.intersect1d(labeled_indices, used_indices)
    for name, task in tasks.items():
        _check_split_labels(name, task, splits)

    if pretrain_size is None:
        stages = []
        for number, split in enumerate(splits):
            candidates = np.union1d(split.train_indices, unlabeled_indices)
            stages.append(Stage(exclude_patients(candidates, split.test_indices), {number: split}))
        return stages
    candidates = np.arange(len(X)) if pretrain_size else unlabeled_indices
    pretrain_indices = exclude_patients(candidates, labeled_indices)
    if not len(pretrain_indices):
        raise ValueError(
            f"pretrain_size={pretrain_size} leaves no patient for pre-training. Raise it, or add "
            "patients whose labels are missing."
        )
    return [Stage(pretrain_indices, dict(enumerate(splits)))]


def _compute_joint_strata(
    tasks: dict[Hashable, Task], sample_count: int
) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Return the indices of the samples with any label, and each sample's stratum over tasks."""
    task_strata = pd.DataFrame(
        {
            name: pd.Series(task.compute_strata(), task.sample_indices)
            for name, task in tasks.items()
        }
    ).sort_index()
    labeled_indices = task_strata.index.to_numpy()
    strata = np.zeros(sample_count, dtype=int)
    strata[labeled_indices] = task_strata.groupby(list(tasks), dropna=False).ngroup()
    return labeled_indices, strata


def _read_explicit_splits(cv: ExplicitSplits, patient_indices: NDArray[np.integer]) -> list[Split]:
    all_indices: NDArray = np.arange(len(patient_indices))
    try:
        splits = [Split(all_indices[train], all_indices[test]) for train, test in cv]
    except (TypeError, ValueError, IndexError):
        splits = []
    if not splits or any(indices.ndim != 1 for split in splits for indices in split):
        raise ValueError(
            "cv must be a number of splits, or a list of (train, test) indices such as "
            "X.folds(y) or list(splitter.split(X, y, X.groups))."
        )
    for train_indices, test_indices in splits:
        overlap = np.intersect1d(patient_indices[train_indices], patient_indices[test_indices])
        if len(overlap):
            raise ValueError(
                f"{len(overlap)} patient(s) are on both sides of a split in cv, so its scores "
                "would be optimistically biased. Split by X.groups, pass a number of splits or, "
                "for a deliberate temporal split, pass X.allow_shared_patients()."
            )
    return splits


def _check_split_labels(task_name: Hashable, task: Task, splits: list[Split]) -> None:
    """Raise unless every training and test set has enough labels to fit and score."""
    label_sets = [task.select_labeled(indices)[1] for split in splits for indices in split]
    if task.target_type != "classes":
        is_survival = task.target_type == "survival"
        if any(len(y) < 2 or (is_survival and not y["event"].any()) for y in label_sets):
            raise ValueError(
                f"Each training and test set needs two labels of {task_name!r}, and for a time to "
                "event an event. Use fewer splits with larger test sets."
            )
        return
    class_sizes = pd.Series(task.labels).value_counts()
    min_class_count = min(len(pd.unique(y)) for y in label_sets)
    rare_sample_count = class_sizes[class_sizes < _MIN_COMMON_CLASS_SIZE].sum()
    is_mostly_rare = rare_sample_count > class_sizes.sum() / 2
    if min_class_count < 2 or (is_mostly_rare and min_class_count < len(class_sizes)):
        raise ValueError(
            f"A training or test set has {min_class_count} of the {len(class_sizes)} classes of "
            f"{task_name!r}; the smallest has {class_sizes.min()} sample(s). Merge rare classes, "
            "or use fewer splits with larger test sets. For a continuous outcome, pass regressors."
        )
