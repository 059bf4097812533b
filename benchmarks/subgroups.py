"""Run the code of docs/subgroups.md on three real cohorts, and print the table of that page."""

import contextlib
import io
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import tasks
from joblib import Parallel, delayed
from scoring import SEEDS, format_markdown_table
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.neighbors import NearestNeighbors

PAGE_PATH = Path(__file__).parents[1] / "docs" / "subgroups.md"
CLUSTER_COUNT = 4
NEIGHBOR_COUNT = 20


def load_eicu_mortality():
    X, labels = tasks.load_prepared_source("eicu")
    labeled_mask = labels["death"].notna()
    return X[labeled_mask], labels["death"][labeled_mask]


LOADERS = {
    "pbcseq": tasks.load_pbcseq,
    "PhysioNet 2012 set A": tasks.load_physionet2012_mortality,
    "eICU": load_eicu_mortality,
}


def run_page_code(X, seed):
    """Run the page's code on ``X``, and return its global variables."""
    # The first block only builds an example cohort.
    _, *blocks = re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text("utf-8"), re.DOTALL)
    code = "\n".join(blocks).replace("random_state=0", f"random_state={seed}")
    namespace = {"X": X, "n_clusters": CLUSTER_COUNT}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(code, namespace)
    return namespace


def compute_neighbor_auroc(embeddings, y):
    """Return the AUROC of a leave-one-out nearest-neighbour classifier."""
    neighbors = NearestNeighbors(n_neighbors=NEIGHBOR_COUNT).fit(np.asarray(embeddings))
    _, neighbor_indices = neighbors.kneighbors()
    return roc_auc_score(y, np.asarray(y)[neighbor_indices].mean(axis=1))


def compute_run_scores(namespace, y):
    compute_kappa = namespace["compute_kappa_from_counts"]
    embeddings = namespace["embeddings"]
    scaler = namespace["pipeline"][-1]
    return {
        "Kappa from counts": compute_kappa(namespace["clusters"]),
        "Kappa from counts, adjusted": compute_kappa(namespace["adjusted_clusters"]),
        "Neighbours' AUROC": compute_neighbor_auroc(embeddings, y),
        "Neighbours' AUROC, adjusted": compute_neighbor_auroc(namespace["residuals"], y),
        "Neighbours' AUROC, without `StandardScaler`": compute_neighbor_auroc(
            embeddings * scaler.scale_, y
        ),
    }


def compute_mean_agreement(clusterings):
    """Return the mean adjusted Rand index over all pairs of ``clusterings``."""
    return np.mean([adjusted_rand_score(*pair) for pair in combinations(clusterings, 2)])


def evaluate_cohort(load_cohort):
    X, y = load_cohort()
    namespaces = [run_page_code(X, seed) for seed in SEEDS]
    scores = pd.DataFrame([compute_run_scores(namespace, y) for namespace in namespaces]).mean()
    for row_label, variable in [
        ("Agreement between seeds", "clusters"),
        ("Agreement between seeds, adjusted", "adjusted_clusters"),
    ]:
        clusterings = [namespace[variable] for namespace in namespaces]
        scores[row_label] = compute_mean_agreement(clusterings)
    return scores


def main():
    columns = Parallel(n_jobs=-1)(delayed(evaluate_cohort)(loader) for loader in LOADERS.values())
    table = pd.concat(columns, axis=1, keys=list(LOADERS)).rename_axis("Measure")
    print(format_markdown_table(table.map("{:.3f}".format)))


if __name__ == "__main__":
    main()
