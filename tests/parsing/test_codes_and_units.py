"""Text codes are compared as written, and a variable has one unit."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sklearn_caat import Cohort, SummaryFeatures, load
from sklearn_caat._features import VariableKind
from tests.support.paths import STORED

ROLES = {"subject": "id", "time": "t"}
PLAIN_NUMBERS = [str(60 + index / 10) for index in range(400)]


def build_codes(codes, **options):
    table = pd.DataFrame({"id": range(len(codes)), "t": 0, "code": codes})
    return Cohort.from_long(table, **ROLES, variable="code", **options)


def build_values(values, **options):
    table = pd.DataFrame({"id": range(len(values)), "t": 0, "x": values})
    return Cohort.from_wide(table, **ROLES, **options)


def fit_summary(X):
    return SummaryFeatures().set_output(transform="pandas").fit(X)


def test_variable_names_keep_a_trailing_zero():
    X = build_codes(["250", "250.0", "250.00", "038", "038.0"] * 5)
    counts = fit_summary(X).transform(X).filter(like="_count")
    assert counts.sum().tolist() == [5] * 5
    assert len(build_codes(["250", "250.0"], drop=["250"]).to_events()) == 1
    combined = Cohort.combine([build_codes(["250"]), build_codes(["250.0"])])
    assert combined.describe().index.tolist() == ["250", "250.0"]


def test_numeric_variable_names_are_compared_as_numbers():
    parts = [build_codes([250.0]), build_codes([250]), build_codes(["250"])]
    assert Cohort.combine(parts).describe().index.tolist() == ["250"]


@pytest.mark.parametrize("codes", [["250", "250.0"], ["250", "250.0", "038", "038.0", "V10"]])
def test_categories_keep_a_trailing_zero(codes):
    X = build_values(codes * 5, categorical=["x"])
    model = fit_summary(X)
    assert X.to_events()["value"][1] == "250.0"
    for code in codes:  # alone, "250.0" is inferred to be a number
        assert model.transform(build_values([code]))[f"x={code.lower()}_mean"].item() == 1
    assert (model.transform(X).filter(like="_mean").sum() == 5).all()


@pytest.mark.parametrize("training", [[-1, 2], [-1.0, 2.0], ["-1", "2"], ["-1.0", "2.0"]])
def test_numeric_categories_do_not_depend_on_the_export(training):
    model = fit_summary(build_values(training * 5, categorical=["x"]))
    for values in [2], [2.0], ["2"], ["2.0"]:
        assert model.transform(build_values(values))["x=2_mean"].item() == 1


def test_measurement_with_a_trailing_zero_is_a_number():
    assert build_values(["37.0", "37.5"]).to_events()["value"].dtype == float


def test_stored_model_still_merges_a_trailing_zero():
    stored = load(STORED / "format2" / "embedder.caat").input_.columns
    assert not stored.variables.exact_names
    assert not stored.variables.exact_categories.any()
    assert stored.variables.blank_is_event is None
    model = fit_summary(build_codes(["250", "9//401"] * 5))
    vars(model.input_.columns.variables)["exact_names"] = False
    assert model.input_.columns.variables.kind.tolist() == [VariableKind.CODE] * 2
    expected = model.transform(build_codes(["250", "9//401"]))
    assert_array_equal(model.transform(build_codes(["250.0", "9//401.0"])), expected)


@pytest.mark.parametrize("build", [build_codes, build_values])
@pytest.mark.parametrize("codes", [["H33z.", "H33Z."], ["G3a..", "G3A.."]])
def test_read_codes_are_not_merged(build, codes):
    with pytest.raises(ValueError, match="case_sensitive=True"):
        build(codes)
    X = build(codes * 5, case_sensitive=True)
    assert len(np.unique(fit_summary(X).transform(X), axis=0)) == 2


@pytest.mark.parametrize(
    "cells",
    [
        ("70 kg", "154 lb"),
        ("37 C", "98.6 F"),
        ("5 mmol/L", "90 mg/dL"),
        ("1 L", "900 mL"),
        ("2 h", "90 min"),
        ("170cm", "67 inches"),
        ("$70", "€70"),
    ],
)
def test_two_units_are_rejected_at_any_frequency(cells):
    with pytest.raises(ValueError, match="'x' has values in several units"):
        build_values([*cells, *PLAIN_NUMBERS])


def test_rare_units_are_compared_between_cohorts():
    kilograms = build_values(["70 kg", *PLAIN_NUMBERS])
    pounds = build_values(["154 lb", *PLAIN_NUMBERS])
    with pytest.raises(ValueError, match="several units"):
        Cohort.combine([kilograms, pounds])
    for X in pounds, build_values(["154 lb", "refused", "refused"]):
        with pytest.raises(ValueError, match="several units"):
            fit_summary(kilograms).transform(X)


def test_rare_flags_are_not_units():
    X = build_values(["70 mg/dL", "99 H", "10 L", "80 hem", *PLAIN_NUMBERS])
    assert X.describe().loc["x", ["kind", "count"]].tolist() == ["numeric", 404]
