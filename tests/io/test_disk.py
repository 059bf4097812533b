"""A cohort on disk equals the one in memory."""

import json
import pickle
import shutil
import warnings
from dataclasses import replace

import joblib
import numpy as np
import pandas as pd
import pytest

from sklearn_caat import Cohort
from sklearn_caat._io import _event_store
from sklearn_caat.datasets import read_meds

ROLES = {"subject": "id", "time": "t", "variable": "name", "value": "value"}


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(_event_store, "MAX_BATCH_ROWS", 700)
    monkeypatch.setattr(_event_store, "SUBJECTS_PER_FILE", 4)


@pytest.fixture
def events():
    """Subjects are spread over all shards, and only the last shows that icd is not numeric."""
    rng = np.random.default_rng(0)
    row_count = 3000
    ids = rng.integers(100, 140, row_count)
    name = rng.choice(["hr", "icd", "eyes"], row_count)
    value = rng.integers(250, 254, row_count).astype(str).astype(object)
    value[name == "eyes"] = rng.choice(["open", "shut"], np.sum(name == "eyes"))
    value[(name == "icd") & (np.arange(row_count) > 2800)] = "V10"
    t = pd.to_datetime(rng.integers(0, 30, row_count), unit="D", utc=True)
    columns = {"id": ids, "t": t, "name": name, "value": value}
    return pd.DataFrame(columns | {"age": ids % 7, "patient": ids // 2})


def write_shards(table, directory):
    directory.mkdir(parents=True)
    for i, rows in enumerate([*np.array_split(np.arange(len(table)), 3), []]):
        table.iloc[rows].to_parquet(directory / f"{i}.parquet")
    return directory


def load_into_memory(X):
    return replace(X, events=type(X.events)(*map(np.array, vars(X.events).values())))


@pytest.fixture
def X(events, tmp_path):
    return Cohort.convert(write_shards(events, tmp_path / "shards"), tmp_path / "out", **ROLES)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"value": None},
        {"static": ["age"], "groups": "patient", "modalities": {"vitals": ["hr"]}},
        {
            "static": pd.DataFrame({"id": [999, 101], "sex": ["f", "m"]}),
            "categorical": ["hr"],
        },
    ],
)
def test_convert_equals_building_in_memory(events, tmp_path, options):
    shards = write_shards(events, tmp_path / "shards")
    X = Cohort.convert(shards, tmp_path / "out", **ROLES | options)
    assert isinstance(X.events.value, np.memmap)
    assert joblib.hash(load_into_memory(X)) == joblib.hash(
        Cohort.from_long(events, **ROLES | options)
    )


def test_kinds_are_inferred_over_all_shards(X):
    assert X.describe().loc["icd", "kind"] == "categorical"


def test_pickle_references_the_directory(X, tmp_path):
    selection = X[::2].first("9D")
    pickled = pickle.dumps(selection)
    assert len(pickled) < X.events.time.nbytes / 4
    assert joblib.hash(load_into_memory(pickle.loads(pickled))) == joblib.hash(
        load_into_memory(selection)
    )
    modified = replace(X, events=replace(X.events, value=X.events.value[::-1]))
    loaded = pickle.loads(pickle.dumps(modified))
    np.testing.assert_array_equal(loaded.events.value, modified.events.value)
    shutil.rmtree(tmp_path / "out")
    Cohort.convert(tmp_path / "shards" / "0.parquet", tmp_path / "out", **ROLES)
    with pytest.raises(FileNotFoundError, match="no longer"):
        pickle.loads(pickled)


def test_workers_memory_map_the_directory(X):
    (lengths,) = joblib.Parallel(n_jobs=2)([joblib.delayed(getattr)(X, "lengths")])
    assert lengths.tolist() == X.lengths.tolist()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda t: t.assign(value="inf", name="hr"), "infinite"),
        (lambda t: t.assign(t=t["t"].dt.tz_localize(None)), "'t'"),
        (lambda t: t.assign(age=-1), "changes over time"),
        (lambda t: t.drop(columns="name"), r"9\.parquet.*no column 'name'"),
    ],
)
def test_invalid_shard_leaves_no_output(events, tmp_path, corrupt, message):
    shards = write_shards(events, tmp_path / "shards")
    corrupt(events[:5]).to_parquet(shards / "9.parquet")
    with pytest.raises(ValueError, match=message):
        Cohort.convert(shards, tmp_path / "out", **ROLES, static=["age"])
    assert list(tmp_path.iterdir()) == [shards]


@pytest.mark.usefixtures("X")
def test_invalid_directories_are_rejected(tmp_path):
    directory = tmp_path / "out"
    with pytest.raises(FileExistsError):
        Cohort.convert(tmp_path / "shards", directory, **ROLES)
    with pytest.raises(FileNotFoundError, match=r"Cohort\.convert"):
        Cohort.open(tmp_path)
    next(directory.glob("*.value")).write_bytes(bytes(8))
    with pytest.raises(ValueError, match="damaged"):
        Cohort.open(directory)
    (directory / "cohort.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="newer"):
        Cohort.open(directory)


def test_meds_subject_in_several_shards_is_rejected(events, tmp_path):
    names = {"id": "subject_id", "t": "time", "name": "code"}
    write_shards(events.rename(columns=names), tmp_path / "meds" / "data")
    with pytest.raises(ValueError, match="more than one shard"):
        Cohort.convert(tmp_path / "meds", tmp_path / "out")


def test_converted_meds_equals_read_meds(data_home, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        X = Cohort.convert(data_home / "mimic4_demo_meds", tmp_path / "out")
        expected = read_meds(data_home / "mimic4_demo_meds").data
    assert joblib.hash(load_into_memory(X)) == joblib.hash(expected)
