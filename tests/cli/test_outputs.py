"""Outputs name their outcome and window, and models read and split data as in fit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import get_scorer

from sklearn_caat import CAATClassifier, CAATEmbedder, Cohort, evaluation, load
from sklearn_caat.cli._messages import print_diagnostic
from tests.support.commands import capture_error, run_command

SUBJECT_COUNT = 60
ROLES = {"subject": "id", "time": "hour", "time_unit": "h"}
READ_OPTIONS = "--subject=id", "--time=hour", "--time-unit=h"
TRAIN_OPTIONS = "--labels=labels.csv", "--epochs=0", "--test-size=0", "-q", "-o", "model"
SEVERITY = np.random.default_rng(0).normal(size=SUBJECT_COUNT)


@pytest.fixture(autouse=True)
def visits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"id": np.arange(SUBJECT_COUNT).repeat(3)})
    table["hour"] = [0, 1, 2] * SUBJECT_COUNT
    table["hr"] = (80 + 9 * SEVERITY.repeat(3) + table["hour"]).round(2)
    table.to_csv("visits.csv", index=False)
    return table


def write_labels(**columns):
    pd.DataFrame({"id": range(SUBJECT_COUNT), **columns}).to_csv("labels.csv", index=False)


def apply_model(command, *arguments):
    assert run_command(command, "model", *arguments, "-q", "-o", "out.csv") == 0
    return pd.read_csv("out.csv", index_col=0)


def save_classifier(X, y):
    model = CAATClassifier(CAATEmbedder(max_epochs=0), max_epochs=0, random_state=0).fit(X, y)
    model.save("model")
    return model


def test_model_without_outcome_class_writes_each_class():
    X = Cohort.read("visits.csv", **ROLES)
    model = save_classifier(X, np.where(SEVERITY > 0, "died", "survived"))
    table = apply_model("predict", "visits.csv")
    assert table.columns.tolist() == ["risk_died", "risk_survived"]
    assert_allclose(table, model.predict_proba(X), atol=1e-6)
    stated = apply_model("predict", "visits.csv", "--positive=died")
    assert stated.to_dict("list") == {"risk": table["risk_died"].tolist(), "outcome": ["died"] * 60}


def test_truncated_records_are_marked_for_a_model_of_whole_records():
    save_classifier(Cohort.read("visits.csv", **ROLES), SEVERITY > 0)
    assert set(apply_model("predict", "visits.csv", "--first=1h")["window"]) == {"shorter"}
    Path("at.csv").write_text("id,prediction_time\n2,1\n2,2\n")
    table = apply_model("predict", "visits.csv", "--at=at.csv")
    assert table["window"].tolist() == ["shorter", "equal"]


def test_code_one_of_two_is_the_stated_outcome(capsys):
    write_labels(died=np.where(SEVERITY > 0, 1, 2))
    options = "--whole-record", "--positive=1", "--test-size=0.5"
    assert run_command("train", "visits.csv", *READ_OPTIONS, *TRAIN_OPTIONS, *options) == 0
    assert "The outcome is died=1." in capsys.readouterr().out
    table = apply_model("predict", "visits.csv")
    assert set(table["outcome"]) == {"died=1"}
    assert np.corrcoef(table["risk"], SEVERITY)[0, 1] > 0.7


def test_binary_model_has_sorted_classes_and_names_its_outcome(capsys):
    write_labels(fate=np.where(SEVERITY > 0, "died", "survived"))
    options = "--whole-record", "--positive=died", "--test-size=0.5"
    assert run_command("train", "visits.csv", *READ_OPTIONS, *TRAIN_OPTIONS, *options) == 0
    assert "The outcome is fate=died." in capsys.readouterr().out
    model = load("model")
    assert model.classes_.tolist() == [0, 1]
    X = Cohort.read("visits.csv", **ROLES).allow_shared_patients()
    assert get_scorer("roc_auc")(model, X, (SEVERITY > 0) * 1) > 0.8
    died = apply_model("predict", "visits.csv")
    survived = apply_model("predict", "visits.csv", "--positive=survived")
    assert set(died["outcome"]) == {"fate=died"}
    assert set(survived["outcome"]) == {"fate=survived"}
    assert_allclose(died["risk"] + survived["risk"], 1, atol=1e-5)


def test_survival_output_names_its_event_and_scale():
    write_labels(AVAL=np.exp(3 - SEVERITY).round(1), CNSR=(SEVERITY < -0.5) * 1)
    options = "--whole-record", "--duration=AVAL"
    assert run_command("train", "visits.csv", *READ_OPTIONS, *TRAIN_OPTIONS, *options) == 0
    table = apply_model("predict", "visits.csv")
    assert set(table["outcome"]) == {"CNSR=0"}
    assert table["scale"].str.contains("log hazard ratio").all()
    assert np.corrcoef(table["risk"], SEVERITY)[0, 1] > 0.7


@pytest.mark.filterwarnings("ignore")
def test_rare_classes_stay_in_training():
    write_labels(y=[*"uvwxyz", *np.where(SEVERITY[6:] > 0, "a", "b")])
    options = "--whole-record", "--test-size=0.5"
    assert run_command("train", "visits.csv", *READ_OPTIONS, *TRAIN_OPTIONS, *options) == 0
    assert load("model").classes_.tolist() == [*"abuvwxyz"]


def test_records_are_marked_against_the_window(visits, capsys):
    write_labels(died=(SEVERITY > 0) * 1)
    assert run_command("train", "visits.csv", *READ_OPTIONS, *TRAIN_OPTIONS, "--first=1h") == 0
    visits.query("id < 3 and hour <= id").to_csv("new.csv", index=False)
    assert apply_model("predict", "new.csv")["window"].tolist() == ["shorter", "equal", "longer"]
    assert run_command("embed", "model", "new.csv", "-o", "vectors.csv") == 0
    assert "1 are shorter and 1 longer" in capsys.readouterr().err
    assert "window" not in pd.read_csv("vectors.csv")

    Path("at.csv").write_text("id,prediction_time\n2,-1\n2,0.5\n2,1\n2,720\n")
    table = apply_model("predict", "visits.csv", "--at=at.csv")
    assert table["window"].tolist() == ["shorter", "shorter", "equal", "longer"]
    assert table["risk"].iloc[2] == pytest.approx(table["risk"].iloc[3])
    assert set(apply_model("predict", "visits.csv", "--first=30min")["window"]) == {"shorter"}
    for option in "--whole-record", "--first=2h":
        message = capture_error(capsys, "predict", "model", "visits.csv", option, "-o", "out.csv")
        assert f"Omit {option.split('=')[0]}" in message
        assert not apply_model("embed", "visits.csv", option).equals(
            apply_model("embed", "visits.csv")
        )


def test_each_table_keeps_its_decimal_mark(visits):
    write_labels(died=(SEVERITY > 0) * 1)
    Path("tables.toml").write_text('subject="id"\ntime="hour"\n[vitals]\n[urine]\n')
    visits.to_csv("vitals.csv", sep=";", decimal=",", index=False)
    urine = visits[["id", "hour"]].assign(gravity=0.94 + visits["hr"] / 1000)
    urine.to_csv("urine.csv", float_format="%.3f", index=False)
    files = "vitals.csv", "urine.csv"
    options = "--tables=tables.toml", "--whole-record"
    assert run_command("train", *files, *options, *TRAIN_OPTIONS) == 0

    # Alone, these files do not show whether their marks are decimal.
    Path("vitals.csv").write_text("id;hour;hr\n1;0;85,125\n")
    Path("urine.csv").write_text("id,hour,gravity\n1,0,1.025\n")
    row = pd.DataFrame({"id": [1], "hour": 0, "hr": 85.125, "gravity": 1.025})
    for arguments, table in (files, row), (("vitals=", "urine.csv"), row.drop(columns="hr")):
        X = Cohort.from_wide(table.assign(hr=table.get("hr", np.nan)), subject="id", time="hour")
        expected = load("model").predict_proba(X)[:, 1]
        assert_allclose(apply_model("predict", *arguments)["risk"], expected, atol=1e-5)


def test_missing_option_adds_to_the_models_list(visits):
    write_labels(died=(SEVERITY > 0) * 1)
    options = "--first=1h", "--missing=-999"
    assert run_command("train", "visits.csv", *READ_OPTIONS, *TRAIN_OPTIONS, *options) == 0
    expected = apply_model("predict", "visits.csv")
    placeholders = pd.DataFrame({"id": [0, 1], "hour": -30, "hr": [-999, -1]})
    pd.concat([visits, placeholders]).to_csv("new.csv", index=False)
    pd.testing.assert_frame_equal(apply_model("predict", "new.csv", "--missing=-1"), expected)


@pytest.fixture
def fitted_subjects(visits, monkeypatch):
    """Write MEDS data with three splits of 20 subjects, and record which are fitted."""
    for name in "data", "metadata":
        Path("meds", name).mkdir(parents=True)
    events = pd.DataFrame({"subject_id": visits["id"], "code": "HR", "numeric_value": visits["hr"]})
    events.assign(time=pd.to_datetime(visits["hour"], unit="h")).to_parquet("meds/data/0.parquet")
    subjects = pd.DataFrame({"subject_id": range(SUBJECT_COUNT)})
    splits = subjects.assign(split=np.repeat(["train", "tuning", "held_out"], 20))
    splits.to_parquet("meds/metadata/subject_splits.parquet")
    subjects.assign(died=SEVERITY > 0).to_csv("labels.csv", index=False)
    Cohort.convert("meds", "converted")
    fitted = set()

    def record_fit(_, X, y=None):
        fitted.update(X.subjects)
        raise KeyboardInterrupt  # training itself is not under test

    def record_compare(X, *_, cv, **__):
        record_fit(None, X if isinstance(cv, int) else X[cv[0][0]])

    monkeypatch.setattr(CAATClassifier, "fit", record_fit)
    monkeypatch.setattr(CAATEmbedder, "fit", record_fit)
    monkeypatch.setattr(evaluation, "compare", record_compare)
    return fitted


@pytest.mark.parametrize("source", ["meds", "converted"])
@pytest.mark.parametrize(
    ("command", "subject_count"),
    [
        ("fit", 20),
        ("fit --split=", 40),
        ("fit --split=train,tuning,held_out", 60),
        ("train", 40),
        ("train --split=", 40),
        ("train --test-size=0", 40),
        ("train --split=train --test-size=0", 20),
        ("train --split=train,tuning,held_out --test-size=0", 60),
        ("compare", 40),
        ("compare --split=", 40),
    ],
)
def test_held_out_is_fitted_only_if_named(fitted_subjects, source, command, subject_count):
    name, *options = command.split()
    if name != "fit":
        options += ["--labels=labels.csv", "--whole-record"]
    assert run_command(name, source, *options, "-o", "out.csv") == 130
    assert fitted_subjects == set(range(subject_count))


def test_held_out_is_not_cross_validated_or_resampled(fitted_subjects):
    labels = pd.read_csv("labels.csv")
    labels.loc[40:, "died"] = False
    labels.to_csv("labels.csv", index=False)
    options = "meds", "--labels=labels.csv", "--whole-record", "-o", "out.csv"
    assert run_command("train", *options, "--test-size=0.5") == 130
    assert len(fitted_subjects) == 20
    assert run_command("compare", *options) == 130
    assert fitted_subjects == set(range(40))


def test_separating_covariate_needs_its_option(capsys):
    write_labels(died=(SEVERITY > 0) * 1)
    static = pd.DataFrame({"id": range(SUBJECT_COUNT), "stage": np.where(SEVERITY > 0, 4, 1)})
    static.to_csv("static.csv", index=False)
    options = "--first=1h", "--static=static.csv"
    train = "train", "visits.csv", *READ_OPTIONS, *TRAIN_OPTIONS, *options
    assert "--allow-separation 'stage'" in capture_error(capsys, *train)
    assert run_command(*train, "--allow-separation=stage") == 0


def test_parquet_directory_is_one_table(visits):
    visits.to_parquet("export", partition_cols=["hour"])
    assert run_command("fit", "export", *READ_OPTIONS, "--epochs=0", "-q", "-o", "model") == 0
    pd.testing.assert_frame_equal(
        apply_model("embed", "export"), apply_model("embed", "visits.csv")
    )


def test_static_file_keeps_its_decimal_mark():
    write_labels(died=(SEVERITY > 0) * 1)
    static = pd.DataFrame(
        {"id": range(SUBJECT_COUNT), "height": np.linspace(1.5, 1.9, 60).round(2)}
    )
    static.to_csv("static.csv", sep=";", decimal=",", index=False)
    options = "--static=static.csv", "--whole-record"
    assert run_command("train", "visits.csv", *READ_OPTIONS, *TRAIN_OPTIONS, *options) == 0
    expected = apply_model("predict", "visits.csv", "--static=static.csv")
    static.to_csv("static.csv", sep=";", decimal=",", float_format="%.3f", index=False)
    pd.testing.assert_frame_equal(
        apply_model("predict", "visits.csv", "--static=static.csv"), expected
    )


def test_message_spells_separation_call_as_option(capsys):
    print_diagnostic("error", "Call X.allow_separation(['stage (TNM)', 'a, b']) first.")
    assert """Call --allow-separation 'stage (TNM),"a, b"' first.""" in capsys.readouterr().err


def test_progress_bars_need_a_terminal(capsys):
    assert run_command("fit", "visits.csv", *READ_OPTIONS, "--epochs=1", "-o", "model") == 0
    assert [line.split()[0] for line in capsys.readouterr().err.splitlines()] == ["Read", "Wrote"]


def test_risk_of_a_python_model_names_a_label_that_means_no_event(visits):
    X = Cohort.from_wide(visits, subject="id", time="hour")
    save_classifier(X, pd.Series(SEVERITY < 0, X.index, name="survived").astype(int))
    assert set(apply_model("predict", "visits.csv")["outcome"]) == {"survived=1"}
