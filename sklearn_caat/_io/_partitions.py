"""Check for subject ids that recur across Hive partitions, as independently numbered sites do."""

import re
from collections import defaultdict

import numpy as np
import pandas as pd

from sklearn_caat._io import _event_store
from sklearn_caat._io._parquet import Shard, iter_shard_tables
from sklearn_caat._records import Schema, match_columns

# Calendar partitions split each subject's record, so recurring ids are expected there.
_CALENDAR_KEY_PATTERN = (
    r"(?i)year|quarter|month|week|day|date|hour|time|(^|_)(d[st]|yr|ym|y+m*d*|m+|d+)$"
)


def check_partitions(shards: list[Shard], schema: Schema) -> None:
    """Raise if a subject occurs under two values of a partition key that ``schema`` omits."""
    keys = _find_undeclared_keys(shards, schema)
    if not keys:
        return
    id_hashes_by_partition = defaultdict(list)
    for shard in shards:
        partition_values = tuple(shard.partition.get(key) for key in keys)
        for table in iter_shard_tables(shard, [schema.subject], [], _event_store.MAX_BATCH_ROWS):
            ids = table.drop_duplicates().astype("string")
            id_hashes = pd.util.hash_pandas_object(ids, index=False).to_numpy()
            id_hashes_by_partition[partition_values].append(id_hashes)
    unique_hashes = [pd.unique(np.concatenate(parts)) for parts in id_hashes_by_partition.values()]
    if unique_hashes and pd.Index(np.concatenate(unique_hashes)).has_duplicates:
        raise ValueError(
            f"Ids in {schema.subject!r} recur in several partitions of {keys}, and may be "
            "different subjects. If so, make the ids unique, for example with the partition's "
            f"value as a prefix. If they are the same subjects, pass drop={keys}."
        )


def _find_undeclared_keys(shards: list[Shard], schema: Schema) -> list[str]:
    """Return the non-calendar partition keys that have no role and are not dropped."""
    declared_columns = [*schema.columns, *schema.drop, *schema.absent_or_dropped]
    keys = sorted({key for shard in shards for key in shard.partition})
    return [
        key
        for key, column in zip(keys, match_columns(keys, declared_columns), strict=True)
        if column not in declared_columns and not re.search(_CALENDAR_KEY_PATTERN, key)
    ]
