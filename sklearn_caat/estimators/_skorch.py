"""The base classes of the estimators that wrap a skorch net: parameters, training and state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import is_classifier
from sklearn.utils import compute_class_weight
from skorch import NeuralNet
from skorch.callbacks import Callback, GradientNormClipping, LRScheduler
from skorch.helper import predefined_split
from torch import Tensor, nn
from torch.optim.lr_scheduler import LinearLR

from sklearn_caat._ensemble import fit_offsets
from sklearn_caat._features import Preprocessor
from sklearn_caat._model_selection import split_holdout
from sklearn_caat._networks import (
    CPU,
    CrossEntropyLoss,
    SeededInitMode,
    SequenceDataset,
    SquaredErrorLoss,
    reset_torch_modes,
    select_device,
    set_generator,
)
from sklearn_caat._persistence import pack_state
from sklearn_caat._training import BestEpochTracker
from sklearn_caat._validation import (
    FRACTION,
    POSITIVE_NUMBER,
    Constraint,
    require_any,
    require_integer,
    require_one_of,
)
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._base import CohortEstimator, rollback_on_error
from sklearn_caat.estimators._output import make_history_table
from sklearn_caat.estimators._sequence_preprocessor import SequencePreprocessor
from sklearn_caat.estimators._types import ClassWeight, CohortLike, RandomStateLike

_MIN_VALIDATION_SAMPLES = 5  # with fewer, early stopping would follow noise
_MIN_INFERENCE_BATCH_SIZE = 256
_MAX_GRADIENT_NORM = 1.0
_NO_WEIGHT_DECAY_PATTERNS = ("*bias*", "*norm*")


class SupervisedLoss(nn.Module):
    """Cross-entropy weighted by ``class_weights``, or mean squared error if those are None."""

    class_weights: Tensor | None

    def __init__(self, class_weights: NDArray[np.float32] | None = None) -> None:
        super().__init__()
        buffer = None if class_weights is None else torch.tensor(class_weights)
        self.register_buffer("class_weights", buffer)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.class_weights is None:
            return nn.functional.mse_loss(outputs[:, 0], targets)
        # reduction="mean" divides by the batch's total weight, which cancels the weights in a
        # batch of one class.
        losses = nn.functional.cross_entropy(outputs, targets, self.class_weights, reduction="none")
        return losses.mean()


class SelfSupervisedLoss(nn.Module):
    """The mean of a network's outputs, for networks that compute their own losses."""

    def forward(self, losses: Tensor, targets: Tensor) -> Tensor:
        return losses.sum() / max(len(losses), 1)


@dataclass(eq=False, repr=False, kw_only=True)
class SkorchEstimator(CohortEstimator):
    """An estimator with a skorch net as ``net_``, of which only the network's weights are stored.

    By default, its input passes through a `SequencePreprocessor`, stored as ``input_``.
    """

    _constraints: ClassVar[dict[str, Constraint]] = {
        "max_epochs": require_integer(0),
        "batch_size": require_integer(1),
        "learning_rate": POSITIVE_NUMBER,
        "weight_decay": require_any(require_one_of(0), POSITIVE_NUMBER),
        "validation_fraction": FRACTION,
        "patience": require_integer(1),
    }
    _accepts_sequences: ClassVar[bool] = True
    _warmup_fraction: ClassVar[float] = 0.0  # of all updates, over which the learning rate rises

    max_epochs: int = 50
    batch_size: int = 32
    learning_rate: float = 3e-3
    weight_decay: float = 0.1
    validation_fraction: float = 0.15
    patience: int = 10
    device: str | torch.device = "auto"
    random_state: RandomStateLike = None

    def _fit_preprocessor(self, X: Cohort, seed: int) -> SequenceDataset:
        """Fit the preprocessing on ``X``, and return the network's training input."""
        self.input_, sequences = SequencePreprocessor.fit_transform(X)
        return SequenceDataset.from_lengths(sequences.values, sequences.sizes)

    def _get_preprocessor(self) -> Preprocessor | None:
        vectorizer = self.input_.vectorizer
        return None if vectorizer is None else vectorizer.input_

    def _train_network(
        self,
        build_network: Callable[[], nn.Module],
        build_loss: Callable[[], nn.Module],
        dataset: SequenceDataset,
        groups: NDArray[np.generic],
        max_epochs: int,
        seed: int,
    ) -> tuple[NeuralNet, NDArray[np.float64]]:
        """Train a new network. Return a net with its best weights, and ``(epochs, 2)`` losses."""
        device = select_device(self.device)
        training_indices, validation_indices = split_holdout(
            groups, None, self.validation_fraction, seed
        )
        if len(validation_indices) >= _MIN_VALIDATION_SAMPLES:
            training_set = dataset.take(training_indices)
            train_split = predefined_split(dataset.take(validation_indices))
        else:
            training_set = dataset
            train_split = None
        with reset_torch_modes(device):
            with SeededInitMode(seed) as init_mode:
                network = build_network()
            cpu_generator = init_mode.generator
            device_generator = torch.Generator(device).manual_seed(seed)
            set_generator(network, cpu_generator if device == CPU else device_generator)
            training_net = _make_net(
                network,
                device,
                criterion=build_loss(),
                iterator_train__generator=cpu_generator,
                callbacks=self._make_callbacks(max_epochs, len(training_indices)),
                batch_size=int(self.batch_size),
                lr=self.learning_rate,
                optimizer__weight_decay=self.weight_decay,
                optimizer__param_groups=[
                    (pattern, {"weight_decay": 0}) for pattern in _NO_WEIGHT_DECAY_PATTERNS
                ],
                train_split=train_split,
            )
            losses = _fit_with_early_stopping(training_net, training_set, max_epochs, self.patience)
        # A new net holds neither the validation samples nor the optimiser's state.
        fitted_net = _make_net(network, device)
        fitted_net.history = training_net.history
        return fitted_net, losses

    def _make_callbacks(self, max_epochs: int, sample_count: int) -> list[Callback]:
        callbacks = [GradientNormClipping(_MAX_GRADIENT_NORM)]
        warmup_steps = int(self._warmup_fraction * max_epochs * sample_count / self.batch_size)
        if warmup_steps:
            scheduler = LRScheduler(
                LinearLR,
                step_every="batch",
                start_factor=1 / warmup_steps,
                total_iters=warmup_steps,
                event_name=None,
            )
            callbacks.append(scheduler)
        return callbacks

    def _make_inference_batches(self, dataset: SequenceDataset) -> list[NDArray[np.integer]]:
        """Return the sample indices of each batch."""
        return dataset.make_batches(max(self.batch_size, _MIN_INFERENCE_BATCH_SIZE), None)

    @property
    def history_(self) -> pd.DataFrame:
        return make_history_table(self.losses_)

    def __sklearn_is_fitted__(self) -> bool:
        return "net_" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.__sklearn_is_fitted__():
            state["attributes"] |= pack_state({"net_": self.net_.module_})["attributes"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            stored_network = vars(self)["net_"]
            self.net_: NeuralNet = _make_net(stored_network, CPU)


def _make_net(network: nn.Module, device: torch.device, **settings: object) -> NeuralNet:
    """Wrap ``network`` in an initialised skorch net."""
    defaults = {"criterion": SupervisedLoss, "train_split": None}
    net = NeuralNet(
        network,
        **(defaults | settings),
        optimizer=torch.optim.AdamW,
        optimizer__fused=True,
        iterator_train=SequenceDataset.iter_batches,
        iterator_valid=SequenceDataset.iter_batches,
        device=device,
        verbose=0,
    )
    return net.initialize()


def _fit_with_early_stopping(
    net: NeuralNet, training_set: SequenceDataset, max_epochs: int, max_stale_epochs: int
) -> NDArray[np.float64]:
    """Train until the validation loss, if any, has not improved for ``max_stale_epochs`` epochs.

    skorch's ``fit`` and ``EarlyStopping`` are not used: they treat Ctrl-C as success.
    """
    tracker = BestEpochTracker()
    net.notify("on_train_begin", X=training_set, y=None)
    while len(tracker.losses) < max_epochs and tracker.epochs_since_best < max_stale_epochs:
        record = net.fit_loop(training_set, epochs=1).history[-1]
        tracker.add(net.module_, float(record["train_loss"]), record.get("valid_loss", np.nan))
    return tracker.restore_best_weights(net.module_)


class SupervisedSkorchEstimator(SkorchEstimator, ABC):
    """A network that predicts one label per sample.

    A subclass implements `_build_network`, and inherits the other abstract methods from a label
    mixin. For another input format, it overrides `_fit_preprocessor` and `_make_dataset`.
    """

    class_weight: ClassWeight = None  # a parameter of the classifiers only

    @abstractmethod
    def _build_network(self) -> nn.Module:
        """Return the untrained network, after `_fit_preprocessor` has run."""

    @abstractmethod
    def _encode_labels(self, y: ArrayLike, groups: NDArray[np.generic]) -> NDArray[np.number]:
        """Fit the label encoding, and return the training targets."""

    @abstractmethod
    def _get_output_count(self) -> int:
        """Return the width of the network's output."""

    @rollback_on_error
    def fit(self, X: CohortLike, y: ArrayLike) -> Self:
        """Train on sequences or raw records, with one label per sample."""
        cohort = self._validate_fit_input(X, y)
        seed = self._draw_seed()
        targets = self._encode_labels(y, cohort.groups)
        class_weights = self._compute_class_weights(targets) if is_classifier(self) else None
        dataset = self._fit_preprocessor(cohort, seed)
        dataset.targets = targets
        build_loss = partial(SupervisedLoss, class_weights)
        self.net_, self.losses_ = self._train_network(
            self._build_network, build_loss, dataset, cohort.groups, self.max_epochs, seed
        )
        self.offset_ = self._fit_offsets(dataset)
        return self

    def _make_dataset(self, X: Cohort) -> SequenceDataset:
        """Convert ``X`` to the network's input, with the fitted preprocessing."""
        sequences = self.input_.transform(X)
        return SequenceDataset.from_lengths(sequences.values, sequences.sizes)

    def _compute_class_weights(self, class_indices: NDArray[np.number]) -> NDArray[np.float32]:
        """Return a weight per class, scaled to a mean of 1 over the samples."""
        labels = self.classes_[class_indices]
        weights = compute_class_weight(self.class_weight, classes=self.classes_, y=labels)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise ValueError("class_weight must hold finite weights, none negative and not all 0.")
        return (weights / weights[class_indices].mean()).astype(np.float32)

    def _fit_offsets(self, dataset: SequenceDataset) -> NDArray[np.float32]:
        """Refit the intercepts, since minibatch noise biases a rare class's risk by a tenth."""
        if self.class_weight is not None:  # class weights shift the probabilities on purpose
            return np.zeros(1, dtype=np.float32)
        outputs = self._run_network(dataset)
        with reset_torch_modes():
            targets = torch.from_numpy(dataset.targets)
            loss = (
                CrossEntropyLoss(targets, self._get_output_count())
                if is_classifier(self)
                else SquaredErrorLoss(targets)
            )
            return fit_offsets(torch.from_numpy(outputs).T, loss).numpy()

    def _compute_outputs(self, X: CohortLike) -> NDArray[np.float32]:
        dataset = self._make_dataset(self._validate_predict_input(X))
        return self._run_network(dataset) + self.offset_

    def _run_network(self, dataset: SequenceDataset) -> NDArray[np.float32]:
        outputs = np.empty((len(dataset), self._get_output_count()), dtype=np.float32)
        with reset_torch_modes(self.net_.device):
            for sample_indices in self._make_inference_batches(dataset):
                batch_outputs = self.net_.evaluation_step(dataset[sample_indices])
                outputs[sample_indices] = batch_outputs.cpu().numpy()
        return outputs
