"""The steps behind the constructors of `Cohort`. Each resolves options for a `CohortBuilder`."""

import uuid
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from sklearn_caat._io import (
    MEDS_ROLES,
    CohortBuilder,
    CohortData,
    DiskEventStore,
    TableBatch,
    check_partitions,
    find_shards,
    is_meds_directory,
    iter_long_batches,
    iter_meds_batches,
    iter_meds_tables,
    make_array_batches,
    write_cohort_data,
)
from sklearn_caat._persistence import write_atomically
from sklearn_caat._records import Layout, Schema

# One array for all modalities, or one for each.
type ArrayByModality = ArrayLike | Mapping[str, ArrayLike] | None


def build_from_arrays(
    arrays: Mapping[str, ArrayLike],
    times: ArrayByModality,
    lengths: ArrayByModality,
    pad_value: float | None,
    groups: ArrayLike | None,
    options: dict[str, object],
) -> CohortData:
    """Build from padded arrays. Implements `Cohort.from_arrays`."""
    if pad_value is not None and isinstance(arrays, Mapping):
        has_shared_steps = not isinstance(times, Mapping) and not isinstance(lengths, Mapping)
        arrays = _mask_padding(arrays, pad_value, has_shared_steps)
    if groups is not None and not isinstance(groups, pd.Series):
        groups = pd.Series(np.asarray(groups))
    builder = CohortBuilder(options | {"groups": groups}, layout=Layout.ARRAYS)
    batches = list(make_array_batches(arrays, times, lengths, builder.schema))
    return builder.build_from_batches(lambda: batches)


def _mask_padding(
    arrays: Mapping[str, ArrayLike], pad_value: float, has_shared_steps: bool
) -> dict[str, np.ndarray]:
    """Mask the steps in which every feature equals ``pad_value``."""
    padding_masks = {
        name: np.all(np.asarray(array) == pad_value, axis=-1, keepdims=True)
        for name, array in arrays.items()
    }
    has_equal_shapes = len({mask.shape for mask in padding_masks.values()}) == 1
    if pad_value == 0 and has_shared_steps and has_equal_shapes:
        # A flag that is 0 while another modality is measured is a real 0.
        common_mask = np.all(list(padding_masks.values()), axis=0)
        padding_masks = dict.fromkeys(padding_masks, common_mask)
    return {
        name: np.ma.masked_where(np.broadcast_to(padding_masks[name], np.shape(array)), array)
        for name, array in arrays.items()
    }


def build_from_file(
    path: Path, roles: dict[str, Any], options: dict[str, object], model_schema: Schema | None
) -> CohortData:
    """Read a file, with defaults from ``model_schema``. A role that is ``...`` was omitted."""
    roles = {role: column for role, column in roles.items() if column is not ...}
    format_defaults = {}
    if model_schema is not None:
        roles = model_schema.get_default_roles() | roles
        options = model_schema.get_default_options() | options
        format_defaults = model_schema.get_format_defaults()
    if not {"subject", "time"} <= roles.keys():
        raise TypeError("Cohort.read needs subject= and time=, or a schema= that names them.")
    layout = Layout.WIDE if roles.get("variable") is None else Layout.LONG
    builder = CohortBuilder(options, layout=layout, **roles, **format_defaults)
    return builder.build_from_file(path)


def convert_to_directory(
    sources: list[Path],
    output_directory: Path,
    roles: Mapping[str, object],
    options: dict[str, object],
    verbose: bool,
) -> None:
    """Write Parquet or MEDS ``sources`` as a cohort on disk. Implements `Cohort.convert`."""
    has_no_roles = all(column is None for column in roles.values())
    is_meds = has_no_roles and all(map(is_meds_directory, sources))
    if not is_meds and any(roles[role] is None for role in ("subject", "time", "variable")):
        raise ValueError(
            "Name the columns with subject=, time=, variable= and value=. Only a MEDS directory, "
            "which holds data/, needs none."
        )
    if is_meds:
        builder = CohortBuilder(options, **MEDS_ROLES)
    else:
        builder = CohortBuilder(options, layout=Layout.LONG, **roles)
    shards_by_source = {path: find_shards(path / "data" if is_meds else path) for path in sources}
    all_shards = list(chain.from_iterable(shards_by_source.values()))
    check_partitions(all_shards, builder.schema)
    show_progress = partial(tqdm, desc="Reading", unit="shard", disable=not verbose)

    def iter_batches() -> Iterable[TableBatch]:
        if not is_meds:
            return iter_long_batches(show_progress(all_shards), builder.schema)
        tables = (  # each data set has its own splits and code modifiers
            iter_meds_tables(root, show_progress(shards))
            for root, shards in shards_by_source.items()
        )
        return iter_meds_batches(chain.from_iterable(tables), builder.schema)

    with write_atomically(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        path_prefix = temporary_directory / uuid.uuid4().hex
        data = builder.build_from_batches(iter_batches, DiskEventStore(path_prefix, verbose))
        write_cohort_data(path_prefix, data)
