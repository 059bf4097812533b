"""The supervised part of `compare`: tune, fit and score one system's head on one split."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from time import perf_counter

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV

from sklearn_caat._model_selection import make_folds
from sklearn_caat.cohort import Cohort
from sklearn_caat.evaluation._jobs import Job, make_job
from sklearn_caat.evaluation._predictions import normalize_class_label
from sklearn_caat.evaluation._scores import (
    compute_scores,
    compute_tuning_score,
    make_task_prediction_table,
)
from sklearn_caat.evaluation._splits import Stage
from sklearn_caat.evaluation._systems import ModelInput, System, clone_with_seed, select_rows
from sklearn_caat.evaluation._tasks import Task


@dataclass
class RunResult:
    """One fit of one system: its row of scores and, if requested, its held-out predictions."""

    task: Hashable
    system: Hashable
    record: dict[str, object]
    predictions: pd.DataFrame | None


@dataclass
class _TaskSplit:
    """One split of one task: everything about a job that does not depend on the system."""

    task_name: Hashable
    task: Task
    split_number: int
    y_train: NDArray
    y_test: NDArray
    run_seeds: list[int]
    inner_folds: list[tuple[NDArray, NDArray]] | None  # None if no system is tuned
    test_index: pd.Index | None  # None if predictions are not requested


@dataclass
class HeadJobFactory:
    """Makes a job for each split, task and system, with the settings that all of them share."""

    cohort: Cohort
    tasks: dict[Hashable, Task]
    inner_fold_count: int
    run_count: int
    seed: int
    keep_predictions: bool

    def iter_jobs(self, stage: Stage, pretrained: list[tuple[System, ModelInput]]) -> Iterator[Job]:
        """Yield the jobs of ``stage``, given the result of `pretrain_systems` for it."""
        needs_tuning = any(system.param_grid for system, _ in pretrained)
        for (number, split), (name, task) in product(stage.splits.items(), self.tasks.items()):
            train_indices, y_train = task.select_labeled(split.train_indices)
            test_indices, y_test = task.select_labeled(split.test_indices)
            first_seed = self.seed + number * self.run_count
            task_split = _TaskSplit(
                task_name=name,
                task=task,
                split_number=number,
                y_train=y_train,
                y_test=y_test,
                run_seeds=(first_seed + np.arange(self.run_count)).tolist(),
                inner_folds=self._make_inner_folds(task, train_indices) if needs_tuning else None,
                test_index=self.cohort.index[test_indices] if self.keep_predictions else None,
            )
            for system, X in pretrained:
                X_train = select_rows(X, train_indices)
                X_test = select_rows(X, test_indices)
                yield make_job(_tune_and_score_per_seed, system, X_train, X_test, task_split)

    def _make_inner_folds(
        self, task: Task, train_indices: NDArray[np.integer]
    ) -> list[tuple[NDArray, NDArray]]:
        strata = task.compute_strata()[task.sample_indices.searchsorted(train_indices)]
        groups = self.cohort.groups[train_indices]
        return make_folds(groups, strata, self.inner_fold_count, self.seed)


def _tune_and_score_per_seed(
    system: System, X_train: ModelInput, X_test: ModelInput, split: _TaskSplit
) -> list[RunResult]:
    """Tune one system's head on one split, then fit and score it once per seed."""
    task = split.task
    start = perf_counter()
    head, best_parameters = _tune_head(system, X_train, split)
    shared_seconds = system.pretraining_seconds + perf_counter() - start
    results = []
    for run_number, seed in enumerate(split.run_seeds):
        start = perf_counter()
        model = clone_with_seed(head, seed, override=run_number > 0).fit(X_train, split.y_train)
        scores = compute_scores(model, X_test, split.y_test, task)
        scores["seconds"] = shared_seconds + perf_counter() - start
        keys: dict[str, object] = {
            "task": split.task_name,
            "system": system.name,
            "split": split.split_number,
            "run": run_number,
        }
        if task.pos_label is not None:
            keys["outcome"] = normalize_class_label(task.pos_label)
        predictions = None
        if split.test_index is not None:
            index = split.test_index
            key_columns = pd.DataFrame(
                {name: [key] * len(index) for name, key in keys.items()}, index
            )
            table = make_task_prediction_table(model, X_test, split.y_test, task).set_axis(index)
            predictions = pd.concat([key_columns, table], axis=1)
        sizes = {"n_train": len(split.y_train), "n_test": len(split.y_test)}
        record = {**keys, **scores, **sizes, "params": best_parameters}
        results.append(RunResult(split.task_name, system.name, record, predictions))
    return results


def _tune_head(
    system: System, X_train: ModelInput, split: _TaskSplit
) -> tuple[BaseEstimator, dict[str, object]]:
    """Return the unfitted head with the best parameters of its grid, and those parameters."""
    if not system.param_grid:
        return system.head, {}
    head = clone_with_seed(system.head, split.run_seeds[0])
    search = GridSearchCV(
        head,
        system.param_grid,
        scoring=partial(compute_tuning_score, task=split.task),
        cv=split.inner_folds,
        refit=False,
        error_score="raise",
    )
    best_parameters = search.fit(X_train, split.y_train).best_params_
    head.set_params(**best_parameters)
    return head, best_parameters
