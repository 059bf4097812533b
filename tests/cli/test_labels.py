"""Label files are parsed strictly, and the outcome is stated or evident."""

import warnings

import numpy as np
import pandas as pd
import pytest

from sklearn_caat._targets import parse_survival_target
from sklearn_caat.cli._arguments import make_parser
from sklearn_caat.cli._labels import read_labels
from sklearn_caat.cli._records import get_missing_codes

MANY_NUMBERS = [str(number) for number in range(20, 32)]
DAYS = ["3", "10", "25"]


@pytest.fixture
def parse_labels(tmp_path):
    def parse(columns, *options, suffix="csv", **write_options):
        table = pd.DataFrame(columns)
        table.insert(0, "id", range(len(table)))
        path = tmp_path / f"labels.{suffix}"
        if suffix == "dta":
            table.to_stata(path, write_index=False, **write_options)
        else:
            getattr(table, f"to_{suffix}")(path, index=False, **write_options)
        command = ["train", "visits.csv", "--whole-record", "-o", "model", "--labels", str(path)]
        args = make_parser().parse_args([*command, *options])
        return read_labels(args, "id", get_missing_codes(args))

    return parse


def get_values(labels, column=0):
    return labels.values.iloc[:, column].tolist()


@pytest.mark.filterwarnings("ignore:.*differ only in spelling")
@pytest.mark.parametrize(
    "classes",
    [
        ["0", "<30", ">30"],
        ["Home", "SNF", "None"],
        ["a", "A", "b"],
        ["038", "38", "39"],
        ["250", "250.0", "401"],
        ["3 days", "3 weeks", "3 years"],
        ["120/80", "120/90", "130/80"],
        ["90071992547409931", "90071992547409932", "5"],
    ],
)
def test_classes_stay_as_written(parse_labels, classes):
    labels = parse_labels({"y": [*classes, "NA", ""]})
    assert get_values(labels) == classes
    assert (labels.kind, labels.outcome) == ("classes", None)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1 day", "2 days", "3 Days"], ["--kind=number"], [1, 2, 3]),
        (["1,5", "2,25", "1.000,5"], [], [1.5, 2.25, 1000.5]),
        ([f"{number} kg" for number in MANY_NUMBERS], [], list(range(20, 32))),
    ],
)
def test_numbers_may_share_one_unit(parse_labels, cells, options, expected):
    labels = parse_labels({"y": cells}, *options, sep=";")
    assert (labels.kind, get_values(labels)) == ("number", expected)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"y": [*MANY_NUMBERS, ">60"]}, "'y' holds '>60' among numbers"),
        ({"y": [*MANY_NUMBERS, "inf"]}, "'y' holds 'inf' among numbers"),
        ({"y": [*MANY_NUMBERS, "5 lb"]}, "'y' has more than one unit"),
        ({"y": [*MANY_NUMBERS, "038"]}, "--kind classes"),
        ({"y": ["", "NA"]}, "'y' holds no label"),
        ({"event": 1, "duration": ["3 days", "2 weeks"]}, "'duration' has more than one unit"),
        ({"event": 1, "duration": ["3", "2 weeks"]}, "'duration' has more than one unit"),
        ({"event": 1, "duration": ["3", ">365"]}, "'duration' holds '>365'"),
        ({"event": 1, "duration": ["3", "1 year 2 months"]}, "'duration' has more than one unit"),
    ],
)
def test_invalid_numbers_raise(parse_labels, columns, message):
    with pytest.raises(ValueError, match=message):
        parse_labels(columns)


def test_duration_with_mixed_unit_column_raises(parse_labels):
    columns = {"CNSR": [0, 1, 0], "AVAL": DAYS, "AVALU": ["DAYS", "MONTHS", "DAYS"]}
    with pytest.raises(ValueError, match="'AVALU'"):
        parse_labels(columns, "--label=CNSR", "--duration=AVAL")


@pytest.mark.parametrize(
    ("name", "cells", "kind", "expected"),
    [
        ("categorical_value", MANY_NUMBERS, "classes", MANY_NUMBERS),
        ("categorical_value", ["NA", "EU", "AS"], "classes", ["NA", "EU", "AS"]),
        ("float_value", np.float32([0, 1, 1]), "number", [0, 1, 1]),
        ("integer_value", [1, 2, 3], "number", [1, 2, 3]),
        ("boolean_value", [True, None, False], "classes", [1, 0]),
    ],
)
def test_meds_column_name_sets_the_kind(parse_labels, name, cells, kind, expected):
    labels = parse_labels({name: cells, "time_to_event": pd.Timedelta("3D")}, suffix="parquet")
    assert (labels.kind, get_values(labels)) == (kind, expected)


@pytest.mark.parametrize(
    ("cells", "missing"),
    [([0, 1, 1], "0"), ([0, 1, 1], "1"), (["no", "yes", "no"], "no"), ([1, 2, 3], "9")],
)
def test_missing_option_keeps_evident_labels(parse_labels, cells, missing):
    assert get_values(parse_labels({"y": cells}, "--missing", missing)) == cells


@pytest.mark.parametrize(
    ("cells", "code"),
    [
        ([-1, *range(20)], "-1"),
        ([0, 1, 9], "9"),
        ([-1, 0, 1], "-1"),
        (["0", "mild", "severe"], "0"),
        (range(20), "0"),
    ],
)
def test_missing_code_among_labels_needs_label_missing(parse_labels, cells, code):
    with pytest.raises(ValueError, match=r"'y' holds .* --label-missing"):
        parse_labels({"y": cells}, f"--missing={code}")
    with pytest.warns(UserWarning, match="are kept"):
        labels = parse_labels({"y": cells}, f"--missing={code}", "--label-missing=")
    assert len(labels.values) == len(cells)
    options = f"--missing={code}", f"--label-missing={code}"
    positive = ["--positive=severe"] if "severe" in cells else []
    assert len(parse_labels({"y": cells}, *options, *positive).values) == len(cells) - 1


def test_missing_option_matches_codes_behind_stata_value_labels(parse_labels):
    options = {"suffix": "dta", "value_labels": {"y": {1: "Yes", 2: "No", 8: "Maybe"}}}
    with pytest.warns(UserWarning, match="read as missing labels"):
        labels = parse_labels({"y": [1, 2, 9]}, "--missing=9", **options)
    assert (get_values(labels), labels.outcome) == (["Yes", "No"], "Yes")
    assert get_values(parse_labels({"y": [1, 2]}, "--missing=2", **options)) == ["Yes", "No"]
    with pytest.raises(ValueError, match=r"'Maybe'.* --label-missing"):
        parse_labels({"y": [1, 2, 8]}, "--missing=8", **options)
    labels = parse_labels({"y": [1, 2, 8]}, "--label-missing=8", **options)
    assert get_values(labels) == ["Yes", "No"]


def test_missing_code_of_all_tables_is_checked_against_labels(parse_labels, tmp_path):
    path = tmp_path / "tables.toml"
    path.write_text("missing = 9\n[labs]\nmissing = 2\n[drugs]\n")
    with pytest.raises(ValueError, match="'y' holds '9', which"):
        parse_labels({"y": [1, 2, 3, 9]}, f"--tables={path}")


@pytest.mark.parametrize(
    ("name", "cells", "positive"),
    [
        ("died", ["1", "2"], "1"),
        ("fate", ["Died", "Survived"], "died"),
        ("survived", ["0", "1"], "0"),
        ("isCensored", ["False", "True"], "false"),
        ("OS_CNSR", ["0", "1"], "0"),
        ("cens", ["1", "0"], "1"),
        ("alive_90d", ["N", "Y"], "N"),
    ],
)
@pytest.mark.parametrize("is_event", [False, True])
def test_outcome_that_is_not_evident_must_be_stated(parse_labels, name, cells, positive, is_event):
    columns = {name: cells, "days": DAYS[:2]}
    options = ["--label", name, *(["--duration=days"] if is_event else [])]
    with pytest.raises(ValueError, match=f"'{name}'.* --positive"):
        parse_labels(columns, *options)
    labels = parse_labels(columns, *options, "--positive", positive)
    outcome = 1 if is_event else labels.outcome
    assert [value == outcome for value in get_values(labels)] == [True, False]


def test_cnsr_is_zero_for_the_event(parse_labels):
    labels = parse_labels({"AVAL": DAYS, "CNSR": [0, 1, 2]}, "--duration=AVAL")
    assert (get_values(labels), get_values(labels, 1)) == ([1, 0, 0], [3, 10, 25])


def test_structured_array_with_censoring_flag_raises():
    with pytest.raises(ValueError, match="'CNSR'"):
        parse_survival_target(pd.DataFrame({"CNSR": [0, 1], "AVAL": 3}).to_records(index=False))
    # scikit-survival's data sets call the event "cens".
    event, _ = parse_survival_target(
        pd.DataFrame({"cens": [0, 1], "time": 3}).to_records(index=False)
    )
    assert event.tolist() == [False, True]


def test_positive_that_matches_two_spellings_raises(parse_labels):
    columns = {"y": ["Died", "died", "home"]}
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(ValueError, match="--case-sensitive"):
            parse_labels(columns, "--positive=died")
        labels = parse_labels(columns, "--positive=died", "--case-sensitive")
    assert get_values(labels) == ["not died", "died", "not died"]
