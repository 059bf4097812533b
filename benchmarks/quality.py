"""Measure label efficiency, and automatic modalities, on PhysioNet 2012 over three seeds.

python benchmarks/quality.py               # every part
python benchmarks/quality.py labels -o docs/labels.png
python benchmarks/quality.py unstated      # without the loader's modalities
"""

from functools import partial

import pandas as pd
import tasks
from joblib import Parallel, delayed
from scoring import (
    CLASSIFIER,
    EMBEDDINGS_LINEAR,
    SEEDS,
    SUMMARY_BOOSTING,
    UNTRAINED_LINEAR,
    PhysioNetProtocol,
    System,
    format_markdown_table,
    make_argument_parser,
    make_probe_system,
    make_summary_system,
    summarize_over_seeds,
)
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import roc_auc_score

from sklearn_caat import CAATClassifier, CAATEmbedder

LABEL_COUNTS = 100, 200, 400, 800, 1600
CLASSIFIER_LABEL_COUNTS = 100, 400
CURVE_COLORS = {EMBEDDINGS_LINEAR: "C0", UNTRAINED_LINEAR: "0.6", SUMMARY_BOOSTING: "C1"}


def make_systems(X_train, X_test, seed):
    """Return the systems by name. Their features are fitted on ``X_train`` only."""
    embedder = CAATEmbedder(random_state=seed).fit(X_train)
    untrained = CAATEmbedder(max_epochs=0, random_state=seed).fit(X_train)
    classifier = CAATClassifier(FrozenEstimator(embedder), random_state=seed)
    return {
        CLASSIFIER: System(classifier, X_train, X_test),
        EMBEDDINGS_LINEAR: make_probe_system(embedder, X_train, X_test),
        UNTRAINED_LINEAR: make_probe_system(untrained, X_train, X_test),
        SUMMARY_BOOSTING: make_summary_system(X_train, X_test, seed),
    }


def compute_learning_curves(seed):
    """Return a record per system, with its mortality AUROC for each number of labels."""
    protocol = PhysioNetProtocol()
    records = []
    for name, system in make_systems(protocol.X_train, protocol.X_test, seed).items():
        record = {"System": name}
        for label_count in CLASSIFIER_LABEL_COUNTS if name == CLASSIFIER else LABEL_COUNTS:
            record[label_count] = protocol.compute_subset_auroc(system, label_count, seed)
        if name != CLASSIFIER:
            record[len(protocol.X_train)] = roc_auc_score(*protocol.predict_outcome(system))
        records.append(record)
    return records


def plot_learning_curves(records, path):
    from matplotlib.figure import Figure

    means = pd.DataFrame(records).groupby("System", sort=False).mean().sort_index(axis=1)
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    ax = figure.subplots()
    for name, color in CURVE_COLORS.items():
        ax.semilogx(means.loc[name], "o-", color=color, label=name)
    ax.set_xticks(list(means.columns), [f"{label_count:,}" for label_count in means.columns])
    ax.set(xlabel="Labelled stays", ylabel="Mortality AUROC", title="PhysioNet 2012, set A to B")
    ax.minorticks_off()
    ax.legend(frameon=False)
    figure.savefig(path, dpi=110)


def measure_label_efficiency(figure_path):
    results = Parallel(n_jobs=-1)(delayed(compute_learning_curves)(seed) for seed in SEEDS)
    records = [record for result in results for record in result]
    if figure_path:
        plot_learning_curves(records, figure_path)
    table = summarize_over_seeds(records).sort_index(axis=1)
    return table.rename_axis("Mortality AUROC, by number of labels")


def evaluate_without_modalities(seed):
    protocol = PhysioNetProtocol()
    embedder = CAATEmbedder(random_state=seed).fit(tasks.remove_modalities(protocol.X_train))
    system = make_probe_system(embedder, protocol.X_train, protocol.X_test)
    scores = protocol.compute_scores(system, seed)
    return {"System": f"{EMBEDDINGS_LINEAR}, automatic modalities"} | scores


def measure_automatic_modalities():
    records = Parallel(n_jobs=-1)(delayed(evaluate_without_modalities)(seed) for seed in SEEDS)
    return summarize_over_seeds(records)


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", help="labels, unstated")
    parser.add_argument("-o", "--picture", help="output path of the label efficiency figure")
    args = parser.parse_args()
    parts = {
        "labels": partial(measure_label_efficiency, args.picture),
        "unstated": measure_automatic_modalities,
    }
    for name in args.parts or parts:
        print(f"## {name}\n\n{format_markdown_table(parts[name]())}\n", flush=True)


if __name__ == "__main__":
    main()
