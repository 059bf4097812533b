"""No value is lost or misread: blanks, units and kinds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_caat import Cohort, LSTMClassifier, SequenceAggregator
from sklearn_caat._records import TEXT_DTYPE
from tests.support.cohorts import (
    ROLES,
    assert_embeddings_close,
    compute_last_step_distances,
    make_fast_embedder,
    make_long_cohort,
)
from tests.support.value_tables import NUMBERS, compute_summary, extract_values, make_value_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def make_pulse_rows(subject_count=12):
    return [(i, t, "pulse", 60.0 + 2 * i + t) for i in range(subject_count) for t in range(4)]


@pytest.mark.parametrize("dosed_count", [1, 6, 11])
@pytest.mark.parametrize("times", [[1.5], [1], [0, 1, 2]], ids=["apart", "once", "most visits"])
def test_valueless_row_is_an_event(dosed_count, times):
    drug = [
        (i, t, "morphine", i + t + 1 if i < dosed_count else None) for i in range(12) for t in times
    ]
    X = make_long_cohort(make_pulse_rows() + drug)
    assert X.describe().loc["morphine", "count"] == len(drug)
    model = make_fast_embedder(max_epochs=0).fit(X)
    without_last_dose = make_long_cohort(make_pulse_rows() + drug[: -len(times)])
    assert (
        compute_last_step_distances(model.transform(X), model.transform(without_last_dose))[-1]
        > 1e-3
    )


def test_code_beside_a_measurement_is_not_missing():
    doses = [(i, 1.5, "propofol", 20.0 + i) for i in range(12)]
    codes = [(i, 1.5, "intubation", None) for i in range(12)]
    assert (
        make_long_cohort(make_pulse_rows() + doses + codes).describe().loc["intubation", "count"]
        == 12
    )


def test_single_variable_keeps_its_valueless_events():
    X = make_long_cohort(
        [(i, t, "morphine", i + t if i % 4 else None) for i in range(12) for t in range(3)]
    )
    assert X.describe().loc["morphine", "count"] == 36


@pytest.mark.parametrize("fill_fraction", [0.9, 0.4, 0.15])
def test_blanks_of_melted_table_are_missing_at_any_sparsity(fill_fraction):
    rng = np.random.default_rng(1)
    visits = pd.DataFrame(make_pulse_rows(30)).iloc[:, :2]
    visits.columns = ["id", "t"]
    for name in "urea", "ferritin", "lipase":
        visits[name] = np.where(rng.random(120) < fill_fraction, rng.normal(50, 9, 120), np.nan)
    wide = Cohort.from_wide(visits, subject="id", time="t")
    melted = make_long_cohort(visits.melt(["id", "t"], var_name="name"))
    pd.testing.assert_frame_equal(compute_summary(melted), compute_summary(wide))


def test_model_keeps_fitted_meaning_of_blanks():
    drug = [(i, 1.5, "morphine", i if i % 2 else None) for i in range(12)]
    events = pd.DataFrame(make_pulse_rows() + drug, columns=list(ROLES.values()))
    X = make_long_cohort(events)
    model = make_fast_embedder(max_epochs=0).fit(X)
    assert_embeddings_close(
        model.transform(make_long_cohort(events[events["id"] == 4])), model.transform(X[[4]])
    )


@pytest.mark.parametrize(
    "words",
    [
        ["E3"],
        ["087"],
        ["H1", "L2"],
        ["haemolysed"] * 60,
        ["see the comment of the lab"] * 40,
        ["E101"],
        [f"sample {c}{d} lost" for c in "abcde" for d in "uvwxyz"],
    ],
    ids=lambda words: words[0],
)
def test_many_distinct_numbers_are_numeric_among_any_words(build, words):
    X = build(make_value_table(NUMBERS + words))
    assert X.describe().loc["x", ["kind", "count"]].tolist() == ["numeric", 24 + len(words)]
    assert_allclose(extract_values(compute_summary(X))[:24], np.array(NUMBERS, dtype=float))


def test_words_among_numbers_are_categories(build):
    table = compute_summary(
        build(make_value_table(NUMBERS + ["trace", "150", "clotted", "150"] * 6))
    )
    assert not table.iloc[-1].equals(table.iloc[-2])


def test_numeric_option_overrides_inference(build):
    X = build(make_value_table(["1", "2", "absent", "absent", "absent", "3"]), numeric=["x"])
    assert compute_summary(X)["x_max"].tolist()[::2] == [2, 3]


@pytest.mark.parametrize(
    ("cell", "missing"),
    [("-77", -77), ("-77.0", [-77]), ("9999", "9999"), ("Refused", ["refused"]), ("99.9", 99.9)],
)
def test_missing_option_overrides_parsing(build, cell, missing):
    X = build(make_value_table([*NUMBERS, cell, "5"]), missing=missing)
    assert X.describe().loc["x", ["count", "empty"]].tolist() == [25, 1]
    assert compute_summary(X).iloc[-1][["x_min", "x_max"]].tolist() == [5, 5]


def test_declared_missing_value_is_not_an_event():
    rows = [(i, 1.5, "urea", -77 if i < 3 else 5.0 + i) for i in range(12)]
    declared = make_long_cohort(make_pulse_rows() + rows, missing=-77)
    removed = make_long_cohort(make_pulse_rows() + rows[3:])
    pd.testing.assert_frame_equal(compute_summary(declared), compute_summary(removed))


@pytest.mark.parametrize("template", ["{}/{}", "{} / {}", "{}/{} mmHg", "{}.5/{}"])
def test_pair_is_parsed_as_two_numbers(build, template):
    table = compute_summary(
        build(make_value_table([template.format(110 + i, 90 - i) for i in range(24)]))
    )
    assert_allclose(extract_values(table) // 1, 110 + np.arange(24))
    assert_allclose(extract_values(table, "x (second)"), 90 - np.arange(24))


@pytest.mark.parametrize(
    "unit",
    [
        "lb",
        " mg/dL",
        "%",
        " °F",
        " µmol/L",
        " /min",
        " mL/min/1.73m2",
        " x10^9/L",
        " mm Hg",
        " beats/min",
        " 10*3/uL",
        " kg/m²",
        " mm[Hg]",
        " grams",
    ],
)
def test_one_unit_is_dropped(unit):
    X = make_long_cohort(make_value_table([number + unit for number in NUMBERS]))
    assert_allclose(extract_values(compute_summary(X)), np.array(NUMBERS, dtype=float))


@pytest.mark.parametrize(
    "units", [("mg/dL", "mmol/L"), ("°C", "°F"), ("g", "mg"), ("h", "min"), ("mIU/L", "IU/L")]
)
def test_two_units_are_rejected(build, units):
    with pytest.raises(ValueError, match=r"'x'.*units"):
        build(make_value_table([f"{number} {units[i == 7]}" for i, number in enumerate(NUMBERS)]))


@pytest.mark.parametrize("dtype", ["int64", "str"])
@pytest.mark.parametrize("base", [44054006, 2**53 + 1, 900000000000207008])
def test_long_integers_are_codes_with_every_digit(build, base, dtype):
    X = build(make_value_table(pd.Series([base, base + 1, base + 2] * 12).astype(dtype)))
    assert X.describe().loc["x", "kind"] == "categorical"
    names = " ".join(compute_summary(X).columns)
    assert all(str(base + i) in names for i in range(3))


def test_codes_that_end_in_zeros_are_codes():
    X = make_long_cohort(make_value_table([59621000, 40055000, 271737000, 44054006] * 6))
    assert X.describe().loc["x", "kind"] == "categorical"


def test_spreadsheet_rounded_codes_are_rejected(build):
    with pytest.raises(ValueError, match=r"'x'.*(digits|rounded)"):
        build(make_value_table(["267036007", "49727002", "1.06928E+16"] * 8))


@pytest.mark.parametrize(
    "phrase", ["患者夜间咳嗽加重并伴有低热", "昨夜から咳がひどく熱もあります", "ผู้ป่วยมีไข้และไอมาก"]
)
def test_text_without_spaces_is_text(build, phrase):
    notes = [phrase[i:] + phrase[:i] + phrase for i in range(12)]
    assert build(make_value_table(notes)).describe().loc["x", "kind"] == "text"


def test_names_differing_in_case_merge_unless_case_sensitive(build):
    table = make_value_table(NUMBERS, name=["SpO2", "SPO2"] * 12)
    with pytest.warns(UserWarning, match="'SPO2', 'SpO2'"):
        assert build(table).describe()["count"].tolist() == [24]
    case_sensitive_summary = compute_summary(build(table, case_sensitive=True))
    assert (case_sensitive_summary["SPO2_mean"] - case_sensitive_summary["SpO2_mean"] == 3).all()


@pytest.mark.parametrize("subject_ids", [range(1, 200, 2), range(190, 200), [57, 123]])
def test_every_variable_gets_a_scale_in_a_large_cohort(monkeypatch, subject_ids):
    monkeypatch.setattr("sklearn_caat._features._column_fitting.MAX_FIT_ROWS", 100)
    rare = [(i, 2, "ferritin", 300.0 + 2 * i) for i in subject_ids]
    model = make_fast_embedder(max_epochs=0).fit(make_long_cohort(make_pulse_rows(200) + rare))
    low, high = (
        make_long_cohort([*make_pulse_rows(1), (0, 2, "ferritin", rare[i][3])]) for i in (0, -1)
    )
    assert compute_last_step_distances(model.transform(low), model.transform(high))[0] > 0.01


def test_truncation_is_independent_of_other_subjects():
    subject_rows = [(99, 0, "morphine", None), (99, 3, "pulse", 70), (99, 5, "pulse", 75)]
    X = make_long_cohort(
        make_pulse_rows() + [(i, 1.5, "morphine", 2.0 + i) for i in range(12)] + subject_rows
    )
    model = make_fast_embedder(max_epochs=0).fit(X)
    assert_embeddings_close(
        model.transform(make_long_cohort(subject_rows).first(3)), model.transform(X.first(3)[[-1]])
    )


@pytest.mark.parametrize("subject", [0, 5])
def test_sequences_allow_missing_steps_in_any_subject(subject):
    values = np.random.default_rng(0).normal(size=(8, 3, 200))
    values[subject, 1] = np.nan
    values[subject, 0, :5] = np.nan
    X = Cohort.from_arrays({"a": values, "b": values[..., 9:11] + 1})
    assert np.isfinite(SequenceAggregator().fit_transform(X)).all()
    with pytest.warns(UserWarning, match="Only 4 labelled"):
        model = LSTMClassifier(max_epochs=1).fit(X, [0, 1] * 4)
    assert model.predict(X).shape == (8,)


@pytest.mark.parametrize(
    ("zero_padded", "kind"),
    [
        (["042", "0389"], "categorical"),
        (["038.9", "008.45"], "categorical"),
        (["095", "087"], "numeric"),
        (["095", "0120", "88", "91"], "numeric"),
    ],
)
def test_leading_zeros_of_several_widths_are_codes(build, zero_padded, kind):
    assert build(make_value_table(zero_padded + NUMBERS)).describe().loc["x", "kind"] == kind


@pytest.mark.parametrize(
    "suffixes",
    [
        ["deg F", "°F"],
        ["Celsius", "degC"],
        ["µmol/L", "umol/L"],
        ["HH", "LL"],
        ["[IU]/L", "IU/L"],
        ["ng/mL FEU"],
        ["points"],
    ],
)
def test_spellings_of_one_unit_are_dropped(suffixes):
    cells = [f"{number} {suffixes[i % len(suffixes)]}" for i, number in enumerate(NUMBERS)]
    X = Cohort.from_long(make_value_table(cells), **ROLES)
    assert_allclose(extract_values(compute_summary(X)), np.array(NUMBERS, float))


def test_units_that_are_spelled_out_differ():
    with pytest.raises(ValueError, match="several units"):
        Cohort.from_long(make_value_table(["98.6 deg F", "37 C", "99 deg F", "38 C"]), **ROLES)


def test_rare_remarks_are_not_units(build):
    X = build(make_value_table(["80 hem", "81 rpt", *NUMBERS * 5]))
    other = build(make_value_table(["102 bpm", "105 bpm"]))
    assert extract_values(compute_summary(other, train=X)).tolist() == [102, 105]


def test_unparsed_annotation_warns_even_if_declared_numeric():
    with pytest.warns(UserWarning, match="mark that cannot be read"):
        Cohort.from_long(
            make_value_table([f"{number} big drops" for number in NUMBERS]), **ROLES, numeric=["x"]
        )


def test_masked_cell_is_missing():
    array = np.ma.masked_equal(np.arange(12).reshape(2, 3, 2), 5)
    assert Cohort.from_arrays({"a": array}).describe()["count"].tolist() == [6, 5]


def test_stacked_text_columns_match_separate_columns():
    rng = np.random.default_rng(0)
    words = {f"g{i}": rng.choice(["AA", "AG", "1,5", None], 40) for i in range(25)}
    table = pd.DataFrame({"id": np.arange(40) // 4, "t": np.arange(40) % 4, **words})
    together = Cohort.from_wide(
        table.astype(dict.fromkeys(words, TEXT_DTYPE)), subject="id", time="t"
    )
    alone = Cohort.from_wide(table.astype(dict.fromkeys(words, object)), subject="id", time="t")
    pd.testing.assert_frame_equal(compute_summary(together), compute_summary(alone))


def test_saved_row_numbers_are_dropped_and_intervals_are_categorical():
    table = make_value_table(np.arange(24.0)).drop(columns="name").reset_index(names="Unnamed: 0")
    table["value"] = pd.cut(table["value"] % 3, 3)
    X = Cohort.from_wide(table, subject="id", time="t")
    assert X.describe()["kind"].to_dict() == {"value": "categorical"}
