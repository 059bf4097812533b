"""Displays of training, of embeddings and of `compare`'s table."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_caat._records import format_names
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators import get_first_embedder, to_cohort
from sklearn_caat.estimators.aggregator import SequenceAggregator
from sklearn_caat.inspection._plotting import BLUE, DARK_GRAY, ORANGE, format_label, prepare_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CLASS_COLORS = [
    *(BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#000000", "#882255", "#999933", "#6a3d9a"),
]
_MAX_CLASSES = len(_CLASS_COLORS)
_MISSING_LABEL_COLOR = "0.75"
# Marker areas, in points squared.
_TOTAL_MARKER_AREA = 8000
_MARKER_AREA_RANGE = 4, 24
_LEGEND_MARKER_AREA = 30
_LOSS_CURVES = [("train_loss", "Training", BLUE), ("validation_loss", "Validation", ORANGE)]
_METRIC_NAMES = {
    "auroc": "AUROC",
    "r2": "R²",
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "concordance": "Concordance (Harrell's C)",
    "macro_f1": "Macro F1",
    "brier": "Brier score (lower is better)",
}


@dataclass(eq=False, repr=False)
class TrainingDisplay:
    """Training and validation loss by epoch.

    Parameters
    ----------
    history : DataFrame
        With the columns ``epoch``, ``train_loss`` and ``validation_loss``.

    Attributes
    ----------
    ax_, figure_ : matplotlib Axes and Figure

    Examples
    --------
    >>> from sklearn_caat import CAATEmbedder, datasets
    >>> embedder = CAATEmbedder(max_epochs=2).fit(datasets.make_cohort(40).data)
    >>> TrainingDisplay.from_estimator(embedder).ax_.get_xlabel()
    'Epoch'
    """

    history: pd.DataFrame

    @classmethod
    def from_estimator(cls, estimator: BaseEstimator, *, ax: "Axes | None" = None) -> Self:
        """Plot the ``history_`` of a fitted network, or of the last one in a pipeline."""
        history = _find_last_history(estimator)
        if history is None or not len(history):
            raise ValueError(
                "There are no losses to plot. Fit an embedder or a head, with max_epochs above 0."
            )
        return cls(history).plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Draw on ``ax``, or on a new figure."""
        ax = prepare_axes(ax, (5, 3.5))
        for column, label, color in _LOSS_CURVES:
            if self.history[column].notna().any():
                ax.plot(self.history["epoch"], self.history[column], ".-", c=color, label=label)
        ax.set(xlabel="Epoch", ylabel="Loss")
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.legend(frameon=False)
        self.ax_ = ax
        self.figure_ = ax.figure
        return self


@dataclass(eq=False, repr=False)
class EmbeddingDisplay:
    """A point per sample on a two-dimensional projection of the embeddings.

    Parameters
    ----------
    points : array of shape (samples, 2)
    labels : array or Series, optional
        What to colour by: classes, or numbers. Missing labels are grey. Classes other than 0 to 9
        are coloured in sorted order, or in the order of a categorical's categories.

    Attributes
    ----------
    ax_, figure_ : matplotlib Axes and Figure

    Examples
    --------
    >>> from sklearn_caat import CAATEmbedder, datasets
    >>> simulated = datasets.make_cohort(40)
    >>> embedder = CAATEmbedder(max_epochs=1).fit(simulated.data)
    >>> y = simulated.outcomes["died"]
    >>> EmbeddingDisplay.from_estimator(embedder, simulated.data, y).points.shape
    (40, 2)
    """

    points: NDArray
    labels: ArrayLike | None = None

    @classmethod
    def from_estimator(
        cls,
        embedder: BaseEstimator,
        X: Cohort | ArrayLike,
        y: ArrayLike | None = None,
        *,
        reducer: BaseEstimator | None = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Embed ``X``, pool each sample's steps, and reduce them with PCA or ``reducer``.

        ``embedder`` is a fitted transformer. ``y`` only colours the points. ``reducer`` is any
        transformer to two columns, such as ``TSNE()``; unless frozen, it is cloned and fitted.
        """
        if not hasattr(embedder, "transform"):
            raise TypeError("Pass a fitted embedder, or a pipeline without its head: model[:-1].")
        if y is not None:
            to_cohort(X)[0].check_label_order(y)
        embedded = embedder.transform(X)
        if len(embedded.shape) == 3:
            embedded = SequenceAggregator().fit_transform(embedded)
        if reducer is None:
            reducer = make_pipeline(StandardScaler(), PCA(2, random_state=0))
        if isinstance(reducer, FrozenEstimator):
            points = reducer.transform(embedded)
        else:
            points = clone(reducer).fit_transform(embedded)
        return cls(np.asarray(points), y).plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Draw on ``ax``, or on a new figure."""
        labels = pd.Series([None] * len(self.points) if self.labels is None else self.labels)
        title = None if labels.name is None else format_label(labels.name)
        is_labeled = labels.notna().to_numpy()
        classes = labels.astype(object).value_counts().index
        is_continuous = len(classes) > _MAX_CLASSES
        if is_continuous and labels.dtype.kind not in "iuf":
            raise ValueError(
                f"y has {len(classes)} classes, but at most {_MAX_CLASSES} have distinct colours."
            )
        ax = prepare_axes(ax, (5, 4.5))
        marker_area = np.clip(_TOTAL_MARKER_AREA / len(labels), *_MARKER_AREA_RANGE)
        scatter = partial(ax.scatter, s=marker_area, linewidths=0)
        x, y = self.points[:, :2].T
        scatter(
            x[~is_labeled], y[~is_labeled], c=_MISSING_LABEL_COLOR if is_labeled.any() else BLUE
        )
        if is_continuous:
            markers = scatter(x[is_labeled], y[is_labeled], c=labels[is_labeled].astype(float))
            ax.figure.colorbar(markers, ax=ax, label=title)
        elif len(classes):
            colors = _assign_class_colors(labels)
            handles = {}
            for label in classes:  # the most frequent first, so that it does not cover the others
                class_mask = labels.isin([label]).to_numpy()
                handles[label] = scatter(x[class_mask], y[class_mask], c=colors[label], alpha=0.7)
            legend_labels = [label for label in colors if label in handles]
            ax.legend(
                [handles[label] for label in legend_labels],
                [format_label(label) for label in legend_labels],
                title=title,
                markerscale=np.sqrt(_LEGEND_MARKER_AREA / marker_area),
            )
        ax.set(xlabel="Component 1", ylabel="Component 2", xticks=[], yticks=[])
        self.ax_ = ax
        self.figure_ = ax.figure
        return self


@dataclass(eq=False, repr=False)
class ComparisonDisplay:
    """One metric of `compare`'s table: each system's mean, with one standard error each way.

    Parameters
    ----------
    results : DataFrame
        A row per system.
    metric : str, optional
        By default the first: AUROC, R² or concordance.

    Attributes
    ----------
    ax_, figure_ : matplotlib Axes and Figure

    Examples
    --------
    >>> results = pd.DataFrame({"auroc": [0.87, 0.85], "auroc_se": 0.01}, index=["a", "b"])
    >>> ComparisonDisplay.from_results(results).ax_.get_xlabel()
    'AUROC ± standard error'
    """

    results: pd.DataFrame
    metric: str | None = None

    @classmethod
    def from_results(
        cls, results: pd.DataFrame, metric: str | None = None, *, ax: "Axes | None" = None
    ) -> Self:
        """Plot the table that `compare` returned."""
        return cls(results, metric).plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Draw on ``ax``, or on a new figure."""
        metrics = [name for name in self.results if f"{name}_se" in self.results]
        metric = self.metric or next(iter(metrics), "auroc")
        if metric not in metrics:
            raise ValueError(f"metric={metric!r} is not in the table: {format_names(metrics)}.")
        mean = self.results[metric]
        standard_error = self.results[f"{metric}_se"].fillna(0)
        rows = np.arange(len(mean))
        ax = prepare_axes(ax, (6.5, 1.2 + 0.4 * len(mean)))
        ax.errorbar(mean, rows, xerr=standard_error, fmt="o", color=BLUE, capsize=3)
        for row, value, bar_end in zip(rows, mean, mean + standard_error, strict=True):
            ax.annotate(
                f"{value:.3f}",
                (bar_end, row),
                xytext=(6, 0),
                textcoords="offset points",
                va="center",
                color=DARK_GRAY,
            )
        name = _METRIC_NAMES.get(metric, metric.replace("_", " ").capitalize())
        if "outcome" in self.results:
            outcomes = ", ".join(map(str, self.results["outcome"].dropna().unique()))
            ax.set_title(f"Outcome: {format_label(outcomes)}")
        ax.set_yticks(rows, [format_label(system, 60) for system in mean.index])
        ax.set(
            xlabel=f"{format_label(name)} ± standard error",
            ylim=(len(mean) - 0.5, -0.5),
            xmargin=0.2,
        )
        ax.grid(axis="x", alpha=0.3)
        self.ax_ = ax
        self.figure_ = ax.figure
        return self


def _find_last_history(model: BaseEstimator) -> pd.DataFrame | None:
    """Return the ``history_`` of the last step of ``model`` that has one."""
    model = getattr(model, "best_estimator_", model)
    if not hasattr(model, "steps"):
        return getattr(get_first_embedder(model), "history_", None)
    histories = (_find_last_history(step) for _, step in reversed(model.steps))
    return next((history for history in histories if history is not None), None)


def _assign_class_colors(labels: pd.Series) -> dict[Hashable, str]:
    """Assign colours by label, not by frequency, so that they are the same for other samples."""
    classes = pd.Categorical(labels).categories
    if len(classes) > _MAX_CLASSES:
        classes = classes[classes.isin(labels)]
    if all(label in range(_MAX_CLASSES) for label in classes):
        return {label: _CLASS_COLORS[int(label)] for label in classes}
    return dict(zip(classes, _CLASS_COLORS, strict=False))
