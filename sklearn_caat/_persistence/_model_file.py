"""A model file is safetensors with a JSON header, so loading it runs no code."""

import hashlib
import json
import os
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors
import safetensors.numpy

from sklearn_caat._persistence._atomic import write_atomically
from sklearn_caat._persistence._stored_records import Fields

_STATE_KEY = "sklearn_caat"
_TENSOR_DTYPES = [np.dtype(code) for code in "?efd" + np.typecodes["AllInteger"]]
_PLAIN_DATA_HINT = "Use numbers, text, lists and dicts, or keep the model with joblib.dump."


def write_model(state: Fields, path: str | os.PathLike[str]) -> None:
    """Write one safetensors file: arrays as tensors, and the rest as JSON in the header."""
    tensors: dict[str, np.ndarray] = {}

    def encode_item(item: object) -> object:
        if isinstance(item, np.ndarray) and item.dtype.kind in "OU":
            return {"__strings__": item.tolist()}
        if isinstance(item, np.ndarray) and item.dtype in _TENSOR_DTYPES:
            name = _get_tensor_name(len(tensors))
            tensors[name] = np.asarray(item, order="C")
            return {"__tensor__": name}
        if isinstance(item, np.timedelta64 | timedelta):
            return str(pd.Timedelta(item))
        if isinstance(item, np.generic):
            return item.item()
        type_name = f"{item.dtype} array" if isinstance(item, np.ndarray) else type(item).__name__
        raise ValueError(f"A {type_name} cannot be stored as plain data. {_PLAIN_DATA_HINT}")

    text = json.dumps(state, default=encode_item)
    metadata = {_STATE_KEY: text, "sha256": _compute_checksum(text, tensors)}
    try:
        content = safetensors.numpy.save(tensors, metadata)
    except safetensors.SafetensorError as error:  # its header holds at most 100 MB
        raise ValueError(
            f"{path} cannot hold this as plain data ({error}). {_PLAIN_DATA_HINT}"
        ) from None
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)


def encode_metadata(item: object) -> object:
    """Prepare a user's data for `write_model`, rejecting what JSON would silently change."""
    if isinstance(item, dict):
        for key in item:
            if not isinstance(key, str) or key.startswith("__"):
                raise ValueError(
                    f"The metadata key {key!r} cannot be stored as plain data. Use text that does "
                    "not start with two underscores."
                )
        return {key: encode_metadata(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        elements = [encode_metadata(element) for element in item]
        return elements if isinstance(item, list) else {"__tuple__": elements}
    if isinstance(item, np.timedelta64 | np.datetime64 | timedelta):
        raise ValueError(f"A time in metadata cannot be stored as plain data. {_PLAIN_DATA_HINT}")
    return item


def _get_tensor_name(index: int) -> str:
    return f"{index:05d}"


def read_model(path: str | os.PathLike[str]) -> Fields:
    """Read a file from `write_model`, which runs no code."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file {path}. Check the path.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            names = file.keys() if _STATE_KEY in metadata else []
            tensors = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError:
        raise ValueError(
            f"{path} is truncated, or is not a model file from save. Copy or save it "
            "again; a file from joblib.dump opens with joblib.load."
        ) from None
    if _STATE_KEY not in metadata:
        raise ValueError(f"{path} is not an sklearn-caat model. Pass a file from a model's save.")
    has_names = tensors.keys() == set(map(_get_tensor_name, range(len(tensors))))
    if not has_names or metadata.get("sha256") != _compute_checksum(metadata[_STATE_KEY], tensors):
        raise ValueError(
            f"{path} is damaged, or was saved by a newer sklearn-caat: its checksum does not "
            "match. Copy it again, or upgrade."
        )

    def decode_item(item: Fields) -> object:
        if "__tuple__" in item:
            return tuple(item["__tuple__"])
        if "__strings__" in item:
            return np.array(item["__strings__"], dtype=object)
        return tensors[item["__tensor__"]] if "__tensor__" in item else item

    return {"estimator": "CAATEmbedder"} | json.loads(metadata[_STATE_KEY], object_hook=decode_item)


def _compute_checksum(text: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(f"{tensors[name].dtype}{tensors[name].shape}".encode())
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()
