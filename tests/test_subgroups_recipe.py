"""The recipe of docs/subgroups.md, run as printed on cohorts whose groups are known."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from sklearn_caat import Cohort
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "subgroups.md"
SUBJECT_COUNT = 200
IDS = pd.Index([f"s{number}" for number in np.random.default_rng(0).permutation(SUBJECT_COUNT)])
GROUP = pd.Series(np.arange(SUBJECT_COUNT) % 2, IDS)
# Mean, standard deviation, and the shift in group 1 where the groups differ in values.
VITALS = {"hr": (80, 10, 20), "sbp": (120, 15, -30), "temp": (37, 0.5, 1), "rr": (16, 3, 6)}


def run_recipe(differ_in):
    """Run all of the page but its first block, which builds the cohort."""
    rng = np.random.default_rng(0)
    visit_counts = 1 + rng.poisson(8 + 32 * GROUP * (differ_in == "frequency"))
    group = GROUP.repeat(visit_counts)
    visits = pd.DataFrame({"id": group.index, "hour": rng.uniform(0, 48, len(group))})
    for name, (mean, std, shift) in VITALS.items():
        values = rng.normal(mean + shift * group * (differ_in == "values"), std)
        visits[name] = np.where(rng.random(len(group)) < 0.8, values, np.nan)
    X = Cohort.from_wide(visits, subject="id", time="hour", time_unit="h")
    scope = {"X": X, "n_clusters": 2}
    _, *blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)
    exec("\n".join(blocks), scope)
    return scope


@pytest.fixture(scope="module")
def by_values():
    return run_recipe("values")


@pytest.fixture(scope="module")
def by_frequency():
    return run_recipe("frequency")


def compute_adjusted_rand_index(clusters):
    return adjusted_rand_score(GROUP[clusters.index], clusters)


def test_value_clusters_are_unrelated_to_counts_and_remain_after_adjustment(by_values):
    assert compute_adjusted_rand_index(by_values["clusters"]) > 0.9
    assert abs(by_values["compute_kappa_from_counts"](by_values["clusters"])) < 0.25
    assert compute_adjusted_rand_index(by_values["adjusted_clusters"]) > 0.9


def test_frequency_clusters_are_detected_and_removed_by_adjustment(by_frequency):
    assert compute_adjusted_rand_index(by_frequency["clusters"]) > 0.6
    assert by_frequency["compute_kappa_from_counts"](by_frequency["clusters"]) > 0.75
    assert compute_adjusted_rand_index(by_frequency["adjusted_clusters"]) < 0.1
    assert by_frequency["compute_kappa_from_counts"](by_frequency["adjusted_clusters"]) < 0.25


def test_clusters_are_described_in_original_units(by_values):
    table = by_values["describe_clusters"](by_values["values"], by_values["clusters"])
    for name, (mean, std, shift) in VITALS.items():
        medians = sorted(table.loc[f"{name}_mean", "median"])
        assert medians == pytest.approx(sorted([mean, mean + shift]), abs=std / 4)


def test_neighbours_are_the_nearest_others_by_id(by_values):
    embeddings = by_values["embeddings"]
    subject = IDS[7]
    distances = np.sqrt(((embeddings - embeddings.loc[subject]) ** 2).sum(axis=1))
    neighbours = by_values["find_similar_subjects"](subject)
    assert neighbours.index.tolist() == distances.drop(subject).nsmallest(5).index.tolist()
    assert (GROUP[neighbours.index] == GROUP[subject]).all()
