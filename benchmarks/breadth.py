"""Score a linear probe on every task, against the untrained network and two baselines.

python benchmarks/breadth.py                    # three seeds, for reporting
python benchmarks/breadth.py --quick            # one seed, fewer subjects, no test set: for tuning
python benchmarks/breadth.py --quick eicu meps --set max_epochs=5
python benchmarks/breadth.py --quick --baselines  # make_boosting and make_linear instead
"""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import tasks
from baselines import (
    BOOSTING_BASELINE,
    DIFFERENCE_FROM_BASELINE,
    LOGISTIC_BASELINE,
    make_baseline_systems,
)
from joblib import Parallel, delayed
from scoring import (
    EMBEDDINGS_LINEAR,
    SEEDS,
    UNTRAINED_LINEAR,
    System,
    format_markdown_table,
    make_argument_parser,
    make_probe_system,
    parse_parameters,
)
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, StratifiedShuffleSplit

from sklearn_caat import CAATEmbedder
from sklearn_caat.evaluation import make_boosting, make_linear

FOLD_COUNT = 3
QUICK_SUBJECT_COUNT = 3000
SUBSET_LABEL_COUNT = 200
SUBSET_COUNT = 3
# A training fold with no more labels than this is left out of the table for 200 labels.
MAX_UNSAMPLED_LABEL_COUNT = 1.25 * SUBSET_LABEL_COUNT

ALL_LABELS = "All labels"
SUBSET_LABELS = f"{SUBSET_LABEL_COUNT} labels"
FIT_SECONDS = "Fit, s"

LOADERS = {
    **{name: partial(tasks.load_prepared_source, name) for name in tasks.PREPARED_SOURCES},
    "physionet2012": tasks.load_physionet2012_outcomes,
    "physionet2019": tasks.load_physionet2019_sepsis,
    "pbcseq": tasks.load_pbcseq,
    "paquid": tasks.load_paquid,
}
SOURCES = list(LOADERS)
# Column name: (a system, the systems whose best AUROC is subtracted from its AUROC).
DIFFERENCE_COLUMNS = {
    "Difference from untrained": (EMBEDDINGS_LINEAR, [UNTRAINED_LINEAR]),
    DIFFERENCE_FROM_BASELINE: (EMBEDDINGS_LINEAR, [BOOSTING_BASELINE, LOGISTIC_BASELINE]),
    "Difference from the boosting baseline": ("`make_boosting`", [BOOSTING_BASELINE]),
    "Difference from the logistic baseline": ("`make_linear`", [LOGISTIC_BASELINE]),
}


def make_splits(labels):
    """Return the fixed cross-validation splits, as ``(train_indices, test_indices)`` pairs."""
    return list(KFold(FOLD_COUNT, shuffle=True, random_state=0).split(labels))


def load_source(source, quick):
    """Return a cohort, a column of labels per task, and the splits."""
    if source == "physionet2012" and not quick:
        X, labels = tasks.load_physionet2012_outcomes(("a", "b"))
        set_a_indices, set_b_indices = np.array_split(np.arange(len(X)), 2)
        return X, labels, [(set_a_indices, set_b_indices)]
    X, labels = LOADERS[source]()
    if quick:
        permutation = np.random.default_rng(0).permutation(len(X))
        selected_indices = np.sort(permutation[:QUICK_SUBJECT_COUNT])
        X = X[selected_indices]
        labels = labels.iloc[selected_indices]
    return X, pd.DataFrame(labels), make_splits(labels)


def make_embedding_systems(X_train, X_test, seed, **parameters):
    """Return the probes on the trained and the untrained network, and the pre-training seconds."""
    start = time.perf_counter()
    embedder = CAATEmbedder(random_state=seed, **parameters).fit(X_train)
    fit_seconds = time.perf_counter() - start
    untrained = CAATEmbedder(random_state=seed, **parameters | {"max_epochs": 0}).fit(X_train)
    systems = {
        EMBEDDINGS_LINEAR: make_probe_system(embedder, X_train, X_test),
        UNTRAINED_LINEAR: make_probe_system(untrained, X_train, X_test),
    }
    return systems, fit_seconds


def make_package_baselines(X_train, X_test, seed):
    """Return the package's two baselines, and NaN for the pre-training seconds."""
    systems = {
        "`make_boosting`": System(make_boosting(seed), X_train, X_test),
        "`make_linear`": System(make_linear(), X_train, X_test),
    }
    return systems, np.nan


def iter_label_subsets(y, seed):
    """Yield ``(label_budget, indices)``: all labelled samples, then stratified subsets of them."""
    labeled_indices = np.flatnonzero(~np.isnan(y))
    yield ALL_LABELS, labeled_indices
    if len(labeled_indices) <= MAX_UNSAMPLED_LABEL_COUNT:
        return
    splitter = StratifiedShuffleSplit(
        SUBSET_COUNT, train_size=SUBSET_LABEL_COUNT, random_state=seed
    )
    for subset_indices, _ in splitter.split(labeled_indices, y[labeled_indices]):
        yield SUBSET_LABELS, labeled_indices[subset_indices]


def evaluate_split(source, X, labels, split, seed, make_systems):
    """Return a record of every system's AUROC for each task and label subset of one split."""
    warnings.simplefilter("ignore", UserWarning)  # about values that only the test set has
    train_indices, test_indices = split
    systems, fit_seconds = make_systems(X[train_indices], X[test_indices], seed)
    systems |= make_baseline_systems(X[train_indices], X[test_indices], seed)
    records = []
    for outcome, y in labels.astype(float).items():
        y_train = y.to_numpy()[train_indices]
        y_test = y.to_numpy()[test_indices]
        labeled_mask = ~np.isnan(y_test)
        task = tasks.format_task_title(source, outcome)
        for label_budget, sample_indices in iter_label_subsets(y_train, seed):
            record = {"label_budget": label_budget, "Task": task, FIT_SECONDS: fit_seconds}
            for name, system in systems.items():
                probabilities = system.fit_predict(y_train, sample_indices)
                record[name] = roc_auc_score(y_test[labeled_mask], probabilities[labeled_mask])
            records.append(record)
    return records


def summarize_aurocs(records, include_fit_seconds):
    """Return a table of each task's mean AUROC over splits and seeds."""
    table = records.groupby("Task", sort=False).mean(numeric_only=True)
    fit_seconds = table.pop(FIT_SECONDS).dropna().map("{:.0f}".format)
    difference_columns = []
    for column, (system, comparators) in DIFFERENCE_COLUMNS.items():
        if system in table:
            table[column] = table[system] - table[comparators].max(axis=1)
            difference_columns.append(column)
    table.loc["Mean"] = table.mean()
    cells = table.map("{:.3f}".format)
    cells[difference_columns] = table[difference_columns].map("{:+.3f}".format)
    if include_fit_seconds and len(fit_seconds):
        return cells.join(fit_seconds).fillna("")
    return cells


def iter_splits(datasets, seeds):
    """Yield ``(source, X, labels, split, seed)`` for each ``(source, X, labels, splits)``."""
    for source, X, labels, splits in datasets:
        for seed in seeds:
            for split in splits:
                yield source, X, labels, split, seed


def parse_arguments(argv):
    parser = make_argument_parser(__doc__)
    parser.add_argument("sources", nargs="*", help=", ".join(SOURCES))
    parser.add_argument("--quick", action="store_true", help="one seed and fewer subjects")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME=VALUE", help="parameters of CAATEmbedder"
    )
    parser.add_argument(
        "--baselines", action="store_true", help="score the package's baselines, not the embedder"
    )
    parser.add_argument("--jobs", type=int, default=-1)
    args = parser.parse_args(argv)
    unknown_sources = set(args.sources) - set(SOURCES)
    if unknown_sources:
        parser.error(f"sources must be among {SOURCES}; got {sorted(unknown_sources)}")
    return args


def main(argv=None):
    args = parse_arguments(argv)
    if args.baselines:
        make_systems = make_package_baselines
    else:
        make_systems = partial(make_embedding_systems, **parse_parameters(args.set))
    seeds = SEEDS[:1] if args.quick else SEEDS
    datasets = ((source, *load_source(source, args.quick)) for source in args.sources or SOURCES)
    results = Parallel(args.jobs, verbose=5)(
        delayed(evaluate_split)(*arguments, make_systems)
        for arguments in iter_splits(datasets, seeds)
    )
    records = pd.DataFrame([record for result in results for record in result])
    for label_budget, budget_records in records.groupby("label_budget", sort=False):
        table = summarize_aurocs(budget_records, include_fit_seconds=label_budget == ALL_LABELS)
        print(f"## {label_budget}\n\n{format_markdown_table(table)}\n")


if __name__ == "__main__":
    main()
