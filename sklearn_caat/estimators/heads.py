"""Recurrent heads, which predict from embeddings, other sequences or raw records."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import nn

from sklearn_caat._networks import LSTMNetwork, SequenceDataset, TARNNNetwork
from sklearn_caat._ragged import compute_run_positions
from sklearn_caat._records import DenseSequences
from sklearn_caat._validation import (
    CLASS_WEIGHT,
    FRACTION,
    Constraint,
    require_integer,
    require_one_of,
)
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._labels import LogitClassifierMixin, ScaledRegressorMixin
from sklearn_caat.estimators._sequence_preprocessor import SequencePreprocessor
from sklearn_caat.estimators._skorch import SupervisedSkorchEstimator
from sklearn_caat.estimators._types import ClassWeight

_MIN_TIME_ENCODING_BASE = 2.0


def _require_layer_widths(min_layer_count: int) -> Constraint:
    def is_valid(value: object) -> bool:
        if not isinstance(value, list | tuple) or len(value) < min_layer_count:
            return False
        return all(map(require_integer(1).is_valid, value))

    return Constraint(is_valid, "a tuple of layer widths, such as (64,) or (16, 8)")


_HEAD_CONSTRAINTS = SupervisedSkorchEstimator._constraints | {
    "dropout": FRACTION,
    "hidden_sizes": _require_layer_widths(1),
    "dense_sizes": _require_layer_widths(0),
}


@dataclass(eq=False, repr=False)
class LSTMClassifier(LogitClassifierMixin, SupervisedSkorchEstimator):
    """Classify each sample by an LSTM's state at its last step.

    ``X`` holds sequences, such as a `CAATEmbedder`'s output, or raw records, which pass through
    `StepVectorizer` first. Features are standardised, and a missing value is imputed by the mean.

    Parameters
    ----------
    hidden_sizes : tuple of int, default=(64,)
        The width of each LSTM layer.
    dense_sizes : tuple of int, default=()
        The widths of any layers between the last state and the output.
    dropout : float, default=0.2
        The dropout rate of inputs and states, with one mask per sequence.
    class_weight : dict, "balanced" or None, default=None
        Weights in the loss. With any but None, probabilities are no longer calibrated.
    max_epochs : int, default=50
    batch_size : int, default=32
    learning_rate : float, default=0.003
    weight_decay : float, default=0.1
        The settings of AdamW.
    validation_fraction : float, default=0.15
        The fraction of patients (``X.groups``) held out to select the best epoch. If that is fewer
        than five samples, all are used for training and the last epoch is kept.
    patience : int, default=10
        Training stops after this many epochs without a lower validation loss.
    device : str, default="auto"
    random_state : int or None, default=None
        Seeds the weights, the validation split, dropout and the order of batches.

    Attributes
    ----------
    classes_ : numpy.ndarray
    net_ : skorch.NeuralNet
    history_ : DataFrame
        Each ``epoch``, with its ``train_loss`` and ``validation_loss``.

    Examples
    --------
    >>> rising, falling = np.array([[0.0], [1.0], [2.0]]), np.array([[2.0], [0.0]])
    >>> head = LSTMClassifier(random_state=0).fit([rising, falling] * 5, ["up", "down"] * 5)
    >>> head.predict([falling, rising]).tolist()
    ['down', 'up']
    """

    _constraints: ClassVar[dict[str, Constraint]] = _HEAD_CONSTRAINTS | {
        "class_weight": CLASS_WEIGHT
    }

    hidden_sizes: Sequence[int] = (64,)
    _: KW_ONLY
    dense_sizes: Sequence[int] = ()
    dropout: float = 0.2
    class_weight: ClassWeight = None

    def _build_network(self) -> nn.Module:
        return _build_lstm_network(self)


@dataclass(eq=False, repr=False)
class LSTMRegressor(ScaledRegressorMixin, SupervisedSkorchEstimator):
    """Predict a number for each sample from an LSTM's state at its last step.

    It minimises squared error. Input, parameters and attributes are those of `LSTMClassifier`,
    without ``class_weight`` and ``classes_``.

    Examples
    --------
    >>> low, high = np.array([[0.0], [1.0]]), np.array([[3.0], [4.0], [5.0]])
    >>> head = LSTMRegressor(random_state=0).fit([low, high] * 5, [100, 200] * 5)
    >>> head.predict([low, high]).round(-2).tolist()
    [100.0, 200.0]
    """

    _constraints: ClassVar[dict[str, Constraint]] = _HEAD_CONSTRAINTS

    hidden_sizes: Sequence[int] = (64,)
    _: KW_ONLY
    dense_sizes: Sequence[int] = ()
    dropout: float = 0.2

    def _build_network(self) -> nn.Module:
        return _build_lstm_network(self)


def _build_lstm_network(head: LSTMClassifier | LSTMRegressor) -> LSTMNetwork:
    recurrent_widths = [len(head.input_.feature_names), *map(int, head.hidden_sizes)]
    dense_widths = [*map(int, head.dense_sizes), head._get_output_count()]
    return LSTMNetwork(recurrent_widths, dense_widths, float(head.dropout))


@dataclass(eq=False, repr=False)
class TARNNClassifier(LogitClassifierMixin, SupervisedSkorchEstimator):
    """TA-RNN: a recurrent network that reads the time between steps and attends to its inputs.

    Each step is projected, and a sinusoidal encoding of the time since the previous one is added.
    The recurrent states then weight the steps and their features. Other parameters are those of
    `LSTMClassifier`.

    Parameters
    ----------
    hidden_sizes : tuple of int, default=(32, 16)
        The width of each recurrent layer.
    width : int, default=32
        The width of the projected steps.
    cell : {"lstm", "gru"}, default="lstm"
    dense_sizes : tuple of int, default=(16,)
        The widths of the layers between the weighted sum and the output.

    Examples
    --------
    Here only the time between two equal measurements separates the classes.

    >>> X = Cohort.from_arrays({"hr": np.ones((20, 2, 1))}, times=[[0, 1], [0, 9]] * 10)
    >>> TARNNClassifier(random_state=0).fit(X, ["soon", "late"] * 10).predict(X[:2]).tolist()
    ['soon', 'late']
    """

    _constraints: ClassVar[dict[str, Constraint]] = LSTMClassifier._constraints | {
        "width": require_integer(1),
        "cell": require_one_of("lstm", "gru"),
    }

    hidden_sizes: Sequence[int] = (32, 16)
    _: KW_ONLY
    width: int = 32
    cell: str = "lstm"
    dense_sizes: Sequence[int] = (16,)
    dropout: float = 0.2
    class_weight: ClassWeight = None

    def _fit_preprocessor(self, X: Cohort, seed: int) -> SequenceDataset:
        self.input_, sequences = SequencePreprocessor.fit_transform(X)
        time_deltas = _compute_time_deltas(sequences)
        positive_deltas = time_deltas[time_deltas > 0]
        self.median_time_delta_ = float(np.median(positive_deltas)) if time_deltas.any() else 1.0
        self.max_time_delta_ = float(time_deltas.max(initial=0))
        return self._append_time_deltas(sequences)

    def _make_dataset(self, X: Cohort) -> SequenceDataset:
        sequences = self.input_.transform(X)
        if self.input_.has_time_unit not in (None, X.clock.in_seconds):
            raise ValueError(
                "Times have a unit in only one of X and the training data. Pass time_unit='h' or "
                "'D' when building a cohort from numeric times, or use one type of time for both."
            )
        return self._append_time_deltas(sequences)

    def _append_time_deltas(self, sequences: DenseSequences) -> SequenceDataset:
        """Return a dataset whose last feature is the time delta, divided by its fitted median."""
        time_deltas = (_compute_time_deltas(sequences) / self.median_time_delta_).astype(np.float32)
        values = np.column_stack([sequences.values, time_deltas])
        return SequenceDataset.from_lengths(values, sequences.sizes)

    def _build_network(self) -> nn.Module:
        input_width = len(self.input_.feature_names)
        widths = [input_width, int(self.width), *map(int, self.hidden_sizes)]
        dense_widths = [*map(int, self.dense_sizes), self._get_output_count()]
        encoding_base = max(_MIN_TIME_ENCODING_BASE, self.max_time_delta_ / self.median_time_delta_)
        return TARNNNetwork(widths, dense_widths, float(self.dropout), self.cell, encoding_base)


def _compute_time_deltas(sequences: DenseSequences) -> NDArray[np.float64]:
    """Return each step's time since the previous step, or 0 for the first step of a sample."""
    has_previous_step = compute_run_positions(sequences.sizes) > 0
    return np.where(has_previous_step, np.diff(sequences.time, prepend=0), 0)
