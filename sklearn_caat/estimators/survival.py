"""`CAATSurvival`, for censored times to an event."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags
from torch import Tensor

from sklearn_caat._metrics import compute_concordance, make_cox_labels, score_concordance
from sklearn_caat._networks import MAX_LOG_HAZARD_RATIO, CoxLoss, GroupedTimeLoss
from sklearn_caat._targets import compute_quantile_bins, parse_survival_target
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._input import to_cohort
from sklearn_caat.estimators._labels import warn_if_few_events
from sklearn_caat.estimators._persistence import register_estimator
from sklearn_caat.estimators._stacking import BaseStackingPredictor, Targets


@register_estimator
class CAATSurvival(BaseStackingPredictor):
    """Predict the time to an event with a stacked ensemble, as in `CAATClassifier`.

    The base learners are those of `CAATClassifier`, with Cox's loss, so hazards are taken to be
    proportional and censoring to be unrelated to the outcome. ``y`` is a DataFrame of ``event``
    (1, or 0 if censored) and ``duration`` (a number, from the prediction time), or
    scikit-survival's structured array.

    Parameters
    ----------
    embedder, n_copies, max_epochs, learning_rate, device, verbose, random_state
        As for `CAATClassifier`.

    Attributes
    ----------
    members_ : DataFrame
        Each base learner's ``concordance`` out of fold, and its ``weight``.
    times_ : numpy.ndarray
        The distinct training durations, at which survival curves can step down.
    embedder_ : CAATEmbedder

    Examples
    --------
    >>> from sklearn_caat import CAATEmbedder, datasets
    >>> icu = datasets.make_cohort(40, random_state=0)
    >>> y = icu.outcomes.rename(columns={"died": "event", "length_of_stay": "duration"})
    >>> model = CAATSurvival(CAATEmbedder(max_epochs=1), max_epochs=1, random_state=0)
    >>> model.fit(icu.data, y).predict_survival(icu.data, [2, 4]).shape
    (40, 2)
    """

    _score_name = "concordance"

    def _encode_targets(
        self, y: ArrayLike, sample_mask: NDArray[np.bool_], groups: NDArray
    ) -> Targets:
        event, duration = parse_survival_target(y)
        sample_indices = np.flatnonzero(~np.isnan(duration) & sample_mask)
        event = event[sample_indices]
        duration = duration[sample_indices]
        if not event.any():
            raise ValueError(
                "y holds no event: every time is censored or missing. Include patients with one."
            )
        self.times_ = np.unique(duration)
        warn_if_few_events(len(pd.unique(groups[sample_indices][event])), "an event")
        labels = torch.from_numpy(make_cox_labels(event, duration).astype(np.float32))
        strata = compute_quantile_bins(duration, event)
        return Targets(sample_indices, strata, CoxLoss(labels), GroupedTimeLoss(labels))

    def _score_outputs(self, outputs: NDArray, labels: NDArray, sample_weight: NDArray) -> float:
        event = labels[:, 0] > 0
        duration_ranks = labels[:, 1]
        with np.errstate(invalid="ignore"):
            return compute_concordance(event, duration_ranks, outputs[:, 0], sample_weight[None])[0]

    def _fit_link(self, outputs: Tensor, targets: Targets, sample_weight: Tensor) -> None:
        """Fit the baseline hazard. Out-of-fold outputs are as uncertain as new patients' are."""
        loss = GroupedTimeLoss(targets.loss.labels)
        jumps = loss.fit_hazard_jumps(outputs[None].double(), sample_weight[None].double())
        self.hazard_ = jumps[0].cumsum(dim=0).numpy()

    def predict(self, X: Cohort | ArrayLike) -> NDArray[np.float32]:
        """Return each sample's log hazard ratio, which is higher for an earlier event."""
        return self._compute_outputs(X)[:, 0].clip(-MAX_LOG_HAZARD_RATIO, MAX_LOG_HAZARD_RATIO)

    def predict_survival(self, X: Cohort | ArrayLike, times: ArrayLike) -> pd.DataFrame:
        """Return each sample's survival probability at each of ``times``, a column for each.

        Times are in the unit of ``duration``, and at most the longest duration in training.
        """
        hazard_ratios = np.exp(self.predict(X), dtype=float)
        times = np.ravel(times)
        max_time = self.times_[-1]
        if times.dtype.kind not in "iuf" or not ((times >= 0) & (times <= max_time)).all():
            raise ValueError(
                f"times must be numbers from 0 to {max_time:g}, the longest follow-up in training. "
                "The baseline hazard is unknown at later times."
            )
        baseline_hazard = np.append(0, self.hazard_)[self.times_.searchsorted(times, "right")]
        survival = np.exp(-hazard_ratios[:, None] * baseline_hazard)
        return pd.DataFrame(survival, to_cohort(X)[0].index, pd.Index(times, name="time"))

    def score(
        self, X: Cohort | ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return Harrell's concordance: 0.5 for random ranks, and 1 if every pair is in order."""
        to_cohort(X)[0].check_label_order(y)
        return score_concordance(y, self.predict(X), sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
