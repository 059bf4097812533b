"""Score the stacked predictors on every task, against the two baselines.

python benchmarks/predictors.py               # three seeds, for reporting
python benchmarks/predictors.py --quick       # one seed, fewer subjects, no test set: for tuning
python benchmarks/predictors.py --rare        # without nine in ten of the patients with the event
python benchmarks/predictors.py --survival    # time to death, against a ridge Cox model
"""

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
from breadth import SOURCES, iter_splits, load_source, make_splits
from joblib import Parallel, delayed
from scoring import (
    SEEDS,
    compute_binary_metrics,
    format_markdown_table,
    make_argument_parser,
    measure_seconds,
    parse_parameters,
)
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import precision_recall_curve, roc_auc_score
from sklearn.model_selection import cross_val_predict

from sklearn_caat import CAATClassifier, CAATEmbedder, CAATSurvival

COX_PENALTIES = 1, 10, 100, 1000
SURVIVAL_SOURCES = "nafld", "liver_cancer"
SURVIVAL_MODEL = "`CAATSurvival`"
RARE_EVENT_STRIDE = 10
# The outcomes that have at least 30 training events after nine in ten are removed.
RARE_OUTCOMES = {
    "meps": "admission",
    "nafld": "death",
    "physionet2012": "mortality",
    "physionet2019": "sepsis",
}


def evaluate_classifier(source, X, labels, split, seed, parameters):
    """Return a record of scores for each task of one split."""
    warnings.simplefilter("ignore", UserWarning)  # about values that only the test set has
    train_indices, test_indices = split
    X_train = X[train_indices]
    X_test = X[test_indices]
    # A default fit would pre-train the same embedder for each task, so pre-train it once.
    embedder = CAATEmbedder(random_state=seed)
    pretraining_seconds = measure_seconds(partial(embedder.fit, X_train))
    baselines = make_baseline_systems(X_train, X_test, seed)
    records = []
    for outcome, y in labels.astype(float).items():
        y_train = y.to_numpy()[train_indices]
        y_test = y.to_numpy()[test_indices]
        labeled_train_indices = np.flatnonzero(~np.isnan(y_train))
        labeled_test_mask = ~np.isnan(y_test)
        y_test = y_test[labeled_test_mask]

        model = CAATClassifier(FrozenEstimator(embedder), random_state=seed, **parameters)
        stacking_seconds = measure_seconds(partial(model.fit, X_train, y_train))
        probabilities = model.predict_proba(X_test)[labeled_test_mask, 1]
        record = {"Task": tasks.format_task_title(source, outcome)}
        record |= compute_binary_metrics(y_test, probabilities)
        for name, baseline in baselines.items():
            baseline_probabilities = baseline.fit_predict(y_train, labeled_train_indices)
            record[name] = roc_auc_score(y_test, baseline_probabilities[labeled_test_mask])
        record["Network weight"] = model.members_["weight"].filter(like="network").sum()
        record["Training events"] = np.nansum(y_train)
        record["Mean risk over training rate"] = probabilities.mean() / np.nanmean(y_train)
        record["Fit time over the embedder's"] = 1 + stacking_seconds / pretraining_seconds
        if outcome == "mortality":
            threshold = select_challenge_threshold(model, X_train, y_train)
            record["Challenge score"] = compute_challenge_score(y_test, probabilities >= threshold)
        records.append(record)
    return records


def select_challenge_threshold(model, X, y):
    """Return the threshold with the best out-of-fold `compute_challenge_score`."""
    out_of_fold = cross_val_predict(clone(model), X, y, cv=X.folds(y, 3), method="predict_proba")
    ppv, sensitivity, thresholds = precision_recall_curve(y, out_of_fold[:, 1])
    return thresholds[np.minimum(ppv, sensitivity)[:-1].argmax()]


def compute_challenge_score(y_true, alert_mask):
    """Return the PhysioNet 2012 challenge's score: the minimum of sensitivity and PPV."""
    return y_true[alert_mask].sum() / max(alert_mask.sum(), y_true.sum())


def evaluate_survival_model(source, X, labels, split, seed, parameters):
    """Return one record: the concordance of `CAATSurvival`, and of a Cox model per penalty."""
    from sksurv.linear_model import CoxPHSurvivalAnalysis
    from sksurv.util import Surv

    warnings.simplefilter("ignore", UserWarning)  # about values that only the test set has
    train_indices, test_indices = split
    X_train = X[train_indices]
    X_test = X[test_indices]
    y = Surv.from_arrays(labels["event"].astype(bool), labels["duration"])
    model = CAATSurvival(random_state=seed, **parameters).fit(X_train, y[train_indices])
    record = {
        "Data": tasks.SOURCE_TITLES[source],
        SURVIVAL_MODEL: model.score(X_test, y[test_indices]),
    }
    baseline = make_baseline_systems(X_train, X_test, seed)[LOGISTIC_BASELINE]
    train_features = baseline.train_input.toarray()
    test_features = baseline.test_input.toarray()
    for penalty in COX_PENALTIES:
        cox_model = CoxPHSurvivalAnalysis(penalty).fit(train_features, y[train_indices])
        record[penalty] = cox_model.score(test_features, y[test_indices])
    return [record]


def load_survival_source(source):
    X, labels = tasks.load_prepared_source(source, ["event", "duration"])
    return X, labels, make_splits(labels)


def load_rare_outcome(source, quick):
    """Return what `load_source` does for one task, with only every tenth patient with the event."""
    X, labels, splits = load_source(source, quick)
    y = labels[RARE_OUTCOMES[source]]
    retained_mask = (y.ne(1) | (y.eq(1).cumsum() % RARE_EVENT_STRIDE == 0)).to_numpy()
    splits = [[indices[retained_mask[indices]] for indices in split] for split in splits]
    return X, y.to_frame(f"rare {y.name}"), splits


def iter_datasets(args):
    """Yield ``(source, X, labels, splits)`` for each source that ``args`` selects."""
    if args.survival:
        for source in SURVIVAL_SOURCES:
            yield source, *load_survival_source(source)
    elif args.rare:
        for source in args.sources or RARE_OUTCOMES:
            yield source, *load_rare_outcome(source, args.quick)
    else:
        for source in args.sources or SOURCES:
            yield source, *load_source(source, args.quick)


def summarize_classifier_scores(records):
    table = pd.DataFrame(records).groupby("Task", sort=False).mean()
    best_baseline_auroc = table[[BOOSTING_BASELINE, LOGISTIC_BASELINE]].max(axis=1)
    table.insert(1, DIFFERENCE_FROM_BASELINE, table["AUROC"] - best_baseline_auroc)
    table.loc["Mean"] = table.mean()
    return table


def summarize_survival_scores(records):
    table = pd.DataFrame(records).groupby("Data", sort=False).mean()
    # Selecting the penalty on the test folds favours the baseline.
    table["Ridge Cox"] = table[list(COX_PENALTIES)].max(axis=1)
    return table[[SURVIVAL_MODEL, "Ridge Cox"]]


def parse_arguments():
    parser = make_argument_parser(__doc__)
    parser.add_argument("sources", nargs="*", help=", ".join(SOURCES))
    parser.add_argument("--quick", action="store_true", help="one seed and fewer subjects")
    parser.add_argument("--rare", action="store_true", help="retain one event in ten")
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--survival", action="store_true", help="score CAATSurvival")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME=VALUE", help="parameters of the predictor"
    )
    return parser.parse_args()


def main():
    args = parse_arguments()
    parameters = parse_parameters(args.set)
    seeds = SEEDS[:1] if args.quick else SEEDS
    evaluate = evaluate_survival_model if args.survival else evaluate_classifier
    summarize = summarize_survival_scores if args.survival else summarize_classifier_scores
    results = Parallel(args.jobs, verbose=5)(
        delayed(evaluate)(*arguments, parameters)
        for arguments in iter_splits(iter_datasets(args), seeds)
    )
    table = summarize([record for result in results for record in result])
    print(format_markdown_table(table.round(4).fillna("")))


if __name__ == "__main__":
    main()
