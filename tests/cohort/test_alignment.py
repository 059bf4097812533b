"""Values per subject are matched by id, and patient overlap between splits is detected."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline

from sklearn_caat import CAATClassifier, Cohort, StepVectorizer, SummaryFeatures
from tests.support.cohorts import make_fast_embedder
from tests.support.visits import (
    START,
    TABLES,
    build_cohort,
    embed_file,
    fit_file,
    simulate_visits,
    write_table,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SOURCES = [*TABLES, "meds"]
IDS = 101 + np.arange(12)
COVARIATES = pd.DataFrame({"id": IDS, "height": IDS + 50.0}).sample(frac=1, random_state=0)
CUTOFFS = pd.Series(START + pd.to_timedelta(IDS % 4, "h"), pd.Index(IDS, name="id"))[::-1]


def compute_heights(X):
    features = SummaryFeatures().set_output(transform="pandas").fit_transform(X)
    return features.filter(like="height").iloc[:, 0].tolist()


def get_subject_ids(source):
    return np.arange(len(IDS)) if source == "arrays" else IDS


def pad_with_zeros(ids):
    return ids.astype("str").str.zfill(6)


@pytest.fixture
def X():
    return build_cohort("wide", simulate_visits(12), None)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("input_type", ["column", "index", "csv", "parquet", "repeated rows"])
def test_static_covariates_are_matched_by_id(source, input_type, tmp_path):
    covariates = COVARIATES.rename(columns={"id": "SUBJECT_ID" if source == "meds" else "ID"})
    if input_type in ("csv", "parquet"):
        covariates = write_table(covariates, tmp_path, input_type)
    elif input_type != "column":
        covariates = (
            covariates.set_index(covariates.columns[0])
            if input_type == "index"
            else pd.concat([covariates] * 2)
        )
    assert compute_heights(
        build_cohort(source, simulate_visits(12), tmp_path, static=covariates)
    ) == list(IDS + 50)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("as_file", [False, True])
def test_different_static_id_column_requires_static_subject(source, as_file, tmp_path):
    covariates = COVARIATES.rename(columns={"id": "person"})
    covariates = write_table(covariates, tmp_path) if as_file else covariates
    with pytest.raises(ValueError, match="static_subject="):
        build_cohort(source, simulate_visits(12), tmp_path, static=covariates)
    X = build_cohort(
        source, simulate_visits(12), tmp_path, static=covariates, static_subject="person"
    )
    assert compute_heights(X) == list(IDS + 50)


def test_command_line_restores_the_static_id_column(tmp_path):
    path = write_table(simulate_visits(12), tmp_path)
    covariates = COVARIATES.rename(columns={"id": "person"})
    shuffled = write_table(covariates, tmp_path)
    ordered = write_table(covariates.sort_index(), tmp_path)
    with pytest.raises(ValueError, match="--static-subject"):
        fit_file(path, "--static", shuffled)
    model = fit_file(path, "--static", shuffled, "--static-subject", "person")
    pd.testing.assert_frame_equal(
        *(embed_file(model, path, "--static", file) for file in (shuffled, ordered))
    )


@pytest.mark.parametrize("source", SOURCES)
def test_conflicting_static_rows_raise(source, tmp_path):
    covariates = pd.concat([COVARIATES, COVARIATES[:1].assign(height=3)])
    with pytest.raises(ValueError, match="height"):
        build_cohort(source, simulate_visits(12), tmp_path, static=covariates.set_index("id"))


@pytest.mark.parametrize("source", ["wide", "long csv", "convert"])
@pytest.mark.parametrize("id_format", ["{}", " {} ", "{}.0"])
@pytest.mark.parametrize("table_name", ["events", "static"])
def test_id_spellings_match_across_tables(source, id_format, table_name, tmp_path):
    tables = {"events": simulate_visits(12), "static": COVARIATES.copy()}
    tables[table_name]["id"] = tables[table_name]["id"].map(id_format.format)
    X = build_cohort(source, tables["events"], tmp_path, static=tables["static"])
    assert compute_heights(X) == list(IDS + 50)
    assert X.align(COVARIATES)["height"].tolist() == list(IDS + 50)


@pytest.mark.parametrize("source", ["wide", "long", "csv"])
def test_id_spellings_match_within_a_column(source, tmp_path):
    table = simulate_visits(12)
    table["id"] = [[i, str(i), f"{i} ", float(i)][k % 4] for k, i in enumerate(table["id"])]
    assert build_cohort(source, table, tmp_path).lengths.tolist() == [4] * 12


@pytest.mark.parametrize("source", TABLES)
@pytest.mark.parametrize("table_name", ["events", "static"])
def test_ids_with_lost_leading_zeros_raise(source, table_name, tmp_path):
    tables = {"events": simulate_visits(12), "static": COVARIATES.copy()}
    tables[table_name]["id"] = pad_with_zeros(tables[table_name]["id"])
    with pytest.raises(ValueError, match="zeros"):
        build_cohort(
            source, tables["events"], tmp_path, static=write_table(tables["static"], tmp_path)
        )


@pytest.mark.parametrize("source", TABLES)
def test_leading_zeros_in_both_tables_are_preserved(source, tmp_path):
    table, covariates = (
        t.assign(id=pad_with_zeros(t["id"])) for t in (simulate_visits(12), COVARIATES)
    )
    X = build_cohort(source, table, tmp_path, static=write_table(covariates, tmp_path))
    assert (X.subjects[0], compute_heights(X)) == ("000101", list(IDS + 50))
    for call in lambda: X.align(COVARIATES), lambda: X.until(CUTOFFS), lambda: X.at(IDS, START):
        with pytest.raises(ValueError, match="zeros"):
            call()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 3 * 10**7), ("float64", 10**17)])
def test_rounded_float_ids_raise(source, dtype, offset, tmp_path):
    table = simulate_visits(12)
    table["id"] = (table["id"] + offset).astype(dtype)
    if "csv" in source and dtype == "float32":  # as NumPy writes them since 2.3
        table["id"] = table["id"].map("{:.7e}".format)
    with pytest.raises(ValueError, match=r"digits|rounded"):
        build_cohort(source, table, tmp_path)


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 3 * 10**7), ("float64", 10**17)])
def test_integer_ids_converted_from_floats_raise(dtype, offset):
    table, covariates = (
        t.assign(id=t["id"] * 1001 + offset) for t in (simulate_visits(12), COVARIATES)
    )
    covariates["id"] = covariates["id"].astype(dtype).astype("int64")
    with pytest.raises(ValueError, match="digits"):
        build_cohort("wide", table, None, static=covariates)


def test_ids_match_across_shards_with_different_dtypes(tmp_path):
    events = simulate_visits(12).melt(["id", "t"])
    shards = events[:48], events[48:].astype({"id": "str"})
    for i, order in enumerate([shards, shards[::-1]]):
        paths = [write_table(shard, tmp_path, "parquet") for shard in order]
        roles = {"subject": "id", "time": "t", "variable": "variable", "value": "value"}
        assert len(Cohort.convert(paths, tmp_path / f"cohort{i}", **roles)) == 12


@pytest.mark.parametrize("operation", ["align", "until", "at", "mask", "groups", "static"])
def test_row_number_index_that_includes_all_ids_raises(operation):
    table = simulate_visits(12).eval("id = id - 100")
    X = build_cohort("wide", table, None)
    times = pd.Series([START] * 20)
    operations = {
        "align": lambda: X.align(times),
        "until": lambda: X.until(times),
        "at": lambda: X.at(X.subjects, times[:12]),
        "mask": lambda: X[times.notna()],
        "groups": lambda: build_cohort("wide", table, None, groups=pd.Series(range(20))),
        "static": lambda: build_cohort(
            "wide", table, None, static=pd.DataFrame({"age": range(20)})
        ),
    }
    with pytest.raises(ValueError, match="row numbers"):
        operations[operation]()


def test_unnamed_index_of_exactly_the_ids_is_accepted(X):
    labels = pd.Series(IDS % 3, IDS)[::-1]
    assert X.align(labels).tolist() == list(IDS % 3)
    assert X[:5].align(labels.rename_axis("id")).tolist() == list(IDS[:5] % 3)


@pytest.mark.parametrize("input_type", ["series", "table"])
def test_cutoffs_are_matched_by_id(X, input_type):
    times = CUTOFFS if input_type == "series" else CUTOFFS.reset_index(name="when")
    assert X.until(times).lengths.tolist() == list(IDS % 4 + 1)
    assert X.at(IDS, times).lengths.tolist() == list(IDS % 4 + 1)


def test_at_accepts_two_columns_of_one_table(X):
    table = CUTOFFS.reset_index(name="when").sample(20, replace=True, random_state=0)
    assert X.at(table["id"], table["when"]).lengths.tolist() == list(table["id"] % 4 + 1)


def test_shuffled_labels_are_matched_by_subject_and_time_after_at(X):
    pairs = simulate_visits(12)[["id", "t", "pulse"]]
    samples = X.at(pairs["id"], pairs["t"])
    labels = pairs.sample(frac=1, random_state=0).set_index(["id", "t"])["pulse"]
    assert samples.align(labels).tolist() == pairs["pulse"].tolist()


@pytest.mark.parametrize("source", [*SOURCES, "arrays"])
def test_groups_are_matched_by_id(source, tmp_path):
    groups = pd.Series(IDS // 3, get_subject_ids(source))[::-1]
    X = build_cohort(source, simulate_visits(12), tmp_path, groups=groups)
    assert X.groups.tolist() == list(IDS // 3)


@pytest.mark.parametrize(
    "model", [SummaryFeatures(), make_fast_embedder(max_epochs=0), CAATClassifier()]
)
def test_labels_in_another_order_raise(X, model):
    with pytest.raises(ValueError, match="align"):
        clone(model).fit(X, pd.Series(IDS % 2, IDS)[::-1])


@pytest.fixture(params=["convert", "arrays", "at"])
def stays(request, tmp_path):
    """Twelve samples, of which each consecutive pair belongs to one patient."""
    if request.param == "at":
        times = START + pd.to_timedelta([1, 3] * 6, "h")
        return build_cohort("wide", simulate_visits(6), None).at(IDS[:6].repeat(2), times)
    groups = pd.Series(np.arange(12) // 2, get_subject_ids(request.param))
    return build_cohort(request.param, simulate_visits(12), tmp_path, groups=groups)


EVEN = np.arange(0, 12, 2)
ODD = np.arange(1, 12, 2)
SPLITS = {
    "plain": lambda X: (X[EVEN], X[ODD]),
    "take": lambda X: (X.take(EVEN), X.take(ODD)),
    "copied": lambda X: (copy.deepcopy(X[EVEN]), copy.deepcopy(X)[ODD]),
    "pickled": lambda X: pickle.loads(pickle.dumps((X[EVEN], X[ODD]))),
    "bootstrap": lambda X: (X[[*EVEN, 0, 0]], X[[*ODD, 1]]),
    "a sample on both sides": lambda X: (X[EVEN], X[[*ODD, 0]]),
    "oversampled first": lambda X: (X[[*range(12), 0]][EVEN], X[[*range(12), 0]][ODD]),
    "in two steps": lambda X: (X[:10][EVEN[:5]], X[:10][ODD[:5]]),
    "from different selections": lambda X: (X[:8][EVEN[:4]], X[ODD]),
    "truncated": lambda X: (X[EVEN].until(3 if X.is_sequences else START), X[ODD]),
    "one patient": lambda X: (X[:7], X[7:]),
}


@pytest.mark.parametrize("split", SPLITS)
def test_patient_overlap_raises_unless_allowed(stays, split):
    train, test = SPLITS[split](stays)
    model = SummaryFeatures().fit(train, np.arange(len(train)) % 2)
    with pytest.raises(ValueError, match="allow_shared_patients"):
        pickle.loads(pickle.dumps(model)).transform(test)
    train, test = SPLITS[split](stays.allow_shared_patients())
    assert len(model.fit(train, np.arange(len(train)) % 2).transform(test)) == len(test)


@pytest.mark.parametrize("model", [StepVectorizer(), make_fast_embedder(max_epochs=0)])
def test_supervised_transformers_detect_patient_overlap(stays, model):
    with pytest.raises(ValueError, match="patient"):
        clone(model).fit(stays[EVEN], [0, 1] * 3).transform(stays[ODD])


def test_label_table_split_by_rows_raises(X):
    labels = simulate_visits(12)
    train, test = (X.at(subset["id"], subset["t"]) for subset in (labels[::2], labels[1::2]))
    with pytest.raises(ValueError, match="patient"):
        SummaryFeatures().fit(train, np.arange(24) % 2).transform(test)


def test_allow_shared_patients_persists_through_at(X):
    labels = simulate_visits(12).sort_values("t")
    samples = X.allow_shared_patients().at(labels["id"], labels["t"])
    model = SummaryFeatures().fit(samples[:24], np.arange(24) % 2)
    assert len(model.transform(samples[24:])) == 24


def test_grouped_splits_and_training_samples_are_accepted(stays):
    y = np.arange(12) % 2
    model = make_pipeline(SummaryFeatures(), "passthrough")
    for train, test in [*stays.folds(y, 3), *GroupKFold(2).split(y, y, stays.groups)]:
        model.fit(stays[train], y[train])
        for subset in stays[test], stays[train][:3], stays[test][:1], stays:
            assert len(model.transform(subset)) == len(subset)
    model.fit(stays[EVEN], y[:6])
    assert len(model.transform(stays[EVEN][:2])) == 2


def test_cross_validation_by_rows_raises(stays):
    model = make_pipeline(make_fast_embedder(max_epochs=0), SummaryFeatures(), LogisticRegression())
    folds = KFold(2, shuffle=True, random_state=0)
    with pytest.raises(ValueError, match="patient"):
        cross_val_score(model, stays, np.arange(12) // 2 % 2, cv=folds, error_score="raise")


def test_row_number_index_raises_if_a_column_has_the_same_ids():
    X = Cohort.from_wide(pd.DataFrame({"id": range(12), "t": 0, "hr": 1}), subject="id", time="t")
    labels = pd.DataFrame({"patient": np.roll(range(12), 1), "y": np.arange(12) % 2})
    with pytest.raises(ValueError, match="row numbers"):
        X.align(labels)
    assert X.align(labels.set_index("patient")["y"]).tolist() == [1, 0] * 6


def test_ids_that_differ_in_letter_case_raise():
    visits = pd.DataFrame({"id": ["p1", "p2"], "t": 0, "hr": 1})
    covariates = pd.DataFrame({"id": ["p1", "P2"], "age": [50, 60]})
    with pytest.raises(ValueError, match="letter case"):
        Cohort.from_wide(visits, subject="id", time="t", static=covariates)
