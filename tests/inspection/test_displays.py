"""The displays draw their data."""

import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from sklearn_caat import (
    CAATEmbedder,
    LSTMClassifier,
    LSTMRegressor,
    TARNNClassifier,
)
from sklearn_caat.baselines import BEHRTClassifier, LSTMAutoencoder
from sklearn_caat.evaluation import make_probe
from sklearn_caat.inspection import (
    ComparisonDisplay,
    EmbeddingDisplay,
    TimelineDisplay,
    TrainingDisplay,
    attribute,
)
from tests.support.inspection import (
    make_hourly_cohort,
    make_summary_pipeline,
    make_untrained_embedder,
)


@pytest.fixture
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


def test_displays_draw_their_data(pyplot, simulated, model):
    X = simulated.data[500:]
    y = simulated.outcomes["died"][500:]
    curve = TrainingDisplay.from_estimator(model).ax_.lines[0]
    np.testing.assert_array_equal(curve.get_ydata(), model[0].history_["train_loss"])
    collections = EmbeddingDisplay.from_estimator(model[0], X, y).ax_.collections
    assert [len(group.get_offsets()) for group in collections] == [0, *y.value_counts()]
    days = simulated.outcomes["length_of_stay"][500:]
    assert len(EmbeddingDisplay.from_estimator(model[:-1], X, days).figure_.axes) == 2
    timeline = TimelineDisplay.from_estimator(model, X[[0]], n_variables=9)
    bars = [bar.get_width() for bar in timeline.variables_ax_.patches]
    np.testing.assert_allclose(sorted(bars), sorted(attribute(model, X[[0]]).iloc[0]))
    annotations = " ".join(text.get_text() for text in timeline.ax_.texts)
    assert "ventilator" in annotations
    assert not any(start in annotations.lower() for start in ("comfortable", "tired", "looks"))
    with pytest.raises(ValueError, match="Select one"):
        TimelineDisplay.from_estimator(model, X)
    with pytest.raises(ValueError, match=r"X\.align"):
        EmbeddingDisplay.from_estimator(model[0], X, y[::-1])
    TimelineDisplay.from_estimator(model, X[[0]].until(-1)).figure_.canvas.draw()


@pytest.mark.parametrize(
    "network",
    [LSTMClassifier, LSTMRegressor, TARNNClassifier, LSTMAutoencoder, BEHRTClassifier],
)
def test_every_network_has_a_training_curve(pyplot, simulated, network):
    X = simulated.data[:60]
    y = simulated.outcomes["died"][:60]
    options = {"pretrain_epochs": 1} if network is BEHRTClassifier else {}
    fitted = network(max_epochs=2, random_state=0, **options).fit(X, y)
    for line in TrainingDisplay.from_estimator(fitted).ax_.lines:
        column = {"Training": "train_loss", "Validation": "validation_loss"}[line.get_label()]
        np.testing.assert_array_equal(line.get_xydata(), fitted.history_[["epoch", column]])
    assert len(pyplot.gca().lines) == 2


def test_a_pipeline_shows_the_curve_of_its_last_network(pyplot, simulated):
    X = simulated.data[:60]
    y = simulated.outcomes["died"][:60]
    pipeline = make_pipeline(CAATEmbedder(max_epochs=1, width=8), LSTMClassifier(max_epochs=2))
    search = GridSearchCV(pipeline, {}, cv=2).fit(X, y)
    best = search.best_estimator_
    for model, epochs in (search, [1, 2]), (FrozenEstimator(best), [1, 2]), (best[:-1], [1]):
        assert list(TrainingDisplay.from_estimator(model).ax_.lines[0].get_xdata()) == epochs


def get_legend_colors(labels):
    legend = EmbeddingDisplay(np.zeros((len(labels), 2)), labels).plot().ax_.get_legend()
    pairs = zip(legend.texts, legend.legend_handles, strict=True)
    return {text.get_text(): tuple(dot.get_facecolor()[0]) for text, dot in pairs}


@pytest.mark.parametrize(
    ("all_labels", "subset_labels"),
    [
        (["no", "no", "yes"], ["yes", "yes", "no"]),
        ([0, 0, 1, 2], [2, 2, 1]),
        ([False, False, True], [True]),
        ([0.0, 1.0, 1.0], [np.nan, 1.0]),
        (pd.Categorical(["a", "b", "c"]), pd.Categorical(["c"], ["a", "b", "c"])),
    ],
)
def test_class_color_is_the_same_in_a_subset(pyplot, all_labels, subset_labels):
    colors = get_legend_colors(all_labels)
    assert list(colors) == sorted(colors)
    assert len(set(colors.values())) == len(set(all_labels))
    assert get_legend_colors(subset_labels).items() <= colors.items()


@pytest.mark.parametrize(
    ("values", "label"),
    [
        ([15, 9, 3], "15 to 3"),
        ([3, 9, 15], "3 to 15"),
        ([9, 3, 8], "9 to 8\nmin 3, max 9"),
        ([4, 4, 4], "4"),
    ],
)
def test_the_timeline_labels_numbers_in_time_order(pyplot, values, label):
    events = pd.DataFrame(
        {"variable": "gcs", "time": [0, 1, 2], "number": values, "category": None}
    )
    effects = pd.Series({"gcs": 0.1}), pd.Series([0.1])
    display = TimelineDisplay(events[::-1], *effects, np.array([0, 2])).plot()
    assert [text.get_text() for text in display.ax_.texts] == [label]


def test_the_timeline_shows_the_prediction_that_it_explains(pyplot, planted):
    X, level = planted

    def assert_prediction_text(head, y, expected, **options):
        model = make_summary_pipeline(head).fit(X, y)
        (_, ax) = pyplot.subplots()
        TimelineDisplay.from_estimator(model, X[[0]], ax=ax, **options)
        method = getattr(model, "predict_proba", model.predict)
        assert [text.get_text() for text in ax.texts] == [expected.format(method(X)[0])]

    string_labels = np.where(level > 0, "died", "survived")
    assert_prediction_text(LogisticRegression(), level > 0, "Predicted risk\n{0[1]:.1%}")
    predicted_first = np.where((level > 0) == (level[0] > 0), "died", "survived")
    assert_prediction_text(LogisticRegression(), predicted_first, "Probability of died\n{0[0]:.1%}")
    assert_prediction_text(
        LogisticRegression(),
        string_labels,
        "Probability of survived\n{0[1]:.1%}",
        target="survived",
    )
    assert_prediction_text(
        LogisticRegression(), string_labels, "Probability of died\n{0[0]:.1%}", target="died"
    )
    assert_prediction_text(Ridge(), level, "Prediction\n{:.4g}")
    assert_prediction_text(KMeans(3, random_state=0), None, "Predicted label\n{}")


def test_labels_are_not_parsed_as_mathtext(pyplot):
    invalid_mathtext = r"$\oops{$"
    events = pd.DataFrame(
        {"subject": np.arange(20) // 2, "hour": [0, 1] * 10, "variable": invalid_mathtext}
    )
    X = make_hourly_cohort(events.assign(value=[invalid_mathtext, "b", "b", "b"] * 5))
    y = pd.Series([invalid_mathtext, "_b"] * 5, name=invalid_mathtext)
    model = make_probe(make_untrained_embedder()).fit(X, y)
    results = pd.DataFrame({"auroc": [0.7], "auroc_se": [0.1]}, index=[invalid_mathtext])
    displays = [
        TimelineDisplay.from_estimator(model, X[[0]]),
        EmbeddingDisplay.from_estimator(model[0], X, y),
        ComparisonDisplay.from_results(results),
    ]
    for display in displays:
        display.figure_.canvas.draw()  # an invalid formula would raise here
    assert len(displays[1].ax_.get_legend().texts) == 2
    np.testing.assert_allclose(displays[2].ax_.collections[0].get_segments()[0][:, 0], [0.6, 0.8])


def test_display_without_matplotlib_raises_import_error(monkeypatch, model):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        TrainingDisplay.from_estimator(model)
