"""A trainer is run to completion, with a progress bar and checkpoints."""

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._training._checkpoint import Checkpoint
from sklearn_caat._training._data_loader import ShardLoader
from sklearn_caat._training._progress import make_progress_bar
from sklearn_caat._training._trainer import Trainer


def run_training(
    trainer: Trainer,
    training: ShardLoader,
    validation: ShardLoader | None,
    verbose: int | str,
    checkpoint: Checkpoint | None = None,
    label: str = "Pre-training",
) -> NDArray[np.float64]:
    """Train the remaining epochs, and return every epoch's training and validation loss.

    The model is left on the CPU, with its best weights. The checkpoint is deleted on success.
    """
    if trainer.process.rank != 0:
        verbose = False
    with make_progress_bar(label, trainer.n_epochs, verbose) as progress_bar:
        for completed_epochs in trainer.train(training, validation):
            progress_bar.update(completed_epochs - progress_bar.n)
            is_epoch_end = completed_epochs == len(trainer.epochs.losses)
            if checkpoint and is_epoch_end:
                checkpoint.write(trainer)
    if checkpoint:
        checkpoint.delete()
    return trainer.epochs.restore_best_weights(trainer.model.cpu())
