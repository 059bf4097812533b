"""BEHRT: masked-token pre-training, then fine-tuning."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np
from sklearn.base import clone
from torch import nn

from sklearn_caat._features import Preprocessor, Step
from sklearn_caat._networks import BEHRTNetwork, MaskedTokenNetwork, SequenceDataset
from sklearn_caat._persistence import register_storable
from sklearn_caat._validation import (
    CLASS_WEIGHT,
    FRACTION,
    Constraint,
    check_heads_divide_width,
    require_integer,
)
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._behrt_tokenizer import compute_vocabulary_size, tokenize_records
from sklearn_caat.estimators._labels import LogitClassifierMixin
from sklearn_caat.estimators._skorch import SelfSupervisedLoss, SupervisedSkorchEstimator
from sklearn_caat.estimators._types import ClassWeight, CohortLike

_MAX_COLUMNS = 1024


@register_storable("behrt-pretraining")
@dataclass(frozen=True, eq=False, repr=False)
class Pretraining:
    """The result of masked-token pre-training: vocabulary, weights and losses."""

    settings: dict[str, object]
    preprocessor: Preprocessor
    network: MaskedTokenNetwork
    history: dict[str, list[float]]

    def __sklearn_clone__(self) -> Self:
        return self  # fine-tuning copies the weights, so all clones can share them

    def __repr__(self) -> str:
        return f"Pretraining({self.network.arguments['n_tokens']} tokens)"


@dataclass(eq=False, repr=False)
class BEHRTClassifier(LogitClassifierMixin, SupervisedSkorchEstimator):
    """A reduced BEHRT: a transformer over tokens, pre-trained to predict masked tokens.

    A visit is a step. Its tokens are its categories and codes, and the decile of each number that
    it recorded. `pretrain` once and fit the result many times; otherwise ``fit`` first pre-trains
    on its own samples.

    Parameters
    ----------
    pretrained : optional
        Set by `pretrain`. It survives ``clone``, and ``fit`` never changes it.
    step : "auto", None, number or duration, default="auto"
        The length of a visit, as in `CAATEmbedder`.
    max_tokens : int, default=256
        Records whose visits hold more tokens lose their oldest ones, with a warning.
    width : int, default=64
    n_layers : int, default=2
    n_heads : int, default=4
    dropout : float, default=0.1
    pretrain_epochs : int, default=10
    max_epochs : int, default=15
        The maximum number of epochs of pre-training, and of fine-tuning.
    learning_rate : float, default=0.001
        The learning rate of both stages, after a linear warm-up over a tenth of their epochs.
    class_weight, batch_size, weight_decay, validation_fraction, patience, device, random_state
        As in `LSTMClassifier`, with batches of 16 and a weight decay of 0.01.

    Attributes
    ----------
    pretrained_
        The pre-trained model that was fine-tuned; its ``history`` holds the losses of pre-training.

    Examples
    --------
    >>> from sklearn_caat.datasets import make_cohort
    >>> simulated = make_cohort(30, random_state=0)
    >>> X, y = simulated.data, simulated.outcomes["died"]
    >>> behrt = BEHRTClassifier(pretrain_epochs=1, max_epochs=1).pretrain(X[:15])
    >>> clone(behrt).fit(X[15:], y[15:]).pretrained_ is behrt.pretrained
    True
    """

    _constraints: ClassVar[dict[str, Constraint]] = SupervisedSkorchEstimator._constraints | {
        "pretrained": Constraint(
            lambda value: value is None or isinstance(value, Pretraining),
            "None, or the value that BEHRTClassifier().pretrain(X) sets",
        ),
        "max_tokens": require_integer(2),
        "width": require_integer(1),
        "n_layers": require_integer(1),
        "n_heads": require_integer(1),
        "dropout": FRACTION,
        "pretrain_epochs": require_integer(0),
        "class_weight": CLASS_WEIGHT,
    }
    _accepts_sequences: ClassVar[bool] = False
    _warmup_fraction: ClassVar[float] = 0.1

    pretrained: Pretraining | None = None
    _: KW_ONLY
    step: Step = "auto"
    max_tokens: int = 256
    width: int = 64
    n_layers: int = 2
    n_heads: int = 4
    dropout: float = 0.1
    class_weight: ClassWeight = None
    pretrain_epochs: int = 10
    max_epochs: int = 15
    batch_size: int = 16
    learning_rate: float = 1e-3
    weight_decay: float = 0.01

    def pretrain(self, X: CohortLike) -> Self:
        """Pre-train on unlabelled samples, and return an unfitted clone that holds the result.

        Exclude from ``X`` the patients on which the model will be evaluated.
        """
        temporary_model = clone(self)  # validating the input sets fitted attributes
        cohort = temporary_model._validate_fit_input(X)
        pretraining, _ = temporary_model._run_pretraining(cohort, temporary_model._draw_seed())
        return clone(self).set_params(pretrained=pretraining)

    def _run_pretraining(self, X: Cohort, seed: int) -> tuple[Pretraining, SequenceDataset]:
        """Return the result of pre-training on ``X``, and the tokens of the samples of ``X``."""
        check_heads_divide_width(self.width, self.n_heads)
        preprocessed = Preprocessor.fit_for_steps(
            X, max_columns=_MAX_COLUMNS, scaling="rank", step=self.step
        )
        preprocessor = preprocessed.preprocessor
        dataset = tokenize_records(preprocessed, self.max_tokens)
        build_network = partial(
            MaskedTokenNetwork,
            width=int(self.width),
            n_layers=int(self.n_layers),
            n_heads=int(self.n_heads),
            n_tokens=compute_vocabulary_size(preprocessor.columns),
            dropout=float(self.dropout),
        )
        groups = preprocessed.X.groups
        net, losses = self._train_network(
            build_network, SelfSupervisedLoss, dataset, groups, self.pretrain_epochs, seed
        )
        training_losses, validation_losses = losses.T
        history = {
            "train_loss": training_losses.tolist(),
            "valid_loss": validation_losses[~np.isnan(validation_losses)].tolist(),
        }
        if len(preprocessed.X) < len(X):  # pre-training used only each record's longest prefix
            dataset = tokenize_records(preprocessed.expand_to_samples(X), self.max_tokens)
        settings = self._get_architecture_parameters()
        return Pretraining(settings, preprocessor, net.module_.cpu(), history), dataset

    def _get_architecture_parameters(self) -> dict[str, object]:
        """Return the parameters that must be equal in pre-training and fine-tuning."""
        return {
            "step": self.step,
            "width": self.width,
            "n_layers": self.n_layers,
            "n_heads": self.n_heads,
        }

    def _fit_preprocessor(self, X: Cohort, seed: int) -> SequenceDataset:
        if self.pretrained is None:
            self.pretrained_, dataset = self._run_pretraining(X, seed)
            return dataset
        if self.pretrained.settings != self._get_architecture_parameters():
            raise ValueError(
                f"This model was pre-trained with {self.pretrained.settings}. To change those "
                "parameters, call pretrain again."
            )
        self.pretrained_ = self.pretrained
        return self._make_dataset(X)

    def _make_dataset(self, X: Cohort) -> SequenceDataset:
        return tokenize_records(self._get_preprocessor().transform(X), self.max_tokens)

    def _get_preprocessor(self) -> Preprocessor:
        return self.pretrained_.preprocessor

    def _build_network(self) -> nn.Module:
        pretrained_network = self.pretrained_.network
        arguments = dict(pretrained_network.arguments)
        arguments["dropout"] = float(self.dropout)
        network = BEHRTNetwork(self._get_output_count(), **arguments)
        network.encoder.load_state_dict(pretrained_network.encoder.state_dict())
        return network
