"""`Cohort.combine` equals reading the concatenated table, and exported tables round-trip."""

import pickle

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import Cohort
from tests.support.cohorts import (
    ROLES,
    assert_embeddings_close,
    make_fast_embedder,
    make_long_cohort,
    simulate_cohort,
    simulate_tables,
)
from tests.support.records import list_events


def list_records(X):
    return {subject: sorted(list_events(X, i), key=repr) for i, subject in enumerate(X.subjects)}


def make_static_cohort(table, **options):
    options.setdefault("static", [name for name in table if name not in ("id", "patient")])
    return Cohort.from_wide(pd.DataFrame(table), subject="id", time=None, **options)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("split_column", ["name", "id", "t"])
def test_combine_inverts_any_partition_of_a_table(seed, split_column):
    events, static = simulate_tables(30, seed=seed)
    level_indices = pd.factorize(events[split_column])[0]
    part_indices = (
        np.random.default_rng(seed).permutation(level_indices.max() + 1)[level_indices] % 2
    )
    parts = [make_long_cohort(table) for _, table in events.groupby(part_indices)]
    X = Cohort.combine([*parts, make_static_cohort(static.reset_index(names="id"))])
    expected = make_long_cohort(events, static=static)
    assert list_records(X) == list_records(expected)
    columns = ["kind", "modality", "count"]
    assert X.describe()[columns].sort_index().equals(expected.describe()[columns].sort_index())
    model = make_fast_embedder().fit(expected)
    same_order = X.subjects.get_indexer(expected.subjects)
    assert_embeddings_close(model.transform(X[same_order]), model.transform(expected))


def test_combine_uses_keys_as_modalities_and_keeps_all_subjects():
    labs = make_long_cohort([(1, 0, "crp", 3), (2, 1, "crp", 4)])
    drugs = make_long_cohort([("2", 0, "aspirin", None)])
    X = Cohort.combine(
        {"labs": labs, "drugs": drugs, "who": make_static_cohort({"id": [2, 3], "age": [5, 6]})}
    )
    assert X.subjects.tolist() == [1, 2, 3]
    assert X.describe()["modality"].to_dict() == {
        "crp": "labs",
        "aspirin": "drugs",
        "age": "static",
    }
    assert list_events(X, 1) == [(None, "age", 5), (0, "aspirin", None), (1, "crp", 4)]


def test_combine_aligns_groups_and_dense_modalities_by_subject():
    stays = make_static_cohort(
        {"id": [2, 1, 3], "patient": ["b", "a", "a"], "age": [1, 2, 3]}, groups="patient"
    )
    dense = make_long_cohort([(3, 0, "hr", 1), (2, 0, "hr", 2)])
    dense = dense.with_modality("omics", np.array([[7.0], [8.0]]), subjects=[2, 3], times=[1, 2])
    X = Cohort.combine([make_long_cohort([(1, 0, "crp", 3)]), dense, stays])
    assert dict(zip(X.subjects, X.groups, strict=True)) == {1: "a", 3: "a", 2: "b"}
    omics = X.to_events().query("variable.str.contains('omics')")
    assert omics[["id", "time", "value"]].to_numpy().tolist() == [[3, 2, 8], [2, 1, 7]]


DAY = pd.Timestamp("2024-01-31")
HEART_RATES = [(1, 0, "hr", 71), (2, 1, "hr", 80)]


@pytest.mark.parametrize(
    ("make_cohorts", "message"),
    [
        (
            lambda: [make_long_cohort(HEART_RATES), make_long_cohort([(1, DAY, "x", 1)])],
            "time axes differ.*numbers.*dates",
        ),
        (
            lambda: [
                make_long_cohort(HEART_RATES, time_unit="h"),
                make_long_cohort(HEART_RATES, time_unit="D"),
            ],
            "time axes differ",
        ),
        (
            lambda: [make_long_cohort(HEART_RATES, time_unit="h"), make_long_cohort(HEART_RATES)],
            "time axes differ",
        ),
        (
            lambda: [make_long_cohort([(1, t, "x", 1)]) for t in (DAY, DAY.tz_localize("UTC"))],
            "time_zone=",
        ),
        (
            lambda: [make_long_cohort(HEART_RATES), make_long_cohort([(1, 0, "hr", "fast")])],
            "'hr'.*kinds",
        ),
        (
            lambda: [make_long_cohort(HEART_RATES), make_long_cohort([(1, 0, "hr", None)])],
            "'hr'.*kinds",
        ),
        (
            lambda: [
                make_long_cohort([(1, 0, "w", "70 kg")]),
                make_long_cohort([(1, 1, "w", "150 lb")]),
            ],
            "unit",
        ),
        (
            lambda: [make_long_cohort(HEART_RATES), make_long_cohort([(8, 0, "crp", 1)])],
            "shares no id",
        ),
        (
            lambda: [make_long_cohort([("007", 0, "x", 1)]), make_long_cohort([(7, 0, "x", 1)])],
            "leading zeros",
        ),
        (
            lambda: [make_long_cohort(HEART_RATES).until(0), make_long_cohort(HEART_RATES)],
            "before any cut",
        ),
        (
            lambda: [make_long_cohort(HEART_RATES)[:1], make_long_cohort(HEART_RATES)],
            "is a selection",
        ),
        (
            lambda: [make_long_cohort([(i // 2, 0, name, 1)]) for i, name in enumerate("abcd")],
            "'3', '4' shares no",
        ),
        (
            lambda: [
                make_long_cohort(HEART_RATES, groups=pd.Series({1: "a", 2: "a"}))[:1],
                make_long_cohort(HEART_RATES),
            ],
            "before any",
        ),
        (
            lambda: [make_long_cohort(HEART_RATES), Cohort.from_arrays({"a": np.ones((2, 1, 1))})],
            "row numbers",
        ),
        (
            lambda: [
                make_static_cohort({"id": [1], "a b": [1]}),
                make_static_cohort({"id": [1], "A  b": [2]}),
            ],
            "changes",
        ),
        (lambda: [make_static_cohort({"id": [1], "age": [age]}) for age in (50, 60)], "age"),
        (
            lambda: [
                make_long_cohort(HEART_RATES),
                make_long_cohort(HEART_RATES, case_sensitive=True),
            ],
            "case_sensitive",
        ),
    ],
)
def test_combine_rejects_incompatible_cohorts(make_cohorts, message):
    cohorts = make_cohorts()
    with pytest.raises(ValueError, match=message):
        Cohort.combine(cohorts)


def test_combine_rejects_a_dataframe():
    with pytest.raises(TypeError, match="Build one from each table"):
        Cohort.combine([make_long_cohort(HEART_RATES), pd.DataFrame(HEART_RATES)])


def test_static_table_rejects_conflicting_values():
    with pytest.raises(ValueError, match="'age' changes"):
        make_static_cohort({"id": [1, 1], "age": [50, 60]})


@pytest.mark.parametrize("select", [lambda X: X, lambda X: X.first(4), lambda X: X[::-2]])
def test_exported_tables_rebuild_the_cohort(select):
    X = select(simulate_cohort())
    roles = {"subject": "id", "time": "time", "variable": "variable", "value": "value"}
    assert list_records(
        Cohort.from_long(X.to_events(), **roles, static=X.to_static())
    ) == list_records(X)


def test_to_events_preserves_value_text():
    values = [">60", "120/80", "not done", 5]
    X = make_long_cohort(
        [(1, DAY, name, value) for name, value in zip("abcd", values, strict=True)]
    )
    assert X.to_events()["value"].tolist() == values
    assert (X.to_events()["time"] == DAY).all()


def test_to_events_exports_each_samples_truncated_record():
    X = make_long_cohort([(1, 0, "hr", 71), (1, 5, "hr", 90)]).at([1, 1], [2, 6])
    table = X.to_events()
    assert table[["prediction_time", "value"]].to_numpy().tolist() == [[2, 71], [6, 71], [6, 90]]
    assert X.to_static().index.equals(X.index)


@pytest.mark.parametrize("source", ["table", "csv", "convert"])
def test_variable_name_joins_several_columns(source, tmp_path):
    table = pd.DataFrame(
        {"id": 1, "t": [0, 1, 2], "item": [50912.0, 50912, 7], "value": [1, 88, 3]}
    )
    table["unit"] = ["mg/dL", "umol/L", None]
    roles = ROLES | {"variable": ["item", "unit"]}
    table.astype({"item": int}).to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    X = {
        "table": lambda: Cohort.from_long(table, **roles),
        "csv": lambda: Cohort.read(tmp_path / "a.csv", **roles),
        "convert": lambda: Cohort.convert(tmp_path / "a.parquet", tmp_path / "b", **roles),
    }[source]()
    assert list_events(X, 0) == [(0, "50912//mg/dL", 1), (1, "50912//umol/L", 88), (2, "7", 3)]


@pytest.fixture
def visits():
    table = pd.DataFrame({"id": np.arange(120) // 3, "t": np.arange(120) % 3})
    return table.assign(hr=np.random.default_rng(0).normal(80, 9, 120), died=table["id"] % 2)


def make_wide_cohort(table, **options):
    return Cohort.from_wide(table, subject="id", time="t", **options)


@pytest.mark.parametrize("division", ["a file per visit", "a separate table"])
def test_label_leak_is_detected_across_combined_tables(visits, division):
    def build_combined(**options):
        if division == "a file per visit":
            return Cohort.combine(
                [make_wide_cohort(table, **options) for _, table in visits.groupby("t")]
            )
        died = make_long_cohort(visits.assign(name="died", value=visits["died"]), **options)
        return Cohort.combine([make_wide_cohort(visits.drop(columns="died")), died])

    with pytest.raises(ValueError, match="died"):
        make_fast_embedder().fit(build_combined())
    assert make_fast_embedder().fit(build_combined(numeric="died")).schema_.numeric == ()


def test_nullable_variables_are_inferred_per_table(visits):
    drugs = make_long_cohort(visits.assign(name="dialysis", value=None))
    visits["sbp"] = visits["hr"].mask(visits.index % 4 == 0)
    melted = make_long_cohort(visits.drop(columns="died").melt(["id", "t"], var_name="name"))
    for labs in melted, make_wide_cohort(visits, drop="died"):
        counts = Cohort.combine([labs, drugs]).describe()["count"]
        assert counts.to_dict() == {"dialysis": 120, "hr": 120, "sbp": 90}


def test_valueless_table_preserves_decimal_mark_and_missing_markers():
    labs = make_long_cohort([(1, 0, "k", "4,5"), (1, 1, "k", "-999")], missing=-999, decimal=",")
    schema = Cohort.combine([labs, make_long_cohort([(1, 0, "aspirin", None)])]).schema
    assert (schema.decimal_mark, schema.missing) == (",", (-999,))


def test_all_null_column_takes_its_kind_from_other_tables(visits):
    early = visits[visits["t"] == 0].assign(hr=np.nan)
    late = visits[visits["t"] > 0]
    X = Cohort.combine([make_wide_cohort(early, drop="died"), make_wide_cohort(late, drop="died")])
    assert X.describe().loc["hr", ["kind", "count"]].tolist() == ["numeric", 80]


def test_combine_warns_about_names_that_differ_in_case():
    with pytest.warns(UserWarning, match="letter case"):
        Cohort.combine([make_long_cohort([(1, 0, name, None)]) for name in ("SpO2", "SPO2")])


def test_pickle_omits_unselected_subjects():
    notes = make_long_cohort(
        [(1, 0, "note", "slept well all night"), (2, 0, "secret code", "fell at home")]
    )
    rules = pd.DataFrame({"variable": ["note"], "to": ["report"]})
    for X in (
        Cohort.combine([notes[:1], make_long_cohort(HEART_RATES)[:1]]),
        notes[:1].recode(rules),
    ):
        pickled = pickle.dumps(X)
        assert b"slept well" in pickled
        assert b"fell at" not in pickled
        assert b"secret" not in pickled


def test_model_omits_name_of_single_subject_covariate(visits):
    rare = make_long_cohort([(0, 0, "RARE_DX", 1.5)], static=["RARE_DX"])
    model = make_fast_embedder().fit(Cohort.combine([make_wide_cohort(visits, drop="died"), rare]))
    assert b"RARE_DX" not in pickle.dumps(model)


def test_untimed_table_uses_only_declared_covariates():
    assert make_static_cohort({"id": [1], "died": [1]}, static=[]).to_static().shape == (1, 0)
    with pytest.raises(ValueError, match="name the covariates"):
        make_static_cohort({"id": [1], "died": [1]}, static=None)


def test_combine_warns_about_low_id_overlap():
    with pytest.warns(UserWarning, match="shares few ids"):
        Cohort.combine([make_static_cohort({"id": range(i, i + 30), f"x{i}": 1}) for i in (0, 29)])
