"""Simulated hospital stays with a known cause of the outcome."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils import Bunch

from sklearn_caat._records import TEXT_DTYPE
from sklearn_caat.cohort import Cohort

_MIN_VISITS = 22
_MAX_VISITS = 30
_VISIT_INTERVAL_HOURS = 0.5, 4.0  # the range of a uniform distribution
_EPISODE_HOURS = 9.0  # longer than any interval between visits, so every episode is observed
_DELAY_HOURS = 8, 14  # the range of the time between the two episodes
_ORDER_PROBABILITIES = [0.6, 0.4]  # that the surge comes first, and second
_SURGE_STDS = 6  # the height of the surge, in standard deviations of the heart rate
_MEASUREMENT_NOISE_STD = 0.15
_AUTOCORRELATION_HOURS = 24.0
_LABEL_NOISE = 0.03


class _NumericVariable(NamedTuple):
    mean: float
    std: float
    decimals: int
    observation_probability: float  # at each visit
    loading: float  # the correlation with the latent severity


_NUMERIC_VARIABLES = {
    "heart_rate": _NumericVariable(82.0, 7.0, 0, 1.0, 0.6),
    "systolic_bp": _NumericVariable(120.0, 15.0, 0, 0.8, -0.6),
    "temperature": _NumericVariable(37.1, 0.6, 1, 0.5, 0.8),
    "creatinine": _NumericVariable(1.2, 0.2, 2, 0.15, 0.5),
}
_OBSERVATION_PROBABILITIES = {
    **{name: variable.observation_probability for name, variable in _NUMERIC_VARIABLES.items()},
    "ventilation": 1.0,
    "consciousness": 0.3,
    "note": 0.12,
}
_CONSCIOUSNESS = np.array(["alert", "drowsy", "unresponsive"])
_FINDINGS = [
    "Comfortable and walking on the ward, eating well.",
    "Tired, with a mild cough and little appetite.",
    "Looks unwell, flushed and sweating, with chills overnight.",
]
_PLANS = [
    " Continue the current treatment.",
    " Repeat blood tests in the morning.",
    " Family updated by telephone.",
    " Physiotherapy will review today.",
]

_DESCRIPTION = """Simulated hospital stays of two to three days; times are hours since admission.

Every subject has one surge of heart_rate and one episode of ventilation, each 9 hours long, with
starts 8 to 14 hours apart. Those whose surge follows the ventilation die, apart from 3% of labels
that are flipped. length_of_stay (days) grows with that signed delay and, a little, with age.
No other variable bears on either outcome. The data say nothing about clinical quality.
"""


def make_cohort(
    n_subjects: int = 600, *, random_state: int | np.random.Generator | None = None
) -> Bunch:
    """Simulate irregular records whose label needs two modalities and their order in time.

    Every subject has one surge of ``heart_rate`` (numeric) and one episode in which
    ``ventilation`` (categorical) is ``"ventilator"``. The subject dies if the surge comes second,
    as it does for 40%; 3% of labels are flipped. Summaries that ignore order carry no signal.
    The other variables (``systolic_bp``, ``temperature``, ``creatinine``, ``consciousness``, the
    text ``note``) follow a slow latent state, so they can be forecast, but do not bear on the
    label; nor do the static ``age`` and ``sex``.

    Parameters
    ----------
    n_subjects : int, default=600
    random_state : int, numpy.random.Generator or None, default=None

    Returns
    -------
    sklearn.utils.Bunch
        ``data`` is a `Cohort` with times in hours. ``outcomes`` has ``died`` (0 or 1) and the
        continuous ``length_of_stay``. ``events`` (columns ``subject``, ``hour``, ``variable``,
        ``value``) and ``static`` (indexed by subject) are the tables that ``data`` was built from.

    Examples
    --------
    >>> simulated = make_cohort(50, random_state=0)
    >>> simulated.data
    Cohort(50 samples, 9 variables, modalities: categorical, numeric, static, text)
    >>> simulated.outcomes.columns.tolist()
    ['died', 'length_of_stay']
    """
    if not isinstance(n_subjects, Integral) or n_subjects < 1:
        raise ValueError(f"n_subjects must be an integer of at least 1, not {n_subjects!r}.")
    rng = np.random.default_rng(random_state)
    subjects = pd.Index(np.strings.mod("P%04d", np.arange(1, n_subjects + 1)), name="subject")

    # Arrays are (subjects, visits) or (subjects,). A seed's output depends on the order of draws.
    intervals = rng.uniform(*_VISIT_INTERVAL_HOURS, (n_subjects, _MAX_VISITS))
    hours = (intervals.cumsum(axis=1) - intervals[:, :1]).round(2)
    visit_counts = rng.integers(_MIN_VISITS, _MAX_VISITS + 1, n_subjects)
    last_hour = hours[np.arange(n_subjects), visit_counts - 1]
    # From ventilation to the surge, so positive for those who die.
    delay = rng.uniform(*_DELAY_HOURS, n_subjects)
    delay *= rng.choice([-1, 1], n_subjects, p=_ORDER_PROBABILITIES)
    # Both episodes lie inside the record, so its first and last values do not reveal the label.
    margin = np.minimum(np.abs(delay) + _EPISODE_HOURS + 1, last_hour) / 2
    midpoint = rng.uniform(margin, last_hour - margin)
    surge_mask = _make_episode_mask(hours, midpoint + delay / 2)
    ventilation_mask = _make_episode_mask(hours, midpoint - delay / 2)
    values = _simulate_values(rng, intervals, surge_mask, ventilation_mask)
    events = _sample_events(rng, values, subjects, hours, visit_counts)

    age = rng.integers(30, 90, n_subjects)
    static = pd.DataFrame({"age": age, "sex": rng.choice(["f", "m"], n_subjects)}, index=subjects)
    data = Cohort.from_long(
        events,
        subject="subject",
        time="hour",
        variable="variable",
        value="value",
        static=static,
        time_unit="h",
    )
    died = (delay > 0) ^ (rng.random(n_subjects) < _LABEL_NOISE)
    days = 10 + 0.2 * delay + 0.02 * (age - 60) + rng.normal(0, 0.5, n_subjects)
    outcomes = pd.DataFrame({"died": died.astype(int), "length_of_stay": days}, index=subjects)
    outcomes = data.align(outcomes)
    return Bunch(data=data, outcomes=outcomes, events=events, static=static, DESCR=_DESCRIPTION)


def _make_episode_mask(
    hours: NDArray[np.float64], center: NDArray[np.float64]
) -> NDArray[np.bool_]:
    return np.abs(hours - center[:, None]) <= _EPISODE_HOURS / 2


def _simulate_values(
    rng: np.random.Generator,
    intervals: NDArray[np.float64],
    surge_mask: NDArray[np.bool_],
    ventilation_mask: NDArray[np.bool_],
) -> dict[str, NDArray[np.generic]]:
    """Return each variable's text at every visit, as ``(subjects, visits)``."""
    severity = _sample_ornstein_uhlenbeck(rng, intervals)
    values: dict[str, NDArray[np.generic]] = {}
    for name, variable in _NUMERIC_VARIABLES.items():
        residual = _sample_ornstein_uhlenbeck(rng, intervals)
        z_scores = variable.loading * severity + np.sqrt(1 - variable.loading**2) * residual
        deviation = rng.normal(0, _MEASUREMENT_NOISE_STD, intervals.shape)
        if name == "heart_rate":
            deviation += _SURGE_STDS * surge_mask
        z_scores += deviation
        numbers = (variable.mean + variable.std * z_scores).round(variable.decimals)
        # Formatting each distinct number once is many times faster than formatting them all.
        distinct, inverse_indices = np.unique(numbers, return_inverse=True)
        values[name] = np.strings.mod(f"%.{variable.decimals}f", distinct)[inverse_indices]
    severity_grade = np.digitize(severity, [0.0, 1.0])
    notes = np.array([[finding + plan for plan in _PLANS] for finding in _FINDINGS], dtype=object)
    values["ventilation"] = np.where(ventilation_mask, "ventilator", "room air")
    values["consciousness"] = _CONSCIOUSNESS[severity_grade]
    values["note"] = notes[severity_grade, rng.integers(len(_PLANS), size=intervals.shape)]
    return values


def _sample_events(
    rng: np.random.Generator,
    values: dict[str, NDArray[np.generic]],
    subjects: pd.Index,
    hours: NDArray[np.float64],
    visit_counts: NDArray[np.integer],
) -> pd.DataFrame:
    """Draw which ``values`` are observed, and return those as a long table."""
    stacked = np.stack([array.astype(object) for array in values.values()], axis=-1)
    probabilities = [_OBSERVATION_PROBABILITIES[name] for name in values]
    observed_mask = rng.random(stacked.shape) < probabilities  # (subjects, visits, variables)
    observed_mask[:, 0] = True  # a full assessment on admission, so no variable is ever absent
    observed_mask &= (np.arange(_MAX_VISITS) < visit_counts[:, None])[..., None]
    subject_indices, visit_indices, variable_indices = np.nonzero(observed_mask)
    return pd.DataFrame(
        {
            "subject": subjects[subject_indices],
            "hour": hours[subject_indices, visit_indices],
            "variable": pd.Index(list(values))[variable_indices],
            "value": pd.array(stacked[observed_mask], dtype=TEXT_DTYPE),
        }
    )


def _sample_ornstein_uhlenbeck(
    rng: np.random.Generator, intervals: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Draw a stationary process with unit variance for each subject, at its visits."""
    path = rng.standard_normal(intervals.shape)
    correlations = np.exp(-intervals / _AUTOCORRELATION_HOURS)
    for visit in range(1, intervals.shape[1]):
        correlation = correlations[:, visit]
        innovation = np.sqrt(1 - correlation**2) * path[:, visit]
        path[:, visit] = correlation * path[:, visit - 1] + innovation
    return path
