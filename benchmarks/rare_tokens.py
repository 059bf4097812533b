"""Measure how well each system detects a few predictive tokens among many unrelated ones.

The records are simulated, so they say nothing about clinical performance.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from baselines import make_baseline_systems
from joblib import Parallel, delayed
from scoring import (
    EMBEDDINGS_LINEAR,
    SEEDS,
    UNTRAINED_LINEAR,
    format_markdown_table,
    make_probe_system,
)
from sklearn.metrics import roc_auc_score

from sklearn_caat import CAATEmbedder, Cohort

SUBJECT_COUNT = 1500
TRAIN_SUBJECT_COUNT = 1000
VISIT_COUNT = 4
EMBEDDER_PARAMETERS = {
    EMBEDDINGS_LINEAR: {},
    "With `width=256`": {"width": 256},
    UNTRAINED_LINEAR: {"max_epochs": 0},
}


@dataclass(frozen=True)
class Background:
    """The tokens that are unrelated to the label."""

    is_text: bool
    vocabulary_size: int
    tokens_per_visit: int


@dataclass(frozen=True)
class Scenario:
    background: Background
    prevalence: float
    predictive_token_count: int = 1
    tokens_per_case: int = 1  # drawn from the predictive tokens, with replacement


WORDS = Background(is_text=True, vocabulary_size=300, tokens_per_visit=15)
CODES = Background(is_text=False, vocabulary_size=1000, tokens_per_visit=8)
SCENARIOS = {
    "One word, in 40%": Scenario(WORDS, prevalence=0.4),
    "Three of six words, in 40%": Scenario(
        WORDS, prevalence=0.4, predictive_token_count=6, tokens_per_case=3
    ),
    "One of six words, in 40%": Scenario(WORDS, prevalence=0.4, predictive_token_count=6),
    "One code, in 5%": Scenario(CODES, prevalence=0.05),
    "One of 40 codes, in 30%": Scenario(CODES, prevalence=0.3, predictive_token_count=40),
}


def simulate_cohort(scenario, rng):
    """Draw unrelated tokens by Zipf's law, and insert predictive ones at one visit of each case."""
    vocabulary_size = scenario.background.vocabulary_size
    y = rng.random(SUBJECT_COUNT) < scenario.prevalence
    weights = 1 / (np.arange(vocabulary_size) + vocabulary_size / 100)
    shape = SUBJECT_COUNT, VISIT_COUNT, scenario.background.tokens_per_visit
    token_ids = rng.choice(vocabulary_size, shape, p=weights / weights.sum())

    case_count = y.sum()
    predictive_ids = vocabulary_size + rng.integers(
        scenario.predictive_token_count, size=(case_count, scenario.tokens_per_case)
    )
    visit_indices = rng.integers(VISIT_COUNT, size=case_count)
    token_ids[y, visit_indices, : scenario.tokens_per_case] = predictive_ids

    subjects, visits, _ = np.indices(shape).reshape(3, -1)
    tokens = np.strings.mod("t%d", token_ids.ravel())
    events = pd.DataFrame({"id": subjects, "t": visits, "x": tokens})
    if not scenario.background.is_text:
        return Cohort.from_long(events, subject="id", time="t", variable="x", value=None), y
    notes = events.groupby(["id", "t"], as_index=False).agg(" ".join)
    return Cohort.from_wide(notes, subject="id", time="t", text=["x"]), y


def evaluate_scenario(name, seed):
    """Return a record with each system's AUROC."""
    warnings.simplefilter("ignore", UserWarning)  # about tokens that only the test set has
    X, y = simulate_cohort(SCENARIOS[name], np.random.default_rng(seed))
    X_train = X[:TRAIN_SUBJECT_COUNT]
    X_test = X[TRAIN_SUBJECT_COUNT:]
    y_train, y_test = np.split(y, [TRAIN_SUBJECT_COUNT])
    systems = {}
    for system_name, parameters in EMBEDDER_PARAMETERS.items():
        embedder = CAATEmbedder(random_state=seed, **parameters).fit(X_train)
        systems[system_name] = make_probe_system(embedder, X_train, X_test)
    systems |= make_baseline_systems(X_train, X_test, seed)
    record = {"Cases have": name}
    for system_name, system in systems.items():
        probabilities = system.fit_predict(y_train, sample_indices=slice(None))
        record[system_name] = roc_auc_score(y_test, probabilities)
    return record


def main():
    records = Parallel(n_jobs=-1)(
        delayed(evaluate_scenario)(name, seed) for name in SCENARIOS for seed in SEEDS
    )
    table = pd.DataFrame(records).groupby("Cases have", sort=False).mean()
    print(format_markdown_table(table.map("{:.2f}".format)))


if __name__ == "__main__":
    main()
