"""MEDS directories as other tools write them, read in memory and converted."""

import json

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import Cohort
from sklearn_caat.datasets import read_meds

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


DAY = pd.Timestamp("2022-05-17")


def write_meds(root, name, rows, **extra_columns):
    table = pd.DataFrame(rows, columns=["subject_id", "time", "code", "numeric_value"])
    path = root / "data" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    table.astype({"numeric_value": "float32"}).assign(**extra_columns).to_parquet(path)


def make_meds_rows(subject_id):
    birth_time = pd.Timestamp("1961-02-03")
    offsets = pd.to_timedelta([0, 5, 90], "h")
    birth_rows = [
        (subject_id, birth_time, code, None) for code in ("MEDS_BIRTH", "Ethnicity/Hispanic")
    ]
    return birth_rows + [
        (subject_id, DAY + offset, "LOINC/2160-0", subject_id + index)
        for index, offset in enumerate(offsets)
    ]


@pytest.fixture(params=["read_meds", "convert"])
def open_meds(request, tmp_path):
    if request.param == "convert":
        return lambda: Cohort.convert(tmp_path, tmp_path / "cohort")
    return lambda: read_meds(tmp_path).data


def test_meds_events_at_birth_are_static(open_meds, tmp_path):
    write_meds(tmp_path, "0.parquet", make_meds_rows(1))
    table = open_meds().first("6h").describe()
    assert table.loc["Ethnicity/Hispanic", "modality"] == "static"
    assert table.loc["LOINC/2160-0", "count"] == 2


def test_meds_shards_may_be_linked_hidden_or_only_births(open_meds, tmp_path):
    write_meds(tmp_path, "a.parquet", make_meds_rows(1)[:1])
    write_meds(tmp_path, "b.parquet", make_meds_rows(2))
    write_meds(tmp_path, ".trash/b.parquet", make_meds_rows(2))
    write_meds(tmp_path / "other", "c.parquet", make_meds_rows(3))
    (tmp_path / "data" / "._b.parquet").write_bytes(b"\0\5")
    (tmp_path / "data" / "linked").symlink_to(tmp_path / "other" / "data")
    assert open_meds().lengths.tolist() == [0, 3, 3]


def test_meds_infinity_is_counted_as_missing(open_meds, tmp_path):
    write_meds(tmp_path, "0.parquet", [*make_meds_rows(1), (1, DAY, "LOINC/2160-0", -np.inf)])
    assert open_meds().describe().loc["LOINC/2160-0", ["count", "empty"]].tolist() == [3, 1]


def test_meds_modifiers_are_part_of_the_code(open_meds, tmp_path):
    write_meds(tmp_path, "0.parquet", make_meds_rows(1), site=[None, None, "urine", "serum", None])
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/dataset.json").write_text(json.dumps({"code_modifier_columns": ["site"]}))
    codes = ["LOINC/2160-0", "LOINC/2160-0//urine", "LOINC/2160-0//serum"]
    assert open_meds().describe().loc[codes, "count"].tolist() == [1, 1, 1]
