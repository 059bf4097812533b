"""The three types of target: classes, numbers and right-censored survival times."""

import re
from collections.abc import Hashable, Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sklearn_caat._ragged import Floats, Indices, Mask
from sklearn_caat._records import format_names, match_columns, normalize_name

TargetType = Literal["classes", "number", "survival"]
SURVIVAL_COLUMNS = ["event", "duration"]
MAX_NUMERIC_CLASSES = 10  # more distinct numbers than this are a regression target
_QUANTILE_BIN_COUNT = 5
_MIN_STRATUM_SIZE = 5  # a number with rarer values is stratified by quantile
# Pairs of (no outcome, outcome) whose meaning needs no declaration.
_BINARY_CODINGS = [
    ("0", "1"),
    ("-1", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
]
# Words in the name of a flag whose 1 means no event.
_NO_EVENT_WORDS = (
    r"\w*(?:cnsr|censored)\w*|alive|living|surviv(?:ed|es|or)|event ?free|non? ?event|not"
)
# These name either flag, by data set. In scikit-survival's own, "cens" and "censor" are the event.
_AMBIGUOUS_WORDS = r"cens|\w*censor(?:ing)?|surv(?:ival)?(?! event| status)"


def is_survival_target(y: object) -> bool:
    """Return whether ``y`` is a structured array, or has the columns event and duration."""
    if isinstance(y, pd.DataFrame):
        return set(SURVIVAL_COLUMNS) <= set(match_columns(y.columns, SURVIVAL_COLUMNS))
    return isinstance(y, np.ndarray) and y.dtype.names is not None


def infer_target_type(y: ArrayLike) -> TargetType:
    """Infer the type of ``y``. Up to `MAX_NUMERIC_CLASSES` distinct integers are classes."""
    if is_survival_target(y):
        return "survival"
    labels = pd.Series(np.ravel(y)).dropna().infer_objects()
    if labels.dtype.kind not in "iuf":
        return "classes"
    is_continuous = (labels % 1).any() or labels.nunique() > MAX_NUMERIC_CLASSES
    return "number" if is_continuous else "classes"


def find_positive_class[T](classes: Iterable[T], pos_label: T | None = None) -> T | None:
    """Return the one of two ``classes`` that is the outcome, or None if that is not evident.

    Sort order is not used: it would choose "survived" over "died", and 2 (no) over 1 (yes).
    """
    classes = list(classes)
    if pos_label is not None:
        if len(classes) != 2 or pos_label not in classes:
            raise ValueError(
                f"pos_label={pos_label!r} must be one of exactly two classes, but the classes are "
                f"{format_names(classes)}. Name one of two, or omit pos_label."
            )
        return classes[classes.index(pos_label)]
    names = [normalize_name(label) for label in classes]
    for negative_name, positive_name in _BINARY_CODINGS:
        if sorted(names) == sorted([negative_name, positive_name]):
            return classes[names.index(positive_name)]
    return None


def is_true_class(label: Hashable, classes: Iterable[Hashable]) -> bool:
    """Return whether ``label`` is the 1 or true of a flag, and so needs no name in an output."""
    return normalize_name(label) in ("1", "true") and find_positive_class(classes) == label


def may_mean_no_event(column_name: str) -> bool:
    """Return whether a flag's name, such as "censored" or "alive", leaves its 1 in doubt."""
    return _contains_word(column_name, f"{_NO_EVENT_WORDS}|{_AMBIGUOUS_WORDS}")


def _contains_word(column_name: str, pattern: str) -> bool:
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column_name)).lower()
    return re.search(rf"\b(?:{pattern})\b", words) is not None


def parse_survival_target(y: object) -> tuple[Mask, Floats]:
    """Return each sample's event flag and duration. The duration is NaN where either is missing."""
    table = _to_survival_table(y)
    event, duration = (column.astype(object).infer_objects() for _, column in table.items())
    _check_event_column(event)
    durations = _parse_durations(duration, is_labelled=duration.notna() & event.notna())
    return event.isin([1]).to_numpy(), durations


def _to_survival_table(y: Any) -> pd.DataFrame:
    """Return ``y`` as a DataFrame of two columns: the event flag, then the duration."""
    if isinstance(y, pd.DataFrame) and is_survival_target(y):
        return y.set_axis(match_columns(y.columns, SURVIVAL_COLUMNS), axis=1)[SURVIVAL_COLUMNS]
    if is_survival_target(y) and len(y.dtype.names) == 2:
        return pd.DataFrame(y)
    raise ValueError(
        "A time to event requires y to be passed, but the target y is "
        f"{'None' if y is None else 'of another form'}. Give a DataFrame with the columns "
        "'event' and 'duration', or a structured array of those two in that order."
    )


def _check_event_column(event: pd.Series) -> None:
    if _contains_word(str(event.name), _NO_EVENT_WORDS):
        raise ValueError(
            f"The first field of y must flag the event, but by its name {event.name!r} flags the "
            f"subjects without one. Give a field 'event', such as y[{event.name!r}] == 0."
        )
    is_valid = event.isin([0, 1]) | event.isna()
    if not is_valid.all():
        raise ValueError(
            f"{event.name!r} must be 1 for an event and 0 for a censored time, but it holds "
            f"{format_names(event[~is_valid].unique(), 3)}. Pick the event, as in status == 2."
        )


def _parse_durations(duration: pd.Series, is_labelled: pd.Series) -> Floats:
    """Convert ``duration`` to non-negative floats, with NaN outside ``is_labelled``."""
    type_message = (
        f"{duration.name!r} must hold numbers, in one unit from the prediction time. For "
        "dates, use (end - start).dt.days."
    )
    if duration.dtype.kind in "mMb":
        raise ValueError(type_message)
    try:
        durations = duration.where(is_labelled, np.nan).to_numpy(dtype=float)
    except (TypeError, ValueError):
        raise ValueError(type_message) from None
    invalid_count = np.count_nonzero((durations < 0) | np.isinf(durations))
    if invalid_count:
        raise ValueError(
            f"{duration.name!r} is negative or infinite in {invalid_count} row(s). Measure it from "
            "the prediction time, and leave out subjects whose event came before that."
        )
    return durations


def compute_strata(y: ArrayLike) -> Indices:
    """Return a stratum code per sample: its class, or a quantile bin of its number or duration."""
    target_type = infer_target_type(y)
    if target_type == "survival":
        event, duration = parse_survival_target(y)
        return compute_quantile_bins(duration, event)
    labels = np.ravel(y)
    if target_type == "classes" or pd.Series(labels).value_counts().min() >= _MIN_STRATUM_SIZE:
        return pd.factorize(labels, sort=True, use_na_sentinel=False)[0]
    return compute_quantile_bins(labels)


def compute_quantile_bins(values: np.ndarray, event: Mask | bool = False) -> Indices:
    """Return each value's quantile bin from 1, or 0 for NaN. Events get a separate set of bins."""
    bins = np.ceil(pd.Series(values).rank(pct=True) * _QUANTILE_BIN_COUNT)
    bins += np.where(event, _QUANTILE_BIN_COUNT, 0)
    return bins.fillna(0).to_numpy(dtype=int)
