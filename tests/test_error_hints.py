"""Each error that names an option is resolved by following its hint."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import CAATClassifier, Cohort, StepVectorizer, SummaryFeatures
from sklearn_caat._records import TEXT_DTYPE
from sklearn_caat.cli import main
from sklearn_caat.datasets import read_meds
from sklearn_caat.inspection import attribute
from tests.support.cohorts import ROLES, make_fast_embedder, make_long_cohort, simulate_cohort

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WIDE_ROLES = {"subject": "id", "time": "t"}
ROW_INDICES = np.arange(72)
VISITS = pd.DataFrame(
    {"id": 100 + ROW_INDICES // 3, "t": ROW_INDICES % 3, "hr": 60 + ROW_INDICES * 7 % 41}
)
STATIC = pd.DataFrame({"id": range(100, 124), "age": range(40, 64)})
DATES = ["2020-01-05", "2020-01-06", "2020-01-07"]


def cycle_values(*cells):
    return [cells[i % len(cells)] for i in ROW_INDICES]


# Columns to add, the invalid options, the hint, and the options that follow it.
READ_CASES = {
    "date": ({"seen": cycle_values(*DATES)}, {}, "drop=", {"drop": ["seen"]}),
    "outcome": ({"x": ROW_INDICES // 3 % 2}, {}, "drop=", {"drop": ["x"]}),
    "static covariate": ({"x": ROW_INDICES // 3}, {}, "static=", {"static": ["x"]}),
    "constant measurement": ({"x": ROW_INDICES // 3}, {}, "numeric=", {"numeric": ["x"]}),
    "varying static covariate": (
        {"x": ROW_INDICES},
        {"static": ["x"]},
        "drop=",
        {"static": [], "drop": ["x"]},
    ),
    "undated": (
        {
            "t": cycle_values(None, 1, 2),
            "hr": cycle_values(None, 70, 75, None, 60, 90),
            "x": cycle_values(4, None, None),
        },
        {},
        "static=",
        {"static": ["x"]},
    ),
    "units": ({"x": cycle_values("5 mg", "2 ml")}, {}, "categorical=", {"categorical": ["x"]}),
    "infinite": (
        {"x": cycle_values(1, np.inf, 2, -np.inf)},
        {},
        "missing=",
        {"missing": ["inf", "-inf"]},
    ),
    "huge": ({"x": cycle_values(1, 2, 3, 1e39)}, {}, "missing=", {"missing": ["1e39"]}),
    "comma": ({"x": cycle_values("1,250", "2,500")}, {}, "decimal=", {"decimal": ","}),
    "point": ({"x": cycle_values("1,250", "2,500")}, {}, "decimal=", {"decimal": "."}),
    "contradicted": (
        {"x": cycle_values("1,250", "2.5")},
        {"decimal": ","},
        "decimal=",
        {"decimal": "."},
    ),
    "order": (
        {"t": cycle_values("01.02.2020", "02.02.2020", "03.02.2020")},
        {},
        "time_format='%d.%m.%Y'",
        {"time_format": "%d.%m.%Y"},
    ),
    "order and hour": (
        {"t": cycle_values("01/02/2020 8:00", "02/02/2020 9:00", "03/02/2020 7:00")},
        {},
        "time_format='%d/%m/%Y'",
        {"time_format": "%d/%m/%Y"},
    ),
    "unknown form": (
        {"t": cycle_values("2020_01_05 08h", "2020_01_05 09h", "2020_01_06 08h")},
        {},
        "time_format=",
        {"time_format": "%Y_%m_%d %Hh"},
    ),
    "no codes": (
        {"t": cycle_values(*DATES)},
        {"time_format": "Y-M-D"},
        "time_format=",
        {"time_format": "%Y-%m-%d"},
    ),
    "unit": ({}, {"time_unit": "month"}, "time_unit=", {"time_unit": "D"}),
    "zone": (
        {"t": cycle_values(*DATES)},
        {"time_zone": "Oslo"},
        "time_zone=",
        {"time_zone": "Europe/Oslo"},
    ),
    "no dates": ({}, {"time_zone": "UTC"}, "time_zone=", {"time_zone": None}),
    "two kinds": ({}, {"numeric": ["hr"], "text": ["hr"]}, "numeric=", {"text": []}),
    "role": ({}, {"drop": ["t"]}, "drop=", {"drop": []}),
    "id column": ({}, {"static": "renamed.csv"}, "static_subject=", {"static_subject": "mrn"}),
    "encoding": ({}, {"static": "latin.csv"}, "encoding='cp1252'", {"encoding": "cp1252"}),
}


@pytest.fixture(autouse=True)
def _write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    VISITS.to_csv("visits.csv", index=False)
    STATIC.to_csv("static.csv", index=False)
    STATIC.rename(columns={"id": "mrn"}).to_csv("renamed.csv", index=False)
    STATIC.assign(town="Tromsø").to_csv("latin.csv", index=False, encoding="cp1252")


def make_wide_cohort(table=VISITS, **options):
    return Cohort.from_wide(table, **WIDE_ROLES, **options)


def raises_with_hint(hint):
    return pytest.raises((ValueError, OSError, TypeError), match=re.escape(hint))


def format_cli_options(options):
    joined = {
        name: ",".join(value) if isinstance(value, list) else value
        for name, value in options.items()
        if value
    }
    return [f"--{name.replace('_', '-')}={value}" for name, value in joined.items()]


@pytest.mark.parametrize("source", ["wide", "long", "convert"])
@pytest.mark.parametrize("case", READ_CASES)
def test_read_error_hint_works_in_python(case, source):
    columns, options, hint, correction = READ_CASES[case]
    visits = VISITS.assign(**columns)
    events = visits.astype(dict.fromkeys(visits.columns[2:], TEXT_DTYPE)).melt(
        ["id", "t"], None, "name"
    )
    events = events.dropna(subset="value")
    events.to_parquet("events.parquet")

    def fit(**options):
        if source == "convert":
            directory = f"cohort{len(list(Path().iterdir()))}"
            return SummaryFeatures().fit(
                Cohort.convert("events.parquet", directory, **ROLES, **options)
            )
        return SummaryFeatures().fit(
            make_wide_cohort(visits, **options)
            if source == "wide"
            else make_long_cohort(events, **options)
        )

    with raises_with_hint(hint):
        fit(**options)
    fit(**options | correction)


@pytest.mark.parametrize("case", READ_CASES)
def test_read_error_hint_works_on_the_command_line(case, capsys):
    columns, options, hint, correction = READ_CASES[case]
    VISITS.assign(**columns).to_csv("new.csv", index=False)
    command = ["fit", "new.csv", *format_cli_options(WIDE_ROLES), "--epochs=0", "-o", "model"]
    assert main([*command, *format_cli_options(options)]) == 1
    assert "--" + hint.replace("_", "-").replace("=", " ").strip() in capsys.readouterr().err
    assert main([*command, *format_cli_options(options | correction)]) == 0
    static_file = format_cli_options(options) if isinstance(options.get("static"), str) else []
    assert main(["embed", "model", "new.csv", "-o", "out.csv", *static_file]) == 0


FIT = "fit visits.csv --subject id --time t --epochs 0 -o model"
EMBED = "embed model visits.csv -o out.csv"
SHIFTED = "embed model shifted.csv -o out.csv"


@pytest.mark.parametrize(
    ("setup_command", "command", "hint", "correction"),
    [
        ("", FIT.replace("--time t", ""), "--time", "--time t"),
        ("", f"{FIT} --first 24h", "--time-unit", "--time-unit h"),
        ("", f"{FIT} --value hr", "--variable", "--variable sbp"),
        (f"{FIT} --static static.csv", EMBED, "--static FILE", "--static static.csv"),
        (f"{FIT} --static static.csv", EMBED, "--static ''", "--static="),
        (f"{FIT} --time-unit D", f"{EMBED} --time-unit=", "--time-unit", "--time-unit D"),
        (FIT, SHIFTED, "--drop", "--drop sbp"),
        (f"{FIT} --numeric sbp", SHIFTED, "--drop", "--drop sbp"),
    ],
)
def test_command_error_hint_works(setup_command, command, hint, correction, capsys):
    VISITS.assign(sbp=100 + ROW_INDICES % 7).to_csv("visits.csv", index=False)
    VISITS.assign(sbp=13 + ROW_INDICES % 7).to_csv("shifted.csv", index=False)
    assert not setup_command or main(setup_command.split()) == 0
    assert main(command.split()) == 1
    assert hint in capsys.readouterr().err
    assert main(f"{command} {correction}".split()) == 0


def test_compare_error_hints_work_in_sequence(capsys, monkeypatch):
    scores = pd.DataFrame({"auroc": [0.5]})
    monkeypatch.setattr("sklearn_caat.evaluation.compare", lambda *_, **__: scores)
    VISITS.assign(died=ROW_INDICES // 3 % 2).to_csv("visits.csv", index=False)
    STATIC.assign(died=STATIC.index % 2).to_csv("labels.csv", index=False)
    command = ["compare", "visits.csv", *format_cli_options(WIDE_ROLES), "--labels=labels.csv"]
    for correction in "--whole-record", "--label=died", "--drop=died":
        assert main(command) == 1
        assert correction.split("=")[0] in capsys.readouterr().err
        command.append(correction)
    assert main(command) == 0


def fit_embedder(**options):
    return make_fast_embedder(max_epochs=0).fit(make_wide_cohort(**options))


def refit_with_warm_start(**settings):
    return (
        fit_embedder()
        .set_params(**{"warm_start": True, "width": 32} | settings)
        .fit(make_wide_cohort())
    )


def truncate_mixed_offsets(time="2020-01-06 12:00", **options):
    offsets = cycle_values(
        "2020-01-05T08:00+01:00", "2020-01-06T08:00+01:00", "2020-07-01T08:00+02:00"
    )
    return make_wide_cohort(VISITS.assign(t=offsets), **options).until(time)


def fit_with_modality_count(modality_count):
    columns = {f"x{i}": (ROW_INDICES + i) % 7 for i in range(40)}
    modalities = {f"m{i}": list(columns)[i::modality_count] for i in range(modality_count)}
    return make_fast_embedder(max_epochs=0).fit(
        make_wide_cohort(VISITS.assign(**columns), modalities=modalities)
    )


def transform_across_split(declare):
    X = declare(make_wide_cohort().at(VISITS["id"], VISITS["t"]))
    return SummaryFeatures().fit(X[::2], ROW_INDICES[::2] % 3).transform(X[1::2])


def attribute_three_classes(**options):
    X = simulate_cohort(12)
    model = CAATClassifier(make_fast_embedder(max_epochs=0), max_epochs=1).fit(
        X, ROW_INDICES[:12] % 3
    )
    return attribute(model, X[:2], background=X, **options)


def convert_visits(**roles):
    VISITS.assign(name="hr").to_parquet("events.parquet")
    return Cohort.convert("events.parquet", "cohort", **roles)


def write_and_read_meds(splits=True, **options):
    for directory in "meds/data", "meds/metadata":
        Path(directory).mkdir(parents=True, exist_ok=True)
    events = pd.DataFrame({"subject_id": 1, "time": pd.to_datetime(DATES), "code": "J45"})
    events.to_parquet("meds/data/0.parquet")
    if splits:
        table = pd.DataFrame({"subject_id": [1], "split": "train"})
        table.to_parquet("meds/metadata/subject_splits.parquet")
    return read_meds("meds", **options)


# The hint, a call, the invalid arguments, and those that follow the hint.
CALL_CASES = [
    (
        "static=[]",
        lambda **options: fit_embedder(static=STATIC).transform(make_wide_cohort(**options)),
        {},
        {"static": []},
    ),
    (
        "same static=",
        lambda **options: fit_embedder(static=STATIC).transform(make_wide_cohort(**options)),
        {},
        {"static": STATIC},
    ),
    (
        "time_unit=",
        lambda **options: fit_embedder(time_unit="D").transform(make_wide_cohort(**options)),
        {},
        {"time_unit": "h"},
    ),
    (
        "time_unit=",
        lambda **options: make_wide_cohort(**options).first("1D"),
        {},
        {"time_unit": "h"},
    ),
    ("time_zone=", truncate_mixed_offsets, {}, {"time_zone": "Europe/Oslo"}),
    ("Give an offset", truncate_mixed_offsets, {}, {"time": "2020-01-06 12:00+01:00"}),
    (
        "static_subject=",
        make_wide_cohort,
        {"static": STATIC.rename(columns={"id": "mrn"})},
        {"static_subject": "mrn"},
    ),
    (
        "static_subject=",
        make_wide_cohort,
        {"static": STATIC.assign(id=STATIC["id"] + 900, mrn=STATIC["id"])},
        {"static_subject": "mrn"},
    ),
    (
        "drop=",
        make_wide_cohort,
        {"table": VISITS.assign(x=cycle_values(b"\xff", b"\xfe"))},
        {"drop": "x"},
    ),
    (
        "static=",
        make_wide_cohort,
        {"modalities": {"static": ["hr"]}},
        {"modalities": None, "static": STATIC},
    ),
    (
        "numeric=",
        make_wide_cohort,
        {"table": VISITS.assign(x=1e17 + 4096.0 * ROW_INDICES)},
        {"numeric": "x"},
    ),
    ("missing=", make_wide_cohort, {"missing": {"hr": 60}}, {"missing": [60]}),
    ("warm_start=False", refit_with_warm_start, {}, {"warm_start": False}),
    ("modalities=", fit_with_modality_count, {"modality_count": 40}, {"modality_count": 2}),
    (
        "step=None",
        lambda **options: StepVectorizer(**options).fit(make_wide_cohort()),
        {"step": 0},
        {"step": None},
    ),
    (
        "shorter step=",
        lambda **options: make_fast_embedder(**options).fit(make_wide_cohort()),
        {"step": 99},
        {"step": 1},
    ),
    (
        "objective='reconstruct'",
        lambda **options: make_fast_embedder(**options).fit(make_wide_cohort(VISITS[::3])),
        {},
        {"objective": "reconstruct"},
    ),
    (
        "checkpoint=",
        lambda **options: make_fast_embedder(**options).fit(make_wide_cohort()),
        {"checkpoint": "."},
        {"checkpoint": "state"},
    ),
    (
        "device=",
        lambda **options: make_fast_embedder(**options).fit(make_wide_cohort()),
        {"device": "cuda:99"},
        {"device": "cpu"},
    ),
    (
        "allow_shared_patients()",
        transform_across_split,
        {"declare": lambda X: X},
        {"declare": Cohort.allow_shared_patients},
    ),
    ("target=", attribute_three_classes, {}, {"target": 1}),
    ("variable=", convert_visits, WIDE_ROLES, {"variable": "name", "value": "hr"}),
    ("split=", write_and_read_meds, {"split": "test"}, {"split": "train"}),
    ("split=", write_and_read_meds, {"splits": False, "split": "train"}, {"split": None}),
]


@pytest.mark.parametrize(
    ("hint", "call", "options", "correction"), CALL_CASES, ids=[case[0] for case in CALL_CASES]
)
def test_call_error_hint_works(hint, call, options, correction):
    with raises_with_hint(hint):
        call(**options)
    call(**options | correction)


@pytest.mark.parametrize(
    ("source", "invalid_option", "hint"),
    [
        ("meds", "--time=t", "--time does not apply"),
        ("meds", "--split=test", "--split one of"),
        ("cohort", "--drop=hr", "--drop does not apply"),
        ("cohort", "--split=train", "--split does not apply"),
    ],
)
def test_directory_source_rejects_inapplicable_options(source, invalid_option, hint, capsys):
    write_and_read_meds()
    convert_visits(**WIDE_ROLES, variable="name", value="hr")
    command = ["fit", source, "--epochs=0", "-o", "model"]
    assert main([*command, invalid_option]) == 1
    assert hint in capsys.readouterr().err
    assert main(command) == 0


def test_forecast_requires_forecast_objective():
    with raises_with_hint("objective='forecast'"):
        make_fast_embedder(max_epochs=0, objective="reconstruct").fit(make_wide_cohort()).forecast(
            make_wide_cohort()
        )
    make_fast_embedder(max_epochs=0, objective="forecast").fit(make_wide_cohort()).forecast(
        make_wide_cohort()
    )


def test_flat_table_error_hint_works():
    table = VISITS.assign(eyes=cycle_values("open", "shut"))
    with raises_with_hint("Cohort.from_wide(table, subject="):
        SummaryFeatures().fit(table)
    SummaryFeatures().fit(make_wide_cohort(table))


@pytest.mark.parametrize("sentinel", ["9999-12-31", "never"])
def test_dates_among_other_cells_can_be_dropped(sentinel):
    visits = VISITS.assign(ended=cycle_values(*DATES, sentinel))
    with raises_with_hint("drop="):
        make_wide_cohort(visits)
    make_wide_cohort(visits, drop="ended")
