"""The network's forecasts, as a table with the variables' names and units."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from sklearn_caat._features import ColumnMap, PreprocessedCohort, VariableKind
from sklearn_caat._networks import CAAT, Sequences, copy_to_device
from sklearn_caat._training import map_chunks

_HORIZONS = [1, 2]  # in steps


def make_forecast_table(
    network: CAAT, preprocessed: PreprocessedCohort, device: torch.device, batch_size: int
) -> pd.DataFrame:
    """Return a row per sample and horizon, and a column per number, category and common code."""
    columns = preprocessed.columns
    values, column_indices = _forecast_columns(network, preprocessed, device, batch_size)
    named_indices = np.flatnonzero(np.isin(columns.role[column_indices], ["number", "level"]))
    if not len(named_indices):
        raise ValueError(
            "There is nothing to forecast by name: the model has only notes, rare codes or very "
            "wide modalities. Use transform."
        )
    named_indices = named_indices[np.argsort(column_indices[named_indices])]
    values = values[:, named_indices]
    column_indices = column_indices[named_indices]

    is_level = columns.role[column_indices] == "level"
    values[:, is_level] = values[:, is_level].clip(0, 1)
    variable_indices = columns.variable_indices[column_indices]
    is_constant = ~is_level & (columns.statistics.std[variable_indices] == 0)
    values[:, is_constant] = columns.statistics.mean[variable_indices[is_constant]]
    index = _make_horizon_index(preprocessed.X.index)
    return pd.DataFrame(values, index=index, columns=columns.name[column_indices])


def _forecast_columns(
    network: CAAT, preprocessed: PreprocessedCohort, device: torch.device, batch_size: int
) -> tuple[NDArray[np.floating], NDArray[np.integer]]:
    """Return unscaled ``(samples * horizons, columns)`` forecasts, and those columns' indices."""
    columns = preprocessed.columns
    timed_columns = preprocessed.channels.timed_columns
    code_columns = []
    token_ids = []
    for modality, vocabulary in columns.vocabularies.items():
        column_indices = _find_named_code_columns(columns, modality)
        code_columns.append(column_indices)
        token_ids.append(vocabulary.get_token_ids(columns.level_keys[column_indices]))

    network = copy_to_device(network, device)

    def forecast_chunk(chunk: Sequences) -> NDArray[np.float32]:
        return network.forecast(chunk, batch_size, token_ids)

    outputs = np.concatenate(list(map_chunks(forecast_chunk, preprocessed, device)))
    outputs = outputs.reshape(len(_HORIZONS) * len(preprocessed.X), -1)
    scaled_values, code_probabilities = np.hsplit(outputs, [len(timed_columns)])
    values = preprocessed.preprocessor.invert_scaling(scaled_values, timed_columns)
    return np.hstack([values, code_probabilities]), np.concatenate([timed_columns, *code_columns])


def _find_named_code_columns(columns: ColumnMap, modality: str) -> NDArray[np.integer]:
    """Return the column indices of the timed codes that are in the vocabulary of ``modality``."""
    is_code = columns.variables.kind[columns.variable_indices] == VariableKind.CODE
    code_indices = np.flatnonzero(is_code)
    vocabulary_keys = columns.vocabularies[modality].keys
    is_in_vocabulary = np.isin(columns.level_keys[code_indices], vocabulary_keys)
    return code_indices[is_in_vocabulary & ~columns.static[code_indices]]


def _make_horizon_index(sample_index: pd.Index) -> pd.MultiIndex:
    """Repeat each sample's label once per horizon, and append the level ``ahead``."""
    repeated_index = sample_index.repeat(len(_HORIZONS))
    levels = [repeated_index.get_level_values(level) for level in range(repeated_index.nlevels)]
    horizons = pd.Index(_HORIZONS * len(sample_index), name="ahead")
    return pd.MultiIndex.from_arrays([*levels, horizons])
