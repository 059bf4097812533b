"""The command line matches the library's results, and writes nothing when it fails."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import CAATEmbedder, Cohort, SequenceAggregator, evaluation
from sklearn_caat.cli import _embed
from tests.support.commands import capture_error, run_command

IDS = ["=1+1", "007", "NB", *(f"p{i}" for i in range(37))]
ROLE_OPTIONS = ["--subject", "id", "--time", "day"]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory with visits, their labels, and a model fitted on them."""
    working_directory = tmp_path_factory.mktemp("cli")
    rng = np.random.default_rng(0)
    died = np.repeat(np.arange(40) % 2, 3)
    visits = pd.DataFrame({"id": np.repeat(IDS, 3), "day": [0, 2, 9] * 40, "died": died})
    visits["hr"] = rng.normal(70 + 20 * died, 3)
    visits["age"] = np.repeat(range(40, 80), 3)
    visits.to_csv(working_directory / "visits.csv", index=False)
    visits[["id", "died"]][::-3].to_csv(working_directory / "labels.csv", index=False)
    options = "--static", "age", "--drop", "died", "--epochs", 1
    assert (
        run_command(
            "fit",
            working_directory / "visits.csv",
            *ROLE_OPTIONS,
            *options,
            "-o",
            working_directory / "model",
        )
        == 0
    )
    return working_directory


@pytest.fixture(autouse=True)
def _enter_working_directory(working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)


def embed_with_library():
    X = Cohort.read("visits.csv", subject="id", time="day", static=["age"], drop=["died"])
    return CAATEmbedder(max_epochs=1, random_state=0).fit_transform(X)


def test_help_does_not_import_torch_pandas_or_sklearn():
    code = (
        "import sys; from sklearn_caat.cli import main\n"
        "for command in ([], ['demo'], ['fit'], ['train'], ['predict']):\n"
        "    assert main([*command, '--help']) == 0\n"
        "assert not {'torch', 'pandas', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_module_entry_point_returns_exit_status():
    assert subprocess.run([sys.executable, "-m", "sklearn_caat"], capture_output=True).returncode


def test_embed_in_chunks_equals_the_library(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(_embed, "_CHUNK_EVENT_COUNT", 100)
    steps = embed_with_library()
    for name in "out.parquet", "out.csv":
        assert run_command("embed", "model", "visits.csv", "-o", tmp_path / name) == 0
    stored = pd.read_parquet(tmp_path / "out.parquet")
    text = pd.read_csv(tmp_path / "out.csv", dtype={"id": str}, keep_default_na=False)
    assert stored["id"].tolist() == IDS
    assert text["id"].tolist() == ["'=1+1", *IDS[1:]]
    for table in stored, text:
        expected = SequenceAggregator().fit_transform(steps)
        np.testing.assert_allclose(table.iloc[:, 1:], expected, atol=1e-4)
    output_path = tmp_path / "out.parquet"
    assert run_command("embed", "model", "visits.csv", "--steps", "-o", output_path) == 0
    stored = pd.read_parquet(tmp_path / "out.parquet").set_index(["id", "step_time"])
    pd.testing.assert_frame_equal(stored, steps.to_frame(), atol=1e-4, check_index_type=False)
    assert capsys.readouterr().out == ""


def test_new_records_need_no_outcome_and_may_rename_a_column(tmp_path):
    visits = pd.read_csv("visits.csv", keep_default_na=False).drop(columns="died")
    visits.rename(columns={"id": "mrn"}).to_csv(tmp_path / "new.csv", index=False)
    output_path = tmp_path / "out.parquet"
    assert (
        run_command("embed", "model", tmp_path / "new.csv", "--subject", "mrn", "-o", output_path)
        == 0
    )
    assert pd.read_parquet(output_path)["mrn"].tolist() == IDS


def test_model_embeds_both_long_and_wide_files(tmp_path):
    visits = pd.read_csv("visits.csv", keep_default_na=False)
    long = tmp_path / "long.csv"
    visits.melt(["id", "day", "age", "died"]).to_csv(long, index=False)
    roles = "--variable", "variable", "--value", "value"
    model = tmp_path / "model"
    options = "--static", "age", "--drop", "died", "--epochs", 1
    assert run_command("fit", long, *ROLE_OPTIONS, *roles, *options, "-o", model) == 0
    assert run_command("embed", "model", long, *roles, "-o", tmp_path / "a.csv") == 0
    unset = "--variable", "", "--value", ""
    assert run_command("embed", model, "visits.csv", *unset, "-o", tmp_path / "b.csv") == 0
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()


def test_static_file_is_required_again_and_its_path_is_not_stored(tmp_path, capsys):
    static_path = tmp_path / "private.csv"
    model = tmp_path / "model"
    pd.DataFrame({"id": IDS, "height": range(40)}).to_csv(static_path, index=False)
    options = "--static", static_path, "--drop", "died,age", "--epochs", 0
    assert run_command("fit", "visits.csv", *ROLE_OPTIONS, *options, "-o", model) == 0
    assert b"private" not in model.read_bytes()
    embed = "embed", model, "visits.csv", "-o", tmp_path / "out.csv"
    assert "--static FILE" in capture_error(capsys, *embed)
    assert run_command(*embed, "--static", static_path) == 0
    assert "is an input" in capture_error(
        capsys, *embed, "--static", static_path, "-o", static_path
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit visits.csv --subject id --time day -o new", "in --static if it was known"),
        ("fit visits.csv -o new", "--subject COL"),
        ("fit visits.csv --subject idd --time day -o new", "Did you mean 'id'"),
        ("fit absent.csv --subject id --time day -o new", "does not exist"),
        ("fit absent.csv -o absent/new", "directory does not exist"),
        ("fit visits.csv -o ./visits.csv", "is an input"),
        ("fit visits.csv -o .", "not a file"),
        ("fit . -o new", "not a converted cohort"),
        ("fit . --drop died -o new", "--drop does not apply"),
        ("fit visits.csv", "required: -o"),
        ("embed model visits.csv -o out.xlsx", ".csv or .parquet"),
        ("embed model visits.csv -o visits.csv", "is an input"),
        ("embed labels.csv visits.csv -o out.csv", "labels.csv"),
        ("embed model visits.csv --first 24h -o out.csv", "--time-unit 'h'"),
        ("compare visits.csv --subject id --time day --labels labels.csv", "--first 24h"),
        ("compare visits.csv --subject id --time day --labels visits.csv --first 2", "--label COL"),
        ("compare visits.csv --subject id --time day --labels labels.csv --first 2", "a feature"),
        (
            "compare visits.csv --subject id --time day --drop hr --labels visits.csv --label hr "
            "--first 2",
            "second label",
        ),
    ],
)
def test_errors_take_one_line_and_write_nothing(working_directory, capsys, command, message):
    before = {path: path.read_bytes() for path in working_directory.iterdir()}
    assert message in capture_error(capsys, *command.split())
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == before


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (OSError, 1)])
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_failed_write_preserves_existing_output(monkeypatch, tmp_path, failure, status, name):
    def fail_after_first_chunk(*_):
        yield pd.DataFrame({"x": [1.0]})
        raise failure

    monkeypatch.setattr(_embed, "_iter_embedding_tables", fail_after_first_chunk)
    (tmp_path / name).write_text("old")
    assert run_command("embed", "model", "visits.csv", "-o", tmp_path / name) == status
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_warning_is_printed_once_on_one_line(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(_embed, "_CHUNK_EVENT_COUNT", 100)
    new = tmp_path / "new.csv"
    pd.read_csv("visits.csv", keep_default_na=False).assign(spo2=97).to_csv(new, index=False)
    assert run_command("embed", "model", new, "-q", "-o", tmp_path / "out.csv") == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("sklearn-caat: warning: ")
    assert "spo2" in line


COMPARE_COMMAND = (
    "compare",
    "visits.csv",
    *ROLE_OPTIONS,
    "--static",
    "age",
    "--drop",
    "died",
    "--labels",
)


def test_compare_pairs_labels_by_id(tmp_path, capsys):
    assert (
        run_command(*COMPARE_COMMAND, "labels.csv", "--first", 2, "-o", tmp_path / "scores.csv")
        == 0
    )
    scores = pd.read_csv(tmp_path / "scores.csv", index_col=0)
    assert scores["auroc"].max() > 0.95
    assert scores.index[0] in capsys.readouterr().out


def test_compare_truncates_at_prediction_times(monkeypatch, tmp_path, capsys):
    compare_arguments = []
    monkeypatch.setattr(
        evaluation, "compare", lambda *a, **_: compare_arguments.extend(a) or pd.DataFrame()
    )
    labels = tmp_path / "labels.csv"
    labels.write_text("ID;Prediction Time;y\n007;2;Yes\n007;0,5;no\nNB;9;yes\np1;1;\n7;1;no\n")
    assert run_command(*COMPARE_COMMAND, labels) == 0
    X, y, _ = compare_arguments
    assert X.lengths.tolist() == [2, 1, 3] + [3] * 38
    assert y.dropna().to_dict() == {("007", 2): 1, ("007", 0.5): 0, ("NB", 9): 1}
    stderr = capsys.readouterr().err
    assert "1 label(s) without a record" in stderr
    assert "38 subject(s) without a label" in stderr


def test_meds_and_converted_directories_give_equal_embeddings(tmp_path):
    rng = np.random.default_rng(0)
    meds = tmp_path / "meds"
    (meds / "data").mkdir(parents=True)
    time = pd.to_datetime(rng.integers(0, 9, 100), unit="D")
    events = {"subject_id": np.arange(100) // 5, "time": time, "numeric_value": rng.random(100)}
    pd.DataFrame(events | {"code": "HR"}).to_parquet(meds / "data" / "0.parquet")
    Cohort.convert(meds, tmp_path / "disk")
    assert run_command("fit", tmp_path / "disk", "--epochs", 1, "-o", tmp_path / "model") == 0
    for name in "meds", "disk":
        output_path = tmp_path / f"{name}.csv"
        assert run_command("embed", tmp_path / "model", tmp_path / name, "-o", output_path) == 0
    assert (tmp_path / "meds.csv").read_text() == (tmp_path / "disk.csv").read_text()
    assert run_command("embed", tmp_path / "model", meds, "-o", meds / "data" / "0.parquet") == 1


@pytest.mark.parametrize(
    ("file", "options", "subject_count"),
    [
        ("visits/pbcseq.csv", "id --time day --static age,sex,trt --drop futime,status", 312),
        ("visits/paquid.csv", "ID --time age --static age_init,CEP,male --drop dem,agedem", 500),
        ("synthea_notes/notes.csv.gz", "patient --time time", 79),
        (
            "synthea_notes/observations.csv.gz",
            "patient --time time --variable code --value value",
            79,
        ),
    ],
)
def test_real_files_give_finite_distinct_embeddings(
    data_home, tmp_path, file, options, subject_count
):
    model = tmp_path / "model"
    output_path = tmp_path / "out.csv"
    options = options.split()
    assert (
        run_command("fit", data_home / file, "--subject", *options, "--epochs", 1, "-o", model) == 0
    )
    assert run_command("embed", model, data_home / file, "-o", output_path) == 0
    table = pd.read_csv(output_path, index_col=0)
    assert (table.index.name, len(table)) == (options[0], subject_count)
    assert np.isfinite(table).all(axis=None)
    assert len(table.drop_duplicates()) > subject_count / 2
