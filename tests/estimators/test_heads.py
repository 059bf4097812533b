"""The supervised skorch estimators, mostly tested through the LSTM heads."""

import pickle
import pickletools
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import skorch
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from sklearn_caat import (
    CAATEmbedder,
    Cohort,
    LSTMClassifier,
    LSTMRegressor,
    StepVectorizer,
    TARNNClassifier,
)
from sklearn_caat._networks import LSTMNetwork, SequenceDataset
from sklearn_caat.baselines import BEHRTClassifier, LSTMAutoencoder, OvOClassifier
from sklearn_caat.datasets import make_cohort
from sklearn_caat.estimators._skorch import SupervisedLoss
from tests.support.paths import STORED

CLASSIFIERS = [
    LSTMClassifier((32,), max_epochs=12),
    TARNNClassifier(max_epochs=20),
    OvOClassifier(16, max_epochs=10),
    BEHRTClassifier(width=32, pretrain_epochs=2, max_epochs=10, dropout=0, learning_rate=2e-3),
]


@pytest.fixture(scope="module")
def simulated():
    return make_cohort(700, random_state=0)


@pytest.fixture(scope="module", params=CLASSIFIERS, ids=lambda model: type(model).__name__)
def fitted(request, simulated):
    model = clone(request.param).set_params(random_state=0)
    return model.fit(simulated.data[:500], simulated.outcomes["died"][:500])


@pytest.fixture
def sequences():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 3
    return [rng.normal(3 * i, 0.3, (rng.integers(1, 7), 2)) for i in labels], labels


def test_classifier_learns_the_label(fitted, simulated):
    risk = fitted.predict_proba(simulated.data[500:])[:, 1]
    assert roc_auc_score(simulated.outcomes["died"][500:], risk) > 0.85


def test_prediction_is_independent_of_batch_and_order(fitted, simulated):
    X = simulated.data[:6]
    X = X.until(pd.Series([-1, 0, 3, 20, 200, 200], index=X.subjects))
    batch_risks = fitted.predict_proba(X)
    assert np.isfinite(batch_risks).all()
    assert_allclose(
        batch_risks, np.vstack([fitted.predict_proba(X[i]) for i in range(6)]), atol=1e-5
    )
    assert_allclose(batch_risks[::-1], fitted.predict_proba(X[::-1]), atol=1e-5)


def test_pickle_holds_no_torch_object_id_or_note(fitted, simulated):
    stored = pickle.dumps(fitted)
    strings = [
        argument for _, argument, _ in pickletools.genops(stored) if isinstance(argument, str)
    ]
    assert not [
        string
        for string in strings
        if string.startswith(("torch", "skorch", "P0")) or "appetite" in string
    ]
    loaded = pickle.loads(stored)
    X = simulated.data[:9]
    assert isinstance(loaded.net_, skorch.NeuralNet)
    assert_array_equal(loaded.predict_proba(X), fitted.predict_proba(X))


def test_pickled_models_predict_identically_in_new_process(simulated, tmp_path):
    X = simulated.data[:20]
    y = simulated.outcomes["died"][:20].map({0: "no", 1: "yes"})
    models = [clone(model).set_params(max_epochs=1) for model in CLASSIFIERS]
    models.append(make_pipeline(LSTMAutoencoder(4, max_epochs=1), LSTMClassifier(max_epochs=1)))
    joblib.dump((X, [model.fit(X, y) for model in models]), tmp_path / "in")
    script = (
        "import joblib; X, models = joblib.load('in', mmap_mode='r');"
        "joblib.dump([(m.classes_, m.predict_proba(X)) for m in models], 'out')"
    )
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", script], cwd=tmp_path, check=True
    )
    for model, (classes, risk) in zip(models, joblib.load(tmp_path / "out"), strict=True):
        assert classes.tolist() == ["no", "yes"]
        assert_array_equal(risk, model.predict_proba(X))


def test_regressor_learns_the_length_of_stay(simulated):
    X = simulated.data
    days = simulated.outcomes["length_of_stay"]
    model = LSTMRegressor((32,), max_epochs=15, random_state=0).fit(X[:500], days[:500])
    assert model.score(X[500:], days[500:]) > 0.6


@pytest.mark.parametrize("head_class", [LSTMClassifier, TARNNClassifier, OvOClassifier])
def test_head_handles_padding_missing_values_and_empty_sequences(head_class, sequences):
    X, y = sequences
    X = [np.column_stack([x, np.full(len(x), np.nan), np.ones(len(x))]) for x in X]
    X[0] = X[0][:0]
    X[1][0, 0] = np.nan
    model = head_class(max_epochs=2, random_state=0).fit(X, y)
    padded = np.stack([np.pad(x, [(0, 30 - len(x)), (0, 0)], constant_values=np.nan) for x in X])
    padded.flags.writeable = False
    assert np.isfinite(model.predict_proba(X)).all()
    assert_allclose(model.predict_proba(padded), model.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    "classes",
    [np.int32([7, 3, 5]), np.array([True, False, False]), np.array(["low", "mid", "high"])],
)
def test_predictions_keep_label_dtype(sequences, classes):
    X, class_indices = sequences
    model = LSTMClassifier(batch_size=8, max_epochs=15, dropout=0, random_state=0)
    assert_array_equal(
        model.fit(X, classes[class_indices]).predict(X), classes[class_indices], strict=True
    )


def test_fit_rejects_invalid_labels(simulated):
    X = simulated.data[:20]
    y = simulated.outcomes["died"][:20]
    for labels, message in [
        (y[::-1], "X.align"),
        (y[:5], "5 labels"),
        (y * 0, "one class"),
        (y.astype("Int64").where(y.index != y.index[0]), "1 label.* missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            LSTMClassifier().fit(X, labels)


def test_class_weights_shift_probabilities():
    X = np.zeros((100, 1, 1))
    y = np.arange(100) < 10
    model = LSTMClassifier((4,), learning_rate=0.03, max_epochs=15, validation_fraction=0)
    for weights, risk in [(None, 0.1), ("balanced", 0.5), ({False: 1, True: 81}, 0.9)]:
        model.set_params(class_weight=weights, batch_size=50, random_state=0).fit(X, y)
        assert model.predict_proba(X[:1])[0, 1] == pytest.approx(risk, abs=0.1)


@pytest.mark.parametrize("model", [LSTMClassifier(), BEHRTClassifier(pretrain_epochs=1)])
def test_fit_is_deterministic_and_preserves_global_generators(model, sequences):
    def fit_and_predict(seed):
        initial_states = torch.get_rng_state(), pickle.dumps(np.random.get_state())  # noqa: NPY002
        fitted = clone(model).set_params(max_epochs=2, random_state=seed).fit(*sequences)
        risk = pickle.loads(pickle.dumps(fitted)).predict_proba(sequences[0])
        assert torch.equal(initial_states[0], torch.get_rng_state())
        assert initial_states[1] == pickle.dumps(np.random.get_state())  # noqa: NPY002
        torch.rand(1)
        return risk

    assert_array_equal(fit_and_predict(0), fit_and_predict(0))
    assert not np.array_equal(fit_and_predict(0), fit_and_predict(None))


def test_early_stopping_keeps_the_best_epoch(sequences, monkeypatch):
    def fit_with_validation_losses(losses, **settings):
        scripted_losses = iter(losses)

        def return_scripted_loss(net, batch):
            return {"loss": torch.tensor(next(scripted_losses))}

        monkeypatch.setattr(skorch.NeuralNet, "validation_step", return_scripted_loss)
        return LSTMClassifier(random_state=0, **settings).fit(*sequences)

    stopped_model = fit_with_validation_losses([3.0, 1.0, 2.0, 4.0, 0.0], patience=2)
    two_epoch_model = fit_with_validation_losses([3.0, 1.0], max_epochs=2)
    assert stopped_model.history_.columns.tolist() == ["epoch", "train_loss", "validation_loss"]
    assert stopped_model.history_["epoch"].tolist() == [1, 2, 3, 4]
    assert stopped_model.history_["validation_loss"].tolist() == [3, 1, 2, 4]
    assert_array_equal(
        stopped_model.predict_proba(sequences[0]), two_epoch_model.predict_proba(sequences[0])
    )


def test_validation_holds_out_whole_patients(monkeypatch):
    values_by_training_mode = {True: set(), False: set()}
    forward = LSTMNetwork.forward

    def record_inputs(network, steps, lengths):
        values_by_training_mode[network.training] |= set(steps.flatten().tolist())
        return forward(network, steps, lengths)

    monkeypatch.setattr(LSTMNetwork, "forward", record_inputs)
    monkeypatch.setattr(LSTMClassifier, "_fit_offsets", lambda *_: 0)  # it reads all samples
    patient_ids = np.arange(120) % 40
    X = Cohort.from_arrays({"id": patient_ids[:, None, None]}, groups=patient_ids)
    LSTMClassifier(max_epochs=1).fit(X, patient_ids % 2)
    assert (len(values_by_training_mode[True]), len(values_by_training_mode[False])) == (34, 6)
    assert not values_by_training_mode[True] & values_by_training_mode[False]


def test_interrupted_fit_raises_and_restores_previous_model(sequences, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    model = LSTMClassifier(max_epochs=1).fit(*sequences)
    expected = model.predict_proba(sequences[0])
    with monkeypatch.context() as patch:
        patch.setattr(SupervisedLoss, "forward", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.fit(*sequences)
    assert_array_equal(model.predict_proba(sequences[0]), expected)


def test_gpu_model_loads_on_cpu(sequences):
    model = LSTMClassifier(max_epochs=1).fit(*sequences)
    expected = model.predict_proba(sequences[0])
    model.device = model.net_.device = "cuda:7"  # as after a fit on that GPU
    stored = pickle.dumps(model)
    assert b"torch" not in stored  # a tensor would require its device on loading
    loaded = pickle.loads(stored)
    assert loaded.net_.device == torch.device("cpu")
    assert_array_equal(loaded.predict_proba(sequences[0]), expected)


def test_format_1_losses_migrate_to_history_table():
    models = joblib.load(STORED / "format1" / "estimators.joblib")
    nets = [step for steps in models.values() for step in steps if hasattr(step, "net_")]
    assert len(nets) > 3
    for model in nets:
        assert model.history_["epoch"].tolist() == list(range(1, model.max_epochs + 1))
        assert (model.history_["train_loss"] > 0).all()
        assert "history_" not in vars(model)


def test_batches_cover_every_sample_once_with_little_padding():
    lengths = np.random.default_rng(0).geometric(0.05, 2000)
    lengths[0] = 50_000
    dataset = SequenceDataset.from_lengths(np.zeros((lengths.sum(), 1), "f4"), lengths)
    generator = torch.Generator()
    first_epoch = dataset.make_batches(32, generator)
    second_epoch = dataset.make_batches(32, generator)
    assert sorted(np.concatenate(first_epoch)) == list(range(2000))
    assert not np.array_equal(np.concatenate(first_epoch), np.concatenate(second_epoch))
    assert sum(lengths[batch].max() * len(batch) for batch in first_epoch) < 1.3 * lengths.sum()


def test_raw_records_score_as_vectorizer_pipeline(simulated):
    X = simulated.data[:24]
    y = simulated.outcomes["died"][:24]
    head = LSTMClassifier(max_epochs=1, random_state=0)
    cv_options = {"cv": StratifiedGroupKFold(3), "groups": X.groups, "scoring": "neg_log_loss"}
    models = head, make_pipeline(StepVectorizer(), head)
    scores = [cross_val_score(model, X, y, error_score="raise", **cv_options) for model in models]
    assert np.isfinite(scores).all()
    assert_array_equal(*scores)


def make_temperature_cohort(convert=lambda celsius: celsius, sample_count=40, **options):
    rng = np.random.default_rng(0)
    arrays = {
        "pulse": rng.normal(80, 9, (sample_count, 3, 1)),
        "temp": convert(rng.normal(37, 1, (sample_count, 3, 1))),
    }
    return Cohort.from_arrays(arrays, **options)


def convert_to_fahrenheit(celsius):
    return 1.8 * celsius + 32


@pytest.mark.parametrize(
    "estimator_class",
    [LSTMClassifier, LSTMRegressor, TARNNClassifier, OvOClassifier, LSTMAutoencoder],
)
def test_shifted_feature_is_rejected_only_for_many_patients(estimator_class):
    model = estimator_class(max_epochs=0).fit(make_temperature_cohort(), np.arange(40) % 2)
    apply_model = model.transform if estimator_class is LSTMAutoencoder else model.predict
    with pytest.raises(ValueError, match=r"values of 'temp_0' are outside"):
        apply_model(make_temperature_cohort(convert_to_fahrenheit)[::2])
    apply_model(make_temperature_cohort(convert_to_fahrenheit, 19))
    apply_model(make_temperature_cohort(convert_to_fahrenheit, groups=np.zeros(40, dtype=int)))
    apply_model(
        make_temperature_cohort(lambda celsius: celsius + 60 * (np.arange(40) == 0)[:, None, None])
    )


def test_subgroup_with_rare_flag_is_accepted():
    flag = (np.arange(1000) < 20).astype(float)[:, None, None]
    model = LSTMClassifier(max_epochs=0).fit(flag, np.arange(1000) % 2)
    assert len(model.predict(flag[:20])) == 20


def test_embeddings_of_new_or_empty_records_are_accepted(simulated):
    X = simulated.data
    y = simulated.outcomes["died"]
    model = make_pipeline(CAATEmbedder(max_epochs=1), LSTMClassifier(max_epochs=0))
    model.fit(X[:30], y[:30])
    for new_cohort in X[30:90], X[30:90].until(-1):
        assert len(model.predict(new_cohort)) == 60


@pytest.mark.parametrize(("fit_unit", "predict_unit"), [("h", None), (None, "h")])
def test_tarnn_rejects_mismatched_time_type(fit_unit, predict_unit):
    def make_timed_cohort(unit):
        return make_temperature_cohort(times=[[0, 1, 5]] * 40, time_unit=unit)

    model = TARNNClassifier(max_epochs=0).fit(make_timed_cohort(fit_unit), np.arange(40) % 2)
    model = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="time_unit="):
        model.predict(make_timed_cohort(predict_unit))
    assert len(model.predict(make_timed_cohort(fit_unit))) == 40
