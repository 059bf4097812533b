"""Models store 64-bit keys instead of names, since a rare code or word could identify a patient."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from sklearn_caat._features._array_types import IndexArray, KeyArray
from sklearn_caat._records import normalize_name

MIN_PATIENTS = 5  # a value that fewer patients have could identify one of them
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_names(names: Iterable[object], keep_case: bool = False) -> KeyArray:
    """Hash each normalized name to 64 bits, identically on every machine."""
    encoded = (normalize_name(name, keep_case).encode(errors="replace") for name in names)
    digests = b"".join(blake2b(text, digest_size=8).digest() for text in encoded)
    return np.frombuffer(digests, dtype="<u8").copy()


def combine_keys(keys: KeyArray, other: IndexArray | int) -> KeyArray:
    """Hash pairs. With ``other=0``, return the key of a code or of a rare variable's presence."""
    return (keys + np.asarray(other, dtype=np.uint64)) * _HASH_MULTIPLIER + keys


def find_key_indices(distinct_keys: KeyArray, query_keys: KeyArray) -> IndexArray:
    """Return the index of each query key in ``distinct_keys``, or -1 if it is absent."""
    order = np.append(np.argsort(distinct_keys), -1)
    indices = order[np.searchsorted(distinct_keys[order[:-1]], query_keys)]
    is_match = np.append(distinct_keys, np.uint64(0))[indices] == query_keys
    return np.where(is_match, indices, -1)
