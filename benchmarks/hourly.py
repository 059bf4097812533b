"""Predict at every hour of PhysioNet 2019 hospital A.

python benchmarks/hourly.py cost      # time and memory, against one pass over the same records
python benchmarks/hourly.py quality   # hourly sepsis prediction, on held-out patients
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from memory import measure_in_subprocess
from scoring import (
    CLASSIFIER,
    SEEDS,
    SUMMARY_BOOSTING,
    compute_binary_metrics,
    compute_pooled_embeddings,
    format_markdown_table,
    make_argument_parser,
    measure_seconds,
    summarize_over_seeds,
)

from sklearn_caat import CAATClassifier, CAATEmbedder, SummaryFeatures
from sklearn_caat.datasets import fetch_physionet2019
from sklearn_caat.evaluation import make_boosting

COST_STAY_COUNT = 2000
QUALITY_STAY_COUNT = 9000  # a third each for training, testing and selecting a threshold
REPEAT_COUNT = 3
LABEL_LEAD_HOURS = 6  # the challenge's label is positive from this long before the onset
FALSE_ALERT_UTILITY = -0.05


def time_all_hours():
    def load_and_embed():
        X = fetch_physionet2019().data
        compute_pooled_embeddings(CAATEmbedder(max_epochs=0).fit(X), X.every("1h"))

    return measure_seconds(load_and_embed)


def time_transform(transform, X):
    return measure_seconds(partial(transform, X), REPEAT_COUNT)


def measure_cost():
    X = fetch_physionet2019().data[:COST_STAY_COUNT]
    embed_binned = partial(compute_pooled_embeddings, CAATEmbedder(max_epochs=0).fit(X))
    unbinned_embedder = CAATEmbedder(step=None, max_epochs=0).fit(X)
    embed_unbinned = partial(compute_pooled_embeddings, unbinned_embedder)
    summarize = SummaryFeatures().fit(X).transform

    ratios = {}
    for name, transform in ("Embed and pool", embed_binned), ("`SummaryFeatures`", summarize):
        ten_hourly_seconds = time_transform(transform, X.every("10h"))
        hourly_seconds = time_transform(transform, X.every("1h"))
        ratios[name, "The same at every tenth hour"] = hourly_seconds / ten_hourly_seconds
    single_pass_seconds = time_transform(embed_unbinned, X)
    transforms = {
        "Embed and pool": embed_binned,
        "Embed and pool, with `step=None`": embed_unbinned,
    }
    for name, transform in transforms.items():
        hourly_seconds = time_transform(transform, X.every("1h"))
        comparator = "Embedding each record once, with `step=None`"
        ratios[name, comparator] = hourly_seconds / single_pass_seconds

    results = {key: f"{ratio:.1f} times" for key, ratio in ratios.items()}
    usage = measure_in_subprocess(time_all_hours)
    all_hours_result = f"{usage.seconds:.0f} s, {usage.peak_gigabytes:.1f} GB"
    results["Load, embed and pool all of hospital A", ""] = all_hours_result
    table = pd.Series(results).to_frame("Result")
    return table.rename_axis(["Workload, at every hour", "Compared with"])


def compute_alert_utilities(dataset, X):
    """Return the challenge's utility of an alert minus that of no alert (Reyna et al., 2020).

    An alert is rewarded from 12 hours before the onset of sepsis to 3 hours after it, with the
    maximum 6 hours before. No alert is penalised from 6 hours before to 3 hours after.
    """
    onset_hours = X.align(dataset.outcomes["first_positive_hour"]).to_numpy() + LABEL_LEAD_HOURS
    hours_since_onset = X.index.get_level_values("time").to_numpy() - onset_hours
    reward = np.minimum((hours_since_onset + 12) / 6, (3 - hours_since_onset) / 9)
    alert_utilities = np.maximum(reward, FALSE_ALERT_UTILITY)
    no_alert_utilities = np.minimum(-2 * (hours_since_onset + 6) / 9, 0)
    septic_utilities = np.where(hours_since_onset > 3, 0, alert_utilities - no_alert_utilities)
    return np.where(np.isnan(hours_since_onset), FALSE_ALERT_UTILITY, septic_utilities)


def select_threshold(probabilities, utilities):
    """Return the threshold that maximises the total utility of the alerts."""
    order = np.argsort(-probabilities)
    return probabilities[order][utilities[order].cumsum().argmax()]


def evaluate_model(model, dataset, X_train, X_test, X_validation):
    y_train = X_train.align(dataset.hourly)
    y_test = X_test.align(dataset.hourly)
    fit_seconds = measure_seconds(partial(model.fit, X_train, y_train))
    probabilities = model.predict_proba(X_test)[:, 1]
    threshold = select_threshold(
        model.predict_proba(X_validation)[:, 1], compute_alert_utilities(dataset, X_validation)
    )
    utilities = compute_alert_utilities(dataset, X_test)
    scores = compute_binary_metrics(y_test, probabilities)
    scores["Utility"] = utilities[probabilities >= threshold].sum() / utilities.clip(0).sum()
    scores["Brier score"] /= np.mean((y_test - y_train.mean()) ** 2)  # a constant prediction's
    return scores | {"Fit, s": fit_seconds}


def measure_quality():
    dataset = fetch_physionet2019()
    stay_indices = np.random.default_rng(0).permutation(len(dataset.data))[:QUALITY_STAY_COUNT]
    X_train, X_test, X_validation = (
        dataset.data[np.sort(indices)].every("1h") for indices in np.split(stay_indices, 3)
    )
    records = []
    for seed in SEEDS:
        models = {
            CLASSIFIER: CAATClassifier(random_state=seed),
            SUMMARY_BOOSTING: make_boosting(seed),
        }
        for name, model in models.items():
            scores = evaluate_model(model, dataset, X_train, X_test, X_validation)
            records.append({"System": name} | scores)
    return summarize_over_seeds(records).rename(columns={"Brier score": "Brier score ratio"})


PARTS = {"cost": measure_cost, "quality": measure_quality}


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("part", choices=list(PARTS))
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # about values that only the test set has
    print(format_markdown_table(PARTS[args.part]()))


if __name__ == "__main__":
    main()
