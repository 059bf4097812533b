"""Convert tables, files and arrays to `CohortData`, and combine, recode and store it.

Every source takes the same path: a file reader (`_files`) returns a table; the table is split into
a `TableBatch` of unparsed values; and `CohortBuilder` parses the batches, sorts their events,
infers variable types and detects label leaks.
"""

from sklearn_caat._io._array_batches import make_array_batches
from sklearn_caat._io._builder import CohortBuilder, EmptyTableError
from sklearn_caat._io._cohort_data import CohortData
from sklearn_caat._io._combine import combine_cohort_data
from sklearn_caat._io._dense import make_dense_sequences, make_feature_names, make_feature_table
from sklearn_caat._io._disk import MANIFEST_NAME, read_cohort_data, write_cohort_data
from sklearn_caat._io._event_store import DiskEventStore
from sklearn_caat._io._files import is_file_path, is_parquet, read_table
from sklearn_caat._io._format_inference import infer_format
from sklearn_caat._io._leak_detection import find_constant_features
from sklearn_caat._io._meds import (
    MEDS_DEATH,
    MEDS_ROLES,
    is_meds_directory,
    iter_meds_batches,
    iter_meds_tables,
    match_meds_code,
)
from sklearn_caat._io._meds_splits import (
    HELD_OUT_SPLIT,
    MEDS_SPLITS_PATH,
    check_split_names,
    read_splits,
)
from sklearn_caat._io._nullable_variables import infer_nullable_variables
from sklearn_caat._io._parquet import find_shards, iter_long_batches, read_directory
from sklearn_caat._io._partitions import check_partitions
from sklearn_caat._io._recode import read_recoding, recode_cohort_data
from sklearn_caat._io._serialization import deserialize_cohort_data, serialize_cohort_data
from sklearn_caat._io._table_batches import TableBatch
from sklearn_caat._io._units import resolve_unit

__all__ = [
    "HELD_OUT_SPLIT",
    "MANIFEST_NAME",
    "MEDS_DEATH",
    "MEDS_ROLES",
    "MEDS_SPLITS_PATH",
    "CohortBuilder",
    "CohortData",
    "DiskEventStore",
    "EmptyTableError",
    "TableBatch",
    "check_partitions",
    "check_split_names",
    "combine_cohort_data",
    "deserialize_cohort_data",
    "find_constant_features",
    "find_shards",
    "infer_format",
    "infer_nullable_variables",
    "is_file_path",
    "is_meds_directory",
    "is_parquet",
    "iter_long_batches",
    "iter_meds_batches",
    "iter_meds_tables",
    "make_array_batches",
    "make_dense_sequences",
    "make_feature_names",
    "make_feature_table",
    "match_meds_code",
    "read_cohort_data",
    "read_directory",
    "read_recoding",
    "read_splits",
    "read_table",
    "recode_cohort_data",
    "resolve_unit",
    "serialize_cohort_data",
    "write_cohort_data",
]
