"""A network is configured and initialised for a preprocessed cohort."""

import numpy as np

from sklearn_caat._features import (
    RECONSTRUCTED_CHANNELS,
    PreprocessedCohort,
    compute_svd_components,
    get_reconstructed_context_indices,
)
from sklearn_caat._networks import CAAT, EncoderConfig, SeededInitMode
from sklearn_caat._training._data_loader import ShardLoader

# The weight of the reconstruction loss where a step has one observed variable.
RECONSTRUCTION_WEIGHT = 4.0


def build_network(
    preprocessed: PreprocessedCohort, objective: str, seed: int, width: int, cross_attention: bool
) -> CAAT:
    """Return an untrained network in evaluation mode, with weights drawn from ``seed``."""
    config = _make_config(preprocessed, objective, width, cross_attention)
    with SeededInitMode(seed):
        network = CAAT(config).eval()
    for index, vocabulary in enumerate(preprocessed.columns.vocabularies.values()):
        network.get_token_embedding(index).set_token_weights(vocabulary.weight)
        network.get_token_head(index).set_document_frequency(vocabulary.document_frequency)
    return network


def _make_config(
    preprocessed: PreprocessedCohort, objective: str, width: int, cross_attention: bool
) -> EncoderConfig:
    channels = preprocessed.channels
    columns = preprocessed.columns
    smallest_sample = np.argmin(preprocessed.row_counts, keepdims=True)
    example = preprocessed.build_step_arrays(smallest_sample, objective)  # for its shapes
    context_size = example.context.shape[1]
    static_count = len(channels.static_columns)
    group_indices = channels.get_column_group_indices(columns)
    # The more variables a step observes, the more the forecasting loss suffices by itself.
    frequency = channels.frequency[channels.timed_columns]
    variables_per_step = float(frequency[np.unique(group_indices)].sum())
    return EncoderConfig(
        modality_sizes=[len(indices) for indices in channels.modalities.values()],
        column_group_indices=group_indices.tolist(),
        channel_count=example.inputs.shape[1],
        context_size=context_size,
        static_count=static_count,
        horizon_count=example.targets.shape[1],
        width=width,
        cross_attention=cross_attention,
        objective=objective,
        paper=channels.recipe == "paper",
        vocabulary_sizes=[
            len(vocabulary.document_frequency) for vocabulary in columns.vocabularies.values()
        ],
        vocabulary_modality_indices=[
            channels.get_modality_index(columns, modality) for modality in columns.vocabularies
        ],
        reconstructed_channel_indices=[
            index for index, name in enumerate(channels.names) if name in RECONSTRUCTED_CHANNELS
        ],
        reconstructed_context_indices=get_reconstructed_context_indices(context_size, static_count),
        reconstruction_weight=RECONSTRUCTION_WEIGHT / max(1, variables_per_step),
    )


def initialize_token_embeddings(network: CAAT, training: ShardLoader) -> None:
    """Initialise from a truncated SVD of the first shard, which gradients are slow to reach."""
    vocabularies = training.preprocessed.columns.vocabularies.values()
    if not vocabularies:
        return
    shard = next(training(np.random.default_rng(0)))
    for index, (vocabulary, tokens) in enumerate(zip(vocabularies, shard.tokens, strict=True)):
        embedding = network.get_token_embedding(index)
        matrices = [(tokens.sum_records(shard.lengths) * vocabulary.weight).tocsr()]
        components = compute_svd_components(matrices.copy, *embedding.vectors.shape)
        embedding.add_components_to_vectors(components)
