"""``sklearn-caat demo``: predict mortality from embeddings, and compare with baselines."""

import sys
from argparse import Namespace
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.cross_decomposition import PLSRegression
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.pipeline import Pipeline

from sklearn_caat import CAATEmbedder, Cohort, datasets, inspection
from sklearn_caat._persistence import write_atomically
from sklearn_caat.evaluation import make_boosting, make_probe

if TYPE_CHECKING:  # matplotlib is optional
    from matplotlib.figure import Figure

_SIMULATED_TRAINING_SIZE = 1000
_SIMULATED_TEST_SIZE = 500
_BOOTSTRAP_RESAMPLE_COUNT = 100
_BACKGROUND_SIZE = 200
_PROBE_NAME = "embeddings + linear"
_PANEL_TITLES = {
    "training": "1. Pre-train by forecasting, without labels",
    "embedding": "2. Embed new stays",
    "scores": "3. Predict their outcome",
    "attribution": "4. Explain the predicted risk of one patient who died",
}


@dataclass(frozen=True)
class _DemoTask:
    X_train: Cohort
    y_train: pd.Series
    X_test: Cohort
    y_test: pd.Series
    description: str


def run_command(args: Namespace) -> None:
    output_path = Path(args.output)
    if (
        output_path.suffix.lower() not in (".png", ".pdf", ".svg")
        or not output_path.parent.is_dir()
    ):
        raise ValueError(
            f"Cannot write {output_path}. Name a .png, .pdf or .svg in an existing directory."
        )
    if args.data_home and not args.physionet:
        raise ValueError("--data-home is for real data. Add --physionet.")

    task = _fetch_physionet_task(args.data_home) if args.physionet else _simulate_task()
    print(task.description, flush=True)
    models = {
        _PROBE_NAME: make_probe(CAATEmbedder(random_state=0)),
        "untrained + linear": make_probe(CAATEmbedder(max_epochs=0, random_state=0)),
        "summary + boosting": make_boosting(random_state=0),
    }
    risks = {}
    score_rows = {}
    for name, model in models.items():
        print(f"Fitting {name} ...", file=sys.stderr, flush=True)
        start_time = perf_counter()
        risks[name] = model.fit(task.X_train, task.y_train).predict_proba(task.X_test)[:, 1]
        seconds = perf_counter() - start_time
        score_rows[name] = _compute_scores(task.y_test.to_numpy(), risks[name])
        score_rows[name]["seconds"] = seconds
    scores = pd.DataFrame.from_dict(score_rows, orient="index")
    print(f"\n{scores.round(3).round({'seconds': 1}).to_string()}\n")

    if find_spec("matplotlib") is None:
        print("For a figure of this, run: pip install matplotlib")
        return
    figure = _draw_figure(task, scores, models[_PROBE_NAME], risks[_PROBE_NAME])
    with write_atomically(output_path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
    print(f"Wrote {output_path}")


def _simulate_task() -> _DemoTask:
    training_size = _SIMULATED_TRAINING_SIZE
    simulated = datasets.make_cohort(training_size + _SIMULATED_TEST_SIZE, random_state=0)
    X = simulated.data
    y = simulated.outcomes["died"]
    description = (
        f"Mortality: fitted on {training_size:,} stays, scored on {_SIMULATED_TEST_SIZE:,} others. "
        "Death follows when a surge of heart rate comes after ventilation, not before.\n"
        "These records are simulated. They show how it works, and nothing about clinical quality."
    )
    return _DemoTask(
        X_train=X[:training_size],
        y_train=y.iloc[:training_size],
        X_test=X[training_size:],
        y_test=y.iloc[training_size:],
        description=description,
    )


def _fetch_physionet_task(data_home: str | None) -> _DemoTask:
    set_a = datasets.fetch_physionet2012("a", data_home)
    set_b = datasets.fetch_physionet2012("b", data_home)
    description = (
        f"In-hospital mortality from the first 48 ICU hours: fitted on set A ({len(set_a.data):,} "
        f"stays), scored on set B ({len(set_b.data):,}).\nData: PhysioNet/Computing in Cardiology "
        "Challenge 2012 (Silva et al.), ODC-By 1.0."
    )
    return _DemoTask(
        X_train=set_a.data,
        y_train=set_a.outcomes["In-hospital_death"].rename("died"),
        X_test=set_b.data,
        y_test=set_b.outcomes["In-hospital_death"].rename("died"),
        description=description,
    )


def _compute_scores(y: NDArray[np.integer], risk: NDArray[np.floating]) -> dict[str, float]:
    """Score one test set, with a bootstrap standard error of the AUROC."""
    resamples = np.random.default_rng(0).integers(len(y), size=(_BOOTSTRAP_RESAMPLE_COUNT, len(y)))
    resampled_aurocs = [roc_auc_score(y[indices], risk[indices]) for indices in resamples]
    return {
        "auroc": roc_auc_score(y, risk),
        "auroc_se": np.std(resampled_aurocs, ddof=1).item(),
        "average_precision": average_precision_score(y, risk),
    }


def _draw_figure(
    task: _DemoTask, scores: pd.DataFrame, probe: Pipeline, risk: NDArray[np.floating]
) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 9), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=[1, 1.4], hspace=0.03)
    top = figure.add_subfigure(grid[0])
    bottom = figure.add_subfigure(grid[1])
    axes = top.subplot_mosaic([["training", "embedding", "scores"]])
    axes |= bottom.subplot_mosaic([["attribution"]])
    figure.suptitle(task.description, fontsize="medium")

    inspection.TrainingDisplay.from_estimator(probe, ax=axes["training"])

    transformer = probe[:-1]
    projection = PLSRegression(2).fit(transformer.transform(task.X_train), task.y_train)
    inspection.EmbeddingDisplay.from_estimator(
        transformer,
        task.X_test,
        task.y_test,
        reducer=FrozenEstimator(projection),
        ax=axes["embedding"],
    )
    axes["embedding"].set(ylabel="", xlabel="Two PLS components, fitted to the training labels")

    inspection.ComparisonDisplay.from_results(scores, ax=axes["scores"])

    # The upper quartile of risk among deaths: at the maximum, occlusion would hardly change it.
    death_indices = np.flatnonzero(task.y_test)
    sample_index = death_indices[np.argsort(risk[death_indices])[len(death_indices) * 3 // 4]]
    inspection.TimelineDisplay.from_estimator(
        probe,
        task.X_test[[sample_index]],
        ax=axes["attribution"],
        background=task.X_train[:_BACKGROUND_SIZE],
        n_periods=8,
    )

    for name, title in _PANEL_TITLES.items():
        axes[name].set_title(title, loc="left", fontweight="bold", pad=10)
    return figure
