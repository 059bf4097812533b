"""Codes and words as tokens: their sums against a slow reference, and what is learned of them."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from sklearn_caat import CAATEmbedder
from sklearn_caat._features import _column_fitting
from sklearn_caat._networks._tokens import compute_poisson_loss
from sklearn_caat._training import DistributedContext, ShardLoader
from sklearn_caat.evaluation import make_probe
from tests.support.cohorts import (
    assert_embeddings_close,
    compute_last_step_distances,
    make_fast_embedder,
    make_long_cohort,
)


def make_code_events(lengths, code_count=6):
    """Draw three codes per time point on average, for records of ``lengths`` time points."""
    rng = np.random.default_rng(0)
    lengths = np.array(lengths)
    subjects = np.repeat(np.arange(len(lengths)), 3 * lengths)
    times = (rng.random(len(subjects)) * lengths[subjects]).astype(int)
    names = np.strings.mod("c%d", rng.integers(code_count, size=len(subjects)))
    return pd.DataFrame({"id": subjects, "t": times, "name": names, "value": np.nan})


def make_note_cohort(subject_count, word_count, suffix=""):
    word_ids = np.random.default_rng(0).integers(500, size=(subject_count, 3, word_count))
    words = np.strings.mod("w%d", word_ids)
    rows = [
        (subject, time, "note", " ".join(words[subject, time]) + suffix)
        for subject, time in np.ndindex(subject_count, 3)
    ]
    return make_long_cohort(rows, text=["note"])


def compute_expected_sums(events, token_weights):
    """Return, for each step, its log counts, their decayed version and their inverse norm."""
    visits = events.assign(n=1).pivot_table("n", ["id", "t"], "name", "max", fill_value=0)
    durations = events.groupby("id")["t"].agg(np.ptp)
    time_constant = np.median(durations[durations > 0]) / 2
    expected = []
    for _, subject_visits in visits.groupby("id"):
        times = subject_visits.index.get_level_values("t").to_numpy()
        totals = np.log2(1 + subject_visits.cumsum().to_numpy())
        increments = np.diff(totals, axis=0, prepend=0)
        for step, time in enumerate(times):
            inverse_norm = (np.square(totals[step] * token_weights).sum() + 0.1) ** -0.5
            decayed = np.exp((times[: step + 1] - time) / time_constant) @ increments[: step + 1]
            expected.append([*totals[step], *decayed, inverse_norm])
    return np.array(expected)


@pytest.mark.parametrize("overlap", [3, None])
def test_cumulative_sums_equal_loop_over_steps(overlap):
    events = make_code_events([30, 1, 8, 9, 25, 4, 14, 12])
    X = make_long_cohort(events)
    preprocessor = make_fast_embedder(step=None, max_epochs=0).fit(X).input_
    columns = preprocessor.columns
    vocabulary = columns.vocabularies["categorical"]
    token_ids = vocabulary.get_token_ids(columns.level_keys[np.argsort(columns.name[:6])])
    expected = compute_expected_sums(events, vocabulary.weight[token_ids])

    preprocessed = preprocessor.transform(X)
    data = ShardLoader(
        preprocessed, np.arange(len(X)), "forecast", DistributedContext()
    ).cached_shard
    for batch in data.make_batches(3, overlap, segment_length=8):
        [tokens] = batch.tokens
        rows = tokens.to_dense(torch.tensor(token_ids), len(vocabulary.document_frequency))
        actual = torch.cat([*tokens.accumulate_rows(rows), tokens.inverse_norm[..., None]], dim=-1)
        np.testing.assert_allclose(actual, expected[batch.rows], atol=1e-4)


def test_segmented_embedding_equals_single_pass():
    X = make_long_cohort(make_code_events([900, 2, 300, 600], code_count=40))
    model = make_fast_embedder(step=None).fit(X)
    segmented = model.transform(X)
    model.network_.config.segment_length = 1000
    assert_embeddings_close(segmented, model.transform(X))


def test_poisson_loss_and_gradient_equal_torch():
    log_rates = torch.linspace(-3, 3, 24).view(2, 3, 4).requires_grad_()
    targets = torch.arange(24.0).view(2, 3, 4) % 3
    weights = torch.arange(6.0).view(2, 3)
    expected = (F.poisson_nll_loss(log_rates, targets, reduction="none").sum(-1) * weights).sum()
    actual = compute_poisson_loss(log_rates, targets, weights)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, log_rates), torch.autograd.grad(expected, log_rates)
    )


def test_code_is_forecast_from_preceding_code():
    """Half of the subjects have diabetes at their first visit, and insulin at most later ones."""
    rng = np.random.default_rng(0)
    subject_count = 400
    has_diabetes = rng.random(subject_count) < 0.5
    rows = []
    for subject, time in np.ndindex(subject_count, 4):
        rows += [(subject, time, f"c{code}", None) for code in rng.integers(20, size=2)]
        if has_diabetes[subject] and (time == 0 or rng.random() < 0.8):
            rows.append((subject, time, "insulin" if time else "diabetes", None))
    X = make_long_cohort(rows)
    model = CAATEmbedder(random_state=0).fit(X[:300])
    for _, probabilities in model.forecast(X[300:].until(0))["insulin"].groupby("ahead"):
        assert probabilities[has_diabetes[300:]].mean() == pytest.approx(0.8, abs=0.25)
        assert probabilities[~has_diabetes[300:]].mean() < 0.2


def test_out_of_vocabulary_word_changes_embedding_less_than_known_word():
    model = make_fast_embedder(max_epochs=3, width=64).fit(make_note_cohort(200, 12))
    original = model.transform(make_note_cohort(20, 9))
    with_known = model.transform(make_note_cohort(20, 9, " w7"))
    with_unknown = model.transform(make_note_cohort(20, 9, " typo"))
    known_distance = compute_last_step_distances(original, with_known).mean()
    assert compute_last_step_distances(original, with_unknown).mean() < known_distance / 2


def test_long_notes_reduce_sample_for_fitting_vocabulary(monkeypatch):
    def count_fit_samples(word_count):
        X = make_note_cohort(200, word_count)
        _, subset = _column_fitting.fit_column_map(X, None, None, 128, use_tokens=True)
        return len(subset.sample_indices)

    monkeypatch.setattr(_column_fitting, "MAX_FIT_ROWS", 10_000)
    assert count_fit_samples(word_count=5) == 200
    assert count_fit_samples(word_count=400) < 50


def test_forecast_raises_for_notes_only():
    X = make_note_cohort(10, 5)
    model = make_fast_embedder().fit(X)
    with pytest.raises(ValueError, match="nothing to forecast by name"):
        model.forecast(X)


@pytest.mark.parametrize("kind", ["code", "word"])
def test_predictive_token_is_recovered_among_hundreds(kind):
    """A fifth of the subjects have the token once, among 40 drawn from 300 others."""
    rng = np.random.default_rng(0)
    subject_count = 900
    y = rng.random(subject_count) < 0.2
    weights = 1 / np.arange(60, 360)
    token_ids = rng.choice(300, (subject_count, 4, 10), p=weights / weights.sum())
    tokens = np.strings.mod("term%d", token_ids)
    tokens[np.flatnonzero(y), rng.integers(4, size=y.sum()), 0] = "sepsis"
    if kind == "code":
        rows = [(i, t, tokens[i, t, k], None) for i, t, k in np.ndindex(subject_count, 4, 10)]
    else:
        rows = [(i, t, "note", " ".join(tokens[i, t])) for i, t in np.ndindex(subject_count, 4)]
    X = make_long_cohort(rows)
    scores = []
    for seed in 0, 1:
        model = make_probe(CAATEmbedder(random_state=seed)).fit(X[:600], y[:600])
        scores.append(roc_auc_score(y[600:], model.decision_function(X[600:])))
    print(f"AUROC {np.mean(scores):.3f}")
    assert np.mean(scores) > 0.75
