"""The boosting and logistic baselines. They share no feature code with the package."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scoring import System
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, QuantileTransformer

from sklearn_caat.evaluation import make_boosting
from sklearn_caat.evaluation._baselines import make_logistic_regression

BOOSTING_BASELINE = "Boosting baseline"
LOGISTIC_BASELINE = "Logistic baseline"
DIFFERENCE_FROM_BASELINE = "Difference from the better baseline"

MIN_SUBJECT_COUNT = 5  # of a code or a word
MAX_BOOSTING_TOKEN_COUNT = 500
TF_IDF_WEIGHT = 3
MAX_NORMAL_SCORE = 3
LOGISTIC_PENALTY = 20


@dataclass(frozen=True)
class RawFeatures:
    """The features of a cohort that need no fitting."""

    numeric: pd.DataFrame  # a row per sample
    code_counts: pd.Series  # indexed by (sample, code)
    notes: pd.Series  # each sample's concatenated text


def make_baseline_systems(X_train, X_test, seed):
    """Return both baselines by name. Their features are fitted on ``X_train`` only."""
    train = _extract_raw_features(X_train)
    test = _extract_raw_features(X_test)
    train_numeric, test_numeric = _select_varying_columns(train.numeric, test.numeric)
    train_tokens, test_tokens = _vectorize_tokens(train, test)

    frequency_order = np.argsort(-train_tokens.getnnz(axis=0), kind="stable")
    frequent_indices = frequency_order[:MAX_BOOSTING_TOKEN_COUNT]
    # With few labelled rows a column can be entirely missing, on which boosting fails.
    selector = ColumnTransformer([("observed", FunctionTransformer(), _find_observed_columns)])
    boosting = System(
        make_pipeline(selector, make_boosting(seed)[-1]),
        np.hstack([train_numeric, train_tokens[:, frequent_indices].toarray()]),
        np.hstack([test_numeric, test_tokens[:, frequent_indices].toarray()]),
    )

    train_scores, test_scores = _compute_normal_scores(train_numeric, test_numeric)
    logistic = System(
        make_logistic_regression(LOGISTIC_PENALTY),
        sparse.hstack([train_scores, train_tokens], format="csr"),
        sparse.hstack([test_scores, test_tokens], format="csr"),
    )
    return {BOOSTING_BASELINE: boosting, LOGISTIC_BASELINE: logistic}


def _build_event_table(X):
    events = X.events
    row_indices = events.get_row_indices()
    variable_indices = events.variable[row_indices]
    strings = np.append(X.strings, ["", ""])  # the string indices -2 and -1 mean no text
    return pd.DataFrame(
        {
            "sample": events.get_sample_indices(),
            "time": events.time[row_indices],
            "name": X.variables.name[variable_indices],
            "kind": X.variables.kind[variable_indices],
            "value": events.value[row_indices].astype(float),
            "text": strings[events.token[row_indices]],
        }
    )


def _extract_raw_features(X):
    events = _build_event_table(X)
    samples = pd.RangeIndex(len(X))
    timed_mask = np.isfinite(events["time"])
    numeric_mask = events["kind"].eq("numeric") & events["value"].notna()
    text_mask = events["kind"].eq("text")

    statistics = _summarize_measurements(events[numeric_mask & timed_mask], samples)
    static_events = events[numeric_mask & ~timed_mask]
    static_covariates = static_events.pivot(index="sample", columns="name", values="value")
    times = events[timed_mask].groupby("sample")["time"]
    time_statistics = times.agg(["size", "nunique", "min", "max"])

    code_events = events[~numeric_mask & ~text_mask]
    code_values = code_events["text"] + code_events["value"].fillna(0).astype("str")
    codes = code_events["name"] + "=" + code_values
    notes = events[text_mask].groupby("sample")["text"].agg(" ".join)
    return RawFeatures(
        numeric=pd.concat([statistics, static_covariates, time_statistics], axis=1),
        code_counts=codes.groupby([code_events["sample"], codes]).size(),
        notes=notes.reindex(samples).fillna(""),
    )


def _summarize_measurements(events, samples):
    """Return a row per sample, with seven statistics of each variable."""
    values = events.groupby(["sample", "name"])["value"]
    statistics = values.agg(["mean", "min", "max", "first", "last", "count"])
    statistics = statistics.assign(std=values.std(ddof=0)).unstack().reindex(samples)
    count_columns = [column for column in statistics if column[0] == "count"]
    statistics = statistics.fillna(dict.fromkeys(count_columns, 0))
    return statistics.set_axis(map(str, statistics), axis=1)


def _select_varying_columns(train_table, test_table):
    """Return both tables as arrays of the columns that vary in ``train_table``."""
    columns = train_table.columns[train_table.nunique() > 1]
    return [table.reindex(columns=columns).to_numpy(float) for table in (train_table, test_table)]


def _vectorize_tokens(train, test):
    """Return sparse training and test matrices: log counts of codes, then TF-IDF of words."""
    subject_counts = train.code_counts.groupby(level=1).size()
    vocabulary = subject_counts.index[subject_counts >= MIN_SUBJECT_COUNT]
    matrices = [_build_code_matrix(features, vocabulary) for features in (train, test)]
    if train.notes.eq("").all():
        return matrices
    vectorizer = TfidfVectorizer(min_df=MIN_SUBJECT_COUNT, sublinear_tf=True).fit(train.notes)
    return [
        sparse.hstack([matrix, TF_IDF_WEIGHT * vectorizer.transform(features.notes)], format="csr")
        for matrix, features in zip(matrices, (train, test), strict=True)
    ]


def _build_code_matrix(features, vocabulary):
    counts = features.code_counts
    row_indices = counts.index.get_level_values(0)
    column_indices = vocabulary.get_indexer(counts.index.get_level_values(1))
    in_vocabulary_mask = column_indices >= 0
    log_counts = np.log1p(counts.to_numpy()[in_vocabulary_mask])
    coordinates = row_indices[in_vocabulary_mask], column_indices[in_vocabulary_mask]
    shape = len(features.notes), len(vocabulary)
    return sparse.csr_matrix((log_counts, coordinates), shape=shape)


def _compute_normal_scores(train_table, test_table):
    """Return both tables as clipped and halved normal scores, with 0 for a missing value."""
    if not train_table.size:
        return train_table, test_table
    transformer = make_pipeline(
        QuantileTransformer(n_quantiles=100, output_distribution="normal", subsample=None),
        SimpleImputer(strategy="constant", fill_value=0),
    ).fit(train_table)
    return [
        transformer.transform(table).clip(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE) / 2
        for table in (train_table, test_table)
    ]


def _find_observed_columns(table):
    return ~np.isnan(table).all(axis=0)
