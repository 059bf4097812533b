"""Variants of exported text files produce the clean file's cohort, or raise an error."""

import codecs
import csv
import gzip

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import Cohort
from tests.support.records import hash_contents

WIDE = pd.DataFrame(
    {
        "patient_id": ["007", "007", "NB", "7"],
        "seen": pd.to_datetime(
            ["2024-01-31 00:00", "2024-02-01 12:30", "2024-03-02 00:15", "2024-04-05 23:05"]
        ),
        "temp": [37.5, 36.25, None, -1.5],
        "cells": [1234.5, 2500, 12, 1234567],
        "eyes": ["None", "To Pain", "None", "Öffnet"],
        "note": ['said "fine", then; slept\nall night', None, "pain in the left arm", None],
    }
)
LONG = WIDE.melt(["patient_id", "seen"], var_name="name").dropna()
WIDE_ROLES = {"subject": "patient_id", "time": "seen"}
LAYOUTS = {
    "wide": (WIDE, WIDE_ROLES),
    "long": (LONG, WIDE_ROLES | {"variable": "name", "value": "value"}),
}


def format_floats(table, format_number):
    return table.map(lambda x: format_number(x) if isinstance(x, float) and x == x else x)


def format_european(number):
    return f"{number:,}".removesuffix(".0").translate(str.maketrans(".,", ",."))


def format_csv(table, index=False, **options):
    """Write 12, not 12.0, whose spelling a cohort keeps because it can be a code."""
    return format_floats(table, "{:.10g}".format).to_csv(index=index, **options)


def format_padded_csv(table):
    rows = csv.reader(format_csv(table).splitlines(keepends=True))
    quoted = [['"' + cell.replace('"', '""') + '"' for cell in row] for row in rows]
    return "\n".join(", ".join(row) for row in quoted)


EXPORTERS = {
    "clean": format_csv,
    "tabs": lambda table: format_csv(table, sep="\t"),
    "bars": lambda table: format_csv(table, sep="|"),
    "decimal commas": lambda table: format_csv(format_floats(table, format_european), sep=";"),
    "quoted decimal commas": lambda table: format_csv(format_floats(table, format_european)),
    "thousands": lambda table: format_csv(
        format_floats(table, lambda x: f"{x:,}".removesuffix(".0"))
    ),
    "spaces": lambda table: format_csv(
        format_floats(table, lambda x: f"{x:,.10g}".replace(",", "\u00a0"))
    ),
    "minus sign": lambda table: format_csv(table).replace("-1.5", "\u22121.5"),
    "bom": lambda table: "\ufeff" + format_csv(table),
    "crlf": lambda table: format_csv(table, lineterminator="\r\n"),
    "cr": lambda table: format_csv(table, lineterminator="\r"),
    "header": lambda table: format_csv(
        table.rename(columns={"patient_id": " Patient ID", "seen": "SEEN "})
    ),
    "title": lambda table: 'sep=,\nWard 3; "new" wing, 2024\n\n,,,\n' + format_csv(table),
    "empty rows": lambda table: (
        format_csv(table).replace("\nNB,", "\n\n  \n,,\n,,,,,\nNB,") + ",,,\n\n"
    ),
    "trailing separator": lambda table: format_csv(table.assign(**{"": None})),
    "row numbers": lambda table: format_csv(table, index=True),
    "padded": format_padded_csv,
    "markers": lambda table: format_csv(table, na_rep="NULL"),
} | {
    date_format: lambda table, date_format=date_format: format_csv(table, date_format=date_format)
    for date_format in [
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%m/%d/%y %H:%M",
        "%d.%m.%Y %H:%M:%S",
        "%Y/%m/%d %H:%M",
        "%d %b %Y %H:%M",
        "%B %d, %Y %H:%M",
        "%d%b%Y:%H:%M:%S",
        "%Y%m%d%H%M%S",
    ]
}


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Cohort.read(path, **{"subject": "id", "time": "t"} | options)

    return read_content


def hash_expected_cohort(layout):
    table, roles = LAYOUTS[layout]
    return hash_contents(
        (Cohort.from_long if layout == "long" else Cohort.from_wide)(table, **roles)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_export_variants_produce_the_same_cohort(read_content, layout, exporter):
    table, roles = LAYOUTS[layout]
    assert hash_contents(read_content(EXPORTERS[exporter](table), **roles)) == hash_expected_cohort(
        layout
    )


def test_whole_numbers_written_as_floats_keep_their_values(read_content):
    X = read_content(WIDE.to_csv(index=False), **WIDE_ROLES)
    expected_cohort = Cohort.from_wide(WIDE, **WIDE_ROLES)
    np.testing.assert_array_equal(X.events.value, expected_cohort.events.value)
    np.testing.assert_array_equal(X.variables.kind, expected_cohort.variables.kind)


def test_gzip_and_parquet_are_read_unless_truncated(read_content):
    compressed = gzip.compress(format_csv(WIDE, sep="\t").encode())
    assert hash_contents(
        read_content(compressed, "data.tsv.gz", **WIDE_ROLES)
    ) == hash_expected_cohort("wide")
    for table in WIDE, WIDE.set_index("patient_id"), WIDE.set_axis([5, 3, 9, 1]):
        assert hash_contents(
            read_content(table.to_parquet(), "data.parquet", **WIDE_ROLES)
        ) == hash_expected_cohort("wide")
    for content, name in (
        (compressed[:-20], "data.tsv.gz"),
        (WIDE.to_parquet()[:-20], "data.parquet"),
    ):
        with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
            read_content(content, name, **WIDE_ROLES)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encoding_must_be_specified(read_content, encoding):
    content = codecs.encode(format_csv(WIDE), encoding)
    with pytest.raises(ValueError, match="encoding="):
        read_content(content, **WIDE_ROLES)
    assert hash_contents(
        read_content(content, **WIDE_ROLES, encoding=encoding)
    ) == hash_expected_cohort("wide")


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7"],
        ["1e3", "1000"],
        ["9999999999999999998", "9999999999999999999"],
        [1234567890123456788, 1234567890123456789],
    ],
)
def test_distinct_ids_are_preserved(read_content, ids):
    assert read_content(f"id,t,x\n{ids[0]},0,1\n,,\n{ids[1]},0,2\n").subjects.tolist() == ids


def test_integer_ids_written_as_floats_match_integer_labels(read_content):
    X = read_content("id,t,x\n12.0,0,1\n3.0,0,2\n")
    assert X.align(pd.Series({3: "b", 12: "a"})).tolist() == ["a", "b"]


def test_static_file_or_table_is_joined_by_id(read_content, tmp_path):
    path = tmp_path / "patients.csv"
    path.write_text("ID;Age;died\n2;60,5;1\n007;70;0\n1;50;0\n")
    X = read_content("id,t,x\n1,0,1\n2,0,2\n", static=str(path), drop=["Died"])
    assert X.subjects.tolist() == [1, 2, "007"]
    assert X.variables.name.tolist() == ["x", "Age"]
    assert X.events.value[X.events.start].tolist() == [50, 60.5, 70]
    X = read_content("id,t,x\nA,0,1\n2,0,2\n", static=pd.DataFrame({"id": [2], "age": [60]}))
    assert X.subjects.tolist() == ["A", "2"]
    assert X.events.value.tolist() == [1, 60, 2]


def test_na_is_blank_as_a_value_and_sodium_as_a_variable(read_content):
    X = read_content("id,t,k,v\n1,0,NA,140\n1,1,NA,NA\n1,2,NA,#N/A\n", variable="k", value="v")
    assert X.describe().loc["NA", ["kind", "count"]].tolist() == ["numeric", 3]
    assert X.events.find_blank_rows(slice(None)).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["1,234", "2"], {"decimal": ","}, [1.234, 2]),
        (["1,234", "2"], {"decimal": "."}, [1234, 2]),
        (["1,234", "0,123"], {}, [1.234, 0.123]),
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["1.234", "2.5"], {}, [1.234, 2.5]),
        (["<0,5", "1,5E+02"], {}, [0.5, 150]),
    ],
)
def test_decimal_mark_is_inferred_or_applied(read_content, cells, options, values):
    X = read_content("id;t;x\n1;0;{}\n1;1;{}\n".format(*cells), **options)
    assert X.events.value.tolist() == values


@pytest.mark.parametrize(
    ("times", "options", "hours"),
    [
        (["2024-03-31T00:00+01:00", "2024-03-31T12:00+0200"], {}, 11),
        (["31/03/2024 00:00 +01:00", "31/03/2024 12:00 UTC"], {}, 13),
        (["2024-03-31 00:00", "2024-03-31 12:00"], {"time_zone": "Europe/Paris"}, 11),
        (["01/02/2024 0:00", "02/02/2024 6:00"], {"time_format": "%d/%m/%Y"}, 30),
        (["01/02/2024", "02/02/2024 5:59:59"], {"time_format": "%d/%m/%Y"}, 6),
        (["01/02/2024 0:00", "02/02/2024 0:00"], {"time_format": "%m/%d/%Y %H:%M"}, 31 * 24),
        (["20240131", "20240201"], {}, 24),
        (["0:30", "48:00"], {}, 47.5),
        (["0 days 01:00:00", "1 days"], {}, 23),
        (["1.5", "2"], {"time_unit": "D"}, 12),
    ],
)
def test_time_intervals_are_exact(read_content, times, options, hours):
    X = read_content("id,t,x\n1,{},1\n1,{},2\n".format(*times), **options)
    assert np.diff(X.events.time).tolist() == [hours * 3600]


def test_very_wide_file_stays_dense(read_content):
    values = np.arange(4002.0).reshape(2, 2001)
    values[0, 5] = np.nan
    table = pd.DataFrame(values, columns=[f"cg{i:04}" for i in range(2001)])
    table = table.assign(id=[1, 2], t=["2024-01-31", "2024-02-01"], sex=["f", "m"])
    np.testing.assert_array_equal(read_content(format_csv(table)).blocks["numeric"].values, values)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,t,x\n1,01/02/2024,1\n", {}, "time_format='%d/%m/%Y' or '%m/%d/%Y'"),
        ("id,t,x\n1,01.02.2024,1\n", {}, "time_format='%d.%m.%Y'"),
        ("id,t,x\n1,13/02/2024,1\n1,02/13/2024,1\n", {}, "cannot be read.* data row 2"),
        ("id,t,x\n1,2024-02-30,1\n", {}, "cannot be read"),
        ("id,t,x\n1,2024-01-01 10:00Z,1\n1,2024-01-01 11:00,1\n", {}, "with and without"),
        ("id,t,x\n1,2024-10-27 02:30,1\n", {"time_zone": "Europe/Paris"}, "daylight saving"),
        ("id,t,x\n1,2024-10-27,1\n", {"time_zone": "Mars"}, "time_zone="),
        ("id,t,x\n1,NA,1\n1,,2\n1,3,2\n", {}, "'t' has no time.* 2 row"),
        ("id,t,x\n,1,1\n", {}, "'id' is empty in 1 row"),
        ("id;t;x\n1;0;2\n1;1;1,234\n", {}, "'x' has the ambiguous number 1,234"),
        ("id;t;x\n1;0;1.234\n", {}, "decimal="),
        ("id,t,x\n1,0,1.234\n1,1,2.5\n", {"decimal": ","}, "contradict"),
        ("id,t,x\n1,0,1\n1,1\n", {}, "row 2 has 2 field"),
        ("id,t,x\n1,0,1,5\n1,1,2,5\n", {}, "row 1 has 4 field"),
        ('id,t,x\n1,0,"a\n1,1,b\n', {}, "quote in or before data row"),
        ('id,t,x\n1,0,"a\n1,1,"b\n', {}, "quote in or before data row"),
        ("id,t,x\n1,0,1\n2,1,1\nTotal,1,2\n", {}, "totals"),
        ("id,t,x,x\n1,0,1,2\n", {}, "same name"),
        ("id,t,x\n1.23457E+18,0,1\n", {}, "spreadsheet has rounded"),
        ("id,t,dod\n1,0,2024-01-31\n", {}, "'dod' holds dates"),
        ("id,time,x\n1,0,1\n", {"time": "tim"}, "Did you mean 'time'"),
        ("id,t,x\n1,0,1\n", {"drop": ["died"]}, "no column 'died'"),
        ("id,t,x\n1,0,1\n", {"value": "x"}, "needs variable="),
        ("id,t,x\n1,0,1\n", {"time_format": "mixed"}, "codes of strftime"),
        ("1,0,1\n", {}, "header"),
        ("", {}, "header"),
        ("id,t,x\n", {}, "empty"),
        ("id,t,x", {}, "empty"),
        ("", {"name": "data.xlsx"}, "workbook"),
    ],
)
def test_ambiguous_or_malformed_file_is_rejected(read_content, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_content(content, **options)


def test_outcome_columns_of_real_file_are_leak_candidates(data_home):
    X = Cohort.read(data_home / "visits" / "pbcseq.csv", subject="id", time="day")
    assert (len(X), X.lengths.sum()) == (312, 1945)
    assert set(X.schema.constant) == {"futime", "status", "trt", "age", "sex"}
