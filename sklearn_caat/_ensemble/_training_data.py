"""What every base learner is fitted on."""

from dataclasses import dataclass

from torch import Tensor

from sklearn_caat._features import PreprocessedCohort
from sklearn_caat._networks import CAAT, Loss
from sklearn_caat._training import DistributedContext


@dataclass(frozen=True)
class FineTuningSettings:
    pretrained_network: CAAT
    epoch_count: int
    batch_size: int
    learning_rate: float
    context: DistributedContext
    verbose: bool | str


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The labelled samples, as the network's input and as a table of scaled summary features."""

    records: PreprocessedCohort
    summary_table: Tensor
    loss: Loss
    fold_weights: Tensor
    seed: int
    fine_tuning: FineTuningSettings
