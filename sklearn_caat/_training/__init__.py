"""Building, training and applying networks on preprocessed cohorts."""

from sklearn_caat._training._best_epoch import BestEpochTracker
from sklearn_caat._training._checkpoint import Checkpoint
from sklearn_caat._training._data_loader import ShardLoader, is_same_cohort, make_data_loaders
from sklearn_caat._training._defaults import select_epoch_count, select_width
from sklearn_caat._training._distributed import DistributedContext
from sklearn_caat._training._inference import map_chunks, split_prefix_chunks
from sklearn_caat._training._network_factory import build_network, initialize_token_embeddings
from sklearn_caat._training._progress import VERBOSE_CONSTRAINT
from sklearn_caat._training._run import run_training
from sklearn_caat._training._trainer import Trainer

__all__ = [
    "VERBOSE_CONSTRAINT",
    "BestEpochTracker",
    "Checkpoint",
    "DistributedContext",
    "ShardLoader",
    "Trainer",
    "build_network",
    "initialize_token_embeddings",
    "is_same_cohort",
    "make_data_loaders",
    "map_chunks",
    "run_training",
    "select_epoch_count",
    "select_width",
    "split_prefix_chunks",
]
