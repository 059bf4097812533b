"""Versioned plain data, model files, atomic writes, and migrations from earlier formats."""

from sklearn_caat._persistence._atomic import write_atomically
from sklearn_caat._persistence._model_file import encode_metadata, read_model, write_model
from sklearn_caat._persistence._registry import (
    get_version_error,
    pack_state,
    register_storable,
    unpack_state,
)
from sklearn_caat._persistence._stored_records import stored

__all__ = [
    "encode_metadata",
    "get_version_error",
    "pack_state",
    "read_model",
    "register_storable",
    "stored",
    "unpack_state",
    "write_atomically",
    "write_model",
]
