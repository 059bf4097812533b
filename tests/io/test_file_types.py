"""Workbooks, Stata, SAS and zip files produce the same cohort as the table in memory."""

import struct
import sys
import zipfile

import pandas as pd
import pytest

from sklearn_caat import Cohort
from tests.support.records import hash_contents, list_events

TABLE = pd.DataFrame(
    {
        "id": ["007", "007", "NB", "12"],
        "seen": pd.to_datetime(
            ["2024-01-31 00:00", "2024-02-01 12:30", "2024-03-02 00:15", "2024-04-05 23:05"]
        ),
        "temp": [37.5, 0.5, None, -1.5],
        "eyes": ["None", "To Pain", "None", "Öffnet"],
    }
)
ROLES = {"subject": "id", "time": "seen"}


def write_workbook(path, table=TABLE, title=False):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame([["Exported for the audit"]]).to_excel(book, sheet_name="About", header=False)
        table.to_excel(book, sheet_name="Visits", index=False, startrow=3 * title, startcol=title)
        if title:
            book.sheets["Visits"]["A1"] = "Ward 3"


def write_titled_workbook(path):
    lowercase_path = path.with_suffix(".xlsx")  # pandas selects its engine by the exact suffix
    write_workbook(lowercase_path, title=True)
    lowercase_path.rename(path)


def write_zip(path, *members):
    with zipfile.ZipFile(path, "w") as archive:
        for name in members:
            archive.writestr(name, TABLE.to_csv(index=False))


WRITERS = {
    "plain.xlsx": write_workbook,
    "TITLE.XLSX": write_titled_workbook,
    "header.xlsx": lambda path: write_workbook(
        path, TABLE.rename(columns={"id": " ID", "seen": "Seen"})
    ),
    "typed.xlsx": lambda path: write_workbook(path, TABLE.map(str, na_action="ignore")),
    "mixed.xlsx": lambda path: write_workbook(
        path,
        TABLE.assign(
            id=["007", "007", "NB", 12],
            seen=["31 Jan 2024 00:00", *TABLE["seen"][1:]],
            temp=["37.5", 0.5, "n/a", -1.5],
        ),
    ),
    "stata.dta": lambda path: TABLE.to_stata(path, version=118),
    "labels.dta": lambda path: TABLE.astype({"eyes": "category"}).to_stata(
        path, write_index=False, version=118
    ),
    "export.zip": lambda path: write_zip(path, "out/visits.csv", "__MACOSX/out/._visits.csv"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_type_matches_the_table(name, tmp_path):
    WRITERS[name](tmp_path / name)
    expected = Cohort.from_wide(TABLE, **ROLES)
    assert hash_contents(Cohort.read(tmp_path / name, **ROLES)) == hash_contents(expected)


def encode_sas_transport(columns, dates=()):
    """Write columns of numbers as SAS's technical paper TS-140 lays out version 5."""

    def pad_record(content):
        return content + b" " * (-len(content) % 80)

    def encode_header(name, digits="0" * 30):
        return f"HEADER RECORD*******{name:8}HEADER RECORD!!!!!!!{digits}  ".encode()

    def encode_ibm_float(number):  # base 16, for 0 and for whole numbers from 1 to 255
        return bytes([0x42, number] if number > 15 else [0x41, number * 16]) if number else b"\0\0"

    timestamp = "01JAN24:00:00:00"
    parts = [
        encode_header("LIBRARY"),
        f"{'SAS     SAS     SASLIB  9.4     Linux':64}{timestamp}{timestamp:80}".encode(),
        encode_header("MEMBER", "000000000000000001600000000140"),
        encode_header("DSCRPTR"),
        f"{'SAS     VISITS  SASDATA 9.4     Linux':64}{timestamp}{timestamp:80}".encode(),
        encode_header("NAMESTR", f"{len(columns):010}{0:020}"),
        b"".join(
            struct.pack(
                ">4h8s48s8x8s4xl52x",
                1,
                0,
                8,
                i + 1,
                f"{name:8}".encode(),
                b" " * 40 + (b"DATE    " if name in dates else b" " * 8),
                b" " * 8,
                8 * i,
            )
            for i, name in enumerate(columns)
        ),
        encode_header("OBS"),
        b"".join(
            encode_ibm_float(number) + bytes(6)
            for row in zip(*columns.values(), strict=True)
            for number in row
        ),
    ]
    return b"".join(map(pad_record, parts))


def test_sas_transport_keeps_zeros(tmp_path):
    path = tmp_path / "vs.xpt"
    path.write_bytes(encode_sas_transport({"ID": [0, 0, 9], "DAY": [0, 3, 1], "PAIN": [0, 70, 5]}))
    X = Cohort.read(path, subject="id", time="day")
    assert X.subjects.tolist() == [0, 9]
    assert X.to_events()[["time", "value"]].to_numpy().tolist() == [[0, 0], [3, 70], [1, 5]]


def test_workbook_provides_static_covariates(tmp_path):
    write_workbook(
        tmp_path / "static.xlsx", pd.DataFrame({"ID": ["007", 12], "age": [50, 60]}), True
    )
    X = Cohort.from_wide(TABLE, **ROLES, static=tmp_path / "static.xlsx")
    assert list_events(X, 2)[0] == (None, "age", 60)


def write_two_sheets(path, time="seen"):
    with pd.ExcelWriter(path) as book:
        for name, column in ("2023", "seen"), ("2024", time):
            TABLE.rename(columns={"seen": column}).to_excel(book, sheet_name=name, index=False)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.rds", lambda path: path.write_bytes(b"\x1f\x8b\x00"), r"type, \.rds, is unknown"),
        (
            "a.json",
            lambda path: TABLE.to_json(path, date_format="iso"),
            r"type, \.json, is unknown",
        ),
        ("a.zip", lambda path: write_zip(path, "a.csv", "b.csv"), "holds 2 files"),
        ("a.xlsx", lambda path: write_two_sheets(path, "visit date"), "Several of its sheets"),
        ("a.xlsx", lambda path: write_workbook(path, TABLE.assign(id=10**17)), "over 15 digits"),
        (
            "a.xlsx",
            lambda path: write_workbook(
                path, TABLE[:2].assign(seen=["31/01/2024", TABLE["seen"][1]])
            ),
            "swapped",
        ),
        (
            "a.xlsx",
            lambda path: write_workbook(path, TABLE.assign(id=[1, 2, "Mean", "By JS"])),
            "totals",
        ),
        ("a.xlsx", write_two_sheets, r"Several of its sheets \['2023', '2024'"),
        ("a.xlsx", lambda path: write_workbook(path, TABLE[["id", "temp"]]), "no column 'seen'"),
        *[
            (f"a.{suffix}", TABLE.to_csv, "Cannot read")
            for suffix in ("xlsx", "dta", "xpt", "sav", "sas7bdat", "parquet", "zip", "csv.gz")
        ],
    ],
)
def test_invalid_file_is_rejected(name, write, message, tmp_path):
    write(tmp_path / "saved.xlsx")
    with pytest.raises(ValueError, match=message):
        Cohort.read((tmp_path / "saved.xlsx").rename(tmp_path / name), **ROLES)


def test_sheet_is_selected_by_name_or_static_columns(tmp_path):
    path = tmp_path / "a.xlsx"
    with pd.ExcelWriter(path) as book:
        TABLE[:2].to_excel(book, sheet_name="2023", index=False)
        TABLE[2:].to_excel(book, sheet_name="2024", index=False)
        pd.DataFrame({"id": [5], "age": [50]}).to_excel(book, sheet_name="people", index=False)
    assert Cohort.read(path, **ROLES, sheet="2024").subjects.tolist() == ["NB", "12"]
    assert Cohort.read(path, subject="id", time=None, static="age").subjects.tolist() == [5]
    with pytest.raises(ValueError, match="no sheet '2025'"):
        Cohort.read(path, **ROLES, sheet="2025")


def test_missing_dependency_is_named(tmp_path, monkeypatch):
    write_workbook(tmp_path / "a.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match="openpyxl"):
        Cohort.read(tmp_path / "a.xlsx", **ROLES)


def test_sas_transport_dates_are_times_but_not_variables(tmp_path):
    columns = {"ID": [1, 2], "SEEN": [1, 31], "PAIN": [3, 4], "DTHDT": [200, 201]}
    path = tmp_path / "vs.xpt"
    path.write_bytes(encode_sas_transport(columns, dates=["SEEN", "DTHDT"]))
    with pytest.raises(ValueError, match="DTHDT"):
        Cohort.read(path, **ROLES)
    times = Cohort.read(path, **ROLES, drop="DTHDT").to_events()["time"]
    assert times.tolist() == [pd.Timestamp("1960-01-02"), pd.Timestamp("1960-02-01")]


def test_partly_labelled_stata_column_stays_numeric(tmp_path):
    table = pd.DataFrame({"id": range(6), "seen": 0, "glucose": [90, 85, -9, 120, 101, 77]})
    table.to_stata(tmp_path / "a.dta", value_labels={"glucose": {-9: "refused"}})
    X = Cohort.read(tmp_path / "a.dta", **ROLES, missing=-9)
    assert X.describe()["kind"].to_dict() == {"glucose": "numeric"}
    assert X.to_events()["value"].tolist() == [90, 85, 120, 101, 77]
