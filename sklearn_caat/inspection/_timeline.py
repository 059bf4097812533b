"""One subject's record over time, with the occlusion effects on its prediction."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from sklearn_caat._features import factorize_categories, is_wide_block
from sklearn_caat._io import infer_nullable_variables
from sklearn_caat._ragged import find_run_starts
from sklearn_caat._records import STATIC_TIME, disambiguate_names, normalize_name
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import to_cohort
from sklearn_caat.inspection._attribution import attribute
from sklearn_caat.inspection._feature_groups import OTHER_VARIABLES
from sklearn_caat.inspection._model_output import ExplainedOutput
from sklearn_caat.inspection._occlusion import compute_period_edges
from sklearn_caat.inspection._plotting import BLUE, DARK_GRAY, ORANGE, format_label, prepare_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHARACTER_WIDTH = 0.01  # approximate, as a fraction of the record's duration
_MAX_VARIABLE_LABEL_LENGTH = 24
_MAX_CLASS_LABEL_LENGTH = 16
_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86400
_SECONDS_PER_YEAR = 365.25 * _SECONDS_PER_DAY


@dataclass(eq=False, repr=False)
class TimelineDisplay:
    """A subject's most influential variables over time, with bars for their occlusion effects.

    Numbers are drawn over their range and labelled from first to last. Categories are named
    where they change, and notes and codes are ticks. Neither a note's text nor the id appears.

    Parameters
    ----------
    events : DataFrame
        Columns ``variable``, ``time`` (NaN if static), ``number`` and ``category``.
    by_variable : Series
        The occlusion effect of each variable to draw, from top to bottom.
    by_period : Series
        The occlusion effect of each period.
    edges : array
        The times at which the periods start and end.
    time_label : str, default="Time"
    prediction : str, default=""
        The model's prediction, as text.

    Attributes
    ----------
    ax_, variables_ax_, periods_ax_, figure_ : matplotlib Axes and Figure

    Examples
    --------
    >>> from sklearn_caat import datasets, evaluation
    >>> simulated = datasets.make_cohort(100, random_state=0)
    >>> model = evaluation.make_boosting(0).fit(simulated.data, simulated.outcomes["died"])
    >>> TimelineDisplay.from_estimator(model, simulated.data[[0]]).by_period.index.tolist()
    [1, 2, 3, 4, 5, 6]
    """

    events: pd.DataFrame
    by_variable: pd.Series
    by_period: pd.Series
    edges: NDArray[np.float64]
    time_label: str = "Time"
    prediction: str = ""

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: Cohort | ArrayLike,
        *,
        n_variables: int = 8,
        ax: "Axes | None" = None,
        **options: Any,
    ) -> Self:
        """Explain the one sample in ``X``, such as ``X[[0]]``. ``options`` go to `attribute`."""
        cohort, _ = to_cohort(X)
        if len(cohort) != 1:
            raise ValueError(
                f"X has {len(cohort)} samples. Select one: X[X.subjects == id] or X[[0]]."
            )
        output = ExplainedOutput(estimator, cohort, options.get("target"))
        cohort = output.X  # truncated to the model's window
        if output.is_binary_classifier:
            # Without a positive class this is the predicted one, which the plot names.
            options["target"] = output.classes[output.column_indices[0]]
        by_variable = attribute(estimator, cohort, "variable", **options).iloc[0]
        by_period = attribute(estimator, cohort, "time", **options).iloc[0]
        events = _tabulate_events(cohort)
        by_variable = by_variable[by_variable.index.isin([*events["variable"], OTHER_VARIABLES])]
        by_variable = by_variable.sort_values(key=abs, ascending=False, kind="stable")[:n_variables]

        [edges] = compute_period_edges(cohort, len(by_period))
        if not np.isfinite(edges[0]):  # the record has no timed event
            edges = np.zeros_like(edges)
        unit_length, unit_name = _select_time_unit(edges[-1] - edges[0], cohort.clock.in_seconds)
        events["time"] = (events["time"] - edges[0]) / unit_length
        display = cls(
            events,
            by_variable,
            by_period,
            edges=(edges - edges[0]) / unit_length,
            time_label=f"{unit_name} since the first event",
            prediction=_format_prediction(output),
        )
        return display.plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Draw within ``ax``, or on a new figure."""
        row_count = max(len(self.by_variable), 1)
        frame = prepare_axes(ax, (10, 2.2 + 0.45 * row_count))
        frame.set_axis_off()
        self.figure_ = frame.figure
        self.ax_ = prepare_axes(frame.inset_axes((0, 0, 0.76, 0.78)))
        self.variables_ax_ = prepare_axes(frame.inset_axes((0.8, 0, 0.2, 0.78), sharey=self.ax_))
        self.periods_ax_ = prepare_axes(frame.inset_axes((0, 0.82, 0.76, 0.18), sharex=self.ax_))
        frame.annotate(
            self.prediction,
            xy=(0.9, 0.91),
            xycoords="axes fraction",
            ha="center",
            va="center",
            fontweight="bold",
        )
        duration = self.edges[-1] or 1.0
        self._draw_events(self.ax_, row_count, duration)
        self._draw_variable_effects(self.variables_ax_)
        self._draw_period_effects(self.periods_ax_, duration)
        return self

    def _draw_events(self, ax: "Axes", row_count: int, duration: float) -> None:
        names = self.by_variable.index
        for row, name in enumerate(names):
            _draw_variable(ax, row, self.events[self.events["variable"] == name], duration)
        labels = [format_label(name, _MAX_VARIABLE_LABEL_LENGTH) for name in names]
        ax.set_yticks(range(len(names)), labels)
        ax.set(
            xlabel=self.time_label,
            xlim=(-0.02 * duration, 1.2 * duration),
            ylim=(row_count - 0.5, -0.5),
        )

    def _draw_variable_effects(self, ax: "Axes") -> None:
        effects = self.by_variable
        ax.barh(range(len(effects)), effects, height=0.6, color=_get_sign_colors(effects))
        ax.axvline(0, color=DARK_GRAY, linewidth=0.8)
        ax.set_xlabel("Occlusion effect")
        ax.tick_params(left=False, labelleft=False)
        ax.locator_params(axis="x", nbins=3)
        ax.spines["left"].set_visible(False)

    def _draw_period_effects(self, ax: "Axes", duration: float) -> None:
        midpoints = (self.edges[1:] + self.edges[:-1]) / 2
        bar_width = 0.95 * duration / len(self.by_period)
        ax.bar(midpoints, self.by_period, bar_width, color=_get_sign_colors(self.by_period))
        ax.axhline(0, color=DARK_GRAY, linewidth=0.8)
        ax.set_ylabel("Occlusion effect\nof each period", rotation=0, ha="right", va="center")
        ax.tick_params(bottom=False, labelbottom=False)
        ax.spines["bottom"].set_visible(False)


def _format_prediction(output: ExplainedOutput) -> str:
    value = output.values[0]
    if not output.classes:
        return f"Prediction\n{value:.4g}"
    label = output.classes[output.column_indices[0]]
    label_text = format_label(label, _MAX_CLASS_LABEL_LENGTH)
    if output.method_name == "decision_function":
        return f"Decision value for {label_text}\n{value:.3g}"
    if output.method_name == "predict":
        return f"Predicted label\n{'' if value else 'not '}{label_text}"
    # Only 1 or True is known to mean the event: the second of two strings may be "survived".
    if output.has_common_target and output.classes == [0, 1] and label == 1:
        return f"Predicted risk\n{value:.1%}"
    return f"Probability of {label_text}\n{value:.1%}"


def _get_sign_colors(effects: pd.Series) -> list[str]:
    return [ORANGE if effect > 0 else BLUE for effect in effects]


def _select_time_unit(duration: float, is_in_seconds: bool) -> tuple[float, str]:
    """Return the length and name of a unit that suits a record of this ``duration``."""
    if not is_in_seconds:
        return 1.0, "Time"
    if duration > 3 * _SECONDS_PER_YEAR:
        return _SECONDS_PER_YEAR, "Years"
    if duration > 6 * _SECONDS_PER_DAY:
        return _SECONDS_PER_DAY, "Days"
    return _SECONDS_PER_HOUR, "Hours"


def _tabulate_events(X: Cohort) -> pd.DataFrame:
    """Tabulate one sample's values. Notes and codes have neither a number nor a category."""
    events = X.events
    row_indices = events.get_row_indices()
    is_nullable = infer_nullable_variables(events, X.variables, X.schema)
    is_observed = ~events.find_missing_rows(row_indices, is_nullable)
    variable_indices = events.variable[row_indices][is_observed]
    values = events.value[row_indices][is_observed]
    string_indices = events.token[row_indices][is_observed]
    times = events.time[row_indices][is_observed]
    kinds = X.variables.kind[variable_indices]
    category_indices, spellings = factorize_categories(values, string_indices, X.strings)
    categories = np.array([normalize_name(spelling) for spelling in spellings], dtype=object)
    is_blank = np.isnan(values) & (string_indices < 0)
    is_category = (kinds == "categorical") & ~is_blank
    columns = {
        "variable": disambiguate_names(X.variables.name, X.variables.modality)[variable_indices],
        "time": np.where(times > STATIC_TIME, times, np.nan),
        "number": np.where(kinds == "numeric", values, np.nan),
        "category": np.where(is_category, categories[category_indices], np.nan),
    }
    tables = [pd.DataFrame(columns)]
    for modality, block in X.blocks.items():
        block_rows = block.get_row_indices()
        if is_wide_block(block):
            tables.append(pd.DataFrame({"variable": modality, "time": block.time[block_rows]}))
        else:
            steps = pd.DataFrame(block.values[block_rows], block.time[block_rows], block.names)
            observed = steps.stack().dropna().rename_axis(["time", "variable"])
            tables.append(observed.reset_index(name="number"))
    return pd.concat(tables, ignore_index=True)


def _draw_variable(ax: "Axes", row: int, events: pd.DataFrame, duration: float) -> None:
    """Draw one variable's ``events`` at the vertical position ``row``."""
    draw_text = partial(ax.text, fontsize="x-small", color=DARK_GRAY, va="center")
    ax.axhspan(row - 0.5, row + 0.5, color="0.96" if row % 2 else "white", zorder=0)
    events = events.sort_values("time", kind="stable")
    times = events["time"]
    numbers = events["number"]
    categories = events["category"]
    if len(events) and times.isna().all():
        static_values = [*categories.dropna(), *map("{:.4g}".format, numbers.dropna())]
        draw_text(0, row, format_label(", ".join(static_values) or "recorded") + " (static)")
    elif numbers.notna().any():
        minimum = numbers.min()
        maximum = numbers.max()
        heights = (numbers - (minimum + maximum) / 2) / ((maximum - minimum) or 1)
        ax.plot(times, row - 0.7 * heights, ".-", color=DARK_GRAY, linewidth=0.8, markersize=4)
        first, last = numbers.dropna().iloc[[0, -1]]
        label = f"{first:.4g} to {last:.4g}" if maximum > minimum else f"{first:.4g}"
        if {first, last} != {minimum, maximum}:
            label += f"\nmin {minimum:.4g}, max {maximum:.4g}"
        draw_text(1.015 * duration, row, label)
    else:
        ax.plot(times, np.full(len(times), row + 0.15), "|", color=DARK_GRAY, markersize=5)
        changes = events[find_run_starts(pd.factorize(categories)[0]) & categories.notna()]
        ax.plot(changes["time"], np.full(len(changes), row + 0.15), "o", c=DARK_GRAY, markersize=4)
        previous_label_end = -np.inf  # a label that would overlap the previous one is skipped
        for time, category in zip(changes["time"], changes["category"], strict=True):
            if time >= previous_label_end:
                label = format_label(category, _MAX_CLASS_LABEL_LENGTH)
                draw_text(time, row - 0.2, label)
                previous_label_end = time + _CHARACTER_WIDTH * duration * (len(label) + 1)
