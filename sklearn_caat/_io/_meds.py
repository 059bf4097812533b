"""Convert shards in the Medical Event Data Standard (MEDS) to batches."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm.std import tqdm

from sklearn_caat._io._meds_splits import read_splits
from sklearn_caat._io._parquet import Shard, iter_shard_tables
from sklearn_caat._io._table_batches import TableBatch, add_long_values
from sklearn_caat._parsing import DAY_SECONDS, TimeOfDayCounter, find_midnights
from sklearn_caat._ragged import Floats, Mask
from sklearn_caat._records import TEXT_DTYPE, Layout, Schema

MEDS_BIRTH = "MEDS_BIRTH"
MEDS_DEATH = "MEDS_DEATH"
# The fields of `Schema` that MEDS fixes.
MEDS_ROLES = {"layout": Layout.MEDS, "subject": "subject_id", "time": "time", "variable": "code"}
_REQUIRED_COLUMNS = ["subject_id", "time", "code"]
_VALUE_COLUMNS = ["numeric_value", "text_value"]
_AGE_VARIABLE = "age"  # derived from the time of birth
_AGE_CODE_SUFFIX = "//code"  # distinguishes a code of the same name
_MAX_SHARD_ROWS = 2**30  # in effect, a whole shard


@dataclass(kw_only=True)
class MedsBatch(TableBatch):
    """The rows of a MEDS shard."""

    splits: pd.Series | None  # by subject id
    is_date: Mask  # True for the rows that have a date but no time of day
    birth_events: pd.DataFrame  # the code and time of events at birth, indexed by row number


def is_meds_directory(path: Path) -> bool:
    """Return whether ``path`` has the subdirectory in which MEDS keeps its shards."""
    return (path / "data").is_dir()


def match_meds_code(codes: pd.Series, name: str) -> Mask:
    """Mask the codes that are ``name`` or refine it, as ``MEDS_DEATH//IN_HOSPITAL`` does."""
    return np.asarray((codes == name) | codes.str.startswith(f"{name}//"), dtype=bool)


def iter_meds_tables(root: Path, shards: Iterable[Shard]) -> Iterator[pd.DataFrame]:
    """Read each shard whole, with the declared code modifiers appended to its codes.

    The column ``is_date`` marks the rows that have only a date, as inferred from all ``shards``.
    If the data set defines splits, the tables have the column ``split``.
    """
    splits = read_splits(root)
    modifier_columns = _read_modifier_columns(root)
    if isinstance(shards, tqdm):
        first_pass_shards = shards.iterable  # which does not advance the progress bar
    else:
        shards = list(shards)
        first_pass_shards = shards
    date_codes = _find_date_codes(_iter_coded_tables(first_pass_shards, modifier_columns, []))
    for table in _iter_coded_tables(shards, modifier_columns, _VALUE_COLUMNS):
        is_midnight = find_midnights(_compute_local_seconds(table["time"]), None)
        table["is_date"] = is_midnight & table["code"].isin(date_codes)
        if splits is not None:
            table["split"] = table["subject_id"].map(splits)
        yield table


def _read_modifier_columns(root: Path) -> list[str]:
    """Return the columns that the metadata declares as refining codes, under either key."""
    path = root / "metadata" / "dataset.json"
    metadata = json.loads(path.read_bytes()) if path.is_file() else {}
    return metadata.get("code_modifier_columns") or metadata.get("code_modifiers") or []


def _iter_coded_tables(
    shards: Iterable[Shard], modifier_columns: list[str], value_columns: list[str]
) -> Iterator[pd.DataFrame]:
    """Yield each non-empty shard with codes such as ``LAB//mg/dL``. Absent values are NaN."""
    optional_columns = [*value_columns, *modifier_columns]
    for shard in shards:
        parts = iter_shard_tables(shard, _REQUIRED_COLUMNS, optional_columns, _MAX_SHARD_ROWS)
        non_empty_parts = [part for part in parts if len(part)]
        if not non_empty_parts:
            continue
        table = pd.concat(non_empty_parts, ignore_index=True)
        codes = table["code"].astype(TEXT_DTYPE)
        for name in table.columns.intersection(modifier_columns):
            modifiers = table[name].convert_dtypes().astype(TEXT_DTYPE)
            codes += ("//" + modifiers).fillna("")
        yield table.reindex(columns=["subject_id", "time", *value_columns]).assign(code=codes)


def _find_date_codes(tables: Iterable[pd.DataFrame]) -> list[str]:
    """Return the codes whose midnights are dates. Events at birth are static, and not counted."""
    counter = TimeOfDayCounter()
    indices_by_code: dict[str, int] = {}
    for table in tables:
        times = pd.Series(_compute_local_seconds(table["time"]))
        is_birth = match_meds_code(table["code"].fillna(""), MEDS_BIRTH)
        birth_times = _broadcast_birth_times(table["subject_id"], times, is_birth)
        code_indices, codes = pd.factorize(table["code"], use_na_sentinel=False)
        variable_indices = np.array(
            [indices_by_code.setdefault(code, len(indices_by_code)) for code in codes]
        )
        event_times = times.mask(times == birth_times).to_numpy()
        counter.add_times(event_times, variable_indices[code_indices], None)
    all_codes = list(indices_by_code)
    return [all_codes[index] for index in counter.find_date_variables()]


def _compute_local_seconds(times: pd.Series) -> Floats:
    """Return wall-clock seconds since 1970, or NaN if ``times`` are not timestamps."""
    if times.dtype.kind != "M":
        return np.full(len(times), np.nan)
    local_times = times.dt.tz_localize(None).to_numpy("datetime64[us]")
    return (local_times - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _broadcast_birth_times(ids: pd.Series, times: pd.Series, is_birth: Mask) -> pd.Series:
    """Return, for each row, the earliest time of birth of its subject."""
    return times.where(is_birth).groupby(ids, dropna=False).transform("min")


def iter_meds_batches(tables: Iterable[pd.DataFrame], schema: Schema) -> Iterator[TableBatch]:
    """Convert the tables of `iter_meds_tables` to batches. No subject may be in two tables.

    Rows without a time, or at birth, are static. Birth becomes the measurement ``age``, and death,
    an outcome, is excluded. A row's value is its number, or else its text.
    """
    earlier_ids = pd.Index([])
    for table in tables:
        ids = table["subject_id"].unique()
        duplicate_count = earlier_ids.isin(ids).sum()
        if duplicate_count:
            raise ValueError(
                f"{duplicate_count} subject(s) are in more than one shard, which MEDS does not "
                "allow. Shard the data by subject."
            )
        earlier_ids = earlier_ids.append(pd.Index(ids)) if len(earlier_ids) else pd.Index(ids)
        yield _make_meds_batch(table.reset_index(drop=True), schema)


def _make_meds_batch(table: pd.DataFrame, schema: Schema) -> MedsBatch:
    ids = table["subject_id"]
    times = _require_timestamps(table["time"])
    is_birth = match_meds_code(table["code"], MEDS_BIRTH)
    is_death = match_meds_code(table["code"], MEDS_DEATH)
    is_event = ~is_birth & ~is_death
    birth_times = _broadcast_birth_times(ids, times, is_birth)
    is_static = (times.isna() | (times == birth_times)).to_numpy()
    is_timed = is_event & ~is_static
    batch = MedsBatch(
        ids=ids,
        times=times.where(is_timed),
        raw_values=[],
        splits=table["split"].groupby(ids).first() if "split" in table else None,
        is_date=table["is_date"].to_numpy() & is_timed,
        birth_events=table.loc[is_event & is_static & times.notna(), ["code", "time"]],
    )
    batch.excluded_row_counts.update({"birth": int(is_birth.sum()), "death": int(is_death.sum())})

    codes = _rename_age_codes(table["code"], is_timed, schema)
    has_text = (table["numeric_value"].isna() & table["text_value"].notna()).to_numpy()
    for column, uses_column in (("numeric_value", ~has_text), ("text_value", has_text)):
        timed_rows = np.flatnonzero(uses_column & is_timed)
        add_long_values(batch, codes, table[column], timed_rows, schema)
        static_rows = np.flatnonzero(uses_column & is_event & is_static)
        add_long_values(batch, codes, table[column], static_rows, schema, is_static=True)

    events = pd.DataFrame({"id": ids, "time": times, "birth": birth_times})
    _add_ages(batch, events[is_event & (times > birth_times)], schema)
    return batch


def _require_timestamps(times: pd.Series) -> pd.Series:
    if not times.notna().any():  # an all-null column may have any dtype
        times = pd.to_datetime(times)
    if times.dtype.kind != "M":
        raise ValueError("Column 'time' must hold timestamps in MEDS. Or use Cohort.read.")
    return times


def _rename_age_codes(codes: pd.Series, is_timed: Mask, schema: Schema) -> pd.Series:
    """Add a suffix to timed codes that collide with the derived age: MEDS does not reserve it."""
    code_indices, distinct_codes = pd.factorize(codes)
    is_age_code = schema.match_names(distinct_codes, [_AGE_VARIABLE])
    declared_names = [*schema.drop, *(schema.static or ())]
    if not is_age_code.any() or schema.match_names([_AGE_VARIABLE], declared_names).any():
        return codes
    return codes.mask(is_age_code[code_indices] & is_timed, codes + _AGE_CODE_SUFFIX)


def _add_ages(batch: MedsBatch, events: pd.DataFrame, schema: Schema) -> None:
    """Add the age in whole years at the first event of each age, so no later event affects it.

    ``events`` has the ``id``, ``time`` and ``birth`` of the batch's rows that are after birth.
    """
    # A date counts as the last second of its day.
    end_of_day_offsets = batch.is_date[events.index] * np.timedelta64(DAY_SECONDS - 1, "s")
    events = events.assign(time=events["time"] + end_of_day_offsets)
    events = events.drop_duplicates(["id", "time"])
    ages = (_pack_dates(events["time"]) - _pack_dates(events["birth"])) // 10_000
    first_rows = events["time"].groupby([events["id"], ages]).idxmin().to_numpy(dtype=int)
    names = pd.Series(_AGE_VARIABLE, batch.ids.index)
    add_long_values(batch, names, ages.reindex(batch.ids.index), first_rows, schema)


def _pack_dates(dates: pd.Series) -> pd.Series:
    """Return dates as YYYYMMDD numbers, whose difference divided by 10,000 is whole years."""
    return dates.dt.year * 10_000 + dates.dt.month * 100 + dates.dt.day
