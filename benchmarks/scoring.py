"""Shared by the benchmarks: the linear probe, the PhysioNet 2012 protocol, timing and tables."""

import argparse
import ast
import time
from dataclasses import dataclass

import numpy as np
import pandas as pd
import tasks
from scipy import special
from sklearn.base import BaseEstimator
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score
from sklearn.model_selection import ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_caat import SequenceAggregator, SummaryFeatures
from sklearn_caat.evaluation import make_boosting
from sklearn_caat.evaluation._baselines import make_logistic_regression

SEEDS = 0, 1, 2
PROBE_PENALTY = 100
LABEL_SUBSET_COUNT = 8
MIN_PROBABILITY = 1e-6  # keeps the log odds finite

# The systems' names in docs/results.md.
CLASSIFIER = "`CAATClassifier`"
EMBEDDINGS_LINEAR = "Embeddings + linear"
UNTRAINED_LINEAR = "Untrained + linear"
SUMMARY_BOOSTING = "Summary + boosting"


@dataclass(frozen=True)
class System:
    """An unfitted classifier, with its input for the training and the test samples."""

    head: BaseEstimator
    train_input: object
    test_input: object

    def fit_predict(self, y_train, sample_indices):
        """Fit on the training samples at ``sample_indices``, and return all test probabilities."""
        self.head.fit(self.train_input[sample_indices], y_train[sample_indices])
        return self.head.predict_proba(self.test_input)[:, 1]


def make_linear_head(penalty=PROBE_PENALTY):
    return make_pipeline(StandardScaler(), make_logistic_regression(penalty))


def compute_pooled_embeddings(embedder, X):
    return SequenceAggregator().fit_transform(embedder.transform(X))


def make_probe_system(embedder, X_train, X_test):
    """Return a linear probe on the pooled output of a fitted ``embedder``."""
    return System(
        make_linear_head(),
        compute_pooled_embeddings(embedder, X_train),
        compute_pooled_embeddings(embedder, X_test),
    )


def make_summary_system(X_train, X_test, seed):
    """Return `make_boosting`, with its summary features computed once for all fits."""
    features = SummaryFeatures().fit(X_train)
    head = make_boosting(seed)[1:]
    return System(head, features.transform(X_train), features.transform(X_test))


class PhysioNetProtocol:
    """PhysioNet 2012, where every model is fitted on set A and scored on set B."""

    def __init__(self):
        self.X_train, self.train_outcomes = tasks.load_physionet2012_outcomes("a")
        self.X_test, self.test_outcomes = tasks.load_physionet2012_outcomes("b")

    def predict_outcome(self, system, outcome="mortality", sample_indices=None):
        """Return set B's labels and predicted probabilities, without its unlabelled stays.

        ``system`` is fitted on set A's stays at ``sample_indices``; by default, all labelled ones.
        """
        y_train = self.train_outcomes[outcome].to_numpy(float)
        y_test = self.test_outcomes[outcome].to_numpy(float)
        if sample_indices is None:
            sample_indices = np.flatnonzero(~np.isnan(y_train))
        probabilities = system.fit_predict(y_train, sample_indices)
        labeled_mask = ~np.isnan(y_test)
        return y_test[labeled_mask], probabilities[labeled_mask]

    def compute_subset_auroc(self, system, label_count, seed):
        """Return the mean mortality AUROC over random subsets of ``label_count`` labels."""
        splitter = ShuffleSplit(LABEL_SUBSET_COUNT, train_size=label_count, random_state=seed)
        aurocs = [
            roc_auc_score(*self.predict_outcome(system, sample_indices=sample_indices))
            for sample_indices, _ in splitter.split(self.train_outcomes["mortality"])
        ]
        return np.mean(aurocs)

    def compute_scores(self, system, seed):
        y_test, probabilities = self.predict_outcome(system)
        return {
            "Mortality AUROC": roc_auc_score(y_test, probabilities),
            "Average precision": average_precision_score(y_test, probabilities),
            "Long stay AUROC": roc_auc_score(*self.predict_outcome(system, "long_stay")),
            "400 labels": self.compute_subset_auroc(system, 400, seed),
        }


def compute_binary_metrics(y_true, probabilities):
    clipped = probabilities.astype(float).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    log_odds = special.logit(clipped)[:, None]
    recalibration = make_logistic_regression(1e-9).fit(log_odds, y_true)
    return {
        "AUROC": roc_auc_score(y_true, probabilities),
        "Average precision": average_precision_score(y_true, probabilities),
        "Brier score": brier_score_loss(y_true, probabilities),
        "O/E ratio": y_true.mean() / probabilities.mean(),
        "Calibration slope": recalibration.coef_.item(),
    }


def measure_seconds(function, repeat_count=1):
    """Return the median wall time of ``repeat_count`` calls to ``function``."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return float(np.median(durations))


def summarize_over_seeds(records):
    """Return a row per system, with each score as ``"mean ± standard deviation"``."""
    grouped = pd.DataFrame(records).groupby("System", sort=False)
    means = grouped.mean()
    cells = means.map("{:.3f}".format) + grouped.std().map(" ± {:.3f}".format)
    return cells.where(means.notna(), "")


def format_markdown_table(table):
    table = table.reset_index()
    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def make_argument_parser(docstring):
    """Return a parser whose description is the first line of a script's ``docstring``."""
    return argparse.ArgumentParser(description=docstring.splitlines()[0])


def parse_parameters(assignments):
    """Convert ``["max_epochs=5"]`` to ``{"max_epochs": 5}``. Values are Python literals."""
    pairs = (assignment.split("=", 1) for assignment in assignments)
    return {name: ast.literal_eval(literal) for name, literal in pairs}
