"""Notes are encoded once each, by TF-IDF, as tokens, or by a user's transformer."""

import re
from collections import Counter
from functools import partial
from itertools import permutations

import numpy as np
import pytest
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import FunctionTransformer

from sklearn_caat.evaluation import make_probe
from tests.support.cohorts import (
    assert_embeddings_close,
    assert_finite,
    compute_last_step_distances,
    compute_probe_auroc,
    make_fast_embedder,
    make_long_cohort,
    simulate_cohort,
    simulate_tables,
)
from tests.support.paths import ROOT

SINGLE_MARKER_XFAIL = pytest.mark.xfail(
    reason="64 dimensions cannot keep 300 unrelated words apart", raises=AssertionError, strict=True
)


@pytest.mark.parametrize("marker_count", [3, pytest.param(1, marks=SINGLE_MARKER_XFAIL)])
def test_label_encoded_only_in_notes_is_recovered(marker_count):
    """Notes are 15 random words. One of a case's four notes has some of six marker words."""
    rng = np.random.default_rng(0)
    subject_count = 400
    y = rng.random(subject_count) < 0.4
    weight = 1 / np.arange(2, 302)
    words = np.strings.mod(
        "word%d", rng.choice(300, (subject_count, 4, 15), p=weight / weight.sum())
    )
    markers = rng.choice(
        ["septic", "rigors", "febrile", "sweats", "chills", "pus"], (y.sum(), marker_count)
    )
    words[np.flatnonzero(y), rng.integers(4, size=y.sum()), :marker_count] = markers
    rows = []
    for i, t in np.ndindex(subject_count, 4):
        rows += [(i, t, "note", " ".join(words[i, t])), (i, t, "hr", rng.normal(80, 10))]
    assert compute_probe_auroc(make_long_cohort(rows), y, max_epochs="auto") > 0.7


@pytest.mark.parametrize(
    "encoder",
    [TfidfVectorizer(), HashingVectorizer(n_features=64, analyzer="char", ngram_range=(2, 3))],
)
def test_text_encoder_accepts_any_transformer(encoder):
    X = simulate_cohort()
    model = make_fast_embedder(text_encoder=encoder).fit(X)
    assert not hasattr(encoder, "vocabulary_")
    assert_embeddings_close(model.transform(X[3:5]), model.transform(X)[3:5])
    notes = ["resting well and eating", "new fever with a dry cough"]
    embeddings = [model.transform(make_long_cohort([(1, 0, "note", note)])) for note in notes]
    assert compute_last_step_distances(*embeddings) > 0.01


ENCODING_COUNTS = Counter()


def count_and_encode_notes(notes):
    ENCODING_COUNTS.update(notes)
    return np.array([[len(note), note.count("e")] for note in notes])


@pytest.mark.parametrize("method", ["fit", "transform", "fit_transform"])
def test_each_distinct_note_is_encoded_once(method):
    events, _ = simulate_tables()
    X = make_long_cohort(events)
    notes = events.loc[events["name"] == "note", "value"]
    assert notes.duplicated().any()
    model = make_fast_embedder(
        text_encoder=FunctionTransformer(count_and_encode_notes), max_epochs=2
    ).fit(X)
    ENCODING_COUNTS.clear()
    getattr(model, method)(X)
    assert set(ENCODING_COUNTS) == set(notes)
    assert set(ENCODING_COUNTS.values()) == {1}


def test_text_encoder_receives_no_note_of_other_subjects_or_later_times():
    events, _ = simulate_tables()
    X = make_long_cohort(events)[:12].until(8)
    is_visible = events["id"].isin(X.subjects) & (events["t"] <= 8) & (events["name"] == "note")
    ENCODING_COUNTS.clear()
    make_fast_embedder(text_encoder=FunctionTransformer(count_and_encode_notes)).fit(X)
    assert set(ENCODING_COUNTS) == set(events.loc[is_visible, "value"])


@pytest.mark.parametrize(
    "encode", [lambda notes: np.ones(3), lambda notes: np.full((len(notes), 2), np.nan), list]
)
def test_invalid_encoder_output_raises_without_quoting_a_note(encode):
    with pytest.raises(ValueError, match=r"text_encoder.*finite numbers") as error:
        make_fast_embedder(text_encoder=FunctionTransformer(encode)).fit(simulate_cohort())
    assert ", then" not in str(error.value)
    assert error.value.__context__ is None or error.value.__suppress_context__


def test_unusual_notes_are_embedded():
    notes = ["...", "é 发烧 🙂", "a", "line one\nline two", "x" * 10_000]
    X = make_long_cohort(
        [(i, t, "note", note) for i, note in enumerate(notes) for t in (0, 1)], text=["note"]
    )
    model = make_fast_embedder().fit(X)
    assert_finite(model.transform(X))
    for i in range(len(X)):
        assert_embeddings_close(model.transform(X[[i]]), model.transform(X)[[i]])


def test_note_over_the_length_limit_raises():
    with pytest.raises(ValueError, match="the limit is 1,000,000"):
        make_long_cohort([(1, 0, "note", "word " * 200_001)])


ILL_PHRASES = [
    "high fever",
    "severe pain",
    "vomiting overnight",
    "short of breath",
    "very confused",
]
WELL_PHRASES = [
    "feels fine",
    "eating normally",
    "walking around happily",
    "slept soundly",
    "cheerful mood",
]
PARAPHRASES = {
    1: ["raised temperature with chills", "agonising ache", "nausea and retching", "gasping"],
    0: ["doing great", "good appetite", "enjoys a stroll", "smiling, in bright spirits"],
}


def test_documented_sentence_encoder_generalizes_to_unseen_words():
    pytest.importorskip("sentence_transformers")
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    rows = []
    for i, t in np.ndindex(60, 2):
        rows.append((i, t, "note", ", ".join(rng.choice(ILL_PHRASES if y[i] else WELL_PHRASES, 2))))
    page = (ROOT / "docs" / "reuse.md").read_text(encoding="utf-8")
    [example] = re.findall(r"^```py\n([^`]*SentenceTransformer[^`]*)^```", page, re.MULTILINE)
    scope = {
        "X": make_long_cohort(rows, text=["note"]),
        "CAATEmbedder": partial(make_fast_embedder, width=64),
    }
    exec(example, scope)
    probe = make_probe(FrozenEstimator(scope["embedder"])).fit(scope["X"], y)

    labeled_pairs = [
        (label, pair) for label, words in PARAPHRASES.items() for pair in permutations(words, 2)
    ]
    X = make_long_cohort(
        [
            (i, t, "note", ", ".join(pair))
            for i, (_, pair) in enumerate(labeled_pairs)
            for t in (0, 1)
        ]
    )
    score = roc_auc_score([label for label, _ in labeled_pairs], probe.decision_function(X))
    print(f"AUROC {score:.3f}")
    assert score > 0.9
