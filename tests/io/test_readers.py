"""Readers keep every row, column and cell of a file, or raise an error that names it."""

import csv
import io
import zipfile
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from sklearn_caat import Cohort
from sklearn_caat._io import _compression, _files
from sklearn_caat._records import Layout, Schema

WIDE_ROLES = {"subject": "id", "time": "t"}
LONG_ROLES = WIDE_ROLES | {"variable": "name", "value": "value"}
VISITS = pd.DataFrame({"id": [1, 1, 2, 2], "t": [0, 6, 0, 6], "hr": [70, 71, 72, 73]})
EVENTS = VISITS.melt(["id", "t"], var_name="name")
ROWS = [list(VISITS), *VISITS.to_numpy().tolist()]


@pytest.fixture
def pyreadstat():
    return pytest.importorskip("pyreadstat")


@pytest.fixture(params=["read", "convert"])
def load_parquet(request, tmp_path):
    def load(path, **options):
        paths = [path] if request.param == "read" else [path, tmp_path / "cohort"]
        return getattr(Cohort, request.param)(*paths, **LONG_ROLES | options)

    return load


def read_table(path, **options):
    return _files.read_table(path, ["id"], Schema(layout=Layout.WIDE, **options))[0]


def get_values(X):
    return X.to_events()["value"].tolist()


# SAS, Stata and SPSS


@pytest.mark.parametrize("version", [5, 8])
def test_xport_keeps_rows_that_end_in_blank_text(pyreadstat, tmp_path, version):
    table = VISITS.assign(remark=["x" * 24, "", "", ""])
    pyreadstat.write_xport(table, tmp_path / "a.xpt", file_format_version=version)
    assert get_values(Cohort.read(tmp_path / "a.xpt", **WIDE_ROLES, drop="remark")) == [
        70,
        71,
        72,
        73,
    ]


@pytest.mark.parametrize("corrupt", [lambda data: data[:-70], lambda data: data + data[240:]])
def test_truncated_or_multi_member_xport_is_rejected(pyreadstat, tmp_path, corrupt):
    path = tmp_path / "a.xpt"
    pyreadstat.write_xport(VISITS, path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match=r"a\.xpt.*truncated, or holds several"):
        Cohort.read(path, **WIDE_ROLES)


def test_xport_is_read_with_the_specified_encoding(pyreadstat, tmp_path):
    path = tmp_path / "a.xpt"
    pyreadstat.write_xport(VISITS.assign(ward="caf?"), path)
    path.write_bytes(path.read_bytes().replace(b"caf?", "café".encode("latin-1")))
    with pytest.raises(ValueError, match="encoding="):
        read_table(path)
    assert set(read_table(path, encoding="latin-1")["ward"]) == {"café"}


@pytest.mark.parametrize(
    ("kind", "display_format", "stored", "expected"),
    [
        *[("xport", name, 366, "1961-01-01") for name in ("DATE9.", "YYMMN6.", "YYQ6.", "NLDATE")],
        *[("xport", name, 90.5, "1960-01-01 00:01:30.5") for name in ("DTDATE9.", "E8601DX")],
        ("xport", "DATE9.", 2_936_547, "9999-12-29"),
        ("xport", "TIME8.", 129_600, timedelta(hours=36)),
        ("xport", "DAYGRP.", 3, 3),
        ("dta", "%tdDD/NN/CCYY", -1, "1959-12-31"),
        ("dta", "%tcHH:MM", 90_000_000, "1960-01-02 01:00"),
        ("dta", "%tm", 13, "1961-02-01"),
        ("dta", "%tq", 5, "1961-04-01"),
        ("dta", "%ty", 2011, "2011-01-01"),
        ("dta", "%9.0g", 3, 3),
        ("sav", "EDATE10", 13_798_425_600, "2020-01-15"),
        ("sav", "DTIME11", 129_600, timedelta(hours=36)),
    ],
)
def test_display_format_sets_the_type(pyreadstat, tmp_path, kind, display_format, stored, expected):
    path = tmp_path / f"a.{kind}".replace("xport", "xpt")
    table = pd.DataFrame({"id": [1, 2, 3], "x": [stored, np.nan, -9]})
    getattr(pyreadstat, f"write_{kind}")(table, path, variable_format={"x": display_format})
    column = read_table(path, missing=-9)["x"]
    assert column[0] == (pd.Timestamp(expected) if isinstance(expected, str) else expected)
    assert column.isna().tolist() == [False, True, expected != 3]


@pytest.mark.parametrize("kind", ["dta", "sav"])
def test_value_labels_apply_after_missing_codes(pyreadstat, tmp_path, kind):
    table = VISITS.assign(id=[1, 1, 9, 9], died=[1, 2, 9, 8], ward=[1, 2, 3, 3])
    labels = {
        "id": {1: "other", 9: "other"},
        "t": {0: "Baseline", 6: "Month 6"},
        "hr": {70: "normal"},
        "died": {1: "Yes", 2: "No", 8: "Refused"},
        "ward": {1: "icu", 2: "other", 3: "other"},
    }
    path = tmp_path / f"a.{kind}"
    getattr(pyreadstat, f"write_{kind}")(table, path, variable_value_labels=labels)
    result = read_table(path, time="t", missing=[8, 9])
    assert result["died"].dropna().to_dict() == {0: "Yes", 1: "No"}
    assert result["ward"].tolist() == ["icu", "other", "other", "other"]
    np.testing.assert_array_equal(result[list(VISITS)], table[list(VISITS)])
    assert read_table(path, numeric="ward")["ward"].tolist() == [1, 2, 3, 3]


def test_spss_user_missing_values_are_missing(pyreadstat, tmp_path):
    pyreadstat.write_sav(VISITS, tmp_path / "a.sav", missing_ranges={"hr": [73]})
    assert get_values(Cohort.read(tmp_path / "a.sav", **WIDE_ROLES)) == [70, 71, 72]


def test_stata_float_ids_that_lost_digits_are_rejected(pyreadstat, tmp_path):
    VISITS.assign(id=np.float32(10**8)).to_stata(tmp_path / "a.dta")
    with pytest.raises(ValueError, match="lost digits"):
        Cohort.read(tmp_path / "a.dta", **WIDE_ROLES)


def test_cutoff_keeps_an_event_at_a_stata_float_time(pyreadstat, tmp_path):
    VISITS.assign(t=np.float32([0.1, 0.3, 0.1, 0.4])).to_stata(tmp_path / "a.dta")
    assert get_values(Cohort.read(tmp_path / "a.dta", **WIDE_ROLES).until(0.3)) == [70, 71, 72]


# Parquet


def test_partitions_are_columns_and_uncommitted_files_are_skipped(load_parquet, tmp_path):
    events = EVENTS.assign(name=["038", "38", "a/b", "38"], site=["x", "x", "y", "y"])
    root = tmp_path / "_export"
    events.to_parquet(root, partition_cols=["site", "name"])
    first_shard = next(root.rglob("*.parquet"))
    first_shard.rename(first_shard.with_name("000000_0"))
    (root / "_temporary").mkdir()
    events.assign(id=9).to_parquet(root / "_temporary" / "0.parquet")
    (root / "README.md").write_text("Exported")
    X = load_parquet(root, static=["site"])
    assert sorted(X.subjects) == [1, 2]
    assert X.describe()["count"].to_dict() == {"038": 1, "38": 2, "a/b": 1, "site": 2}


def test_ids_that_recur_in_partitions_must_be_declared(load_parquet, tmp_path):
    root = tmp_path / "export"
    events = pd.concat([EVENTS.assign(clinic=1), EVENTS.assign(clinic=2, t=EVENTS["t"] + 1)])
    events.to_parquet(root, partition_cols=["clinic"])
    with pytest.raises(ValueError, match=r"'id' recur.*drop=\['clinic'\]"):
        load_parquet(root)
    assert load_parquet(root, drop=["clinic"]).lengths.tolist() == [4, 4]


def test_sites_that_share_ids_but_no_variable_are_not_merged(load_parquet, tmp_path):
    events = pd.concat([EVENTS.assign(site="a"), EVENTS.assign(site="b", name="pulse")])
    events.to_parquet(tmp_path / "export", partition_cols=["site"])
    with pytest.raises(ValueError, match=r"'id' recur.*drop=\['site'\]"):
        load_parquet(tmp_path / "export")


def test_partitions_by_date_or_variable_need_no_option(load_parquet, tmp_path):
    events = pd.concat([EVENTS, EVENTS.assign(name="sbp")])
    events["visit_month"] = events["t"]
    events.to_parquet(tmp_path / "export", partition_cols=["name", "visit_month"])
    assert len(get_values(load_parquet(tmp_path / "export"))) == 8


def test_spark_column_types_are_read(load_parquet, tmp_path):
    table = pa.table(
        {
            "id": pa.array([Decimal(7), Decimal(7)], pa.decimal128(38, 10)),
            "t": pa.array([datetime(2020, 1, 1), datetime(9999, 12, 31)], pa.timestamp("us")),
            "name": [b"hr", b"discharge"],
            "value": [Decimal("70.5"), Decimal(1)],
        }
    )
    path = tmp_path / "a.parquet"
    parquet.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    X = load_parquet(path)
    assert X.subjects.tolist() == [7]
    events = X.until("2021-01-01").to_events()
    assert events[["variable", "value"]].to_numpy().tolist() == [["hr", 70.5]]


@pytest.mark.parametrize(
    ("name", "message"), [("1.parquet", r"1\.parquet"), ("_delta_log", "Delta")]
)
def test_damaged_shard_or_delta_table_is_rejected(load_parquet, tmp_path, name, message):
    root = tmp_path / "export"
    root.mkdir()
    EVENTS.to_parquet(root / "0.parquet")
    (root / name).write_text("incomplete")
    with pytest.raises(ValueError, match=message):
        load_parquet(root)


# Delimited text and archives


@pytest.mark.parametrize("header", ["id;t;note", "id; t; note"])
def test_quoted_cells_and_the_csv_module_are_unchanged(tmp_path, header):
    notes = ['said; "no" ; then left', '" ; "', "5'11\" tall", "a\r\n b", "long; " * 40_000]
    limit = csv.field_size_limit()
    with open(tmp_path / "a.csv", "w", newline="") as file:
        file.write(header + "\n")
        csv.writer(file, delimiter=";").writerows([1, 0, note] for note in notes)
    assert read_table(tmp_path / "a.csv")["note"].tolist() == notes
    assert csv.field_size_limit() == limit


def write_archive(path, content):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(path.stem, content)
    else:
        with pa.output_stream(path) as stream:
            stream.write(content)


@pytest.mark.parametrize("compression", ["gz", "bz2", "zst", "zip"])
@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "dta"])
def test_every_type_may_be_compressed(pyreadstat, tmp_path, suffix, compression):
    buffer = io.BytesIO()
    writer = {"xlsx": "excel", "dta": "stata"}.get(suffix, suffix)
    getattr(VISITS, f"to_{writer}")(buffer)
    path = tmp_path / f"a.{suffix}.{compression}"
    write_archive(path, buffer.getvalue())
    assert get_values(Cohort.read(path, **WIDE_ROLES)) == [70, 71, 72, 73]


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.zip", "a.xlsx"])
def test_archive_above_the_size_limit_is_rejected(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_compression, "_SIZE_LIMIT_BYTES", 2**20)
    written = tmp_path / name.replace("xlsx", "zip")
    write_archive(written, b"id,t,hr\n" + b"1,0,70\n" * 2**19)
    with pytest.raises(ValueError, match="over 1,048,576 bytes"):
        Cohort.read(written.rename(tmp_path / name), **WIDE_ROLES)


# Workbooks


def make_workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def replace_in_workbook(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


def test_distant_cells_and_unrelated_sheets_are_ignored(tmp_path):
    about = [["Exported", datetime(2024, 1, 31)], ["Rows", "=COUNT(visits!A:A)"]]
    book = make_workbook(about=about, visits=ROWS, people=[["id", "age"], [1, 50]])
    book["about"]["XFD100000"] = "x"
    book["visits"]["XFD100000"] = " "
    book.save(tmp_path / "a.xlsx")
    assert get_values(Cohort.read(tmp_path / "a.xlsx", **WIDE_ROLES)) == [70, 71, 72, 73]


def test_stored_dimensions_do_not_drop_rows(tmp_path):
    make_workbook(visits=ROWS).save(tmp_path / "a.xlsx")
    replace_in_workbook(tmp_path / "a.xlsx", b"A1:C5", b"A1:B2")
    assert get_values(Cohort.read(tmp_path / "a.xlsx", **WIDE_ROLES)) == [70, 71, 72, 73]


@pytest.mark.parametrize("title", [[], [["Continued"]], [["id", "t", "sbp", "dbp"]]])
def test_continuation_sheet_is_rejected(tmp_path, title):
    make_workbook(first=ROWS[:3], second=title + ROWS[3:]).save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match=r"'first', 'second'.*sheet="):
        Cohort.read(tmp_path / "a.xlsx", **WIDE_ROLES)
    assert get_values(Cohort.read(tmp_path / "a.xlsx", **WIDE_ROLES, sheet="first")) == [70, 71]


@pytest.mark.parametrize("placeholder", [b"<v></v>", b"<v>0</v>"])
def test_formula_needs_a_stored_value(tmp_path, placeholder):
    path = tmp_path / "a.xlsx"
    make_workbook(visits=[*ROWS, [3, 0, "=70+4"]]).save(path)
    replace_in_workbook(path, b"</f><v />", b"</f>" + placeholder)
    with pytest.raises(ValueError, match="Formulas in sheet 'visits' have no values"):
        Cohort.read(path, **WIDE_ROLES)
    replace_in_workbook(path, b"</f>" + placeholder, b"</f><v>74</v>")
    assert get_values(Cohort.read(path, **WIDE_ROLES)) == [70, 71, 72, 73, 74]


# Arrays


@pytest.mark.parametrize("pad_value", [0, -999.9])
def test_padding_is_a_whole_step(pad_value):
    array = np.array([[[pad_value, 1], [1, pad_value], [pad_value, pad_value]]], np.float32)
    X = Cohort.from_arrays({"x": array}, pad_value=pad_value)
    np.testing.assert_array_equal(X, array[:, :2])


def test_zero_padding_spans_the_modalities_that_share_steps():
    arrays = {"flag": np.array([[[0], [1], [0]]]), "hr": np.array([[[70], [80], [0]]])}
    np.testing.assert_array_equal(Cohort.from_arrays(arrays, pad_value=0), [[[0, 70], [1, 80]]])
    times = {"flag": [0, 1, 2], "hr": [0, 1, 2]}
    X = Cohort.from_arrays(arrays, times=times, pad_value=0)
    np.testing.assert_array_equal(X, [[[np.nan, 70], [1, 80]]])
