"""A checkpoint lets an interrupted fit resume after its last complete epoch."""

import io
import os
import pickle
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import joblib
import torch

from sklearn_caat._persistence import write_atomically
from sklearn_caat._training._trainer import Trainer, TrainerState


class Checkpoint:
    """A file that holds the trainer's state after the last finished epoch of one fit."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.fingerprint = ""
        if self.path.is_dir():
            raise IsADirectoryError(f"{path} is a directory. Pass a file path as checkpoint=.")
        try:  # fail now, and not after the first epoch
            tempfile.TemporaryFile(dir=self.path.resolve().parent).close()
        except OSError as error:
            raise self._make_write_error(error) from None

    def read(self, fit_identity: object) -> TrainerState | None:
        """Return the saved state, or None if the file does not exist.

        ``fit_identity`` holds the settings and data of the fit. Its hash must match the file's, and
        is stored by `write`.
        """
        self.fingerprint = joblib.hash(fit_identity)
        if not self.path.exists():
            return None
        state = None
        with suppress(pickle.UnpicklingError, RuntimeError):
            if zipfile.is_zipfile(self.path):
                state = torch.load(self.path, map_location="cpu", weights_only=True)
        if not isinstance(state, dict) or state.get("fingerprint") != self.fingerprint:
            raise ValueError(
                f"{self.path} is not a checkpoint of this data with these settings. Pass another "
                "path as checkpoint=, or delete the file to start again."
            )
        return state

    def write(self, trainer: Trainer) -> None:
        """Replace the file atomically with the state of ``trainer``."""
        buffer = io.BytesIO()  # when torch writes to a file, its errors omit the cause
        torch.save(trainer.state_dict() | {"fingerprint": self.fingerprint}, buffer)
        try:
            with write_atomically(self.path) as temporary_path:
                temporary_path.write_bytes(buffer.getvalue())
        except OSError as error:
            raise self._make_write_error(error) from None

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def _make_write_error(self, error: OSError) -> OSError:
        hint = "Pass as checkpoint= a file in a directory that exists, is writable and has space"
        return OSError(error.errno, f"{error.strerror or error}. {hint}", str(self.path))
