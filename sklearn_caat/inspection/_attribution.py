"""`attribute`: occlusion effects of variables, modalities or periods on each prediction."""

from collections.abc import Hashable, Mapping

import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from sklearn_caat._records import format_names
from sklearn_caat._validation import check_arguments, require_integer
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import to_cohort
from sklearn_caat.inspection._feature_groups import (
    NamedGroups,
    VariableCatalog,
    group_by_period,
    select_influential_variables,
)
from sklearn_caat.inspection._model_output import ExplainedOutput
from sklearn_caat.inspection._occlusion import (
    OcclusionInput,
    compute_occlusion_effects,
    compute_period_edges,
)

_COLUMN_AXIS_NAMES = {"variable": "variable", "modality": "modality", "time": "period"}


def attribute(
    estimator: BaseEstimator,
    X: Cohort | ArrayLike,
    by: str | NamedGroups = "variable",
    *,
    background: Cohort | ArrayLike | None = None,
    target: Hashable = None,
    n_periods: int = 6,
    max_variables: int = 100,
) -> pd.DataFrame:
    """Measure by occlusion how much each variable, modality or period changed each prediction.

    An effect is the prediction minus the prediction with that group of values removed, so a
    positive one means that the group raised the output. Effects describe the model, are not causal,
    and need not add up to the prediction.

    Parameters
    ----------
    estimator : fitted pipeline, search or estimator that predicts from ``X``
        Its ``predict_proba`` is used, or else ``decision_function``, or else ``predict``. If
        that returns labels, such as clusters, an effect is 1 where occlusion changes the label.
    X : Cohort, or any other input of the estimators
    by : {"variable", "modality", "time"} or dict, default="variable"
        A dict maps a name to variables that are occluded together.
    background : Cohort, optional
        Reference samples, such as a few hundred training ones. Their mean effect is subtracted from
        each group's. Use it if some variables were never missing in training: occluding one of
        those shifts all predictions equally, which says nothing about a subject.
    target : class label, optional
        The class to explain. Of two, by default the model's ``pos_label`` or a conventional
        positive class, such as 1, true or yes; otherwise it is required. Of more, by default each
        sample's predicted class.
    n_periods : int, default=6
        With ``by="time"``, each record is divided into this many equal periods, numbered from 1.
        Static covariates are in none of them.
    max_variables : int, default=100
        Each variable costs one prediction. Past this many, up to 64 more screen for the most
        influential ones, however rare, and the rest are occluded as ``"(other variables)"``.

    Returns
    -------
    DataFrame
        Indexed as ``X.index``, with a column per group. A sample that lacks a group has 0.
        ``attrs["target"]`` is the explained class, if all samples share one.

    Examples
    --------
    >>> from sklearn_caat.datasets import make_cohort
    >>> from sklearn_caat.evaluation import make_boosting
    >>> simulated = make_cohort(100, random_state=0)
    >>> X = simulated.data.allow_separation("age")
    >>> model = make_boosting(0).fit(X, simulated.static["age"] > 60)
    >>> attribute(model, X, by="modality").abs().mean().idxmax()
    'static'
    """
    check_arguments(require_integer(1), n_periods=n_periods, max_variables=max_variables)
    if not isinstance(by, Mapping) and not (isinstance(by, str) and by in _COLUMN_AXIS_NAMES):
        raise ValueError("by must be 'variable', 'modality', 'time', or a dict of variable groups.")
    output = ExplainedOutput(estimator, to_cohort(X)[0], target)
    if output.is_binary_classifier and not output.has_common_target:
        raise ValueError(
            f"The positive class among {format_names(output.classes)} is ambiguous, and it sets "
            "the sign of every effect. Name it with target=."
        )
    if background is not None and not output.has_common_target:
        raise ValueError(
            "A background needs one target for all samples, but each is explained for its "
            "predicted class or cluster. Name a class with target=, or leave out background=."
        )
    effects = _compute_effect_table(estimator, output, by, n_periods, max_variables)
    if background is not None:
        background_output = ExplainedOutput(estimator, to_cohort(background)[0], target)
        # Occlude the same variables, even if others are more influential in the background.
        background_effects = _compute_effect_table(
            estimator, background_output, by, n_periods, max_variables, effects.columns
        )
        effects -= background_effects.mean().reindex(effects.columns).fillna(0)
    effects = effects.fillna(0)
    effects.attrs["target"] = output.target
    return effects


def _compute_effect_table(
    model: BaseEstimator,
    output: ExplainedOutput,
    by: str | NamedGroups,
    period_count: int,
    max_variables: int,
    variable_names: pd.Index | None = None,
) -> pd.DataFrame:
    """Occlude each group in turn. A sample that lacks a group has NaN.

    With ``by="variable"``, ``variable_names`` replaces the selection of ``max_variables``.
    """
    X = output.X
    occlusion_input = OcclusionInput.from_model(model, X.allow_shared_patients())
    if isinstance(by, Mapping):
        groups = VariableCatalog(X).group_by_mapping(occlusion_input.X, by)
    elif by == "time":
        occlusion_input = occlusion_input.materialize_rows()  # periods differ between samples
        groups = group_by_period(occlusion_input.X, compute_period_edges(X, period_count))
    elif by == "modality":
        groups = VariableCatalog(X).group_by_modality(occlusion_input.X)
    else:
        catalog = VariableCatalog(X)
        if variable_names is None:
            variable_names = select_influential_variables(
                output, occlusion_input, catalog, max_variables
            )
        groups = catalog.group_by_variable(occlusion_input.X, variable_names)
    effects = compute_occlusion_effects(output, occlusion_input, groups)
    axis_name = "group" if isinstance(by, Mapping) else _COLUMN_AXIS_NAMES[by]
    return pd.DataFrame(effects, index=X.index, columns=pd.Index(groups.labels, name=axis_name))
