"""The unsupervised part of `compare`: steps that systems have in common are fitted once."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pickle import PicklingError
from time import perf_counter
from typing import NamedTuple, Self

import joblib
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import ParameterGrid
from sklearn.pipeline import FeatureUnion, Pipeline

from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import CohortEstimator
from sklearn_caat.estimators.summary import SummaryFeatures

type ModelInput = Cohort | NDArray | pd.DataFrame
type ParameterGridSpec = Mapping[str, Sequence[object]] | Sequence[Mapping[str, Sequence[object]]]


@dataclass
class System:
    """An estimator, split into its leading unsupervised steps and a head that needs labels."""

    name: Hashable
    unsupervised_steps: list[BaseEstimator]
    cache_keys: tuple[str, ...]  # one per unsupervised step, and one more if the head pre-trains
    head: BaseEstimator
    param_grid: ParameterGridSpec | None
    pretraining_seconds: float = 0.0

    @classmethod
    def from_estimator(
        cls,
        name: Hashable,
        estimator: BaseEstimator,
        param_grid: ParameterGridSpec | None,
        seed: int,
    ) -> Self:
        if not (hasattr(estimator, "fit") and hasattr(estimator, "predict")):
            raise TypeError(
                f"System {name!r} must be a classifier or another estimator with fit and predict."
            )
        leading_steps = []
        head = estimator
        if isinstance(estimator, Pipeline):
            candidates = ParameterGrid(param_grid or {})
            tuned_names = {key.split("__")[0] for candidate in candidates for key in candidate}
            for step_name, step in estimator.steps[:-1]:
                if step_name in tuned_names or not _is_unsupervised(step):
                    break
                leading_steps.append(step)
            head = estimator[len(leading_steps) :]
        unsupervised_steps = [step for step in leading_steps if not _is_passthrough(step)]
        cache_keys = [_compute_cache_key(step, seed) for step in unsupervised_steps]
        predictor = _unwrap_single_step(head)
        can_pretrain = _is_package_estimator(predictor) and hasattr(predictor, "pretrain")
        if can_pretrain and predictor.pretrained is None:
            cache_keys.append(_compute_cache_key(predictor, seed))
        return cls(name, unsupervised_steps, tuple(cache_keys), head, param_grid)


class _CacheEntry(NamedTuple):
    output: ModelInput | BaseEstimator  # a step's transformed data, or a pre-trained head
    seconds: float  # of this step and all before it


def pretrain_systems(
    systems: list[System], X: ModelInput, pretrain_indices: NDArray[np.integer], seed: int
) -> list[tuple[System, ModelInput]]:
    """Fit the unsupervised steps. Return each system without them, and the input of its head."""
    cache: dict[tuple[str, ...], _CacheEntry] = {(): _CacheEntry(X, 0.0)}  # by prefix of cache_keys
    results = []
    for system in systems:
        step_count = len(system.unsupervised_steps)
        for depth in range(len(system.cache_keys)):
            keys = system.cache_keys[: depth + 1]
            if keys in cache:
                continue
            inputs, earlier_seconds = cache[keys[:-1]]
            start = perf_counter()
            pretrain_inputs = select_rows(inputs, pretrain_indices)
            if depth < step_count:
                step = clone_with_seed(system.unsupervised_steps[depth], seed)
                output = step.fit(pretrain_inputs, None).transform(inputs)
            else:
                predictor = clone_with_seed(_unwrap_single_step(system.head), seed)
                output = predictor.pretrain(pretrain_inputs)
            cache[keys] = _CacheEntry(output, earlier_seconds + perf_counter() - start)

        output, seconds = cache[system.cache_keys]
        head = system.head
        if len(system.cache_keys) > step_count:  # the last output is the pre-trained head
            head = Pipeline([(head.steps[0][0], output)]) if isinstance(head, Pipeline) else output
        pretrained = replace(system, unsupervised_steps=[], head=head, pretraining_seconds=seconds)
        results.append((pretrained, cache[system.cache_keys[:step_count]].output))
    return results


def iter_frozen_estimators(estimators: Iterable[BaseEstimator]) -> Iterator[FrozenEstimator]:
    """Yield the components of ``estimators`` that stay fitted when they are cloned."""
    for estimator in estimators:
        for component in estimator, *estimator.get_params().values():
            if isinstance(component, FrozenEstimator):
                yield component


def select_rows(X: ModelInput, indices: NDArray[np.integer]) -> ModelInput:
    return X.iloc[indices] if hasattr(X, "iloc") else X[indices]


def clone_with_seed(estimator: BaseEstimator, seed: int, override: bool = False) -> BaseEstimator:
    """Clone, and set each ``random_state`` that is None or, with ``override``, every one."""
    estimator = clone(estimator)
    seeds = {
        name: seed
        for name, value in estimator.get_params().items()
        if name.split("__")[-1] == "random_state" and (override or value is None)
    }
    return estimator.set_params(**seeds) if seeds else estimator


def _is_unsupervised(step: object) -> bool:
    if isinstance(step, Pipeline):
        return all(_is_unsupervised(inner_step) for _, inner_step in step.steps)
    if isinstance(step, FeatureUnion):
        return all(_is_unsupervised(transformer) for _, transformer in step.transformer_list)
    if isinstance(step, FrozenEstimator) or _is_passthrough(step):
        return True
    # Summaries are fitted with the head, or boosting could get an all-NaN training column.
    if type(step) is SummaryFeatures:
        return False
    return _is_package_estimator(step) and not hasattr(step, "predict")


def _is_package_estimator(step: object) -> bool:
    # A user's subclass may read labels, so only classes defined in this package count.
    return isinstance(step, CohortEstimator) and type(step).__module__.startswith("sklearn_caat.")


def _is_passthrough(step: object) -> bool:
    return step is None or isinstance(step, str)


def _unwrap_single_step(head: BaseEstimator) -> BaseEstimator:
    return head[0] if isinstance(head, Pipeline) and len(head) == 1 else head


def _compute_cache_key(step: BaseEstimator, seed: int) -> str:
    try:
        return joblib.hash(clone_with_seed(step, seed))
    except (PicklingError, AttributeError):  # a lambda among its parameters
        return str(id(step))
