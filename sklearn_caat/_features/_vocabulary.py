"""Codes, words and rare measurements as sparse tokens, whose cost is linear in the event count."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from sklearn_caat._features._array_types import Float32Array, Float64Array, IndexArray, KeyArray
from sklearn_caat._features._decomposition import MAX_VOCABULARY_SIZE
from sklearn_caat._features._hashing import MIN_PATIENTS, find_key_indices
from sklearn_caat._features._steps import Steps
from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import count_distinct, find_distinct_pairs

_OOV_BUCKET_COUNT = 61  # hash buckets for out-of-vocabulary tokens
_OOV_WEIGHT = 0.1  # a typo or a person's name must barely move an embedding
_SQUARED_NORM_OFFSET = 0.1  # keeps `inverse_norm` finite before the first token


class TokenSteps(NamedTuple):
    """The tokens of one vocabulary at each step.

    A token's first step adds 1 and later ones less, so that its total is log2(1 + step count).
    """

    table: sparse.csr_array  # (steps, vocabulary): the increments
    inverse_norm: Float32Array  # per step: inverse L2 norm of the weighted totals so far
    scaled_time: Float64Array  # per step: elapsed time in decay units


@register_storable("vocabulary")
@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Maps token keys to ids. The last ids are hash buckets for out-of-vocabulary tokens."""

    keys: KeyArray
    document_frequency: Float32Array  # per id: the fraction of patients with the token
    weight: Float32Array  # per id: IDF, scaled so that a typical record has norm 1

    @classmethod
    def fit(cls, keys: KeyArray, patient_index: IndexArray, patient_count: int) -> Self:
        """Fit on the key and the patient of each occurrence."""
        key_index, distinct_keys = pd.factorize(keys, sort=True)
        patient_counts = count_distinct(key_index, patient_index, len(distinct_keys))
        size = min(int(np.sum(patient_counts >= MIN_PATIENTS)), MAX_VOCABULARY_SIZE)
        selected_keys = distinct_keys[np.argsort(-patient_counts, kind="stable")[:size]]
        token_ids = _look_up_ids(selected_keys, distinct_keys, _OOV_BUCKET_COUNT)[key_index]
        id_count = size + _OOV_BUCKET_COUNT
        frequency = count_distinct(token_ids, patient_index, id_count) / patient_count
        weight = np.append(1 - np.log(frequency[:size]), np.full(_OOV_BUCKET_COUNT, _OOV_WEIGHT))
        weight /= np.sqrt(max(frequency @ weight**2, _OOV_WEIGHT**2))
        return cls(selected_keys, frequency.astype(np.float32), weight.astype(np.float32))

    def get_token_ids(self, keys: KeyArray) -> IndexArray:
        return _look_up_ids(self.keys, keys, bucket_count=len(self.weight) - len(self.keys))

    def build_token_steps(
        self, step_index: IndexArray, keys: KeyArray, steps: Steps, scaled_time: Float64Array
    ) -> TokenSteps:
        """Tabulate occurrences, given by step and key. A token counts once per step."""
        step_count = len(steps.time)
        key_index, distinct_keys = pd.factorize(keys, sort=True)
        key_index, step_index = find_distinct_pairs(key_index, step_index, step_count)
        earlier_counts = _count_earlier_steps(key_index, step_index, steps)
        old_totals = np.log2(1 + earlier_counts)
        new_totals = np.log2(2 + earlier_counts)
        increments = (new_totals - old_totals).astype(np.float32)
        token_ids = self.get_token_ids(distinct_keys)[key_index]
        shape = step_count, len(self.weight)
        table = sparse.csr_array((increments, (step_index, token_ids)), shape=shape)

        square_increments = (new_totals**2 - old_totals**2) * self.weight[token_ids] ** 2
        step_increments = np.bincount(step_index, square_increments, minlength=step_count)
        squared_norm = steps.accumulate(np.add, step_increments.astype(float))
        inverse_norm = (squared_norm + _SQUARED_NORM_OFFSET) ** -0.5
        return TokenSteps(table, inverse_norm.astype(np.float32), scaled_time)


def _count_earlier_steps(key_index: IndexArray, step_index: IndexArray, steps: Steps) -> IndexArray:
    """For each sorted (token, step) pair, count the sample's earlier steps with that token."""
    step_count = len(steps.time)
    # A step's predecessors are contiguous, from the first step of its record.
    first_steps = steps.accumulate(np.minimum, np.arange(step_count))
    token_offsets = key_index * step_count
    pairs = token_offsets + step_index
    starts = pairs.searchsorted(token_offsets + first_steps[step_index])
    stops = pairs.searchsorted(token_offsets + steps.previous_indices[step_index], "right")
    return (stops - starts).clip(0)


def _look_up_ids(vocabulary_keys: KeyArray, keys: KeyArray, bucket_count: int) -> IndexArray:
    indices = find_key_indices(vocabulary_keys, keys)
    bucket_indices: IndexArray = (keys % bucket_count).astype(int)
    bucket_ids = bucket_indices + len(vocabulary_keys)
    return np.where(indices >= 0, indices, bucket_ids)
