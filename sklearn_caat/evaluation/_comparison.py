"""`compare`: pre-train once per pre-training set, then fit and score each system's head."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import chain, product
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.parallel import Parallel
from tqdm.auto import tqdm

from sklearn_caat._records import format_names
from sklearn_caat._targets import is_survival_target
from sklearn_caat._validation import FRACTION, check_arguments, require_integer
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import (
    check_held_out,
    check_static_covariates,
    tabulate_labels,
    to_cohort,
)
from sklearn_caat.evaluation._baselines import BASELINE_NAME, make_default_systems
from sklearn_caat.evaluation._jobs import ResultCollector, make_job
from sklearn_caat.evaluation._runs import HeadJobFactory, RunResult
from sklearn_caat.evaluation._splits import ExplicitSplits, Stage, plan_stages
from sklearn_caat.evaluation._summary import check_reference, summarize
from sklearn_caat.evaluation._systems import (
    ModelInput,
    ParameterGridSpec,
    System,
    iter_frozen_estimators,
    pretrain_systems,
)
from sklearn_caat.evaluation._tasks import assign_positive_classes, read_tasks

_SEED_LIMIT = 2**30


def compare(
    X: Cohort | ArrayLike,
    y: ArrayLike,
    estimators: Mapping[Any, BaseEstimator] | None = None,
    *,
    cv: int | ExplicitSplits = 3,
    test_size: float | None = None,
    pretrain_size: float | None = None,
    n_runs: int = 1,
    param_grids: Mapping[Any, ParameterGridSpec] | None = None,
    inner_cv: int = 5,
    reference: Hashable = None,
    pos_label: Hashable | Mapping[Hashable, Hashable] = None,
    return_scores: bool = False,
    return_predictions: bool = False,
    n_jobs: int | None = None,
    random_state: int | None = 0,
    verbose: bool | str = "auto",
) -> pd.DataFrame | tuple[pd.DataFrame, ...]:
    """Score predictors on the same splits, never pre-training or training on a test patient.

    The leading steps of a pipeline that belong to this package and need no labels are fitted once
    per pre-training set and shared by all systems with equal steps; so is BEHRT's pre-training, but
    not `SummaryFeatures`, which is fitted with its head. A `~sklearn.frozen.FrozenEstimator` is
    used as it is. One that is known to have learned the labels of test patients raises
    ``ValueError``, unless ``X`` comes from ``allow_shared_patients()``.

    Parameters
    ----------
    X : Cohort, or any other input of the estimators
    y : array, Series, or DataFrame with a column per task
        Class labels, continuous values, or a time to event, as for `CAATSurvival`. A sample whose
        label is missing serves for pre-training only. Tasks share their splits and pre-training.
    estimators : dict of name to estimator or pipeline, optional
        By default the quick check: embeddings with a linear head and, for classes, with an SVM, the
        untrained network, and summary features with a linear model and with boosting. Boosting is
        then the default ``reference``.
    cv : int or list of (train, test) indices, default=3
        The number of stratified folds, grouped by patient.
    test_size : float, optional
        Draw ``cv`` independent splits with this fraction of patients for testing, instead of folds.
    pretrain_size : float, optional
        Set this fraction of labelled patients aside, with the unlabelled ones, and pre-train once
        on only those. By default each split pre-trains on its training and unlabelled patients.
    n_runs : int, default=1
        Fits of each head per split. Runs after the first get new seeds.
    param_grids : dict of name to grid, optional
        Tune these systems for AUROC, R² or concordance inside each training set, once per split.
    inner_cv : int, default=5
        The number of grouped folds for tuning.
    reference : name, optional
        Test every system against this one; see `summarize`.
    pos_label : label, or dict of task to label, optional
        The positive class of two. By default the systems' ``pos_label``, or the second of 0 and 1,
        false and true, or no and yes. Otherwise each class gets separate columns, such as
        ``average_precision_died`` and ``risk_died``.
    return_scores : bool, default=False
        Also return a table with a row per system, split and run.
    return_predictions : bool, default=False
        Also return the held-out predictions, from which `report` can make a report.
    n_jobs : int, optional
        Passed to joblib, whose active backend is used.
    random_state : int or None, default=0
        Seeds the splits, and every estimator whose ``random_state`` is None.
    verbose : bool or "auto", default="auto"
        Show progress; with ``"auto"``, only on a terminal or in a notebook.

    Returns
    -------
    table : DataFrame
        A row per system, or per (task, system). Classes get ``auroc``, ``average_precision``,
        ``balanced_accuracy``, ``macro_f1`` and ``brier``; regression ``r2``, ``mae`` and ``rmse``;
        survival ``concordance``. These are means over splits, each with a standard error
        (``_se``) and, given a reference, a p-value (``_p``). ``seconds`` is what one run would take
        alone, with its pre-training and tuning. ``outcome`` names the outcome class.
    scores : DataFrame
        Only if ``return_scores`` is true.
    predictions : DataFrame
        Only if ``return_predictions`` is true. Indexed as ``X.index``, with the ``system``,
        ``split`` and ``run``, and the ``risk`` of the ``outcome`` class, a risk for each class, or
        the ``prediction``.

    Examples
    --------
    >>> from sklearn_caat import CAATEmbedder, datasets, evaluation
    >>> simulated = datasets.make_cohort(30, random_state=0)
    >>> systems = {f"{n} epochs": evaluation.make_probe(CAATEmbedder(max_epochs=n)) for n in (0, 2)}
    >>> compare(simulated.data, simulated.outcomes["died"], systems)[["auroc", "auroc_se"]].shape
    (2, 2)
    """
    check_arguments(require_integer(1), n_runs=n_runs)
    check_arguments(require_integer(2), inner_cv=inner_cv)
    if isinstance(cv, Integral):
        check_arguments(require_integer(1 if test_size else 2), cv=cv)
    check_arguments(FRACTION, test_size=test_size or 0, pretrain_size=pretrain_size or 0)
    if estimators is not None and not (isinstance(estimators, Mapping) and estimators):
        raise TypeError("estimators must be a dict such as {'my model': pipeline}.")
    cohort, _ = to_cohort(X)
    user_estimators = list(estimators.values()) if estimators else []
    tasks = read_tasks(cohort, y, user_estimators)
    for task in tasks.values():  # checked here, since shared and frozen steps never see the labels
        labels = tabulate_labels(task.labels, is_categorical=task.target_type == "classes")
        check_static_covariates(cohort[task.sample_indices], labels)
    assign_positive_classes(tasks, pos_label, user_estimators)
    if estimators is None:
        estimators = make_default_systems(next(iter(tasks.values())).target_type)
        reference = BASELINE_NAME if reference is None else reference
    param_grids = param_grids or {}
    _check_system_names(list(estimators), param_grids, reference)

    rng = np.random.default_rng(random_state)
    stages = plan_stages(cohort, tasks, cv, test_size or None, pretrain_size, rng)
    seed = int(rng.integers(_SEED_LIMIT))
    systems = [
        System.from_estimator(name, estimator, param_grids.get(name), seed)
        for name, estimator in estimators.items()
    ]
    for frozen, stage in product(iter_frozen_estimators(estimators.values()), stages):
        for split in stage.splits.values():
            check_held_out(frozen, cohort[split.test_indices])
    inputs = X if isinstance(X, np.ndarray) else cohort
    head_jobs = HeadJobFactory(cohort, tasks, inner_cv, n_runs, seed, return_predictions)
    runs = _run_stages(stages, systems, inputs, head_jobs, n_jobs, verbose)

    task_names = list(tasks)
    system_names = list(estimators)
    runs.sort(key=lambda run: (task_names.index(run.task), system_names.index(run.system)))
    has_named_tasks = isinstance(y, pd.DataFrame) and not is_survival_target(y)
    unused_columns = [] if has_named_tasks else ["task"]
    scores = pd.DataFrame([run.record for run in runs]).drop(columns=unused_columns)
    results = [summarize(scores, reference)]
    if return_scores:
        results.append(scores)
    if return_predictions:
        results.append(pd.concat(run.predictions for run in runs).drop(columns=unused_columns))
    return tuple(results) if len(results) > 1 else results[0]


def _check_system_names(
    system_names: list[Hashable], grid_names: Iterable[Hashable], reference: Hashable
) -> None:
    unknown_names = [name for name in grid_names if name not in system_names]
    if unknown_names:
        raise ValueError(
            f"param_grids names {format_names(unknown_names)}. Its keys must be systems: "
            f"{format_names(system_names)}."
        )
    if reference is not None:
        check_reference(reference, system_names)


def _run_stages(
    stages: list[Stage],
    systems: list[System],
    X: ModelInput,
    head_jobs: HeadJobFactory,
    n_jobs: int | None,
    verbose: bool | str,
) -> list[RunResult]:
    """Pre-train the systems in each stage, then fit and score their heads on its splits."""
    # Systems with the same first step share work, so one job pre-trains them together.
    system_groups: dict[tuple[str, ...], list[System]] = {}
    for system in systems:
        system_groups.setdefault(system.cache_keys[:1], []).append(system)
    split_count = sum(len(stage.splits) for stage in stages)
    job_count = len(stages) * len(system_groups) + split_count * len(head_jobs.tasks) * len(systems)
    disable_progress = None if verbose == "auto" else not verbose

    runs: list[RunResult] = []
    with (
        Parallel(n_jobs, return_as="generator") as parallel,
        tqdm(desc="Comparing", total=job_count, disable=disable_progress) as progress_bar,
    ):
        collector = ResultCollector(progress_bar)
        # Only as many stages at a time as there are workers, to bound memory.
        worker_count = effective_n_jobs(n_jobs)
        for start in range(0, len(stages), worker_count):
            batch = list(product(stages[start : start + worker_count], system_groups.values()))
            pretraining_results = parallel(
                make_job(pretrain_systems, group, X, stage.pretrain_indices, head_jobs.seed)
                for stage, group in batch
            )
            pretrained_groups = collector.iter_results(pretraining_results)
            jobs = [
                head_jobs.iter_jobs(stage, pretrained)
                for pretrained, (stage, _) in zip(pretrained_groups, batch, strict=True)
            ]
            for job_runs in collector.iter_results(parallel(chain.from_iterable(jobs))):
                runs += job_runs
    return runs
