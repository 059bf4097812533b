"""The geometry of the report's plots, in pixels. The template draws it as inline SVG."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

_LEFT_MARGIN = 58
_TOP_MARGIN = 10
_SIDE_LENGTH = 270
_TICK_INTERVALS = 5  # at most, before the range is extended to whole steps
_ROUNDING_TOLERANCE = 0.999
_MAX_BAR_LENGTH = 300
_MAX_LABEL_LENGTH = 40


class Point(NamedTuple):
    x: float
    y: float


class Tick(NamedTuple):
    label: str
    x: float  # on the horizontal axis
    y: float  # on the vertical axis


class Bar(NamedTuple):
    label: str
    value: float
    length: float


@dataclass
class SquarePlot:
    """A scatter plot with error bars, whose axes both have the ticks ``tick_values``."""

    x_label: str
    y_label: str
    tick_values: list[float]
    has_diagonal: bool = False
    lines: list[list[Point]] = field(default_factory=list)
    markers: list[Point] = field(default_factory=list)

    left = _LEFT_MARGIN
    top = _TOP_MARGIN
    right = _LEFT_MARGIN + _SIDE_LENGTH
    bottom = _TOP_MARGIN + _SIDE_LENGTH

    @classmethod
    def from_range(cls, low: float, high: float, x_label: str, y_label: str) -> Self:
        """Cover the range with ticks at multiples of 1, 2 or 5 times a power of ten."""
        span = (high - low) or 1
        min_step = span / _TICK_INTERVALS
        steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(min_step))
        step = steps[steps >= min_step * _ROUNDING_TOLERANCE][0]
        tick_values = np.arange(np.floor(low / step), np.ceil((low + span) / step) + 1) * step
        return cls(x_label, y_label, tick_values.tolist())

    @property
    def ticks(self) -> list[Tick]:
        return [Tick(f"{value:g}", *self._to_pixels(value, value)) for value in self.tick_values]

    def add_line(self, x: ArrayLike, y: ArrayLike) -> None:
        self.lines.append(list(map(self._to_pixels, np.asarray(x), np.asarray(y))))

    def add_estimates(self, table: pd.DataFrame) -> None:
        """Add a marker and an error bar for each row of x, y, lower limit and upper limit."""
        for x, y, low, high in table.to_numpy(float):
            if np.isfinite([low, high]).all():
                self.add_line([x, x], [low, high])
            self.markers.append(self._to_pixels(x, y))

    def _to_pixels(self, x: float, y: float) -> Point:
        low = self.tick_values[0]
        span = self.tick_values[-1] - low
        x_offset = (x - low) / span * _SIDE_LENGTH
        y_offset = (y - low) / span * _SIDE_LENGTH
        return Point(round(self.left + x_offset, 1), round(self.bottom - y_offset, 1))


def make_calibration_plot(calibration: pd.DataFrame) -> SquarePlot:
    estimates = calibration[["predicted", "observed", "low", "high"]]
    values = estimates.to_numpy(float)
    plot = SquarePlot.from_range(np.nanmin(values), np.nanmax(values), "Mean predicted", "Observed")
    plot.has_diagonal = True
    plot.add_estimates(estimates.dropna(subset="observed"))
    return plot


def make_precision_recall_plot(thresholds: pd.DataFrame) -> SquarePlot:
    estimates = thresholds[["sensitivity", "ppv", "ppv_low", "ppv_high"]].dropna()
    plot = SquarePlot.from_range(0, 1, "Sensitivity (recall)", "PPV (precision)")
    plot.add_line(estimates["sensitivity"], estimates["ppv"])
    plot.add_estimates(estimates)
    return plot


def make_influence_bars(variables: pd.DataFrame) -> list[Bar]:
    influence = variables["influence"]
    bars = []
    for name, value in influence.items():
        label = name if len(name) <= _MAX_LABEL_LENGTH else name[: _MAX_LABEL_LENGTH - 1] + "…"
        bars.append(Bar(label, value, round(_MAX_BAR_LENGTH * value / influence.max(), 1)))
    return bars
