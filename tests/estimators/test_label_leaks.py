"""Static covariates that reveal the outcome, and scores on training patients, are rejected."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union

from sklearn_caat import CAATClassifier, Cohort, SummaryFeatures
from sklearn_caat.estimators import check_held_out
from sklearn_caat.evaluation import make_linear, make_probe
from tests.support.cohorts import make_fast_embedder

PATIENT_COUNT = 300
RNG = np.random.default_rng(0)
DAYS = RNG.exponential(200, PATIENT_COUNT).round()
DIED = DAYS < 90
NOISE = RNG.normal(size=PATIENT_COUNT)
IDS = np.arange(PATIENT_COUNT)


def make_cohort(covariate=NOISE, seed=0):
    visits = pd.DataFrame({"id": IDS.repeat(2), "hour": [0, 1] * PATIENT_COUNT})
    visits["hr"] = np.random.default_rng(seed).normal(80, 9, len(visits))
    static = pd.DataFrame({"id": IDS, "covariate": covariate, "age": 50 + IDS % 40})
    return Cohort.from_wide(visits, subject="id", time="hour", static=static)


SURVIVAL = pd.DataFrame(
    {"event": DAYS < 300, "duration": DAYS.clip(max=300)}, pd.Index(IDS, name="id")
)
LEAKS = {
    "serial date": (np.where(DAYS < 500, 45_292 + DAYS, np.nan), DIED),
    "date with a sentinel": (np.where(DIED, 45_292 + DAYS, 0), DIED),
    "present for cases": (np.where(DIED, NOISE, np.nan), DIED),
    "missing for cases": (np.where(DIED, np.nan, NOISE), DIED),
    "copy with errors": (DIED ^ (IDS < 5), DIED),
    "middle code": (np.where(DIED, 20, np.array([1, 6, 50, 63])[IDS % 4]), DIED),
    "several words": (np.where(DIED, np.array(["a", "z"])[IDS % 2], "home"), DIED),
    "distinct words": (np.where(DIED, [f"cause {i}" for i in IDS], None), DIED),
    "one of three classes": (np.where(DIED, NOISE, np.nan), np.where(DIED, 2, IDS % 2)),
    "sentinel within the range": (np.where(DIED, 100 * NOISE, 0), DIED),
    "present for most cases": (np.where(DIED & (IDS % 15 > 0), 45_292 + DAYS, np.nan), DIED),
    "word of a note": (
        [
            f"patient {i} {'expired' if DIED[i] else 'left'} after a stay of some days on a ward"
            for i in IDS
        ],
        DIED,
    ),
    "number as words": ([f"level {i % 25}" for i in IDS], IDS % 25),
    "missing labels": (DIED, np.where(IDS % 3, DIED, np.nan)),
    "monotone in a number": (np.log1p(DAYS), DAYS + NOISE),
    "end of follow-up": (45_292 + DAYS, SURVIVAL.assign(event=IDS % 2 == 0, duration=DAYS)),
    "event flag": (SURVIVAL["event"].to_numpy(), SURVIVAL),
}


@pytest.mark.parametrize(("covariate", "y"), LEAKS.values(), ids=LEAKS)
def test_separating_covariate_is_rejected_until_declared(covariate, y):
    X = make_cohort(covariate)
    with pytest.raises(ValueError, match=r"covariate 'covariate' alone.*allow_separation"):
        SummaryFeatures().fit(X, y)
    declared = pickle.loads(pickle.dumps(X.allow_separation("Covariate")))
    assert SummaryFeatures().fit_transform(declared, y).shape[1] > 12  # without it, 12 columns


@pytest.mark.parametrize(
    "model", [CAATClassifier(), make_probe(make_fast_embedder()), make_linear()]
)
def test_every_model_of_raw_records_rejects_a_separating_covariate(model):
    X = make_cohort(LEAKS["serial date"][0]).every(1)
    with pytest.raises(ValueError, match="'covariate' alone"):
        model.fit(X, DIED.repeat(2))


@pytest.mark.parametrize(
    ("covariate", "y"),
    [
        (DIED * 2.5 + NOISE, DIED),  # an AUROC of 0.96
        ([f"zip {i}" for i in IDS], DIED),
        ([f"zip {i // 3}" for i in IDS], IDS < 3),
        (NOISE, NOISE.max() == NOISE),
        (DAYS + 60 * NOISE, DAYS),
    ],
)
def test_strong_covariate_and_random_separation_are_accepted(covariate, y):
    assert len(SummaryFeatures().fit_transform(make_cohort(covariate), y)) == PATIENT_COUNT


def test_only_static_covariates_can_be_declared():
    with pytest.raises(ValueError, match=r"'hr' is not a static covariate.*'age'"):
        make_cohort().allow_separation("hr")


MODELS = {
    "predictor": lambda: CAATClassifier(make_fast_embedder(max_epochs=0), max_epochs=0),
    "pipeline": make_linear,
    "frozen embedder": lambda: make_probe(
        FrozenEstimator(make_fast_embedder(max_epochs=0).fit(make_cohort()))
    ),
    "union": lambda: make_pipeline(make_union(SummaryFeatures()), LogisticRegression()),
    "search": lambda: GridSearchCV(make_linear(), {}, cv=2),
    "calibrated": lambda: CalibratedClassifierCV(make_linear(), cv=2),
}


@pytest.mark.filterwarnings("ignore:Out of fold")
@pytest.mark.parametrize("make_model", MODELS.values(), ids=MODELS)
def test_training_patients_are_recognized_in_the_same_records(make_model):
    X = make_cohort()
    model = pickle.loads(pickle.dumps(make_model().fit(X.first(1)[:200], DIED[:200])))
    for overlapping in X[190:], make_cohort()[190:].every(1), pickle.loads(pickle.dumps(X[190:])):
        with pytest.raises(ValueError, match=r"fitted on \d+ of the patients.*allow_shared"):
            check_held_out(model, overlapping)
    for held_out in X[200:], X.allow_shared_patients(), make_cohort(seed=1):
        check_held_out(model, held_out)


@pytest.mark.filterwarnings("ignore:Out of fold")
def test_patients_without_a_training_label_are_held_out():
    X = make_cohort()
    model = MODELS["predictor"]().fit(X, np.where(IDS < 200, DIED, np.nan), IDS >= 50)
    check_held_out(model, X[(IDS < 50) | (IDS >= 200)])
    with pytest.raises(ValueError, match="fitted on 150 of"):
        check_held_out(model, X)


def test_split_that_divides_patients_is_rejected_after_a_value_is_corrected():
    model = SummaryFeatures().fit(make_cohort().every(1)[::2], DIED)
    with pytest.raises(ValueError, match="both sides"):
        model.transform(make_cohort(seed=1).every(1)[1::2])


def test_head_on_a_frozen_embedder_rejects_records_past_its_window():
    X = make_cohort()
    model = MODELS["frozen embedder"]().fit(X.first(0.5), DIED)
    with pytest.raises(ValueError, match=r"first\(0\.5\)"):
        model.predict_proba(X)
    assert len(model.predict_proba(X.until(0))) == PATIENT_COUNT


def test_truncation_before_end_of_window_warns():
    model = make_linear().fit(make_cohort().first(1), DIED)
    for shorter in make_cohort().first(0.5), make_cohort().at([0], 0):
        with pytest.warns(UserWarning, match="end before the model's window"):
            model.predict_proba(shorter)
