"""A fitted model raises or warns for records that it cannot read, and for no others."""

import copy
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.preprocessing import FunctionTransformer

from sklearn_caat import CAATClassifier, Cohort, SummaryFeatures
from tests.support.cohorts import make_fast_embedder, make_long_cohort
from tests.support.visits import (
    START,
    build_cohort,
    embed_file,
    fit_file,
    get_variable_name,
    run_quietly,
    simulate_visits,
    write_table,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TABLE_SOURCES = ["csv", "long", "convert", "meds"]
SOURCES = [*TABLE_SOURCES, "arrays"]
STATIC_COVARIATES = pd.DataFrame(
    {"height": 150.0 + np.arange(40)}, pd.Index(101 + np.arange(40), name="id")
)


@pytest.fixture(params=["transform", "warm_start"])
def apply_model(request):
    """Fit on one cohort, and apply the model to another."""

    def fit_and_apply(train, new):
        model = make_fast_embedder(max_epochs=0).fit(train)
        if request.param == "warm_start":
            return model.set_params(warm_start=True).fit(new)
        return model.transform(new)

    return fit_and_apply


@pytest.mark.parametrize("source", SOURCES)
def test_cohort_without_a_known_timed_variable_raises(apply_model, source, tmp_path):
    options = {} if source == "arrays" else {"static": STATIC_COVARIATES}
    renamed = simulate_visits().rename(columns={"pulse": "Puls", "weight": "Gewicht"})
    train, new = (
        build_cohort(source, table, tmp_path, **options) for table in (simulate_visits(), renamed)
    )
    with pytest.raises(ValueError, match="Puls"):
        apply_model(train, new)


@pytest.mark.parametrize("source", TABLE_SOURCES)
def test_static_covariates_must_be_omitted_explicitly(apply_model, source, tmp_path):
    train = build_cohort(source, simulate_visits(), tmp_path, static=STATIC_COVARIATES)
    with pytest.raises(ValueError, match=r"height.*static=\[\]"):
        apply_model(train, build_cohort(source, simulate_visits(), tmp_path))
    apply_model(train, build_cohort(source, simulate_visits(), tmp_path, static=[]))


def test_meds_subjects_without_static_covariates_are_read_after_pickling(tmp_path):
    covariates = pd.DataFrame({"id": 101 + np.arange(30), "smoker": 1.0})
    X = build_cohort("meds", pd.concat([simulate_visits(), covariates]), tmp_path)
    model = SummaryFeatures().fit(X)
    selection = X[X.subjects > 135]
    restored = pickle.loads(pickle.dumps(selection))
    np.testing.assert_array_equal(model.transform(restored), model.transform(selection))


@pytest.mark.parametrize("source", ["wide", "long"])
def test_static_covariate_passed_as_a_measurement_raises(source):
    table = simulate_visits().join(STATIC_COVARIATES, on="id")
    model = SummaryFeatures().fit(build_cohort(source, table, None, static=["height"]))
    with pytest.raises(ValueError, match="height"):
        model.transform(build_cohort(source, table, None))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("factor", [2.2, 0.001])
def test_variable_in_another_unit_raises(source, factor, tmp_path):
    model = SummaryFeatures().fit(build_cohort(source, simulate_visits(), tmp_path))
    table = simulate_visits(seed=1).eval(f"weight = weight * {factor}")
    with pytest.raises(ValueError, match=r"weight.*drop="):
        model.transform(build_cohort(source, table, tmp_path))
    with pytest.warns(UserWarning, match="No value of 'weight"):
        model.transform(
            build_cohort(source, table, tmp_path, drop=[get_variable_name(source, "weight")])
        )


def test_static_covariate_in_another_unit_raises(apply_model):
    train = build_cohort("long", simulate_visits(), None, static=STATIC_COVARIATES)
    with pytest.raises(ValueError, match="height"):
        apply_model(
            train, build_cohort("long", simulate_visits(), None, static=STATIC_COVARIATES / 100)
        )


def test_failed_warm_start_leaves_the_model_unchanged():
    X = build_cohort("wide", simulate_visits(), None)
    model = make_fast_embedder(max_epochs=0, warm_start=True).fit(X)
    before = copy.deepcopy(model).transform(X)
    with pytest.raises(ValueError, match="weight"):
        model.fit(build_cohort("wide", simulate_visits().eval("weight = weight * 2.2"), None))
    np.testing.assert_array_equal(model.transform(X), before)


def test_command_line_applies_the_checks_of_transform(tmp_path):
    path = write_table(simulate_visits(), tmp_path)
    static_path = write_table(STATIC_COVARIATES.reset_index(), tmp_path)
    model = fit_file(path, "--static", static_path)
    with pytest.raises(ValueError, match="--static ''"):
        embed_file(model, path)
    assert len(embed_file(model, path, "--static", "")) == 40
    pounds = write_table(simulate_visits().eval("weight = weight * 2.2"), tmp_path)
    with pytest.raises(ValueError, match=r"weight.*--drop"):
        embed_file(model, pounds, "--static", static_path)
    options = "--static", static_path, "--drop", "weight", "-o", tmp_path / "out.csv"
    assert "warning" in run_quietly("embed", model, pounds, *options)


def test_command_line_rejects_another_unit_in_long_records(tmp_path):
    model = fit_file(write_table(simulate_visits(), tmp_path))
    pounds = simulate_visits(20, 7000).eval("weight = weight * 2.2")
    with pytest.raises(ValueError, match="weight"):
        embed_file(model, write_table(pounds, tmp_path, "parquet"))


@pytest.mark.parametrize("width", [3, 300])
def test_dense_modality_is_checked_at_any_width(width):
    rng = np.random.default_rng(0)
    pulse = rng.normal(80, 9, (40, 3, 1))
    genes = rng.normal(5, 1, (40, 3, width))
    model = SummaryFeatures().fit(Cohort.from_arrays({"pulse": pulse, "genes": genes}))
    with pytest.raises(ValueError, match="genes"):
        model.transform(Cohort.from_arrays({"pulse": pulse, "genes": genes * 1000}))
    with pytest.warns(UserWarning, match="genes"):
        model.transform(Cohort.from_arrays({"pulse": pulse}))


def test_static_table_with_only_ids_raises_or_warns():
    model = SummaryFeatures().fit(
        build_cohort("long", simulate_visits(), None, static=STATIC_COVARIATES)
    )
    with pytest.raises((ValueError, UserWarning), match="height"):
        model.transform(build_cohort("long", simulate_visits(), None, static=STATIC_COVARIATES[[]]))


@pytest.mark.parametrize("source", SOURCES)
def test_one_extreme_patient_warns_without_raising(source, tmp_path):
    model = SummaryFeatures().fit(build_cohort(source, simulate_visits(), tmp_path))
    table = simulate_visits(1, 60).eval("weight = weight * 9")
    with pytest.warns(UserWarning, match="weight.*far outside"):
        model.transform(build_cohort(source, table, tmp_path))


def test_many_samples_of_one_extreme_patient_do_not_raise():
    model = SummaryFeatures().fit(build_cohort("long", simulate_visits(), None))
    table = simulate_visits(1, 60)
    X = build_cohort("long", table.eval("weight = weight + 50"), None).at(table["id"], table["t"])
    assert len(model.transform(X)) == 60


@pytest.mark.parametrize("source", SOURCES)
def test_ordinary_new_records_cause_no_warning(source, tmp_path):
    def simulate_table(seed):
        table = simulate_visits(seed=seed)
        rng = np.random.default_rng(seed)
        table["crp"] = np.where(rng.random(160) < 0.1, rng.lognormal(1, 0.5, 160).round(1), np.nan)
        return table if source == "arrays" else table.assign(mood=rng.choice(["low", "fine"], 160))

    model = make_fast_embedder(max_epochs=0).fit(build_cohort(source, simulate_table(0), tmp_path))
    new = simulate_table(1)
    X = build_cohort(source, new.eval("weight = weight + 8"), tmp_path)
    for part in X, X[:1], X[:25], X.until(0 if source == "arrays" else START):
        assert len(model.transform(part)) == len(part)
    assert len(model.transform(build_cohort(source, new[:4], tmp_path))) == 1


def add_ward_column(table, words):
    return table.assign(ward=np.random.default_rng(0).choice(words, len(table)))


CHANGES = {
    "absent": (simulate_visits(), simulate_visits().drop(columns="weight"), "weight"),
    "emptied": (simulate_visits(), simulate_visits().assign(weight=np.nan), "weight"),
    "renamed": (simulate_visits(), simulate_visits().rename(columns={"weight": "mass"}), "weight"),
    "empty in fit": (simulate_visits().assign(weight=np.nan), simulate_visits(), "weight"),
    "far": (
        simulate_visits(),
        simulate_visits().eval("weight = weight + 900 * (id < 104)"),
        "weight",
    ),
    "new words": (
        add_ward_column(simulate_visits(), ["icu", "er"]),
        add_ward_column(simulate_visits(), ["a", "b"]),
        "ward",
    ),
    "words as numbers": (
        add_ward_column(simulate_visits(), ["icu", "er"]),
        add_ward_column(simulate_visits(), [1, 2]),
        "ward",
    ),
    "numbers as words": (
        add_ward_column(simulate_visits(), [1, 2]),
        add_ward_column(simulate_visits(), ["a", "b"]),
        "ward",
    ),
}


@pytest.mark.parametrize(
    ("source", "change"),
    [
        (source, change)
        for source in SOURCES
        for change in CHANGES
        if source != "arrays" or "words" not in change
    ],
)
def test_warning_names_the_changed_variable(source, change, tmp_path):
    train, new, name = CHANGES[change]
    model = SummaryFeatures().fit(build_cohort(source, train, tmp_path))
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        model.transform(build_cohort(source, new, tmp_path))
    assert any(name in str(warning.message) for warning in caught)


def make_code_rows(seed, prefix="C", subject_count=60):
    rng = np.random.default_rng(seed)
    codes = rng.zipf(1.3, (subject_count, 15)) % 900
    return [(i, t, f"{prefix}{codes[i, t]}", None) for i in range(subject_count) for t in range(15)]


@pytest.mark.parametrize(
    "model", [SummaryFeatures(), make_fast_embedder(max_epochs=0)], ids=["summary", "caat"]
)
def test_new_rare_codes_pass_but_a_new_coding_system_raises(model):
    model = clone(model).fit(make_long_cohort(make_code_rows(0)))
    new = make_long_cohort(make_code_rows(1))
    for part in new, new[:1], make_long_cohort([(1, 0, "C_new", None), (1, 1, "C_newer", None)]):
        assert len(model.transform(part)) == len(part)
    with pytest.raises(ValueError, match="none of the variables"):
        model.transform(make_long_cohort(make_code_rows(1, "ICD")))


def test_few_unknown_codes_in_many_subjects_raise():
    model = make_fast_embedder(max_epochs=0).fit(make_long_cohort(make_code_rows(0)))
    with pytest.raises(ValueError, match="none of the variables"):
        model.transform(
            make_long_cohort([(i, t, f"X{t}", None) for i in range(50) for t in range(3)])
        )


def test_absent_common_variable_warns_despite_a_large_vocabulary():
    pulse = [(i, t, "pulse", 60 + i + t) for i in range(60) for t in range(2)]
    model = make_fast_embedder(max_epochs=0).fit(make_long_cohort(make_code_rows(0) + pulse))
    with pytest.warns(UserWarning, match="pulse"):
        model.transform(make_long_cohort(make_code_rows(1)))


def rewrite_parquet(path, change):
    change(pd.read_parquet(path)).to_parquet(path)


def truncate_column_file(directory, column):
    [path] = directory.glob(f"*.{column}")
    path.write_bytes(path.read_bytes()[:-8])


CORRUPTIONS = {
    "lost sample": lambda path: rewrite_parquet(path / "samples.parquet", lambda table: table[1:]),
    "sorted samples": lambda path: rewrite_parquet(
        path / "samples.parquet", lambda table: table[::-1]
    ),
    "lost variable": lambda path: rewrite_parquet(
        path / "variables.parquet", lambda table: table[1:]
    ),
    "lost string": lambda path: rewrite_parquet(path / "strings.parquet", lambda table: table[1:]),
    "no strings": lambda path: (path / "strings.parquet").unlink(),
    "short values": lambda path: truncate_column_file(path, "value"),
    "short tokens": lambda path: truncate_column_file(path, "token"),
    "no times": lambda path: next(path.glob("*.time")).unlink(),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_inconsistent_cohort_directory_raises(corruption, tmp_path):
    build_cohort("convert", add_ward_column(simulate_visits(6), ["icu", "er"]), tmp_path)
    [manifest] = tmp_path.glob("*/cohort.json")
    directory = shutil.copytree(manifest.parent, tmp_path / "copy")
    CORRUPTIONS[corruption](directory)
    for read in Cohort.open, fit_file:
        with pytest.raises(ValueError, match="damaged"):
            read(directory)


def test_classifier_encodes_each_note_once():
    encoded_notes = []

    def encode(notes):
        encoded_notes.extend(notes)
        return np.array([[len(note), note.count("1")] for note in notes], dtype=float)

    table = simulate_visits(12)
    table["note"] = [f"seen on the ward and doing well, entry {i}" for i in table.index]
    embedder = make_fast_embedder(max_epochs=0, text_encoder=FunctionTransformer(encode))
    model = CAATClassifier(embedder, n_copies=2, max_epochs=1, device="cpu", random_state=0)
    with pytest.warns(UserWarning, match="Only 6 labelled|Out of fold"):
        model.fit(build_cohort("wide", table, None), np.arange(12) % 2)
    assert sorted(encoded_notes) == sorted(table["note"])


@pytest.mark.parametrize("source", ["wide", "long", "arrays"])
@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("value", [0.21, 0.0, -1500.0])
def test_constant_variable_is_forecast_as_its_value(source, recipe, value):
    X = build_cohort(source, simulate_visits(8).assign(oxygen=value), None)
    forecast = make_fast_embedder(recipe, max_epochs=0).fit(X).forecast(X)
    np.testing.assert_allclose(forecast[get_variable_name(source, "oxygen")], value, rtol=1e-6)


def test_one_of_two_static_covariates_passed_as_a_measurement_raises():
    visits = pd.DataFrame({"id": [1, 2], "t": 0, "hr": [60, 70], "age": [50, 60], "sex": [0, 1]})
    X = Cohort.from_wide(visits, subject="id", time="t", static=["age", "sex"])
    new = Cohort.from_wide(visits, subject="id", time="t", static=["sex"])
    with pytest.raises(ValueError, match="'age' was static in fit"):
        SummaryFeatures().fit(X).transform(new)
