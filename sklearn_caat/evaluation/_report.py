"""`report`: a model's discrimination and calibration, overall and in subgroups."""

import os
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from sklearn_caat._features import MIN_PATIENTS
from sklearn_caat._persistence import write_atomically
from sklearn_caat._ragged import draw_sample_indices
from sklearn_caat._records import Layout, format_names, to_list
from sklearn_caat._targets import TargetType, is_survival_target, parse_survival_target
from sklearn_caat._validation import POSITIVE_NUMBER, check_arguments, require_any, require_one_of
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import check_held_out, to_cohort
from sklearn_caat.evaluation._calibration import make_calibration_table
from sklearn_caat.evaluation._html import OutcomeTables, render_html
from sklearn_caat.evaluation._intervals import COLUMN_SUFFIXES
from sklearn_caat.evaluation._outcomes import (
    Outcomes,
    SurvivalLabels,
    align_predictions,
    pair_survival_with_model,
    pair_survival_with_table,
    pair_with_model,
    pair_with_table,
)
from sklearn_caat.evaluation._prediction_sets import BinaryPredictions, PredictionSet
from sklearn_caat.evaluation._subgroups import find_subgroups
from sklearn_caat.evaluation._thresholds import make_threshold_table
from sklearn_caat.inspection import OTHER_VARIABLES, attribute

type _Subgroups = dict[
    tuple[str, str], NDArray[np.integer]
]  # sample indices by covariate and level

_REPORTED_VARIABLE_COUNT = 15
# These bound the cost of occlusion.
_MAX_OCCLUDED_VARIABLES = 50
_MAX_OCCLUDED_SAMPLES = 300
_MAX_OCCLUDED_ROWS = 2**17
_THRESHOLD_ERROR = (
    "threshold requires predicted probabilities, but the predictions are regression values or risk "
    "scores. Omit threshold."
)
_INTERVAL_CAPTION = "Estimates with 95% bootstrap confidence intervals (patients resampled):"


@dataclass(eq=False, repr=False)
class Report:
    """The tables of `report`.

    For classes, the first four name the outcome in ``columns.name``. If each class is evaluated
    against the rest, they are indexed by class instead.

    Attributes
    ----------
    metrics : DataFrame
        Each metric's ``estimate``, and the ``low`` and ``high`` limit of its 95% bootstrap
        confidence interval. In every table, the limits are NaN where coverage would be below 95%.
    subgroups : DataFrame
        A row per static covariate and level, with the metrics and with counts of ``patients``,
        ``samples``, ``patients_with_outcome`` and ``samples_with_outcome``. ``note`` says if there
        are too few patients for estimation.
    calibration : DataFrame
        The mean ``predicted`` and ``observed`` outcome in deciles of the prediction.
    thresholds : DataFrame
        Sensitivity, specificity, PPV, NPV and alerts per 100 samples, for a risk at or above each.
        Where patients have several samples, also ``alerts_per_patient``, the fraction of
        ``patients_alerted``, and ``patient_sensitivity``.
    variables : DataFrame
        The mean absolute deviation of the occlusion effects of the most influential variables; see
        `inspection.attribute`.
    members : DataFrame
        The base learners (``members_``) of a stacked ensemble, or else empty.
    notes : list of str
        What was evaluated, and why any estimate or interval is missing.
    pos_label : label or None
        The outcome class, if one class is evaluated.
    """

    notes: list[str]
    metrics: pd.DataFrame
    subgroups: pd.DataFrame
    calibration: pd.DataFrame
    thresholds: pd.DataFrame
    variables: pd.DataFrame
    members: pd.DataFrame
    pos_label: Hashable = None

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, atomically. It holds no patient id or clinical note."""
        tables = OutcomeTables(self.metrics, self.subgroups, self.calibration, self.thresholds)
        html = render_html(self.notes, tables, self.pos_label, self.variables, self.members)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8")

    def __repr__(self) -> str:
        lines = list(self.notes)
        estimates = self.metrics.dropna(how="all")
        if len(estimates):
            lines += [_INTERVAL_CAPTION, estimates.to_string(float_format="{:.3f}".format)]
        return "\n".join(lines)


def report(
    model: BaseEstimator | pd.DataFrame | pd.Series,
    X: Cohort | ArrayLike,
    y: ArrayLike,
    *,
    by: Hashable | Sequence[Hashable] = None,
    threshold: float | Sequence[float] | None = None,
    horizon: float | None = None,
    pos_label: Hashable = None,
    random_state: int | None = 0,
) -> Report:
    """Evaluate a model on patients that it was not fitted on.

    Confidence intervals treat each patient's samples as a cluster. They are conditional on this
    fitted model, and exclude its variation over training sets. Patients that the model is known to
    have been fitted on raise ``ValueError``, unless ``X`` comes from ``allow_shared_patients()``.

    Parameters
    ----------
    model : fitted classifier, regressor or survival model; or a DataFrame of predictions
        The predictions are those of one system from ``compare(..., return_predictions=True)``.
        For a time to event, their ``risk`` must be higher for an earlier event.
    X : Cohort, or any other input of the estimators
    y : labels, as for ``fit``
        Samples whose label is missing are excluded.
    by : name or list of names, optional
        Static covariates that define subgroups. A continuous one is split at its quartiles.
    threshold : float or list of float, optional
        The predicted risks at or above which to alert. By default, a range of them.
    horizon : float, optional
        For a time to event, the time at which calibration and alerts are evaluated. By default the
        median of the observed event times.
    pos_label : label, optional
        Which of two classes is the outcome, and the class of a ``risk`` column that names none. By
        default the model's, or the second of 0 and 1, false and true, or no and yes. Otherwise
        each class is evaluated against the other.
    random_state : int or None, default=0
        Seeds the bootstrap.

    Returns
    -------
    Report

    Examples
    --------
    >>> from sklearn_caat.datasets import make_cohort
    >>> from sklearn_caat.evaluation import make_linear
    >>> icu = make_cohort(200, random_state=0)
    >>> X, y = icu.data, icu.outcomes["died"]
    >>> result = report(make_linear().fit(X[:100], y[:100]), X[100:], y[100:], by="sex")
    >>> result.metrics.columns.tolist(), len(result.subgroups)
    (['estimate', 'low', 'high'], 2)
    """
    cohort, _ = to_cohort(X)
    cohort.check_label_order(y)
    model = getattr(model, "best_estimator_", model)
    is_survival = is_survival_target(y)
    labels = _read_labels(y, is_survival, len(cohort))
    is_complete = labels.notna().all(axis=1).to_numpy()
    is_table = isinstance(model, pd.DataFrame | pd.Series)
    if is_table:
        prediction_table, risk_class = align_predictions(pd.DataFrame(model), cohort)
        is_complete = is_complete & prediction_table.notna().all(axis=1).to_numpy()
        prediction_table = prediction_table[is_complete]
    if not is_complete.any():
        raise ValueError("No sample has both a label and a prediction. Check y.")
    cohort = cohort[is_complete]
    labels = labels[is_complete].infer_objects()
    if not is_table:
        check_held_out(model, cohort)
    target_type: TargetType = "survival" if is_survival else "classes"
    subgroups = check_options(cohort, target_type, by, threshold, horizon)

    inputs = X[is_complete] if isinstance(X, np.ndarray) else cohort
    groups = cohort.groups
    if is_survival:
        if pos_label is not None:
            raise ValueError("pos_label names a class, but y is a time to event. Omit it.")
        times = SurvivalLabels(labels["event"].to_numpy(), labels["duration"].to_numpy())
        if is_table:
            outcomes = pair_survival_with_table(prediction_table, times, groups, horizon)
        else:
            outcomes = pair_survival_with_model(model, inputs, y, times, groups, horizon)
    elif is_table:
        observed = labels["label"].to_numpy()
        outcomes = pair_with_table(prediction_table, observed, groups, pos_label, risk_class)
    else:
        outcomes = pair_with_model(model, inputs, labels["label"].to_numpy(), groups, pos_label)
    fitted_model = None if is_table else model
    return _build_report(
        outcomes, subgroups, to_list(threshold), random_state, fitted_model, cohort
    )


def check_options(
    X: Cohort,
    kind: TargetType,
    by: Hashable | Sequence[Hashable],
    threshold: float | Sequence[float] | None,
    horizon: float | None,
) -> _Subgroups:
    """Validate the options of `report` that need no fitted model, and return the subgroups."""
    if not all(isinstance(risk, Real) and 0 <= float(risk) <= 1 for risk in to_list(threshold)):
        raise ValueError(f"threshold must be a risk from 0 to 1, or several. Got {threshold!r}.")
    if kind == "number" and threshold is not None:
        raise ValueError(_THRESHOLD_ERROR)
    check_arguments(require_any(require_one_of(None), POSITIVE_NUMBER), horizon=horizon)
    if horizon is not None and kind != "survival":
        raise ValueError("horizon applies only to a time to event. Omit it.")
    return {
        (str(covariate), level): sample_indices
        for covariate in to_list(by)
        for level, sample_indices in find_subgroups(X, covariate).items()
    }


def _read_labels(y: ArrayLike, is_survival: bool, sample_count: int) -> pd.DataFrame:
    """Return the columns ``event`` and ``duration``, or the column ``label``."""
    if is_survival:
        event, duration = parse_survival_target(y)
        return pd.DataFrame({"event": event, "duration": duration})
    if y is None or np.size(y) != sample_count:
        raise ValueError("y must hold one label per sample, or the columns event and duration.")
    return pd.DataFrame({"label": np.ravel(y)})


def _build_report(
    outcomes: Outcomes,
    subgroups: _Subgroups,
    thresholds: list[float],
    seed: int | None,
    model: BaseEstimator | None,
    X: Cohort,
) -> Report:
    classes = list(outcomes.prediction_sets)
    prediction_sets = list(outcomes.prediction_sets.values())
    if thresholds and not all(isinstance(item, BinaryPredictions) for item in prediction_sets):
        raise ValueError(_THRESHOLD_ERROR)
    metric_tables = []
    subgroup_tables = []
    calibration_tables = []
    threshold_tables = []
    for predictions in prediction_sets:
        metric_tables.append(predictions.estimate_metrics(seed))
        subgroup_tables.append(_make_subgroup_table(predictions, subgroups, seed))
        calibration_tables.append(make_calibration_table(predictions, seed))
        threshold_tables.append(make_threshold_table(predictions, thresholds, seed))
    metrics = _combine_class_tables(metric_tables, classes)
    return Report(
        notes=[
            _describe_counts(outcomes),
            *outcomes.notes,
            *_describe_omissions(outcomes, metrics),
        ],
        metrics=metrics,
        subgroups=_combine_class_tables(subgroup_tables, classes),
        calibration=_combine_class_tables(calibration_tables, classes),
        thresholds=_combine_class_tables(threshold_tables, classes),
        variables=_rank_variables_by_occlusion(model, X),
        members=getattr(model, "members_", pd.DataFrame()),
        pos_label=classes[0] if len(classes) == 1 else None,
    )


def _make_subgroup_table(
    predictions: PredictionSet, subgroups: _Subgroups, seed: int | None
) -> pd.DataFrame:
    rows = []
    for sample_indices in subgroups.values():
        subgroup = predictions.select_samples(sample_indices)
        metrics = subgroup.estimate_metrics(seed, with_slope=False)
        estimates = {
            f"{name}{COLUMN_SUFFIXES[column]}": value
            for (name, column), value in metrics.stack().items()
        }
        counts = subgroup.count_patients_and_samples()
        rows.append({**counts, **estimates, "note": subgroup.describe_small_sample()})
    return pd.DataFrame(rows, pd.MultiIndex.from_tuples(subgroups, names=["fact", "group"]))


def _combine_class_tables(tables: list[pd.DataFrame], classes: list[Hashable]) -> pd.DataFrame:
    """Name the one outcome class above the columns, or stack the tables of several classes."""
    if len(classes) == 1:
        title = None if classes[0] is None else f"outcome: {classes[0]}"
        return tables[0].rename_axis(columns=title)
    # An empty table must not decide the columns' dtypes.
    nonempty = {label: table for label, table in zip(classes, tables, strict=True) if len(table)}
    return pd.concat(nonempty or {classes[0]: tables[0]}, names=["class"])


def _describe_counts(outcomes: Outcomes) -> str:
    first_set, *other_sets = outcomes.prediction_sets.values()
    counts = first_set.count_patients_and_samples()
    text = f"{counts['patients']:,} patients, {counts['samples']:,} samples."
    if "patients_with_outcome" in counts and not other_sets:
        text += (
            f" {counts['patients_with_outcome']:,} patients and "
            f"{counts['samples_with_outcome']:,} samples have the outcome."
        )
    return text


def _describe_omissions(outcomes: Outcomes, metrics: pd.DataFrame) -> list[str]:
    """Return notes that say why estimates or confidence intervals are missing."""
    notes = []
    for label, predictions in outcomes.prediction_sets.items():
        prefix = f"Class {format_names([label])}. " if len(outcomes.prediction_sets) > 1 else ""
        if predictions.is_too_small:
            notes.append(f"{prefix}{predictions.describe_small_sample()}.")
    lacks_interval = metrics["estimate"].notna() & metrics["low"].isna()
    if lacks_interval.any():
        names = format_names(metrics[lacks_interval].index.unique("metric"))
        notes.append(
            f"No confidence interval is given for {names}: at this sample size, heavy tails or "
            "(near-)complete separation would put its coverage below 95%."
        )
    return notes


def _rank_variables_by_occlusion(model: BaseEstimator | None, X: Cohort) -> pd.DataFrame:
    """Return the influence of the most influential variables, estimated on a subsample."""
    if model is None or X.schema.layout == Layout.BARE:
        return pd.DataFrame({"influence": []}).rename_axis("variable")
    indices = draw_sample_indices(X.events.sizes, _MAX_OCCLUDED_ROWS, _MAX_OCCLUDED_SAMPLES)
    subsample = X[indices].allow_shared_patients()
    classes = list(getattr(model, "classes_", []))
    target = classes[0] if len(classes) == 2 else None  # both have the same absolute effects
    with warnings.catch_warnings(action="ignore"):  # predicting has already warned about X
        effects = attribute(model, subsample, target=target, max_variables=_MAX_OCCLUDED_VARIABLES)
    effects = effects.drop(columns=OTHER_VARIABLES, errors="ignore")
    # The name of a variable that few patients have could identify them.
    is_common = effects.ne(0).groupby(subsample.groups).any().sum() >= MIN_PATIENTS
    # Occluding a variable that was never missing in training shifts all predictions equally.
    centered = effects - effects.mean()
    influence = centered.loc[:, is_common].abs().mean()
    return influence.nlargest(_REPORTED_VARIABLE_COUNT).to_frame("influence")
