"""Leakage from the future, from outcomes or from other subjects is prevented or detected."""

import pickle
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import CAATEmbedder, Cohort, SummaryFeatures
from tests.support.cohorts import make_fast_embedder, make_long_cohort
from tests.support.visits import (
    LONG,
    START,
    TABLES,
    WIDE,
    build_cohort,
    embed_file,
    fit_file,
    get_variable_name,
    melt_visits,
    simulate_visits,
    write_meds_directory,
    write_table,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SOURCES = ["wide", "csv", "long", "convert", "meds", "arrays"]


def make_dated_visits(pattern, subject_count=6):
    table = simulate_visits(subject_count)
    return table.assign(t=table["t"].dt.strftime(pattern))


@pytest.mark.parametrize("source", ["wide", "long csv", "convert"])
@pytest.mark.parametrize(
    ("pattern", "options", "cutoff"),
    [
        ("%Y-%m-%dT%H:%M+05:30", {}, "2021-03-15 09:00"),
        ("%Y-%m-%d %H:%M:%S-0800", {}, pd.Timestamp("2021-03-15 09:00")),
        ("%Y-%m-%dT%H:%M-03:00", {}, "2021-03-15T12:00Z"),
        ("%Y-%m-%d %H:%M", {"time_zone": "Asia/Seoul"}, "2021-03-15 09:00"),
        ("%Y-%m-%dT%H:%MZ", {"time_zone": "Asia/Seoul"}, "2021-03-15 18:00"),
        ("04/%m/%Y %H:%M", {"time_format": "%d/%m/%Y %H:%M"}, "04/03/2021 09:00"),
        ("04/%m/%Y %H:%M", {"time_format": "%d/%m/%Y %H:%M"}, "2021-03-04 09:00"),
    ],
)
def test_cutoff_is_parsed_like_event_times(source, pattern, options, cutoff, tmp_path):
    X = pickle.loads(
        pickle.dumps(build_cohort(source, make_dated_visits(pattern), tmp_path, **options))
    )
    for truncated in (
        X.until(cutoff),
        X.at(X.subjects, cutoff),
        X.until(pd.Series(cutoff, X.subjects)),
    ):
        assert truncated.lengths.tolist() == [2] * 6


@pytest.mark.parametrize("source", TABLES)
@pytest.mark.parametrize("pattern", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y%m%d"])
def test_cutoff_uses_inferred_date_order(source, pattern, tmp_path):
    days = pd.to_datetime(["2021-02-20", "2021-03-04", "2021-03-25", "2021-04-02"] * 6)
    X = build_cohort(source, simulate_visits(6).assign(t=days.strftime(pattern)), tmp_path)
    assert X.until(days[1].strftime(pattern)).lengths.tolist() == [2] * 6


@pytest.mark.parametrize("source", TABLES)
def test_mixed_offsets_need_an_offset_or_a_zone(source, tmp_path):
    table = make_dated_visits("%Y-%m-%dT%H:%M")
    table["t"] += np.where(table["id"] < 104, "+01:00", "+02:00")
    X = build_cohort(source, table, tmp_path)
    with pytest.raises(ValueError, match="time_zone="):
        X.until("2021-03-15 09:00")
    zoned = build_cohort(source, table, tmp_path, time_zone="Europe/Oslo")
    for truncated in X.until("2021-03-15 09:00+01:00"), zoned.until("2021-03-15 09:00"):
        assert truncated.lengths.tolist() == [2, 2, 2, 3, 3, 3]


def make_outcome(kind, table):
    is_case = table["id"] % 3 == 0
    row = table.index.to_series()
    return {
        "binary": is_case * 1.0,
        "number": table["id"] * 1.5,
        "one or blank": is_case.map({True: 1.0}),
        "rare": (table["id"] == 105) * 1.0,
        "outlier cells": (is_case ^ row.isin([5, 70])) * 1.0,
        "some missing": (is_case * 1.0).mask(row % 7 == 0),
        "word or blank": is_case.map({True: "expired"}),
        "any case": is_case.map({True: "yes", False: "no"}).pipe(
            lambda words: words.mask(row % 2 == 0, words.str.upper())
        ),
        "one or blank with an outlier": is_case.map({True: 1.0}).mask(row == 0, 1.0),
    }[kind]


NUMERIC_OUTCOMES = ["binary", "number", "one or blank", "rare", "outlier cells", "some missing"]
OUTCOMES = [*NUMERIC_OUTCOMES, "one or blank with an outlier", "word or blank", "any case"]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (source, kind)
        for source in SOURCES
        for kind in (NUMERIC_OUTCOMES if source == "arrays" else OUTCOMES)
    ],
)
def test_subject_constant_column_is_rejected(source, kind, tmp_path):
    table = simulate_visits()
    X = build_cohort(source, table.assign(deceased=make_outcome(kind, table)), tmp_path)
    with pytest.raises(ValueError, match="deceased"):
        SummaryFeatures().fit(X[5:].until(2 if source == "arrays" else START))


@pytest.mark.parametrize("source", ["wide", "long"])
@pytest.mark.parametrize(("subject_count", "outlier_count"), [(40, 0), (1000, 10)])
def test_low_prevalence_outcome_is_rejected(source, subject_count, outlier_count):
    table = simulate_visits(subject_count)
    is_outlier = table.index.isin(np.random.default_rng(0).choice(len(table), outlier_count))
    table["deceased"] = ((table["id"] % 10 == 0) ^ is_outlier).map({True: 1.0})
    with pytest.raises(ValueError, match="deceased"):
        SummaryFeatures().fit(build_cohort(source, table, None))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("option", ["drop", "static", "numeric"])
def test_declared_constant_column_is_accepted(source, option, tmp_path):
    table = simulate_visits()
    table["deceased"] = make_outcome("binary", table)
    X = build_cohort(source, table, tmp_path, **{option: [get_variable_name(source, "deceased")]})
    names = SummaryFeatures().fit(X).get_feature_names_out()
    assert any("deceased" in name for name in names) == (option != "drop")


def test_command_line_rejects_undeclared_constant_column(tmp_path):
    table = simulate_visits()
    path = write_table(table.assign(deceased=make_outcome("one or blank", table)), tmp_path)
    with pytest.raises(ValueError, match=r"deceased.*--drop"):
        fit_file(path)
    for option in "--drop", "--static", "--numeric":
        assert len(embed_file(fit_file(path, option, "deceased"), path)) == 40


@pytest.mark.parametrize("source", ["wide", "parquet", "with_modality"])
def test_constant_column_is_detected_in_dense_modality(source, tmp_path):
    table = simulate_visits(20, 3)
    genes = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2100))).add_prefix("g")
    genes["deceased"] = make_outcome("one or blank", table)
    if source == "with_modality":
        X = build_cohort("wide", table, None)
        X = X.with_modality("genes", genes, subjects=table["id"], times=table["t"])
    else:
        genes["grade"] = np.arange(60) % 4
        X = build_cohort(source, table.join(genes), tmp_path, categorical=["grade"])
        assert X.describe().loc["grade", "kind"] == "categorical"
    with pytest.raises(ValueError, match="deceased"):
        SummaryFeatures().fit(X)


@pytest.mark.parametrize(
    ("source", "visit_count"), [("wide", 2), ("wide", 6), ("long", 2), ("arrays", 6)]
)
@pytest.mark.parametrize("kind", ["slow", "onset", "sparse flag", "zeros", "once", "all alike"])
def test_ordinary_measurements_are_not_leak_candidates(source, visit_count, kind, tmp_path):
    table = simulate_visits(60, visit_count)
    rng = np.random.default_rng(1)
    draws = pd.Series(rng.random(len(table)))
    table["sign"] = {
        "slow": table["id"] % 4 + (draws < 0.25).groupby(table["id"]).cumsum(),
        "onset": (draws < 0.15).groupby(table["id"]).cummax() * 1.0,
        "sparse flag": (draws < 0.1).map({True: 1.0}),
        "zeros": (draws < 0.03) * 1.0,
        "once": draws.round(2).where(table["t"] == START),
        "all alike": 21.0,
    }[kind]
    SummaryFeatures().fit(build_cohort(source, table, tmp_path))


DATE_FORMATS = [
    *["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%Y/%m/%d", "%Y%m%d", "%d%b%Y"],
    *["%d-%b-%Y", "%b %d, %Y", "%d %B %Y", "%Y-%m-%dT%H:%M:%S.%f+02:00", "%m/%d/%Y %I:%M %p"],
]


@pytest.mark.parametrize("location", ["column", "variable", "static file"])
@pytest.mark.parametrize("spelling", [*DATE_FORMATS, "datetime", "date", "integer"])
def test_date_valued_variable_is_rejected(location, spelling, tmp_path):
    table = simulate_visits(12)
    days = START + pd.to_timedelta(table["id"] * 5, "D")
    typed_dates = {"datetime": days, "date": days.dt.date}
    typed_dates["integer"] = days.dt.strftime("%Y%m%d").astype(float)
    death_dates = typed_dates[spelling] if spelling in typed_dates else days.dt.strftime(spelling)
    dates = table.assign(buried=death_dates.where(table["id"] % 2 == 0))
    options = {}
    if location == "static file":
        covariates = dates[["id", "buried"]].drop_duplicates()
        dates = table
        options["static"] = write_table(covariates, tmp_path)
    source = "long" if location == "variable" else "wide"
    with pytest.raises(ValueError, match=r"buried.*drop="):
        build_cohort(source, dates, tmp_path, **options)
    assert (
        "buried"
        not in build_cohort(source, dates, tmp_path, drop=["buried"], **options).describe().index
    )


@pytest.mark.parametrize(
    ("pattern", "placeholder"),
    [
        ("%d/%m/%Y", "alive"),
        ("%Y-%m-%d", "9999-12-31"),
        ("%Y-%m-%d", "0000-00-00"),
        ("%Y%m%d", "0"),
        ("%Y%m%d", "99999999"),
    ],
)
def test_dates_among_placeholders_are_rejected(pattern, placeholder):
    ids = pd.Series(101 + np.arange(40))
    death_dates = (
        (START + pd.to_timedelta(ids * 5, "D"))
        .dt.strftime(pattern)
        .where(ids % 2 == 0, placeholder)
    )
    with pytest.raises(ValueError, match=r"buried.*dates"):
        build_cohort(
            "wide", simulate_visits(), None, static=pd.DataFrame({"id": ids, "buried": death_dates})
        )


@pytest.mark.parametrize("source", TABLES)
@pytest.mark.parametrize("filler", [None, "alive"])
def test_dates_in_time_format_are_rejected(source, filler, tmp_path):
    pattern = "%Y_%j_%H"
    table = make_dated_visits(pattern, 12)
    options = {"time_format": pattern}
    days = START + pd.to_timedelta(table["id"], "D")
    table["buried"] = days.dt.strftime(pattern).where(table["id"] % 4 == 0, filler)
    with pytest.raises(ValueError, match=r"buried.*dates"):
        build_cohort(source, table, tmp_path, **options)


@pytest.mark.parametrize("source", [*TABLES, "meds", "arrays"])
def test_static_covariate_from_later_visit_is_rejected(source, tmp_path):
    table = simulate_visits(6)
    table["stage"] = (table["id"] % 3).where((table["id"] != 103) | (table["t"] > START))
    with pytest.raises(ValueError, match="stage"):
        build_cohort(source, table.copy(), tmp_path, static=[get_variable_name(source, "stage")])


@pytest.mark.parametrize("source", TABLES)
@pytest.mark.parametrize("timing", ["first", "undated"])
def test_static_covariate_from_baseline_is_accepted(source, timing, tmp_path):
    table = simulate_visits(6).assign(
        stage=lambda visits: (visits["id"] % 3).where(visits["t"] == START)
    )
    if timing == "undated":
        covariates = table.dropna()[["id", "stage"]]
        table = pd.concat([table.drop(columns="stage"), covariates], ignore_index=True)
    table = table.sample(frac=1, random_state=0)
    if source in LONG and timing == "undated":
        X = make_long_cohort(melt_visits(table)[["id", "t", "name", "value"]], static=["stage"])
    else:
        X = build_cohort(source, table, tmp_path, static=["stage"])
    assert X.describe().loc["stage", ["modality", "coverage"]].tolist() == ["static", 1]
    assert X.lengths.tolist() == [4] * 6


def test_meds_birth_is_not_the_first_visit(tmp_path):
    table = simulate_visits(6).assign(
        stage=lambda visits: (visits["id"] % 3).where(visits["t"] == START)
    )
    births = table[["id"]].drop_duplicates().assign(t=pd.Timestamp("1960-05-01"), MEDS_BIRTH=1.0)
    X = build_cohort("meds", pd.concat([births, table]), tmp_path, static=["stage"])
    assert X.describe().loc["stage", "modality"] == "static"


@pytest.mark.parametrize("source", ["file", "meds"])
def test_embed_keeps_the_window_of_fit(source, tmp_path):
    table = simulate_visits(8)
    write_source = write_table if source == "file" else write_meds_directory
    path = write_source(table, tmp_path)
    early = write_source(table[table["t"] <= START + pd.Timedelta("1h")], tmp_path)
    model = fit_file(path, "--first", "1h")
    pd.testing.assert_frame_equal(embed_file(model, path), embed_file(model, early))
    for options, step_count in ([], 2), (["--first", "2h"], 3), (["--whole-record"], 4):
        assert len(embed_file(model, path, "--steps", *options)) == 8 * step_count


def test_fit_on_meds_uses_only_the_training_split(tmp_path):
    table = simulate_visits(18)
    table["lactate"] = table["pulse"].where(table["id"] > 110) / 40
    splits = pd.Series(["train"] * 10 + ["tuning"] * 2 + ["held_out"] * 6, table["id"].unique())
    root = write_meds_directory(table, tmp_path, splits)
    for options in [], ["--split", "train,held_out"], ["--split", ""]:
        model = fit_file(root, *options)
        assert ("lactate" in str(CAATEmbedder.load(model).modalities_)) == bool(options)
    assert len(embed_file(model, root)) == 18
    assert len(embed_file(model, root, "--split", "held_out")) == 6


@pytest.mark.parametrize("source", [*WIDE[:1], *LONG, "meds"])
def test_pickled_selection_omits_other_subjects(source, tmp_path):
    table = simulate_visits(8)
    table["note"] = [f"word{i}x was seen again today, visit {k}" for k, i in enumerate(table["id"])]
    if source != "wide":
        table["syndrome108"] = np.where(table.index == 31, 1.0, np.nan)
    X = build_cohort(source, table, tmp_path)[:2]
    pickled = pickle.dumps(X)
    assert b"word108x" not in pickled
    assert b"syndrome108" not in pickled
    features = SummaryFeatures().fit(X)
    np.testing.assert_array_equal(features.transform(pickle.loads(pickled)), features.transform(X))


def test_pickled_selection_omits_constant_variables_of_other_subjects(tmp_path):
    table = simulate_visits()
    table["trial_drug"] = (table["id"] * 1.0).where(table["id"] > 130)
    assert b"trial_drug" not in pickle.dumps(build_cohort("long", table, tmp_path)[:2])


@pytest.mark.parametrize("values", [[None], [1], [2.5, 3.5], ["present"], ["120/80"], ["a b " * 9]])
def test_rare_names_of_a_large_vocabulary_are_not_stored(values, tmp_path):
    rng = np.random.default_rng(0)
    rows = [(i, t, f"C{rng.integers(150)}", None) for i in range(40) for t in range(12)]
    rows += [(i, 20 + t, "kuru", value) for i in range(4) for t, value in enumerate(values)]
    model = make_fast_embedder(max_epochs=0).fit(make_long_cohort(rows))
    model.save(tmp_path / "model.caat")
    assert b"kuru" not in (tmp_path / "model.caat").read_bytes()
    assert b"kuru" not in pickle.dumps(SummaryFeatures().fit(make_long_cohort(rows)))


def test_single_subject_unit_suffixes_are_not_stored():
    rows = [(i, t, f"C{(7 * i + t) % 150}", None) for i in range(40) for t in range(12)]
    rows += [(0, 20 + t, "dose", f"{t + 3} kuru") for t in range(30)]
    assert b"kuru" not in pickle.dumps(make_fast_embedder(max_epochs=0).fit(make_long_cohort(rows)))


TERMINATED_SCRIPT = """
import os, signal, sys
import pandas as pd
from sklearn_caat import Cohort

pd.DataFrame.to_parquet = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)
Cohort.convert(*sys.argv[1:], subject="id", time="t", variable="name", value="value")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be handled")
def test_terminated_conversion_leaves_no_output(tmp_path):
    shard = write_table(melt_visits(simulate_visits(6)), tmp_path, "parquet")
    process = subprocess.run([sys.executable, "-c", TERMINATED_SCRIPT, shard, tmp_path / "cohort"])
    assert process.returncode == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == [shard]


def test_conversion_restores_the_signal_handler(tmp_path):
    original_handler = signal.getsignal(signal.SIGTERM)
    assert isinstance(build_cohort("convert", simulate_visits(6), tmp_path), Cohort)
    assert signal.getsignal(signal.SIGTERM) == original_handler
