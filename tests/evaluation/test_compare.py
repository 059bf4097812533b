"""`compare` matches scikit-learn, shares pre-training, and never trains on a test patient."""

import importlib

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from sklearn_caat import CAATEmbedder, Cohort, SequenceAggregator, StepVectorizer, SummaryFeatures
from sklearn_caat.baselines import BEHRTClassifier
from sklearn_caat.datasets import make_cohort
from sklearn_caat.evaluation import compare, make_boosting, make_probe, summarize
from tests.support.paths import ROOT

METRICS = ["auroc", "average_precision", "balanced_accuracy", "macro_f1", "brier"]


@pytest.fixture(scope="module")
def stays():
    """180 stays of 90 patients, whose label follows the level of the first feature."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(180, 4, 2))
    y = (values[..., 0].mean(axis=1) + rng.normal(0, 0.2, 180) > 0.2).astype(int)
    return Cohort.from_arrays({"a": values}, groups=np.arange(180) // 2), y


def make_summary_model(head=None):
    return make_pipeline(SummaryFeatures(), head or LogisticRegression())


def make_untrained_model(head):
    return make_pipeline(CAATEmbedder(max_epochs=0, width=8), SequenceAggregator(), head)


class SpyClassifier(ClassifierMixin, BaseEstimator):
    """Logs its training patients, its test patients and its seed at each call of predict."""

    log = None

    def __init__(self, option=0, random_state=None):
        self.option = option
        self.random_state = random_state

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        self.patients_ = set(X.groups)
        return self

    def predict(self, X):
        self.log.append((self.patients_, set(X.groups), self.random_state))
        return np.full(len(X), self.classes_[0])


@pytest.fixture
def spy_log(monkeypatch):
    monkeypatch.setattr(SpyClassifier, "log", [])
    return SpyClassifier.log


@pytest.fixture
def pretrainings(monkeypatch):
    """The patients of each pre-training."""
    calls = []
    fit = CAATEmbedder._fit_and_preprocess

    def record_fit(self, X, y=None):
        calls.append(set(X.groups))
        return fit(self, X, y)

    monkeypatch.setattr(CAATEmbedder, "_fit_and_preprocess", record_fit)
    return calls


def make_spy_pipeline():
    return make_pipeline(CAATEmbedder(max_epochs=0, width=8), SpyClassifier())


def test_default_systems_are_scored_and_share_pretraining(pretrainings):
    simulated = make_cohort(40, random_state=0)
    table = compare(simulated.data, simulated.outcomes["died"], cv=2)
    assert len(table) == 5
    assert np.isfinite(table[[*METRICS, "seconds", "auroc_se"]]).all(axis=None)
    assert table["auroc_p"].isna().tolist() == [False, False, False, False, True]
    assert len(pretrainings) == 4  # the trained and the untrained network, in each of two folds


@pytest.mark.parametrize("class_count", [2, 3])
def test_scores_equal_cross_validate(stays, class_count):
    X, y = stays
    y = np.array(["lived", "died", "moved"])[(y + np.arange(180) % 2 * y) % class_count]
    folds = X.folds(y, 3)
    scoring = {"auroc": "roc_auc_ovr", "balanced_accuracy": "balanced_accuracy"}
    scoring |= {"macro_f1": "f1_macro"}
    expected = cross_validate(make_summary_model(), X, y, cv=folds, scoring=scoring)
    table, scores = compare(X, y, {"model": make_summary_model()}, cv=folds, return_scores=True)
    for name in scoring:
        np.testing.assert_allclose(scores[name], expected[f"test_{name}"])
        assert table.loc["model", f"{name}_se"] == pytest.approx(
            stats.sem(expected[f"test_{name}"])
        )


def test_constant_predictor_has_the_brier_score_and_precision_of_the_prevalence(stays):
    X, y = stays
    systems = {
        "prior": make_summary_model(DummyClassifier()),
        "margin": make_summary_model(RidgeClassifier()),
    }
    table = compare(X, y, systems)
    assert table.loc["prior", "brier"] == pytest.approx(y.var(), abs=0.005)
    assert table.loc["prior", "average_precision"] == pytest.approx(y.mean(), abs=0.005)
    assert table.loc["margin", "auroc"] > 0.9
    assert np.isnan(table.loc["margin", "brier"])


def test_shuffled_labels_give_an_auroc_of_one_half(stays):
    X, y = stays
    systems = {
        "forest": make_untrained_model(RandomForestClassifier(20)),
        "summary": make_summary_model(),
    }
    assert (compare(X, y, systems)["auroc"] > 0.8).all()
    shuffled = pd.DataFrame({i: np.random.default_rng(i).permutation(y) for i in range(5)})
    table = compare(X, shuffled, systems)
    np.testing.assert_allclose(table["auroc"].groupby("system").mean(), 0.5, atol=0.06)


@pytest.mark.parametrize("test_size", [None, 0.3])
def test_no_test_patient_trains_or_pretrains(stays, spy_log, pretrainings, test_size):
    X, y = stays
    # Patients 0 to 9 have no label; 10 to 29 have one stay with a label and one without.
    y = np.where((np.arange(180) < 20) | ((np.arange(180) < 60) & (np.arange(180) % 2)), np.nan, y)
    compare(X, y, {"spy": make_spy_pipeline()}, test_size=test_size)
    assert len(spy_log) == len(pretrainings) == 3
    for (train, test, _), pretrain in zip(spy_log, pretrainings, strict=True):
        assert not train & test
        assert train | test == set(range(10, 90))
        assert pretrain == train | set(range(10))


@pytest.mark.parametrize(("size", "expected"), [(0.5, 50), (0, 10)])
def test_disjoint_pretraining_happens_once(stays, spy_log, pretrainings, size, expected):
    X, y = stays
    y = pd.DataFrame({"one": y, "other": 1 - y}).iloc[20:].reindex(range(180))
    systems = {"spy": make_spy_pipeline(), "linear": make_untrained_model(LogisticRegression())}
    table = compare(X, y, systems, cv=4, test_size=0.3, pretrain_size=size, n_runs=2)
    [pretrain] = pretrainings
    assert len(pretrain) == expected
    assert table.index.tolist() == [(task, name) for task in y for name in systems]
    assert len(spy_log) == 2 * 4 * 2
    assert len({frozenset(test) for _, test, _ in spy_log}) == 4
    assert len({seed for _, _, seed in spy_log}) == 4 * 2
    for train, test, _ in spy_log:
        assert not pretrain & (train | test)
        assert abs(len(test) - 0.3 * (90 - expected)) <= 1


def test_repeated_splits_are_stratified():
    X = Cohort.from_arrays({"a": np.ones((200, 1, 1))})
    y = np.arange(200) < 20
    systems = {"prior": make_summary_model(DummyClassifier())}
    _, scores = compare(X, y, systems, cv=10, test_size=0.3, return_scores=True)
    np.testing.assert_allclose(scores["average_precision"], 0.1)


def test_tuning_is_grouped_and_inside_the_training_set(stays, spy_log, pretrainings):
    compare(
        *stays,
        {"spy": make_spy_pipeline()},
        cv=1,
        test_size=0.3,
        param_grids={"spy": {"spyclassifier__option": [0, 1]}},
    )
    *inner, (train, _, _) = spy_log
    assert (len(inner), len(pretrainings)) == (2 * 5, 1)
    assert all(
        fitted | held_out == train and not fitted & held_out for fitted, held_out, _ in inner
    )


def test_tuning_selects_the_better_parameter_of_an_unsupervised_step(stays):
    model = make_pipeline(StepVectorizer(), SequenceAggregator(), LogisticRegression())
    grid = {"sequenceaggregator__pooling": [("std",), ("mean",)]}
    _, scores = compare(*stays, {"model": model}, param_grids={"model": grid}, return_scores=True)
    assert scores["params"].tolist() == [{"sequenceaggregator__pooling": ("mean",)}] * 3
    assert scores["auroc"].min() > 0.9


def test_supervised_transformers_get_their_labels(stays):
    sizes = []

    class Supervised(TransformerMixin, BaseEstimator):
        def fit(self, X, y):
            sizes.append((len(X), len(y)))
            return self

        def transform(self, X):
            return X

    class SupervisedSummary(SummaryFeatures):
        def fit(self, X, y):
            sizes.append((len(X), len(y)))
            return super().fit(X, y)

    systems = {
        "a": make_pipeline(SummaryFeatures(), Supervised(), LogisticRegression()),
        "b": make_pipeline(SummaryFeatures(), Supervised(), RidgeClassifier()),
        "c": make_pipeline(SupervisedSummary(), LogisticRegression()),
    }
    _, scores = compare(*stays, systems, pretrain_size=0.5, return_scores=True)
    assert sorted(sizes) == sorted((size, size) for size in scores["n_train"])


def test_behrt_pretrains_once(stays, monkeypatch):
    pretraining_sizes = []
    pretrain = BEHRTClassifier._run_pretraining

    def record_pretraining(self, X, *arguments):
        pretraining_sizes.append(len(X))
        return pretrain(self, X, *arguments)

    monkeypatch.setattr(BEHRTClassifier, "_run_pretraining", record_pretraining)
    behrt = BEHRTClassifier(width=8, n_layers=1, pretrain_epochs=1, max_epochs=1)
    systems = {"bare": behrt, "piped": make_pipeline(behrt)}
    table = compare(*stays, systems, cv=2, pretrain_size=0.4)
    assert pretraining_sizes == [72]
    assert table["auroc"].nunique() == 1
    assert behrt.pretrained is None


def test_frozen_nested_and_unpicklable_steps_are_pretrained_at_most_once(stays, pretrainings):
    X, y = stays
    frozen = FrozenEstimator(CAATEmbedder(max_epochs=0, width=8).fit(X[:20]))
    unpicklable = CAATEmbedder(max_epochs=0, width=8, text_encoder=FunctionTransformer(lambda x: x))
    systems = {
        "frozen": make_probe(frozen),
        "nested": make_pipeline(
            make_untrained_model(StandardScaler())[:-1], "passthrough", RidgeClassifier()
        ),
        "lambda": make_probe(unpicklable),
    }
    assert (compare(X, y, systems, pretrain_size=0.4)["auroc"] > 0.7).all()
    assert [len(patients) for patients in pretrainings] == [10, 36, 36]


def test_arrays_reach_ordinary_estimators():
    X = np.random.default_rng(0).normal(size=(60, 3))
    assert compare(X, X[:, 0] > 0, {"model": LogisticRegression()}).loc["model", "auroc"] > 0.95


def test_paired_test_equals_the_formula():
    rng = np.random.default_rng(0)
    values = rng.normal(0.8, 0.02, (2, 5, 3))  # systems, splits, runs
    index = pd.MultiIndex.from_product([["a", "b"], range(5), range(3)])
    scores = pd.DataFrame(
        {"auroc": values.ravel(), "n_train": 70, "n_test": 30, "seconds": 1}, index
    )
    scores = scores.rename_axis(["system", "split", "run"]).reset_index()
    table = summarize(scores.sample(frac=1, random_state=0), reference="b")
    differences = (values[0] - values[1]).mean(axis=1)
    t = differences.mean() / np.sqrt((1 / 5 + 30 / 70) * differences.var(ddof=1))
    assert table.loc["a", "auroc_p"] == pytest.approx(2 * stats.t.sf(abs(t), 4))
    assert table.loc["a", "auroc_se"] == pytest.approx(stats.sem(values[0].mean(axis=1)))


def test_seed_determines_scores_and_progress_is_opt_in(stays, capsys):
    systems = {"model": make_untrained_model(RandomForestClassifier(5))}
    first, repeated, other = (
        compare(*stays, systems, random_state=seed)[METRICS] for seed in (1, 1, 2)
    )
    assert first.equals(repeated)
    assert not first.equals(other)
    assert capsys.readouterr().err == ""
    compare(*stays, systems, verbose=True)
    assert "6/6" in capsys.readouterr().err


def test_dask_backend_matches_serial_results(stays):
    distributed = pytest.importorskip("distributed")
    X, y = stays
    model = make_untrained_model(RandomForestClassifier(5, random_state=0))
    model.set_params(caatembedder__random_state=0)
    embed = model[:-1].fit(X).transform

    def compute_results(n_jobs):
        table = compare(X, y, {"model": model, "summary": make_summary_model()}, n_jobs=n_jobs)
        grid = {"randomforestclassifier__max_depth": [1, 3]}
        search = GridSearchCV(model, grid, cv=X.folds(y, 2), n_jobs=n_jobs).fit(X, y)
        shards = joblib.Parallel(n_jobs)(joblib.delayed(embed)(X[i : i + 60]) for i in (0, 60, 120))
        return table[METRICS], search.cv_results_["mean_test_score"], np.vstack(shards)

    expected = compute_results(None)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        results = compute_results(-1)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    for result, serial in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, serial, atol=1e-4)
    np.testing.assert_allclose(results[2], embed(X), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": np.linspace(0, 1, 180)}, "continuous"),
        ({"y": np.arange(180) % 70}, "Merge rare classes"),
        ({"y": np.arange(180) == 0}, "smallest has 1 sample"),
        ({"y": np.zeros(180)}, "fewer than two classes"),
        ({"y": [0, 1]}, "2 labels"),
        ({"cv": 1}, "cv must be"),
        ({"cv": 100}, "cannot make 100 folds"),
        ({"cv": "five"}, "list of"),
        ({"cv": [(np.arange(0, 180, 2), np.arange(1, 180, 2))]}, "both sides"),
        ({"test_size": 30}, "test_size must be"),
        ({"pretrain_size": 0}, "no patient for pre-training"),
        ({"reference": "nobody"}, "not a system"),
        ({"param_grids": {"nobody": {}}}, "param_grids names"),
        ({"estimators": [make_summary_model()]}, "must be a dict"),
        ({"estimators": {"model": SummaryFeatures()}}, "must be a classifier"),
    ],
)
def test_compare_rejects_invalid_arguments(stays, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(
            **{"X": stays[0], "y": stays[1], "estimators": {"model": make_summary_model()}}
            | options
        )


def test_compare_rejects_labels_in_another_order():
    simulated = make_cohort(20, random_state=0)
    with pytest.raises(ValueError, match=r"X\.align"):
        compare(simulated.data, simulated.outcomes["died"][::-1])


def test_paper_benchmark_writes_every_row_for_the_mimic_demo(data_home, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    options = ["--splits=2", "--max-epochs=1", "--jobs=1", f"--output={tmp_path / 'out.md'}"]
    importlib.import_module("paper").main([f"--mimic3={data_home / 'mimic3_demo'}", *options])
    text = (tmp_path / "out.md").read_text(encoding="utf-8")
    assert text.count(" on ") >= 2 * 16
    for row in ("OvO", "BEHRT", "No cross-attention", "Reconstruction", "Only continuous"):
        assert text.count(f"| {row} |") == 2
    assert " of 8 |" in text
    assert "below the paper's 50" in text


def test_make_linear_matches_the_logistic_baseline_on_real_text(data_home, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    breadth = importlib.import_module("breadth")
    X, labels, splits = breadth.load_source("chats", quick=True)
    records = [
        breadth.evaluate_split("chats", X, labels, split, 0, breadth.make_package_baselines)[0]
        for split in splits
    ]
    auroc = pd.DataFrame(records).mean(numeric_only=True)
    assert auroc["Logistic baseline"] > 0.66
    assert auroc["`make_linear`"] > auroc["Logistic baseline"] - 0.01


def test_boosting_accepts_a_variable_that_only_unlabelled_patients_have():
    row = np.arange(240)
    visits = pd.DataFrame({"id": row // 2, "t": row % 2, "hr": row % 4 + row / 1000})
    X = Cohort.from_wide(visits.assign(rare=visits["hr"].where(row >= 200)), subject="id", time="t")
    y = np.where(np.arange(120) < 100, np.arange(120) % 2, np.nan)
    assert compare(X, y, {"boosting": make_boosting()})["auroc"].item() > 0.9
