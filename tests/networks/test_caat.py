"""The CAAT networks against direct transcriptions of the paper's equations."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sklearn_caat._networks import CAAT, EncoderConfig, SeededInitMode, Sequences, _layers
from sklearn_caat._networks._layers import CrossAttention, SelfAttention, encode_positions
from sklearn_caat._networks._paper import PaperEncoder
from sklearn_caat._persistence import pack_state, unpack_state

MODALITY_SIZES = [5, 3, 4]
COLUMN_COUNT = sum(MODALITY_SIZES)


@pytest.fixture(autouse=True)
def _seed_global_generator():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def make_config(paper):
    return EncoderConfig(
        modality_sizes=MODALITY_SIZES,
        column_group_indices=list(range(COLUMN_COUNT)),
        channel_count=1 if paper else 2,
        context_size=0 if paper else 3,
        static_count=0,
        horizon_count=2,
        width=16,
        cross_attention=True,
        objective="forecast",
        paper=paper,
    )


def make_random_sequences(config, lengths):
    step_count = sum(lengths)
    return Sequences(
        lengths=np.array(lengths),
        time=np.arange(step_count),
        inputs=torch.randn(step_count, config.channel_count, COLUMN_COUNT),
        context=torch.randn(step_count, config.context_size),
        targets=torch.randn(step_count, 2, COLUMN_COUNT),
    )


def perturb_parameters(module):
    """Add noise to every parameter, so that a zero bias or a unit gain cannot mask an error."""
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module.eval()


def apply_linear(layer, modality, x):
    return x @ layer.weight[modality, : x.shape[-1]] + layer.bias[modality, 0]


def compute_heads(layer, x, i, j, causal):
    """Equations 1 and 3, with the queries of modality i and the keys and values of modality j."""
    queries, _, _ = apply_linear(layer.qkv_projection, i, x[i]).chunk(3, -1)
    _, keys, values = apply_linear(layer.qkv_projection, j, x[j]).chunk(3, -1)
    split_heads = [tensor.chunk(layer.head_count, -1) for tensor in (queries, keys, values)]
    heads = []
    for query, key, value in zip(*split_heads, strict=True):
        scores = query @ key.T / key.shape[-1] ** 0.5
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        heads.append(scores.softmax(-1) @ value)
    return torch.cat(heads, -1)


def compute_self_attention(layer, x, i, causal=False):
    heads = compute_heads(layer, x, i, i, causal)
    return apply_linear(layer.output_projection, i, heads)  # equation 2


def compute_cross_attention(layer, x, i, causal=False):
    heads = sum(compute_heads(layer, x, i, j, causal) for j in range(len(x)) if j != i)
    return apply_linear(layer.output_projection, i, heads)


def compute_feed_forward(layer, x, i):
    hidden = apply_linear(layer.up_projection, i, x[i]).relu()
    return apply_linear(layer.down_projection, i, hidden)


def add_and_normalize(residual, x, compute_update, layer):
    return [
        F.layer_norm(
            x[i] + compute_update(layer, x, i)[:, :size],
            [size],
            residual.gain[i, 0, 0, :size],
            residual.shift[i, 0, 0, :size],
        )
        for i, size in enumerate(MODALITY_SIZES)
    ]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("layer_class", "compute_expected"),
    [(SelfAttention, compute_self_attention), (CrossAttention, compute_cross_attention)],
)
def test_attention_equals_equations(layer_class, compute_expected, causal):
    layer = perturb_parameters(layer_class(4, 6, head_count=2, head_size=5))
    x = torch.randn(4, 3, 7, 6)
    attention_mask = torch.ones(1, 7, 7, dtype=torch.bool)
    actual = layer(x, attention_mask.tril() if causal else attention_mask)
    for modality, sample in np.ndindex(4, 3):
        expected = compute_expected(layer, x[:, sample], modality, causal)
        torch.testing.assert_close(actual[modality, sample], expected)


@pytest.mark.parametrize("mask_count", [1, 5])
def test_joint_cross_attention_equals_pairwise(mask_count, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    layer = CrossAttention(4, 8, head_count=1, head_size=4)
    x = torch.randn(4, 5, 7, 8, generator=generator)
    attention_mask = torch.rand(mask_count, 7, 7, generator=generator) < 0.5
    attention_mask |= torch.eye(7, dtype=bool)
    joint = layer(x, attention_mask)
    monkeypatch.setattr(_layers, "_MAX_JOINT_ATTENTION_LENGTH", 0)
    torch.testing.assert_close(joint, layer(x, attention_mask))


def test_paper_encoder_equals_equations_despite_padding():
    encoder = perturb_parameters(PaperEncoder(make_config(paper=True)))
    inputs = torch.randn(2, 9, 1, COLUMN_COUNT)
    actual = encoder(inputs, torch.empty(2, 9, 0), torch.tensor([6, 9]))[0, :6]

    modalities = inputs[0, :6, 0].split(MODALITY_SIZES, -1)
    x = [values + encode_positions(torch.arange(6), values.shape[1]) for values in modalities]
    for residual, compute_update, layer in [
        (encoder.self_attention_residual, compute_self_attention, encoder.self_attention),
        (encoder.feed_forward_residual, compute_feed_forward, encoder.feed_forward),
        (encoder.cross_attention_residual, compute_cross_attention, encoder.cross_attention),
    ]:
        x = add_and_normalize(residual, x, compute_update, layer)
    torch.testing.assert_close(actual, torch.cat(x, -1), atol=1e-4, rtol=0)


def test_positional_encoding_is_sinusoidal():
    expected = [np.sin(3), np.cos(3), np.sin(3 / 100), np.cos(3 / 100)]
    np.testing.assert_allclose(encode_positions(torch.tensor(3), 4), expected, atol=1e-6)


@pytest.mark.parametrize("paper", [False, True])
def test_decoder_does_not_read_its_target(paper):
    network = perturb_parameters(CAAT(make_config(paper)))
    targets = torch.randn(2, 2, COLUMN_COUNT, requires_grad=True)
    encoded = torch.randn(2, 6, network.config.n_outputs, requires_grad=True)
    predictions = network.task.decode(targets, encoded, torch.tensor([3, 3]))
    for step, reads_first_target in enumerate([False, True]):
        target_gradient, encoded_gradient = torch.autograd.grad(
            predictions[:, step].square().sum(), [targets, encoded], retain_graph=True
        )
        assert target_gradient[:, 0].any() == reads_first_target
        assert not target_gradient[:, 1].any()
        assert encoded_gradient[:, :4].any()
        assert not encoded_gradient[:, 4:].any()


def test_paper_loss_does_not_read_inputs_of_last_two_steps():
    network = perturb_parameters(CAAT(make_config(paper=True)))
    data = make_random_sequences(network.config, [7])
    data.inputs.requires_grad_()
    [batch] = data.make_batches(1, network.overlap)
    network(data, batch).backward()
    assert data.inputs.grad.flatten(1).any(dim=1).tolist() == [True] * 5 + [False] * 2


def test_segmented_embedding_equals_single_pass():
    network = perturb_parameters(CAAT(make_config(paper=False)))
    data = make_random_sequences(network.config, [700, 1, 256, 257, 450, 451])
    segmented = network.embed(data, 4)
    network.config.segment_length = 1000
    np.testing.assert_allclose(segmented, network.embed(data, 1), atol=1e-4)


def test_stored_network_keeps_its_attention_window():
    config = make_config(paper=False)
    data = make_random_sequences(config, [20])
    with SeededInitMode(0):
        default_network = CAAT(config).eval()
    with SeededInitMode(0):
        network = CAAT(replace(config, attention_window=3)).eval()
    state = pickle.loads(pickle.dumps(pack_state({"network": network})))
    actual = unpack_state(state)["network"].embed(data, 1)
    np.testing.assert_array_equal(actual, network.embed(data, 1))
    assert not np.allclose(actual, default_network.embed(data, 1))
