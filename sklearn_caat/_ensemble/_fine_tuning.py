"""Heads on the pre-trained encoder: a linear probe, and a fine-tuned copy for each fold."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sklearn_caat._ensemble._linear import Linear, fit_linear
from sklearn_caat._ensemble._training_data import TrainingData
from sklearn_caat._features import PreprocessedCohort
from sklearn_caat._networks import (
    FineTuningObjective,
    PredictionNetwork,
    SeededInitMode,
    Sequences,
    copy_to_device,
)
from sklearn_caat._ragged import compute_run_positions
from sklearn_caat._training import (
    ShardLoader,
    Trainer,
    map_chunks,
    run_training,
    split_prefix_chunks,
)

_MAX_PREFIXES_PER_RECORD = 3  # that one fold model trains on
_INITIAL_HEAD_PENALTY = 100  # a head with larger weights would be disrupted by the first updates


@dataclass(frozen=True, eq=False)
class FrozenEncoder:
    """The pre-trained encoder, and its standardised embeddings of the training samples."""

    network: PredictionNetwork  # whose head is not fitted
    embedding_table: Tensor

    @classmethod
    def from_training_data(cls, data: TrainingData) -> Self:
        settings = data.fine_tuning
        pretrained = settings.pretrained_network
        with SeededInitMode(data.seed):
            network = PredictionNetwork(pretrained.config, data.loss.n_outputs).eval()
        network.encoder.load_state_dict(pretrained.encoder.state_dict())
        [embeddings] = _map_pooled_embeddings(
            lambda _, pooled: pooled,
            [network],
            data.records,
            settings.batch_size,
            settings.context.device,
        )
        return cls(network, network.fit_standardization(embeddings).T)

    def attach_head(self, head: Linear) -> PredictionNetwork:
        """Return a copy of the network whose head is a model of ``embedding_table``."""
        network = copy.deepcopy(self.network)
        network.set_head(head.weight, head.bias)
        return network


def fine_tune_fold_models(
    encoder: FrozenEncoder, data: TrainingData
) -> tuple[list[PredictionNetwork], Tensor]:
    """Return a network that is fine-tuned without each fold, and their out-of-fold outputs."""
    settings = data.fine_tuning
    penalties = [_INITIAL_HEAD_PENALTY]
    heads, out_of_fold = fit_linear(
        encoder.embedding_table, data.loss, data.fold_weights, penalties
    )
    networks = [encoder.attach_head(head) for head in heads[:-1]]
    for fold_index, network in enumerate(networks):
        _fine_tune_network(network, data, fold_index)
        test_indices = np.flatnonzero(data.fold_weights[fold_index].numpy() == 0)
        [test_outputs] = compute_network_outputs(
            [network], data.records.take(test_indices), settings.batch_size, settings.context.device
        )
        out_of_fold[:, torch.from_numpy(test_indices)] = torch.from_numpy(test_outputs).T
    return networks, out_of_fold


def _fine_tune_network(network: PredictionNetwork, data: TrainingData, fold_index: int) -> None:
    settings = data.fine_tuning
    context = settings.context
    pretrained = settings.pretrained_network
    seed = data.seed + fold_index
    sample_weight = _subsample_prefixes(data.records, data.fold_weights[-1], seed)
    train_mask = (data.fold_weights[fold_index] > 0) & (sample_weight > 0)
    train_indices = context.select_shard(np.flatnonzero(train_mask.numpy()))
    objective = FineTuningObjective(network, pretrained, data.loss, sample_weight)
    loader = ShardLoader(data.records, train_indices, pretrained.config.objective, context)
    trainer = Trainer(
        objective, settings.epoch_count, settings.batch_size, settings.learning_rate, seed, context
    )
    label = f"Fine-tuning {fold_index + 1}/{len(data.fold_weights) - 1}"
    run_training(trainer, loader, None, settings.verbose, label=label)


def _subsample_prefixes(records: PreprocessedCohort, sample_weight: Tensor, seed: int) -> Tensor:
    """Move each record's weight onto a few of its prefixes, since training encodes each in full."""
    prefixes = records.prefix_groups
    if prefixes is None:
        return sample_weight
    prefix_counts = prefixes.sizes[prefixes.record_indices]
    random_keys = np.random.default_rng(seed).random(len(prefix_counts))
    shuffled_indices = prefixes.sample_indices[np.lexsort((random_keys, prefixes.record_indices))]
    selected_mask = compute_run_positions(prefixes.sizes) < _MAX_PREFIXES_PER_RECORD
    multipliers = np.zeros(len(sample_weight), dtype=np.float32)
    multipliers[shuffled_indices[selected_mask]] = np.maximum(
        prefix_counts[selected_mask] / _MAX_PREFIXES_PER_RECORD, 1
    )
    return sample_weight * torch.from_numpy(multipliers)


def compute_network_outputs(
    networks: Sequence[PredictionNetwork],
    records: PreprocessedCohort,
    batch_size: int,
    device: torch.device,
) -> list[NDArray[np.float32]]:
    """Return each network's ``(samples, outputs)``, building the inputs once for all."""
    outputs = _map_pooled_embeddings(
        lambda network, pooled: network(pooled).detach(), networks, records, batch_size, device
    )
    return [network_outputs.numpy() for network_outputs in outputs]


def _map_pooled_embeddings(
    function: Callable[[PredictionNetwork, Tensor], Tensor],
    networks: Sequence[PredictionNetwork],
    records: PreprocessedCohort,
    batch_size: int,
    device: torch.device,
) -> list[Tensor]:
    """Apply ``function`` to each network and its pooled embeddings, a chunk at a time."""
    device_networks = [copy_to_device(network, device) for network in networks]
    prefix_chunks, sample_order = split_prefix_chunks(records)

    def process_chunk(sequences: Sequences) -> list[Tensor]:
        embeddings = (
            network.compute_pooled_embeddings(sequences, batch_size).cpu()
            for network in device_networks
        )
        return list(map(function, networks, embeddings))

    chunk_results = map_chunks(process_chunk, records, device, prefix_chunks)
    return [torch.cat(results)[sample_order] for results in zip(*chunk_results, strict=True)]
