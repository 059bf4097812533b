"""The base class of the three predictors: a stacked ensemble over one pre-trained embedder."""

import copy
import warnings
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from sklearn_caat._ensemble import (
    FineTuningSettings,
    LearnerInputs,
    TrainingData,
    compute_gain,
    compute_network_outputs,
    fit_base_learners,
    fit_stacking_weights,
    make_fold_weights,
)
from sklearn_caat._features import (
    PreprocessedCohort,
    Preprocessor,
    TableScaler,
    apply_preprocessors,
    select_longest_prefixes,
)
from sklearn_caat._networks import Loss, reset_torch_modes, select_device
from sklearn_caat._training import (
    VERBOSE_CONSTRAINT,
    DistributedContext,
    is_same_cohort,
    select_epoch_count,
)
from sklearn_caat._validation import (
    POSITIVE_NUMBER,
    Constraint,
    require_any,
    require_integer,
    require_one_of,
)
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._base import CohortEstimator, rollback_on_error
from sklearn_caat.estimators._persistence import PersistenceMixin
from sklearn_caat.estimators.embedder import CAATEmbedder
from sklearn_caat.estimators.summary import SummaryFeatures

_SUMMARY_CHUNK_SIZE = 4096  # samples whose summary features are in memory together
_MIN_GAIN = 2.0  # in nats; tuning on the folds gains this much from noise
_PRETRAINING_EPOCHS_PER_FINE_TUNING_EPOCH = 3


@dataclass
class Targets:
    """The labels of the samples that have one, and a positive weight."""

    sample_indices: NDArray[np.integer]
    strata: NDArray[np.integer]
    loss: Loss  # of the base learners
    stacking_loss: Loss


@dataclass(eq=False, repr=False)
class BaseStackingPredictor(PersistenceMixin, CohortEstimator):
    """Fit the base learners of `sklearn_caat._ensemble` out of fold, and weight their outputs."""

    _score_name: ClassVar[str]
    _constraints: ClassVar[dict[str, Constraint]] = {
        "n_copies": require_integer(2),
        "max_epochs": require_any(require_one_of("auto"), require_integer(0)),
        "learning_rate": POSITIVE_NUMBER,
        "verbose": VERBOSE_CONSTRAINT,
    }

    embedder: CAATEmbedder | FrozenEstimator | None = None
    _: KW_ONLY
    n_copies: int = 4
    max_epochs: int | str = "auto"
    learning_rate: float = 4e-3
    device: str = "auto"
    verbose: bool | str = "auto"
    random_state: int | np.random.RandomState | None = None

    @abstractmethod
    def _encode_targets(
        self, y: ArrayLike, sample_mask: NDArray[np.bool_], groups: NDArray
    ) -> Targets:
        """Validate and encode the labels of the samples in ``sample_mask``."""

    @abstractmethod
    def _score_outputs(self, outputs: NDArray, labels: NDArray, sample_weight: NDArray) -> float:
        """Return the score that `_score_name` names, for ``(samples, outputs)``."""

    def _fit_link(self, outputs: Tensor, targets: Targets, sample_weight: Tensor) -> None:
        """Fit whatever else maps the ensemble's out-of-fold ``outputs`` to predictions."""

    @rollback_on_error
    def fit(
        self, X: Cohort | ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Pre-train unless the embedder is frozen, then fit and stack the base learners.

        A sample whose label is missing, or whose weight is 0, is used for pre-training only. Only
        the ratios of weights matter.
        """
        cohort = self._validate_fit_input(X, y)
        weights = _validate_sample_weight(cohort, sample_weight)
        label_name = getattr(y, "name", None)
        self.label_name_ = label_name if isinstance(label_name, str) else None
        self.embedder_ = self._copy_embedder(cohort)
        context = DistributedContext.start(self.device, self.embedder_.distributed)
        seed = context.all_gather(self._draw_seed())[0]
        with reset_torch_modes(context.device):
            targets = self._encode_targets(y, weights > 0, cohort.groups)
            data = self._prepare_training_data(cohort, targets, weights, context, seed)
            self.base_learners_, out_of_fold = fit_base_learners(data)
            self._stack_learners(out_of_fold, targets, data.fold_weights)
        return self

    def _copy_embedder(self, X: Cohort) -> CAATEmbedder:
        """Return a copy of the ``embedder`` parameter, which is fitted only if it was frozen."""
        self._check_embedder_is_clonable()
        is_frozen = isinstance(self.embedder, FrozenEstimator)
        embedder = (
            self.embedder.estimator if isinstance(self.embedder, FrozenEstimator) else self.embedder
        )
        if embedder is None:
            has_history = select_longest_prefixes(X).lengths.max() > 1
            objective = "forecast" if has_history else "reconstruct"
            return CAATEmbedder(objective=objective, device=self.device, verbose=self.verbose)
        if not isinstance(embedder, CAATEmbedder) or is_frozen != embedder.__sklearn_is_fitted__():
            raise ValueError(
                "embedder must be None, an unfitted CAATEmbedder, or a fitted one inside "
                "FrozenEstimator."
            )
        if not is_frozen:
            return clone(embedder)
        embedder._check_feature_count(getattr(self, "n_features_in_", None))
        return copy.deepcopy(embedder)

    def _check_embedder_is_clonable(self) -> None:
        if isinstance(self.embedder, CAATEmbedder) and self.embedder.__sklearn_is_fitted__():
            raise ValueError(
                "embedder is fitted, and cloning would discard its pre-training. Pass "
                "FrozenEstimator(embedder) to start from it, or an unfitted one to pre-train anew."
            )

    def _prepare_training_data(
        self,
        X: Cohort,
        targets: Targets,
        sample_weight: NDArray[np.float64],
        context: DistributedContext,
        seed: int,
    ) -> TrainingData:
        """Make the folds, fit the summary features and pre-train the embedder."""
        sample_indices = targets.sample_indices
        self._record_training_patients(X, sample_indices)
        groups = X.groups[sample_indices]
        fold_weights = make_fold_weights(
            groups, targets.strata, sample_weight[sample_indices], self.n_copies, seed
        )
        label_data = np.append(targets.loss.labels.numpy(), fold_weights.numpy())
        if not all(np.array_equal(label_data, other) for other in context.all_gather(label_data)):
            _raise_distributed_mismatch_error()
        summary_table = self._fit_summaries(X, sample_indices)
        records = self._pretrain_embedder(X, seed)
        if not is_same_cohort(records, context):
            _raise_distributed_mismatch_error()
        records = records.take(sample_indices)
        fine_tuning = FineTuningSettings(
            pretrained_network=self.embedder_.network_,
            epoch_count=self._select_epoch_count(records),
            batch_size=self.embedder_.batch_size,
            learning_rate=self.learning_rate,
            context=context,
            verbose=self.verbose,
        )
        return TrainingData(records, summary_table, targets.loss, fold_weights, seed, fine_tuning)

    def _fit_summaries(self, X: Cohort, sample_indices: NDArray[np.integer]) -> Tensor:
        """Return the scaled ``(features, samples)`` table of the samples at ``sample_indices``."""
        summary = SummaryFeatures(modalities=self.embedder_.modalities)
        records = summary._fit_and_preprocess(X)
        table = summary._transform_preprocessed(records.take(sample_indices))
        self.summary_: SummaryFeatures | None = summary  # None in models of format 1
        self.profile_ = records.compute_profile()
        self.scale_ = TableScaler.fit(table, summary.get_feature_names_out())
        return torch.from_numpy(self.scale_(table)).T.contiguous()

    def _pretrain_embedder(self, X: Cohort, seed: int) -> PreprocessedCohort:
        """Fit ``embedder_`` unless it is frozen, and return its input."""
        if self.embedder_.__sklearn_is_fitted__():
            return self.embedder_.input_.transform(X)
        if self.embedder_.random_state is None:
            self.embedder_.random_state = seed
        return self.embedder_._fit_and_preprocess(X)

    def _select_epoch_count(self, records: PreprocessedCohort) -> int:
        if self.max_epochs != "auto":
            return int(self.max_epochs)
        return max(
            1, round(select_epoch_count(records) / _PRETRAINING_EPOCHS_PER_FINE_TUNING_EPOCH)
        )

    def _stack_learners(self, out_of_fold: Tensor, targets: Targets, fold_weights: Tensor) -> None:
        """Fit the learners' weights from their ``(learners, outputs, samples)``, and score each."""
        loss = targets.stacking_loss
        learner_weights, offsets = fit_stacking_weights(out_of_fold, loss, fold_weights)
        self.learner_weights_ = learner_weights.numpy()
        self.offset_ = offsets.numpy()

        labels = loss.labels.numpy()
        sample_weight = fold_weights[-1].numpy()
        scores = [
            self._score_outputs(item.T.numpy(), labels, sample_weight) for item in out_of_fold
        ]
        # A learner whose outputs hardly vary contributes nothing, whatever its weight.
        output_stds = out_of_fold.std(dim=2).mean(dim=1)
        contributions = (learner_weights * output_stds).numpy().astype(float) + 1e-12
        self.learner_scores_ = np.column_stack([scores, contributions / contributions.sum()])

        stacked = (learner_weights[:, None, None] * out_of_fold).sum(dim=0) + offsets[:, None]
        self._fit_link(stacked, targets, fold_weights[-1])
        if compute_gain(stacked, loss, fold_weights) < _MIN_GAIN:
            warnings.warn(
                "Out of fold, the model predicts no better than a constant. Check that y is paired "
                "with the right records, or give more labelled patients; members_ has the scores.",
                stacklevel=4,
            )

    def _compute_outputs(self, X: Cohort | ArrayLike) -> NDArray[np.float32]:
        """Return the weighted sum of the base learners' ``(samples, outputs)``."""
        cohort = self._validate_predict_input(X)
        preprocessors = [self.embedder_.input_]
        if self.summary_ is not None:
            preprocessors.append(self.summary_.input_)
        preprocessed = apply_preprocessors(preprocessors, cohort)
        networks = [item for learner in self.base_learners_ for item in learner.get_networks()]
        device = select_device(self.device, fall_back=True)
        network_outputs = compute_network_outputs(
            networks, preprocessed[0], self.embedder_.batch_size, device
        )
        outputs = np.empty_like(network_outputs[0])
        chunk_count = len(cohort) // _SUMMARY_CHUNK_SIZE + 1
        for indices in np.array_split(np.arange(len(cohort)), chunk_count):
            chunk_outputs = (array[indices] for array in network_outputs)
            inputs = LearnerInputs(
                summaries=self._compute_summaries(preprocessed[-1].take(indices)),
                network_outputs=dict(zip(networks, chunk_outputs, strict=True)),
            )
            learner_outputs = np.array([learner.predict(inputs) for learner in self.base_learners_])
            weighted_outputs = self.learner_weights_[:, None, None] * learner_outputs
            outputs[indices] = weighted_outputs.sum(axis=0) + self.offset_
        return outputs

    def _compute_summaries(self, records: PreprocessedCohort) -> NDArray[np.float32]:
        if self.summary_ is None:
            return np.empty((0, 0), dtype=np.float32)
        return self.scale_(self.summary_._transform_preprocessed(records))

    @property
    def members_(self) -> pd.DataFrame:
        check_is_fitted(self)
        index = pd.Index([learner.name for learner in self.base_learners_], name="member")
        return pd.DataFrame(self.learner_scores_, index, [self._score_name, "weight"])

    def describe_inputs(self) -> pd.DataFrame:
        """List the variables that the model reads; see `CAATEmbedder.describe_inputs`."""
        check_is_fitted(self)
        embedder_inputs = self.embedder_.describe_inputs()
        if self.summary_ is None:
            return embedder_inputs
        summary_inputs = super().describe_inputs()
        # A frozen embedder may know other variables. Those that it has only as a hash are omitted.
        names = embedder_inputs.index
        is_redundant = names.isin(summary_inputs.index) | names.str.startswith("#")
        return pd.concat([summary_inputs, embedder_inputs[~is_redundant]])

    def _get_window(self) -> dict[str, float | None]:
        return self.schema_.window

    def _get_preprocessor(self) -> Preprocessor | None:
        if not self.__sklearn_is_fitted__():
            return None
        return self.embedder_.input_ if self.summary_ is None else self.summary_.input_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "base_learners_")

    def __sklearn_clone__(self) -> Self:
        self._check_embedder_is_clonable()  # a search clones before it fits, hiding the mistake
        return super().__sklearn_clone__()


def _validate_sample_weight(X: Cohort, sample_weight: ArrayLike | None) -> NDArray[np.float64]:
    if sample_weight is None:
        return np.ones(len(X))
    weights = check_array(sample_weight, dtype=float, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (len(X),) or weights.min() < 0 or not weights.any():
        raise ValueError(
            f"sample_weight must hold a weight for each of the {len(X)} samples, none negative and "
            "not all zero."
        )
    X.check_label_order(sample_weight, "sample_weight")
    return weights


def _raise_distributed_mismatch_error() -> None:
    # Otherwise each process would fit different heads and weights around one shared encoder.
    raise ValueError(
        "The embedder has distributed=True, so every process must fine-tune on the same X and y. "
        "To fit a model in each process, set the embedder's distributed=False."
    )
