"""The prediction tasks of `compare`: one for each column of ``y``."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.utils.multiclass import type_of_target

from sklearn_caat._records import format_names
from sklearn_caat._targets import (
    TargetType,
    compute_strata,
    find_positive_class,
    infer_target_type,
    is_survival_target,
    parse_survival_target,
)
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import get_final_estimator


@dataclass
class Task:
    target_type: TargetType
    sample_indices: NDArray[np.integer]  # sorted; of the samples that have a label
    labels: NDArray
    pos_label: Hashable = None  # the positive class, if there are two and it is known

    def select_labeled(self, indices: NDArray[np.integer]) -> tuple[NDArray[np.integer], NDArray]:
        """Return those of the sample ``indices`` that have a label, and their labels."""
        indices = indices[np.isin(indices, self.sample_indices)]
        return indices, self.labels[self.sample_indices.searchsorted(indices)]

    def compute_strata(self) -> NDArray:
        """Return the stratum of each labelled sample, for stratified splits."""
        if self.target_type == "classes":
            return pd.factorize(self.labels, sort=True)[0]
        return compute_strata(self.labels)


def read_tasks(X: Cohort, y: ArrayLike, estimators: list[BaseEstimator]) -> dict[Hashable, Task]:
    """Read each task's labels. ``estimators`` decide between classification and regression."""
    if y is None or (not isinstance(y, pd.DataFrame) and np.ndim(y) != 1):
        raise ValueError("y must hold one label per sample, or be a DataFrame of several tasks.")
    X.check_label_order(y)
    tagged = [estimator for estimator in estimators if hasattr(estimator, "__sklearn_tags__")]
    has_classifier = any(map(is_classifier, tagged))
    has_regressor = any(map(is_regressor, tagged))
    if is_survival_target(y):
        if has_classifier or has_regressor:
            raise ValueError("y is a time to event. Pass survival models, such as CAATSurvival.")
        return {"y": _read_survival_task(y)}

    target_type: TargetType | None = None
    if has_classifier:
        target_type = "classes"
    elif has_regressor:
        target_type = "number"
    columns = list(y.items()) if isinstance(y, pd.DataFrame) else [("y", pd.Series(y))]
    tasks = {name: _read_column_task(name, column, target_type) for name, column in columns}
    if not tasks or len(tasks) != len(columns):
        raise ValueError("y needs one column per task, each with a unique name.")
    target_types = {task.target_type for task in tasks.values()}
    if len(target_types) > 1 or (has_classifier and has_regressor):
        raise ValueError(
            "Classification and regression have different metrics. Call compare once for each."
        )
    return tasks


def _read_survival_task(y: ArrayLike) -> Task:
    event, duration = parse_survival_target(y)
    indices = np.flatnonzero(~np.isnan(duration))
    labels = pd.DataFrame({"event": event[indices], "duration": duration[indices]})
    return Task("survival", indices, np.asarray(labels.to_records(index=False)))


def _read_column_task(name: Hashable, column: pd.Series, target_type: TargetType | None) -> Task:
    labeled = column.reset_index(drop=True).dropna().astype(object).infer_objects()
    if labeled.nunique() < 2:
        raise ValueError(f"{name!r} has fewer than two classes: there is nothing to predict.")
    target_type = target_type or infer_target_type(labeled)
    labels = labeled.to_numpy()
    if target_type == "classes" and type_of_target(labels, "y") not in ("binary", "multiclass"):
        raise ValueError(
            f"{name!r} is continuous or of mixed types, which classifiers cannot predict. "
            "Discretize it, as in y > 7, or pass regressors."
        )
    return Task(target_type, labeled.index.to_numpy(), labels)


def assign_positive_classes(
    tasks: dict[Hashable, Task],
    pos_label: Hashable | Mapping[Hashable, Hashable],
    estimators: list[BaseEstimator],
) -> None:
    """Set each task's ``pos_label`` from the argument, or else ``estimators``, or its classes."""
    if pos_label is None:
        declared = {getattr(get_final_estimator(item), "pos_label", None) for item in estimators}
        declared.discard(None)
        if len(declared) > 1:
            raise ValueError(
                f"The systems differ in pos_label: {format_names(declared)}. Pass pos_label= to "
                "compare."
            )
        pos_label = next(iter(declared), None)
    by_task = pos_label if isinstance(pos_label, Mapping) else dict.fromkeys(tasks, pos_label)
    if not set(by_task) <= set(tasks):
        raise ValueError(
            f"pos_label names {format_names(by_task)}, but the tasks are {format_names(tasks)}."
        )
    for name, task in tasks.items():
        if task.target_type == "classes":
            task.pos_label = find_positive_class(np.unique(task.labels).tolist(), by_task.get(name))
        elif by_task.get(name) is not None:
            raise ValueError(f"pos_label names a class, but {name!r} has no classes. Omit it.")
