"""`Cohort.recode` reproduces the cohort of a table in the target names and units."""

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import Cohort
from tests.support.cohorts import (
    assert_embeddings_close,
    make_fast_embedder,
    make_long_cohort,
    simulate_tables,
)

RULES = pd.DataFrame(
    [
        ("Pulse", "hr", None, None),
        ("bpm", "hr", 60, 1),
        ("htn", "I10", None, None),
        ("months", "age", 1 / 12, 0),
    ],
    columns=["variable", "to", "factor", "offset"],
)


@pytest.mark.parametrize(
    "select",
    [lambda X: X, lambda X: X[::-2].first(5), lambda X: X.at(X.subjects[[3, 3, 1]], [4, 9, 7])],
)
def test_recoded_records_embed_like_the_originals(select):
    events, static = simulate_tables()
    site_events = events.replace({"name": {"I10": "htn", "hr": "pulse"}})
    is_heart_rate = events["name"] == "hr"
    is_converted = is_heart_rate & (events["t"] % 2 == 0)
    site_events.loc[is_converted, "name"] = "bpm"
    site_events.loc[is_converted, "value"] = (events["value"][is_converted] - 1) / 60
    duplicates = site_events[site_events["name"] == "htn"].assign(name="I10")
    site_static = static.assign(age=12 * static["age"]).rename(columns={"age": "months"})
    X = make_long_cohort(events, static=static)
    recoded = select(
        make_long_cohort(pd.concat([site_events, duplicates]), static=site_static)
    ).recode(RULES)
    embedder = make_fast_embedder().fit(X)
    assert_embeddings_close(embedder.transform(recoded), embedder.transform(select(X)))
    assert recoded.describe()["count"].equals(select(X).describe()["count"])


def test_converted_variable_loses_its_old_unit():
    X = make_long_cohort([(1, 0, "k", "2 g"), (1, 1, "k", ">3 g")]).recode(
        pd.DataFrame({"variable": ["k"], "factor": 1000})
    )
    assert (X.events.value.tolist(), X.variables.unit.tolist()) == ([2000, 3000], [""])


def test_unmatched_rule_warns():
    with pytest.warns(UserWarning, match="no 'sbpp' to recode"):
        make_long_cohort(simulate_tables()[0]).recode(
            pd.DataFrame({"variable": ["hr", "sbpp"], "factor": 2})
        )


def test_arrays_are_recoded():
    rules = pd.DataFrame({"variable": ["x_1"], "to": "hr", "factor": 2})
    table = Cohort.from_arrays({"x": np.ones((1, 1, 2))}).recode(rules).to_frame()
    assert table.iloc[0].to_dict() == {"x_0": 1, "hr": 2}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"variable": ["hr"], "facter": 2}, "'facter'"),
        ({"variable": ["hr"], "factor": "x"}, "not a number"),
        ({"variable": ["hr", "HR"], "to": ["a", "b"]}, "two ways"),
        ({"variable": ["eyes"], "factor": 2}, "no factor"),
        ({"variable": ["eyes"], "to": "hr"}, "different kinds"),
    ],
)
def test_invalid_rules_are_rejected(rules, message):
    with pytest.raises(ValueError, match=message):
        make_long_cohort(simulate_tables()[0]).recode(pd.DataFrame(rules))


def test_describe_inputs_reports_kinds_coverage_and_ranges():
    events, static = simulate_tables(200)
    table = (
        make_fast_embedder(max_epochs=0)
        .fit(make_long_cohort(events, static=static))
        .describe_inputs()
    )
    kinds = {"hr": "numeric", "eyes": "categorical", "note": "text", "I10": "code"}
    assert table["kind"].to_dict() == kinds | {
        "sbp": "numeric",
        "age": "numeric",
        "sex": "categorical",
    }
    sbp = events[events["name"] == "sbp"].astype({"value": float}).groupby("id")["value"].mean()
    expected = [len(sbp) / 200, *sbp.quantile([0.05, 0.5, 0.95])]
    assert table.loc["sbp", ["coverage", "low", "median", "high"]].tolist() == pytest.approx(
        expected
    )
    assert set(table.loc["eyes", "categories"].split(", ")) == {"open", "to pain", "shut"}
