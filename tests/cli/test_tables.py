"""Several files on the command line give the results of `Cohort.combine`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import CAATEmbedder, Cohort, SequenceAggregator, load
from tests.support.cohorts import simulate_tables
from tests.support.commands import capture_error, run_command

TOML = """
subject = "id"

[labs]
time = "t"
variable = ["name", "unit"]
value = "value"

[codes]
subject = "patient"
time = "t"
variable = "name"

[people]
static = ["age", "sex"]
"""
FILES = "labs_2024.csv", "CODES.xlsx", "people=demographics.dta"


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("tables")
    events, static = simulate_tables(60)
    labs = events[events["name"].isin(["hr", "sbp"])].assign(unit="u")
    labs.to_csv(working_directory / "labs_2024.csv", index=False)
    for i in range(2):
        labs[i::2].to_csv(working_directory / f"labs{i}.csv", index=False)
    codes = events[events["name"] == "I10"].rename(columns={"id": "patient"})
    codes.to_excel(working_directory / "CODES.xlsx", index=False)
    people = static.reset_index(names="id").assign(died=np.arange(60) % 2)
    people.to_stata(working_directory / "demographics.dta", write_index=False)
    people[["id", "died"]].to_csv(working_directory / "labels.csv", index=False)
    (working_directory / "roles.toml").write_text(TOML)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        options = "--tables", "roles.toml", "--epochs", 1
        assert run_command("fit", *FILES, *options, "-o", "model") == 0
        yield working_directory


@pytest.fixture
def X(working_directory):
    labs = {"subject": "id", "time": "t", "variable": ["name", "unit"], "value": "value"}
    parts = {
        "labs": Cohort.read("labs_2024.csv", **labs),
        "codes": Cohort.read("CODES.xlsx", subject="patient", time="t", variable="name"),
        "people": Cohort.read("demographics.dta", subject="id", time=None, static=["age", "sex"]),
    }
    return Cohort.combine(parts)


@pytest.mark.parametrize("files", [FILES, FILES[::-1], ("labs0.csv", "labs1.csv", *FILES[1:])])
def test_model_stores_its_table_config(X, files):
    assert run_command("embed", "model", *files, "-o", "out.csv") == 0
    steps = CAATEmbedder(max_epochs=1, random_state=0).fit_transform(X)
    written = pd.read_csv("out.csv", index_col="id").loc[X.subjects]
    np.testing.assert_allclose(written, SequenceAggregator().fit_transform(steps), atol=1e-4)


def test_risks_equal_those_from_python(X):
    options = "--tables", "roles.toml", "--labels", "labels.csv", "--first", 5, "--epochs", 1
    assert run_command("train", *FILES, *options, "-o", "risk") == 0
    assert run_command("predict", "risk", *FILES, "-o", "risks.csv") == 0
    written = pd.read_csv("risks.csv", index_col="id").loc[X.subjects, "risk"]
    np.testing.assert_allclose(written, load("risk").predict_proba(X.first(5))[:, 1], atol=1e-5)


@pytest.mark.usefixtures("working_directory")
def test_table_is_omitted_only_on_request(capsys):
    assert "no file for 'codes'" in capture_error(
        capsys, "embed", "model", *FILES[::2], "-o", "o.csv"
    )
    assert run_command("embed", "model", *FILES[::2], "codes=", "-o", "o.csv") == 0
    Path("codes.csv").write_text("patient,t,name\n")
    assert run_command("embed", "model", *FILES[::2], "codes.csv", "-o", "empty.csv") == 0
    assert Path("empty.csv").read_text() == Path("o.csv").read_text()


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    ("toml", "files", "message"),
    [
        ('drop = "x"' + TOML, FILES, "drop belongs in the section"),
        (TOML, (*FILES, "--drop", "x"), "drop belongs in the section"),
        (TOML, ("labs_of_people.csv", *FILES[1:]), "Specify which of the tables"),
        (TOML.replace('"unit"', '"units"'), FILES, "In labs_2024.csv, read as [labs]"),
        (None, FILES, "need --tables"),
        (TOML, (*FILES[:2], "demographics.dta"), "Specify which of the tables"),
        (TOML.replace('"id"', "id"), FILES, "not valid TOML"),
        (TOML.replace("value =", "values ="), FILES, "[labs] of bad.toml has no option 'values'"),
        (TOML.replace('static = ["age", "sex"]', ""), FILES, "and a time or static"),
        (TOML.replace('time = "t"', "time = 1.5"), FILES, "1.5"),
        (TOML + 'case_sensitive = "no"', FILES, "cannot have case_sensitive"),
        (TOML + "missing = [1900-01-01]", FILES, "cannot have missing"),
        ('subject = "id"', FILES, "has no section"),
    ],
)
def test_invalid_table_config_raises(toml, files, message, capsys):
    Path("bad.toml").write_text(toml or "")
    options = ["--tables", "bad.toml"] if toml else []
    assert message in capture_error(capsys, "fit", *files, *options, "-o", "never")
    assert not Path("never").exists()
