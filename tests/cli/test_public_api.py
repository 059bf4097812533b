"""The command line uses no private member of a cohort or estimator: Python can do the same."""

import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_caat import CAATEmbedder, Cohort, cli
from sklearn_caat.datasets import make_cohort, read_meds


def is_private_access(node):
    if not isinstance(node, ast.Attribute) or ast.unparse(node.value) in ("self", "cls"):
        return False
    is_private = node.attr.startswith("_") and not node.attr.endswith("__")
    return is_private or node.attr == "input_"


@pytest.mark.parametrize(
    "path", sorted(Path(cli.__file__).parent.glob("*.py")), ids=lambda p: p.name
)
def test_module_uses_no_private_attribute_or_builder(path):
    source = path.read_text("utf-8")
    assert not [node.attr for node in ast.walk(ast.parse(source)) if is_private_access(node)]
    assert "CohortBuilder" not in source


def test_read_takes_defaults_from_schema(tmp_path):
    path = tmp_path / "visits.csv"
    path.write_text("id;day;hr\n1;30.01.2024;71,5\n1;31.01.2024;88\n2;31.01.2024;64\n")
    X = Cohort.read(path, subject="id", time="day", missing=-999)
    schema = CAATEmbedder(max_epochs=0).fit(X).schema_

    # Alone, this file shows neither its date order nor its decimal mark.
    path.write_text("mrn;day;hr\n3;01.02.2024;85,125\n3;02.02.2024;-999\n")
    events = Cohort.read(path, subject="mrn", schema=schema).to_events()
    assert events["time"].dt.strftime("%Y-%m-%d").tolist() == ["2024-02-01"]
    assert events["value"].tolist() == [85.125]
    with pytest.raises(TypeError, match="subject"):
        Cohort.read(path)


def test_read_meds_takes_defaults_from_schema(tmp_path):
    (tmp_path / "data").mkdir()
    times = pd.to_datetime([1, 2], unit="h")
    events = {"subject_id": 1, "time": times, "code": "HR", "numeric_value": [70.0, -999.0]}
    pd.DataFrame(events).to_parquet(tmp_path / "data" / "0.parquet")
    schema = read_meds(tmp_path, missing=-999).data.schema
    assert read_meds(tmp_path).data.to_events()["value"].tolist() == [70, -999]
    assert read_meds(tmp_path, schema=schema).data.to_events()["value"].tolist() == [70]


def test_at_includes_other_subjects_at_their_last_event():
    visits = pd.DataFrame({"id": [1, 1, 2, 2], "day": [1, 5, 2, 9], "hr": [71, 88, 64, 70]})
    X = Cohort.from_wide(visits, subject="id", time="day").at([2], [3], include_others=True)
    assert X.index.tolist() == [(2, 3), (1, 5)]
    assert X.lengths.tolist() == [1, 2]


def test_iter_transform_equals_transform():
    X = make_cohort(12, random_state=0).data
    embedder = CAATEmbedder(max_epochs=0, random_state=0).fit(X)
    chunks = [steps.to_frame() for steps in embedder.iter_transform(X, chunk_size=300)]
    assert len(chunks) > 1
    assert_allclose(np.concatenate(chunks), embedder.transform(X).to_frame(), atol=1e-4)
