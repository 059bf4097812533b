"""Selection, alignment, truncation and pickling of a cohort."""

import pickle
from dataclasses import FrozenInstanceError

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import train_test_split

from sklearn_caat import Cohort

ROLES = {"subject": "id", "time": "t", "variable": "name", "value": "value"}


def list_rows(X):
    """Return each sample's (time, variable, value) rows, by a slow reference loop."""
    events = X.events
    return [
        [
            (
                events.time[i],
                X.variables.name[events.variable[i]],
                X.strings[events.token[i]] if events.token[i] >= 0 else events.value[i],
            )
            for i in range(start, stop)
        ]
        for start, stop in zip(events.start, events.stop, strict=True)
    ]


@pytest.fixture(scope="module")
def events():
    rng = np.random.default_rng(0)
    row_count = 2000
    name = rng.choice(["hr", "eyes", "note"], row_count)
    value = rng.integers(50, 150, row_count).astype(object)
    value[name == "eyes"] = rng.choice(["open", "shut"], np.sum(name == "eyes"))
    value[name == "note"] = [f"seen on round {i} today" for i in range(np.sum(name == "note"))]
    ids = [f"p{i}" for i in rng.integers(0, 20, row_count)]
    return pd.DataFrame(
        {"id": ids, "t": rng.integers(0, 40, row_count), "name": name, "value": value}
    )


@pytest.fixture(scope="module")
def X(events):
    ids = events["id"].unique()
    static = pd.DataFrame({"age": np.arange(20), "patient": np.arange(20) // 2}, index=ids)
    return Cohort.from_long(events, **ROLES, static=static, groups="patient")


def test_rows_match_a_reference_sort(events):
    X = Cohort.from_long(events, **ROLES)
    assert X.subjects.tolist() == events["id"].unique().tolist()
    for subject, rows in zip(X.subjects, list_rows(X), strict=True):
        subject_events = events[events["id"] == subject].drop(columns="id")
        assert rows == sorted(set(subject_events.itertuples(index=False, name=None)))


def test_cohort_is_invariant_to_row_order(events):
    expected = Cohort.from_long(events.sort_values("id"), **ROLES)
    actual = Cohort.from_long(events[::-1].sort_values("id", kind="stable"), **ROLES)
    assert joblib.hash(actual) == joblib.hash(expected)


@pytest.mark.parametrize(
    "key", [[3, 1, 3], slice(2, 9, 3), np.arange(20) % 2 == 0, [], [-1], np.array([4], "u1")]
)
def test_indexing_matches_array_indexing(X, key):
    indices = np.arange(20)[key]
    rows = list_rows(X)
    for subset in X[key], X[key, ...]:
        assert list_rows(subset) == [rows[i] for i in indices]
        assert subset.subjects.equals(X.subjects[indices])
        assert subset.groups.tolist() == X.groups[indices].tolist()
        assert len(subset.lengths) == len(indices)
        assert list_rows(pickle.loads(pickle.dumps(subset))) == list_rows(subset)


def test_boolean_series_is_matched_by_id(X):
    mask = pd.Series(X.subjects == "p3", X.subjects)[::-1]
    assert X[mask].subjects.tolist() == ["p3"]


@pytest.mark.parametrize("key", ["p1", [0.5], [20], [True], [[0]]])
def test_invalid_key_raises_index_error(X, key):
    with pytest.raises(IndexError):
        X[key]


def test_train_test_split_preserves_each_record(X):
    train, test = train_test_split(X, random_state=0)
    expected = dict(zip(X.subjects, list_rows(X), strict=True))
    actual = dict(
        zip([*train.subjects, *test.subjects], list_rows(train) + list_rows(test), strict=True)
    )
    assert actual == expected


def test_align_matches_by_id(X):
    y = pd.Series(np.arange(21), [*sorted(X.subjects), "extra"])
    assert X.align(y).tolist() == [y[subject] for subject in X.subjects]
    X.check_label_order(X.align(y))
    with pytest.raises(ValueError, match=r"X\.align"):
        X.check_label_order(y[:20])
    with pytest.raises(ValueError, match="3 labels"):
        X.check_label_order([0, 1, 0])
    with pytest.raises(ValueError, match="no entry for 1 of 20"):
        X.align(y[1:])
    with pytest.raises(ValueError, match="repeated"):
        X.align(pd.concat([y, y]))
    with pytest.raises(TypeError, match="never by position"):
        X.align(list(range(20)))


def test_integer_ids_match_strings_unless_zero_padded():
    X = Cohort.from_wide(pd.DataFrame({"id": [7, 8], "t": 0, "x": 1}), subject="id", time="t")
    assert X.align(pd.Series({"8": "b", "007": "c", "7 ": "a"})).tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="lost leading zeros"):
        X.align(pd.Series({"8": "b", "007": "c"}))


@pytest.mark.parametrize("y", [None, np.arange(20) // 10, np.linspace(0, 1, 20), np.arange(20)])
def test_folds_are_grouped_by_patient(X, y):
    folds = X.folds(y)
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(20))
    for train, test in folds:
        assert not set(X.groups[train]) & set(X.groups[test])


def test_folds_are_stratified(events):
    y = np.arange(20) < 5
    assert [y[test].sum() for _, test in Cohort.from_long(events, **ROLES).folds(y)] == [1] * 5


def test_truncation_matches_a_reference_filter(X):
    rows = list_rows(X)
    times = pd.Series(np.arange(20) * 2 - 1, X.subjects)

    def filter_rows(sample_indices, cutoffs):
        return [
            [row for row in rows[i] if row[0] <= t]
            for i, t in zip(sample_indices, cutoffs, strict=True)
        ]

    assert list_rows(X.until(7)) == filter_rows(range(20), [7] * 20)
    assert list_rows(X.until(7).until(30)) == filter_rows(range(20), [7] * 20)
    assert list_rows(X.until(times[::-1])) == filter_rows(range(20), times)
    starts = [min(row[0] for row in record if row[1] != "age") for record in rows]
    assert list_rows(X.first(5)) == filter_rows(range(20), np.add(starts, 5))
    samples = X.at(X.subjects[[2, 2, 0]], [30, -1, 4])
    assert list_rows(samples) == filter_rows([2, 2, 0], [30, -1, 4])
    assert samples.lengths[1] == 0
    assert np.shares_memory(samples.events.time, X.events.time)


def test_labels_after_at_are_matched_by_subject_and_time(X):
    samples = X.at(["p1", "p1"], [9, 3])
    y = pd.Series({("p1", 3): "early", ("p1", 9): "late"})
    assert samples.align(y).tolist() == ["late", "early"]
    assert samples.groups[0] == samples.groups[1]
    assert len(X.at([], [])) == 0


def test_first_includes_a_boundary_event_despite_rounding():
    visits = pd.DataFrame({"id": 1, "t": [0.7, 0.8, 0.9], "x": [1, 2, 3]})
    assert Cohort.from_wide(visits, subject="id", time="t").first(0.1).lengths.tolist() == [2]


def test_truncation_uses_the_time_zone():
    t = pd.to_datetime(["2024-03-30 12:00", "2024-03-31 13:00"]).tz_localize("Europe/Paris")
    X = Cohort.from_wide(pd.DataFrame({"id": 1, "t": t, "x": [1, 2]}), subject="id", time="t")
    assert X.first("24h").lengths.tolist() == [2]
    assert X.until("2024-03-31 12:59").lengths.tolist() == [1]
    assert X.until("2024-03-31T11:00Z").lengths.tolist() == [2]
    assert X.at([1], t[1:]).index[0] == (1, t[1])
    with pytest.raises(ValueError, match="no unit"):
        X.first(24)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda X: X.first("24h"), "time_unit"),
        (lambda X: X.first(-1), "not negative"),
        (lambda X: X.until("2024-01-01"), "holds dates"),
        (lambda X: X.until(np.nan), "no time"),
        (lambda X: X.at(["nobody"], [1]), "not in the cohort"),
        (lambda X: X.at(["p1"], [1, 2]), "a time for each"),
        (lambda X: X[[0, 0]].at(["p1"], [1]), "repeats subjects"),
        (np.asarray, "raw records"),
    ],
)
def test_invalid_operation_raises(X, operation, message):
    with pytest.raises(ValueError, match=message):
        operation(X)


def test_describe_counts_only_rows_before_the_cutoff(X, events):
    by_variable = events[events["t"] <= 1].drop_duplicates().groupby("name")["id"]
    table = X.until(1).describe()
    assert table["kind"].to_dict() == {
        "eyes": "categorical",
        "hr": "numeric",
        "note": "text",
        "age": "numeric",
    }
    assert table["count"].drop("age").to_dict() == by_variable.size().to_dict()
    assert table["coverage"].drop("age").to_dict() == (by_variable.nunique() / 20).to_dict()
    assert table.loc["age", "modality"] == "static"


def test_hash_is_unchanged_by_inspection_and_pickling(X):
    for cohort in X, X[[5, 2]], X.at(["p1", "p1"], [9, 3]):
        initial_hash = joblib.hash(cohort)
        assert len(cohort.describe()) == 4
        assert cohort.lengths.all()
        assert (
            joblib.hash(cohort) == initial_hash == joblib.hash(pickle.loads(pickle.dumps(cohort)))
        )
    assert joblib.hash(X[[0]]) != joblib.hash(X[[1]])


def test_pickle_stores_only_referenced_rows_without_duplicates(X):
    subset = X.at(["p1", "p4", "p1", "p1"], [9, 3, -1, 20])
    loaded = pickle.loads(pickle.dumps(subset))
    assert list_rows(loaded) == list_rows(subset)
    assert len(loaded.events.time) == subset.events.sizes[[1, 3]].sum()
    assert set(loaded.strings) == {
        row[2] for record in list_rows(subset) for row in record if type(row[2]) is str
    }


def test_pickled_subset_of_arrays_is_small():
    X = Cohort.from_arrays({"x": np.random.default_rng(0).normal(size=(200, 20, 8))})
    subset = X[[7, 3]].until(9)
    assert len(pickle.dumps(subset)) < len(pickle.dumps(X)) / 20
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(subset)), subset)


def test_cohort_is_immutable(X):
    for cohort in X.until(3), pickle.loads(pickle.dumps(X.until(3), protocol=4)):
        arrays = [*vars(cohort.events).values(), *vars(cohort.variables).values()]
        for array in [*arrays, cohort.groups, cohort.strings, cohort.cutoffs]:
            assert not array.flags.writeable
    with pytest.raises(FrozenInstanceError):
        X.groups = None


def test_row_numbers_of_a_label_table_are_not_used_as_subject_ids():
    visits = pd.DataFrame({"id": [1, 1, 2, 2], "day": [0, 5, 0, 5], "hr": [70, 75, 80, 85]})
    labels = pd.DataFrame({"id": [1, 1, 2, 2], "time": [1, 6, 1, 6], "ill": [0, 1, 0, 0]})
    X = Cohort.from_wide(visits, subject="id", time="day").at(labels["id"], labels["time"])
    for y in labels["ill"], labels.set_index("id")["ill"]:
        with pytest.raises(ValueError, match=r"\(subject, time\)"):
            X.align(y)
    with pytest.raises(ValueError, match=r"\(subject, time\)"):
        X.check_label_order(labels["ill"])
    for keys in ["id", "time"], ["time", "id"]:
        assert X.align(labels[::-1].set_index(keys)["ill"]).tolist() == [0, 1, 0, 0]
    assert X.align(pd.Series({2: 0, 1: 1})).tolist() == [1, 1, 0, 0]


def test_at_matches_times_by_id_to_a_series_of_subjects():
    visits = pd.DataFrame({"id": [0, 1, 2], "t": 0, "x": [1, 2, 3]})
    X = Cohort.from_wide(visits, subject="id", time="t")
    times = pd.Series([1, 5, 9], pd.Index([0, 1, 2], name="id"))
    assert X.at(pd.Series([2, 0, 1]), times).index.tolist() == [(2, 9), (0, 1), (1, 5)]


def test_value_listed_in_missing_does_not_start_a_record():
    visits = pd.DataFrame({"id": 1, "t": [0, 10, 12, 20], "hr": [-999, 70, 71, 72]})
    wide = Cohort.from_wide(visits, subject="id", time="t", missing=-999)
    long = Cohort.from_long(visits.melt(["id", "t"], var_name="name"), **ROLES, missing=-999)
    assert wide.first(5).cutoffs.tolist() == long.first(5).cutoffs.tolist() == [15]


def test_with_modality_applies_the_options_and_checks_of_the_table():
    visits = pd.DataFrame({"id": [1, 2, 3], "t": 0, "x": [1, 2, 3]})
    X = Cohort.from_wide(visits, subject="id", time="t", missing=-999)
    row_keys = {"subjects": [1, 2, 3], "times": [1, 1, 1]}
    extended = X.with_modality("scan", [[-999, 1], [2, 3], [4, 5]], **row_keys)
    assert extended.describe().loc["scan_0", "count"] == 2
    with pytest.raises(ValueError, match="'scan_0' holds dates"):
        X.with_modality("scan", [[20240101], [20240317], [20241130]], **row_keys)
    with pytest.raises(ValueError, match="new name"):
        X.with_modality("static", np.ones((3, 1)), **row_keys)
