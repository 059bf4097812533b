"""`summarize`: means, standard errors and p-values of the scores of `compare`."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd
from scipy import stats

from sklearn_caat._records import format_names

_METRIC_PATTERN = (
    r"^(auroc|average_precision(_.+)?|balanced_accuracy|macro_f1|brier|r2|mae|rmse|concordance)$"
)


def summarize(scores: pd.DataFrame, reference: Hashable = None) -> pd.DataFrame:
    """Aggregate the scores of each split and run into the table that `compare` returns.

    Runs that share a split are not independent, so they are averaged first.

    Parameters
    ----------
    scores : DataFrame
        As returned by ``compare(..., return_scores=True)``.
    reference : system name, optional
        Test every system against this one, with the corrected resampled t-test (Nadeau and
        Bengio, 2003). It pairs scores by split and allows for overlapping training sets.

    Returns
    -------
    DataFrame
        A row per system: mean metrics and seconds, standard errors (``auroc_se``, ...) and, given
        a reference, two-sided p-values (``auroc_p``, ...). ``outcome`` names the outcome class.

    Examples
    --------
    >>> scores = pd.DataFrame({"system": ["a", "a", "b", "b"], "split": [0, 1, 0, 1]})
    >>> scores = scores.assign(auroc=[0.8, 0.9, 0.7, 0.7], n_train=70, n_test=30, seconds=1.0)
    >>> summarize(scores, reference="b").round(2)
            auroc  seconds  auroc_se  auroc_p
    system
    a        0.85      1.0      0.05     0.27
    b        0.70      1.0      0.00      NaN
    """
    task_keys = scores.columns.intersection(["task"]).tolist()
    system_keys = [*task_keys, "system"]
    metrics = scores.filter(regex=_METRIC_PATTERN).columns.tolist()
    by_split = scores.groupby([*system_keys, "split"], sort=False)
    split_means = by_split[[*metrics, "seconds", "n_train", "n_test"]].mean().reset_index()
    by_system = split_means.groupby(system_keys, sort=False)
    tables = [by_system[[*metrics, "seconds"]].mean(), by_system[metrics].sem().add_suffix("_se")]
    if reference is not None:
        check_reference(reference, split_means["system"].unique())
        p_values = _compute_p_values(split_means, reference, task_keys, metrics)
        tables.append(p_values.add_suffix("_p"))
    table = pd.concat(tables, axis=1)
    if "outcome" in scores:
        table["outcome"] = scores.groupby(system_keys, sort=False)["outcome"].first()
    return table


def check_reference(reference: Hashable, system_names: Iterable[Hashable]) -> None:
    if reference not in list(system_names):
        raise ValueError(
            f"reference={reference!r} is not a system. Choose from {format_names(system_names)}."
        )


def _compute_p_values(
    split_means: pd.DataFrame, reference: Hashable, task_keys: list[str], metrics: list[str]
) -> pd.DataFrame:
    """Test each system against ``reference``, with the corrected resampled t-test."""
    split_keys = [*task_keys, "split"]
    reference_rows = split_means[split_means["system"] == reference]
    reference_means = split_means[split_keys].merge(reference_rows, how="left", on=split_keys)
    system_keys = [split_means[key] for key in [*task_keys, "system"]]
    differences = (split_means[metrics] - reference_means[metrics]).groupby(system_keys, sort=False)
    sizes = split_means[["n_test", "n_train"]].groupby(system_keys, sort=False).sum()
    split_counts = differences.count()
    variance_factor = (1 / split_counts).add(sizes["n_test"] / sizes["n_train"], axis=0)
    t_values = differences.mean() / np.sqrt(differences.var() * variance_factor)
    p_values = 2 * stats.t.sf(t_values.abs(), split_counts - 1)
    return pd.DataFrame(p_values, index=t_values.index, columns=metrics)
