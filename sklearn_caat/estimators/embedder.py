"""`CAATEmbedder`, which connects a cohort's features to the network."""

import copy
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_is_fitted

from sklearn_caat._features import (
    PreprocessedCohort,
    Preprocessor,
    Recipe,
    Step,
    TextEncoder,
    select_longest_prefixes,
)
from sklearn_caat._io import make_feature_names
from sklearn_caat._networks import CAAT, reset_torch_modes, select_device
from sklearn_caat._ragged import split_into_chunks
from sklearn_caat._records import to_list
from sklearn_caat._training import (
    VERBOSE_CONSTRAINT,
    Checkpoint,
    DistributedContext,
    Trainer,
    build_network,
    initialize_token_embeddings,
    make_data_loaders,
    run_training,
    select_epoch_count,
    select_width,
)
from sklearn_caat._validation import (
    BOOLEAN,
    FRACTION,
    POSITIVE_NUMBER,
    Constraint,
    check_arguments,
    require_any,
    require_integer,
    require_one_of,
)
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._base import CohortEstimator, rollback_on_error
from sklearn_caat.estimators._embedding import compute_embeddings
from sklearn_caat.estimators._forecast import make_forecast_table
from sklearn_caat.estimators._input import to_cohort
from sklearn_caat.estimators._output import SequenceTransformerMixin, make_history_table
from sklearn_caat.estimators._persistence import PersistenceMixin, register_estimator
from sklearn_caat.estimators._types import CohortLike, RandomStateLike

_PAPER_PARAMETERS: dict[str, Any] = {
    "recipe": "paper",
    "step": None,
    "max_epochs": 20,
    "learning_rate": 3e-3,
    "validation_fraction": 0.1,
}
_WARM_START_RATE_DIVISOR = 3  # the full learning rate would erase much of what was learned
_EVENTS_PER_EMPTY_SAMPLE = 8  # in a chunk's size, since a sample without events has output too


@dataclass
class _PretrainingPlan:
    """What the processes of a distributed fit must agree on, besides the preprocessor."""

    epoch_count: int
    seed: int
    checkpoint_state: dict[str, Any] | None  # of an interrupted fit, from which this one resumes


@register_estimator
@dataclass(eq=False, repr=False, kw_only=True)
class CAATEmbedder(PersistenceMixin, SequenceTransformerMixin, CohortEstimator):
    """Embed each step of every record, with a network pre-trained to reconstruct and forecast it.

    Parameters
    ----------
    step : "auto", number, duration or None, default="auto"
        The length of a step. ``"auto"`` gives the median subject about 12, or one per visit where
        visits are few. ``None`` keeps every time point.
    width : int or "auto", default="auto"
        The width of each modality inside the network: 96 for one, 64 for up to three, or else 48.
    modalities : list of str, optional
        The modalities to use, by default all. Static covariates are always used.
    cross_attention : bool, default=True
        Whether modalities attend to each other.
    objective : {"forecast", "reconstruct"}, default="forecast"
    recipe : {"default", "paper"}, default="default"
        Which inputs, normalisation and targets to use; see `from_paper`.
    text_encoder : scikit-learn transformer, optional
        Turns a list of notes into vectors, to read in place of words. It is cloned and fitted.
    max_epochs : int or "auto", default="auto"
        ``"auto"`` trains smaller cohorts for more epochs. 0 leaves the network untrained.
    batch_size : int, default=64
        The maximum number of subjects in one forward pass.
    learning_rate : float, default=6e-3
        The peak of the learning rate schedule.
    validation_fraction : float, default=0.05
        The fraction of patients held out to select the best epoch.
    warm_start : bool, default=False
        Continue from the fitted network, at a third of ``learning_rate``, keeping its
        variables, modalities, scales and step. The network's architecture may not change.
    checkpoint : path, optional
        A file written after each epoch, from which an interrupted ``fit`` resumes.
    device : str, default="auto"
        ``"auto"`` selects a GPU if there is one.
    distributed : bool, default=False
        Train one model across the processes of ``torchrun``. Otherwise each fits its own.
    verbose : bool or "auto", default="auto"
        ``"auto"`` shows the progress of long fits on a terminal or in a notebook.
    random_state : int or None, default=None

    Attributes
    ----------
    step_ : float, Timedelta or None
        The selected step length.
    history_ : DataFrame
        Each epoch's training and validation loss.
    schema_ : Schema
        How the training table was read, with the ``decimal_mark`` and ``date_order`` inferred.
    modalities_ : dict
        The network's modalities and their columns. Codes and words share one, such as
        ``"text_terms_0"``. With more than 16 variables, modalities are split into parts such as
        ``"labs/lead"``.

    Examples
    --------
    Patients may have different numbers of visits, and values may be missing.

    >>> visits = pd.DataFrame({"id": [1, 1, 1, 2], "day": [0, 2, 9, 4], "hr": [71, None, 88, 64]})
    >>> visits["sbp"] = [120, 124, 131, None]
    >>> X = Cohort.from_wide(visits, subject="id", time="day")
    >>> CAATEmbedder(random_state=0).fit_transform(X).lengths
    array([3, 1])
    """

    _constraints: ClassVar[dict[str, Constraint]] = {
        "width": require_any(require_one_of("auto"), require_integer(4)),
        "cross_attention": BOOLEAN,
        "objective": require_one_of("forecast", "reconstruct"),
        "recipe": require_one_of("default", "paper"),
        "text_encoder": Constraint(
            lambda value: value is None or hasattr(value, "transform"), "None or a transformer"
        ),
        "max_epochs": require_any(require_one_of("auto"), require_integer(0)),
        "batch_size": require_integer(1),
        "learning_rate": POSITIVE_NUMBER,
        "validation_fraction": FRACTION,
        "warm_start": BOOLEAN,
        "distributed": BOOLEAN,
        "verbose": VERBOSE_CONSTRAINT,
    }

    step: Step = "auto"
    width: int | str = "auto"
    modalities: list[str] | None = None
    cross_attention: bool = True
    objective: str = "forecast"
    recipe: Recipe = "default"
    text_encoder: TextEncoder | None = None
    max_epochs: int | str = "auto"
    batch_size: int = 64
    learning_rate: float = 6e-3
    validation_fraction: float = 0.05
    warm_start: bool = False
    checkpoint: str | os.PathLike[str] | None = None
    device: str = "auto"
    distributed: bool = False
    verbose: bool | str = "auto"
    random_state: RandomStateLike = None

    @classmethod
    def from_paper(cls, **overrides: Any) -> Self:
        """Return an embedder with the published settings.

        Every time point is a step, of which the latest 200 are kept. Values are z-scored and
        carried forward, there is no input projection, normalisation follows each sublayer, and the
        loss covers the last two steps only. Attention is bidirectional, so a step's embedding
        depends on later steps: truncate records at the prediction time first.

        Examples
        --------
        >>> CAATEmbedder.from_paper(max_epochs=5).step is None
        True
        """
        return cls(**(_PAPER_PARAMETERS | overrides))

    def fit(self, X: CohortLike, y: ArrayLike | None = None) -> Self:
        """Pre-train on ``X``. Labels are validated, and otherwise ignored."""
        self._fit_and_preprocess(X, y)
        return self

    def fit_transform(self, X: CohortLike, y: ArrayLike | None = None) -> Cohort:
        """Pre-train on ``X`` and embed it, encoding its notes once for both."""
        return self._embed(self._fit_and_preprocess(X, y))

    @rollback_on_error
    def _fit_and_preprocess(self, X: CohortLike, y: ArrayLike | None = None) -> PreprocessedCohort:
        """Fit the preprocessor, build the network and pre-train it. Return ``X``, preprocessed."""
        if self._is_warm_start():
            self._check_warm_start(X)
        cohort = self._validate_fit_input(X, y)
        context = DistributedContext.start(self.device, self.distributed)
        checkpoint = None
        if self.checkpoint is not None and context.rank == 0:  # other ranks may lack its disk
            checkpoint = Checkpoint(self.checkpoint)
        seed = self._draw_seed()

        preprocessed = self._fit_preprocessor(cohort)
        plan = self._plan_pretraining(preprocessed, seed, checkpoint)
        if context.world_size > 1:  # every process adopts the results of rank 0
            preprocessor, plan = context.all_gather((preprocessed.preprocessor, plan))[0]
            preprocessed = preprocessor.transform(select_longest_prefixes(cohort))
        with reset_torch_modes(context.device):
            network = self._build_network(preprocessed, plan.seed)
            losses = self._pretrain(network, preprocessed, plan, context, checkpoint)

        preprocessed = preprocessed.expand_to_samples(cohort)
        self.input_: Preprocessor = preprocessed.preprocessor
        self.network_: CAAT = network
        self.losses_: NDArray[np.float64] = losses
        self.selected_modalities_ = self._get_sorted_modalities()
        self.time_axis_ = cohort.clock
        self.profile_ = preprocessed.compute_profile()
        return preprocessed

    def _fit_preprocessor(self, X: Cohort) -> PreprocessedCohort:
        """Fit the preprocessor, or reuse it on a warm start, and apply it to each record once."""
        if self._is_warm_start():
            return self.input_.transform(select_longest_prefixes(X))
        return Preprocessor.fit_for_encoder(
            X,
            recipe=self.recipe,
            step=self.step,
            modalities=self.modalities,
            text_encoder=self.text_encoder,
        )

    def _build_network(self, preprocessed: PreprocessedCohort, seed: int) -> CAAT:
        """Return a new network, or a copy of the fitted one on a warm start."""
        if self._is_warm_start():
            return copy.deepcopy(self.network_)
        width = select_width(preprocessed) if self.width == "auto" else int(self.width)
        return build_network(
            preprocessed,
            self.objective,
            seed,
            width=width,
            cross_attention=bool(self.cross_attention),
        )

    def _pretrain(
        self,
        network: CAAT,
        preprocessed: PreprocessedCohort,
        plan: _PretrainingPlan,
        context: DistributedContext,
        checkpoint: Checkpoint | None,
    ) -> NDArray[np.float64]:
        """Train ``network`` in place, and return ``(epochs, 2)`` training and validation losses."""
        if plan.epoch_count == 0:
            return np.empty((0, 2))
        training_loader, validation_loader = make_data_loaders(
            preprocessed, self.objective, self.validation_fraction, plan.seed, context
        )
        has_trained_weights = self._is_warm_start() and len(self.losses_) > 0
        if plan.checkpoint_state is None and not has_trained_weights:
            initialize_token_embeddings(network, training_loader)
        learning_rate = self.learning_rate
        if self._is_warm_start():
            learning_rate /= _WARM_START_RATE_DIVISOR
        trainer = Trainer(
            network, plan.epoch_count, self.batch_size, learning_rate, plan.seed, context
        )
        if plan.checkpoint_state is not None:
            trainer.load_state_dict(plan.checkpoint_state)
        return run_training(trainer, training_loader, validation_loader, self.verbose, checkpoint)

    def _plan_pretraining(
        self, preprocessed: PreprocessedCohort, seed: int, checkpoint: Checkpoint | None
    ) -> _PretrainingPlan:
        """Select the number of epochs, and load any state that an interrupted fit has left."""
        if self.max_epochs == "auto":
            epoch_count = select_epoch_count(preprocessed)
        else:
            epoch_count = int(self.max_epochs)
        state = None
        if checkpoint is not None:
            state = checkpoint.read((self._get_checkpoint_key(), preprocessed.get_fingerprint()))
        return _PretrainingPlan(epoch_count, seed if state is None else state["seed"], state)

    def _get_checkpoint_key(self) -> dict[str, str]:
        """Return the parameters that a resumed fit must share with the interrupted one."""
        ignored_names = {"checkpoint", "device", "distributed", "verbose", "text_encoder"}
        if not isinstance(self.random_state, Integral):
            ignored_names.add("random_state")  # a generator has advanced; the file holds the seed
        parameters = self.get_params(deep=False)
        return {name: repr(parameters[name]) for name in parameters.keys() - ignored_names}

    def _is_warm_start(self) -> bool:
        return self.warm_start and self.__sklearn_is_fitted__()

    def _check_warm_start(self, X: CohortLike) -> None:
        """Raise if a parameter, or the width of an array, conflicts with the fitted network."""
        config = self.network_.config
        fitted_architecture = {
            "width": config.width,
            "cross_attention": config.cross_attention,
            "objective": config.objective,
            "recipe": self.input_.channels.recipe,
        }
        parameters = self.get_params(deep=False)
        for name, fitted_value in fitted_architecture.items():
            if parameters[name] not in (fitted_value, "auto"):
                _raise_warm_start_error(name, fitted_value)
        if self._get_sorted_modalities() != self.selected_modalities_:
            _raise_warm_start_error("modalities", self.selected_modalities_)
        if self.step != "auto" and not self._is_step_as_fitted():
            _raise_warm_start_error("step", self.step_)
        _, feature_count = to_cohort(X)
        self._check_feature_count(feature_count)

    def _get_sorted_modalities(self) -> list[str] | None:
        return None if self.modalities is None else sorted(to_list(self.modalities))

    def _is_step_as_fitted(self) -> bool:
        bin_width = self.input_.bin_width
        if self.step is None or bin_width is None:
            return self.step is None and bin_width is None
        return math.isclose(self.time_axis_.encode_duration(self.step, "step"), bin_width)

    def transform(self, X: CohortLike) -> Cohort:
        """Embed every step.

        Returns
        -------
        Cohort
            Of float32 steps. ``np.asarray`` of it is ``(subjects, steps, width)``, with NaN after
            each record's end; ``to_frame()`` gives a row per step.
        """
        cohort = self._validate_predict_input(X)
        return self._embed(self.input_.transform(cohort))

    def iter_transform(
        self, X: CohortLike, *, chunk_size: int = 2**18, truncate: bool = True
    ) -> Iterator[Cohort]:
        """Embed ``X`` in consecutive chunks of samples, for embeddings that do not fit in memory.

        Parameters
        ----------
        X : Cohort
            Validated once as a whole, since a chunk may have too few patients to detect drift.
        chunk_size : int, default=262144
            The approximate number of events in a chunk. An event takes up to a kilobyte of output.
        truncate : bool, default=True
            Whether to truncate records to the window of ``fit``, as `transform` does.

        Yields
        ------
        Cohort
            As from `transform`.
        """
        check_is_fitted(self)
        check_arguments(require_integer(1), chunk_size=chunk_size)
        cohort = self._convert_predict_input(X)
        if truncate:
            cohort = self._truncate_to_window(cohort)
        preprocessed = self.input_.transform(cohort)
        sample_sizes = cohort.events.sizes + _EVENTS_PER_EMPTY_SAMPLE
        for sample_indices in split_into_chunks(sample_sizes, chunk_size):
            yield self._embed(preprocessed.take(sample_indices))

    def _embed(self, preprocessed: PreprocessedCohort) -> Cohort:
        embeddings = compute_embeddings(
            self.network_,
            preprocessed,
            self.get_feature_names_out(),
            self._select_inference_device(),
            self.batch_size,
        )
        return preprocessed.X.with_steps({"caat": embeddings})

    def forecast(self, X: CohortLike) -> pd.DataFrame:
        """Predict each sample's next two steps with the decoder.

        Returns
        -------
        DataFrame
            Indexed by sample and ``ahead`` (1 or 2). A numeric variable's column is its typical
            value over the step, in its original units; a category's is its expected proportion; a
            common code's is the probability that the step has it.

        Examples
        --------
        >>> from sklearn_caat.datasets import make_cohort
        >>> X = make_cohort(40, random_state=0).data
        >>> embedder = CAATEmbedder(max_epochs=1, random_state=0).fit(X)
        >>> embedder.forecast(X[:3])["heart_rate"].shape
        (6,)
        """
        cohort = self._validate_predict_input(X)
        if self.network_.config.objective != "forecast":
            raise ValueError("This embedder learned to reconstruct. Fit with objective='forecast'.")
        device = self._select_inference_device()
        preprocessed = self.input_.transform(cohort)
        return make_forecast_table(self.network_, preprocessed, device, self.batch_size)

    def _select_inference_device(self) -> torch.device:
        return select_device(self.device, fall_back=True)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return the names of the embedding's dimensions."""
        check_is_fitted(self)
        return make_feature_names("caat", self.network_.config.n_outputs)

    @property
    def step_(self) -> float | pd.Timedelta | None:
        bin_width = self.input_.bin_width
        return None if bin_width is None else self.time_axis_.decode_duration(bin_width)

    @property
    def modalities_(self) -> dict[str, list[str]]:
        column_names = self.input_.columns.name
        modalities = self.input_.channels.modalities
        return {name: column_names[indices].tolist() for name, indices in modalities.items()}

    @property
    def history_(self) -> pd.DataFrame:
        return make_history_table(self.losses_)

    def _get_preprocessor(self) -> Preprocessor:
        return self.input_

    def __sklearn_is_fitted__(self) -> bool:
        return "network_" in vars(self)


def _raise_warm_start_error(parameter_name: str, fitted_value: object) -> None:
    raise ValueError(
        f"warm_start continues a network with {parameter_name}={fitted_value!r}. Keep that "
        "value, or train a new network with warm_start=False."
    )
