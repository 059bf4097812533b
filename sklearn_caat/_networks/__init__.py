"""The torch modules and their batches. They use no pandas, scikit-learn or cohort objects.

Start with `_paper`, the published network, and then `_causal`, the default one.
"""

from sklearn_caat._networks._baselines import (
    AutoencoderNetwork,
    LSTMNetwork,
    OvONetwork,
    TARNNNetwork,
)
from sklearn_caat._networks._batches import SequenceDataset, make_padding_mask
from sklearn_caat._networks._behrt import (
    AGE_BUCKET_COUNT,
    CLS,
    SEP,
    SPECIAL_TOKEN_COUNT,
    BEHRTNetwork,
    MaskedTokenNetwork,
)
from sklearn_caat._networks._caat import CAAT
from sklearn_caat._networks._config import EncoderConfig
from sklearn_caat._networks._device import (
    CPU,
    copy_to_device,
    list_usable_devices,
    make_thread_pool,
    reset_torch_modes,
    select_device,
)
from sklearn_caat._networks._interfaces import TrainableNetwork
from sklearn_caat._networks._losses import (
    MAX_LOG_HAZARD_RATIO,
    CoxLoss,
    CrossEntropyLoss,
    GroupedTimeLoss,
    Loss,
    SquaredErrorLoss,
)
from sklearn_caat._networks._modules import SeededInitMode, set_generator
from sklearn_caat._networks._predictor import FineTuningObjective, PredictionNetwork
from sklearn_caat._networks._sequences import Batch, Sequences
from sklearn_caat._networks._token_batches import TokenSequences

__all__ = [
    "AGE_BUCKET_COUNT",
    "CAAT",
    "CLS",
    "CPU",
    "MAX_LOG_HAZARD_RATIO",
    "SEP",
    "SPECIAL_TOKEN_COUNT",
    "AutoencoderNetwork",
    "BEHRTNetwork",
    "Batch",
    "CoxLoss",
    "CrossEntropyLoss",
    "EncoderConfig",
    "FineTuningObjective",
    "GroupedTimeLoss",
    "LSTMNetwork",
    "Loss",
    "MaskedTokenNetwork",
    "OvONetwork",
    "PredictionNetwork",
    "SeededInitMode",
    "SequenceDataset",
    "Sequences",
    "SquaredErrorLoss",
    "TARNNNetwork",
    "TokenSequences",
    "TrainableNetwork",
    "copy_to_device",
    "list_usable_devices",
    "make_padding_mask",
    "make_thread_pool",
    "reset_torch_modes",
    "select_device",
    "set_generator",
]
