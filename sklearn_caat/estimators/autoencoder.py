"""The LSTM autoencoder, an unsupervised baseline embedding."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from sklearn_caat._io import make_feature_names
from sklearn_caat._networks import (
    AutoencoderNetwork,
    SequenceDataset,
    make_padding_mask,
    reset_torch_modes,
)
from sklearn_caat._ragged import compute_offsets, concatenate_ranges
from sklearn_caat._records import DenseSequences
from sklearn_caat._validation import Constraint, require_integer
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._base import rollback_on_error
from sklearn_caat.estimators._output import SequenceTransformerMixin
from sklearn_caat.estimators._skorch import SelfSupervisedLoss, SkorchEstimator
from sklearn_caat.estimators._types import CohortLike


@dataclass(eq=False, repr=False)
class LSTMAutoencoder(SequenceTransformerMixin, SkorchEstimator):
    """Embed each step with an LSTM encoder, trained with a decoder to reconstruct the sequence.

    The decoder sees only the encoder's last state. ``X`` holds sequences or raw records, as for
    `LSTMClassifier`.

    Parameters
    ----------
    n_components : int, default=128
        The width of the embedding, and of both LSTMs.
    max_epochs : int, default=20
    batch_size, learning_rate, weight_decay, validation_fraction, patience, device, random_state
        As in `LSTMClassifier`, except that there is no weight decay and a tenth is held out.

    Examples
    --------
    >>> sequences = [np.array([[0.0], [1.0], [2.0]]), np.array([[2.0]])]
    >>> embedded = LSTMAutoencoder(8, max_epochs=2).fit_transform(sequences)
    >>> embedded.shape, embedded.lengths
    ((2, 3, 8), array([3, 1]))
    """

    _constraints: ClassVar[dict[str, Constraint]] = SkorchEstimator._constraints | {
        "n_components": require_integer(1)
    }

    n_components: int = 128
    _: KW_ONLY
    max_epochs: int = 20
    weight_decay: float = 0.0
    validation_fraction: float = 0.1

    @rollback_on_error
    def fit(self, X: CohortLike, y: ArrayLike | None = None) -> Self:
        """Learn to reconstruct the sequences. ``y`` is only validated."""
        cohort = self._validate_fit_input(X, y)
        seed = self._draw_seed()
        dataset = self._fit_preprocessor(cohort, seed)
        feature_count = len(self.input_.feature_names)
        build_network = partial(AutoencoderNetwork, feature_count, int(self.n_components))
        self.net_, self.losses_ = self._train_network(
            build_network, SelfSupervisedLoss, dataset, cohort.groups, self.max_epochs, seed
        )
        return self

    def transform(self, X: CohortLike) -> Cohort:
        """Return a `Cohort` of the encoder's float32 states. An empty sequence gets one step."""
        cohort = self._validate_predict_input(X)
        sequences = self.input_.transform(cohort)
        dataset = SequenceDataset.from_lengths(sequences.values, sequences.sizes)
        states = self._compute_encoder_states(dataset)
        # The step of an empty sequence indexes one row past the end, so its time is NaN.
        row_indices = concatenate_ranges(dataset.start, dataset.lengths)
        times = np.append(sequences.time, np.nan)[row_indices]
        names = make_feature_names("embedding", states.shape[1])
        embeddings = DenseSequences.from_lengths(dataset.lengths, times, states, names)
        return cohort.with_steps({"embedding": embeddings})

    def _compute_encoder_states(self, dataset: SequenceDataset) -> NDArray[np.float32]:
        """Return ``(steps, n_components)`` states, with the samples' steps concatenated."""
        network = self.net_.module_
        offsets = compute_offsets(dataset.lengths)
        states = np.empty((dataset.lengths.sum(), network.arguments["width"]), dtype=np.float32)
        with reset_torch_modes(self.net_.device), torch.no_grad():
            for sample_indices in self._make_inference_batches(dataset):
                inputs, _ = dataset[sample_indices]
                padded_states = network.encoder(inputs["steps"].to(self.net_.device)).cpu()
                lengths = dataset.lengths[sample_indices]
                row_indices = concatenate_ranges(offsets[sample_indices], lengths)
                states[row_indices] = padded_states[make_padding_mask(**inputs)].numpy()
        return states
