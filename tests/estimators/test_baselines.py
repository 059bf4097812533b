"""The baselines match the definitions in their papers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone

from sklearn_caat import Cohort, TARNNClassifier
from sklearn_caat._networks import OvONetwork, SeededInitMode, TARNNNetwork
from sklearn_caat._networks._behrt import CLS, MASK, SEP, SPECIAL_TOKEN_COUNT, mask_tokens
from sklearn_caat.baselines import BEHRTClassifier, LSTMAutoencoder, OvOClassifier
from sklearn_caat.datasets import make_cohort
from sklearn_caat.estimators._behrt_tokenizer import tokenize_records

LENGTHS = torch.tensor([5, 2, 1])


@pytest.fixture(scope="module")
def simulated():
    return make_cohort(60, random_state=0)


def apply_linear_layer(layer, x):
    return layer.weight.numpy() @ x + layer.bias.numpy()


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@torch.no_grad()
def test_tarnn_equals_reference_implementation(cell):
    width = 5
    encoding_base = 7.0
    with SeededInitMode(0) as init_mode:
        network = TARNNNetwork([3, width, 4, 2], [3, 2], 0.5, cell, encoding_base)
    steps = torch.rand(3, 5, 4, generator=init_mode.generator) * 3
    for sequence, length, output in zip(
        steps, LENGTHS, network.eval()(steps, LENGTHS), strict=True
    ):
        projected_steps = []
        for *x, time_delta in sequence[:length].tolist():
            time_encoding = [
                (np.cos if i % 2 else np.sin)(time_delta / encoding_base ** (i // 2 * 2 / width))
                for i in range(width)
            ]
            projected_steps.append(
                np.sqrt(width) * apply_linear_layer(network.embed, x) + time_encoding
            )
        states = torch.tensor(np.float32(projected_steps))
        for layer in network.recurrent.layers:
            states = layer(states)[0]
        alpha = softmax([apply_linear_layer(network.visit_score, h)[0] for h in states.numpy()])
        beta = [
            softmax(np.tanh(apply_linear_layer(network.feature_score, h))) for h in states.numpy()
        ]
        context = sum(alpha[t] * beta[t] * projected_steps[t] for t in range(length))
        assert_allclose(output, network.head(torch.tensor(width * context).float()), atol=1e-5)


def test_tarnn_is_invariant_to_time_unit_and_origin():
    values = np.ones((20, 2, 1))
    times = np.array([[0, 1], [0, 9]] * 10)
    y = [0, 1] * 10
    risks = []
    for X in (Cohort.from_arrays({"v": values}, times=t) for t in (times, 1e9 + 3600 * times)):
        risks.append(TARNNClassifier(random_state=0).fit(X, y).predict_proba(X)[:, 1])
    assert_allclose(*risks, atol=1e-5)
    assert_allclose(risks[0], y, atol=0.3)


@torch.no_grad()
def test_ovo_equals_reference_implementation():
    with SeededInitMode(0) as init_mode:
        network = OvONetwork([1, 3, 2], 6, 2, 2, 0.5).eval()
        torch.nn.init.normal_(network.bilinear, std=10)  # or attention is nearly uniform
    steps = torch.randn(3, 5, 6, generator=init_mode.generator)
    for sequence, length, output in zip(steps, LENGTHS, network(steps, LENGTHS), strict=True):
        encodings = []
        for encoder, columns in zip(network.encoders, ([0], [1, 2, 3], [4, 5]), strict=True):
            state = encoder.recurrent.layers[0](sequence[:length, columns])[0][-1]
            encodings.append(apply_linear_layer(encoder.head[0], state.numpy()).reshape(2, 3))
        contexts = []
        for i in range(3):
            mean_of_others = sum(encodings[j] for j in range(3) if j != i) / 2
            contexts.append(
                softmax(mean_of_others @ network.bilinear.numpy() @ encodings[i].T, axis=1)
                @ encodings[i]
            )
        assert_allclose(output, apply_linear_layer(network.head, np.ravel(contexts)), atol=1e-5)


def test_ovo_rejects_single_modality_and_invalid_head_count(simulated):
    with pytest.raises(ValueError, match="this cohort has one"):
        OvOClassifier().fit(Cohort.from_arrays({"v": np.ones((2, 2, 2))}), [0, 1])
    for n_heads in 1, 5:
        with pytest.raises(ValueError, match="n_heads"):
            OvOClassifier(n_heads=n_heads).fit(simulated.data, simulated.outcomes["died"])


def test_autoencoder_loss_decreases_and_embedding_is_causal(simulated):
    X = simulated.data
    model = LSTMAutoencoder(16, max_epochs=10, batch_size=8, learning_rate=0.02, random_state=0)
    embedded = model.fit_transform(X)
    assert model.history_["train_loss"].iloc[-1] < 0.85 * model.history_["train_loss"][0]
    assert_array_equal(embedded.lengths, X.lengths)
    prefix_embeddings = model.transform(X[3].until(10)).to_frame()[
        :-1
    ]  # the last step is the cut-off
    assert_allclose(prefix_embeddings, embedded.to_frame().loc[prefix_embeddings.index], atol=1e-5)


def test_autoencoder_embeds_an_empty_sequence():
    X = [np.ones((2, 1)), np.ones((0, 1)), np.zeros((1, 1))]
    embedded = LSTMAutoencoder(3, max_epochs=1).fit_transform(X)
    assert embedded.lengths.tolist() == [2, 1, 1]
    assert np.isfinite(embedded.to_dense_sequences().values).all()


def test_behrt_tokenizes_observed_values_and_retains_latest_visits():
    visits = pd.DataFrame({"id": 1, "day": [0, 1, 2], "hr": [60, None, 90], "eyes": list("aba")})
    static = pd.DataFrame({"sex": ["f", "m"]}, index=pd.Index([1, 2], name="id"))
    X = Cohort.from_wide(visits, subject="id", time="day", static=static)
    preprocessor = BEHRTClassifier(pretrain_epochs=0).pretrain(X).pretrained.preprocessor
    dataset = tokenize_records(preprocessor.transform(X), 256)
    assert dataset.lengths.tolist() == [10, 3]
    token_ids, age_buckets, visit_positions = dataset.rows[:10].T.tolist()
    assert age_buckets == visit_positions
    assert visit_positions == [0, 0, 0, 0, 0, 1, 1, 2, 2, 2]
    assert [token_ids[i] for i in (0, 4, 6, 9)] == [CLS, SEP, SEP, SEP]
    assert (
        len(set(token_ids[2:4]) & set(token_ids[7:9])) == 1
    )  # equal eyes token, different heart rate
    with pytest.warns(UserWarning, match="1 record.* max_tokens=6"):
        truncated = tokenize_records(preprocessor.transform(X), 6)
    retained_rows = truncated.rows[: truncated.lengths[0]].T.tolist()
    assert retained_rows == [
        token_ids[:2] + token_ids[5:],
        age_buckets[5:7] + age_buckets[5:],
        [0, 0, 0, 0, 1, 1, 1],
    ]


def test_behrt_bins_numbers_by_decile():
    X = Cohort.from_arrays({"v": np.random.default_rng(0).lognormal(size=(1000, 1, 1))})
    preprocessor = BEHRTClassifier(pretrain_epochs=0).pretrain(X).pretrained.preprocessor
    bin_indices = (
        tokenize_records(preprocessor.transform(X), 256).rows[1::3, 0].numpy() - SPECIAL_TOKEN_COUNT
    )
    assert np.mean(bin_indices == pd.qcut(np.ravel(X), 10, labels=False)) > 0.97


def test_behrt_masks_expected_fractions_of_non_special_tokens():
    token_ids = torch.full((500, 120), 50)
    token_ids[:, 0] = CLS
    token_ids[:, 101:110] = SEP
    token_ids[0, 2:] = SEP
    valid_mask = (torch.arange(120) < 110).expand(500, -1)
    corrupted_ids, masked_positions, loss_mask = mask_tokens(
        token_ids, valid_mask, 1000, torch.Generator().manual_seed(0)
    )
    assert loss_mask.sum(dim=1).tolist() == [1] + [15] * 499
    assert 1 <= masked_positions[loss_mask].min() <= masked_positions[loss_mask].max() <= 100
    masked_ids = corrupted_ids.gather(1, masked_positions)[loss_mask].numpy()
    assert_allclose([np.mean(masked_ids == MASK), np.mean(masked_ids == 50)], [0.8, 0.1], atol=0.02)
    assert masked_ids.min() == MASK
    assert (corrupted_ids != token_ids).sum() == np.sum(masked_ids != 50)


def test_behrt_pretraining_is_reused_unchanged_across_fits(simulated):
    X = simulated.data[40:]
    y = simulated.outcomes["died"][40:]
    initial_model = BEHRTClassifier(
        width=16, pretrain_epochs=4, max_epochs=1, batch_size=8, random_state=0
    )
    model = initial_model.pretrain(simulated.data[:40])
    assert initial_model.pretrained is None
    losses = model.pretrained.history["valid_loss"]
    assert losses[-1] < losses[0]

    stored = pickle.dumps(model)
    first, second = (clone(m).fit(X, y).predict_proba(X) for m in (model, pickle.loads(stored)))
    assert_array_equal(first, second)
    assert pickle.dumps(model) == stored
    initial_weights = (
        clone(model).set_params(max_epochs=0).fit(X, y).net_.module_.encoder.state_dict()
    )
    torch.testing.assert_close(initial_weights, model.pretrained.network.encoder.state_dict())
    with pytest.raises(ValueError, match="pretrain again"):
        clone(model).set_params(width=32).fit(X, y)


def test_behrt_stores_no_rare_category():
    visits = pd.DataFrame({"id": range(8), "day": 0, "dx": ["flu"] * 7 + ["kuru"]})
    X = Cohort.from_wide(visits, subject="id", time="day")
    stored = pickle.dumps(BEHRTClassifier(pretrain_epochs=0).pretrain(X))
    assert b"flu" in stored
    assert b"kuru" not in stored
