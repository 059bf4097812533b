"""A converted cohort's directory: memory-mapped event columns, small tables and a manifest."""

import hashlib
import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._io._cohort_data import CohortData
from sklearn_caat._persistence import get_version_error, pack_state, stored, unpack_state
from sklearn_caat._ragged import compute_offsets
from sklearn_caat._records import TEXT_DTYPE, Events, StaticTimes

MANIFEST_NAME = "cohort.json"
# By the suffix of each column file, in the order of the fields of `Events`.
COLUMN_DTYPES = {"time": "<f8", "variable": "<i4", "value": "<f8", "token": "<i4"}
_SAMPLES_FILE = "samples.parquet"
_VARIABLES_FILE = "variables.parquet"
_STRINGS_FILE = "strings.parquet"
_STATIC_TIMES_FILE = "static_times.parquet"  # written only if a static covariate has a time


def get_column_path(path_prefix: str | Path, column_name: str) -> Path:
    """Return a column's file. Prefixes are unique, so a pickle never maps another cohort's rows."""
    return Path(f"{path_prefix}.{column_name}")


def write_cohort_data(path_prefix: Path, data: CohortData) -> None:
    """Write the tables and the manifest. The event columns must already be at ``path_prefix``."""
    directory = path_prefix.parent
    samples = pd.DataFrame(
        {"subject": data.subjects, "group": data.groups, "size": data.events.sizes}
    )
    if data.splits is not None:
        samples["split"] = data.splits
    _write_table(samples, directory / _SAMPLES_FILE)
    _write_table(pd.DataFrame(vars(data.variables)), directory / _VARIABLES_FILE)
    _write_table(pd.DataFrame({"text": data.strings}), directory / _STRINGS_FILE)
    if data.static_times is not None:
        data.static_times.to_frame().to_parquet(directory / _STATIC_TIMES_FILE)

    manifest = pack_state({"clock": data.clock, "schema": data.schema, "left_out": data.left_out})
    manifest["stem"] = path_prefix.name
    manifest["subject"] = data.subjects.name
    manifest["sha256"] = _compute_digest(directory)
    (directory / MANIFEST_NAME).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def _write_table(table: pd.DataFrame, path: Path) -> None:
    object_columns = table.columns[table.dtypes == "object"]
    table.astype(dict.fromkeys(object_columns, TEXT_DTYPE)).to_parquet(path)


def read_cohort_data(directory: Path) -> CohortData:
    """Open a converted directory. Its events are memory-mapped, not read."""
    manifest_path = directory / MANIFEST_NAME
    if not manifest_path.is_file():
        raise FileNotFoundError(
            f"{directory} is not a converted cohort: it has no {MANIFEST_NAME}. Create one from "
            "Parquet shards or MEDS with Cohort.convert."
        )
    try:
        manifest = json.loads(manifest_path.read_text(encoding="utf-8"))
        version_error = get_version_error(manifest)
        if not version_error:
            return _read_manifest_files(directory.resolve(), manifest)
    except (ValueError, OSError, KeyError, TypeError) as error:
        raise ValueError(f"{directory} is damaged. Convert its source again. ({error})") from None
    raise ValueError(f"{directory}: {version_error}")


def _read_manifest_files(directory: Path, manifest: dict[str, Any]) -> CohortData:
    samples = pd.read_parquet(directory / _SAMPLES_FILE)
    variables = pd.read_parquet(directory / _VARIABLES_FILE)
    strings = pd.read_parquet(directory / _STRINGS_FILE)
    sizes = samples["size"].to_numpy()
    events = map_events(str(directory / manifest["stem"]), compute_offsets(sizes), np.cumsum(sizes))

    is_consistent = all(len(column) == sizes.sum() for column in _list_columns(events))
    if "sha256" in manifest:
        is_consistent &= manifest["sha256"] == _compute_digest(directory)
    else:  # format 1 has no digest, so its indices are range-checked, which reads them once
        is_consistent &= int(events.variable.max()) < len(variables)
        is_consistent &= int(events.token.max()) < len(strings)
    if not is_consistent:
        raise ValueError("Its tables and its columns disagree.")

    fields = _unpack_manifest(manifest, variables)
    subject_name = fields.pop("subject_name")
    if (directory / _STATIC_TIMES_FILE).is_file():
        static_times = pd.read_parquet(directory / _STATIC_TIMES_FILE)
        fields["static_times"] = StaticTimes.from_columns(static_times, len(samples))
    return CohortData(
        subjects=pd.Index(samples["subject"]).set_names([subject_name]),
        groups=samples["group"].to_numpy(),
        splits=samples["split"].to_numpy(dtype=object) if "split" in samples else None,
        events=events,
        strings=strings["text"].to_numpy(dtype=object),
        **fields,
    )


def _unpack_manifest(manifest: dict[str, Any], variables: pd.DataFrame) -> dict[str, Any]:
    """Return the manifest's fields and ``variables``, migrated together to the current format."""
    # A manifest of format 1 has only the time axis, at its top level.
    attributes = manifest.get("attributes") or {"clock": stored("clock", **manifest["clock"])}
    columns = {name: variables[name].to_numpy() for name in variables}
    attributes["variables"] = stored("variables", **columns)
    attributes["subject_name"] = manifest["subject"]
    return unpack_state(manifest | {"attributes": attributes})


def _compute_digest(directory: Path) -> str:
    """Return the SHA-256 of the tables. The event columns are too large to hash on opening."""
    digest = hashlib.sha256()
    for name in (_SAMPLES_FILE, _VARIABLES_FILE, _STRINGS_FILE):
        digest.update((directory / name).read_bytes())
    if (directory / _STATIC_TIMES_FILE).is_file():
        digest.update((directory / _STATIC_TIMES_FILE).read_bytes())
    return digest.hexdigest()


def map_events(path_prefix: str, start: NDArray[np.integer], stop: NDArray[np.integer]) -> Events:
    """Memory-map the column files at ``path_prefix``, read-only."""
    if not get_column_path(path_prefix, "time").is_file():
        raise FileNotFoundError(
            f"This cohort's events are no longer in {Path(path_prefix).parent}. Open the directory "
            "again with Cohort.open; workers need it at the same path."
        )
    columns = [
        np.memmap(get_column_path(path_prefix, name), dtype, mode="r")
        for name, dtype in COLUMN_DTYPES.items()
    ]
    return Events(start, stop, *columns)


def find_path_prefix(events: Events) -> str | None:
    """Return the prefix from which `map_events` maps exactly these columns, or None."""
    if not isinstance(events.time, np.memmap):
        return None
    path_prefix = str(events.time.filename).removesuffix(".time")
    for name, column in zip(COLUMN_DTYPES, _list_columns(events), strict=True):
        # The base of a slice is its parent array, not the mapping.
        if not isinstance(column, np.memmap) or not isinstance(column.base, mmap.mmap):
            return None
        if str(column.filename) != str(get_column_path(path_prefix, name)):
            return None
    return path_prefix


def _list_columns(events: Events) -> list[NDArray[np.number]]:
    return [events.time, events.variable, events.value, events.token]
