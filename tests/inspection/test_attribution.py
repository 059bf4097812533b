"""`attribute`: the effect of occluding a variable on a prediction."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.cluster import KMeans
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from sklearn_caat import (
    CAATEmbedder,
    Cohort,
    SequenceAggregator,
)
from sklearn_caat.evaluation import make_probe
from sklearn_caat.inspection import (
    attribute,
)
from tests.support.inspection import (
    ROLES,
    make_hourly_cohort,
    make_summary_pipeline,
    make_untrained_embedder,
)


class LabelOnlyClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.inner_ = LogisticRegression().fit(X, y)
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        return self.inner_.predict(X)


def test_simulated_causes_separate_the_classes_most(simulated, model):
    """The model also uses noise such as the notes, but that shifts both classes equally."""
    X = simulated.data
    y = simulated.outcomes["died"][500:]
    absolute = attribute(model, X[500:])
    relative = attribute(model, X[500:], background=X[:100])
    separation = absolute[y == 1].mean() - absolute[y == 0].mean()
    assert set(separation.nlargest(2).index) == {"ventilation", "heart_rate"}
    assert relative.abs().mean().idxmax() in ("ventilation", "heart_rate")
    np.testing.assert_allclose(relative, absolute - attribute(model, X[:100]).mean(), atol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "head",
    [LogisticRegression(), SVC(kernel="linear"), LabelOnlyClassifier(), Ridge()],
    ids=lambda head: type(head).__name__,
)
def test_attribute_finds_the_true_cause_with_any_head(planted, head):
    X, level = planted
    y = level if isinstance(head, Ridge) else np.where(level > 0, "yes", "no")
    search = GridSearchCV(make_summary_pipeline(head), {}, cv=2).fit(X, y)
    for by, cause in ("variable", "cause"), ("modality", "two"), ("time", 6):
        effects = attribute(search, X, by)
        assert effects.index.equals(X.index)
        assert effects.abs().mean().idxmax() == cause
        assert np.corrcoef(effects[cause], level)[0, 1] > 0.4


def test_occlusion_equals_deleting_rows(simulated, model):
    static = simulated.static[:8]
    events = simulated.events[simulated.events["subject"].isin(static.index)]
    X = make_hourly_cohort(events, static)
    effects = attribute(model, X)
    original = model.predict_proba(X)[:, 1]
    for name in ("heart_rate", "ventilation", "note"):
        occluded = make_hourly_cohort(events[events["variable"] != name], static)
        np.testing.assert_allclose(
            effects[name], original - model.predict_proba(occluded)[:, 1], atol=1e-4
        )
    occluded = make_hourly_cohort(events, static[["sex"]])
    np.testing.assert_allclose(
        effects["age"], original - model.predict_proba(occluded)[:, 1], atol=1e-4
    )
    together = attribute(model, X, {"words": ["note"], "covariates": ["age", "sex"]})
    by_modality = attribute(model, X, "modality")
    np.testing.assert_allclose(together, by_modality[["text", "static"]], atol=1e-4)


@pytest.mark.parametrize("use_prefixes", [False, True])
def test_occluding_the_first_event_keeps_the_steps(use_prefixes):
    hours = [0, 3, 5, 7, 9]
    events = pd.DataFrame({"subject": 1, "hour": hours, "variable": list("abbbb"), "value": hours})
    X = (
        make_hourly_cohort(events).at([1, 1], [9, 10])
        if use_prefixes
        else make_hourly_cohort(events)
    )
    embedder = make_untrained_embedder(step=4).fit(X)
    step_counts = []

    class StepCountRecorder(BaseEstimator):
        def fit(self, X, y):
            self.fitted_ = True
            return self

        def predict(self, X):
            step_counts.append(X.lengths.tolist())
            return np.zeros(len(X))

    attribute(make_pipeline(FrozenEstimator(embedder), StepCountRecorder()).fit(X, None), X)
    # Counted from hour 3, the steps would be two: hours 3 and 5, and hours 7 and 9.
    assert step_counts[:2] == [[3] * len(X)] * 2


def test_unread_variables_have_no_effect(simulated):
    X = simulated.data[:40]
    y = simulated.outcomes["died"][:40]
    model = make_probe(make_untrained_embedder(modalities=["numeric"])).fit(X, y)
    events = simulated.events[simulated.events["subject"] == "P0001"]
    early = events.head(1).assign(hour=-1.3, variable="unheard of")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        effects = attribute(model, make_hourly_cohort(pd.concat([early, events])), "modality")
        single = attribute(model, make_hourly_cohort(pd.concat([early, events])))
    assert len(caught) == 2  # one for each call
    assert (effects[["categorical", "text"]] == 0).all(axis=None)
    assert effects["numeric"].item() != 0
    assert single["unheard of"].item() == 0


def test_attribute_accepts_arrays_wide_modalities_and_empty_records():
    rng = np.random.default_rng(0)
    narrow = rng.normal(size=(40, 3, 2))
    wide = rng.normal(size=(40, 3, 300))
    X = Cohort.from_arrays({"a": narrow, "omics": wide}, lengths=[0] + [3] * 39)
    model = make_probe(make_untrained_embedder(step=2)).fit(X, narrow[:, 0, 0] > 0)
    effects = attribute(model, X)
    assert effects.columns[-1] == "omics"
    assert effects.shape == (40, 3)
    assert (effects.iloc[0] == 0).all()
    assert (effects.iloc[1:] != 0).all(axis=None)
    assert (attribute(model, X, "time", n_periods=3).iloc[1:] != 0).all(axis=None)
    head = make_pipeline(SequenceAggregator(), SimpleImputer(), Ridge()).fit(
        narrow, narrow[:, 2, 1]
    )
    assert attribute(head, narrow).abs().mean().argmax() == 1


def test_thousands_of_codes_cost_a_bounded_number_of_predictions():
    rng = np.random.default_rng(0)
    events = pd.DataFrame({"subject": np.arange(6000) // 60, "hour": np.arange(6000) % 60})
    events["variable"] = np.strings.mod("C%d", rng.integers(3000, size=6000))
    events.loc[::120, "variable"] = "cause"
    X = Cohort.from_long(events, **ROLES | {"value": None})
    model = make_summary_pipeline(LogisticRegression()).fit(X, np.arange(100) % 2 == 0)
    effects = attribute(model, X, max_variables=5)
    assert effects.shape == (100, 6)
    assert effects.columns[-1] == "(other variables)"
    assert effects.mean().idxmax() == "cause"


def test_screening_selects_a_rare_drug_among_more_frequent_codes():
    rng = np.random.default_rng(0)
    patient_count = 400
    events = pd.DataFrame(
        {"subject": np.arange(patient_count * 40) // 40, "hour": np.arange(patient_count * 40) % 4}
    )
    events["variable"] = np.strings.mod("C%d", rng.integers(150, size=patient_count * 40))
    y = np.arange(patient_count) % 10 == 0
    events.loc[np.flatnonzero(y) * 40, "variable"] = "drug"
    X = Cohort.from_long(events, **ROLES | {"value": None})
    assert X.describe()["coverage"].idxmin() == "drug"
    model = make_probe(CAATEmbedder(max_epochs=5, random_state=0)).fit(X, y)
    assert attribute(model, X, max_variables=10)[y].mean().idxmax() == "drug"


def test_screening_selects_the_predictive_feature_of_an_array():
    values = np.random.default_rng(0).normal(size=(100, 3, 12))
    X = Cohort.from_arrays({"lab": values})
    model = make_summary_pipeline(Ridge()).fit(X, values[:, -1, 11])
    assert attribute(model, X, max_variables=3).abs().mean().idxmax() == "lab_11"


def test_background_occludes_the_same_variables():
    """The background has ``rare``, though not among its most frequent variables."""
    rows = [(i, 0, "common", i) for i in range(20)] + [(i, 1, "rare", i) for i in range(15, 20)]
    background = make_hourly_cohort(pd.DataFrame(rows, columns=list(ROLES.values())))
    model = make_summary_pipeline(Ridge()).fit(background, np.arange(20) ** 2)
    X = make_hourly_cohort(pd.DataFrame([(1, 1, "rare", 19.0)], columns=list(ROLES.values())))
    background_mean = attribute(model, background)["rare"].iloc[15:].mean()
    assert abs(background_mean) > 1
    effect = attribute(model, X, background=background, max_variables=1)["rare"]
    np.testing.assert_allclose(effect, attribute(model, X)["rare"] - background_mean, rtol=1e-5)


class LabelPredictor(BaseEstimator):
    """Predicts labels without being a classifier."""

    def __init__(self, names=(0, 1, 2)):
        self.names = names

    def fit(self, X, y=None):
        self.inner_ = KMeans(3, random_state=0).fit(X)
        return self

    def predict(self, X):
        return np.array(self.names)[self.inner_.predict(X)]


@pytest.mark.parametrize(
    "head",
    [
        KMeans(3, random_state=0),
        LabelPredictor((7, 30, 500)),
        LabelPredictor(("a", "b", "c")),
        SVC(kernel="linear", decision_function_shape="ovo"),
    ],
    ids=str,
)
def test_labels_are_compared_and_never_subtracted(simulated, head):
    static = simulated.static[:60]
    events = simulated.events[simulated.events["subject"].isin(static.index)]
    X = make_hourly_cohort(events, static)
    without_age = make_hourly_cohort(events, static[["sex"]])
    model = make_summary_pipeline(head).fit(
        X.allow_separation("age"), np.digitize(static["age"], [50, 70])
    )
    is_changed = model.predict(X) != model.predict(without_age)
    assert 0 < is_changed.sum() < len(X)
    np.testing.assert_array_equal(attribute(model, X)["age"], is_changed)
    with pytest.raises(ValueError, match="leave out background="):
        attribute(model, X, background=X)


def test_mixture_is_explained_for_the_predicted_component(planted):
    X, _ = planted
    model = make_summary_pipeline(GaussianMixture(2, reg_covar=1, random_state=0)).fit(X)
    effects = attribute(model, X, {"all": ["noise", "cause", "more noise"]})["all"]
    components = model.predict(X)
    empty = model.predict_proba(X.until(-1))
    expected = (model.predict_proba(X) - empty)[np.arange(len(X)), components]
    np.testing.assert_allclose(effects, expected, atol=1e-5)


def test_attribute_rejects_a_multioutput_model(planted):
    X, level = planted
    model = make_summary_pipeline(Ridge()).fit(X, np.column_stack([level, -level]))
    with pytest.raises(ValueError, match="one outcome at a time"):
        attribute(model, X)


def test_multiclass_effects_sum_to_zero_and_default_to_the_predicted_class(planted):
    X, level = planted
    model = make_summary_pipeline(LogisticRegression(max_iter=500)).fit(
        X, np.digitize(level, [-0.5, 0.5])
    )
    by_class = np.stack([attribute(model, X, target=label)["cause"] for label in range(3)], axis=1)
    np.testing.assert_allclose(by_class.sum(axis=1), 0, atol=1e-5)
    np.testing.assert_allclose(
        attribute(model, X)["cause"], by_class[np.arange(200), model.predict(X)]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "visit"}, "by must be"),
        ({"by": {"a": ["pulse"]}}, "'pulse'"),
        ({"by": {"a": ["age"], "b": ["age"]}}, "two groups"),
        ({"target": "died"}, "not a class"),
        ({"n_periods": 0}, "at least 1"),
    ],
)
def test_attribute_rejects_invalid_arguments(simulated, model, options, message):
    with pytest.raises(ValueError, match=message):
        attribute(model, simulated.data[:2], **options)
