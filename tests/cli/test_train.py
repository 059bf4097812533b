"""``train`` and ``predict`` match the library's risks, and write nothing when they fail."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_caat import CAATClassifier, Cohort, datasets, evaluation, load
from tests.support.commands import capture_error, run_command

ROLES = {"subject": "id", "time": "hour", "variable": "name", "value": "value"}
TRAIN_COMMAND = ["train", "events.csv", *(f"--{role}={name}" for role, name in ROLES.items())]
TRAIN_COMMAND += ["--time-unit=h", "--static=sex", "--epochs=0", "--first=2h", "--labels=y.csv"]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("train")
    rng = np.random.default_rng(0)
    ids = [f"mrn{i}" for i in range(160)]
    severity = rng.normal(size=160)
    visits = pd.DataFrame({"id": np.repeat(ids, 4), "hour": [0, 1, 2, 9] * 160})
    visits["sex"] = np.repeat(["f", "m"] * 80, 4)
    visits["hr"] = 80 + 9 * severity.repeat(4) + rng.normal(size=640)
    visits["sbp"] = rng.random(640)
    visits.melt(["id", "hour", "sex"], var_name="name").to_csv(
        working_directory / "events.csv", index=False
    )
    y = pd.DataFrame(
        {"id": ids, "days": np.exp(2 - severity).round(1), "one": 1, "below": severity}
    )
    y["fate"] = np.where(severity > 0, "Died", "survived")
    y["grade"] = np.digitize(severity, [-0.4, 0.4])
    y[:9:-1].to_csv(working_directory / "y.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        options = "--label", "fate", "--positive", "died", "--by", "sex", "--report", "page.html"
        assert run_command(*TRAIN_COMMAND, *options, "-o", "model") == 0
    return working_directory


@pytest.fixture(autouse=True)
def _enter_working_directory(working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)


def read_records():
    return Cohort.read("events.csv", **ROLES, time_unit="h", static=["sex"]).first("2h")


def run_predict(tmp_path, *arguments):
    assert run_command("predict", *arguments, "-o", tmp_path / "out.csv") == 0
    return pd.read_csv(tmp_path / "out.csv", index_col=0)


def test_risks_equal_those_from_python_within_the_window(working_directory, tmp_path):
    table = run_predict(tmp_path, "model", "events.csv")
    X = read_records()
    assert table.columns.tolist() == ["risk", "outcome", "window"]
    assert set(table["outcome"]) == {"fate=Died"}
    model = load("model")
    assert (model.classes_.tolist(), model.pos_label_) == ([0, 1], 1)
    assert model.metadata_["class_names"] == ["survived", "Died"]
    assert table.index.equals(X.subjects)
    assert_allclose(table["risk"], load("model").predict_proba(X)[:, 1], atol=1e-6)
    assert table["risk"].corr(pd.read_csv("y.csv", index_col=0)["below"]) > 0.7
    assert "30 patients" in (working_directory / "page.html").read_text("utf-8")


def test_python_model_supplies_its_roles_and_window(tmp_path):
    X = read_records()
    model = CAATClassifier(load("model").embedder, max_epochs=0).fit(X, np.arange(160) % 3 == 0)
    model.save(tmp_path / "model")
    table = run_predict(tmp_path, tmp_path / "model", "events.csv", "--static", "sex")
    assert_allclose(table["risk"], model.predict_proba(X)[:, 1], atol=1e-6)


def test_recode_option_maps_names_and_units(tmp_path):
    events = pd.read_csv("events.csv").rename(columns={"sex": "gender"})
    events.loc[events["name"] == "hr", "value"] *= 2
    new = tmp_path / "new.csv"
    events.replace({"hr": "pulse"}).to_csv(new, index=False)
    rules = tmp_path / "rules.csv"
    rules.write_text("variable;to;factor\nPulse;hr;0,5\ngender;sex;\n")
    expected = run_predict(tmp_path, "model", "events.csv")
    actual = run_predict(tmp_path, "model", new, "--recode", rules)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


def test_at_option_matches_library_in_predict_and_embed(tmp_path):
    times_path = tmp_path / "at.csv"
    times_path.write_text("id,prediction_time\nmrn3,1\nmrn3,0\nmrn1,2\n")
    X = read_records().at(["mrn3", "mrn3", "mrn1"], [1, 0, 2])
    model = load("model")
    table = run_predict(tmp_path, "model", "events.csv", "--at", times_path)
    assert table["prediction_time"].tolist() == [1, 0, 2]
    assert_allclose(table["risk"], model.predict_proba(X)[:, 1], atol=1e-6)
    assert (
        run_command("embed", "model", "events.csv", "--at", times_path, "-o", tmp_path / "e.csv")
        == 0
    )
    last = model.embedder_.transform(X).to_frame().groupby(level=[0, 1], sort=False).last()
    assert_allclose(pd.read_csv(tmp_path / "e.csv").filter(like="_last"), last, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "metric", "columns"),
    [
        ("--label below", "r2", ["prediction"]),
        ("--label grade", "auroc", ["prediction", "risk_0", "risk_1", "risk_2"]),
        ("--label one --duration days", "concordance", ["risk", "risk_by_5", "outcome", "scale"]),
    ],
)
def test_each_target_type_has_its_metric_and_columns(tmp_path, capsys, options, metric, columns):
    outputs = "-o", tmp_path / "model", "--report", tmp_path / "page.html"
    assert run_command(*TRAIN_COMMAND, *options.split(), *outputs) == 0
    assert metric in capsys.readouterr().out
    horizon = ["--horizon", 5] if metric == "concordance" else []
    table = run_predict(tmp_path, tmp_path / "model", "events.csv", *horizon)
    assert list(table) == [*columns, "window"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--label one", "only one class"),
        ("--label one --duration below", "'below' is negative"),
        ("--label fate", "--positive"),
        ("--label grade --by hr", "not a static covariate"),
        ("--label grade --test-size 0", "--test-size"),
        ("--label grade --report y.csv", "is an input"),
    ],
)
def test_train_fails_without_output(tmp_path, capsys, options, message):
    outputs = "-q", "-o", tmp_path / "model", "--report", tmp_path / "page.html"
    assert message in capture_error(capsys, *TRAIN_COMMAND, *outputs, *options.split())
    assert not list(tmp_path.iterdir())


def test_missing_codes_among_labels_are_unlabelled(tmp_path, capsys):
    y = pd.read_csv("y.csv")[["id", "days"]].astype(object)
    y.loc[:29, "days"] = [-999, "pending"] * 15
    labels = tmp_path / "y.csv"
    y.to_csv(labels, index=False)
    train = *TRAIN_COMMAND, "--labels", labels, "--test-size", 0, "-o", tmp_path / "model"
    assert "'pending' among numbers" in capture_error(capsys, *train)
    assert "--label-missing" in capture_error(capsys, *train, "--missing=-999,pending")
    assert run_command(*train, "--label-missing=-999,pending") == 0
    assert load(tmp_path / "model").target_mean_ == pytest.approx(y["days"][30:].mean())


def test_predict_warns_of_samples_without_events(tmp_path, capsys):
    times_path = tmp_path / "at.csv"
    times_path.write_text("id,prediction_time\nmrn3,-5\nmrn3,1\n")
    run_predict(tmp_path, "model", "events.csv", "--at", times_path)
    assert "1 of 2 samples have no event" in capsys.readouterr().err


def test_predict_fails_without_output(working_directory, tmp_path, capsys):
    damaged_path = tmp_path / "damaged"
    damaged_path.write_bytes((working_directory / "model").read_bytes()[:-100])
    renamed = pd.read_csv("events.csv").replace({"hr": "a", "sbp": "b"})
    new = tmp_path / "new.csv"
    renamed.to_csv(new, index=False)
    options = "-q", "-o", tmp_path / "out.csv"
    assert "truncated" in capture_error(capsys, "predict", damaged_path, "events.csv", *options)
    assert "knows none of the variables" in capture_error(capsys, "predict", "model", new, *options)
    assert not (tmp_path / "out.csv").exists()


def test_meds_splits_are_kept_apart_and_unlabelled_patients_pre_train(tmp_path, monkeypatch):
    for part in "data", "metadata":
        (tmp_path / part).mkdir()
    ids = np.arange(30)
    days = pd.to_datetime([0, 1, 2], unit="D")
    events = {"subject_id": ids.repeat(3), "time": np.tile(days, 30), "code": "HR"}
    pd.DataFrame(events | {"numeric_value": np.arange(90.0)}).to_parquet(
        tmp_path / "data/0.parquet"
    )
    splits = pd.DataFrame(
        {"subject_id": ids, "split": np.repeat(["train", "tuning", "held_out"], 10)}
    )
    splits.to_parquet(tmp_path / "metadata/subject_splits.parquet")
    labels = pd.DataFrame(
        {"subject_id": ids, "prediction_time": days[1], "boolean_value": ids % 2 > 0}
    )
    task = tmp_path / "task.parquet"
    labels[ids % 5 > 0].to_parquet(task)
    calls = []
    original_fit = CAATClassifier.fit

    def record_fit(model, X, y):
        calls.append(y)
        return original_fit(model, X, y)

    def record_compare(X, *_, cv, **__):
        calls.append((X, cv))
        return pd.DataFrame()

    monkeypatch.setattr(CAATClassifier, "fit", record_fit)
    monkeypatch.setattr(evaluation, "compare", record_compare)
    options = "--epochs", 0, "-o", tmp_path / "model"
    assert run_command("train", tmp_path, "--labels", task, *options) == 0
    assert run_command("compare", tmp_path, "--labels", task) == 0
    y, (X, [(train, test)]) = calls
    assert y.droplevel(1).isna().to_dict() == {i: i % 5 == 0 for i in range(20)}
    assert set(X.subjects[train]) == set(range(20))
    assert set(X.subjects[test]) == set(range(21, 30)) - {25}


def test_real_meds_demo_matches_library(data_home, tmp_path):
    directory = data_home / "mimic4_demo_meds"
    page = tmp_path / "page.html"
    task = directory / "tasks" / "ICU Mortality first 24h.parquet"
    model = tmp_path / "model"
    options = "--epochs", 0, "--report", page, "-o", model
    assert run_command("train", directory, "--labels", task, *options) == 0
    assert "Too few patients for estimation" in page.read_text("utf-8")
    table = run_predict(tmp_path, model, directory, "--split", "held_out", "--at", task)
    X = datasets.read_meds(directory, task, split="held_out").data
    assert_allclose(table["risk"], load(model).predict_proba(X)[:, 1], atol=1e-6)
