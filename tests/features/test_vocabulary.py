"""Codes form sets, whose cost depends on the event count rather than the vocabulary size."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from sklearn_caat._features import _column_fitting
from tests.support.cohorts import (
    assert_embeddings_close,
    assert_finite,
    compute_last_step_distances,
    compute_probe_auroc,
    make_fast_embedder,
    make_long_cohort,
)


def make_code_events(subject_count, visit_count, codes_per_visit, draw_codes):
    subject, t, _ = np.indices((subject_count, visit_count, codes_per_visit)).reshape(3, -1)
    names = np.strings.mod("C%06d", draw_codes(len(t)))
    return pd.DataFrame({"id": subject, "t": t, "name": names, "value": np.nan})


def move_codes_to_values(events):
    """Write the codes as values of one variable, and not as variables."""
    return events.assign(name="dx", value=events["name"])


both_layouts = pytest.mark.parametrize(
    "convert_layout", [pd.DataFrame, move_codes_to_values], ids=["variables", "values"]
)


@both_layouts
@pytest.mark.parametrize("code_count", [5, 400])
def test_every_code_of_a_set_affects_the_embedding(convert_layout, code_count):
    events = make_code_events(
        40, 4, 5, lambda n: np.random.default_rng(0).permutation(n) % code_count
    )
    model = make_fast_embedder().fit(make_long_cohort(convert_layout(events)))

    def embed_codes(codes):
        return model.transform(
            make_long_cohort(convert_layout(make_code_events(1, 1, len(codes), lambda _: codes)))
        )

    full = embed_codes([0, 1, 2, 3])
    assert_embeddings_close(full, embed_codes([3, 1, 2, 0, 1]))
    for omitted_code in range(4):
        subset = embed_codes([code for code in range(4) if code != omitted_code])
        assert compute_last_step_distances(full, subset) > 1e-3


@both_layouts
def test_rare_codes_embed_identically_in_a_single_subject_cohort(convert_layout):
    events = convert_layout(
        make_code_events(40, 4, 5, lambda n: np.random.default_rng(0).integers(500, size=n))
    )
    model = make_fast_embedder().fit(make_long_cohort(events))
    expected = model.transform(make_long_cohort(events))
    for i in range(5):
        single_subject = make_long_cohort(events[events["id"] == i][::-1])
        assert_embeddings_close(model.transform(single_subject), expected[[i]])


def test_code_outside_the_fit_subset_affects_the_embedding(monkeypatch):
    monkeypatch.setattr(_column_fitting, "_sample_fit_subset", lambda *_: np.arange(0, 10, 2))
    rows = [(i, t, "hr", 60 + i + t) for i in range(10) for t in range(3)]
    X = make_long_cohort([*rows, (1, 2, "Z99", None)])
    model = make_fast_embedder().fit(X)
    with_code = model.transform(X[[1]])
    without_code = model.transform(make_long_cohort(rows)[[1]])
    assert compute_last_step_distances(with_code, without_code) > 1e-3


def test_value_of_a_rare_measurement_affects_the_embedding():
    rng = np.random.default_rng(0)
    events = make_code_events(60, 4, 6, lambda n: rng.integers(400, size=n))
    events["value"] = rng.normal(10, 2, len(events))
    model = make_fast_embedder().fit(make_long_cohort(events))
    common_names = {name for names in model.modalities_.values() for name in names}
    rare_name = next(
        name for name in events["name"].value_counts().index if name not in common_names
    )
    low, high = (model.transform(make_long_cohort([(1, 0, rare_name, value)])) for value in (7, 13))
    assert compute_last_step_distances(low, high) > 0.01


def test_memory_depends_on_event_count_and_not_on_vocabulary_size():
    peaks = []
    for code_count in (7000, 100_000):
        X = make_long_cohort(
            make_code_events(
                500, 12, 50, lambda n, k=code_count: np.random.default_rng(0).permutation(n) % k
            )
        )
        assert len(X.describe()) == code_count
        tracemalloc.start()
        embedded = make_fast_embedder(max_epochs=0).fit_transform(X)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert_finite(embedded)
    print([peak // 10**6 for peak in peaks], "MB")
    assert peaks[1] < 2 * peaks[0]


@both_layouts
@pytest.mark.filterwarnings("ignore:Variables that fit did not see")
def test_label_encoded_only_in_rare_codes_is_recovered(convert_layout):
    """A case has 3 of 40 marker codes among its 30. No marker is common enough for a column."""
    rng = np.random.default_rng(0)
    subject_count = 2000
    y = rng.random(subject_count) < 0.3
    weight = 1 / np.arange(10, 1010)
    codes = rng.choice(1000, (subject_count, 30), p=weight / weight.sum())
    codes[y, :3] = 1000 + rng.integers(40, size=(y.sum(), 3))
    X = make_long_cohort(
        convert_layout(
            make_code_events(subject_count, 6, 5, lambda _: rng.permuted(codes, axis=1).ravel())
        )
    )
    columns = make_fast_embedder(max_epochs=0).fit(X[: subject_count // 2]).modalities_.values()
    assert not [name for names in columns for name in names if "c0010" in name.lower()]
    assert compute_probe_auroc(X, y) > 0.8


def test_too_many_modalities_raise():
    events = make_code_events(6, 3, 9, lambda n: np.arange(n) % 9)
    X = make_long_cohort(events, modalities={name: [name] for name in events["name"].unique()})
    with pytest.raises(ValueError, match="the limit is 8"):
        make_fast_embedder().fit(X)
