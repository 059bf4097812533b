"""Read Parquet files, and directories of Parquet shards with Hive partitions."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from pyarrow import dataset, parquet

from sklearn_caat._io import _event_store
from sklearn_caat._io._table_batches import TableBatch, make_table_batch
from sklearn_caat._records import Schema, match_columns, require_columns, to_dataframe

# Hive and Athena write no suffix, as in 000000_0.
_SHARD_NAME_PATTERN = r"(?i).*\.(parquet|parq|pq)|\d[^.]*"
_PARTITION_KEY_PATTERN = "([^/=]+)=[^/]*/"
# Nanosecond timestamps overflow in 2262, so INT96 is read in microseconds.
_READ_OPTIONS = {"coerce_int96_timestamp_unit": "us", "pre_buffer": False}
_BUFFER_BYTES = 2**22


class Shard(NamedTuple):
    """One Parquet file of a directory."""

    path: Path
    partition: dict[str, str | None]  # the columns in its path, such as site=a/


def read_parquet(
    content: bytes, required_columns: Sequence[Hashable], schema: Schema
) -> pd.DataFrame:
    """Read all columns of one Parquet file."""
    return _read_whole_file(pa.py_buffer(content))


def read_directory(path: Path, hint: str = "Check the path.") -> pd.DataFrame:
    """Concatenate the shards at or below ``path``. Empty shards do not affect the column types."""
    tables = [
        _read_whole_file(shard.path).assign(**shard.partition) for shard in find_shards(path, hint)
    ]
    non_empty_tables = [table for table in tables if len(table)]
    return pd.concat(non_empty_tables or tables[:1])


def _read_whole_file(source: Path | pa.Buffer) -> pd.DataFrame:
    return to_dataframe(parquet.read_table(source, partitioning=None, **_READ_OPTIONS))


def find_shards(path: Path, hint: str = "Check the path.") -> list[Shard]:
    """List the Parquet files at or below ``path``, skipping names that start with . or _.

    If there are none, the error message ends with ``hint``.
    """
    if (path / "_delta_log").exists():
        raise ValueError(f"{path} is a Delta table, which keeps deleted rows. Export to Parquet.")
    file_names = dataset.dataset(path, pa.schema([])).files if path.exists() else []
    shards_by_real_path = {}  # a file and a symbolic link to it are one shard
    for file_path in map(Path, file_names):
        partition = _parse_partition(file_path.relative_to(path).as_posix())
        if file_path == path or re.fullmatch(_SHARD_NAME_PATTERN, file_path.name):
            shards_by_real_path[file_path.resolve()] = Shard(file_path, partition)
    if not shards_by_real_path:
        raise FileNotFoundError(f"{path} does not exist or holds no Parquet file. {hint}")
    return list(shards_by_real_path.values())


def _parse_partition(relative_path: str) -> dict[str, str | None]:
    """Return Hive partition values as text: Arrow's type inference would merge 038 and 38."""
    keys = re.findall(_PARTITION_KEY_PATTERN, relative_path)
    partitioning = dataset.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
    return dataset.get_partition_keys(partitioning.parse(relative_path))


def iter_shard_tables(
    shard: Shard,
    required_columns: Sequence[Hashable],
    optional_columns: Sequence[Hashable],
    max_row_count: int,
) -> Iterator[pd.DataFrame]:
    """Stream the requested columns of a shard. Arrow's scanner would buffer the whole file."""
    requested_columns = [*required_columns, *optional_columns]
    try:
        with parquet.ParquetFile(shard.path, buffer_size=_BUFFER_BYTES, **_READ_OPTIONS) as file:
            stored_columns = [*shard.partition, *file.schema_arrow.names]
            matched_columns = match_columns(stored_columns, requested_columns)
            stored_names = dict(zip(matched_columns, stored_columns, strict=True))
            require_columns(stored_names, required_columns)
            renames = {
                stored_names[name]: name for name in requested_columns if name in stored_names
            }
            file_columns = [name for name in renames if name not in shard.partition]
            for batch in file.iter_batches(max_row_count, columns=file_columns):
                table = to_dataframe(batch.replace_schema_metadata()).assign(**shard.partition)
                yield table[list(renames)].rename(columns=renames)
    except (ValueError, OSError) as error:
        raise ValueError(f"Cannot read {shard.path}. {error}") from None


def iter_long_batches(shards: Iterable[Shard], schema: Schema) -> Iterator[TableBatch]:
    """Stream the shards of a long table as batches."""
    optional_columns = [*(schema.static or ()), *schema.drop, schema.groups]
    max_row_count = _event_store.MAX_BATCH_ROWS
    for shard in shards:
        for table in iter_shard_tables(shard, schema.columns, optional_columns, max_row_count):
            yield make_table_batch(table, schema)
