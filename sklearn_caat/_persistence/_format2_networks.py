"""The stored names of networks that changed in format 3."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from sklearn_caat._persistence._stored_records import Fields, rename_fields

_CONFIG_FIELDS = {
    "sizes": "modality_sizes",
    "leaders": "column_group_indices",
    "n_channels": "channel_count",
    "n_context": "context_size",
    "n_static": "static_count",
    "n_horizons": "horizon_count",
    "vocabularies": "vocabulary_sizes",
    "homes": "vocabulary_modality_indices",
    "remembered": "reconstructed_channel_indices",
    "remembered_context": "reconstructed_context_indices",
    "memory_weight": "reconstruction_weight",
}
# These were constants of the code. They are stated here so that the defaults can change.
_CONFIG_CONSTANTS = {
    "attention_window": 32,
    "token_embedding_scale": 8.0,
    "decayed_sum_scale": 1.5,
    "segment_length": 256,
    "head_input_scale": 0.3,
}

# Regular expressions for whole components of a weight's dotted key, applied in this order.
_ENCODER_KEYS = {
    r"(within|across)\.project": r"\1.qkv_projection",
    r"(within|across)\.out": r"\1.output_projection",
    r"within": "self_attention",
    r"across": "cross_attention",
    r"(up|down)": r"\1_projection",
    r"encoder\.embed": "encoder.input_projections",
    r"embed_context": "context_projection",
    r"embed_terms\.(\d+)\.weight": r"embed_terms.\1.token_weights",
    r"embed_terms": "token_embeddings",
    r"mix": "projection",
    r"encoder\.add\.0": "encoder.self_attention_residual",
    r"encoder\.add\.1": "encoder.feed_forward_residual",
    r"encoder\.add\.2": "encoder.cross_attention_residual",
}
_PRETRAINING_KEYS = {
    r"decoder\.embed": "decoder.input_projection",
    r"decoder\.query": "decoder.cross_attention.query_projection",
    r"decoder\.found": "decoder.cross_attention.output_projection",
    r"decoder\.memory": "decoder.cross_attention.key_value_projection",
    r"decoder\.add\.0": "decoder.self_attention_residual",
    r"decoder\.add\.1": "decoder.cross_attention_residual",
    r"decoder\.add\.2": "decoder.feed_forward_residual",
    r"decoder\.out": "decoder.output_projection",
    r"decoder": "task.decoder",
    r"read_out\.(value|presence)": r"read_out.\1_head",
    r"read_out\.memory": "read_out.reconstruction_head",
    r"heads": "projections",
    r"terms": "token_heads",
    r"faded": "decayed",
    r"soon": "short_term",
    r"share": "document_frequency",
    r"read_out": "task.heads",
}
_PREDICTOR_KEYS = {r"centre": "feature_mean", r"scale": "feature_std"}
_BEHRT_KEYS = {
    r"(token|age|segment)": r"\1_embedding",
    r"query": "query_projection",
    r"memory": "key_value_projection",
    r"out": "output_projection",
    r"feed": "feed_forward",
}


def _upgrade_config(fields: Fields) -> Fields:
    return rename_fields(fields, _CONFIG_FIELDS) | _CONFIG_CONSTANTS


def _rename_weights(replacements: Mapping[str, str], fields: Fields) -> Fields:
    weights = {}
    for key, array in fields["weights"].items():
        for pattern, replacement in replacements.items():
            key = re.sub(rf"\b{pattern}\b", replacement, key)
        weights[key] = array
    return fields | {"weights": weights}


# By registered class name: a function from the fields in format 2 to those in format 3.
UPGRADES: dict[str, Callable[[Fields], Fields]] = {
    "config": _upgrade_config,
    "caat": partial(_rename_weights, _ENCODER_KEYS | _PRETRAINING_KEYS),
    "predictor": partial(_rename_weights, _ENCODER_KEYS | _PREDICTOR_KEYS),
    "behrt": partial(_rename_weights, _BEHRT_KEYS),
    "behrt-masked": partial(_rename_weights, _BEHRT_KEYS),
    "lstm-autoencoder": partial(_rename_weights, {r"out": "output_projection"}),
}
