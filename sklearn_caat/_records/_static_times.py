"""When static covariates were recorded. In `Events` they all have the time `STATIC_TIME`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import Floats, Indices, Mask, compute_offsets, make_pair_keys
from sklearn_caat._records._names import normalize_name
from sklearn_caat._records._schema import Schema
from sklearn_caat._records._storage import STATIC_TIME, Events, RaggedTable, RowSelector
from sklearn_caat._records._variables import Variables

type Columns = dict[str, np.ndarray]
_COLUMNS = "sample", "time", "key", "at_birth"


def hash_variable_names(names: Iterable[object], schema: Schema) -> NDArray[np.uint64]:
    """Return a uint64 key for each name, equal for all spellings that ``schema`` merges."""
    normalized_names = np.array(
        [normalize_name(name, schema.case_sensitive) for name in names], dtype=object
    )
    return pd.util.hash_array(normalized_names, categorize=False)


@register_storable("static_times")
@dataclass(frozen=True, eq=False)
class StaticTimes(RaggedTable["StaticTimes"]):
    """A row for each static covariate of a sample that was recorded with a time."""

    key: NDArray[np.uint64]  # from `hash_variable_names`
    at_birth: Mask  # a MEDS event at birth, which earlier events may precede

    @classmethod
    def from_columns(cls, table: Columns | pd.DataFrame, sample_count: int) -> Self | None:
        """Build from the columns of `to_frame`. Return None if no row has a time."""
        is_timed = np.asarray(table["time"]) > STATIC_TIME
        if not is_timed.any():
            return None
        samples, times, keys, at_birth = (np.asarray(table[name])[is_timed] for name in _COLUMNS)
        order = np.lexsort((keys, times, samples))
        sizes = np.bincount(samples, minlength=sample_count)
        return cls(
            compute_offsets(sizes), np.cumsum(sizes), times[order], keys[order], at_birth[order]
        )

    def select_rows(self, rows: RowSelector, start: Indices, sizes: Indices) -> "StaticTimes":
        return StaticTimes(
            start, start + sizes, self.time[rows], self.key[rows], self.at_birth[rows]
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a table with the columns sample, time, key and at_birth."""
        rows = self.get_row_indices()
        columns = {"time": self.time[rows], "key": self.key[rows], "at_birth": self.at_birth[rows]}
        return pd.DataFrame({"sample": self.get_sample_indices(), **columns})

    def select_later(self, times: Floats) -> pd.DataFrame:
        """Return the rows that were recorded after their sample's entry in ``times``."""
        return replace(self, start=self.find_rows_after(times)).to_frame()

    def rename(self, old_names: Iterable[str], new_names: Iterable[str], schema: Schema) -> Self:
        """Replace the key of each name in ``old_names`` by that of its new name."""
        old_keys = pd.Index(hash_variable_names(old_names, schema))
        indices = old_keys.get_indexer(self.key)
        new_keys = np.append(hash_variable_names(new_names, schema), np.uint64(0))
        return replace(self, key=new_keys[indices])


def _find_static_variables(keys: pd.Series, variables: Variables, schema: Schema) -> Indices:
    """Return the index among ``variables`` of the static one with each key, or -1."""
    static_indices = np.flatnonzero(variables.static)
    static_keys = pd.Index(hash_variable_names(variables.name[static_indices], schema))
    return np.append(static_indices, -1)[static_keys.get_indexer(keys)]


def list_static_times(
    events: Events, variables: Variables, static_times: StaticTimes | None, schema: Schema
) -> pd.DataFrame:
    """Tabulate all static covariates as `StaticTimes.to_frame`, untimed ones at `STATIC_TIME`."""
    static_events = events.until(np.full(len(events.start), STATIC_TIME))
    variable_keys = np.zeros(len(variables.name), dtype=np.uint64)
    variable_keys[variables.static] = hash_variable_names(variables.name[variables.static], schema)
    keys = variable_keys[events.variable[static_events.get_row_indices()]]
    table = pd.DataFrame({"sample": static_events.get_sample_indices(), "key": keys})
    table = table.assign(time=STATIC_TIME, at_birth=False)
    if static_times is not None:
        table = pd.concat([static_times.to_frame(), table])
    return table.drop_duplicates(["sample", "key"])


def merge_static_times(tables: Sequence[pd.DataFrame], sample_count: int) -> StaticTimes | None:
    """Keep the earliest time of each sample's covariate."""
    table = pd.concat(tables, ignore_index=True).sort_values("time", kind="stable")
    return StaticTimes.from_columns(table.drop_duplicates(["sample", "key"]), sample_count)


def check_known_at_start(
    static_times: StaticTimes, first_times: Floats, variables: Variables, schema: Schema
) -> None:
    """Raise if a static covariate was recorded after its subject's first event in any table."""
    late = static_times.select_later(first_times)
    late = late[~late["at_birth"]]
    variable_indices = _find_static_variables(late["key"], variables, schema)
    variable_indices = variable_indices[variable_indices >= 0]
    if len(variable_indices):
        subject_counts = np.bincount(variable_indices)
        raise ValueError(
            f"{variables.name[subject_counts.argmax()]!r} is first known after the first row of "
            f"{subject_counts.max()} subject(s) in another table, so it is not static. Leave it "
            "among the measurements or in drop= or, if it was known at the start, give static= a "
            "table with one row for each subject."
        )


def hide_birth_events(
    events: Events,
    cutoffs: Floats,
    static_times: StaticTimes,
    variables: Variables,
    schema: Schema,
) -> Events:
    """Remove the static covariates recorded at birth from the samples truncated before it."""
    late = static_times.select_later(cutoffs)
    late = late[late["at_birth"]]
    if late.empty:
        return events
    # Static rows are shared by a subject's samples, so these samples get a copy without them.
    samples, copy_indices = np.unique(late["sample"], return_inverse=True)
    copies = events.take(samples).materialize_rows()
    late_variables = _find_static_variables(late["key"], variables, schema)
    late_keys = make_pair_keys(copy_indices, late_variables)
    row_keys = make_pair_keys(copies.get_sample_indices(), copies.variable)
    copies = copies.filter_rows(~np.isin(row_keys, late_keys))
    stop = events.stop.copy()
    stop[samples] = events.start[samples]
    others = replace(events, stop=stop).compact()
    start = others.start.copy()
    stop = others.stop.copy()
    start[samples] = copies.start + len(others.time)
    stop[samples] = copies.stop + len(others.time)
    return Events(
        start=start,
        stop=stop,
        time=np.append(others.time, copies.time),
        variable=np.append(others.variable, copies.variable),
        value=np.append(others.value, copies.value),
        token=np.append(others.token, copies.token),
    )
