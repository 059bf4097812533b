"""Small cohorts and fast embedders, shared by the embedder's tests."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from sklearn.model_selection import cross_val_score

from sklearn_caat import CAATEmbedder, Cohort, SequenceAggregator
from sklearn_caat.evaluation import make_probe

ROLES = {"subject": "id", "time": "t", "variable": "name", "value": "value"}
PHRASES = ["resting well and eating", "short of breath at night", "new fever with a dry cough"]


def make_fast_embedder(recipe="default", **options):
    constructor = CAATEmbedder.from_paper if recipe == "paper" else CAATEmbedder
    return constructor(
        **{"max_epochs": 1, "width": 16, "device": "cpu", "random_state": 0} | options
    )


def make_long_cohort(events, **options):
    """Build a cohort from a table or rows of (id, t, name, value), without static covariates."""
    options.setdefault("static", [])
    return Cohort.from_long(pd.DataFrame(events, columns=list(ROLES.values())), **ROLES, **options)


def simulate_tables(n=24, visits=(1, 6), seed=0):
    """Draw events of every kind, at integer times, and a table of static covariates."""
    rng = np.random.default_rng(seed)
    rows = []
    ids = [f"mrn{7001 + i}" for i in range(n)]
    for subject in ids:
        visit_count = rng.integers(visits[0], visits[1] + 1)
        for t in rng.integers(1, 6, visit_count).cumsum():
            rows.append((subject, t, "hr", round(rng.normal(80, 10), 1)))
            optional_values = {
                "sbp": round(rng.normal(120, 15), 1),
                "eyes": str(rng.choice(["open", "to pain", "shut"])),
                "note": ", then ".join(rng.choice(PHRASES, 3)) + ".",
                "I10": None,
            }
            rows += [(subject, t, *pair) for pair in optional_values.items() if rng.random() < 0.5]
    static = pd.DataFrame({"age": rng.integers(30, 90, n), "sex": rng.choice(["f", "m"], n)}, ids)
    return pd.DataFrame(rows, columns=list(ROLES.values())), static


def simulate_cohort(n=24, visits=(1, 6), seed=0):
    events, static = simulate_tables(n, visits, seed)
    return make_long_cohort(events, static=static)


def make_survival_target(event, time):
    """Make scikit-survival's structured array."""
    return np.asarray(np.rec.fromarrays([event, time], names="event,time"))


def compute_embeddings(model, X):
    return np.asarray(model.transform(X))


def apply_steps(steps, X):
    """Pass ``X`` through fitted estimators, and return the last one's output as an array."""
    for step in steps:
        methods = [
            name for name in ("predict_proba", "predict", "transform") if hasattr(step, name)
        ]
        X = getattr(step, methods[0])(X)
    return np.asarray(X)


def assert_embeddings_close(first, second):
    """Compare two cohorts of embeddings, step by step."""
    assert first.lengths.tolist() == second.lengths.tolist()
    assert_allclose(
        first.to_frame().to_numpy(), second.to_frame().to_numpy(), atol=1e-4, equal_nan=False
    )


def assert_finite(embedded):
    assert (embedded.lengths > 0).all()
    assert np.isfinite(embedded.to_frame().to_numpy()).all()


def compute_last_step_distances(first, second):
    """Return each sample's largest absolute difference between the cohorts' last steps."""
    first, second = (
        SequenceAggregator("last").fit_transform(embedded) for embedded in (first, second)
    )
    return np.abs(first - second).max(axis=1)


def compute_probe_auroc(X, y, **options):
    """Pre-train on half of the subjects, and cross-validate a linear head on the others."""
    training_count = len(X) // 2
    model = CAATEmbedder(**{"max_epochs": 2, "random_state": 0} | options).fit(X[:training_count])
    embedded = model.transform(X[training_count:])
    probe = make_probe("passthrough")
    score = cross_val_score(probe, embedded, y[training_count:], scoring="roc_auc", cv=3).mean()
    print(f"AUROC {score:.3f}")
    return score
