"""TS2Vec and MiniRocket with their fastest settings, on a forward-filled hourly array."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scoring import measure_seconds

from sklearn_caat import StepVectorizer

HOUR_COUNT = 48
SECONDS_PER_HOUR = 3600
TS2VEC_BATCH_SIZES = 16, 64, 256, 1024


@dataclass(frozen=True)
class HourlyArrays:
    hourly: np.ndarray  # (stays, hours, variables)
    static: np.ndarray  # (stays, static covariates)


def build_hourly_arrays(X_train, X_test):
    """Return the `HourlyArrays` of both cohorts, standardised with the training statistics."""
    vectorizer = StepVectorizer(step="1h").fit(X_train)
    return [_forward_fill_hours(vectorizer.transform(X)) for X in (X_train, X_test)]


def _forward_fill_hours(steps):
    sequences = steps.to_dense_sequences()
    static_mask = np.isin(sequences.names, steps.blocks["static"].names)
    hours = np.nan_to_num(sequences.time // SECONDS_PER_HOUR).astype(int).clip(0, HOUR_COUNT - 1)
    last_row_indices = np.full((len(steps), HOUR_COUNT), -1)
    np.maximum.at(last_row_indices, (sequences.get_sample_indices(), hours), np.arange(len(hours)))
    last_row_indices = np.maximum.accumulate(last_row_indices, axis=1)
    # Before a stay's first measurement, index -1 selects a row of zeros: the training mean.
    zero_row = np.zeros(np.sum(~static_mask), np.float32)
    values = np.vstack([sequences.values[:, ~static_mask], zero_row])
    return HourlyArrays(
        hourly=values[last_row_indices],
        static=sequences.values[sequences.start][:, static_mask],
    )


class TS2Vec:
    probe_penalty = 100

    def __init__(self, seed):
        self.seed = seed
        self.batch_size = None

    def fit(self, hourly_values):
        import ts2vec

        torch.manual_seed(self.seed)
        np.random.seed(self.seed)  # noqa: NPY002 - ts2vec draws from the global generator
        self.model = ts2vec.TS2Vec(input_dims=hourly_values.shape[2], device="cpu")
        self.model.fit(hourly_values)
        return self

    def transform(self, hourly_values):
        if self.batch_size is None:  # the first call is not timed
            self.batch_size = self._find_fastest_batch_size(hourly_values)
        return self.model.encode(hourly_values, batch_size=self.batch_size)

    def pool_outputs(self, outputs):
        """Concatenate the last step and the mean over steps, as the embedder's probe does."""
        return np.hstack([outputs[:, -1], outputs.mean(axis=1)])

    def _find_fastest_batch_size(self, hourly_values):
        seconds = {
            size: measure_seconds(partial(self.model.encode, hourly_values, batch_size=size))
            for size in TS2VEC_BATCH_SIZES
        }
        return min(seconds, key=seconds.get)


class MiniRocket:
    probe_penalty = 3333  # it has 26 times as many features

    def __init__(self, seed):
        self.seed = seed

    def fit(self, hourly_values):
        from aeon.transformations.collection.convolution_based import MiniRocket

        # Its default is one thread. Use as many as torch does.
        self.model = MiniRocket(n_jobs=torch.get_num_threads(), random_state=self.seed)
        self.model.fit(hourly_values.transpose(0, 2, 1))
        return self

    def transform(self, hourly_values):
        return self.model.transform(hourly_values.transpose(0, 2, 1))

    def pool_outputs(self, outputs):
        """Return ``outputs``, which MiniRocket has already pooled over time."""
        return outputs
